"""Random models against plain autodiff, and random kernels against brute force."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from cases import drawn
from hypothesis import given, settings
from hypothesis import strategies as st
from reference import jacobians_product
from scipy import special

import ntkspec as ns
from ntkspec.spectral import fourier

pytestmark = pytest.mark.filterwarnings("ignore::ntkspec.SpectrumWarning")
seeds = st.integers(0, 10**6)
LAYERS = {
    "dense": lambda p, h: jnp.tanh(h @ p["w"]),
    "tied": lambda p, h: jax.nn.relu(h @ p["w"]) @ p["w"].T,
    "masked": lambda p, h: h + jnp.sin(h @ (p["w"] * p["mask"])),
    "permuted": lambda p, h: h[:, p["order"]] * p["gain"],
    "complex": lambda p, h: jnp.abs(h + p["z"]),
    "normalised": lambda p, h: jax.nn.standardize(h @ p["w"], axis=1, epsilon=0.1),
    "batch statistics": lambda p, h: jax.nn.standardize(h @ p["w"], axis=0, epsilon=0.1),
    "causal": lambda p, h: jnp.cumsum(h * p["gain"], axis=0) / 3,
    "scanned": lambda p, h: jax.lax.scan(lambda c, _: (jnp.tanh(c @ p["w"]), None), h, length=2)[0],
    "remat": jax.checkpoint(lambda p, h: jax.nn.gelu(h @ p["w"])),
}


@drawn(
    4,
    12,
    st.lists(st.sampled_from(sorted(LAYERS)), min_size=1, max_size=3),
    st.integers(1, 3),
    seeds,
)
def test_random_models_equal_plain_autodiff(kinds, outputs, seed):
    rng = np.random.default_rng(seed)
    x, y, weights = rng.normal(size=(7, 3)), rng.normal(size=(7, outputs)), rng.random(7)
    fixed = [{"mask": rng.random((3, 3)) < 0.7, "order": rng.permutation(3)} for _ in kinds]
    real = [
        {k: rng.normal(size=s) for k, s in {"w": (3, 3), "gain": (), "re": 3, "im": 3}.items()}
        for _ in kinds
    ]

    def whole(real):
        return [
            {"w": p["w"], "gain": p["gain"], "z": p["re"] + 1j * p["im"], **rest}
            for p, rest in zip(real, fixed, strict=True)
        ]

    def apply(layers, h):
        for kind, p in zip(kinds, layers, strict=True):
            h = LAYERS[kind](p, h)
        return h[:, :outputs]

    def loss(real):
        return weights @ ((apply(whole(real), x) - y) ** 2).sum(axis=1) / weights.sum() / 2

    network = (whole(real), apply)
    kernel = ns.empirical_kernel(network, x)
    run = ns.train(network, x, y, weights=weights, optimizer=optax.sgd(1e-3), steps=3, center=False)
    with jax.enable_x64(True), jax.numpy_rank_promotion("allow"):
        exact = jacobians_product(real, lambda p: apply(whole(p), x))
        descend = jax.jit(jax.value_and_grad(loss))
        for found in run.losses:
            value, grads = descend(real)
            assert found == pytest.approx(float(value), rel=1e-10)
            real = jax.tree.map(lambda p, g: p - 1e-3 * g, real, grads)
    np.testing.assert_allclose(
        kernel.reshape(exact.shape), exact, rtol=0, atol=1e-11 * np.abs(exact).max()
    )


def assert_honest(s, exact, slack=0.0):
    known = np.where(s.resolved, s.eigenvalues, 0)
    assert np.all(np.abs(known - exact) <= s.errors + slack)


@pytest.mark.optimised
@drawn(10, 40, st.floats(0.2, 20), st.integers(2, 60), st.sampled_from([np.float32, np.float64]))
def test_errors_hold_in_either_precision(rate, d, dtype):
    kernel = ns.Kernel.from_function(lambda t: np.exp(dtype(rate) * t.astype(dtype)))
    rate, k = float(dtype(rate)), np.arange(min(d, 12) + 1)
    assert_honest(
        ns.spectrum(kernel, ns.Hypercube(d), k[-1]), np.cosh(rate / d) ** d * np.tanh(rate / d) ** k
    )
    order = (d - 1) / 2
    exact = special.gamma(order + 1) * (2 / rate) ** order * special.iv(k + order, rate)
    assert_honest(ns.spectrum(kernel, ns.Sphere(d), k[-1]), exact)


@pytest.mark.optimised
@drawn(4, 12, st.sampled_from([1, 2]), st.floats(0.5, 9), seeds)
def test_errors_hold_behind_random_features(d, w_std, seed):
    # Under the sine, a kernel of features is a product of Bessel series, one for each feature.
    rng = np.random.default_rng(seed)
    b, a, top = rng.integers(-31, 32, (2, d)), rng.uniform(0.3, 1, 2), 31
    s = ns.spectrum(ns.FourierFeatures(ns.MLP(1, "sin", w_std), b, a).nngp, ns.Torus(d), top)
    orders = np.indices((241, 241)).reshape(2, -1).T - 120
    terms = special.ive(orders, w_std**2 * a**2 / (a @ a)).prod(axis=1) * (orders.sum(axis=1) % 2)
    inside, table = np.abs(orders @ b).max(axis=1) <= top, np.zeros((2 * top + 1,) * d)
    np.add.at(table, tuple((orders @ b)[inside].T), w_std**2 * terms[inside])
    assert_honest(s, table[tuple(s.degrees.reshape(-1, d).T)], slack=1e-14 * s.trace)


def test_the_moves_of_the_torus_grid_turn_every_near_alias():
    reach = fourier.ALIASES_COVERED
    m = np.indices((2 * reach + 1,) * 2).reshape(2, -1).T - reach
    turns = (1 - np.cos(2 * np.pi * m[m.any(axis=1)] @ fourier.SHIFTS.T)).mean(axis=1)
    assert turns.min() >= fourier.LEAST_TURN


@settings(max_examples=30)
@given(st.integers(2, 30), st.integers(1, 5), st.integers(0, 500), seeds)
def test_predictions_on_singular_samples_equal_the_recurrence(n, d, steps, seed):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(n, d))[rng.integers(n, size=n)]
    y, w = rng.normal(size=n), rng.random(n) * (np.arange(n) != 1)
    gram, w = (1 + x @ x.T) ** 2, w / w.sum()
    s = ns.sample_spectrum(lambda a, b: (1 + a @ b.T) ** 2, x, weights=w)
    rate = ns.max_learning_rate(s) * rng.uniform(0.1, 0.95)
    left = np.linalg.matrix_power(np.eye(n) - rate * gram * w, steps) @ y
    assert ns.predict_loss(s, y, rate, steps) == pytest.approx(w @ left**2 / 2, rel=1e-7, abs=1e-14)


@settings(max_examples=30)
@given(st.integers(1, 40), st.integers(10, 200), st.sampled_from(["auto", "estimate"]), seeds)
def test_uniform_points_are_never_called_uneven(d, n, method, seed):
    sphere = ns.Sphere(d)
    x = sphere.sample(n, seed)
    with warnings.catch_warnings(action="error"):
        assert np.isfinite(ns.decompose(sphere, x, np.sign(x[:, 0]), 2, method=method).power).all()
