"""A monitor's residual, by frequency and step."""

import numpy as np
from matplotlib import colormaps, ticker
from matplotlib.axes import Axes
from numpy.typing import ArrayLike

from ntkspec.boundary import arguments
from ntkspec.measure.monitor import Monitor
from ntkspec.plot import canvas

MOST_CURVES = 7
LOG_AXIS_FROM = 30  # times the first step after 0


def monitor(
    result: Monitor,
    *,
    kind: str = "map",
    degrees: ArrayLike | None = None,
    ax: Axes | None = None,
    label: str | None = None,
) -> Axes:
    """The share of each degree's target that is left, against the step.

    Args:
        result: The monitor.
        kind: "map" for a heat map, which is grey where the target has nothing; or "curves".
        degrees: Those to show. By default the map goes up to the target's highest, and the curves
            are those of the target's strongest degree in each of a few ranges.
        ax: The axes. Curves on axes that have some are dashed, so that two monitors can share them.
        label: The map's title, or a word for the curves' legend.

    Returns:
        The axes, which are new unless `ax` is given.
    """
    kind = arguments.choice("kind", kind, ("map", "curves"))
    if not result.steps.size:
        raise ValueError("the monitor has no records yet: call monitor.record(step, outputs)")
    steps, order = np.unique(result.steps, return_index=True)
    left = result.left[order]
    present = np.flatnonzero(~np.isnan(left[0]))
    if not present.size:
        raise ValueError("the target is zero in every degree, so no share of it can be left")
    if degrees is not None:
        chosen = np.unique(arguments.integers("degrees", degrees, 0, result.degrees[-1]))
    elif kind == "map":
        chosen = np.arange(present[-1] + 1)
    else:
        chosen = _strongest(present, result.target_power)
    ax = canvas.axes(ax)
    later = steps[steps > 0]
    if later.size and later[-1] > LOG_AXIS_FROM * later[0]:
        ax.set_xscale("symlog", linthresh=10 ** np.floor(np.log10(later[0])), linscale=0.3)
    draw = _map if kind == "map" else _curves
    return draw(ax, steps, chosen, left[:, chosen], label)


def _strongest(present: np.ndarray, power: np.ndarray) -> np.ndarray:
    if len(present) <= MOST_CURVES:
        return present
    cuts = np.unique(np.geomspace(1, len(present), MOST_CURVES).astype(int))[:-1]
    return np.array([part[power[part].argmax()] for part in np.split(present, cuts)])


def _edges(centres: np.ndarray, lowest: float) -> np.ndarray:
    middles = (centres[1:] + centres[:-1]) / 2
    return np.concatenate([[max(centres[0] - 0.5, lowest)], middles, [centres[-1] + 0.5]])


def _map(
    ax: Axes, steps: np.ndarray, degrees: np.ndarray, left: np.ndarray, label: str | None
) -> Axes:
    mesh = ax.pcolormesh(
        _edges(steps, 0),
        _edges(degrees, -0.5),
        left.T,
        vmin=0,
        vmax=1,
        cmap=colormaps["magma_r"].with_extremes(bad="0.85"),
        rasterized=True,
    )
    ax.figure.colorbar(mesh, ax=ax, label="share of the target left", extend="max")
    ax.yaxis.set_major_locator(ticker.MaxNLocator(integer=True))
    ax.grid(False)
    return canvas.finish(ax, "step t", "degree k", label)


def _curves(
    ax: Axes, steps: np.ndarray, degrees: np.ndarray, left: np.ndarray, label: str | None
) -> Axes:
    style = "--" if ax.lines else "-"
    for degree, curve, colour in zip(degrees, left.T, canvas.shades(len(degrees)), strict=True):
        name = f"k = {degree}" + (f", {canvas.literal(label)}" if label else "")
        ax.semilogy(steps, curve, style, color=colour, linewidth=1.3, label=name)
    ax.set_xlim(left=min(steps[0], ax.dataLim.x0))
    return canvas.finish(
        ax, "step t", "share of the target left", loc="center left", bbox_to_anchor=(1, 0.5)
    )
