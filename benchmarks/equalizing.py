"""What the equalised loss gains on a photograph, and what it costs."""

import functools
import itertools
import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import ntkspec as ns
from benchmarks import harness
from benchmarks.dense import forward
from benchmarks.harness import Row

SQUARE, SIDE, STEPS, SEEDS = 384, 96, 1000, (0, 1, 2)
HIDDEN = (48, 48, 48)
OCTAVES = 6  # of the positional encoding: its finest wave has three pixels
OMEGA = 30  # SIREN's
RATES = {"positional encoding": (3e-3, 1e-2, 2e-2, 4e-2), "SIREN": (1e-3, 2e-3, 4e-3, 8e-3)}
TIMED_STEPS = 200  # at larger sizes

Model = tuple[Any, Callable[..., jax.Array]]


def _photograph() -> np.ndarray:
    from sklearn.datasets import load_sample_image

    return load_sample_image("china.jpg") / 255


def _places(side: int, offset: float = 0) -> np.ndarray:
    return 2 * (np.indices((side, side)).reshape(2, -1).T + 0.5 + offset) / side - 1


def _grey(offset: float) -> tuple[np.ndarray, np.ndarray]:
    """The pixels' places and values, on a grid that is moved by that share of a pixel."""
    size = SQUARE // SIDE
    square = _photograph().mean(axis=2)[int(offset * size) :, 64 + int(offset * size) :]
    values = square[:SQUARE, :SQUARE].reshape(SIDE, size, SIDE, size).mean(axis=(1, 3))
    return _places(SIDE, offset), values.ravel()


def positional(seed: int, channels: int = 1) -> Model:
    rng, sizes = np.random.default_rng(seed), (2 + 4 * OCTAVES, *HIDDEN, channels)
    pairs = itertools.pairwise(sizes)

    def apply(layers: Any, x: jax.Array) -> jax.Array:
        phases = (x[..., None] * np.pi * 2.0 ** np.arange(OCTAVES)).reshape(len(x), -1)
        return forward(layers, jnp.hstack([x, jnp.sin(phases), jnp.cos(phases)]))

    return [(rng.normal(size=(a, b)) / np.sqrt(a), np.zeros(b)) for a, b in pairs], apply


def siren(seed: int) -> Model:
    rng, layers = np.random.default_rng(seed), []
    for a, b in itertools.pairwise((2, *HIDDEN, 1)):
        bound = np.sqrt(6 / a) / OMEGA if layers else 1 / a
        layers.append((rng.uniform(-bound, bound, (a, b)), rng.uniform(-1, 1, b) / np.sqrt(a)))

    return layers, functools.partial(forward, activation=lambda z: jnp.sin(OMEGA * z))


def _train(
    model: Model, x: np.ndarray, y: np.ndarray, rate: float, steps: int, **how: Any
) -> ns.Run:
    optimizer = optax.adam(optax.cosine_decay_schedule(rate, steps))
    return ns.train(model, x, y, optimizer=optimizer, steps=steps, dtype="float32", **how)


def _psnr(loss: float) -> float:
    return float(-10 * np.log10(2 * loss))


def gains(network: str) -> list[Row]:
    """Each loss has the rate that does best on the first seed. A cell has each seed's number."""
    warnings.simplefilter("ignore", ns.TrainingWarning)
    draw = {"positional encoding": positional, "SIREN": siren}[network]
    (x, y), (between, unseen) = _grey(offset=0), _grey(offset=0.5)
    losses = {
        "plain": None,
        "equalised": ns.Box(2),
        "fixed, for λ ∝ k⁻²": ns.equalize(ns.TwoLayerReLU().ntk, ns.Box(2), x),
    }

    def trained(loss: str, rate: float, seed: int) -> ns.Run:
        return _train(draw(seed), x, y, rate, STEPS, equalize=losses[loss], seed=seed)

    cached = functools.cache(trained)
    rates = {
        loss: min(RATES[network], key=lambda rate, own=loss: cached(own, rate, 0).losses[-1])
        for loss in losses
    }
    timed = [functools.partial(trained, loss, rates[loss], 0) for loss in losses]
    seconds, rows = harness.in_turns(timed, rounds=3).min(axis=0), []
    for (loss, rate), own in zip(rates.items(), seconds, strict=True):
        runs = [cached(loss, rate, seed) for seed in SEEDS]
        held_out = [np.mean((run.predict(between) - unseen) ** 2) / 2 for run in runs]
        rows.append(
            {
                "network": network,
                "loss": loss,
                "rate": rate,
                "PSNR": ", ".join(f"{_psnr(run.losses[-1]):.1f}" for run in runs),
                "held out": ", ".join(f"{_psnr(each):.1f}" for each in held_out),
                "s": float(own),
                "over plain": float(own / seconds[0]),
            }
        )
    return rows


def at_size(side: int, is_equalized: bool) -> list[Row]:
    """A colour picture, which is the photograph with its pixels picked or repeated."""
    lines = np.arange(side) * SQUARE // side
    colours = _photograph()[np.ix_(lines, lines)].reshape(-1, 3)
    given = positional(seed=0, channels=3), _places(side), colours, 1e-2, TIMED_STEPS
    run = functools.partial(_train, *given, equalize=ns.Box(2) if is_equalized else None)
    row = {"pixels": f"{side}²", "loss": "equalised" if is_equalized else "plain"}
    return [{**row, "s": harness.seconds(run), **harness.peak_memory()}]


GROUPS = {
    "equalize": (
        f"PSNR after {STEPS:,} steps of Adam, in dB, for three seeds",
        [(gains, network) for network in RATES],
    ),
    "equalize-size": (
        f"{TIMED_STEPS} steps on a colour picture, with compiling",
        [(at_size, side, is_on) for side in (162, 512) for is_on in (False, True)],
    ),
}
