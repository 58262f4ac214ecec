"""`forecast`: training and held-out losses from the tangent kernel, without training."""

import contextlib
from collections.abc import Mapping, Sequence

import jax
import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from ntkspec.backend import hardware, placement
from ntkspec.backend.arrays import PyTree
from ntkspec.boundary import arguments
from ntkspec.boundary.feedback import progress_bar
from ntkspec.forecasting import search
from ntkspec.forecasting.adam import DEFAULT_B2, DEFAULT_EPS, FrozenAdam
from ntkspec.forecasting.nonlinearity import RealNetwork
from ntkspec.forecasting.problem import Problem
from ntkspec.forecasting.result import Forecast, Solution
from ntkspec.forecasting.solver import Solver
from ntkspec.networks.model import Options
from ntkspec.networks.trainable import Filter
from ntkspec.objective.objective import CENTRED, Recipe, objective_of
from ntkspec.objective.terms import Term
from ntkspec.spectral.operators import NTK, gram_of, is_finite, require_get
from ntkspec.theory.dynamics import log_of
from ntkspec.theory.momentum import dynamics_of


def forecast(
    network: object,
    x: PyTree,
    y: ArrayLike | None = None,
    *,
    steps: int,
    learning_rate: float | None = None,
    momentum: float | None = None,
    nesterov: bool = False,
    test: tuple[PyTree, ArrayLike] | Mapping[str, Term] | None = None,
    weights: ArrayLike | None = None,
    center: bool = CENTRED,
    loss: str = "squared",
    reduction: str = "mean",
    batch_size: int | None = None,
    width: int | None = None,
    seed: int = 0,
    dtype: DTypeLike | None = None,
    trainable: Filter | None = None,
    get: str = NTK,
    adam_state: PyTree = None,
    b2: float = DEFAULT_B2,
    eps: float = DEFAULT_EPS,
    rtol: float = 1e-3,
    devices: Sequence[jax.Device] | None = None,
    progress: bool | None = None,
) -> Forecast:
    """The losses that `train` would give under `optax.sgd(learning_rate, momentum, nesterov)`.

    They are those of the network's linearisation in its parameters, under the squared loss on the
    full batch. The cost is about √steps products with the tangent kernel, each that of a few steps,
    and no matrix of the network's is formed. Arguments that are not listed are those of `train`.

    The loss is ½ mean((y − f)²), summed over the outputs. In a loop whose loss lacks the ½, halve
    every rate. With `center=False`, the forecast is that of a plain optax loop from
    `model.init(jax.random.key(seed), x)`. `weights` are scaled to sum to 1, and every rate is for
    that loss. For one in your own units, or of several parts, pass `(params, terms)`: see `Term`.

    Args:
        network: A finite network, as for `train`; or a kernel, as for `sample_spectrum`, such as
            `MLP(3).ntk` for infinite width. For a matrix, `x` is None, and the held-out `x` is the
            matrix between the held-out points and the training points.
        x: The inputs.
        y: The targets. A kernel with one output takes any number of columns, each by itself.
        steps: The last step.
        learning_rate: By default, half of the largest stable one.
        momentum: From 0, the default, to less than 1. With `adam_state` it is Adam's `b1`, and 0.9
            by default.
        nesterov: Whether the momentum is Nesterov's.
        center: Whether the initial outputs are subtracted, as `train` does by default. Pass False
            for your own loop, and to go on from a trained model. Momentum starts from rest.
        loss: Only "squared".
        batch_size: Only the full batch.
        get: "ntk" or "nngp", for a `kernel_fn`.
        adam_state: The optax state of Adam after some real steps. Its preconditioner is frozen,
            which makes a rough forecast of Adam. From a state of `inject_hyperparams`, the rate,
            b1, b2 and eps are read.
        b2: That Adam's own, if its state does not hold it.
        eps: Likewise.
        rtol: Products are made until the solver's error is this share of each loss, or of 1e-9 of
            the first loss if that is more.
        devices: Devices to split the points over, such as `jax.devices()`.

    Returns:
        The `Forecast`, with the best step and the largest stable rate. Its `steps`, `losses` and
        `test_losses` have one shape, with about 100 entries.

    Raises:
        ValueError: If the rate is unstable, with the limit.

    Warns:
        TrainingWarning: From which step the real network is far from its linearisation; and if
            `adam_state` does not seem to be that of Adam on this loss.

    Example:
        >>> circle = ns.Sphere(1)
        >>> x, x_test = circle.sample(40), circle.sample(200, seed=1)
        >>> noisy = circle.harmonic(2, x) + circle.harmonic(15, x)
        >>> f = ns.forecast(ns.MLP(2).ntk, x, noisy, steps=100_000,
        ...                 test=(x_test, circle.harmonic(2, x_test)))
        >>> f.best_step < 1000, bool(f.test_losses[-1] > 2 * f.test_losses.min())
        (True, True)
    """
    hint = ". A forecast is for ½ mean((y − f)²), under which labels become one-hot"
    arguments.choice("loss", loss, ("squared",), hint)
    adam = None if adam_state is None else FrozenAdam.of(adam_state, b2, eps)
    if adam is None:
        own = {"b2": None if b2 == DEFAULT_B2 else b2, "eps": None if eps == DEFAULT_EPS else eps}
        arguments.refuse("describes an adam_state, and there is none", **own)
    else:
        momentum = adam.settings["b1"] if momentum is None else momentum
        learning_rate = (
            adam.settings.get("learning_rate") if learning_rate is None else learning_rate
        )
    options = Options(width=width, seed=seed, dtype=dtype, trainable=trainable)
    last_step = arguments.integer("steps", steps, 0, search.MAX_STEPS)
    rtol = arguments.number("rtol", rtol, below=1)
    rate = 1.0 if learning_rate is None else learning_rate
    dynamics = dynamics_of(rate, momentum, nesterov, is_averaged=adam is not None)
    mesh = None if devices is None else placement.mesh_of(devices)
    placing = contextlib.nullcontext() if mesh is None else placement.own_placement()

    with placing, hardware.on_one_of(devices):
        if is_finite(network, x):
            require_get(get, "ntk", "a finite network")
            objective = objective_of(
                network, x, y, options, weights=weights, reduction=reduction, center=center
            )
            preconditioner = adam.preconditioner(objective) if adam else None
            problem = Problem.of_objective(objective, test, preconditioner, mesh)
        elif adam or not (recipe := Recipe(reduction=reduction, center=center)).center:
            raise ValueError("adam_state and center=False need a finite network, and not a kernel")
        else:
            problem = Problem.of_kernel(
                gram_of(network, x, get, options), y, weights, test, recipe, mesh
            )
        most_points = max(layout.points for layout in problem.layouts)
        if batch_size is not None and arguments.integer("batch_size", batch_size, 1) < most_points:
            raise ValueError("a forecast is for the full batch: leave out batch_size")

        with progress_bar(None, "forecast", " products", progress) as bar:
            solver = Solver(problem, options.seed, bar)
            if learning_rate is None:
                dynamics = dynamics.at_half_the_limit(log_of(solver.largest))
            krylov, basis = solver.solve(dynamics, last_step, rtol)
        real = RealNetwork(problem.real, basis, np.sqrt(problem.weights)) if problem.real else None
        solution = Solution(
            name=problem.gram.name,
            layouts=problem.layouts,
            krylov=krylov,
            rtol=rtol,
            is_kernel=real is None,
            weights_sum=arguments.weights_sum(weights, problem.point_weights),
            real=real,
        )
        return Forecast.of(solution, dynamics, last_step)
