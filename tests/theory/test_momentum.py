"""The closed forms of momentum, against optax itself and against high precision."""

import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import optax
import pytest
from reference import descend

import ntkspec as ns
from ntkspec.theory.momentum import dynamics_of

CIRCLE, NET = ns.Sphere(1), ns.TwoLayerReLU()
RULES = [(beta, nesterov) for beta in (0.01, 0.5, 0.9, 0.99) for nesterov in (False, True)]


def by_optax(eigenvalues, steps, *rule):
    def loss(residuals):
        return eigenvalues @ residuals**2 / 2

    with jax.enable_x64(True):
        start = jnp.ones(len(eigenvalues))
        return np.array(descend(loss, start, optax.sgd(*rule), steps + 1, watch=lambda r: r)[1])


def awkward_eigenvalues(beta, nesterov):
    """Over the stable range, and at and beside every point where the roots meet or vanish."""
    limit = dynamics_of(1.0, beta, nesterov).stable_below
    meetings = [(1 - beta**0.5) ** 2, (1 + beta**0.5) ** 2, ((1 - beta) / (1 + beta)) ** 2]
    special = np.outer([*meetings, 1, 1 + beta, 1 / (1 + beta)], [1, 1 - 1e-15, 1 + 1e-9]).ravel()
    values = np.r_[special, limit * np.geomspace(1e-5, 1, 30), limit * np.linspace(0.02, 0.999, 30)]
    return values[values < 0.9995 * limit]


@pytest.mark.parametrize(("beta", "nesterov"), RULES)
def test_residuals_and_steps_are_those_of_optax(beta, nesterov):
    values, t = awkward_eigenvalues(beta, nesterov), np.arange(6001)
    dynamics, exact = dynamics_of(1.0, beta, nesterov), by_optax(values, 6000, 1.0, beta, nesterov)
    np.testing.assert_allclose(dynamics.residual(np.log(values), t), exact, atol=1e-9, rtol=1e-9)
    np.testing.assert_allclose(dynamics.learnt(np.log(values), t), 1 - exact, atol=1e-9, rtol=1e-9)
    outside = np.abs(exact) > 0.0513
    last = 6001 - outside[::-1].argmax(axis=0)
    found, seen = dynamics.steps_to(np.log(values), 0.0513), last < 5000
    np.testing.assert_array_equal(found[seen], last[seen])
    assert seen.sum() > 30 and (found[~seen] >= 5000).all()


@pytest.mark.parametrize("nesterov", [False, True])
@pytest.mark.parametrize("size", [1e-8, 1e-20, 1e-40, 1e-200])
def test_slow_modes_keep_their_relative_accuracy(size, nesterov):
    dynamics, logs = dynamics_of(1.0, 0.9, nesterov), np.log([size])

    def residual(t):
        s, beta = mpmath.mpf(size), mpmath.mpf(0.9)
        step = mpmath.matrix(
            [[1 - s * (1 + beta * nesterov), -(beta ** (1 + nesterov))], [s, beta]]
        )
        return (step ** int(t))[0, 0]

    with mpmath.workdps(450):
        for t in (1, 2, 30, 10**6):
            found = dynamics.learnt(logs, np.array(t)).item()
            assert found == pytest.approx(float(1 - residual(t)), rel=1e-11, abs=0)
        assert float(residual(dynamics.steps_to(logs, 0.05).item())) == pytest.approx(
            0.05, rel=1e-6
        )


@pytest.mark.parametrize("nesterov", [False, True])
def test_public_predictions_take_momentum(nesterov):
    s = ns.spectrum(ns.TwoLayerReLU(bias=False).ntk, CIRCLE, 4)
    rule = {"momentum": 0.8, "nesterov": nesterov}
    limit = ns.max_learning_rate(s, **rule)
    below, above = (
        np.abs(by_optax(s.eigenvalues[1:2], 3000, limit * f, 0.8, nesterov)[-1])
        for f in (0.99, 1.01)
    )
    assert below < 1e-3 and above > 1e3
    with pytest.raises(ValueError, match=f"needs less than {limit:.4g}"):
        ns.predict_residual(s, limit, 3, **rule)

    exact = by_optax(s.eigenvalues, 200, 3.0, 0.8, nesterov)
    np.testing.assert_allclose(
        ns.predict_residual(s, 3.0, range(201), **rule), exact, rtol=0, atol=1e-12
    )
    np.testing.assert_allclose(
        ns.early_stopping_filter(s, 3.0, 7, **rule), 1 - exact[7], rtol=0, atol=1e-12
    )
    loss = ns.predict_loss(s, {2: 1.0, 4: 2.0}, 3.0, range(201), **rule)
    np.testing.assert_allclose(loss, exact[:, [2, 4]] ** 2 @ [0.5, 1], rtol=0, atol=1e-12)
    steps = ns.steps_to_learn(s, 3.0, **rule)
    assert steps[3] == np.inf and steps[4] == np.flatnonzero(np.abs(exact[:, 4]) > 0.05)[-1] + 1


def test_unresolved_degrees_stay_unknown():
    dynamics, logs = dynamics_of(1.0, 0.9), np.array([np.nan, -np.inf, -1.0])
    np.testing.assert_array_equal(dynamics.residual(logs, np.array(5))[:2], [np.nan, 1])
    np.testing.assert_array_equal(dynamics.steps_to(logs, 0.05)[:2], [np.nan, np.inf])


@pytest.mark.parametrize(
    ("rule", "words"),
    [
        ({"momentum": 1}, "less than 1"),
        ({"momentum": -0.1}, "at least 0"),
        ({"momentum": 0.9, "flow": True}, "flow"),
    ],
)
def test_bad_momentum(rule, words):
    with pytest.raises(ValueError, match=words):
        ns.predict_residual(ns.spectrum(NET.ntk, CIRCLE, 2), 1.0, 3, **rule)


@pytest.mark.long
@pytest.mark.optimised
@pytest.mark.parametrize("nesterov", [False, True])
def test_a_real_network_follows_it(nesterov, tmp_path):
    decay = ns.measure_decay(
        NET, CIRCLE, [3, 8], width=16_384, learning_rate=2.0, momentum=0.9, nesterov=nesterov
    )
    assert decay.gaps["total"].max() < 0.02 and decay.predicted[:, 0].min() < -0.05
    s = ns.spectrum(NET.ntk, CIRCLE, 8)
    predicted = ns.steps_to_learn(s, 2.0, momentum=0.9, nesterov=nesterov)[[3, 8]]
    np.testing.assert_allclose(decay.measured_steps(), predicted, rtol=0.05)
    ns.save(decay, tmp_path / "decay.npz")
    assert repr(ns.load(tmp_path / "decay.npz")) == repr(decay) and "momentum 0.9" in repr(decay)
