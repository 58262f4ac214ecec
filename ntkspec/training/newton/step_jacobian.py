"""The Jacobian of a Gauss–Newton step, written out if the network is small, and else in factors."""

import abc
import functools
import itertools
from collections.abc import Sequence

import numpy as np
from array_api_compat import array_namespace

from ntkspec.backend import placement
from ntkspec.backend.arrays import AnyArray, placed_like, to_device, to_host
from ntkspec.backend.precision import EPS, float64, training_dtype
from ntkspec.boundary import memory
from ntkspec.linalg import factorising
from ntkspec.linalg.factorising import Shifted, ShiftedProduct
from ntkspec.tangents import rows as algebra
from ntkspec.tangents.rows import JacobianRows
from ntkspec.training.newton.blocks import Block

WAY_OUT = "pass a batch_size, of a few thousand rows in all at most"
KEPT_ENTRIES = 2**26  # of all the rows together
# Factors pay for more parameters than this, if they are also so many times smaller.
FEW_PARAMETERS, FACTORS_PAY_FROM = 4096, 8
ROUNDINGS_IN_AN_ENTRY = 100
PROBES = 16  # for the columns' norms


class StepJacobian(abc.ABC):
    """J S, for the rows J of some blocks and a diagonal S of the parameters' scales.

    Matrices are float64, and stay on the device if it has room for them. Vectors are on the host.

    Attributes:
        shape: The numbers of rows and of parameters.
        rounding: The relative precision of its matrices.
        finest: The smallest share of their trace that they can be shifted by.
    """

    rounding: float
    finest: float

    def __init__(self, blocks: Sequence[Block], scales: np.ndarray, held_bytes: int) -> None:
        self.shape, self._scales = (sum(block.rows for block in blocks), len(scales)), scales
        room = blocks[0].jacobian.room_for_matrices() - held_bytes
        self._is_on_device = factorising.fits_on_device(min(self.shape), room, WAY_OUT)

    def _placed(self, array: AnyArray) -> AnyArray:
        """Where the matrices are. Call it within `float64`."""
        if self._is_on_device:
            return to_device(array)
        return placement.gather(array).astype(float, copy=False)

    @abc.abstractmethod
    def kernel(self) -> Shifted:
        """J S² Jᵀ."""

    @abc.abstractmethod
    def is_moved(self) -> np.ndarray:
        """Whether each row has an entry other than 0."""

    @abc.abstractmethod
    def transposed_times(self, values: np.ndarray) -> np.ndarray:
        """S Jᵀ · values."""

    @abc.abstractmethod
    def column_squares(self) -> np.ndarray:
        """The squared norm of each column, at least to within a factor of 2 or so."""


class WrittenOut(StepJacobian):
    """One matrix. Its products are in float64, whatever the network's precision."""

    def __init__(self, blocks: Sequence[Block], at: np.ndarray, scales: np.ndarray) -> None:
        size = 16 * len(scales) * sum(block.rows for block in blocks)
        super().__init__(blocks, scales, held_bytes=size)
        of_entries = max(block.program.network.rounding for block in blocks)
        self.rounding, self.finest = EPS, min(EPS, (ROUNDINGS_IN_AN_ENTRY * of_entries) ** 2)
        if not self._is_on_device:
            memory.require(size, "the Jacobian of a step", WAY_OUT)
        parts = [block.program.matrix(block, at) for block in blocks]
        with float64():
            parts = list(map(self._placed, parts))
            self._matrix = array_namespace(*parts).concat(parts)
            if (scales != 1).any():
                self._matrix *= placed_like(self._matrix, scales[None])

    def kernel(self) -> Shifted:
        return ShiftedProduct(self._matrix)

    def normal_matrix(self) -> Shifted:
        """S Jᵀ J S."""
        with float64():
            return ShiftedProduct(self._matrix.T)

    def is_moved(self) -> np.ndarray:
        with float64():
            return to_host(array_namespace(self._matrix).any(self._matrix, axis=1))

    def transposed_times(self, values: np.ndarray) -> np.ndarray:
        with float64():
            return to_host(placed_like(self._matrix, values) @ self._matrix)

    def column_squares(self) -> np.ndarray:
        with float64():
            return to_host(array_namespace(self._matrix).sum(self._matrix**2, axis=0))


class InFactors(StepJacobian):
    """The rows of each block. If there is no room for all, they are made again for each use."""

    def __init__(self, blocks: Sequence[Block], at: np.ndarray, scales: np.ndarray) -> None:
        super().__init__(blocks, scales, held_bytes=8 * KEPT_ENTRIES)
        self._blocks, self._at, self._jacobian = blocks, at, blocks[0].jacobian
        self.rounding = self.finest = max(block.program.network.rounding for block in blocks)
        self._kept: dict[int, JacobianRows] = {}
        if factored_entries(blocks) <= KEPT_ENTRIES:
            self._kept = {position: self._rows(position) for position in range(len(blocks))}
        self._ends = np.cumsum([block.rows for block in blocks])[:-1]

    def _rows(self, position: int) -> JacobianRows:
        if position in self._kept:
            return self._kept[position]
        block = self._blocks[position]
        rows = block.program.factors(block, self._at)
        if (self._scales == 1).all():
            return rows
        by_leaf = np.split(self._scales.astype(block.program.network.dtype), np.cumsum(rows.sizes))
        scales = [np.asarray(s[0]) if (s == s[0]).all() else s for s in by_leaf[:-1]]
        return self._jacobian.compute(algebra.scaled, rows, scales)

    @functools.cached_property
    def _kernel(self) -> AnyArray:
        count, blocks = len(self._blocks), dict[tuple[int, int], AnyArray]()
        for i, j in itertools.combinations_with_replacement(range(count), 2):
            if i == j:
                left = self._rows(i)
            block = self._jacobian.kernel(left, left if i == j else self._rows(j))
            with float64():
                blocks[i, j] = self._placed(block)
                blocks[j, i] = blocks[i, j].T
        with float64():
            xp = array_namespace(blocks[0, 0])
            strips = (xp.concat([blocks[i, j] for j in range(count)], axis=1) for i in range(count))
            return xp.concat(list(strips))

    def kernel(self) -> Shifted:
        return Shifted(self._kernel)

    def is_moved(self) -> np.ndarray:
        with float64():
            return to_host(self._kernel.diagonal()) != 0

    def transposed_times(self, values: np.ndarray) -> np.ndarray:
        total, widest = np.zeros(self.shape[1]), training_dtype(None)
        for position, part in enumerate(np.split(values.astype(widest), self._ends)):
            found = self._jacobian.compute(algebra.transposed_times, self._rows(position), part)
            total += placement.gather(found)
        return total

    def column_squares(self) -> np.ndarray:
        probes = np.random.default_rng(0).choice([-1.0, 1.0], (PROBES, self.shape[0]))
        return np.mean([self.transposed_times(probe) ** 2 for probe in probes], axis=0)


def factored_entries(blocks: Sequence[Block]) -> int:
    """About how many numbers their rows take in factors."""
    return sum(block.rows * block.program.entries(block.summed) for block in blocks)


def step_jacobian(blocks: Sequence[Block], at: np.ndarray, scales: np.ndarray) -> StepJacobian:
    """In the form that is faster, as far as there is room for it."""
    rows, parameters = sum(block.rows for block in blocks), len(scales)
    is_needed = rows > parameters or not all(block.jacobian.has_rows for block in blocks)
    if is_needed or parameters <= FEW_PARAMETERS:
        return WrittenOut(blocks, at, scales)
    is_faster = rows * parameters <= min(FACTORS_PAY_FROM * factored_entries(blocks), KEPT_ENTRIES)
    return (WrittenOut if is_faster else InFactors)(blocks, at, scales)
