import inspect
import json
import os
import pickle
import runpy
import shutil
from pathlib import Path

import jax
import numpy as np
import optax
import pytest

import ntkspec as ns
from ntkspec.boundary import storage
from ntkspec.files import records
from ntkspec.paper import report

V1 = Path(__file__).with_name("data") / "v1"
V2 = V1.with_name("v2")
X = ns.Sphere(1).sample(8)


def test_spectrum_comes_back_whole(tmp_path):
    with pytest.warns(ns.SpectrumWarning):
        s = ns.spectrum(ns.TwoLayerReLU(bias=False).ntk, ns.Sphere(99), 40, "quadrature")
    ns.save(s, tmp_path / "new" / "s")
    back = ns.load(str(tmp_path / "new" / "s"))
    assert (back.domain, back.trace, repr(back)) == (s.domain, s.trace, repr(s))
    for name in ("eigenvalues", "log_eigenvalues", "errors", "estimates", "null", "resolved"):
        np.testing.assert_array_equal(getattr(back, name), getattr(s, name))


@pytest.mark.parametrize(
    ("network", "x", "width", "is_code"),
    [
        (ns.MLP(2, "erf", b_std=0.1), X, 8, False),
        (ns.FourierFeatures(ns.TwoLayerReLU(), [1, 3], [1, 2]), X[:, 0], 8, False),
        (ns.MLP(1, lambda u: u**3), X, 8, True),
        (ns.standard_mlp(2, 8), X, None, True),
    ],
)
def test_run_predicts_after_loading(network, x, width, is_code, tmp_path):
    run = ns.train(network, x, X[:, 1], width=width, optimizer=optax.sgd(1e-3), steps=5)
    ns.save(run, tmp_path / "run.npz")
    ns.save(ns.load(tmp_path / "run.npz"), tmp_path / "again.npz")
    if is_code:
        with pytest.raises(ValueError, match="network="):
            ns.load(tmp_path / "again.npz").predict(x)
    back = ns.load(tmp_path / "again.npz", network=network if is_code else None)
    np.testing.assert_array_equal(back.losses, run.losses)
    np.testing.assert_array_equal(back.predict(x), run.predict(x))


def test_version_1_keeps_opening(tmp_path):
    s = ns.load(V1 / "spectrum.npz")
    np.testing.assert_allclose(s.eigenvalues, [1 / 16, 1 / 12, 7 / 256, 0, 7 / 3072], rtol=1e-13)
    run, (v, _) = ns.load(V1 / "run.npz"), ns.Torus(1).grid(8)
    assert np.mean((run.predict(v) - v[:, 0]) ** 2) / 2 == pytest.approx(run.losses[-1])
    decay = ns.load(V1 / "decay.npz")
    np.testing.assert_allclose(decay.predicted[1], 1 - decay.learning_rate * decay.eigenvalues)
    assert len(decay.gaps) == 4
    sweep, x = ns.load(V1 / "sweep.npz"), ns.Sphere(1).grid(16)[0]
    shutil.copytree(V1, tmp_path, dirs_exist_ok=True)
    with pytest.warns(ns.TrainingWarning, match="format 1"):
        resumed = ns.sweep(
            ns.TwoLayerReLU(),
            lambda k, seed: (x, ns.Sphere(1).harmonic(k, x)),
            [1, 2],
            width=64,
            optimizer=optax.sgd(4.0),
            steps=200,
            tolerance=0.3,
            checkpoint=tmp_path / "checkpoint.json",
        )
    np.testing.assert_array_equal(resumed.steps, sweep.steps)
    page = report.write(tmp_path).read_text()
    assert "The bound for cos kθ" in page and "25 of 25" in page


@pytest.fixture(scope="module")
def own():
    return runpy.run_path(V1 / "networks.py")


@pytest.mark.parametrize("name", ["batch_stats", "equinox", "masked"])
def test_version_1_runs_of_own_networks_predict_as_they_did(name, own, tmp_path):
    exact = json.loads((V1 / "run-predictions.json").read_text())[name]
    network, again = own[name], tmp_path / "again.npz"
    ns.save(ns.load(V1 / f"run-{name}.npz"), again)
    if name == "masked":
        with pytest.warns(ns.TrainingWarning, match="did not keep mask"):
            ns.load(again, network=network)
        with jax.enable_x64(True):
            network = (network[0](jax.random.key(3)), network[1])
    for path in (V1 / f"run-{name}.npz", again):
        run = ns.load(path, network=network)
        np.testing.assert_allclose(run.predict(own["X"]), exact, rtol=0, atol=1e-14)
    ns.save(run, again)
    np.testing.assert_allclose(
        ns.load(again, network=network).predict(own["X"]), exact, rtol=0, atol=1e-14
    )
    with pytest.raises(ValueError, match="shapes of this network"):
        ns.load(again, network=ns.standard_mlp(1, 3))


def test_a_version_1_checkpoint_of_an_own_network_goes_on(own, tmp_path):
    path, record = tmp_path / "own.json", json.loads((V1 / "checkpoint-own.json").read_text())
    path.write_text(json.dumps({**record, "runs": [[0, 77, "converged"]]}))
    with pytest.raises(FileExistsError, match="optimizer"):
        own["own_sweep"](checkpoint=path, optimizer=optax.sgd(0.3))
    with pytest.warns(ns.TrainingWarning, match="format 1"):
        first = own["own_sweep"](checkpoint=path).steps
    assert first[0] == 77 and own["own_sweep"](checkpoint=path).steps.tolist() == first.tolist()


def test_version_2_keeps_opening(own):
    run = ns.load(V2 / "run.npz")
    residual = run.predict(2 * own["X"]) - np.eye(3)[[0, 1, 2] * 2]
    assert run.test_losses[-1] == pytest.approx((residual**2).sum(axis=1).mean() / 2)
    masked = ns.load(V2 / "run-masked.npz", network=own["masked"])
    assert masked.losses[-1] == pytest.approx(
        np.mean((masked.predict(own["X"]) - own["Y"]) ** 2) / 2
    )
    assert ns.max_learning_rate(ns.load(V2 / "spectrum.npz")) == pytest.approx(
        ns.max_learning_rate(ns.spectrum(ns.MLP(20).ntk, ns.Hypercube(16), 16))
    )


@pytest.mark.parametrize("name", ["forecast", "forecast-adam"])
def test_a_version_2_forecast_answers_as_it_did(name, tmp_path):
    shown = json.loads((V2 / "forecasts.json").read_text())[name]
    ns.save(ns.load(V2 / f"{name}.npz"), tmp_path / "again.npz")
    for f in map(ns.load, (V2 / f"{name}.npz", tmp_path / "again.npz")):
        assert f.products == shown["products"] and ("Adam" in repr(f)) == ("adam" in name)
        assert f.max_learning_rate == pytest.approx(shown["max_learning_rate"], rel=1e-12)
        np.testing.assert_allclose(f.predict(33), shown["prediction"], rtol=1e-10)
        np.testing.assert_allclose(f.at(f.learning_rate).losses, f.losses, rtol=1e-10)
        other, wanted = f.at(f.learning_rate / 2, 0.3, steps=50), shown["other"]
        assert other.best_step == wanted["best_step"]
        assert other.max_learning_rate == pytest.approx(wanted["max_learning_rate"], rel=1e-12)
        for curve in ("losses", "test_losses"):
            found = getattr(other, curve)[[0, 10, -1]]
            np.testing.assert_allclose(found, wanted[curve], rtol=1e-10)


@pytest.mark.parametrize("name", ["monitor", "monitor-torus", "monitor-map"])
def test_a_version_2_monitor_goes_on(name, tmp_path):
    """Each record left half of what the one before it did."""
    ns.save(ns.load(V2 / f"{name}.npz"), tmp_path / "again.npz")
    monitor = ns.load(tmp_path / "again.npz")
    with np.load(V2 / f"{name}.npz") as saved:
        np.testing.assert_array_equal(monitor.power, saved["result.power"])
        monitor.record(3, 0.875 * saved["result.y"])
    shares = 0.25 ** np.arange(4)[:, None]
    np.testing.assert_allclose(monitor.power, shares * monitor.target_power, rtol=0, atol=1e-14)


def test_a_version_2_checkpoint_goes_on(own, tmp_path):
    record = json.loads((V2 / "checkpoint.json").read_text())
    record["versions"]["ntkspec"], record["runs"] = "earlier", [[0, 77, "converged"]]
    (tmp_path / "own.json").write_text(json.dumps(record))
    with pytest.warns(ns.TrainingWarning, match="other versions"):
        assert own["own_sweep"](checkpoint=tmp_path / "own.json").steps[0] == 77


def test_results_and_kernels_can_be_pickled():
    net = ns.MLP(1)
    run = ns.train(net, X, X[:, 0], width=4, optimizer=optax.sgd(0.1), steps=1)
    outputs = run.predict(X)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(run)).predict(X), outputs)
    for kernel in (net.ntk, ns.Kernel.from_function(np.exp)):
        assert pickle.loads(pickle.dumps(kernel))(0.3) == kernel(0.3)


def test_every_field_is_in_its_record_or_is_code():
    for record in records.RECORDS.values():
        fields = inspect.signature(record.cls).parameters.keys()
        assert fields - record.fields.values() <= {"networks", "real"}


def test_newer_damaged_and_foreign_files(tmp_path, monkeypatch):
    path, whole = tmp_path / "s.npz", (V1 / "spectrum.npz").read_bytes()
    flipped = bytearray(whole)
    flipped[whole.index(b"closed_form")] ^= 1
    for content in (b"", b"text", whole[:-100], bytes(flipped)):
        path.write_bytes(content)
        with pytest.raises(ValueError, match="damaged"):
            ns.load(path)
    np.savez(path, header=np.array([{}], dtype=object))
    with pytest.raises(ValueError, match="damaged"):
        ns.load(path)
    with monkeypatch.context() as patch:
        patch.setitem(storage.LAST_CHANGED_IN, "result", 5)
        ns.save(ns.load(V1 / "spectrum.npz"), path)
    with pytest.raises(ValueError, match="version 5.*upgrade"):
        ns.load(path)


def test_interrupted_write_leaves_the_old_file(tmp_path, monkeypatch):
    def interrupt(_):
        raise KeyboardInterrupt

    storage.write_json(tmp_path / "a.json", "test", {"value": 1})
    monkeypatch.setattr(os, "fsync", interrupt)
    with pytest.raises(KeyboardInterrupt):
        storage.write_json(tmp_path / "a.json", "test", {"value": 2})
    assert [json.loads(path.read_text())["value"] for path in tmp_path.iterdir()] == [1]
