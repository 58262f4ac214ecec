"""One step of damped Gauss–Newton, and the damping's course from step to step."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ntkspec.backend.arrays import Leaves
from ntkspec.linalg.factorising import Shifted
from ntkspec.training.newton.residuals import Residuals, loss_of
from ntkspec.training.newton.sides import Side

MOST_CORRECTIONS = 6
FASTEST_FALL = 1 / 3
FIRST_RISE = 2
WAY_OUT = "pass a batch_size, of a few thousand rows in all at most"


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


class Trial(NamedTuple):
    """Parameters to step to, their loss, and the gain that the linearisation promised."""

    trained: Leaves
    loss: float
    promised: float


class NotFiniteError(ArithmeticError):
    """The network's gradients are not finite."""


class Step:
    """The steps that can be taken from some parameters, for any damping."""

    def __init__(self, side: type[Side], residuals: Residuals, trained: Leaves) -> None:
        self._residuals, self._start = residuals, trained
        self._side = side(residuals.gram.at(trained), residuals.weights)
        self._matrix = Shifted(self._side.operator(), WAY_OUT)
        if not np.isfinite(self._matrix.diagonal).all():
            raise NotFiniteError
        residual = residuals.at(trained)
        self._loss, self._slope = loss_of(residual), self._side.slope(residual)

    def take(self, damping: Damping) -> Leaves | None:
        """Raises the damping until the loss falls; None if it cannot, beyond its rounding."""
        rounding, trace = self._residuals.gram.rounding, self._matrix.diagonal.sum()
        least = self._side.least_shift(self._matrix.diagonal)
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

    def _trial(self, solve: Callable[[np.ndarray], np.ndarray], shift: np.ndarray) -> Trial:
        """The damped step, and then corrections with the same factor for as long as they gain.

        Each solves again for the residual that was really reached. So the first is geodesic
        acceleration, with the second derivative taken as a difference over the whole step.
        """
        z = -solve(self._slope)
        promised = self._side.gain(self._slope, z, shift)
        trained, residual = self._reached(z)
        for _ in range(MOST_CORRECTIONS):
            z = z - solve(self._side.slope(residual) + shift * z)
            further, left = self._reached(z)
            if not loss_of(left) < loss_of(residual):
                break
            trained, residual = further, left
        return Trial(trained, loss_of(residual), promised)

    def _reached(self, z: np.ndarray) -> tuple[Leaves, np.ndarray]:
        pairs = zip(self._start, self._side.change(z), strict=True)
        trained = [np.asarray(leaf + change, leaf.dtype) for leaf, change in pairs]
        return trained, self._residuals.at(trained)
