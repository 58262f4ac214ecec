"""Losses of several terms, against the loop and the Jacobians that a user would write."""

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import models
import numpy as np
import optax
import pytest
from cases import long_after
from equations import LINE, PARAMS, POISSON, u
from matplotlib.figure import Figure
from reference import descend, jacobians_product, term_losses

import ntkspec as ns

RNG = np.random.default_rng(0)
INSIDE, EDGE, NEW = RNG.normal(size=(30, 6)), RNG.normal(size=(4, 6)), RNG.normal(size=(9, 6))
START = {"w": RNG.normal(size=(6, 2)), "b": RNG.normal(size=2)}
SGD = {"optimizer": optax.sgd(0.003), "steps": 12}


def both(p, x):
    return x @ p["w"] + p["b"][None]


def gap(p, x):
    return both(p, x) @ np.array([1.0, -2.0])


LINEAR = {
    "inside": ns.Term(both, INSIDE, RNG.normal(size=(30, 2)), weight=RNG.uniform(0, 3, 30)),
    "edge": ns.Term(gap, EDGE, 0.5, weight=10.0),
}
HELD_OUT = {"new": ns.Term(gap, NEW, NEW[:, 0], weight=2.0)}


def own_loop(params, terms, optimizer, steps):
    """The terms' losses at every step, and the parameters at every step."""

    def watch(params):
        return term_losses(params, terms), params

    with jax.enable_x64(True):
        _, found = descend(lambda p: watch(p)[0].sum(), params, optimizer, steps + 1, watch)
    return jax.tree.map(np.asarray, found)


def transposed(p, x):
    return u({**p, "second": p["second"].T}, x)


@pytest.mark.parametrize(("momentum", "nesterov"), [(None, False), (0.8, False), (0.6, True)])
def test_a_forecast_is_the_users_own_loop_which_diverges_just_above_its_limit(momentum, nesterov):
    rule = {"momentum": momentum, "nesterov": nesterov}
    f = ns.forecast(START, LINEAR, steps=400, test=HELD_OUT, **rule)
    losses, path = own_loop(START, LINEAR, optax.sgd(f.learning_rate, **rule), 400)
    np.testing.assert_allclose(f.losses, losses.sum(axis=1)[f.steps], rtol=1e-9)
    assert list(f.term_losses) == ["inside", "edge"]
    np.testing.assert_allclose(list(f.term_losses.values()), losses[f.steps].T, rtol=1e-9)
    outputs = (NEW @ path["w"] + path["b"][:, None]) @ [1, -2]
    held_out = np.mean((outputs - NEW[:, 0]) ** 2, axis=1)
    np.testing.assert_allclose(f.test_losses, held_out[f.steps], rtol=1e-9)
    np.testing.assert_allclose(f.predict(7)["new"], outputs[7], rtol=1e-9)
    assert held_out[f.best_step] == pytest.approx(held_out.min(), rel=1e-9)
    below, above = (
        own_loop(START, LINEAR, optax.sgd(share * f.max_learning_rate, **rule), 2000)[0].sum(axis=1)
        for share in (0.995, 1.005)
    )
    assert below[-1] < below[0] and not above[-1] < 1e3 * above[0]


def test_each_terms_forecast_has_its_digits_before_the_products_run_out():
    x = RNG.normal(size=(400, 300)) / np.arange(1, 301)
    terms = {
        "large": ns.Term(models.linear, x[9:], 1),
        "small": ns.Term(models.linear, x[:9], 0.01),
    }
    f = ns.forecast({"w": np.zeros(300)}, terms, steps=300)
    losses, _ = own_loop({"w": np.zeros(300)}, terms, optax.sgd(f.learning_rate), 300)
    np.testing.assert_allclose(list(f.term_losses.values()), losses[f.steps].T, rtol=1e-3)
    assert f.products < 100


def test_a_run_is_the_users_own_loop():
    optimizer, test = optax.adam(0.01), {"u": ns.Term(u, LINE[:5], 1.0)}
    run = ns.train(PARAMS, POISSON, optimizer=optimizer, steps=20, test=test, test_every=20)
    losses, path = own_loop(PARAMS, POISSON, optimizer, 20)
    np.testing.assert_allclose(list(run.term_losses.values()), losses.T, rtol=1e-10)
    np.testing.assert_allclose(run.losses, losses.sum(axis=1), rtol=1e-10)
    np.testing.assert_allclose(run.params["second"], path["second"][-1], rtol=1e-10)
    outputs = run.predict(LINE[:5], term="edge")
    assert run.test_losses[-1] == pytest.approx(np.mean((outputs - 1) ** 2) / 2)
    assert not run.centered and 0 < run.nonlinearity < 1 and run.kernel_drift > 0
    with pytest.raises(ValueError, match="one of the run's terms.*interior"):
        run.predict(LINE)


def test_each_term_has_its_own_batches():
    """The first term's 30 points go eight at a time, and the other's four all at once."""
    run = ns.train(START, LINEAR, batch_size=8, seed=3, **SGD)
    rng, inside, params = np.random.default_rng(3), LINEAR["inside"], START
    batches = [b for _ in range(4) for b in np.split(rng.permutation(30), [8, 16, 24])]
    for step, b in enumerate(batches[:6]):
        own = {**LINEAR, "inside": ns.Term(both, INSIDE[b], inside.y[b], weight=inside.weight[b])}
        losses, path = own_loop(params, own, SGD["optimizer"], 1)
        found = [each[step] for each in run.term_losses.values()]
        np.testing.assert_allclose(found, losses[0], rtol=1e-12)
        params = jax.tree.map(lambda leaf: leaf[1], path)


def test_terms_on_minibatches_stop_by_their_whole_loss():
    terms = [ns.Term(gap, x, gap(START, x) + 1) for x in (INSIDE, NEW)]
    run = ns.train(START, terms, optimizer=optax.sgd(0.02), steps=999, batch_size=2, tolerance=1e-3)
    residuals = [np.mean((run.predict(t.x, term=i) - t.y) ** 2) for i, t in enumerate(terms)]
    assert run.converged and sum(residuals) <= 1e-6 * sum(np.mean(t.y**2) for t in terms)


@pytest.mark.parametrize(
    "terms",
    [
        POISSON,
        {"a": ns.Term(u, LINE), "b": ns.Term(u, 2 * LINE[:3], weight=5)},
        {
            "a": ns.Term(u, LINE),
            "b": ns.Term(lambda p, x: u({**p, "second": -p["second"]}, x), LINE),
        },
        {"a": ns.Term(u, LINE), "b": ns.Term(lambda p, x: jnp.sin(u(p, x)), LINE[:3])},
        {"a": ns.Term(u, LINE), "b": ns.Term(transposed, LINE[:3])},
        {
            "a": ns.Term(u, LINE),
            "b": ns.Term(lambda p, x: u({**p, "shift": 0 * p["first"]}, x), LINE),
        },
        {"a": ns.Term(u, LINE), "b": ns.Term(lambda p, x: u(p, x) - u(p, x).mean(), LINE[:4])},
        {
            "a": ns.Term(u, LINE, weight=0),
            "one point": ns.Term(u, LINE[-1:]),
            "unreached": ns.Term(lambda p, x: x, LINE),
        },
    ],
    ids=[
        "residual",
        "alike",
        "negated",
        "composed",
        "transposed",
        "without a bias",
        "interacting",
        "degenerate",
    ],
)
def test_a_spectrum_is_that_of_the_weighted_jacobians(terms):
    def residuals(p):
        return jnp.hstack(
            [np.sqrt(t.weight / len(t.x)) * t.function(p, t.x).ravel() for t in terms.values()]
        )

    with jax.enable_x64(True):
        exact = jacobians_product(PARAMS, lambda p: residuals(p)[:, None])[:, 0, :, 0]
    s = ns.sample_spectrum(PARAMS, terms)
    found = (s.eigenvectors * s.estimates) @ s.eigenvectors.T
    np.testing.assert_allclose(found, exact, rtol=0, atol=1e-12 * exact.max())


def test_a_spectrum_predicts_in_the_losss_own_units():
    s, f = ns.sample_spectrum(START, LINEAR), ns.forecast(START, LINEAR, steps=50)
    assert ns.max_learning_rate(s) == pytest.approx(f.max_learning_rate, rel=1e-6)
    left = {name: t.y - t.function(START, t.x) for name, t in LINEAR.items()}
    with pytest.warns(ns.SpectrumWarning, match="null space"):
        losses = ns.predict_loss(s, left, f.learning_rate, f.steps)
    np.testing.assert_allclose(losses, f.losses, rtol=1e-9)
    for call in (
        lambda: ns.max_learning_rate(s, reduction="sum"),
        lambda: ns.learning_curve(s, left, [5]),
        lambda: ns.generalization_bound(s, left),
        lambda: s.alignment({"edge": left["edge"]}),
    ):
        with pytest.raises(ValueError, match="terms"):
            call()


def modules(library):
    """A module, and the function that applies it to a batch."""
    if library == "Equinox":
        return eqx.nn.MLP(6, 2, 5, 1, key=jax.random.key(0)), lambda m, x: jax.vmap(m)(x)
    if library == "NNX":
        nnx = models.import_nnx()
        norm = nnx.BatchNorm(2, use_running_average=True, rngs=nnx.Rngs(0))
        return nnx.Sequential(nnx.Linear(6, 2, rngs=nnx.Rngs(0)), norm), lambda m, x: m(x)
    module = nn.Sequential([nn.Dense(2), nn.BatchNorm(use_running_average=True)])
    return module.init(jax.random.key(0), INSIDE), module.apply


@pytest.mark.usefixtures("broadcasting")
@pytest.mark.parametrize("library", long_after(1, ["Equinox", "NNX", "Linen"]))
def test_params_are_what_the_user_passed(library, tmp_path):
    """Two halves of the points, each with half of the weight, are the points as one term."""
    params, apply = modules(library)
    halves = {
        f"${i}_<": ns.Term(apply, x, [1, 2], weight=0.5) for i, x in enumerate(np.split(INSIDE, 2))
    }
    run = ns.train(params, halves, **SGD)
    whole = ns.train((params, apply), INSIDE, np.tile([1, 2], (30, 1)), center=False, **SGD)
    np.testing.assert_allclose(run.losses, whole.losses, rtol=1e-12)
    assert type(run.params) is type(params) and "$0_<" in repr(run)

    ns.save(run, tmp_path / "run.npz")
    back = ns.load(tmp_path / "run.npz", network=(params, dict(reversed(halves.items()))))
    np.testing.assert_array_equal(back.predict(NEW, "$1_<"), run.predict(NEW, "$1_<"))
    np.testing.assert_equal(back.term_losses, run.term_losses)
    assert repr(ns.load(tmp_path / "run.npz")) == repr(run)
    with pytest.raises(ValueError, match=r"network=\(params, terms\)"):
        ns.load(tmp_path / "run.npz", network=(params, apply))
    ax = ns.plot.run(run, ax=Figure().subplots())
    assert ax.lines[1].get_label() == r"\$0_<" and "&lt;" in run._repr_html_()


def test_forecasts_and_spectra_of_terms_come_back(tmp_path):
    f, s = ns.forecast(START, LINEAR, steps=99, test=HELD_OUT), ns.sample_spectrum(START, LINEAR)
    for name, result in {"f": f, "s": s}.items():
        ns.save(result, tmp_path / name)
        assert repr(ns.load(tmp_path / name)) == repr(result)
    other, wanted = ns.load(tmp_path / "f").at(1e-3, 0.5), f.at(1e-3, 0.5)
    np.testing.assert_equal(other.term_losses, wanted.term_losses)
    np.testing.assert_equal(other.predict(), wanted.predict())
    ones = {"inside": 1, "edge": 1}
    np.testing.assert_allclose(
        ns.load(tmp_path / "s").alignment(ones), s.alignment(ones), rtol=1e-9
    )
    assert len(ns.plot.forecast(f, ax=Figure().subplots()).lines) == 5


def test_terms_run_in_the_precision_that_they_all_have(cpus):
    def narrow(p, x):
        return jax.lax.scan(
            lambda c, _: (c + gap(p, x), None), jnp.zeros(len(x), "float32"), length=1
        )[0]

    run = ns.train(START, {**LINEAR, "edge": ns.Term(narrow, EDGE, 0.5, weight=10)}, **SGD)
    assert run.params["w"].dtype == np.float32
    split = ns.train(START, LINEAR, devices=cpus[:2], **SGD)
    np.testing.assert_allclose(run.losses, split.losses, rtol=1e-5)


def with_edge(*arguments, **weight):
    return {"x": {**LINEAR, "edge": ns.Term(*arguments, **weight)}}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (with_edge(gap, EDGE[:0]), "term 'edge'.*an input per row"),
        (with_edge(gap, EDGE * [[1], [np.nan], [1], [1]]), "term 'edge'.*row 1"),
        (with_edge(gap, EDGE, np.ones(5)), r"term 'edge': y has shape \(5,\).*\(4,\)"),
        (with_edge(both, EDGE, np.zeros(4)), r"term 'edge': y has shape \(4,\).*\(4, 2\)"),
        (with_edge(gap, EDGE, weight=-1), "term 'edge': weight=-1"),
        (with_edge(gap, EDGE, weight=[1, 1, -1, 1]), "term 'edge'.*negative in row 2"),
        (with_edge(lambda p, x: jnp.sum(x @ p["w"]), EDGE), "term 'edge'.*jax.vmap"),
        (with_edge(lambda p, x: p["w"].T @ x, EDGE), "(?s)term 'edge'.*jax.vmap"),
        (with_edge(jax.grad(lambda p, x: x @ p["w"][:, 0], 1), EDGE), "(?s)term 'edge'.*jax.vmap"),
        ({"network": (START, both)}, "the parameters alone"),
        ({"network": ns.MLP(1).ntk}, "the parameters alone"),
        ({"x": {**LINEAR, "edge": (gap, EDGE)}}, "term 'edge' is a tuple"),
        ({"x": ns.Term(gap, EDGE, weight=0)}, "every term has the weight 0"),
        ({"x": {}}, "neither points nor terms"),
        ({"network": (START, both), "x": INSIDE}, "y is missing"),
        ({"y": np.zeros(30)}, "y does not apply"),
        ({"weights": np.ones(34)}, "weights does not apply"),
        ({"center": True}, "center does not apply"),
        ({"reduction": "sum"}, "reduction does not apply"),
        ({"loss": "cross_entropy"}, "loss"),
        ({"width": 8}, "width does not apply"),
        ({"test": (NEW, NEW[:, 0])}, "test must be a dict of terms"),
        ({"test": {"new": ns.Term(gap, NEW, np.ones(3))}}, "held-out term 'new'"),
        ({"network": nn.Dense(2)}, "Dense is an architecture"),
    ],
)
def test_mistakes_name_the_term_or_the_argument(changes, message):
    for call, settings in [(ns.train, SGD), (ns.forecast, {"steps": 5})]:
        with pytest.raises((TypeError, ValueError), match=message):
            call(**{"network": START, "x": LINEAR, **settings, **changes})


def test_a_functions_own_error_keeps_its_type():
    with pytest.raises(KeyError, match="(?s)typo.*term 'edge'"):
        ns.train(START, **with_edge(lambda p, x: p["typo"], EDGE), **SGD)


def test_a_term_that_is_not_finite_is_named():
    terms = with_edge(lambda p, x: p["b"][0] / x, [1.0, 0.0])
    for call, settings in [(ns.sample_spectrum, {}), (ns.forecast, {"steps": 5})]:
        with pytest.raises(ValueError, match="row 1, the outputs of term 'edge'"):
            call(START, **terms, **settings)
    with pytest.warns(ns.TrainingWarning, match="the outputs of term 'edge'"):
        ns.train(START, **terms, **SGD)
    with pytest.raises(ValueError, match="where a gradient is not"):
        ns.sample_spectrum(np.ones(1), ns.Term(lambda w, x: jnp.sqrt(w * x), [1.0, 0.0]))


def test_a_target_that_is_zero_but_for_rounding():
    exact, rounded = (
        ns.train(START, ns.Term(gap, EDGE, y), dtype="float32", **SGD) for y in (0, np.sin(np.pi))
    )
    np.testing.assert_array_equal(rounded.losses, exact.losses)
    with pytest.raises(ValueError, match="size 1e-16.*scale it"):
        zeros = jax.tree.map(np.zeros_like, START)
        ns.train(zeros, ns.Term(gap, EDGE, np.sin(np.pi)), dtype="float32", **SGD)


def test_a_broadcast_target_does_not_count_the_points():
    term = ns.Term(lambda w, x: w * jnp.stack(x, axis=1), (NEW[:, 0], NEW[:, 1]), [1.0, 2.0])
    assert ns.train(np.zeros(2), term, **SGD).losses[0] == pytest.approx(2.5)


def test_what_only_train_takes_is_refused_too():
    for changes, message in [
        ({"probes": np.ones((1, 30, 2))}, "probes does not apply"),
        ({"engine": "blocked"}, "TwoLayerReLU only"),
        ({"x": ns.Term(gap, EDGE), "tolerance": 0.1}, "all 0: pass target_loss"),
    ]:
        with pytest.raises(ValueError, match=message):
            ns.train(**{"network": START, "x": LINEAR, **SGD, **changes})
