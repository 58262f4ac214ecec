"""`Traced`: networks on their points, as a pytree whose methods JAX traces."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from ntkspec.backend import placement
from ntkspec.backend.arrays import Array, Leaves, PyTree
from ntkspec.backend.precision import working_in
from ntkspec.networks import inputs

if TYPE_CHECKING:
    from ntkspec.networks.jax_network import JaxNetwork


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Traced:
    """f, J v and Jᵀ u, in bounded memory, for some networks that share their variables.

    Values, parameters and directions are as in a `Linearisation`.

    Attributes:
        networks: One, or one for each term of a loss.
        blocks: The inputs of each, with the axes (blocks, points in a block, …).
        fixed: The float arrays that are not trained.
    """

    networks: tuple["JaxNetwork", ...] = field(metadata={"static": True})
    blocks: list[PyTree]
    fixed: Leaves

    @classmethod
    def of(cls, networks: Sequence["JaxNetwork"], mesh: Mesh | None = None) -> "Traced":
        """Puts the points on the default device, or splits them over a `mesh`."""
        with working_in(networks[0].dtype):
            blocks = [_in_blocks(network, network.x, mesh) for network in networks]
            return cls(tuple(networks), blocks, placement.put(networks[0].fixed, mesh))

    @classmethod
    def in_one_block(cls, networks: Sequence["JaxNetwork"]) -> "Traced":
        """For use under the caller's own jit, vmap or grad: all the points are one block."""
        blocks = [inputs.take(network.traced_inputs(), np.newaxis) for network in networks]
        return cls(tuple(networks), blocks, networks[0].fixed)

    def parts(self) -> list["Traced"]:
        """One for each network."""
        pairs = zip(self.networks, self.blocks, strict=True)
        return [Traced((network,), [blocks], self.fixed) for network, blocks in pairs]

    def points(self) -> list[PyTree]:
        """Each network's inputs, out of their blocks."""
        joined = jax.tree.map(lambda a: a.reshape(-1, *a.shape[2:]), self.blocks)
        return [inputs.take(x, slice(n.points)) for n, x in zip(self.networks, joined, strict=True)]

    def on(self, points: Sequence[PyTree]) -> "Traced":
        """The same on as many other inputs for each network, which takes no new compilation."""
        with working_in(self.networks[0].dtype):
            blocks = list(map(_in_blocks, self.networks, points))
        return dataclasses.replace(self, blocks=blocks)

    def outputs(self, trained: Leaves) -> jax.Array:
        """f."""
        return self._at_all_points(lambda network, x: network.apply(trained, self.fixed, x))

    def jvp(self, trained: Leaves, direction: Leaves) -> jax.Array:
        """J · direction: how the outputs move, to first order."""

        def on_block(network: "JaxNetwork", x: PyTree) -> jax.Array:
            # The pass back is transposed, since a model with a custom one has no forward mode.
            outputs, backward = jax.vjp(
                lambda own: network.apply(own, self.fixed, x), list(trained)
            )
            return jax.vjp(backward, outputs)[1]((list(direction),))[0]

        return self._at_all_points(on_block)

    def vjp(self, trained: Leaves, values: Array) -> Leaves:
        """Jᵀ · values: the direction in which ⟨values, f⟩ rises fastest."""
        outputs, backward = jax.vjp(self.outputs, list(trained))
        return [jnp.conj(leaf) for leaf in backward(values.astype(outputs.dtype))[0]]

    def _at_all_points(self, on_block: Callable[["JaxNetwork", PyTree], jax.Array]) -> jax.Array:
        rows = []
        for network, blocks in zip(self.networks, self.blocks, strict=True):
            own = functools.partial(on_block, network)
            if inputs.count(blocks) == 1:
                values = own(inputs.take(blocks, 0))
            else:  # A pass back computes each block's activations again, and so keeps none.
                values = jax.lax.map(jax.checkpoint(own, prevent_cse=False), blocks)
            rows.append(values.ravel()[: network.layout.size])
        return jnp.concatenate(rows)


def _in_blocks(network: "JaxNetwork", x: PyTree, mesh: Mesh | None = None) -> PyTree:
    """Points that do not interact are padded until the devices can share them equally."""
    shares = mesh.size if mesh is not None and network.points > 1 and network.is_pointwise else 1
    most = network.block_size(network.points) * shares
    blocks, slots = inputs.in_blocks(inputs.cast(x, network.dtype), most, multiple=shares)
    is_split = mesh is not None and slots.shape[1] % mesh.size == 0
    return placement.put(blocks, mesh, axis=1 if is_split else None)
