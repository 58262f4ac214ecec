"""Figure 6: steps to converge on the circle."""

from ntkspec.paper import convergence
from ntkspec.paper.context import Numbers
from ntkspec.paper.convergence import lazy, published
from ntkspec.plot import canvas

CLAIM = "On S¹ the steps to converge grow about as k², in shallow and in deep networks."
_SHALLOW, _DEEP = ("circle_no_bias", "circle_bias"), ("circle_deep", "circle_residual")
_FEW = (8, 12, 16, 22, 30)
PRESETS = {
    "quick": {
        "rows": [
            *(published(name, degrees=_FEW, repeats=3) for name in _SHALLOW),
            *(
                published(name, width=32, n=128, degrees=(2, 3, 4), repeats=3, cap=20_000)
                for name in _DEEP
            ),
            *(lazy(name, n=1024, degrees=_FEW, repeats=2) for name in _SHALLOW),
        ]
    },
    "cpu": {
        "rows": [
            *(published(name) for name in _SHALLOW),
            published("circle_deep", width=64, n=512, degrees=(8, 11, 16, 22), repeats=5),
            published("circle_residual", width=64, n=512, degrees=(8, 11, 16, 22), repeats=4),
            *(lazy(name, n=1024, width=16_384, repeats=3) for name in _SHALLOW),
        ]
    },
    "paper": {
        "rows": [
            *(published(name) for name in _SHALLOW + _DEEP),
            *(lazy(name, n=1024, width=16_384) for name in _SHALLOW),
        ]
    },
}
measure, tables, differences = convergence.measure, convergence.tables, convergence.differences


def draw(numbers: Numbers) -> canvas.Figure:
    figure, axes = canvas.panels(3, 2)
    for place, row in zip((0, 3, 2, 5, 1, 4), numbers["rows"], strict=True):
        convergence.draw_row(axes[place], row)
    canvas.letter(axes)
    return figure
