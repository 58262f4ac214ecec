"""Placing arrays on a mesh of devices, on one host or many, and getting them back."""

import contextlib
from collections.abc import Callable, Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from ntkspec.backend import hardware
from ntkspec.backend.arrays import Array, PyTree, to_host

AXIS = "devices"


def mesh_of(devices: Sequence[jax.Device]) -> Mesh:
    """A mesh with one axis, along which the compiler chooses how to communicate."""
    if not isinstance(devices, Sequence) or not devices or isinstance(devices, str):
        raise TypeError(f"devices={devices!r} must be a list of JAX devices, such as jax.devices()")
    return Mesh(np.array(devices), (AXIS,), axis_types=(AxisType.Auto,))


@contextlib.contextmanager
def working_on(devices: Sequence[jax.Device] | None) -> Iterator[Mesh | None]:
    """Yields the mesh for a `devices` argument, and makes one of them the default device.

    A mesh that the user has made current is set aside, since the call then has its own.
    """
    if devices is None:
        yield None
        return
    mesh = mesh_of(devices)
    local = [device for device in devices if device.process_index == jax.process_index()]
    default = jax.default_device(local[0]) if local else contextlib.nullcontext()
    with jax.set_mesh(None), default:  # type: ignore[arg-type]
        yield mesh


@contextlib.contextmanager
def dealing_to(devices: Sequence[jax.Device] | None) -> Iterator[Mesh]:
    """The same for runs side by side, which have a mesh even of JAX's default device alone."""
    with working_on(devices) as mesh, jax.set_mesh(None):  # type: ignore[arg-type]
        yield mesh_of([hardware.default_device()]) if mesh is None else mesh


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


def put_blocks(tree: PyTree, mesh: Mesh, axis: int) -> PyTree:
    """Splits each array along an axis if the devices can share that equally, and else copies it."""

    def placed(array: Array) -> jax.Array:
        is_even = array.shape[axis] % mesh.size == 0
        return place(array, mesh, axis % array.ndim if is_even else None)

    return jax.tree.map(placed, tree)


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
        return to_host(array)

    return jax.tree.map(whole, tree)


def from_first_process(tree: PyTree) -> PyTree:
    """The first process's arrays, on all of them."""
    return tree if jax.process_count() == 1 else multihost_utils.broadcast_one_to_all(tree)
