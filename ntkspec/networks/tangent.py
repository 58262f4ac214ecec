"""A finite network's outputs, their derivatives and its tangent kernel, in bounded memory."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import DTypeLike

from ntkspec import arguments, programs
from ntkspec.arrays import Array, Leaves, PyTree
from ntkspec.domains.points import near_unit
from ntkspec.kernels.gram import Gram, cut
from ntkspec.networks import inputs, libraries
from ntkspec.networks.building import build
from ntkspec.networks.model import Options
from ntkspec.networks.network import Network
from ntkspec.networks.trainable import Filter
from ntkspec.precision import working_in

JACOBIAN_ENTRIES = 2**26
# With room for fewer rows of the Jacobian than this, products with the kernel are faster.
FEWEST_ROWS = 64


class Tangent:
    """f, J and Jᵀ for a network on some points. Values at the points have the shape (n, outputs).

    A complex leaf counts as its real and its imaginary part.
    """

    def __init__(self, network: Network, x: PyTree) -> None:
        self.network, self.points = network, inputs.count(x)
        self.parts = cut(self.points, network.block_size(self.points))
        with working_in(network.dtype):
            x = inputs.cast(x, network.dtype)
            self.blocks = [jax.device_put(inputs.take(x, part)) for part in self.parts]
        self._apply = programs.reusable(network.apply)
        self._pull, self._push = programs.reusable(self._pulled), programs.reusable(self._pushed)

    def outputs(self, trained: Leaves) -> np.ndarray:
        """f."""
        with working_in(self.network.dtype):
            values = [self._apply(trained, self.network.fixed, x) for x in self.blocks]
        return np.concatenate(values, dtype=float)

    def push(self, trained: Leaves, direction: Leaves) -> np.ndarray:
        """J · direction: how the outputs move, to first order."""
        with working_in(self.network.dtype):
            values = [self._push(trained, self.network.fixed, x, direction) for x in self.blocks]
        return np.concatenate(values, dtype=float)

    def pull(self, trained: Leaves, values: np.ndarray) -> Leaves:
        """Jᵀ · values: the direction in which ⟨values, f⟩ rises fastest."""
        total = None
        with working_in(self.network.dtype):
            for part, x in zip(self.parts, self.blocks, strict=True):
                own = self._pull(trained, self.network.fixed, x, values[part])
                total = own if total is None else jax.tree.map(jnp.add, total, own)
        assert total is not None
        return total

    def beyond_linear(self, start: Leaves, end: Leaves) -> tuple[np.ndarray, np.ndarray]:
        """The outputs' change between two sets of parameters, and its part beyond first order."""
        change = self.outputs(end) - self.outputs(start)
        step = [np.subtract(after, before) for before, after in zip(start, end, strict=True)]
        return change, change - self.push(start, step)

    def _pulled(self, trained: Leaves, fixed: Leaves, x: PyTree, values: jax.Array) -> Leaves:
        outputs, pull = jax.vjp(lambda own: self.network.apply(own, fixed, x), list(trained))
        return [jnp.conj(leaf) for leaf in pull(values.astype(outputs.dtype))[0]]

    def _pushed(self, trained: Leaves, fixed: Leaves, x: PyTree, direction: Leaves) -> jax.Array:
        def apply(own: Leaves) -> jax.Array:
            return self.network.apply(own, fixed, x)

        if not self.network.operations("custom_vjp"):
            return jax.jvp(apply, (list(trained),), (list(direction),))[1]
        # A custom backward pass has no forward mode, but it is linear, and so can be transposed.
        outputs, pull = jax.vjp(apply, list(trained))
        return jax.vjp(pull, outputs)[1]((list(direction),))[0]


class TangentGram(Gram):
    """J Jᵀ, the empirical tangent kernel of a finite network."""

    def __init__(self, network: Network, x: PyTree, trained: Leaves | None = None) -> None:
        self.network, self.tangent = network, Tangent(network, x)
        with working_in(network.dtype):
            self.trained = jax.device_put(network.trained if trained is None else list(trained))
        self.output_shape, self.rounding = network.output_shape, network.rounding
        self._x, points = inputs.cast(x, network.dtype), inputs.count(x)
        self._parameters = sum(leaf.size * (1 + jnp.iscomplexobj(leaf)) for leaf in self.trained)
        # Each output of a point keeps its own copy of the activations' cotangents.
        by_activations = network.block_size(points * self.outputs) // self.outputs
        side = min(JACOBIAN_ENTRIES // (self._parameters * self.outputs), by_activations)
        enough_rows = side * self.outputs >= min(points * self.outputs, FEWEST_ROWS)
        self._has_jacobian = enough_rows and network.is_pointwise
        name = f"empirical NTK of {network.model.name}"
        super().__init__(name, points=points, side=side if self._has_jacobian else points)
        if isinstance(x, np.ndarray) and network.is_pointwise:
            self.inputs = x.reshape(points, -1)
            if x.ndim == 2 and self.outputs == 1 and not network.model.embeds and near_unit(x):
                self.directions = x
        self._jacobian = programs.reusable(self._rows_of_jacobian)
        self._left: tuple[slice, jax.Array] | None = None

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
            return jnp.inner(left, right)

    def _at(self, points: slice) -> jax.Array:
        return self._jacobian(self.trained, self.network.fixed, inputs.take(self._x, points))

    def _rows_of_jacobian(self, trained: Leaves, fixed: Leaves, x: PyTree) -> jax.Array:
        def at_one(point: PyTree) -> list[Array]:
            outputs, pull = jax.vjp(lambda own: self.network.apply(own, fixed, point)[0], trained)
            return jax.vmap(pull)(jnp.eye(len(outputs), dtype=outputs.dtype))[0]

        leaves = jax.vmap(at_one)(jax.tree.map(lambda a: a[:, None], x))
        parts = [leaf.real for leaf in leaves] + [a.imag for a in leaves if jnp.iscomplexobj(a)]
        return jnp.hstack([part.reshape(inputs.count(x) * self.outputs, -1) for part in parts])

    def matrix(self) -> np.ndarray:
        what = f"the empirical kernel of {self.points:,} points"
        arguments.require_memory(32 * self.size**2, what, "use fewer")
        return super().matrix()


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
