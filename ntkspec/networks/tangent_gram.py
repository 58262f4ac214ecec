"""A finite network's empirical tangent kernel, in bounded memory."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import DTypeLike

from ntkspec.backend.arrays import Array, Leaves, PyTree
from ntkspec.backend.precision import working_in
from ntkspec.boundary import arguments
from ntkspec.domains.points import near_unit
from ntkspec.kernels.gram import Gram
from ntkspec.networks import factors, inputs, libraries
from ntkspec.networks.building import build
from ntkspec.networks.model import Options
from ntkspec.networks.network import Network
from ntkspec.networks.tangent import Tangent
from ntkspec.networks.trainable import Filter

JACOBIAN_ENTRIES = 2**26
# A block's factors meet in a matrix with a row for each point, output and position.
MOST_FACTOR_ROWS = 4096
# With room for fewer rows of the Jacobian than this, products with the kernel are faster.
FEWEST_ROWS = 64


class TangentGram(Gram):
    """J Jᵀ, the empirical tangent kernel of a finite network."""

    def __init__(self, network: Network, x: PyTree, trained: Leaves | None = None) -> None:
        self.network, self.tangent = network, Tangent(network, x)
        with working_in(network.dtype):
            self.trained = jax.device_put(network.trained if trained is None else list(trained))
        self.output_shape, self.rounding = network.output_shape, network.rounding
        self._x, points = inputs.cast(x, network.dtype), inputs.count(x)
        self._parameters = sum(leaf.size * (1 + jnp.iscomplexobj(leaf)) for leaf in self.trained)
        side = self._side_for_factors(points) if network.is_pointwise else 0
        self._has_jacobian = side * self.outputs >= min(points * self.outputs, FEWEST_ROWS)
        name = f"empirical NTK of {network.model.name}"
        super().__init__(name, points=points, side=side if self._has_jacobian else points)
        if isinstance(x, np.ndarray) and network.is_pointwise:
            self.inputs = x.reshape(points, -1)
            if x.ndim == 2 and self.outputs == 1 and not network.model.embeds and near_unit(x):
                self.directions = x
        self._left: tuple[slice, factors.Factors] | None = None

    @functools.cached_property
    def _jacobian(self) -> factors.Jacobian:
        with working_in(self.network.dtype):
            return factors.jacobian_of(self.network)

    def max_rank(self, used: np.ndarray) -> int:
        return min(super().max_rank(used), self._parameters)

    def times(self, vectors: np.ndarray, tick: Callable[[], object] = int) -> np.ndarray:
        """From one pass back and one forward for each column."""
        product = np.empty(vectors.shape)
        for i, column in enumerate(vectors.T):
            product[:, i] = self._times_one(column)
            tick()
        return product

    def _times_one(self, vector: np.ndarray) -> np.ndarray:
        direction = self.tangent.pull(self.trained, vector.reshape(self.points, -1))
        return self.tangent.push(self.trained, direction).ravel()

    def block(self, rows: slice, columns: slice) -> Array:
        c = self.outputs
        if not self._has_jacobian:
            units = (np.eye(1, self.size, i)[0] for i in range(c * rows.start, c * rows.stop))
            return np.stack(
                [self._times_one(u)[c * columns.start : c * columns.stop] for u in units]
            )
        with working_in(self.network.dtype):
            if self._left is None or self._left[0] != rows:
                self._left = rows, self._at(rows)
            left = self._left[1]
            right = left if columns == rows else self._at(columns)
            return factors.products(left, right)

    def _at(self, points: slice) -> factors.Factors:
        return self._jacobian.at(self.trained, self.network.fixed, inputs.take(self._x, points))

    def _side_for_factors(self, points: int) -> int:
        """How many points' rows of the Jacobian there is room for."""
        network, c, row = self.network, self.outputs, self._jacobian.row
        entries = sum(leaf.size for leaf in jax.tree.leaves(row))
        positions = max((outer.left.shape[0] for outer in row.outers), default=1)
        # Each output of a point keeps its own copy of the activations' cotangents.
        rows = min(JACOBIAN_ENTRIES // max(entries, 1), network.block_size(points * c))
        return min(rows, max(MOST_FACTOR_ROWS // positions, FEWEST_ROWS, c)) // c

    def matrix(self, out: np.ndarray | None = None) -> np.ndarray:
        what = f"the empirical kernel of {self.points:,} points"
        arguments.require_memory(32 * self.size**2, what, "use fewer")
        return super().matrix(out)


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
    gram = TangentGram(*build(libraries.adopt(network), x, options))
    n, c = gram.points, gram.outputs
    return gram.matrix() if c == 1 else gram.matrix().reshape(n, c, n, c)
