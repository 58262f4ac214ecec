"""Figure 7: steps to converge on S², and the eigenvalues' decay in every dimension."""

import numpy as np

import ntkspec as ns
from ntkspec.boundary.tables import Table
from ntkspec.paper import convergence
from ntkspec.paper.context import Context, Numbers, Settings
from ntkspec.paper.convergence import lazy, published
from ntkspec.plot import canvas

CLAIM = "On S² the steps grow about as k³, and on S^d the eigenvalues decay about as k^(−d−1)."
_SHALLOW = ("sphere_no_bias", "sphere_bias")
PRESETS = {
    "quick": {
        "rows": [
            *(
                published(name, width=1000, n=400, degrees=(4, 6, 8), repeats=3)
                for name in _SHALLOW
            ),
            published("sphere_residual", width=32, n=256, degrees=(2, 3, 4), repeats=3, cap=20_000),
            *(lazy(name, width=2048, n=800, degrees=range(2, 7), repeats=2) for name in _SHALLOW),
        ]
    },
    "cpu": {
        "rows": [
            *(
                published(name, width=4000, degrees=(6, 8, 10, 12, 14), repeats=4)
                for name in _SHALLOW
            ),
            published("sphere_residual", width=64, degrees=(8, 11, 14), repeats=3),
            *(lazy(name, width=8192, n=2048, degrees=range(2, 9), repeats=3) for name in _SHALLOW),
        ]
    },
    "paper": {
        "rows": [
            *(published(name) for name in (*_SHALLOW, "sphere_residual")),
            *(lazy(name, n=4608, degrees=range(2, 13)) for name in _SHALLOW),
        ]
    },
}
PUBLISHED_DECAY = {2: 2.9983, 4: 4.9917, 100: 95.7977}
differences = convergence.differences


def measure(settings: Settings, context: Context) -> Numbers:
    dimensions, kernel = range(1, 101), ns.TwoLayerReLU().ntk
    decay = [
        ns.spectrum(kernel, ns.Sphere(d), 1000).decay_exponent(range(800, 1001)) for d in dimensions
    ]
    return {**convergence.measure(settings, context), "dimensions": dimensions, "decay": decay}


def tables(numbers: Numbers) -> list[Table]:
    rows = [
        (d, f"{value:.4f}", f"{numbers['decay'][d - 1]:.4f}")
        for d, value in PUBLISHED_DECAY.items()
    ]
    decay = Table("Decay exponent on S^d, over k = 800…1000", ("d", "paper", "computed"), rows)
    return [*convergence.tables(numbers), decay]


def draw(numbers: Numbers) -> canvas.Figure:
    figure, axes = canvas.panels(3, 2)
    for place, row in zip((0, 3, 2, 1, 4), numbers["rows"], strict=True):
        convergence.draw_row(axes[place], row)
    ax, d = axes[5], np.array(numbers["dimensions"])
    ax.plot(d, numbers["decay"], label="computed")
    ax.plot(d, d + 1, ":", color="0.2", label="d + 1")
    ax.plot(list(PUBLISHED_DECAY), list(PUBLISHED_DECAY.values()), "o", markersize=4, label="paper")
    canvas.finish(ax, "dimension d", "decay exponent", "Bias kernel, k = 800…1000")
    canvas.letter(axes)
    return figure
