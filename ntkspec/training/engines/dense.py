"""Autodiff of any network, over as many points at a time as memory allows."""

import jax
import numpy as np

from ntkspec.backend.arrays import Array, Leaves, PyTree
from ntkspec.models import inputs
from ntkspec.training.engine import Engine, Pass, Slope, add_up


class Dense(Engine):
    """The engine that always applies."""

    name, rank = "dense", 0

    def arrange(self, x: PyTree) -> tuple[PyTree, np.ndarray]:
        most = self.network.block_size(self.points) * self.shares
        return inputs.in_blocks(x, most, multiple=self.shares)

    def run(self, trained: Leaves, fixed: Leaves, x: PyTree, arrays: PyTree, slope: Slope) -> Pass:
        def one_block(points: PyTree, in_block: PyTree) -> Pass:
            outputs, backward = jax.vjp(
                lambda p: self.network.apply(p, fixed, points), list(trained)
            )
            return outputs, backward(slope(outputs, in_block))[0]

        return add_up(one_block, trained, (x, arrays))

    def outputs(self, trained: Leaves, fixed: Leaves, x: PyTree, y: Array) -> jax.Array:
        def without_gradient(points: PyTree, _: Array) -> Pass:
            return self.network.apply(trained, fixed, points), []

        return add_up(without_gradient, [], (x, y))[0]


ENGINE = Dense
