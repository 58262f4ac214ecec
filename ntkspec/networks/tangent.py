"""A finite network's outputs and their derivatives, in bounded memory."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from ntkspec.backend import placement, programs
from ntkspec.backend.arrays import Leaves, PyTree
from ntkspec.backend.precision import working_in
from ntkspec.kernels.gram import cut
from ntkspec.networks import inputs
from ntkspec.networks.network import Network


class Tangent:
    """f, J and Jᵀ for a network on some points. Values at the points have the shape (n, outputs).

    A complex leaf counts as its real and its imaginary part.
    """

    def __init__(self, network: Network, x: PyTree, mesh: Mesh | None = None) -> None:
        """The points are split over the `mesh`. Parameters must then be `placed` on it."""
        self.network, self.points, self.mesh = network, inputs.count(x), mesh
        self.parts = self._parts()
        x = inputs.cast(x, network.dtype)
        self.blocks = [self._split(inputs.take(x, part)) for part in self.parts]
        self.fixed = self.placed(network.fixed)
        self._apply = programs.reusable(network.apply)
        self._pull, self._push = programs.reusable(self.pulled), programs.reusable(self.pushed)

    def _parts(self) -> list[slice]:
        """Blocks that the devices can share equally, and then the few points that are left."""
        side = self.network.block_size(self.points)
        if self.mesh is None or not self.network.is_pointwise:
            return cut(self.points, side)
        shared = self.points - self.points % self.mesh.size
        rest = [slice(shared, self.points)] if shared < self.points else []
        return cut(shared, side * self.mesh.size) + rest

    def _split(self, x: PyTree) -> PyTree:
        return self.placed(x, 0 if self.mesh and inputs.count(x) % self.mesh.size == 0 else None)

    def placed(self, tree: PyTree, axis: int | None = None) -> PyTree:
        """Arrays where the points are: whole on each device, or split along `axis`."""
        with working_in(self.network.dtype):
            if (mesh := self.mesh) is None:
                return jax.device_put(tree)
            return jax.tree.map(lambda array: placement.place(array, mesh, axis), tree)

    def outputs(self, trained: Leaves) -> np.ndarray:
        """f."""
        with working_in(self.network.dtype):
            values = [self._apply(trained, self.fixed, x) for x in self.blocks]
        return np.concatenate(placement.gather(values), dtype=float)

    def push(self, trained: Leaves, direction: Leaves) -> np.ndarray:
        """J · direction: how the outputs move, to first order."""
        with working_in(self.network.dtype):
            values = [self._push(trained, self.fixed, x, direction) for x in self.blocks]
        return np.concatenate(placement.gather(values), dtype=float)

    def pull(self, trained: Leaves, values: np.ndarray) -> Leaves:
        """Jᵀ · values: the direction in which ⟨values, f⟩ rises fastest."""
        total = None
        with working_in(self.network.dtype):
            for part, x in zip(self.parts, self.blocks, strict=True):
                own = self._pull(trained, self.fixed, x, values[part])
                total = own if total is None else jax.tree.map(jnp.add, total, own)
        assert total is not None
        return total

    def beyond_linear(self, start: Leaves, end: Leaves) -> tuple[np.ndarray, np.ndarray]:
        """The outputs' change between two sets of parameters, and its part beyond first order."""
        change = self.outputs(end) - self.outputs(start)
        step = [np.subtract(after, before) for before, after in zip(start, end, strict=True)]
        return change, change - self.push(start, step)

    def pulled(self, trained: Leaves, fixed: Leaves, x: PyTree, values: jax.Array) -> Leaves:
        """`pull` on one block, to be traced."""
        outputs, pull = jax.vjp(lambda own: self.network.apply(own, fixed, x), list(trained))
        return [jnp.conj(leaf) for leaf in pull(values.astype(outputs.dtype))[0]]

    def pushed(self, trained: Leaves, fixed: Leaves, x: PyTree, direction: Leaves) -> jax.Array:
        """`push` on one block, to be traced."""

        def apply(own: Leaves) -> jax.Array:
            return self.network.apply(own, fixed, x)

        if not self.network.operations("custom_vjp"):
            return jax.jvp(apply, (list(trained),), (list(direction),))[1]
        # A custom backward pass has no forward mode, but it is linear, and so can be transposed.
        outputs, pull = jax.vjp(apply, list(trained))
        return jax.vjp(pull, outputs)[1]((list(direction),))[0]
