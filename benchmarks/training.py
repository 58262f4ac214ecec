"""Training against the jitted optax loop that a user would write."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import ntkspec as ns
from benchmarks.harness import Row, peak_memory, seconds
from ntkspec.precision import training_dtype, working_in

CASES = {
    "circle, grid": (ns.TwoLayerReLU(), 1, True),
    "circle, random": (ns.TwoLayerReLU(), 1, False),
    "S², random": (ns.TwoLayerReLU(), 2, False),
    "5 layers, S²": (ns.MLP(5), 2, False),
}
OPTIMIZER = optax.sgd(0.1)


def _data(case: str, n: int) -> tuple[Any, np.ndarray, np.ndarray]:
    network, d, grid = CASES[case]
    x = ns.Sphere(d).grid(n)[0] if grid else ns.Sphere(d).sample(n)
    return network, x, ns.Sphere(d).harmonic(4, x)


def _ours(case: str, n: int, width: int) -> Callable[[int], np.ndarray]:
    network, x, y = _data(case, n)
    return lambda steps: ns.train(
        network, x, y, width=width, optimizer=OPTIMIZER, steps=steps
    ).losses[-1]


def _plain(case: str, n: int, width: int) -> Callable[[int], jax.Array]:
    """`value_and_grad` and optax inside one jitted loop, in the same precision."""
    network, x, y = _data(case, n)

    @jax.jit
    def loop(params: Any, x: jax.Array, y: jax.Array, steps: int) -> jax.Array:
        target = y + network.apply(params, x)

        def loss(params: Any) -> jax.Array:
            return jnp.mean((network.apply(params, x) - target) ** 2) / 2

        def step(_: int, carry: Any) -> Any:
            params, state = carry
            updates, state = OPTIMIZER.update(jax.grad(loss)(params), state)
            return optax.apply_updates(params, updates), state

        return loss(jax.lax.fori_loop(0, steps, step, (params, OPTIMIZER.init(params)))[0])

    def run(steps: int) -> jax.Array:
        with working_in(training_dtype(None)):
            return loop(network.init(jax.random.key(0), x.shape[1], width), x, y, steps)

    return run


def per_step(
    runs: list[Callable[[int], Any]], repeats: int = 7, at_least: float = 0.7
) -> tuple[np.ndarray, list[float]]:
    """Seconds per step, less the cost of a call, and the seconds of compilation.

    The runs take turns, and the fastest of each counts, since a busy host only ever adds time.
    """
    compiles, counts, overheads = [], [], []
    for run in runs:
        cold, warm = seconds(functools.partial(run, 1)), seconds(functools.partial(run, 1), 3)
        count = 5
        # A run may compile for its number of steps, so the quicker of two calls decides.
        while min(seconds(functools.partial(run, count)) for _ in range(2)) < max(
            at_least, 2 * warm
        ):
            count *= 3
        compiles.append(cold - warm)
        counts.append(count)
        overheads.append(warm)
    turns = [
        [seconds(functools.partial(r, c)) for r, c in zip(runs, counts, strict=True)]
        for _ in range(repeats)
    ]
    return (np.min(turns, axis=0) - overheads) / (np.array(counts) - 1), compiles


def versus(case: str, n: int, width: int) -> list[Row]:
    """A step against the plain loop's, after checking that both take the same steps."""
    runs = [_ours(case, n, width), _plain(case, n, width)]
    (ours, plain), compiles = per_step(runs)
    np.testing.assert_allclose(
        runs[0](5), runs[1](5), rtol=1e4 * np.finfo(training_dtype(None)).eps
    )
    times = {"ms": 1e3 * ours, "plain ms": 1e3 * plain, "speed-up": plain / ours}
    return [
        {
            "case": case,
            "n": n,
            "width": width,
            **times,
            "compile s": compiles[0],
            "plain compile s": compiles[1],
        }
    ]


def growth(case: str, n: int, width: int) -> list[Row]:
    """A step and the peak memory at one size."""
    (step,), _ = per_step([_ours(case, n, width)], repeats=3)
    return [{"case": case, "n": n, "width": width, "ms": 1e3 * step, **peak_memory()}]


def batches() -> list[Row]:
    """Whether taking several runs at once pays on this device."""
    x, rows = ns.Sphere(1).sample(256), []
    for name, network, width in (
        ("two-layer", ns.TwoLayerReLU(), 4000),
        ("5 layers", ns.MLP(5), 32),
    ):
        row: Row = {"network": name, "width": width}
        for batch in (1, 8):
            call = functools.partial(
                ns.sweep,
                network,
                lambda k, _: (x, ns.Sphere(1).harmonic(k, x)),
                [20, 21],
                range(4),
                width=width,
                optimizer=OPTIMIZER,
                steps=300,
                batch=batch,
            )
            call()
            row[f"batch={batch}, s"] = seconds(call, 3)
        rows.append(row)
    return rows


_SIZES = [(1001, 16_384), (1001, 163_840), (10_010, 16_384), (1001, 10**6)]
GROUPS = {
    "steps": (
        "A training step against a plain jitted optax loop",
        [(versus, case, 1001, 256 if "layers" in case else 16_384) for case in CASES],
    ),
    "growth": (
        "A step at ten times the width and the sample, and at width 10⁶",
        [(growth, case, *size) for case in ("circle, random", "S², random") for size in _SIZES],
    ),
    "batches": ("A sweep of 8 runs of 300 steps on 256 points", [(batches,)]),
}
