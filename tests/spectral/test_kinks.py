"""Activations with kinks, against closed forms and an integral that shares nothing with ours."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from scipy import special

import ntkspec as ns
from ntkspec.kernels import activations


def power(a, xp=jnp):
    return lambda z: xp.maximum(z, 0) ** a


def masked_power(a):
    return lambda z: (z > 0) * jnp.where(z > 0, z, 1) ** a


def power_eigenvalues(a, k):
    """On the circle, for one layer with unit weights: the squares of max(cos, 0)^a's Fourier
    coefficients, times the radial moment."""
    gammas = special.rgamma(1 + (a + k) / 2) * special.rgamma(1 + (a - k) / 2)
    return 2**a * math.gamma(a + 1) * (math.gamma(a + 1) / 2 ** (a + 1) * gammas) ** 2


def bell(z):
    return np.exp(-z * z / 2) / np.sqrt(2 * np.pi)


def smoothed_ramp(m, s):
    return m * special.ndtr(m / s) + s * bell(m / s)


def smoothed_elu(m, s):
    """E φ(m + s Z) and E φ′(m + s Z)."""
    below = np.exp(m + s * s / 2 + special.log_ndtr(-m / s - s))
    return smoothed_ramp(m, s) + below - special.ndtr(-m / s), special.ndtr(m / s) + below


def smoothed_hard_tanh(m, s):
    values = smoothed_ramp(m + 1, s) - smoothed_ramp(m - 1, s) - 1
    return values, special.ndtr((m + 1) / s) - special.ndtr((m - 1) / s)


SMOOTHED = {"elu": (smoothed_elu, [0]), jax.nn.hard_tanh: (smoothed_hard_tanh, [-1, 1])}


def gauss(edges, size):
    nodes, weights = special.roots_legendre(size)
    half = np.diff(edges)[:, None] / 2
    return (edges[:-1, None] + half * (1 + nodes)).ravel(), (half * weights).ravel()


def moments(activation, q, rho):
    """Given u, the mean over v has a closed form. That leaves one integral."""
    smoothed, kinks = SMOOTHED[activation]
    s = max(np.sqrt(q * (1 - rho) * (1 + rho)), 1e-100)
    bends = np.add.outer(kinks, s * np.arange(-9, 10, 3)).ravel() / rho
    even = np.sqrt(q) * np.arange(-10, 11)
    u, w = gauss(np.unique(np.clip([*even, *kinks, *bends], even[0], even[-1])), 20)
    products = np.multiply(smoothed(u, 1e-100), smoothed(rho * u, s))
    return products @ (w * bell(u / np.sqrt(q)) / np.sqrt(q))


def reference_ntk(activation, depth, b_std, t):
    q, c = 2 + b_std**2, 2 * t + b_std**2
    ntk = c
    for _ in range(depth):
        values, slopes = np.array([moments(activation, q, rho) for rho in np.minimum(c / q, 1)]).T
        q, c = 2 * moments(activation, q, 1.0)[0] + b_std**2, 2 * values + b_std**2
        ntk = c + 2 * slopes * ntk
    return ntk


@pytest.mark.parametrize(
    ("function", "kinks"),
    [
        (jax.nn.relu6, (0, 6)),
        (jax.nn.hard_swish, (-3, 3)),
        (jax.nn.soft_sign, (0,)),
        (lambda z: jnp.abs(z - np.pi / 3) ** 1.5, (np.pi / 3,)),
        (lambda z: jax.nn.relu(z - 0.3) ** 3 + jnp.tanh(z), (0.3,)),
        (lambda z: jnp.where(z > 2**0.5, 1.0, 0.0), (2**0.5,)),
        (lambda z: np.where(z > 0, z, 0.5 * (np.exp(z) - 1)), (0,)),
        (lambda z: jax.nn.softplus(50 * z), ()),
        (lambda z: jnp.sin(30 * z), ()),
        (lambda z: jnp.tanh(z.astype(jnp.float32)), ()),
        (jnp.floor, ()),
    ],
)
def test_kinks_are_found_and_not_imagined(function, kinks):
    assert activations.lookup(function, 0.0).kinks == pytest.approx(kinks, abs=1e-11)


@pytest.mark.long
@pytest.mark.parametrize("a", [0.75, 1.5])
def test_powers_of_relu_meet_their_closed_form(a):
    network, k = ns.MLP(1, power(a), w_std=1), np.arange(41)
    s = ns.spectrum(network.nngp, ns.Sphere(1), 40)
    exact = power_eigenvalues(a, k)
    np.testing.assert_allclose(s.eigenvalues, exact, rtol=1e-6)
    assert (np.abs(s.eigenvalues - exact) <= s.errors).all()

    # The NTK adds t E φ′φ′, and a product with t moves each frequency by one.
    slopes = a * a * power_eigenvalues(a - 1, np.arange(-1, 42))
    s = ns.spectrum(network.ntk, ns.Sphere(1), 40)
    assert (np.abs(s.eigenvalues - exact - (slopes[:-2] + slopes[2:]) / 2) <= s.errors).all()
    assert s.relative_errors.max() < 1e-6


@pytest.mark.long
@pytest.mark.parametrize("a", [0.75, 1, 1.5])
def test_a_numpy_function_gets_the_same_within_its_errors(a):
    def own(z):
        return np.maximum(np.asarray(z), 0) ** a + 1

    k = np.arange(1, 21)
    slopes = a * a * power_eigenvalues(a - 1, np.arange(22))
    exact = power_eigenvalues(a, k) + (slopes[:-2] + slopes[2:]) / 2
    s = ns.spectrum(ns.MLP(1, own, w_std=1, b_std=1, bias_init="zero").ntk, ns.Sphere(1), 20)
    assert (np.abs(s.eigenvalues[1:] - exact - slopes[1:-1]) <= s.errors[1:]).all()
    assert s.errors.max() < (1e-5 if a < 1 else 1e-9) * s.trace  # An infinite slope costs digits.


@pytest.mark.long
@pytest.mark.parametrize("activation", ["elu", jax.nn.hard_tanh])
@pytest.mark.parametrize("b_std", [0, 0.3])
def test_deep_spectra_hold_their_stated_errors(activation, b_std):
    angles, weights = gauss(np.linspace(0, np.pi, 25), 24)
    values = reference_ntk(activation, 3, b_std, np.cos(angles))
    k = np.arange(65)[:, None]
    on_circle = np.cos(k * angles) / np.pi
    on_sphere = special.eval_legendre(k, np.cos(angles)) * np.sin(angles) / 2
    for d, basis in ((1, on_circle), (2, on_sphere)):
        s = ns.spectrum(ns.MLP(3, activation, b_std=b_std).ntk, ns.Sphere(d), 64)
        assert s.relative_errors.max() < 1e-5
        assert s.null.sum() == (33 if activation != "elu" and not b_std else 0)
        errors = np.where(s.null, 1e-13, s.errors)
        assert (np.abs(s.eigenvalues - basis @ (weights * values)) <= errors).all()


def test_elu_decays_two_powers_faster_than_relu():
    kernel = ns.MLP(3, "elu").ntk
    for d in (1, 2, 10):
        assert ns.asymptotics(kernel, ns.Sphere(d)).exponents.tolist() == [d + 3, d + 3]
    law = ns.asymptotics(kernel, ns.Sphere(1)).eigenvalues([199, 200])
    np.testing.assert_allclose(law, ns.spectrum(kernel, ns.Sphere(1), 200).eigenvalues[-2:], 0.02)


@pytest.mark.long
@pytest.mark.parametrize("a", [0.75, 1.5])
def test_powers_of_relu_decay_by_their_law(a):
    """The ends of 1.5 hold logarithms."""
    network, k = ns.MLP(1, power(a), w_std=1), np.array([150, 151])
    slopes = a * a * (power_eigenvalues(a - 1, k - 1) + power_eigenvalues(a - 1, k + 1)) / 2
    for kernel, exponent, exact in (
        (network.nngp, 2 * a + 2, power_eigenvalues(a, k)),
        (network.ntk, 2 * a, slopes),
    ):
        law = ns.asymptotics(kernel, ns.Sphere(1))
        assert law.exponents.tolist() == [exponent, exponent]
        np.testing.assert_allclose(law.eigenvalues(k), exact, rtol=0.01)


@pytest.mark.parametrize(("a", "xp"), [(0.5, jnp), (0.3, jnp), (0.5, np)])
def test_an_infinite_ntk_is_refused(a, xp):
    network = ns.MLP(1, lambda z: power(a, xp)(z - 1))
    with pytest.raises(ValueError, match="ntk is infinite"):
        network.ntk(0.5)
    assert network.nngp.profile().positive


@pytest.mark.long
def test_a_null_parity_has_no_power_law():
    law = ns.asymptotics(ns.MLP(3, jax.nn.hard_tanh).ntk, ns.Sphere(2))
    assert law.exponents.tolist() == [np.inf, 3]


@pytest.mark.long
def test_selu_keeps_a_standard_normal_standard():
    kernel = ns.MLP(4, "selu", w_std=1).nngp
    np.testing.assert_allclose(kernel([0.0, 1.0]), [0, 1], atol=1e-14)


def test_elu_and_selu_are_known_by_their_values():
    assert activations.lookup(jax.nn.selu, 0.0).identity == "selu"
    assert activations.lookup(lambda z: np.where(z > 0, z, np.expm1(z)), 0.0).identity == "elu"


@pytest.mark.parametrize(
    ("function", "null"),
    [
        (jax.nn.hard_tanh, [0, 2, 4]),
        (jax.nn.hard_sigmoid, [2, 4]),
        (lambda z: jnp.exp(-z * z), [1, 3, 5]),
        (jax.nn.hard_swish, [3, 5]),
        (jax.nn.relu6, []),
        (lambda z: jnp.tanh(z) + 1e-9 * z * z, []),
        (lambda z: jax.lax.stop_gradient(jnp.sign(z) - jax.nn.elu(z)) + jax.nn.elu(z), []),
    ],
)
def test_a_functions_symmetry_makes_degrees_null(function, null):
    found = ns.MLP(1, function).ntk.profile().powers.null(np.arange(6))
    assert np.flatnonzero(found).tolist() == null


@pytest.mark.long
def test_gradients_pass_through_the_pieces():
    def third(w_std):
        return ns.project(ns.MLP(1, power(0.75), w_std=w_std).ntk, ns.Sphere(1), 3)[3]

    value, slope = jax.value_and_grad(third)(1.3)
    assert 1.3 * slope / value == pytest.approx(2 + 2 * 0.75, rel=1e-3)  # by homogeneity

    kernel, t = ns.MLP(1, "elu", w_std=1).nngp, np.array([-1.0, 0.3, 1.0])
    prices = [moments("elu", 1.0, rho)[1] for rho in t]
    with jax.enable_x64():
        np.testing.assert_allclose(jax.vmap(jax.grad(kernel))(t), prices, rtol=1e-6)


@pytest.mark.long
def test_a_masked_power_can_be_differentiated_in_its_exponent():
    def low_degrees(a):
        return ns.project(ns.MLP(1, masked_power(a), w_std=1).nngp, ns.Sphere(1), 2)

    above, below = (power_eigenvalues(1.5 + step, np.arange(3)) for step in (1e-5, -1e-5))
    with jax.enable_x64():
        np.testing.assert_allclose(jax.jacfwd(low_degrees)(1.5), (above - below) / 2e-5, rtol=1e-4)


def test_a_finite_network_needs_the_mask_and_is_told_why():
    x = ns.Sphere(1).sample(8)

    def trained(activation):
        return ns.train(
            ns.MLP(1, activation), x, x[:, 0], width=16, steps=3, optimizer=optax.sgd(0.1)
        )

    assert (np.diff(trained(masked_power(0.75)).losses) < 0).all()
    with pytest.warns(ns.TrainingWarning, match="the gradient is not finite"):
        trained(power(0.75))


@pytest.mark.long
def test_a_wide_network_has_the_kernel():
    network, x = ns.MLP(2, jax.nn.hard_tanh, b_std=0.5), ns.Sphere(2).sample(6)
    finite = np.mean([ns.empirical_kernel(network, x, width=1024, seed=s) for s in range(16)], 0)
    np.testing.assert_allclose(finite, network.ntk.gram(x), atol=0.03 * finite.max())
