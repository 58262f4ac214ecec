"""Figure 3: cos 3θ on a small sample, without bias and with it."""

import numpy as np

import ntkspec as ns
from ntkspec.boundary.tables import Table
from ntkspec.paper.context import LAZY_W_STD, Context, Numbers, Settings, angle_axis, on_circle
from ntkspec.plot import canvas

CLAIM = (
    "Without bias, a network fits cos 3θ on a few points only by even frequencies "
    "that swing between them."
)
PRESETS = {
    name: {"width": width, "n": 15}
    for name, width in (("quick", 4000), ("cpu", 16_384), ("paper", 16_384))
}


def differences(settings: Settings) -> list[str]:
    return [
        f"The paper's settings are not known; this is a grid of {settings['n']} points, "
        f"and lazy networks of width {settings['width']:,}."
    ]


def measure(settings: Settings, context: Context) -> Numbers:
    circle, cases = ns.Sphere(1), []
    seen, angles = (np.linspace(-np.pi, np.pi, n, endpoint=False) for n in (settings["n"], 360))
    for bias in (False, True):
        run = context.descend(
            ns.TwoLayerReLU(bias, LAZY_W_STD),
            on_circle(seen),
            np.cos(3 * seen),
            5.0,
            width=settings["width"],
            steps=100_000,
            tolerance=0.01,
        )
        outputs = run.predict(on_circle(angles))
        power = ns.decompose(circle, on_circle(angles), outputs, 40).power
        cases.append(
            {
                "bias": bias,
                "outputs": outputs,
                "power": power,
                "steps": run.steps,
                "status": run.status,
            }
        )
    return {"seen": seen, "angles": angles, "cases": cases}


def tables(numbers: Numbers) -> list[Table]:
    rows = [
        (
            "yes" if c["bias"] else "no",
            c["status"],
            c["steps"],
            f"{c['power'][3] / sum(c['power']):.1%}",
            int(np.argmax(c["power"])),
        )
        for c in numbers["cases"]
    ]
    return [
        Table("What was learnt", ("bias", "status", "steps", "share at k = 3", "strongest k"), rows)
    ]


def draw(numbers: Numbers) -> canvas.Figure:
    figure, (*sides, ax) = canvas.panels(3)
    angles, seen = np.array(numbers["angles"]), np.array(numbers["seen"])
    for i, (panel, case) in enumerate(zip(sides, numbers["cases"], strict=True)):
        name = "with bias" if case["bias"] else "without bias"
        panel.plot(angles, np.cos(3 * angles), color="0.7", linewidth=0.9, label="cos 3θ")
        panel.plot(angles, case["outputs"], f"C{i}", linewidth=1.3, label="network")
        panel.plot(seen, np.cos(3 * seen), "k.", label="points")
        panel.margins(y=0.22)
        angle_axis(panel)
        canvas.finish(
            panel, "θ", "f(θ)", name, loc="upper center", ncols=3, columnspacing=1, handlelength=1.2
        )
        ax.bar(np.arange(len(case["power"])), case["power"], label=name)
    canvas.finish(ax, "frequency k", "mean square of the output", "what was learnt")
    return figure
