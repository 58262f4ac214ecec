"""Figure 4: the order of the Gram matrix's eigenvectors."""

import numpy as np

import ntkspec as ns
from ntkspec.paper.context import Context, Numbers, Settings, angle_axis, on_circle
from ntkspec.plot import canvas
from ntkspec.tables import Table

CLAIM = (
    "Without bias, the low odd frequencies are the Gram matrix's smallest eigenvectors; "
    "with bias they take their place in order."
)
PRESETS = {name: {"n": n} for name, n in (("quick", 101), ("cpu", 101), ("paper", 1001))}


def differences(settings: Settings) -> list[str]:
    return [
        f"A grid of {settings['n']} points: an odd number, as an even one makes them exactly null."
    ]


def measure(settings: Settings, context: Context) -> Numbers:
    angles, cases = np.linspace(-np.pi, np.pi, settings["n"], endpoint=False), []
    for bias in (False, True):
        s = ns.sample_spectrum(ns.TwoLayerReLU(bias).ntk, on_circle(angles))
        smallest = s.eigenvectors[:, [-1, -3]].T
        cases.append(
            {"bias": bias, "eigenvalues": s.eigenvalues, "degrees": s.degrees, "smallest": smallest}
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


def draw(numbers: Numbers) -> canvas.Figure:
    figure, (left, right) = canvas.panels(2)
    for case in numbers["cases"]:
        label = "with bias" if case["bias"] else "without bias"
        left.semilogy(case["degrees"], case["eigenvalues"], ".", label=label)
    canvas.finish(left, "frequency of the eigenvector", "eigenvalue of gram / n")
    plain = numbers["cases"][0]
    for i, vector in enumerate(plain["smallest"]):
        right.plot(
            numbers["angles"], vector, f"C{2 + i}", label=f"k = {plain['degrees'][-1 - 2 * i]}"
        )
    right.margins(y=0.2)
    angle_axis(right)
    canvas.finish(
        right, "θ", "eigenvector", "the smallest, without bias", loc="upper center", ncols=2
    )
    return figure
