"""Axes, legends and figure files, in one style and without changing matplotlib's settings."""

import io
import os
import re
import string
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import colormaps, ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from numpy.typing import ArrayLike

from ntkspec.boundary import arguments, storage

_UNLABELLED = re.compile(r"$|_(child\d+|container\d+|nolegend_)$")


def axes(ax: Axes | None) -> Axes:
    """`ax`, or the axes of a new pyplot figure."""
    if ax is None:
        from matplotlib import pyplot  # Only here, since it chooses a backend.

        ax = _tidy(pyplot.subplots(figsize=(5.6, 3.7), layout="constrained")[1])
    return ax


def pair() -> list[Axes]:
    """The two axes of a new pyplot figure, side by side."""
    from matplotlib import pyplot

    return list(map(_tidy, pyplot.subplots(1, 2, figsize=(9, 3.7), layout="constrained")[1]))


def panels(columns: int, rows: int = 1) -> tuple[Figure, list[Axes]]:
    """A figure for a file, and its axes in reading order."""
    figure = Figure(figsize=(4.1 * columns + 0.3, 3.3 * rows), layout="constrained")
    return figure, [_tidy(ax) for ax in figure.subplots(rows, columns, squeeze=False).flat]


def _tidy(ax: Axes) -> Axes:
    ax.spines[["top", "right"]].set_visible(False)
    ax.grid(alpha=0.2, linewidth=0.6)
    return ax


def literal(text: object) -> str:
    """Text that matplotlib will not read as mathematics."""
    return str(text).replace("$", r"\$")


def finish(ax: Axes, xlabel: str, ylabel: str, title: str | None = None, **legend: Any) -> Axes:
    """Names the axes, and adds a legend of all that has a label, even one that starts with `_`."""
    ax.set(xlabel=xlabel, ylabel=ylabel)
    if title is not None:
        ax.set_title(literal(title), fontsize="medium", wrap=True)
    artists: list[Any] = [*ax.lines, *ax.collections, *ax.containers]
    named = [artist for artist in artists if not _UNLABELLED.match(str(artist.get_label()))]
    if named:
        style = {"fontsize": "small", "frameon": False, **legend}
        style["title"] = style.pop("heading", None)
        ax.legend(named, [artist.get_label() for artist in named], **style)
    return ax


def shades(count: int) -> np.ndarray:
    """Colours for ordered curves."""
    return colormaps["viridis"](np.linspace(0, 0.88, count))


def degree_axis(ax: Axes, degrees: ArrayLike) -> None:
    """A logarithmic axis with plain numbers on it, and room for the degree 0 if that is there."""
    low, high = np.asarray(degrees).min(), np.asarray(degrees).max()
    if low == 0:
        ax.set_xscale("symlog", linthresh=1, linscale=0.3)
    else:
        ax.set_xscale("log")
    ratio = high / max(low, 1)
    steps = (1, 1.5, 2, 3, 4, 6, 8) if ratio < 16 else (1, 2, 5) if ratio < 300 else (1,)
    ticks = np.outer(10 ** np.arange(7), steps).ravel()
    ax.xaxis.set_major_locator(ticker.FixedLocator([0, *ticks[ticks % 1 == 0]]))
    ax.xaxis.set_major_formatter(ticker.StrMethodFormatter("{x:g}"))
    ax.xaxis.set_minor_locator(ticker.NullLocator())
    if low == 0:
        ax.set_xlim(-0.3, 1.2 * max(high, 1, ax.dataLim.x1))


def plain_log_ticks(ax: Axes) -> None:
    """Plain numbers on a logarithmic y axis, with room above the lines for a legend."""
    low, high = ax.get_ylim()
    high *= (high / low) ** 0.3
    ax.set_ylim(low, high)
    steps = (1, 1.5, 2, 3, 5, 7) if high < 8 * low else (1, 2, 5) if high < 300 * low else (1,)
    ax.yaxis.set_major_locator(ticker.LogLocator(subs=steps))
    ax.yaxis.set_major_formatter(ticker.StrMethodFormatter("{x:,.12g}"))
    ax.yaxis.set_minor_locator(ticker.NullLocator())


def letter(panels: Sequence[Axes]) -> None:
    """Puts (a), (b), … before the panels' titles."""
    for ax, name in zip(panels, string.ascii_lowercase, strict=False):
        ax.title.set_text(f"({name}) {ax.get_title()}")


def save(figure: Figure, path: str | os.PathLike) -> None:
    """Writes a figure atomically, in the format that its suffix names."""
    kind = arguments.choice("the figure's suffix", Path(path).suffix[1:], ("png", "pdf", "svg"))
    buffer = io.BytesIO()
    figure.savefig(buffer, format=kind, dpi=140)
    storage.write_bytes(path, buffer.getvalue())
