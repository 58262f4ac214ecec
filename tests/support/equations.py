"""A small physics-informed problem, and the Jacobians that a user would write for any terms."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

import ntkspec as ns

_RNG = np.random.default_rng(0)
_SHAPES = {"first": (1, 12), "shift": (1, 12), "second": (12, 12), "last": 12}
PARAMS = {name: _RNG.normal(size=shape) / 2 for name, shape in _SHAPES.items()}
LINE = np.linspace(0, 1, 21)[:, None]


def u(p, x):
    return jnp.tanh(jnp.tanh(3 * x @ p["first"] + p["shift"]) @ p["second"]) @ p["last"]


def u_xx(p, x):
    return jax.vmap(jax.hessian(lambda point: u(p, point[None])[0]))(x)[:, 0, 0]


def solution(x):
    return np.sin(np.pi * x[:, 0])


POISSON = {
    "interior": ns.Term(u_xx, LINE, -(np.pi**2) * solution(LINE)),
    "edge": ns.Term(u, np.array([[0.0], [1.0]]), weight=2.0),
}


def jacobian(function, params, x):
    """(rows, parameters), in float64."""
    with jax.enable_x64(True):
        flat, unravel = ravel_pytree(params)
        return np.array(jax.jit(jax.jacrev(lambda v: function(unravel(v), x).ravel()))(flat))


def term_losses(params, terms):
    squares = (((t.function(params, t.x) - t.y) ** 2).reshape(len(t.x), -1) for t in terms.values())
    pairs = zip(terms.values(), squares, strict=True)
    return jnp.array([jnp.mean(t.weight * own.sum(axis=1)) / 2 for t, own in pairs])
