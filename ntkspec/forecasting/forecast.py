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
from ntkspec.forecasting.adam import INSTEAD, refuse_recipe_of_adam, require_adam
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
from ntkspec.steering.optimizer import required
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
    optimizer: Any = None,
    adam_state: PyTree = None,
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
        momentum: From 0, the default, to less than 1. It starts from rest. With an `optimizer` it
            is Adam's `b1`, and its own by default.
        nesterov: Whether the momentum is Nesterov's.
        loss: Only "squared".
        batch_size: The points of each term in a step; all by default. The losses are then those
            that are expected over the epochs' orders. They take up to about 1,000 further products,
            and runs of the linearised network on many orders.
        get: "ntk", the default, or "nngp", for a `kernel_fn`.
        optimizer: Your Adam, or another that adapts, as for `curvature`; and so is `adam_state`.
            Its preconditioner is frozen, which makes a rough forecast. Its rate is the default.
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
            the `optimizer` does not seem to have been stepping on this loss.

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
    has_adam = optimizer is not None or adam_state is not None
    options = Options(width=width, seed=seed, dtype=dtype, trainable=trainable)
    recipe = Recipe(reduction=reduction, center=center)
    last_step = arguments.integer("steps", steps, 0, MAX_STEPS)
    rtol = arguments.number("rtol", rtol, below=1)
    weight_decay = arguments.number("weight_decay", weight_decay, zero=True)
    like = dynamics_of(1.0, momentum, nesterov, is_averaged=has_adam)

    with placement.working_on(devices) as mesh:
        if is_finite(network, x):
            require_get(get, "ntk", "a finite network")
            objective = objective_of(
                network, x, y, options, weights=weights, reduction=reduction, center=center
            )
            objective.require_steady("forecast")
            preconditioner = None
            if adam := required(optimizer, adam_state, network, objective.network):
                require_adam(adam, objective)
                preconditioner, like = (
                    adam.preconditioner,
                    adam.dynamics if momentum is None else like,
                )
                learning_rate = (
                    adam.dynamics.learning_rate if learning_rate is None else learning_rate
                )
            problem = LeastSquares.of_objective(objective, test, preconditioner, mesh)
        elif has_adam or recipe.center is False:
            raise ValueError(
                "an optimizer and center=False need a finite network, and not a kernel"
            )
        else:
            problem = LeastSquares.of_kernel(
                gram_of(network, x, get, options), y, weights, test, recipe, mesh
            )
        dynamics = like if learning_rate is None else rule_of(learning_rate, like, last_step)
        size = batches_of(batch_size, problem.layouts)
        is_summed = recipe.reduction == "sum"
        if has_adam:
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
