"""What calling a copy of an optax optimiser finds, against what its state and settings say."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from cases import long_after

import ntkspec as ns

RNG = np.random.default_rng(0)
X, Y = RNG.normal(size=(30, 5)) * [1, 2, 3, 0.1, 0], RNG.normal(size=30)
START, RATE = {"a": np.ones(2, np.float32), "b": np.ones(3, np.float32)}, 1e-3
FROZEN, LABELS = {"a": False, "b": True}, {"a": "adam", "b": "other"}


def apply(params, x):
    return x @ jnp.concatenate([params["a"], params["b"]])


def after_steps(optimizer, steps=30):
    optimizer = optax.with_extra_args_support(optimizer)

    def step(now, _):
        gradient = jax.grad(lambda p: optax.l2_loss(apply(p, X), Y).mean())(now[0])
        updates, state = optimizer.update(gradient, now[1], now[0], value=1.0)
        return (optax.apply_updates(now[0], updates), state), None

    return jax.lax.scan(step, (START, optimizer.init(START)), length=steps)[0]


def adams_scales(state, b2=0.999, eps=1e-8):
    nodes = jax.tree.leaves(state, is_leaf=lambda a: isinstance(a, optax.ScaleByAdamState))
    parts = [node for node in nodes if isinstance(node, optax.ScaleByAdamState)]
    squares = np.concatenate(jax.tree.leaves([part.nu for part in parts])).astype(float)
    return 1 / (np.sqrt(squares / (1 - b2 ** int(parts[0].count))) + eps)


def top_under(scales):
    return np.linalg.norm(X * np.sqrt(scales / len(X)), 2) ** 2


def recorded(optimizer, params, state):
    watch = ns.KernelMonitor((START, apply), X, Y, optimizer=optimizer)
    watch.record(30, params, state)
    return watch.top[0], watch.rate_over_limit[0]


PLATEAU = optax.contrib.reduce_on_plateau(factor=0.01, patience=2, cooldown=100)
CLIP = optax.inject_hyperparams(optax.adaptive_grad_clip)(clipping=0.5, eps=1e-3)
# Each with its rate now, its b1, what its scales need, and a factor on those.
ADAMS = {
    "frozen": (
        optax.chain(optax.transforms.freeze(FROZEN), optax.adam(RATE)),
        RATE,
        0.9,
        {},
        [1, 1, 0, 0, 0],
    ),
    "plateau": (optax.chain(optax.adam(RATE), PLATEAU), RATE / 100, 0.9, {}, 1),
    "clipped": (optax.chain(CLIP, optax.adam(RATE)), RATE, 0.9, {}, 1),
    "branches": (
        optax.multi_transform({"adam": optax.adam(RATE), "other": optax.adam(RATE / 4)}, LABELS),
        RATE,
        0.9,
        {},
        [1, 1, 0.25, 0.25, 0.25],
    ),
    "settings": (
        optax.adamw(RATE, 0.5, 0.95, 1e-3, weight_decay=0.1),
        RATE,
        0.5,
        {"b2": 0.95, "eps": 1e-3},
        1,
    ),
    "coupled decay": (
        optax.chain(optax.add_decayed_weights(1e-2), optax.adam(RATE)),
        RATE,
        0.9,
        {},
        1,
    ),
    "schedule": (optax.adam(optax.linear_schedule(0, RATE, 60)), RATE / 2, 0.9, {}, 1),
    "injected": (
        optax.inject_hyperparams(optax.adam)(RATE, eps=1e-15),
        RATE,
        0.9,
        {"eps": 1e-15},
        1,
    ),
    "no momentum": (optax.adam(RATE, b1=0), RATE, 0, {}, 1),
}


@pytest.mark.parametrize("name", long_after(7, ADAMS))
def test_adam_in_any_chain(name):
    optimizer, rate, b1, settings, shares = ADAMS[name]
    params, state = after_steps(optimizer)
    top = top_under(adams_scales(state, **settings) * shares)
    found, rate_over_limit = recorded(optimizer, params, state)
    assert found == pytest.approx(top, rel=3e-3)
    assert rate_over_limit == pytest.approx(rate * top * (1 - b1) / (2 + 2 * b1), rel=3e-3)


@pytest.mark.parametrize(("momentum", "nesterov"), [(None, False), (0.9, False), (0.8, True)])
def test_sgd_has_its_textbook_limit(momentum, nesterov):
    optimizer = optax.chain(optax.clip_by_global_norm(1), optax.sgd(RATE, momentum, nesterov))
    beta = momentum or 0
    limit = 2 * (1 + beta) / (1 + 2 * beta * nesterov) / top_under(1)
    assert recorded(optimizer, *after_steps(optimizer)) == pytest.approx(
        (top_under(1), RATE / limit), rel=1e-4
    )


def test_the_last_steps_of_a_schedule_have_no_limit_and_raise_nothing():
    optimizer = optax.adam(lambda step: RATE * (step < 31))
    assert np.isnan(recorded(optimizer, *after_steps(optimizer))).all()


def test_momentum_in_half_precision_is_found_to_its_digits():
    optimizer = optax.adamw(RATE, mu_dtype="bfloat16")
    params, state = after_steps(optimizer)
    top, rate_over_limit = recorded(optimizer, params, state)
    assert top == pytest.approx(top_under(adams_scales(state)), rel=3e-3)
    assert rate_over_limit == pytest.approx(RATE * top / 38, rel=0.05)


def test_rmsprop_is_at_the_edge_where_its_steps_say():
    optimizer = optax.rmsprop(RATE, decay=0.99)
    params, state = after_steps(optimizer)
    scales = 1 / np.sqrt(np.concatenate(jax.tree.leaves(state[0].nu)) + 1e-8)
    assert recorded(optimizer, params, state)[1] == pytest.approx(
        RATE * top_under(scales) / 2, rel=1e-3
    )


@pytest.mark.parametrize(
    "optimizer", [optax.lion(RATE), optax.lamb(RATE), optax.MultiSteps(optax.adam(RATE), 2)]
)
def test_others_are_refused(optimizer):
    params, state = after_steps(optimizer, steps=31)
    with pytest.raises(ValueError, match="find_learning_rate"):
        ns.curvature((params, apply), X, Y, optimizer=optimizer, adam_state=state)


def test_a_state_needs_its_transformation_and_some_steps():
    adam, model = optax.adam(RATE), (START, apply)
    with pytest.raises(TypeError, match="pass both"):
        ns.curvature(model, X, Y, adam_state=after_steps(adam)[1])
    with pytest.raises(ValueError, match="take some real steps"):
        ns.curvature(model, X, Y, optimizer=adam, adam_state=adam.init(START))
    with pytest.raises(ValueError, match="no state of this optimizer"):
        ns.curvature(model, X, Y, optimizer=adam, adam_state=optax.sgd(1, 0.9).init(START))
