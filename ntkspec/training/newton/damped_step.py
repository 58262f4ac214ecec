"""One step of damped Gauss–Newton: min ½ ‖r + √w J δ‖² + ½ μ ‖δ‖², solved by Cholesky."""

import abc
import dataclasses
import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import numpy as np

from ntkspec.backend.arrays import AnyArray, Leaves, to_device, to_host
from ntkspec.boundary.layout import by_row, row_ranges
from ntkspec.linalg.factorising import Shifted
from ntkspec.linalg.operator import Operator, Weighted
from ntkspec.models import inputs
from ntkspec.objective.objective import Objective
from ntkspec.tangents.gram import TangentGram
from ntkspec.tangents.network import Network
from ntkspec.tangents.rows import flattened, like, normal_matrix
from ntkspec.training.plan import epochs

MOST_CORRECTIONS = 6
FASTEST_FALL = 1 / 3
FIRST_RISE = 2
WAY_OUT = "pass a batch_size, of a few thousand rows in all at most"


@dataclass(frozen=True, eq=False)
class Residuals:
    """½ Σ weights · (f − targets)², over the rows of a `gram`."""

    gram: TangentGram
    targets: np.ndarray
    weights: np.ndarray

    @classmethod
    def of(cls, objective: Objective) -> "Residuals":
        """On all its points."""
        gram = TangentGram(objective.networks)
        offsets = objective.offsets(gram.linearisation)
        return cls(gram, objective.targets + offsets, objective.row_weights)

    def at(self, trained: Leaves) -> np.ndarray:
        """√weights · (f − targets)."""
        return np.sqrt(self.weights) * (self.gram.linearisation.outputs(trained) - self.targets)

    def term_losses(self, trained: Leaves) -> np.ndarray:
        """Each term's part of the loss."""
        residual = self.at(trained)
        return np.array([loss_of(residual[rows]) for rows in row_ranges(self.gram.layouts)])

    def scaled(self, factors: np.ndarray) -> "Residuals":
        """With each term's weights multiplied by its factor."""
        by_term = np.repeat(factors, [layout.size for layout in self.gram.layouts])
        return dataclasses.replace(self, weights=self.weights * by_term)

    def batches(self, sizes: Sequence[int]) -> Iterator["Residuals"]:
        """Without end, on that many points of each term, with weights that stand for all."""
        networks, layouts = self.gram.networks, self.gram.layouts
        gram = TangentGram(list(map(_on_a_batch, networks, sizes)))
        shares = np.repeat(
            [n.points / size for n, size in zip(networks, sizes, strict=True)], sizes
        )
        factors = by_row(shares, gram.layouts)
        rows_of_points = [
            np.arange(rows.start, rows.stop).reshape(layout.points, -1)
            for layout, rows in zip(layouts, row_ranges(layouts), strict=True)
        ]
        streams = map(_shuffled, networks, sizes, itertools.count())
        for chosen in zip(*streams, strict=True):
            points = [inputs.take(n.x, batch) for n, batch in zip(networks, chosen, strict=True)]
            rows = np.concatenate(list(map(inputs.take, rows_of_points, chosen)), axis=None)
            on_points = gram.at(gram.trained, points)
            yield Residuals(on_points, self.targets[rows], self.weights[rows] * factors)


def loss_of(residual: np.ndarray) -> float:
    """Half the squared norm, and infinite in place of NaN."""
    loss = float(residual @ residual) / 2
    return math.inf if math.isnan(loss) else loss


def _on_a_batch(network: Network, size: int) -> Network:
    if (few := network.sample(size)).points != size:
        term = network.model.term
        what = "the network" if term is None else f"term {term!r}"
        raise ValueError(f"{what} runs only on all its {network.points:,} points: drop batch_size")
    return few


def _shuffled(network: Network, size: int, position: int) -> Iterator[np.ndarray]:
    """A term's batches. One that is taken whole keeps its order."""
    if size == network.points:
        return itertools.repeat(np.arange(size))
    return itertools.chain.from_iterable(epochs(network, size, position))


class LinearSystem(abc.ABC):
    """The step as (A + μ) z = −b, for the J of a `gram` and the weights w of its rows.

    Attributes:
        name: What a `Run` calls it.
    """

    name: ClassVar[str]

    def __init__(self, gram: TangentGram, weights: np.ndarray) -> None:
        self._gram, self._weights = gram, weights

    @abc.abstractmethod
    def operator(self) -> Operator:
        """The matrix A, which has a row for each unknown."""

    @abc.abstractmethod
    def rhs(self, residual: np.ndarray) -> np.ndarray:
        """The right-hand side b, for the weighted residual r."""

    @abc.abstractmethod
    def change(self, z: np.ndarray) -> list[np.ndarray]:
        """The parameters' change δ for a solution z, leaf by leaf."""

    @abc.abstractmethod
    def gain(self, rhs: np.ndarray, z: np.ndarray, shift: np.ndarray) -> float:
        """How much lower the linearised loss is at the solution z, for μ = `shift`."""

    @abc.abstractmethod
    def least_shift(self, diagonal: np.ndarray) -> np.ndarray:
        """For each unknown, the μ that A's rounding calls for."""

    def _transposed(self, values: np.ndarray) -> list[np.ndarray]:
        return self._gram.vjp(np.sqrt(self._weights) * values)


class KernelSystem(LinearSystem):
    """A = √w K √w and b = r, with an unknown for each row."""

    name = "kernel"

    def operator(self) -> Operator:
        return Weighted(self._gram, self._weights)

    def rhs(self, residual: np.ndarray) -> np.ndarray:
        return residual

    def change(self, z: np.ndarray) -> list[np.ndarray]:
        return self._transposed(z)

    def gain(self, rhs: np.ndarray, z: np.ndarray, shift: np.ndarray) -> float:
        left = -shift * z
        return float((rhs - left) @ (rhs + left)) / 2

    def least_shift(self, diagonal: np.ndarray) -> np.ndarray:
        return np.full_like(diagonal, self._gram.rounding * diagonal.sum())


class NormalMatrix(Operator):
    """Jᵀ W J, for a weight on each row of a `gram`. It has the eigenvalues of √W K √W.

    Its own rows are the parameters, in the order of `flattened`.
    """

    def __init__(self, gram: TangentGram, weights: np.ndarray) -> None:
        self._gram, self._weights = gram, weights
        self.size, self.rounding = gram.networks[0].variables.size, gram.rounding

    def matmat(self, block: np.ndarray) -> np.ndarray:
        gram = self._gram
        changes = (gram.jvp(like(gram.networks[0].trained, column)) for column in block.T)
        return np.column_stack([flattened(gram.vjp(self._weights * u)) for u in changes])

    def matrix(self) -> np.ndarray:
        if not self._gram.has_rows:
            return super().matrix()
        return self._summed(lambda block: np.array(to_host(block), float))

    def room_on_device(self) -> float:
        return self._gram.room_on_device()

    def device_matrix(self) -> AnyArray:
        return self._summed(to_device)

    def _summed(self, placed: Callable[[AnyArray], AnyArray]) -> AnyArray:
        gram, weights = self._gram, self._weights
        parts = (placed(gram.of_rows(normal_matrix, part, weights)) for part in gram.parts)
        return functools.reduce(operator.iadd, parts)


class NormalEquations(LinearSystem):
    """A = Jᵀ w J and b = Jᵀ √w r, with an unknown for each parameter."""

    name = "parameters"

    def operator(self) -> Operator:
        return NormalMatrix(self._gram, self._weights)

    def rhs(self, residual: np.ndarray) -> np.ndarray:
        return flattened(self._transposed(residual))

    def change(self, z: np.ndarray) -> list[np.ndarray]:
        return like(self._gram.networks[0].trained, z)

    def gain(self, rhs: np.ndarray, z: np.ndarray, shift: np.ndarray) -> float:
        return float(z @ (shift * z - rhs)) / 2

    def least_shift(self, diagonal: np.ndarray) -> np.ndarray:
        """Each has its own, so that parameters in far other units are still learnt."""
        return self._gram.rounding * len(diagonal) * diagonal


class Damping:
    """μ, as a share of the matrix's trace, under the rule of Nielsen (1999)."""

    def __init__(self, share: float) -> None:
        self.restart(share)

    def restart(self, share: float) -> None:
        """From another value."""
        self.share, self._rise = share, FIRST_RISE

    def accept(self, ratio: float) -> None:
        """After a step that gained this share of what the linearisation promised."""
        factor = max(FASTEST_FALL, 1 - (2 * min(ratio, 1) - 1) ** 3)
        self.restart(self.share * factor)

    def reject(self) -> None:
        """After one that gained nothing."""
        self.share, self._rise = self.share * self._rise, 2 * self._rise


class Candidate(NamedTuple):
    """Parameters to step to, their loss, and the gain that the linearisation promised."""

    trained: Leaves
    loss: float
    promised: float


class NotFiniteError(ArithmeticError):
    """The network's gradients are not finite."""


class DampedStep:
    """The steps that can be taken from some parameters, for any damping."""

    def __init__(self, system: type[LinearSystem], residuals: Residuals, trained: Leaves) -> None:
        self._residuals, self._start = residuals, trained
        self._system = system(residuals.gram.at(trained), residuals.weights)
        self._matrix = Shifted(self._system.operator(), WAY_OUT)
        if not np.isfinite(self._matrix.diagonal).all():
            raise NotFiniteError
        residual = residuals.at(trained)
        self._loss, self._rhs = loss_of(residual), self._system.rhs(residual)

    def take(self, damping: Damping) -> Leaves | None:
        """Raises the damping until the loss falls; None if it cannot, beyond its rounding."""
        rounding, trace = self._residuals.gram.rounding, self._matrix.diagonal.sum()
        least = self._system.least_shift(self._matrix.diagonal)
        if not least.any():
            return None
        lowest, has_tried_lowest = least[least > 0].min() / trace, False
        damping.share = max(damping.share, lowest)
        while True:
            shift = np.maximum(damping.share * trace, least)
            has_tried_lowest |= damping.share == lowest
            if (solve := self._matrix.solver(shift)) is not None:
                trial = self._trial(solve, shift)
                is_promising = trial.promised > rounding * self._loss
                if is_promising and trial.loss < self._loss:
                    damping.accept(ratio=(self._loss - trial.loss) / trial.promised)
                    return trial.trained
                # Much damping can hide a gain, and so can the rounding in a solution under little.
                if not is_promising and not has_tried_lowest:
                    damping.restart(lowest)
                    continue
                if not is_promising and damping.share > math.sqrt(rounding):
                    return None
            damping.reject()

    def _trial(self, solve: Callable[[np.ndarray], np.ndarray], shift: np.ndarray) -> Candidate:
        """The damped step, and then corrections with the same factor for as long as they gain.

        Each solves again for the residual that was really reached. So the first is geodesic
        acceleration, with the second derivative taken as a difference over the whole step.
        """
        z = -solve(self._rhs)
        promised = self._system.gain(self._rhs, z, shift)
        trained, residual = self._reached(z)
        for _ in range(MOST_CORRECTIONS):
            z = z - solve(self._system.rhs(residual) + shift * z)
            further, left = self._reached(z)
            if not loss_of(left) < loss_of(residual):
                break
            trained, residual = further, left
        return Candidate(trained, loss_of(residual), promised)

    def _reached(self, z: np.ndarray) -> tuple[Leaves, np.ndarray]:
        pairs = zip(self._start, self._system.change(z), strict=True)
        trained = [np.asarray(leaf + change, leaf.dtype) for leaf, change in pairs]
        return trained, self._residuals.at(trained)
