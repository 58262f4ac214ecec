"""Figure 8: steps to converge under cross-entropy."""

from ntkspec.paper import convergence
from ntkspec.paper.context import Numbers
from ntkspec.paper.convergence import published
from ntkspec.plot import canvas

CLAIM = "Classifying by the sign of sin kθ, a residual network needs steps that grow as k^2.34."
PRESETS = {
    "quick": {
        "rows": [
            published("circle_classes", width=32, n=128, degrees=(2, 3, 4), repeats=3, cap=20_000)
        ]
    },
    "cpu": {
        "rows": [published("circle_classes", width=64, n=512, degrees=(8, 11, 16, 22), repeats=5)]
    },
    "paper": {"rows": [published("circle_classes")]},
}
measure, tables, differences = convergence.measure, convergence.tables, convergence.differences


def draw(numbers: Numbers) -> canvas.Figure:
    figure, (ax,) = canvas.panels(1)
    convergence.draw_row(ax, numbers["rows"][0])
    return figure
