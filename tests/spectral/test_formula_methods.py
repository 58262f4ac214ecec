import collections
import csv
from pathlib import Path

import mpmath
import numpy as np
import pytest
from cases import drawn
from hypothesis import given, settings
from hypothesis import strategies as st

import ntkspec as ns

REFERENCE = collections.defaultdict(dict)
with (Path(__file__).parents[1] / "data/eigenvalues.csv").open() as file:
    for *case, degree, value in list(csv.reader(file))[1:]:
        REFERENCE[tuple(case)][int(degree)] = float(value)


def assert_within_errors(s, exact_logs, exact_errors=0.0):
    gaps = np.abs(np.expm1(s.log_eigenvalues[s.resolved] - exact_logs[s.resolved]))
    assert np.all(gaps <= (s.relative_errors + exact_errors)[s.resolved])


@pytest.mark.parametrize("case", REFERENCE, ids="-".join)
def test_reference_table(case):
    name, depth, activation, w_var, b_var, get, d = case
    if name == "mlp":
        net = ns.MLP(int(depth), activation, float(w_var) ** 0.5, float(b_var) ** 0.5)
        methods = ["auto"]
    else:
        net, methods = ns.TwoLayerReLU(name.endswith("bias")), ["closed_form", "series"]
    degrees, exact = map(np.array, zip(*REFERENCE[case].items(), strict=True))
    for method in methods:
        s = ns.spectrum(getattr(net, get), ns.Sphere(int(d)), degrees.max(), method)
        np.testing.assert_array_equal(s.null[degrees], np.isinf(exact))
        np.testing.assert_allclose(s.log_eigenvalues[degrees], exact, rtol=0, atol=1e-10)
        known = degrees[np.isfinite(exact)]
        gaps = np.abs(s.log_eigenvalues[known] - exact[np.isfinite(exact)])
        assert np.all(gaps <= s.relative_errors[known])


@pytest.mark.parametrize(("d", "exponent"), [(2, 2.9983), (4, 4.9917), (100, 95.7977)])
def test_published_decay_exponents(d, exponent):
    s = ns.spectrum(ns.TwoLayerReLU().ntk, ns.Sphere(d), 1000)
    assert s.decay_exponent(range(800, 1001)) == pytest.approx(exponent, abs=5e-5)


@pytest.mark.parametrize(("d", "slope"), [(1, 2.017), (2, 2.934)])
def test_slopes_over_the_papers_degrees(d, slope):
    s = ns.spectrum(ns.TwoLayerReLU().ntk, ns.Sphere(d), 30)
    assert s.decay_exponent(np.arange(8, 31)) == pytest.approx(slope, abs=5e-4)


networks = st.builds(
    ns.MLP,
    depth=st.sampled_from([1, 2, 3, 6, 12]),
    activation=st.sampled_from(["relu", "leaky_relu", "abs", "erf", "gelu", "sin"]),
    w_std=st.floats(0.3, 2.5),
    b_std=st.just(0) | st.floats(0.01, 1),
    bias_init=st.sampled_from(["normal", "zero"]),
    residual=st.booleans(),
)


@pytest.mark.filterwarnings("ignore::ntkspec.SpectrumWarning")
@drawn(10, 60, networks, st.sampled_from(["ntk", "nngp"]), st.sampled_from([1, 2, 5, 40]))
def test_series_lies_within_its_errors_of_extended_quadrature(net, get, d):
    series, precise = (
        ns.spectrum(getattr(net, get), ns.Sphere(d), 24, m) for m in ("series", "extended")
    )
    assert precise.relative_errors.max() < 1e-11
    assert_within_errors(series, precise.log_eigenvalues, precise.relative_errors)
    # Extended quadrature knows nothing of the structure, and so bears out the null degrees.
    assert np.all(np.abs(precise.estimates[series.null]) < 1e-25 * series.trace)


@pytest.mark.long
@settings(max_examples=25)
@given(networks, st.sampled_from([1, 3, 99, 3071]))
def test_no_part_of_the_spectrum_exceeds_the_trace(net, d):
    s = ns.spectrum(net.nngp, ns.Sphere(d), 60)
    assert s.relative_errors.max() < 1e-9
    shares = np.exp(s.log_eigenvalues + s.log_multiplicities) / s.trace
    assert shares.sum() < 1 + 1e-11


@settings(max_examples=15)
@given(
    st.builds(
        ns.MLP,
        depth=st.integers(1, 4),
        activation=st.sampled_from(["erf", "gelu", "sin"]),
        w_std=st.floats(0.3, 1.2),
        b_std=st.just(0) | st.floats(0.01, 1),
    ),
    st.sampled_from(["ntk", "nngp"]),
    st.sampled_from([1, 3, 99, 3071]),
)
def test_trace_identity(net, get, d):
    # These kernels are analytic beyond t = 1, so that 300 degrees hold all of the trace.
    kernel = getattr(net, get)
    s = ns.spectrum(kernel, ns.Sphere(d), 300)
    total = np.exp(s.log_eigenvalues + s.log_multiplicities).sum()
    assert total == pytest.approx(kernel(1 - 1e-15), rel=1e-11, abs=0)


def test_trace_identity_with_a_power_law_tail():
    kernel = ns.MLP(3).ntk
    s = ns.spectrum(kernel, ns.Sphere(2), 2000)
    sums = np.cumsum(s.eigenvalues * s.multiplicities)
    assert 2 * sums[2000] - sums[1000] == pytest.approx(kernel(1), rel=1e-5)  # The tail is c/k.


@pytest.mark.parametrize("d", [1, 9, 3071])
def test_gaussian_and_sine_are_bessel_functions(d):
    degrees, order = [1, 3, 101, 999], mpmath.mpf(d - 1) / 2
    bessel = [
        float(
            mpmath.log(
                mpmath.gamma(order + 1)
                * (2 / mpmath.mpf(4)) ** order
                * mpmath.besseli(k + order, 4)
            )
            - 4
        )
        for k in degrees
    ]
    for kernel, scale in [(ns.Kernel.gaussian(0.5), 1), (ns.MLP(1, "sin", w_std=2).nngp, 4)]:
        s = ns.spectrum(kernel, ns.Sphere(d), 1000)
        np.testing.assert_allclose(
            s.log_eigenvalues[degrees] - np.log(scale), bessel, rtol=0, atol=1e-9
        )


@pytest.mark.parametrize("bandwidth", [1, 0.05])
def test_laplace_equals_its_integral(bandwidth):
    s = ns.spectrum(ns.Kernel.laplace(bandwidth), ns.Sphere(2), 30)
    for k in (0, 7, 30):
        exact = mpmath.quad(
            lambda r, k=k: r / 2 * mpmath.exp(-r / bandwidth) * mpmath.legendre(k, 1 - r * r / 2),
            np.linspace(0, 2, 21),
        )
        assert s.eigenvalues[k] == pytest.approx(float(exact), rel=1e-9, abs=0)


@pytest.mark.long
def test_degree_ten_thousand():
    kernel = ns.TwoLayerReLU().ntk
    series, exact = (
        ns.spectrum(kernel, ns.Sphere(2), 10_000, m) for m in ("series", "closed_form")
    )
    assert series.relative_errors.max() < 1e-10
    assert_within_errors(series, exact.log_eigenvalues, exact.relative_errors)


def test_chaotic_network_gets_extended_precision():
    kernel = ns.MLP(12, "erf", w_std=3).ntk
    s, rough = (ns.spectrum(kernel, ns.Sphere(1), 40, m) for m in ("auto", "quadrature"))
    assert s.method == "series+extended"
    assert s.relative_errors.max() < 1e-9
    np.testing.assert_allclose(s.eigenvalues, rough.eigenvalues, rtol=1e-9)


def test_logarithms_hold_where_floats_do_not():
    s = ns.spectrum(ns.TwoLayerReLU().ntk, ns.Sphere(783), 1000)
    assert s.eigenvalues[1000] == 0 and s.multiplicities[1000] == np.inf
    assert s.resolved.all() and np.isfinite(s.log_eigenvalues + s.log_multiplicities).all()
    assert "e-53" in repr(s)


@pytest.mark.parametrize("d", [1, 4])
@pytest.mark.parametrize(
    ("kernel", "extra"),
    [(ns.MLP(3).ntk, 1), (ns.MLP(3, "abs", b_std=0.2).nngp, 3), (ns.Kernel.laplace(), 1)],
)
def test_power_law_is_approached(kernel, extra, d):
    law, k = ns.asymptotics(kernel, ns.Sphere(d)), np.array([1000, 1001])
    np.testing.assert_array_equal(law.exponents, d + extra)
    shifted = law.constants * (k + (d - 1) / 2) ** -law.exponents
    np.testing.assert_allclose(
        ns.spectrum(kernel, ns.Sphere(d), 1001).eigenvalues[k], shifted, rtol=1e-3
    )
    fitted = ns.asymptotics(ns.Kernel.from_function(kernel), ns.Sphere(d))
    np.testing.assert_array_equal(fitted.exponents, law.exponents)
    np.testing.assert_allclose(fitted.constants, law.constants, rtol=0.01)


def test_null_and_smooth_parities_have_no_power_law():
    law = ns.asymptotics(ns.TwoLayerReLU(bias=False).ntk, ns.Sphere(1))
    assert law.exponents.tolist() == [2, np.inf]
    np.testing.assert_allclose(law.constants, [1 / np.pi**2, 0])
    for kernel in (ns.MLP(2, "erf").ntk, ns.Kernel.from_function(np.exp)):
        assert np.isinf(ns.asymptotics(kernel, ns.Sphere(2)).exponents).all()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((ns.Sphere(1), 10**12), "limit of 1,000,000"),
        ((ns.Sphere(1), 10**5), "limit of 20,000"),
        ((ns.Sphere(1), -1), "at least 0"),
        ((ns.Sphere(1), 2.5), "whole number"),
        ((ns.Sphere(1), 3, "closed-form"), "no closed form"),
        ((ns.Sphere(1), 3, "magic"), "choose from auto"),
        ((ns.Torus(1), 3), "FourierFeatures"),
        ((ns.Hypercube(4), 5), "limit of 4"),
    ],
)
def test_mistakes_are_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        ns.spectrum(ns.MLP(2).ntk, *arguments)


@pytest.mark.parametrize("method", ["auto", "series", "extended", "quadrature", "gegenbauer"])
def test_degree_zero_alone(method):
    s = ns.spectrum(ns.TwoLayerReLU().ntk, ns.Sphere(2), 0, method)
    np.testing.assert_allclose(s.eigenvalues, [5 / 32], rtol=1e-8)
