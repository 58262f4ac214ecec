"""Runs side by side in one compiled loop, each at its own step.

Every array has a leading axis of lanes, which is split over the devices. All lanes step together,
and the loop comes back to Python as soon as any run ends, so that its lane can take the next.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from ntkspec.backend import placement, programs
from ntkspec.backend.arrays import Array, Leaves, PyTree
from ntkspec.training.full_batch import FullBatch, Problem, State
from ntkspec.training.loop import CHUNK, Outcome


class _Stack(NamedTuple):
    """The arrays of one lane, or of all."""

    problem: Problem
    state: State


class _Chunk(NamedTuple):
    """Some steps of all lanes.

    Attributes:
        state: After them.
        records: (lanes, CHUNK, …), filled up to `taken`.
        taken: How many there were.
        going: Whether no run has ended.
    """

    state: State
    records: jax.Array
    taken: jax.Array
    going: jax.Array


class Lanes:
    """A lane that holds no run goes on stepping whatever it held, and is ignored.

    Attributes:
        histories: For each lane, the records of its run so far; None if it is idle.
    """

    def __init__(self, loop: FullBatch, mesh: Mesh, size: int) -> None:
        self.loop, self.mesh = loop, mesh
        self.histories: list[list[np.ndarray] | None] = [None] * size
        self._split = NamedSharding(mesh, PartitionSpec(placement.AXIS))
        self._advance = programs.reusable(placement.on_each(self._steps, mesh))
        self._stack: _Stack | None = None

    @property
    def size(self) -> int:
        """The number of lanes."""
        return len(self.histories)

    @property
    def live(self) -> list[int]:
        """The lanes that hold a run."""
        return [lane for lane, history in enumerate(self.histories) if history is not None]

    def start(self, lane: int, problem: Problem) -> None:
        """Begins a run in an idle lane."""
        with self.loop.working():
            problem = jax.tree.map(lambda array: placement.place(array, self.mesh), problem)
            new = _Stack(problem, self.loop.begin(problem))
            chosen = placement.place(np.arange(self.size) == lane, self.mesh, 0)
            self._stack = _put(self._stack, new, chosen, self._split)
        self.histories[lane] = [placement.gather(new.state.record)[None]]

    def advance(self, count: int) -> tuple[int, list[int]]:
        """Takes `count` steps, unless a run ends. Gives those taken, and the lanes that ended."""
        assert self._stack is not None
        limits = (
            np.isin(np.arange(self.size), self.live),
            np.full(self.size, count, np.int32),
            np.full(self.size, self.loop.plan.steps, np.int32),
        )
        with self.loop.working():
            placed = [placement.place(limit, self.mesh, 0) for limit in limits]
            state, *rest = self._advance(self._stack, *placed)
        self._stack = self._stack._replace(state=state)
        records, (taken, *_), ended = placement.gather(rest)
        for history, rows in zip(self.histories, records, strict=True):
            if history is not None:
                history.append(rows[:taken].copy())
        return int(taken), np.flatnonzero(ended).tolist()

    def finish(self, lane: int) -> tuple[Outcome, Callable[[], Leaves]]:
        """Frees a lane. Gives its run's outcome, and a way to its last parameters."""
        history, self.histories[lane] = self.histories[lane], None
        assert history is not None
        with self.loop.working():
            own = _take(self._stack, np.int32(lane), NamedSharding(self.mesh, PartitionSpec()))

        def parameters() -> Leaves:
            with self.loop.working():
                return placement.gather(self.loop.parameters(*own))

        return self.loop.outcome(own.problem, own.state, history), parameters

    def shrink(self, size: int) -> None:
        """Moves the runs, in their order, to the first of fewer lanes."""
        live = self.live
        with self.loop.working():
            self._stack = _take(self._stack, np.resize(live, size).astype(np.int32), self._split)
        self.histories = [self.histories[lane] for lane in live] + [None] * (size - len(live))

    def _steps(self, stack: _Stack, live: jax.Array, count: jax.Array, cap: jax.Array) -> PyTree:
        """On one device's lanes. Gives (state, records, steps taken, whether each has ended)."""

        def ended(state: State) -> jax.Array:
            return live & ~jax.vmap(self.loop.going)(stack.problem, state, cap)

        def none_ended(state: State) -> jax.Array:
            own = ended(state).sum()
            return (own if self.mesh.size == 1 else jax.lax.psum(own, placement.AXIS)) == 0

        def step(now: _Chunk) -> _Chunk:
            state = _in_each_lane(self.loop.step, _Stack(stack.problem, now.state))
            records = jax.lax.dynamic_update_index_in_dim(now.records, state.record, now.taken, 1)
            return _Chunk(state, records, now.taken + 1, none_ended(state))

        first = stack.state.record
        records = jnp.zeros((len(live), CHUNK, first.shape[1]), first.dtype)
        start = _Chunk(stack.state, records, jnp.int32(0), none_ended(stack.state))
        last = jax.lax.while_loop(lambda now: now.going & (now.taken < count[0]), step, start)
        return last.state, last.records, last.taken[None], ended(last.state)


def _in_each_lane(step: Callable[[Problem, State], State], stack: _Stack) -> State:
    if len(stack.state.step) > 1:
        return jax.vmap(step)(*stack)
    # Even over one lane, vmap would run both sides of a branch, and take slower scatters.
    return jax.tree.map(lambda a: a[None], step(*jax.tree.map(lambda a: a[0], stack)))


@functools.partial(jax.jit, static_argnames="sharding")
def _put(stack: _Stack | None, new: _Stack, chosen: jax.Array, sharding: NamedSharding) -> _Stack:
    """`new` in the chosen lane; or, if there is no stack yet, in all."""

    def put(one: jax.Array, old: jax.Array | None = None) -> jax.Array:
        everywhere = jnp.broadcast_to(one[None], (len(chosen), *one.shape))
        if old is None:
            return everywhere
        if not one.size:  # An empty array may carry a count in its shape: the largest serves all.
            return max(old, everywhere, key=np.shape)
        return jnp.where(chosen.reshape(-1, *[1] * one.ndim), everywhere, old)

    result = jax.tree.map(put, new) if stack is None else jax.tree.map(put, new, stack)
    return jax.lax.with_sharding_constraint(result, sharding)


@functools.partial(jax.jit, static_argnames="sharding")
def _take(stack: _Stack, lanes: Array, sharding: NamedSharding) -> _Stack:
    return jax.lax.with_sharding_constraint(jax.tree.map(lambda a: a[lanes], stack), sharding)
