"""The empirical kernel against the Jacobians' product."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import ntkspec as ns
from benchmarks.dense import forward
from benchmarks.harness import Row, in_turns, seconds
from benchmarks.own_models import plain_mlp
from ntkspec.backend.precision import float64, training_dtype, working_in

KERNEL_SIZES = (64, 512, 512, 512, 1)
KERNEL_POINTS = 500
BURGERS_SIZES, BURGERS_POINTS, VISCOSITY = (2, 256, 256, 256, 256, 1), 1000, 0.01 / np.pi
LIBRARIES = ("plain JAX", "Flax", "Equinox")


def _in_library(library: str, x: np.ndarray) -> tuple[Any, Any, Callable[..., jax.Array]]:
    """The model as ntkspec gets it, its parameters, and their output at one point."""
    key = jax.random.key(0)
    if library == "Flax":
        import flax.linen as nn

        hidden = [layer for size in KERNEL_SIZES[1:-1] for layer in (nn.Dense(size), nn.relu)]
        module = nn.Sequential([*hidden, nn.Dense(1)])
        return module, module.init(key, x[:1]), module.apply
    if library == "Equinox":
        import equinox as eqx

        model = eqx.nn.MLP(KERNEL_SIZES[0], 1, KERNEL_SIZES[1], len(KERNEL_SIZES) - 2, key=key)
        params, static = eqx.partition(model, eqx.is_inexact_array)
        return model, params, lambda own, point: eqx.combine(own, static)(point)
    init, apply = plain_mlp(KERNEL_SIZES)
    return (init, apply), init(key), apply


@functools.partial(jax.jit, static_argnums=0)
def _product(apply: Callable[..., jax.Array], params: Any, x: jax.Array) -> jax.Array:
    """That of the points' gradients, leaf by leaf."""
    grads = jax.vmap(jax.grad(lambda own, point: apply(own, point)[0]), (None, 0))(params, x)
    rows = [leaf.reshape(len(x), -1) for leaf in jax.tree.leaves(grads)]
    return jnp.asarray(sum(each @ each.T for each in rows))


@jax.jit
def _by_hand(layers: Any, x: jax.Array) -> jax.Array:
    """Σ (a aᵀ + 1) ∘ (g gᵀ) over the layers, for each one's inputs a and cotangents g."""
    inputs = [x]
    for w, b in layers[:-1]:
        inputs.append(jax.nn.relu(inputs[-1] @ w + b))
    cotangents, kernel = jnp.ones((len(x), 1), x.dtype), jnp.zeros((), x.dtype)
    for a, (w, _) in zip(inputs[::-1], layers[::-1], strict=True):
        kernel += (a @ a.T + 1) * (cotangents @ cotangents.T)
        cotangents = (cotangents @ w.T) * (a > 0)
    return kernel


def whole_call(library: str) -> list[Row]:
    """A repeated call from Python, in the widest precision."""
    x = np.random.default_rng(0).normal(size=(KERNEL_POINTS, KERNEL_SIZES[0]))
    (model, params, apply), dtype = _in_library(library, x), training_dtype(None)

    def plain() -> jax.Array:
        with working_in(dtype):
            return _product(apply, jax.tree.map(lambda a: a.astype(dtype), params), x)

    found = ns.empirical_kernel(model, x)
    np.testing.assert_allclose(found, plain(), atol=1e3 * np.finfo(dtype).eps * found.max())
    own, baseline = seconds(lambda: ns.empirical_kernel(model, x), 9), seconds(plain, 3)
    return [{"library": library, "s": own, "Jacobians s": baseline, "speed-up": baseline / own}]


def jitted(library: str) -> list[Row]:
    """Under `jax.jit` in float32, with the parameters and the points as its arguments."""
    x = jnp.asarray(np.random.default_rng(0).normal(size=(KERNEL_POINTS, KERNEL_SIZES[0])))
    _, params, apply = _in_library(library, x)
    on_batch = jax.vmap(apply, (None, 0)) if library == "Equinox" else apply
    ours = jax.jit(lambda params, x: ns.empirical_kernel((params, on_batch), x))
    calls = {"ours": ours, "plain": functools.partial(_product, apply)}
    calls |= {"by hand": _by_hand} if library == "plain JAX" else {}
    # In float32, the order of a sum can put a ReLU's input on either side of 0.
    with float64():
        wide = jax.tree.map(lambda a: a.astype(jnp.float64), (params, x))
        exact = calls["plain"](*wide)
        for call in calls.values():
            np.testing.assert_allclose(call(*wide), exact, rtol=0, atol=1e-12 * exact.max())
    with jax.default_matmul_precision("highest"):
        timed = [functools.partial(call, params, x) for call in calls.values()]
        jax.block_until_ready([call() for call in timed])
        turns = in_turns(timed, rounds=3, repeats=[1 if name == "plain" else 31 for name in calls])
    times = dict(zip(calls, turns.min(axis=0), strict=True))
    row = {"library": library, "ms": 1e3 * times["ours"], "Jacobians ms": 1e3 * times["plain"]}
    by_hand = times["plain"] / times["by hand"] if "by hand" in times else None
    return [{**row, "speed-up": times["plain"] / times["ours"], "that by hand": by_hand}]


def _burgers(layers: Any, point: jax.Array) -> jax.Array:
    """u_t + u u_x − ν u_xx at one point (x, t), as a vector of one number."""

    def u(x: jax.Array, t: jax.Array) -> jax.Array:
        return forward(layers, jnp.stack([x, t])[None], activation=jnp.tanh)[0, 0]

    u_x, u_t = jax.grad(u, 0), jax.grad(u, 1)
    return (u_t(*point) + u(*point) * u_x(*point) - VISCOSITY * jax.grad(u_x)(*point))[None]


def of_a_residual(dtype: str) -> list[Row]:
    """A repeated call from Python, for a function with derivatives in its inputs."""
    x = np.random.default_rng(0).uniform([-1, 0], [1, 1], (BURGERS_POINTS, 2))
    layers = plain_mlp(BURGERS_SIZES)[0](jax.random.key(0))
    model = layers, jax.vmap(_burgers, (None, 0))

    def plain() -> jax.Array:
        with working_in(np.dtype(dtype)):
            return _product(_burgers, *jax.tree.map(lambda a: a.astype(dtype), (layers, x)))

    ours = functools.partial(ns.empirical_kernel, model, x, dtype=dtype)
    found = ours()
    np.testing.assert_allclose(found, plain(), atol=1e3 * np.finfo(dtype).eps * found.max())
    taken, baseline = in_turns([ours, plain], rounds=3, repeats=[5, 1]).min(axis=0)
    return [{"dtype": dtype, "s": taken, "Jacobians s": baseline, "speed-up": baseline / taken}]


_TITLE = "kernel of a 64-512-512-512-1 network on 500 points"
GROUPS = {
    "kernel": (f"The empirical {_TITLE}", [(whole_call, library) for library in LIBRARIES]),
    "kernel-jit": (f"Under jit, the float32 {_TITLE}", [(jitted, own) for own in LIBRARIES]),
    "kernel-residual": (
        "The kernel of Burgers' residual, for a 4 × 256 network on 1,000 points",
        [(of_a_residual, dtype) for dtype in ("float64", "float32")],
    ),
}
