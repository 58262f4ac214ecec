"""A small classifier, and its Gauss–Newton matrix written out."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.flatten_util import ravel_pytree
from reference import descend, jacobian

_RNG = np.random.default_rng(0)
X = _RNG.normal(size=(60, 5))
LABELS = (X[:, 0] > 0) + 2 * (X[:, 1] * X[:, 2] > 0)
_SHAPES = {"first": (5, 16), "shift": (1, 16), "last": (16, 4)}
START = {name: _RNG.normal(size=shape) / 2 for name, shape in _SHAPES.items()}


def apply(params, x):
    return jnp.tanh(x @ params["first"] + params["shift"]) @ params["last"]


def gauss_newton_matrix(function, params, x, at_a_point, weights=None):
    """`at_a_point` has the Hessian of a point's loss."""
    with jax.enable_x64(True):
        outputs = function(params, x).reshape(len(x), -1)
        hessians = np.array(jax.jit(jax.vmap(jax.hessian(at_a_point)))(outputs))
    rows = jacobian(function, params, x).reshape(*outputs.shape, -1)
    return np.average(rows.transpose(0, 2, 1) @ hessians @ rows, axis=0, weights=weights)


def adam_after(steps, rate=0.05):
    """The parameters, the state, and the diagonal of its preconditioner."""

    def loss(params):
        return optax.softmax_cross_entropy_with_integer_labels(apply(params, X), LABELS).mean()

    with jax.enable_x64(True):
        (params, state), _ = descend(loss, START, optax.adam(rate), steps)
        second = np.array(ravel_pytree(state[0].nu)[0]) / (1 - 0.999**steps)
    return *jax.tree.map(np.asarray, (params, state)), 1 / (np.sqrt(second) + 1e-8)
