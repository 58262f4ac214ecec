"""`Rule`: the optimiser, the steps and the accuracy that a forecast is for."""

import functools
import math
from dataclasses import dataclass

import numpy as np

from ntkspec.boundary import arguments
from ntkspec.theory.dynamics import Dynamics, spread_steps
from ntkspec.theory.krylov import Curves, Krylov
from ntkspec.theory.momentum import dynamics_of

MAX_STEPS = 10**12
REPORTED_STEPS, SEARCHED_STEPS = 110, 1000
# Swings under momentum β die out within this many steps over 1 − β. Each of those is searched.
SWINGS_LAST, MOST_SWINGING_STEPS = 20, 200_000
# `rtol` is relative to each loss, but to no less than this share of the first one.
LOSS_FLOOR = 1e-9


@dataclass(frozen=True)
class Rule:
    """What is forecast.

    Attributes:
        learning_rate: As optax takes it.
        momentum: Likewise.
        nesterov: Likewise.
        steps: The last one.
        rtol: The solver's error that is wanted, as a share of each loss.
        scale: The training loss over its mean: the number of points, if it sums over them.
        test_scale: The same for the held-out loss.
        is_adam: Whether momentum averages the gradients, as Adam's does, and does not sum them.
    """

    learning_rate: float
    momentum: float
    nesterov: bool
    steps: int
    rtol: float
    scale: int
    test_scale: int
    is_adam: bool

    def __post_init__(self) -> None:
        put = functools.partial(object.__setattr__, self)
        put("learning_rate", arguments.number("learning_rate", self.learning_rate))
        put("momentum", arguments.number("momentum", self.momentum, zero=True, below=1))
        put("nesterov", arguments.flag("nesterov", self.nesterov))
        put("steps", arguments.integer("steps", self.steps, 0, MAX_STEPS))
        put("rtol", arguments.number("rtol", self.rtol, below=1))

    @property
    def dynamics(self) -> Dynamics:
        """On the eigenvalues of the mean loss."""
        scale = self.scale * (1 - self.momentum if self.is_adam else 1)
        return dynamics_of(self.learning_rate, self.momentum, self.nesterov, scale=scale)

    @property
    def spaced_steps(self) -> np.ndarray:
        """Step 0, and about 100 by ratio up to the last."""
        return np.append(0, spread_steps(self.steps + 1, REPORTED_STEPS))

    def best_step(self, krylov: Krylov) -> int | None:
        """That of the lowest held-out loss: from many steps, and then ever finer ones."""
        if not krylov.test_targets.size:
            return None
        swinging = min(self.steps, SWINGS_LAST / (1 - self.momentum), MOST_SWINGING_STEPS)
        candidates = (
            np.arange(int(swinging)),
            self.spaced_steps,
            spread_steps(self.steps + 1, SEARCHED_STEPS),
        )
        steps = np.unique(np.concatenate(candidates))
        while True:
            parts = np.array_split(steps, math.ceil(len(steps) / SEARCHED_STEPS))
            losses = np.concatenate([krylov.test_losses(self.dynamics, part) for part in parts])
            best = int(losses.argmin())
            low, high = steps[max(best - 1, 0)], steps[min(best + 1, len(steps) - 1)]
            if steps[best] - low <= 1 and high - steps[best] <= 1:
                return int(steps[best])
            between = np.linspace(low, high, REPORTED_STEPS).round().astype(np.int64)
            steps = np.union1d(between, steps[best])

    def limit(self, largest: float) -> float:
        """The rate at which the mode of that eigenvalue stops decaying."""
        return self.dynamics.limit(math.log(largest)) if largest > 0 else math.inf

    def require_stable(self, largest: float) -> None:
        """Refuses a rate at or above the limit."""
        if largest > 0:
            self.dynamics.require_stable(math.log(largest), "this kernel")

    def reported_steps(self, best: int | None) -> np.ndarray:
        """The spaced ones, and the best."""
        return np.union1d(self.spaced_steps, best or 0)

    def first_unmet(self, krylov: Krylov) -> int | None:
        """The first of the reported steps for which there are too few products."""
        steps = self.reported_steps(self.best_step(krylov))
        unmet = steps[self.unmet(krylov.curves(self.dynamics, steps))]
        return int(unmet[0]) if unmet.size else None

    def unmet(self, curves: Curves) -> np.ndarray:
        """At which steps the solver's error is above `rtol`, and shows above the rounding."""
        allowed = self.rtol * floored(curves.losses)
        return (curves.solver_errors > np.maximum(allowed, curves.rounding_errors)).any(axis=0)


def floored(losses: np.ndarray) -> np.ndarray:
    """What errors in the two curves are measured against."""
    return np.maximum(losses, LOSS_FLOOR * losses[:, :1].max())
