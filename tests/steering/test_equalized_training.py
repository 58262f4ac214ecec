"""`train(equalize=)`, against the law of its decay, dense matrices and the plain loss."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from cases import long
from equations import PARAMS, POISSON
from matplotlib import cbook, image
from waves import EIGENVALUES, LINE, SERIES, cells, series

import ntkspec as ns

KERNEL, CIRCLE = ns.TwoLayerReLU().ntk, ns.Sphere(1)
RNG = np.random.default_rng(0)


@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_train_follows_the_law_and_fades_to_the_users_loss(reduction):
    waves = 2**0.5 * np.cos(2 * np.pi * np.outer([1, 4], LINE))
    scale, rate, steps = {"mean": 1, "sum": 16}[reduction], 0.05, 150
    settings = {"equalize": ns.Torus(1), "strength": 0.8, "reduction": reduction, "probes": waves}
    optimizer = optax.sgd(rate / scale)
    run = ns.train(SERIES, LINE, waves.sum(axis=0), optimizer=optimizer, steps=steps, **settings)
    of_waves = np.concatenate([EIGENVALUES, EIGENVALUES[1:], np.zeros(7)])
    strengths = np.interp(np.arange(steps) / steps, [0.4, 0.8], [0.8, 0])
    gains = (of_waves[None] + 1e-5) ** -strengths[:, None]
    speeds = (gains / gains[:, :1] * of_waves)[:, [1, 4]]  # The top eigenvalue stays 1.
    left = np.cumprod(1 - rate * speeds, axis=0)
    np.testing.assert_allclose(run.projections[1:], left, rtol=1e-8)
    np.testing.assert_allclose(run.losses[1:], scale * (left**2).sum(axis=1) / 2, rtol=1e-8)


def test_train_measures_the_kernel_again_as_it_changes():
    def apply(params, x):
        return series(params["amplitudes"] * params["size"], x)

    model = {"amplitudes": np.full(9, 0.1), "size": np.ones(9)}, apply
    y, steps = 3 * np.cos(2 * np.pi * 2 * LINE), 300
    seen = {}
    run = ns.train(
        model,
        LINE,
        y,
        steps=steps,
        equalize=ns.Torus(1),
        callback=seen.__setitem__,
        test_every=100,
        optimizer=optax.sgd(0.5),
        center=False,
    )
    first = ns.equalize(model, ns.Torus(1), LINE)
    scaled = optax.sgd(0.5 * first.largest / (first.gains * first.eigenvalues).max())
    stale = ns.train(model, LINE, y, steps=110, equalize=first, optimizer=scaled, center=False)
    assert list(seen) == [0, 100, 200, 300]
    np.testing.assert_array_equal(seen[300]["size"], run.params["size"])
    np.testing.assert_allclose(run.losses[:101], stale.losses[:101], rtol=1e-9)
    assert abs(run.losses[110] / stale.losses[110] - 1) > 1e-3


@pytest.mark.parametrize("engine", ["circle", "blocked", "masked"])
def test_every_engine_takes_the_same_equalised_steps(engine):
    x = RNG.permutation(CIRCLE.grid(24)[0])
    settings = {"width": 32, "optimizer": optax.sgd(1.0), "steps": 5, "equalize": CIRCLE}
    runs = [
        ns.train(ns.TwoLayerReLU(), x, CIRCLE.harmonic(4, x), engine=name, **settings)
        for name in (engine, "dense")
    ]
    np.testing.assert_allclose(runs[0].losses, runs[1].losses, rtol=1e-10)


def _features(x):
    """A linear model whose kernel is far from diagonal in any waves."""
    rng = np.random.default_rng(0)
    weights, biases = rng.normal(size=(x.shape[1], 12)), rng.normal(size=12)
    return np.zeros(12), lambda w, x: jnp.abs(x @ weights + biases[None]) @ w


@pytest.mark.parametrize("strength", [0.5, 1])
def test_under_sgd_the_top_eigenvalue_stays_as_it_was(strength):
    x, y = cells(6, 8) / 8, RNG.normal(size=48)
    model = start, apply = _features(x)
    e = ns.equalize(model, ns.Box(2), x, strength=strength)
    with jax.enable_x64(True):
        losses = [lambda w, s=s: e.loss(apply(w, x), y, s) for s in (0, strength)]
        plain, equalised = (np.linalg.eigvalsh(jax.jit(jax.hessian(f))(start))[-1] for f in losses)
        gradient = np.array(jax.jit(jax.grad(losses[1]))(start))
    settings = {"equalize": ns.Box(2), "strength": strength, "center": False}
    run = ns.train(model, x, y, optimizer=optax.sgd(1 / plain), steps=1, **settings)
    np.testing.assert_allclose(run.params, -gradient / equalised, rtol=1e-6)


WARM_UP = optax.linear_schedule(0, 0.1, 1000)


@pytest.mark.parametrize(
    ("optimizer", "is_scaled"),
    [
        (optax.sgd(WARM_UP, momentum=0.9), True),
        (optax.adamw(WARM_UP), False),
        long(optax.chain(optax.add_decayed_weights(0.1), optax.sgd(0.1)), True),
        long(optax.chain(optax.clip_by_global_norm(1), optax.sgd(0.1)), True),
        long(optax.MultiSteps(optax.sgd(0.1), 2), True),
        long(optax.lion(0.01), False),
        long(optax.rmsprop(0.01), False),
    ],
)
def test_only_steps_that_grow_with_the_loss_get_scaled_gains(optimizer, is_scaled):
    model, y = (np.ones(9), series), np.cos(2 * np.pi * LINE)
    measured, fixed = (
        ns.train(model, LINE, y, optimizer=optimizer, steps=10, equalize=given).losses[:5]
        for given in (ns.Torus(1), ns.equalize(model, ns.Torus(1), LINE))
    )
    assert np.allclose(measured, fixed, rtol=1e-12, atol=0) != is_scaled


@pytest.mark.long
@pytest.mark.parametrize("seed", range(4))
def test_sgd_at_the_advised_rate_fits_a_photograph_better_than_under_the_plain_loss(seed):
    with cbook.get_sample_data("grace_hopper.jpg") as file:
        y = image.imread(file)[20:340:10, 16:496:10].mean(axis=2).ravel() / 255
    x, rng = cells(32, 48) / 48, np.random.default_rng(seed)
    frequencies = rng.normal(scale=25, size=(2, 32))
    params = [rng.normal(size=shape) / 32**0.5 for shape in ((32, 32), (32,))]
    model = params, lambda p, x: jax.nn.relu(jnp.sin(x @ frequencies) @ p[0]) @ p[1]
    sgd = optax.sgd(ns.curvature(model, x, y).learning_rate())
    plain, cured = (
        ns.train(model, x, y, optimizer=sgd, steps=300, center=False, equalize=given).losses[-1]
        for given in (None, ns.Box(2))
    )
    assert cured < plain


POINTS = {
    "grid": (ns.Box(2), cells(6, 8) / 7),
    "repeated ends": (ns.Torus(1), np.linspace(0, 1, 17)[:, None]),
    "scattered, twice each": (ns.Sphere(2), np.tile(ns.Sphere(2).sample(40), (2, 1))),
}


@pytest.mark.parametrize("is_weighted", [True, long(False)])
@pytest.mark.parametrize("case", POINTS)
def test_an_equaliser_serves_its_points_in_any_order(case, is_weighted):
    domain, x = POINTS[case]
    y, order = RNG.normal(size=len(x)), RNG.permutation(len(x))
    weights = RNG.uniform(0.5, 1, len(x)) if is_weighted else np.ones(len(x))
    e = ns.equalize(KERNEL, domain, x, weights=weights)
    settings = {"optimizer": optax.sgd(0.01), "steps": 10, "equalize": e}
    first, shuffled = (
        ns.train(_features(x), x[rows], y[rows], weights=weights[rows], **settings).losses
        for rows in (slice(None), order)
    )
    np.testing.assert_allclose(shuffled, first, rtol=1e-10)
    rounded = x[order].astype(np.float32)
    run = ns.train(_features(x), rounded, y[order], weights=weights[order], **settings)
    np.testing.assert_allclose(run.losses, first, rtol=1e-5)


@pytest.mark.parametrize(
    ("x", "weights", "message"),
    [
        (LINE[:8], None, "for 16 points, and x has 8"),
        (LINE**2, 1 + LINE, "other points"),
        (LINE[[0, *range(15)]], 1 + LINE, "other points"),
        (LINE[::-1], 1 + LINE, "other weights"),
        (LINE, None, "other weights"),
    ],
)
def test_an_equaliser_is_refused_on_other_points_or_weights(x, weights, message):
    e = ns.equalize(KERNEL, ns.Box(1), LINE, weights=1 + LINE)
    with pytest.raises(ValueError, match=message):
        ns.train(SERIES, x, x, weights=weights, optimizer=optax.sgd(0.1), steps=1, equalize=e)


@pytest.mark.parametrize(
    ("given", "settings", "message"),
    [
        ((SERIES, LINE, LINE), {"batch_size": 4}, "drop batch_size"),
        ((SERIES, LINE, LINE > 0.5), {"loss": "cross_entropy"}, "loss='squared'"),
        ((SERIES, LINE, LINE), {"equalize": None, "strength": 1}, "strength"),
        ((SERIES, LINE, LINE), {"equalize": True}, "must be a Box"),
        ((PARAMS, POISSON), {}, "in your own loop"),
    ],
)
def test_train_refuses_what_it_cannot_equalise(given, settings, message):
    with pytest.raises((TypeError, ValueError), match=message):
        ns.train(*given, optimizer=optax.sgd(0.1), steps=1, **{"equalize": ns.Box(1), **settings})
