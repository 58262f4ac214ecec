"""`empirical_kernel`: the products of a finite network's gradients."""

import numpy as np
from numpy.typing import DTypeLike

from ntkspec.backend.arrays import PyTree
from ntkspec.networks import libraries
from ntkspec.networks.building import build
from ntkspec.networks.model import Options
from ntkspec.networks.tangent_gram import TangentGram
from ntkspec.networks.trainable import Filter


def empirical_kernel(
    network: object,
    x: PyTree,
    *,
    width: int | None = None,
    seed: int = 0,
    dtype: DTypeLike | None = None,
    trainable: Filter | None = None,
) -> np.ndarray:
    """The products ∇f(x_i)·∇f(x_j) of a finite network at its start. They tend to `ntk.gram(x)`.

    The arguments are those of `train`, and the gradients are in what it would train. If a point's
    output depends on the other points, this is the kernel of `x` as one batch.

    The weights of a dense layer that are used once cost little, since their gradients are never
    formed. Any other leaf goes through its Jacobian. The result is exact either way.

    Returns:
        An array of shape (n, n) for one output, and (n, c, n, c) for c of them.

    Example:
        >>> net, x = ns.MLP(depth=1), ns.Sphere(2).sample(4)
        >>> bool(abs(ns.empirical_kernel(net, x, width=100_000) - net.ntk.gram(x)).max() < 0.1)
        True
        >>> ns.empirical_kernel(ns.MLP(depth=1, outputs=10), x, width=16).shape
        (4, 10, 4, 10)
    """
    options = Options(width=width, seed=seed, dtype=dtype, trainable=trainable)
    finite = build(libraries.adopt(network), x, options)
    matrix, n, c = TangentGram([finite]).matrix(), finite.points, finite.layout.outputs
    return matrix if c == 1 else matrix.reshape(n, c, n, c)
