"""A user's own network: minibatches against their own loop, and calls that are repeated."""

import functools
import gc
import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import ntkspec as ns
from benchmarks.harness import Row, resident_gb, seconds
from benchmarks.training import per_step
from ntkspec.backend.precision import working_in

POINTS, CLASSES, CALLS = 4096, 10, 200
Layers = list[tuple[jax.Array, jax.Array]]


def plain_mlp(sizes: tuple[int, ...]) -> tuple[Callable[..., Layers], Callable[..., jax.Array]]:
    """A ReLU network with layers of those sizes, as `(init, apply)`."""

    def init(key: jax.Array) -> Layers:
        shapes = zip(jax.random.split(key, len(sizes) - 1), itertools.pairwise(sizes), strict=True)
        return [
            (jax.random.normal(own, shape, jnp.float32) / shape[0] ** 0.5, jnp.zeros(shape[1]))
            for own, shape in shapes
        ]

    def apply(layers: Layers, x: jax.Array) -> jax.Array:
        for w, b in layers[:-1]:
            x = jax.nn.relu(x @ w + b)
        return x @ layers[-1][0] + layers[-1][1]

    return init, apply


def _data(coordinates: int, points: int = POINTS) -> tuple[np.ndarray, np.ndarray]:
    rng = np.random.default_rng(0)
    return rng.normal(size=(points, coordinates)), rng.integers(CLASSES, size=points)


def minibatches(sizes: tuple[int, ...], batch_size: int, dtype: str) -> list[Row]:
    """A step of Adam under softmax, against the same batches inside one jitted loop."""
    (init, apply), (x, labels), optimizer = plain_mlp(sizes), _data(sizes[0]), optax.adam(1e-4)

    def ours(steps: int) -> float:
        settings = {"loss": "cross_entropy", "center": False, "dtype": dtype}
        return ns.train(
            (init, apply),
            x,
            labels,
            optimizer=optimizer,
            steps=steps,
            batch_size=batch_size,
            **settings,
        ).losses[-2]

    def step(x: jax.Array, labels: jax.Array, carry: Any, index: jax.Array) -> Any:
        def loss_at(layers: Layers) -> jax.Array:
            logits = apply(layers, x[index])
            return optax.softmax_cross_entropy_with_integer_labels(logits, labels[index]).mean()

        loss, grads = jax.value_and_grad(loss_at)(carry[0])
        updates, state = optimizer.update(grads, carry[1], carry[0])
        return (optax.apply_updates(carry[0], updates), state), loss

    @jax.jit
    def loop(layers: Layers, x: jax.Array, labels: jax.Array, indices: jax.Array) -> Any:
        return jax.lax.scan(
            functools.partial(step, x, labels), (layers, optimizer.init(layers)), indices
        )

    def plain(steps: int) -> float:
        rng, size = np.random.default_rng(0), steps * batch_size
        order = np.concatenate([rng.permutation(POINTS) for _ in range(-(-size // POINTS))])
        layers = init(jax.random.key(0))
        with working_in(np.dtype(dtype)):
            layers = jax.tree.map(lambda a: a.astype(dtype), layers)
            return float(loop(layers, x, labels, order[:size].reshape(steps, -1))[1][-1])

    (own, baseline), _ = per_step([ours, plain], at_least=1.0)
    np.testing.assert_allclose(ours(100), plain(100), rtol=1e4 * np.finfo(dtype).eps)
    case = {"network": "-".join(map(str, sizes)), "batch": batch_size, "dtype": dtype}
    return [{**case, "ms": 1e3 * own, "plain ms": 1e3 * baseline, "speed-up": baseline / own}]


def repeats(batch_size: int | None) -> list[Row]:
    """The same call again and again, with a new network and optimiser each time."""
    (x, labels), compiled = _data(64, 256), []

    def listen(event: str, duration: float, **details: object) -> None:
        compiled.extend([event] * event.endswith("backend_compile_duration"))

    def call() -> None:
        network = plain_mlp((64, 64, CLASSES))
        ns.train(network, x, labels, optimizer=optax.adam(1e-3), steps=10, batch_size=batch_size)

    def after(calls: int) -> float:
        for _ in range(calls):
            call()
        gc.collect()
        return 1e3 * resident_gb()

    first = seconds(call)
    jax.monitoring.register_event_duration_secs_listener(listen)
    times = {"first s": first, "again s": seconds(call, 9)}
    memory = {"MB at 10": after(0), "at 100": after(CALLS // 2 - 10), "at 200": after(CALLS // 2)}
    return [{"batch": batch_size or "all", **times, "compiled again": len(compiled), **memory}]


_MINIBATCHES = [
    ((64, 128, 128, CLASSES), 64, "float64"),
    ((64, 128, 128, CLASSES), 64, "float32"),
    ((784, 512, 512, CLASSES), 256, "float32"),
    ((16, 32, CLASSES), 16, "float32"),
]
GROUPS = {
    "minibatches": (
        "A step of Adam on minibatches against a plain jitted optax loop",
        [(minibatches, *case) for case in _MINIBATCHES],
    ),
    "repeats": ("200 equal calls of train", [(repeats, None), (repeats, 32)]),
}
