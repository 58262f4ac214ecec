"""Forecasts of minibatches, against the mean of many shuffled runs."""

import functools
import itertools
import time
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
LINEAR_RUNS, NETWORK_RUNS = 2000, 8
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


PROBLEMS: dict[str, tuple[Callable[[], Any], int]] = {
    "linear, 32 features": (functools.partial(_linear, 32, 1), LINEAR_RUNS),
    "linear, 32 features, 3 outputs": (functools.partial(_linear, 32, 3), LINEAR_RUNS),
    "linear, 512 features": (functools.partial(_linear, 512, 1), LINEAR_RUNS),
    "64-256-10 on digits": (functools.partial(_network, 256), NETWORK_RUNS),
}


def gaps(name: str) -> list[Row]:
    """The forecast over the simulated mean, less 1, where that is furthest from 0."""
    warnings.simplefilter("ignore", ns.TrainingWarning)
    make, runs = PROBLEMS[name]
    (start, apply), x, y = make()
    (x, x_test), (y, y_test) = (np.split(own[: POINTS + HELD_OUT], [POINTS]) for own in (x, y))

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
        steps, started = EPOCHS * POINTS // size, time.perf_counter()
        rule = {"steps": steps, "batch_size": size, "momentum": momentum}
        f = ns.forecast((start, apply), x, y, test=(x_test, y_test), **rule)
        cells = {"model": name, "batch": size, "momentum": f"{momentum:g}"}
        cost = time.perf_counter() - started
        for share in SHARES:
            own = f.at(share * f.max_learning_rate)
            is_late = own.steps >= SKIPPED * steps
            losses = simulated(own, own.steps[is_late])
            apart = own.test_losses[is_late] / losses.mean(axis=1) - 1
            worst = np.abs(apart).argmax()
            error = losses[worst].std(ddof=1) / losses[worst].mean() / np.sqrt(runs)
            cells[f"at {share}"] = f"{apart[worst]:+z.0%} ± {error:.0%}"
        return {**cells, "s": cost}

    return [row(*rule) for rule in RULES]


GROUPS = {
    "minibatches": (
        "The worst gap in the held-out loss, at shares of the largest rate",
        [(gaps, name) for name in PROBLEMS],
    )
}
