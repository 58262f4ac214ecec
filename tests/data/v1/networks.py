"""The code behind the runs and the checkpoint of own networks in this folder."""

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import optax

import ntkspec as ns

X = ns.Sphere(1).grid(6)[0]
Y = X[:, 0]


class Normalised(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.Dense(1)(nn.tanh(nn.BatchNorm(use_running_average=True)(nn.Dense(4)(x))))


def masked_init(key):
    return {"mask": jax.random.bernoulli(key, 0.5, (1, 16)), "w": jax.random.normal(key, (2, 16))}


def masked_apply(params, x):
    return (jnp.tanh(x @ params["w"]) * params["mask"]).mean(axis=1)


batch_stats = (Normalised().init, Normalised().apply)
masked = (masked_init, masked_apply)
equinox = (lambda key: eqx.nn.MLP(2, "scalar", 4, 1, key=key), lambda m, x: jax.vmap(m)(x))


def own_sweep(**settings):
    network = (lambda key: jax.random.normal(key, (2,)), lambda w, x: x @ w)
    settings = {"optimizer": optax.sgd(0.2), "steps": 99, "center": False, **settings}
    return ns.sweep(network, lambda k, seed: (X, k * Y), [1, 2], **settings)
