"""How closely predictions are met, where no experiment of `ntkspec reproduce` shows it."""

import numpy as np
import optax

import ntkspec as ns
from benchmarks.harness import Row


def learning_curves() -> list[Row]:
    """Predicted over simulated test error, as the mean of 300 regressions."""
    kernel, power, sizes = ns.MLP(2, b_std=0.1).ntk, {1: 1.0, 2: 0.5, 3: 0.1}, [10, 40, 160]

    def simulate(sphere: ns.Sphere, n: int, seed: int) -> float:
        x = sphere.sample(n + 1000, seed)
        y = sum(p**0.5 * sphere.harmonic(k, x) for k, p in power.items())
        gram = kernel.gram(x, x[:n])
        return np.mean((gram[n:] @ np.linalg.solve(gram[:n], y[:n]) - y[n:]) ** 2)

    rows = []
    for sphere in map(ns.Sphere, (1, 2, 7, 9)):
        curve = ns.learning_curve(ns.spectrum(kernel, sphere, 2000), power, sizes)
        simulated = [np.mean([simulate(sphere, n, seed) for seed in range(300)]) for n in sizes]
        ratios = zip(sizes, curve.test_mse / simulated, strict=True)
        rows.append({"sphere": f"S^{sphere.d}", **{f"n = {n}": ratio for n, ratio in ratios}})
    return rows


def features() -> list[Row]:
    """The slowest of the frequencies 1…32, each at half its largest stable rate."""
    net, band, rows = ns.TwoLayerReLU(), range(1, 33), []
    for name, network in (
        ("plain circle", ns.FourierFeatures(net, [1])),
        ("tuned features", ns.tune_features(net, band)),
    ):
        d = ns.measure_decay(network, ns.Torus(1), band, width=16_384)
        predicted = ns.steps_to_learn(ns.spectrum(network.ntk, ns.Torus(1), 32), d.learning_rate)
        steps = {
            "predicted steps": int(predicted[1:].max()),
            "measured": int(d.measured_steps().max()),
        }
        rows.append({"inputs": name, **steps})
    return rows


def leakage() -> list[Row]:
    """A narrow network leaks some of a target into slower degrees, which delays a strict stop."""
    circle, net, rows = ns.Sphere(1), ns.TwoLayerReLU(), []
    x, s = circle.grid(1024)[0], ns.spectrum(net.ntk, circle, 30)
    for width in (4096, 16_384, 65_536):
        run = ns.train(
            net,
            x,
            1e-4 * circle.harmonic(30, x),
            width=width,
            optimizer=optax.sgd(10.0),
            steps=10**5,
            tolerance=0.05,
        )
        row: Row = {"width": width}
        for tolerance in (0.1**0.5, 0.05):
            measured = np.argmax(run.losses <= tolerance**2 * run.losses[0] * (1 + 1e-6))
            row[f"to {tolerance:.0%}"] = measured / ns.steps_to_learn(s, 10.0, tolerance)[30]
        rows.append(row)
    return rows


def single_precision() -> list[Row]:
    """Which target amplitudes float32 can follow."""
    gaps = {
        f"amplitude {amplitude:g}": ns.measure_decay(
            ns.TwoLayerReLU(),
            ns.Sphere(1),
            [2, 5, 12],
            width=16_384,
            dtype="float32",
            amplitude=amplitude,
        )
        .gaps["total"]
        .max()
        for amplitude in (1e-2, 1e-3, 1e-4, 1e-5)
    }
    return [gaps]


GROUPS = {
    "learning": ("Ridgeless learning curves: predicted over simulated error", [(learning_curves,)]),
    "features": (
        "Steps to 5% for the slowest of the frequencies 1…32, at width 16,384",
        [(features,)],
    ),
    "leakage": (
        "Measured over predicted steps for the whole residual, at k = 30 on S¹",
        [(leakage,)],
    ),
    "float32": (
        "The largest gap in float32, for k = 2, 5, 12 on S¹ at width 16,384",
        [(single_precision,)],
    ),
}
