"""Modular addition (Nanda et al., 2023), where the lazy theory ends."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax

import ntkspec as ns
from ntkspec.backend.arrays import Array
from ntkspec.boundary.tables import Table
from ntkspec.paper import classifier
from ntkspec.paper.classifier import Labelled
from ntkspec.paper.context import Context, Numbers, Settings
from ntkspec.plot import canvas
from ntkspec.theory.dynamics import spread_steps

CLAIM = (
    "Trained on half of all sums modulo p, a network gets the other half right, which its tangent "
    "kernel does not. Its embedding settles on a few frequencies, and not on the lowest."
)
PRESETS = {
    "quick": {"p": 53, "steps": 1000, "repeats": 2},
    "cpu": {"p": 53, "steps": 2000, "repeats": 5},
    "paper": {"p": 59, "steps": 2000, "repeats": 5},
}
EMBEDDING, UNITS = 32, 96
OPTIMIZER = optax.adamw(0.01, b2=0.98, weight_decay=1.0)
FORECAST_STEPS = 20_000  # by which its training loss has long stopped falling
MOST_POWER = 0.9


def differences(settings: Settings) -> list[str]:
    return [
        f"The paper has no such figure. This is p = {settings['p']}, with an embedding of "
        f"{EMBEDDING} and {UNITS} ReLU units, under AdamW and cross-entropy; Nanda et al. train a "
        f"transformer. The forecast is of the same network, for {FORECAST_STEPS:,} steps under the "
        "squared loss and momentum."
    ]


def _init(seed: int, p: int) -> dict[str, jax.Array]:
    shapes = {"embedding": (p, EMBEDDING), "hidden": (2 * EMBEDDING, UNITS), "readout": (UNITS, p)}
    keys = jax.random.split(jax.random.key(seed), len(shapes))
    draw = jax.nn.initializers.lecun_normal()
    return {
        name: draw(key, shapes[name], jnp.float32) for name, key in zip(shapes, keys, strict=True)
    }


def _apply(params: dict[str, jax.Array], pairs: jax.Array) -> jax.Array:
    both = params["embedding"][pairs].reshape(len(pairs), -1)
    return jax.nn.relu(both @ params["hidden"]) @ params["readout"]


def _cross_entropy(outputs: jax.Array, labels: Array) -> jax.Array:
    return optax.softmax_cross_entropy_with_integer_labels(outputs, labels).mean()


def _one_seed(settings: Settings, seed: int) -> Numbers:
    p = settings["p"]
    pairs = np.random.default_rng(seed).permutation(np.indices((p, p)).reshape(2, -1).T)
    seen, held_out = (Labelled(half, half.sum(axis=1) % p) for half in np.array_split(pairs, 2))
    network = _init(seed, p), _apply
    f = classifier.forecast(network, seen, held_out, FORECAST_STEPS, share=0.5)
    steps = np.append(0, spread_steps(settings["steps"] + 1, 80))
    end, real = classifier.follow(network, OPTIMIZER, _cross_entropy, seen, held_out, steps)

    def shares(params: dict[str, jax.Array]) -> np.ndarray:
        """The embedding's power at the frequencies from 1 on."""
        power = ns.Monitor(ns.Torus(1), np.arange(p), params["embedding"]).target_power[1:]
        return power / power.sum()

    predicted = [classifier.accuracy(f.predict(step), held_out.labels) for step in f.steps]
    return {
        "seed": seed,
        "real": {"steps": steps, **real},
        "forecast": {
            "steps": f.steps,
            "accuracy": predicted,
            "losses": f.losses,
            "errors": f.errors,
        },
        "power_before": shares(network[0]),
        "power": shares(end),
    }


def measure(settings: Settings, context: Context) -> Numbers:
    return {"runs": context.each_seed(settings, functools.partial(_one_seed, settings))}


def strongest(power: list[float]) -> list[int]:
    """The fewest frequencies that hold `MOST_POWER`."""
    order = np.argsort(power)[::-1]
    count = np.searchsorted(np.cumsum(np.take(power, order)), MOST_POWER) + 1
    return sorted((order[:count] + 1).tolist())


def tables(numbers: Numbers) -> list[Table]:
    rows = []
    for run in numbers["runs"]:
        forecast, kept = run["forecast"], strongest(run["power"])
        rows.append(
            (
                run["seed"],
                f"{forecast['losses'][-1] / forecast['losses'][0]:.1%}",
                f"{max(forecast['accuracy']):.1%}",
                f"{run['real']['accuracy'][-1]:.1%}",
                f"{len(kept)} of {len(run['power'])}",
                ", ".join(map(str, kept)),
            )
        )
    columns = (
        "seed",
        "forecast: loss left",
        "its best accuracy",
        "network's",
        "frequencies",
        "which",
    )
    title = f"Held-out accuracy, and the frequencies with {MOST_POWER:.0%} of the embedding's power"
    return [Table(title, columns, rows)]


def draw(numbers: Numbers) -> canvas.Figure:
    figure, (left, right) = canvas.panels(2)
    for i, run in enumerate(numbers["runs"]):
        for source, key, style, name in (
            ("real", "training_accuracy", "C7-", "training"),
            ("real", "accuracy", "C0-", "held out"),
            ("forecast", "accuracy", "C1--", "forecast"),
        ):
            steps, curve = run[source]["steps"], run[source][key]
            left.semilogx(steps[1:], curve[1:], style, linewidth=1, label=None if i else name)
    canvas.finish(
        left, "step t", "accuracy", "A line for each seed", loc="center right", handlelength=1.5
    )
    first = numbers["runs"][0]
    k = np.arange(len(first["power"])) + 1
    right.bar(k, first["power"], label="trained")
    right.plot(k, first["power_before"], "k.", label="at the start")
    right.margins(y=0.25)
    title = f"The embedding of seed {first['seed']}"
    canvas.finish(right, "frequency k", "share of the power", title, ncols=2)
    return figure
