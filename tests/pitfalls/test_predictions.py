"""A prediction stays within what its spectrum and its method support, and reads its arguments."""

import numpy as np
import optax
import pandas as pd
import pytest
from sklearn.datasets import load_digits

import ntkspec as ns

CIRCLE = ns.Sphere(1)
X = CIRCLE.grid(48)[0]
S = ns.spectrum(ns.TwoLayerReLU().ntk, CIRCLE, 47)


@pytest.mark.filterwarnings("ignore:.*is below what method")
def test_a_larger_eigenvalue_may_lie_beyond_the_spectrum():
    kernel = ns.Kernel.from_function(lambda t: 0.1 + 2 * t * t - 1)
    short = ns.spectrum(kernel, CIRCLE, 1)
    features = ns.FourierFeatures(ns.MLP(1, "erf", 0.5, 0.1), [9])
    parity = ns.Kernel.from_function(lambda t: 0.1 + np.cos(np.pi * 2 * (1 - t)))
    for predict in (
        lambda: ns.max_learning_rate(short),
        lambda: ns.steps_to_learn(short, 10.0),
    ):
        with pytest.warns(ns.SpectrumWarning, match="only rates below 4 are sure"):
            predict()
    for s in (ns.spectrum(features.ntk, ns.Torus(1), 3), ns.spectrum(parity, ns.Hypercube(4), 2)):
        with pytest.warns(ns.SpectrumWarning, match="raise max_degree"):
            ns.max_learning_rate(s)
    assert ns.steps_to_learn(short, 3.0)[0] == 9
    assert ns.max_learning_rate(ns.spectrum(kernel, CIRCLE, 2)) == pytest.approx(4)


@pytest.mark.parametrize("domain", [CIRCLE, ns.Hypercube(16)])
def test_a_networks_largest_eigenvalue_is_among_the_first_two(domain):
    kernel = ns.MLP(20).ntk
    short, long = (ns.max_learning_rate(ns.spectrum(kernel, domain, top)) for top in (1, 16))
    assert short == pytest.approx(long)


def test_a_learning_curve_names_the_degrees_that_it_lacks():
    kernel, sphere = ns.MLP(2, b_std=0.1).ntk, ns.Sphere(2)
    with pytest.warns(ns.SpectrumWarning) as caught:
        ns.learning_curve(ns.spectrum(kernel, sphere, 3), {2: 1.0}, [200])
    assert any("trace" in str(warning.message) for warning in caught)


@pytest.mark.parametrize("d", [1, 2])
def test_a_ridgeless_curve_in_low_dimension_is_flagged(d):
    s = ns.spectrum(ns.MLP(2, b_std=0.1).ntk, ns.Sphere(d), 1000)
    with pytest.warns(ns.SpectrumWarning, match="too low"):
        ns.learning_curve(s, {2: 1.0}, [40])
    ns.learning_curve(s, {2: 1.0}, [40], ridge=3.0)


@pytest.mark.parametrize("centred", [False, True])
def test_real_data_is_not_uniform(centred):
    images, labels = load_digits(return_X_y=True)
    x = images - centred * images.mean(axis=0)
    x /= np.linalg.norm(x, axis=1, keepdims=True)
    with pytest.raises(ValueError, match="not uniform.*alignment"):
        ns.decompose(ns.Sphere(63), x, np.where(labels % 2, 1, -1), 3)


def test_a_fit_on_part_of_the_sphere_is_trusted_only_if_it_is_exact():
    sphere = ns.Sphere(2)
    x = sphere.sample(2000)
    cap, most = x[x[:, 0] > 0.3], x[x[:, 0] > -0.7]
    np.testing.assert_allclose(
        ns.decompose(sphere, cap, cap[:, 1], 2).power, [0, 1 / 3, 0], rtol=0, atol=1e-9
    )
    with pytest.raises(ValueError, match="not uniform"):
        ns.decompose(sphere, cap, np.sign(cap[:, 1]), 3)
    with pytest.warns(ns.SpectrumWarning, match="not uniform"):
        ns.decompose(sphere, most, np.sign(most[:, 1]), 3)


@pytest.mark.parametrize("y", [(1 + X[:, 0]) / 2, (1 + X[:, 1]) / 2, X[:, 0] > 0])
def test_values_that_pass_for_powers_draw_a_warning(y):
    with pytest.warns(ns.SpectrumWarning, match="taken as a mean square.*sample_spectrum"):
        taken = ns.predict_loss(S, y, 1.0, 0)
    assert taken == pytest.approx(ns.predict_loss(S, dict(enumerate(y)), 1.0, 0))
    assert ns.predict_loss(S, 1 / np.arange(1, 49), 1.0, 0) > 2


@pytest.mark.parametrize(
    "target",
    [
        [(3, 1.0)],
        np.array([[3, 1.0], [0, 0.0]]),
        pd.Series({3: 1.0}),
        pd.Series([0, 0, 0, 1.0]),
        {3: 1.0}.items(),
        ns.decompose(CIRCLE, X, CIRCLE.harmonic(3, X), 5),
    ],
)
def test_powers_by_degree_in_any_spelling(target):
    left = (1 - S.eigenvalues[3]) ** 200 / 2
    assert ns.predict_loss(S, target, 1.0, 100) == pytest.approx(left)
    curves = [ns.learning_curve(S, t, [9], ridge=9).test_mse for t in (target, {3: 1})]
    np.testing.assert_allclose(*curves)


def test_masked_entries_are_refused():
    y, x = np.ma.masked_greater(X[:, 0], 0.9), np.ma.masked_greater(X, 0.9)
    settings = {"width": 4, "optimizer": optax.sgd(0.1), "steps": 1}
    for call in (
        lambda: ns.train(ns.MLP(1), X, y, **settings),
        lambda: ns.train(ns.TwoLayerReLU(), list(x), X[:, 0], **settings),
        lambda: ns.decompose(CIRCLE, X, y, 2),
        lambda: ns.predict_loss(S, np.ma.masked_equal([0, 1, 9], 9), 1.0, 0),
        lambda: S.decay_exponent(np.ma.masked_equal([2, 4, 9], 9)),
    ):
        with pytest.raises(ValueError, match="masked entries"):
            call()
    assert ns.decompose(CIRCLE, X, np.ma.array(X[:, 0]), 1).power[1] == pytest.approx(0.5)
