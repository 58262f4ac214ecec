"""A monitor's records, against the step."""

from typing import Any

import numpy as np
from matplotlib import colormaps, colors, ticker
from matplotlib.axes import Axes
from numpy.typing import ArrayLike

from ntkspec.boundary import arguments
from ntkspec.measure.kernel_monitor import KernelMonitor
from ntkspec.measure.monitor import NO_RECORDS, Monitor
from ntkspec.plot import canvas

MOST_CURVES = 7
LOG_AXIS_FROM = 30  # times the first step after 0


def monitor(
    result: Monitor | KernelMonitor,
    *,
    kind: str | None = None,
    degrees: ArrayLike | None = None,
    ax: Axes | None = None,
    label: str | None = None,
) -> Axes:
    """The share of each degree's target that is left, against the step.

    Of a `KernelMonitor` it draws every series as a curve by default, and with `kind="map"` the
    eigenvalue of each degree.

    Args:
        result: The monitor.
        kind: "map" for a heat map, which is grey where the target has nothing; or "curves". By
            default a `Monitor` gets the map.
        degrees: Those to show. By default the map goes up to the target's highest, and the curves
            are those of the target's strongest degree in each of a few ranges.
        ax: The axes. Curves on axes that have some are dashed, so that two monitors can share them.
        label: The map's title, or a word for the curves' legend.

    Returns:
        The axes, which are new unless `ax` is given.
    """
    is_of_kernel = isinstance(result, KernelMonitor)
    by_default = "curves" if is_of_kernel else "map"
    kind = arguments.choice("kind", by_default if kind is None else kind, ("map", "curves"))
    if not result.steps.size:
        raise ValueError(NO_RECORDS)
    steps, order = np.unique(result.steps, return_index=True)
    if isinstance(result, KernelMonitor):
        if kind == "map":
            return _eigenvalues(result, order, degrees, ax, label)
        arguments.refuse('applies to kind="map" for a KernelMonitor', degrees=degrees)
        return _series(result, order, ax, label)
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
    draw = _map if kind == "map" else _curves
    return draw(_step_axes(ax, steps), steps, chosen, left[:, chosen], label)


def _step_axes(ax: Axes | None, steps: np.ndarray) -> Axes:
    ax, later = canvas.axes(ax), steps[steps > 0]
    if later.size and later[-1] > LOG_AXIS_FROM * later[0]:
        ax.set_xscale("symlog", linthresh=10 ** np.floor(np.log10(later[0])), linscale=0.3)
    return ax


def _series(watch: KernelMonitor, order: np.ndarray, ax: Axes | None, label: str | None) -> Axes:
    steps = watch.steps[order]
    ax = _step_axes(ax, steps)
    style = "--" if ax.lines else "-"
    for i, (name, values) in enumerate(watch.series().items()):
        positive = np.where(values[order] > 0, values[order], np.nan)
        text = canvas.literal(f"{name}, {label}" if label else name)
        ax.plot(steps, positive, style, color=f"C{i}", marker=".", label=text)
    ax.set_yscale("log")
    return canvas.finish(ax, "step t", "", loc="center left", bbox_to_anchor=(1, 0.5))


def _eigenvalues(
    watch: KernelMonitor,
    order: np.ndarray,
    degrees: ArrayLike | None,
    ax: Axes | None,
    label: str | None,
) -> Axes:
    if not watch.degrees.size:
        raise ValueError("a map is of degrees: give the KernelMonitor a domain")
    chosen, steps = watch.degrees, watch.steps[order]
    if degrees is not None:
        chosen = np.unique(arguments.integers("degrees", degrees, 0, watch.degrees[-1]))
    values, style = watch.eigenvalues[order][:, chosen], {"norm": colors.LogNorm()}
    return _mesh(
        _step_axes(ax, steps), steps, chosen, values, label, {"label": "eigenvalue"}, **style
    )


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
    shades = colormaps["magma_r"].with_extremes(bad="0.85")
    bar = {"label": "share of the target left", "extend": "max"}
    return _mesh(ax, steps, degrees, left, label, bar, vmin=0, vmax=1, cmap=shades)


def _mesh(
    ax: Axes,
    steps: np.ndarray,
    degrees: np.ndarray,
    values: np.ndarray,
    label: str | None,
    bar: dict[str, Any],
    **style: Any,
) -> Axes:
    edges = _edges(steps, 0), _edges(degrees, -0.5)
    ax.figure.colorbar(ax.pcolormesh(*edges, values.T, rasterized=True, **style), ax=ax, **bar)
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
