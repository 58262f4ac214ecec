"""`Iteration`: from one state of a Gauss–Newton run to the next, for one objective.

A step depends on the state, the objective and the seed alone. So a run goes on from a saved state
exactly as it would have.
"""

import contextlib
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
from ntkspec.training.newton.blocks import Block
from ntkspec.training.newton.damped_step import (
    DampedStep,
    Damping,
    KernelSystem,
    NormalEquations,
    NotFiniteStepError,
)
from ntkspec.training.newton.judging import FIRST_WINDOW, Judge
from ntkspec.training.newton.sampling import Scope, TermSampler, samplers_of
from ntkspec.training.newton.state import GaussNewtonState as State
from ntkspec.training.newton.step_jacobian import KEPT_ENTRIES, WAY_OUT

# A step fits its batch's noise too, which averaging this share of the last steps evens out.
AVERAGED_SHARE = 0.1
UNITS_EVERY = 20  # steps
SAME_LOSS_WITHIN = 1e-3  # for a state that is resumed on the same points, on any machine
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
# Fixed points are then likely to be noisy, and their least squares need all of them.
NOISY_GROWTH = 4
# Points that were held back are then released, once the plateaus that are usual at first are over.
EARLY_STEPS = 75


@dataclass(frozen=True, kw_only=True)
class Settings:
    """Those of `GaussNewton` that shape a step."""

    time_axis: int | None = None
    balance: bool | None = None
    batch_size: int | None = None
    damping: float = 1e-3
    hold_back: bool = True

    def __post_init__(self) -> None:
        put = functools.partial(object.__setattr__, self)
        put("damping", arguments.number("damping", self.damping, zero=True))
        put("hold_back", arguments.flag("hold_back", self.hold_back))
        if self.time_axis is not None:
            put("time_axis", arguments.integer("time_axis", self.time_axis, -(2**31)))
        if self.balance is not None:
            put("balance", arguments.flag("balance", self.balance))
        if self.batch_size is not None:
            put("batch_size", arguments.integer("batch_size", self.batch_size, 1))


class Iteration:
    """An `earlier` one on the same mesh lends its compiled code to terms that compute as its do.

    Attributes:
        samplers: One for each term.
        judge: It chooses by the `held_out_loss`, if there is one.
    """

    samplers: list[TermSampler]

    def __init__(
        self,
        objective: Objective,
        settings: Settings,
        mesh: Mesh | None = None,
        held_out_loss: Callable[[Leaves, Leaves], float] | None = None,
        earlier: "Iteration | None" = None,
    ) -> None:
        objective.require_steady("gauss_newton")
        objective.require_squarable()
        self.objective, self._settings = objective, settings
        self._may_balance = len(objective.terms) > 1
        if settings.balance is not None:
            self._may_balance &= objective.is_to_be_balanced(settings.balance)
        self.samplers = samplers_of(
            objective,
            settings.batch_size,
            settings.time_axis,
            settings.hold_back,
            mesh,
            earlier.samplers if earlier else (),
        )
        self._first_blocks = np.array([sampler.first_blocks for sampler in self.samplers])
        self._parameters = objective.network.variables.size
        factorising.require_size(min(self._rows(self._first_blocks), self._parameters), WAY_OUT)
        points = sum(network.points for network in objective.networks)
        self._judged_every = min(math.ceil(points / JUDGED_POINTS), MOST_UNJUDGED)
        leaves = functools.partial(like, objective.network.trained)
        self.judge = Judge(
            self.samplers, held_out_loss and (lambda at: held_out_loss(leaves(at), []))
        )

    def leaves(self, parameters: np.ndarray) -> Leaves:
        """The trained ones, on the host, from a flat vector."""
        return like(self.objective.network.trained, parameters)

    def _rows(self, blocks: np.ndarray) -> int:
        return sum(each.rows(count) for each, count in zip(self.samplers, blocks, strict=True))

    def engine(self, state: State) -> str:
        """The side on which a step from that state solves."""
        is_kernel = self._rows(state.blocks) <= self._parameters
        return (KernelSystem if is_kernel else NormalEquations).name

    @property
    def _can_hold_back(self) -> bool:
        return any(sampler.is_held_back.any() for sampler in self.samplers)

    @property
    def _start(self) -> np.ndarray:
        return flattened(list(map(np.asarray, self.objective.network.trained))).astype(float)

    def first_state(self) -> State:
        """That at the network's own parameters."""
        start, window = self._start, 1.0 if self._settings.time_axis is None else FIRST_WINDOW
        found, terms = self.judge.of(start), len(self.samplers)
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
            highest=found.losses,
            holds_back=self._can_hold_back,
            fitted=found.fitted,
            unseen=found.unseen,
            lowest=found.losses,
            reviewed=found.losses,
        )
        return _as_arrays(state)

    def resumed(self, state: State) -> State:
        """An earlier run's. If this one has other points, it holds some of those back."""
        now = self._on_own_points(state)
        if np.allclose(now.term_losses, state.term_losses, rtol=SAME_LOSS_WITHIN, atol=0):
            return now
        losses, holds_back = now.term_losses, np.array(self._can_hold_back)
        return now._replace(fitted=losses, unseen=losses, holds_back=holds_back)

    def from_own_parameters(self, state: State) -> State:
        """One from the user's loop, who may have changed the parameters since."""
        state, start = self._on_own_points(state), self._start
        # A float32 module has rounded the parameters of float64 steps.
        if ((start == state.best) | (start == state.best.astype(np.float32))).all():
            return state
        return self._on_own_points(state._replace(best=start, latest=start, average=start))

    def _on_own_points(self, state: State) -> State:
        found = len(state.best), len(state.blocks)
        if found != (self._parameters, len(self.samplers)):
            raise ValueError(
                f"the state is of {found[0]:,} parameters and {found[1]} terms, and this problem "
                f"has {self._parameters:,} and {len(self.samplers)}"
            )
        losses = self.judge.of(state.best).losses
        return _as_arrays(state._replace(loss=losses.sum(), term_losses=losses, is_stalled=False))

    def following(self, state: State) -> State:
        """After one more step; or at the same one, and stalled.

        Raises:
            NotFiniteStepError: If the gradients are not.
        """
        side = min(self._rows(state.blocks), self._parameters)
        # A trial step may overflow, and is then rejected.
        with np.errstate(all="ignore"), factorising.threads_for(side):
            return _as_arrays(self._following(state))

    def _following(self, state: State) -> State:
        terms = self._blocks(state, self.judge.scope(state), state.latest)
        if state.step % UNITS_EVERY == 0:
            found = units.measured(terms, state.latest, state.influence, state.highest)
            state = state._replace(**found._asdict())
        weighted = zip(terms, self._factors(state), strict=True)
        blocks = [block.times(factor) for of_term, factor in weighted for block in of_term]
        damped = DampedStep(blocks, state.latest, state.scales)
        latest = damped.take(damping := Damping(float(state.damping)))
        state = state._replace(damping=self._settings.damping if latest is None else damping.share)
        if latest is None and self._is_whole(state):
            wider = self._with_more_to_fit(state)
            return self._following(wider) if wider else state._replace(is_stalled=True)
        state, fall = self._moved_to(state.latest if latest is None else latest, state), math.inf
        if _is_time_for_review(int(state.step)):
            state, fall = self._reviewed(state)
        may_grow = fall < GOOD_PROGRESS or state.step % SATURATION_EVERY == 0
        if may_grow and not self._is_whole(state):
            shares = damped.shares_fitted([sum(b.rows for b in of_term) for of_term in terms])
            state = state._replace(blocks=self._grown(state.blocks, shares, fall))
        return state

    def _blocks(self, state: State, scope: Scope, parameters: np.ndarray) -> list[list[Block]]:
        pairs = zip(self.samplers, map(int, state.blocks), strict=True)
        return [each.blocks(int(state.step), count, scope, parameters) for each, count in pairs]

    def for_a_verdict(self, state: State) -> State:
        """With the terms' sizes as they are at its best parameters, on all the points."""
        with np.errstate(all="ignore"), contextlib.suppress(NotFiniteStepError):
            terms = self._blocks(state, Scope(math.inf, holds_back=False), state.best)
            found = units.measured(terms, state.best, state.influence, state.highest)
            state = state._replace(sizes=found.sizes)
        return state

    def _factors(self, state: State) -> np.ndarray:
        return state.factors if state.is_balanced else np.ones_like(state.factors)

    def _is_whole(self, state: State) -> bool:
        pairs = zip(self.samplers, state.blocks, strict=True)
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
        if (is_whole := self._is_whole(state)) or is_due or state.window < 1:
            return self.judge.judged(state, with_average=not is_whole)
        return state

    def _reviewed(self, state: State) -> tuple[State, float]:
        """With more points or other weights if the loss has stopped; and by what factor it fell."""
        factors = self._factors(state)
        fall = (factors @ state.reviewed) / (factors @ state.lowest)
        state = state._replace(reviewed=state.lowest, lowest=np.full_like(state.lowest, np.inf))
        if state.window < 1:
            return state, math.inf
        if fall >= GOOD_PROGRESS:
            return state._replace(is_balanced=self._may_balance), fall
        if fall < NO_PROGRESS:
            is_balanced = state.is_balanced and self.judge.is_solved(state)
            holds_back = state.holds_back and state.step < EARLY_STEPS
            state = state._replace(holds_back=holds_back, is_balanced=is_balanced)
        return state, fall

    def _grown(self, blocks: np.ndarray, shares: np.ndarray, fall: float) -> np.ndarray:
        """New rows go to the terms with the highest `shares_fitted`, since those have too few."""
        is_noisy = fall < NO_PROGRESS and not any(each.is_drawn for each in self.samplers)
        wanted = (NOISY_GROWTH if is_noisy else GROWTH) * self._rows(blocks)
        fitted, least_share = blocks * shares, 0 if fall < GOOD_PROGRESS else SATURATED
        while self._rows(blocks) < wanted:
            can_grow = [self._can_grow(position, blocks) for position in range(len(blocks))]
            needs = np.where(can_grow, fitted / blocks, -np.inf)
            larger = blocks.copy()
            larger[np.argmax(needs)] += 1
            if needs.max() < least_share or not self._has_room(larger):
                break
            blocks = larger
        return np.asarray(blocks)

    def _can_grow(self, position: int, blocks: np.ndarray) -> bool:
        sampler = self.samplers[position]
        return sampler.can_grow and not sampler.is_whole(blocks[position])

    def _has_room(self, blocks: np.ndarray) -> bool:
        rows, entries = self._rows(blocks), max(each.entries for each in self.samplers)
        if rows > self._parameters:
            entries = self._parameters
        return min(rows, self._parameters) <= MOST_ROWS and rows * entries <= KEPT_ENTRIES


def _is_time_for_review(step: int) -> bool:
    turn = round(math.log(max(step, FIRST_REVIEW) / FIRST_REVIEW, REVIEW_SPACING))
    return step == round(FIRST_REVIEW * REVIEW_SPACING**turn)


def _as_arrays(state: State) -> State:
    return State(*map(np.asarray, state))
