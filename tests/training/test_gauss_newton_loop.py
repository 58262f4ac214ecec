"""`GaussNewton` in a loop of the user's, and runs that go on, against one whole run."""

import pickle

import equinox
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from compiling import compilations
from equations import PARAMS, POISSON, solution, u, u_xx
from flax import linen
from models import import_nnx

import ntkspec as ns
from ntkspec.tangents.jax.jacobian import JaxJacobian


def source(x):
    return -(np.pi**2) * solution(x)


DRAWN = POISSON | {"interior": ns.Term(u_xx, lambda rng, n: rng.random((n, 1)), source)}


def assert_equal(one, other):
    jax.tree.map(np.testing.assert_array_equal, one, other)


@pytest.mark.long
@pytest.mark.parametrize("terms", [DRAWN, POISSON])
def test_forty_steps_are_one_run_and_only_the_first_compiles(terms, tmp_path):
    solver, losses = ns.GaussNewton(), []
    params, state = solver.step(PARAMS, first := solver.init(PARAMS, terms), terms)
    with compilations() as seen:
        for step in range(1, 40):
            if step == 20:
                np.savez(tmp_path / "state.npz", **state._asdict())
                with np.load(tmp_path / "state.npz") as saved:
                    solver, state = pickle.loads(pickle.dumps(solver)), dict(saved)
            params, state = solver.step(params, state, terms)
            losses.append(state.loss)
    run = ns.gauss_newton(PARAMS, terms, steps=40)
    assert not seen and run.steps == 40 and run.converged
    assert_equal((params, np.array(losses), state), (run.params, run.losses[2:], run.solver_state))
    assert [(a.shape, a.dtype) for a in state] == [(a.shape, a.dtype) for a in first]


def test_a_saved_run_goes_on_exactly(tmp_path):
    whole = ns.gauss_newton(PARAMS, DRAWN, steps=9)
    ns.save(ns.gauss_newton(PARAMS, DRAWN, steps=4), tmp_path / "run.npz")
    rest = ns.gauss_newton(PARAMS, DRAWN, steps=5, resume=ns.load(tmp_path / "run.npz"))
    assert_equal((rest.params, rest.losses), (whole.params, whole.losses[4:]))
    with pytest.raises(
        ValueError, match="180 parameters and 2 terms, and this problem has 180 and 1"
    ):
        ns.gauss_newton(PARAMS, POISSON["edge"], resume=rest)


@pytest.mark.long
def test_new_points_compile_nothing_and_are_learnt():
    rng, solver, x = np.random.default_rng(0), ns.GaussNewton(), np.linspace(0, 1, 101)[:, None]

    def fresh():
        return POISSON | {"interior": ns.Term(u_xx, rng.random((21, 1)), source)}

    params, state = solver.step(PARAMS, solver.init(PARAMS, fresh()), fresh())
    with compilations() as seen:
        for _ in range(20):
            params, state = solver.step(params, state, fresh())
    assert not seen
    np.testing.assert_allclose(u(params, x), solution(x), rtol=0, atol=1e-4)


def test_a_step_starts_from_parameters_that_the_user_has_changed():
    """Of the parameters that fit, the step takes the nearest."""
    terms, solver = ns.Term(lambda p, x: p.sum() * x, [1.0], 2.0), ns.GaussNewton(damping=0)
    params, state = solver.step(np.zeros(2), solver.init(np.zeros(2), terms), terms)
    np.testing.assert_allclose(params, [1, 1])
    np.testing.assert_allclose(solver.step(np.array([4.0, 0]), state, terms)[0], [3, -1])


def test_a_step_sees_the_terms_and_frozen_arrays_as_they_are_then():
    power, solver = 1, ns.GaussNewton(damping=0, trainable=lambda path, _: path == "slope")
    terms = ns.Term(lambda p, x: p["slope"] * x**power + p["offset"], [2.0], 9.0)
    start = {"slope": np.zeros(()), "offset": np.ones(())}
    state = solver.init(start, terms)
    assert solver.step(start, state, terms)[0]["slope"] == pytest.approx(4)
    start["offset"] = np.array(5.0)
    assert solver.step(start, state, terms)[0]["slope"] == pytest.approx(2)
    power = 2
    assert solver.step(start, state, terms)[0]["slope"] == pytest.approx(1)


@pytest.mark.long
def test_four_devices_share_the_rows_and_give_the_result_of_one(monkeypatch):
    alone, shards, place = ns.gauss_newton(PARAMS, DRAWN, steps=5), set(), JaxJacobian.on

    def spy(self, points):
        (blocks,) = (placed := place(self, points)).blocks
        shards.add((blocks.shape[1], blocks.addressable_shards[0].data.shape[1]))
        return placed

    monkeypatch.setattr(JaxJacobian, "on", spy)
    with jax.set_mesh(jax.make_mesh((4,), ("rows",))):
        shared = ns.gauss_newton(PARAMS, DRAWN, steps=5)
    assert (512, 128) in shards and (512, 512) not in shards
    np.testing.assert_allclose(shared.losses, alone.losses, rtol=1e-7)
    for name, wanted in alone.params.items():
        np.testing.assert_allclose(shared.params[name], wanted, rtol=0, atol=1e-8)


def test_seconds_end_a_run_after_at_least_one_step():
    run = ns.gauss_newton(PARAMS, DRAWN, seconds=1e-9)
    assert (run.status, run.steps) == ("time_cap", 1)
    assert ns.gauss_newton(PARAMS, DRAWN, seconds=1e6, steps=2).status == "step_cap"


def test_bad_arguments_are_named():
    with pytest.raises(TypeError, match=r"takes \(params, terms\)"):
        ns.GaussNewton().init(PARAMS, np.ones(3))
    with pytest.raises(TypeError, match=r"takes \(params, state, terms\)"):
        ns.GaussNewton().step(PARAMS, POISSON, POISSON)


@pytest.mark.parametrize(("slope", "steps"), [(1.9, 1), (3, 2)])
def test_corrections_solve_a_problem_whose_slope_grows_on_the_way(slope, steps):
    """From 1. Unmixed, a correction would leave 0.9 of the error at 1.9, and double it at 3."""
    targets = slope + np.linspace(-0.1, 0.1, 5)
    terms = ns.Term(lambda p, x: jnp.exp(x @ p), np.eye(5), targets)
    run = ns.gauss_newton(np.zeros(5), terms, steps=steps, damping=0)
    np.testing.assert_allclose(run.params, np.log(targets), rtol=1e-6)


def _in_a_library(name):
    """A line's parameters, and its function."""
    if name == "equinox":
        line = equinox.nn.Linear(2, 1, key=jax.random.key(0))
        return line, lambda line, x: jax.vmap(line)(x)[:, 0]
    if name == "linen":
        line = linen.Dense(1)
        return line.init(jax.random.key(0), np.ones((1, 2))), lambda p, x: line.apply(p, x)[:, 0]
    nnx = import_nnx()
    return nnx.Linear(2, 1, rngs=nnx.Rngs(0)), lambda line, x: line(x)[:, 0]


@pytest.mark.long
@pytest.mark.parametrize("library", ["equinox", "linen", "nnx"])
def test_a_step_gives_back_a_library_s_model_with_the_loss_that_it_states(library):
    (params, line), x = _in_a_library(library), np.random.default_rng(0).normal(size=(20, 2))
    terms, solver = ns.Term(line, x, y := x @ [2, -1] + x[:, 0] ** 2), ns.GaussNewton()
    state = solver.init(params, terms)
    for _ in range(5):
        params, state = solver.step(params, state, terms)
    (least,) = np.linalg.lstsq(np.c_[x, np.ones(20)], y)[1] / 40
    assert state.loss == pytest.approx(least, rel=1e-6)
    with jax.enable_x64(True):
        assert np.mean((line(params, x) - y) ** 2) / 2 == pytest.approx(least, rel=1e-6)
