"""tanh, sigmoid, silu, softplus and ReLU², whose kernels are series without a formula."""

import collections
import csv
from pathlib import Path

import jax
import mpmath
import numpy as np
import pytest
from cases import long

import ntkspec as ns
from ntkspec.kernels import activations, mehler
from ntkspec.spectral import dispatch, extended

NAMES = ("tanh", "sigmoid", "silu", "softplus", "relu2")
REFERENCE = collections.defaultdict(dict)
for table in ("smooth.csv", "smooth_low.csv"):
    with (Path(__file__).parents[1] / "data" / table).open() as file:
        for _, *case, degree, value in list(csv.reader(file))[1:]:
            REFERENCE[tuple(case)][int(degree)] = float(value)


@pytest.mark.parametrize(
    "case", [long(case) if int(case[0]) > 3 else case for case in REFERENCE], ids="-".join
)
def test_reference_table(case):
    depth, activation, w_var, b_var, get, d = case
    net = ns.MLP(int(depth), activation, float(w_var) ** 0.5, float(b_var) ** 0.5)
    degrees, exact = map(np.array, zip(*REFERENCE[case].items(), strict=True))
    s = ns.spectrum(getattr(net, get), ns.Sphere(int(d)), degrees.max())
    np.testing.assert_array_equal(s.null[degrees], np.isinf(exact))
    known = degrees[np.isfinite(exact)]
    gaps = np.abs(s.log_eigenvalues[known] - exact[np.isfinite(exact)])
    assert np.all(gaps <= s.relative_errors[known])
    assert s.relative_errors.max() < 1e-9


IN_MPMATH = {
    "tanh": mpmath.tanh,
    "sigmoid": mpmath.sigmoid,
    "silu": lambda u: u * mpmath.sigmoid(u),
    "softplus": lambda u: mpmath.log1p(mpmath.exp(u)),
    "relu2": lambda u: max(u, 0) ** 2,
}


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("q", [long(1e-3), 30.0])
def test_hermite_coefficients_keep_their_digits(name, q):
    dual = mehler.Dual(activations.lookup(name, 0.0).hermite, q)

    def square(n):
        def integrand(z):
            polynomial = mpmath.hermite(n, z / mpmath.sqrt(2)) / mpmath.sqrt(2**n * mpmath.fac(n))
            return IN_MPMATH[name](mpmath.sqrt(q) * z) * polynomial * mpmath.npdf(z)

        pieces = [-16, -8, -3, -1, 0, 1, 3, 8, 16]
        return float(mpmath.quad(integrand, pieces, method="gauss-legendre") ** 2)

    orders = [0, 1, 2, 11, 12]
    with mpmath.workdps(35):
        exact = [square(n) for n in orders]
    np.testing.assert_allclose(dual.terms(0, 13)[0, orders], exact, rtol=1e-12, atol=1e-65)


@pytest.mark.optimised
@pytest.mark.parametrize(
    ("name", "options", "get"),
    [
        long("tanh", {"residual": True}, "ntk"),
        long("tanh", {"bias_init": "zero"}, "nngp"),
        long("silu", {"bias_init": "zero"}, "ntk"),
        ("relu2", {"residual": True, "w_std": 0.7}, "nngp"),
    ],
)
def test_series_equals_quadrature_of_the_kernels_values(name, options, get):
    kernel = getattr(ns.MLP(2, name, b_std=0.4, **options), get)
    s, plain = (ns.spectrum(kernel, ns.Sphere(2), 8, m) for m in ("auto", "quadrature"))
    assert s.method.startswith("series")
    assert np.all(np.abs(s.eigenvalues - plain.eigenvalues) <= s.errors + plain.errors)
    assert s.trace == pytest.approx(kernel(1.0), rel=1e-12)


@pytest.mark.parametrize("name", NAMES)
def test_series_and_extended_precision_agree_and_bear_out_the_null_degrees(name):
    kernel = ns.MLP(1, name, 1.0).ntk
    s, precise = (ns.spectrum(kernel, ns.Sphere(30), 20, m) for m in ("series", "extended"))
    assert s.null.sum() >= 9 and precise.relative_errors.max() < 1e-10
    assert np.all(np.abs(s.eigenvalues - precise.eigenvalues) <= s.errors + precise.errors)
    assert np.all(np.abs(precise.estimates[s.null]) < 1e-25 * s.trace)


@pytest.mark.long
def test_deep_ordered_relu2_has_nine_digits():
    kernel = ns.MLP(10, "relu2", 0.5, 0.5).ntk
    s = ns.spectrum(kernel, ns.Sphere(1), 12)
    plain = ns.spectrum(kernel, ns.Sphere(1), 2, "quadrature")
    assert s.relative_errors.max() < 1e-9 and plain.relative_errors.max() < 1e-3
    assert np.all(np.abs(s.eigenvalues[:3] - plain.eigenvalues) <= plain.errors)


@pytest.mark.long
@pytest.mark.filterwarnings("ignore::ntkspec.SpectrumWarning")
def test_errors_cover_what_there_is_no_time_for(monkeypatch):
    kernel, circle = ns.MLP(2, "tanh", 3.0, 0.5).ntk, ns.Sphere(1)
    exact = ns.spectrum(kernel, circle, 40)
    assert exact.relative_errors.max() < 1e-9
    monkeypatch.setattr(extended, "SECONDS", 0)
    monkeypatch.setattr(dispatch, "FIRST_SERIES_SECONDS", 0)
    short, rescued = (ns.spectrum(kernel, circle, 40, m) for m in ("series", "auto"))
    assert not short.resolved.all()
    assert rescued.method == "series+quadrature" and rescued.resolved.all()
    for s in (short, rescued):
        assert np.all(np.abs(s.estimates - exact.eigenvalues) <= s.errors + exact.errors)


@pytest.mark.long
@pytest.mark.parametrize("name", ["tanh", "silu", "relu2"])
def test_large_cube_keeps_nine_digits(name):
    # On the cube of many dimensions, a degree's eigenvalue tends to the sphere's, as k² / d.
    kernel, d = ns.MLP(2, name, 1.0, 0.3).ntk, 2000
    cube, sphere = (ns.spectrum(kernel, on, 30) for on in (ns.Hypercube(d), ns.Sphere(d - 1)))
    assert cube.relative_errors.max() < 1e-9
    gaps = np.abs(cube.log_eigenvalues - sphere.log_eigenvalues)
    assert np.all(gaps < 4 * (1 + cube.degrees) ** 2 / d)


@pytest.mark.parametrize("name", ["softplus", "relu2"])
def test_small_cube_equals_the_gram_matrix(name):
    kernel, cube = ns.MLP(2, name, 1.0, 0.3).ntk, ns.Hypercube(4)
    s = ns.spectrum(kernel, cube, 4)
    corners = (2.0 * (np.arange(16)[:, None] >> np.arange(4) & 1) - 1) / 2
    expected = np.sort(np.repeat(s.eigenvalues, s.multiplicities.astype(int)))
    np.testing.assert_allclose(np.linalg.eigvalsh(kernel.gram(corners) / 16), expected, rtol=1e-8)


def test_relu2_is_the_second_arc_cosine_kernel_with_finite_gradients_at_equal_rows():
    x = np.array([[1.0, 0.0], [0.6, 1.6], [-2.0, 0.0], [0.0, 0.0]])
    lengths = np.linalg.norm(x, axis=1)
    angles = np.abs(np.subtract.outer(*2 * [np.arctan2(x[:, 1], x[:, 0])]))
    arc = 3 * np.sin(angles) * np.cos(angles) + (np.pi - angles) * (1 + 2 * np.cos(angles) ** 2)
    exact = np.outer(lengths, lengths) ** 2 * arc / (2 * np.pi)
    np.testing.assert_allclose(ns.MLP(1, "relu2", 1.0).nngp.gram(x), exact, rtol=0, atol=1e-13)
    # K(1) = 3 w⁶ / 2
    slope = jax.grad(lambda w: ns.MLP(1, "relu2", w).nngp(1.0))(1.0)
    assert slope == pytest.approx(9, rel=1e-5)
