"""The rows of each kind of layer in JAX, beside explicit Jacobians."""

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cases import long_after
from jacobians import assert_rows_are, factored_leaves
from reference import assert_close, jacobian, traced_kernel

import ntkspec as ns
from ntkspec.tangents import gram, network

pytestmark = pytest.mark.usefixtures("broadcasting")
RNG, POINTS, WORDS = np.random.default_rng(0), 5, 40
TOKENS = np.array([[1, 1, 7], [7, 0, 39], [3, 1, 0], [0, 0, 0], [39, 2, 7]])


def images(*shape):
    return RNG.normal(size=(POINTS, *shape))


def linen(function, x, factored):
    """`function` makes its layers. `factored` is how many of their leaves stay in factors."""

    class Model(nn.Module):
        @nn.compact
        def __call__(self, x):
            hidden = jnp.sin(function(x)).reshape(len(x), -1)
            return hidden @ np.cos(np.arange(2 * hidden.shape[1])).reshape(-1, 2)

    shapes = jax.eval_shape(Model().init, jax.random.key(0), x)
    state = jax.tree.map(lambda leaf: RNG.uniform(0.1, 0.4, leaf.shape), shapes)
    params = jax.tree.map(lambda leaf: RNG.normal(size=leaf.shape) / 3, state.pop("params"))
    return (params, lambda params, x: Model().apply({"params": params, **state}, x)), x, factored


def convolution(shape, *arguments, factored=1, layer=nn.Conv, **settings):
    return lambda: linen(lambda x: layer(*arguments, **settings)(x), images(*shape), factored)


def tied(tokens):
    table = nn.Embed(WORDS, 16)
    return table.attend(jnp.tanh(table(tokens)))


def attention(tokens):
    h = nn.Embed(WORDS, 16)(tokens) + nn.Embed(3, 16)(jnp.arange(3))
    return nn.LayerNorm()(h + nn.MultiHeadAttention(2)(h, mask=nn.make_causal_mask(tokens)))


def twice(x):
    layer = nn.Conv(12, (3,))
    return layer(jnp.tanh(layer(x))[:, ::2])


def norms(x):
    h = nn.BatchNorm(use_running_average=True)(nn.Conv(4, (2,))(x))
    return nn.RMSNorm()(nn.GroupNorm(2)(jnp.tanh(h)))


def table(function, x=TOKENS, factored=1):
    def apply(w, tokens):
        return jnp.sin(function(jnp.asarray(w), tokens).reshape(len(tokens), -1, 2)).sum(1)

    return lambda: ((RNG.normal(size=(WORDS, 6)), apply), x, factored)


def equinox():
    keys = jax.random.split(jax.random.key(0), 3)
    layers = (
        eqx.nn.Embedding(WORDS, 8, key=keys[0]),
        eqx.nn.Conv1d(8, 12, 2, key=keys[1]),
        eqx.nn.ConvTranspose1d(12, 8, 2, stride=2, key=keys[2]),
    )
    params, static = eqx.partition(layers, eqx.is_inexact_array)

    def apply(params, tokens):
        embed, down, up = eqx.combine(jax.tree.map(jnp.asarray, params), static)
        return jnp.sin(up(jnp.tanh(down(jax.vmap(embed)(tokens).T))))[:2].sum(axis=1)

    wide = jax.tree.map(lambda leaf: np.asarray(leaf, float), params)
    return (wide, jax.vmap(apply, (None, 0))), TOKENS, 3


CASES = {
    "strided": convolution((4, 5, 6), 10, (3, 2), strides=(2, 1), padding=((1, 2), (0, 1))),
    "attention": lambda: linen(attention, TOKENS, 5),
    "tied to the last layer": lambda: linen(tied, TOKENS, 1),
    "grouped": convolution((4, 4, 6), 9, (2, 2), feature_group_count=3, factored=0),
    "equinox": equinox,
    "norms": lambda: linen(norms, images(9, 3), 0),
    "dilated": convolution((7, 6), 12, (3,), kernel_dilation=2, padding="VALID"),
    "many pixels": convolution((8, 8, 2), 3, (3, 3), factored=0),
    "cropped": convolution((7, 6), 12, (3,), strides=2, padding=((-1, 0),)),
    "circular": convolution((4, 6), 12, (3,), padding="CIRCULAR"),
    "three axes": convolution((3, 2, 3, 4), 8, (2, 2, 2), strides=(1, 1, 2), padding="VALID"),
    "depthwise": convolution((5, 4), 8, (3,), feature_group_count=4, factored=0),
    "transposed": convolution((2, 2, 8), 8, (3, 3), strides=(2, 2), layer=nn.ConvTranspose),
    "transposed and flipped": convolution(
        (3, 8), 8, (3,), strides=(2,), transpose_kernel=True, layer=nn.ConvTranspose, factored=0
    ),
    "frames": convolution((2, 3, 8), 12, (3,)),
    "one convolution twice": lambda: linen(twice, images(4, 12), 1),
    "dense over tokens": lambda: linen(lambda x: nn.Dense(20)(x), images(3, 16), 1),
    "indexed": table(lambda w, t: 2.5 * w[t - 3]),
    "beyond the table": table(lambda w, t: jnp.take(w, t + 2, axis=0, fill_value=0)),
    "clipped to the table": table(lambda w, t: jnp.take(w, t + 2, axis=0, mode="clip")),
    "padding": table(lambda w, t: w[t] * (t != 0)[..., None]),
    "two lookups": table(lambda w, t: w[t[:, :1]] * w[t[:, 1:]]),
    "columns": table(lambda w, t: w[:, t % 6].transpose(1, 2, 0), factored=0),
    "half of each row": table(lambda w, t: w[t, :4], factored=0),
    "one row for all": table(lambda w, t: w[3] * t[..., None], factored=0),
}


@pytest.mark.parametrize("case", long_after(1, CASES))
def test_rows_equal_explicit_jacobians(case):
    model, x, factored = CASES[case]()
    assert factored_leaves(model, x) == factored
    assert_rows_are(model, x, jacobian(model[1], model[0], x))


@pytest.mark.parametrize("case", long_after(1, ["strided", "attention"]))
def test_rows_are_joined_from_passes_and_made_again_for_each_block(case, monkeypatch):
    (params, apply), x, _ = CASES[case]()
    x = np.concatenate([x, x[::-1], x[:2]])
    rows = jacobian(apply, params, x)
    monkeypatch.setattr(network, "ACTIVATIONS_AT_ONCE", 1500)
    monkeypatch.setattr(gram, "JACOBIAN_BYTES", 20_000 if case == "strided" else 60_000)
    monkeypatch.setattr(gram, "FEWEST_ROWS", 2)
    assert_close(ns.empirical_kernel((params, apply), x), rows @ rows.T)


@pytest.mark.long
@pytest.mark.parametrize("case", ["strided", "tied to the last layer"])
def test_the_kernel_has_a_gradient(case):
    (params, apply), x, _ = CASES[case]()
    kernels = (lambda p: ns.empirical_kernel((p, apply), x), lambda p: traced_kernel(apply, p, x))
    with jax.enable_x64(True):
        found, wanted = (
            jax.jit(jax.grad(lambda p, k=k: (k(p) ** 2).sum()))(params) for k in kernels
        )
    jax.tree.map(assert_close, found, wanted)
