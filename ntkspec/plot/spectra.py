"""Plots of spectra and of what they predict."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator
from numpy.typing import ArrayLike

from ntkspec.domains.decomposition import Decomposition
from ntkspec.plot import canvas
from ntkspec.spectral.asymptotic import Asymptotics
from ntkspec.spectral.result import Spectrum
from ntkspec.spectral.sample_result import SampleSpectrum
from ntkspec.theory.evidence import Evidence
from ntkspec.theory.regression import LearningCurve

_IN_POWERS = "log₁₀ eigenvalue"


def spectrum(
    result: Spectrum | SampleSpectrum, *, ax: Axes | None = None, label: str | None = None
) -> Axes:
    """Eigenvalues against degree, or against rank for a sample.

    Unresolved ones are triangles at their upper limits, null ones crosses on the axis, and
    negative ones hollow squares at their size. Values beyond float64 are drawn as logarithms.

    Returns:
        The axes, which are new unless `ax` is given.
    """
    ax = canvas.axes(ax)
    if isinstance(result, Spectrum):
        x, xlabel, null = result.radii, "degree k", result.null
        (sizes, signs, _), limits = result.log_estimate, result.log_errors
    else:
        x, xlabel = np.arange(1, len(result.estimates) + 1), "rank"
        null, signs = result.eigenvalues == 0, np.sign(result.estimates)
        sizes, limits = np.log(np.abs([result.estimates, 3 * result.residuals]) + 1e-300)
    resolved, unresolved = result.resolved, ~result.resolved & ~null
    logs = np.where(resolved, sizes, limits)
    tiny = logs[~null].min(initial=0) < -600 and not ax.lines
    in_powers = tiny or ax.get_ylabel() == _IN_POWERS
    with np.errstate(under="ignore", over="ignore"):
        y = logs / np.log(10) if in_powers else np.exp(logs)
    shown, name = resolved & (signs > 0), result.name if label is None else label
    (line,) = ax.plot(x[shown], y[shown], "o", markersize=3.5, label=canvas.literal(name))
    known = {artist.get_label() for artist in ax.lines}
    marks: list[tuple[np.ndarray, np.ndarray, str, str, dict[str, Any]]] = [
        (unresolved, y, "v", "upper limit", {}),
        (resolved & (signs < 0), y, "s", "negative", {}),
        (null, np.full(len(x), 0.02), "x", "null", {"transform": ax.get_xaxis_transform()}),
    ]
    for where, heights, marker, word, place in marks:
        if where.any():
            style = {"color": line.get_color(), "markersize": 4, "markerfacecolor": "none", **place}
            ax.plot(x[where], heights[where], marker, label="" if word in known else word, **style)
    ax.set_yscale("linear" if in_powers else "log")
    canvas.degree_axis(ax, x)
    return canvas.finish(ax, xlabel, _IN_POWERS if in_powers else "eigenvalue")


def asymptotics(
    result: Asymptotics, degrees: ArrayLike = range(2, 101), *, ax: Axes | None = None
) -> Axes:
    """The power law of each parity over `degrees`, to lay over a spectrum.

    Returns:
        The axes, which are new unless `ax` is given.
    """
    ax, values, k = canvas.axes(ax), result.eigenvalues(degrees), np.asarray(degrees)
    for parity, (word, dashes) in enumerate((("even", "--"), ("odd", ":"))):
        shown = (k % 2 == parity) & (values > 0)
        if shown.any():
            label = f"{word}: $k^{{-{result.exponents[parity]:g}}}$"
            ax.loglog(k[shown], values[shown], dashes, color="0.3", linewidth=1, label=label)
    canvas.degree_axis(ax, [max(ax.dataLim.x0, 0) if ax.lines else 1, k.max()])
    return canvas.finish(ax, "degree k", "eigenvalue")


def decomposition(result: Decomposition, *, ax: Axes | None = None) -> Axes:
    """Power by degree, with standard errors.

    Returns:
        The axes, which are new unless `ax` is given.
    """
    ax = canvas.axes(ax)
    ax.bar(result.degrees, result.power, yerr=result.errors if result.errors.any() else None)
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    return canvas.finish(ax, "degree k", "mean square")


def learning_curve(
    result: LearningCurve, *, ax: Axes | None = None, label: str | None = None
) -> Axes:
    """Test error against the number of training points; from a sample, with its error bars.

    Returns:
        The axes, which are new unless `ax` is given.
    """
    ax, name = canvas.axes(ax), canvas.literal(result.name if label is None else label)
    (line,) = ax.loglog(result.n, result.test_mse, label=name)
    if result.errors.size:
        ax.errorbar(result.n, result.test_mse, result.errors, fmt="none", color=line.get_color())
    return canvas.finish(ax, "training points n", "test MSE")


def evidence(results: Evidence | Sequence[Evidence], *, ax: Axes | None = None) -> Axes:
    """The log evidence of one or more kernels, beside its data-fit and Occam terms.

    Returns:
        The axes, which are new unless `ax` is given.
    """
    ax, results = canvas.axes(ax), [results] if isinstance(results, Evidence) else results
    rows = np.arange(len(results))
    for i, (term, word) in enumerate(
        (("total",) * 2, ("data_fit", "data fit"), ("occam", "Occam"))
    ):
        ax.barh(rows + (i - 1) / 4, [getattr(r, term) for r in results], height=0.24, label=word)
    ax.set_yticks(rows, [canvas.literal(r.name) for r in results])
    return canvas.finish(ax, "log evidence", "")
