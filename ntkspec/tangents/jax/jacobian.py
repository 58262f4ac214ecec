"""`JaxJacobian`: a pytree, whose methods are traced by ntkspec or under the user's own jit."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from ntkspec.backend import hardware, placement, programs
from ntkspec.backend.arrays import Array, Leaves, PyTree
from ntkspec.backend.precision import working_in
from ntkspec.models import inputs
from ntkspec.models.model import is_inexact
from ntkspec.tangents.jacobian import Jacobian, Verdict, dealt
from ntkspec.tangents.jax import factors
from ntkspec.tangents.jax.network import JaxNetwork
from ntkspec.tangents.rows import JacobianRows, joined, products

_jitted = functools.cache(jax.jit)


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class JaxJacobian(Jacobian):
    """Its copies on other points or arrays have the same program.

    Attributes:
        blocks: The inputs of each network, with the axes (blocks, points in a block, …).
    """

    networks: tuple[JaxNetwork, ...] = field(metadata={"static": True})
    blocks: list[PyTree]
    fixed: Leaves
    mesh: Mesh | None = field(default=None, metadata={"static": True})

    @classmethod
    def of(cls, networks: Sequence[JaxNetwork], mesh: Mesh | None = None) -> Self:
        empty = cls(tuple(networks), [], [], mesh)
        return empty.on([network.x for network in networks]).with_fixed(networks[0].fixed)

    @classmethod
    def in_one_block(cls, networks: Sequence[JaxNetwork]) -> Self:
        """For use under the caller's own jit, vmap or grad: all the points are one block."""
        blocks = [inputs.take(network.traced_inputs(), np.newaxis) for network in networks]
        return cls(tuple(networks), blocks, networks[0].fixed)

    def put(self, leaves: Leaves) -> Leaves:
        with working_in(self.networks[0].dtype):
            return placement.put(list(leaves), self.mesh)

    def on(self, points: Sequence[PyTree]) -> Self:
        with working_in(self.networks[0].dtype):
            return dataclasses.replace(self, blocks=list(map(self._placed, self.networks, points)))

    def _placed(self, network: JaxNetwork, x: PyTree) -> PyTree:
        shares = network.shares_among(1 if self.mesh is None else self.mesh.size)
        most = network.block_size(network.points) * shares
        blocks, _ = inputs.in_blocks(inputs.cast(x, network.dtype), most, multiple=shares)
        return (
            jax.device_put(blocks)
            if self.mesh is None
            else placement.put_blocks(blocks, self.mesh, 1)
        )

    def with_fixed(self, fixed: Leaves) -> Self:
        return dataclasses.replace(self, fixed=self.put(fixed))

    def part(self, position: int) -> Self:
        networks, blocks = (self.networks[position],), [self.blocks[position]]
        return dataclasses.replace(self, networks=networks, blocks=blocks)

    def outputs(self, trained: Leaves) -> jax.Array:
        return self._at_all_points(lambda network, x: network.apply(trained, self.fixed, x))

    def jvp(self, trained: Leaves, direction: Leaves) -> jax.Array:
        def on_block(network: JaxNetwork, x: PyTree) -> jax.Array:
            # The pass back is transposed, since a model with a custom one has no forward mode.
            outputs, backward = jax.vjp(lambda at: network.apply(at, self.fixed, x), list(trained))
            small = jnp.full_like(outputs, network.cotangent_size)
            return jax.vjp(backward, small)[1]((list(direction),))[0]

        return self._at_all_points(on_block)

    def vjp(self, trained: Leaves, values: Array) -> Leaves:
        outputs, backward = jax.vjp(self.outputs, list(trained))
        values, unit = jnp.asarray(values, outputs.dtype), jnp.ones((), outputs.dtype)
        if (size := min(network.cotangent_size for network in self.networks)) < 1:
            largest = jax.lax.stop_gradient(jnp.abs(values).max())
            unit = jnp.where(largest > 0, largest / size, 1)
        return [unit * jnp.conj(leaf) for leaf in backward(values / unit)[0]]

    def _at_all_points(self, on_block: Callable[[JaxNetwork, PyTree], jax.Array]) -> jax.Array:
        rows = []
        for network, blocks in zip(self.networks, self.blocks, strict=True):
            function = functools.partial(on_block, network)
            if inputs.count(blocks) == 1:
                values = function(inputs.take(blocks, 0))
            else:  # A pass back computes each block's activations again, and so keeps none.
                values = jax.lax.map(jax.checkpoint(function, prevent_cse=False), blocks)
            rows.append(values.ravel()[: network.layout.size])
        return jnp.concatenate(rows)

    def points(self) -> PyTree:
        joined = jax.tree.map(lambda a: a.reshape(-1, *a.shape[2:]), self.blocks[0])
        return inputs.take(joined, slice(self.networks[0].points))

    @property
    def has_rows(self) -> bool:
        return all(network.has_rows for network in self.networks)

    def _row_function(self) -> tuple[factors.RowFunction, Leaves]:
        program, closure = self.networks[0].gradient_at_a_point
        with working_in(self.networks[0].dtype):
            return factors.row_function(program), closure

    def row_shapes(self) -> JacobianRows:
        return self._row_function()[0].shapes

    def rows(self, trained: Leaves, x: PyTree, cotangents: Array | None = None) -> JacobianRows:
        (function, closure), dtype = self._row_function(), self.networks[0].dtype
        with working_in(dtype):
            shared = [*closure, *trained, *self.fixed]
            return function.at_points(shared, inputs.cast(x, dtype), cotangents)

    def held_rows(self, trained: Leaves, x: PyTree, most: int) -> JacobianRows:
        if self.mesh is None:
            return super().held_rows(trained, x, most)
        with working_in(dtype := self.networks[0].dtype):
            blocks = dealt(inputs.cast(x, dtype), most, self.mesh.size)
            found = [self.rows(trained, placement.put(block, self.mesh, 0)) for block in blocks]
            return _over(self.mesh).joined(found)

    def kernel(self, left: JacobianRows, right: JacobianRows) -> Array:
        if self.mesh is None:
            return super().kernel(left, right)
        with working_in(self.networks[0].dtype):
            return placement.gather(_over(self.mesh).kernel(left, None if left is right else right))

    def in_blocks(self, function: Callable[..., jax.Array], arrays: PyTree, most: int) -> jax.Array:
        return _mapped(function, inputs.in_blocks(arrays, most)[0])[: inputs.count(arrays)]

    def by_point(self, function: Callable[..., jax.Array], arrays: PyTree, most: int) -> jax.Array:
        if self.mesh is None:
            return self.in_blocks(function, arrays, most)
        blocks, _ = inputs.in_blocks(arrays, most * self.mesh.size, multiple=self.mesh.size)
        shared = jax.lax.with_sharding_constraint(blocks, placement.split(self.mesh, 1))
        return _mapped(function, shared)[: inputs.count(arrays)]

    def either(self, verdict: Verdict, yes: Callable[[], Any], no: Callable[[], Any]) -> Any:
        if isinstance(verdict, bool | np.bool_):
            return super().either(verdict, yes, no)
        return jax.lax.cond(verdict, yes, no)

    @staticmethod
    def compiled(function: Callable[..., PyTree]) -> Callable[..., PyTree]:
        reusable = programs.reusable(function)

        def call(jacobian: JaxJacobian, *arrays: PyTree) -> PyTree:
            with working_in(jacobian.networks[0].dtype):
                return reusable(jacobian, *arrays)

        return call

    def compute(self, function: Callable[..., jax.Array], *arrays: PyTree) -> jax.Array:
        floats = [leaf.dtype for leaf in jax.tree.leaves(arrays) if is_inexact(leaf)]
        with working_in(np.result_type(*floats)):
            return _jitted(function)(*arrays)

    def room_for_matrices(self) -> float:
        return hardware.room_for_matrices()


def _mapped(function: Callable[..., jax.Array], blocks: PyTree) -> jax.Array:
    results = jax.lax.map(lambda block: function(*block), blocks)
    return results.reshape(-1, *results.shape[2:])


class _MeshAlgebra(NamedTuple):
    """Compiled functions of rows that a mesh shares, whose results it shares by row too."""

    joined: Callable[[list[JacobianRows]], JacobianRows]
    kernel: Callable[[JacobianRows, JacobianRows | None], jax.Array]


@functools.cache
def _over(mesh: Mesh) -> _MeshAlgebra:
    def kernel(left: JacobianRows, right: JacobianRows | None) -> jax.Array:
        # One triangle would leave some devices more work than others.
        return products(left, left if right is None else right)

    by_row = functools.partial(jax.jit, out_shardings=placement.split(mesh, 0))
    return _MeshAlgebra(by_row(placement.on_each(joined, mesh)), by_row(kernel))
