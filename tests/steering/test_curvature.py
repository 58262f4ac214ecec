"""`curvature`, against dense Gauss–Newton matrices and the runs that its rates give."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from dense import LABELS, START, X, adam_after, apply, gauss_newton_matrix
from equations import PARAMS, POISSON
from reference import jacobian

import ntkspec as ns

RNG = np.random.default_rng(1)
WEIGHTS = RNG.uniform(0.2, 2, len(X))


def assert_describes(c, matrix, within=1e-10):
    assert abs(c.top - np.linalg.eigvalsh(matrix)[-1]) <= c.top_error + 1e-12 <= 0.02 * c.top
    assert c.trace == pytest.approx(np.trace(matrix), rel=within)


def first_output(params, x):
    return apply(params, x)[:, 0]


def as_two_positions(params, x):
    return apply(params, x).reshape(-1, 2, 2)


def less_the_mean(params, x):
    return apply(params, x) - apply(params, x).mean(axis=0, keepdims=True)


@pytest.mark.parametrize(
    ("function", "points", "y", "loss", "at_a_point"),
    [
        (apply, 60, LABELS, "squared", lambda f: (f**2).sum() / 2),
        (apply, 60, LABELS, "cross_entropy", jax.nn.logsumexp),
        (first_output, 60, LABELS % 2, "cross_entropy", lambda f: jax.nn.softplus(f).sum()),
        (
            as_two_positions,
            60,
            np.c_[LABELS % 2, LABELS // 2],
            "cross_entropy",
            lambda f: jax.nn.logsumexp(f.reshape(2, 2), axis=1).mean(),
        ),
        (less_the_mean, 8, LABELS, "cross_entropy", jax.nn.logsumexp),
    ],
)
def test_top_and_trace_are_those_of_the_dense_matrix(function, points, y, loss, at_a_point):
    x, weights = X[:points], WEIGHTS[:points]
    c = ns.curvature((START, function), x, y[:points], loss=loss, weights=weights)
    assert_describes(c, gauss_newton_matrix(function, START, x, at_a_point, weights))
    assert c.trace_error == 0


def test_centred_outputs_have_uniform_probabilities():
    c = ns.curvature((START, apply), X, LABELS, loss="cross_entropy", center=True)
    assert_describes(c, gauss_newton_matrix(apply, START, X, lambda f: f.var() / 2))


def test_terms_add_their_matrices():
    rows = [
        jacobian(t.function, PARAMS, t.x) * np.sqrt(t.weight / len(t.x)) for t in POISSON.values()
    ]
    assert_describes(ns.curvature(PARAMS, POISSON), sum(own.T @ own for own in rows))


def test_under_adam_it_is_the_preconditioned_matrix():
    params, state, scales = adam_after(5)
    c = ns.curvature(
        (params, apply),
        X,
        LABELS,
        loss="cross_entropy",
        optimizer=optax.adam(0.05),
        adam_state=state,
    )
    matrix = gauss_newton_matrix(apply, params, X, jax.nn.logsumexp)
    assert_describes(c, matrix * np.sqrt(np.outer(scales, scales)), within=1e-3)
    assert c.max_learning_rate() == pytest.approx(38 / c.top) and "optimiser" in str(c)


@pytest.mark.parametrize("outputs", [1, 40])
def test_a_subsample_and_probes_stay_within_their_errors(outputs):
    x = RNG.normal(size=(5000, 30)) * RNG.lognormal(sigma=0.3, size=(5000, 1))
    mixing = RNG.normal(size=(2, outputs))
    c = ns.curvature((np.zeros((30, 2)), lambda w, x: x @ w @ mixing), x, np.zeros((5000, outputs)))
    exact = np.outer(np.linalg.eigvalsh(x.T @ x / 5000), np.linalg.eigvalsh(mixing @ mixing.T))
    assert abs(c.trace - exact.sum()) < 3 * c.trace_error < 0.2 * c.trace
    assert abs(c.top - exact.max()) < 3 * c.top_error < 0.5 * c.top


@pytest.mark.parametrize(
    ("batch_size", "momentum", "outputs"), [(2, 0, 1), (8, 0.9, 3), (None, 0.5, 1)]
)
def test_a_linear_model_diverges_near_the_largest_rate(batch_size, momentum, outputs):
    rng = np.random.default_rng(0)
    x, model = rng.normal(size=(400, 40)), (np.zeros((40, outputs)), lambda w, x: x @ w)
    y = x @ rng.normal(size=(40, outputs))
    c = ns.curvature(model, x, y)

    def run(rate):
        return ns.train(
            model, x, y, optimizer=optax.sgd(rate, momentum), steps=2000, batch_size=batch_size
        )

    limit = c.max_learning_rate(batch_size, momentum)
    assert c.learning_rate(batch_size, momentum) == limit / 4
    assert run(0.8 * limit).losses[-1] < 1e-6
    with pytest.warns(ns.TrainingWarning, match="diverged"):
        run(1.7 * limit)


def test_the_advice_survives_a_last_batch_of_one_point():
    x, model = RNG.normal(size=(257, 100)), (np.zeros(100), lambda w, x: x @ w)
    rate = ns.curvature(model, x, x[:, 0]).learning_rate(128)
    run = ns.train(model, x, x[:, 0], optimizer=optax.sgd(rate), steps=600, batch_size=128)
    assert run.losses[-3:].max() < 0.01 * run.losses[0]


def test_the_sample_follows_the_weights():
    x, weights = np.arange(1.0, 3001), np.arange(3000) < 4
    c = ns.curvature((np.zeros(1), lambda w, x: w * x), x, x, weights=weights)
    assert c.top == pytest.approx(np.mean(x[:4] ** 2))


def test_the_critical_batch_halves_the_rate_and_the_table_shows_it():
    x = np.tile(np.eye(8), (1000, 1))
    c = ns.curvature((np.zeros(8), lambda w, x: x @ w), x, np.ones(8000), max_points=None)
    assert c.critical_batch_size == pytest.approx(8)
    assert c.max_learning_rate(8) == pytest.approx(c.max_learning_rate() / 2, rel=1e-3)
    assert c.max_learning_rate(10**6) == pytest.approx(16)
    assert str(c).splitlines()[-2].split() == ["8000", "4", "16", "7.6", "30.4"]


def test_a_network_that_cannot_move_allows_any_rate():
    c = ns.curvature((np.zeros(2), lambda p, x: p[0] * p[1] * x), [1.0, 2.0], [1.0, 2.0])
    assert (c.top, c.trace, c.max_learning_rate(1)) == (0, 0, np.inf)


def test_bad_arguments_are_named():
    with pytest.raises(ValueError, match="not finite"):
        ns.curvature((np.zeros(1), lambda p, x: jnp.sqrt(p) * x), [1.0], [1.0])
    with pytest.raises(ValueError, match="batch_size"):
        ns.curvature((START, apply), X, LABELS).learning_rate(batch_size=0)
