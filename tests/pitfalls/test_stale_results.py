"""A result is reused only for the call that it came from, and compiled code whenever it can be."""

import gc
import json
import math
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from compiling import compilations
from models import tanh_apply, tanh_init

import ntkspec as ns
from ntkspec import cli

CIRCLE = ns.Sphere(1)
X = CIRCLE.grid(48)[0]


def quiet():
    return warnings.catch_warnings(action="ignore", category=ns.SpectrumWarning)


def sweep(network=(tanh_init, tanh_apply), optimizer=None, shift=0.0, **settings):
    def data(k, seed):
        return X, CIRCLE.harmonic(k, X) + shift * (np.arange(48) == 7)

    optimizer = optimizer or optax.adam(1e-5)
    return ns.sweep(network, data, [1], optimizer=optimizer, steps=40, **settings)


def from_zero(activation=jnp.tanh, scale=1.0):
    def init(key):
        return {"w": scale * tanh_init(key)["w"], "a": jnp.zeros(16)}

    return init, lambda p, x: activation(x @ p["w"]) @ p["a"]


def surrogate(slope):
    step = jax.custom_jvp(jnp.sign)
    step.defjvp(lambda u, du: (jnp.sign(u[0]), slope * du[0]))
    return from_zero(step)


def decay_on(name):
    return optax.adamw(1e-5, mask={"w": name == "w", "a": name == "a"})


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ({}, {"optimizer": optax.adam(1e-5, eps=1e-6)}),
        ({}, {"optimizer": optax.adam(1e-5, b2=0.9991)}),
        (
            {"optimizer": optax.sgd(optax.linear_schedule(1e-5, 1.00001e-5, 39))},
            {"optimizer": optax.sgd(optax.linear_schedule(1.00001e-5, 1e-5, 39))},
        ),
        ({"optimizer": decay_on("w")}, {"optimizer": decay_on("a")}),
        ({"network": from_zero()}, {"network": from_zero(jnp.sin)}),
        ({"network": from_zero()}, {"network": from_zero(scale=1.001)}),
        ({"network": surrogate(1.0)}, {"network": surrogate(2.0)}),
        ({}, {"shift": 1e-8}),
    ],
    ids=["eps", "b2", "schedule", "mask", "code", "start", "gradient", "data"],
)
def test_a_checkpoint_of_another_sweep_is_refused(first, second, tmp_path):
    path = tmp_path / "sweep.json"
    sweep(checkpoint=path, **first)
    before = path.read_bytes()
    with pytest.raises(FileExistsError, match="other settings"):
        sweep(checkpoint=path, **second)
    sweep(checkpoint=path, **first)
    assert path.read_bytes() == before


def test_a_checkpoint_outlasts_devices_batch_and_versions(tmp_path):
    path = tmp_path / "sweep.json"
    sweep(checkpoint=path, seeds=[0, 1])
    record = json.loads(path.read_text())
    record["runs"] = [[0, 17, "converged"]]
    path.write_text(json.dumps(record))
    resumed = sweep(checkpoint=path, seeds=[0, 1], runs_at_once=2, devices=jax.devices("cpu")[-1:])
    assert resumed.status.tolist() == [["converged", "step_cap"]]

    record["versions"]["jax"], record["programs"]["optimizer"] = "0.9.0", "traced otherwise"
    path.write_text(json.dumps(record))
    with pytest.raises(FileExistsError, match="optimizer"):
        sweep(checkpoint=path, seeds=[0, 1], optimizer=optax.adam(1e-3))
    with pytest.warns(ns.TrainingWarning, match="jax was '0.9.0'"):
        assert sweep(checkpoint=path, seeds=[0, 1]).steps[0, 0] == 17


@pytest.mark.long
@pytest.mark.parametrize("sin", [jnp.sin, math.sin])
def test_an_activation_that_changes_gives_its_new_kernel(sin):
    omega = 1.0
    net = ns.MLP(1, lambda u: sin(omega * u))
    held = net.ntk
    for omega in (1.0, 3.0, 2.0):
        exact = ns.spectrum(ns.MLP(1, "sin", omega * 2**0.5).ntk, CIRCLE, 5).eigenvalues[5]
        for kernel in (net.ntk, held):
            with quiet():
                found = ns.spectrum(kernel, CIRCLE, 5).eigenvalues[5]
            assert found == pytest.approx(exact / omega**2, rel=1e-8)


def test_a_network_that_changes_trains_its_new_code():
    gain = 1.0
    network, optimizer = (np.ones(2), lambda w, x: gain * x @ w), optax.sgd(0.1)
    built_in = ns.MLP(1, lambda u: gain * u)
    first = ns.empirical_kernel(built_in, X, width=4)
    for gain in (1.0, 3.0):
        run = ns.train(network, X, X[:, 0], optimizer=optimizer, steps=1, center=True)
        assert run.losses[1] == pytest.approx((1 - 0.05 * gain**2) ** 2 / 4)
        np.testing.assert_allclose(
            ns.empirical_kernel(built_in, X, width=4), gain**2 * first, rtol=0, atol=1e-12
        )


def test_two_seeds_do_not_share_a_folder(tmp_path, capsys):
    out = ["--out", str(tmp_path)]
    assert cli.main(["reproduce", "fig4", *out]) == 0
    for other in (["--seed", "1"], ["--seed", "1", "--overwrite"], ["--preset", "cpu"]):
        assert cli.main(["reproduce", "eq14", *other, *out]) == 2
        assert "fig4.json" in capsys.readouterr().err
    assert not (tmp_path / "eq14.json").exists() and (tmp_path / "fig4.json").exists()


def own():
    """Equal code in new objects, as when a notebook's cell is run again."""
    return lambda key: tanh_init(key), lambda p, x: jax.nn.relu(tanh_apply(p, x))


def train(network, **settings):
    run = ns.train(network, X, X[:, 0], optimizer=optax.adam(1e-3), steps=3, **settings)
    return run.predict(X), run.kernel_drift, run.nonlinearity


@pytest.mark.parametrize(
    "call",
    [
        lambda: train(own()),
        lambda: train(own(), batch_size=5, test=(X[:7], X[:7, 0]), tolerance=0.1),
        lambda: train(ns.TwoLayerReLU(), width=8),
        lambda: train(ns.MLP(1, math.atan), width=8),
        lambda: sweep(own()),
        lambda: ns.measure_decay(own(), CIRCLE, [1], n=8, steps=2),
        lambda: ns.MLP(1, lambda u: u * jnp.cos(u)).ntk(0.5),
    ],
    ids=["own", "minibatch", "built-in", "callback", "sweep", "decay", "kernel"],
)
def test_a_second_call_compiles_nothing(call):
    call()
    with compilations() as seen:
        call()
    assert not seen
    with compilations() as seen:
        jax.jit(lambda: 1)()
    assert seen


@pytest.mark.long
def test_calls_leave_nothing_behind():
    def held():
        for _ in range(10):
            ns.train(own(), X, X[:, 0], optimizer=optax.adam(1e-3), steps=1)
        gc.collect()
        client = jax.devices()[0].client
        return len(client.live_executables()), len(jax.live_arrays())

    before = held()
    assert np.all(np.less_equal(held(), before))


def test_a_network_is_built_once_per_run():
    calls = []
    network = (lambda key: calls.append(1) or tanh_init(key), tanh_apply)
    for call, runs in [
        (lambda: train(network), 1),
        (
            lambda: ns.measure_decay(
                network, CIRCLE, [1, 3], n=16, steps=2, shared=False, split=True
            ),
            1,
        ),
        (lambda: ns.empirical_spectrum(network, CIRCLE, 1, n=64), 1),
        (lambda: sweep(network, seeds=[0, 1, 2]), 3),
    ]:
        calls.clear()
        with quiet():
            call()
        assert len(calls) == runs
