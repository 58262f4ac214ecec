"""`find_learning_rate` in JAX, against limits that are known and against real runs."""

import functools

import flax.linen as nn
import numpy as np
import optax
import pytest
from cases import long_after
from compiling import compilations

import ntkspec as ns

RNG = np.random.default_rng(0)
X = RNG.normal(size=(96, 6))
LABELS = (X[:, 0] * X[:, 1] > 0).astype(int)
LINE = np.zeros(6), lambda w, x: x @ w


@pytest.mark.long
@pytest.mark.parametrize("momentum", [0.0, 0.9])
def test_the_rate_of_least_squares_is_stable_and_not_far_below_the_limit(momentum):
    """A short run with a warm-up survives rates beyond that limit."""
    sgd = functools.partial(optax.sgd, momentum=momentum)
    for seed in range(12):
        rng = np.random.default_rng(seed)
        x = X * 10 ** rng.uniform(-4, 4) * np.logspace(0, -seed % 3, 6)
        y = 10 ** rng.uniform(-3, 3) * (X @ rng.normal(size=6) + seed % 2 * rng.normal(size=96))
        limit = 2 * (1 + momentum) * len(x) / np.linalg.norm(x, 2) ** 2
        assert limit / 30 < ns.find_learning_rate(LINE, x, y, optimizer=sgd).learning_rate < limit


class Net(nn.Module):
    @nn.compact
    def __call__(self, x, train):
        h = nn.relu(nn.BatchNorm(not train, momentum=0.9)(nn.Dense(32)(x)))
        return nn.Dense(2)(nn.Dropout(0.1, deterministic=not train)(h))


SLOW_START = pytest.mark.xfail(
    reason="Plain descent is slow to start here, so the best trial's rate is lowered by 3, though "
    "a long run does best above it.",
    raises=AssertionError,
    strict=True,
)


@pytest.mark.parametrize(
    "optimizer",
    [
        *long_after(1, [optax.adamw, optax.contrib.muon, optax.lion]),
        pytest.param(optax.sgd, marks=[pytest.mark.long, SLOW_START]),
    ],
)
def test_the_rate_trains_far_better_than_its_distant_neighbours(optimizer):
    def last_loss(peak):
        schedule = optax.warmup_cosine_decay_schedule(0, peak, 20, 200)
        run = ns.train(Net(), X, LABELS, optimizer=optimizer(schedule), steps=200, **settings)
        return run.losses[-40:].mean()

    settings = {"loss": "cross_entropy", "batch_size": 32}
    found = ns.find_learning_rate(Net(), X, LABELS, optimizer=optimizer, **settings)
    assert last_loss(found.learning_rate) < min(0.25, last_loss(found.learning_rate / 30) / 2)
    assert (
        found.steps <= 345 and f"{found.learning_rate:.2g}" in str(found) and "best" in str(found)
    )


def test_a_loader_terms_and_a_scaled_loss_give_the_rate_of_arrays():
    def find(*given, **settings):
        return ns.find_learning_rate(*given, optimizer=optax.adam, **settings).learning_rate

    y = X @ np.arange(6.0)
    wanted = find(LINE, X, y)
    with compilations() as seen:
        assert find(LINE, iter([(X, y)])) == pytest.approx(wanted)
    assert not seen
    assert find(LINE[0], ns.Term(LINE[1], X, y)) == pytest.approx(wanted)
    assert find(
        LINE, X, y, loss=lambda f, y: np.float64(7) * ((f - y) ** 2).sum()
    ) == pytest.approx(wanted, rel=1e-3)


def test_what_cannot_be_searched_is_named():
    with pytest.raises(TypeError, match="must make one for a rate"):
        ns.find_learning_rate(LINE, X, LABELS, optimizer=optax.adam(1e-3))
    with pytest.raises(TypeError, match="needs an optax transformation"):
        ns.find_learning_rate(LINE, X, LABELS, optimizer=lambda rate: rate)
    with pytest.raises(ValueError, match="no step moves the outputs"):
        ns.find_learning_rate((np.zeros(6), lambda w, x: x @ w**2), X, LABELS, optimizer=optax.sgd)
    with pytest.raises(ValueError, match="batch_size=8, but the loader's is 96"):
        ns.find_learning_rate(LINE, [(X, LABELS)], optimizer=optax.sgd, batch_size=8)
    with pytest.warns(ns.TrainingWarning, match="no trial lowered the loss"):
        ns.find_learning_rate(LINE, X, LABELS, optimizer=optax.scale)
