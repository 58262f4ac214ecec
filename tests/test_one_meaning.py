"""A call runs the user's own model, and an argument means the same in every call."""

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import models
import numpy as np
import optax
import pytest
from cases import long
from compiling import compilations
from reference import assert_close, drift, kernel

import ntkspec as ns

RNG = np.random.default_rng(0)
X = RNG.normal(size=(24, 2))
Y = np.sin(X[:, 0])
SGD = {"optimizer": optax.sgd(0.05), "steps": 10}


def linen():
    model = nn.Sequential([nn.Dense(8), nn.tanh, nn.Dense(1)])
    return model, model.apply, model.bind


def nnx():
    nnx = models.import_nnx()
    rngs = nnx.Rngs(0)
    model = nnx.Sequential(nnx.Linear(2, 8, rngs=rngs), nnx.tanh, nnx.Linear(8, 1, rngs=rngs))
    return model, lambda model, x: model(x), lambda model: model


def equinox():
    model = eqx.nn.MLP(2, 1, 8, 1, jnp.tanh, key=jax.random.key(0))
    return model, lambda model, x: jax.vmap(model)(x), lambda model: model


def plain():
    apply = models.tanh_apply
    return (models.tanh_init, apply), apply, lambda params: (params, apply)


CALLS = {
    "train": lambda model: ns.train(model, X, Y, **SGD),
    "gauss_newton": lambda model: ns.gauss_newton(model, X, Y, steps=2),
}


@pytest.mark.usefixtures("broadcasting")
@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
@pytest.mark.parametrize("library", [linen, nnx, equinox, plain])
def test_the_reported_loss_is_that_of_the_parameters_in_the_users_code(library, call):
    model, apply, starting_at = library()
    run = call(model)
    with jax.enable_x64(True):
        loss = np.mean((np.ravel(apply(run.params, X)) - Y) ** 2) / 2
    assert run.losses[-1] == pytest.approx(loss, rel=1e-10) and loss < run.losses[0]
    again = starting_at(run.params)
    assert call(again).losses[0] == pytest.approx(loss, rel=1e-10)
    assert ns.forecast(again, X, Y, steps=0).losses[0] == pytest.approx(loss, rel=1e-10)


@pytest.mark.parametrize("is_built_in", [True, False])
def test_only_built_in_networks_are_centred_by_default(is_built_in):
    network, options = (ns.MLP(1), {"width": 8}) if is_built_in else (plain()[0], {})
    of_zeros = np.mean(Y**2) / 2
    for center in (None, True, False):
        settings = {"center": center, **options}
        first_losses = [
            ns.train(network, X, Y, **SGD, **settings).losses[0],
            ns.gauss_newton(network, X, Y, steps=0, **settings).losses[0],
            ns.forecast(network, X, Y, steps=0, **settings).losses[0],
        ]
        is_centred = is_built_in if center is None else center
        assert np.isclose(first_losses, of_zeros).tolist() == [is_centred] * 3
        # A loss just above that of zero outputs is reached at once by a centred run alone.
        stops = {"target_loss": 1.001 * of_zeros, "optimizer": optax.sgd(0.0), "steps": 0}
        swept = ns.sweep(network, lambda *_: (X, Y), [1], **stops, **settings)
        assert (swept.status[0, 0] == "converged") == (first_losses[0] <= 1.001 * of_zeros)
        traces = [
            ns.curvature(network, X, Y > 0, loss="cross_entropy", **options, center=center).trace,
            ns.curvature(network, X, Y, **options).trace / 4,
        ]
        assert np.isclose(*traces) == is_centred


def test_a_stax_triple_is_the_finite_network_in_every_call():
    triple = ns.stax.serial(ns.stax.Dense(16, 1.5, 0.1), ns.stax.Relu(), ns.stax.Dense(1))
    top = np.linalg.eigvalsh(ns.empirical_kernel(triple, X))[-1] / len(X)
    assert ns.sample_spectrum(triple, X).eigenvalues[0] == pytest.approx(top)
    assert ns.forecast(triple, X, Y, steps=0).max_learning_rate == pytest.approx(2 / top, rel=1e-4)
    assert ns.sample_spectrum(triple[2], X).eigenvalues[0] != pytest.approx(top, rel=0.01)


@pytest.mark.parametrize("batch_size", [None, 7])
def test_devices_share_the_points_of_a_run_as_they_do_those_of_a_forecast(
    batch_size, cpus, monkeypatch
):
    x, y, split, make = X[:22], Y[:22], [], jax.make_array_from_callback

    def spy(shape, sharding, *rest):
        if not sharding.is_fully_replicated:
            split.append(sharding.shard_shape(shape))
        return make(shape, sharding, *rest)

    settings = {"batch_size": batch_size, "width": 7, "test": (X, Y), **SGD}
    alone = ns.train(ns.MLP(1), x, y, **settings)
    monkeypatch.setattr(jax, "make_array_from_callback", spy)
    shared = ns.train(ns.MLP(1), x, y, devices=cpus, **settings)
    assert_close(shared.losses, alone.losses, 1e-13)
    assert_close(shared.test_losses, alone.test_losses, 1e-13)
    assert {shape[2 if batch_size else 1] for shape in split} == {2 if batch_size else 6}


def decay(params, t):
    return params["a"] * jnp.exp(-params["k"] * t)


T = np.linspace(0, 4, 20)


@pytest.mark.parametrize("a", [jnp.array(1), 1, np.ones(1, int)])
def test_a_whole_number_as_a_first_guess_is_refused(a):
    model = {"a": a, "k": jnp.array(1.0)}, decay
    with pytest.raises(ValueError, match="'a' is an integer.*make it a float"):
        ns.gauss_newton(model, T, 3 * np.exp(-T / 2))
    kept = ns.gauss_newton(model, T, np.exp(-T / 2), trainable={"a": False, "k": True})
    assert kept.params["k"] == pytest.approx(0.5)


@pytest.mark.parametrize("k", [1.0, jnp.array(1.0)])
def test_a_python_float_is_trained_as_jax_grad_would(k):
    run = ns.gauss_newton(({"a": 1.0, "k": k}, decay), T, 3 * np.exp(-T / 2))
    assert_close([run.params["a"], run.params["k"]], [3, 0.5], 1e-9)


def test_whole_numbers_that_are_no_unknowns_stay_as_they_are():
    params = {"w": np.ones(3), "index": np.array([2, 0]), "size": 2, "step": np.array(5), "cut": 1}

    def apply(p, x):
        return (x.reshape(-1, p["size"]) * (x[:, :1] < p["cut"])) @ p["w"][p["index"]]

    run = ns.train((params, apply), X, Y, **SGD)
    assert run.params["size"] == 2 and run.losses[-1] < run.losses[0]


def test_a_parameter_of_nnx_as_a_target_is_refused():
    model = nnx()[0]
    with pytest.raises(ValueError, match="term 'flux': y comes from a parameter"):
        ns.balance(model, {"flux": ns.Term(lambda m, x: m(x), X, model.layers[2].bias)})


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_what_a_run_hands_out_cannot_change_it(call, tmp_path):
    run = call((np.ones(2), lambda w, x: x @ w))
    before = run.predict(X)
    ns.save(run, tmp_path / "run.npz")
    for result in (run, ns.load(tmp_path / "run.npz")):
        for name in ("params", "initial_params"):
            jax.tree.leaves(getattr(result, name))[0][0] = 7
            assert jax.tree.leaves(getattr(result, name))[0][0] != 7
    np.testing.assert_array_equal(run.predict(X), before)


def test_a_callback_cannot_change_the_run():
    model = np.ones(2), lambda w, x: x @ w
    spoilt = ns.gauss_newton(model, X, Y, steps=3, callback=lambda _, w: w.fill(0))
    np.testing.assert_array_equal(spoilt.params, ns.gauss_newton(model, X, Y, steps=3).params)


class Annealed(eqx.Module):
    weights: jax.Array
    frequency: float

    def __call__(self, point):
        return jnp.sin(self.frequency * point) @ self.weights


def annealed_in_nnx(frequency):
    nnx = models.import_nnx()

    class Model(nnx.Module):
        def __init__(self):
            self.weights, self.frequency = nnx.Param(jnp.ones(2)), frequency

        def __call__(self, x):
            return jnp.sin(self.frequency * x) @ self.weights[...]

    return Model()


@pytest.mark.parametrize("make", [lambda f: Annealed(jnp.ones(2), f), annealed_in_nnx])
def test_a_record_sees_a_modules_settings_as_they_are_then(make):
    watch = ns.KernelMonitor(make(1.0), X, Y)
    for step, frequency in enumerate([1.0, 3.0]):
        watch.record(step, make(frequency))
    first, second = (np.sin(f * X) @ np.sin(f * X).T for f in (1, 3))
    assert_close(watch.trace, [np.trace(first) / len(X), np.trace(second) / len(X)])
    assert_close(watch.drift[1], drift(second, first))
    with compilations() as seen:
        watch.record(2, make(3.0))
    assert not seen


def test_a_record_sees_a_mask_as_it_is_then():
    def masked(mask):
        return {"w": np.ones(2), "mask": np.array(mask)}

    watch = ns.KernelMonitor((masked([True, True]), lambda p, x: x @ (p["w"] * p["mask"])), X, Y)
    watch.record(0, masked([True, False]))
    assert_close(watch.trace, np.mean(X[:, 0] ** 2))


@pytest.mark.long
@pytest.mark.usefixtures("broadcasting")
def test_a_record_takes_a_module_in_the_mode_that_it_has_then():
    case = models.NNX("conv")
    watch = ns.KernelMonitor(case.given, case.x, models.LABELS)
    watch.record(0, case.given)
    case.given.train()
    watch.record(1, case.given)
    in_training = ns.curvature(case.given, case.x, models.LABELS).trace
    assert watch.trace[1] == pytest.approx(in_training) != watch.trace[0]


def with_pass_back(rule):
    """A network whose outputs are near 1,000, and the same without its rule."""

    @jax.custom_vjp
    def changed(h):
        return h

    changed.defvjp(lambda h: (h, None), lambda _, cotangent: (rule(cotangent),))
    params = {"w": RNG.normal(size=(2, 16)), "a": RNG.normal(size=16)}

    def apply(p, x, layer=changed):
        return 1000 + jnp.tanh(layer(x @ layer(p["w"]))) @ p["a"]

    return (params, apply), lambda p, x: apply(p, x, layer=lambda h: h)


@pytest.mark.parametrize("dtype", [long("float64"), "float32"])
@pytest.mark.parametrize(
    "rule",
    [
        lambda g: jnp.clip(g, -100, 100),
        lambda g: jnp.clip(g, -0.01, 0.01),
        lambda g: g / jnp.maximum(1, jnp.linalg.norm(g)),
    ],
    ids=["at 100", "at 0.01", "by norm"],
)
def test_a_pass_back_that_clips_has_the_kernel_of_small_residuals(rule, dtype):
    network, unclipped = with_pass_back(rule)
    exact = kernel(unclipped, network[0], X)
    found = ns.curvature(network, X, 1000 + Y, dtype=dtype)
    assert found.top == pytest.approx(np.linalg.eigvalsh(exact)[-1] / len(X), rel=1e-3)
    assert found.trace == pytest.approx(np.trace(exact) / len(X), rel=1e-5)
    assert_close(ns.empirical_kernel(network, X, dtype=dtype), exact, 1e-5)


@pytest.mark.parametrize("rule", [jnp.sign, lambda g: jnp.maximum(g, 0)])
def test_a_pass_back_that_is_nowhere_linear_trains_but_has_no_kernel(rule):
    network, _ = with_pass_back(rule)
    with pytest.raises(ValueError, match="custom_vjp .* not linear"):
        ns.curvature(network, X, 1000 + Y)
    assert ns.train(network, X, 1000 + Y, optimizer=optax.sgd(1e-4), steps=1).steps == 1


@pytest.mark.parametrize("masked", [False, True])
def test_targets_of_no_weight_may_be_missing(masked):
    weights = (np.arange(len(X)) % 3 > 0) * 1.0
    y = np.ma.masked_where(weights == 0, Y) if masked else np.where(weights > 0, Y, np.nan)
    model = np.ones(2), lambda w, x: x @ w
    for losses in (
        lambda y: ns.train(model, X, y, weights=weights, **SGD).losses,
        lambda y: ns.train(model[0], [ns.Term(model[1], X, y, weight=weights)], **SGD).losses,
        lambda y: ns.forecast(model, X, y, weights=weights, steps=5).losses,
        lambda y: ns.forecast(X @ X.T, None, y, weights=weights, steps=5).losses,
    ):
        assert_close(losses(y), losses(Y))
    with pytest.raises(ValueError, match="masked entries" if masked else "NaN or inf in row 3"):
        ns.train(model, X, y, weights=weights + (np.arange(len(X)) == 3), **SGD)
