"""The loop over all the points at every step."""

import functools
from contextlib import AbstractContextManager
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from ntkspec.backend import placement, programs
from ntkspec.backend.arrays import Array, Leaves, PyTree, bytes_in
from ntkspec.backend.precision import working_in
from ntkspec.networks import inputs
from ntkspec.networks.network import Network
from ntkspec.training.data import Data
from ntkspec.training.engine import Engine
from ntkspec.training.loop import (
    CHUNK,
    CONVERGED,
    DIVERGED,
    RUNAWAY,
    SPIKE,
    STATES_HELD,
    STEP_CAP,
    Outcome,
    noise_floor,
)
from ntkspec.training.plan import Plan
from ntkspec.training.stepper import Stepper

STALLED_ABOVE = 0.99  # of the highest loss in a run's last tenth
STRIDE = 16  # brief steps, which a GPU takes without asking the host whether to go on


class Problem(NamedTuple):
    """The arrays of one run, those per point as the engine arranged them."""

    start: Leaves
    fixed: Leaves
    inputs: PyTree
    y: Array
    weights: Array
    probes: Array
    threshold: Array

    @classmethod
    def of(cls, engine: Engine, network: Network, data: Data) -> "Problem":
        """Arranges a run's data, on the host. The engine may be that of another seed's network."""
        x, slots = engine.arrange(inputs.cast(data.x, network.dtype))

        def arranged(array: np.ndarray) -> np.ndarray:
            result = array[slots].astype(network.dtype)
            result[slots < 0] = 0
            return result

        return cls(
            start=network.trained,
            fixed=network.fixed,
            inputs=x,
            y=arranged(data.y),
            weights=arranged(data.weights),
            probes=np.moveaxis(arranged(data.probes), -1, 0),
            threshold=np.asarray(data.threshold, network.dtype),
        )


class State(NamedTuple):
    """A run after `step` steps.

    Attributes:
        step: The steps taken.
        change: Kept apart from the start, so that float32 does not round small steps away.
        optimizer: Its state.
        loss: Where the gradient was taken.
        grads: That gradient.
        record: The loss of the parameters to evaluate, then their residual's projections.
        offset: What is subtracted from the outputs.
        ceiling: The loss from which the run has diverged.
    """

    step: jax.Array
    change: Leaves
    optimizer: PyTree
    loss: jax.Array
    grads: Leaves
    record: jax.Array
    offset: jax.Array
    ceiling: jax.Array


class _Point(NamedTuple):
    outputs: jax.Array
    grads: Leaves
    record: jax.Array


class _Strides(NamedTuple):
    state: State
    records: jax.Array
    going: jax.Array


class FullBatch:
    """The loop of one run. `begin`, `advance` and `parameters` are compiled, under `working`."""

    def __init__(self, engine: Engine, plan: Plan) -> None:
        self.engine, self.plan = engine, plan
        self.stepper = Stepper(plan.optimizer, engine.network.for_optimizer)
        self.begin, self.advance = programs.reusable(self._begin), programs.reusable(self._advance)
        self.parameters = programs.reusable(self._parameters)

    def working(self) -> AbstractContextManager[None]:
        """The precision of the run."""
        return working_in(self.engine.network.dtype, self.plan.precision)

    def size(self, problem: Problem) -> int:
        """About how many bytes the run takes on its device."""
        with self.working():
            _, inner = programs.trace_of(self.stepper.init, problem.start)
        change_and_grads = 2 * bytes_in(problem.start)
        records = CHUNK * (1 + len(problem.probes)) * problem.y.dtype.itemsize
        state = change_and_grads + bytes_in((inner, problem.y))
        return bytes_in(problem) + STATES_HELD * state + records + self.engine.workspace()

    def _evaluate(self, problem: Problem, trained: Leaves, offset: jax.Array) -> _Point:
        def total(outputs: jax.Array, arrays: PyTree) -> Array:
            y, weights, offset = arrays
            return self.plan.total(outputs - offset, y, weights, self.engine.network.output_shape)

        arrays, slope = (problem.y, problem.weights, offset), jax.grad(total)
        outputs, grads = self.engine.run(trained, problem.fixed, problem.inputs, arrays, slope)
        record = jnp.asarray(total(outputs, arrays))[None]
        if len(problem.probes):
            residual = problem.y - (outputs - offset)
            projections = jnp.tensordot(problem.probes, residual, outputs.ndim, precision="highest")
            record = jnp.append(record, projections)
        return _Point(outputs, grads, record)

    def _begin(self, problem: Problem) -> State:
        offset = jnp.zeros_like(problem.y)
        if self.plan.center:
            offset = self._evaluate(problem, problem.start, offset).outputs
        _, grads, record = self._evaluate(problem, problem.start, offset)
        return State(
            step=jnp.int32(0),
            change=[jnp.zeros_like(leaf) for leaf in problem.start],
            optimizer=self.stepper.init(problem.start),
            loss=record[0],
            grads=grads,
            record=record,
            offset=offset,
            ceiling=RUNAWAY * jnp.maximum(record[0], problem.weights.sum()),
        )

    def going(self, problem: Problem, now: State, until: jax.Array) -> jax.Array:
        """Whether the run has another step to take."""
        return (now.step < until) & _is_undecided(now.record[0], problem, now)

    def step(self, problem: Problem, now: State) -> State:
        """One update."""

        def at(trained: Leaves) -> _Point:
            return self._evaluate(problem, trained, now.offset)

        trained = _sum(problem.start, now.change)
        updates, inner = self.stepper.update(
            now.optimizer, trained, now.loss, now.grads, lambda other: at(other).record[0]
        )
        change = optax.apply_updates(now.change, updates)
        _, grads, record = at(_sum(problem.start, change))
        after = now._replace(
            step=now.step + 1, change=change, optimizer=inner, loss=record[0], grads=grads
        )
        if self.stepper.evaluates_elsewhere(inner):
            record = at(self._parameters(problem, after)).record
        return after._replace(record=record)

    def outcome(self, problem: Problem, state: State, history: list[np.ndarray]) -> Outcome:
        """How a run went, from its last state and the chunks of its records."""
        threshold, weights, ceiling, offset = placement.gather(
            (problem.threshold, problem.weights, state.ceiling, state.offset)
        )
        records = np.concatenate(history).astype(float)
        offset_size = float(np.sqrt(np.mean(offset.astype(float) ** 2)))
        noise = noise_floor(offset_size, self.engine.network.rounding, float(weights.sum()))
        return Outcome(
            losses=records[:, 0],
            projections=records[:, 1:],
            status=_status(records[:, 0], threshold.item(), ceiling.item(), noise),
            offset_size=offset_size,
        )

    def _parameters(self, problem: Problem, state: State) -> Leaves:
        return self.stepper.evaluated(state.optimizer, _sum(problem.start, state.change))

    def _advance(self, problem: Problem, state: State, until: jax.Array) -> tuple[State, jax.Array]:
        """Steps on to `until`, and returns the records of those steps."""

        def going(carry: tuple[State, jax.Array]) -> jax.Array:
            return self.going(problem, carry[0], until)

        def step(carry: tuple[State, jax.Array]) -> tuple[State, jax.Array]:
            now, records = carry
            after, row = self.step(problem, now), now.step - state.step
            return after, jax.lax.dynamic_update_index_in_dim(records, after.record, row, 0)

        start = state, jnp.zeros((CHUNK, *state.record.shape), state.record.dtype)
        if self.engine.is_brief():
            start = self._in_strides(problem, *start, until)
        return jax.lax.while_loop(going, step, start)

    def _in_strides(
        self, problem: Problem, state: State, records: jax.Array, until: jax.Array
    ) -> tuple[State, jax.Array]:
        """Takes whole strides towards `until`. One in which the run ends is taken back."""

        def step(now: State, _: None) -> tuple[State, jax.Array]:
            after = self.step(problem, now)
            return after, after.record

        def stride(carry: _Strides) -> _Strides:
            after, rows = jax.lax.scan(step, carry.state, length=STRIDE)
            going = _is_undecided(rows[:, 0], problem, after).all()
            records = jax.lax.dynamic_update_slice_in_dim(
                carry.records, rows, carry.state.step - state.step, axis=0
            )
            kept = jax.tree.map(functools.partial(jax.lax.select, going), after, carry.state)
            return _Strides(kept, records, going)

        last = jax.lax.while_loop(
            lambda carry: carry.going & (carry.state.step + STRIDE <= until),
            stride,
            _Strides(state, records, self.going(problem, state, until)),
        )
        return last.state, last.records


def _is_undecided(loss: jax.Array, problem: Problem, state: State) -> jax.Array:
    """Whether a loss means neither convergence nor divergence."""
    return (loss > problem.threshold) & (loss < state.ceiling)


def _sum(start: Leaves, change: Leaves) -> Leaves:
    return [a + b for a, b in zip(start, change, strict=True)]


class FullBatchProgress:
    """The run of a `Problem` that is on its devices, under way."""

    def __init__(self, loop: FullBatch, problem: Problem) -> None:
        self.loop, self.problem, self.state = loop, problem, loop.begin(problem)
        self.step, self._history = 0, [placement.gather(self.state.record)[None]]

    def advance(self, until: int) -> None:
        self.state, records = self.loop.advance(self.problem, self.state, np.int32(until))
        reached, records = placement.gather((self.state.step, records))
        self._history.append(records[: reached - self.step].copy())
        self.step = int(reached)

    def parameters(self) -> Leaves:
        return placement.gather(self.loop.parameters(self.problem, self.state))

    def outcome(self) -> Outcome:
        return self.loop.outcome(self.problem, self.state, self._history)


def _status(losses: np.ndarray, threshold: float, ceiling: float, noise: float) -> str:
    first, last = losses[0], losses[-1]
    if last <= threshold:
        return CONVERGED
    # A spike may also kill the units, and leave the run stuck about where it began, or above.
    stalled = last >= STALLED_ABOVE * losses[max(len(losses) * 9 // 10 - 1, 0) :].max()
    stranded = stalled and last > first / 2 > 0 and losses.max() > SPIKE * max(first, noise)
    return DIVERGED if stranded or not last < ceiling else STEP_CAP
