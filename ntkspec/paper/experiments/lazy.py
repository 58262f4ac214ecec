"""The gap between prediction and measurement, by its three causes."""

import functools
import warnings

import numpy as np

import ntkspec as ns
from ntkspec.boundary.tables import Table
from ntkspec.paper.context import Context, Numbers, Settings, log_slope
from ntkspec.plot import canvas

CLAIM = (
    "The theory holds while the network is wide and its target small. "
    "The finite-width error falls as 1/√width."
)
PRESETS = {
    "quick": {
        "widths": [256, 1024, 4096, 16_384],
        "amplitudes": [1e-4, 1e-2, 1],
        "n": 256,
        "repeats": 3,
    },
    "cpu": {
        "widths": [256, 1024, 4096, 16_384, 65_536],
        "amplitudes": [1e-4, 1e-3, 1e-2, 0.1, 1],
        "n": 256,
        "repeats": 6,
    },
    "paper": {
        "widths": [4**p for p in range(4, 10)],
        "amplitudes": [1e-4, 1e-3, 1e-2, 0.1, 1],
        "n": 1024,
        "repeats": 20,
    },
}
DEGREES = [2, 3, 4, 5, 8, 12]
CAUSES = ("total", "sampling", "finite_width", "nonlinearity")


def differences(settings: Settings) -> list[str]:
    return [
        "The paper has no such figure. "
        "Each run is on a circle grid, with k = 2, 3, 4, 5, 8 and 12 at once."
    ]


def measure(settings: Settings, context: Context) -> Numbers:
    widths, amplitudes = settings["widths"], settings["amplitudes"]
    gaps = np.empty((len(widths), len(amplitudes), settings["repeats"], len(CAUSES)))
    measured = functools.partial(
        ns.measure_decay, ns.TwoLayerReLU(), ns.Sphere(1), DEGREES, n=settings["n"], steps=1000
    )
    for i, j, repeat in np.ndindex(gaps.shape[:3]):
        run = {"width": widths[i], "amplitude": amplitudes[j], "seed": context.seed + repeat}
        # Leaving the lazy regime is the point.
        with warnings.catch_warnings(action="ignore", category=ns.TrainingWarning):
            found = measured(shared=True, split=True, **run).gaps
        gaps[i, j, repeat] = [found[cause].max() for cause in CAUSES]
    means = dict(zip(CAUSES, np.moveaxis(gaps.mean(axis=2), -1, 0), strict=True))
    slope = log_slope(widths, means["finite_width"][:, 0])
    return {"widths": widths, "amplitudes": amplitudes, **means, "finite_width_slope": slope}


def tables(numbers: Numbers) -> list[Table]:
    rows = [
        (width, *(f"{gap:.3f}" for gap in (sampling[0], finite[0], *total)))
        for width, total, sampling, finite in zip(
            *(numbers[key] for key in ("widths", *CAUSES[:3])), strict=True
        )
    ]
    columns = (
        "width",
        "sampling",
        "finite width",
        *(f"total at {a:g}" for a in numbers["amplitudes"]),
    )
    slope = numbers["finite_width_slope"]
    title = f"Largest gap, by target amplitude; the finite-width part has slope {slope:.2f}"
    return [Table(title, columns, rows)]


def draw(numbers: Numbers) -> canvas.Figure:
    figure, (left, middle, right) = canvas.panels(3)
    widths, finite = np.array(numbers["widths"]), np.array(numbers["finite_width"])[:, 0]
    left.loglog(widths, finite, "o-", markersize=4, label="finite width")
    left.plot(
        widths, finite[0] * (widths / widths[0]) ** -0.5, ":", color="0.2", label="$m^{-1/2}$"
    )
    left.plot(widths, np.array(numbers["sampling"])[:, 0], "o-", markersize=4, label="sampling")
    canvas.finish(left, "width m", "largest gap", "Free of the amplitude")
    for ax, cause, title in (
        (middle, "nonlinearity", "Departure from linearity"),
        (right, "total", "Total"),
    ):
        for width, gaps, colour in zip(
            widths, numbers[cause], canvas.shades(len(widths)), strict=True
        ):
            ax.loglog(
                numbers["amplitudes"],
                gaps,
                "o-",
                color=colour,
                markersize=4,
                label=f"m = {width:,}",
            )
        canvas.finish(ax, "target amplitude", "largest gap", title)
    return figure
