"""The user's loss in JAX, loaders and samples, against Gauss–Newton matrices and plain loops."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from cases import long, long_after
from reference import assert_close

import ntkspec as ns
from ntkspec.objective import sampling
from ntkspec.training.plan import epochs

RNG = np.random.default_rng(0)
X, Y, LABELS = RNG.normal(size=(22, 4)), RNG.normal(size=(22, 3)), RNG.integers(3, size=22)
START = [RNG.normal(size=(4, 5)), RNG.normal(size=(5, 3))]


def apply(params, x):
    return jnp.tanh(x @ params[0]) @ params[1]


def by_point(logits, labels):
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels)


def masked(outputs, y):
    return jnp.sum(y["mask"] * (outputs - y["values"]) ** 2) / y["mask"].sum()


MODEL = START, apply
LOSSES = {
    "by point": (by_point, LABELS),
    "mean": (lambda f, y: by_point(f, y).mean(), LABELS),
    "sum": (lambda f, y: by_point(f, y).sum(), LABELS),
    "by entry": (optax.huber_loss, Y),
    "masked": (masked, {"values": Y, "mask": Y > -0.5}),
    "between points": (lambda f, y: by_point(f @ y.T, jnp.arange(len(y))), Y),
    "spread": (lambda f, y: jnp.var(f - y, axis=0).sum(), Y),
}


def rows(tree, chosen):
    return jax.tree.map(lambda a: a[chosen], tree)


def exact(loss, x, y, model=MODEL):
    """The top eigenvalue and the trace."""
    with jax.enable_x64(True):
        flat, unravel = jax.flatten_util.ravel_pytree(model[0])
        outputs = model[1](unravel(flat), x)
        jacobian = jax.jacfwd(lambda p: model[1](unravel(p), x).ravel())(flat)
        hessian = jax.hessian(lambda f: loss(f.reshape(outputs.shape), y).mean())(outputs.ravel())
        matrix = np.array(jacobian.T @ hessian @ jacobian)
    return np.linalg.eigvalsh(matrix)[-1], np.trace(matrix)


@pytest.mark.parametrize("name", long_after(5, LOSSES))
def test_curvature_is_in_the_losss_own_units(name):
    loss, y = LOSSES[name]
    found, (top, trace) = ns.curvature(MODEL, X, y, loss=loss), exact(loss, X, y)
    assert found.trace == pytest.approx(trace, rel=1e-10)
    assert top * (1 - 1e-5) < found.top <= top * (1 + 1e-12) <= found.top + found.top_error + 1e-9


@pytest.mark.parametrize("batch_size", [long(None), 8])
@pytest.mark.parametrize("name", LOSSES)
def test_train_takes_the_steps_of_a_plain_loop(name, batch_size):
    (loss, y), sgd = LOSSES[name], optax.sgd(0.01)
    if name == "between points" and batch_size:
        batch_size = 11  # In a short batch, the points that fill it up would be its contrasts too.
    run = ns.train(
        MODEL, X, y, loss=loss, optimizer=sgd, steps=5, batch_size=batch_size, test=(2 * X, y)
    )
    batches = itertools.repeat(np.arange(22))
    if batch_size:
        (network,) = run.trajectory.networks
        orders = (epoch.ravel()[:22] for epoch in epochs(network, batch_size, 0))
        batches = (
            b for order in orders for b in np.split(order, range(batch_size, 22, batch_size))
        )
    with jax.enable_x64(True):
        slope = jax.jit(jax.value_and_grad(lambda p, x, y: loss(apply(p, x), y).mean()))
        params, losses = START, []
        for batch in itertools.islice(batches, 5):
            value, gradient = slope(params, X[batch], rows(y, batch))
            params, losses = optax.tree.add_scale(params, -0.01, gradient), [*losses, value]
        assert_close(run.losses[:-1], losses)
        assert_close(run.test_losses[-1], slope(params, 2 * X, y)[0])


def test_a_name_is_one_such_function():
    def squared(outputs, y):
        return optax.l2_loss(outputs, y).sum(axis=1)

    weights = RNG.random(22)
    for name, function, y in (("squared", squared, Y), ("cross_entropy", by_point, LABELS)):
        named, own = (ns.curvature(MODEL, X, y, loss=a, weights=weights) for a in (name, function))
        assert own.learning_rate(4) == pytest.approx(named.learning_rate(4), rel=1e-10)
        watches = [ns.KernelMonitor(MODEL, X, y, loss=each) for each in (name, function)]
        for watch in watches:
            watch.record(0, START)
        assert watches[0].latest() == pytest.approx(watches[1].latest(), rel=1e-10)


def test_a_sums_rates_are_those_of_the_mean_over_the_batch():
    mean, summed = (
        ns.curvature(MODEL, X, LABELS, loss=LOSSES[name][0], batch_size=8)
        for name in ("mean", "sum")
    )
    assert summed.top == pytest.approx(8 * mean.top)
    for size in (None, 2, 22):
        assert summed.learning_rate(size) == pytest.approx(mean.learning_rate(size) / (size or 8))


def test_many_outputs_have_a_trace_within_its_error():
    model = RNG.normal(size=(4, 600)), lambda w, x: x @ w
    p = jax.nn.softmax(X @ model[0])
    trace = np.mean((X**2).sum(axis=1) * (1 - np.sum(p**2, axis=1)))
    found = ns.curvature(model, X, LABELS, loss=by_point)
    assert abs(found.trace - trace) < 3 * found.trace_error < 0.15 * trace


@pytest.mark.parametrize(
    ("loss", "error", "cause"),
    [
        (lambda f, y: abs(f - y), ValueError, "no curvature"),
        (lambda f, y: (jnp.tanh(f) - y) ** 2, ValueError, "not convex"),
        (lambda f, y: (f - y, 1), TypeError, "gave a tuple"),
        (lambda f, y: np.square(f - y), TypeError, "the network's framework"),
        ("hinge", ValueError, "or pass a function"),
    ],
)
def test_a_loss_that_gives_no_rate_says_what_it_lacks(loss, error, cause):
    with pytest.raises(error, match=cause):
        ns.curvature(MODEL, X, Y, loss=loss)


def test_weights_need_a_loss_for_each_point():
    with pytest.raises(ValueError, match="weights needs a loss for each point"):
        ns.curvature(MODEL, X, LABELS, loss=LOSSES["mean"][0], weights=np.ones(22))
    with pytest.raises(ValueError, match="has 5 rows, and there are 22"):
        ns.curvature(MODEL, X, LABELS[:5], loss=by_point)


def test_a_later_record_without_curvature_does_not_end_the_run():
    watch = ns.KernelMonitor(MODEL, X, Y, loss=optax.huber_loss)
    watch.record(0, START)
    with pytest.warns(ns.TrainingWarning, match="step 1 has no top"):
        watch.record(1, [START[0], 1e6 * START[1]])
    assert np.isnan(watch.top).tolist() == [False, True] and watch.drift[1] > 1


BATCHES = [(X[i : i + 8], LABELS[i : i + 8]) for i in (0, 8, 16)]


@pytest.mark.parametrize(
    "make",
    [
        lambda: BATCHES,
        lambda: map(list, BATCHES),
        lambda: ({"image": x, "label": y.astype(np.uint8)} for x, y in BATCHES),
        lambda: [(x.tolist(), y.tolist()) for x, y in BATCHES],
    ],
)
def test_a_loader_gives_what_its_arrays_do(make):
    found = ns.curvature(MODEL, make(), loss=by_point)
    wanted = ns.curvature(MODEL, X, LABELS, loss=by_point)
    assert found.learning_rate() == pytest.approx(wanted.learning_rate(8), rel=1e-10)


@pytest.mark.long
def test_a_loader_that_never_ends_is_read_for_a_while():
    count = itertools.count()
    endless = (BATCHES[0] for _ in count)
    found = ns.curvature(MODEL, endless, loss=by_point, max_points=64)
    assert next(count) <= 64 and found.n == 64
    assert abs(found.top - exact(by_point, *BATCHES[0])[0]) < found.top_error


def test_batches_may_differ_in_the_shapes_of_their_rows():
    model = np.ones(1), lambda w, x: w * x.sum(axis=1)
    found = ns.curvature(model, [(X[:6], Y[:6, 0]), (X[6:8, :2], Y[6:8, 0])])
    squares = np.append(X[:6].sum(axis=1), X[6:8, :2].sum(axis=1)) ** 2
    assert (found.top, found.trace) == pytest.approx([squares.mean()] * 2)


@pytest.mark.parametrize("name", [long("between points"), "spread"])
def test_a_loss_between_points_is_taken_batch_by_batch(name):
    loss, _ = LOSSES[name]
    batches = [(X[:11], Y[:11]), (X[11:], Y[11:])]
    trace = np.mean([exact(loss, *batch)[1] for batch in batches])
    assert ns.curvature(MODEL, batches, loss=loss).trace == pytest.approx(trace)


@pytest.mark.parametrize(
    ("loader", "error", "cause"),
    [
        ([], ValueError, "no batch"),
        ([X, X], TypeError, "y is missing"),
        ([{"image": X, "class": LABELS}], TypeError, "a dict with its targets under"),
        ([(X, LABELS[:3])], ValueError, "batch 1 has 22 inputs and 3 targets"),
        ([BATCHES[0], (X * np.nan, LABELS)], ValueError, "x of batch 2 holds NaN"),
    ],
)
def test_a_bad_loader_is_refused(loader, error, cause):
    with pytest.raises(error, match=cause):
        ns.curvature(MODEL, loader, loss=by_point)


@pytest.mark.parametrize("kind", ["five rows of −999", "a lognormal column"])
def test_a_sample_does_not_miss_rare_large_rows(kind):
    for seed in range(3):
        x = np.random.default_rng(seed).normal(size=(20_000, 8))
        if kind == "a lognormal column":
            x[:, 0] = np.exp(2 * x[:, 0])
        else:
            x[:5, 0] = -999
        found = ns.curvature((np.zeros(8), lambda w, x: x @ w), x, np.zeros(len(x)), seed=seed)
        top = np.linalg.eigvalsh(x.T @ x / len(x))[-1]
        assert abs(found.top - top) < 3 * found.top_error < 0.25 * top


def test_the_error_covers_a_cluster_of_eigenvalues():
    values = np.append([214.5, 210.9, 202.8], np.linspace(1, 150, 197))
    model = np.zeros(200), lambda w, x: x @ w
    for seed in range(20):
        found = ns.curvature(model, np.diag(np.sqrt(200 * values)), np.zeros(200), seed=seed)
        assert found.top <= 214.5 + 1e-9 <= found.top + found.top_error < 225


@pytest.mark.parametrize(
    "data", [(X, LABELS), (BATCHES,), (np.tile(X, (40, 1)), np.tile(LABELS, 40))]
)
def test_a_loaded_monitor_goes_on(data, tmp_path):
    code = {"loss": by_point, "learning_rate": optax.linear_schedule(1, 0, 4)}
    watch, path = ns.KernelMonitor(MODEL, *data, momentum=0.5, **code), tmp_path / "watch.npz"
    watch.record(0, START)
    ns.save(watch, path)
    loaded = ns.load(path, network=MODEL, **code)
    for each in (watch, loaded):
        each.record(1, [2 * START[0], START[1]])
    assert loaded.latest() == pytest.approx(watch.latest(), rel=1e-12) and len(loaded.steps) == 2
    with pytest.raises(ValueError, match="network=, loss=, learning_rate="):
        ns.load(path, network=MODEL)
    with pytest.raises(ValueError, match=r"ns.load\(path, network="):
        ns.load(path).record(1, START)


def test_points_with_very_many_outputs_are_sampled_sparingly(monkeypatch):
    monkeypatch.setattr(sampling, "MOST_ROWS", 15)
    found, (_, trace) = ns.curvature(MODEL, BATCHES, loss=by_point), exact(by_point, X, LABELS)
    assert found.n == 5 and abs(found.trace - trace) < 3 * found.trace_error
