"""The forward pass of the benchmarks' plain networks."""

from collections.abc import Callable
from typing import Any

import jax


def forward(
    layers: Any, x: jax.Array, activation: Callable[[jax.Array], jax.Array] = jax.nn.relu
) -> jax.Array:
    """Through a list of weights and biases, with no activation after the last."""
    for w, b in layers[:-1]:
        x = activation(x @ w + b)
    return x @ layers[-1][0] + layers[-1][1]
