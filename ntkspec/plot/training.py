"""Plots of training, as measured and as forecast."""

import numpy as np
from matplotlib.axes import Axes

from ntkspec.boundary.feedback import listed
from ntkspec.boundary.layout import Name
from ntkspec.forecasting.result import Forecast
from ntkspec.measure.decay_result import Decay
from ntkspec.measure.sweeps import Sweep
from ntkspec.plot import canvas
from ntkspec.theory.dynamics import spread_steps
from ntkspec.training.run import Run


def decay(result: Decay, *, ax: Axes | None = None) -> Axes:
    """Each degree's residual: lines for the prediction, and dots for the network.

    Returns:
        The axes, which are new unless `ax` is given.
    """
    ax, colours = canvas.axes(ax), canvas.shades(len(result.degrees))
    lines, dots = (spread_steps(len(result.steps), most) for most in (400, 30))
    for i, (degree, colour) in enumerate(zip(result.degrees.tolist(), colours, strict=True)):
        ax.plot(
            result.steps[lines], result.predicted[lines, i], color=colour, lw=1.2, label=str(degree)
        )
        ax.plot(result.steps[dots], result.measured[dots, i], "o", color=colour, markersize=2.8)
    null = result.eigenvalues == 0
    if null.any():
        words = f"null: {listed(result.degrees[null])}"
        ax.text(
            0.98,
            1.02,
            words,
            ha="right",
            va="bottom",
            fontsize="small",
            transform=ax.get_yaxis_transform(),
        )
        ax.set_ylim(top=1.11)
    ax.set_xscale("log")
    return canvas.finish(
        ax,
        f"step t   (lines: {'theory' if result.momentum else '$(1-ηλ_k)^t$'}, dots: network)",
        "share of the target left",
        loc="center left",
        bbox_to_anchor=(1, 0.5),
        title_fontsize="small",
        handlelength=1,
        labelspacing=0.3,
        heading="k",
    )


def run(result: Run, *, ax: Axes | None = None, label: str | None = None) -> Axes:
    """The loss against the step, with the held-out loss dashed and each term's thin.

    Returns:
        The axes, which are new unless `ax` is given.
    """
    ax = canvas.axes(ax)
    has_test = bool(result.test_losses.size)
    name = canvas.literal(label or ("training" if has_test else ""))
    (line,) = ax.semilogy(result.losses, label=name, alpha=0.5 if has_test else 1)
    if has_test:
        name = f"{name}, held out" if label else "held out"
        ax.plot(result.test_steps, result.test_losses, "--", color=line.get_color(), label=name)
    _draw_terms(ax, np.arange(result.steps + 1), result.term_losses)
    return canvas.finish(ax, "step t", "loss")


def _draw_terms(ax: Axes, steps: np.ndarray, term_losses: dict[Name, np.ndarray]) -> None:
    for name, losses in term_losses.items():
        ax.plot(steps, losses, linewidth=0.8, label=canvas.literal(str(name)))


def forecast(result: Forecast, *, ax: Axes | None = None, label: str | None = None) -> Axes:
    """The loss against the step, with the held-out loss dashed and a dot at its lowest.

    Each term's loss is a thin line.

    Returns:
        The axes, which are new unless `ax` is given.
    """
    ax, name = canvas.axes(ax), canvas.literal(label or "forecast")
    (line,) = ax.semilogy(result.steps, result.losses, label=name)
    if result.best_step is not None:
        colour = line.get_color()
        ax.plot(result.steps, result.test_losses, "--", color=colour, label=f"{name}, held out")
        ax.plot(result.best_step, result.test_losses.min(), "o", color=colour, markersize=5)
    _draw_terms(ax, result.steps, result.term_losses)
    ax.set_xscale("symlog", linthresh=1, linscale=0.3)
    ax.set_xlim(left=0)
    return canvas.finish(ax, "step t", "loss")


def sweep(result: Sweep, *, ax: Axes | None = None, label: str | None = None) -> Axes:
    """Steps to converge against degree: a dot per run, and a line through the geometric means.

    A degree at which some run did not converge gets a triangle on the top edge, and no mean.

    Returns:
        The axes, which are new unless `ax` is given.
    """
    ax, k, steps = canvas.axes(ax), result.degrees, np.maximum(result.steps, 1)
    means, name = np.exp(np.log(steps).mean(axis=1)), result.name if label is None else label
    (line,) = ax.plot(k, means, "o-", markersize=3.5, linewidth=1.2, label=canvas.literal(name))
    ax.plot(k, steps, ".", color=line.get_color(), markersize=3, alpha=0.3)
    failed = k[np.isnan(means)]
    if failed.size:
        top, edge = np.full(len(failed), 0.98), ax.get_xaxis_transform()
        ax.plot(failed, top, "^", label="not converged", color=line.get_color(), transform=edge)
    ax.set_yscale("log")
    canvas.degree_axis(ax, k)
    return canvas.finish(ax, "degree k", "steps to converge")
