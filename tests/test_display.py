import io

import numpy as np
import optax
import pytest
from matplotlib import rc_context
from matplotlib.figure import Figure

import ntkspec as ns

LABEL = r"_a $\nonsense_{ <b>$"
CIRCLE, NET = ns.Sphere(1), ns.TwoLayerReLU(bias=False)
X = CIRCLE.grid(16)[0]
S = ns.spectrum(NET.ntk, CIRCLE, 20)
SMALL = {"width": 64, "optimizer": optax.sgd(4.0), "steps": 30}


@pytest.mark.parametrize(
    ("plot", "make", "word"),
    [
        ("spectrum", lambda: S, "null"),
        (
            "spectrum",
            lambda: ns.spectrum(ns.FourierFeatures(NET, [[1, 0]]).ntk, ns.Torus(2), 1),
            "Torus",
        ),
        ("spectrum", lambda: ns.sample_spectrum(NET.ntk, X), "rank"),
        ("asymptotics", lambda: ns.asymptotics(NET.ntk, CIRCLE), "exponent"),
        ("decomposition", lambda: ns.decompose(CIRCLE, X, X[:, 0], 3), "power"),
        ("learning_curve", lambda: ns.learning_curve(S, [0, 1], [2, 4], ridge=1), "test MSE"),
        ("evidence", lambda: ns.log_evidence(NET.nngp, X, X[:, 0], 0.1), "Occam"),
        ("run", lambda: ns.train(NET, X, X[:, 0], **SMALL), "step_cap"),
        ("decay", lambda: ns.measure_decay(NET, CIRCLE, [2, 3], width=2048, n=16), "measured"),
        (
            "sweep",
            lambda: ns.sweep(NET, lambda k, _: (X, CIRCLE.harmonic(k, X)), [1, 3], **SMALL),
            "step cap",
        ),
    ],
)
def test_results_show_themselves(plot, make, word):
    result, ax = make(), Figure().subplots()
    assert word in repr(result) and len(repr(result).splitlines()) < 20
    assert word in result._repr_html_()
    assert getattr(ns.plot, plot)(result, ax=ax) is ax and ax.has_data()
    ax.figure.savefig(io.BytesIO())


def test_labels_stay_text():
    s = ns.spectrum(ns.Kernel.from_function(np.exp, name=LABEL), CIRCLE, 3)
    ax, svg = ns.plot.spectrum(s, ax=Figure().subplots()), io.StringIO()
    with rc_context({"svg.fonttype": "none"}):
        ax.figure.savefig(svg, format="svg")
    escaped = LABEL.replace("<", "&lt;").replace(">", "&gt;")
    assert escaped in svg.getvalue() and escaped in s._repr_html_() and LABEL in repr(s)


def test_unresolved_degrees_are_upper_limits():
    with pytest.warns(ns.SpectrumWarning):
        s = ns.spectrum(ns.Kernel.from_function(np.exp), CIRCLE, 30)
    (limits,) = [
        line
        for line in ns.plot.spectrum(s, ax=Figure().subplots()).lines
        if line.get_marker() == "v"
    ]
    np.testing.assert_allclose(limits.get_ydata(), s.errors[~s.resolved])


def test_eigenvalues_beyond_float64_are_drawn():
    s = ns.spectrum(ns.TwoLayerReLU().ntk, ns.Sphere(783), 1000)
    ax = ns.plot.spectrum(s, ax=Figure().subplots())
    np.testing.assert_allclose(ax.lines[0].get_ydata(), s.log_eigenvalues / np.log(10))
