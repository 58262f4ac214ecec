"""Placing arrays on a mesh of devices, on one host or many, and getting them back."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from ntkspec.backend.arrays import Array, PyTree

AXIS = "devices"


def mesh_of(devices: Sequence[jax.Device]) -> Mesh:
    """A mesh with one axis, along which the compiler chooses how to communicate."""
    if not isinstance(devices, Sequence) or not devices or isinstance(devices, str):
        raise TypeError(f"devices={devices!r} must be a list of JAX devices, such as jax.devices()")
    return Mesh(np.array(devices), (AXIS,), axis_types=(AxisType.Auto,))


def own_placement() -> AbstractContextManager[object]:
    """Sets aside a mesh that the user has made current, since a call with devices has its own."""
    return jax.set_mesh(None)  # type: ignore[arg-type]


def place(array: Array, mesh: Mesh, axis: int | None = None) -> jax.Array:
    """An array that every process holds whole, split along `axis` or copied to each device."""
    whole = np.asarray(array)
    spec = PartitionSpec() if axis is None else PartitionSpec(*[None] * axis, AXIS)
    return jax.make_array_from_callback(whole.shape, NamedSharding(mesh, spec), lambda i: whole[i])


def put(tree: PyTree, mesh: Mesh | None, axis: int | None = None) -> PyTree:
    """Places each array of a pytree; without a mesh, on the default device."""
    if mesh is None:
        return jax.device_put(tree)
    return jax.tree.map(lambda array: place(array, mesh, axis), tree)


def split_units(params: PyTree, mesh: Mesh) -> PyTree:
    """Splits each parameter along its last axis that the number of devices divides."""

    def split(leaf: Array) -> jax.Array:
        axes = [i for i, size in enumerate(leaf.shape) if size % mesh.size == 0]
        return place(leaf, mesh, axes[-1] if axes else None)

    return jax.tree.map(split, params)


def on_each(function: Callable[..., PyTree], mesh: Mesh) -> Callable[..., PyTree]:
    """Runs a function on each device's part of its arguments' first axes, and joins the results.

    Empty arrays stay outside, since the XLA of JAX 0.11.2 crashes the process on splitting one.
    """
    spec = PartitionSpec(AXIS)

    def whole(*trees: PyTree) -> PyTree:
        shapes = None

        def part(*filled: PyTree) -> PyTree:
            nonlocal shapes
            result = function(*_with_empty(filled, trees, 1 / mesh.size))
            shapes = jax.tree.map(jax.typeof, result)
            return _without_empty(result)

        split = jax.shard_map(part, mesh=mesh, in_specs=spec, out_specs=spec, check_vma=False)
        joined = split(*_without_empty(trees))
        return _with_empty(joined, shapes, mesh.size)

    return whole


def _without_empty(tree: PyTree) -> PyTree:
    return jax.tree.map(lambda array: array if array.size else None, tree)


def _with_empty(tree: PyTree, like: PyTree, stretch: float) -> PyTree:
    """Puts the empty arrays of `like` back, with their first axes `stretch` times as long."""

    def restored(model: jax.Array, array: jax.Array | None) -> jax.Array:
        shape = (round(model.shape[0] * stretch), *model.shape[1:])
        return jnp.zeros(shape, model.dtype) if array is None else array

    return jax.tree.map(restored, like, tree)


def gather(tree: PyTree) -> PyTree:
    """NumPy copies, whole on every process."""

    def whole(array: Array) -> np.ndarray:
        if isinstance(array, jax.Array) and not array.is_fully_addressable:
            return np.asarray(multihost_utils.process_allgather(array, tiled=True))
        return np.asarray(array)

    return jax.tree.map(whole, tree)


def from_first_process(tree: PyTree) -> PyTree:
    """The first process's arrays, on all of them."""
    return tree if jax.process_count() == 1 else multihost_utils.broadcast_one_to_all(tree)
