"""Gauss–Newton, against least squares in closed form and an equation's known solution."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from compiling import compilations
from equations import LINE, PARAMS, POISSON, solution, u
from reference import term_losses

import ntkspec as ns

RNG = np.random.default_rng(0)
X, Y, WEIGHTS = RNG.normal(size=(40, 12)), RNG.normal(size=(40, 3)), RNG.uniform(0.5, 2, 40)
LINEAR = RNG.normal(size=(12, 3)), lambda w, x: x @ w
# The fewer rows are solved for on the kernel's side, and the more on the parameters'.
SIDES = pytest.mark.parametrize(("points", "side"), [(8, "kernel"), (40, "parameters")])


def nearest_solution(start, x, y, weights=1.0):
    root = np.sqrt(weights * np.ones(len(x)))[:, None]
    return start + np.linalg.lstsq(root * x, root * (y - x @ start))[0]


@SIDES
@pytest.mark.parametrize("platform", ["cpu", "gpu"])
def test_one_undamped_step_solves_a_linear_model(points, side, platform, act_as):
    act_as(platform)
    x, y, weights = X[:points], Y[:points], WEIGHTS[:points]
    run = ns.gauss_newton(LINEAR, x, y, weights=weights, steps=1, damping=0)
    assert (run.steps, run.engine) == (1, side)
    wanted = nearest_solution(LINEAR[0], x, y, weights)
    np.testing.assert_allclose(run.params, wanted, rtol=0, atol=1e-11)


@SIDES
def test_a_damped_step_is_ridge_regression(points, side):
    x, y = X[:points], Y[:points]
    run = ns.gauss_newton(LINEAR, x, y, steps=1, damping=0.01)
    shift = 0.01 * 3 * np.sum(x**2)
    change = np.linalg.solve(x.T @ x + shift * np.eye(12), x.T @ (y - x @ LINEAR[0]))
    np.testing.assert_allclose(run.params, LINEAR[0] + change, rtol=0, atol=1e-12)


@SIDES
def test_complex_parameters_and_outputs(points, side):
    start, y = LINEAR[0] + 1j * LINEAR[0][::-1], Y[:points] * np.exp(1j * Y[:points])
    run = ns.gauss_newton((start, LINEAR[1]), X[:points], y, steps=1, damping=0)
    np.testing.assert_allclose(
        run.params, nearest_solution(start, X[:points], y), rtol=0, atol=1e-11
    )


@SIDES
def test_points_that_interact(points, side):
    x, y = X[:points], Y[:points]
    model = LINEAR[0], lambda w, x: (x - x.mean(axis=0, keepdims=True) / 2) @ w
    run = ns.gauss_newton(model, x, y, steps=1, damping=0)
    wanted = nearest_solution(LINEAR[0], x - x.mean(axis=0) / 2, y)
    np.testing.assert_allclose(run.params, wanted, rtol=0, atol=1e-11)


def test_a_singular_kernel_ends_at_the_least_squares_and_says_so():
    x, y = np.vstack([X[:4], X[:4]]), Y[:8]
    run = ns.gauss_newton(LINEAR, x, y, damping=0)
    assert run.status == "stalled" and run.steps < 30 and "could lower" in str(run)
    np.testing.assert_allclose(run.predict(X[:4]), (y[:4] + y[4:]) / 2, rtol=0, atol=1e-6)


def test_the_first_correction_is_geodesic_acceleration():
    """On p² = 1 from 1.5, a plain step leaves an error of 0.083, and one with it of 0.025."""
    run = ns.gauss_newton(
        (np.array([1.5]), lambda p, x: p**2 * x), [1.0], [1.0], steps=1, damping=0
    )
    plain = -(1.5**2 - 1) / 3
    assert abs(run.params[0] - 1) <= 0.5 + plain - plain**2 / 3 + 1e-12


@pytest.mark.parametrize(("dtype", "within"), [("float64", 1e-6), ("float32", 1e-3)])
def test_solves_an_equation_and_records_the_users_loss(dtype, within):
    between = LINE[:-1] + 0.025
    test = {"solution": ns.Term(u, between, solution(between))}
    run = ns.gauss_newton(
        PARAMS, POISSON, steps=120, balance=True, test=test, test_every=50, dtype=dtype
    )
    error = run.predict(between, term="edge") - solution(between)
    assert np.abs(error).max() < within and (np.diff(run.test_losses) <= 0).all()
    assert run.test_steps.tolist() == [*range(0, run.steps, 50), run.steps]
    assert run.test_losses[-1] == pytest.approx(np.mean(error**2) / 2, rel=0.1)
    assert run.params["last"].dtype == dtype
    with jax.enable_x64(True):
        first = np.array(term_losses(PARAMS, POISSON))
    np.testing.assert_allclose([own[0] for own in run.term_losses.values()], first, rtol=1e-5)


@pytest.mark.parametrize(("dtype", "unit"), [("float32", 100), ("float64", 1e5)])
def test_parameters_in_far_other_units(dtype, unit):
    t, start = np.linspace(0, 4 * unit, 40), np.array([unit, 1 / unit])
    model = start, lambda p, t: p[0] * jnp.exp(-p[1] * t)
    run = ns.gauss_newton(model, t, 3 * unit * np.exp(-t / 2 / unit), dtype=dtype)
    np.testing.assert_allclose(run.params / start, [3, 0.5], rtol=1e-5)


def test_terms_that_disagree_end_at_the_users_own_minimum():
    terms = {
        "steep": ns.Term(lambda p, x: 10 * p[0] * x, np.ones(5), 10.0),
        "gentle": ns.Term(lambda p, x: p[0] * x, np.ones(5), -1.0),
    }
    assert ns.gauss_newton(np.array([0.3]), terms, balance=True).params == pytest.approx(99 / 101)


def test_a_step_into_nan_is_rejected():
    model = np.array([10.0]), lambda p, x: jnp.log(p) * x
    run = ns.gauss_newton(model, [1.0], [-3.0], damping=0, tolerance=1e-9)
    assert run.converged and (np.diff(run.losses) < 0).all()
    assert run.params[0] == pytest.approx(np.exp(-3))


def test_gradients_that_are_not_finite_end_the_run_at_its_best():
    def apply(p, x):
        return (p + 0 * jnp.sqrt(jnp.maximum(p, 0))) * x

    with pytest.warns(ns.TrainingWarning, match="not finite after step 1"):
        run = ns.gauss_newton((np.ones(1), apply), [1.0], [-5.0], damping=1)
    assert run.status == "stalled" and run.params[0] == pytest.approx(-2)
    with pytest.raises(ValueError, match="gradients are not finite"):
        ns.gauss_newton((-np.ones(1), apply), [1.0], [-5.0])


def test_a_start_that_cannot_be_bettered_is_kept():
    dead = np.zeros(2), lambda p, x: p[0] * p[1] * x
    with pytest.warns(ns.TrainingWarning, match="stalled after 0 steps.*ns.diagnose"):
        run = ns.gauss_newton(dead, [1.0, 2.0], [1.0, 2.0])
    assert (run.status, run.steps, run.params.tolist()) == ("stalled", 0, [0, 0])
    assert ns.gauss_newton(LINEAR, X, Y, steps=0).status == "step_cap"


@pytest.mark.parametrize("batch_size", [7, 17])
def test_batches_use_every_point_and_compile_once(batch_size):
    """Each point has a parameter of its own, so one that is left out is never fitted."""
    model, y = (np.zeros(40), lambda p, x: x @ p), Y[:, 0]
    settings = {"batch_size": batch_size, "tolerance": 1e-6}
    ns.gauss_newton(model, np.eye(40), y, steps=2, **settings)
    with compilations() as seen:
        run = ns.gauss_newton(model, np.eye(40), y, **settings)
    assert run.converged and not seen
    np.testing.assert_allclose(run.params, y, rtol=0, atol=1e-5)


@pytest.mark.long
def test_batches_of_noisy_data_come_near_the_least_squares():
    x = RNG.normal(size=(600, 12))
    y = x @ RNG.normal(size=(12, 3)) + RNG.normal(size=(600, 3))
    run = ns.gauss_newton(LINEAR, x, y, steps=200, batch_size=20)
    lowest = np.mean((x @ nearest_solution(LINEAR[0], x, y) - y) ** 2) * 3 / 2
    assert run.losses[-1] == pytest.approx(np.mean((x @ run.params - y) ** 2) * 3 / 2)
    assert run.losses[-1] < 1.1 * lowest


def test_a_module_comes_back_as_one_with_its_frozen_part(broadcasting):
    model, seen = eqx.nn.MLP(12, 3, 8, 1, jnp.tanh, key=jax.random.key(0)), []
    run = ns.gauss_newton(
        model,
        X[:5],
        Y[:5],
        tolerance=1e-8,
        trainable=lambda path, _: "layers/1" in path,
        callback=lambda step, module: seen.append((step, type(module))),
    )
    assert run.converged and seen == [(t, eqx.nn.MLP) for t in range(run.steps + 1)]
    np.testing.assert_array_equal(run.params.layers[0].weight, model.layers[0].weight)
    np.testing.assert_allclose(jax.vmap(run.params)(X[:5]), Y[:5], rtol=0, atol=1e-4)


def test_a_centred_run_saves_and_loads(tmp_path):
    run = ns.gauss_newton(LINEAR, X, Y, center=True, test=(X, Y))
    ns.save(run, tmp_path / "run.npz")
    again = ns.load(tmp_path / "run.npz", network=LINEAR)
    assert str(again) == str(run) and again.status == "stalled"
    fitted = X @ nearest_solution(np.zeros((12, 3)), X, Y)
    np.testing.assert_allclose(again.predict(X), fitted, rtol=0, atol=1e-7)
    assert again.test_losses[-1] == pytest.approx(np.mean((fitted - Y) ** 2) * 3 / 2)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"damping": -1}, "damping"),
        ({"balance": True}, r"pass \(params, terms\)"),
        ({"test_every": 2}, "test_every"),
        ({"seconds": 0}, "seconds"),
        ({"time_axis": 12}, "time_axis=12 must name a column of the points, which have 12"),
        ({"resume": LINEAR}, "resume must be a Run"),
        ({"callback": 3}, r"function of \(step, params\)"),
    ],
)
def test_bad_arguments_are_named(settings, message):
    with pytest.raises((TypeError, ValueError), match=message):
        ns.gauss_newton(LINEAR, X, Y, **settings)


def test_what_will_not_fit_is_refused_before_any_work():
    model, x = (np.zeros(20_000), lambda p, x: p.sum() * x), np.ones(60_000)
    with compilations() as seen, pytest.raises(ValueError, match=r"20,000 .* GB.*batch_size"):
        ns.gauss_newton(model, x, x, batch_size=20_000)
    assert not seen
