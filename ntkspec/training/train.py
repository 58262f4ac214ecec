"""`train`: one run of any network."""

import math
from collections.abc import Mapping, Sequence

import jax
import optax
from numpy.typing import ArrayLike, DTypeLike

from ntkspec.backend.arrays import PyTree
from ntkspec.boundary.feedback import TrainingWarning, warn
from ntkspec.domains import Sphere, Torus
from ntkspec.domains.box import Box
from ntkspec.networks import libraries
from ntkspec.networks.model import Options
from ntkspec.networks.trainable import Filter
from ntkspec.objective.objective import CENTRED, objective_of
from ntkspec.objective.terms import Term
from ntkspec.steering.equalizer import Equalizer
from ntkspec.training.job import Job
from ntkspec.training.plan import Callback, Plan
from ntkspec.training.run import Run
from ntkspec.training.steering import steering_of


def train(
    network: object,
    x: PyTree,
    y: ArrayLike | None = None,
    *,
    width: int | None = None,
    optimizer: optax.GradientTransformation,
    steps: int,
    seed: int = 0,
    dtype: DTypeLike | None = None,
    tolerance: float | None = None,
    target_loss: float | None = None,
    loss: str = "squared",
    reduction: str = "mean",
    weights: ArrayLike | None = None,
    center: bool = CENTRED,
    probes: ArrayLike | None = None,
    engine: str = "auto",
    devices: Sequence[jax.Device] | None = None,
    progress: bool | None = None,
    batch_size: int | None = None,
    test: tuple[PyTree, ArrayLike] | Mapping[str, Term] | None = None,
    test_every: int | None = None,
    trainable: Filter | None = None,
    precision: str = "full",
    balance: bool = False,
    equalize: Box | Torus | Sphere | Equalizer | None = None,
    strength: float | None = None,
    callback: Callback | None = None,
) -> Run:
    """Trains a finite network in a jitted loop, on JAX's default device.

    For a loss of several parts, pass `(params, terms)` in place of `(network, x, y)`: see `Term`.

    Args:
        network: An `MLP`, a `TwoLayerReLU` or `FourierFeatures`; a Flax Linen, Flax NNX or Equinox
            module, in inference mode; or your own `(init, apply)`. `apply(params, x)` gives an
            output, or a row of them, for each point. `init` is the parameters themselves, or makes
            them as `init(key)`, Flax's `init(key, x)` or stax's `init(key, input_shape)`.
        x: The inputs: an array, or a pytree of arrays, with a row per point. Integers become
            floats unless the network needs them as they are. `TwoLayerReLU` needs unit rows.
        y: The targets. With several outputs, whole numbers from 0 are labels. For cross-entropy
            they are those or probabilities; or, with one output, ±1 or 0 and 1.
        width: The units per hidden layer of a built-in network.
        optimizer: Any optax optimiser.
        steps: The most updates to make.
        seed: For the initial parameters, as `jax.random.key(seed)`, and for the batches' order.
        dtype: "float64" or "float32". The default is float64, unless the device lacks it or the
            network runs only in float32.
        tolerance: Stops once the residual's norm is this share of the target's.
        target_loss: Stops once the loss is this low.
        loss: "squared" for ½ ‖y − f‖² at each point; or "cross_entropy", which is softmax for
            several outputs and log(1 + exp(−y f)) for one.
        reduction: "mean" over the points, or the paper's "sum".
        weights: The points' weights, such as a quadrature grid's. They are scaled to sum to 1,
            and the rate is for that loss. A `Term` keeps its weights as they are.
        center: Whether to subtract the initial output, so that training starts from zero. Then
            `run.predict(x)` is `apply(run.params, x) - apply(run.initial_params, x)`. With
            `center=False` the steps are those of a plain optax loop.
        probes: Functions at the points, (probes, points), to project the residual on at each step.
        engine: "auto", or the name of one. They take the same steps, to rounding.
        devices: Devices to split the network's width over, such as `jax.devices()`.
        progress: Whether to show a bar; by default it appears in a terminal.
        batch_size: The points per step; all by default. Each epoch is shuffled, and its last batch
            holds what is left. Each term has its own batches, or is taken whole if it is smaller.
        test: Held-out `(x, y)`; with terms, a dict of further terms.
        test_every: The steps between two held-out losses, and with minibatches between two checks
            of the stopping rule, which use all the points. By default a hundredth of `steps`.
        trainable: What to train, in place of what the network's library would: a function of
            `(path, leaf)`, with paths such as "params/Dense_0/kernel"; a function of the leaf; a
            pytree of booleans; or a filter of NNX.
        precision: Of float32 matrix products: "full", or "fast" for the device's own, which keep
            about three digits on a GPU (TF32) and two on a TPU (bfloat16).
        balance: Whether to multiply each term's weight by that from `balance`, which is taken anew
            every 100 steps.
        equalize: The domain that `x` are coordinates of, to descend on the loss of `equalize`. Its
            gains are measured every 100 steps, and fade between 40% and 80% of `steps`. Or an
            `Equalizer` for these points, which is used as it is throughout.
        strength: That of `equalize=domain` before it fades; 0.5 by default.
        callback: Is called as `callback(step, params)` at the first step, every `test_every`
            steps, and at the last. `params` are as in `run.params`.

    Returns:
        The run, with `losses` of shape (steps taken + 1,). They are those of your own loss, and
        so is the stopping rule, whatever `balance` or `equalize` descend on.

    Warns:
        TrainingWarning: If the run diverges, in which case it stops and its `status` says so; if it
            collapses to chance; or if the target is so small that the outputs' rounding shows.

    Example:
        >>> import optax
        >>> x, _ = ns.Sphere(1).grid(64)
        >>> y = ns.Sphere(1).harmonic(2, x)
        >>> run = ns.train(ns.TwoLayerReLU(), x, y, width=4000, optimizer=optax.sgd(5.0),
        ...                steps=1000, tolerance=0.05)
        >>> run.status, run.steps < 30
        ('converged', True)
    """
    plan = Plan(
        optimizer=optimizer,
        steps=steps,
        tolerance=tolerance,
        target_loss=target_loss,
        batch_size=batch_size,
        test_every=test_every,
        callback=callback,
        precision=precision,
    )
    options = Options(width=width, seed=seed, dtype=dtype, trainable=trainable)
    libraries.require_jax(network)
    objective = objective_of(
        network, x, y, options, weights=weights, loss=loss, reduction=reduction, center=center
    )
    steering = steering_of(objective, plan, x, balance, equalize, strength)
    job = Job(objective, plan, probes, engine_name=engine, devices=devices, steering=steering)
    stops_on_checks = plan.has_minibatches(objective) and plan.threshold(objective) > -math.inf
    if test_every is not None and test is None and callback is None and not stops_on_checks:
        warn("test_every has no effect without held-out points: pass test=...", TrainingWarning)
    run, outcome = job.run(objective.held_out(test), progress)
    job.warn_of_rounding(outcome.offset_size, objective.target_size)
    return run
