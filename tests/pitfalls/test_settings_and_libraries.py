"""JAX's settings and each library's ways change no result in silence."""

import json
import subprocess
import sys

import equinox as eqx
import jax
import jax.numpy as jnp
import models
import numpy as np
import optax
import pytest
from models import INPUTS, LABELS, tanh_apply, tanh_init

import ntkspec as ns
from ntkspec.training import engines
from ntkspec.training.engines import blocked

pytestmark = pytest.mark.usefixtures("broadcasting")
X = ns.Sphere(1).sample(40)
Y, SGD = np.sin(3 * X[:, 0]), {"optimizer": optax.sgd(0.1), "steps": 3}
ASKING = {
    "sam": optax.contrib.sam(optax.sgd(2.0), optax.sgd(0.1), opaque_mode=True),
    "lbfgs": optax.lbfgs(),
    "sophia": optax.contrib.sophia(0.1, update_interval=2),
}


@pytest.mark.long
@pytest.mark.parametrize("name", ASKING)
def test_every_engines_derivative_is_its_gradient(name, monkeypatch):
    def losses(engine):
        settings = {"width": 16, "optimizer": ASKING[name], "steps": 6, "engine": engine}
        return ns.train(ns.TwoLayerReLU(), X, Y, **settings).losses

    dense = losses("dense")
    assert dense[-1] < 0.9 * dense[0]
    for engine in engines._known().keys() - {"dense"}:
        np.testing.assert_allclose(losses(engine), dense, rtol=1e-9, err_msg=engine)
    if name != "sam":
        monkeypatch.setattr(blocked.Blocked, "shape", blocked.Shape(32, is_fused=True))
        np.testing.assert_allclose(losses("blocked"), dense, rtol=1e-9)


def test_the_filters_of_nnx_mean_what_they_do_in_flax():
    nnx = models.import_nnx()
    rngs = nnx.Rngs(0)
    model = nnx.Sequential(
        nnx.LoRALinear(4, 3, lora_rank=2, rngs=rngs), nnx.Linear(3, 10, rngs=rngs)
    )
    start = {**SGD, "steps": 0}
    for chosen in (
        nnx.Not(nnx.LoRAParam),
        nnx.All(nnx.Param, nnx.PathContains("kernel")),
        (nnx.LoRAParam, nnx.PathContains(1)),
        nnx.Any(lambda path, _: path[-1] == "bias"),
    ):
        wanted = [leaf.shape for leaf in jax.tree.leaves(nnx.state(model, chosen))]
        for given in (
            (model, INPUTS["mlp"], LABELS),
            (model, ns.Term(lambda m, x: m(x), INPUTS["mlp"])),
            ((model, lambda m, x: m(x)), INPUTS["mlp"], LABELS),
        ):
            trained = ns.train(*given, trainable=chosen, **start).trajectory.end
            assert [leaf.shape for leaf in trained] == wanted


def test_spectral_norm_of_nnx_moves_its_vector_in_training_mode():
    nnx = models.import_nnx()
    model = nnx.SpectralNorm(nnx.Linear(4, 10, rngs=nnx.Rngs(0)), rngs=nnx.Rngs(1))
    with pytest.raises(ValueError, match="updates its state"):
        ns.forecast(model, INPUTS["mlp"], LABELS, steps=1)
    run = ns.train(model, INPUTS["mlp"], LABELS, **SGD)
    before, after = (jax.tree.leaves(nnx.state(m, nnx.BatchStat)) for m in (model, run.params))
    assert run.losses[-1] < run.losses[0] and not np.allclose(before[-1], after[-1])
    assert [leaf.shape for leaf in run.trajectory.end] == [(10,), (4, 10)]
    model.eval()
    assert ns.train(model, INPUTS["mlp"], LABELS, center=True, **SGD).losses[-1] < 0.5


def test_spectral_norm_of_equinox_moves_its_vectors_in_training_mode():
    key = jax.random.key(0)
    make = eqx.nn.make_with_state(eqx.nn.SpectralNorm)
    model, state = make(eqx.nn.Linear(4, 10, key=key), "weight", key=key)
    with pytest.raises(ValueError, match="updates its state"):
        ns.forecast((model, state), INPUTS["mlp"], LABELS, steps=1)
    run = ns.train((model, state), INPUTS["mlp"], LABELS, **SGD)
    assert not np.allclose(jax.tree.leaves(state)[0], jax.tree.leaves(run.params[1])[0])
    frozen = eqx.nn.inference_mode(model), state
    assert ns.train(frozen, INPUTS["mlp"], LABELS, center=True, **SGD).losses[-1] < 0.5


class Splitting(eqx.Module):
    w: jax.Array
    drop: eqx.nn.Dropout

    def __call__(self, x, *, key):
        first, second = jax.random.split(key)
        return self.drop(self.drop(x, key=first), key=second) @ self.w


def test_an_equinox_model_may_split_a_key_that_it_does_not_use():
    model = Splitting(jnp.ones(2), eqx.nn.Dropout(0.5))
    kernel = ns.empirical_kernel(eqx.nn.inference_mode(model), X)
    np.testing.assert_allclose(kernel, X @ X.T, rtol=0, atol=1e-15)
    with pytest.raises(ValueError, match="draws random numbers"):
        ns.forecast(model, X, Y, steps=1)


def test_a_file_refuses_other_code_of_the_same_shapes(tmp_path):
    ns.save(ns.train((tanh_init, tanh_apply), X, Y, **SGD), tmp_path / "run.npz")
    with pytest.raises(ValueError, match="not the one that .* was trained with"):
        ns.load(
            tmp_path / "run.npz", network=(tanh_init, lambda p, x: jnp.sin(x @ p["w"]) @ p["a"])
        )
    graph = (tanh_init, lambda p, x: np.tri(40) @ tanh_apply(p, x) / 40)
    run = ns.train(graph, X, Y, **SGD)
    ns.save(run, tmp_path / "graph.npz")
    assert ns.load(tmp_path / "graph.npz", network=graph).kernel_drift == run.kernel_drift
    with pytest.raises(ValueError, match="not the one"):
        ns.load(tmp_path / "graph.npz", network=(tanh_init, tanh_apply))


def test_a_program_knows_the_settings_that_it_was_traced_under(tmp_path):
    def features(x):
        return jnp.sin(x @ jax.random.normal(jax.random.key(1), (2, 8), jnp.float32))

    network, kernels = (np.ones(8), lambda w, x: features(x) @ w), []
    for partitionable in (True, False):
        with jax.threefry_partitionable(partitionable):
            kernels.append(ns.empirical_kernel(network, X))
            np.testing.assert_allclose(kernels[-1], features(X) @ features(X).T, rtol=0, atol=1e-5)
            ns.sweep(
                network, lambda *_: (X, Y), [1], checkpoint=tmp_path / str(partitionable), **SGD
            )
    assert np.abs(kernels[0] - kernels[1]).max() > 0.1
    with pytest.raises(FileExistsError, match="the network changed"):
        ns.sweep(network, lambda *_: (X, Y), [1], checkpoint=tmp_path / "False", **SGD)


def plant_77_steps(checkpoint):
    record = json.loads(checkpoint.read_text())
    checkpoint.write_text(json.dumps({**record, "runs": [[0, 77, "converged"]]}))


def test_a_network_with_a_callback(tmp_path):
    def apply(w, x):
        return jax.pure_callback(np.sin, jax.typeof(x), x, vmap_method="expand_dims") @ w

    def sweep(**dtype):
        path = tmp_path / "sweep.json"
        return ns.sweep(
            (np.ones(2), apply), lambda *_: (X, Y), [1], checkpoint=path, **dtype, **SGD
        )

    with pytest.raises(ValueError, match='pass dtype="float32"'):
        sweep()
    sweep(dtype="float32")
    plant_77_steps(tmp_path / "sweep.json")
    assert sweep(dtype="float32").steps[0, 0] == 77


@pytest.mark.long
def test_another_process_resumes_its_checkpoint(tmp_path):
    code = f"""
import jax, numpy as np, optax, ntkspec as ns
apply = lambda w, x: jax.pure_callback(np.sin, jax.typeof(x), x, vmap_method="expand_dims") @ w
s = ns.sweep((np.ones(2), apply), lambda *_: (np.eye(2), np.ones(2)), [1], optimizer=optax.sgd(0.1),
             steps=3, dtype="float32", checkpoint={str(tmp_path / "sweep.json")!r})
print(s.steps[0, 0])
"""
    command = [sys.executable, "-W", "error", "-c", code]
    subprocess.run(command, check=True)
    plant_77_steps(tmp_path / "sweep.json")
    assert float(subprocess.check_output(command)) == 77


def test_strict_promotion_and_jaxs_names_for_precision():
    settings = {"width": 16, "dtype": "float32", **SGD}
    plain = ns.train(ns.TwoLayerReLU(), X, Y, engine="dense", **settings).losses
    kernel = ns.empirical_kernel(ns.MLP(1, b_std=0.1), X, width=4)
    with jax.numpy_dtype_promotion("strict"):
        masked = ns.train(
            ns.TwoLayerReLU(), X, Y, engine="masked", precision="bfloat16", **settings
        )
        np.testing.assert_array_equal(ns.empirical_kernel(ns.MLP(1, b_std=0.1), X, width=4), kernel)
    np.testing.assert_allclose(masked.losses, plain, rtol=1e-5)


def test_a_custom_backward_pass_under_custom_vjp3():
    before = jax.config.jax_custom_vjp3
    jax.config.update("jax_custom_vjp3", True)
    try:
        doubled = jax.custom_vjp(lambda w: w)
        doubled.defvjp(lambda w: (w, None), lambda _, g: (2 * g,))
        network = (np.ones(2), lambda w, x: x @ doubled(w))
        kernel, f = (
            ns.empirical_kernel(network, X),
            ns.forecast(network, X, 0 * Y, steps=1, center=True),
        )
    finally:
        jax.config.update("jax_custom_vjp3", before)
    np.testing.assert_allclose(kernel, 4 * X @ X.T, rtol=0, atol=1e-14)
    assert f.max_learning_rate == pytest.approx(2 / np.linalg.eigvalsh(kernel / 40)[-1])


@pytest.mark.parametrize("loss", ["cross_entropy", "squared"])
def test_a_classifier_that_collapses_to_chance_is_warned_of(loss):
    x = np.random.default_rng(0).random((200, 5))
    labels, net = x[:, :4].argmax(axis=1), ns.MLP(2, b_std=1.0, outputs=4)
    settings = {"width": 8, "loss": loss, "steps": 300, "batch_size": 8, "center": False}

    def run_at(rate):
        return ns.train(
            net, x, labels, optimizer=optax.inject_hyperparams(optax.adam)(rate), **settings
        )

    with pytest.warns(ns.TrainingWarning, match="collapsed"):
        assert len(set(run_at(1.5).predict(x).argmax(axis=1))) == 1
    assert (run_at(0.03).predict(x).argmax(axis=1) == labels).mean() > 0.6
    assert run_at(1e-7).status == "step_cap"  # It is at chance too, but only for being slow.
