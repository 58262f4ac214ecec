import numpy as np
import optax
import pytest
from sklearn.datasets import load_digits

import ntkspec as ns

CIRCLE = ns.Sphere(1)
BIASED = ns.spectrum(ns.TwoLayerReLU().ntk, CIRCLE, 12)
PLAIN = ns.spectrum(ns.TwoLayerReLU(bias=False).ntk, CIRCLE, 12)


@pytest.mark.parametrize("rate", [0.3, 1 / BIASED.eigenvalues[1], 11.0])
def test_predictions_equal_the_recurrence(rate):
    t = np.arange(40_000)
    exact = np.cumprod(np.where(t[:, None] > 0, 1 - rate * BIASED.eigenvalues, 1), axis=0)
    np.testing.assert_allclose(ns.predict_residual(BIASED, rate, t), exact, rtol=0, atol=1e-11)
    np.testing.assert_allclose(
        ns.early_stopping_filter(BIASED, rate, t), 1 - exact, rtol=0, atol=1e-11
    )
    np.testing.assert_array_equal(
        ns.steps_to_learn(BIASED, rate), (np.abs(exact) <= 0.05).argmax(axis=0)
    )


def test_flow_and_summed_loss():
    np.testing.assert_allclose(
        ns.predict_residual(BIASED, 50, 0.5, flow=True), np.exp(-25 * BIASED.eigenvalues)
    )
    np.testing.assert_allclose(
        ns.steps_to_learn(BIASED, 50, flow=True), np.log(20) / 50 / BIASED.eigenvalues
    )
    summed = ns.steps_to_learn(BIASED, 0.01, reduction="sum", n=100)
    np.testing.assert_array_equal(summed, ns.steps_to_learn(BIASED, 1))
    assert ns.max_learning_rate(BIASED, reduction="sum", n=10) == pytest.approx(
        0.2 / BIASED.eigenvalues[0]
    )


def test_tiny_rates_keep_their_digits():
    rate = 1e-40 / BIASED.eigenvalues[2]
    assert ns.steps_to_learn(BIASED, rate)[2] == pytest.approx(np.log(20) * 1e40, rel=1e-12)
    assert ns.early_stopping_filter(BIASED, rate, 3)[2] == pytest.approx(3e-40, rel=1e-12, abs=0)
    deep = ns.spectrum(ns.TwoLayerReLU().ntk, ns.Sphere(783), 400)
    assert ns.steps_to_learn(deep, 1.0)[400] == np.inf


@pytest.mark.parametrize("rate", [20, ns.max_learning_rate(BIASED)])
def test_unstable_rates_are_refused(rate):
    with pytest.raises(ValueError, match="degree 0 needs less than 11.39"):
        ns.steps_to_learn(BIASED, rate)


def test_n_is_refused_without_a_summed_loss():
    with pytest.raises(ValueError, match="n applies only to reduction='sum'"):
        ns.max_learning_rate(BIASED, n=61)


def test_a_null_target_is_infinite_and_named():
    x, _ = CIRCLE.grid(256)
    sample, y = ns.sample_spectrum(ns.TwoLayerReLU(bias=False).ntk, x), CIRCLE.harmonic(3, x)
    assert ns.steps_to_learn(PLAIN, 1)[3] == np.inf
    assert np.isinf(ns.steps_to_learn(sample, 1)[sample.degrees == 3]).all()
    for spectrum, target in [(PLAIN, {3: 1}), (sample, y)]:
        with pytest.warns(ns.SpectrumWarning, match="at degree 3:"):
            assert ns.generalization_bound(spectrum, target, 256) == np.inf
        with pytest.warns(ns.SpectrumWarning, match="never learnt"):
            assert ns.predict_loss(spectrum, target, 1, 10**6) == pytest.approx(0.5)
    even = CIRCLE.harmonic(4, x).astype(np.float32)
    assert ns.generalization_bound(sample, even) == pytest.approx(
        ns.generalization_bound(PLAIN, {4: 1}, 256), rel=0.01
    )


def test_loss_and_bound_equal_linear_algebra():
    x, y = ns.Sphere(3).sample(40), np.random.default_rng(0).normal(size=40)
    kernel = ns.MLP(2).ntk
    gram, s = kernel.gram(x), ns.sample_spectrum(kernel, x)
    assert ns.generalization_bound(s, y) == pytest.approx(
        np.sqrt(2 * y @ np.linalg.solve(gram, y) / 40)
    )
    left = np.linalg.matrix_power(np.eye(40) - 0.02 * gram, 25) @ y
    assert ns.predict_loss(s, y, 0.02, 25, reduction="sum") == pytest.approx(left @ left / 2)
    bounds = ns.predict_loss(ns.sample_spectrum(kernel, x, top=5), y, 0.8, [0, 25])
    assert bounds[0] == pytest.approx(y @ y / 80) and bounds[0] > bounds[1] > left @ left / 80


@pytest.mark.long
def test_loss_on_digits_follows_the_prediction():
    images, labels = load_digits(return_X_y=True)
    x = images[:500] - images.mean(axis=0)
    x, y = x / np.linalg.norm(x, axis=1, keepdims=True), np.where(labels[:500] % 2, 1.0, -1.0)
    net = ns.TwoLayerReLU(w_std=10)
    s = ns.sample_spectrum(net.ntk, x)
    rate = ns.max_learning_rate(s) / 2
    run = ns.train(net, x, y, width=8192, optimizer=optax.sgd(rate), steps=2000, tolerance=0.1**0.5)
    assert run.converged
    np.testing.assert_allclose(
        run.losses, ns.predict_loss(s, y, rate, range(run.steps + 1)), rtol=0.05
    )
