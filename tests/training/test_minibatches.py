import numpy as np
import optax
import pandas as pd
import pytest
from matplotlib.figure import Figure
from models import linear
from scipy import special

import ntkspec as ns

RNG = np.random.default_rng(0)
X, LABELS = RNG.normal(size=(23, 3)), RNG.integers(3, size=23)
Y = X @ [1, -2, 0.5]
ONE, FOUR = ({"w": np.ones(3)}, linear), ({"w": RNG.normal(size=(3, 4))}, linear)
SGD = {"optimizer": optax.sgd(0.1), "steps": 12}


@pytest.mark.parametrize("reduction", ["mean", "sum"])
@pytest.mark.parametrize("center", [False, True])
def test_steps_are_those_of_the_textbook(center, reduction):
    weights = RNG.random(23)
    settings = {"weights": weights, "center": center, "reduction": reduction, "seed": 4}
    run = ns.train(ONE, X, Y, batch_size=5, **settings, **SGD)
    rng, w, losses = np.random.default_rng(4), np.ones(3), []
    batches = [b for _ in range(3) for b in np.split(rng.permutation(23), range(5, 23, 5))]
    for step, b in enumerate(batches[:13]):
        shares = weights[b] / weights.mean() / (len(b) if reduction == "mean" else 1)
        residual = X[b] @ (w - center) - Y[b]
        losses.append(shares @ residual**2 / 2)
        w = w - 0.1 * (shares * residual) @ X[b] * (step < 12)
    np.testing.assert_allclose(run.losses, losses, rtol=1e-12)
    np.testing.assert_allclose(run.params["w"], w, rtol=1e-12)


@pytest.mark.parametrize(("size", "steps"), [(1, 23), (5, 5), (22, 2), (23, 1), (99, 1)])
def test_an_epoch_uses_every_point_once(size, steps):
    settings = {"optimizer": optax.sgd(0.5), "steps": steps, "reduction": "sum"}
    run = ns.train(
        ({"w": np.zeros(23)}, linear), np.eye(23), np.ones(23), batch_size=size, **settings
    )
    np.testing.assert_allclose(run.params["w"], 0.5)


def test_a_long_run_does_not_depend_on_its_chunks():
    settings = {"optimizer": optax.sgd(1e-4), "steps": 2500, "batch_size": 4}
    plain = ns.train(ONE, X, Y, **settings)
    checked = ns.train(ONE, X, Y, test=(X, Y), test_every=7, **settings)
    np.testing.assert_array_equal(plain.losses, checked.losses)
    assert (ns.train(ONE, X, Y, seed=1, **settings).losses != plain.losses).any()


@pytest.mark.parametrize("batch_size", [None, 5])
def test_held_out_losses_are_those_of_shorter_runs(batch_size):
    x, y = 2 * X[:7], Y[:7]
    run = ns.train(ONE, X, Y, batch_size=batch_size, test=(x, y), test_every=5, **SGD)
    assert run.test_steps.tolist() == [0, 5, 10, 12] and "held-out" in repr(run)
    for step, loss in zip(run.test_steps, run.test_losses, strict=True):
        shorter = ns.train(ONE, X, Y, batch_size=batch_size, **{**SGD, "steps": step})
        assert loss == pytest.approx(np.mean((shorter.predict(x) - y) ** 2) / 2)
    assert shorter.test_steps.size == shorter.test_losses.size == 0
    line = ns.plot.run(run, ax=Figure().subplots()).lines[1]
    np.testing.assert_array_equal(line.get_xydata().T, [run.test_steps, run.test_losses])
    assert ns.train(ONE, X, Y, test=(x[:0], y[:0]), **SGD).test_steps.size == 0


@pytest.mark.parametrize("batch_size", [None, 2])
def test_the_stopping_rule_uses_all_the_points(batch_size):
    settings = {"optimizer": optax.sgd(0.02), "steps": 9999, "tolerance": 0.1, "test_every": 8}
    run = ns.train(ONE, X, Y, batch_size=batch_size, test=(X, Y), center=True, **settings)
    assert run.converged and run.test_steps[-1] == run.steps and (np.diff(run.test_steps) > 0).all()
    assert run.test_losses[-1] <= 0.01 * run.test_losses[0] < run.test_losses[-2]


@pytest.mark.parametrize(("rate", "steps"), [(9.0, 9999), (3.0, 8)])
def test_divergence_is_seen(rate, steps):
    with pytest.warns(ns.TrainingWarning, match="diverged"):
        run = ns.train(ONE, X, Y, batch_size=3, optimizer=optax.sgd(rate), steps=steps)
    assert run.diverged and run.steps < 100
    has_run_away = run.losses > 1e12 * max(run.losses[0], 1)
    assert has_run_away.tolist() == [False] * run.steps + [steps > 8]


def test_noisy_batches_are_no_divergence():
    y = np.where(np.arange(23) == np.random.default_rng(0).permutation(23)[0], 1e-6, Y)
    run = ns.train(ONE, X, y, batch_size=1, optimizer=optax.sgd(1e-6), steps=40, center=True)
    assert run.status == "step_cap" and run.losses[-1] > 1e6 * run.losses[0]


def test_a_batch_that_interacts_is_centred_on_itself():
    network = ({"w": np.ones(3)}, lambda p, x: linear(p, x) - linear(p, x).mean())
    run = ns.train(
        network, X, np.ones(23), batch_size=5, optimizer=optax.sgd(0.0), steps=6, center=True
    )
    np.testing.assert_allclose(run.losses, 0.5)


@pytest.mark.parametrize("loss", ["squared", "cross_entropy"])
def test_labels_in_any_spelling(loss):
    one_hot = np.eye(4)[LABELS]  # The last class does not occur.
    spellings = [
        LABELS[:, None],
        LABELS.astype(np.float32),
        one_hot,
        one_hot > 0,
        pd.Series(LABELS),
    ]
    run = ns.train(FOUR, X, LABELS, loss=loss, center=False, **SGD)
    for y in spellings:
        again = ns.train(FOUR, pd.DataFrame(X), y, loss=loss, center=False, **SGD)
        np.testing.assert_array_equal(again.losses, run.losses)
    f = run.predict(X)
    by_point = (f - one_hot) ** 2 / 2 if loss == "squared" else -one_hot * special.log_softmax(f, 1)
    assert run.losses[-1] == pytest.approx(by_point.sum(axis=1).mean())


def test_several_outputs_follow_their_kernel():
    net, y = ns.MLP(1, "erf", outputs=3), 1e-6 * np.eye(3)[LABELS]
    s = ns.sample_spectrum(net, X, width=16)
    run = ns.train(net, X, y, width=16, probes=y[None], **SGD)
    np.testing.assert_allclose(run.losses, ns.predict_loss(s, y, 0.1, range(13)), rtol=1e-5)
    assert run.projections[0] == pytest.approx(1e-12) and run.nonlinearity < 1e-5
    assert ns.train(net, X, 1e6 * y, width=16, **SGD).nonlinearity > 1e-3


def test_nonlinearity_of_a_square():
    run = ns.train((np.ones(1), lambda w, x: x * w**2), [1.0], [4.0], center=False, **SGD)
    step = run.params[0] - 1
    assert run.nonlinearity == pytest.approx(step**2 / (2 * step + step**2))


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"y": LABELS + 2}, ValueError, "from 2 to 4.*y - 1"),
        ({"y": LABELS - 1}, ValueError, "from -1 to 1.*0 to 3"),
        ({"y": np.eye(3)[LABELS]}, ValueError, r"\(23, 3\).*\(23, 4\)"),
        ({"y": np.ones((23, 4)), "loss": "cross_entropy"}, ValueError, "row 0.*probabilities"),
        ({"test": (X[:, :2], LABELS)}, ValueError, r"held-out x.*\(2,\).*\(3,\)"),
        ({"test": (X, LABELS[:5])}, ValueError, r"held-out y.*\(5,\)"),
        ({"test": X}, TypeError, "pair"),
        ({"batch_size": 0}, ValueError, "at least 1"),
        ({"batch_size": 4, "engine": "blocked"}, ValueError, "full batch"),
        ({"batch_size": 4, "probes": np.ones((1, 23, 4))}, ValueError, "drop batch_size"),
        ({"x": {"a": np.where(X > 1, np.nan, X)}}, ValueError, r"x\['a'\] holds NaN.*row 2"),
        ({"network": (np.ones(3), lambda w, x: (x, x))}, TypeError, "a tuple"),
        ({"network": (np.ones(3), lambda w, x: w)}, ValueError, "jax.vmap"),
        ({"trainable": "w"}, TypeError, "lambda path, leaf"),
    ],
)
def test_mistakes_are_named(changes, error, message):
    with pytest.raises(error, match=message):
        ns.train(**{"network": FOUR, "x": X, "y": LABELS, **SGD, **changes})
