"""A forecast is right, or says why it may not be."""

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from forecasts import KERNEL, SPHERE, TEST, X_TEST, Y_TEST, X, Y
from models import linear
from reference import descend
from scipy import stats

import ntkspec as ns

GRAM, CROSS = KERNEL.gram(X), KERNEL.gram(X_TEST, X)


@pytest.mark.parametrize("offset", [0, 50])
def test_an_easy_part_of_the_target_hides_no_nonlinearity(offset):
    """The bias learns the offset at once. The real network overshoots the rest by w², or 30%."""
    x = np.array([1.0, -1.0])
    network = (np.zeros(2), lambda p, x: p[0] + 0.1 * x * (p[1] + 0.3 * p[1] ** 2))
    y, settings = offset + 0.1 * x, {"steps": 300}
    with pytest.warns(ns.TrainingWarning, match=r"distrust this forecast from step \d\d\b"):
        f = ns.forecast(network, x, y, learning_rate=1.0, **settings)
    run = ns.train(network, x, y, optimizer=optax.sgd(1.0), **settings)
    assert f.losses[-1] > 2 * run.losses[-1] and (f.nonlinearity.max() < 0.1) == bool(offset)


def after_steps(optimizer, steps=20):
    start = {"w": jnp.array([1.0, -2.0, 3.0])}
    return descend(lambda p: jnp.mean((linear(p, X) - Y) ** 2) / 2, start, optimizer, steps)


def forecast_of(optimizer, **settings):
    (params, state), _ = after_steps(optimizer)
    return ns.forecast(
        (params, linear), X, Y, optimizer=optimizer, adam_state=state, steps=9, **settings
    )


@pytest.mark.parametrize(
    "optimizer",
    [optax.adam(0.01, b1=0.5, b2=0.9, eps=0.01), optax.adamax(0.01), optax.amsgrad(0.01)],
)
def test_the_optimisers_own_settings_are_found(optimizer):
    """The forecast's momentum starts from rest, which does not show if there is none."""
    found, real = forecast_of(optimizer, momentum=0), after_steps(optimizer, 30)[1][20:]
    assert found.learning_rate == pytest.approx(0.01, rel=1e-4)
    assert found.losses[0] - found.losses[-1] == pytest.approx(float(real[0] - real[-1]), rel=0.2)


def test_a_state_that_has_seen_clipped_gradients_is_named():
    assert forecast_of(optax.chain(optax.clip_by_global_norm(99), optax.adamw(0.01))).losses[-1] > 0
    with pytest.warns(ns.TrainingWarning, match="clipped"):
        forecast_of(optax.chain(optax.clip_by_global_norm(0.1), optax.adam(0.01)))


def test_adam_on_complex_leaves():
    """With one point, each weight's gradient is the residual times its own input."""
    z, y = np.array([[1 + 2j, 0.5j]]), np.array([3 - 1j])
    nu, start = np.array([40.0, 3.0]), np.zeros(2, complex)
    state = optax.ScaleByAdamState(count=np.int32(10**6), mu=100 + start, nu=nu + 0j)
    network = (start, lambda w, x: (x[:, :2] + 1j * x[:, 2:]) @ w)
    adam = {"optimizer": optax.adam(0.1), "adam_state": (state, optax.EmptyState())}
    f = ns.forecast(network, np.c_[z.real, z.imag], y, momentum=0, steps=5, **adam)
    eigenvalue = (abs(z[0]) ** 2 / (np.sqrt(nu) + 1e-8)).sum()
    np.testing.assert_allclose(f.losses, 5 * (1 - 0.1 * eigenvalue) ** (2 * f.steps), rtol=1e-3)


@pytest.mark.parametrize(
    ("call", "kernel", "changes", "message"),
    [
        (ns.forecast, KERNEL, {"get": "nngp"}, "get='nngp' chooses"),
        (ns.forecast, ns.MLP(2).nngp, {"get": "ntk"}, "get='ntk' chooses"),
        (ns.forecast, KERNEL, {"get": "junk"}, "get='junk' is unknown"),
        (ns.forecast, ns.MLP(1), {"width": 4, "get": "nngp"}, "a finite network"),
        (ns.forecast, GRAM, {"width": 8}, "width applies"),
        (ns.forecast, GRAM, {"optimizer": optax.adam(1)}, "need a finite network"),
        (ns.sample_spectrum, GRAM, {"get": "nngp"}, "does not apply to matrix"),
        (ns.sample_spectrum, GRAM, {"trainable": True}, "trainable applies"),
        (ns.sample_spectrum, lambda a, b: a @ b.T, {"get": "junk"}, "unknown"),
        (ns.log_evidence, ns.MLP(2).nngp, {"get": "ntk"}, "chooses"),
        (ns.log_evidence, nn.Dense(1), {"get": "nngp"}, "a finite network"),
    ],
)
def test_an_argument_that_does_not_apply_is_refused(call, kernel, changes, message):
    rest = {ns.forecast: {"y": Y, "steps": 3}, ns.log_evidence: {"y": Y}}.get(call, {})
    with pytest.raises(ValueError, match=message):
        call(kernel, None if kernel is GRAM else X, **rest, **changes)


def test_an_argument_without_effect_is_refused():
    with pytest.raises(ValueError, match="negative_slope applies"):
        ns.MLP(2, negative_slope=0.2)
    with pytest.raises(ValueError, match="dtype applies"):
        ns.forecast(KERNEL, X, Y, steps=3, dtype="float32")
    with pytest.raises(ValueError, match="test_every applies"):
        ns.train(({"w": np.ones(3)}, linear), X, Y, optimizer=optax.sgd(0.1), steps=1, test_every=1)


def test_an_argument_that_says_what_is_so_is_accepted():
    nngp = ns.MLP(2).nngp
    told = ns.sample_spectrum(nngp, X, get="nngp", dtype="float64")
    np.testing.assert_array_equal(told.estimates, ns.sample_spectrum(nngp, X).estimates)
    assert ns.sample_spectrum(GRAM, get="ntk").name == "matrix"


def test_only_a_run_is_loaded_with_a_network(tmp_path):
    ns.save(ns.sample_spectrum(GRAM), tmp_path / "s.npz")
    with pytest.raises(ValueError, match="network applies to a Run"):
        ns.load(tmp_path / "s.npz", network=ns.MLP(2))


@pytest.mark.usefixtures("broadcasting")
def test_a_call_that_takes_a_kernel_takes_a_model():
    model = nn.Dense(1)
    density = stats.multivariate_normal(cov=X @ X.T + 1 + 0.1 * np.eye(61)).logpdf(Y)
    assert ns.log_evidence(model, X, Y, 0.1).total == pytest.approx(density, rel=1e-12)
    np.testing.assert_allclose(ns.spectrum(model, SPHERE, 1).eigenvalues, [1, 1 / 3], rtol=1e-12)
    for call in (ns.asymptotics, lambda *given: ns.project(*given, 1)):
        with pytest.raises(TypeError, match="use spectrum"):
            call(model, SPHERE)


def test_a_rate_for_rescaled_weights_says_so():
    weights, network = np.full(61, 10_000 / 61), ({"w": np.ones(3)}, linear)
    f = ns.forecast(network, X, Y, weights=weights, steps=5)
    s = ns.sample_spectrum(GRAM, weights=weights)
    words = r"divided by 1e\+04.*ns\.Term"
    for result in (f, s):
        assert "divided by 1e+04" in repr(result) and "ns.Term" in repr(result)
    for call in (lambda: f.at(99.0), lambda: ns.predict_residual(s, 99.0, 1)):
        with pytest.raises(ValueError, match=f"diverges.*{words}"):
            call()
    for documented in (ns.forecast, ns.train, ns.max_learning_rate, ns.Forecast.max_learning_rate):
        assert "Term" in documented.__doc__
    own = ns.forecast(network[0], ns.Term(linear, X, Y, weight=61 * weights), steps=5)
    assert own.max_learning_rate == pytest.approx(f.max_learning_rate / 10_000)
    assert "divided" not in repr(own) + repr(
        ns.forecast(network, X, Y, weights=weights / 1e4, steps=5)
    )


@pytest.mark.parametrize(
    ("kernel", "target"), [(1e-210, 1), (1e210, 1), (1, 1e-140), (1e-100, 1e100)]
)
def test_a_forecast_at_any_scale(kernel, target):
    f, scaled = (
        ns.forecast(k * GRAM, None, t * Y, steps=2000, test=(k * CROSS, t * Y_TEST))
        for k, t in [(1, 1), (kernel, target)]
    )
    assert scaled.best_step == f.best_step > 0
    np.testing.assert_allclose(scaled.losses / target**2, f.losses, rtol=1e-9)
    np.testing.assert_allclose(scaled.test_losses / target**2, f.test_losses, rtol=1e-9)
    assert (scaled.errors / target**2).max() < 10 * f.errors.max()


@pytest.mark.parametrize("size", [1e-200, 1e200])
def test_a_target_whose_squares_do_not_exist_is_refused(size):
    y, network, sample = size * Y, ({"w": np.ones(3)}, linear), ns.sample_spectrum(GRAM)
    for call in (
        lambda: ns.forecast(KERNEL, X, y, steps=9, **TEST),
        lambda: ns.train(network, X, y, optimizer=optax.sgd(0.1), steps=1, center=True),
        lambda: ns.train(
            network,
            X,
            size**0.1 * Y,
            optimizer=optax.sgd(0.1),
            steps=1,
            dtype="float32",
            center=True,
        ),
        lambda: ns.predict_loss(sample, y, 0.1, 1),
        lambda: ns.generalization_bound(sample, y),
        lambda: ns.learning_curve(sample, y, [9]),
        lambda: ns.log_evidence(KERNEL, X, y),
        lambda: ns.decompose(SPHERE, X, y, 2),
        lambda: ns.Monitor(SPHERE, X, y),
    ):
        with pytest.raises(ValueError, match="y has the size.*scale it"):
            call()


def test_float32_without_held_out_points_warns_of_no_rounding():
    single, double = (
        ns.forecast(({"w": np.ones(3)}, linear), X, Y, steps=1000, dtype=dtype, learning_rate=2)
        for dtype in ("float32", "float64")
    )
    assert (np.abs(single.losses - double.losses) <= single.errors + 1e-7 * double.losses).all()
    assert (single.errors < 0.1 * double.losses).all()
