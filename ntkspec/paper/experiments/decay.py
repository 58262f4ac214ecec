"""Measured decay against (1 − ηλ_k)^t, with and without bias."""

import numpy as np

import ntkspec as ns
from ntkspec.boundary.tables import Table
from ntkspec.paper.context import Context, Numbers, Settings
from ntkspec.plot import canvas
from ntkspec.theory.dynamics import spread_steps

CLAIM = (
    "In a wide network each frequency decays at the rate of its eigenvalue (Eq. 5). "
    "Without bias, the odd frequencies from 3 on are never learnt (Theorem 4)."
)
PRESETS = {
    "quick": {"circle_width": 16_384, "circle_top": 12, "sphere_width": 4096, "sphere_top": 5},
    "cpu": {"circle_width": 16_384, "circle_top": 12, "sphere_width": 16_384, "sphere_top": 6},
    "paper": {"circle_width": 65_536, "circle_top": 16, "sphere_width": 65_536, "sphere_top": 8},
}
CASES = {"S¹, with bias": (1, True), "S¹, without bias": (1, False), "S², with bias": (2, True)}


def differences(settings: Settings) -> list[str]:
    return ["The paper has no such figure. These runs are lazy, on a grid, from a zero output."]


def measure(settings: Settings, context: Context) -> Numbers:
    cases = []
    for title, (d, bias) in CASES.items():
        place, net, sphere = ("circle", "sphere")[d - 1], ns.TwoLayerReLU(bias), ns.Sphere(d)
        width, top = settings[f"{place}_width"], settings[f"{place}_top"]
        decay = ns.measure_decay(net, sphere, range(2, top + 1), width=width, seed=context.seed)
        predicted = ns.steps_to_learn(ns.spectrum(net.ntk, sphere, top), decay.learning_rate)
        kept = np.append(0, spread_steps(len(decay.steps), 120))
        cases.append(
            {
                "title": title,
                "d": d,
                "width": width,
                "n": decay.n,
                "degrees": decay.degrees,
                "learning_rate": decay.learning_rate,
                "amplitude": decay.amplitude,
                "eigenvalues": decay.eigenvalues,
                "kernel_drift": decay.kernel_drift,
                "predicted_steps": predicted[2:],
                "measured_steps": decay.measured_steps(),
                "gaps": decay.gaps["total"],
                "steps": decay.steps[kept],
                "measured": decay.measured[kept],
                "predicted": decay.predicted[kept],
            }
        )
    return {"cases": cases}


def tables(numbers: Numbers) -> list[Table]:
    result = []
    for case in numbers["cases"]:
        predicted = ["never" if t is None else int(t) for t in case["predicted_steps"]]
        measured = [
            f"{left:.2%} left" if t is None else int(t)
            for t, left in zip(case["measured_steps"], case["measured"][-1], strict=True)
        ]
        gaps = [f"{gap:.4f}" for gap in case["gaps"]]
        rows = list(
            zip(case["degrees"], case["eigenvalues"], predicted, measured, gaps, strict=True)
        )
        title = (
            f"{case['title']}, width {case['width']:,}, η = {case['learning_rate']:.3g}: "
            f"steps to 5% (kernel drift {case['kernel_drift']:.0e})"
        )
        result.append(
            Table(title, ("k", "eigenvalue", "predicted", "measured", "largest gap"), rows)
        )
    return result


def draw(numbers: Numbers) -> canvas.Figure:
    figure, axes = canvas.panels(3)
    for ax, case in zip(axes, numbers["cases"], strict=True):
        names = ("degrees", "steps", "measured", "predicted", "eigenvalues")
        fields = {name: case[name] for name in ("learning_rate", "amplitude", "n", "kernel_drift")}
        fields |= {name: np.array(case[name]) for name in names}
        ns.plot.decay(ns.Decay(case["title"], ns.Sphere(case["d"]), **fields), ax=ax)
        ax.set_title(f"{case['title']}, width {case['width']:,}", fontsize="medium")
    return figure
