"""`sweep`: many runs to convergence, over degrees and seeds."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import jax
import numpy as np
import optax
from jax.sharding import Mesh
from numpy.typing import ArrayLike, DTypeLike

from ntkspec import arguments, hardware
from ntkspec.arrays import Array, PyTree
from ntkspec.feedback import progress_bar
from ntkspec.measure.checkpoint import Ledger
from ntkspec.measure.identity import Identity
from ntkspec.measure.runs import Runs
from ntkspec.measure.sweep_result import Sweep
from ntkspec.networks import libraries
from ntkspec.networks.model import Options
from ntkspec.networks.trainable import Filter
from ntkspec.precision import working_in
from ntkspec.programs import Program
from ntkspec.training import devices as placement
from ntkspec.training import loop
from ntkspec.training.full_batch import FullBatch, FullBatchProgress, Problem
from ntkspec.training.plan import Plan
from ntkspec.training.setup import Setup, warn_of_rounding

DEFAULT_TOLERANCE = 0.05


def sweep(
    network: object,
    data: Callable[[int, int], tuple[PyTree, ...]],
    degrees: ArrayLike,
    seeds: ArrayLike = (0,),
    *,
    width: int | None = None,
    optimizer: optax.GradientTransformation,
    steps: int,
    dtype: DTypeLike | None = None,
    tolerance: float | None = None,
    target_loss: float | None = None,
    loss: str = "squared",
    reduction: str = "mean",
    center: bool = True,
    batch: int | None = None,
    checkpoint: str | os.PathLike | None = None,
    devices: Sequence[jax.Device] | None = None,
    progress: bool | None = None,
    trainable: Filter | None = None,
) -> Sweep:
    """Counts the steps that a network needs to converge, for each degree and seed.

    Arguments that are not listed here are those of `train`. Without a `tolerance` or a
    `target_loss`, the tolerance is 0.05.

    Args:
        data: `data(degree, seed)` returns `(x, y)` or `(x, y, weights)`, always of one shape.
            Give a point no weight to leave it out.
        degrees: The degrees.
        seeds: Whole numbers, for `data` and for the initial parameters.
        steps: The cap. A run that reaches it is reported as not converged.
        batch: The runs that a device takes at once: by default 1 on a CPU, and 8 elsewhere.
        checkpoint: A JSON file that gets each finished run. The same call goes on from it, and one
            with other settings, data or code is refused. `batch` and `devices` may change.
        devices: Devices to deal the runs out to, such as `jax.devices()`.

    Example:
        >>> import optax
        >>> circle = ns.Sphere(1)
        >>> x, _ = circle.grid(256)
        >>> result = ns.sweep(
        ...     ns.TwoLayerReLU(), lambda k, seed: (x, 1e-4 * circle.harmonic(k, x)), [5, 7, 9],
        ...     width=4000, optimizer=optax.sgd(10.0), steps=1000)
        >>> round(result.exponent().value, 1)
        2.0
    """
    plan = Plan(
        optimizer=optimizer,
        steps=steps,
        loss=loss,
        reduction=reduction,
        center=center,
        tolerance=DEFAULT_TOLERANCE if tolerance is None and target_loss is None else tolerance,
        target_loss=target_loss,
    )
    degrees, seeds = arguments.integers("degrees", degrees), arguments.seeds("seeds", seeds)
    if len(set(degrees)) < len(degrees) or len(set(seeds)) < len(seeds):
        raise ValueError("degrees and seeds must each be distinct")
    options = Options(width=width, seed=seeds[0], dtype=dtype, trainable=trainable)
    runs = Runs(libraries.adopt(network), options, plan, data, degrees, seeds)
    mesh = placement.mesh_of([hardware.default_device()] if devices is None else devices)
    batch = arguments.integer(
        "batch", hardware.current().runs_at_once if batch is None else batch, 1
    )
    lanes = mesh.size * min(batch, -(-len(runs.pieces) // mesh.size))

    with placement.own_placement():
        ledger = Ledger(checkpoint, len(runs.pieces))
        if checkpoint is not None:
            ledger.resume(Identity(runs))
        with progress_bar(len(runs.pieces), "sweep", " runs", progress) as bar:
            bar.update(len(runs.pieces) - len(ledger.unfinished))
            for full_batch, jobs in _groups(runs, ledger.unfinished, lanes, mesh):
                outcomes = _run_together(full_batch, jobs, lanes, progress)
                ledger.record([job.position for job in jobs], outcomes)
                bar.update(len(jobs))
                for job, outcome in zip(jobs, outcomes, strict=True):
                    warn_of_rounding(
                        full_batch.engine.network, outcome.offset_size, job.target_size
                    )
    taken, status = (a.reshape(len(degrees), len(seeds)) for a in (ledger.steps, ledger.status))
    return Sweep(
        name=runs.model.name,
        degrees=degrees,
        seeds=seeds,
        steps=np.where(status == loop.CONVERGED, taken, np.nan),
        status=status,
    )


class _Job(NamedTuple):
    position: int
    degree: int
    problem: Problem
    target_size: float


def _groups(
    runs: Runs, indices: Iterable[int], lanes: int, mesh: Mesh
) -> Iterator[tuple[FullBatch, list[_Job]]]:
    """Runs that can share a compiled loop, `lanes` at a time.

    Two seeds need two loops if they draw different constants, such as a mask.
    """
    loops: dict[Program, FullBatch] = {}
    waiting: dict[Program, list[_Job]] = {}
    for index in indices:
        network, data = runs.prepare(index)
        program, engine = Program.of(network.trace), Setup(network, runs.plan).engine
        if program not in loops:
            loops[program] = FullBatch(engine, runs.plan, mesh)
        job = _Job(index, runs.pieces[index][0], Problem.of(engine, data), data.target_size)
        waiting.setdefault(program, []).append(job)
        if len(waiting[program]) == lanes:
            yield loops[program], waiting.pop(program)
    for program, jobs in waiting.items():
        yield loops[program], jobs


def _run_together(
    full_batch: FullBatch, jobs: list[_Job], lanes: int, progress: bool | None
) -> list[loop.Outcome]:
    network, steps, mesh = full_batch.engine.network, full_batch.plan.steps, full_batch.lanes
    assert mesh is not None

    def stack(*leaves: Array) -> jax.Array:
        if not leaves[0].size:  # An empty array carries a count in its shape: the largest serves.
            leaves = (max(leaves, key=np.shape),) * len(leaves)
        return placement.place(np.stack(leaves), mesh, 0)

    problems = [job.problem for job in jobs] + [jobs[-1].problem] * (lanes - len(jobs))
    bar = progress_bar(steps, f"degree {jobs[0].degree}", " steps", progress)
    with working_in(network.dtype), bar:
        under_way = FullBatchProgress(full_batch, jax.tree.map(stack, *problems))
        loop.drive(under_way, steps, bar)
        return under_way.outcomes()[: len(jobs)]
