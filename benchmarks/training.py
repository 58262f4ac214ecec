"""Training against the jitted optax loop that a user would write."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import ntkspec as ns
from benchmarks.harness import Row, in_turns, peak_memory, seconds
from ntkspec.backend.precision import training_dtype, working_in

CASES = {
    "circle, grid": (ns.TwoLayerReLU(), 1, True),
    "circle, random": (ns.TwoLayerReLU(), 1, False),
    "S², random": (ns.TwoLayerReLU(), 2, False),
    "5 layers, S²": (ns.MLP(5), 2, False),
}
OPTIMIZER = optax.sgd(0.1)


def problem(case: str, n: int) -> tuple[Any, np.ndarray, np.ndarray]:
    """A case's network, points and targets."""
    network, d, grid = CASES[case]
    x = ns.Sphere(d).grid(n)[0] if grid else ns.Sphere(d).sample(n)
    return network, x, ns.Sphere(d).harmonic(4, x)


def with_ntkspec(case: str, n: int, width: int, **options: Any) -> Callable[[int], np.ndarray]:
    """Gives the last loss after some steps of `ns.train`."""
    network, x, y = problem(case, n)
    return lambda steps: ns.train(
        network, x, y, width=width, optimizer=OPTIMIZER, steps=steps, **options
    ).losses[-1]


def plain_loop(
    case: str, n: int, width: int, dtype: str | None = None, precision: str = "full", runs: int = 1
) -> Callable[[int], jax.Array]:
    """The same from `grad` and optax inside one jitted loop; for several runs, under `vmap`."""
    network, x, y = problem(case, n)

    def one_run(params: Any, x: jax.Array, y: jax.Array, steps: int) -> jax.Array:
        target = y + network.apply(params, x)

        def loss(params: Any) -> jax.Array:
            return jnp.mean((network.apply(params, x) - target) ** 2) / 2

        def step(_: int, carry: Any) -> Any:
            params, state = carry
            updates, state = OPTIMIZER.update(jax.grad(loss)(params), state)
            return optax.apply_updates(params, updates), state

        return loss(jax.lax.fori_loop(0, steps, step, (params, OPTIMIZER.init(params)))[0])

    loop = jax.jit(one_run if runs == 1 else jax.vmap(one_run, in_axes=(0, None, None, None)))

    def run(steps: int) -> jax.Array:
        with working_in(training_dtype(dtype), precision):
            drawn = [network.init(jax.random.key(seed), x.shape[1], width) for seed in range(runs)]
            params = drawn[0] if runs == 1 else jax.tree.map(lambda *a: jnp.stack(a), *drawn)
            return loop(params, x, y, steps)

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
        count, enough = 5, max(at_least, 2 * warm)
        # A run may compile for its number of steps, so a long call is tried twice.
        while any(seconds(functools.partial(run, count)) < enough for _ in range(2)):
            count *= 3
        compiles.append(cold - warm)
        counts.append(count)
        overheads.append(warm)
    timed = [functools.partial(run, count) for run, count in zip(runs, counts, strict=True)]
    fastest = in_turns(timed, rounds=repeats).min(axis=0)
    return (fastest - overheads) / (np.array(counts) - 1), compiles


def versus(case: str, n: int, width: int) -> list[Row]:
    """A step against the plain loop's, after checking that both take the same steps."""
    runs = [with_ntkspec(case, n, width), plain_loop(case, n, width)]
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
    (step,), _ = per_step([with_ntkspec(case, n, width)], repeats=3)
    return [{"case": case, "n": n, "width": width, "ms": 1e3 * step, **peak_memory()}]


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
}
