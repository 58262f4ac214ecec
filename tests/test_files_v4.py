"""Files of format 4 keep opening, and answer as their linear problem says."""

import runpy
from pathlib import Path
from types import SimpleNamespace

import numpy as np

import ntkspec as ns

DATA = Path(__file__).with_name("data")
PROBLEM = SimpleNamespace(**runpy.run_path(DATA / "v3" / "problem.py"))
RATE, MOMENTUM, RUNS = 0.1, 0.5, 4000


def last_parameters(batch_size):
    """Those of many shuffled runs. The term "edge" has two points, which every batch holds."""
    rng, x, edge = np.random.default_rng(0), PROBLEM.X, 2 * PROBLEM.X[:2]
    w, velocity = np.tile(PROBLEM.PARAMS["w"], (RUNS, 1)), 0
    orders = rng.random((RUNS, PROBLEM.STEPS, len(x))).argsort().reshape(RUNS, -1, batch_size)
    for batch in orders.swapaxes(0, 1)[: PROBLEM.STEPS]:
        residuals = np.einsum("rbi,ri->rb", x[batch], w) - batch  # Point i has the target i.
        slope = np.einsum("rbi,rb->ri", x[batch], residuals) / batch_size
        slope += (w @ edge.T - 1) @ edge / 4 + PROBLEM.WEIGHT_DECAY * w
        velocity = MOMENTUM * velocity + slope
        w = w - RATE * velocity
    return w


def test_a_forecast_of_minibatches_predicts_and_changes_its_batch_size():
    saved = ns.load(DATA / "v4" / "forecast-batches.npz")
    assert (saved.batch_size, saved.learning_rate, saved.momentum) == (4, RATE, MOMENTUM)
    for f in (saved, saved.at(batch_size=2)):
        outputs = last_parameters(f.batch_size) @ (3 * PROBLEM.X[:3]).T
        assert abs(f.test_losses[-1] - np.mean((outputs - 2) ** 2) / 2) < f.errors[-1]
        apart = np.abs(f.predict(PROBLEM.STEPS)["new"] - outputs.mean(axis=0))
        np.testing.assert_array_less(apart, outputs.std(axis=0) / 10)


def test_a_run_holds_none_of_the_points_and_still_predicts():
    run = ns.load(DATA / "v4" / "run.npz", network=(PROBLEM.PARAMS, PROBLEM.line))
    w, x = PROBLEM.PARAMS["w"], PROBLEM.X
    for _ in range(PROBLEM.STEPS):
        w = w - RATE * x.T @ (x @ w - np.arange(8.0)) / len(x)
    np.testing.assert_allclose(run.predict(3 * x), 3 * x @ w, atol=1e-12, rtol=0)
    assert run.kernel_drift == 0 and not np.isin(run.trajectory.samples[0], x).any()


def test_a_diagnosis_of_large_targets_keeps_its_finding_and_its_kernel():
    d = ns.load(DATA / "v4" / "diagnosis.npz")
    (finding,) = d.findings
    assert (finding.kind, finding.where, finding.shift) == ("target_scale", "y", 0)
    assert abs(finding.factor * np.std(1e4 * np.arange(8.0)) - 1) < 0.05
    # The points lie evenly on the circle, so the kernel's only eigenvalues are 1/2 and 0.
    np.testing.assert_allclose(d.eigenvalues, [0, 0.5], atol=1e-6, rtol=0)
    assert "target_scale in y" in str(d)
