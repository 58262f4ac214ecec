import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import pytest
from cases import long
from hypothesis import given, settings
from hypothesis import strategies as st

import ntkspec as ns

quietly = pytest.mark.filterwarnings("ignore::ntkspec.SpectrumWarning")


def assert_honest(s, exact):
    assert np.all(np.abs(s.eigenvalues - exact)[s.resolved] <= s.errors[s.resolved])
    assert np.all(np.abs(exact)[~s.resolved] <= s.errors[~s.resolved])
    assert np.isnan(s.eigenvalues[~s.resolved & ~s.null]).all()


@pytest.mark.long
@quietly
@settings(max_examples=40)
@given(
    st.integers(1, 8),
    st.sampled_from(["relu", "erf", "sin"]),
    st.floats(0.7, 2),
    st.sampled_from([1, 2, 9, 99, 783]),
    st.sampled_from(["quadrature", "gegenbauer"]),
)
def test_no_value_lies_outside_its_error(depth, activation, w_std, d, method):
    kernel = ns.MLP(depth, activation, w_std, 0.1).ntk
    s = ns.spectrum(
        ns.Kernel.from_function(kernel.profile().formula.value), ns.Sphere(d), 100, method
    )
    assert s.resolved[:3].all() and not s.null.any()
    assert_honest(s, ns.spectrum(kernel, ns.Sphere(d), 100).eigenvalues)


@quietly
@settings(max_examples=20)
@given(st.floats(-0.999, 0.999), st.sampled_from(["quadrature", "gegenbauer"]))
def test_jumps_and_kinks_inside(edge, method):
    angle, k = np.arccos(edge), np.arange(61)

    def sine(k):
        return angle / np.pi * np.sinc(k * angle / np.pi)

    ramp = (sine(k + 1) + sine(k - 1)) / 2 - edge * sine(k)
    for function, exact in [(lambda t: t > edge, sine(k)), (lambda t: max(t - edge, 0), ramp)]:
        s = ns.spectrum(ns.Kernel.from_function(function), ns.Sphere(1), 60, method)
        assert_honest(s, exact)
        assert method == "gegenbauer" or s.errors.max() < 1e-11


@pytest.mark.long
@quietly
@pytest.mark.parametrize("d", [1, 9])
@pytest.mark.parametrize(("function", "name"), [(jax.nn.relu, "relu"), (jnp.sin, "sin")])
def test_errors_cover_a_numerical_activation(function, name, d):
    # The sign hides from the library which function this is, and changes no kernel.
    s = ns.spectrum(ns.MLP(2, lambda u: -function(u), b_std=0.1).ntk, ns.Sphere(d), 40)
    assert s.method == "quadrature" and s.resolved[:3].all()
    assert_honest(s, ns.spectrum(ns.MLP(2, name, b_std=0.1).ntk, ns.Sphere(d), 40).eigenvalues)


@pytest.mark.long
@quietly
def test_errors_cover_a_kink_away_from_zero():
    # λ_0 on a huge sphere tends to K(0), here the squared mean of max(u − 0.3, 0).
    s = ns.spectrum(ns.MLP(1, lambda u: jnp.maximum(u - 0.3, 0), w_std=1).nngp, ns.Sphere(10**6), 0)
    mean, second = mpmath.npdf(0.3) - 0.3 * mpmath.ncdf(-0.3), mpmath.npdf(0.3) ** 2 / 2
    assert_honest(s, np.array([float(mean**2 + second / (10**6 + 1))]))
    assert s.relative_errors[0] < 1e-3


def test_rule_in_the_angle_beats_the_power_law_of_the_plain_one():
    kernel, sphere = ns.TwoLayerReLU().ntk, ns.Sphere(1)
    exact = ns.spectrum(kernel, sphere, 10).eigenvalues

    def error(*method, **nodes):
        return np.abs(ns.spectrum(kernel, sphere, 10, *method, **nodes).estimates - exact).max()

    assert error("gegenbauer", nodes=500) / error("gegenbauer", nodes=1000) == pytest.approx(
        4, rel=0.01
    )
    assert error("quadrature") < 1e-14


def test_unresolved_degrees_draw_one_warning_and_are_not_null():
    kernel = ns.Kernel.from_function(ns.TwoLayerReLU(bias=False).ntk)
    with pytest.warns(ns.SpectrumWarning, match="degrees 3, 5, 7.*built-in") as caught:
        s = ns.spectrum(kernel, ns.Sphere(2), 8)
    assert len(caught) == 1 and caught[0].filename == __file__
    assert not s.null.any() and np.isnan(ns.steps_to_learn(s, 1.0)[3])
    with pytest.raises(ValueError, match="unresolved"):
        s.decay_exponent(range(2, 9))


def test_tanh_has_null_degrees_by_parity():
    s = ns.spectrum(ns.MLP(2, "tanh").ntk, ns.Sphere(2), 7)
    assert s.null.tolist() == [True, False] * 4 and np.abs(s.estimates[::2]).max() < 1e-14


def test_negative_degrees_are_named():
    with pytest.warns(ns.SpectrumWarning, match="not positive definite.*degree 1$"):
        s = ns.spectrum(ns.Kernel.from_function(lambda t: 1 - t), ns.Sphere(2), 1)
    np.testing.assert_allclose(s.eigenvalues, [1, -1 / 3])


def test_float64_setting_changes_nothing():
    kernel = ns.Kernel.from_function(lambda t: jnp.exp(t))
    default = ns.spectrum(kernel, ns.Sphere(2), 6).eigenvalues
    with jax.enable_x64(True):
        np.testing.assert_array_equal(ns.spectrum(kernel, ns.Sphere(2), 6).eigenvalues, default)


def test_new_scales_compile_nothing(caplog):
    ns.spectrum(ns.MLP(3, w_std=1.1, b_std=0.2).ntk, ns.Sphere(2), 20, "quadrature")
    with jax.log_compiles(True):
        for method in ("auto", "quadrature"):
            ns.spectrum(ns.MLP(3, w_std=1.7, b_std=0.0).ntk, ns.Sphere(2), 20, method)
        assert "Compiling" not in caplog.text
        ns.MLP(17).ntk(0.0)
        assert "Compiling" in caplog.text


@pytest.mark.optimised
@pytest.mark.parametrize("domain", [long(ns.Sphere(1)), ns.Sphere(9), long(ns.Hypercube(6))])
@pytest.mark.parametrize("activation", ["relu", long("tanh")])
def test_projection_has_the_right_values_and_gradients(domain, activation):
    def traced(scales):
        return ns.project(ns.MLP(2, activation, *scales).ntk, domain, 5)

    def exact(scales):
        return ns.spectrum(ns.MLP(2, activation, *scales).ntk, domain, 5).eigenvalues

    at = np.array([1.2, 0.3])
    differences = [(exact(at + h) - exact(at - h)) / 2e-5 for h in 1e-5 * np.eye(2)]
    with jax.enable_x64(True):
        slopes = jax.jit(jax.jacrev(traced))(at)
    np.testing.assert_allclose(np.asarray(slopes).T, differences, rtol=1e-5, atol=1e-7)


def test_projection_under_vmap_in_float32():
    def third(gamma):
        return ns.project(ns.Kernel.from_function(lambda t: jnp.exp(gamma * t)), ns.Sphere(1), 3)[3]

    values, slopes = jax.jit(jax.vmap(jax.value_and_grad(third)))(jnp.array([1.0, 2.0]))
    assert values.dtype == jnp.float32
    np.testing.assert_allclose(values, [float(mpmath.besseli(3, g)) for g in (1, 2)], rtol=1e-4)
    np.testing.assert_allclose(
        slopes, [float(mpmath.besseli(3, g, derivative=1)) for g in (1, 2)], rtol=1e-4
    )


@pytest.mark.long
def test_gradients_at_the_ends():
    # Without bias, both ends are homogeneous of degree 6 in w_std.
    slopes = jax.jacrev(lambda w: ns.MLP(2, w_std=w).ntk([-1.0, 1.0]))(1.0)
    np.testing.assert_allclose(slopes, 6 * ns.MLP(2, w_std=1).ntk([-1, 1]), rtol=1e-5)
    with pytest.raises(TypeError, match="use project"):
        jax.grad(lambda w: ns.spectrum(ns.MLP(2, w_std=w).ntk, ns.Sphere(1), 3).trace)(1.0)
