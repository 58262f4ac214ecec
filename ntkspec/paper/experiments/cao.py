"""Cao et al. (2021): the order in which degrees are learnt on S⁹."""

import numpy as np

import ntkspec as ns
from ntkspec.boundary.tables import Table
from ntkspec.paper.context import Context, Numbers, Settings, draw_shares, probed_residuals, settled
from ntkspec.plot import canvas
from ntkspec.theory.dynamics import spread_steps

CLAIM = (
    "In R¹⁰, the parts of a₁P₁ + a₂P₂ + a₄P₄ are learnt in the order 1, 2, 4, "
    "even with amplitudes 1, 3, 5."
)
_FULL = {"width": 4096, "n": 1000, "steps": 3000}
PRESETS = {"quick": {**_FULL, "width": 1024, "steps": 1500}, "cpu": _FULL, "paper": _FULL}
DEGREES = [1, 2, 4]


def differences(settings: Settings) -> list[str]:
    return [
        f"Width {settings['width']:,} (source: 4,096) and {settings['n']:,} points "
        "(source: 1,000), from a zero output, at half the largest stable rate."
    ]


def measure(settings: Settings, context: Context) -> Numbers:
    sphere, net, n = ns.Sphere(9), ns.MLP(1), settings["n"]
    x, poles = sphere.sample(n, context.seed), sphere.sample(3, context.seed + 1)
    zonal = zip(DEGREES, poles, strict=True)
    parts = np.array([sphere.harmonic(k, x, p) / sphere.harmonic(k, [p], p) for k, p in zonal])
    sample = ns.sample_spectrum(net.ntk, x)
    rate, t = ns.max_learning_rate(sample) / 2, np.arange(settings["steps"] + 1)
    kept, cases = spread_steps(len(t), 80), []
    for amplitudes in np.array([[1, 1, 1], [1, 3, 5]]):
        # On random points the parts overlap, so each is read off by least squares.
        y, probes = amplitudes @ parts, n * np.linalg.pinv(parts.T * amplitudes)
        run = context.descend(net, x, y, rate, width=settings["width"], steps=t[-1], probes=probes)
        theory = probed_residuals(sample, y, probes, ns.predict_residual(sample, rate, t))
        cases.append(
            {
                "amplitudes": amplitudes,
                "measured": run.projections[kept],
                "predicted": theory[kept],
                "measured_steps": settled(run.projections, 0.5),
                "predicted_steps": settled(theory, 0.5),
            }
        )
    return {"steps": kept, "cases": cases}


def tables(numbers: Numbers) -> list[Table]:
    rows = [
        (str(tuple(case["amplitudes"])), *row)
        for case in numbers["cases"]
        for row in zip(DEGREES, case["predicted_steps"], case["measured_steps"], strict=True)
    ]
    return [Table("Steps to learn half", ("amplitudes", "k", "Eq. 5", "measured"), rows)]


def draw(numbers: Numbers) -> canvas.Figure:
    figure, axes = canvas.panels(2)
    for ax, case in zip(axes, numbers["cases"], strict=True):
        labels = [f"k = {k}" for k in DEGREES]
        draw_shares(ax, case | {"steps": numbers["steps"]}, labels, "Eq. 5")
        ax.set_title(f"amplitudes {tuple(case['amplitudes'])}", fontsize="medium")
    return figure
