"""Every engine takes the steps that autodiff takes."""

import dataclasses
import warnings
from fractions import Fraction
from types import SimpleNamespace

import jax
import numpy as np
import optax
import pytest
from cases import long, long_after

import ntkspec as ns
from ntkspec.backend import hardware
from ntkspec.backend.precision import working_in
from ntkspec.networks.two_layer import Units
from ntkspec.training.engines import blocked, masked

pytestmark = pytest.mark.as_shipped
CIRCLE, NET = ns.Sphere(1), ns.TwoLayerReLU()
X = CIRCLE.sample(50)


def awkward_points(kind):
    if kind == "grid":
        return CIRCLE.grid(100)[0]
    crowd = 1 + 1e-6 * np.arange(20)
    return np.vstack(
        [X, X[:20], X[[0] * 9], np.c_[np.cos(crowd), np.sin(crowd)], [[1, 0], [0, -1]]]
    )


# Adam magnifies rounding by its rate over its ε. At ten times this rate, even the two engines that
# form the whole matrix differ by 1e-10.
@pytest.mark.parametrize("optimizer", [optax.sgd(2.0), long(optax.adam(1e-3))], ids=["sgd", "adam"])
@pytest.mark.parametrize(
    ("kind", "bias"), [("grid", True), ("crowded", True), long("crowded", False)]
)
def test_engines_agree_on_awkward_points(optimizer, kind, bias):
    x, start = awkward_points(kind), np.random.default_rng(0).normal(size=(2 + bias, 200))
    start[:, :3] = 0
    if bias:
        start[2, 1:11] = [1, -1, *[30, -30] * 4]  # always on, and always off

    class Awkward(ns.TwoLayerReLU):
        def init(self, key, input_dim, width):
            return Units(start, (-1.0) ** np.arange(200))

    ends, settings = [], {"width": 200, "optimizer": optimizer, "steps": 100}
    for name in ("dense", "circle", "masked"):
        run = ns.train(Awkward(bias), x, CIRCLE.harmonic(3, x), engine=name, **settings)
        assert run.engine == name
        ends.append(np.append(run.params.w, run.losses))
    np.testing.assert_allclose(ends[1], ends[0], rtol=0, atol=1e-10)
    np.testing.assert_allclose(ends[2], ends[0], rtol=0, atol=1e-10)


def against_dense(engine, d, network=NET, **changes):
    x = ns.Sphere(d).sample(101)
    weights = np.random.default_rng(0).random(101)
    settings = {"width": 1031, "optimizer": optax.adam(0.01), "steps": 20, **changes}
    fast, dense = (
        ns.train(network, x, np.sin(3 * x.sum(axis=1)), engine=name, weights=weights, **settings)
        for name in (engine, "dense")
    )
    assert fast.engine == engine
    np.testing.assert_allclose(fast.losses, dense.losses, rtol=1e-10)
    np.testing.assert_allclose(fast.params.w, dense.params.w, rtol=0, atol=1e-10)


@pytest.mark.parametrize("d", [2, long(6)])
def test_blocked_engine_equals_the_dense_one(d):
    against_dense("blocked", d, width=20_000)


@pytest.mark.long
@pytest.mark.parametrize("shape", [blocked.Shape(8), blocked.Shape(96, is_fused=True)])
def test_the_shape_that_timing_picks_changes_no_result(shape, monkeypatch, act_as):
    offered = []
    act_as("cpu")
    monkeypatch.setattr(blocked, "TIMED_FROM", 1)
    monkeypatch.setattr(blocked, "fastest", lambda shapes, *_: offered.extend(shapes) or shape)
    against_dense("blocked", 2)
    assert shape in offered


@pytest.mark.parametrize(
    ("dtype", "coordinates", "width"), [("float64", 2, 1), ("float64", 8, 37), ("float32", 4, 48)]
)
def test_fused_passes_equal_the_matrix_products(dtype, coordinates, width):
    """Small whole numbers make every sum exact, and put some points on a unit's edge."""
    rng = np.random.default_rng(0)
    x, rows = rng.integers(-9, 10, (2, 96, coordinates)).astype(dtype)
    readout, *w = rng.integers(-9, 10, (1 + coordinates, width)).astype(dtype)
    w = np.array(w)
    with working_in(np.dtype(dtype)):
        outputs, sums = blocked.fused_outputs(x, w, readout), blocked.sums_where_active(x, w, rows)
    np.testing.assert_array_equal(outputs, np.maximum(x @ w, 0) @ readout, strict=True)
    np.testing.assert_array_equal(sums, rows.T @ (x @ w > 0), strict=True)


@pytest.fixture
def fused_blocks(monkeypatch):
    monkeypatch.setattr(blocked.Blocked, "shape", blocked.Shape(32, is_fused=True))


@pytest.mark.long
def test_fused_blocks_split_over_devices(fused_blocks, cpus):
    against_dense("blocked", 2, width=52, devices=cpus)


@pytest.mark.long
def test_fused_blocks_in_lanes(fused_blocks, act_as):
    act_as("cpu")
    sphere, x = ns.Sphere(2), ns.Sphere(2).sample(40)
    settings = {"width": 52, "optimizer": optax.sgd(5.0), "steps": 500, "tolerance": 0.3}
    targets = {k: 0.01 * sphere.harmonic(k, x) for k in (1, 2)}
    found = ns.sweep(NET, lambda k, _: (x, targets[k]), [1, 2], runs_at_once=2, **settings).steps
    alone = [[ns.train(NET, x, y, engine="dense", **settings).steps] for y in targets.values()]
    np.testing.assert_array_equal(found, alone)


def test_shapes_are_timed_once_and_the_quickest_wins(monkeypatch):
    shapes, arguments = (blocked.Shape(8), blocked.Shape(16)), ((3, 4099), np.dtype("float32"))
    clock, trial = [0.0], blocked._trial

    def slow_with_8(shape, blocks, w):
        clock[0] += blocks.size * (3 if shape.points == 8 else 2)
        return trial(shape, blocks, w)

    monkeypatch.setattr(blocked, "time", SimpleNamespace(perf_counter=lambda: clock[0]))
    monkeypatch.setattr(blocked, "_trial", slow_with_8)
    assert blocked.fastest(shapes, *arguments) == shapes[1]
    before = clock[0]
    assert blocked.fastest(shapes, *arguments) == shapes[1] and clock[0] == before


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("d", long_after(1, [2, 1, 7, 64]))
def test_masked_engine_equals_the_dense_one(d, bias):
    against_dense("masked", d, ns.TwoLayerReLU(bias))


def test_masked_engine_in_blocks_and_partial_sums(monkeypatch):
    small = dataclasses.replace(hardware.GPU, block_entries=40 * 1031)
    monkeypatch.setattr(hardware, "current", lambda: small)
    monkeypatch.setattr(masked, "LONGEST_SUM", 37)
    against_dense("masked", 2)


@pytest.mark.parametrize("dtype", ["float64", "float32"])
@pytest.mark.parametrize("size", [1e-9, 1e-4, 1, 1e3])
def test_masked_gradient_keeps_its_digits_at_any_size(size, dtype):
    """Rounding in the outputs would hide a small target's error, so the gradient is compared."""
    x = ns.Sphere(2).sample(37)
    y = size * np.sin(5 * x[:, 0])
    with warnings.catch_warnings(action="ignore", category=ns.TrainingWarning):
        run = ns.train(
            NET,
            x,
            y,
            width=211,
            optimizer=optax.sgd(1e9 / size),
            steps=1,
            dtype=dtype,
            engine="masked",
        )
    (w, a), lifted = run.initial_params, np.c_[x, np.ones(37)] / np.sqrt(2)
    exact = (lifted.T * y / 37) @ (lifted @ w > 0) * a / np.sqrt(211)
    found = (run.params.w - w.astype(float)) * size / 1e9
    assert np.abs(found - exact).max() < 16 * np.finfo(dtype).eps * np.abs(exact).max()


@pytest.mark.parametrize("size", [1e-9, 1e3])
def test_masked_runs_equal_dense_ones_at_any_size(size):
    x = ns.Sphere(2).sample(37)
    settings = {"width": 211, "optimizer": optax.sgd(1.0), "steps": 30}
    fast, dense = (
        ns.train(ns.TwoLayerReLU(w_std=size), x, size * x[:, 0] ** 2, engine=name, **settings)
        for name in ("masked", "dense")
    )
    assert dense.losses[-1] < dense.losses[0] / 2
    np.testing.assert_allclose(fast.losses, dense.losses, rtol=1e-12)


@pytest.mark.parametrize("width", [1, 6, 20])
def test_the_mask_comes_through_its_bits(width):
    """Each width has a word of another size. Small whole numbers put points on units' edges."""
    rng = np.random.default_rng(0)
    x, w = (rng.integers(-3, 4, shape).astype("float32") for shape in [(48, 3), (3, width)])
    found = jax.jit(masked.active)(x, w)
    np.testing.assert_array_equal(found, (x @ w > 0).astype(np.int8), strict=True)


def test_the_mask_splits_over_devices(cpus):
    against_dense("masked", 2, width=52, devices=cpus)


@pytest.mark.parametrize(("dtype", "bits"), [("float64", 55), ("float32", 27)])
def test_digits_add_up_to_the_matrix(dtype, bits):
    rng = np.random.default_rng(0)
    matrix = (rng.normal(size=(50, 4)) * [1e-20, 1, 1e20, 0]).astype(dtype)
    matrix[:3, 1] = [4, -4, 4 / 128]  # the largest digit, and a tie
    with jax.enable_x64(True):
        digits, places = map(np.asarray, jax.jit(masked.Digits.of)(matrix))
    assert np.abs(digits).max() == 64
    for i, j in np.ndindex(matrix.shape):
        parts = zip(digits[i, :, j].tolist(), places[:, j].tolist(), strict=True)
        error = sum(digit * Fraction(place) for digit, place in parts) - Fraction(
            matrix[i, j].item()
        )
        largest = np.abs(matrix[:, j]).max()
        assert abs(error) <= 2.0**-bits * largest + np.finfo(dtype).eps * abs(matrix[i, j])


@pytest.mark.parametrize("engine", ["masked", "blocked"])
def test_masks_and_bits_hide_no_divergence(engine, fused_blocks):
    with pytest.warns(ns.TrainingWarning, match="diverged"):
        run = ns.train(
            NET, X, X[:, 0], width=50, optimizer=optax.sgd(1e200), steps=9, engine=engine
        )
    assert run.diverged
