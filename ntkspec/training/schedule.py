"""Many independent runs on the full batch, dealt out to lanes so that few stand idle."""

import collections
import itertools
import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import NamedTuple

import jax
import numpy as np
from tqdm import tqdm

from ntkspec.backend import hardware, placement
from ntkspec.backend.arrays import Leaves
from ntkspec.training.job import Job
from ntkspec.training.lanes import Lanes
from ntkspec.training.outcome import Outcome
from ntkspec.training.progress import Pace

# Fewer lanes need compiling anew, so idle ones stay until they have had this share of all steps.
IDLE_SHARE = 0.05


class Finished(NamedTuple):
    """A run that has ended, with its index among the jobs."""

    position: int
    job: Job
    outcome: Outcome
    parameters: Callable[[], Leaves]


def run_all(
    prepare: Callable[[int], Job],
    order: Sequence[int],
    bar: tqdm,
    batch: int | None = None,
    devices: Sequence[jax.Device] | None = None,
) -> Iterator[Finished]:
    """Yields each run as it ends.

    Args:
        prepare: Makes a job from its index, when a lane is free for it.
        order: The indices, those of the longest runs first.
        bar: Counts the steps of all runs.
        batch: The most lanes on a device; by default, what fills it.
        devices: Those to use; by default, JAX's default one.
    """
    queues = collections.deque([order] if order else [])
    while queues:
        others: dict[Hashable, list[int]] = collections.defaultdict(list)
        yield from _run_alike(_of_one_kind(prepare, queues.popleft(), others), bar, batch, devices)
        queues.extend(others.values())


def _of_one_kind(
    prepare: Callable[[int], Job], order: Sequence[int], others: dict[Hashable, list[int]]
) -> Iterator[tuple[int, Job]]:
    """The jobs of the first one's kind. The indices of the rest go to `others`."""
    wanted = None
    for position in order:
        job = prepare(position)
        kind = job.kind
        wanted = wanted or kind
        if kind == wanted:
            yield position, job
        else:
            others[kind].append(position)


def _run_alike(
    jobs: Iterator[tuple[int, Job]],
    bar: tqdm,
    batch: int | None,
    devices: Sequence[jax.Device] | None,
) -> Iterator[Finished]:
    mesh = placement.mesh_of([hardware.default_device()] if devices is None else devices)
    first = next(jobs)
    loop = first[1].loop
    problem = first[1].problem(loop)
    if batch is None:
        with hardware.on_one_of(devices):
            batch = hardware.lanes_for(loop.size(problem))
        if devices is not None:  # They may span processes, which must agree.
            batch = int(placement.from_first_process(np.int32(batch)))
    holders = dict(enumerate([first, *itertools.islice(jobs, batch * mesh.size - 1)]))
    per_device = math.ceil(len(holders) / mesh.size)
    first[1].require_room(problem, runs=per_device)

    lanes, pace = Lanes(loop, mesh, per_device * mesh.size), Pace()
    for lane, (_, job) in holders.items():
        lanes.start(lane, job.problem(loop))
    idle_steps = all_steps = 0
    while holders:
        taken, ended = lanes.advance(pace.start())
        pace.stop(taken)
        bar.update(taken * len(holders))
        idle_steps += taken * (lanes.size - len(holders))
        all_steps += taken * lanes.size
        # All are handed over before the next job is made, which may fail.
        for lane in ended:
            yield Finished(*holders.pop(lane), *lanes.finish(lane))
        for lane, (position, job) in zip(ended, jobs, strict=False):
            holders[lane] = position, job
            lanes.start(lane, job.problem(loop))
        needed = mesh.size * math.ceil(len(holders) / mesh.size)
        if 0 < needed <= lanes.size // 2 and idle_steps >= IDLE_SHARE * all_steps:
            holders = dict(enumerate(holders[lane] for lane in lanes.live))
            lanes.shrink(needed)
