"""A complex output or target counts as two real ones."""

import jax.numpy as jnp
import numpy as np
import optax
import pytest
from forecasts import KERNEL, SPHERE, X_TEST, X

import ntkspec as ns

RNG = np.random.default_rng(0)
START = {"w": RNG.normal(size=(3, 4)), "a": RNG.normal(size=4) + 1j * RNG.normal(size=4)}
Z, Z_TEST = (1e-5 * np.exp(3j * x[:, 0]) for x in (X, X_TEST))


def waves(p, x):
    return jnp.exp(1j * x @ p["w"]) @ p["a"]


def pairs(values):
    return (np if isinstance(values, np.ndarray) else jnp).stack([values.real, values.imag], -1)


COMPLEX, TWIN = (START, waves), (START, lambda p, x: pairs(waves(p, x)))


def test_the_kernel_has_a_row_for_each_part():
    features = np.exp(1j * X[:5] @ START["w"])
    by_w = 1j * X[:5, :, None] * (features * START["a"])[:, None]
    jacobian = pairs(np.c_[by_w.reshape(5, -1), features, 1j * features])
    exact = np.einsum("ipa,jpb->iajb", jacobian, jacobian)
    np.testing.assert_allclose(ns.empirical_kernel(COMPLEX, X[:5]), exact, rtol=0, atol=1e-13)


def test_runs_and_forecasts_are_those_of_the_real_twin(tmp_path):
    settings = {"optimizer": optax.sgd(0.05), "steps": 20, "center": True}
    run = ns.train(COMPLEX, X, Z, probes=Z[None], **settings)
    for y in (pairs(Z), Z):
        twin = ns.train(TWIN, X, y, **settings)
        np.testing.assert_allclose(run.losses, twin.losses, rtol=1e-9)
    np.testing.assert_allclose(pairs(run.predict(X_TEST)), twin.predict(X_TEST), rtol=0, atol=1e-14)
    assert run.losses[-1] == pytest.approx(np.mean(abs(run.predict(X) - Z) ** 2) / 2, rel=1e-9)
    assert run.projections[0] == pytest.approx(2 * run.losses[0])

    ns.save(
        ns.forecast(
            COMPLEX, X, Z, learning_rate=0.05, steps=20, test=(X_TEST, Z_TEST), center=True
        ),
        tmp_path / "f",
    )
    f = ns.load(tmp_path / "f")
    np.testing.assert_allclose(f.losses, run.losses[f.steps], rtol=1e-4)
    np.testing.assert_allclose(f.predict(20), run.predict(X_TEST), rtol=0, atol=1e-9)
    term = ns.train(START, ns.Term(waves, X, 1j), **settings | {"center": False})
    assert term.losses[-1] == pytest.approx(np.mean(abs(term.predict(X) - 1j) ** 2) / 2)


def test_a_kernel_of_one_output_takes_both_parts():
    s, parts = ns.sample_spectrum(KERNEL, X), (Z.real, Z.imag)
    for call in (
        s.alignment,
        lambda y: ns.predict_loss(s, y, 0.5, [0, 30]),
        lambda y: ns.log_evidence(KERNEL, X, y, 1e-10).total,
        lambda y: ns.learning_curve(s, y, [20]).test_mse,
        lambda y: ns.forecast(KERNEL, X, y, steps=30, rtol=1e-10).losses,
        lambda y: ns.decompose(SPHERE, X, y, 2).power,
    ):
        np.testing.assert_allclose(call(Z), sum(map(call, parts)), rtol=1e-8)
    f = ns.forecast(KERNEL, X, Z, steps=1, learning_rate=0.1, test=(X_TEST, Z_TEST))
    np.testing.assert_allclose(f.predict(1), 0.1 * KERNEL.gram(X_TEST, X) @ Z / 61, rtol=1e-10)


def test_a_monitor_follows_a_complex_wave(tmp_path):
    v = np.arange(16) / 16
    wave = np.exp(-6j * np.pi * v)
    ns.save(ns.Monitor(ns.Torus(1), v, wave), tmp_path / "m")
    monitor = ns.load(tmp_path / "m")
    for step, outputs in enumerate([0.5 * wave, wave.real]):
        monitor.record(step, outputs)
    np.testing.assert_allclose(monitor.power[:, 3], [0.25, 0.5], rtol=1e-12)


def test_what_has_no_meaning_is_refused():
    settings = {"optimizer": optax.sgd(0.05), "steps": 1}
    with pytest.raises(ValueError, match="needs a complex output, or two real ones"):
        ns.train((START, lambda p, x: waves(p, x).real), X, Z, **settings)
    with pytest.raises(ValueError, match="needs real outputs"):
        ns.train(COMPLEX, X, np.ones(61), loss="cross_entropy", **settings)
