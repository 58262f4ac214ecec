"""Gauss–Newton needs no tuning and claims no false success, against solutions that are known."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cases import long_after
from equations import LINE, PARAMS, POISSON, solution, u_xx

import ntkspec as ns
from ntkspec.training.newton import step_jacobian

RNG = np.random.default_rng(0)
X = np.linspace(0, 1, 60)[:, None]


def layers(*sizes):
    rng, pairs = np.random.default_rng(0), itertools.pairwise(sizes)
    return [(rng.normal(size=(a, b)) * np.sqrt(2 / (a + b)), np.zeros(b)) for a, b in pairs]


def mlp(params, x):
    *hidden, (weights, bias) = params
    x = 2 * x - 1
    for w, b in hidden:
        x = jnp.tanh(x @ w + b[None])
    return (x @ weights + bias[None])[:, 0]


@pytest.mark.parametrize(("offset", "size"), [(101325, 500), (0, 1e4), (0, 1e-6)])
def test_the_units_of_targets(offset, size):
    y = offset + size * np.sin(5 * X[:, 0])
    run = ns.gauss_newton((layers(1, 32, 32, 1), mlp), X, y)
    assert np.mean((run.predict(X) - y) ** 2) < 1e-6 * y.var() and run.converged


@pytest.mark.long
@pytest.mark.parametrize("unit", [1e8, 1e-8])
def test_the_units_of_an_unknown_beside_a_network(unit):
    """The data decay at the rate 5, which is the unknown in its unit."""

    def decay(p, t):
        value, slope = jax.jvp(lambda at: mlp(p["net"], at), (t,), (jnp.ones_like(t),))
        return slope + p["rate"] / unit * value

    terms = {
        "decay": ns.Term(decay, X),
        "data": ns.Term(lambda p, t: mlp(p["net"], t), X[::6], lambda t: np.exp(-5 * t)),
    }
    run = ns.gauss_newton({"net": layers(1, 16, 16, 1), "rate": np.array(unit)}, terms)
    assert run.params["rate"] == pytest.approx(5 * unit, rel=1e-5, abs=0)


@pytest.mark.parametrize("unit", long_after(1, [1e6, 1e-6]))
def test_the_units_of_a_term_change_no_step(unit):
    scaled = ns.Term(lambda p, x: unit * u_xx(p, x), LINE, unit * POISSON["interior"].y)
    plain, other = (
        ns.gauss_newton(PARAMS, terms, steps=8).solver_state
        for terms in (POISSON, POISSON | {"interior": scaled})
    )
    np.testing.assert_allclose(other.latest, plain.latest, rtol=0, atol=1e-7)


@pytest.mark.parametrize("balance", long_after(1, [None, False]))
def test_a_constant_term_is_ignored(balance):
    constant = {"constant": ns.Term(lambda p, x: 1e8 + 0 * x, np.ones(3))}
    run = ns.gauss_newton(PARAMS, POISSON | constant, steps=30, balance=balance)
    np.testing.assert_allclose(run.predict(X, "edge"), solution(X), rtol=0, atol=1e-4)


def test_a_term_that_is_zero_but_for_rounding_is_given_no_weight():
    def pinned(p, x):
        return jnp.sin(jnp.pi * x[:, 0]) * p[0]

    terms = {"inside": ns.Term(pinned, X, 2 * solution(X)), "edge": ns.Term(pinned, [[1.0]])}
    run = ns.gauss_newton(np.ones(1), terms, steps=1, damping=0, dtype="float32")
    assert run.params[0] == pytest.approx(2, rel=1e-5) and run.converged


def test_batches_of_terms_that_disagree_end_at_the_users_own_minimum():
    x = RNG.normal(size=(200, 3))
    terms = {
        "steep": ns.Term(lambda p, x: 10 * x @ p, x, 10 * x.sum(axis=1)),
        "gentle": ns.Term(lambda p, x: x @ p, x, -x.sum(axis=1)),
    }
    run = ns.gauss_newton(np.zeros(3), terms, balance=True, batch_size=20)
    np.testing.assert_allclose(run.params, 99 / 101, rtol=0.01)


def test_noisy_targets_end_at_the_best_held_out_loss():
    x, between = RNG.random((2, 30, 1))
    model, y = (layers(1, 32, 32, 1), mlp), solution(x) + 0.2 * RNG.normal(size=30)
    plain = []
    ns.gauss_newton(model, x, y, steps=50, callback=lambda _, params: plain.append(params))
    with jax.enable_x64(True):
        outputs = np.array([mlp(params, between) for params in plain])
    losses = np.mean((outputs - solution(between)) ** 2, axis=1) / 2
    run = ns.gauss_newton(model, x, y, steps=50, test=(between, solution(between)), test_every=50)
    assert run.test_losses[-1] == pytest.approx(min(losses)) and min(losses) < losses[-1] / 2
    assert run.losses[-1] == pytest.approx(np.mean((run.predict(x) - y) ** 2) / 2)


def test_a_run_that_only_remembers_its_points_says_so_and_fits_them_all():
    model, y = (np.zeros(150), lambda p, x: x @ p), RNG.normal(size=120)
    with pytest.warns(ns.TrainingWarning, match="fitted at its points and not between them"):
        run = ns.gauss_newton(model, np.eye(120, 150), y)
    assert run.status == "overfitted" and not run.converged
    np.testing.assert_allclose(run.params[:120], y, rtol=0, atol=1e-12)
    by_heart = ns.gauss_newton(model, np.eye(120, 150), y, steps=1, damping=0, hold_back=False)
    np.testing.assert_allclose(by_heart.params[:120], y, rtol=0, atol=1e-12)


def test_more_points_mend_an_overfitted_run_and_just_enough_need_none():
    x, truth = RNG.normal(size=(280, 140)), RNG.normal(size=140)
    model = np.zeros(140), lambda p, x: x @ p
    with pytest.warns(ns.TrainingWarning, match="not between them"):
        run = ns.gauss_newton(model, x[:120], x[:120] @ truth)
    assert ns.gauss_newton(model, x, x @ truth, resume=run).converged
    assert ns.gauss_newton(model, x[:150], x[:150] @ truth).converged


TIMES = np.linspace(0, 4, 20)


@pytest.mark.parametrize(
    ("start", "function", "y", "is_solved"),
    [
        ([1, 3], lambda p, t: p[0] * jnp.exp(p[1] * t) - 2 - jnp.sin(3 * t), 0, False),
        ([1.7e9, 0], lambda p, t: p[0] - 1.7e9 + p[1] * t - jnp.sin(3 * t), 0, False),
        ([1, 1], lambda p, t: jnp.outer(t, p), np.c_[2e4 * TIMES, np.sin(3 * TIMES)], False),
        ([0, 0], lambda p, t: p[0] + p[1] * t - (1.3 + t) / 3, 0, True),
    ],
    ids=["a far guess", "a large offset", "a small output", "from zeros"],
)
def test_the_status_tells_whether_the_residual_is_gone(start, function, y, is_solved):
    assert (
        ns.gauss_newton(np.array(start, float), ns.Term(function, TIMES, y)).converged == is_solved
    )


def test_a_large_fixed_set_comes_to_its_least_squares(monkeypatch):
    monkeypatch.setattr("ntkspec.training.newton.sampling.WHOLE_ARITHMETIC", 0)
    monkeypatch.setattr("ntkspec.training.newton.iteration.JUDGED_POINTS", 1000)
    x, weights = RNG.normal(size=(2100, 5)), RNG.uniform(0.5, 2, 2100)
    y = x.sum(axis=1) + RNG.normal(size=2100)
    run = ns.gauss_newton((np.zeros(5), lambda w, x: x @ w), x, y, weights=weights)
    root = np.sqrt(weights)
    assert run.status == "stalled" and run.solver_state.blocks > 1
    np.testing.assert_allclose(run.params, np.linalg.lstsq(root[:, None] * x, root * y)[0])
    assert run.losses[-1] == pytest.approx(np.average((x @ run.params - y) ** 2, 0, weights) / 2)


@pytest.mark.long
@pytest.mark.parametrize("kept", [2**26, 1000])
def test_a_wide_network_takes_the_same_steps_in_factors(kept, monkeypatch):
    """With an unknown in other units, and whether or not there is room to keep the rows."""
    start = {"net": layers(1, 64, 64, 1), "gain": np.array([1e6, 0.0])}

    def model(p, x):
        return p["gain"][0] / 1e6 * mlp(p["net"], x) + p["gain"][1]

    terms = [
        ns.Term(model, lambda rng, n: rng.random((n, 1)), solution),
        ns.Term(model, X, solution),
    ]
    monkeypatch.setattr(step_jacobian, "FACTORS_PAY_FROM", 10**6)
    written_out = ns.gauss_newton(start, terms, steps=3)
    monkeypatch.setattr(step_jacobian, "FACTORS_PAY_FROM", 0)
    monkeypatch.setattr(step_jacobian, "KEPT_ENTRIES", kept)
    monkeypatch.setattr(step_jacobian.InFactors, "column_squares", exact_column_squares)
    in_factors = ns.gauss_newton(start, terms, steps=3)
    assert in_factors.solver_state.scales.max() > 100
    np.testing.assert_allclose(in_factors.losses, written_out.losses, rtol=1e-7)


def exact_column_squares(self):
    return np.sum([self.transposed_times(unit) ** 2 for unit in np.eye(self.shape[0])], axis=0)


def transport(speed):
    def residual(p, x):
        along = jnp.broadcast_to(jnp.array([speed / (2 * np.pi), 1]), x.shape)
        return jax.jvp(lambda at: mlp(p, at), (x,), (along,))[1]

    def wave(x):
        return np.sin(2 * np.pi * x[:, 0] - speed * x[:, 1])

    def square(width, duration):
        return lambda rng, n: rng.random((n, 2)) * [width, duration]

    terms = {
        "equation": ns.Term(residual, square(1, 1)),
        "start": ns.Term(mlp, square(1, 0), wave),
        "edge": ns.Term(lambda p, x: mlp(p, x) - mlp(p, x + np.array([[1, 0]])), square(0, 1)),
    }
    return terms, wave


@pytest.mark.long
@pytest.mark.optimised
def test_fast_transport_is_solved_on_fresh_points_and_found_out_on_fixed_ones():
    (terms, wave), start, x = transport(30), layers(2, 24, 24, 24, 24, 1), RNG.random((500, 2))
    with pytest.warns(ns.TrainingWarning, match="of the time axis, so later times are not learnt"):
        early = ns.gauss_newton(start, terms, steps=20, time_axis=1)
    run = ns.gauss_newton(start, terms, steps=280, time_axis=1, resume=early)
    assert (early.status, run.status) == ("step_cap", "converged")
    assert np.linalg.norm(run.predict(x, "start") - wave(x)) < 1e-4 * np.linalg.norm(wave(x))
    rng = np.random.default_rng(0)
    fixed = {name: ns.Term(t.function, t.x(rng, 150), t.y) for name, t in terms.items()}
    with pytest.warns(ns.TrainingWarning, match="term 'equation' is fitted at its points"):
        run = ns.gauss_newton(start, fixed, steps=300)
    assert np.linalg.norm(run.predict(x, "start") - wave(x)) > 0.1 * np.linalg.norm(wave(x))


@pytest.mark.long
@pytest.mark.parametrize("is_drawn", [True, False])
def test_time_is_learnt_from_its_start_onwards(is_drawn):
    """Each tenth of the time, from 3 to 5, has a parameter of its own."""

    def steps(p, x):
        return p[jnp.clip(5 * (x[:, 1] - 3), 0, 9).astype(int)]

    def draw(rng, n):
        return rng.uniform([0, 3], [1, 5], (n, 2))

    term = ns.Term(steps, draw if is_drawn else draw(RNG, 90), 1.0)
    history = []
    run = ns.gauss_newton(
        np.zeros(10),
        term,
        steps=150,
        time_axis=-1,
        callback=lambda _, p: history.append(p),
        test_every=1,
    )
    first_moved = (np.abs(history) > 0.5).argmax(axis=0)
    assert (np.diff(first_moved) >= 0).all() and first_moved[0] + 5 < first_moved[-1]
    assert run.converged
    np.testing.assert_allclose(run.params, 1)


def test_points_that_are_times_alone_are_all_learnt_by_default():
    model = np.zeros(2), lambda p, t: p[0] + p[1] * t**2
    run = ns.gauss_newton(model, TIMES, np.sin(TIMES), time_axis=0)
    np.testing.assert_allclose(run.params[::-1], np.polyfit(TIMES**2, np.sin(TIMES), 1), rtol=1e-6)
