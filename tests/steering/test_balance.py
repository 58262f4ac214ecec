"""The weights of `balance`, against explicit Jacobians and a loop written by hand."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from equations import LINE, PARAMS, POISSON, u
from reference import jacobian, term_losses

import ntkspec as ns

MANY = np.linspace(0, 1, 300)[:, None]


def explicit(params, terms):
    means = [(jacobian(t.function, params, t.x) ** 2).sum(axis=1).mean() for t in terms.values()]
    return dict(zip(terms, sum(means) / np.array(means), strict=True))


def pair(p, x):
    return jnp.stack([u(p, x), 5 * u(p, 2 * x)], axis=1)


def less_the_mean(p, x):
    return u(p, x) - u(p, x).mean()


@pytest.mark.parametrize(
    "terms",
    [
        POISSON,
        {"two outputs": ns.Term(pair, MANY), "one point": ns.Term(u, LINE[3:4], weight=0.0)},
        {"coupled": ns.Term(less_the_mean, LINE), "edge": POISSON["edge"]},
    ],
)
def test_weights_are_those_of_explicit_jacobians(terms):
    assert ns.balance(PARAMS, terms) == pytest.approx(explicit(PARAMS, terms), rel=1e-10)


def test_many_coupled_rows_are_estimated_within_the_stated_error():
    terms = {"coupled": ns.Term(less_the_mean, MANY), "edge": POISSON["edge"]}
    found, wanted = (own(PARAMS, terms) for own in (ns.balance, explicit))
    assert found["edge"] / found["coupled"] == pytest.approx(
        wanted["edge"] / wanted["coupled"], rel=2 * 0.18
    )


def test_runs_under_jit_with_fresh_points_and_has_no_gradient():
    def terms_on(x):
        return {"interior": ns.Term(POISSON["interior"].function, x), "edge": POISSON["edge"]}

    @jax.jit
    def both(params, x):
        weights = ns.balance(params, terms_on(x))
        return weights, jax.grad(lambda p: ns.balance(p, terms_on(x))["edge"])(params)

    weights, gradient = both(PARAMS, LINE / 2)
    assert weights == pytest.approx(explicit(PARAMS, terms_on(LINE / 2)), rel=1e-4)
    assert not any(leaf.any() for leaf in gradient.values())


def test_takes_a_module_and_what_is_trained(broadcasting):
    model = eqx.nn.Linear(1, "scalar", key=jax.random.key(0))
    terms = {x: ns.Term(lambda m, x: jax.vmap(m)(x), np.full((2, 1), x)) for x in (1, 3)}
    assert ns.balance(model, terms) == pytest.approx({1: 12 / 2, 3: 12 / 10})
    weights = ns.balance(model, terms, trainable=lambda path, _: "weight" in path)
    assert weights == pytest.approx({1: 10, 3: 10 / 9})


def test_a_term_that_nothing_moves_gets_one():
    terms = {**POISSON, "constant": ns.Term(lambda p, x: x[:, 0], LINE)}
    assert ns.balance(PARAMS, terms) == pytest.approx({**explicit(PARAMS, POISSON), "constant": 1})


@pytest.mark.parametrize(
    ("terms", "message"),
    [
        ({"root": ns.Term(lambda p, x: jnp.sqrt(u(p, x) * 0), LINE)}, "term 'root' are not finite"),
        ({"none": ns.Term(u, LINE[:0])}, "term 'none'"),
        ({"lone": ns.Term(lambda p, x: u(p, x).sum(), LINE)}, "term 'lone'.*jax.vmap"),
        (LINE, r"takes \(params, terms\)"),
    ],
)
def test_bad_terms_are_named(terms, message):
    with pytest.raises((TypeError, ValueError), match=message):
        ns.balance(PARAMS, terms)


def test_train_descends_on_the_balanced_loss_and_records_the_own():
    optimizer, params, losses = optax.sgd(2e-4), PARAMS, []

    @jax.jit
    def step(params, factors):
        gradient = jax.grad(lambda p: factors @ term_losses(p, POISSON))(params)
        updates, _ = optimizer.update(gradient, optimizer.init(params))
        return optax.apply_updates(params, updates), term_losses(params, POISSON)

    with jax.enable_x64(True):
        for t in range(131):
            if t % 100 == 0:
                factors = np.array(list(explicit(params, POISSON).values()))
            params, parts = step(params, factors)
            losses.append(np.array(parts))
    run = ns.train(PARAMS, POISSON, optimizer=optimizer, steps=130, balance=True)
    np.testing.assert_allclose(run.losses, np.sum(losses, axis=1), rtol=1e-9)
    np.testing.assert_allclose(run.term_losses["edge"], np.array(losses)[:, 1], rtol=1e-8)


def test_train_balances_minibatches():
    terms = {
        "steep": ns.Term(lambda p, x: 3 * p[0] * x, np.ones(9), 3.0),
        "gentle": ns.Term(lambda p, x: p[1] * x, np.ones(2), 1.0),
        "off": ns.Term(lambda p, x: 100 * p[1] * x, np.ones(2), weight=0),
    }
    sgd = {"optimizer": optax.sgd(0.05), "steps": 4, "batch_size": 3}
    run = ns.train(np.zeros(2), terms, balance=True, **sgd)
    np.testing.assert_allclose(run.params, 1 - (1 - 0.05 * 10) ** 4)


def test_train_refuses_to_balance_one_loss():
    with pytest.raises(ValueError, match=r"pass \(params, terms\)"):
        ns.train((PARAMS, u), LINE, LINE[:, 0], optimizer=optax.sgd(0.1), steps=1, balance=True)


@pytest.mark.parametrize("jitted", [False, True])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_term_that_is_zero_but_for_the_rounding_of_its_points(dtype, jitted):
    """sin(x) · w meets the edge's condition by itself, but float32's π is not quite π."""
    inside, edge = np.linspace(0.1, 3, 9, dtype=dtype), np.array([0, np.pi], dtype)

    def weights(w):
        terms = {
            "inside": ns.Term(lambda w, x: w * jnp.sin(x), inside),
            "edge": ns.Term(lambda w, x: w * jnp.sin(x), edge),
            "faint": ns.Term(lambda w, x: 1e-6 * w * jnp.sin(x), inside),
        }
        return ns.balance(w, terms)

    found = (jax.jit(weights) if jitted else weights)(np.ones(()))
    assert found["edge"] == 1 and found["faint"] == pytest.approx(1e12, rel=1e-5)
