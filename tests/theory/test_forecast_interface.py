"""What a forecast offers, warns of and refuses."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cases import long
from compiling import compilations
from forecasts import KERNEL, SPHERE, TEST, X_TEST, Y_TEST, X, Y, far_from_lazy
from matplotlib.figure import Figure

import ntkspec as ns
from ntkspec.kernels import gram
from ntkspec.tangents import network as network_module


def test_other_rules_cost_nothing_and_say_when_they_are_out_of_reach():
    x, calls = SPHERE.sample(500), []
    y = np.random.default_rng(0).normal(size=500)
    settings = {"learning_rate": 0.5, "steps": 1000, **TEST}
    f = ns.forecast(lambda a, b: calls.append(1) or KERNEL.gram(a, b), x, y, **settings)
    calls.clear()
    other = f.at(learning_rate=0.05, momentum=0.8, nesterov=True)
    with pytest.warns(ns.SpectrumWarning, match=r"from step [\d,]+, the forecast's \d+ products"):
        beyond = f.at(momentum=0.99)
    assert not calls and other.max_learning_rate == pytest.approx(f.max_learning_rate * 1.8 / 2.6)
    for found, rule in [
        (other, {"learning_rate": 0.05, "momentum": 0.8, "nesterov": True}),
        (beyond, {"momentum": 0.99}),
    ]:
        rule = {"learning_rate": 0.5, **rule}
        exact = ns.predict_loss(ns.sample_spectrum(KERNEL, x), y, steps=found.steps, **rule)
        assert (np.abs(found.losses - exact) <= found.errors).all()
    assert (
        other.errors.max() < 1e-3 * other.test_losses[0]
        and beyond.errors.max() > 0.01 * beyond.losses[-1]
    )
    with pytest.raises(ValueError, match=f"needs less than {f.max_learning_rate:.4g}"):
        f.at(learning_rate=1.001 * f.max_learning_rate)


def test_the_stable_rate_does_not_depend_on_the_target():
    circle, kernel = ns.Sphere(1), ns.TwoLayerReLU().ntk
    x, _ = circle.grid(64)
    limit = ns.max_learning_rate(ns.sample_spectrum(kernel, x))
    for y in (circle.harmonic(3, x), np.zeros(64)):
        f = ns.forecast(kernel, x, y, steps=100)
        assert f.max_learning_rate == pytest.approx(limit) == 2 * f.learning_rate
        with pytest.raises(ValueError, match=f"diverges.*{limit:.4g}"):
            ns.forecast(kernel, x, y, steps=100, learning_rate=1.01 * limit)
    assert not f.losses.any() and f.best_step is None and not f.test_losses.size
    assert ns.forecast(np.zeros((3, 3)), None, [1, 1, 1], steps=9).losses == pytest.approx(0.5)


def test_nonlinearity_is_the_distance_from_the_linearisation_and_is_warned_of():
    # f = (w + w²) · x from w = 0. The linearised run has w(t) = 1 − (1 − η)^t, and misses w².
    network, x = ({"w": np.zeros(1)}, lambda p, x: x @ (p["w"] + p["w"] ** 2)), np.ones((2, 1))
    with pytest.warns(ns.TrainingWarning, match="distrust this forecast from step 8:"):
        f = ns.forecast(network, x, [1, 1], learning_rate=0.05, steps=1000)
    np.testing.assert_allclose(f.nonlinearity, (1 - 0.95**f.steps) ** 2, rtol=0, atol=1e-12)
    assert f.steps[f.nonlinearity > 0.1][0] == 8
    assert f.at(steps=7).nonlinearity.max() < 0.1
    for held_out, words in [(0.1, "2, comes earlier, and holds"), (0.9, "45, is only a guide")]:
        with pytest.warns(ns.TrainingWarning, match=f"The best step, {words}"):
            ns.forecast(network, x, [1, 1], learning_rate=0.05, steps=99, test=(x, [held_out] * 2))


@pytest.mark.optimised  # Unoptimised code draws weights that differ from earlier tests' in a bit.
@pytest.mark.parametrize("network", [KERNEL, long(ns.MLP(2))], ids=["kernel", "network"])
def test_devices_and_blocks_change_nothing(network, cpus, monkeypatch, act_as):
    settings = {"steps": 200, "learning_rate": 0.2, **TEST} | (
        {} if network is KERNEL else {"width": 32}
    )
    with far_from_lazy():
        alone = ns.forecast(network, X, Y, **settings)
        monkeypatch.setattr(network_module, "ACTIVATIONS_AT_ONCE", 2000)
        act_as("gpu")
        for devices in (None, cpus):
            split = ns.forecast(network, X, Y, devices=devices, **settings)
            assert (np.abs(split.test_losses - alone.test_losses) <= alone.errors).all()
            np.testing.assert_allclose(split.nonlinearity, alone.nonlinearity, rtol=0, atol=1e-4)


def test_it_prints_plots_saves_and_compiles_once(tmp_path, capsys):
    def call():
        return ns.forecast(
            ns.MLP(1),
            X,
            1e-3 * Y,
            width=300,
            steps=400,
            test=(X_TEST, 1e-3 * Y_TEST),
            progress=True,
        )

    f = call()
    with compilations() as seen:
        call()
    assert not seen and "products" in capsys.readouterr().err
    assert f"lowest at step {f.best_step}" in repr(f) and "<table" in f._repr_html_()
    ax = ns.plot.forecast(f, ax=Figure().subplots(), label="$a_b$")
    np.testing.assert_array_equal(ax.lines[1].get_xydata().T, [f.steps, f.test_losses])
    assert ax.lines[2].get_xdata() == [f.best_step] and ax.lines[0].get_label() == r"\$a_b\$"

    ns.save(f, tmp_path / "f.npz")
    back, pickled = ns.load(tmp_path / "f.npz"), pickle.loads(pickle.dumps(f))
    for copy in (back, pickled):
        assert repr(copy) == repr(f)
        np.testing.assert_array_equal(copy.nonlinearity, f.nonlinearity)
        np.testing.assert_allclose(copy.predict(77), f.predict(77), rtol=0, atol=1e-15)
        np.testing.assert_allclose(copy.at(0.1).test_losses, f.at(0.1).test_losses, rtol=1e-12)
    assert np.isnan(back.at(0.1).nonlinearity).all() and f.nonlinearity[-1] > 0


@pytest.mark.parametrize(
    ("changes", "error", "words"),
    [
        ({"loss": "cross_entropy"}, ValueError, "squared"),
        ({"loss": "mse"}, ValueError, "½ mean"),
        ({"momentum": 1.0}, ValueError, "less than 1"),
        ({"steps": -1}, ValueError, "at least 0"),
        ({"center": False}, ValueError, "finite network"),
        (
            {"test": (X_TEST[:, :2], Y_TEST)},
            ValueError,
            r"held-out x has rows of shape \(2,\).*\(3,\)",
        ),
        ({"test": (X_TEST, Y)}, ValueError, r"held-out y has shape \(61,\)"),
        ({"test": X_TEST}, TypeError, "pair"),
        ({"y": np.where(np.arange(61) == 5, np.nan, Y)}, ValueError, "row 5"),
        ({"network": lambda a, b: -a @ b.T}, ValueError, "not positive definite"),
        ({"network": KERNEL.gram(X), "x": None, **TEST}, ValueError, r"rows of shape \(61,\)"),
        ({"network": ns.MLP(1)}, ValueError, "needs a width"),
        (
            {"network": ({"w": np.zeros(3)}, lambda p, x: x @ jnp.sqrt(p["w"]))},
            ValueError,
            "gradient.*not finite",
        ),
    ],
)
def test_bad_input(changes, error, words):
    with pytest.raises(error, match=words):
        ns.forecast(**{"network": KERNEL, "x": X, "y": Y, "steps": 10, **changes})


def test_no_held_out_points_and_no_steps():
    f = ns.forecast(KERNEL, X.tolist(), Y[:, None], steps=0, test=([], []))
    assert f.steps.tolist() == [0] and f.losses == pytest.approx(np.mean(Y**2) / 2)
    with pytest.raises(ValueError, match="pass test="):
        f.predict(0)


def test_what_a_kernel_cannot_do_is_warned_of(monkeypatch):
    with pytest.warns(ns.SpectrumWarning, match=r"labels of 4 classes.*np.eye\(4\)\[y\]"):
        ns.forecast(KERNEL, X, np.arange(61) % 4, steps=5)
    with pytest.warns(ns.SpectrumWarning, match="rounding may be over 10% of the loss"):
        ns.forecast(np.float32(X @ X.T), None, Y, steps=10**8)
    monkeypatch.setattr(gram, "MOST_BYTES_KEPT", 0)
    with pytest.warns(ns.SpectrumWarning, match="devices is not used.*too large"):
        ns.forecast(KERNEL, X, Y, steps=5, devices=jax.devices())
