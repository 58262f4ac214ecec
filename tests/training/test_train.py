from types import SimpleNamespace

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from models import linear

import ntkspec as ns
from ntkspec.tangents import gram as tangent_gram
from ntkspec.training import optax_run

CIRCLE, NET = ns.Sphere(1), ns.TwoLayerReLU()
X = CIRCLE.sample(50)
Y = CIRCLE.harmonic(2, X)
SMALL = {"width": 64, "optimizer": optax.sgd(1.0), "steps": 20}


def test_steps_are_those_of_the_textbook():
    run = ns.train(
        NET, X, Y, width=30, optimizer=optax.sgd(0.02), steps=40, reduction="sum", center=False
    )
    w, x = run.initial_params.w.copy(), np.c_[X, np.ones(50)] / np.sqrt(2)
    a, losses = run.initial_params.a / np.sqrt(30), []
    for _ in range(41):
        outputs = np.maximum(x @ w, 0) @ a
        losses.append(np.sum((outputs - Y) ** 2) / 2)
        w -= 0.02 * (x.T * (outputs - Y)) @ (x @ w > 0) * a
    np.testing.assert_allclose(run.losses, losses, rtol=1e-12)
    np.testing.assert_allclose(run.predict(X), outputs, rtol=0, atol=1e-12)


@pytest.mark.long
def test_many_points_go_in_blocks():
    x = ns.Sphere(2).sample(60_000)
    run = ns.train(ns.MLP(1), x, x[:, 0], width=600, optimizer=optax.sgd(0.5), steps=2)
    assert run.losses[-1] == pytest.approx(np.mean((run.predict(x) - x[:, 0]) ** 2) / 2)
    assert run.losses[-1] < run.losses[0]


def test_run_starts_at_zero_and_stops_at_the_tolerance(capsys):
    run = ns.train(
        NET, X, Y, width=500, optimizer=optax.sgd(4.0), steps=5000, tolerance=0.1, progress=True
    )
    assert run.converged and run.engine == "circle" and "training" in capsys.readouterr().err
    assert run.losses[0] == pytest.approx(np.mean(Y**2) / 2)
    assert run.losses[-1] <= 0.01 * run.losses[0] < run.losses[-2]
    assert not ns.train(NET, X, Y, **{**SMALL, "steps": 0}).predict(X).any()


def test_other_spellings_give_the_same_run():
    x, y = np.array([[1, 0], [0, 1], [-1, 0]]), np.array([1, -2, 3])
    clean = ns.train(NET, x.astype(float), y.astype(float), **SMALL).losses
    for a, b in [(x.tolist(), y.tolist()), (jnp.asarray(x), y[:, None]), (x.astype(np.float32), y)]:
        # Not to the bit: a GPU's scatter adds in any order.
        np.testing.assert_allclose(ns.train(NET, a, b, **SMALL).losses, clean, rtol=1e-12)
    single = ns.train(NET, x, y, dtype=jnp.float32, **SMALL)
    assert single.params.w.dtype == np.float32
    np.testing.assert_allclose(single.losses, clean, rtol=1e-4)


@pytest.mark.parametrize(("net", "rate"), [(NET, 1e3), (NET, 100), (ns.MLP(2), 30)])
def test_divergence_stops_the_run(net, rate):
    with pytest.warns(ns.TrainingWarning, match="diverged"):
        run = ns.train(net, X, Y, width=200, optimizer=optax.sgd(rate), steps=3000)
    assert run.diverged and not run.converged


@pytest.mark.parametrize("batch_size", [None, 4])
@pytest.mark.parametrize(("jump", "status"), [(5e-7, "step_cap"), (1e-3, "diverged")])
def test_a_spike_within_rounding_is_no_divergence(jump, status, batch_size):
    """Outputs of 1 in float32 jump once, far beyond a target that is below their rounding."""
    target, ones = 1e-9, np.ones((8, 1))
    once = optax.sgd(lambda step: jnp.where(step == 0, jump / target, 0))
    settings = {"optimizer": once, "steps": 20, "dtype": "float32", "batch_size": batch_size}
    with pytest.warns(ns.TrainingWarning):
        run = ns.train(
            (np.ones(1), lambda w, x: x @ w), ones, np.full(8, target), center=True, **settings
        )
    assert run.losses[-1] > 1000 * run.losses[0] and run.status == status


@pytest.mark.parametrize(("points", "size"), [(8, 1e-3), (600, 1.0)])
def test_a_centred_run_keeps_steps_below_the_parameters_rounding(points, size):
    """Each step is a tenth of float32's spacing at the start, and would be lost if added to it."""
    network, ones = (np.full(1, 1024 * size), lambda w, x: x @ w), np.ones((points, 1))
    settings = {"optimizer": optax.sgd(1e-5), "steps": 1000, "dtype": "float32"}
    run = ns.train(network, ones, np.full(points, size), center=True, **settings)
    assert run.predict(ones)[0] == pytest.approx(size * (1 - (1 - 1e-5) ** 1000), rel=0.02)


@pytest.mark.long
def test_a_spike_that_recovers_is_no_divergence():
    run = ns.train(NET, X, 3e-3 * Y, width=2000, optimizer=optax.sgd(14.0), steps=4000)
    assert run.losses.max() > 1e6 * run.losses[0] and run.losses[-1] < 0.1 * run.losses[0]
    assert not run.diverged


@pytest.mark.parametrize(
    "optimizer",
    [optax.lbfgs(), optax.adamw(optax.linear_schedule(0.1, 0, 50)), optax.polyak_sgd(5.0)],
    ids=["lbfgs", "adamw", "polyak"],
)
def test_any_optimizer(optimizer):
    run = ns.train(NET, X, Y, width=200, optimizer=optimizer, steps=50)
    assert run.losses[-1] < 0.1 * run.losses[0]
    assert set(run.params.a) == {-1, 1}


def test_cross_entropy():
    net = ns.standard_mlp(3, 16, residual=True)
    settings = {"optimizer": optax.sgd(0.2), "steps": 5000}
    run = ns.train(net, X, Y > 0, loss="cross-entropy", target_loss=0.2, center=True, **settings)
    assert run.converged and run.losses[0] == pytest.approx(np.log(2))
    assert run.losses[-1] == pytest.approx(np.mean(np.log1p(np.exp(-np.sign(Y) * run.predict(X)))))


@pytest.mark.parametrize(
    "init",
    [
        {"w": np.zeros(2)},
        lambda key: {"w": jnp.zeros(2), "name": "mine"},
        lambda key, x: {"w": jnp.zeros((x.shape[1], 1))},
        lambda rngs, *args, **kwargs: {"w": 0 * args[0][0]},
        lambda rng, input_shape: ((-1, 1), {"w": jnp.zeros(input_shape[1])}),
    ],
)
def test_every_convention_of_init(init):
    run = ns.train((init, linear), 3 * X, 3 * X @ [2, -1], optimizer=optax.sgd(0.2), steps=100)
    np.testing.assert_allclose(run.params["w"].ravel(), [2, -1], rtol=0, atol=1e-9)


def test_equinox_model_comes_back_whole():
    network = (lambda key: eqx.nn.MLP(2, "scalar", 16, 1, key=key), lambda m, x: jax.vmap(m)(x))
    run = ns.train(network, X, Y, optimizer=optax.adam(0.05), steps=100, center=False)
    assert isinstance(run.params, eqx.nn.MLP) and run.losses[-1] < 0.1 * run.losses[0]


@pytest.mark.parametrize("entries", [20, 64 * 90])
def test_empirical_kernel_in_little_memory(monkeypatch, entries):
    x = CIRCLE.sample(70)
    start = ns.train(NET, x, x[:, 0], **{**SMALL, "width": 30, "steps": 0}).initial_params.w
    active = (np.c_[x, np.ones(70)] @ start > 0).astype(float)
    monkeypatch.setattr(tangent_gram, "JACOBIAN_BYTES", 8 * entries)
    exact = (x @ x.T + 1) / 2 * (active @ active.T) / 30
    np.testing.assert_allclose(ns.empirical_kernel(NET, x, width=30), exact, rtol=0, atol=1e-14)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"width": 0}, ValueError, "width=0 must be at least 1"),
        ({"width": None}, ValueError, "needs a width"),
        ({"network": ns.MLP(3), "width": 10**7}, ValueError, "GB"),
        ({"y": Y[:-1]}, ValueError, r"needs \(50,\)"),
        ({"y": np.where(np.arange(50) == 7, np.nan, Y)}, ValueError, "row 7"),
        ({"x": 2 * X}, ValueError, "row 0 of x has length 2"),
        ({"optimizer": 0.1}, TypeError, "optax.sgd"),
        ({"dtype": "float16"}, ValueError, "float32, float64"),
        ({"loss": "cross_entropy"}, ValueError, "labels"),
        ({"network": NET.ntk}, TypeError, r"\(init, apply\)"),
        (
            {"network": ({"w": np.eye(2)}, linear), "width": None},
            ValueError,
            "one output per point",
        ),
    ],
)
def test_mistakes_are_named(changes, error, message):
    with pytest.raises(error, match=message):
        ns.train(**{"network": NET, "x": X, "y": Y, **SMALL, **changes})


@pytest.mark.parametrize("step", [1e-3, 0.01, 0.07])
def test_chunks_outlast_their_fixed_cost_and_leave_time_for_ctrl_c(step, monkeypatch):
    clock, fixed_cost, pace = [0.0], 3 * step, optax_run.Pace()
    monkeypatch.setattr(optax_run, "time", SimpleNamespace(perf_counter=lambda: clock[0]))
    for _ in range(5):
        size = pace.start()
        seconds = fixed_cost + size * step
        clock[0] += seconds
        pace.stop(size)
        assert seconds <= 3
    assert fixed_cost < 0.1 * seconds
