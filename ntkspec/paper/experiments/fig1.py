"""Figure 1, right: sin 6θ, with a gap in the data."""

import numpy as np

import ntkspec as ns
from ntkspec.boundary.tables import Table
from ntkspec.paper.context import LAZY_W_STD, Context, Numbers, Settings, angle_axis, on_circle
from ntkspec.plot import canvas

CLAIM = "Fitted to sin 6θ on 32 points with a gap, a network fills the gap with low frequencies."
PRESETS = {
    name: {"width": width} for name, width in (("quick", 4000), ("cpu", 16_384), ("paper", 16_384))
}
GAP = 5 * np.pi / 12


def differences(settings: Settings) -> list[str]:
    return [
        "The paper's network is not known; "
        f"this is a lazy two-layer one of width {settings['width']:,}."
    ]


def measure(settings: Settings, context: Context) -> Numbers:
    seen = (np.linspace(GAP, 2 * np.pi - GAP, 32) + np.pi) % (2 * np.pi) - np.pi
    angles, net = np.linspace(-np.pi, np.pi, 361), ns.TwoLayerReLU(w_std=LAZY_W_STD)
    x, y = on_circle(seen), np.sin(6 * seen)
    rate = ns.max_learning_rate(ns.sample_spectrum(net.ntk, x)) / 2
    run = context.descend(net, x, y, rate, width=settings["width"], steps=200_000, tolerance=0.002)
    theory = net.ntk.gram(on_circle(angles), x) @ np.linalg.solve(net.ntk.gram(x), y)
    return {
        "seen": seen,
        "angles": angles,
        "network": run.predict(on_circle(angles)),
        "theory": theory,
    }


def tables(numbers: Numbers) -> list[Table]:
    angles = np.array(numbers["angles"])
    inside = np.abs(angles) < GAP - 0.01
    curves = {
        "sin 6θ": np.sin(6 * angles),
        "kernel regression": numbers["theory"],
        "network": numbers["network"],
    }
    rows = [
        (
            name,
            np.count_nonzero(np.diff(np.array(c)[inside] > 0)),
            f"{np.abs(np.subtract(c, numbers['theory'])).max():.3f}",
        )
        for name, c in curves.items()
    ]
    return [
        Table("Inside the gap", ("curve", "sign changes", "distance from kernel regression"), rows)
    ]


def draw(numbers: Numbers) -> canvas.Figure:
    figure, (ax,) = canvas.panels(1)
    angles, seen = np.array(numbers["angles"]), np.array(numbers["seen"])
    ax.axvspan(-GAP, GAP, color="0.94")
    ax.plot(angles, np.sin(6 * angles), color="0.7", linewidth=0.8, label="sin 6θ")
    ax.plot(angles, numbers["network"], label="network")
    ax.plot(angles, numbers["theory"], "--", linewidth=1.2, label="kernel regression")
    ax.plot(seen, np.sin(6 * seen), "k.", markersize=5)
    angle_axis(ax)
    canvas.finish(
        ax, "θ", "f(θ)", loc="lower center", bbox_to_anchor=(0.5, 1), ncols=3, columnspacing=1
    )
    return figure
