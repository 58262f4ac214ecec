"""A finite network's empirical tangent kernel, in bounded memory."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from ntkspec.backend import placement
from ntkspec.backend.arrays import Array, Leaves, PyTree
from ntkspec.backend.precision import working_in
from ntkspec.boundary import arguments
from ntkspec.boundary.layout import row_ranges
from ntkspec.domains.points import near_unit
from ntkspec.kernels.gram import Gram
from ntkspec.linalg.operator import cut
from ntkspec.networks import factors, inputs
from ntkspec.networks.linearisation import Linearisation
from ntkspec.networks.network import Network

JACOBIAN_ENTRIES = 2**26
# A block's factors meet in a matrix with a row for each point, output and position.
MOST_FACTOR_ROWS = 4096
# With room for fewer rows of the Jacobian than this, products with the kernel are faster.
FEWEST_ROWS = 64


class _Parameters(NamedTuple):
    """Where J is taken, and the diagonal of P if there is one."""

    trained: Leaves
    preconditioner: Leaves | None

    def direction(self, linearisation: Linearisation, values: Array) -> Leaves:
        """P Jᵀ · values."""
        gradient = linearisation.vjp(self.trained, values)
        if self.preconditioner is None:
            return gradient
        return jax.tree.map(jnp.multiply, gradient, self.preconditioner)


class TangentGram(Gram):
    """J P Jᵀ at a network's parameters, where P is a diagonal preconditioner or the identity.

    Its rows are those of each of the `networks` in turn, which share their variables.

    Attributes:
        linearisation: Theirs.
        held_out: That of the held-out networks, if there are any.
        trained: The parameters, where the points are.
    """

    def __init__(
        self,
        networks: Sequence[Network],
        held_out: Sequence[Network] = (),
        preconditioner: Leaves | None = None,
        mesh: Mesh | None = None,
    ) -> None:
        first = networks[0]
        super().__init__(f"empirical NTK of {first.model.name}", [n.layout for n in networks])
        self.networks, self._arguments = networks, (networks, held_out, preconditioner)
        self.rounding = max(network.rounding for network in networks)
        self.linearisation = Linearisation.of(networks, mesh)
        self.held_out = [Linearisation.of(held_out, mesh)] if held_out else []
        with working_in(first.dtype):
            self._parameters = placement.put(_Parameters(first.trained, preconditioner), mesh)
        self.trained = self._parameters.trained
        self._matvec = self.linearisation.compiled(_matvec)
        self._real_change = self.linearisation.compiled(_real_change)
        self._left: tuple[slice, factors.Factors] | None = None

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        """Leaves out compiled code and devices, so that a forecast can be pickled."""
        return TangentGram, self._arguments

    @functools.cached_property
    def inputs(self) -> np.ndarray | None:  # type: ignore[override]
        network, *others = self.networks
        if others or not isinstance(network.x, np.ndarray) or not network.is_pointwise:
            return None
        return network.x.reshape(self.points, -1)

    @property
    def directions(self) -> np.ndarray | None:  # type: ignore[override]
        network = self.networks[0]
        if self.inputs is None or self.size > self.points or network.model.embeds:
            return None
        return self.inputs if network.x.ndim == 2 and near_unit(self.inputs) else None

    def max_rank(self, used: np.ndarray) -> int:
        leaves = self.networks[0].trained
        parameters = sum(2 * leaf.size if jnp.iscomplexobj(leaf) else leaf.size for leaf in leaves)
        return min(super().max_rank(used), parameters)

    def matmat(self, block: np.ndarray) -> np.ndarray:
        return np.column_stack([self._matvec([], self._parameters, column) for column in block.T])

    def matmat_with_held_out(self, block: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        both = np.column_stack([self._matvec(self.held_out, self._parameters, c) for c in block.T])
        return both[: self.size], both[self.size :]

    def real_change(self, values: np.ndarray) -> np.ndarray:
        """The real outputs' change under the step that moves the linearised ones by K · values."""
        return self._real_change(self._parameters, values)

    @functools.cached_property
    def _factored(self) -> dict[int, tuple[slice, factors.Jacobian, PyTree]]:
        """By its first row: each part, its Jacobian and its points. Empty if there can be none."""
        if self._parameters.preconditioner is not None or not all(
            n.is_pointwise for n in self.networks
        ):
            return {}
        parts, first = {}, 0
        for network, jacobian in zip(
            self.networks, factors.jacobians_of(self.networks), strict=True
        ):
            outputs, side = network.layout.outputs, _points_at_once(network, jacobian)
            if side * outputs < min(network.layout.size, FEWEST_ROWS):
                return {}
            for points in cut(network.points, side):
                rows = slice(first, first + outputs * (points.stop - points.start))
                x = inputs.cast(inputs.take(network.x, points), network.dtype)
                parts[first], first = (rows, jacobian, x), rows.stop
        return parts

    @property
    def parts(self) -> list[slice]:
        return [rows for rows, _, _ in self._factored.values()] or row_ranges(self.layouts)

    def block(self, rows: slice, columns: slice) -> Array:
        if not self._factored:
            units = (np.eye(self.size, 1, -row) for row in range(rows.start, rows.stop))
            return np.stack([self.matmat(unit)[columns, 0] for unit in units])
        with working_in(self.networks[0].dtype):
            if self._left is None or self._left[0] != rows:
                self._left = rows, self._factors(rows)
            left = self._left[1]
            return factors.products(left, left if columns == rows else self._factors(columns))

    def _factors(self, rows: slice) -> factors.Factors:
        _, jacobian, x = self._factored[rows.start]
        return jacobian.at(self.trained, self.linearisation.fixed, x)

    def matrix(self, out: np.ndarray | None = None) -> np.ndarray:
        what = f"the empirical kernel of {self.points:,} points"
        arguments.require_memory(32 * self.size**2, what, "use fewer")
        return super().matrix(out)


def _matvec(
    own: Linearisation, others: list[Linearisation], at: _Parameters, values: jax.Array
) -> jax.Array:
    """J P Jᵀ · values, at the own points and then at the others. Both passes share activations."""
    direction = at.direction(own, values)
    return jnp.concatenate([each.jvp(at.trained, direction) for each in (own, *others)])


def _real_change(own: Linearisation, at: _Parameters, values: jax.Array) -> jax.Array:
    moved = jax.tree.map(jnp.add, at.trained, at.direction(own, values))
    return own.outputs(moved) - own.outputs(at.trained)


def _points_at_once(network: Network, jacobian: factors.Jacobian) -> int:
    """How many points' rows of the Jacobian there is room for."""
    outputs, row = network.layout.outputs, jacobian.row
    entries = sum(leaf.size for leaf in jax.tree.leaves(row))
    positions = max((outer.left.shape[0] for outer in row.outers), default=1)
    # Each output of a point keeps its own copy of the activations' cotangents.
    rows = min(JACOBIAN_ENTRIES // max(entries, 1), network.block_size(network.layout.size))
    return min(rows, max(MOST_FACTOR_ROWS // positions, FEWEST_ROWS, outputs)) // outputs
