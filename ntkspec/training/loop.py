"""The jitted optax loop. Python runs between chunks of steps only, for progress and Ctrl-C."""

import functools
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh, PartitionSpec

from ntkspec.training import devices
from ntkspec.training.engines import Engine
from ntkspec.training.model import movable, moved

LOSSES = ("squared", "cross_entropy")
CHUNK = 1024
SECONDS_PER_CHUNK = 0.25
# A spike that recovers reaches a loss of about the width, however small the target.
RUNAWAY = 1e12


@dataclass(frozen=True)
class Recipe:
    """What a loop is compiled for."""

    engine: Engine
    optimizer: optax.GradientTransformation
    loss: str
    center: bool
    lanes: Mesh | None = None  # If set, every array has a leading axis of runs, split over it.


class Problem(NamedTuple):
    """The arrays of one run, those per point as the engine arranged them."""

    start: Any
    inputs: Any
    y: Any
    weights: Any
    probes: Any
    target_loss: Any


class State(NamedTuple):
    """A run after `step` steps. `record` is its loss there, then its residual's projections."""

    step: jax.Array
    change: Any  # Kept apart from the start, so that float32 does not round small steps away.
    optimizer: Any
    grads: Any
    record: jax.Array
    offset: jax.Array
    ceiling: jax.Array


class Outcome(NamedTuple):
    """A finished run on the host: its records from step 0, and why it stopped."""

    records: np.ndarray
    status: str


def _losses(loss: str, outputs: jax.Array, y: jax.Array) -> jax.Array:
    return (outputs - y) ** 2 / 2 if loss == "squared" else jax.nn.softplus(-y * outputs)


def _evaluate(recipe: Recipe, problem: Problem, params: Any, offset: jax.Array) -> tuple[Any, ...]:
    """The outputs, the gradient and the record at `params`."""

    def total(outputs: jax.Array, arrays: Any) -> jax.Array:
        y, weights, offset = arrays
        return (weights * _losses(recipe.loss, outputs - offset, y)).sum()

    arrays = (problem.y, problem.weights, offset)
    outputs, grads = recipe.engine.run(params, problem.inputs, arrays, jax.grad(total))
    projections = jnp.tensordot(problem.probes, problem.y - (outputs - offset), outputs.ndim)
    return outputs, grads, jnp.append(total(outputs, arrays), projections)


def _begin(recipe: Recipe, problem: Problem) -> State:
    offset = jnp.zeros_like(problem.y)
    if recipe.center:
        offset = _evaluate(recipe, problem, problem.start, offset)[0]
    _, grads, record = _evaluate(recipe, problem, problem.start, offset)
    ceiling = RUNAWAY * jnp.maximum(record[0], problem.weights.sum())
    change = jax.tree.map(jnp.zeros_like, movable(problem.start))
    state = recipe.optimizer.init(movable(problem.start))
    return State(jnp.int32(0), change, state, grads, record, offset, ceiling)


def _advance(recipe: Recipe, problem: Problem, state: State, until: jax.Array) -> tuple[State, Any]:
    """Steps on to `until`, at most `CHUNK` away, and returns the records of those steps."""
    optimizer, first = optax.with_extra_args_support(recipe.optimizer), state.step

    def loss_at(params: Any) -> jax.Array:
        change = jax.tree.map(jnp.subtract, params, movable(problem.start))
        return _evaluate(recipe, problem, moved(problem.start, change), state.offset)[2][0]

    def going(carry: tuple[State, jax.Array]) -> jax.Array:
        now, loss = carry[0], carry[0].record[0]
        return (now.step < until) & (loss > problem.target_loss) & (loss < now.ceiling)

    def step(carry: tuple[State, jax.Array]) -> tuple[State, jax.Array]:
        now, records = carry
        # Line searches and plateau schedules ask for the loss too.
        updates, inner = optimizer.update(
            now.grads,
            now.optimizer,
            movable(moved(problem.start, now.change)),
            value=now.record[0],
            grad=now.grads,
            value_fn=loss_at,
        )
        change = optax.apply_updates(now.change, updates)
        _, grads, record = _evaluate(recipe, problem, moved(problem.start, change), now.offset)
        after = State(now.step + 1, change, inner, grads, record, now.offset, now.ceiling)
        return after, jax.lax.dynamic_update_index_in_dim(records, record, now.step - first, 0)

    records = jnp.zeros((CHUNK, *state.record.shape), state.record.dtype)
    return jax.lax.while_loop(going, step, (state, records))


def _compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """Jits a function of one run. With lanes, each device maps it over its own runs."""

    @functools.partial(jax.jit, static_argnums=0)
    def wrapper(recipe: Recipe, *trees: Any) -> Any:
        one = functools.partial(function, recipe)
        if recipe.lanes is None:
            return one(*trees)

        def own_runs(*trees: Any) -> Any:
            if len(trees[0].y) > 1:
                return jax.vmap(one)(*trees)
            return jax.tree.map(lambda a: a[None], one(*jax.tree.map(lambda a: a[0], trees)))

        spec = PartitionSpec(devices.AXIS)
        split = jax.shard_map(
            own_runs, mesh=recipe.lanes, in_specs=spec, out_specs=spec, check_vma=False
        )
        return split(*trees)

    return wrapper


begin, advance = _compiled(_begin), _compiled(_advance)


def descend(recipe: Recipe, problem: Problem, steps: int, bar: Any) -> tuple[State, list[Outcome]]:
    """Runs every lane until it converges, diverges or has taken `steps` steps."""
    state = begin(recipe, problem)
    record, targets, ceilings = devices.gather((state.record, problem.target_loss, state.ceiling))
    histories = [[row[None]] for row in np.atleast_2d(record)]
    done, size, taken = 0, 1, np.zeros(len(histories), int)
    while done < steps and taken.max() == done:
        until, started = min(done + size, steps), time.perf_counter()
        limit: Any = np.full(targets.shape, until, np.int32)
        if recipe.lanes is not None:
            limit = devices.place(limit, recipe.lanes, 0)
        state, chunk = advance(recipe, problem, state, limit)
        reached, chunk = devices.gather((state.step, chunk))
        lanes = zip(
            histories, np.reshape(chunk, (len(histories), CHUNK, -1)), reached - taken, strict=True
        )
        for history, records, count in lanes:
            history.append(records[:count].copy())
        taken = np.atleast_1d(reached)
        bar.update(int(taken.max()) - done)
        done = until
        if jax.process_count() > 1:  # Every process must make the same calls, whatever its clock.
            size = min(4 * size, CHUNK)
        else:
            affordable = size * SECONDS_PER_CHUNK / (time.perf_counter() - started)
            size = int(np.clip(affordable, 1, min(16 * size, CHUNK)))
    all_records = [np.concatenate(history).astype(float) for history in histories]
    limits = zip(all_records, np.ravel(targets), np.ravel(ceilings), strict=True)
    return state, [Outcome(r, _status(r[:, 0], target, ceiling)) for r, target, ceiling in limits]


def _status(losses: np.ndarray, target: float, ceiling: float) -> str:
    last = losses[-1]
    if last <= target:
        return "converged"
    # A spike may also kill the units, and leave the run stuck about where it began, or above.
    stalled = last >= 0.99 * losses[max(len(losses) * 9 // 10 - 1, 0) :].max()
    stranded = stalled and last > losses[0] / 2 > 0 and losses.max() > 10 * losses[0]
    return "diverged" if stranded or not last < ceiling else "step_cap"
