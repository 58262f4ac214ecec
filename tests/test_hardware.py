"""The branches that are taken off the CPU, with a CPU standing in."""

import jax
import numpy as np
import optax
import pytest

import ntkspec as ns
from ntkspec.training import full_batch

NET, SPHERE = ns.TwoLayerReLU(), ns.Sphere(2)
X = SPHERE.sample(40)
SETTINGS = {"width": 20_000, "optimizer": optax.sgd(5.0), "steps": 30}


def test_a_gpu_takes_larger_blocks_and_more_runs_at_once(monkeypatch):
    shapes, start = [], full_batch.FullBatchProgress.__init__

    def spy(self, loop, problem):
        shapes.append(problem.weights.shape)
        start(self, loop, problem)

    monkeypatch.setattr(full_batch.FullBatchProgress, "__init__", spy)
    found = []
    for platform in ("cpu", "gpu"):
        monkeypatch.setattr(jax, "default_backend", lambda platform=platform: platform)
        result = ns.sweep(
            NET, lambda k, _: (X, SPHERE.harmonic(k, X)), [0, 1], tolerance=0.2, **SETTINGS
        )
        found.append(result.steps)
    assert shapes == [(1, 2, 20), (1, 2, 20), (2, 1, 40)]  # runs, blocks, points
    assert np.isfinite(found).all() and (found[0] == found[1]).all()


def test_a_tpu_trains_in_float32_and_leaves_kernels_to_the_host(monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "tpu")
    assert ns.train(NET, X, X[:, 0], **SETTINGS).params.w.dtype == np.float32
    with pytest.raises(ValueError, match="TPU"):
        ns.train(NET, X, X[:, 0], dtype="float64", **SETTINGS)
    places = []
    kernel = ns.Kernel.from_function(lambda t: places.append(jax.config.jax_default_device) or t)
    assert kernel(0.1) == 0.1 and places == jax.local_devices(backend="cpu")[:1]
