"""How a run went, and why it stopped."""

from typing import NamedTuple

import jax
import numpy as np

from ntkspec.backend import placement
from ntkspec.training.loop import Loop, Problem, State

STATUSES = CONVERGED, STEP_CAP, DIVERGED = "converged", "step_cap", "diverged"
STALLED = "stalled"  # Only Gauss–Newton can tell that no step would help.
# A run whose loss rose by this factor, and did not come back, has diverged too.
SPIKE = 10
STALLED_ABOVE = 0.99  # of the highest loss in a run's last tenth
# Sums whose order varies, as a GPU's do, can move the outputs by several of their roundings.
ROUNDINGS_OF_NOISE = 10


class Outcome(NamedTuple):
    """A finished run, on the host.

    Attributes:
        losses: From step 0.
        term_losses: Each term's part of them, (steps + 1, terms).
        projections: The residual's, on each probe, at the same steps.
        status: Why it stopped.
        offset_size: The root mean square of the initial outputs, if they were subtracted.
    """

    losses: np.ndarray
    term_losses: np.ndarray
    projections: np.ndarray
    status: str
    offset_size: float

    @classmethod
    def of(
        cls,
        loop: Loop,
        problem: Problem,
        state: State,
        records: np.ndarray,
        whole_losses: np.ndarray | None = None,
    ) -> "Outcome":
        """From a run's end. If the records are of batches, some `whole_losses` are judged."""
        offsets = [points.offset for points in problem.data.terms]
        threshold, weight, ceiling, offsets = placement.gather(
            (problem.threshold, problem.total_weight, state.ceiling, jax.tree.leaves(offsets))
        )
        offset_size = max(
            (np.sqrt(np.mean(each.astype(float) ** 2)) for each in offsets), default=0
        )
        rounding = ROUNDINGS_OF_NOISE * loop.evaluation.objective.network.rounding * offset_size
        losses, term_losses, projections = loop.evaluation.split(records.astype(float))
        curve = losses if whole_losses is None else whole_losses
        if not (losses[-1] < ceiling and np.isfinite(curve[-1])):
            status = DIVERGED
        elif curve[-1] <= threshold:
            status = CONVERGED
        else:
            status = DIVERGED if _is_stranded(curve, noise=weight * rounding**2 / 2) else STEP_CAP
        return cls(losses, term_losses, projections, status, float(offset_size))


def _is_stranded(losses: np.ndarray, noise: float) -> bool:
    """Whether a spike has left the run stuck about where it began, or above, as it does if it kills
    the units. A rise to the loss that rounding alone can give, `noise`, is no spike."""
    first, last = losses[0], losses[-1]
    is_stalled = last >= STALLED_ABOVE * losses[max(len(losses) * 9 // 10 - 1, 0) :].max()
    return bool(is_stalled and last > first / 2 > 0 and losses.max() > SPIKE * max(first, noise))
