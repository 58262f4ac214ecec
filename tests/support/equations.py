"""A small physics-informed problem."""

import jax
import jax.numpy as jnp
import numpy as np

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
