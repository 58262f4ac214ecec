"""What to tell the user of a run that went wrong."""

import numpy as np

from ntkspec.networks.linearisation import Linearisation, not_finite
from ntkspec.objective.objective import Objective
from ntkspec.training.plan import Plan
from ntkspec.training.run import Run

AT_CHANCE_FROM = 0.85  # of the loss of the best constant output
FLAT_BELOW = 0.01  # of the outputs' spread over the points at the start
# A classifier at chance was thrown there if its loss spiked so far, or has risen so far for good.
SPIKE = 4
RELAPSE = 1.25
FEWEST_BATCHES = 10  # whose mean loss can show a rise
NO_GRADIENT = " If no rate helps, the gradient is not finite, like that of a root or a norm at 0."


def divergence(run: Run) -> str:
    """The warning for a run that has diverged."""
    first, last = run.losses[[0, -1]]
    if not np.isfinite(first):
        names = [name for name, losses in run.term_losses.items() if not np.isfinite(losses[0])]
        cause = not_finite(next(iter(names), None))
        return f"training diverged before its first step, where the loss is {first}: {cause}"
    is_sudden = run.steps == 1 and np.isnan(last)
    return (
        f"training diverged: the loss went from {first:.3g} to {last:.3g} in "
        f"{run.steps} steps. Lower the learning rate: see max_learning_rate."
    ) + (NO_GRADIENT if is_sudden else "")


def collapse(run: Run, objective: Objective, plan: Plan) -> str | None:
    """The warning for a run that has ended at chance, unless it was only too short or too slow."""
    if objective.has_terms or run.converged or not run.losses.max() > run.losses[0]:
        return None
    (term,), tenth = objective.terms, max(1, len(run.losses) // 10)
    chance = term.loss.of_best_constant(term.y, term.weights)
    if objective.recipe.reduction == "sum":
        chance *= plan.points_in_a_step(term.network) / term.network.points
    means = run.losses[len(run.losses) % tenth :].reshape(-1, tenth).mean(axis=1)
    if not means[-1] >= AT_CHANCE_FROM * chance > 0:
        return None
    start = max(run.losses[0], chance)
    shows_trend = tenth >= FEWEST_BATCHES or not plan.has_minibatches(objective)
    has_relapsed = shows_trend and means[-1] > RELAPSE * min(start, means.min())
    was_thrown = has_relapsed or run.losses.max() > SPIKE * start
    if not ((was_thrown and term.loss.classifies(term.y)) or _is_flat(run)):
        return None
    return (
        f"training collapsed: its loss ended at {means[-1]:.3g}, and a network that ignores its "
        f"input can reach {chance:.3g}. Units die or saturate at too high a rate: lower it."
    )


def _is_flat(run: Run) -> bool:
    """Whether the outputs have stopped depending on the input."""
    (network,) = run.trajectory.networks
    at = Linearisation.of([network]).outputs
    start, end = (
        at(own).reshape(network.points, -1) for own in (network.trained, run.trajectory.end)
    )
    spread = start.std(axis=0).max() or np.abs(end).max()  # Outputs may start at zero.
    return bool(end.std(axis=0).max() < FLAT_BELOW * spread)
