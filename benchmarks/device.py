"""What differs most between devices: the engines, runs at once, and the factorisation."""

from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import optax

import ntkspec as ns
from benchmarks.harness import Row, peak_memory, seconds
from benchmarks.training import OPTIMIZER, per_step, plain_loop, problem, with_ntkspec
from ntkspec.backend import hardware
from ntkspec.backend.precision import float64, training_dtype
from ntkspec.training.lanes import Lanes

POINTS, WIDE, DEEP = 1001, 16_384, 256
BRIEFLY = {"repeats": 3, "at_least": 0.3}


def engines(case: str, names: tuple[str, ...], dtype: str | None, precision: str) -> list[Row]:
    """Each engine's step against the plain loop's in the same precision."""
    size = (case, POINTS, DEEP if "layers" in case else WIDE)
    options = {"dtype": dtype, "precision": precision}
    runs = [with_ntkspec(*size, engine=name, **options) for name in names]
    plain = plain_loop(*size, **options)
    rounding = hardware.current().fast_rounding if precision == "fast" else 0
    tolerance = max(1e4 * np.finfo(training_dtype(dtype)).eps, 20 * rounding)
    for run in runs:
        np.testing.assert_allclose(run(5), plain(5), rtol=tolerance)
    (*ours, baseline), _ = per_step([*runs, plain], **BRIEFLY)
    kind = training_dtype(dtype).name + (", fast" if precision == "fast" else "")
    return [
        {
            "case": case,
            "dtype": kind,
            "engine": name,
            "ms": 1e3 * step,
            "plain ms": 1e3 * baseline,
            "speed-up": baseline / step,
        }
        for name, step in zip(names, ours, strict=True)
    ]


def at_once(case: str) -> list[Row]:
    """One run's step when many go side by side, against the plain loop under `vmap`."""
    runs = 32 if hardware.current().most_lanes > 1 else 4
    (network, x, y), width = problem(case, POINTS), DEEP if "layers" in case else WIDE

    def sweep(steps: int) -> ns.Sweep:
        settings = {
            "width": width,
            "optimizer": OPTIMIZER,
            "target_loss": 1e-30,
            "runs_at_once": runs,
        }
        return ns.sweep(network, lambda *_: (x, y), [4], range(runs), steps=steps, **settings)

    both = [sweep, plain_loop(case, POINTS, width, runs=runs)]
    ours, plain = 1e3 * per_step(both, **BRIEFLY)[0] / runs
    return [{"case": case, "runs": runs, "ms": ours, "plain ms": plain, "speed-up": plain / ours}]


def lanes(batch: int) -> list[Row]:
    """The share of lane-steps that serve a run, against batches that wait for their slowest."""
    circle, spent, advance = ns.Sphere(1), [], Lanes.advance
    x, _ = circle.grid(256)

    def counted(self: Lanes, count: int) -> Any:
        taken, ended = advance(self, count)
        spent.append(self.size * taken)
        return taken, ended

    with mock.patch.object(Lanes, "advance", counted):
        steps = ns.sweep(
            ns.TwoLayerReLU(),
            lambda k, _: (x, 1e-4 * circle.harmonic(k, x)),
            np.geomspace(5, 23, 8).round().astype(int),
            range(4),
            width=4096,
            optimizer=optax.sgd(5.0),
            steps=100_000,
            runs_at_once=batch,
        ).steps.ravel()
    waiting = batch * steps.reshape(-1, batch).max(axis=1).sum()
    return [
        {
            "lanes": batch,
            "longest / shortest": steps.max() / steps.min(),
            "useful": steps.sum() / sum(spent),
            "in waiting batches": steps.sum() / waiting,
        }
    ]


def factorisation(n: int) -> list[Row]:
    """`sample_spectrum`, against the Gram matrix passed to `jax.numpy.linalg.eigh`."""
    kernel, x = ns.MLP(3).ntk, ns.Sphere(9).sample(n)
    found = {}

    def ours() -> None:
        found["ours"] = ns.sample_spectrum(kernel, x).eigenvalues

    def plain() -> None:
        with float64():
            found["plain"] = jax.device_get(jnp.linalg.eigh(kernel.gram(x) / n))[0][::-1]

    row: Row = {"n": n, "cold s": seconds(ours), "s": seconds(ours), **peak_memory()}
    if hardware.current().holds_matrices:  # On a CPU, compiling is nothing beside the work.
        plain()
    row["plain s"] = seconds(plain)
    np.testing.assert_allclose(found["ours"], found["plain"], atol=1e-12)
    return [{**row, "speed-up": row["plain s"] / row["s"]}]


_OFF_CIRCLE = ("masked", "blocked", "dense")
GROUPS = {
    "engines": (
        "The engines, at n = 1,001 and width 16,384, or 256 for five layers",
        [
            (engines, "S², random", _OFF_CIRCLE, None, "full"),
            (engines, "S², random", _OFF_CIRCLE[:2], "float32", "full"),
            (engines, "circle, random", ("circle", "masked"), None, "full"),
            (engines, "5 layers, S²", ("dense",), "float32", "full"),
            (engines, "5 layers, S²", ("dense",), "float32", "fast"),
        ],
    ),
    "batches": (
        "One run's step in a sweep, at those sizes",
        [(at_once, case) for case in ("S², random", "circle, random", "5 layers, S²")],
    ),
    "lanes": (
        "The share of lane-steps in use, in a sweep of 8 degrees and 4 seeds on the circle",
        [(lanes, 8), (lanes, 32)],
    ),
    "factorisation": ("All eigenpairs of a depth-3 ReLU NTK on S⁹", [(factorisation, 6000)]),
}
