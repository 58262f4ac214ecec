"""Points that interact are never taken for independent, on the host or under a transformation."""

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import models
import numpy as np
import optax
import pytest
from cases import drawn, long, long_after
from hypothesis import strategies as st
from reference import assert_close, traced_kernel

import ntkspec as ns
from ntkspec.models import libraries
from ntkspec.models.model import Options
from ntkspec.tangents import network as network_module
from ntkspec.tangents.building import build

pytestmark = pytest.mark.usefixtures("broadcasting")
POINTS, SIDE = 40, 4  # more than the 32 that a sample has
RNG = np.random.default_rng(0)
TABLE = np.sin(np.arange(2 * POINTS * SIDE)).reshape(-1, SIDE)


@jax.custom_jvp
def centred_tangent(h):
    return h


@jax.custom_vjp
def centred_cotangent(h):
    return h


centred_tangent.defjvp(lambda h, dh: (h[0], dh[0] - dh[0].mean(axis=0)))
centred_cotangent.defvjp(lambda h: (h, None), lambda _, g: (g - g.mean(axis=0),))


def by_group(h, ids):
    same = (ids[:, None] == ids[None]).astype(h.dtype)
    return same @ h / same.sum(axis=1, keepdims=True)


# Each gives a row for every point, from the rows of the others.
COUPLINGS = {
    "mean": lambda h, ids: h - h.mean(axis=0),
    "statistics": lambda h, ids: jax.nn.standardize(h, axis=0, epsilon=0.1),
    "largest": lambda h, ids: h - h.max(axis=0),
    "groups": by_group,
    "segments": lambda h, ids: jax.ops.segment_sum(h, ids.astype(int), POINTS)[ids.astype(int)],
    "partner": lambda h, ids: h[ids.astype(int) % len(h)],
    "previous": lambda h, ids: jnp.roll(h, 1, axis=0),
    "shifted": lambda h, ids: jax.lax.pad(h, 0.0, [(1, -1, 0), (0, 0, 0)]),
    "reversed": lambda h, ids: h[::-1],
    "sorted": lambda h, ids: jnp.sort(h, axis=0),
    "running": lambda h, ids: jnp.cumsum(h, axis=0) / 9,
    "scanned": lambda h, ids: jax.lax.scan(lambda c, row: (row, c), h[0] * 0, h)[1],
    "scrambled": lambda h, ids: h.reshape(SIDE, -1).T,
    "pooled": lambda h, ids: jax.lax.reduce_window(h, 0.0, jax.lax.add, (3, 1), (1, 1), "SAME"),
    "convolved": lambda h, ids: (
        jax.lax.conv(h.T[:, None], jnp.ones((1, 1, 3)), (1,), "SAME")[:, 0].T
    ),
    "transformed": lambda h, ids: jnp.fft.fft(h, axis=0).real / 9,
    "attending": lambda h, ids: jax.nn.softmax(h @ h.T) @ h,
    "counted": lambda h, ids: h / len(h),
    "placed": lambda h, ids: h * jnp.arange(len(h))[:, None] / 9,
    "by position": lambda h, ids: h + jnp.asarray(TABLE)[: len(h)],
    "by a window": lambda h, ids: h + jax.lax.dynamic_slice_in_dim(TABLE, 2, len(h)),
    "by an index": lambda h, ids: h + jnp.asarray(TABLE)[: len(h), [1, 0, 3, 2]],
    "first": lambda h, ids: h.at[0].set(0),
    "in the tangent": lambda h, ids: centred_tangent(h),
    "in the cotangent": lambda h, ids: centred_cotangent(h),
}
# Each takes a layer's rows and their coupled ones. All but the first hide that from the outputs.
DISGUISES = {
    "none": lambda h, mixed, p: mixed,
    "stopped": lambda h, mixed, p: h + mixed - jax.lax.stop_gradient(mixed),
    "gated": lambda h, mixed, p: p["gate"][0] * h + p["gate"][1] * mixed,
    "absent": lambda h, mixed, p: h,
}


def coupled(coupling, disguise, zero_start=False, seed=0):
    """A model, and points whose last coordinate puts a few of them in pairs."""
    rng = np.random.default_rng(seed)
    params = {k: rng.normal(size=(SIDE, SIDE)) for k in "vw"} | {"gate": np.array([1.0, 0.0])}
    ids = np.arange(POINTS)
    ids[rng.permutation(POINTS)[:2]] = rng.integers(POINTS)

    def g(p, x):
        h = jnp.tanh(x[:, :SIDE] @ p["v"])
        return jnp.sin(DISGUISES[disguise](h, COUPLINGS[coupling](h, x[:, SIDE]), p) @ p["w"])[
            :, :1
        ]

    apply = (lambda p, x: g(p, x) - g(params, x)) if zero_start else g
    return params, apply, np.c_[rng.normal(size=(POINTS, SIDE)), ids]


def is_proved(model, x):
    return build(libraries.adopt(model), x, Options()).is_proved_pointwise


def check_coupled(coupling, disguise, zero_start, seed, jitted):
    params, apply, x = coupled(coupling, disguise, zero_start, seed)
    with jax.enable_x64(True):
        exact = jax.jit(lambda p, x: traced_kernel(apply, p, x))(params, x)
        if jitted:
            found = jax.jit(lambda p, x: ns.empirical_kernel((p, apply), x))(params, x)
    assert_close(found if jitted else ns.empirical_kernel((params, apply), x), exact, within=1e-12)


@drawn(
    4,
    100,
    coupling=st.sampled_from(sorted(COUPLINGS)),
    disguise=st.sampled_from(sorted(DISGUISES)),
    zero_start=st.booleans(),
    seed=st.integers(0, 10**6),
    jitted=st.booleans(),
)
def test_randomly_coupled_models(coupling, disguise, zero_start, seed, jitted):
    check_coupled(coupling, disguise, zero_start, seed, jitted)


@pytest.mark.parametrize("coupling", COUPLINGS)
def test_no_coupling_is_proved_away(coupling):
    params, apply, x = coupled(coupling, "none")
    assert not is_proved((params, apply), x)


# With as many points as features, each of these takes the one axis for the other.
SQUARE = {
    "divided": lambda h: h / (h**2).sum(axis=1),
    "stretched": lambda h: h + jnp.broadcast_to(h.sum(axis=1), h.shape),
    "sliced": lambda h: h + h[:1, : len(h)].T,
    "swapped for one point": lambda h: (lambda a, b: a - b if len(h) > 1 else b - a)(h, h**2),
}


@pytest.mark.parametrize("mix", SQUARE.values(), ids=SQUARE)
def test_as_many_points_as_features(mix):
    w, x = RNG.normal(size=(2, SIDE, SIDE))
    network = (w, lambda w, x: jnp.sin(mix(x @ w) + x).sum(axis=1))
    with jax.enable_x64(True):
        exact = jax.jit(lambda w, x: traced_kernel(network[1], w, x))(w, x)
    assert not is_proved(network, x)
    assert_close(ns.empirical_kernel(network, x), exact, within=1e-12)


def test_a_learnt_code_for_each_point():
    codes, x = RNG.normal(size=9), RNG.normal(size=5)
    kernel = ns.empirical_kernel((codes, lambda codes, x: x * codes[: len(x)]), x)
    assert_close(kernel, np.diag(x**2), within=1e-12)


@pytest.mark.parametrize(
    ("disguise", "zero_start"), [("none", True), ("stopped", False), ("gated", False)]
)
def test_a_batch_mean_that_the_outputs_do_not_show(disguise, zero_start):
    check_coupled("mean", disguise, zero_start, seed=0, jitted=False)


@pytest.mark.parametrize("kind", models.INPUTS)
def test_the_usual_layers_are_proved_independent(kind):
    case = models.Linen(kind)
    assert is_proved(case.given, case.x)


def test_so_are_a_residual_and_a_model_under_vmap():
    mlp = eqx.nn.MLP(2, "scalar", 4, 2, jnp.tanh, key=jax.random.key(0))
    for function in (lambda m, x: jax.vmap(m)(x), lambda m, x: jax.vmap(jax.grad(m))(x)[:, 0]):
        assert is_proved((mlp, function), RNG.normal(size=(5, 2)))


@pytest.mark.long
@pytest.mark.parametrize("spread", [False, True], ids=["neighbours", "far apart"])
def test_pairs_among_many_rows_are_never_split(spread, monkeypatch):
    ids = np.arange(600) % 300 if spread else np.arange(600) // 2
    x, w = np.c_[RNG.normal(size=(600, 3)), ids], RNG.normal(size=3)
    network = (w, lambda w, x: by_group(x[:, :3] @ w[:, None], x[:, 3]))
    means = by_group(x[:, :3], ids)
    assert_close(ns.empirical_kernel(network, x), means @ means.T, within=1e-12)
    monkeypatch.setattr(network_module, "ACTIVATIONS_AT_ONCE", 200_000)
    run = ns.train(network, x, 0 * ids, center=False, optimizer=optax.sgd(0.1), steps=0)
    assert run.losses[0] == pytest.approx(np.mean((means @ w) ** 2) / 2)


@pytest.mark.parametrize("disguise", ["absent", long("gated")])
def test_between_two_sets(disguise):
    params, apply, x = coupled("mean", disguise)
    with jax.enable_x64(True):
        exact = jax.jit(lambda p, a, b: traced_kernel(apply, p, a, b))(params, x[:7], x[7:])
        jitted = jax.jit(lambda p, a, b: ns.empirical_kernel((p, apply), a, b))(
            params, x[:7], x[7:]
        )
    found = ns.empirical_kernel((params, apply), x[:7], x[7:])
    assert found.shape == jitted.shape == (7, 33)
    assert_close(found, exact, within=1e-12)
    assert_close(jitted, exact, within=1e-12)
    with pytest.raises(ValueError, match=r"x2 has rows of shape \(4,\)"):
        ns.empirical_kernel((params, apply), x, x[:, :4])


@pytest.mark.parametrize("coupling", [None, "mean"])
def test_gradients_in_parameters_points_and_what_the_model_closes_over(coupling):
    params, _, x = coupled("mean", "none")
    params = {name: params[name] for name in ("v", "w")}
    x, weights = x[:6, :SIDE], RNG.normal(size=(6, 6))

    def score(kernel_of, params, x, gain):
        def apply(p, x):
            h = jnp.sin(gain * x @ p["v"])
            return jnp.tanh((COUPLINGS[coupling](h, None) if coupling else h) @ p["w"])[:, 0]

        return (kernel_of(apply, params, x) * weights).sum()

    def ours(apply, params, x):
        return ns.empirical_kernel((params, apply), x)

    with jax.enable_x64(True):
        found, exact = (
            jax.jit(jax.grad(score, (1, 2, 3)), static_argnums=0)(kernel_of, params, x, 0.7)
            for kernel_of in (ours, traced_kernel)
        )
        if coupling is None:  # Without jit, and with nothing traced but what it closes over.
            assert_close(jax.grad(score, 3)(ours, params, x, 0.7), exact[2], within=1e-12)
    for own, wanted in zip(jax.tree.leaves(found), jax.tree.leaves(exact), strict=True):
        assert_close(own, wanted, within=1e-11)


@pytest.mark.parametrize(
    "library", long_after(3, ["built in", "features", "Linen", "Equinox", "NNX"])
)
def test_every_library_under_jit_in_jaxs_own_precision(library):
    x, options = models.INPUTS["mlp"], {}
    if library == "built in":
        model, options = ns.MLP(2, b_std=0.1), {"width": 8}
    elif library == "features":
        model, options, x = ns.FourierFeatures(ns.TwoLayerReLU(), [1, 3]), {"width": 8}, x[:, 0]
    else:
        model = getattr(models, library)("mlp").given
    exact = ns.empirical_kernel(model, x, x[:2], **options)
    if library in ("Equinox", "NNX"):
        found = eqx.filter_jit(ns.empirical_kernel)(model, x, x[:2])
    else:
        found = jax.jit(lambda x: ns.empirical_kernel(model, x, x[:2], **options))(x)
    assert found.dtype == np.float32 and found.shape == exact.shape
    assert_close(found, exact, within=1e-5)


def test_other_transformations_and_precisions():
    model, x = nn.Dense(1), RNG.normal(size=(3, 5, 2))
    exact = x @ x.transpose(0, 2, 1) + 1
    assert_close(jax.vmap(lambda x: ns.empirical_kernel(model, x))(x), exact, 1e-6)
    assert_close(jax.jit(lambda: ns.empirical_kernel(model, x[0]))(), exact[0], 1e-6)
    with jax.enable_x64(True):
        single = jax.jit(lambda x: ns.empirical_kernel(model, x, dtype="float32"))(x[0])
    assert single.dtype == np.float32
    assert_close(single, exact[0], 1e-6)
    with pytest.raises(ValueError, match="enable_x64"):
        jax.jit(lambda x: ns.empirical_kernel(model, x, dtype="float64"))(x[0])
