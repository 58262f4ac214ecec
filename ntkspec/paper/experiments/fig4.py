"""Figure 4: the order of the Gram matrix's eigenvectors."""

import numpy as np

import ntkspec as ns
from ntkspec.boundary.tables import Table
from ntkspec.paper.context import Context, Numbers, Settings, angle_axis, on_circle
from ntkspec.plot import canvas

CLAIM = (
    "Without bias, the low odd frequencies are the Gram matrix's smallest eigenvectors; "
    "with bias they take their place in order."
)
PRESETS = {name: {"n": n} for name, n in (("quick", 101), ("cpu", 101), ("paper", 1001))}
SHOWN = 5  # eigenvectors at each end


def differences(settings: Settings) -> list[str]:
    return [
        f"A grid of {settings['n']} points: an odd number, as an even one makes them exactly null."
    ]


def measure(settings: Settings, context: Context) -> Numbers:
    angles, cases = np.linspace(-np.pi, np.pi, settings["n"], endpoint=False), []
    for bias in (False, True):
        s = ns.sample_spectrum(ns.TwoLayerReLU(bias).ntk, on_circle(angles))
        cases.append(
            {
                "bias": bias,
                "eigenvalues": s.eigenvalues,
                "degrees": s.degrees,
                # Every frequency but 0 has two vectors, of which one is shown.
                "largest": s.eigenvectors[:, : 2 * SHOWN : 2].T,
                "smallest": s.eigenvectors[:, : -2 * SHOWN - 1 : -2].T,
            }
        )
    return {"angles": angles, "cases": cases}


def tables(numbers: Numbers) -> list[Table]:
    rows = []
    for case in numbers["cases"]:
        order = [str(k) for k in dict.fromkeys(case["degrees"])]
        rows.append(
            ("yes" if case["bias"] else "no", ", ".join(order[:7]), ", ".join(order[:-5:-1]))
        )
    return [
        Table("Frequencies of the eigenvectors", ("bias", "largest first", "smallest first"), rows)
    ]


def _draw_vectors(ax: canvas.Axes, numbers: Numbers, end: str) -> None:
    """The eigenvectors at one end of the spectrum without bias, one beneath the other."""
    case = numbers["cases"][0]
    degrees = case["degrees"][::2] if end == "largest" else case["degrees"][::-2]
    vectors = np.array(case.get(end, []))  # Older results hold only the two smallest.
    for i, vector in enumerate(vectors):
        ax.plot(numbers["angles"], 0.4 * vector / np.abs(vector).max() - i, "C0", linewidth=1)
    ax.set_yticks(-np.arange(len(vectors)), [f"k = {k}" for k in degrees[: len(vectors)]])
    angle_axis(ax)
    canvas.finish(ax, "θ", "", f"the {end} eigenvectors, without bias")


def draw(numbers: Numbers) -> canvas.Figure:
    figure, (left, middle, right) = canvas.panels(3)
    for case in numbers["cases"]:
        label = "with bias" if case["bias"] else "without bias"
        left.semilogy(case["degrees"], case["eigenvalues"], ".", label=label)
    canvas.finish(left, "frequency of the eigenvector", "eigenvalue of gram / n", "the eigenvalues")
    _draw_vectors(middle, numbers, "largest")
    _draw_vectors(right, numbers, "smallest")
    return figure
