"""Terms that draw their points, against integrals that are known."""

import jax
import numpy as np
import optax
import pytest

import ntkspec as ns


def line(p, x):
    return p[0] + p[1] * x


def unit_interval(rng, n):
    return rng.random(n)


# On [0, 1], the line nearest to x² is x − 1/6, and leaves the mean square 1/180.
PARABOLA = {"fit": ns.Term(line, unit_interval, np.square)}
NEAREST = [-1 / 6, 1]


class Recorded:
    """A draw that keeps what it gave."""

    def __init__(self):
        self.draws = []

    def __call__(self, rng, n):
        self.draws.append(rng.random(n))
        return self.draws[-1]


CALLS = {
    "train": lambda *given, **how: ns.train(*given, optimizer=optax.sgd(1.0), **how),
    "gauss_newton": ns.gauss_newton,
}


@pytest.mark.parametrize("batch_size", [None, 100, 3000])
@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_losses_are_those_of_a_draw_that_no_step_sees(call, batch_size):
    draw, seen = Recorded(), {}
    terms = {"fit": ns.Term(line, draw, np.square, weight=1.2)}
    settings = {"batch_size": batch_size, "callback": seen.__setitem__, "test_every": 1}
    run = call(np.zeros(2), terms, steps=3, **settings)
    unseen, *later = draw.draws
    wanted = [0.6 * np.mean((line(params, unseen) - unseen**2) ** 2) for params in seen.values()]
    np.testing.assert_allclose(run.losses, wanted, rtol=1e-12)
    assert len(np.unique(np.concatenate(draw.draws))) == sum(map(len, draw.draws))
    assert later and run.losses[-1] < run.losses[0] / 2


def test_a_step_of_train_descends_on_its_own_fresh_points():
    draw = Recorded()
    terms = {"fit": ns.Term(line, draw, np.square), "origin": ns.Term(line, [0.0], 1.0, weight=0.5)}
    run = ns.train(np.zeros(2), terms, optimizer=optax.sgd(0.3), steps=4, batch_size=1024)
    params = np.zeros(2)
    for x in np.concatenate(draw.draws[1:]).reshape(-1, 1024)[:4]:
        residual = line(params, x) - x**2
        params -= 0.3 * np.array([residual.mean() + 0.5 * (params[0] - 1), np.mean(residual * x)])
    np.testing.assert_allclose(run.params, params, rtol=1e-12)


@pytest.mark.long
@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_a_run_ends_at_the_minimum_of_the_integral(call):
    """A draw of 2,048 points has its own within about 0.005 of that."""
    run = call(np.zeros(2), PARABOLA, steps=120)
    np.testing.assert_allclose(run.params, NEAREST, rtol=0, atol=0.02)
    assert run.losses[-1] == pytest.approx(1 / 360, rel=0.1) and run.status == "step_cap"


def test_the_seed_chooses_the_points():
    first, again, other = (
        ns.gauss_newton(np.zeros(2), PARABOLA, steps=2, seed=s) for s in (0, 0, 1)
    )
    assert first.params.tolist() == again.params.tolist() != other.params.tolist()


def test_other_calls_take_the_fixed_draw():
    """The Gram matrix of 1 and x is Hilbert's."""
    hilbert = np.linalg.eigvalsh([[1, 1 / 2], [1 / 2, 1 / 3]])
    assert ns.curvature(np.zeros(2), PARABOLA).top == pytest.approx(hilbert[-1], rel=0.03)
    terms = PARABOLA | {"origin": ns.Term(line, [0.0])}
    for weights in (
        ns.balance(np.zeros(2), terms),
        jax.jit(lambda p: ns.balance(p, terms))(np.zeros(2)),
    ):
        assert weights["origin"] / weights["fit"] == pytest.approx(4 / 3, rel=0.03)


def test_targets_may_be_a_function_of_fixed_points_and_have_all_their_digits():
    x = np.linspace(0, 1, 5)
    term = ns.Term(line, x, lambda points: jax.numpy.asarray(points) / 3)
    np.testing.assert_allclose(ns.gauss_newton(np.zeros(2), term).params, [0, 1 / 3], atol=1e-14)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: ns.Term(line, lambda rng, n: rng.random(5)), r"term 0: draw\(rng, 2048\) gave 5"),
        (lambda: ns.Term(line, unit_interval, np.ones(5)), r"term 0: y has shape \(5,\)"),
        (lambda: ns.Term(line, unit_interval, weight=np.ones(5)), "has one weight"),
        (lambda: ns.Term(line, lambda rng, n: np.full(n, np.nan)), "term 0: draw.*NaN"),
    ],
)
def test_bad_draws_are_named(make, message):
    with pytest.raises(ValueError, match=message):
        ns.gauss_newton(np.zeros(2), make())


def test_a_draw_that_fails_loses_no_steps():
    draw, steps = Recorded(), []

    def failing(rng, n):
        if len(steps) > 2:
            raise OSError("no more points")
        return draw(rng, n)

    with pytest.raises(OSError, match="no more points") as caught:
        terms = ns.Term(line, failing, np.square)
        ns.gauss_newton(np.zeros(2), terms, callback=lambda step, _: steps.append(step))
    assert (caught.value.run.status, caught.value.run.steps) == ("interrupted", 2)
