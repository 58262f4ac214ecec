"""Forecasts under schedules, weight decay and minibatches, against runs of linear models."""

import pickle

import numpy as np
import optax
import pytest

import ntkspec as ns
from ntkspec.forecasting import features

RNG = np.random.default_rng(0)
POINTS, STEPS = 96, 400
X, HELD_OUT = np.split(RNG.normal(size=(300, 24)) / np.sqrt(np.arange(1, 25)), [POINTS])
TRUE, START = RNG.normal(size=(2, 24, 2))
Y, Y_HELD_OUT = X @ TRUE + 0.5 * RNG.normal(size=(POINTS, 2)), HELD_OUT @ TRUE
MODEL = START, lambda w, x: x @ w
DATA = {"x": X, "y": Y, "test": (HELD_OUT, Y_HELD_OUT), "steps": STEPS}
WARM_UP = optax.warmup_cosine_decay_schedule(0, 0.5, 20, STEPS)


def loss(w, x, y):
    return ((x @ w - y) ** 2).sum(axis=-1).mean(axis=-1) / 2


def shuffled_runs(
    rates, steps, batch_size, momentum=0.0, nesterov=False, weight_decay=0.0, runs=1000
):
    """Each run's training and held-out losses at those steps, (2, steps, runs)."""
    rng, w = np.random.default_rng(1), np.tile(START, (runs, 1, 1))
    velocity, left, losses = 0 * w, np.zeros((runs, 0), int), []
    for step, rate in enumerate([*rates, 0]):
        if step in steps:
            losses.append([loss(w, X, Y), loss(w, HELD_OUT, Y_HELD_OUT)])
        left = left if left.size else rng.random((runs, POINTS)).argsort()
        batch, left = np.hsplit(left, [batch_size])
        slope = (
            X[batch].swapaxes(1, 2) @ (X[batch] @ w - Y[batch]) / batch.shape[1] + weight_decay * w
        )
        velocity = momentum * velocity + slope
        w = w - rate * (slope + momentum * velocity if nesterov else velocity)
    return np.swapaxes(losses, 0, 1)


def assert_within_errors(found, errors, runs):
    """The runs are along the last axis. Their mean's error joins the forecast's."""
    unsure = 4 * np.std(runs, axis=-1) / np.sqrt(np.shape(runs)[-1])
    allowed = np.hypot(np.broadcast_to(errors, unsure.shape), unsure)
    np.testing.assert_array_less(np.abs(found - np.mean(runs, axis=-1)), allowed)


@pytest.mark.parametrize(
    ("rate", "momentum", "nesterov", "weight_decay", "center"),
    [
        (WARM_UP, 0.8, True, 0, True),
        (0.3, 0.5, False, 0.03, False),
        (WARM_UP, 0, False, 0.03, True),
    ],
)
def test_schedules_and_weight_decay_match_optax(rate, momentum, nesterov, weight_decay, center):
    rule = {"learning_rate": rate, "momentum": momentum, "nesterov": nesterov}
    f = ns.forecast(MODEL, **DATA, **rule, weight_decay=weight_decay, center=center, rtol=1e-8)
    optimizer = optax.chain(optax.add_decayed_weights(weight_decay), optax.sgd(**rule))
    run = ns.train(MODEL, **DATA, optimizer=optimizer, center=center, test_every=1)
    np.testing.assert_allclose(f.losses, run.losses[f.steps], rtol=1e-6)
    np.testing.assert_allclose(f.test_losses, run.test_losses[f.steps], rtol=1e-6)
    np.testing.assert_allclose(f.predict(STEPS), run.predict(HELD_OUT), rtol=0, atol=1e-5)
    assert f.test_losses.min() == pytest.approx(run.test_losses.min(), rel=1e-6)
    assert f.nonlinearity.max() < 1e-10


def test_weight_decay_lowers_the_limit_and_is_a_kernels_ridge():
    f = ns.forecast(
        X @ X.T, None, Y, steps=2000, weight_decay=0.2, test=(HELD_OUT @ X.T, Y_HELD_OUT)
    )
    assert f.max_learning_rate == pytest.approx(2 / (np.linalg.norm(X, 2) ** 2 / POINTS + 0.2))
    w = np.linalg.solve(X.T @ X / POINTS + 0.2 * np.eye(24), X.T @ Y / POINTS)
    assert f.test_losses[-1] == pytest.approx(loss(w, HELD_OUT, Y_HELD_OUT), rel=1e-3)


@pytest.mark.long
@pytest.mark.parametrize(
    ("batch_size", "share", "rule"),
    [
        (4, 0.5, {}),
        (13, 0.7, {"momentum": 0.9}),
        (7, 0.7, {"momentum": 0.9}),
        (8, 0.5, {"momentum": 0.5, "nesterov": True, "weight_decay": 0.02}),
    ],
)
def test_minibatches_give_the_mean_of_shuffled_runs(batch_size, share, rule):
    f = ns.forecast(MODEL, **DATA, **rule, batch_size=batch_size, center=False)
    steady = share * f.max_learning_rate
    for rate in (steady, optax.cosine_decay_schedule(steady, STEPS)):
        rates = np.array(rate(np.arange(STEPS))) if callable(rate) else np.full(STEPS, rate)
        g = f.at(rate)
        runs = shuffled_runs(rates, g.steps, batch_size, **rule)
        assert_within_errors([g.losses, g.test_losses], g.errors, runs)
        assert (g.errors < 0.2 * np.maximum(g.losses, g.test_losses)).all()
    quiet = f.at(steady, batch_size=None)
    assert quiet.batch_size is None and quiet.test_losses[-1] < 0.7 * f.at(steady).test_losses[-1]


@pytest.mark.long
@pytest.mark.parametrize(("batch_size", "momentum"), [(4, 0.0), (13, 0.9)])
def test_errors_cover_a_truncated_kernel(monkeypatch, batch_size, momentum):
    monkeypatch.setattr(features, "MOST_DIRECTIONS", 32)
    rule = {"batch_size": batch_size, "momentum": momentum}
    f = ns.forecast(MODEL, **{**DATA, "steps": 100}, **rule, learning_rate=0.1, center=False)
    assert f.solution.features.missed.all()
    runs = shuffled_runs([0.1] * 100, f.steps, **rule)
    assert_within_errors([f.losses, f.test_losses], f.errors, runs)


@pytest.mark.long
def test_the_expected_loss_grows_just_above_the_limit_of_a_batch_size():
    f = ns.forecast(MODEL, **DATA, batch_size=6, momentum=0.9, center=True)
    limit = f.max_learning_rate
    assert (
        f.learning_rate == pytest.approx(limit / 2)
        and limit < 0.2 * f.at(batch_size=POINTS).max_learning_rate
    )
    below, above = (
        shuffled_runs([s * limit] * 1500, [0, 1500], 6, 0.9, runs=50)[0].mean(axis=1)
        for s in (0.8, 1.4)
    )
    assert below[-1] < below[0] < above[-1] / 100
    with pytest.raises(ValueError, match=f"in batches of 6, .* less than {limit:.4g}"):
        f.at(1.01 * limit)


def test_the_limit_on_a_flat_spectrum_is_that_of_its_trace():
    x = np.random.default_rng(1).normal(size=(256, 100))
    f = ns.forecast(x @ x.T, None, x[:, 0], steps=20, batch_size=1)
    assert f.max_learning_rate == pytest.approx(2 / np.mean(np.sum(x**2, axis=1)), rel=0.1)


def test_weight_decay_alone_keeps_a_linear_model_linear():
    assert ns.forecast(MODEL, X, 0 * Y, steps=50, weight_decay=0.1).nonlinearity.max() < 1e-10


@pytest.mark.long
def test_terms_have_their_own_batches_and_weights():
    weights = np.linspace(0.2, 1.8, POINTS) / POINTS
    terms = {
        "many": ns.Term(MODEL[1], X, Y, weight=weights * POINTS),
        "some": ns.Term(MODEL[1], HELD_OUT[:9], weight=0.2),
        "few": ns.Term(MODEL[1], HELD_OUT[9:14], weight=0.5),
    }
    settings = {"steps": 120, "batch_size": 6, "center": False}
    f = ns.forecast(START, terms, **settings)
    settings["optimizer"] = optax.sgd(f.learning_rate)
    ends = np.array([ns.train(START, terms, **settings, seed=seed).params for seed in range(40)])
    many = ((X @ ends - Y) ** 2).sum(axis=-1) @ weights / 2
    runs = many, 0.2 * loss(ends, HELD_OUT[:9], 0), 0.5 * loss(ends, HELD_OUT[9:14], 0)
    assert_within_errors([losses[-1] for losses in f.term_losses.values()], f.errors[-1], runs)
    np.testing.assert_allclose(sum(f.term_losses.values()), f.losses)


@pytest.mark.long
def test_a_saved_forecast_changes_its_rule_without_products(tmp_path):
    rule = {"learning_rate": WARM_UP, "weight_decay": 0.01, "center": True}
    f = ns.forecast(MODEL, **DATA, **rule).at(batch_size=8)
    ns.save(f, tmp_path / "f.npz")
    again = ns.load(tmp_path / "f.npz")
    assert str(again) == str(f) and "schedule" in str(f) and "batches of 8" in str(f)
    fresh = ns.forecast(MODEL, **DATA, **rule, batch_size=16, momentum=0.1)
    np.testing.assert_allclose(
        again.at(momentum=0.1, batch_size=16).losses[-1], fresh.losses[-1], rtol=1e-3
    )
    with pytest.raises(ValueError, match="known for 400 steps"):
        again.at(steps=STEPS + 1)


@pytest.mark.long
def test_a_kernels_forecast_needs_its_batch_size_from_the_start():
    f = ns.forecast(X @ X.T, None, Y, steps=STEPS, batch_size=8)
    assert f.max_learning_rate == pytest.approx(
        ns.forecast(MODEL, **DATA, batch_size=8, center=True).max_learning_rate, rel=0.05
    )
    assert pickle.loads(pickle.dumps(f)).at(batch_size=4).losses[-1] > f.losses[-1]
    with pytest.raises(ValueError, match="pass a batch_size"):
        ns.forecast(X @ X.T, None, Y, steps=STEPS).at(batch_size=8)


_STATE = optax.adam(0.1).update(START, optax.adam(0.1).init(START))[1]
_ADAM = {"optimizer": optax.adam(0.1), "adam_state": _STATE}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"loss": "cross_entropy"}, "ns.curvature .* ns.KernelMonitor"),
        ({**_ADAM, "batch_size": 8}, "batch_size .* ns.curvature"),
        ({**_ADAM, "learning_rate": WARM_UP}, "a schedule .* ns.curvature"),
        ({**_ADAM, "weight_decay": 0.1}, "weight_decay .* ns.curvature"),
        ({"batch_size": 8, "reduction": "sum"}, "reduction='mean'"),
        ({"batch_size": 8, "steps": 10**7}, "step by step"),
        ({"learning_rate": lambda step: 0.1 - step / 1000}, "at step 10[01]"),
        ({"learning_rate": lambda step: 0.1 if step < 9 else 0.01}, "optax or jax.numpy"),
        ({"weight_decay": -1}, "weight_decay"),
    ],
)
def test_what_cannot_be_forecast_is_refused(settings, message):
    with pytest.raises((TypeError, ValueError), match=message):
        ns.forecast(MODEL, **{**DATA, **settings})
