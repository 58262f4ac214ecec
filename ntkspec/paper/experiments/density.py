"""Basri et al. (2020): learning times where the density is not uniform."""

import numpy as np

import ntkspec as ns
from ntkspec.boundary.tables import Table
from ntkspec.paper.context import (
    LAZY_W_STD,
    Context,
    Numbers,
    Settings,
    draw_shares,
    on_circle,
    probed_residuals,
    settled,
)
from ntkspec.plot import canvas
from ntkspec.theory.dynamics import spread_steps

CLAIM = (
    "Where the density is p, frequency k takes about k²/p steps: "
    "densities 1 : 2 : 4 gave time ratios 1 : 1.96 : 3.89."
)
PRESETS = {
    name: {"width": width, "degree": 18, "points": 200}
    for name, width in (("quick", 8192), ("cpu", 32_768), ("paper", 32_768))
}
DENSITIES, PUBLISHED = (4, 2, 1), (1, 1.96, 3.89)


def differences(settings: Settings) -> list[str]:
    return [
        f"Three equal arcs of evenly spaced points, sin {settings['degree']}θ, and a lazy network "
        f"of width {settings['width']:,}. An arc is learnt when 5% of its windowed target is "
        "left; the source's rule is not known."
    ]


def measure(settings: Settings, context: Context) -> Numbers:
    counts = [settings["points"] * density for density in DENSITIES]
    arc = np.repeat(np.arange(3), counts)
    along = np.concatenate([(np.arange(count) + 0.5) / count for count in counts])
    angles, net = 2 * np.pi / 3 * (arc + along), ns.TwoLayerReLU(w_std=LAZY_W_STD)
    x, y = on_circle(angles), np.sin(settings["degree"] * angles)
    probes = (arc == np.arange(3)[:, None]) * np.sin(np.pi * along) ** 2 * y
    probes /= (probes @ y / len(y))[:, None]
    sample = ns.sample_spectrum(net.ntk, x)
    rate, t = ns.max_learning_rate(sample) / 2, np.arange(40 * settings["degree"] ** 2)
    theory = probed_residuals(sample, y, probes, ns.predict_residual(sample, rate, t))
    run = context.descend(net, x, y, rate, width=settings["width"], steps=t[-1], probes=probes)
    kept = spread_steps(len(t), 100)
    return {
        "steps": kept,
        "measured": run.projections[kept],
        "predicted": theory[kept],
        "measured_steps": settled(run.projections, 0.05),
        "predicted_steps": settled(theory, 0.05),
    }


def tables(numbers: Numbers) -> list[Table]:
    both = (numbers["predicted_steps"], numbers["measured_steps"])
    ratios = [[t and f"{t / steps[0]:.2f}" for t in steps] for steps in both]
    counts = ("density", "predicted steps", "measured steps")
    columns = (*counts, "published ratio", "predicted", "measured")
    rows = list(zip(DENSITIES, *both, PUBLISHED, *ratios, strict=True))
    return [Table("Local learning times", columns, rows)]


def draw(numbers: Numbers) -> canvas.Figure:
    figure, (ax,) = canvas.panels(1)
    draw_shares(ax, numbers, [f"density {density}" for density in DENSITIES], "Eq. 5")
    return figure
