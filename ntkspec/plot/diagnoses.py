"""The plot of a diagnosis."""

from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes

from ntkspec.diagnosis.result import SEPARATOR, Diagnosis
from ntkspec.plot import canvas

MOST_LABELS = 16
HEALTHY, FAULTY = "C0", "C3"


def diagnosis(result: Diagnosis, *, ax: Sequence[Axes] | None = None) -> Sequence[Axes]:
    """Two panels: the kernel by layer, and the residual's power against the kernel's eigenvalues.

    Layers that a finding names are red, and those without a gradient are crosses on the axis. Power
    at small eigenvalues is learnt late: gradient descent needs about λ_max / λ steps for it.

    Args:
        result: What `diagnose` returned.
        ax: Two axes, one for each panel.

    Returns:
        The two axes, which are new unless `ax` is given.
    """
    if not result.layers:
        raise ValueError(f"there is no kernel to plot: {result.findings[0].evidence}")
    pair = canvas.pair() if ax is None else np.ravel(np.array(ax, object)).tolist()
    if len(pair) != 2:
        raise ValueError("ax must be two axes, such as those of plt.subplots(1, 2)")
    _by_layer(result, pair[0])
    _by_eigenvalue(result, pair[1])
    return pair


def _by_layer(result: Diagnosis, ax: Axes) -> None:
    named = [name for finding in result.findings for name in finding.where.split(SEPARATOR)]
    is_named = np.array(
        [any(n == a or n.startswith((f"{a}.", f"{a}/")) for n in named) for a in result.layers]
    )
    places, colours = np.arange(len(result.layers)), np.where(is_named, FAULTY, HEALTHY)
    moves = result.traces > 0
    ax.barh(places[moves], result.traces[moves], color=colours[moves], log=bool(moves.any()))
    at_the_axis = {"transform": ax.get_yaxis_transform(), "marker": "x", "c": colours[~moves]}
    if not moves.all():
        ax.scatter(np.full(np.sum(~moves), 0.02), places[~moves], **at_the_axis)  # type: ignore[arg-type]
    step = -(-len(places) // MOST_LABELS)
    labelled = places[(places % step == 0) | (is_named & (is_named.sum() <= MOST_LABELS))]
    ax.set_yticks(labelled, [canvas.literal(result.layers[i]) for i in labelled], fontsize="small")
    ax.set_ylim(len(places) - 0.5, -0.5)
    canvas.finish(ax, "mean ‖∇f‖²", "", "The kernel by layer")


def _by_eigenvalue(result: Diagnosis, ax: Axes) -> None:
    is_positive = result.eigenvalues > 0
    if is_positive.any():
        ax.stem(result.eigenvalues[is_positive], result.power[is_positive], basefmt=" ")
        ax.set(xscale="log", ylim=(0, 1.05))
    canvas.finish(ax, "eigenvalue", "share of the residual", "What is left to learn")
