"""`Descent`: a run of Gauss–Newton, which keeps the best parameters that it meets."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from tqdm import tqdm

from ntkspec.backend.arrays import Leaves
from ntkspec.boundary.feedback import TrainingWarning, warn
from ntkspec.linalg import factorising
from ntkspec.objective.objective import Objective
from ntkspec.steering.balance import REFRESH_EVERY, weigher
from ntkspec.training.newton.residuals import Residuals
from ntkspec.training.newton.sides import KernelSide, ParameterSide
from ntkspec.training.newton.steps import WAY_OUT, Damping, NotFiniteError, Step
from ntkspec.training.outcome import CONVERGED, STALLED, STEP_CAP
from ntkspec.training.plan import Budget
from ntkspec.training.run import Run, run_of

# A step fits its batch's noise too, which averaging this share of the last steps evens out.
AVERAGED_SHARE = 0.1


class _Best(NamedTuple):
    """The parameters of the lowest loss so far, and each term's part of it."""

    trained: Leaves
    losses: np.ndarray

    @property
    def loss(self) -> float:
        return float(self.losses.sum())

    def or_better(self, trained: Leaves, losses: np.ndarray) -> "_Best":
        return _Best(trained, losses) if losses.sum() < self.loss else self


class Descent:
    """`damping` and `balance` are as `gauss_newton` describes them."""

    def __init__(self, objective: Objective, budget: Budget, damping: float, balance: bool) -> None:
        networks = objective.networks
        self._objective, self._budget, self._first_damping = objective, budget, damping
        self._has_batches = budget.has_minibatches(objective)
        self._sizes = list(map(budget.points_in_a_step, networks))
        rows = sum(n.layout.outputs * size for n, size in zip(networks, self._sizes, strict=True))
        parameters = objective.network.variables.size
        self._side = KernelSide if rows <= parameters else ParameterSide
        factorising.goes_to_device(min(rows, parameters), WAY_OUT)
        self._whole = Residuals.of(objective, factored=self._side.is_factored)
        self._weigher = weigher(objective, budget.batch_size) if balance else None

    def run(self, held_out: Objective | None, bar: tqdm) -> Run:
        """From the network's start. With batches, all the points are seen only at the checks."""
        budget, network = self._budget, self._objective.network
        threshold = budget.threshold(self._objective)
        tested = None if held_out is None else Residuals.of(held_out)
        now: Leaves = list(map(np.asarray, network.trained))
        best, iterates, average = _Best(now, self._first_losses(now)), self._iterates(now), now
        history, tests, step, status = [], dict[int, float](), 0, STEP_CAP
        while True:
            is_due = step % budget.check_every == 0
            if step and self._has_batches:
                average = _averaged(average, now, step)
                if is_due or step == budget.steps:
                    for trained in (now, average):
                        best = best.or_better(trained, self._whole.term_losses(trained))
            elif step:
                best = best.or_better(now, self._whole.term_losses(now))
            history.append(best.losses)
            if best.loss <= threshold:
                status = CONVERGED
            elif step < budget.steps:
                try:
                    now = next(iterates)
                except StopIteration:
                    status = STALLED
            is_last = step == budget.steps or status != STEP_CAP
            if is_due or is_last:
                if tested is not None:
                    tests[step] = tested.term_losses(best.trained).sum()
                if budget.callback is not None:
                    budget.callback(step, network.present(best.trained))
            if is_last:
                return self._result(np.array(history), tests, status, best.trained)
            step += 1
            bar.set_postfix_str(f"loss {best.loss:.3g}", refresh=False)
            bar.update()

    def _first_losses(self, trained: Leaves) -> np.ndarray:
        losses = self._whole.term_losses(trained)
        if not np.isfinite(losses).all():
            self._whole.gram.linearisation.finite_outputs()
        return losses

    def _iterates(self, trained: Leaves) -> Iterator[Leaves]:
        """The parameters after each step, for as long as one can be taken."""
        batches: Iterator[Residuals] = itertools.repeat(self._whole)
        if self._has_batches:
            batches = self._whole.batches(self._sizes, factored=self._side.is_factored)
        damping, weights_at, done = Damping(self._first_damping), self._weigher, 0
        factors = np.ones(len(self._sizes))
        for batch in batches:
            if weights_at is not None and done % REFRESH_EVERY == 0:
                factors = weights_at(trained)
            try:
                following = Step(self._side, batch.scaled(factors), trained).take(damping)
            except NotFiniteError:
                if not done:
                    raise ValueError("the gradients are not finite at some of the points") from None
                warn(f"the gradients are not finite after step {done}", TrainingWarning)
                return
            if following is not None:
                trained = following
            elif self._has_batches:  # The next one may still have something to gain.
                damping.restart(self._first_damping)
            elif weights_at is not None:  # The minimum of the user's own loss may lie elsewhere.
                damping.restart(self._first_damping)
                weights_at, factors = None, np.ones_like(factors)
                continue
            else:
                return
            done += 1
            yield trained

    def _result(
        self, history: np.ndarray, tests: dict[int, float], status: str, end: Leaves
    ) -> Run:
        return run_of(
            self._objective,
            end,
            losses=history.sum(axis=1),
            term_losses=history,
            projections=np.zeros((len(history), 0)),
            tests=tests,
            status=status,
            engine=self._side.name,
        )


def _averaged(average: Leaves, now: Leaves, step: int) -> Leaves:
    weight = 1 / (1 + AVERAGED_SHARE * (step - 1))
    return [np.asarray(old + weight * (new - old)) for old, new in zip(average, now, strict=True)]
