"""The scale of Fourier features for a photograph, by forecast and by training."""

import time
import warnings
from typing import Any

import numpy as np
import optax

import ntkspec as ns
from benchmarks.harness import Row

SIDE, SCALES, STEPS = 48, (0.5, 1.5, 4, 10, 30), 2000


def _psnr(losses: np.ndarray) -> str:
    return f"{-10 * np.log10(2 * losses.min() / 3):.1f}"


def scales() -> list[Row]:
    """The problem of docs/examples/photograph.md."""
    import flax.linen as nn
    from sklearn.datasets import load_sample_image

    square = load_sample_image("china.jpg")[:384, 64:448]
    colours = square.reshape(SIDE, 8, SIDE, 8, 3).mean(axis=(1, 3)).reshape(-1, 3) / 255 - 0.5
    phases = 2 * np.pi * np.indices((SIDE, SIDE)).reshape(2, -1).T / SIDE
    phases = phases @ np.random.default_rng(1).normal(size=(2, 64))
    seen = np.random.default_rng(0).random(SIDE**2) < 0.5
    model = nn.Sequential([nn.Dense(128), nn.relu, nn.Dense(128), nn.relu, nn.Dense(3)])

    def timed(call: Any, scale: float, **settings: Any) -> tuple[Any, float]:
        """The result and its seconds, after a short call that compiles."""
        x = np.hstack([np.cos(scale * phases), np.sin(scale * phases)])
        settings["test"] = x[~seen], colours[~seen]
        call(model, x[seen], colours[seen], steps=1, **settings)
        started = time.perf_counter()
        result = call(model, x[seen], colours[seen], steps=STEPS, **settings)
        return result, time.perf_counter() - started

    def row(scale: float) -> Row:
        f, cost = timed(ns.forecast, scale, momentum=0.9, rtol=0.01)
        run, full = timed(ns.train, scale, optimizer=optax.sgd(f.learning_rate, f.momentum))
        adam, _ = timed(ns.train, scale, optimizer=optax.adam(1e-3), dtype="float32")
        return {
            "scale": scale,
            "forecast": _psnr(f.test_losses),
            "trained": _psnr(run.test_losses),
            "under Adam": _psnr(adam.test_losses),
            "forecast s": cost,
            "training s": full,
        }

    warnings.simplefilter("ignore", ns.TrainingWarning)
    return [row(scale) for scale in SCALES]


GROUPS = {"photograph": ("The best held-out PSNR within 2,000 steps, in dB", [(scales,)])}
