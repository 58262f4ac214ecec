"""Runs side by side in one compiled loop, each at its own step.

Every array has a leading axis of lanes, which is split over the devices. All lanes step together,
and the loop comes back to Python as soon as any run ends, so that its lane can take the next.
"""

import collections
import functools
import itertools
import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from tqdm import tqdm

from ntkspec.backend import hardware, placement, programs
from ntkspec.backend.arrays import Array, Leaves, PyTree
from ntkspec.training.loop import Chunk, Loop, Problem, State
from ntkspec.training.optax_run import Pace, Training
from ntkspec.training.outcomes import outcome_of
from ntkspec.training.run import Outcome

MOST_TURNS = 1024  # in one call, since all its records come back whenever a run ends
# Fewer lanes need compiling anew, so idle ones stay until they have had this share of all steps.
IDLE_SHARE = 0.05


class Finished(NamedTuple):
    """A run that has ended, with its index among all."""

    position: int
    training: Training
    outcome: Outcome
    parameters: Callable[[], Leaves]


def run_all(
    prepare: Callable[[int], Training],
    order: Sequence[int],
    bar: tqdm,
    mesh: Mesh,
    runs_at_once: int | None = None,
) -> Iterator[Finished]:
    """Yields each run as it ends.

    Args:
        prepare: Sets a run up from its index, when a lane is free for it.
        order: The indices, those of the longest runs first.
        bar: Counts the steps of all runs.
        mesh: The devices to deal them out to.
        runs_at_once: The most lanes on a device; by default, what fills it.
    """
    queues = collections.deque([order] if order else [])
    while queues:
        others: dict[Hashable, list[int]] = collections.defaultdict(list)
        yield from _run_alike(
            _of_one_kind(prepare, queues.popleft(), others), bar, runs_at_once, mesh
        )
        queues.extend(others.values())


def _of_one_kind(
    prepare: Callable[[int], Training], order: Sequence[int], others: dict[Hashable, list[int]]
) -> Iterator[tuple[int, Training]]:
    """The runs of the first one's kind. The indices of the rest go to `others`."""
    wanted = None
    for position in order:
        training = prepare(position)
        kind = training.kind
        wanted = wanted or kind
        if kind == wanted:
            yield position, training
        else:
            others[kind].append(position)


def _run_alike(
    trainings: Iterator[tuple[int, Training]],
    bar: tqdm,
    runs_at_once: int | None,
    mesh: Mesh,
) -> Iterator[Finished]:
    first = next(trainings)
    loop = first[1].loop
    problem = first[1].problem(loop)
    if runs_at_once is None:
        runs_at_once = hardware.lanes_for(loop.size(problem))
        if mesh.is_multi_process:  # They must agree.
            runs_at_once = int(placement.from_first_process(np.int32(runs_at_once)))
    holders = dict(enumerate([first, *itertools.islice(trainings, runs_at_once * mesh.size - 1)]))
    per_device = math.ceil(len(holders) / mesh.size)
    first[1].require_room(problem, runs=per_device)

    lanes, pace = Lanes(loop, mesh, per_device * mesh.size), Pace()
    for lane, (_, training) in holders.items():
        lanes.start(lane, training.problem(loop))
    idle_steps = all_steps = 0
    while holders:
        taken, ended = lanes.advance(pace.start())
        pace.stop(taken)
        bar.update(taken * len(holders))
        idle_steps += taken * (lanes.size - len(holders))
        all_steps += taken * lanes.size
        # All are handed over before the next run is set up, which may fail.
        for lane in ended:
            yield Finished(*holders.pop(lane), *lanes.finish(lane))
        for lane, (position, training) in zip(ended, trainings, strict=False):
            holders[lane] = position, training
            lanes.start(lane, training.problem(loop))
        needed = mesh.size * math.ceil(len(holders) / mesh.size)
        if 0 < needed <= lanes.size // 2 and idle_steps >= IDLE_SHARE * all_steps:
            holders = dict(enumerate(holders[lane] for lane in lanes.live))
            lanes.shrink(needed)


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
            problem, state = _take(
                self._stack, np.int32(lane), NamedSharding(self.mesh, PartitionSpec())
            )

        def parameters() -> Leaves:
            with self.loop.working():
                return placement.gather(self.loop.parameters(problem, state))

        return outcome_of(self.loop, problem, state, np.concatenate(history)), parameters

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
            ended = (live & now.state.has_ended).sum()
            return (ended if self.mesh.size == 1 else jax.lax.psum(ended, placement.AXIS)) == 0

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
