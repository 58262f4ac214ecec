"""A finite network's empirical tangent kernel, in bounded memory."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from array_api_compat import array_namespace
from jax.sharding import Mesh

from ntkspec.backend.arrays import AnyArray, Leaves, PyTree
from ntkspec.boundary import memory
from ntkspec.boundary.layout import row_ranges
from ntkspec.domains.points import near_unit
from ntkspec.kernels.gram import Gram
from ntkspec.linalg.operator import cut
from ntkspec.models import inputs
from ntkspec.tangents import jacobian
from ntkspec.tangents.jacobian import Jacobian
from ntkspec.tangents.linearisation import Linearisation
from ntkspec.tangents.network import Network
from ntkspec.tangents.rows import JacobianRows

# Of the rows that are held at once, of which a block of the kernel needs two sets.
JACOBIAN_BYTES = 2**29
# Two blocks' factors meet in an array with an entry for each two rows and each position.
MOST_PAIRS = 2**24
# With room for fewer rows of the Jacobian than this, products with the kernel are faster.
FEWEST_ROWS = 16
FLOPS_IN_A_PRODUCT = 6  # at least, for each parameter and point


class _Parameters(NamedTuple):
    """Where J is taken, and the diagonal of a preconditioner P if there is one."""

    trained: Leaves
    preconditioner: Leaves | None = None


class _Part(NamedTuple):
    """Some rows of the kernel: those of some points of the network at that position."""

    rows: slice
    position: int
    points: slice


class TangentGram(Gram):
    """J P Jᵀ at a network's parameters, where P is a diagonal preconditioner or the identity.

    Its rows are those of each of the `networks` in turn, which share their variables.

    Attributes:
        linearisation: Theirs.
        held_out: That of the held-out networks, if there are any.
        x: Each network's points.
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
        self.linearisation = Linearisation(networks, mesh)
        self.held_out = [Linearisation(held_out, mesh)] if held_out else []
        self.linearisation.require_linear()
        self._parameters = self._put(first.trained, preconditioner)
        self.x = [network.x for network in networks]
        self._kept: dict[int, JacobianRows] = {}  # Rows of the Jacobian, by the first.

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        """Leaves out compiled code and devices, so that a forecast can be pickled."""
        return TangentGram, self._arguments

    def _put(self, trained: Leaves, preconditioner: Leaves | None) -> _Parameters:
        put = self.linearisation.jacobian.put
        return _Parameters(put(trained), None if preconditioner is None else put(preconditioner))

    def at(self, trained: Leaves, points: Sequence[PyTree] | None = None) -> "TangentGram":
        """The same at other parameters, or on as many other points too. It compiles nothing."""
        moved = self._changed(_parameters=self._put(trained, self._parameters.preconditioner))
        if points is not None:
            moved.linearisation = self.linearisation.using(self.linearisation.jacobian.on(points))
            moved.x = list(points)
        return moved

    def _changed(self, **attributes: object) -> "TangentGram":
        """A copy that shares the compiled code, which `copy.copy` would leave out."""
        other = object.__new__(TangentGram)
        vars(other).update(vars(self) | {"_kept": {}} | attributes)
        return other

    @property
    def trained(self) -> Leaves:
        """The parameters, where the points are."""
        return self._parameters.trained

    def with_state(self, fixed: Leaves, preconditioner: Leaves | None = None) -> "TangentGram":
        """The same with other arrays that are not trained, and another P."""
        return self._changed(
            linearisation=self.linearisation.using(self.linearisation.jacobian.with_fixed(fixed)),
            _parameters=self._put(self.trained, preconditioner),
        )

    def jvp(self, direction: Leaves) -> np.ndarray:
        """J · direction."""
        return self.linearisation.jvp(self.trained, direction)

    def vjp(self, values: np.ndarray) -> list[np.ndarray]:
        """Jᵀ · values."""
        return self.linearisation.vjp(self.trained, values)

    @property
    def inputs(self) -> np.ndarray | None:  # type: ignore[override]
        x, *others = self.x
        if others or not isinstance(x, np.ndarray) or not self.networks[0].is_pointwise:
            return None
        return x.reshape(self.points, -1)

    @property
    def directions(self) -> np.ndarray | None:  # type: ignore[override]
        network = self.networks[0]
        if self.inputs is None or self.size > self.points or network.model.embeds:
            return None
        return self.inputs if network.x.ndim == 2 and near_unit(self.inputs) else None

    def max_rank(self, used: np.ndarray) -> int:
        return min(super().max_rank(used), self.networks[0].variables.size)

    def matmat(self, block: np.ndarray) -> np.ndarray:
        return self._products(block, others=[])

    def matmat_with_held_out(self, block: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        both = self._products(block, others=self.held_out)
        return both[: self.size], both[self.size :]

    def _products(self, block: np.ndarray, others: list[Linearisation]) -> np.ndarray:
        jacobian, *beyond = (each.jacobian for each in (self.linearisation, *others))
        times = functools.partial(self.linearisation.run, _kernel_times, jacobian, beyond)
        return np.column_stack([times(self._parameters, column) for column in block.T])

    def real_change(self, values: np.ndarray, shrinkage: float = 0.0) -> np.ndarray:
        """The real outputs' change under the step P Jᵀ · values − shrinkage · θ."""
        run, jacobian = self.linearisation.run, self.linearisation.jacobian
        change = run(_real_change, jacobian, self._parameters, values, shrinkage)
        jacobian.release()
        return change

    def along_parameters(self) -> list[np.ndarray]:
        """J θ, at the own points and at the held-out ones if there are any."""
        return [
            each.jvp(self.trained, self.trained) for each in (self.linearisation, *self.held_out)
        ]

    def release(self) -> None:
        """Frees the memory that products hold on to, before a result keeps this for long."""
        for each in (self.linearisation, *self.held_out):
            each.jacobian.release()

    def squares(self, position: int, cotangents: np.ndarray) -> np.ndarray:
        """uᵀ J P Jᵀ u in one network, for `cotangents` u of the shape (points, k, outputs).

        It is taken within each point if they do not interact, as (points, k); and else as (1, k).
        """
        network, part = self.networks[position], self.linearisation.jacobian.part(position)
        function = jacobian.squares_by_point if network.is_pointwise else jacobian.squares_by_probe
        (trained, preconditioner), u = self._parameters, cotangents.astype(network.dtype)
        return self.linearisation.run(function, part, trained, u, preconditioner)

    @functools.cached_property
    def _row_shapes(self) -> list[JacobianRows]:
        jacobian = self.linearisation.jacobian
        return [jacobian.part(position).row_shapes() for position in range(len(self.networks))]

    @property
    def _entries_in_a_row(self) -> int:
        """The most in any network, since factors are expanded where they meet a whole gradient."""
        return max(shapes.entries for shapes in self._row_shapes)

    @functools.cached_property
    def _parts(self) -> dict[int, _Part]:
        """By their first rows. There are none if the Jacobian cannot be had, or does not fit."""
        if not self.linearisation.jacobian.has_rows:
            return {}
        parts, first = {}, 0
        for position, network in enumerate(self.networks):
            outputs, side = network.layout.outputs, self._points_at_once(position)
            if not side or self._rows_that_fit < min(network.layout.size, FEWEST_ROWS):
                return {}
            in_one_pass = min(side, network.block_size(network.points))
            if in_one_pass < network.points and not network.is_pointwise:
                return {}
            for points in cut(network.points, side):
                rows = slice(first, first + outputs * (points.stop - points.start))
                parts[first], first = _Part(rows, position, points), rows.stop
        return parts

    def _points_at_once(self, position: int) -> int:
        """How many points' rows of one network's Jacobian there is room for."""
        network, positions = self.networks[position], self._row_shapes[position].positions
        outputs, side = network.layout.outputs, math.isqrt(MOST_PAIRS // positions)
        most = min(self._rows_that_fit, max(side, FEWEST_ROWS, outputs)) // outputs
        return most and math.ceil(network.points / math.ceil(network.points / most))

    @property
    def _rows_that_fit(self) -> int:
        return JACOBIAN_BYTES // (self._entries_in_a_row * self.networks[0].dtype.itemsize)

    @property
    def has_rows(self) -> bool:
        """Whether its blocks come from the Jacobian's rows."""
        return self._parameters.preconditioner is None and bool(self._parts)

    @property
    def matrix_cost(self) -> float:
        """About how many products take as much arithmetic as the whole matrix."""
        if not self.has_rows:
            return self.size
        in_a_product = FLOPS_IN_A_PRODUCT * self.networks[0].variables.size * self.points
        return self.size**2 * self._entries_in_a_row / in_a_product

    def _rows(self, part: slice) -> JacobianRows:
        """Those of the Jacobian, in one of the `parts`. Further ones may follow, as padding."""
        if part.start in self._kept:
            return self._kept[part.start]
        _, position, points = self._parts[part.start]
        x, network = inputs.take(self.x[position], points), self.networks[position]
        # Each output of a point keeps its own copy of the activations' cotangents.
        most = max(1, network.block_size(network.layout.size) // network.layout.outputs)
        if most < network.points and not network.is_pointwise:
            most = network.points
        rows = self.linearisation.jacobian.part(position).held_rows(self.trained, x, most)
        if self._keeps_all_rows:
            self._kept[part.start] = rows
        return rows

    @property
    def _keeps_all_rows(self) -> bool:
        return self.size <= self._rows_that_fit

    @property
    def parts(self) -> list[slice]:
        if not self.has_rows:
            return row_ranges(self.layouts)
        return [part.rows for part in self._parts.values()]

    def block(self, rows: slice, columns: slice) -> AnyArray:
        if not self.has_rows:
            units = (np.eye(self.size, 1, -row) for row in range(rows.start, rows.stop))
            return np.stack([self.matmat(unit)[columns, 0] for unit in units])
        if not self._keeps_all_rows and rows.start not in self._kept:
            self._kept = {}  # The last rows make room for these.
        left = self._kept[rows.start] = self._rows(rows)
        block = self.linearisation.jacobian.kernel(left, self._rows(columns))
        return block[: rows.stop - rows.start, : columns.stop - columns.start]

    def room_on_device(self) -> float:
        return self.linearisation.jacobian.room_for_matrices() if self.has_rows else 0

    def matrix(self, out: np.ndarray | None = None) -> np.ndarray:
        what = f"the empirical kernel of {self.points:,} points"
        memory.require(32 * self.size**2, what, "use fewer")
        return super().matrix(out)


def _direction(jacobian: Jacobian, at: _Parameters, values: AnyArray) -> Leaves:
    """P Jᵀ · values."""
    gradient = jacobian.vjp(at.trained, values)
    if at.preconditioner is None:
        return gradient
    return [leaf * scale for leaf, scale in zip(gradient, at.preconditioner, strict=True)]


def _kernel_times(
    jacobian: Jacobian, others: list[Jacobian], at: _Parameters, values: AnyArray
) -> AnyArray:
    """In one program, so that both passes share their activations."""
    direction = _direction(jacobian, at, values)
    changes = [each.jvp(at.trained, direction) for each in (jacobian, *others)]
    return array_namespace(*changes).concat(changes)


def _real_change(
    jacobian: Jacobian, at: _Parameters, values: AnyArray, shrinkage: AnyArray
) -> AnyArray:
    pairs = zip(at.trained, _direction(jacobian, at, values), strict=True)
    moved = [leaf + (change - shrinkage * leaf) for leaf, change in pairs]
    return jacobian.outputs(moved) - jacobian.outputs(at.trained)
