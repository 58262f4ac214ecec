import numpy as np
import pytest
from scipy import stats

import ntkspec as ns


@pytest.mark.long
@pytest.mark.parametrize("d", [7, 9])
@pytest.mark.parametrize(("ridge", "noise"), [(0, 0), (0.5, 0.2)])
def test_learning_curve_follows_simulated_regression(d, ridge, noise):
    sphere, kernel, power = ns.Sphere(d), ns.MLP(2, b_std=0.1).ntk, {1: 1.0, 2: 0.5, 3: 0.1}
    rng, sizes = np.random.default_rng(0), [10, 40, 160]

    def simulate(n, seed):
        x = sphere.sample(n + 300, seed)
        y = sum(p**0.5 * sphere.harmonic(k, x) for k, p in power.items())
        y += noise**0.5 * rng.normal(size=len(y))
        gram = kernel.gram(x, x[:n])
        return np.mean(
            (gram[n:] @ np.linalg.solve(gram[:n] + ridge * np.eye(n), y[:n]) - y[n:]) ** 2
        )

    # One regression's error scatters by 40%, so it takes this many to measure the mean to 3%.
    simulated = [np.mean([simulate(n, seed) for seed in range(200)]) for n in sizes]
    curve = ns.learning_curve(
        ns.spectrum(kernel, sphere, 8), power, n=sizes, ridge=ridge, noise=noise
    )
    np.testing.assert_allclose(curve.test_mse, simulated, rtol=0.15)


def test_the_trace_beyond_the_spectrum_acts_as_ridge():
    kernel, sphere = ns.MLP(2).ntk, ns.Sphere(783)
    short, long = (
        ns.learning_curve(ns.spectrum(kernel, sphere, k), [0, 1], [500]) for k in (3, 600)
    )
    np.testing.assert_allclose(short.test_mse, long.test_mse, rtol=1e-5)


def test_evidence_is_the_normal_density():
    x, y = ns.Sphere(3).sample(30), np.random.default_rng(0).normal(size=30)
    kernel = ns.MLP(2, b_std=0.1).nngp
    covariance, evidence = kernel.gram(x) + 0.1 * np.eye(30), ns.log_evidence(kernel, x, y, 0.1)
    assert evidence.total == pytest.approx(
        stats.multivariate_normal(cov=covariance).logpdf(y), rel=1e-12
    )
    assert evidence.occam == pytest.approx(-np.linalg.slogdet(covariance)[1] / 2)
    with pytest.raises(ValueError, match="singular.*noise"):
        ns.log_evidence(kernel, x[[0, 0, 1]], y[:3])


@pytest.mark.long
def test_tuned_features_speed_a_real_network_twentyfold():
    net = ns.TwoLayerReLU()
    tuned = ns.measure_decay(
        ns.tune_features(net, range(1, 33)), ns.Torus(1), range(1, 33), width=4096, n=512
    )
    plain = ns.measure_decay(net, ns.Sphere(1), [31, 32], width=4096)
    assert plain.measured_steps().max() > 20 * tuned.measured_steps().max()


@pytest.mark.long
def test_tuning_on_the_plane_and_out_of_reach():
    band, net = [[1, 0], [0, 1], [2, 1]], ns.MLP(1, b_std=0.1)

    def slowness(features):
        s = ns.spectrum(features.ntk, ns.Torus(2), 2)
        return max(s.eigenvalues) / min(s.eigenvalues[s.degrees.tolist().index(k)] for k in band)

    features = [*band, [2, 2]]
    tuned = ns.tune_features(net, band, frequencies=features, steps=40)
    assert slowness(tuned) < 0.9 * slowness(ns.FourierFeatures(net, features))
    with pytest.raises(ValueError, match="reach degree 3"):
        ns.tune_features(net, [2, 3], frequencies=[2, 4])
