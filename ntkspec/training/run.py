"""`train`, and the run that it returns."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
import optax

from ntkspec import arguments
from ntkspec.feedback import TrainingWarning, progress_bar, warn
from ntkspec.precision import training_dtype, working_in
from ntkspec.tables import Table, Tabular
from ntkspec.training import devices as placement
from ntkspec.training import engines, loop, tangent
from ntkspec.training.model import Model, build, embed, moved, name_of
from ntkspec.training.objective import MAX_STEPS, Objective, require_optimizer

DRIFT_POINTS = 32


@dataclass(frozen=True, eq=False, repr=False)
class Run(Tabular):
    """A trained finite network, and its history.

    Attributes:
        network: The network, as it was given.
        width: Its width, if it is built in.
        losses: `losses[t]` is the loss after t steps, from t = 0.
        projections: The residual y − f's weighted mean against each probe, (steps + 1, probes).
        status: Why it stopped: "converged", "diverged", or "step_cap" after all its steps.
        engine: "circle", "blocked" or "dense".
        centered: Whether the initial output is subtracted from the network's.
    """

    network: Any
    width: int | None
    losses: np.ndarray
    projections: np.ndarray
    status: str
    engine: str
    centered: bool
    _start: Any
    _end: Any
    _probe_points: np.ndarray
    _model: Model | None

    @property
    def steps(self) -> int:
        """The number of steps that were taken."""
        return len(self.losses) - 1

    @property
    def converged(self) -> bool:
        """Whether the loss reached its tolerance or target."""
        return self.status == "converged"

    @property
    def diverged(self) -> bool:
        """Whether the loss stopped being finite, or grew and did not come back."""
        return self.status == "diverged"

    @property
    def params(self) -> Any:
        """The parameters after the last step."""
        return self._model.whole(self._end) if self._model else self._end

    @property
    def initial_params(self) -> Any:
        """The parameters at step 0."""
        return self._model.whole(self._start) if self._model else self._start

    def _require_model(self) -> Model:
        if self._model is None:
            raise ValueError("a file cannot hold your own code: use ns.load(path, network=...)")
        return self._model

    @property
    def _dtype(self) -> np.dtype:
        return jax.tree.leaves(self._start)[0].dtype

    def predict(self, x: Any) -> np.ndarray:
        """The trained network's outputs at new points, (points,)."""
        model, rows = self._require_model(), embed(self.network, x)
        if rows.shape[1:] != self._probe_points.shape[1:]:
            raise ValueError(
                f"x has rows of shape {rows.shape[1:]}, and the network was trained on "
                f"{self._probe_points.shape[1:]}"
            )
        with working_in(self._dtype):
            outputs = tangent.outputs(model, self._end, rows)
            return outputs - tangent.outputs(model, self._start, rows) if self.centered else outputs

    def _nonlinear_part(self, x: np.ndarray) -> np.ndarray:
        """What the outputs have gained beyond their first-order change."""
        model, rows = self._require_model(), embed(self.network, x)
        with working_in(self._dtype):
            before, after = (tangent.outputs(model, p, rows) for p in (self._start, self._end))
            change = jax.tree.map(np.subtract, self._end, self._start)
            return after - before - tangent.linear_change(model, self._start, rows, change)

    @functools.cached_property
    def kernel_drift(self) -> float:
        """‖H_end − H_start‖ / ‖H_start‖, for the empirical NTK on 32 of the training points."""
        model = self._require_model()
        with working_in(self._dtype):
            before, after = (
                tangent.gram(model, p, self._probe_points) for p in (self._start, self._end)
            )
        with np.errstate(all="ignore"):
            return float(np.linalg.norm(after - before) / np.linalg.norm(before))

    def table(self) -> Table:
        """A summary in one row."""
        row = (self.status, self.steps, self.losses[0], self.losses[-1], self.engine, self._dtype)
        columns = ("status", "steps", "first loss", "last loss", "engine", "dtype")
        return Table(f"Run of {name_of(self.network)}", columns, [row])


def train(
    network: Any,
    x: Any,
    y: Any,
    *,
    width: int | None = None,
    optimizer: optax.GradientTransformation,
    steps: int,
    seed: int = 0,
    dtype: Any = None,
    tolerance: float | None = None,
    target_loss: float | None = None,
    loss: str = "squared",
    reduction: str = "mean",
    weights: Any = None,
    center: bool = True,
    probes: Any = None,
    engine: str = "auto",
    devices: Sequence[Any] | None = None,
    progress: bool | None = None,
) -> Run:
    """Trains a finite network on the full batch, in a jitted loop on JAX's default device.

    Args:
        network: An `MLP`, a `TwoLayerReLU`, `FourierFeatures`, or your own `(init, apply)`.
            `apply(params, x)` gives one output per row of x. `init` is the parameters themselves,
            or makes them as `init(key)`, Flax's `init(key, x)` or stax's `init(key, input_shape)`.
        x: The inputs: unit rows for `MLP` and `TwoLayerReLU`.
        y: The targets; for cross-entropy, labels ±1 or 0 and 1.
        width: The units per hidden layer of a built-in network.
        optimizer: Any optax optimiser.
        steps: The most steps to take.
        seed: For the initial parameters.
        dtype: "float64", the default except on a TPU, or "float32".
        tolerance: Stops once the residual's norm is this share of the target's.
        target_loss: Stops once the loss is this low.
        loss: "squared" for ½ (y − f)², or "cross_entropy" for log(1 + exp(−y f)).
        reduction: "mean" over the points, or the paper's "sum".
        weights: The points' weights, such as a quadrature grid's. They are scaled to sum to 1.
        center: Whether to subtract the initial output, so that training starts from zero.
        probes: Functions at the points, (probes, points), to project the residual on at each step.
        engine: "auto", or one of "circle" and "blocked" (for `TwoLayerReLU`) and "dense". They
            take the same steps, to rounding.
        devices: Devices to split the network's width over, such as `jax.devices()`.
        progress: Whether to show a bar; by default it appears in a terminal.

    Warns:
        TrainingWarning: If the run diverges. It then stops, and its `status` says so.

    Example:
        >>> import optax
        >>> x, _ = ns.Sphere(1).grid(64)
        >>> y = ns.Sphere(1).harmonic(2, x)
        >>> run = ns.train(ns.TwoLayerReLU(), x, y, width=4000, optimizer=optax.sgd(5.0),
        ...                steps=1000, tolerance=0.05)
        >>> run.status, run.steps < 30
        ('converged', True)
    """
    objective = Objective(loss, reduction, tolerance, target_loss)
    require_optimizer(optimizer)
    steps, center = (
        arguments.integer("steps", steps, 0, MAX_STEPS),
        arguments.flag("center", center),
    )
    rows, dtype = embed(network, x), training_dtype(dtype)
    with working_in(dtype):
        model, start = build(network, rows, width, seed, dtype)
        chosen = engines.choose(engine, model, rows)
        problem = objective.problem(chosen, start, rows, y, weights, probes, dtype)
        if devices is None:
            problem = jax.device_put(problem)
        else:
            problem = _split_width(problem, model, devices)
        with progress_bar(steps, "training", " steps", progress) as bar:
            recipe = loop.Recipe(chosen, optimizer, objective.loss, center)
            state, [(records, status)] = loop.descend(recipe, problem, steps, bar)
        start, change = placement.gather((start, state.change))
    if status == "diverged":
        warn(
            f"training diverged: the loss went from {records[0, 0]:.3g} to {records[-1, 0]:.3g} in "
            f"{len(records) - 1} steps. Lower the learning rate: see max_learning_rate.",
            TrainingWarning,
        )
    end = moved(start, change)
    some = rows[np.random.default_rng(0).permutation(len(rows))[:DRIFT_POINTS]]
    history = records[:, 0], records[:, 1:], status
    return Run(network, model.width or None, *history, chosen.name, center, start, end, some, model)


def _split_width(problem: loop.Problem, model: Model, devices: Sequence[Any]) -> loop.Problem:
    mesh = placement.mesh_of(devices)
    if model.width % mesh.size:
        raise ValueError(f"width={model.width} must be a multiple of the {mesh.size} devices")
    copied = jax.tree.map(lambda a: placement.place(a, mesh), problem._replace(start=None))
    return copied._replace(start=placement.split_units(problem.start, mesh))
