"""Forecasts against training."""

import warnings
from typing import Any

import jax
import numpy as np
import optax

import ntkspec as ns
from benchmarks.harness import Row, peak_memory, seconds
from benchmarks.own_models import plain_mlp
from ntkspec.backend.precision import training_dtype, working_in

POINTS, CLASSES, STEPS = 600, 10, 10_000


def _digits(redrawn: float = 0.0, seed: int = 0) -> tuple[np.ndarray, np.ndarray, tuple]:
    """600 of scikit-learn's digits, with a share of their labels redrawn, and the other 1,197."""
    from sklearn.datasets import load_digits

    (images, labels), rng = load_digits(return_X_y=True), np.random.default_rng(seed)
    seen, rest = np.split(rng.permutation(len(labels)), [POINTS])
    y = np.where(rng.random(POINTS) < redrawn, rng.integers(CLASSES, size=POINTS), labels[seen])
    return images[seen] / 16, y, (images[rest] / 16, labels[rest])


def _forecast(*arguments: Any, **settings: Any) -> ns.Forecast:
    with warnings.catch_warnings(action="ignore", category=ns.TrainingWarning):
        return ns.forecast(*arguments, **settings)


def speed() -> list[Row]:
    """The whole call, against a plain jitted loop that takes no held-out loss."""
    (init, apply), (x, labels, test) = plain_mlp((64, 128, 128, CLASSES)), _digits()
    optimizer = optax.sgd(_forecast((init, apply), x, labels, steps=1).learning_rate)

    @jax.jit
    def loop(layers: Any, x: jax.Array, y: jax.Array, steps: int) -> Any:
        def step(_: int, carry: Any) -> Any:
            grads = jax.grad(lambda p: ((apply(p, x) - y) ** 2).sum(axis=1).mean() / 2)(carry[0])
            updates, state = optimizer.update(grads, carry[1])
            return optax.apply_updates(carry[0], updates), state

        return jax.lax.fori_loop(0, steps, step, (layers, optimizer.init(layers)))

    with working_in(dtype := training_dtype(None)):
        layers = jax.tree.map(lambda a: a.astype(dtype), init(jax.random.key(0)))
        loop(layers, x, np.eye(CLASSES)[labels], 1)
        plain = seconds(lambda: loop(layers, x, np.eye(CLASSES)[labels], STEPS))

    def row(held_out: tuple | None) -> Row:
        def call() -> ns.Forecast:
            return _forecast((init, apply), x, labels, steps=STEPS, test=held_out)

        products, own = call().products, seconds(call, 5)
        case = {"held-out points": len(held_out[1]) if held_out else 0, "products": products}
        return {**case, "s": own, "training s": plain, "speed-up": plain / own}

    return [row(None), row(test)]


def size(points: int) -> list[Row]:
    """Random inputs, with labels from a linear rule."""
    rng = np.random.default_rng(0)
    x = rng.random((points + points // 6, 64))
    labels = ((x - 0.5) @ rng.normal(size=(64, CLASSES))).argmax(axis=1)
    network, test, found = plain_mlp((64, 128, 128, CLASSES)), (x[points:], labels[points:]), []
    _forecast(network, x[:points], labels[:points], steps=1, test=test)
    taken = seconds(
        lambda: found.append(
            _forecast(network, x[:points], labels[:points], steps=STEPS, test=test)
        )
    )
    return [{"points": points, "products": found[0].products, "s": taken, **peak_memory()}]


def stopping(width: int) -> list[Row]:
    """The real network's held-out loss at the forecast's best step, over its own lowest."""
    network, rows = plain_mlp((64, width, width, CLASSES)), []
    for seed in range(3):
        x, y, test = _digits(redrawn=0.4, seed=seed)
        shared = {"steps": STEPS, "test": test, "seed": seed, "dtype": "float32"}
        f = _forecast(network, x, y, **shared)
        run = ns.train(network, x, y, optimizer=optax.sgd(f.learning_rate), test_every=50, **shared)
        stopped = np.interp(f.best_step, run.test_steps, run.test_losses)
        rows.append(
            {
                "width": width,
                "seed": seed,
                "best step": f.best_step,
                "real best step": int(run.test_steps[run.test_losses.argmin()]),
                "loss over its lowest": f"{stopped / run.test_losses.min():.3f}",
                "nonlinearity there": f.nonlinearity[f.steps == f.best_step].item(),
            }
        )
    return rows


GROUPS = {
    "forecast": ("A forecast of 10,000 steps on 600 digits, against training them", [(speed,)]),
    "forecast-size": (
        "The same forecast on more points, with a sixth as many held out",
        [(size, 6000), (size, 60_000)],
    ),
    "stopping": (
        "Stopping at the forecast's best step, with 40% of the digits' labels redrawn",
        [(stopping, width) for width in (8, 16, 32, 128, 256)],
    ),
}
