"""A finite network's outputs and empirical tangent kernel, in bounded memory."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ntkspec import arguments
from ntkspec.training.model import Model

JACOBIAN_ENTRIES = 2**26


def _blocks(model: Model, params: Any, x: np.ndarray) -> list[tuple[slice, np.ndarray]]:
    x = x.astype(jax.tree.leaves(params)[0].dtype)
    return [
        (slice(i, i + model.block), x[i : i + model.block]) for i in range(0, len(x), model.block)
    ]


_apply = jax.jit(Model.apply, static_argnums=0)


def outputs(model: Model, params: Any, x: np.ndarray) -> np.ndarray:
    """f(x)."""
    parts = [
        np.asarray(_apply(model, params, rows), float) for _, rows in _blocks(model, params, x)
    ]
    return np.concatenate(parts)


@functools.partial(jax.jit, static_argnums=0)
def _pull(model: Model, params: Any, x: jax.Array, v: jax.Array) -> Any:
    return jax.vjp(lambda p: model.apply(p, x), params)[1](v.astype(x.dtype))[0]


@functools.partial(jax.jit, static_argnums=0)
def _push(model: Model, params: Any, x: jax.Array, direction: Any) -> jax.Array:
    return jax.jvp(lambda p: model.apply(p, x), (params,), (direction,))[1]


def linear_change(model: Model, params: Any, x: np.ndarray, direction: Any) -> np.ndarray:
    """J · direction: how the outputs move, to first order."""
    parts = [_push(model, params, rows, direction) for _, rows in _blocks(model, params, x)]
    return np.concatenate(parts, dtype=float)


def times(model: Model, params: Any, x: np.ndarray, v: np.ndarray) -> np.ndarray:
    """H v, from one pass back and one forward."""
    pulled = (_pull(model, params, rows, v[part]) for part, rows in _blocks(model, params, x))
    direction = functools.reduce(lambda a, b: jax.tree.map(jnp.add, a, b), pulled)
    return linear_change(model, params, x, direction)


@functools.partial(jax.jit, static_argnums=0)
def _jacobian(model: Model, params: Any, x: jax.Array) -> jax.Array:
    rows = jax.vmap(jax.grad(lambda p, point: model.apply(p, point[None])[0]), (None, 0))(params, x)
    return jnp.hstack([leaf.reshape(len(x), -1) for leaf in jax.tree.leaves(rows)])


def gram(model: Model, params: Any, x: np.ndarray) -> np.ndarray:
    """H = J Jᵀ, where J is the outputs' Jacobian in the parameters."""
    n, leaves = len(x), jax.tree.leaves(params)
    arguments.require_memory(32 * n**2, f"the empirical kernel of {n:,} points", "use fewer")
    params = jax.device_put(params)
    side = JACOBIAN_ENTRIES // sum(leaf.size for leaf in leaves)
    if side < min(n, 64):  # Too few rows of J fit for its products to be efficient.
        return np.stack([times(model, params, x, np.eye(1, n, i)[0]) for i in range(n)])
    x, result = x.astype(leaves[0].dtype), np.empty((n, n))
    for i in range(0, n, side):
        left = _jacobian(model, params, x[i : i + side])
        for j in range(i, n, side):
            right = left if i == j else _jacobian(model, params, x[j : j + side])
            block = np.asarray(jnp.inner(left, right))
            result[i : i + side, j : j + side], result[j : j + side, i : i + side] = block, block.T
    return result
