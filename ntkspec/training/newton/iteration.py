"""`Iteration`: from one state of a Gauss–Newton run to the next, for one objective.

A step depends on the state, the objective and the seed alone. So a run goes on from a saved state
exactly as it would have.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from jax.sharding import Mesh

from ntkspec.backend.arrays import Leaves
from ntkspec.boundary import arguments
from ntkspec.linalg import factorising
from ntkspec.objective.objective import Objective
from ntkspec.tangents.linearisation import Linearisation
from ntkspec.tangents.rows import flattened, like
from ntkspec.training.newton import units
from ntkspec.training.newton.damped_step import DampedStep, Damping, KernelSystem, NormalEquations
from ntkspec.training.newton.sampling import Judgement, Scope, samplers_of
from ntkspec.training.newton.state import GaussNewtonState as State
from ntkspec.training.newton.step_jacobian import KEPT_ENTRIES, WAY_OUT

# A step fits its batch's noise too, which averaging this share of the last steps evens out.
AVERAGED_SHARE = 0.1
UNITS_EVERY = 20  # steps
# The loss is taken on about so many points a step: on more, only every few steps, up to so many.
JUDGED_POINTS, MOST_UNJUDGED = 16_384, 10

# Progress is reviewed after so many steps, and again whenever the run is so many times longer.
FIRST_REVIEW, REVIEW_SPACING = 20, 1.3
# If the loss has fallen by less than the first factor, the steps get so many times more rows.
GOOD_PROGRESS, GROWTH, MOST_ROWS = 10, 1.3, 4096
# So does, every few steps, a term in whose rows a step would fit this share of any noise.
SATURATED, SATURATION_EVERY = 0.8, 10
# If the loss has fallen by less than this, the terms may disagree, and get the user's own weights.
NO_PROGRESS = 1.1
# They get any points that were held back too, once the plateaus that are usual at first have passed.
EARLY_STEPS = 75

# A term is solved if its unseen residual is this share of its size, in root mean square.
SOLVED_BELOW = 1e-3
# Points that are held back show overfitting if their loss is so many times that of the others. At
# the second ratio nothing else is left to learn, and they are released.
OVERFITTED_FROM, RELEASED_FROM = 1e2, 1e4

# The window of time starts at this share. In a step it grows by the second if the residuals within
# it are below a share of their terms' sizes, and else by the third.
FIRST_WINDOW, FAST_GROWTH, SLOW_GROWTH = 0.1, 0.01, 0.002
LEARNT_BELOW = 1e-2


@dataclass(frozen=True, kw_only=True)
class Settings:
    """Those of `GaussNewton` that shape a step."""

    time_axis: int | None = None
    balance: bool | None = None
    batch_size: int | None = None
    damping: float = 1e-3

    def __post_init__(self) -> None:
        put = functools.partial(object.__setattr__, self)
        put("damping", arguments.number("damping", self.damping, zero=True))
        if self.time_axis is not None:
            put("time_axis", arguments.integer("time_axis", self.time_axis, -(2**31)))
        if self.balance is not None:
            put("balance", arguments.flag("balance", self.balance))
        if self.batch_size is not None:
            put("batch_size", arguments.integer("batch_size", self.batch_size, 1))


class Iteration:
    """`held_out_loss`, if it is given, says which parameters are the best."""

    def __init__(
        self,
        objective: Objective,
        settings: Settings,
        mesh: Mesh | None = None,
        held_out_loss: Callable[[Leaves, Leaves], float] | None = None,
    ) -> None:
        objective.require_steady("gauss_newton")
        objective.require_squarable()
        self.objective, self._settings = objective, settings
        self._may_balance = len(objective.terms) > 1
        if settings.balance is not None:
            self._may_balance &= objective.is_to_be_balanced(settings.balance)
        self._samplers = samplers_of(objective, settings.batch_size, settings.time_axis, mesh)
        self._first_blocks = np.array([sampler.first_blocks for sampler in self._samplers])
        self._parameters = objective.network.variables.size
        factorising.require_size(min(self._rows(self._first_blocks), self._parameters), WAY_OUT)
        points = sum(network.points for network in objective.networks)
        self._judged_every = min(math.ceil(points / JUDGED_POINTS), MOST_UNJUDGED)
        times = np.concatenate([each.times(each.points.x) for each in self._samplers])
        times = times[np.isfinite(times)]
        self._times = (times.min(), times.max()) if times.size else (0, 0)
        self._held_out_loss = held_out_loss and functools.lru_cache(4)(
            lambda content: held_out_loss(self.leaves(np.frombuffer(content)), [])
        )

    def leaves(self, parameters: np.ndarray) -> Leaves:
        """The trained ones, on the host, from a flat vector."""
        return like(self.objective.network.trained, parameters)

    def _rows(self, blocks: np.ndarray) -> int:
        return sum(each.rows(count) for each, count in zip(self._samplers, blocks, strict=True))

    def engine(self, state: State) -> str:
        """The side on which a step from that state solves."""
        is_kernel = self._rows(state.blocks) <= self._parameters
        return (KernelSystem if is_kernel else NormalEquations).name

    def _scope(self, state: State) -> Scope:
        return Scope(self._latest_time(state.window), bool(state.holds_back))

    def _latest_time(self, window: float) -> float:
        first, last = self._times
        return math.inf if window >= 1 else first + window * (last - first)

    def _judge(self, parameters: np.ndarray, window: float) -> Judgement:
        latest = self._latest_time(window)
        with np.errstate(all="ignore"):
            return Judgement(
                *np.transpose([each.judge(parameters, latest) for each in self._samplers])
            )

    @property
    def _start(self) -> np.ndarray:
        return flattened(list(map(np.asarray, self.objective.network.trained))).astype(float)

    def first_state(self) -> State:
        """That at the network's own parameters."""
        start, window = self._start, 1.0 if self._settings.time_axis is None else FIRST_WINDOW
        found, terms = self._judge(start, window), len(self._samplers)
        if not np.isfinite(found.losses).all():
            Linearisation(self.objective.networks).finite_outputs()
        state = State(
            step=0,
            loss=found.losses.sum(),
            term_losses=found.losses,
            best=start,
            latest=start,
            average=start,
            is_stalled=False,
            damping=self._settings.damping,
            blocks=self._first_blocks,
            window=window,
            is_balanced=self._may_balance,
            factors=np.ones(terms),
            scales=np.ones_like(start),
            influence=np.zeros_like(start),
            sizes=np.zeros(terms),
            holds_back=any(sampler.is_held_back.any() for sampler in self._samplers),
            fitted=found.fitted,
            unseen=found.unseen,
            lowest=found.losses,
            reviewed=found.losses,
        )
        return _as_arrays(state)

    def resumed(self, state: State, is_moved_to_start: bool = False) -> State:
        """A state from another call, with its loss taken on this objective's points.

        If it `is_moved_to_start`, the network's own parameters take the place of other best ones.
        """
        found = len(state.best), len(state.blocks)
        if found != (self._parameters, len(self._samplers)):
            raise ValueError(
                f"the state is of {found[0]:,} parameters and {found[1]} terms, and this problem "
                f"has {self._parameters:,} and {len(self._samplers)}"
            )
        start = self._start
        # A float32 module has rounded the parameters of float64 steps.
        is_kept = (start == state.best) | (start == state.best.astype(np.float32))
        if is_moved_to_start and not is_kept.all():
            state = state._replace(best=start, latest=start, average=start)
        losses = self._judge(state.best, state.window).losses
        return _as_arrays(state._replace(loss=losses.sum(), term_losses=losses, is_stalled=False))

    def following(self, state: State) -> State:
        """After one more step; or at the same one, and stalled.

        Raises:
            NotFiniteError: If the gradients are not.
        """
        side = min(self._rows(state.blocks), self._parameters)
        # A trial step may overflow, and is then rejected.
        with np.errstate(all="ignore"), factorising.threads_for(side):
            return self._following(state)

    def _following(self, state: State) -> State:
        scope = self._scope(state)
        pairs = zip(self._samplers, map(int, state.blocks), strict=True)
        terms = [each.blocks(int(state.step), count, scope, state.latest) for each, count in pairs]
        if state.step % UNITS_EVERY == 0:
            found = units.measured(terms, state.latest, state.influence)
            state = state._replace(**found._asdict())
        weighted = zip(terms, self._factors(state), strict=True)
        blocks = [block.times(factor) for of_term, factor in weighted for block in of_term]
        damped = DampedStep(blocks, state.latest, state.scales)
        latest = damped.take(damping := Damping(float(state.damping)))
        if latest is None:
            state = state._replace(damping=self._settings.damping)
            if self._is_whole(state):
                wider = self._with_more_to_fit(state)
                return (
                    self._following(wider) if wider else _as_arrays(state._replace(is_stalled=True))
                )
            latest = state.latest  # The next points may still have something to gain.
        else:
            state = state._replace(damping=damping.share)
        state = self._moved_to(latest, state)
        if _is_time_for_review(int(state.step)):
            state, is_slow = self._reviewed(state)
        else:
            is_slow = False
        if (is_slow or state.step % SATURATION_EVERY == 0) and not self._is_whole(state):
            shares = damped.shares_fitted([sum(b.rows for b in of_term) for of_term in terms])
            state = state._replace(blocks=self._grown(state.blocks, shares, is_slow))
        return _as_arrays(state)

    def _factors(self, state: State) -> np.ndarray:
        return state.factors if state.is_balanced else np.ones_like(state.factors)

    def _is_whole(self, state: State) -> bool:
        pairs = zip(self._samplers, state.blocks, strict=True)
        return all(sampler.is_whole(count) for sampler, count in pairs)

    def _with_more_to_fit(self, state: State) -> State | None:
        """For a run that has stalled: one step nearer to the user's own loss, if it can be."""
        if state.window < 1:
            return state._replace(window=min(1.0, state.window + FIRST_WINDOW))
        if state.holds_back:
            return state._replace(holds_back=False)
        return state._replace(is_balanced=False) if state.is_balanced else None

    def _moved_to(self, latest: np.ndarray, state: State) -> State:
        step, weight = int(state.step) + 1, 1 / (1 + AVERAGED_SHARE * state.step)
        average = state.average + weight * (latest - state.average)
        state = state._replace(step=step, latest=latest, average=average, is_stalled=False)
        is_due = step % self._judged_every == 0 or step < FIRST_REVIEW or _is_time_for_review(step)
        return self._judged(state) if is_due or state.window < 1 or self._is_whole(state) else state

    def _judged(self, state: State) -> State:
        """With what the loss of its latest parameters, and of their average, shows."""
        found = self._judge(state.latest, state.window)
        state = self._if_better(state.latest, found, state)
        state = state._replace(lowest=np.fmin(state.lowest, found.losses))
        if state.window < 1:
            is_learnt = (found.in_window <= LEARNT_BELOW**2 * state.sizes).all()
            window = min(1.0, state.window + (FAST_GROWTH if is_learnt else SLOW_GROWTH))
            return state._replace(window=window)
        if state.holds_back:
            is_apart = (found.unseen > RELEASED_FROM * found.fitted).any()
            state = state._replace(
                fitted=found.fitted, unseen=found.unseen, holds_back=not is_apart
            )
        if self._is_whole(state):
            return state
        return self._if_better(state.average, self._judge(state.average, state.window), state)

    def _if_better(self, parameters: np.ndarray, found: Judgement, state: State) -> State:
        """With those as its best, if they are."""
        # The difference comes first, since a term may be a large constant.
        is_better = np.sum(found.losses - state.term_losses) < 0
        if state.window < 1:  # The loss at later times says nothing yet.
            is_better = np.isfinite(found.losses).all()
        elif self._held_out_loss is not None:
            new, old = (self._held_out_loss(each.tobytes()) for each in (parameters, state.best))
            is_better = new < old
        if not is_better:
            return state
        return state._replace(best=parameters, loss=found.losses.sum(), term_losses=found.losses)

    def _reviewed(self, state: State) -> tuple[State, bool]:
        """With more points or other weights if the loss has stopped; and whether it is slow."""
        factors = self._factors(state)
        fall = (factors @ state.reviewed) / (factors @ state.lowest)
        state = state._replace(reviewed=state.lowest, lowest=np.full_like(state.lowest, np.inf))
        if state.window < 1:
            return state, False
        if fall >= GOOD_PROGRESS:
            return state._replace(is_balanced=self._may_balance), False
        if fall < NO_PROGRESS:
            is_balanced = state.is_balanced and self.is_solved(state)
            holds_back = state.holds_back and state.step < EARLY_STEPS
            state = state._replace(holds_back=holds_back, is_balanced=is_balanced)
        return state, True

    def _grown(self, blocks: np.ndarray, shares: np.ndarray, is_slow: bool) -> np.ndarray:
        """New rows go to the terms with the highest `shares_fitted`, since those have too few."""
        needed, wanted = blocks * shares, GROWTH * self._rows(blocks)
        while self._rows(blocks) < wanted:
            needs = [
                need if self._can_grow(i, blocks) else -1 for i, need in enumerate(needed / blocks)
            ]
            larger = blocks.copy()
            larger[np.argmax(needs)] += 1
            if max(needs) < (0 if is_slow else SATURATED) or not self._has_room(larger):
                break
            blocks = larger
        return blocks

    def _can_grow(self, position: int, blocks: np.ndarray) -> bool:
        sampler = self._samplers[position]
        return sampler.can_grow and not sampler.is_whole(blocks[position])

    def _has_room(self, blocks: np.ndarray) -> bool:
        rows, entries = self._rows(blocks), max(each.entries for each in self._samplers)
        if rows > self._parameters:
            entries = self._parameters
        return min(rows, self._parameters) <= MOST_ROWS and rows * entries <= KEPT_ENTRIES

    def is_solved(self, state: State) -> bool:
        """Whether every term's residual is negligible, on points that no step saw if it has any."""
        has_held_back = [sampler.is_held_back.any() for sampler in self._samplers]
        losses = np.maximum(state.term_losses, has_held_back * state.unseen)
        return bool((losses <= SOLVED_BELOW**2 * state.sizes).all())

    def overfitting(self, state: State) -> str | None:
        """What to say if a term's residual is far higher on such points, and not negligible."""
        is_apart = state.unseen > OVERFITTED_FROM * state.fitted
        for i in np.flatnonzero(is_apart & (state.unseen > SOLVED_BELOW**2 * state.sizes)):
            name = self.objective.layouts[i].term
            return (
                f"{'the network' if name is None else f'term {name!r}'} is fitted at its points "
                f"and not between them: its loss was {state.unseen[i]:.1e} on points that were "
                f"held back, and {state.fitted[i]:.1e} on the others. Give it more points, or a "
                "Term that draws them. If the targets are noisy, pass test=..."
            )
        return None


def _is_time_for_review(step: int) -> bool:
    turn = round(math.log(max(step, FIRST_REVIEW) / FIRST_REVIEW, REVIEW_SPACING))
    return step == round(FIRST_REVIEW * REVIEW_SPACING**turn)


def _as_arrays(state: State) -> State:
    return State(*map(np.asarray, state))
