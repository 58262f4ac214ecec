"""Forecasts of minibatches, against the mean of many shuffled runs."""

import functools
import itertools
import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import ntkspec as ns
from benchmarks.harness import Row
from benchmarks.own_models import CLASSES, plain_mlp
from benchmarks.rates import digits

POINTS, HELD_OUT, EPOCHS = 256, 256, 20
SHARES = (0.2, 0.5, 0.8)  # of the largest rate
LINEAR_RUNS, NETWORK_RUNS = 2000, 16
STANDARD_ERRORS = 3  # of the runs' mean, which a gap may have beside `errors`
SKIPPED = 0.05  # of the run, at its start
LABEL_NOISE = 0.5
RULES = ((1, 0.0), (8, 0.0), (8, 0.9), (64, 0.9))  # batch size and momentum


def _linear(features: int, outputs: int) -> tuple[Any, np.ndarray, np.ndarray]:
    """Gaussian features, of which the k-th has the variance 1/k. Training labels have noise."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=(POINTS + HELD_OUT, features)) / np.sqrt(np.arange(1, features + 1))
    y = x @ rng.normal(size=(features, outputs))
    y[:POINTS] += LABEL_NOISE * rng.normal(size=(POINTS, outputs))
    return (np.zeros((features, outputs)), lambda w, x: x @ w), x, y


def _network(width: int) -> tuple[Any, np.ndarray, np.ndarray]:
    (init, apply), (x, labels) = plain_mlp((64, width, CLASSES)), digits()
    return (init(jax.random.key(0)), apply), x, np.eye(CLASSES)[labels]


def _linearised(width: int) -> tuple[Any, np.ndarray, np.ndarray]:
    (start, apply), x, y = _network(width)

    def tangent(change: Any, x: Any) -> jax.Array:
        origin = jax.tree.map(lambda leaf, like: leaf.astype(like.dtype), start, change)
        return jax.jvp(lambda params: apply(params, x), (origin,), (change,))[1]

    return (jax.tree.map(jnp.zeros_like, start), tangent), x, y


PROBLEMS: dict[str, tuple[Callable[[], Any], int]] = {
    "linear, 32 features": (functools.partial(_linear, 32, 1), LINEAR_RUNS),
    "linear, 32 features, 3 outputs": (functools.partial(_linear, 32, 3), LINEAR_RUNS),
    "linear, 512 features": (functools.partial(_linear, 512, 1), LINEAR_RUNS),
    "64-256-10 on digits, linearised": (functools.partial(_linearised, 256), NETWORK_RUNS),
    "64-256-10 on digits": (functools.partial(_network, 256), NETWORK_RUNS),
}


def gaps(name: str) -> list[Row]:
    """The forecast over the simulated mean, less 1, where that is furthest from 0; and `errors`."""
    warnings.simplefilter("ignore")
    make, runs = PROBLEMS[name]
    (start, apply), x, y = make()
    (x, x_test), (y, y_test) = (np.split(a[: POINTS + HELD_OUT], [POINTS]) for a in (x, y))

    def loss(params: Any, x: Any, y: Any) -> jax.Array:
        return optax.l2_loss(apply(params, x) - apply(start, x), y).sum(axis=1).mean()

    @jax.jit
    @functools.partial(jax.vmap, in_axes=(0, 0, None, None))
    def advance(carried: Any, batches: jax.Array, between: Any, rule: Any) -> tuple[Any, jax.Array]:
        """Each run's parameters and state after some more steps, and its held-out loss."""

        def step(t: int, carried: Any) -> Any:
            batch = jnp.asarray(x)[batches[t]], jnp.asarray(y)[batches[t]]
            updates, state = optax.sgd(*rule).update(jax.grad(loss)(carried[0], *batch), carried[1])
            return optax.apply_updates(carried[0], updates), state

        carried = jax.lax.fori_loop(*between, step, carried)
        return carried, loss(carried[0], x_test, y_test)

    def simulated(f: ns.Forecast, steps: np.ndarray) -> np.ndarray:
        """The held-out losses, (steps, runs)."""
        orders = np.random.default_rng(0).random((runs, EPOCHS, POINTS)).argsort()
        batches, rule = (
            jnp.asarray(orders.reshape(runs, -1, f.batch_size)),
            (f.learning_rate, f.momentum),
        )
        carried = jax.vmap(lambda _: (start, optax.sgd(*rule).init(start)))(np.arange(runs))
        found = []
        for between in itertools.pairwise([0, *steps.tolist()]):
            carried, losses = advance(carried, batches, between, rule)
            found.append(np.array(losses, float))
        return np.array(found)

    def row(size: int, momentum: float) -> Row:
        steps = EPOCHS * POINTS // size
        rule = {"steps": steps, "batch_size": size, "momentum": momentum}
        default = ns.forecast((start, apply), x, y, test=(x_test, y_test), center=True, **rule)
        cells, beyond = {"model": name, "batch": size, "momentum": f"{momentum:g}"}, []
        for share in SHARES:
            with warnings.catch_warnings(record=True) as warned:
                warnings.simplefilter("always", ns.SpectrumWarning)
                f = default.at(share * default.max_learning_rate)
            is_late = f.steps >= SKIPPED * steps
            losses = simulated(f, f.steps[is_late])
            mean = losses.mean(axis=1)
            apart, errors = f.test_losses[is_late] / mean - 1, f.errors[is_late] / mean
            unsure = losses.std(axis=1, ddof=1) / mean / np.sqrt(runs)
            worst, mark = np.abs(apart).argmax(), "†" if warned else ""
            cells[f"at {share}"] = (
                f"{apart[worst]:+z.0%} ± {unsure[worst]:.0%} ({errors[worst]:.0%}){mark}"
            )
            beyond += list(np.abs(apart) > errors + STANDARD_ERRORS * unsure)
        return {**cells, "steps beyond": f"{sum(beyond)} of {len(beyond)}"}

    return [row(*rule) for rule in RULES]


GROUPS = {
    "minibatches": (
        "The worst gap in the held-out loss (and `errors` there), at shares of the largest rate",
        [(gaps, name) for name in PROBLEMS],
    )
}
