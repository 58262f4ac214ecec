"""The equalised loss, against waves written out by hand and models whose kernels are known."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from compiling import compilations
from waves import EIGENVALUES, LINE, SERIES, cells, cosine, series

import ntkspec as ns

KERNEL, CIRCLE = ns.TwoLayerReLU().ntk, ns.Sphere(1)
RNG = np.random.default_rng(0)


def loss(e, outputs, y=0, strength=None):
    with jax.enable_x64(True):
        return float(jax.jit(ns.Equalizer.loss)(e, outputs, y, strength))


def _sphere_case(x, weights):
    return ns.Sphere(2), x, weights, ns.Sphere(2).harmonic(3, x), 3


WAVES = {
    "line": (ns.Box(1), cells(20), None, cosine((6,), (20,)), 3),
    "image": (ns.Box(2), cells(12, 10), None, cosine((8, 6), (12, 10)), 5),
    "volume": (ns.Box(3), cells(6, 5, 7), None, cosine((2, 4, 4), (6, 5, 7)), 3),
    "torus": (
        ns.Torus(2),
        cells(12, 10),
        None,
        np.sin(cells(12, 10) @ [np.pi / 2, 0.8 * np.pi]),
        5,
    ),
    "circle": (CIRCLE, CIRCLE.grid(32)[0], None, CIRCLE.harmonic(7, CIRCLE.grid(32)[0]), 7),
    "sphere": _sphere_case(*ns.Sphere(2).grid(200)),
}


@pytest.mark.parametrize("case", WAVES)
def test_a_wave_gets_its_degrees_gain_and_strength_zero_is_the_plain_loss(case):
    domain, x, weights, wave, degree = WAVES[case]
    e = ns.equalize(KERNEL, domain, x, weights=weights)
    assert loss(e, wave) == pytest.approx(e.gains[degree] * np.average(wave**2, None, weights) / 2)
    plain = ns.equalize(KERNEL, domain, x, weights=weights, strength=0)
    outputs, y = RNG.normal(size=(2, len(x), 3))
    squares = ((outputs - y) ** 2).sum(axis=1)
    assert loss(plain, outputs, y) == pytest.approx(np.average(squares, None, weights) / 2)
    assert loss(e, outputs, y, strength=0.0) == pytest.approx(loss(plain, outputs, y))


def test_gains_follow_the_eigenvalues_and_white_noise_keeps_its_loss():
    x = cells(8, 6)
    e = ns.equalize(KERNEL, ns.Box(2), x, strength=0.7)
    known = ns.spectrum(KERNEL, CIRCLE, int(e.degrees[-1])).eigenvalues
    np.testing.assert_allclose(e.eigenvalues, known)
    assert np.ptp(np.log(e.gains) + 0.7 * np.log(known / known.max() + 1e-5)) < 1e-12
    assert loss(e, np.eye(len(x))) == pytest.approx(0.5)


def test_order_units_shape_and_dtype_do_not_matter():
    x, image = cells(6, 8), RNG.integers(256, size=(6, 8, 3), dtype=np.uint8)
    flat, order = image.reshape(-1, 3).astype(float), RNG.permutation(48)
    e = ns.equalize(KERNEL, ns.Box(2), x)
    wanted = loss(e, flat)
    assert loss(ns.equalize(KERNEL, ns.Box(2), x[order] / 3.5 - 1), flat[order]) == pytest.approx(
        wanted
    )
    shaped = ns.equalize(KERNEL, ns.Box(2), x.reshape(6, 8, 2))
    assert shaped.loss(jnp.zeros_like(image), jnp.asarray(image)) == pytest.approx(wanted, rel=1e-5)
    with pytest.raises(ValueError, match=r"\(8, 6, 3\)"):
        shaped.loss(image.swapaxes(0, 1), 0)
    assert loss(e, flat[:, 0] + 1j * flat[:, 1]) == pytest.approx(loss(e, flat[:, :2]))


def test_masked_pixels_play_no_part():
    x = cells(16, 16)
    is_seen = (abs(x - 7.5) > 4).any(axis=1)
    e = ns.equalize(KERNEL, ns.Box(2), x, weights=is_seen)
    residual = RNG.normal(size=256)
    assert loss(e, residual + 100 * ~is_seen) == pytest.approx(loss(e, residual))
    assert loss(e, residual, strength=0.0) == pytest.approx(np.mean(residual[is_seen] ** 2) / 2)
    np.testing.assert_array_equal(e.gains, ns.equalize(KERNEL, ns.Box(2), x).gains)
    with pytest.warns(ns.SpectrumWarning, match="weights of 0 elsewhere"):
        ns.equalize(KERNEL, ns.Box(2), x[is_seen])


@pytest.mark.parametrize("domain", [ns.Box(2), ns.Torus(2)], ids=str)
def test_a_mask_does_not_spread_the_lowest_degrees_to_the_highest_gains(domain):
    x, is_seen = cells(16, 16), RNG.random(256) < 0.8
    e = ns.equalize(KERNEL, domain, x, weights=is_seen)
    assert loss(e, np.ones(256)) == pytest.approx(e.gains[0] / 2)
    wave = cosine((2, 0), (16, 16)) if domain == ns.Box(2) else np.sin(np.pi * x[:, 1] / 8)
    mean, variance = wave[is_seen].mean(), wave[is_seen].var()
    assert loss(e, wave) == pytest.approx((e.gains[0] * mean**2 + e.gains[1] * variance) / 2)


def test_missing_targets_may_be_nan():
    x, is_seen = cells(6, 8), np.arange(48) % 5 > 0
    e = ns.equalize(KERNEL, ns.Box(2), x, weights=is_seen)
    outputs, y = RNG.normal(size=(2, 48, 3)).astype(np.float32)
    holed, both = np.where(is_seen[:, None], y, np.nan), jax.value_and_grad(ns.Equalizer.loss, 1)
    value, gradient = both(e, outputs, y)
    for found in (
        both(e, outputs, holed),
        jax.jit(both)(e, outputs, holed),
        jax.jit(lambda e, outputs: both(e, outputs, holed))(e, outputs),
        jax.jit(lambda outputs: both(e, outputs, holed))(outputs),
    ):
        assert found[0] == pytest.approx(float(value), rel=1e-5)
        np.testing.assert_allclose(found[1], gradient, rtol=0, atol=1e-6)
    holed[1, 2] = np.nan
    with pytest.raises(ValueError, match="y holds NaN or inf in row 1"):
        e.loss(outputs, holed)


def test_a_models_eigenvalues_are_measured_and_null_ones_get_a_bounded_gain():
    e = ns.equalize(SERIES, ns.Torus(1), LINE, strength=1)
    np.testing.assert_allclose(e.eigenvalues, np.append(EIGENVALUES, [0] * 4), atol=1e-14)
    assert e.gains.max() / e.gains.min() == pytest.approx(1e5 + 1)


def test_a_real_networks_eigenvalues_are_those_of_its_kernel():
    net, (x, _) = ns.MLP(2, b_std=0.5), CIRCLE.grid(32)
    e = ns.equalize(net, CIRCLE, x, width=32, samples=400)
    waves = np.exp(2j * np.pi * np.outer(np.arange(6), np.arange(32)) / 32)
    kernel = ns.empirical_kernel(net, x, width=32)
    exact = np.einsum("ki,ij,kj->k", waves.conj(), kernel, waves).real / 32**2
    np.testing.assert_allclose(e.eigenvalues[:6], exact, rtol=4 * np.sqrt(2 / 400))


def test_null_and_unresolved_degrees_of_a_spectrum_get_a_bounded_gain():
    x = CIRCLE.grid(64)[0]
    odd = ns.equalize(
        ns.spectrum(ns.TwoLayerReLU(bias=False).ntk, CIRCLE, 7), CIRCLE, x, strength=1
    )
    with pytest.warns(ns.SpectrumWarning):
        unresolved = ns.spectrum(ns.Kernel.from_function(np.exp), CIRCLE, 30)
    smooth = ns.equalize(unresolved, CIRCLE, x, strength=1)
    for e in (odd, smooth):
        assert e.gains.max() / e.gains.min() == pytest.approx(1e5 + 1, rel=1e-6)
    assert odd.gains[3] == odd.gains.max() > odd.gains[6] == odd.gains[30]


def test_a_fresh_equaliser_compiles_nothing_and_has_the_gradient_of_its_gains():
    gradient = jax.jit(jax.grad(lambda outputs, e: e.loss(outputs, 0)))
    wave = np.cos(2 * np.pi * 3 * LINE).astype(np.float32)
    gradient(wave, ns.equalize(SERIES, ns.Torus(1), LINE))
    with compilations() as seen:
        e = ns.equalize((np.ones(9), series), ns.Torus(1), LINE, strength=1)
        found = gradient(wave, e)
    assert not seen
    np.testing.assert_allclose(found, e.gains[3] * wave / 16, rtol=0, atol=1e-6)


def test_prints_its_gains():
    lines = str(ns.equalize(SERIES, ns.Torus(1), LINE, max_degree=2)).splitlines()
    assert lines[0] == "Equalizer on Torus(1), at strength 0.5"
    assert [line.split()[:2] for line in lines[2:]] == [
        ["0", "1"],
        ["1", "0.125"],
        ["2", "0.03704"],
    ]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda: ns.equalize(KERNEL, ns.Box(1), LINE, strength=2),
            "strength=2 must be from 0 to 1",
        ),
        (lambda: ns.equalize(KERNEL, ns.Box(2), LINE), r"needs \(points, 2\)"),
        (lambda: ns.equalize(KERNEL, "box", LINE), "must be a Box"),
        (lambda: ns.equalize(KERNEL, ns.Box(1), LINE, samples=3), "samples.* finite network"),
        (lambda: ns.equalize(KERNEL, ns.Box(1), LINE).loss(np.ones(15), 0), "16 points first"),
        (lambda: ns.equalize(KERNEL, ns.Box(1), LINE).loss(np.ones((16, 2)), LINE), "channels"),
        (
            lambda: jax.jit(lambda p: ns.equalize((p, series), ns.Box(1), LINE))(np.ones(9)),
            "outside",
        ),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
