"""The rows of Figures 6 to 8: steps to converge against frequency, and their exponents."""

import functools
from typing import Any, NamedTuple

import numpy as np
import optax

import ntkspec as ns
from ntkspec.paper.context import Context, Numbers, Settings
from ntkspec.plot import canvas
from ntkspec.tables import Table

PAPER_POINTS = 1001
TOLERANCE = 0.1**0.5  # The two-layer runs' rule, ½‖r‖² < 0.05 with ‖y‖ = 1, as a ratio of norms.


class Row(NamedTuple):
    """A published experiment. `depth` 1 is the two-layer network, whose `w_std` is κ."""

    label: str
    d: int
    exponent: float
    width: int
    cap: int
    depth: int = 1
    bias: bool = True
    w_std: float = 1.0
    loss: str = "squared"


ROWS = {
    "circle_no_bias": Row("S¹, two-layer, no bias", 1, 2.15, 4000, 1800, bias=False),
    "circle_bias": Row("S¹, two-layer, bias", 1, 1.93, 4000, 50_000, w_std=2.5),
    "circle_deep": Row("S¹, 5 hidden layers", 1, 1.94, 256, 100_000, 5),
    "circle_residual": Row("S¹, 10-layer residual", 1, 2.11, 256, 100_000, 10),
    "circle_classes": Row(
        "S¹, residual, cross-entropy", 1, 2.34, 256, 100_000, 10, loss="cross_entropy"
    ),
    "sphere_no_bias": Row("S², two-layer, no bias", 2, 2.74, 16_000, 40_000, bias=False),
    "sphere_bias": Row("S², two-layer, bias", 2, 2.87, 16_000, 100_000),
    "sphere_residual": Row("S², 10-layer residual", 2, 3.13, 256, 100_000, 10),
}


def published(name: str, **changes: Any) -> Settings:
    """A row's published settings, with any changes."""
    row = ROWS[name]
    paper = {
        "width": row.width,
        "n": PAPER_POINTS,
        "degrees": range(8, 31),
        "repeats": 20,
        "cap": row.cap,
    }
    settings: Settings = {"row": name, "protocol": "published", **paper, **changes}
    return {**settings, "degrees": [k for k in settings["degrees"] if row.bias or k % 2 == 0]}


def lazy(name: str, **changes: Any) -> Settings:
    """A two-layer row on a grid, from a zero output, with a tiny target and at a stable rate."""
    return published(name, **{"cap": 100_000, **changes}, protocol="lazy")


def _target(row: Row, degree: int, x: np.ndarray, seed: int) -> np.ndarray:
    if row.d == 2:
        return ns.Sphere(2).harmonic(degree, x) / np.sqrt(2)
    phase = np.random.default_rng([seed, degree]).uniform(0, 2 * np.pi) if row.depth > 1 else 0
    return np.sin(degree * (np.arctan2(x[:, 1], x[:, 0]) + phase))


def _random_data(row: Row, n: int, degree: int, seed: int) -> tuple[Any, ...]:
    x = ns.Sphere(row.d).sample(n, seed)
    y = _target(row, degree, x, seed)
    if row.loss == "cross_entropy":
        return x, np.where(y > 0, 1, -1), np.abs(y) > 2 / 3
    return x, y if row.depth > 1 else y / np.linalg.norm(y), None


def _safe_rate(network: Any, d: int, seeds: range) -> float:
    """Half of the rate at which the first of these seeds' networks would start out unstable."""
    x = ns.Sphere(d).sample(32)
    kernels = (ns.empirical_kernel(network, x, seed=seed) / len(x) for seed in seeds)
    return float(f"{1 / max(np.linalg.eigvalsh(kernel)[-1] for kernel in kernels):.2g}")


def _protocol(row: Row, s: Settings, seeds: range) -> tuple[Any, Any, dict[str, Any]]:
    """The network, its data and the remaining arguments of `sweep`."""
    data = functools.partial(_random_data, row, s["n"])
    if row.depth > 1:
        network = ns.standard_mlp(row.depth, s["width"], residual=row.depth == 10)
        # The paper's rate of 0.05 is for a mean squared error without the factor ½.
        rule: dict[str, Any] = {"optimizer": optax.sgd(0.1), "tolerance": 0.05**0.5}
        if row.loss == "cross_entropy":
            rule = {"optimizer": optax.sgd(0.05), "target_loss": 0.05}
        elif row.depth == 10:
            rule["optimizer"] = optax.sgd(_safe_rate(network, row.d, seeds))
        return network, data, {**rule, "loss": row.loss, "center": False, "dtype": "float32"}
    if s["protocol"] == "published":
        # The paper's bias lacks the 1/√2: that is our network at √2 κ and twice the rate.
        gain = 2 if row.bias else 1
        rate = 0.01 * gain * PAPER_POINTS / s["n"]
        rule = {
            "optimizer": optax.sgd(rate),
            "target_loss": 0.05,
            "reduction": "sum",
            "center": False,
        }
        return ns.TwoLayerReLU(row.bias, row.w_std * gain**0.5), data, {**rule, "width": s["width"]}
    two_layer, (x, w) = ns.TwoLayerReLU(row.bias), ns.Sphere(row.d).grid(s["n"])
    rate = ns.max_learning_rate(ns.spectrum(two_layer.ntk, ns.Sphere(row.d), 1)) / 4
    rule = {"optimizer": optax.sgd(rate), "tolerance": TOLERANCE, "width": s["width"]}
    return two_layer, lambda k, seed: (x, 1e-4 * _target(row, k, x, seed), w), rule


def _sample_steps(row: Row, network: Any, s: Settings, seeds: range) -> np.ndarray:
    """Eq. 5 on each sample's own Gram matrix: from a zero output, and by gradient flow, since the
    published rate with bias is beyond the stability limit."""
    rate, t = 0.01 * PAPER_POINTS * (2 if row.bias else 1), np.geomspace(0.1, 1e8, 600)
    logs = []
    for seed in seeds[:5]:
        sample = ns.sample_spectrum(network.ntk, _random_data(row, s["n"], 1, seed)[0])
        for k in s["degrees"]:
            left = ns.predict_residual(sample, rate, t, flow=True) ** 2
            share = left @ sample.alignment(_random_data(row, s["n"], k, seed)[1]) * s["n"]
            logs.append(np.interp(-(TOLERANCE**2), -share, np.log(t)))
    return np.exp(np.reshape(logs, (-1, len(s["degrees"]))).mean(axis=0))


def _slope(degrees: Any, steps: Any) -> float:
    return float(np.polyfit(np.log(degrees), np.log(steps), 1)[0])


def measure_row(s: Settings, context: Context) -> Numbers:
    """Runs one row, and sets the theory beside it."""
    row, degrees = ROWS[s["row"]], np.array(s["degrees"])
    seeds = range(context.seed, context.seed + s["repeats"])
    network, data, rule = _protocol(row, s, seeds)
    checkpoint = context.checkpoints / f"{s['row']}-{s['protocol']}.json"
    result = ns.sweep(
        network,
        data,
        degrees,
        seeds,
        steps=s["cap"],
        checkpoint=checkpoint,
        devices=context.devices,
        **rule,
    )
    numbers: Numbers = {
        **s,
        "seeds": seeds,
        "steps": result.steps,
        "status": result.status,
        "fit": None,
    }
    if (~np.isnan(result.steps).any(axis=1)).sum() >= 2:
        numbers["fit"] = result.exponent()._asdict()
    fitted = np.isin(degrees, numbers["fit"]["degrees"]) if numbers["fit"] else degrees > 0
    if row.depth > 1:
        x, y, weights = data(degrees[0], seeds[0])
        run = ns.train(network, x, y, weights=weights, steps=s["cap"], seed=seeds[0], **rule)
        return {**numbers, "theory": row.d + 1, "predicted": None, "kernel_drift": run.kernel_drift}
    spectrum = ns.spectrum(network.ntk, ns.Sphere(row.d), degrees[-1])
    if s["protocol"] == "lazy":
        predicted = ns.steps_to_learn(spectrum, ns.max_learning_rate(spectrum) / 4, TOLERANCE)[
            degrees
        ]
    else:
        predicted = _sample_steps(row, network, s, seeds)
        numbers["sample_theory"] = _slope(degrees[fitted], predicted[fitted])
    return {**numbers, "theory": spectrum.decay_exponent(degrees[fitted]), "predicted": predicted}


def measure(settings: Settings, context: Context) -> Numbers:
    """Runs the rows of a figure."""
    return {"rows": [measure_row(s, context) for s in settings["rows"]]}


def _span(degrees: list[int]) -> str:
    every = degrees == list(range(degrees[0], degrees[-1] + 1)) and len(degrees) > 2
    if every or (len(degrees) > 5 and set(np.diff(degrees)) == {2}):
        return f"{degrees[0]}…{degrees[-1]}{'' if every else ' even'}"
    return ",".join(map(str, degrees))


def tables(numbers: Numbers) -> list[Table]:
    """Paper, theory and measurement side by side."""
    rows = []
    for r in numbers["rows"]:
        row, fit = ROWS[r["row"]], r["fit"]
        ours = "too few converged" if fit is None else f"{fit['value']:.2f}"
        if fit is not None and fit["low"] is not None:
            ours += f" [{fit['low']:.2f}, {fit['high']:.2f}]"
        status = np.ravel(r["status"])
        figures = (
            row.exponent if r["protocol"] == "published" else None,
            r["theory"],
            r.get("sample_theory"),
        )
        rows.append(
            (
                *(
                    row.label,
                    r["protocol"],
                    *(v if v is None else f"{v:.2f}" for v in figures),
                    ours,
                ),
                *(r["width"], r["n"], _span(fit["degrees"] if fit else r["degrees"])),
                f"{(status == 'converged').sum()}/{len(status)}",
            )
        )
    columns = ("network", "protocol", "paper", "theory", "Eq. 5", "measured [95%]", "width", "n")
    title = "Exponent of steps against frequency (theory: the eigenvalues' slope; d + 1 if deep)"
    return [Table(title, (*columns, "degrees fitted", "converged"), rows)]


def differences(settings: Settings) -> list[str]:
    """How each row departs from the paper."""
    lines = []
    for s in settings["rows"]:
        row, paper = ROWS[s["row"]], published(s["row"])
        shown = [{**each, "degrees": _span(each["degrees"])} for each in (s, paper)]
        changes = [
            f"{key} {shown[0][key]} (paper: {shown[1][key]})"
            for key in ("width", "n", "degrees", "repeats", "cap")
            if s[key] != paper[key]
        ]
        if s["protocol"] == "lazy":
            changes.insert(
                0, "a grid, a zero start, a tiny target and a quarter of the stable rate"
            )
        elif row.depth == 1 and s["n"] != PAPER_POINTS:
            changes.append("the rate scaled to keep η n")
        if row.depth == 10 and row.loss == "squared":
            changes.append(
                "the paper's settings are unknown, so the other deep rows' stand in, "
                "but at half the stable rate, since theirs diverges here"
            )
        lines.append(f"{row.label}, {s['protocol']}: {'; '.join(changes) or 'as in the paper'}.")
    return lines


def draw_row(ax: Any, r: Numbers) -> None:
    """One row's runs, with its prediction, or else a line of the published slope."""
    row, k, fit = ROWS[r["row"]], np.array(r["degrees"]), r["fit"]
    steps = np.array(r["steps"], float)
    result = ns.Sweep(row.label, k, np.array(r["seeds"]), steps, np.array(r["status"]))
    ns.plot.sweep(result, ax=ax, label="network" + (f", slope {fit['value']:.2f}" if fit else ""))
    if r["predicted"] is not None:
        label = "theory, nothing fitted" if r["protocol"] == "lazy" else "Eq. 5 from a zero output"
        ax.plot(k, r["predicted"], "--", color="C1", linewidth=1.2, label=label, zorder=3)
    if fit and r["protocol"] == "published":
        centre = np.exp(np.log(fit["degrees"]).mean())
        level = np.exp(np.log(steps[np.isin(k, fit["degrees"])]).mean())
        line = level * (k / centre) ** row.exponent
        ax.plot(k, line, ":", color="0.2", label=f"paper's slope {row.exponent}")
    title = row.label + (" (lazy)" if r["protocol"] == "lazy" else "")
    canvas.finish(ax, "frequency k", "steps to converge", title)
