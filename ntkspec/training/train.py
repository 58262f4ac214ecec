"""`train`: one run of any network."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import optax
from numpy.typing import ArrayLike, DTypeLike

from ntkspec.backend.arrays import PyTree
from ntkspec.domains import Sphere, Torus
from ntkspec.domains.box import Box
from ntkspec.models import libraries
from ntkspec.models.model import Filter, Options
from ntkspec.objective.objective import objective_of
from ntkspec.objective.terms import Term
from ntkspec.steering.equalizer import Equalizer
from ntkspec.tangents.jax.network import require_traceable
from ntkspec.training.optax_run import Training
from ntkspec.training.plan import Callback, OptaxPlan
from ntkspec.training.run import Run
from ntkspec.training.steering import steering_of


def train(
    network: object,
    x: PyTree,
    y: ArrayLike | None = None,
    *,
    optimizer: optax.GradientTransformation,
    steps: int,
    batch_size: int | None = None,
    loss: str | Callable[[Any, Any], Any] = "squared",
    test: tuple[PyTree, ArrayLike] | Mapping[str, Term] | None = None,
    # Stopping and watching
    tolerance: float | None = None,
    target_loss: float | None = None,
    callback: Callback | None = None,
    test_every: int | None = None,
    probes: ArrayLike | None = None,
    progress: bool | None = None,
    # The loss and its cures
    weights: ArrayLike | None = None,
    reduction: str = "mean",
    center: bool | None = None,
    balance: bool = False,
    equalize: Box | Torus | Sphere | Equalizer | None = None,
    strength: float | None = None,
    # The network
    width: int | None = None,
    seed: int = 0,
    trainable: Filter | None = None,
    dtype: DTypeLike | None = None,
    # The machine
    devices: Sequence[jax.Device] | None = None,
    precision: str = "full",
    engine: str = "auto",
) -> Run:
    """Trains a finite network in a jitted loop, on JAX's default device.

    For a loss of several parts, pass `(params, terms)` in place of `(network, x, y)`: see `Term`.

    Args:
        network: An `MLP`, a `TwoLayerReLU` or `FourierFeatures`; a Flax Linen, Flax NNX or Equinox
            module, with any dropout and batch statistics; or your own `(init, apply)`.
            `apply(params, x)` gives an output, or a row of them, for each point. It may also take
            a `key`, and give new state as a second result. `init` is the parameters themselves, or
            makes them as `init(key)`, Flax's `init(key, x)` or stax's `init(key, input_shape)`.
        x: The inputs: an array, or a pytree of arrays, with a row per point. Integers become
            floats unless the network needs them as they are. `TwoLayerReLU` needs unit rows.
        y: The targets. With several outputs, whole numbers from 0 are labels. For cross-entropy
            they are those or probabilities; or, with one output, ±1 or 0 and 1.
        optimizer: Any optax optimiser.
        steps: The most updates to make.
        batch_size: The points per step; all by default. Each epoch is shuffled, and its last batch
            holds what is left. Each term has its own batches, or is taken whole if it is smaller.
        loss: A function of (outputs, y), which gives the batch's loss or an array whose mean is
            that. Or "squared" for ½ ‖y − f‖² at each point; or "cross_entropy", which is softmax
            for several outputs and log(1 + exp(−y f)) for one.
        test: Held-out `(x, y)`; with terms, a dict of further terms. They go through the network
            in inference mode.

    Stopping and watching:
        tolerance: Stops once the residual's norm is this share of the target's.
        target_loss: Stops once the loss is this low.
        callback: Is called as `callback(step, params)` at the first step, every `test_every`
            steps, and at the last. `params` are as in `run.params`.
        test_every: The steps between two held-out losses, and with minibatches between two checks
            of the stopping rule, which use all the points. By default a hundredth of `steps`.
        probes: Functions at the points, (probes, points), to project the residual on at each step.
        progress: Whether to show a bar; by default it appears in a terminal.

    The loss and its cures:
        weights: The points' weights, such as a quadrature grid's. They are scaled to sum to 1,
            and the rate is for that loss. A `Term` keeps its weights as they are.
        reduction: "mean" over the points, or the paper's "sum".
        center: Whether to subtract the initial output, so that training starts from zero, as the
            theory does. By default a built-in network is centred, and your own model is not.
        balance: Whether to multiply each term's weight by that from `balance`, which is taken anew
            every 100 steps.
        equalize: The domain that `x` are coordinates of, to descend on the loss of `equalize`. Its
            gains are measured every 100 steps, and fade between 40% and 80% of `steps`. Or an
            `Equalizer` for these points, which is used as it is throughout.
        strength: That of `equalize=domain` before it fades; 0.5 by default.

    The network:
        width: The units per hidden layer of a built-in network.
        seed: For the initial parameters, as `jax.random.key(seed)`, and for the batches' order.
            Step t gets the key `jax.random.fold_in(jax.random.key(seed), t)`.
        trainable: What to train, in place of what the network's library would: a function of
            `(path, leaf)`, with paths such as "params/Dense_0/kernel"; a function of the leaf; a
            pytree of booleans; or a filter of NNX.
        dtype: "float64" or "float32". The default is float64, unless the device lacks it or the
            network runs only in float32.

    The machine:
        devices: Those that share the work, such as `jax.devices()`. The result is that of one.
        precision: Of float32 matrix products: "full", or "fast" for the device's own, which keep
            about three digits on a GPU (TF32) and two on a TPU (bfloat16).
        engine: "auto", or the name of one. They take the same steps, to rounding.

    Returns:
        The run, with `losses` of shape (steps taken + 1,). They are those of your own loss, and
        so is the stopping rule, whatever `balance` or `equalize` descend on.

    Raises:
        KeyboardInterrupt: On Ctrl-C, with the run so far as its `run`. So has any other exception
            that ends a run, such as one from `callback`.

    Warns:
        TrainingWarning: If the run diverges, in which case it stops and its `status` says so; if it
            collapses to chance or stalls there; or if the target is so small that the outputs'
            rounding shows.

    Example:
        >>> import optax
        >>> x, _ = ns.Sphere(1).grid(64)
        >>> y = ns.Sphere(1).harmonic(2, x)
        >>> run = ns.train(ns.TwoLayerReLU(), x, y, width=4000, optimizer=optax.sgd(5.0),
        ...                steps=1000, tolerance=0.05)
        >>> run.status, run.steps < 30
        ('converged', True)
    """
    plan = OptaxPlan(
        optimizer=optimizer,
        steps=steps,
        tolerance=tolerance,
        target_loss=target_loss,
        batch_size=batch_size,
        test_every=test_every,
        callback=callback,
        precision=precision,
    )
    options = Options(width=width, seed=seed, dtype=dtype, trainable=trainable, training=not center)
    require_traceable(libraries.find(network))
    objective = objective_of(
        network, x, y, options, weights=weights, loss=loss, reduction=reduction, center=center
    )
    steering = steering_of(objective, plan, x, balance, equalize, strength)
    training = Training(objective, plan, probes, engine, devices, steering)
    plan.require_use_of_checks(objective, test)
    run, outcome = training.run(objective.held_out(test), progress)
    training.warn_of_rounding(outcome.offset_size, objective.target_size)
    return run
