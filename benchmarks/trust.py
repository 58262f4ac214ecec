"""How often a forecast's warning misses a real run that is far from it, or is a false alarm."""

import functools
import itertools
import re
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

import ntkspec as ns
from benchmarks.dense import forward
from benchmarks.harness import Row
from ntkspec.forecasting.krylov import LOSS_FLOOR

POINTS, COORDINATES, PROBLEMS = 40, 4, 300
ACTIVATIONS = {"relu": jax.nn.relu, "tanh": jnp.tanh}


class Trial(NamedTuple):
    """A forecast, the step from which it warned, and the real run's losses at its steps."""

    forecast: ns.Forecast
    warned_from: float
    real: np.ndarray

    def first_off(self, factor: float) -> float:
        """The first step at which the two losses differ by that factor."""
        both = np.maximum([self.real, self.forecast.losses], LOSS_FLOOR * self.real[0])
        is_off = ~(both.max(axis=0) < factor * both.min(axis=0))
        return float(self.forecast.steps[is_off][0]) if is_off.any() else np.inf


def random_problem(rng: np.random.Generator) -> tuple[Any, np.ndarray, np.ndarray, dict[str, Any]]:
    """One or two hidden layers with biases, and a target of any size, roughness and offset."""
    width, depth = rng.choice([32, 256, 1024]), rng.choice([1, 2])
    sizes = [COORDINATES, *[min(width, 256) if depth == 2 else width] * depth, 1]
    layers = [
        (rng.normal(size=(a, b)) / a**0.5, 0.1 * rng.normal(size=b))
        for a, b in itertools.pairwise(sizes)
    ]
    activation = ACTIVATIONS[rng.choice(sorted(ACTIVATIONS))]

    apply = functools.partial(forward, activation=activation)
    x = rng.normal(size=(POINTS, COORDINATES)) * (
        np.arange(COORDINATES) <= rng.integers(COORDINATES)
    )
    y = np.sin(x @ rng.normal(size=COORDINATES) * rng.uniform(0.3, 2))
    y = (
        y + rng.choice([0, 0.2]) * rng.normal(size=POINTS) + rng.choice([0, 0, 5])
    ) * 10 ** rng.uniform(-2.5, 0.3)
    return (
        (layers, apply),
        x,
        y,
        {"steps": int(rng.choice([200, 2000])), "momentum": rng.choice([0, 0, 0.9])},
    )


def trials(seed: int, count: int) -> Iterator[Trial]:
    """At half of the largest stable rate, which is the default."""
    rng = np.random.default_rng(seed)
    for _ in range(count):
        network, x, y, rule = random_problem(rng)
        with warnings.catch_warnings(record=True, action="always") as caught:
            f = ns.forecast(network, x, y, **rule)
            found = re.findall(
                r"distrust this forecast from step ([\d,]+)", str([w.message for w in caught])
            )
            optimizer = optax.inject_hyperparams(optax.sgd)(f.learning_rate, rule["momentum"])
            run = ns.train(network, x, y, optimizer=optimizer, steps=rule["steps"])
        real = np.append(run.losses, np.full(rule["steps"] - run.steps, np.inf))[f.steps]
        yield Trial(f, int(found[0].replace(",", "")) if found else np.inf, real)


def counts() -> list[Row]:
    """A warning is late if it names a later step than the first at which the loss is twice off."""
    kinds: dict[str, list[Trial]] = {"twice off": [], "10% to twice off": [], "within 10%": []}
    for trial in trials(seed=1, count=PROBLEMS):
        levels = [trial.first_off(2) < np.inf, trial.first_off(1.1) < np.inf, True]
        list(kinds.values())[levels.index(True)].append(trial)
    return [
        {
            "the real loss is, at its worst": kind,
            "problems": len(own),
            "warned": sum(trial.warned_from < np.inf for trial in own),
            "of those, late": sum(np.inf > trial.warned_from > trial.first_off(2) for trial in own),
            "not warned": sum(trial.warned_from == np.inf for trial in own),
        }
        for kind, own in kinds.items()
    ]


GROUPS = {"trust": (f"A forecast's warning on {PROBLEMS} random problems", [(counts,)])}
