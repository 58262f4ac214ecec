"""`gauss_newton`: a run that learns every eigenvalue above its damping at once."""

import functools
import math
import time
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax
import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from ntkspec.backend import placement
from ntkspec.backend.arrays import Leaves, PyTree
from ntkspec.boundary import arguments
from ntkspec.boundary.feedback import SEE_DIAGNOSE, TrainingWarning, progress_bar, warn
from ntkspec.models.model import Filter, Options
from ntkspec.objective.objective import objective_of
from ntkspec.objective.terms import Term
from ntkspec.training.driver import Method, drive, loss_at
from ntkspec.training.newton.damped_step import NotFiniteStepError
from ntkspec.training.newton.iteration import Iteration, Settings
from ntkspec.training.newton.state import GaussNewtonState
from ntkspec.training.plan import MAX_STEPS, Callback, Plan
from ntkspec.training.run import CONVERGED, OVERFITTED, STALLED, STEP_CAP, TIME_CAP, Outcome, Run

DEFAULT_STEPS, DEFAULT_STEPS_IN_TIME = 100, 600  # The window of time may take 450 to open.
CHECKS_WITHOUT_A_CAP = 10  # steps between two, in a run that only its seconds end
STUCK_ABOVE = 0.9  # of the first loss. A run that stalls there has learnt next to nothing.


class _Position(NamedTuple):
    """Where a run is. It is replaced whole, so that Ctrl-C cannot part its fields."""

    state: GaussNewtonState
    step: int = 0


class LevenbergMarquardt(Method):
    """Steps from a state, until the plan ends them or the clock passes the `deadline`."""

    def __init__(
        self, iteration: Iteration, state: GaussNewtonState, plan: Plan, deadline: float
    ) -> None:
        self.objective, self.plan = iteration.objective, plan
        self._iteration, self._deadline, self._is_late = iteration, deadline, False
        self._threshold, self._now = plan.threshold(self.objective), _Position(state)
        self._history = [state.term_losses]

    @property
    def step(self) -> int:
        return self._now.step

    @functools.cached_property
    def verdict_state(self) -> GaussNewtonState:
        """The last state, as it is to be judged once the run has ended."""
        return self._iteration.for_a_verdict(self._now.state)

    @property
    def _has_reached_its_goal(self) -> bool:
        return bool(self._now.state.loss <= self._threshold)

    @property
    def has_ended(self) -> bool:
        is_over = self._is_late or self.step == self.plan.steps
        return is_over or self._has_reached_its_goal or bool(self._now.state.is_stalled)

    def parameters(self) -> Leaves:
        return self._iteration.leaves(self._now.state.best)

    def advance(self, most: int) -> None:
        started, (before, done) = time.monotonic(), self._now
        try:
            state = self._iteration.following(before)
        except NotFiniteStepError as error:
            if not before.step:
                raise
            warn(f"{error} after step {before.step}", TrainingWarning)
            state = before._replace(is_stalled=np.array(True))
        step, now = done + int(state.step - before.step), time.monotonic()
        # The next step and the verdict may each take as long as this one, unless it has compiled.
        is_late = now + (2 * (now - started) if done else 0) > self._deadline
        is_late = bool(placement.from_first_process(np.array(is_late)))
        self._history[step:] = [state.term_losses]
        self._now, self._is_late = _Position(state, step), is_late

    def stop(self) -> None:
        """It gets no verdict, which would call the user's terms again: they may be what failed."""
        self.verdict_state = self._now.state

    def _status(self) -> str:
        judge, state = self._iteration.judge, self.verdict_state
        if self._has_reached_its_goal:
            return CONVERGED
        if judge.overfitting(state):
            return OVERFITTED
        if not math.isfinite(self._threshold) and judge.is_solved(state):
            return CONVERGED
        if state.is_stalled:
            return STALLED
        return STEP_CAP if self.step == self.plan.steps else TIME_CAP

    def outcome(self) -> Outcome:
        by_term, state = np.array(self._history[: self.step + 1]), self._now.state
        return Outcome(
            losses=by_term.sum(axis=1),
            term_losses=by_term,
            projections=np.zeros((len(by_term), 0)),
            status=self._status(),
            engine=self._iteration.engine(state),
            solver_state=state,
        )


def gauss_newton(
    network: object,
    x: PyTree,
    y: ArrayLike | None = None,
    *,
    steps: int | None = None,
    seconds: float | None = None,
    tolerance: float | None = None,
    target_loss: float | None = None,
    time_axis: int | None = None,
    resume: Run | None = None,
    test: tuple[PyTree, ArrayLike] | Mapping[str, Term] | None = None,
    test_every: int | None = None,
    callback: Callback | None = None,
    balance: bool | None = None,
    batch_size: int | None = None,
    damping: float = 1e-3,
    hold_back: bool = True,
    weights: ArrayLike | None = None,
    center: bool | None = None,
    width: int | None = None,
    seed: int = 0,
    dtype: DTypeLike | None = None,
    trainable: Filter | None = None,
    devices: Sequence[jax.Device] | None = None,
    progress: bool | None = None,
) -> Run:
    """Minimises the squared loss by damped Gauss–Newton, with nothing to tune.

    A step is −Jᵀ (K + μ)⁻¹ r, with geodesic acceleration, so every eigenvalue of the kernel K above
    the damping μ is learnt at once. A term that draws its points, or has many thousands, gives each
    step fresh ones from where its residual is large, summed into a few hundred rows. The rows grow
    when progress slows. `GaussNewton` takes the same steps in your own loop.

    Args:
        network: As for `train`, and so are `x`, `y` and all the arguments not listed here. It may
            be a PyTorch module. For a loss of several parts, pass `(params, terms)`.
        steps: The most updates to make: by default 100, or 600 with a `time_axis`, or any number
            if `seconds` is given.
        seconds: The most time to take, compiling included. It takes at least one step.
        time_axis: The column of the points that is time, in an initial-value problem. The solution
            is then learnt from its start onwards, which takes 90 to 450 steps. Until then, the
            latest parameters count as the best.
        resume: An earlier run of the same call, which may have been saved and loaded. This one goes
            on exactly as that would have, and its history and `steps` start there.
        test: Held-out points, or terms. The run then ends at the parameters that were best on
            them, so pass some if your targets are noisy.
        test_every: The steps between two records of the held-out loss, or two callbacks. By default
            a hundredth of `steps`, or 10 if only `seconds` is given.
        balance: Whether the steps weigh the terms as `balance` does, so that their units do not
            matter. By default they do. They return to your own weights if the terms disagree.
        batch_size: The points of each term in a step, if you want to fix them. Each is then a row.
        damping: The first μ, as a share of the kernel's trace. From there it follows how well the
            steps do. With 0, the first step is as good as undamped.
        hold_back: Whether to keep a tenth of a term's fixed points from the steps at first, to see
            if it is fitted between them too.
        devices: Those that share the rows of a step; by default those of your mesh.

    Returns:
        The run, which ends at the best parameters that it met. `losses[t]` is your own loss at the
        best within t steps, and `test_losses` are of the same parameters. Without a `tolerance` or
        `target_loss`, its `status` is "converged" if every term's residual has become negligible.

    Raises:
        KeyboardInterrupt: On Ctrl-C, with the run so far as its `run`, as in `train`.

    Warns:
        TrainingWarning: If it fitted its fixed points, and missed those that it had held back; if
            it stalled about where it began; or if it ended before it had come to the last time.

    Example:
        >>> import jax.numpy as jnp, numpy as np
        >>> t = np.linspace(0, 4, 20)
        >>> model = np.array([1.0, 1.0]), lambda p, t: p[0] * jnp.exp(-p[1] * t)
        >>> run = ns.gauss_newton(model, t, 3 * np.exp(-t / 2), tolerance=1e-10)
        >>> run.status, run.params.round(8)
        ('converged', array([3. , 0.5]))
    """
    deadline = math.inf
    if seconds is not None:
        deadline = time.monotonic() + arguments.number("seconds", seconds)
    is_uncapped = steps is None and seconds is not None
    if steps is None:
        steps = DEFAULT_STEPS if time_axis is None else DEFAULT_STEPS_IN_TIME
    plan = Plan(
        steps=MAX_STEPS if is_uncapped else steps,
        tolerance=tolerance,
        target_loss=target_loss,
        test_every=CHECKS_WITHOUT_A_CAP if is_uncapped and test_every is None else test_every,
        callback=callback,
    )
    if test is None and callback is None:
        arguments.refuse("applies only with test or callback", test_every=test_every)
    settings = Settings(
        time_axis=time_axis,
        balance=balance,
        batch_size=batch_size,
        damping=damping,
        hold_back=hold_back,
    )
    earlier = resume.solver_state if isinstance(resume, Run) else None
    if resume is not None and earlier is None:
        raise TypeError(
            "resume must be a Run that gauss_newton returned, or one loaded from its file"
        )
    options = Options(width=width, seed=seed, dtype=dtype, trainable=trainable)
    with placement.sharing(devices, (network, x, y, weights, test), (Term,)) as (mesh, given):
        network, x, y, weights, test = given
        objective = objective_of(network, x, y, options, weights=weights, center=center)
        held_out = objective.held_out(test)
        held_out_loss = None if held_out is None else loss_at(held_out)
        iteration = Iteration(objective, settings, mesh, held_out_loss)
        state = iteration.first_state() if earlier is None else iteration.resumed(earlier)
        method = LevenbergMarquardt(iteration, state, plan, deadline)
        total = None if is_uncapped else plan.steps
        with progress_bar(total, "Gauss–Newton", " steps", progress) as bar:
            run, _ = drive(method, held_out, bar)
    if problem := iteration.judge.overfitting(method.verdict_state):
        warn(problem, TrainingWarning)
    first, last = run.losses[[0, -1]]
    if run.status == STALLED and resume is None and last > STUCK_ABOVE * first:
        warn(
            f"Gauss–Newton stalled after {run.steps} steps, at a loss of {last:.3g} from "
            f"{first:.3g}. Unless that is its minimum, {SEE_DIAGNOSE}",
            TrainingWarning,
        )
    if (window := method.verdict_state.window) < 1 and not run.converged:
        warn(
            f"the run ended when it had come through {window:.0%} of the time axis, so later times "
            "are not learnt: give it more steps or seconds, or pass it as resume=",
            TrainingWarning,
        )
    return run
