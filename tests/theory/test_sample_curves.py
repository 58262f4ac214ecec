"""Learning curves from a sample, against regressions that are solved one by one."""

import numpy as np
import pytest
from matplotlib.figure import Figure
from sklearn.datasets import load_digits

import ntkspec as ns

KERNEL = ns.MLP(2, b_std=0.1).ntk


def simulated(gram, y, n, repeats, ridge=0.0):
    rng, errors = np.random.default_rng(1), []
    for _ in range(repeats):
        seen, rest = np.split(rng.permutation(len(y)), [n])
        alpha = np.linalg.lstsq(gram[np.ix_(seen, seen)] + ridge * np.eye(n), y[seen])[0]
        errors.append(((gram[np.ix_(rest, seen)] @ alpha - y[rest]) ** 2).sum() / len(rest))
    return np.mean(errors)


@pytest.mark.long
@pytest.mark.parametrize("ridge", [0.0, 0.5])
def test_half_of_the_digits_foretell_regressions_on_the_other_half(ridge):
    images, labels = load_digits(return_X_y=True)
    order = np.random.default_rng(0).permutation(len(labels))
    x = images[order] / np.linalg.norm(images[order], axis=1, keepdims=True)
    y = np.eye(10)[labels[order]]
    sizes, gram = [300, 10, 100, 30], KERNEL.gram(x[900:])
    curve = ns.learning_curve(ns.sample_spectrum(KERNEL, x[:900]), y[:900], sizes, ridge)
    others = np.array([simulated(gram, y[900:], n, 30, ridge) for n in sizes])
    np.testing.assert_allclose(curve.test_mse, others, rtol=0.15)
    # Each half has that error, so their difference has √2 times it.
    assert (np.abs(curve.test_mse - others) < 3 * 2**0.5 * curve.errors).all()
    assert (curve.errors < 0.1 * curve.test_mse).all()


def test_a_singular_kernel_gives_the_least_norm_fit():
    x = np.random.default_rng(0).normal(size=(400, 20))
    y = x.sum(axis=1) / 20**0.5
    curve = ns.learning_curve(ns.sample_spectrum(x @ x.T), y, [5, 10, 30])
    others = [simulated(x @ x.T, y, n, 200) for n in (5, 10)]
    assert (np.abs(curve.test_mse[:2] - others) < 2 * curve.errors[:2]).all()
    assert curve.test_mse[-1] < 1e-12


def test_float32s_noise_is_not_interpolated():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(80, 6))
    y = x.sum(axis=1) + 0.3 * rng.normal(size=80)
    double, single = (
        ns.learning_curve(ns.sample_spectrum((x @ x.T).astype(dtype)), y, [12, 30, 60]).test_mse
        for dtype in ("float64", "float32")
    )
    np.testing.assert_allclose(single, double, rtol=1e-2)


def test_a_network_with_several_outputs_takes_labels():
    x, labels = ns.Sphere(3).sample(60), np.arange(60) % 3
    s = ns.sample_spectrum(({"w": np.ones((4, 3))}, lambda p, x: x @ p["w"]), x)
    by_columns = ns.learning_curve(ns.sample_spectrum(x @ x.T), np.eye(3)[labels], [2, 20], 0.1)
    np.testing.assert_allclose(
        ns.learning_curve(s, labels, [2, 20], 0.1).test_mse, by_columns.test_mse
    )


def test_it_extrapolates_with_a_warning_and_a_wider_bar():
    x = ns.Sphere(3).sample(1200)
    y = np.abs(x[:, 0])
    with pytest.warns(ns.SpectrumWarning, match="up to n = 270. From n = 600 it is extrapolated"):
        curve = ns.learning_curve(ns.sample_spectrum(KERNEL, x[:300]), y[:300], [200, 600])
    assert abs(curve.test_mse[1] - simulated(KERNEL.gram(x), y, 600, 5)) < 2 * curve.errors[1]
    assert np.diff(curve.errors / curve.test_mse) > 0 > np.diff(curve.test_mse)
    assert (
        "error" in repr(curve) and ns.plot.learning_curve(curve, ax=Figure().subplots()).containers
    )


@pytest.mark.parametrize(
    ("sample", "curve", "words"),
    [
        ({"top": 3}, {}, "leave out top"),
        ({"weights": np.arange(20)}, {}, "leave out weights"),
        ({}, {"noise": 0.1}, "own noise"),
    ],
)
def test_what_a_sample_cannot_give(sample, curve, words):
    x = ns.Sphere(2).sample(20)
    with pytest.raises(ValueError, match=words):
        ns.learning_curve(ns.sample_spectrum(KERNEL, x, **sample), x[:, 0], [5], **curve)
