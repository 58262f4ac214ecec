"""Three networks in each library, as its users write them, and its own training loop."""

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

CLASSES, VOCABULARY, LENGTH, WIDTH = 10, 11, 5, 8
_rng = np.random.default_rng(0)
LABELS = _rng.integers(CLASSES, size=6)
INPUTS = {
    "mlp": _rng.normal(size=(6, 4)),
    "conv": _rng.normal(size=(6, 4, 4, 2)),
    "transformer": _rng.integers(VOCABULARY, size=(6, LENGTH)),
}


def import_nnx():
    """NNX uses JAX's internals, so a new JAX can break it until Flax catches up."""
    return pytest.importorskip("flax.nnx", exc_type=ImportError)


def nnx_model(kind):
    nnx = import_nnx()
    import nnx_models

    classes = {
        "mlp": nnx_models.MLP,
        "conv": nnx_models.Conv,
        "transformer": nnx_models.Transformer,
    }
    return classes[kind](nnx.Rngs(0))


class LinenMLP(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.Dense(CLASSES)(nn.gelu(nn.Dense(WIDTH)(x)))


class LinenConv(nn.Module):
    train: bool = False

    @nn.compact
    def __call__(self, x):
        train = self.train
        x = nn.BatchNorm(use_running_average=not train)(nn.Conv(3, (3, 3))(x))
        x = nn.Dropout(0.5, deterministic=not train)(nn.relu(x))
        return nn.Dense(CLASSES)(x.mean(axis=(1, 2)))


class LinenTransformer(nn.Module):
    @nn.compact
    def __call__(self, tokens):
        places = self.param("places", nn.initializers.normal(1.0), (LENGTH, WIDTH))
        h = nn.Embed(VOCABULARY, WIDTH)(tokens) + places
        h = h + nn.MultiHeadDotProductAttention(2)(nn.LayerNorm()(h))
        return nn.Dense(CLASSES)(h.mean(axis=1))


class EquinoxConv(eqx.Module):
    conv: eqx.nn.Conv2d
    norm: eqx.nn.BatchNorm
    drop: eqx.nn.Dropout
    last: eqx.nn.Linear

    def __init__(self, key):
        first, second = jax.random.split(key)
        self.conv, self.last = (
            eqx.nn.Conv2d(2, 3, 3, key=first),
            eqx.nn.Linear(3, CLASSES, key=second),
        )
        self.norm, self.drop = eqx.nn.BatchNorm(3, "batch", mode="ema"), eqx.nn.Dropout(0.5)

    def __call__(self, x, state, key=None):
        h, state = self.norm(self.conv(x.transpose(2, 0, 1)), state)
        return self.last(self.drop(jax.nn.relu(h), key=key).mean(axis=(1, 2))), state


class EquinoxTransformer(eqx.Module):
    embed: eqx.nn.Embedding
    places: jax.Array
    norm: eqx.nn.LayerNorm
    attend: eqx.nn.MultiheadAttention
    last: eqx.nn.Linear

    def __init__(self, key):
        keys = jax.random.split(key, 4)
        self.embed = eqx.nn.Embedding(VOCABULARY, WIDTH, key=keys[0])
        self.places, self.norm = (
            jax.random.normal(keys[1], (LENGTH, WIDTH)),
            eqx.nn.LayerNorm(WIDTH),
        )
        self.attend = eqx.nn.MultiheadAttention(2, WIDTH, key=keys[2])
        self.last = eqx.nn.Linear(WIDTH, CLASSES, key=keys[3])

    def __call__(self, tokens):
        h = jax.vmap(self.embed)(tokens) + self.places
        normed = jax.vmap(self.norm)(h)
        return self.last((h + self.attend(normed, normed, normed)).mean(axis=0))


def widened(tree):
    return jax.tree.map(lambda a: a.astype(float) if eqx.is_inexact_array(a) else a, tree)


def cross_entropy(logits):
    return optax.softmax_cross_entropy_with_integer_labels(logits, LABELS).mean()


class Linen:
    """`given` is what ntkspec gets. The methods are to be called in float64."""

    def __init__(self, kind):
        self.x = INPUTS[kind].copy()
        self.given = {"mlp": LinenMLP, "conv": LinenConv, "transformer": LinenTransformer}[kind]()
        self.variables = self.given.init(jax.random.key(0), self.x[:1])

    def function(self):
        """The trained parameters, and the outputs as a function of them."""
        variables = widened(self.variables)
        return variables["params"], lambda p: self.given.apply({**variables, "params": p}, self.x)

    def loop(self, optimizer, steps):
        """The losses, and the outputs at the end."""
        (params, apply), losses = self.function(), []
        state = optimizer.init(params)

        @jax.jit
        def step(params, state):
            loss, grads = jax.value_and_grad(lambda p: cross_entropy(apply(p)))(params)
            updates, state = optimizer.update(grads, state, params)
            return optax.apply_updates(params, updates), state, loss

        for _ in range(steps):
            params, state, loss = step(params, state)
            losses.append(loss)
        return losses, jax.jit(apply)(params)

    def outputs(self, params):
        return jax.jit(self.given.apply)(params, self.x)


class NNX:
    def __init__(self, kind):
        self.x, self.given = INPUTS[kind].copy(), nnx_model(kind)
        if kind == "conv":
            self.given(3 + 2 * self.x)  # Training mode moves the running averages.
        self.given.eval()

    def function(self):
        nnx = import_nnx()
        graph, params, rest = nnx.split(self.given, nnx.Param, ...)
        return widened(params), lambda p: nnx.merge(graph, p, widened(rest))(self.x)

    def loop(self, optimizer, steps):
        nnx = import_nnx()
        graph, state = nnx.split(self.given)
        model = nnx.merge(graph, widened(state))
        optimizer = nnx.Optimizer(model, optimizer, wrt=nnx.Param)

        @nnx.jit
        def step(model, optimizer):
            loss, grads = nnx.value_and_grad(lambda m: cross_entropy(m(self.x)))(model)
            optimizer.update(model, grads)
            return loss

        return [step(model, optimizer) for _ in range(steps)], self.outputs(model)

    def outputs(self, model):
        return import_nnx().jit(lambda m: m(self.x))(model)


class Equinox:
    def __init__(self, kind):
        self.x, key = INPUTS[kind].copy(), jax.random.key(0)
        if kind == "conv":
            model, state = eqx.nn.make_with_state(EquinoxConv)(key)
            mapped = jax.vmap(model, (0, None, None), (0, None), axis_name="batch")
            self.given = eqx.nn.inference_mode(model), mapped(3 + 2 * self.x, state, key)[1]
        elif kind == "mlp":
            self.given = eqx.nn.MLP(4, CLASSES, WIDTH, 1, jax.nn.gelu, key=key)
        else:
            self.given = EquinoxTransformer(key)

    def _parts(self):
        given = widened(self.given)
        if isinstance(given, tuple):
            return given[0], lambda model: self.outputs((model, given[1]))
        return given, self.outputs

    def function(self):
        model, apply = self._parts()
        params, static = eqx.partition(model, eqx.is_inexact_array)
        return params, lambda p: apply(eqx.combine(p, static))

    def loop(self, optimizer, steps):
        (model, apply), losses = self._parts(), []
        state = optimizer.init(eqx.filter(model, eqx.is_inexact_array))

        @eqx.filter_jit
        def step(model, state):
            loss, grads = eqx.filter_value_and_grad(lambda m: cross_entropy(apply(m)))(model)
            updates, state = optimizer.update(grads, state, eqx.filter(model, eqx.is_inexact_array))
            return eqx.apply_updates(model, updates), state, loss

        for _ in range(steps):
            model, state, loss = step(model, state)
            losses.append(loss)
        return losses, apply(model)

    @eqx.filter_jit
    def outputs(self, given):
        if isinstance(given, tuple):
            return jax.vmap(given[0], (0, None), (0, None))(self.x, given[1])[0]
        return jax.vmap(given)(self.x)


def linear(params, x):
    return x @ params["w"]


def tanh_init(key):
    first, second = jax.random.split(key)
    return {"w": jax.random.normal(first, (2, 16)), "a": jax.random.normal(second, (16,)) / 4}


def tanh_apply(params, x):
    return jnp.tanh(x @ params["w"]) @ params["a"]
