"""Figure 2: a deep network learns sin 4θ before sin 14θ."""

import numpy as np

import ntkspec as ns
from ntkspec.boundary.tables import Table
from ntkspec.paper.context import (
    Context,
    Numbers,
    Settings,
    angle_axis,
    draw_shares,
    on_circle,
    settled,
)
from ntkspec.plot import canvas
from ntkspec.theory.dynamics import spread_steps

CLAIM = (
    "Three hidden layers of 256 units, fitted to sin 4θ + sin 14θ, learn the low frequency first."
)
PRESETS = {name: {"n": n} for name, n in (("quick", 128), ("cpu", 256), ("paper", 1001))}
DEGREES = [4, 14]


def differences(settings: Settings) -> list[str]:
    return [
        "The paper's depth and width. Its rate and sample are not known: this is NTK "
        f"parameterisation with b_std = 0.1, on a grid of {settings['n']} points, at half the "
        "largest stable rate. At this width the run is not lazy, so k = 14 lags its prediction."
    ]


def measure(settings: Settings, context: Context) -> Numbers:
    n, net = settings["n"], ns.MLP(3, b_std=0.1)
    angles = np.linspace(-np.pi, np.pi, n, endpoint=False)
    waves = np.sin(np.outer(DEGREES, angles))
    spectrum = ns.spectrum(net.ntk, ns.Sphere(1), 14)
    rate = ns.max_learning_rate(spectrum) / 2
    predicted = ns.steps_to_learn(spectrum, rate, 0.5)[DEGREES]
    run = context.descend(
        net,
        on_circle(angles),
        waves.sum(axis=0),
        rate,
        width=256,
        steps=int(20 * predicted[1]),
        tolerance=0.03,
        probes=n * np.eye(n),
    )
    left = run.projections @ waves.T * 2 / n
    moments = [min(int(4 * predicted[0]), run.steps), run.steps]
    kept = spread_steps(run.steps + 1, 100)
    return {
        "angles": angles,
        "moments": moments,
        "outputs": waves.sum(axis=0) - run.projections[moments],
        "steps": kept,
        "measured": left[kept],
        "predicted": ns.predict_residual(spectrum, rate, kept)[:, DEGREES],
        "predicted_steps": predicted,
        "measured_steps": settled(left, 0.5),
        "kernel_drift": run.kernel_drift,
    }


def tables(numbers: Numbers) -> list[Table]:
    rows = list(zip(DEGREES, numbers["predicted_steps"], numbers["measured_steps"], strict=True))
    title = f"Steps to learn half (kernel drift {numbers['kernel_drift']:.0%})"
    return [Table(title, ("k", "at infinite width", "measured"), rows)]


def draw(numbers: Numbers) -> canvas.Figure:
    figure, (*early, ax) = canvas.panels(3)
    fine = np.linspace(-np.pi, np.pi, 600)
    for panel, step, outputs in zip(early, numbers["moments"], numbers["outputs"], strict=True):
        panel.plot(
            fine, np.sin(4 * fine) + np.sin(14 * fine), color="0.7", linewidth=0.9, label="target"
        )
        panel.plot(numbers["angles"], outputs, linewidth=1.3, label="network")
        panel.set_ylim(-2.2, 2.8)
        angle_axis(panel)
        canvas.finish(panel, "θ", "f(θ)", f"after {step:,} steps", loc="upper center", ncols=2)
    draw_shares(ax, numbers, [f"k = {k}" for k in DEGREES], "infinite width")
    return figure
