"""One step of damped Gauss–Newton: min ½ ‖r + J δ‖² + ½ μ ‖δ‖², by one factorisation for each μ.

Here J and δ are in the units of the parameters' scales.
"""

import abc
import math
from collections.abc import Callable, Sequence
from typing import ClassVar, NamedTuple, TypeAlias

import numpy as np

from ntkspec.linalg.factorising import Shifted
from ntkspec.training.newton.blocks import Block, errors
from ntkspec.training.newton.step_jacobian import StepJacobian, WrittenOut, step_jacobian

# Corrections end when so many in a row have each gained less than this share of the loss.
MOST_CORRECTIONS, IDLE_CORRECTIONS, LEAST_GAIN = 40, 3, 1e-3
FASTEST_FALL = 1 / 3
FIRST_RISE = 2

Solve: TypeAlias = Callable[[np.ndarray], np.ndarray]


class LinearSystem(abc.ABC):
    """The step as (A + μ) z = −b.

    Attributes:
        name: What a `Run` calls it.
        matrix: A, which has a row for each unknown.
    """

    name: ClassVar[str]
    matrix: Shifted

    @abc.abstractmethod
    def rhs(self, residual: np.ndarray) -> np.ndarray:
        """The right-hand side b, for the residual r."""

    @abc.abstractmethod
    def change(self, z: np.ndarray) -> np.ndarray:
        """The parameters' change δ for a solution z."""

    @abc.abstractmethod
    def gain(self, rhs: np.ndarray, z: np.ndarray, shift: np.ndarray) -> float:
        """How much lower the linearised loss is at the solution z, for μ = `shift`."""

    @abc.abstractmethod
    def least_shift(self) -> np.ndarray:
        """For each unknown, the μ that A's rounding calls for."""


class KernelSystem(LinearSystem):
    """A = J Jᵀ and b = r, with an unknown for each row."""

    name = "kernel"

    def __init__(self, jacobian: StepJacobian) -> None:
        self._jacobian, self.matrix = jacobian, jacobian.kernel()

    def rhs(self, residual: np.ndarray) -> np.ndarray:
        return residual

    def change(self, z: np.ndarray) -> np.ndarray:
        return self._jacobian.transposed_times(z)

    def gain(self, rhs: np.ndarray, z: np.ndarray, shift: np.ndarray) -> float:
        left = -shift * z
        return float((rhs - left) @ (rhs + left)) / 2

    def least_shift(self) -> np.ndarray:
        diagonal = self.matrix.diagonal
        return np.full_like(diagonal, self._jacobian.rounding * diagonal.sum())


class NormalEquations(LinearSystem):
    """A = Jᵀ J and b = Jᵀ r, with an unknown for each parameter."""

    name = "parameters"

    def __init__(self, jacobian: WrittenOut) -> None:
        self._jacobian, self.matrix = jacobian, jacobian.normal_matrix()

    def rhs(self, residual: np.ndarray) -> np.ndarray:
        return self._jacobian.transposed_times(residual)

    def change(self, z: np.ndarray) -> np.ndarray:
        return z

    def gain(self, rhs: np.ndarray, z: np.ndarray, shift: np.ndarray) -> float:
        return float(z @ (shift * z - rhs)) / 2

    def least_shift(self) -> np.ndarray:
        """Each has its own, so that parameters in far other units are still learnt."""
        diagonal = self.matrix.diagonal
        return self._jacobian.rounding * len(diagonal) * diagonal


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
    """Parameters to step to, the loss that they gain, and what the linearisation promised."""

    parameters: np.ndarray
    gained: float
    promised: float


class NotFiniteStepError(ValueError):
    """The network's gradients, or its outputs on fresh points, are not finite."""

    def __init__(self) -> None:
        super().__init__("the outputs or gradients are not finite")


class DampedStep:
    """The steps that can be taken from some parameters on some blocks, for any damping."""

    def __init__(self, blocks: Sequence[Block], start: np.ndarray, scales: np.ndarray) -> None:
        self._blocks, self._start, self._scales = blocks, start, scales
        self._rounding = max(block.program.network.rounding for block in blocks)
        jacobian = step_jacobian(blocks, start, scales)
        rows, parameters = jacobian.shape
        self._system: LinearSystem = (
            NormalEquations(jacobian)
            if isinstance(jacobian, WrittenOut) and rows > parameters
            else KernelSystem(jacobian)
        )
        self._residual = self._residual_at(start)
        if not (
            np.isfinite(self._system.matrix.diagonal).all() and np.isfinite(self._residual).all()
        ):
            raise NotFiniteStepError
        # A constant in the loss, however large, must not drown what can be gained.
        self._is_moved, self._depth = jacobian.is_moved(), jacobian.finest / jacobian.rounding
        self._loss = self._loss_of(self._residual)
        self._rhs = self._rhs_of(self._residual)
        self._last: tuple[Solve, np.ndarray] | None = None

    def take(self, damping: Damping) -> np.ndarray | None:
        """Raises the damping until the loss falls; None if it cannot, beyond its rounding."""
        trace, least = self._system.matrix.diagonal.sum(), self._system.least_shift()
        if not least.any():
            return None
        lowest, has_tried_lowest = least[least > 0].min() / trace, False
        # Only a run of good steps leads below the matrix's rounding, where noise can pass for gain.
        damping.share = max(damping.share or lowest, self._depth * lowest)
        while True:
            shift = np.maximum(damping.share * trace, least * min(1, damping.share / lowest))
            has_tried_lowest |= damping.share <= lowest
            if (solve := self._system.matrix.solver(shift)) is not None:
                self._last, trial = (solve, shift), self._trial(solve, shift)
                is_promising = trial.promised > self._rounding * self._loss
                if is_promising and trial.gained > 0:
                    damping.accept(ratio=trial.gained / trial.promised)
                    return trial.parameters
                # Much damping can hide a gain, and so can the rounding in a solution under little.
                if not is_promising and not has_tried_lowest:
                    damping.restart(lowest)
                    continue
                if not is_promising and damping.share > math.sqrt(self._rounding):
                    return None
            damping.reject()

    def shares_fitted(self, sizes: Sequence[int]) -> np.ndarray:
        """For each part of the rows, how much of the loss of any noise in it a step removes."""
        if self._last is None:
            return np.zeros(len(sizes))
        (solve, shift), owners = self._last, np.repeat(np.arange(len(sizes)), sizes)
        noise = np.random.default_rng(0).choice([-1.0, 1.0], len(owners))
        sides = (self._rhs_of(noise * (owners == part)) for part in range(len(sizes)))
        return 2 * np.array([self._system.gain(rhs, -solve(rhs), shift) for rhs in sides]) / sizes

    def _trial(self, solve: Solve, shift: np.ndarray) -> Candidate:
        """The damped step, and then the best of some corrections with the same factor.

        Each solves again for the residual that was really reached. So the first is geodesic
        acceleration, with the second derivative taken as a difference over the whole step. Mixing
        the later ones makes them converge over longer steps.
        """
        z = -solve(self._rhs)
        promised = self._system.gain(self._rhs, z, shift)
        best, least = self._reached(z)
        defects, corrected = list[np.ndarray](), list[np.ndarray]()
        residual, idle = least, 0
        while len(defects) < MOST_CORRECTIONS and idle < IDLE_CORRECTIONS:
            defects.append(self._rhs_of(residual) + shift * z)
            if not np.isfinite(defects[-1] @ defects[-1]):
                break
            corrected.append(z - solve(defects[-1]))
            parameters, residual = self._reached(z := _anderson_mixture(corrected, defects))
            gained = _gain(least, residual)
            idle = 0 if gained > LEAST_GAIN * self._loss_of(least) else idle + 1
            if gained > 0:
                best, least = parameters, residual
        return Candidate(best, _gain(self._residual, least), promised)

    def _loss_of(self, residual: np.ndarray) -> float:
        return float(np.sum((self._is_moved * residual) ** 2)) / 2

    def _rhs_of(self, residual: np.ndarray) -> np.ndarray:
        return self._system.rhs(self._is_moved * residual)

    def _reached(self, z: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        moved = self._start + self._scales * self._system.change(z)
        rounded = moved.astype(self._blocks[0].program.network.dtype).astype(float)
        return rounded, self._residual_at(rounded)

    def _residual_at(self, parameters: np.ndarray) -> np.ndarray:
        parts = []
        found = errors(self._blocks, parameters)
        for block, error in zip(self._blocks, found, strict=True):
            by_point = np.where(block.multipliers != 0, block.multipliers * error, 0)
            parts.append(by_point.reshape(-1, block.summed, error.shape[1]).sum(axis=1))
        return np.concatenate(parts, axis=None)


def _anderson_mixture(iterates: Sequence[np.ndarray], defects: Sequence[np.ndarray]) -> np.ndarray:
    """Their affine combination under the weights that best cancel the defects (Anderson, 1965)."""
    weights, *_ = np.linalg.lstsq(np.diff(defects, axis=0).T, defects[-1])
    return iterates[-1] - weights @ np.diff(iterates, axis=0)


def _gain(before: np.ndarray, after: np.ndarray) -> float:
    """How far the loss falls between two residuals; NaN if the second is not finite."""
    return float((before - after) @ (before + after)) / 2
