"""Files of format 3 keep opening, and answer as their linear problem says."""

import runpy
from pathlib import Path
from types import SimpleNamespace

import jax
import numpy as np
import optax
import pytest
from reference import assert_close, descend, term_losses

import ntkspec as ns

V3 = Path(__file__).with_name("data") / "v3"
OWN = SimpleNamespace(**runpy.run_path(V3 / "problem.py"))
ROWS = np.vstack([term.x * np.sqrt(term.weight / len(term.x)) for term in OWN.TERMS.values()])


def by_optax(optimizer):
    """At every step, the two terms' losses and the held-out one."""

    def losses(params):
        return term_losses(params, OWN.TERMS | OWN.HELD_OUT)

    with jax.enable_x64(True):
        found = descend(lambda p: losses(p)[:2].sum(), OWN.PARAMS, optimizer, OWN.STEPS + 1, losses)
    return np.array(found[1])


def test_a_run_of_terms():
    run, exact = (
        ns.load(V3 / "run-terms.npz", network=(OWN.PARAMS, OWN.TERMS)),
        by_optax(optax.sgd(0.1)),
    )
    assert_close(list(run.term_losses.values()), exact[:, :2].T)
    assert_close(np.mean((run.predict(3 * OWN.X[:3], term="edge") - 2) ** 2) / 2, exact[-1, 2])


@pytest.mark.parametrize(
    ("name", "decay"), [("forecast", 0), ("forecast-schedule", OWN.WEIGHT_DECAY)]
)
def test_a_forecast_and_another_rate(name, decay):
    saved = ns.load(V3 / f"{name}.npz")
    for f, rate in ((saved, OWN.SCHEDULE if decay else 0.1), (saved.at(0.05), 0.05)):
        exact = by_optax(optax.chain(optax.add_decayed_weights(decay), optax.sgd(rate)))[f.steps]
        assert_close([*f.term_losses.values(), f.test_losses], exact.T, within=1e-6)


def test_a_forecast_of_minibatches_changes_its_batch_size():
    saved = ns.load(V3 / "forecast-batches.npz")
    whole = saved.at(batch_size=8)
    assert_close(whole.losses, by_optax(optax.sgd(0.1, 0.5))[whole.steps, :2].sum(axis=1))
    with pytest.warns(ns.SpectrumWarning, match="format 3.* only modelled"):
        assert_close(whole.at(batch_size=2).losses, saved.losses)
    assert saved.batch_size == 2 and saved.losses[-1] > whole.losses[-1]


def test_a_kernel_monitor():
    watch = ns.load(V3 / "kernel-monitor.npz")
    assert watch.steps.tolist() == [0, 10, 20]
    assert_close(watch.rate_over_limit, [0.1 * np.linalg.norm(ROWS, 2) ** 2 / 2] * 3)


@pytest.mark.parametrize("name", ["terms", "circle"])
def test_a_sample_spectrum(name):
    s = ns.load(V3 / f"sample-{name}.npz")
    exact = ROWS @ ROWS.T if name == "terms" else ns.TwoLayerReLU().ntk.gram(OWN.X) / 8
    assert_close((s.eigenvectors * s.eigenvalues) @ s.eigenvectors.T, exact)


def test_a_monitor_goes_on_with_its_two_ends_merged():
    monitor = ns.load(V3 / "monitor.npz")
    monitor.record(1, np.sin(3 * np.linspace(0, 2 * np.pi, 17)) / 2)
    assert_close(monitor.power, np.outer([1 / 2, 1 / 8], np.arange(9) == 3))
