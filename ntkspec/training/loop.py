"""The compiled loop, for any objective, on the full batch or on minibatches."""

import functools
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from ntkspec.backend import programs
from ntkspec.backend.arrays import Array, Leaves, PyTree, bytes_in
from ntkspec.backend.precision import working_in
from ntkspec.models import inputs
from ntkspec.objective.objective import Objective
from ntkspec.training.evaluation import Data, Evaluation
from ntkspec.training.plan import Batch, OptaxPlan
from ntkspec.training.steering import Steering
from ntkspec.training.stepper import Stepper

CHUNK = 8192  # the most steps between two returns to Python
INDICES_PER_CHUNK = 2**18
STRIDE = 16  # brief steps, which a GPU takes without asking the host whether to go on
# A spike that recovers reaches a loss of about the width, however small the target.
RUNAWAY = 1e12
# A loop holds the state that it was given and the one that it makes, and temporaries as large.
STATES_HELD = 3
# To keep the parameters' change apart takes one more pass over them. That shows beside the passes
# of fewer points than this, and is then done only for a target within so many roundings of zero.
FEW_POINTS = 512
SMALL_TARGET_ROUNDINGS = 1e6


class Problem(NamedTuple):
    """What stays the same throughout a run.

    Attributes:
        data: The objective's arrays.
        threshold: The loss of a step at which the run has converged.
        total_weight: The sum of the points' weights, which is the size of an ordinary loss.
        cap: The step at which it ends.
    """

    data: Data
    threshold: Array
    total_weight: Array
    cap: Array


class State(NamedTuple):
    """A run after `step` updates.

    Attributes:
        moved: The trained leaves, or their change if the loop `keeps_change`.
        optimizer: Its state.
        written: The network's own state, such as its running statistics.
        ceiling: The loss from which the run has diverged, once the first is known.
        has_ended: Whether the last loss has been taken. The parameters then stay as they are.
    """

    step: jax.Array
    moved: Leaves
    optimizer: PyTree
    written: Leaves
    ceiling: jax.Array
    has_ended: jax.Array


class Chunk(NamedTuple):
    """A state after some `turns`, with a row of `records` for each, and room for more."""

    state: State
    records: jax.Array
    turns: jax.Array

    def fill(
        self,
        turn: Callable[["Chunk"], tuple[State, jax.Array]],
        going: Callable[["Chunk"], jax.Array],
        count: jax.Array,
        stride: int = 1,
    ) -> "Chunk":
        """Takes whole strides of turns, up to `count` turns in all, while it is `going`."""

        def one(now: Chunk) -> Chunk:
            state, record = turn(now)
            records = jax.lax.dynamic_update_index_in_dim(now.records, record, now.turns, axis=0)
            return Chunk(state, records, now.turns + 1)

        def several(now: Chunk) -> Chunk:
            return jax.lax.fori_loop(0, stride, lambda _, chunk: one(chunk), now)

        def has_room(now: Chunk) -> jax.Array:
            return going(now) & (now.turns + stride <= count)

        return jax.lax.while_loop(has_room, one if stride == 1 else several, self)


class Loop:
    """A turn of it takes the loss, and then one update unless the run ends there.

    `begin`, `advance` and `parameters` are compiled, and are to be called under `working`.

    Attributes:
        has_minibatches: Whether some term is sampled.
        keeps_change: Whether the parameters' change is kept apart from their start, so that a lazy
            run's small steps are not rounded away.
        chunk: The most turns in one call of `advance`.
    """

    def __init__(self, evaluation: Evaluation, plan: OptaxPlan, steering: Steering) -> None:
        objective = evaluation.objective
        self.evaluation, self.plan, self.dtype = evaluation, plan, objective.network.dtype
        self.steering = steering
        self.stepper = Stepper(plan.optimizer, objective.network.for_optimizer)
        self.has_minibatches = evaluation.has_minibatches
        self.keeps_change = _keeps_change(evaluation)
        indices = max(map(plan.points_in_a_step, filter(plan.samples, objective.terms)), default=1)
        self.chunk = int(np.clip(INDICES_PER_CHUNK // indices, 1, CHUNK))
        self._first_state = programs.reusable(self._state_at)
        self.advance = programs.reusable(self._advance)
        self.parameters = programs.reusable(self._parameters)

    def working(self) -> AbstractContextManager[None]:
        """The precision of the run."""
        return working_in(self.dtype, self.plan.precision)

    def problem(self, objective: Objective, probes: np.ndarray | None) -> Problem:
        """On the host, for the loop's own objective or any other with the same program."""
        threshold = self.plan.threshold(objective)
        return Problem(
            data=self.steering.prepared(self.evaluation.arrange(objective, probes)),
            threshold=np.asarray(-np.inf if self.has_minibatches else threshold, self.dtype),
            total_weight=np.asarray(objective.point_weights.sum(), self.dtype),
            cap=np.asarray(self.plan.steps, np.int32),
        )

    def size(self, problem: Problem) -> int:
        """About how many bytes the run takes on its device."""
        with self.working():
            _, state = programs.trace_of(self._state_at, problem.data.start)
        gradient, passes = bytes_in(problem.data.start), 0
        for engine, term in zip(
            self.evaluation.engines, self.evaluation.objective.terms, strict=True
        ):
            batch = engine.network.workspace(self.plan.points_in_a_step(term))
            passes += min(batch, engine.workspace()) if self.has_minibatches else engine.workspace()
        return bytes_in(problem) + STATES_HELD * (bytes_in(state) + gradient) + passes

    def begin(self, problem: Problem) -> tuple[Problem, State]:
        """The problem with its offsets, and the state at step 0."""
        data = self.evaluation.centred(problem.data)
        return problem._replace(data=data), self._first_state(data.start)

    def _state_at(self, start: Leaves) -> State:
        return State(
            step=jnp.int32(0),
            moved=jax.tree.map(jnp.zeros_like, start) if self.keeps_change else start,
            optimizer=self.stepper.init(start),
            written=list(map(jnp.asarray, self.evaluation.objective.network.variables.state)),
            ceiling=jnp.zeros((), self.dtype),
            has_ended=jnp.bool(False),
        )

    def _trained(self, problem: Problem, state: State) -> Leaves:
        if self.keeps_change:
            return jax.tree.map(jnp.add, problem.data.start, state.moved)
        return state.moved

    def _parameters(self, problem: Problem, state: State) -> Leaves:
        return self.stepper.evaluated(state.optimizer, self._trained(problem, state))

    def turn(
        self, problem: Problem, now: State, batches: Sequence[Batch | None] = ()
    ) -> tuple[State, jax.Array]:
        """The next state, and the record of this one."""
        steered = self.steering.at_step(problem.data, now.step)
        whole = self.evaluation.at_step(steered, now.written, now.step)
        data = self.evaluation.on_batches(whole, batches)
        at, trained = functools.partial(self.evaluation.at, data), self._trained(problem, now)
        record, descended, gradient = at(trained)
        updates, optimizer = self.stepper.update(
            now.optimizer, trained, descended, gradient, lambda other: at(other).descended
        )
        # The loss of a term that draws its points is taken on the draw that no step sees.
        judged = [None if batch is None or batch.drawn else batch for batch in batches]
        has_draws = any(batch and batch.drawn for batch in batches)
        if has_draws or self.stepper.evaluates_elsewhere(optimizer):
            shown = self.evaluation.on_batches(whole, judged)
            record = self.evaluation.at(shown, self._parameters(problem, now)).record
        loss = record[0]
        first_ceiling = RUNAWAY * jnp.maximum(loss, problem.total_weight)
        ceiling = jnp.where(now.step == 0, first_ceiling, now.ceiling)
        goes_on = (now.step < problem.cap) & (problem.threshold < loss) & (loss < ceiling)
        goes_on &= ~now.has_ended
        # To hold the optimiser's state still would have XLA copy it at every step.
        if self.stepper.evaluates_elsewhere(optimizer):
            optimizer = optax.tree.where(goes_on, optimizer, now.optimizer)
        updates = [jnp.where(goes_on, update, 0) for update in updates]
        moved, step = optax.apply_updates(now.moved, updates), now.step + goes_on.astype(jnp.int32)
        after = self.evaluation.state_after(data, trained, now.written)
        written = optax.tree.where(goes_on, after, now.written)
        return State(step, moved, optimizer, written, ceiling, has_ended=~goes_on), record

    def _advance(
        self, problem: Problem, state: State, count: jax.Array, batches: Sequence[Batch | None]
    ) -> Chunk:
        def turn(now: Chunk) -> tuple[State, jax.Array]:
            return self.turn(problem, now.state, inputs.take(batches, now.turns))

        def going(now: Chunk) -> jax.Array:
            return ~now.state.has_ended

        chunk = self.empty_chunk(problem, state, self.chunk)
        if all(engine.is_brief() for engine in self.evaluation.engines):
            chunk = chunk.fill(turn, going, count, stride=STRIDE)
        return chunk.fill(turn, going, count)

    def empty_chunk(self, problem: Problem, state: State, rows: int) -> Chunk:
        """One that starts from a run's state, or from those of several lanes."""
        shape = rows, *state.step.shape, self.evaluation.record_length(problem.data)
        return Chunk(state, jnp.zeros(shape, self.dtype), turns=jnp.uint32(0))


def _keeps_change(evaluation: Evaluation) -> bool:
    objective = evaluation.objective
    if evaluation.has_minibatches or not objective.recipe.center:
        return False
    is_costly = objective.network.points < FEW_POINTS and evaluation.engines[0].name == "dense"
    is_needed = objective.target_size < SMALL_TARGET_ROUNDINGS * objective.network.rounding
    return is_needed or not is_costly
