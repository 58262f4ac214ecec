"""A finite network to first order about its parameters, on training and held-out points."""

import jax
import numpy as np
from jax.sharding import Mesh

from ntkspec.backend import placement, programs
from ntkspec.backend.arrays import Leaves, PyTree
from ntkspec.backend.precision import working_in
from ntkspec.boundary import arguments
from ntkspec.kernels.products import Products
from ntkspec.networks import inputs
from ntkspec.networks.network import Network
from ntkspec.networks.tangent import Tangent


class Linearised(Products):
    """K = J P Jᵀ, without J. P is a diagonal preconditioner, in the trained leaves' shapes."""

    def __init__(
        self,
        network: Network,
        x: PyTree,
        x_test: PyTree | None,
        preconditioner: Leaves | None = None,
        mesh: Mesh | None = None,
    ) -> None:
        self._arguments = network, x, x_test, preconditioner
        self.network, self.name = network, network.model.name
        self.output_shape, self.rounding = network.output_shape, network.rounding
        self.points, self.held_out = inputs.count(x), 0 if x_test is None else inputs.count(x_test)
        self._own = Tangent(network, x, mesh)
        self._others = None if x_test is None else Tangent(network, x_test, mesh)
        self._start, self._preconditioner = self._own.placed((network.trained, preconditioner))
        self._fused = programs.reusable(self._in_one_program)

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        """Leaves out compiled code and devices, so that a forecast can be pickled."""
        return Linearised, self._arguments

    def initial_outputs(self) -> tuple[np.ndarray, np.ndarray]:
        """f at the training points, and at the held-out ones."""
        own = self._own.outputs(self._start)
        return own, own[:0] if self._others is None else self._others.outputs(self._start)

    def _direction(self, values: np.ndarray) -> Leaves:
        with working_in(self.network.dtype):
            return _scaled(self._own.pull(self._start, values), self._preconditioner)

    def times(self, values: np.ndarray, held_out: bool) -> tuple[np.ndarray, np.ndarray | None]:
        tangents = [self._own, self._others] if held_out and self._others else [self._own]
        blocks = [block for tangent in tangents for block in tangent.blocks]
        if len(blocks) == len(tangents):
            with working_in(self.network.dtype):
                found = self._fused(
                    self._start, self._own.fixed, self._preconditioner, blocks, values
                )
            own, *others = (array.astype(float) for array in placement.gather(found))
        else:
            direction = self._direction(values)
            own, *others = (tangent.push(self._start, direction) for tangent in tangents)
        return own, next(iter(others), None)

    def _in_one_program(
        self,
        start: Leaves,
        fixed: Leaves,
        preconditioner: Leaves | None,
        blocks: list[PyTree],
        values: jax.Array,
    ) -> list[jax.Array]:
        """`times` where each set of points is one block. Both passes share their activations."""
        direction = _scaled(self._own.pulled(start, fixed, blocks[0], values), preconditioner)
        return [self._own.pushed(start, fixed, x, direction) for x in blocks]

    def real_outputs(self, values: np.ndarray) -> np.ndarray:
        """The real network's outputs after the step that moves the linearised one by K · values."""
        direction = self._direction(values)
        with working_in(self.network.dtype):
            moved = [a + b for a, b in zip(self._start, direction, strict=True)]
        return self._own.outputs(moved)


def _scaled(direction: Leaves, preconditioner: Leaves | None) -> Leaves:
    if preconditioner is None:
        return direction
    return [a * b for a, b in zip(direction, preconditioner, strict=True)]


def frozen_adam(network: Network, state: PyTree, b2: float, eps: float) -> Leaves:
    """1 / (√v̂ + ε) for each trained leaf, from the second moments in an optax state."""
    b2, eps = arguments.number("b2", b2, below=1), arguments.number("eps", eps)

    def is_adam(node: object) -> bool:
        return {"count", "nu"} <= set(getattr(node, "_fields", ()))

    found = [node for node in jax.tree.leaves(state, is_leaf=is_adam) if is_adam(node)]
    if len(found) != 1:
        raise TypeError(
            f"adam_state holds {len(found)} states of Adam, and needs one: pass what "
            "optax.adam(...).update last returned, or in NNX optimizer.opt_state"
        )
    count = int(jax.tree.leaves(found[0].count)[0])
    if not count:
        raise ValueError("adam_state has seen no gradient yet: take some real steps first")
    moments = [arguments.real_array("adam_state", nu) for nu in jax.tree.leaves(found[0].nu)]
    shapes, wanted = ([np.shape(leaf) for leaf in own] for own in (moments, network.trained))
    if shapes != wanted:
        raise ValueError(
            f"adam_state has moments of the shapes {shapes}, and the network trains {wanted}"
        )
    return [(1 / (np.sqrt(nu / (1 - b2**count)) + eps)).astype(network.dtype) for nu in moments]
