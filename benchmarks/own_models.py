"""A user's own network: a step against their own loop, and calls that are repeated."""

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
from benchmarks.dense import forward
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

    return init, forward


def _data(coordinates: int, points: int = POINTS) -> tuple[np.ndarray, np.ndarray]:
    rng = np.random.default_rng(0)
    return rng.normal(size=(points, coordinates)), rng.integers(CLASSES, size=points)


def convolutional(channels: tuple[int, ...]) -> tuple[Callable[..., Layers], Callable[..., Any]]:
    """3 × 3 convolutions of an 8 × 8 image, and a dense layer, as `(init, apply)`."""

    def init(key: jax.Array) -> Layers:
        shapes = [
            *((3, 3, *pair) for pair in itertools.pairwise(channels)),
            (channels[-1], CLASSES),
        ]
        return [
            (jax.random.normal(own, shape, jnp.float32) / 8, jnp.zeros(shape[-1]))
            for own, shape in zip(jax.random.split(key, len(shapes)), shapes, strict=True)
        ]

    def apply(layers: Layers, x: jax.Array) -> jax.Array:
        h, axes = x.reshape(-1, 8, 8, channels[0]), ("NHWC", "HWIO", "NHWC")
        for w, b in layers[:-1]:
            h = jax.nn.relu(
                jax.lax.conv_general_dilated(h, w, (1, 1), "SAME", None, None, axes) + b
            )
        return h.mean(axis=(1, 2)) @ layers[-1][0] + layers[-1][1]

    return init, apply


def step(name: str, points: int, batch_size: int | None, dtype: str, center: bool) -> list[Row]:
    """A step of Adam under softmax, against the same batches inside one jitted loop."""
    is_conv, sizes = name.startswith("conv "), tuple(map(int, name.split()[-1].split("-")))
    init, apply = convolutional(sizes) if is_conv else plain_mlp(sizes)
    (x, labels), optimizer = _data(64 * sizes[0] if is_conv else sizes[0], points), optax.adam(1e-4)

    def ours(steps: int) -> float:
        settings = {"loss": "cross_entropy", "center": center, "dtype": dtype, "steps": steps}
        run = ns.train(
            (init, apply), x, labels, optimizer=optimizer, batch_size=batch_size, **settings
        )
        return run.losses[-2]

    @functools.partial(jax.jit, static_argnames="steps")
    def loop(layers: Layers, x: Any, labels: Any, indices: jax.Array | None, steps: int) -> Any:
        arrays = x, labels, apply(layers, x) if center else None

        def one_step(carry: Any, index: jax.Array | None) -> Any:
            x, labels, offset = (
                arrays if index is None else jax.tree.map(lambda a: a[index], arrays)
            )

            def loss_at(layers: Layers) -> jax.Array:
                logits = apply(layers, x) - offset if center else apply(layers, x)
                return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

            loss, grads = jax.value_and_grad(loss_at)(carry[0])
            updates, state = optimizer.update(grads, carry[1], carry[0])
            return (optax.apply_updates(carry[0], updates), state), loss

        return jax.lax.scan(one_step, (layers, optimizer.init(layers)), indices, length=steps)

    def plain(steps: int) -> float:
        rng, indices, layers = np.random.default_rng(0), None, init(jax.random.key(0))
        if batch_size is not None:
            size = steps * batch_size
            order = np.concatenate([rng.permutation(points) for _ in range(-(-size // points))])
            indices = order[:size].reshape(steps, -1)
        with working_in(np.dtype(dtype)):
            layers = jax.tree.map(lambda a: a.astype(dtype), layers)
            return float(loop(layers, x, labels, indices, steps=steps)[1][-1])

    (own, baseline), _ = per_step([ours, plain], at_least=1.0)
    np.testing.assert_allclose(ours(100), plain(100), rtol=1e4 * np.finfo(dtype).eps)
    case = {"network": name, "points": points, "batch": batch_size or "all", "dtype": dtype}
    times = {"ms": 1e3 * own, "plain ms": 1e3 * baseline, "speed-up": baseline / own}
    return [{**case, "centred": "yes" if center else "no", **times}]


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


_STEPS = [
    ("64-128-128-10", POINTS, 64, "float64", False),
    ("64-128-128-10", POINTS, 64, "float32", False),
    ("784-512-512-10", POINTS, 256, "float32", False),
    ("16-32-10", POINTS, 16, "float32", False),
    ("16-32-10", POINTS, 16, "float32", True),
    ("conv 1-16-16", POINTS, 32, "float32", False),
    ("64-128-128-10", POINTS, None, "float64", True),
    ("784-512-512-10", 16, None, "float32", False),
    ("784-512-512-10", 16, None, "float32", True),
    ("16-32-10", 16, None, "float32", False),
    ("16-32-10", 16, None, "float64", True),
    ("conv 1-16-16", 256, None, "float32", True),
]
GROUPS = {
    "own-steps": (
        "A step of Adam against a plain jitted optax loop",
        [(step, *case) for case in _STEPS],
    ),
    "repeats": ("200 equal calls of train", [(repeats, None), (repeats, 32)]),
}
