"""`forecast`: training and held-out losses from the tangent kernel, without training."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
from numpy.typing import ArrayLike, DTypeLike

from ntkspec.backend import placement
from ntkspec.backend.arrays import PyTree
from ntkspec.boundary import arguments
from ntkspec.boundary.feedback import progress_bar
from ntkspec.forecasting.adam import INSTEAD, checked_preconditioner, refuse_recipe_of_adam
from ntkspec.forecasting.features import Features
from ntkspec.forecasting.krylov import MAX_STEPS
from ntkspec.forecasting.minibatches import Minibatches
from ntkspec.forecasting.problem import LeastSquares, RealNetwork
from ntkspec.forecasting.result import Forecast
from ntkspec.forecasting.solver import SUMMED, Solution, Solver, batches_of
from ntkspec.models.model import Filter, Options
from ntkspec.objective.objective import Recipe, objective_of
from ntkspec.objective.terms import Term
from ntkspec.spectral.operators import gram_of, is_finite, require_get
from ntkspec.steering.adam import DEFAULT_B2, DEFAULT_EPS, adam_of
from ntkspec.theory.momentum import dynamics_of
from ntkspec.theory.schedules import require_followable, rule_of


def forecast(
    network: object,
    x: PyTree,
    y: ArrayLike | None = None,
    *,
    steps: int,
    learning_rate: float | Callable[[Any], Any] | None = None,
    momentum: float | None = None,
    nesterov: bool = False,
    test: tuple[PyTree, ArrayLike] | Mapping[str, Term] | None = None,
    weights: ArrayLike | None = None,
    center: bool | None = None,
    loss: str = "squared",
    reduction: str = "mean",
    batch_size: int | None = None,
    width: int | None = None,
    seed: int = 0,
    dtype: DTypeLike | None = None,
    trainable: Filter | None = None,
    get: str | None = None,
    adam_state: PyTree = None,
    b2: float = DEFAULT_B2,
    eps: float = DEFAULT_EPS,
    rtol: float = 1e-3,
    devices: Sequence[jax.Device] | None = None,
    progress: bool | None = None,
    weight_decay: float = 0.0,
) -> Forecast:
    """The losses that `train` would give under `optax.sgd(learning_rate, momentum, nesterov)`.

    They are those of the network's linearisation in its parameters, under the squared loss. The
    cost is about √steps products with the tangent kernel, each that of a few steps,
    and no matrix of the network's is formed. Arguments that are not listed are those of `train`.

    The loss is ½ mean((y − f)²), summed over the outputs. In a loop whose loss lacks the ½, halve
    every rate. For your own model, the forecast is that of a plain optax loop from
    `model.init(jax.random.key(seed), x)`. `weights` are scaled to sum to 1, and every rate is for
    that loss. For one in your own units, or of several parts, pass `(params, terms)`: see `Term`.

    Args:
        network: A finite network, as for `train`, or a PyTorch module. Or a kernel, as for
            `sample_spectrum`, such as `MLP(3).ntk` for infinite width. For a matrix, `x` is None,
            and the held-out `x` is the matrix between the held-out points and the training points.
        x: The inputs.
        y: The targets. A kernel with one output takes any number of columns, each by itself.
        steps: The last step.
        learning_rate: A number, or an optax schedule whose highest rate is stable. By default,
            half of the largest stable one.
        momentum: From 0, the default, to less than 1. It starts from rest. With `adam_state` it is
            Adam's `b1`, and 0.9 by default.
        nesterov: Whether the momentum is Nesterov's.
        loss: Only "squared".
        batch_size: The points of each term in a step; all by default. The losses are then those
            that are expected over the epochs' orders. They take up to about 1,000 further products,
            and runs of the linearised network on many orders.
        get: "ntk", the default, or "nngp", for a `kernel_fn`.
        adam_state: The optax state of Adam after some real steps, or a `torch.optim.Adam`. Its
            preconditioner is frozen, which makes a rough forecast of Adam. The rate, b1, b2 and eps
            are read from PyTorch's, and from a state of `inject_hyperparams`.
        b2: That Adam's own, if its state does not hold it.
        eps: Likewise.
        rtol: Products are made until the solver's error is this share of each loss, or of 1e-9 of
            the first loss if that is more.
        weight_decay: This times the trained parameters is added to the gradient, as by
            `optax.add_decayed_weights` before `optax.sgd`. It is no part of the losses.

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
    hint = f". A forecast is for ½ mean((y − f)²), under which labels become one-hot. {INSTEAD}"
    arguments.choice("loss", loss, ("squared",), hint)
    if adam := adam_of(adam_state, b2, eps, network):
        momentum = adam.settings["b1"] if momentum is None else momentum
        learning_rate = (
            adam.settings.get("learning_rate") if learning_rate is None else learning_rate
        )
    options = Options(width=width, seed=seed, dtype=dtype, trainable=trainable)
    recipe = Recipe(reduction=reduction, center=center)
    last_step = arguments.integer("steps", steps, 0, MAX_STEPS)
    rtol = arguments.number("rtol", rtol, below=1)
    weight_decay = arguments.number("weight_decay", weight_decay, zero=True)
    like = dynamics_of(1.0, momentum, nesterov, is_averaged=adam is not None)
    dynamics = like if learning_rate is None else rule_of(learning_rate, like, last_step)

    with placement.working_on(devices) as mesh:
        if is_finite(network, x):
            require_get(get, "ntk", "a finite network")
            objective = objective_of(
                network, x, y, options, weights=weights, reduction=reduction, center=center
            )
            preconditioner = checked_preconditioner(adam, objective) if adam else None
            problem = LeastSquares.of_objective(objective, test, preconditioner, mesh)
        elif adam or recipe.center is False:
            raise ValueError("adam_state and center=False need a finite network, and not a kernel")
        else:
            problem = LeastSquares.of_kernel(
                gram_of(network, x, get, options), y, weights, test, recipe, mesh
            )
        size = batches_of(batch_size, problem.layouts)
        is_summed = recipe.reduction == "sum"
        if adam:
            refuse_recipe_of_adam(learning_rate, size, weight_decay)
        if size is not None:
            require_followable(last_step, "the noise of minibatches")
            if is_summed:
                raise ValueError(SUMMED)

        with progress_bar(None, "forecast", " products", progress) as bar:
            solver, features = Solver(problem, weight_decay, options.seed, bar), None
            limit = solver.limit(dynamics)
            if size is not None:
                features = Features.of(problem, solver.largest, bool(weight_decay), bar)
                limit = Minibatches(features, size, weight_decay).limit(dynamics, limit)
            if learning_rate is None and limit < math.inf:
                dynamics = rule_of(limit / 2, like, last_step)
            krylov, bases = solver.solve(dynamics, last_step, rtol)
        real = RealNetwork(problem.real, bases, problem) if problem.real else None
        solution = Solution(
            name=problem.gram.name,
            layouts=problem.layouts,
            krylov=krylov,
            rtol=rtol,
            is_kernel=real is None,
            weights_sum=arguments.weights_sum(weights, problem.point_weights),
            real=real,
            features=features,
            is_summed=is_summed,
        )
        result = Forecast.of(solution, dynamics, last_step, size, progress)
        if real is not None:
            real.gram.release()
        return result
