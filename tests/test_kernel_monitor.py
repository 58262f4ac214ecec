"""Each series of a `KernelMonitor`, against dense matrices."""

import json

import flax.linen as nn
import jax
import models
import numpy as np
import optax
import pytest
from cases import long
from compiling import compilations
from dense import LABELS, START, X, adam_after, apply, gauss_newton_matrix
from equations import PARAMS, POISSON, u
from matplotlib.figure import Figure
from reference import drift, jacobian, kernel
from waves import cells, cosine

import ntkspec as ns

RNG = np.random.default_rng(2)


def alignment(matrix, y):
    centring = np.kron(np.eye(len(y)) - 1 / len(y), np.eye(y[0].size))
    centred, targets = centring @ matrix @ centring, centring @ y.ravel()
    return targets @ centred @ targets / np.linalg.norm(centred) / (targets @ targets)


@pytest.mark.parametrize(("points", "within"), [(60, 1e-9), long(520, 0.05)])
def test_series_are_those_of_dense_matrices(points, within):
    """With 2,080 rows the kernel is sketched."""
    x, labels = np.vstack([X, RNG.normal(size=(460, 5))])[:points], np.resize(LABELS, points)
    schedule = optax.linear_schedule(1.0, 0.5, 100)
    settings = {"loss": "cross_entropy", "learning_rate": schedule, "momentum": 0.5}
    watch = ns.KernelMonitor((START, apply), x, labels, **settings)
    nearby = jax.tree.map(lambda leaf: leaf + 1e-4 * RNG.normal(size=leaf.shape), START)
    path = {0: START, 1: nearby, 100: adam_after(100)[0]}
    watch.record(0, START)
    with compilations() as seen:
        watch.record(1, nearby)
        watch.record(100, path[100])
    assert not seen and watch.steps.tolist() == list(path)
    matrices = [gauss_newton_matrix(apply, own, x, jax.nn.logsumexp) for own in path.values()]
    tops, kernels = (
        np.linalg.eigvalsh(matrices)[:, -1],
        [kernel(apply, own, x) for own in path.values()],
    )
    np.testing.assert_allclose(watch.top, tops, rtol=0.01)
    np.testing.assert_allclose(watch.trace, np.trace(matrices, 0, 1, 2), rtol=1e-9)
    np.testing.assert_allclose(watch.rate_over_limit, [1, 0.995, 0.5] * tops / 3, rtol=0.01)
    wanted = [alignment(own, np.eye(4)[labels]) for own in kernels]
    np.testing.assert_allclose(watch.alignment, wanted, rtol=within)
    np.testing.assert_allclose(
        watch.drift, [drift(own, kernels[0]) for own in kernels], rtol=within
    )


@pytest.mark.parametrize(("side", "within"), [(8, 1e-8), (24, 0.05)])
def test_eigenvalues_by_degree_are_the_kernels_mean_over_its_waves(side, within):
    def colours(params, x):
        return apply(params, 4 * x @ np.eye(2, 5))

    x, indices = cells(side, side) / side - 0.5, cells(8, 8)
    watch = ns.KernelMonitor(
        (START, colours), x, np.zeros((side**2, 4)), domain=ns.Box(2), max_degree=3
    )
    watch.record(0, START)
    rows = jacobian(colours, START, x).reshape(side**2, -1)
    by_wave = (
        np.array([np.sum((cosine(i, (side, side)) @ rows) ** 2) for i in indices]) / side**4 / 4
    )
    rings = np.floor(np.linalg.norm(indices, axis=1) / 2 + 0.5)
    wanted = [by_wave[rings == k].mean() for k in watch.degrees]
    np.testing.assert_allclose(watch.eigenvalues, [wanted], rtol=within)
    assert np.isnan(watch.alignment[0]) and "alignment" not in watch.latest()
    assert ns.plot.monitor(watch, kind="map", ax=Figure().subplots()).collections


@pytest.mark.long
def test_terms_have_their_shares_and_it_saves_prints_and_plots(tmp_path):
    terms = {"$_a": POISSON["interior"], "edge": POISSON["edge"]}
    watch = ns.KernelMonitor(PARAMS, terms)
    run = ns.train(
        PARAMS, terms, optimizer=optax.adam(0.01), steps=25, callback=watch.record, test_every=10
    )
    traces = [
        t.weight * np.mean(np.diag(kernel(t.function, run.params, t.x))) for t in terms.values()
    ]
    assert watch.steps.tolist() == [0, 10, 20, 25]
    logged = json.loads(json.dumps(watch.latest()))
    assert list(logged) == ["step", "top", "trace", "alignment", "drift", "share/$_a", "share/edge"]
    assert [logged["share/$_a"], logged["share/edge"]] == pytest.approx(traces / sum(traces))
    ns.save(watch, tmp_path / "watch.npz")
    again = ns.load(tmp_path / "watch.npz")
    assert str(again) == str(watch) and "share/$_a" in str(watch) and again.latest() == logged
    ax = ns.plot.monitor(again, ax=Figure().subplots())
    ax.figure.savefig(tmp_path / "watch.png")
    np.testing.assert_array_equal(ax.lines[-1].get_ydata(), watch.term_shares["edge"])
    resumed = ns.load(tmp_path / "watch.npz", network=(PARAMS, terms))
    resumed.record(25, run.params)
    assert resumed.latest() == pytest.approx(logged, rel=1e-12)


def test_under_adam_it_follows_the_preconditioned_matrix():
    watch = ns.KernelMonitor(
        (START, apply), X, LABELS, loss="cross_entropy", optimizer=optax.adam(0.05)
    )
    params, state, scales = adam_after(20)
    watch.record(0, START, adam_state=optax.adam(0.05).init(START))
    watch.record(20, params, adam_state=state)
    matrix = gauss_newton_matrix(apply, params, X, jax.nn.logsumexp) * np.sqrt(
        np.outer(scales, scales)
    )
    wanted = [np.nan, 0.05 * np.linalg.eigvalsh(matrix)[-1] / 38]
    np.testing.assert_allclose(watch.rate_over_limit, wanted, rtol=0.01)
    assert watch.drift[1] == pytest.approx(drift(kernel(apply, params, X), kernel(apply, START, X)))


def test_batches_may_be_larger_than_the_watched_points():
    model = np.zeros(8), lambda w, x: x @ w
    watch = ns.KernelMonitor(model, np.eye(8), np.ones(8), learning_rate=1.0, batch_size=16)
    watch.record(0, model[0])
    assert watch.rate_over_limit[0] == pytest.approx(1 / 8 / 2 + 1 / (2 * 16))


def test_state_that_is_not_trained_is_read_at_each_record(broadcasting):
    model = nn.BatchNorm(use_running_average=True, use_bias=False, epsilon=0)
    variables, x = model.init(jax.random.key(0), X[:1, :1]), X[:, :1]
    watch = ns.KernelMonitor(model, x, x)
    watch.record(0, variables["params"])
    watch.record(1, {**variables, "batch_stats": {"mean": np.zeros(1), "var": np.full(1, 4.0)}})
    np.testing.assert_allclose(watch.top, np.mean(x**2) / np.array([1, 4]), rtol=1e-6)


def test_takes_an_nnx_module_that_changes_in_place(broadcasting):
    nnx = models.import_nnx()
    model = nnx.Sequential(*(nnx.Linear(n, 1, use_bias=False, rngs=nnx.Rngs(0)) for n in (5, 1)))
    watch = ns.KernelMonitor(model, X, X[:, 0])
    watch.record(0, model)
    nnx.update(model, jax.tree.map(lambda leaf: 2 * leaf, nnx.state(model)))
    watch.record(1, model)
    assert watch.drift[1] == pytest.approx(3)


def test_a_refused_record_leaves_the_others():
    watch = ns.KernelMonitor((START, apply), X, LABELS)
    with pytest.raises(ValueError, match="no records"):
        watch.latest()
    assert "0 records" in str(watch)
    watch.record(0, START)
    with pytest.raises(ValueError, match="step 1 are not finite"):
        watch.record(1, {**START, "shift": START["shift"] * np.nan})
    with pytest.raises(ValueError, match="leaves of the shapes"):
        watch.record(1, PARAMS)
    assert watch.steps.tolist() == [0]


@pytest.mark.parametrize(
    ("given", "settings", "message"),
    [
        ((PARAMS, POISSON), {"domain": ns.Box(1)}, "domain applies"),
        (((PARAMS, u), X[:, :1], X[:, 0]), {"max_degree": 3}, "max_degree"),
        (((PARAMS, u), X[:, :1], X[:, 0]), {"learning_rate": -1}, "learning_rate"),
    ],
)
def test_bad_arguments_are_named(given, settings, message):
    with pytest.raises(ValueError, match=message):
        ns.KernelMonitor(*given, **settings)


def test_a_monitor_of_the_residual_gives_a_dict_too():
    x = np.arange(8) / 8
    monitor = ns.Monitor(ns.Torus(1), x, y := np.cos(4 * np.pi * x))
    monitor.record(3, y / 4)
    assert monitor.latest() == pytest.approx({"step": 3, "loss": 0.75**2 / 4, "left/2": 0.75})
