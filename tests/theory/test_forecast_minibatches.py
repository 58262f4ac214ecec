"""Forecasts of minibatches, against exact expectations over every order of a few points."""

import collections
import itertools
import warnings

import numpy as np
import pytest

import ntkspec as ns
from ntkspec.forecasting import minibatches


def problem(points, features, seed=0):
    """Rows [x y] of the training points, and of as many held-out ones."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(2 * points, features)) / np.sqrt(np.arange(1, features + 1))
    y = x @ rng.normal(size=features) + 0.5 * rng.normal(size=2 * points)
    return np.split(np.column_stack([x, y]), 2)


def forecast(rows, held_out, **settings):
    x, test = rows[:, :-1], (held_out[:, :-1] @ rows[:, :-1].T, held_out[:, -1])
    return ns.forecast(x @ x.T, None, rows[:, -1], test=test, **settings)


def moments(rows, start, rate, batch_size, momentum):
    """Yields E[z zᵀ] at every step, for z = (weights, −1, velocity), by the points left to draw."""
    size, everything = rows.shape[1], frozenset(range(len(rows)))
    by_left, one, zero = {everything: start}, np.eye(size), np.zeros((size, size))
    while True:
        yield sum(by_left.values())
        following = collections.defaultdict(float)
        for left, moment in by_left.items():
            batches = list(itertools.combinations(left, min(batch_size, len(left))))
            for batch in map(list, batches):
                slope = rows[batch].T @ rows[batch] / len(batch)
                slope[-1] = 0
                velocity = np.hstack([slope, momentum * one])
                step = np.vstack([np.hstack([one, zero]) - rate * velocity, velocity])
                following[left - set(batch) or everything] += step @ moment @ step.T / len(batches)
        by_left = following


def expected(rows, held_out, f):
    """The training and held-out losses at the forecast's steps, and the last held-out outputs."""
    size = rows.shape[1]
    start = np.diag(np.arange(2 * size) == size - 1).astype(float)
    every = moments(rows, start, f.learning_rate, f.batch_size, f.momentum)
    found = np.array(list(itertools.islice(every, f.steps[-1] + 1)))[f.steps, :size, :size]
    losses = [np.einsum("pi,tij,pj->t", r, found, r) / len(r) / 2 for r in (rows, held_out)]
    return np.array(losses), held_out[:, :-1] @ -found[-1, :-1, -1]


def growth(rows, rate, batch_size, momentum):
    """The spectral radius of an epoch's map of the second moments, without targets."""
    size = 2 * rows.shape[1]
    moving = np.flatnonzero(np.arange(size) % rows.shape[1] < rows.shape[1] - 1)
    entries = (moving[:, None] * size + moving[None]).ravel()
    every = moments(
        rows, np.eye(size**2)[entries].reshape(-1, size, size), rate, batch_size, momentum
    )
    after = next(itertools.islice(every, -(-len(rows) // batch_size), None))
    return np.abs(np.linalg.eigvals(after.reshape(len(entries), -1)[:, entries])).max()


RULES = [(1, 0.0), (3, 0.9), (4, 0.5), (5, 0.0)]  # batch size and momentum, for six points


@pytest.mark.parametrize(("batch_size", "momentum"), RULES)
def test_the_limit_is_where_the_second_moments_start_to_grow(batch_size, momentum):
    rows, held_out = problem(6, 3)
    limit = forecast(
        rows, held_out, steps=1, learning_rate=1e-3, batch_size=batch_size, momentum=momentum
    ).max_learning_rate
    below, above = (growth(rows, share * limit, batch_size, momentum) for share in (0.9, 1.1))
    assert below < 1 < above


def warns_or_is_within_errors(rows, held_out, default, share):
    """Whether that share of the largest rate warns. If it does not, the errors must hold."""
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always", ns.SpectrumWarning)
        f = default.at(share * default.max_learning_rate)
    gaps = np.abs(expected(rows, held_out, f)[0] - [f.losses, f.test_losses]).max(axis=0)
    assert warned or (gaps <= f.errors).all()
    return bool(warned)


@pytest.mark.parametrize(("batch_size", "momentum"), RULES)
def test_the_losses_are_within_errors_and_the_limit_warns(batch_size, momentum):
    rows, held_out = problem(6, 3)
    f = forecast(rows, held_out, steps=40, batch_size=batch_size, momentum=momentum)
    warned = [warns_or_is_within_errors(rows, held_out, f, share) for share in (0.5, 0.8, 0.95)]
    assert warned[-1] and not warned[0]


@pytest.mark.long
@pytest.mark.parametrize("seed", range(12))
def test_errors_hold_or_a_warning_comes_on_random_problems(seed):
    points, features, size, tenths = np.random.default_rng(seed).integers(
        [5, 1, 1, 0], [9, 5, 5, 10]
    )
    rows, held_out = problem(points, features, seed)
    f = forecast(
        rows, held_out, steps=80, learning_rate=1e-4, batch_size=size, momentum=tenths / 10
    )
    for share in (0.2, 0.5, 0.7, 0.84):
        warns_or_is_within_errors(rows, held_out, f, share)


def test_predict_gives_the_expected_outputs_and_not_those_of_the_full_batch():
    rows, held_out = problem(6, 3)
    f = forecast(rows, held_out, steps=6, batch_size=1)
    outputs, full_batch = expected(rows, held_out, f)[1], f.at(batch_size=None).predict(6)
    last, first = f.predict([6, 0])
    assert np.linalg.norm(last - outputs) < np.linalg.norm(full_batch - outputs) / 4
    np.testing.assert_allclose(first, 0, atol=1e-12)
    assert f.test_losses[f.steps == f.best_step] == f.test_losses.min()


def test_splitting_finds_the_rare_orders_that_carry_the_loss():
    """Without noise in the labels, the expected loss falls far more slowly than a typical one."""
    rows, held_out = (np.column_stack([r[:, :2], r[:, 0]]) for r in problem(6, 2))
    f = forecast(rows, held_out, steps=180, learning_rate=1e-3, batch_size=1)
    with warnings.catch_warnings(action="ignore", category=ns.SpectrumWarning):
        f = f.at(0.8 * f.max_learning_rate)
    exact = expected(rows, held_out, f)[0][0, -1]
    assert abs(f.losses[-1] - exact) <= f.errors[-1] and exact / 2 < f.losses[-1] < 2 * exact


def test_too_few_runs_warn(monkeypatch):
    monkeypatch.setattr(minibatches, "ENTRIES_FOR_CURVES", 0)
    with pytest.warns(ns.SpectrumWarning, match="passes 25% of the loss"):
        forecast(*problem(6, 3), steps=40, batch_size=1)


@pytest.mark.parametrize(("kernel", "y", "steps"), [(0, 1, 5), (1, 0, 5), (1, 1, 0)])
def test_nothing_to_learn(kernel, y, steps):
    f = ns.forecast(kernel * np.eye(6), None, np.full(6, y), steps=steps, batch_size=2)
    np.testing.assert_allclose(f.losses, y / 2)


def test_the_kernels_scale_changes_only_the_rate():
    rows, _ = problem(6, 3)
    gram = rows[:, :-1] @ rows[:, :-1].T
    plain, *scaled = (
        ns.forecast(s * gram, None, rows[:, -1], steps=10, batch_size=3) for s in (1, 1e-90, 1e90)
    )
    for f in scaled:
        np.testing.assert_allclose(f.losses, plain.losses, rtol=1e-6)
