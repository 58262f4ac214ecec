"""The empirical kernel's shortcut is taken where it holds, and changes no result anywhere."""

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import models
import numpy as np
import pytest
from reference import jacobians_product

import ntkspec as ns
from ntkspec.models import libraries
from ntkspec.models.model import Options
from ntkspec.tangents import gram as tangent_gram
from ntkspec.tangents.building import build
from ntkspec.tangents.linearisation import Linearisation
from ntkspec.tangents.outer import Factored

RNG, SIDE = np.random.default_rng(0), 12
X = RNG.normal(size=(7, SIDE))
PARAMS = {"w": RNG.normal(size=(SIDE, SIDE)) / 3, "b": RNG.normal(size=SIDE)}


@jax.custom_vjp
def clipped_gradient(w):
    return w


clipped_gradient.defvjp(lambda w: (w, None), lambda _, g: (g * jnp.tri(SIDE),))

# How each first layer uses its weights, and whether their gradient is then kept in factors.
USES = {
    "plain": (lambda w, x: x @ w, True),
    "transposed": (lambda w, x: x @ w.T, True),
    "scaled": (lambda w, x: x @ (-0.3 * w / 7), True),
    "scaled by the point": (lambda w, x: jax.vmap(lambda v: v @ (w * v[0]))(x), True),
    "jitted": (jax.jit(lambda w, x: jax.jit(jnp.dot)(x, w)), True),
    "heads": (
        lambda w, x: jnp.einsum("ni,ihd->ndh", x, w.reshape(SIDE, 3, 4)).reshape(x.shape),
        True,
    ),
    "interleaved heads": (
        lambda w, x: jnp.einsum("ni,hid->nhd", x, w.reshape(3, SIDE, 4)).reshape(x.shape),
        True,
    ),
    "twice on one input": (lambda w, x: jnp.sin(x @ w) * (x @ (2 * w)), True),
    "on equal entries in another order": (
        lambda w, x: jnp.sin(x @ w) * (x.reshape(-1, 3, 4).mT.reshape(x.shape) @ w),
        True,
    ),
    "two positions": (lambda w, x: jnp.sin(jnp.stack([x, x**2], 1) @ w).sum(axis=1), True),
    "many positions": (lambda w, x: jnp.sin(x[:, :, None] * x[:, None] @ w).sum(axis=1), False),
    "tied": (lambda w, x: jnp.tanh(x @ w) @ w.T, True),
    "tied to an embedding": (lambda w, x: w[jnp.argmax(x, axis=1)] @ w.T, True),
    "masked": (lambda w, x: x @ (w * jnp.tri(SIDE)), False),
    "scaled by column": (lambda w, x: x @ (w * jnp.arange(SIDE)), False),
    "normalised": (lambda w, x: x @ (w / jnp.linalg.norm(w)), False),
    "inverted": (lambda w, x: x @ (1 / (3 + w)), False),
    "sliced": (lambda w, x: x[:, :5] @ w[:5], False),
    "grouped": (
        lambda w, x: jnp.einsum("ngi,gio->ngo", x.reshape(-1, 2, 6), w.reshape(2, 6, SIDE)).prod(1),
        False,
    ),
    "custom gradient": (lambda w, x: x @ clipped_gradient(w), False),
    "scanned": (
        lambda w, x: jax.lax.scan(lambda h, _: (jnp.tanh(h @ w), None), x, length=3)[0],
        False,
    ),
    "rematerialised": (jax.checkpoint(lambda w, x: jnp.sin(x @ w)), True),
    "unused": (lambda w, x: x, False),
}


def row_shapes(model, x=X):
    return Linearisation([build(libraries.adopt(model), x, Options())]).jacobian.row_shapes()


def factored_leaves(model):
    return sum(isinstance(piece, Factored) for piece in row_shapes(model).pieces)


@pytest.mark.usefixtures("broadcasting")
@pytest.mark.parametrize("use", USES)
def test_every_use_of_a_matrix_is_exact(use, monkeypatch):
    layer, is_outer = USES[use]

    def apply(params, x):
        return jnp.tanh(layer(params["w"], x) + params["b"]).reshape(-1, 2, 6).sum(axis=2)

    with jax.enable_x64(True):
        exact = jacobians_product(PARAMS, lambda params: apply(params, X))
    assert factored_leaves((PARAMS, apply)) == is_outer
    np.testing.assert_allclose(
        ns.empirical_kernel((PARAMS, apply), X), exact, rtol=0, atol=1e-13 * exact.max()
    )


def test_factors_go_in_blocks(monkeypatch):
    x, network = RNG.normal(size=(150, 5)), ns.MLP(2, outputs=2, b_std=0.1)
    whole = ns.empirical_kernel(network, x, width=20)
    monkeypatch.setattr(tangent_gram, "MOST_PAIRS", 64**2)
    np.testing.assert_allclose(ns.empirical_kernel(network, x, width=20), whole, rtol=0, atol=1e-13)


def test_each_librarys_dense_layers_are_factored():
    for model in (
        nn.Sequential([nn.Dense(9), nn.LayerNorm(), nn.relu, nn.Dense(9), nn.gelu, nn.Dense(1)]),
        eqx.nn.MLP(SIDE, "scalar", 9, 2, key=jax.random.key(0)),
    ):
        assert factored_leaves(model) == 2


def test_the_dense_layers_of_nnx_are_factored():
    nnx = models.import_nnx()
    rngs = nnx.Rngs(0)
    model = nnx.Sequential(nnx.Linear(SIDE, 9, rngs=rngs), nnx.relu, nnx.Linear(9, 9, rngs=rngs))
    assert factored_leaves(model) == 2


def along(u, axis):
    return lambda point: jax.jvp(u, (point,), (jnp.eye(2)[axis],))[1]


def partial(u, axis):
    return lambda point: jax.grad(u)(point)[axis]


@pytest.mark.parametrize(("derivative", "most_positions"), [(along, 4), (partial, 6)])
def test_a_residual_is_factored_with_its_equal_uses_merged(derivative, most_positions):
    """Burgers' residual runs the network four times, and has u, u_t, u_x and u_xx."""
    sizes = [(2, 80), (80, 80), (80, 1)]
    params = [(RNG.normal(size=s) / s[0] ** 0.5, RNG.normal(size=s[1])) for s in sizes]

    def residual(params, point):
        def u(h):
            for w, b in params[:-1]:
                h = jnp.tanh(h @ w + b)
            return (h @ params[-1][0] + params[-1][1])[0]

        u_x = derivative(u, 0)
        return derivative(u, 1)(point) + u(point) * u_x(point) - 0.1 * derivative(u_x, 0)(point)

    network, x = (params, jax.vmap(residual, (None, 0))), X[:, :2]
    (term,) = row_shapes(network, x).pieces[2].terms
    assert term.left.positions <= most_positions
    with jax.enable_x64(True), jax.numpy_rank_promotion("allow"):
        exact = jacobians_product(params, lambda params: network[1](params, x))
    np.testing.assert_allclose(
        ns.empirical_kernel(network, x), exact, rtol=0, atol=1e-13 * exact.max()
    )


def test_a_second_call_sees_a_changed_rule_and_a_batch_size():
    """Each pair has one trace, so only its derivative or another batch tells the two apart."""
    x, w = np.random.default_rng(0).normal(size=(6, 3)), np.ones(3)

    def with_slope(slope):
        same = jax.custom_jvp(lambda z: z)
        same.defjvp(lambda z, dz: (z[0], slope * dz[0]))
        return w, lambda w, x: same(x @ w)

    for slope in (1.0, 3.0, 1.0):
        found = ns.empirical_kernel(with_slope(slope), x)
        np.testing.assert_allclose(found, slope**2 * x @ x.T, rtol=1e-12)
    for divisor, is_pointwise in ((lambda x: 6, True), (len, False)):
        model = w, lambda w, x, divisor=divisor: x @ w / divisor(x)
        np.testing.assert_allclose(ns.empirical_kernel(model, x), x @ x.T / 36, rtol=1e-12)
        assert build(libraries.adopt(model), x, Options()).is_pointwise == is_pointwise
