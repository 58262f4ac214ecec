"""`sweep`: many runs to convergence, over degrees and seeds, and the power law through them."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import jax
import numpy as np
import optax
from numpy.typing import ArrayLike, DTypeLike
from scipy import stats

from ntkspec.backend import placement
from ntkspec.backend.arrays import PyTree
from ntkspec.boundary import arguments
from ntkspec.boundary.feedback import TrainingWarning, listed, progress_bar, warn
from ntkspec.boundary.tables import Table, Tabular
from ntkspec.measure.checkpoint import Identity, Ledger
from ntkspec.measure.runs import Runs
from ntkspec.models import libraries
from ntkspec.models.model import Filter, Options
from ntkspec.objective import losses
from ntkspec.objective.objective import Recipe
from ntkspec.tangents.jax.network import require_traceable
from ntkspec.training import lanes
from ntkspec.training.optax_run import Training
from ntkspec.training.plan import OptaxPlan
from ntkspec.training.run import CONVERGED

DEFAULT_TOLERANCE = 0.05


class Exponent(NamedTuple):
    """A fitted exponent, its confidence interval, and the degrees that it was fitted over."""

    value: float
    low: float
    high: float
    degrees: np.ndarray


@dataclass(frozen=True, eq=False, repr=False)
class Sweep(Tabular):
    """The steps that a network took to converge.

    Attributes:
        name: The network's name.
        degrees: One per row.
        seeds: One per column.
        steps: Of shape (degrees, seeds); NaN for a run that did not converge.
        status: "converged", "step_cap", "diverged" or "interrupted", of the same shape.
    """

    name: str
    degrees: np.ndarray
    seeds: np.ndarray
    steps: np.ndarray
    status: np.ndarray

    def exponent(self, confidence: float = 0.95) -> Exponent:
        """The slope of log steps against log degree, with Student's interval over the seeds.

        A degree counts only if all its runs converged, since the others would flatter it; a
        warning names those left out. With one seed the interval is NaN.

        Returns:
            A named tuple: the exponent's `value`, its interval's `low` and `high`, and the
            `degrees` that it was fitted over.
        """
        confidence = arguments.number("confidence", confidence, below=1)
        whole = ~np.isnan(self.steps).any(axis=1)
        used = whole & (self.degrees > 0) & (self.steps > 0).all(axis=1)
        if used.sum() < 2:
            raise ValueError(
                "an exponent needs two positive degrees at which every run converged, and there "
                f"are {used.sum()}: raise steps, or lower the degrees"
            )
        if not whole.all():
            warn(
                f"the fit leaves out {listed(self.degrees[~whole])}, where runs did not converge",
                TrainingWarning,
            )
        slopes = np.polyfit(np.log(self.degrees[used]), np.log(self.steps[used]), 1)[0]
        count, mean = len(slopes), float(slopes.mean())
        reach = (
            stats.t.ppf((1 + confidence) / 2, count - 1) * stats.sem(slopes)
            if count > 1
            else np.nan
        )
        return Exponent(mean, mean - float(reach), mean + float(reach), self.degrees[used])

    def table(self) -> Table:
        rows = [
            (k, None if np.isnan(steps).any() else round(np.median(steps)), *counts)
            for k, steps, *counts in zip(
                self.degrees,
                self.steps,
                *((self.status == s).sum(axis=1) for s in ("converged", "step_cap", "diverged")),
                strict=True,
            )
        ]
        columns = ("degree", "median steps", "converged", "at step cap", "diverged")
        return Table(f"Steps to converge for {self.name}", columns, rows)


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
    center: bool | None = None,
    runs_at_once: int | None = None,
    checkpoint: str | os.PathLike | None = None,
    devices: Sequence[jax.Device] | None = None,
    progress: bool | None = None,
    trainable: Filter | None = None,
    precision: str = "full",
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
        runs_at_once: How many a device takes: by default 1 on a CPU, and elsewhere as many as fill
            it and fit in its memory. A run that ends makes way for the next at once.
        checkpoint: A JSON file that gets each finished run. The same call goes on from it, and one
            with other settings, data or code is refused. `runs_at_once` and `devices` may change.

    Returns:
        The `Sweep`, with `steps` and `status` of shape (degrees, seeds).

    Raises:
        KeyboardInterrupt: On Ctrl-C, with the sweep so far as its `run`, as in `train`.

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
    plan = OptaxPlan(
        optimizer=optimizer,
        steps=steps,
        tolerance=DEFAULT_TOLERANCE if tolerance is None and target_loss is None else tolerance,
        target_loss=target_loss,
        precision=precision,
    )
    degrees, seeds = arguments.integers("degrees", degrees), arguments.seeds("seeds", seeds)
    if len(set(degrees)) < len(degrees) or len(set(seeds)) < len(seeds):
        raise ValueError("degrees and seeds must each be distinct")
    options = Options(width=width, seed=seeds[0], dtype=dtype, trainable=trainable)
    # A checkpoint knows its loss by name.
    recipe = Recipe(
        loss=arguments.choice("loss", loss, losses.NAMES), reduction=reduction, center=center
    )
    require_traceable(model := libraries.adopt(network))
    runs = Runs(model, options, recipe, plan, data, degrees, seeds)
    if runs_at_once is not None:
        runs_at_once = arguments.integer("runs_at_once", runs_at_once, 1)
    ledger = Ledger(checkpoint, len(runs.pieces))

    def prepare(position: int) -> Training:
        return Training(runs.prepare(position), plan)

    with placement.dealing_to(devices) as mesh:
        if checkpoint is not None:
            ledger.resume(Identity(runs))
        # The highest degrees take longest, and the short runs then fill the gaps at the end.
        order = sorted(ledger.unfinished, key=lambda position: -runs.pieces[position][0])
        with (
            progress_bar(len(runs.pieces), "sweep", " runs", progress) as bar,
            progress_bar(None, "training", " steps", progress) as steps_bar,
        ):
            bar.update(len(runs.pieces) - len(order))
            try:
                for done in lanes.run_all(prepare, order, steps_bar, mesh, runs_at_once):
                    ledger.record(done.position, done.outcome)
                    bar.update()
                    sizes = done.outcome.offset_size, done.training.objective.target_size
                    done.training.warn_of_rounding(*sizes)
            except BaseException as error:
                error.run = _result(runs, ledger)  # type: ignore[attr-defined]
                raise
    return _result(runs, ledger)


def _result(runs: Runs, ledger: Ledger) -> Sweep:
    shape = len(runs.degrees), len(runs.seeds)
    taken, status = ledger.steps.reshape(shape), ledger.status.reshape(shape)
    return Sweep(
        name=runs.model.name,
        degrees=runs.degrees,
        seeds=runs.seeds,
        steps=np.where(status == CONVERGED, taken, np.nan),
        status=status,
    )
