import numpy as np
import pytest
from cases import long

import ntkspec as ns
from ntkspec import cli
from ntkspec.paper import checks

BIASED, PLAIN = ns.TwoLayerReLU(), ns.TwoLayerReLU(bias=False)


@pytest.mark.long
def test_every_claim_holds(capsys):
    assert cli.main(["verify"]) == 0
    printed = capsys.readouterr().out
    assert "25 of 25" in printed and "FAILED" not in printed


def test_a_failure_is_the_exit_status(monkeypatch, capsys):
    monkeypatch.setattr(checks, "run_all", lambda: [checks.odd_degrees_vanish(BIASED.ntk, 2)])
    assert cli.main(["verify"]) == 1
    assert "FAILED" in capsys.readouterr().out


def lopsided(x1, x2):
    """The right kernel, but for a factor that depends on the position."""
    return BIASED.ntk.gram(x1, x2) * np.outer(1 + 0.2 * x1[:, 0], 1 + 0.2 * x2[:, 0])


@pytest.mark.optimised
@pytest.mark.filterwarnings("ignore::ntkspec.SpectrumWarning")
@pytest.mark.parametrize(
    "check",
    [
        lambda: checks.circulant(lopsided),
        lambda: checks.convolution(lopsided, BIASED.ntk, 2),
        lambda: checks.no_odd_harmonics(BIASED, 1),
        long(lambda: checks.no_odd_harmonics(ns.MLP(2), 3)),
        long(lambda: checks.funk_hecke(lopsided, BIASED.ntk, 3)),
        lambda: checks.funk_hecke(BIASED.ntk.gram, PLAIN.ntk, 1),
        lambda: checks.odd_degrees_vanish(ns.MLP(1, b_std=1e-3).ntk, 3),
        lambda: checks.fourier_coefficients(PLAIN.ntk, bias=True)[0],
        lambda: checks.fourier_coefficients(BIASED.ntk, bias=False)[0],
        lambda: checks.fourier_coefficients(BIASED.ntk, bias=False)[1],
        lambda: checks.power_law(ns.Kernel.from_function(lambda t: BIASED.ntk(t) + abs(t)), 1),
        lambda: checks.depth_independence([ns.MLP(1).ntk, ns.MLP(3).nngp], 2),
    ],
)
def test_each_check_can_fail(check):
    result = check()
    assert not result.passed and np.isfinite(result.discrepancy)
