"""The rate that `curvature` advises, beside a grid search and a range test."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import ntkspec as ns
from benchmarks.harness import Row
from benchmarks.own_models import CLASSES, Layers, plain_mlp

POINTS, EPOCHS, SEEDS = 1280, 20, (0, 1, 2)
BATCHES, MOMENTA = (4, 8, 16, 64, 128), (0.0, 0.9)
GRID = 2.0 ** np.arange(-7, 3)  # times 1 − momentum
# A range test raises the rate from step to step, and takes a share of that of the lowest loss.
RANGE, SMOOTHING, RANGE_SHARES = np.geomspace(1e-4, 30, 200), 0.05, (0.1, 0.3)
# In passes forward and back: a product goes forward twice, and the trace goes back for each output.
PASSES_IN_A_PRODUCT, PASSES_FOR_TRACE = 5 / 3, (2 + 2 * CLASSES) / 3

Network = tuple[Callable[..., Layers], Callable[..., jax.Array]]


def digits() -> tuple[np.ndarray, np.ndarray]:
    """scikit-learn's, shuffled, with pixels from 0 to 1."""
    from sklearn.datasets import load_digits

    x, labels = load_digits(return_X_y=True)
    order = np.random.default_rng(0).permutation(len(x))
    return (x[order] / 16).astype(np.float32), labels[order]


def small_cnn() -> Network:
    """Two 3 × 3 convolutions, the second with stride 2, as products with patches."""

    def init(key: jax.Array) -> Layers:
        shapes = [(9, 16), (9 * 16, 32), (4 * 32, CLASSES)]
        pairs = zip(jax.random.split(key, len(shapes)), shapes, strict=True)
        return [(jax.random.normal(own, (a, b)) / a**0.5, jnp.zeros(b)) for own, (a, b) in pairs]

    def apply(layers: Layers, x: jax.Array) -> jax.Array:
        h = x.reshape(-1, 8, 8, 1)
        for stride, (w, b) in enumerate(layers[:-1], start=1):
            cuts = [slice(i, i + h.shape[1] - 2, stride) for i in range(3)]
            patches = jnp.concatenate(
                [h[:, rows, columns] for rows in cuts for columns in cuts], -1
            )
            h = jax.nn.relu(patches @ w + b)
        return h.reshape(len(x), -1) @ layers[-1][0] + layers[-1][1]

    return init, apply


NETWORKS = {"MLP": plain_mlp((64, 128, 128, CLASSES)), "CNN": small_cnn()}


def _batches(size: int, steps: int, seed: int) -> np.ndarray:
    orders = np.random.default_rng(seed).random((-(-steps * size // POINTS), POINTS)).argsort()
    return orders.reshape(-1, size)[:steps]


def advice(name: str) -> list[Row]:
    """Accuracies are means over the seeds, each of which has its own advice and range test."""
    (init, apply), (x, labels) = NETWORKS[name], digits()

    @jax.jit
    def descend(layers: Layers, batches: Any, rates: Any, momentum: float) -> tuple[Any, Any]:
        """The held-out accuracy at the end, and the batches' losses."""

        def step(carried: Any, now: Any) -> Any:
            (layers, state), (batch, rate) = carried, now

            def loss(layers: Layers) -> jax.Array:
                logits, wanted = apply(layers, jnp.asarray(x)[batch]), jnp.asarray(labels)[batch]
                return optax.softmax_cross_entropy_with_integer_labels(logits, wanted).mean()

            value, gradient = jax.value_and_grad(loss)(layers)
            updates, state = optax.sgd(rate, momentum).update(gradient, state)
            return (optax.apply_updates(layers, updates), state), value

        start = layers, optax.sgd(1.0, momentum).init(layers)
        (layers, _), losses = jax.lax.scan(step, start, (batches, rates))
        return 100 * jnp.mean(apply(layers, x[POINTS:]).argmax(axis=1) == labels[POINTS:]), losses

    starts = [init(jax.random.key(seed)) for seed in SEEDS]
    measure = functools.partial(ns.curvature, x=x[:POINTS], y=labels[:POINTS], loss="cross_entropy")
    found = [measure((start, apply)) for start in starts]

    def row(size: int, momentum: float) -> Row:
        steps = EPOCHS * POINTS // size

        def accuracy(rates: Any) -> float:
            return float(
                np.mean(
                    [
                        descend(start, _batches(size, steps, seed), np.full(steps, rate), momentum)[
                            0
                        ]
                        for seed, start, rate in zip(SEEDS, starts, rates, strict=True)
                    ]
                )
            )

        def lowest_in_range(seed: int) -> float:
            rates = RANGE * (1 - momentum)
            _, losses = descend(starts[seed], _batches(size, len(RANGE), seed), rates, momentum)
            kept = (1 - SMOOTHING) ** np.arange(len(RANGE))
            smooth = np.convolve(np.nan_to_num(losses, nan=1e9), kept)[: len(RANGE)] / kept.cumsum()
            return float(rates[smooth.argmin()])

        grid = {rate: accuracy([rate] * len(SEEDS)) for rate in GRID * (1 - momentum)}
        advised, ranged = (
            [c.learning_rate(size, momentum) for c in found],
            np.array(list(map(lowest_in_range, SEEDS))),
        )
        return {
            "network": name,
            "batch": size,
            "momentum": f"{momentum:g}",
            "best rate": max(grid, key=grid.__getitem__),
            "advised": float(np.mean(advised)),
            "best %": f"{max(grid.values()):.1f}",
            "advised %": f"{accuracy(advised):.1f}",
            **{f"range × {share} %": f"{accuracy(share * ranged):.1f}" for share in RANGE_SHARES},
            "passes": max(_passes(c) for c in found),
            "range's": len(RANGE) * size / POINTS,
        }

    return [row(size, momentum) for size in BATCHES for momentum in MOMENTA]


def _passes(c: ns.Curvature) -> float:
    return (PASSES_IN_A_PRODUCT * c.products + PASSES_FOR_TRACE) * c.n / POINTS


GROUPS = {
    "rates": (
        f"Held-out accuracy after {EPOCHS} epochs; the grid takes {len(GRID) * EPOCHS} passes",
        [(advice, name) for name in NETWORKS],
    )
}
