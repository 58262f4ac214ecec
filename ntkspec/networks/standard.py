"""The paper's deep networks, in standard parameterisation."""

import itertools
from collections.abc import Callable

import jax
import jax.numpy as jnp

from ntkspec.boundary import arguments, memory
from ntkspec.networks.mlp import MAX_DEPTH

Layers = list[dict[str, jax.Array]]


def standard_mlp(
    depth: int, width: int, *, residual: bool = False
) -> tuple[Callable[[jax.Array, jax.Array], Layers], Callable[[Layers, jax.Array], jax.Array]]:
    """`(init, apply)` of a ReLU network in standard parameterisation, for `train` and `sweep`.

    Weights and biases start uniform, with standard deviation 1/√(3 fan-in). Such a network has no
    kernel that is free of its width; `empirical_spectrum` gives that of one width.

    Args:
        depth: The number of hidden layers.
        width: The units in each.
        residual: Whether each hidden layer after the first is h ← h + ReLU(Wh + b).

    Returns:
        `init(key, x)`, which gives a dict per layer; and `apply(params, x)`, which gives outputs of
        shape (points,).

    Example:
        >>> ns.empirical_kernel(ns.standard_mlp(5, 32), ns.Sphere(1).sample(3)).shape
        (3, 3)
    """
    depth = arguments.integer("depth", depth, 1, MAX_DEPTH)
    width, residual = arguments.integer("width", width, 1), arguments.flag("residual", residual)
    memory.require(80.0 * width * (3 + (depth - 1) * width), f"width={width:,}", "lower it")

    def init(key: jax.Array, x: jax.Array) -> Layers:
        sizes = itertools.pairwise([x.shape[1], *[width] * depth, 1])
        layers = []
        for layer_key, (fan_in, fan_out) in zip(
            jax.random.split(key, depth + 1), sizes, strict=True
        ):
            both = (
                jax.random.uniform(layer_key, (fan_in + 1, fan_out), jnp.float32, -1, 1)
                / fan_in**0.5
            )
            layers.append({"w": both[1:], "b": both[:1]})
        return layers

    def apply(params: Layers, x: jax.Array) -> jax.Array:
        h = jax.nn.relu(x @ params[0]["w"] + params[0]["b"])
        for layer in params[1:-1]:
            update = jax.nn.relu(h @ layer["w"] + layer["b"])
            h = h + update if residual else update
        return (h @ params[-1]["w"] + params[-1]["b"])[:, 0]

    return init, apply
