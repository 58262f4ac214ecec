"""`forecast`, against optax on the linearised network and against real training."""

import jax
import jax.numpy as jnp
import models
import numpy as np
import optax
import pytest
from cases import long, long_after
from forecasts import KERNEL, TEST, X_TEST, Y_TEST, X, Y, far_from_lazy
from reference import descend, traced_jacobian
from sklearn.datasets import load_digits

import ntkspec as ns
from ntkspec.kernels import gram as keeping


@jax.jit(static_argnums=(0, 1))
def by_optax(steps, nesterov, rate, momentum, features, y, weights, test_features, y_test):
    """On a linear model, both losses at every step."""

    def loss(params):
        return weights @ (features @ params - y) ** 2 / 2

    def both(params):
        return loss(params), jnp.sum((test_features @ params - y_test) ** 2) / 2

    start, optimizer = jnp.zeros(features.shape[1]), optax.sgd(rate, momentum, nesterov)
    return descend(loss, start, optimizer, steps + 1, watch=both)[1]


def assert_follows(f, exact):
    for found, wanted in zip((f.losses, f.test_losses), np.array(exact)[:, f.steps], strict=True):
        assert (np.abs(found - wanted) <= 1e-3 * np.maximum(wanted, 1e-9 * f.losses[0])).all()
        assert (np.abs(found - wanted) <= f.errors).all()


def two_outputs(params, x):
    return jnp.tanh(x @ params["w"] + params["b"][None]) @ params["a"]


def random_network_problem(rng):
    """With 14 units there are fewer parameters than outputs, so the kernel is singular."""
    width, spread = rng.choice([14, 60]), 10 ** rng.uniform(-1, 0.7)
    params = {
        "w": rng.normal(0, spread, (3, width)),
        "b": rng.normal(size=width),
        "a": rng.normal(size=(width, 2)),
    }
    x = rng.normal(size=(80, 3))
    x[: rng.choice([0, 1, 20])] = x[30]
    y = np.sin(x @ rng.normal(size=(3, 2))) + rng.choice([0, 0.3]) * rng.normal(size=(80, 2))
    weights = rng.random(60) ** rng.choice([0, 4]) * (rng.random(60) > rng.choice([0, 0.2]))
    return params, x, y * 10.0 ** rng.integers(-6, 4), weights / weights.sum()


@pytest.mark.optimised
@pytest.mark.parametrize("seed", long_after(1, range(100)))
def test_all_three_rules_follow_the_linearised_network(seed):
    rng = np.random.default_rng(seed)
    params, x, y, weights = random_network_problem(rng)
    steps, share = int(rng.choice([300, 3000])), rng.choice([0.02, 0.5, 0.99])
    with jax.enable_x64(True):
        features = np.array(jax.jit(traced_jacobian, static_argnums=0)(two_outputs, params, x))
    own, w = features[:120], np.repeat(weights, 2)
    largest = np.linalg.eigvalsh((own.T * w) @ own)[-1]
    for momentum, nesterov in [
        (0.0, False),
        (rng.uniform(0.3, 0.99), False),
        (rng.uniform(0.3, 0.99), True),
    ]:
        limit = 2 * (1 + momentum) / (1 + 2 * momentum * nesterov) / largest
        rule = {"learning_rate": share * limit, "momentum": momentum, "nesterov": nesterov}
        with far_from_lazy():
            f = ns.forecast(
                (params, two_outputs),
                x[:60],
                y[:60],
                steps=steps,
                weights=weights,
                test=(x[60:], y[60:]),
                center=True,
                **rule,
            )
        arrays = own, y[:60].ravel(), w, features[120:] / 20**0.5, y[60:].ravel() / 20**0.5
        with jax.enable_x64(True):
            exact = np.array(by_optax(steps, nesterov, share * limit, momentum, *arrays))
        assert_follows(f, exact)
        assert f.max_learning_rate == pytest.approx(limit, rel=1e-4)
        assert exact[1, f.best_step] <= 1.002 * exact[1].min()


def kernel_descent(rate, momentum, nesterov, steps, y=Y, y_test=Y_TEST):
    values, vectors = np.linalg.eigh(KERNEL.gram(np.vstack([X, X_TEST])))
    features = vectors * np.sqrt(values)
    arrays = features[:61], y, np.full(61, 1 / 61), features[61:] / 23**0.5, y_test / 23**0.5
    with jax.enable_x64(True):
        return np.array(by_optax(steps, nesterov, rate, momentum, *arrays))


@pytest.mark.parametrize("kept", [True, False], ids=["kept", "recomputed"])
@pytest.mark.parametrize("kind", ["kernel", "function", "matrix"])
def test_any_kernel(kind, kept, monkeypatch):
    monkeypatch.setattr(keeping, "MOST_BYTES_KEPT", 2**31 * kept)
    kernel, x, x_test = {
        "kernel": (KERNEL, X, X_TEST),
        "function": (lambda a, b: KERNEL.gram(a, b), X, X_TEST),
        "matrix": (KERNEL.gram(X), None, KERNEL.gram(X_TEST, X)),
    }[kind]
    f = ns.forecast(
        kernel, x, Y, learning_rate=0.5, momentum=0.9, steps=3000, test=(x_test, Y_TEST)
    )
    assert_follows(f, kernel_descent(0.5, 0.9, False, 3000))
    assert not f.nonlinearity.any() and f.steps[[0, -1]].tolist() == [0, 3000]
    assert 0 < f.best_step < 3000 and f.best_step in f.steps and 80 < len(f.steps) < 120


def test_a_kernel_takes_columns_and_other_domains():
    both = {"test": (X_TEST, np.c_[Y_TEST, X_TEST[:, 1]]), "learning_rate": 0.5, "steps": 300}
    f = ns.forecast(KERNEL, X, np.c_[Y, X[:, 1]], **both)
    assert_follows(
        f,
        kernel_descent(0.5, 0.0, False, 300)
        + kernel_descent(0.5, 0.0, False, 300, X[:, 1], X_TEST[:, 1]),
    )
    assert f.predict([0, 5]).shape == (2, 23, 2)

    kernel = ns.FourierFeatures(ns.MLP(1), [1, 2, 5]).ntk
    v, y = np.linspace(0, 1, 9, endpoint=False), np.arange(9.0)
    f = ns.forecast(kernel, v, y, steps=1, learning_rate=0.1, test=(v[:4] + 0.03, y[:4]))
    np.testing.assert_allclose(f.predict(1), 0.1 * kernel.gram(v[:4] + 0.03, v) @ y / 9, rtol=1e-12)


def test_predict_gives_the_outputs_of_any_step():
    f = ns.forecast(KERNEL, X, Y, learning_rate=0.5, steps=500, **TEST)
    alpha, gram = np.zeros(61), KERNEL.gram(X)
    for _ in range(333):
        alpha += 0.5 * (Y - gram @ alpha) / 61
    np.testing.assert_allclose(f.predict(333), KERNEL.gram(X_TEST, X) @ alpha, rtol=0, atol=1e-4)
    assert np.mean((f.predict() - Y_TEST) ** 2) / 2 == pytest.approx(f.test_losses.min())
    with pytest.raises(ValueError, match="501 is above the limit of 500"):
        f.predict(501)


@pytest.mark.parametrize("center", [True, False])
@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_a_linear_model_is_forecast_as_train_trains_it(reduction, center):
    rng = np.random.default_rng(0)
    network, labels = ({"w": rng.normal(size=(3, 4))}, models.linear), rng.integers(4, size=84)
    shared = {
        "test": (X_TEST, labels[61:]),
        "weights": rng.random(61),
        "steps": 60,
        "center": center,
        "reduction": reduction,
    }
    f = ns.forecast(network, X, labels[:61], learning_rate=0.01, momentum=0.7, **shared)
    run = ns.train(network, X, labels[:61], optimizer=optax.sgd(0.01, 0.7), test_every=1, **shared)
    assert_follows(f, (run.losses, run.test_losses))
    np.testing.assert_allclose(f.predict(60), run.predict(X_TEST), rtol=0, atol=1e-9)
    assert f.nonlinearity.max() < 1e-12 and f.best_step == run.test_losses.argmin()


@pytest.mark.usefixtures("broadcasting")
@pytest.mark.parametrize(
    ("library", "kind"),
    [long(models.Linen, "conv"), (models.NNX, "mlp"), (models.Equinox, "mlp")],
)
def test_each_library_at_a_small_target(library, kind):
    case = library(kind)
    y = 1e-6 * np.eye(10)[models.LABELS]
    shared = {"steps": 40, "test": (case.x[4:], y[4:]), "center": True}
    f = ns.forecast(case.given, case.x[:4], y[:4], **shared)
    run = ns.train(
        case.given, case.x[:4], y[:4], optimizer=optax.sgd(f.learning_rate), test_every=1, **shared
    )
    np.testing.assert_allclose(f.losses, run.losses[f.steps], rtol=1e-3)
    np.testing.assert_allclose(f.test_losses, run.test_losses[f.steps], rtol=1e-3)


def test_it_goes_on_from_a_checkpoint():
    network, rate = (models.tanh_init, models.tanh_apply), 0.05
    x, y = X[:, :2], np.sin(2 * X[:, 0])
    first, whole = (
        ns.train(network, x, y, optimizer=optax.sgd(rate), steps=steps, center=False)
        for steps in (2000, 2300)
    )
    f = ns.forecast(
        (first.params, models.tanh_apply), x, y, learning_rate=rate, steps=300, center=False
    )
    assert f.losses[0] == pytest.approx(first.losses[-1]) and f.losses[-1] < 0.95 * f.losses[0]
    np.testing.assert_allclose(f.losses, whole.losses[2000 + f.steps], rtol=0.01)


def test_adam_is_frozen_at_its_state():
    adam, params = optax.adam(0.01, b2=0.99, eps=1e-3), {"w": jnp.array([0.1, -0.2, 0.3])}
    x, state = X * [1, 0.1, 10], adam.init(params)
    with pytest.raises(ValueError, match="take some real steps"):
        ns.forecast((params, models.linear), x, Y, steps=5, optimizer=adam, adam_state=state)
    squares = 0
    for _ in range(5):
        grads = {"w": x.T @ (x @ np.array(params["w"]) - Y) / 61}
        updates, state = adam.update(grads, state)
        params = optax.apply_updates(params, updates)
        squares = 0.99 * squares + 0.01 * grads["w"] ** 2
    settings = {"steps": 200, "optimizer": adam}
    f = ns.forecast((params, models.linear), x, Y, adam_state=state, **settings)

    w, mean, losses = np.array(params["w"], float), 0, []
    for _ in range(201):
        losses.append(np.mean((x @ w - Y) ** 2) / 2)
        mean = 0.9 * mean + 0.1 * x.T @ (x @ w - Y) / 61
        w -= 0.01 * mean / (np.sqrt(squares / (1 - 0.99**5)) + 1e-3)
    np.testing.assert_allclose(f.losses, np.array(losses)[f.steps], rtol=1e-3)
    assert "Rough" in repr(f) and f.nonlinearity.max() < 1e-9
    with pytest.raises(ValueError, match=r"the network trains, \[\(2,\)\]"):
        ns.forecast(({"w": np.ones(2)}, models.linear), x[:, :2], Y, adam_state=state, **settings)
    sgd = optax.sgd(1e-3)
    with pytest.raises(ValueError, match="for SGD, pass learning_rate"):
        ns.forecast(
            (params, models.linear), x, Y, steps=5, optimizer=sgd, adam_state=sgd.init(params)
        )


@pytest.mark.long
def test_a_real_network_stops_well_at_the_forecast_step():
    images, labels = load_digits(return_X_y=True)
    rng, x = np.random.default_rng(0), images / 16
    noisy = np.where(rng.random(200) < 0.4, rng.integers(10, size=200), labels[:200])
    shared = {"width": 256, "steps": 1000, "test": (x[200:500], labels[200:500])}
    with far_from_lazy():
        f = ns.forecast(ns.MLP(1, outputs=10), x[:200], noisy, **shared)
    optimizer = optax.sgd(f.learning_rate)
    run = ns.train(
        ns.MLP(1, outputs=10), x[:200], noisy, optimizer=optimizer, test_every=1, **shared
    )
    assert run.test_losses[f.best_step] < 1.05 * run.test_losses.min() < run.test_losses[-1]


def test_float32_states_its_rounding():
    settings = {"steps": 3000, "width": 64, "learning_rate": 0.2, "momentum": 0.9, **TEST}
    with far_from_lazy():
        single, double = (
            ns.forecast(ns.MLP(2, "tanh"), X, Y, dtype=dtype, **settings)
            for dtype in ("float32", "float64")
        )
    _, i, j = np.intersect1d(single.steps, double.steps, return_indices=True)
    gaps = np.abs(
        [single.losses[i] - double.losses[j], single.test_losses[i] - double.test_losses[j]]
    )
    assert (gaps <= single.errors[i] + double.errors[j]).all() and gaps.max() > 0


@pytest.mark.optimised
@pytest.mark.parametrize("seed", long_after(6, range(20)))
def test_the_stated_error_holds_long_before_the_products_run_out(seed):
    """With one held-out point and much momentum, two wrong curves often cross by chance."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(301, rng.choice([2, 5, 30])))
    gram = np.exp(-np.linalg.norm(x[:, None] - x, axis=2) * 10 ** rng.uniform(-1, 0.5))
    features, y = np.linalg.cholesky(gram), np.sin(x[:, 0])
    rate, nesterov = rng.choice([0.003, 0.1]) / np.linalg.eigvalsh(gram / 300)[-1], bool(seed % 2)
    rule = {"learning_rate": rate, "momentum": 0.99, "nesterov": nesterov, "steps": 3000}
    f = ns.forecast(gram[:300, :300], None, y[:300], test=(gram[300:, :300], y[300:]), **rule)
    arrays = features[:300], y[:300], np.full(300, 1 / 300), features[300:], y[300:]
    with jax.enable_x64(True):
        assert_follows(f, by_optax(3000, nesterov, rate, 0.99, *arrays))
    assert f.products < 150


@pytest.mark.parametrize("seed", range(4))
def test_the_best_step_is_found_among_the_swings_of_momentum(seed):
    y = X[:, 0] + 0.3 * np.random.default_rng(seed).normal(size=61)
    f = ns.forecast(KERNEL, X, y, momentum=0.99, steps=100_000, test=(X_TEST, X_TEST[:, 0]))
    _, exact = kernel_descent(f.learning_rate, 0.99, False, 3000, y, X_TEST[:, 0])
    assert f.best_step == exact.argmin() == f.steps[f.test_losses.argmin()]
