import json
import os
import runpy
import signal
import socket
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import optax
import pytest
from scipy import stats

import ntkspec as ns
from ntkspec.training.lanes import Lanes

JOB = str(Path(__file__).with_name("job.py"))
job = SimpleNamespace(**runpy.run_path(JOB))


def assert_same(found, alone):
    assert set(alone) == {"sweep", *job.ENGINES}
    for name, values in alone.items():
        np.testing.assert_allclose(found[name], values, rtol=1e-9, atol=1e-12)


def test_sweep_counts_what_train_counts():
    result = job.sweep()
    for i, j in np.ndindex(result.steps.shape):
        run = ns.train(ns.TwoLayerReLU(), *job.data(result.degrees[i], j), seed=j, **job.SETTINGS)
        assert result.status[i, j] == run.status
        np.testing.assert_equal(result.steps[i, j], run.steps if run.converged else np.nan)
    assert set(result.status.flat) == {"converged", "step_cap"}
    np.testing.assert_array_equal(job.sweep(runs_at_once=4).steps, result.steps)


def test_capped_runs_are_never_fitted():
    slopes, k = np.array([1.9, 2.0, 2.2]), np.array([2, 4, 8, 16])
    steps = k[:, None] ** slopes
    steps[3] = [1, 1, np.nan]
    result = ns.Sweep(
        "net", k, np.arange(3), steps, np.where(np.isnan(steps), "step_cap", "converged")
    )
    with pytest.warns(ns.TrainingWarning, match="leaves out degree 16"):
        fit = result.exponent(0.9)
    assert fit.value == pytest.approx(slopes.mean()) and fit.degrees.tolist() == [2, 4, 8]
    np.testing.assert_allclose(
        (fit.low, fit.high), stats.ttest_1samp(slopes, 0).confidence_interval(0.9)
    )


@pytest.mark.long
def test_four_devices(cpus):
    assert_same(job.results(cpus), job.results(None))
    with pytest.raises(ValueError, match="multiple of the 3 devices"):
        ns.train(ns.TwoLayerReLU(), *job.data(2, 0), devices=cpus[:3], **job.SETTINGS)


@pytest.mark.long
def test_two_processes(tmp_path):
    """The reference is a process like them: another device or compiler draws other last bits."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    env = {k: v for k, v in os.environ.items() if "proxy" not in k.lower()} | {
        "JAX_PLATFORMS": "cpu",
        "JAX_NUM_CPU_DEVICES": "1",
    }
    commands = [[sys.executable, JOB, tmp_path / rank, "--join", address, rank] for rank in "01"]
    commands.append([sys.executable, JOB, tmp_path / "alone", "--alone"])
    workers = [subprocess.Popen(command, env=env) for command in commands]
    try:
        assert [worker.wait(300) for worker in workers] == [0, 0, 0]
    finally:
        for worker in workers:
            worker.kill()
    for rank in "01":
        found = json.loads((tmp_path / rank).read_text())
        assert found["devices"] == 2
        assert_same(found, json.loads((tmp_path / "alone").read_text()))


@pytest.mark.long
def test_killed_sweep_goes_on(tmp_path, monkeypatch):
    path, unbroken = tmp_path / "sweep.json", job.sweep()
    assert subprocess.run([sys.executable, JOB, path], timeout=300).returncode == -signal.SIGKILL
    # It died as it made the last run, with four done and the fifth under way.
    assert len(json.loads(path.read_text())["runs"]) == 4
    calls, start = [], Lanes.start
    monkeypatch.setattr(Lanes, "start", lambda *args: calls.append(1) or start(*args))
    resumed = job.sweep(checkpoint=path, runs_at_once=3)
    assert len(calls) == 2
    np.testing.assert_array_equal(resumed.steps, unbroken.steps)
    np.testing.assert_array_equal(resumed.status, unbroken.status)


def test_other_settings_are_neither_reused_nor_overwritten(tmp_path):
    path = tmp_path / "sweep.json"
    job.sweep(checkpoint=path)
    before = path.read_bytes()
    for change, word in [
        ({"width": 128}, "width"),
        ({"optimizer": optax.sgd(4.1)}, "optimizer"),
        ({"optimizer": optax.sgd(optax.piecewise_constant_schedule(4.0, {250: 0.5}))}, "optimizer"),
        ({"data": lambda k, seed: job.data(k + (k == 15), seed)}, "data"),
        ({"network": ns.TwoLayerReLU(w_std=2)}, "network"),
    ]:
        with pytest.raises(FileExistsError, match=word):
            job.sweep(checkpoint=path, **change)
    assert path.read_bytes() == before
