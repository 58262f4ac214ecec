"""A two-layer ReLU network on any sphere, in blocks whose activations stay in the cache."""

import jax
import jax.numpy as jnp
import numpy as np

from ntkspec import hardware
from ntkspec.arrays import Leaves, PyTree
from ntkspec.training.engine import Pass, Slope, TwoLayerEngine, add_up, in_blocks


class Blocked(TwoLayerEngine):
    """The engine for `TwoLayerReLU` in any dimension."""

    name, rank = "blocked", 10

    def arrange(self, x: np.ndarray) -> tuple[PyTree, np.ndarray]:
        width = self.network.trained[0].shape[1]
        return in_blocks(x, max(8, 2 * x.shape[1], hardware.current().block_entries // width))

    def run(self, trained: Leaves, fixed: Leaves, x: PyTree, arrays: PyTree, slope: Slope) -> Pass:
        units = self.network.whole(trained, fixed)
        signs = units.readout

        def one_block(points: jax.Array, own: PyTree) -> Pass:
            lifted = self.two_layer.lift(points)
            before = lifted @ units.w
            outputs = (jnp.maximum(before, 0) @ signs)[:, None]
            # Scaling the points, not the activations, keeps the last product's operand a mask.
            return outputs, [(lifted * slope(outputs, own)).T @ (before > 0).astype(before.dtype)]

        outputs, (grads,) = add_up(one_block, trained, (x, arrays))
        return outputs, [grads * signs[None]]


ENGINE = Blocked
