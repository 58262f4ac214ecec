"""Jacobians, kernels and loops as a user would write them, and comparisons with them."""

import jax
import jax.numpy as jnp
import numpy as np
import optax


def traced_jacobian(function, params, x):
    """(rows, parameters)."""
    leaves = jax.tree.leaves(jax.jacrev(lambda p: function(p, x).ravel())(params))
    return jnp.hstack([leaf.reshape(len(leaf), -1) for leaf in leaves])


def traced_kernel(function, params, x, x2=None):
    rows = traced_jacobian(function, params, x)
    return rows @ (rows if x2 is None else traced_jacobian(function, params, x2)).T


def jacobian(function, params, x):
    """In float64, on the host."""
    with jax.enable_x64(True):
        return np.array(jax.jit(lambda p: traced_jacobian(function, p, x))(params))


def kernel(function, params, x):
    rows = jacobian(function, params, x)
    return rows @ rows.T


def jacobians_product(params, apply):
    """(n, c, n, c) for outputs of shape (n, c), in JAX's current precision."""
    rows = np.array(jax.jit(lambda p: traced_jacobian(lambda own, _: apply(own), p, None))(params))
    return (rows @ rows.T).reshape(2 * jax.eval_shape(apply, params).shape)


def term_losses(params, terms):
    squares = (((t.function(params, t.x) - t.y) ** 2).reshape(len(t.x), -1) for t in terms.values())
    pairs = zip(terms.values(), squares, strict=True)
    return jnp.array([jnp.mean(t.weight * own.sum(axis=1)) / 2 for t, own in pairs])


def descend(loss, params, optimizer, steps, watch=None):
    """The last parameters and state; and `watch`, or else the loss, before each step."""

    def step(carry, _):
        params, state = carry
        updates, state = optimizer.update(jax.grad(loss)(params), state, params)
        return (optax.apply_updates(params, updates), state), (watch or loss)(params)

    return jax.lax.scan(step, (params, optimizer.init(params)), length=steps)


def drift(matrix, first):
    return np.linalg.norm(matrix - first) / np.linalg.norm(first)


def assert_close(found, wanted, within=1e-11):
    """As a share of the largest entry."""
    found, wanted = np.asarray(found), np.asarray(wanted)
    size = np.abs(wanted).max()
    assert size > 0
    np.testing.assert_allclose(found.reshape(wanted.shape), wanted, rtol=0, atol=within * size)
