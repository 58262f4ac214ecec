"""The paper's law undone: decay on the circle under the equalised loss."""

import numpy as np

import ntkspec as ns
from ntkspec.boundary.tables import Table
from ntkspec.paper.context import (
    LAZY_W_STD,
    Context,
    Numbers,
    Settings,
    draw_shares,
    log_slope,
    settled,
)
from ntkspec.plot import canvas
from ntkspec.theory.dynamics import spread_steps

CLAIM = (
    "Frequency k takes about k² steps. With the gain g_k ∝ λ_k^−strength on it in the loss, it "
    "should decay as (1 − η g_k λ_k)^t, and so take k², k and 1 at strengths 0, ½ and 1."
)
PRESETS = {
    "quick": {"width": 65_536, "n": 256, "degrees": [4, 6, 8, 12]},
    "cpu": {"width": 262_144, "n": 512, "degrees": [4, 6, 8, 12, 16, 24]},
    "paper": {"width": 1_048_576, "n": 1024, "degrees": [8, 11, 16, 22, 30]},
}
# For each strength, η g λ of the fastest degree. At strength 1 all are that fast, and would be
# learnt in a few steps if it were as high as for the others.
FASTEST = {0.0: 1.0, 0.5: 0.5, 1.0: 0.05}
TOLERANCE = 0.05
MORE_STEPS = 1.25  # than predicted


def differences(settings: Settings) -> list[str]:
    return [
        "The paper has no such experiment. The runs are lazy, on a grid, from a zero output, and "
        "the gains are those of the infinite network's spectrum."
    ]


def measure(settings: Settings, context: Context) -> Numbers:
    net, circle = ns.TwoLayerReLU(w_std=LAZY_W_STD), ns.Sphere(1)
    (x, _), degrees = circle.grid(settings["n"]), np.array(settings["degrees"])
    waves, cases = np.stack([circle.harmonic(k, x) for k in degrees]), []
    for strength, fastest in FASTEST.items():
        e = ns.equalize(net.ntk, circle, x, strength=strength)
        speeds = np.asarray(e.gains * e.eigenvalues)
        rate = fastest / speeds.max()
        factors = 1 - rate * speeds[degrees]
        predicted_steps = np.ceil(np.log(TOLERANCE) / np.log(factors))
        run = context.descend(
            net,
            x,
            waves.sum(axis=0),
            rate,
            width=settings["width"],
            steps=int(MORE_STEPS * predicted_steps.max()),
            equalize=e,
            probes=waves,
        )
        predicted = factors ** np.arange(run.steps + 1)[:, None]
        measured_steps = settled(run.projections, TOLERANCE)
        kept = spread_steps(run.steps + 1, 100)
        cases.append(
            {
                "strength": strength,
                "learning_rate": rate,
                "predicted_steps": predicted_steps.astype(int),
                "measured_steps": measured_steps,
                "predicted_exponent": _exponent(degrees, predicted_steps),
                "measured_exponent": _exponent(degrees, np.array(measured_steps, float)),
                "gap": np.abs(run.projections - predicted).max(),
                "steps": kept,
                "measured": run.projections[kept],
                "predicted": predicted[kept],
            }
        )
    return {"degrees": degrees, "cases": cases}


def _exponent(degrees: np.ndarray, steps: np.ndarray) -> float | None:
    if np.isnan(steps).any():
        return None
    return log_slope(degrees, steps)


def tables(numbers: Numbers) -> list[Table]:
    rows = [
        (
            case["strength"],
            *(
                f"{measured} ({predicted})"
                for measured, predicted in zip(
                    case["measured_steps"], case["predicted_steps"], strict=True
                )
            ),
            *(_two_decimals(case[f"{kind}_exponent"]) for kind in ("measured", "predicted")),
            f"{case['gap']:.4f}",
        )
        for case in numbers["cases"]
    ]
    degrees = (f"k = {k}" for k in numbers["degrees"])
    columns = ("strength", *degrees, "exponent", "predicted", "largest gap")
    return [Table("Steps to 5% under the equalised loss, measured (predicted)", columns, rows)]


def _two_decimals(exponent: float | None) -> str | None:
    return None if exponent is None else f"{exponent:z.2f}"


def draw(numbers: Numbers) -> canvas.Figure:
    figure, axes = canvas.panels(len(numbers["cases"]))
    for ax, case in zip(axes, numbers["cases"], strict=True):
        draw_shares(ax, case, [f"k = {k}" for k in numbers["degrees"]], "predicted")
        ax.set_title(f"strength {case['strength']:g}", fontsize="medium")
    return figure
