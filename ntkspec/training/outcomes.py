"""Why an optax run stopped, and what to tell the user of one that went wrong."""

import jax
import numpy as np

from ntkspec.backend import placement
from ntkspec.boundary.feedback import SEE_DIAGNOSE
from ntkspec.objective.objective import Objective
from ntkspec.tangents.linearisation import Linearisation, not_finite
from ntkspec.training.loop import Loop, Problem, State
from ntkspec.training.plan import Plan
from ntkspec.training.run import CONVERGED, DIVERGED, STEP_CAP, Outcome, Run

# A run whose loss rose by this factor, and did not come back, has diverged too.
SPIKE = 10
STALLED_ABOVE = 0.99  # of the highest loss in a run's last tenth
# Sums whose order varies, as a GPU's do, can move the outputs by several of their roundings.
ROUNDINGS_OF_NOISE = 10

AT_CHANCE_FROM = 0.85  # of the loss of the best constant output
FLAT_BELOW = 0.01  # of the outputs' spread over the points at the start
# A classifier at chance was thrown there if its loss spiked so far, or has risen so far for good.
THROWN_BY = 4
RELAPSE = 1.25
FEWEST_STEPS = 50  # after which a loss that has never risen may have stalled
FEWEST_BATCHES = 10  # whose mean loss can show a rise
NO_GRADIENT = " If no rate helps, the gradient is not finite, like that of a root or a norm at 0."


def outcome_of(
    loop: Loop,
    problem: Problem,
    state: State,
    records: np.ndarray,
    whole_losses: np.ndarray | None = None,
) -> Outcome:
    """From a run's end. If the records are of batches, some `whole_losses` are judged."""
    offsets = [points.offset for points in problem.data.terms]
    threshold, weight, ceiling, offsets = placement.gather(
        (problem.threshold, problem.total_weight, state.ceiling, jax.tree.leaves(offsets))
    )
    offset_size = max((np.sqrt(np.mean(each.astype(float) ** 2)) for each in offsets), default=0)
    rounding = ROUNDINGS_OF_NOISE * loop.evaluation.objective.network.rounding * offset_size
    losses, term_losses, projections = loop.evaluation.split(records.astype(float))
    curve = losses if whole_losses is None else whole_losses
    if not (losses[-1] < ceiling and np.isfinite(curve[-1])):
        status = DIVERGED
    elif curve[-1] <= threshold:
        status = CONVERGED
    else:
        status = DIVERGED if _is_stranded(curve, noise=weight * rounding**2 / 2) else STEP_CAP
    engine = loop.evaluation.engines[0].name
    return Outcome(losses, term_losses, projections, status, engine, float(offset_size))


def _is_stranded(losses: np.ndarray, noise: float) -> bool:
    """Whether a spike has left the run stuck about where it began, or above, as it does if it kills
    the units. A rise to the loss that rounding alone can give, `noise`, is no spike."""
    first, last = losses[0], losses[-1]
    is_stalled = last >= STALLED_ABOVE * losses[max(len(losses) * 9 // 10 - 1, 0) :].max()
    return bool(is_stalled and last > first / 2 > 0 and losses.max() > SPIKE * max(first, noise))


def divergence(run: Run) -> str:
    """The warning for a run that has diverged."""
    first, last = run.losses[[0, -1]]
    if not np.isfinite(first):
        names = [name for name, losses in run.term_losses.items() if not np.isfinite(losses[0])]
        cause = not_finite(next(iter(names), None))
        return (
            f"training diverged before its first step, where the loss is {first}: {cause}. "
            f"{SEE_DIAGNOSE}"
        )
    is_sudden = run.steps == 1 and np.isnan(last)
    return (
        f"training diverged: the loss went from {first:.3g} to {last:.3g} in "
        f"{run.steps} steps. Lower the learning rate: see max_learning_rate."
    ) + f"{NO_GRADIENT if is_sudden else ''} {SEE_DIAGNOSE}"


def collapse(run: Run, objective: Objective, plan: Plan) -> str | None:
    """The warning for a run that has ended at chance, unless it was only too short or too slow."""
    has_risen = run.losses.max() > run.losses[0]
    can_stall = run.steps >= FEWEST_STEPS and not objective.network.model.is_built_in
    if objective.has_terms or run.converged or not (has_risen or can_stall):
        return None
    (term,), tenth = objective.terms, max(1, len(run.losses) // 10)
    chance = term.loss.of_best_constant(term.y, term.weights)
    if objective.recipe.reduction == "sum":
        chance *= plan.points_in_a_step(term) / term.network.points
    means = run.losses[len(run.losses) % tenth :].reshape(-1, tenth).mean(axis=1)
    if not means[-1] >= AT_CHANCE_FROM * chance > 0:
        return None
    start = max(run.losses[0], chance)
    shows_trend = tenth >= FEWEST_BATCHES or not plan.has_minibatches(objective)
    has_relapsed = shows_trend and means[-1] > RELAPSE * min(start, means.min())
    was_thrown = has_relapsed or run.losses.max() > THROWN_BY * start
    if not ((was_thrown and term.loss.classifies(term.y)) or _is_flat(run)):
        return None
    ending = (
        f"its loss ended at {means[-1]:.3g}, and a network that ignores its input can reach "
        f"{chance:.3g}."
    )
    if not has_risen:
        return f"training stalled: {ending} {SEE_DIAGNOSE}"
    return (
        f"training collapsed: {ending} Units die or saturate at too high a rate: lower it. "
        f"{SEE_DIAGNOSE}"
    )


def _is_flat(run: Run) -> bool:
    """Whether the outputs have stopped depending on the input."""
    (network,) = run.trajectory.networks
    at = Linearisation([network]).outputs
    start, end = (
        at(leaves).reshape(network.points, -1) for leaves in (network.trained, run.trajectory.end)
    )
    spread = start.std(axis=0).max() or np.abs(end).max()  # Outputs may start at zero.
    return bool(end.std(axis=0).max() < FLAT_BELOW * spread)
