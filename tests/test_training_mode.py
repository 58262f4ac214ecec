"""JAX models with batch statistics and dropout, against their libraries' own calls and loops."""

import functools
import pickle

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import models
import numpy as np
import optax
import pytest
from cases import long_after
from compiling import compilations
from reference import assert_close

import ntkspec as ns

RNG = np.random.default_rng(0)
X, LABELS = (3 + RNG.normal(size=(12, 4))).astype(np.float32), RNG.integers(3, size=12)
SEED, STEPS, SGD = 5, 4, optax.sgd(0.1, momentum=0.5)


def cross_entropy(logits, labels):
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


class LinenNet(nn.Module):
    rate: float = 0.3

    @nn.compact
    def __call__(self, x, train):
        h = nn.BatchNorm(use_running_average=not train, momentum=0.7)(nn.Dense(6)(x))
        return nn.Dense(3)(nn.Dropout(self.rate, deterministic=not train)(jnp.tanh(h)))


class Linen:
    """`call` takes what is trained and the state, and gives outputs and new state."""

    def __init__(self, rate=0.3):
        self.module = self.given = LinenNet(rate)
        self.start = self.parts(self.module.init(jax.random.key(SEED), X[:1], train=False))

    def parts(self, variables):
        return variables["params"], variables["batch_stats"]

    def call(self, params, state, x, key, train=True):
        variables = {"params": params, "batch_stats": state}
        outputs, new = self.module.apply(
            variables, x, train, rngs={"dropout": key}, mutable="batch_stats"
        )
        return outputs, new["batch_stats"]


class LinenPair(Linen):
    def __init__(self):
        super().__init__()
        init, apply = self.module.init, self.module.apply
        self.given = functools.partial(init, train=False), functools.partial(apply, train=True)


class NNX:
    def __init__(self):
        self.nnx = nnx = models.import_nnx()
        rngs = nnx.Rngs(0)
        self.given = nnx.Sequential(
            nnx.Linear(4, 6, rngs=rngs),
            nnx.BatchNorm(6, momentum=0.7, rngs=rngs),
            jnp.tanh,
            nnx.Dropout(0.3, rngs=rngs),
            nnx.Linear(6, 3, rngs=rngs),
        )
        self.graph, self.start = nnx.graphdef(self.given), self.parts(self.given)

    def parts(self, module):
        return self.nnx.state(self.nnx.clone(module), self.nnx.Param, ...)

    def call(self, params, state, x, key, train=True):
        module = self.nnx.merge(self.graph, params, state, copy=True)
        if not train:
            module.eval()
        return module(x), self.nnx.state(module, self.nnx.Param, ...)[1]


class EquinoxNet(eqx.Module):
    layers: tuple

    def __init__(self, mode):
        first, last = jax.random.split(jax.random.key(0))
        norm = eqx.nn.BatchNorm(6, "images", momentum=0.7, mode=mode)
        self.layers = (
            eqx.nn.Linear(4, 6, key=first),
            norm,
            eqx.nn.Dropout(0.3),
            eqx.nn.Linear(6, 3, key=last),
        )

    def __call__(self, x, state, key):
        first, norm, drop, last = self.layers
        h, state = norm(first(x), state)
        return last(drop(jnp.tanh(h), key=key)), state


class Equinox:
    def __init__(self, mode="batch"):
        self.given = eqx.nn.make_with_state(EquinoxNet)(mode)
        self.start = self.parts(self.given)

    def parts(self, pair):
        return eqx.filter(pair[0], eqx.is_inexact_array), pair[1]

    def call(self, params, state, x, key, train=True):
        module = eqx.nn.inference_mode(eqx.combine(params, self.given[0]), not train)
        mapped = jax.vmap(module, (0, None, 0), (0, None), axis_name="images")
        return mapped(x, jax.tree.map(lambda a: a, state), jax.random.split(key, len(x)))


def plain_apply(variables, x, key, train=True):
    h = x @ variables["w"][0]
    mean = h.mean(axis=0, keepdims=True) if train else variables["mean"]
    kept = jax.random.bernoulli(key, 0.7, h.shape) / 0.7 if train else 1
    new = {"mean": 0.7 * variables["mean"] + 0.3 * mean}
    return kept * jnp.tanh(h - mean) @ variables["w"][1], new


class Plain:
    def __init__(self):
        weights = [jax.random.normal(jax.random.key(0), shape) for shape in ((4, 6), (6, 3))]
        self.given = {"w": weights, "mean": jnp.zeros((1, 6))}, plain_apply
        self.start = self.parts(self.given[0])

    def parts(self, variables):
        return variables["w"], variables["mean"]

    def call(self, params, state, x, key, train=True):
        outputs, new = plain_apply({"w": params, "mean": state}, x, key, train)
        return outputs, new["mean"]


CASES = [Linen, LinenPair, NNX, Equinox, functools.partial(Equinox, "ema"), Plain]


def key_of(step):
    return jax.random.fold_in(jax.random.key(SEED), step)


def gauss_newton_matrix(case, x, labels):
    params, state = case.start
    flat, unravel = jax.flatten_util.ravel_pytree(params)

    def outputs(flat):
        return case.call(unravel(flat), state, x, key_of(0))[0].ravel()

    @jax.jit
    def matrix(flat):
        rows = jax.jacrev(outputs)(flat)
        hessian = jax.hessian(lambda f: cross_entropy(f.reshape(-1, 3), labels))(outputs(flat))
        return rows.T @ hessian @ rows

    return np.array(matrix(flat), float)


def assert_measures(found, matrix):
    assert found.trace == pytest.approx(np.trace(matrix), rel=1e-4)
    assert found.top == pytest.approx(np.linalg.eigvalsh(matrix)[-1], rel=1e-3)


def numbers(tree):
    is_key = functools.partial(jax.dtypes.issubdtype, b=jax.dtypes.prng_key)
    leaves = [jax.random.key_data(a) if is_key(a.dtype) else a for a in jax.tree.leaves(tree)]
    return np.concatenate([np.ravel(leaf).astype(float) for leaf in leaves])


@pytest.mark.parametrize("make", long_after(3, CASES))
def test_curvature_is_that_of_the_network_that_trains(make):
    case = make()
    before = numbers(eqx.filter(case.given, eqx.is_array)) if make in (NNX, Equinox) else None
    found = ns.curvature(case.given, X, LABELS, loss=cross_entropy, seed=SEED)
    assert_measures(found, gauss_newton_matrix(case, X, LABELS))
    if before is not None:
        np.testing.assert_equal(numbers(eqx.filter(case.given, eqx.is_array)), before)


@pytest.mark.parametrize("make", long_after(2, CASES))
def test_train_takes_the_steps_of_the_librarys_own_loop(make, tmp_path):
    case, seen = make(), []
    (params, state), losses = case.start, []
    moments = SGD.init(params)

    @jax.jit
    def step(params, state, moments, key):
        def loss(params):
            outputs, new = case.call(params, state, X, key)
            return cross_entropy(outputs, LABELS), new

        (value, state), gradient = jax.value_and_grad(loss, has_aux=True)(params)
        updates, moments = SGD.update(gradient, moments)
        return optax.apply_updates(params, updates), state, moments, value

    for t in range(STEPS):
        params, state, moments, value = step(params, state, moments, key_of(t))
        losses.append(float(value))
    run = ns.train(
        case.given, X, LABELS, loss=cross_entropy, optimizer=SGD, steps=STEPS, seed=SEED,
        test=(2 * X, LABELS), callback=lambda _, now: seen.append(now),
    )  # fmt: skip
    assert_close(run.losses[:-1], losses, within=1e-5)
    for found in (run.params, seen[-1]):
        for part, wanted in zip(case.parts(found), (params, state), strict=True):
            np.testing.assert_allclose(numbers(part), numbers(wanted), rtol=1e-4, atol=1e-5)
    predicted = case.call(params, state, 2 * X, key_of(0), train=False)[0]
    assert run.test_losses[-1] == pytest.approx(float(cross_entropy(predicted, LABELS)), rel=1e-4)
    ns.save(run, tmp_path / "run.npz")
    for each in (run, ns.load(tmp_path / "run.npz", network=case.given)):
        assert_close(each.predict(2 * X), np.asarray(predicted), within=1e-4)


@pytest.mark.long
def test_each_batch_of_a_loader_has_its_own_statistics():
    case = Linen(rate=0.0)
    batches = [(X[:5], LABELS[:5]), (3 * X[5:10], LABELS[5:10]), (X[10:], LABELS[10:])]
    matrix = sum(gauss_newton_matrix(case, *batch) for batch in batches[:2]) / 2
    assert_measures(ns.curvature(case.given, batches, loss=cross_entropy, seed=SEED), matrix)


@pytest.mark.parametrize("library", ["plain", "nnx"])
def test_each_batch_has_its_own_mask(library):
    """With one mask for all the batches, the 64 equal rows would have a kernel of rank 1."""
    network = np.zeros(400), lambda w, x, key: 2 * jax.random.bernoulli(key, 0.5, x.shape) * x @ w
    if library == "nnx":
        nnx = models.import_nnx()
        rngs = nnx.Rngs(0)
        network = nnx.Sequential(nnx.Dropout(0.5, rngs=rngs), nnx.Linear(400, 1, rngs=rngs))
    x = 1 + 1e-3 * RNG.normal(size=(64, 400))
    found = ns.curvature(network, x, np.zeros(64), batch_size=1)
    assert (found.top, found.trace) == pytest.approx((400, 800), rel=0.06)


def test_minibatches_train_and_move_the_statistics():
    x = RNG.normal(size=(100, 4)) + 3
    labels = (x[:, 0] > x[:, 1]).astype(int)
    run = ns.train(
        LinenNet(), x, labels, loss="cross_entropy", optimizer=optax.adam(0.03), steps=400,
        batch_size=16, target_loss=0.1,
    )  # fmt: skip
    logits = LinenNet().apply(run.params, x, train=False)
    assert run.converged and cross_entropy(logits, labels) <= 0.1
    assert_close(pickle.loads(pickle.dumps(run)).predict(x), logits, within=1e-4)


@pytest.mark.parametrize("make", long_after(1, [Equinox, Linen, NNX]))
def test_a_monitor_follows_the_state_and_compiles_once(make):
    case, kept = make(), []
    settings = {"loss": cross_entropy, "seed": SEED}
    ns.train(
        case.given,
        X,
        LABELS,
        optimizer=SGD,
        steps=2,
        callback=lambda _, p: kept.append(p),
        **settings,
    )
    watch = ns.KernelMonitor(case.given, X, LABELS, **settings)
    watch.record(0, kept[0])
    watch.record(1, kept[1])
    with compilations() as compiled:
        watch.record(2, kept[2])
    case.start = case.parts(kept[2])
    assert watch.trace[2] == pytest.approx(np.trace(gauss_newton_matrix(case, X, LABELS)), rel=1e-4)
    assert not compiled


@pytest.mark.long
@pytest.mark.parametrize("make", [NNX, Equinox])
def test_statistics_that_were_never_updated_are_not_trusted(make):
    def for_inference(given):
        if make is Equinox:
            return eqx.nn.inference_mode(given)
        (given := case.nnx.clone(given)).eval()
        return given

    case, settings = make(), {"loss": cross_entropy, "seed": SEED}
    fresh = ns.curvature(for_inference(case.given), X, LABELS, **settings)
    assert_measures(fresh, gauss_newton_matrix(case, X, LABELS))
    trained = ns.train(case.given, X, LABELS, optimizer=SGD, steps=2, **settings).params
    case.start, case.call = case.parts(trained), functools.partial(case.call, train=False)
    found = ns.curvature(for_inference(trained), X, LABELS, **settings)
    assert_measures(found, gauss_newton_matrix(case, X, LABELS))


@pytest.mark.parametrize("make", [Linen, NNX, Equinox, Plain])
def test_what_needs_one_function_refuses_and_names_no_stand_in(make):
    given = make().given
    for call in (ns.forecast, ns.gauss_newton):
        with pytest.raises(ValueError, match="training mode.*find_learning_rate") as refusal:
            call(given, X, LABELS, steps=1)
        assert "eval" not in str(refusal.value) and "inference" not in str(refusal.value)
    with pytest.raises(ValueError, match="center=True cannot be right"):
        ns.train(given, X, LABELS, optimizer=SGD, steps=1, center=True)


def test_the_state_of_terms_goes_through_each_in_turn():
    nnx = models.import_nnx()
    norm = nnx.BatchNorm(4, momentum=0.5, rngs=nnx.Rngs(0))
    terms = {name: ns.Term(lambda m, x: m(x), x) for name, x in {"a": X, "b": 3 * X[:5]}.items()}
    run = ns.train(norm, terms, optimizer=SGD, steps=1)
    assert_close(run.params.mean[...], X.mean(axis=0) / 4 + 3 * X[:5].mean(axis=0) / 2, 1e-6)


def test_a_second_result_that_is_no_state_is_refused():
    with pytest.raises(TypeError, match="must be one array"):
        ns.curvature(({"w": np.ones(4)}, lambda p, x: (x @ p["w"], x)), X, LABELS)


class OffByDefault(LinenNet):
    def __call__(self, x, train=False):
        return super().__call__(x, train)


def test_a_flag_that_is_off_by_default_is_on_for_the_calls_about_training():
    found = ns.curvature(OffByDefault(), X, LABELS, loss=cross_entropy, seed=SEED)
    assert_measures(found, gauss_newton_matrix(Linen(), X, LABELS))
    run = ns.train(OffByDefault(), X, LABELS, optimizer=SGD, steps=1)
    assert run.params["batch_stats"]["BatchNorm_0"]["mean"].all()
    assert ns.forecast(OffByDefault(), X, LABELS, steps=1, learning_rate=1e-6).losses[0] > 0


def test_a_module_whose_attribute_says_training_predicts_without_dropout():
    x = models.INPUTS["conv"]
    run = ns.train(models.LinenConv(train=True), x, np.arange(len(x)), optimizer=SGD, steps=2)
    assert_close(run.predict(x), np.asarray(models.LinenConv().apply(run.params, x)), within=1e-5)
