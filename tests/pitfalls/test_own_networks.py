"""What is trained, kept and reported is the user's own network."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import models
import numpy as np
import optax
import pytest
from models import linear, tanh_apply, tanh_init
from reference import jacobians_product

import ntkspec as ns
from ntkspec.models.model import is_inexact

pytestmark = pytest.mark.usefixtures("broadcasting")
CIRCLE = ns.Sphere(1)
X = CIRCLE.grid(48)[0]
Y = X[:, 0]
SGD = {"optimizer": optax.sgd(0.1), "steps": 10}


def in_full(apply, params):
    """The outputs as ntkspec takes them. JAX's default on a GPU has three digits."""
    with jax.default_matmul_precision("highest"):
        return apply(params, X)


def masked_init(key):
    extras = {"key": key, "count": int(jax.random.randint(key, (), 1, 9))}
    return {**tanh_init(key), "mask": jax.random.bernoulli(key, 0.5, (16,)), **extras}


def masked_apply(p, x):
    return tanh_apply({**p, "a": p["a"] * p["mask"] / p["count"]}, x)


def test_state_that_is_not_trained_is_saved(tmp_path):
    network = (masked_init, masked_apply)
    run = ns.train(network, X, Y, seed=3, trainable=is_inexact, **SGD)
    ns.save(run, tmp_path / "run.npz")
    ns.save(ns.load(tmp_path / "run.npz"), tmp_path / "again.npz")
    back = ns.load(tmp_path / "again.npz", network=(masked_init(jax.random.key(1)), masked_apply))
    np.testing.assert_array_equal(back.predict(X), run.predict(X))
    assert back.params["key"] == jax.random.key(3)


def test_each_seed_of_a_sweep_has_its_own_state():
    network = (masked_init, masked_apply)
    settings = {
        "optimizer": optax.sgd(0.5),
        "steps": 2000,
        "tolerance": 0.3,
        "trainable": is_inexact,
    }
    result = ns.sweep(network, lambda k, _: (X, k * Y), [1], [0, 3], runs_at_once=2, **settings)
    alone = [ns.train(network, X, Y, seed=seed, **settings).steps for seed in (0, 3)]
    assert result.steps[0].tolist() == alone


class Stateful(nn.Module):
    @nn.compact
    def __call__(self, x):
        gain = self.variable("constants", "gain", lambda: jnp.full(4, 2.0))
        return nn.Dense(1)(nn.BatchNorm(use_running_average=True)(nn.Dense(4)(x)) * gain.value)


@pytest.mark.parametrize("wrap", ["bound methods", "lambdas", "nested and cast"])
def test_only_flax_params_are_trained(wrap):
    module = Stateful()
    variables = module.init(jax.random.key(0), X)
    network = {
        "bound methods": (module.init, module.apply),
        "lambdas": (variables, lambda v, x: module.apply(v, x)),
        "nested and cast": ([variables], lambda v, x: module.apply(jax.tree.map(jnp.abs, v[0]), x)),
    }[wrap]
    end = ns.train(network, X, Y, optimizer=optax.sgd(0.01), steps=3).params
    end = end[0] if isinstance(end, list) else end
    for name, start in variables.items():
        same = jax.tree.leaves(jax.tree.map(np.array_equal, start, end[name]))
        assert all(same) == (name != "params")


def test_a_plain_dict_with_flax_like_keys_is_trained_whole():
    start = {"params": {"w": np.ones(2)}, "head": {"b": np.ones(())}}
    run = ns.train((start, lambda p, x: linear(p["params"], x) + p["head"]["b"]), X, Y + 2, **SGD)
    assert run.params["head"]["b"] != 1


def test_only_nnx_params_are_trained():
    nnx = models.import_nnx()

    class Gain(nnx.Variable):
        pass

    class Net(nnx.Module):
        def __init__(self):
            self.w, self.gain = nnx.Param(jnp.ones(2)), Gain(jnp.ones(()))

    end = ns.train(
        (Net(), lambda m, x: m.gain[...] * x @ m.w[...]), X, 2 * Y - X[:, 1], **SGD
    ).params
    assert end.gain[...] == 1 and (end.w[...] != 1).all()


def test_complex_parameters_are_trained():
    def apply(z, x):
        return (z[0] * (x[:, 0] + 1j * x[:, 1])).real

    network = (np.zeros(1, complex), apply)
    run = ns.train(network, X, X @ [2, -1], optimizer=optax.sgd(1.0), steps=60)
    np.testing.assert_allclose(run.params, [2 + 1j])
    np.testing.assert_allclose(ns.empirical_kernel(network, X), X @ X.T, rtol=0, atol=1e-15)
    assert run.nonlinearity < 1e-15
    assert ns.measure_decay(network, CIRCLE, [1], n=8, steps=1).eigenvalues == pytest.approx([0.5])


def test_a_python_float_is_trained_unless_it_is_left_out():
    network = ({"w": np.ones(2), "gain": 0.5}, lambda p, x: p["gain"] * linear(p, x))
    assert ns.train(network, X, Y, trainable=is_inexact, **SGD).params["gain"] == 0.5
    assert ns.train(network, X, Y, **SGD).params["gain"] != 0.5


@pytest.mark.parametrize("x64", [False, True])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_the_draw_is_the_users_own(dtype, x64):
    def init(key):
        return jax.random.normal(key, (2,))

    with jax.enable_x64(x64):
        run = ns.train((init, lambda w, x: x @ w), X, Y, dtype=dtype, seed=5, **SGD)
        own = np.asarray(init(jax.random.key(5)))
    np.testing.assert_array_equal(run.initial_params, own.astype(dtype))


def test_so_is_a_draw_inside_apply():
    def apply(w, x):
        return jnp.sin(x @ jax.random.normal(jax.random.key(1), (2, 8))) @ w

    run = ns.train((np.ones(8), apply), X, Y, center=False, **SGD)
    np.testing.assert_allclose(run.predict(X), in_full(apply, run.params), rtol=0, atol=1e-5)
    with pytest.warns(ns.TrainingWarning, match="draws random numbers"):
        ns.train((np.ones(8), apply), X, Y, dtype="float64", **SGD)


def test_the_users_arrays_still_work_in_float32_afterwards():
    features, start = np.ones((2, 3)), {"w": np.ones(3), "order": np.array([2, 0, 1])}

    def apply(p, x):
        return jnp.sin(jnp.asarray(x) @ features)[:, p["order"]] @ p["w"]

    run = ns.train((start, apply), X, Y, center=False, **SGD)
    outputs = run.predict(X)
    np.testing.assert_allclose(in_full(apply, run.params), outputs, rtol=0, atol=1e-5)


def centred(p, x):
    outputs = tanh_apply(p, x)
    return outputs - outputs.mean()


@pytest.mark.parametrize("zero_head", [False, True])
@pytest.mark.parametrize(
    "apply", [centred, lambda p, x: np.tri(12) @ tanh_apply(p, x)], ids=["mean", "graph"]
)
def test_points_that_interact_get_the_kernel_of_the_whole_batch(apply, zero_head):
    x, start = X[:12], tanh_init(jax.random.key(0))
    start = {"w": np.float64(start["w"]), "a": np.float64(start["a"]) * (not zero_head)}
    with jax.enable_x64(True):
        exact = jacobians_product(start, lambda p: apply(p, x)[:, None])[:, 0, :, 0]
    np.testing.assert_allclose(ns.empirical_kernel((start, apply), x), exact, rtol=0, atol=1e-12)


@pytest.mark.long
def test_points_that_interact_are_never_split_into_blocks():
    wide = {"w": np.ones((2, 2048)), "a": np.full(2048, 1e-3)}
    x = np.linspace(0, 1, 20_000)[:, None] * np.ones(2)
    run = ns.train((wide, centred), x, 0 * x[:, 0], center=False, optimizer=optax.sgd(0.1), steps=0)
    outputs = 2.048 * np.tanh(2 * x[:, 0])
    np.testing.assert_allclose(run.predict(x), outputs - outputs.mean(), rtol=0, atol=1e-12)
    assert run.losses[0] == pytest.approx(outputs.var() / 2)


def test_a_centred_run_says_how_to_get_its_numbers():
    run = ns.train((tanh_init, tanh_apply), X, Y, center=True, **SGD)
    for text in (repr(run), run._repr_html_(), ns.Run.params.__doc__):
        assert "initial_params" in text
    with jax.enable_x64(True):
        by_hand = tanh_apply(run.params, X) - tanh_apply(run.initial_params, X)
    np.testing.assert_allclose(run.predict(X), by_hand, rtol=0, atol=1e-14)
    assert "Centred" not in repr(ns.train((tanh_init, tanh_apply), X, Y, center=False, **SGD))


def by_hand(optimizer, steps, params, extras=lambda loss: {}, fast=lambda p: p):
    def loss(p):
        return jnp.mean((linear(p, X.copy()) - X @ np.array([2.0, -1.0])) ** 2) / 2

    @jax.jit
    def step(params, state):
        updates, state = optimizer.update(
            jax.grad(loss)(fast(params)), state, params, **extras(loss)
        )
        return optax.apply_updates(params, updates), state

    with jax.enable_x64(True):
        state = optimizer.init(params)
        for _ in range(steps):
            params, state = step(params, state)
    return jax.tree.map(np.asarray, params), state


START = {"w": np.array([0.3, 0.1])}


def with_optimizer(optimizer, steps=7, **settings):
    run = ns.train(
        (START, linear), X, X @ [2, -1], optimizer=optimizer, steps=steps, center=False, **settings
    )
    if not settings:
        assert run.losses[-1] == pytest.approx(np.mean((run.predict(X) - X @ [2, -1]) ** 2) / 2)
    return run.params["w"]


@pytest.mark.parametrize("wrap", [lambda o: o, lambda o: optax.chain(optax.clip(9.0), o)])
def test_a_schedule_free_run_ends_at_its_evaluation_parameters(wrap):
    optimizer = optax.contrib.schedule_free_adamw(0.1)
    params, state = by_hand(optimizer, 7, START)
    with jax.enable_x64(True):
        exact = np.asarray(optax.contrib.schedule_free_eval_params(state, params)["w"])
    assert np.abs(exact - params["w"]).max() > 0.01
    np.testing.assert_allclose(with_optimizer(wrap(optimizer)), exact, rtol=1e-7)


def test_lookahead_ends_at_its_slow_parameters():
    optimizer = optax.lookahead(optax.sgd(0.3), 3, 0.5)
    params, _ = by_hand(optimizer, 7, optax.LookaheadParams(START, START), fast=lambda p: p.fast)
    np.testing.assert_allclose(with_optimizer(optimizer), params.slow["w"], rtol=1e-12)
    rng, fast, slow = np.random.default_rng(0), START["w"], START["w"]
    for step, b in enumerate(np.split(rng.permutation(48), 8)[:7], start=1):
        fast = fast - 0.3 * (X[b] @ (fast - [2, -1])) @ X[b] / 6
        if step % 3 == 0:
            fast = slow = (fast + slow) / 2
    np.testing.assert_allclose(with_optimizer(optimizer, batch_size=6), slow, rtol=1e-12)


def test_sophia_gets_its_objective():
    optimizer = optax.contrib.sophia(0.1)
    params, _ = by_hand(optimizer, 7, START, lambda loss: {"obj_fn": loss})
    np.testing.assert_allclose(with_optimizer(optimizer), params["w"], rtol=1e-9)


@pytest.mark.parametrize(("opaque", "steps"), [(True, 7), (False, 6)])
def test_sam_ends_on_a_real_step(opaque, steps):
    optimizer = optax.contrib.sam(optax.sgd(0.3), optax.sgd(0.1), opaque_mode=opaque)
    params, _ = by_hand(optimizer, steps, START, lambda f: {"grad_fn": lambda p, _: jax.grad(f)(p)})
    np.testing.assert_allclose(with_optimizer(optimizer), params["w"], rtol=1e-12)


def test_what_an_optimiser_lacks_is_named():
    optimizer = optax.GradientTransformationExtraArgs(
        lambda p: (), lambda g, s, p, *, curvature, **rest: (g, s)
    )
    with pytest.raises(TypeError, match="(?s)curvature.*ntkspec can give it: value"):
        with_optimizer(optimizer)


def test_tokens_train_in_any_spelling():
    model, tokens = nn.Sequential([nn.Embed(5, 3), nn.Dense(1)]), np.arange(5)
    first, *others = (
        ns.train((model.init, model.apply), x, tokens % 2, **SGD).losses
        for x in (tokens, tokens.tolist(), tokens.astype(np.uint8), tokens.astype(float))
    )
    assert first[-1] < first[0]
    np.testing.assert_allclose(others, [first] * 3, rtol=1e-12)  # A GPU scatters in any order.
    with pytest.warns(ns.TrainingWarning, match="before its first step.*token"):
        ns.train(model, tokens + 1, tokens % 2, **SGD)


def test_a_recurrent_network_trains_in_its_own_precision():
    model = nn.Sequential([nn.RNN(nn.GRUCell(4)), lambda h: h[:, -1], nn.Dense(1)])
    x = X.reshape(8, 6, 2)
    run = ns.train((model.init, model.apply), x, x[:, -1, 0], **SGD)
    assert run.losses[-1] < 0.9 * run.losses[0] and "float32" in repr(run)
    with pytest.raises(TypeError, match="dtype='float32'"):
        ns.train(model, x, x[:, -1, 0], dtype="float64", **SGD)


def small_sweep(**settings):
    settings = {"width": 64, "optimizer": optax.sgd(4.0), "steps": 50, "tolerance": 0.3, **settings}
    return ns.sweep(ns.TwoLayerReLU(), lambda k, _: (X, CIRCLE.harmonic(k, X)), [1, 2], **settings)


def test_a_sweep_follows_the_default_device(monkeypatch, cpus):
    device, used, make = cpus[2], set(), jax.make_array_from_callback

    def spy(shape, sharding, *rest):
        used.update(sharding.device_set)
        return make(shape, sharding, *rest)

    monkeypatch.setattr(jax, "make_array_from_callback", spy)
    with jax.default_device(device):
        small_sweep()
    assert used == {device}


def test_calls_run_under_the_users_mesh(cpus):
    alone, run = small_sweep().steps, ns.train((START, linear), X, Y, **SGD)
    with jax.set_mesh(jax.make_mesh((4,), ("data",), devices=cpus)):
        np.testing.assert_array_equal(small_sweep().steps, alone)
        for devices in (None, cpus[:2]):
            again = ns.train((START, linear), X, Y, devices=devices, **SGD)
            np.testing.assert_allclose(again.predict(X), run.predict(X), rtol=0, atol=1e-14)


@pytest.mark.parametrize("make", [jax.random.PRNGKey, jax.random.key])
def test_a_key_is_no_list_of_seeds(make):
    with pytest.raises(TypeError, match="not a JAX key.*seeds=7"):
        small_sweep(seeds=make(7))
    with pytest.raises(TypeError, match="not a JAX key.*seed=7"):
        ns.train((START, linear), X, Y, seed=make(7), **SGD)


def test_rounding_is_named():
    with pytest.warns(ns.TrainingWarning, match="rounding") as caught:
        ns.measure_decay(
            ns.TwoLayerReLU(), CIRCLE, [2], width=4096, n=48, dtype="float32", amplitude=1e-7
        )
    assert len(caught) == 1
    narrow = (tanh_init, lambda p, x: tanh_apply(p, x).astype(jnp.float32))
    with pytest.warns(ns.TrainingWarning, match="rounding"):
        ns.train(narrow, X, 1e-7 * Y, center=True, **SGD)
