"""Each frequency's power, against waves written out by hand and against Parseval's identity."""

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from waves import SCATTERED, cells, cosine

import ntkspec as ns
from ntkspec.domains import fitted

RNG = np.random.default_rng(0)


def powers(domain, x, y, **options):
    monitor = ns.Monitor(domain, x, y, **options)
    monitor.record(0, np.zeros_like(y))
    np.testing.assert_array_equal(monitor.power[0], monitor.target_power)
    return monitor.power[0], monitor.remainder[0]


def assert_only(found, wanted, atol=1e-12):
    (power, remainder), expected = found, np.zeros(len(found[0]))
    expected[list(wanted)] = list(wanted.values())
    np.testing.assert_allclose(
        np.append(power, remainder), np.append(expected, 0), rtol=0, atol=atol
    )


@pytest.mark.parametrize(
    ("shape", "index", "ring"),
    [
        ((16,), (0,), 0),
        ((16,), (1,), 1),
        ((16,), (2,), 1),
        ((16,), (5,), 3),
        ((9, 14), (3, 4), 3),
        ((9, 14), (8, 13), 8),
        ((9, 14), (2, 2), 1),
        ((4, 5, 6), (1, 2, 2), 2),
    ],
)
def test_a_boxs_own_waves(shape, index, ring):
    assert_only(
        powers(ns.Box(len(shape)), cells(*shape), 3 * cosine(index, shape) + 0.0), {ring: 9}
    )


@pytest.mark.parametrize(
    ("shape", "k", "ring"),
    [
        ((15,), (7,), 7),
        ((8, 13), (3, -4), 5),
        ((13, 8), (2, 0), 2),
        ((9, 9), (1, 1), 1),
        ((5, 6, 7), (2, -2, 3), 4),
    ],
)
def test_a_toruss_own_waves(shape, k, ring):
    x = cells(*shape) / shape
    y = 2 + 2**0.5 * np.sin(2 * np.pi * x @ k + 0.3)
    assert_only(powers(ns.Torus(len(shape)), x, y), {0: 4, ring: 1})


@pytest.mark.parametrize(
    "domain", [ns.Sphere(1), ns.Sphere(2), ns.Sphere(3), ns.Hypercube(6)], ids=repr
)
def test_the_harmonics_of_spheres_and_cubes(domain):
    x, weights = domain.grid() if isinstance(domain, ns.Hypercube) else domain.grid(250)
    order = RNG.permutation(len(x))
    y = 2 * domain.harmonic(1, x[order]) + domain.harmonic(4, x[order])
    assert_only(powers(domain, x[order], y, weights=weights[order]), {1: 4, 4: 1})


def test_a_torus_grid_may_repeat_its_ends():
    x = np.linspace(0, 1, 33)
    y = 2**0.5 * np.sin(2 * np.pi * 5 * x + 1)
    power, remainder = powers(ns.Torus(1), x, y)
    assert_only((power, 0), {5: 1})
    assert power.sum() + remainder == pytest.approx(np.mean(y**2), abs=1e-14)
    assert_only(powers(ns.Torus(1), x, y, weights=np.r_[0.5, np.ones(31), 0.5]), {5: 1})


@pytest.mark.parametrize("ends", [(0, 2 * np.pi), (-np.pi, np.pi), (-1, 1), (0, 360), (3, 10)])
def test_a_repeated_end_is_seen_in_any_units(ends):
    turns = np.linspace(0, 2 * np.pi, 64)
    power, _ = powers(ns.Torus(1), np.float32(np.linspace(*ends, 64)), np.cos(20 * turns))
    assert_only((power, 0), {20: 0.5})
    x = np.stack(np.meshgrid(np.linspace(*ends, 64), np.arange(8), indexing="ij"), axis=-1)
    y = np.cos(3 * turns[:, None] + np.pi * np.arange(8) / 2)
    assert_only((powers(ns.Torus(2), x, y)[0], 0), {4: 0.5})


def test_equal_ends_are_not_always_one_point():
    centres = (np.arange(64) + 0.5) / 64
    assert_only(powers(ns.Torus(1), centres, np.cos(2 * np.pi * 20 * centres)), {20: 0.5})


def test_361_pixels_are_not_degrees():
    pixels = np.arange(361.0)
    y = np.cos(2 * np.pi * 20 * (pixels + 0.5) / 361)
    assert_only(powers(ns.Torus(1), pixels, y), {20: 0.5})


def test_a_circle_may_repeat_its_end():
    turns = np.linspace(0, 2 * np.pi, 64)
    assert_only(
        powers(ns.Sphere(1), np.c_[np.cos(turns), np.sin(turns)], np.cos(20 * turns)), {20: 0.5}
    )


def globe(latitudes, longitudes):
    lat, lon = np.radians(np.meshgrid(latitudes, longitudes, indexing="ij"))
    return np.stack([np.cos(lat) * np.cos(lon), np.cos(lat) * np.sin(lon), np.sin(lat)], axis=-1)


CENTRES = globe(np.arange(-85, 90, 10), np.arange(5, 360, 10))
WITH_POLES = globe(np.arange(90, -91, -10), np.arange(-180, 181, 10))
GAUSSIAN = np.degrees(np.arcsin(np.polynomial.legendre.leggauss(18)[0]))
# The points, their weights, and the highest degree that they resolve.
MAPS = {
    "centres": (CENTRES, None, 17),
    "by cosine": (CENTRES, np.hypot(CENTRES[..., 0], CENTRES[..., 1]), 17),
    "equal weights": (CENTRES, np.ones((18, 36)), 17),
    "transposed": (CENTRES.swapaxes(0, 1), None, 17),
    "shuffled": (RNG.permutation(CENTRES.reshape(-1, 3)), None, 17),
    "y is up": (CENTRES[..., [0, 2, 1]], None, 17),
    "float32": (np.float32(WITH_POLES), None, 17),
    "poles and both ends": (WITH_POLES, None, 17),
    "those by cosine": (WITH_POLES, np.hypot(WITH_POLES[..., 0], WITH_POLES[..., 1]), 17),
    "each pole once": (WITH_POLES[:, :-1].reshape(-1, 3)[35:-35], None, 17),
    "one pole": (globe(np.arange(-90, 90, 10), np.arange(0, 360, 10)), None, 17),
    "gaussian": (globe(GAUSSIAN, np.arange(0, 360, 10)), None, 17),
    "few meridians": (CENTRES[:, ::2], None, 8),
    "two degrees": (globe(np.arange(-89, 90, 2), np.arange(1, 360, 2)), None, 89),
}


@pytest.mark.parametrize("kind", MAPS)
def test_a_map_in_any_form(kind):
    (x, weights, top), sphere = MAPS[kind], ns.Sphere(2)
    low, middle, high = (
        sphere.harmonic(k, x.reshape(-1, 3), pole=[0.48, 0.6, 0.64]).reshape(x.shape[:-1])
        for k in (2, 5, top)
    )
    monitor, atol = ns.Monitor(sphere, x, low + middle + high, weights=weights), 1e-10
    monitor.record(0, low)
    atol = 1e-5 if kind == "float32" else atol
    assert monitor.degrees[-1] == top
    assert_only((monitor.target_power, 0), {2: 1, 5: 1, top: 1}, atol)
    assert_only((monitor.power[0], monitor.remainder[0]), {5: 1, top: 1}, atol)


def test_a_mask_on_a_map_is_a_mask():
    x, sphere = CENTRES.reshape(-1, 3), ns.Sphere(2)
    is_seen = RNG.random(648) < 0.9
    y = np.where(is_seen, sphere.harmonic(2, x), 99)
    power, remainder = powers(sphere, x, y, weights=is_seen)
    assert_only((power, remainder), {2: np.mean(y[is_seen] ** 2)}, atol=1e-10)


def test_points_that_crowd_the_poles_need_weights():
    lat, lon = RNG.uniform(-90, 90, 3000), RNG.uniform(0, 360, 3000)
    x = np.concatenate([globe(*pair)[0] for pair in zip(lat, lon, strict=True)])
    y = ns.Sphere(2).harmonic(2, x, pole=[0, 0, 1])
    with pytest.warns(ns.SpectrumWarning, match="not uniform.*pass weights"):
        ns.Monitor(ns.Sphere(2), x, y, max_degree=4)
    even = ns.Monitor(ns.Sphere(2), x, y, max_degree=4, weights=np.cos(np.radians(lat)))
    assert even.target_power[2] == pytest.approx(1, rel=0.05)


def test_more_points_never_resolve_less(monkeypatch):
    monkeypatch.setattr(fitted, "MOST_WAVES", 64)
    x, box = RNG.random((3000, 2)), ns.Box(2)
    y = np.cos(6 * np.pi * x[:, 0])
    few, whole = ns.Monitor(box, x[:1000], y[:1000]), ns.Monitor(box, x, y)
    monkeypatch.setattr(fitted, "ENTRIES_AT_ONCE", 2**14)
    monkeypatch.setattr(fitted, "ENTRIES_KEPT", 2**15)
    in_parts = ns.Monitor(box, x, y)
    assert few.degrees[-1] == in_parts.degrees[-1] == 3
    np.testing.assert_allclose(in_parts.target_power, whole.target_power, rtol=0, atol=1e-13)


@pytest.mark.long
def test_two_hundred_thousand_scattered_points():
    x = RNG.random((200_000, 2))
    monitor = ns.Monitor(ns.Box(2), x, np.cos(2 * np.pi * 15 * x[:, 0]))
    assert monitor.degrees[-1] == 17 and monitor.target_power[15] == pytest.approx(0.5, rel=0.01)


@pytest.mark.parametrize(("domain", "x", "wave"), SCATTERED, ids=[repr(c[0]) for c in SCATTERED])
def test_scattered_points_report_what_they_resolve(domain, x, wave):
    y = wave(x)
    # A box's ends are only known from its outermost points.
    atol = 0.01 if domain == ns.Box(1) else 1e-12
    assert_only(powers(domain, x, y), {3: np.mean(y**2)}, atol)
    noise = RNG.normal(size=(len(x), 2))
    weights = RNG.uniform(1, 2, len(x))
    power, remainder = powers(domain, x, noise, weights=weights)
    total = np.average((noise**2).sum(axis=1), weights=weights)
    assert power.sum() + remainder == pytest.approx(total, abs=1e-10)
    assert power.min() >= 0 and remainder > 0.6 * total
    top = ns.Monitor(domain, x, y).degrees[-1]
    with pytest.raises(ValueError, match=f"resolve .* up to degree {top}, and not {top + 1}"):
        ns.Monitor(domain, x, y, max_degree=top + 1)


def test_a_gap_lowers_what_is_resolved():
    x = RNG.random(2000)
    whole, gapped = (ns.Monitor(ns.Torus(1), v, 0 * v).degrees[-1] for v in (x, 0.8 * x))
    assert whole > 100 and gapped < 6


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("domain", [ns.Box(2), ns.Torus(2)], ids=repr)
@pytest.mark.parametrize("shape", [(12, 17), (9, 16), (1, 5)])
def test_a_colour_images_powers_sum_to_its_mean_square(shape, domain, weighted):
    y, outputs = RNG.normal(size=(2, *shape, 3))
    weights = RNG.random(shape) if weighted else None
    monitor = ns.Monitor(domain, cells(*shape).reshape(*shape, 2), y, weights=weights)
    short = ns.Monitor(domain, cells(*shape), y.reshape(-1, 3), max_degree=1)
    monitor.record(3, outputs)
    short.record(3, outputs.reshape(-1, 3))
    squares = ((y - outputs) ** 2).sum(axis=2)
    assert monitor.power.sum() == pytest.approx(np.average(squares, weights=weights), abs=1e-12)
    assert monitor.remainder.tolist() == [0] and short.degrees.tolist() == [0, 1]
    assert short.power.sum() + short.remainder == pytest.approx(squares.mean(), abs=1e-12)


class Tensor:
    """As a PyTorch tensor that needs its gradient, it refuses NumPy until it is detached."""

    def __init__(self, values, is_attached=True):
        self.values, self.is_attached = values, is_attached

    def detach(self):
        return Tensor(self.values, is_attached=False)

    cpu = double = lambda self: self

    def is_floating_point(self):
        return True

    def __array__(self, dtype=None, copy=None):
        if self.is_attached:
            raise RuntimeError("Can't call numpy() on Tensor that requires grad")
        return self.values


@pytest.mark.parametrize("domain", [ns.Box(2), ns.Torus(2)], ids=repr)
def test_every_spelling_gives_the_same_powers(domain):
    shape, image = np.array([11, 14]), RNG.integers(256, size=(154, 3), dtype=np.uint8)
    pixels, order = cells(*shape), RNG.permutation(154)
    clean, _ = powers(domain, pixels.astype(float), image.astype(float))
    unit = [pixels / shape, pixels / (shape - 1), (pixels + 0.5) / shape]
    for x in [pixels, pixels[:, ::-1], -pixels, *unit, *(np.float32(2 * v - 1) for v in unit)]:
        np.testing.assert_allclose(powers(domain, x[order], image[order])[0], clean, rtol=1e-12)
    for spell in (np.ndarray.tolist, jnp.asarray, pd.DataFrame, Tensor):
        monitor = ns.Monitor(domain, spell(pixels), spell(image))
        monitor.record(np.int32(1), spell(image // 2))
        half, _ = powers(domain, pixels, image - image // 2)
        np.testing.assert_allclose(monitor.power[0], half, rtol=1e-12)
