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
from ntkspec.training.loop import Chunk, Loop, Problem, State
from ntkspec.training.outcome import Outcome

MOST_TURNS = 1024  # in one call, since all its records come back whenever a run ends


class _Stack(NamedTuple):
    """The arrays of one lane, or of all."""

    problem: Problem
    state: State


class Lanes:
    """A lane that holds no run keeps whatever it held, and is ignored.

    Attributes:
        histories: For each lane, the records of its run so far; None if it is idle.
    """

    def __init__(self, loop: Loop, mesh: Mesh, size: int) -> None:
        self.loop, self.mesh = loop, mesh
        self.histories: list[list[np.ndarray] | None] = [None] * size
        self._split = NamedSharding(mesh, PartitionSpec(placement.AXIS))
        self._advance = programs.reusable(placement.on_each(self._turns, mesh))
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
            new = _Stack(*self.loop.begin(placement.put(problem, self.mesh)))
            chosen = placement.place(np.arange(self.size) == lane, self.mesh, 0)
            self._stack = _put(self._stack, new, chosen, self._split)
        self.histories[lane] = []

    def advance(self, count: int) -> tuple[int, list[int]]:
        """Takes up to `count` turns, until a run ends. Gives their number, and the ended lanes."""
        assert self._stack is not None
        limits = (
            np.isin(np.arange(self.size), self.live),
            np.full(self.size, min(count, MOST_TURNS), np.uint32),
        )
        with self.loop.working():
            state, *rest = self._advance(self._stack, *placement.put(limits, self.mesh, axis=0))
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

        return Outcome.of(self.loop, own.problem, own.state, np.concatenate(history)), parameters

    def shrink(self, size: int) -> None:
        """Moves the runs, in their order, to the first of fewer lanes."""
        live = self.live
        with self.loop.working():
            self._stack = _take(self._stack, np.resize(live, size).astype(np.int32), self._split)
        self.histories = [self.histories[lane] for lane in live] + [None] * (size - len(live))

    def _turns(self, stack: _Stack, live: jax.Array, count: jax.Array) -> PyTree:
        """On one device's lanes. Gives (state, records, turns taken, whether each has ended)."""

        def turn(now: Chunk) -> tuple[State, jax.Array]:
            return _in_each_lane(self.loop, _Stack(stack.problem, now.state))

        def none_ended(now: Chunk) -> jax.Array:
            own = (live & now.state.has_ended).sum()
            return (own if self.mesh.size == 1 else jax.lax.psum(own, placement.AXIS)) == 0

        last = self.loop.empty_chunk(stack.problem, stack.state, MOST_TURNS).fill(
            turn, none_ended, count[0]
        )
        return (
            last.state,
            last.records.swapaxes(0, 1),
            last.turns[None],
            live & last.state.has_ended,
        )


def _in_each_lane(loop: Loop, stack: _Stack) -> tuple[State, jax.Array]:
    if len(stack.state.step) > 1:
        return jax.vmap(loop.turn)(*stack)
    # Even over one lane, vmap would run both sides of a branch, and take slower scatters.
    return jax.tree.map(lambda a: a[None], loop.turn(*jax.tree.map(lambda a: a[0], stack)))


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
