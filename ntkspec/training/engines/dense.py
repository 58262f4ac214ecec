"""Autodiff of any network, over as many points at a time as memory allows."""

import jax
import numpy as np

from ntkspec.backend.arrays import Array, Leaves, PyTree
from ntkspec.networks import inputs
from ntkspec.training.engine import Engine, Pass, Slope, add_up


class Dense(Engine):
    """The engine that always applies."""

    name, rank = "dense", 0

    def arrange(self, x: PyTree) -> tuple[PyTree, np.ndarray]:
        return inputs.in_blocks(x, self.network.block_size(self.points))

    def run(self, trained: Leaves, fixed: Leaves, x: PyTree, arrays: PyTree, slope: Slope) -> Pass:
        def one_block(points: PyTree, own: PyTree) -> Pass:
            outputs, backward = jax.vjp(
                lambda p: self.network.apply(p, fixed, points), list(trained)
            )
            return outputs, backward(slope(outputs, own))[0]

        return add_up(one_block, trained, (x, arrays))

    def outputs(self, trained: Leaves, fixed: Leaves, x: PyTree, y: Array) -> jax.Array:
        return add_up(lambda own, _: (self.network.apply(trained, fixed, own), []), [], (x, y))[0]


ENGINE = Dense
