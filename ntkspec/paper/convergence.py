"""The rows of Figures 6 to 8: steps to converge against frequency, their exponents and plots."""

import functools
from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

import numpy as np
import optax
from numpy.typing import ArrayLike

import ntkspec as ns
from ntkspec.boundary.tables import Table
from ntkspec.paper.context import Context, Numbers, Settings, log_slope
from ntkspec.plot import canvas

PAPER_POINTS = 1001
LAZY_CAP = 100_000
RESIDUAL_CAP = 10_000_000  # The paper's is unknown, and a stable rate needs more than 100,000.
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
    "circle_residual": Row("S¹, 10-layer residual", 1, 2.11, 256, RESIDUAL_CAP, 10),
    "circle_classes": Row(
        "S¹, residual, cross-entropy", 1, 2.34, 256, 100_000, 10, loss="cross_entropy"
    ),
    "sphere_no_bias": Row("S², two-layer, no bias", 2, 2.74, 16_000, 40_000, bias=False),
    "sphere_bias": Row("S², two-layer, bias", 2, 2.87, 16_000, 100_000),
    "sphere_residual": Row("S², 10-layer residual", 2, 3.13, 256, RESIDUAL_CAP, 10),
}


@dataclass(frozen=True)
class Setting:
    """How one row is run. Presets and saved results hold it as a dict of these fields.

    Attributes:
        row: Its name in `ROWS`.
        protocol: "published" or "lazy".
        width: The units per hidden layer.
        n: The number of points.
        degrees: The targets' frequencies.
        repeats: The seeds for each.
        cap: The most steps of a run.
    """

    row: str
    protocol: str
    width: int
    n: int
    degrees: list[int]
    repeats: int
    cap: int


def published(
    name: str,
    *,
    width: int | None = None,
    n: int = PAPER_POINTS,
    degrees: Iterable[int] = range(8, 31),
    repeats: int = 20,
    cap: int | None = None,
) -> Settings:
    """A row's published settings, with any changes."""
    row = ROWS[name]
    setting = Setting(
        row=name,
        protocol="published",
        width=width or row.width,
        n=n,
        degrees=[k for k in degrees if row.bias or k % 2 == 0],
        repeats=repeats,
        cap=cap or row.cap,
    )
    return asdict(setting)


def lazy(name: str, **changes: Any) -> Settings:
    """A two-layer row on a grid, from a zero output, with a tiny target and at a stable rate."""
    return published(name, cap=LAZY_CAP, **changes) | {"protocol": "lazy"}


def _target(row: Row, degree: int, x: np.ndarray, seed: int) -> np.ndarray:
    if row.d == 2:
        return ns.Sphere(2).harmonic(degree, x) / np.sqrt(2)
    phase = np.random.default_rng([seed, degree]).uniform(0, 2 * np.pi) if row.depth > 1 else 0
    return np.sin(degree * (np.arctan2(x[:, 1], x[:, 0]) + phase))


def random_data(row: Row, n: int, degree: int, seed: int) -> tuple[Any, ...]:
    """The published protocol's points, targets and weights."""
    x = ns.Sphere(row.d).sample(n, seed)
    y = _target(row, degree, x, seed)
    if row.loss == "cross_entropy":
        return x, np.where(y > 0, 1, -1), np.abs(y) > 2 / 3
    return x, y if row.depth > 1 else y / np.linalg.norm(y), None


def safe_rate(network: object, d: int, seeds: range) -> float:
    """Half of the rate at which the first of these seeds' networks would start out unstable."""
    x = ns.Sphere(d).sample(32)
    kernels = (ns.empirical_kernel(network, x, seed=seed) / len(x) for seed in seeds)
    return float(f"{1 / max(np.linalg.eigvalsh(kernel)[-1] for kernel in kernels):.2g}")


class _Protocol(NamedTuple):
    """A row's network and data, and the arguments of `sweep` and `train` that go with them."""

    network: Any
    data: Callable[[int, int], tuple[Any, ...]]
    learning_rate: float
    width: int | None = None
    tolerance: float | None = None
    target_loss: float | None = None
    reduction: str = "mean"
    center: bool = False
    dtype: str | None = None


def _protocol(row: Row, setting: Setting, seeds: range) -> _Protocol:
    data = functools.partial(random_data, row, setting.n)
    if row.depth > 1:
        network = ns.standard_mlp(row.depth, setting.width, residual=row.depth == 10)
        if row.loss == "cross_entropy":
            return _Protocol(network, data, learning_rate=0.05, target_loss=0.05, dtype="float32")
        # The paper's rate of 0.05 is for a mean squared error without the factor ½.
        rate = safe_rate(network, row.d, seeds) if row.depth == 10 else 0.1
        return _Protocol(network, data, learning_rate=rate, tolerance=0.05**0.5, dtype="float32")
    if setting.protocol == "published":
        # The paper's bias lacks the 1/√2: that is our network at √2 κ and twice the rate.
        gain = 2 if row.bias else 1
        return _Protocol(
            network=ns.TwoLayerReLU(row.bias, row.w_std * gain**0.5),
            data=data,
            learning_rate=0.01 * gain * PAPER_POINTS / setting.n,
            width=setting.width,
            target_loss=0.05,
            reduction="sum",
        )
    two_layer, (x, w) = ns.TwoLayerReLU(row.bias), ns.Sphere(row.d).grid(setting.n)
    return _Protocol(
        network=two_layer,
        data=lambda k, seed: (x, 1e-4 * _target(row, k, x, seed), w),
        learning_rate=ns.max_learning_rate(ns.spectrum(two_layer.ntk, ns.Sphere(row.d), 1)) / 4,
        width=setting.width,
        tolerance=TOLERANCE,
        center=True,
    )


def flow_steps(
    sample: ns.SampleSpectrum, rate: float, y: np.ndarray, goals: ArrayLike, most: float = 1e8
) -> np.ndarray:
    """Eq. 5 by gradient flow: the steps until the mean square of `y` is down to each goal."""
    t = np.geomspace(0.1, most, 600)
    left = ns.predict_residual(sample, rate, t, flow=True) ** 2 @ sample.alignment(y)
    return np.exp(np.interp(np.negative(goals), -left, np.log(t), right=np.nan))


def _sample_steps(row: Row, network: ns.TwoLayerReLU, setting: Setting, seeds: range) -> np.ndarray:
    """Eq. 5 on each sample's own Gram matrix: from a zero output, and by gradient flow, since the
    published rate with bias is beyond the stability limit."""
    rate, goal, steps = 0.01 * PAPER_POINTS * (2 if row.bias else 1), TOLERANCE**2 / setting.n, []
    for seed in seeds[:5]:
        sample = ns.sample_spectrum(network.ntk, random_data(row, setting.n, 1, seed)[0])
        targets = (random_data(row, setting.n, k, seed)[1] for k in setting.degrees)
        steps.append([flow_steps(sample, rate, y, goal) for y in targets])
    return np.exp(np.log(steps).mean(axis=0))


def measure_row(setting: Setting, context: Context) -> Numbers:
    """Runs one row, and sets the theory beside it."""
    row, degrees = ROWS[setting.row], np.array(setting.degrees)
    seeds = range(context.seed, context.seed + setting.repeats)
    protocol = _protocol(row, setting, seeds)
    network, optimizer = protocol.network, optax.sgd(protocol.learning_rate)
    training: dict[str, Any] = {
        "optimizer": optimizer,
        "steps": setting.cap,
        "dtype": protocol.dtype,
        "tolerance": protocol.tolerance,
        "target_loss": protocol.target_loss,
        "loss": row.loss,
        "center": protocol.center,
    }
    result = ns.sweep(
        network,
        protocol.data,
        degrees,
        seeds,
        width=protocol.width,
        reduction=protocol.reduction,
        checkpoint=context.checkpoints / f"{setting.row}-{setting.protocol}.json",
        devices=context.devices,
        **training,
    )
    numbers: Numbers = {
        **asdict(setting),
        "seeds": seeds,
        "steps": result.steps,
        "status": result.status,
        "fit": None,
    }
    if (~np.isnan(result.steps).any(axis=1)).sum() >= 2:
        numbers["fit"] = result.exponent()._asdict()
    fitted = np.isin(degrees, numbers["fit"]["degrees"]) if numbers["fit"] else degrees > 0
    if row.depth > 1:
        x, y, weights = protocol.data(degrees[0], seeds[0])
        run = ns.train(network, x, y, seed=seeds[0], weights=weights, **training)
        return {**numbers, "theory": row.d + 1, "predicted": None, "kernel_drift": run.kernel_drift}
    spectrum = ns.spectrum(network.ntk, ns.Sphere(row.d), degrees[-1])
    if setting.protocol == "lazy":
        predicted = ns.steps_to_learn(spectrum, ns.max_learning_rate(spectrum) / 4, TOLERANCE)[
            degrees
        ]
    else:
        predicted = _sample_steps(row, network, setting, seeds)
        numbers["sample_theory"] = log_slope(degrees[fitted], predicted[fitted])
    return {**numbers, "theory": spectrum.decay_exponent(degrees[fitted]), "predicted": predicted}


def measure(settings: Settings, context: Context) -> Numbers:
    """Runs the rows of a figure."""
    return {"rows": [measure_row(Setting(**fields), context) for fields in settings["rows"]]}


def _span(degrees: list[int]) -> str:
    every = degrees == list(range(degrees[0], degrees[-1] + 1)) and len(degrees) > 2
    if every or (len(degrees) > 5 and set(np.diff(degrees)) == {2}):
        return f"{degrees[0]}…{degrees[-1]}{'' if every else ' even'}"
    return ",".join(map(str, degrees))


def _slope(fit: Numbers) -> str:
    interval = "" if fit["low"] is None else f" [{fit['low']:.2f}, {fit['high']:.2f}]"
    return f"{fit['value']:.2f}{interval}"


def tables(numbers: Numbers) -> list[Table]:
    """Paper, theory and measurement side by side."""
    rows = []
    for r in numbers["rows"]:
        row, fit = ROWS[r["row"]], r["fit"]
        ours = "too few converged" if fit is None else _slope(fit)
        status = np.ravel(r["status"])
        paper = row.exponent if r["protocol"] == "published" else None
        slopes = [
            v if v is None else f"{v:.2f}" for v in (paper, r["theory"], r.get("sample_theory"))
        ]
        fitted = _span(fit["degrees"] if fit else r["degrees"])
        converged = f"{(status == 'converged').sum()}/{len(status)}"
        rows.append(
            (row.label, r["protocol"], *slopes, ours, r["width"], r["n"], fitted, converged)
        )
    columns = ("network", "protocol", "paper", "theory", "Eq. 5", "measured [95%]", "width", "n")
    title = "Exponent of steps against frequency (theory: the eigenvalues' slope; d + 1 if deep)"
    return [Table(title, (*columns, "degrees fitted", "converged"), rows)]


def differences(settings: Settings) -> list[str]:
    """How each row departs from the paper."""
    lines = []
    for fields in settings["rows"]:
        setting = Setting(**fields)
        row, paper = ROWS[setting.row], published(setting.row)
        shown = [each | {"degrees": _span(each["degrees"])} for each in (fields, paper)]
        is_unknown = row.depth == 10 and row.loss == "squared"
        sources = {"width": "the other deep rows", "cap": "the paper preset"} if is_unknown else {}
        changes = [
            f"{key} {shown[0][key]} ({sources.get(key, 'paper')}: {shown[1][key]})"
            for key in ("width", "n", "degrees", "repeats", "cap")
            if fields[key] != paper[key]
        ]
        if setting.protocol == "lazy":
            changes.insert(
                0, "a grid, a zero start, a tiny target and a quarter of the stable rate"
            )
        elif row.depth == 1 and setting.n != PAPER_POINTS:
            changes.append("the rate scaled to keep η n")
        if is_unknown:
            changes.append(
                "the paper's settings are unknown, so the other deep rows' stand in, "
                "but at half the stable rate, since theirs diverges here"
            )
        lines.append(f"{row.label}, {setting.protocol}: {'; '.join(changes) or 'as in the paper'}.")
    return lines


def draw_row(ax: canvas.Axes, r: Numbers) -> None:
    """One row's runs, with its prediction, or else a line of the published slope."""
    row, k, fit = ROWS[r["row"]], np.array(r["degrees"]), r["fit"]
    steps = np.array(r["steps"], float)
    result = ns.Sweep(row.label, k, np.array(r["seeds"]), steps, np.array(r["status"]))
    ns.plot.sweep(result, ax=ax, label="network" + (f", slope {_slope(fit)}" if fit else ""))
    if r["predicted"] is not None:
        label = "theory, nothing fitted" if r["protocol"] == "lazy" else "Eq. 5 from a zero output"
        ax.plot(k, r["predicted"], "--", color="C1", linewidth=1.2, label=label, zorder=3)
    if fit and r["protocol"] == "published":
        centre = np.exp(np.log(fit["degrees"]).mean())
        level = np.exp(np.log(steps[np.isin(k, fit["degrees"])]).mean())
        line = level * (k / centre) ** row.exponent
        ax.plot(k, line, ":", color="0.2", label=f"paper's slope {row.exponent}")
    title = row.label + (" (lazy)" if r["protocol"] == "lazy" else "")
    canvas.plain_log_ticks(ax)
    canvas.finish(ax, "frequency k", "steps to converge", title, loc="upper left")
