import equinox as eqx
import jax
import numpy as np
import pytest
from cases import long

import ntkspec as ns

CIRCLE, NET = ns.Sphere(1), ns.TwoLayerReLU()


@pytest.mark.optimised
@pytest.mark.parametrize("dtype", [long("float64"), "float32"])
def test_wide_network_follows_the_theory_on_the_circle(dtype):
    degrees = range(2, 13) if dtype == "float64" else [2, 12]
    d = ns.measure_decay(
        NET, CIRCLE, degrees, width=16_384, learning_rate=10, steps=700, dtype=dtype
    )
    k = np.array(degrees)
    eq13 = np.where(k % 2, 1 / k**2, (k**2 + 1) / (k**2 - 1) ** 2) / np.pi**2
    np.testing.assert_allclose(
        d.predicted, (1 - 10 * eq13 / 2) ** d.steps[:, None], rtol=0, atol=1e-12
    )
    assert np.abs(d.measured - d.predicted).max() < 0.02
    assert (d.measured[0] == 1).all() and 0 < d.kernel_drift < 0.01


@pytest.mark.long
def test_without_bias_an_odd_frequency_stays():
    d = ns.measure_decay(ns.TwoLayerReLU(bias=False), CIRCLE, [3, 4], width=16_384, steps=300)
    assert d.measured[:, 0].min() > 0.999 and d.measured[-1, 1] < 0.01
    assert np.isnan(d.measured_steps()[0])


@pytest.mark.long
@pytest.mark.parametrize(
    ("network", "domain", "degrees", "settings"),
    [
        (NET, ns.Sphere(2), range(1, 7), {"width": 4096, "learning_rate": 12, "steps": 500}),
        (NET, ns.Hypercube(7), range(5), {"width": 8192}),
        (ns.MLP(2, b_std=0.1), CIRCLE, [1, 3], {"width": 1024, "n": 64, "shared": False}),
        (
            ns.FourierFeatures(NET, [[1, 0], [0, 1]]),
            ns.Torus(2),
            [(1, 0), (1, -1)],
            {"width": 4096, "n": 400},
        ),
    ],
)
def test_other_domains_and_networks(network, domain, degrees, settings):
    d = ns.measure_decay(network, domain, degrees, **settings)
    assert d.gaps["total"].max() < 0.05 and d.predicted[-1].max() < 0.2


@pytest.mark.long
def test_equinox_network_on_a_higher_sphere():
    network = (lambda key: eqx.nn.MLP(5, "scalar", 512, 1, key=key), lambda m, x: jax.vmap(m)(x))
    with jax.enable_x64(True):
        d = ns.measure_decay(network, ns.Sphere(4), [1, 2], n=300, split=True)
    assert d.gaps["nonlinearity"].max() < 0.01 and set(d.gaps) == {
        "total",
        "mixing",
        "nonlinearity",
    }
    assert d.measured[-1, 0] < 0.01 < d.measured[-1, 1] < 0.5


@pytest.mark.long
def test_stax_network_brings_its_kernel():
    network = ns.stax.serial(ns.stax.Dense(8192, 2, 0.5), ns.stax.Erf(), ns.stax.Dense(1, 1, 0.5))
    d = ns.measure_decay(network, CIRCLE, [1, 3], n=32, split=True)
    assert d.gaps["total"].max() < 0.02 and d.gaps["sampling"].max() < 1e-6


@pytest.mark.long
def test_each_cause_of_the_gap_answers_to_its_own_setting():
    def gaps(seed=0, **settings):
        settings = {"width": 4096, "n": 128, "steps": 300, "shared": True, **settings}
        d = ns.measure_decay(NET, CIRCLE, [2, 3, 5, 8], seed=seed, split=True, **settings)
        return {name: gap.max() for name, gap in d.gaps.items()}

    base = gaps()
    assert gaps(n=32)["sampling"] == pytest.approx(16 * base["sampling"], rel=0.15)  # n^(−2)
    with pytest.warns(ns.TrainingWarning, match="left the lazy regime"):
        assert gaps(amplitude=1)["nonlinearity"] > 0.2 > 100 * base["nonlinearity"]
    widths = [256, 2048, 16_384]
    finite = [np.mean([gaps(seed, width=m)["finite_width"] for seed in range(6)]) for m in widths]
    assert np.polyfit(np.log(widths), np.log(finite), 1)[0] == pytest.approx(-0.5, abs=0.15)


@pytest.mark.long
@pytest.mark.parametrize(("d", "n"), [(1, 256), (2, 800), (6, 800)])
def test_empirical_spectrum_of_a_wide_network(d, n):
    with pytest.warns(ns.SpectrumWarning, match="larger n"):
        s = ns.empirical_spectrum(NET, ns.Sphere(d), 8 if d > 1 else 30, width=4096, n=n)
    exact = ns.spectrum(NET.ntk, ns.Sphere(d), 4).eigenvalues
    np.testing.assert_allclose(s.estimates[:5], exact, rtol=0.05)
    assert s.resolved[:2].all() and s.trace == pytest.approx(0.5, rel=0.01)


@pytest.mark.parametrize(
    ("domain", "degrees", "settings", "message"),
    [
        (CIRCLE, [40], {"n": 64}, "at least 81 points"),
        (ns.Sphere(99), [3], {}, "at least 176,750 points"),
        (CIRCLE, [2], {"learning_rate": 20}, "less than 11.39"),
        (ns.Sphere(2), [300], {}, "at least 181,202 points"),
        (CIRCLE, [10**6], {}, "limit of 20,000"),
        (CIRCLE, [2.5], {}, "whole number"),
        (CIRCLE, [-1], {}, "at least 0"),
        (CIRCLE, [2, 2], {}, "twice"),
        (CIRCLE, [], {}, "empty"),
    ],
)
def test_mistakes_are_named(domain, degrees, settings, message):
    with pytest.raises(ValueError, match=message):
        ns.measure_decay(NET, domain, degrees, width=64, **settings)
