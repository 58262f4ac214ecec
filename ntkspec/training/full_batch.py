"""The loop over all the points at every step, for one run or for several side by side."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh, PartitionSpec

from ntkspec import programs
from ntkspec.arrays import Array, Leaves, PyTree
from ntkspec.networks import inputs
from ntkspec.training import devices
from ntkspec.training.data import Data
from ntkspec.training.engine import Engine
from ntkspec.training.loop import CHUNK, CONVERGED, DIVERGED, RUNAWAY, SPIKE, STEP_CAP, Outcome
from ntkspec.training.plan import Plan
from ntkspec.training.stepper import Stepper

STALLED_ABOVE = 0.99  # of the highest loss in a run's last tenth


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
    def of(cls, engine: Engine, data: Data) -> "Problem":
        """Arranges a run's data, on the host."""
        network = engine.network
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


class FullBatch:
    """The compiled loop. With `lanes`, every array has a leading axis of runs, split over them."""

    def __init__(self, engine: Engine, plan: Plan, lanes: Mesh | None = None) -> None:
        self.engine, self.plan, self.lanes = engine, plan, lanes
        self.stepper = Stepper(plan.optimizer, engine.network.for_optimizer)
        self.begin, self.advance = self._compiled(self._begin), self._compiled(self._advance)
        self.parameters = self._compiled(self._parameters)

    def _evaluate(self, problem: Problem, trained: Leaves, offset: jax.Array) -> _Point:
        def total(outputs: jax.Array, arrays: PyTree) -> Array:
            y, weights, offset = arrays
            return self.plan.total(outputs - offset, y, weights, self.engine.network.output_shape)

        arrays, slope = (problem.y, problem.weights, offset), jax.grad(total)
        outputs, grads = self.engine.run(trained, problem.fixed, problem.inputs, arrays, slope)
        projections = jnp.tensordot(problem.probes, problem.y - (outputs - offset), outputs.ndim)
        return _Point(outputs, grads, jnp.append(total(outputs, arrays), projections))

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

    def _step(self, problem: Problem, now: State) -> State:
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

    def _parameters(self, problem: Problem, state: State) -> Leaves:
        return self.stepper.evaluated(state.optimizer, _sum(problem.start, state.change))

    def _advance(self, problem: Problem, state: State, until: jax.Array) -> tuple[State, jax.Array]:
        """Steps on to `until`, and returns the records of those steps."""

        def going(carry: tuple[State, jax.Array]) -> jax.Array:
            now, loss = carry[0], carry[0].record[0]
            return (now.step < until) & (loss > problem.threshold) & (loss < now.ceiling)

        def step(carry: tuple[State, jax.Array]) -> tuple[State, jax.Array]:
            now, records = carry
            after, row = self._step(problem, now), now.step - state.step
            return after, jax.lax.dynamic_update_index_in_dim(records, after.record, row, 0)

        records = jnp.zeros((CHUNK, *state.record.shape), state.record.dtype)
        return jax.lax.while_loop(going, step, (state, records))

    def _compiled(self, one: Callable[..., PyTree]) -> Callable[..., PyTree]:
        """Compiles a function of one run. With lanes, each device maps it over its own runs."""
        if self.lanes is None:
            return programs.reusable(one)

        def own_runs(*trees: PyTree) -> PyTree:
            if len(trees[0].y) > 1:
                return jax.vmap(one)(*trees)
            return jax.tree.map(lambda a: a[None], one(*jax.tree.map(lambda a: a[0], trees)))

        spec = PartitionSpec(devices.AXIS)
        split = functools.partial(jax.shard_map, in_specs=spec, out_specs=spec, check_vma=False)
        return programs.reusable(split(own_runs, mesh=self.lanes))


def _sum(start: Leaves, change: Leaves) -> Leaves:
    return [a + b for a, b in zip(start, change, strict=True)]


class FullBatchProgress:
    """The runs of a `Problem` that is on its devices, under way."""

    def __init__(self, loop: FullBatch, problem: Problem) -> None:
        self.loop, self.problem, self.state = loop, problem, loop.begin(problem)
        self.histories = [[row[None]] for row in np.atleast_2d(devices.gather(self.state.record))]
        self.taken = np.zeros(len(self.histories), int)

    @property
    def step(self) -> int:
        return int(self.taken.max())

    def advance(self, until: int) -> None:
        limit: Array = np.full(self.problem.threshold.shape, until, np.int32)
        if self.loop.lanes is not None:
            limit = devices.place(limit, self.loop.lanes, 0)
        self.state, chunk = self.loop.advance(self.problem, self.state, limit)
        reached, chunk = devices.gather((self.state.step, chunk))
        by_lane = chunk.reshape(len(self.histories), CHUNK, -1)
        for history, rows, count in zip(self.histories, by_lane, reached - self.taken, strict=True):
            history.append(rows[:count].copy())
        self.taken = np.atleast_1d(reached)

    def parameters(self) -> Leaves:
        return devices.gather(self.loop.parameters(self.problem, self.state))

    def outcomes(self) -> list[Outcome]:
        own = devices.gather((self.problem.threshold, self.state.ceiling, self.state.offset))
        by_lane = (array.reshape(len(self.histories), -1) for array in own)
        outcomes = []
        for history, threshold, ceiling, offset in zip(self.histories, *by_lane, strict=True):
            records = np.concatenate(history).astype(float)
            outcome = Outcome(
                losses=records[:, 0],
                projections=records[:, 1:],
                status=_status(records[:, 0], threshold.item(), ceiling.item()),
                offset_size=float(np.sqrt(np.mean(offset.astype(float) ** 2))),
            )
            outcomes.append(outcome)
        return outcomes


def _status(losses: np.ndarray, threshold: float, ceiling: float) -> str:
    first, last = losses[0], losses[-1]
    if last <= threshold:
        return CONVERGED
    # A spike may also kill the units, and leave the run stuck about where it began, or above.
    stalled = last >= STALLED_ABOVE * losses[max(len(losses) * 9 // 10 - 1, 0) :].max()
    stranded = stalled and last > first / 2 > 0 and losses.max() > SPIKE * first
    return DIVERGED if stranded or not last < ceiling else STEP_CAP
