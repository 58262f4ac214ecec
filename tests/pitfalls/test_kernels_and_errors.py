"""A kernel keeps all its parts, and an error that is stated holds."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import fft, special

import ntkspec as ns

stax, CIRCLE = ns.stax, ns.Sphere(1)
X = CIRCLE.grid(48)[0]
quietly = pytest.mark.filterwarnings("ignore::ntkspec.SpectrumWarning")


def assert_honest(s, exact):
    assert np.all(np.abs(s.eigenvalues - exact)[s.resolved] <= s.errors[s.resolved])
    assert np.all(np.abs(exact)[~s.resolved & ~s.null] <= s.errors[~s.resolved & ~s.null])


def test_dropout_keeps_its_diagonal():
    network = stax.serial(stax.Dense(1), stax.Relu(), stax.Dropout(0.5), stax.Dense(1))
    with pytest.raises(ValueError, match="is 1 on a Gram matrix's diagonal.*dropout"):
        ns.Kernel.from_stax(network, 2)
    assert ns.sample_spectrum(network[2], CIRCLE.sample(600)).eigenvalues.sum() == pytest.approx(1)


@pytest.mark.parametrize(
    "kernel",
    [
        ns.MLP(2, "erf").ntk,
        ns.MLP(1, "tanh", b_std=0.3).ntk,
        ns.MLP(2, b_std=0.3).nngp,
        ns.Kernel.gaussian(0.8),
        ns.Kernel.from_function(jnp.exp),
        lambda t: ns.Kernel.from_stax(stax.serial(stax.Dense(1), stax.Erf(), stax.Dense(1)), 2)(t),
    ],
    ids=["erf", "tanh", "relu nngp", "gaussian", "function", "stax"],
)
def test_slopes_at_the_ends(kernel):
    ends, h = np.array([-1.0, 1.0]), 1e-9
    at_ends, inside = kernel(np.array([ends, ends * (1 - h)]))
    with jax.enable_x64(True):
        slopes = jax.jit(jax.grad(lambda t: kernel(t).sum()))(ends)
    np.testing.assert_allclose(slopes, (at_ends - inside) / (h * ends), rtol=1e-4, atol=1e-4)


@pytest.mark.long
def test_an_infinite_slope_is_large_and_spoils_no_gram_matrix():
    kernel = ns.MLP(2).ntk
    assert 100 < jax.grad(kernel)(1.0) < np.inf

    def total(angle):
        rows = jnp.array([[1.0, 0.0], [jnp.cos(angle), jnp.sin(angle)]])
        return kernel(rows @ rows.T).sum()

    exact = (kernel(np.cos(1.0001)) - kernel(np.cos(0.9999))) / 1e-4
    assert jax.grad(total)(1.0) == pytest.approx(exact, rel=1e-3)


def aliased_exactly(net, degrees, terms):
    """λ_k of a network behind three features, from the Taylor series of its kernel.

    Three frequencies in the plane have one relation, so a torus of three free phases holds no
    aliases, and its coefficients add up by the frequency that they land on.
    """
    phases = np.cos(2 * np.pi * np.arange(terms) / terms)
    t = (phases[:, None, None] + phases[:, None] + phases) / 3
    coefficients = fft.fftn(net.network.ntk(t)).real / terms**3
    orders = np.ix_(*[np.fft.fftfreq(terms, 1 / terms).round().astype(np.int32)] * 3)
    lands = [sum(map(np.multiply, orders, b)) for b in net.frequencies.astype(np.int32).T]
    top = degrees.max()
    inside, table = (abs(lands[0]) <= top) & (abs(lands[1]) <= top), np.zeros((2 * top + 1,) * 2)
    np.add.at(table, (lands[0][inside], lands[1][inside]), coefficients[inside])
    return table[tuple(degrees.T)]


@pytest.mark.long
@pytest.mark.optimised
@quietly
@pytest.mark.parametrize("seed", [0, 1, 2, 3, None])
def test_aliases_on_the_torus_are_within_the_error(seed):
    features, top = [[196, 143], [228, 97], [130, 246]], 64
    if seed is not None:
        features, top = np.random.default_rng(seed).integers(-31, 32, (3, 2)), 31
    net = ns.FourierFeatures(ns.MLP(1, "erf", 6, 0.5), features)
    s = ns.spectrum(net.ntk, ns.Torus(2), top)
    exact = aliased_exactly(net, s.degrees, 256)
    gaps = np.abs(np.where(s.resolved, s.eigenvalues, 0) - exact)
    assert np.all(gaps <= s.errors + 1e-12) and s.resolved.any()


@quietly
@pytest.mark.parametrize("widen", [np.float32, np.float64])
def test_a_float32_function_has_float32_errors(widen):
    def narrow(t):
        return np.exp(t.astype(np.float32)).astype(widen)

    kernel, cube = ns.Kernel.from_function(narrow), ns.Hypercube(16)
    s = ns.spectrum(kernel, cube, 16)
    assert_honest(s, np.cosh(1 / 16) ** 16 * np.tanh(1 / 16) ** s.degrees)
    assert s.resolved[:3].all()
    x = ns.Sphere(2).sample(60)
    exact = np.linalg.eigvalsh(np.exp(x @ x.T) / 60)[::-1]
    for sample in (
        ns.sample_spectrum(kernel, x),
        ns.sample_spectrum(np.exp(x @ x.T).astype(np.float32)),
        ns.sample_spectrum(lambda a, b: np.exp(a @ b.T).astype(np.float32), x),
    ):
        assert np.all(np.abs(sample.estimates - exact) <= sample.residuals)


def test_a_kink_costs_the_cube_no_digits():
    s = ns.spectrum(ns.Kernel.from_function(lambda t: np.arcsin(t) + abs(t)), ns.Hypercube(8), 2)
    assert s.relative_errors.max() < 1e-10


def arc_cosine(order):
    def kernel(t):
        angle, sine = np.arccos(t), np.sqrt(1 - t * t)
        if order == 2:
            return 3 * sine * t + (np.pi - angle) * (1 + 2 * t * t)
        return 15 * sine - 11 * sine**3 + (np.pi - angle) * (9 * t + 6 * t**3)

    return kernel


@pytest.mark.parametrize(
    ("function", "d", "exponents"),
    [
        (arc_cosine(2), 1, [np.inf, 6]),
        (arc_cosine(2), 3, [np.inf, 8]),
        (arc_cosine(3), 1, [8, np.inf]),
        (lambda t: 2 - (1 - t) ** 2.25, 1, [5.5, 5.5]),
        (lambda t: np.arcsin(t) + arc_cosine(3)(t), 1, [8, 2]),
        (lambda t: 1 / (1.001 - t), 1, [np.inf, np.inf]),
        (lambda t: (1 + t) ** 30, 1, [np.inf, np.inf]),
        (lambda t: np.exp(200 * (t - 1)), 1, [np.inf, np.inf]),
    ],
)
@quietly
def test_mild_ends_have_their_power_law(function, d, exponents):
    kernel, sphere, k = ns.Kernel.from_function(function), ns.Sphere(d), np.array([30, 31])
    law = ns.asymptotics(kernel, sphere)
    np.testing.assert_array_equal(law.exponents, exponents)
    slow = np.isfinite(exponents)
    shifted = law.constants[slow] * (k[slow] + (d - 1) / 2) ** -law.exponents[slow]
    values = np.abs(ns.spectrum(kernel, sphere, 31).estimates[k[slow]])
    np.testing.assert_allclose(shifted, values, rtol=0.05)


def test_a_kink_inside_has_no_such_law():
    with pytest.raises(ValueError, match="kink"):
        ns.asymptotics(ns.Kernel.from_function(lambda t: abs(t - 0.3)), CIRCLE)


def test_eigenvalues_that_rounding_hides_are_not_null():
    s, y = ns.sample_spectrum(ns.Kernel.gaussian(), X), CIRCLE.harmonic(16, X)
    assert not s.resolved.all() and not s.null.any()
    np.testing.assert_array_equal(np.isnan(s.log_eigenvalues), ~s.resolved)
    assert ns.predict_loss(s, y, 1.0, 10**6) == pytest.approx(0.5)
    true = special.ive(s.degrees, 1)
    with pytest.warns(ns.SpectrumWarning, match="unresolved"):
        steps = ns.steps_to_learn(s, 1.0)
    assert np.isfinite(steps).all() and np.all((steps < np.log(20) / true)[~s.resolved])
    for predict in (
        lambda: ns.predict_loss(s, y, 1.0, 10**17),
        lambda: ns.predict_residual(s, 1.0, 10**17),
        lambda: ns.generalization_bound(s, y),
    ):
        with pytest.warns(ns.SpectrumWarning, match="unresolved"):
            assert np.isfinite(predict()).all()


def test_duplicate_points_are_null():
    s = ns.sample_spectrum(ns.MLP(2).ntk, X[[0, 0, 5]])
    assert s.null.tolist() == [False, False, True] and ns.steps_to_learn(s, 0.1)[2] == np.inf
    with pytest.warns(ns.SpectrumWarning, match="never learnt"):
        assert ns.predict_loss(s, [1, -1, 0], 0.1, 10**9) == pytest.approx(1 / 3)


@pytest.mark.long
@quietly
def test_a_layer_that_is_nan_at_the_ends_gets_its_limit():
    network = stax.serial(stax.Dense(1, 2**0.5), stax.RectifiedMonomial(2), stax.Dense(1))
    kernel = ns.Kernel.from_stax(network, 2, "nngp")
    t = np.array([-1, -1 + 1e-15, 0.3, 1 - 1e-7, 1 - 1e-15, 1])
    np.testing.assert_allclose(kernel(t), arc_cosine(2)(t) / (2 * np.pi), rtol=0, atol=1e-9)
    assert ns.Kernel.from_stax(network, 2)(1.0) == pytest.approx(3.5, rel=1e-8)
    exact = ns.spectrum(ns.Kernel.from_function(arc_cosine(2)), CIRCLE, 9).estimates / (2 * np.pi)
    assert_honest(ns.spectrum(kernel, CIRCLE, 9), exact)
