"""From any of the things that stand for a kernel on points to a `Gram`, at the public call."""

import numpy as np

from ntkspec.backend.arrays import PyTree
from ntkspec.kernels.foreign import FunctionGram, MatrixGram
from ntkspec.kernels.gram import Gram
from ntkspec.kernels.kernel import Kernel
from ntkspec.kernels.pairs import KernelGram, Pairs
from ntkspec.kernels.torus import TorusKernel
from ntkspec.networks import libraries
from ntkspec.networks.building import build
from ntkspec.networks.model import Options
from ntkspec.networks.tangent_gram import TangentGram


def gram_of(kernel: object, x: PyTree, get: str = "ntk", options: Options | None = None) -> Gram:
    """The operator. A finite network is taken only if there are `options` to build it with."""
    if isinstance(kernel, tuple) and len(kernel) == 3 and callable(kernel[2]):
        kernel = kernel[2]
    model = libraries.find(kernel)
    if model is None and not callable(kernel):
        if np.ndim(kernel) < 2:  # type: ignore[arg-type]
            raise TypeError(
                f"kernel={kernel!r} must be a network's .ntk or .nngp, another Kernel, a kernel_fn "
                "from ns.stax, a function k(x1, x2), or a matrix"
            )
        if x is not None:
            raise TypeError("a matrix is the Gram matrix already: pass it without x")
        return MatrixGram(kernel)  # type: ignore[arg-type]
    if x is None:
        raise TypeError("x is missing: only a matrix needs no points")
    if model is not None:
        if options is None or (model.has_width and options.width is None):
            finite = "" if options is None else ", or width=... for its empirical kernel"
            raise TypeError(f"{model.name} is a network: pass its .ntk or .nngp{finite}")
        return TangentGram([build(model, x, options)])
    if options is not None and (options.width, options.trainable) != (None, None):
        raise ValueError("width and trainable apply to a finite network, and not to a kernel")
    if isinstance(kernel, Kernel):
        return KernelGram(Pairs.of(kernel.profile(), x))
    if isinstance(kernel, TorusKernel):
        return KernelGram(kernel.pairs(x), name=kernel.name, features=kernel.encoding.features)
    return FunctionGram(kernel, x, get)  # type: ignore[arg-type]
