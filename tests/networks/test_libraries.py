import collections
import dataclasses
import functools

import equinox as eqx
import flax.linen as nn
import jax
import models
import numpy as np
import optax
import pytest
from cases import long, long_after
from compiling import compilations
from models import INPUTS, LABELS
from reference import assert_close, jacobians_product

import ntkspec as ns

pytestmark = pytest.mark.usefixtures("broadcasting")
SHORT = {"optimizer": optax.sgd(0.1), "steps": 2}


def decayed():
    return optax.adamw(0.01, weight_decay=0.5, mask=lambda p: jax.tree.map(lambda a: a.ndim > 1, p))


@pytest.mark.parametrize("kind", [long("mlp"), "conv", long("transformer")])
@pytest.mark.parametrize("library", long_after(1, [models.Linen, models.NNX, models.Equinox]))
def test_real_models_train_as_in_their_own_library(library, kind, tmp_path):
    case = library(kind)
    before = [np.array(a) for a in jax.tree.leaves(case.given) if eqx.is_inexact_array(a)]

    def train():
        settings = {"steps": 8, "loss": "cross_entropy", "center": False}
        return ns.train(case.given, case.x, LABELS, optimizer=decayed(), **settings)

    run, kernel = train(), ns.empirical_kernel(case.given, case.x)
    with compilations() as seen:
        train()
    assert not seen
    with jax.enable_x64(True):
        losses, outputs = case.loop(decayed(), 8)
        exact = jacobians_product(*case.function())
        np.testing.assert_allclose(case.outputs(run.params), outputs, rtol=0, atol=1e-9)
    np.testing.assert_allclose(run.losses[:-1], losses, rtol=1e-9)
    np.testing.assert_allclose(run.predict(case.x), outputs, rtol=0, atol=1e-9)
    # NNX attends through jax.nn.dot_product_attention, whose softmax is always in float32.
    narrows = library is models.NNX and kind == "transformer"
    rounding = np.finfo(np.float32).eps if narrows else 1e-12
    np.testing.assert_allclose(kernel, exact, rtol=0, atol=rounding * exact.max())
    after = [a for a in jax.tree.leaves(case.given) if eqx.is_inexact_array(a)]
    np.testing.assert_equal(before, list(map(np.array, after)))

    ns.save(run, tmp_path / "run.npz")
    back = ns.load(tmp_path / "run.npz", network=library(kind).given)
    np.testing.assert_array_equal(back.predict(case.x), run.predict(case.x))


@pytest.mark.long
def test_a_trained_equinox_model_is_called_like_any_other():
    case = models.Equinox("transformer")
    run = ns.train(case.given, case.x, LABELS, center=False, **SHORT)
    for outputs in (jax.vmap(run.params)(case.x), case.outputs(run.params)):
        np.testing.assert_allclose(outputs, run.predict(case.x), rtol=0, atol=1e-5)
    onwards = ns.train(run.params, case.x, LABELS, center=False, **SHORT)
    assert onwards.losses[0] == pytest.approx(run.losses[-1], rel=1e-12)


class Flagged(nn.Module):
    @nn.compact
    def __call__(self, x, train):
        return nn.Dense(10)(nn.Dropout(0.5, deterministic=not train)(x.reshape(len(x), -1)))


def nnx_training(**modes):
    model = models.nnx_model("conv")
    model.set_attributes(**modes)
    return model


def pair(module, **flags):
    return functools.partial(module.init, **flags), functools.partial(module.apply, **flags)


def equinox_training():
    return eqx.nn.make_with_state(models.EquinoxConv)(jax.random.key(0))


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: models.LinenConv(train=True), "training mode"),
        (lambda: pair(Flagged(), train=True), "draws random numbers"),
        (Flagged, "draws random numbers"),
        long(lambda: nnx_training(deterministic=True), "updates its state"),
        (lambda: nnx_training(use_running_average=True), "draws random numbers"),
        (lambda: (nnx_training(deterministic=False), lambda m, x: m(x)), "draws random numbers"),
        (equinox_training, "training mode"),
        (
            lambda: eqx.nn.Sequential(
                [
                    eqx.nn.Lambda(jax.numpy.ravel),
                    eqx.nn.Dropout(),
                    eqx.nn.Linear(32, 10, key=jax.random.key(0)),
                ]
            ),
            "draws random",
        ),
        (lambda: eqx.nn.inference_mode(equinox_training()[0]), r"\(model, state\)"),
    ],
)
def test_a_forecast_refuses_training_mode(make, cause):
    with pytest.raises(ValueError, match=cause):
        ns.forecast(make(), INPUTS["conv"], LABELS, steps=1)


@pytest.mark.long
def test_the_kernel_has_batch_statistics_under_jit_too():
    model, x = nnx_training(deterministic=True), INPUTS["conv"].astype(np.float32)
    traced = models.import_nnx().jit(ns.empirical_kernel)(model, x)
    assert_close(traced, ns.empirical_kernel(model, x), within=1e-4)
    model.eval()
    assert not np.allclose(traced, ns.empirical_kernel(model, x), rtol=0.1)


def test_inference_mode_trains_centred():
    bound = models.LinenConv().bind(models.Linen("conv").variables)
    own_state = eqx.nn.inference_mode(models.EquinoxConv(jax.random.key(0)))
    for network in (pair(Flagged(), train=False), bound, own_state):
        run = ns.train(
            network,
            INPUTS["conv"],
            LABELS,
            **SHORT | {"optimizer": optax.sgd(1e-7), "center": True},
        )
        assert run.losses[-1] < run.losses[0] == pytest.approx(0.5)
    np.testing.assert_equal(
        *(jax.tree.leaves(m.norm.ema_state_index) for m in (run.params, run.initial_params))
    )


def moved(run):
    start, end = (
        jax.tree.leaves(eqx.filter(p, eqx.is_inexact_array))
        for p in (run.initial_params, run.params)
    )
    return [bool((a != b).any()) for a, b in zip(start, end, strict=True)]


def test_filters_choose_what_is_trained():
    x, mlp = INPUTS["mlp"], models.Equinox("mlp").given
    spec = eqx.tree_at(lambda m: m.layers[1].bias, jax.tree.map(lambda _: False, mlp), True)
    for network, trainable, expected in [
        (models.LinenMLP(), lambda path, leaf: "Dense_1" in path, [0, 0, 1, 1]),
        (models.LinenMLP(), lambda leaf: leaf.ndim == 1, [1, 0, 1, 0]),
        (models.LinenMLP(), {"params": {"Dense_0": True, "Dense_1": False}}, [1, 1, 0, 0]),
        (mlp, spec, [0, 0, 0, 1]),
    ]:
        assert moved(ns.train(network, x, LABELS, trainable=trainable, **SHORT)) == expected
    last_bias = ns.empirical_kernel(mlp, x, trainable=spec)
    np.testing.assert_array_equal(last_bias, np.ones((6, 1, 6, 1)) * np.eye(10)[:, None])
    with pytest.raises(ValueError, match="params/Dense_0/kernel"):
        ns.train(models.LinenMLP(), x, LABELS, trainable=False, **SHORT)


def test_a_type_of_nnx_variable_is_a_filter():
    nnx = models.import_nnx()
    lora = nnx.LoRALinear(4, 10, lora_rank=2, rngs=nnx.Rngs(0))
    run = ns.train(lora, INPUTS["mlp"], LABELS, trainable=nnx.LoRAParam, **SHORT)
    assert moved(run) == [0, 0, 1, 1]


def test_a_mask_for_optax_is_written_as_in_the_library():
    labels = {"Dense_0": "frozen", "Dense_1": "free"}
    optimizer = optax.partition({"frozen": optax.set_to_zero(), "free": optax.sgd(0.1)}, labels)
    run = ns.train(models.LinenMLP(), INPUTS["mlp"], LABELS, optimizer=optimizer, steps=2)
    assert moved(run) == [False, False, True, True]


Batch = collections.namedtuple("Batch", "tokens mask scale")


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Record:
    tokens: np.ndarray
    mask: np.ndarray
    scale: np.ndarray


@pytest.mark.parametrize(
    ("pack", "unpack"),
    [
        (lambda *a: dict(zip("abc", a, strict=True)), lambda x: (x["a"], x["b"], x["c"])),
        (lambda *a: a, tuple),
        (lambda *a: list(a), tuple),
        (Batch, lambda x: (x.tokens, x.mask, x.scale)),
        (Record, lambda x: (x.tokens, x.mask, x.scale)),
    ],
)
def test_inputs_may_be_a_pytree(pack, unpack, tmp_path):
    tokens, table = INPUTS["transformer"], np.linspace(0, 1, 11)
    mask, scale = tokens % 2 == 0, np.full(tokens.shape, 200, np.uint8)

    def apply(table, x):
        tokens, mask, scale = unpack(x)
        return (table[tokens] * ~mask * (scale + scale) / 400).sum(axis=1)  # uint8 would overflow

    x, network = pack(tokens, mask, scale), (table, apply)
    counts = (np.eye(11)[tokens] * ~mask[..., None]).sum(axis=1)
    np.testing.assert_allclose(ns.empirical_kernel(network, x), counts @ counts.T)
    run = ns.train(network, x, LABELS, center=False, batch_size=4, test=(x, LABELS), **SHORT)
    ns.save(run, tmp_path / "run.npz")
    back = ns.load(tmp_path / "run.npz", network=network)
    np.testing.assert_allclose(back.predict(x), counts @ run.params)
    assert back.kernel_drift == 0 and back.test_losses[-1] == run.test_losses[-1]
    with pytest.raises(ValueError, match=r"lengths \[3, 6\]"):
        ns.train(network, {"a": tokens, "b": mask[:3]}, LABELS, **SHORT)


def test_an_output_for_every_token():
    model, tokens = nn.Sequential([nn.Embed(11, 4), nn.Dense(11)]), INPUTS["transformer"]
    x, y = tokens[:, :-1], tokens[:, 1:]
    run = ns.train(model, x, y, loss="cross_entropy", center=False, **SHORT)
    with jax.enable_x64(True):
        exact = optax.softmax_cross_entropy_with_integer_labels(run.predict(x), y).mean()
    assert run.losses[-1] == pytest.approx(float(exact)) and run.losses[-1] < run.losses[0]


def test_a_custom_backward_pass():
    @jax.custom_vjp
    def doubled(w):
        return w

    doubled.defvjp(lambda w: (w, None), lambda _, g: (2 * g,))
    network = (np.ones(2), lambda w, x: x @ doubled(w))
    d = ns.measure_decay(network, ns.Sphere(1), [1], n=8, steps=0, learning_rate=0.1)
    assert d.eigenvalues == pytest.approx([4 * 0.5])
