"""`JaxLinearisation`: the methods of `Traced`, compiled for the host."""

import copy
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from ntkspec.backend import placement, programs
from ntkspec.backend.arrays import Array, Leaves, PyTree
from ntkspec.backend.precision import working_in
from ntkspec.networks import diagonal, factors, inputs
from ntkspec.networks.linearisation import Linearisation, Parameters, RowMaker
from ntkspec.networks.traced import Traced

if TYPE_CHECKING:
    from ntkspec.networks.jax_network import JaxNetwork


class JaxLinearisation(Linearisation):
    """Its copies on other points or arrays share its programs, and so compile nothing.

    Attributes:
        traced: The first argument of each.
    """

    networks: Sequence["JaxNetwork"]

    def __init__(self, networks: Sequence["JaxNetwork"], mesh: Mesh | None) -> None:
        self.networks, self._mesh, self._dtype = networks, mesh, networks[0].dtype
        self.traced = Traced.of(networks, mesh)
        self.fixed = self.traced.fixed
        self._compiled = functools.cache(programs.reusable)

    def _run(self, function: Callable[..., PyTree], *arrays: PyTree) -> Any:
        with working_in(self._dtype):
            results = placement.gather(self._compiled(function)(*arrays))
        return jax.tree.map(lambda array: array.astype(np.result_type(array, float)), results)

    def _with(self, traced: Traced) -> Self:
        other = copy.copy(self)
        other.traced, other.fixed = traced, traced.fixed
        return other

    def on(self, points: Sequence[PyTree]) -> Self:
        return self._with(self.traced.on(points))

    def with_fixed(self, fixed: Leaves) -> Self:
        return self._with(dataclasses.replace(self.traced, fixed=self.put(fixed)))

    def put(self, leaves: Leaves) -> Leaves:
        with working_in(self._dtype):
            return placement.put(list(leaves), self._mesh)

    def outputs(self, trained: Leaves) -> np.ndarray:
        return self._run(Traced.outputs, self.traced, trained)

    def jvp(self, trained: Leaves, direction: Leaves) -> np.ndarray:
        return self._run(Traced.jvp, self.traced, trained, direction)

    def vjp(self, trained: Leaves, values: np.ndarray) -> list[np.ndarray]:
        return self._run(Traced.vjp, self.traced, trained, values)

    def kernel_times(
        self, at: Parameters, values: np.ndarray, others: Sequence[Self] = ()
    ) -> np.ndarray:
        return self._run(_kernel_times, self.traced, [each.traced for each in others], at, values)

    def real_change(self, at: Parameters, values: np.ndarray, shrinkage: float) -> np.ndarray:
        return self._run(_real_change, self.traced, at, values, shrinkage)

    def row_makers(self, factored: bool) -> list[RowMaker]:
        if not all(network.is_pointwise for network in self.networks):
            return []
        return [
            RowMaker(functools.partial(self._rows, own), own.entries, own.positions)
            for own in factors.jacobians_of(self.networks, factored)
        ]

    def _rows(
        self, jacobian: factors.Jacobian, trained: Leaves, fixed: Leaves, x: PyTree
    ) -> factors.Factors:
        with working_in(self._dtype):
            return jacobian.at(trained, fixed, inputs.cast(x, self._dtype))

    def squares(self, position: int, at: Parameters, cotangents: np.ndarray) -> np.ndarray:
        is_pointwise = self.networks[position].is_pointwise
        function = diagonal.squares_by_point if is_pointwise else diagonal.squares_by_probe
        own = self.traced.parts()[position]
        return self._run(
            function, own, at.trained, cotangents.astype(self._dtype), at.preconditioner
        )

    def mean_diagonals(self, trained: Leaves) -> np.ndarray:
        return self._run(self._mean_diagonals, self.traced, trained)

    @functools.cached_property
    def _mean_diagonals(self) -> Callable[[Traced, Leaves], jax.Array]:
        are_pointwise = [network.is_pointwise for network in self.networks]
        return functools.partial(diagonal.mean_diagonals, are_pointwise=are_pointwise)


def _direction(own: Traced, at: Parameters, values: Array) -> Leaves:
    """P Jᵀ · values."""
    gradient = own.vjp(at.trained, values)
    if at.preconditioner is None:
        return gradient
    return jax.tree.map(jnp.multiply, gradient, at.preconditioner)


def _kernel_times(
    own: Traced, others: list[Traced], at: Parameters, values: jax.Array
) -> jax.Array:
    """In one program, so that both passes share their activations."""
    direction = _direction(own, at, values)
    return jnp.concatenate([each.jvp(at.trained, direction) for each in (own, *others)])


def _real_change(own: Traced, at: Parameters, values: jax.Array, shrinkage: jax.Array) -> jax.Array:
    pairs = zip(at.trained, _direction(own, at, values), strict=True)
    moved = [leaf + (change - shrinkage * leaf) for leaf, change in pairs]
    return own.outputs(moved) - own.outputs(at.trained)
