"""The steps that a forecast reports, the best among them, and those that need more products."""

import math

import numpy as np

from ntkspec.forecasting.krylov import Krylov
from ntkspec.theory.dynamics import Dynamics, spread_steps

MAX_STEPS = 10**12
REPORTED_STEPS = 110
SEARCHED_STEPS = 1000
# Swings under momentum β die out within this many steps over 1 − β. Each of those is searched.
SWINGS_LAST = 20
MOST_SWINGING_STEPS = 200_000


def reported_steps(last_step: int, best_step: int | None = None) -> np.ndarray:
    """Step 0, about 100 by ratio up to the last, and the best."""
    return np.union1d(spread_steps(last_step + 1, REPORTED_STEPS), [0, best_step or 0])


def best_step(
    krylov: Krylov, dynamics: Dynamics, last_step: int, added: np.ndarray | None = None
) -> int | None:
    """That of the lowest held-out loss: from many steps, and then ever finer ones.

    `added` is what noise adds to that loss at every step.
    """
    if not krylov.held_out.layouts:
        return None
    swinging = min(last_step, SWINGS_LAST / (1 - dynamics.momentum), MOST_SWINGING_STEPS)
    spread = spread_steps(last_step + 1, SEARCHED_STEPS)
    steps = np.unique(np.r_[np.arange(int(swinging)), reported_steps(last_step), spread])
    while True:
        parts = np.array_split(steps, math.ceil(len(steps) / SEARCHED_STEPS))
        losses = np.concatenate([krylov.test_losses(dynamics, part) for part in parts])
        best = int(np.argmin(losses if added is None else losses + added[steps]))
        low, high = steps[max(best - 1, 0)], steps[min(best + 1, len(steps) - 1)]
        if steps[best] - low <= 1 and high - steps[best] <= 1:
            return int(steps[best])
        between = np.linspace(low, high, REPORTED_STEPS).round().astype(np.int64)
        steps = np.union1d(between, steps[best])


def first_unmet(krylov: Krylov, dynamics: Dynamics, last_step: int, rtol: float) -> int | None:
    """The first of the reported steps for which there are too few products."""
    steps = reported_steps(last_step, best_step(krylov, dynamics, last_step))
    unmet = steps[krylov.curves(dynamics, steps).lack_products(rtol)]
    return int(unmet[0]) if unmet.size else None
