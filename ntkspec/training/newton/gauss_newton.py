"""`gauss_newton`: a run that learns every eigenvalue above its damping at once."""

import itertools
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from ntkspec.backend.arrays import Leaves, PyTree
from ntkspec.boundary import arguments
from ntkspec.boundary.feedback import TrainingWarning, progress_bar, warn
from ntkspec.linalg import factorising
from ntkspec.models.model import Filter, Options
from ntkspec.objective.objective import Objective, objective_of
from ntkspec.objective.terms import Term
from ntkspec.steering.balance import REFRESH_EVERY, weigher
from ntkspec.training.driver import Method, drive
from ntkspec.training.newton.damped_step import (
    WAY_OUT,
    DampedStep,
    Damping,
    KernelSystem,
    NormalEquations,
    NotFiniteError,
    Residuals,
)
from ntkspec.training.plan import Callback, Plan
from ntkspec.training.run import CONVERGED, STALLED, STEP_CAP, Outcome, Run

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


class _Iterate(NamedTuple):
    """The parameters after some steps, their recent average, and the best that have been seen."""

    step: int
    trained: Leaves
    average: Leaves
    best: _Best


class LevenbergMarquardt(Method):
    """`damping` and `balance` are those of `gauss_newton`.

    With batches, all the points are seen only at the plan's checks.
    """

    def __init__(self, objective: Objective, plan: Plan, damping: float, balance: bool) -> None:
        self.objective, self.plan, self._first_damping = objective, plan, damping
        self._has_batches = plan.has_minibatches(objective)
        self._sizes = list(map(plan.points_in_a_step, objective.networks))
        rows = sum(n.outputs * size for n, size in zip(objective.layouts, self._sizes, strict=True))
        parameters = objective.network.variables.size
        self._system = KernelSystem if rows <= parameters else NormalEquations
        factorising.require_size(min(rows, parameters), WAY_OUT)
        self._threshold, self._whole = plan.threshold(objective), Residuals.of(objective)
        self._weigher = weigher(objective, plan.batch_size) if balance else None

        start: Leaves = list(map(np.asarray, objective.network.trained))
        with np.errstate(all="ignore"):
            losses = self._whole.term_losses(start)
        if not np.isfinite(losses).all():
            self._whole.gram.linearisation.finite_outputs()
        self._now = _Iterate(0, start, start, _Best(start, losses))
        self._history, self._coming, self._is_stalled = [losses], self._iterates(start), False

    @property
    def step(self) -> int:
        return self._now.step

    @property
    def _has_converged(self) -> bool:
        return self._now.best.loss <= self._threshold

    @property
    def has_ended(self) -> bool:
        return self._has_converged or self._is_stalled or self.step == self.plan.steps

    def parameters(self) -> Leaves:
        return self._now.best.trained

    @np.errstate(all="ignore")  # A trial step may overflow, and is then rejected.
    def advance(self, most: int) -> None:
        if (trained := next(self._coming, None)) is None:
            self._is_stalled = True
            self.stop()
            return
        step, best = self.step + 1, self._now.best
        average = _averaged(self._now.average, trained, step) if self._has_batches else trained
        is_checked = step % self.plan.check_every == 0 or step == self.plan.steps
        self._move_to(_Iterate(step, trained, average, best), is_checked or not self._has_batches)

    @np.errstate(all="ignore")
    def stop(self) -> None:
        self._move_to(self._now, is_checked=self._has_batches)

    def _move_to(self, now: _Iterate, is_checked: bool) -> None:
        best, candidates = (
            now.best,
            [now.trained, now.average] if self._has_batches else [now.trained],
        )
        for trained in candidates if is_checked else []:
            best = best.or_better(trained, self._whole.term_losses(trained))
        self._history[now.step :] = [best.losses]
        self._now = now._replace(best=best)

    def outcome(self) -> Outcome:
        status = CONVERGED if self._has_converged else STALLED if self._is_stalled else STEP_CAP
        by_term = np.array(self._history)
        projections = np.zeros((len(by_term), 0))
        return Outcome(by_term.sum(axis=1), by_term, projections, status, self._system.name)

    def _iterates(self, trained: Leaves) -> Iterator[Leaves]:
        """The parameters after each step, for as long as one can be taken."""
        batches: Iterator[Residuals] = itertools.repeat(self._whole)
        if self._has_batches:
            batches = self._whole.batches(self._sizes)
        damping, weights_at, done = Damping(self._first_damping), self._weigher, 0
        factors = np.ones(len(self._sizes))
        for batch in batches:
            if weights_at is not None and done % REFRESH_EVERY == 0:
                factors = weights_at(trained)
            try:
                following = DampedStep(self._system, batch.scaled(factors), trained).take(damping)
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


def _averaged(average: Leaves, now: Leaves, step: int) -> Leaves:
    weight = 1 / (1 + AVERAGED_SHARE * (step - 1))
    return [np.asarray(old + weight * (new - old)) for old, new in zip(average, now, strict=True)]


def gauss_newton(
    network: object,
    x: PyTree,
    y: ArrayLike | None = None,
    *,
    steps: int = 100,
    tolerance: float | None = None,
    target_loss: float | None = None,
    balance: bool = False,
    batch_size: int | None = None,
    damping: float = 1e-3,
    test: tuple[PyTree, ArrayLike] | Mapping[str, Term] | None = None,
    test_every: int | None = None,
    callback: Callback | None = None,
    weights: ArrayLike | None = None,
    center: bool | None = None,
    width: int | None = None,
    seed: int = 0,
    dtype: DTypeLike | None = None,
    trainable: Filter | None = None,
    progress: bool | None = None,
) -> Run:
    """Minimises the squared loss by damped Gauss–Newton, with no rate to tune.

    A step is −Jᵀ (K + μ)⁻¹ r, with geodesic acceleration, so every eigenvalue of the kernel K above
    the damping μ is learnt at once. One that does not lower the loss is tried again with more
    damping. It takes a matrix as large as the rows (points × outputs) or the parameters, whichever
    are fewer, and time as the cube of that: beyond a few thousand, pass a `batch_size`.

    Args:
        network: As for `train`, and so are `x`, `y` and all the arguments not listed here. It may
            be a PyTorch module. For a loss of several parts, pass `(params, terms)`.
        steps: The most updates to make.
        balance: Whether to multiply each term's weight by that from `balance`, which is taken anew
            every 100 steps.
        batch_size: The points of each term in a step; all by default.
        damping: The first μ, as a share of the kernel's trace. From there it follows how well the
            steps do. With 0, the first step is as good as undamped.
        test_every: The steps between two held-out losses or callbacks; and with batches, between
            two losses on all the points. By default a hundredth of `steps`.

    Returns:
        The run, which ends at the best parameters that it met. `losses[t]` is your own loss on all
        the points, at the best within t steps, and `test_losses` are of the same parameters. The
        `status` is "stalled" if no step could lower the loss, as at the end of the precision.

    Raises:
        KeyboardInterrupt: On Ctrl-C, with the run so far as its `run`, as in `train`.

    Example:
        >>> import jax.numpy as jnp, numpy as np
        >>> t = np.linspace(0, 4, 20)
        >>> model = np.array([1.0, 1.0]), lambda p, t: p[0] * jnp.exp(-p[1] * t)
        >>> run = ns.gauss_newton(model, t, 3 * np.exp(-t / 2), tolerance=1e-10)
        >>> run.status, run.params.round(8)
        ('converged', array([3. , 0.5]))
    """
    plan = Plan(
        steps=steps,
        tolerance=tolerance,
        target_loss=target_loss,
        batch_size=batch_size,
        test_every=test_every,
        callback=callback,
    )
    damping = arguments.number("damping", damping, zero=True)
    options = Options(width=width, seed=seed, dtype=dtype, trainable=trainable)
    objective = objective_of(network, x, y, options, weights=weights, center=center)
    objective.require_steady("gauss_newton")
    objective.require_squarable()
    plan.require_use_of_checks(objective, test, for_batches=True)
    method = LevenbergMarquardt(objective, plan, damping, objective.is_to_be_balanced(balance))
    with progress_bar(plan.steps, "Gauss–Newton", " steps", progress) as bar:
        return drive(method, objective.held_out(test), bar)[0]
