"""Eq. 14: the generalisation bound for a single frequency."""

import numpy as np

import ntkspec as ns
from ntkspec.boundary.tables import Table
from ntkspec.paper.context import Context, Numbers, Settings
from ntkspec.plot import canvas

CLAIM = "For y = cos kθ, the bound √(2 yᵀH⁻¹y / n) is about √(2π k² / n): linear in the frequency."
PRESETS = {name: {"n": 1001, "top": 30} for name in ("quick", "cpu", "paper")}


def differences(settings: Settings) -> list[str]:
    return ["The exact form has 2π² where the paper's approximation has 2π; both are shown."]


def measure(settings: Settings, context: Context) -> Numbers:
    circle, kernel, n = ns.Sphere(1), ns.TwoLayerReLU().ntk, settings["n"]
    x, degrees = circle.sample(n, context.seed), np.arange(1, settings["top"] + 1)
    sample, spectrum = ns.sample_spectrum(kernel, x), ns.spectrum(kernel, circle, settings["top"])
    return {
        "degrees": degrees,
        "paper": np.sqrt(2 * np.pi / n) * degrees,
        "spectrum": [ns.generalization_bound(spectrum, {k: 0.5}, n) for k in degrees],
        "sample": [
            ns.generalization_bound(sample, circle.harmonic(k, x) / 2**0.5) for k in degrees
        ],
    }


def tables(numbers: Numbers) -> list[Table]:
    by_degree = zip(*(numbers[k] for k in ("degrees", "paper", "spectrum", "sample")), strict=True)
    rows = [row for row in by_degree if row[0] in (1, 2, 5, 10, 20, 30)]
    columns = ("k", "paper's form", "from the spectrum", "from the sample")
    return [Table("The bound for cos kθ", columns, rows)]


def draw(numbers: Numbers) -> canvas.Figure:
    figure, (ax,) = canvas.panels(1)
    ax.plot(numbers["degrees"], numbers["sample"], "o", markersize=3.5, label="from the sample")
    ax.plot(numbers["degrees"], numbers["spectrum"], linewidth=1.2, label="from the spectrum")
    ax.plot(numbers["degrees"], numbers["paper"], ":", color="0.2", label="paper's form")
    canvas.finish(ax, "frequency k", "bound")
    return figure
