"""`Monitor`: its records, files and plots."""

import pickle

import numpy as np
import pytest
from matplotlib.figure import Figure
from waves import SCATTERED, cells

import ntkspec as ns

RNG = np.random.default_rng(0)


def decaying():
    x = np.arange(32) / 32
    parts = np.array([np.sin(2 * np.pi * k * x) for k in (1, 4, 9)])
    monitor = ns.Monitor(ns.Torus(1), x, parts.sum(axis=0))
    for step in range(0, 60, 2):
        monitor.record(step, (1 - np.array([0.5, 0.9, 0.999]) ** step) @ parts)
    return monitor, parts


def test_steps_to_a_tolerance():
    monitor, parts = decaying()
    np.testing.assert_array_equal(monitor.steps_to_learn()[[0, 1, 4, 9]], [np.nan, 6, 30, np.nan])
    np.testing.assert_allclose(monitor.left[:, 4], 0.9**monitor.steps)
    assert [row[0] for row in monitor.table().rows] == [1, 4, 9] and "first at 5%" in repr(monitor)
    monitor.record(41, parts[0])  # Degree 4 is lost for a moment.
    np.testing.assert_array_equal(monitor.steps_to_learn(stay=True)[[1, 4]], [6, 42])
    assert monitor.steps_to_learn()[4] == 30


@pytest.mark.parametrize(
    ("step", "outputs", "words"),
    [
        (60, np.zeros(31), r"shape \(31,\).*\(32,\)"),
        (60, np.zeros((32, 2)), "shape"),
        (60, np.r_[np.zeros(31), np.nan], "row 31"),
        (60, np.full(32, 1e200), "diverged"),
        (-1, np.zeros(32), "step"),
    ],
)
def test_a_bad_record_leaves_the_others(step, outputs, words):
    monitor, _ = decaying()
    before = monitor.power
    with pytest.raises(ValueError, match=words):
        monitor.record(step, outputs)
    np.testing.assert_array_equal(monitor.power, before)
    assert len(monitor.steps) == len(monitor.remainder) == 30


def test_bad_arguments():
    x, y = cells(4, 5), np.zeros((20, 3))
    for call, error, words in [
        (lambda: ns.Box(4), ValueError, "limit of 3"),
        (lambda: ns.Monitor(2, x, y), TypeError, "Box"),
        (lambda: ns.Monitor(ns.Box(3), x, y), ValueError, r"needs \(points, 3\)"),
        (lambda: ns.Monitor(ns.Box(2), x, y.T), ValueError, r"y has shape \(3, 20\)"),
        (lambda: ns.Monitor(ns.Box(2), x, y).record(0, y.T), ValueError, r"\(3, 20\).*\(20, 3\)"),
        (lambda: ns.Monitor(ns.Sphere(2), ns.Sphere(1).sample(20), y), ValueError, r"Sphere\(1\)"),
        (lambda: ns.Monitor(ns.Hypercube(2), x, y), ValueError, "not on Hypercube"),
        (lambda: ns.plot.monitor(ns.Monitor(ns.Box(2), x, y)), ValueError, "no records"),
    ]:
        with pytest.raises(error, match=words):
            call()


def test_it_keeps_no_array_of_the_users_and_no_outputs():
    x, y = cells(64, 64).astype(float), RNG.normal(size=4096)
    monitor, outputs = ns.Monitor(ns.Box(2), x, y), y.copy()
    empty = len(pickle.dumps(monitor))
    x[:], y[:] = 0, 0
    for step in range(20):
        monitor.record(step, outputs)
    assert not monitor.power.any() and len(pickle.dumps(monitor)) - empty < y.nbytes / 2


@pytest.mark.parametrize(
    "case", [(ns.Box(2), cells(5, 6).reshape(5, 6, 2)), *(c[:2] for c in SCATTERED[::3])]
)
def test_a_loaded_monitor_goes_on(case, tmp_path):
    y, *outputs = RNG.normal(size=(3, *case[1].shape[:-1], 2))
    monitor = ns.Monitor(*case, y)
    for step, own in enumerate(outputs):
        ns.save(monitor, tmp_path / "monitor.npz")
        back = ns.load(tmp_path / "monitor.npz")
        for each in (monitor, back):
            each.record(step, own)
        assert repr(back) == repr(monitor) and back.domain == case[0]
        np.testing.assert_allclose(back.power, monitor.power, rtol=1e-10)
        np.testing.assert_allclose(back.remainder, monitor.remainder, rtol=1e-10)


@pytest.mark.parametrize(("domain", "x", "wave"), SCATTERED, ids=[repr(c[0]) for c in SCATTERED])
def test_a_pickled_monitor_goes_on(domain, x, wave):
    monitor = ns.Monitor(domain, x, wave(x))
    back = pickle.loads(pickle.dumps(monitor))
    back.record(0, wave(x) / 2)
    np.testing.assert_allclose(back.power[0], monitor.target_power / 4, rtol=0, atol=1e-12)


def test_a_forecast_is_recorded_as_the_spectrum_predicts():
    circle, kernel = ns.Sphere(1), ns.TwoLayerReLU().ntk
    x, _ = circle.grid(256)
    y = circle.harmonic(2, x) + circle.harmonic(5, x)
    f = ns.forecast(kernel, x, y, learning_rate=5.0, steps=300, test=(x, y))
    monitor = ns.Monitor(circle, x, y)
    for step in f.steps:
        monitor.record(step, f.predict(step))
    theory = ns.predict_residual(ns.spectrum(kernel, circle, 5), 5.0, f.steps)
    np.testing.assert_allclose(monitor.left[:, [2, 5]], theory[:, [2, 5]], rtol=0, atol=1e-3)


def test_plots():
    (monitor, _), (left, right) = decaying(), Figure().subplots(1, 2)
    (mesh,) = ns.plot.monitor(monitor, ax=left, label="$x$").collections
    np.testing.assert_allclose(mesh.get_array()[4], 0.9**monitor.steps)
    assert mesh.get_array().mask[2].all() and left.get_title() == r"\$x\$"
    for label in ("network", "forecast"):
        ns.plot.monitor(monitor, kind="curves", ax=right, label=label)
    styles = [(line.get_label(), line.get_linestyle()) for line in right.lines]
    assert styles[1::3] == [("k = 4, network", "-"), ("k = 4, forecast", "--")]
    np.testing.assert_allclose(right.lines[1].get_ydata(), 0.9**monitor.steps)
    left.figure.canvas.draw()


def _map():
    polar, around = (cells(9, 16) * np.pi / 8).T
    across = np.sin(polar)
    return np.column_stack([across * np.cos(around), across * np.sin(around), np.cos(polar)])


@pytest.mark.parametrize(
    ("domain", "x", "weights"),
    [
        (ns.Box(2), cells(6, 8), np.arange(48) % 5),
        (ns.Torus(1), np.linspace(0, 1, 33), np.arange(33) % 7 > 0),
        (ns.Sphere(2), ns.Sphere(2).sample(200), np.arange(200) % 5),
        (ns.Sphere(2), _map(), np.sqrt(1 - _map()[:, 2] ** 2)),
    ],
)
def test_targets_of_weight_zero_may_be_nan(domain, x, weights, tmp_path):
    y, outputs = RNG.normal(size=(2, len(x), 2))
    holed = np.where(weights[:, None] > 0, y, np.nan)
    ns.save(ns.Monitor(domain, x, holed, weights=weights), tmp_path / "monitor.npz")
    for monitor in (
        ns.Monitor(domain, x, holed, weights=weights),
        ns.load(tmp_path / "monitor.npz"),
    ):
        monitor.record(0, outputs)
        monitor.record(1, outputs + 100 * np.isnan(holed))
        np.testing.assert_array_equal(*monitor.power)
        squares = ((y - outputs) ** 2).sum(axis=1)
        assert monitor.latest()["loss"] == pytest.approx(np.average(squares, None, weights) / 2)
    holed[weights.argmax()] = np.nan
    with pytest.raises(ValueError, match=f"NaN or inf in row {weights.argmax()}"):
        ns.Monitor(domain, x, holed, weights=weights)
