"""Ways to get a network's outputs and gradient in one pass over the points.

An engine arranges the points once, on the host. Its `run` takes the parameters, the arranged
inputs, other per-point arrays arranged alike, and `slope(outputs, arrays)`, the loss's derivative
in the outputs. It returns the outputs, and the gradient in the movable parameters.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ntkspec import arguments
from ntkspec.networks.two_layer import TwoLayerReLU
from ntkspec.training.circle import Circle
from ntkspec.training.model import Model, movable

Slope = Callable[[jax.Array, Any], jax.Array]
NAMES = ("auto", "circle", "blocked", "dense")


def _in_blocks(x: np.ndarray, most: int) -> tuple[np.ndarray, np.ndarray]:
    """Equal blocks of the points, and which point each slot holds; −1 marks padding."""
    count = -(-len(x) // most)
    slots = np.arange(count * -(-len(x) // count)).reshape(count, -1)
    slots[slots >= len(x)] = -1
    return x[slots], slots


def _add_up(one_block: Callable[..., Any], params: Any, blocks: Any) -> tuple[jax.Array, Any]:
    """The outputs of all blocks, and the sum of their gradients."""
    if len(jax.tree.leaves(blocks)[0]) == 1:
        outputs, grads = one_block(*jax.tree.map(lambda a: a[0], blocks))
        return outputs[None], grads

    def step(total: Any, block: Any) -> tuple[Any, jax.Array]:
        outputs, grads = one_block(*block)
        return jax.tree.map(jnp.add, total, grads), outputs

    grads, outputs = jax.lax.scan(step, jax.tree.map(jnp.zeros_like, movable(params)), blocks)
    return outputs, grads


@dataclass(frozen=True)
class Dense:
    """Autodiff of any network, over as many points at a time as memory allows."""

    model: Model
    name = "dense"

    def arrange(self, x: np.ndarray, dtype: np.dtype) -> tuple[Any, np.ndarray]:
        return _in_blocks(x.astype(dtype), self.model.block)

    def run(self, params: Any, inputs: Any, arrays: Any, slope: Slope) -> tuple[jax.Array, Any]:
        def one_block(x: jax.Array, own: Any) -> tuple[jax.Array, Any]:
            outputs, pull = jax.vjp(lambda p: self.model.apply(p, x), params)
            return outputs, movable(pull(slope(outputs, own))[0])

        return _add_up(one_block, params, (inputs, arrays))


@dataclass(frozen=True)
class Blocked:
    """A two-layer ReLU network on any sphere, in blocks whose activations stay in the cache."""

    network: TwoLayerReLU
    width: int
    name = "blocked"

    def arrange(self, x: np.ndarray, dtype: np.dtype) -> tuple[Any, np.ndarray]:
        # A CPU wants about 4 MB of activations at a time, and an accelerator as many as fit.
        entries = 2**19 if jax.default_backend() == "cpu" else 2**27
        return _in_blocks(x.astype(dtype), max(8, 2 * x.shape[1], entries // self.width))

    def run(self, params: Any, inputs: Any, arrays: Any, slope: Slope) -> tuple[jax.Array, Any]:
        signs = params.readout

        def one_block(points: jax.Array, own: Any) -> tuple[jax.Array, Any]:
            x = self.network._lift(points)
            before = x @ params.w
            outputs = jnp.maximum(before, 0) @ signs
            # Scaling the points, not the activations, keeps the last product's operand a mask.
            return outputs, (x * slope(outputs, own)[:, None]).T @ (before > 0).astype(x.dtype)

        outputs, grads = _add_up(one_block, params, (inputs, arrays))
        return outputs, grads * signs[None]


Engine = Circle | Blocked | Dense


def choose(name: str, model: Model, x: np.ndarray) -> Engine:
    """The engine of that name, or for "auto" the fastest one that applies."""
    name, core = arguments.choice("engine", name, NAMES), model.core
    if name == "dense" or (name == "auto" and not isinstance(core, TwoLayerReLU)):
        return Dense(model)
    if not isinstance(core, TwoLayerReLU):
        raise ValueError(f"engine={name!r} serves TwoLayerReLU only: use engine='auto'")
    if name == "circle" and x.shape[1] != 2:
        raise ValueError(f"engine='circle' needs points on Sphere(1), not Sphere({x.shape[1] - 1})")
    return Circle(core) if x.shape[1] == 2 and name != "blocked" else Blocked(core, model.width)
