"""Placing arrays on a mesh of devices, on one host or many, and getting them back."""

import contextlib
import dataclasses
import functools
import operator
from collections.abc import Callable, Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from ntkspec.backend import hardware
from ntkspec.backend.arrays import Array, PyTree, to_host
from ntkspec.backend.precision import is_traced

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
def sharing(
    devices: Sequence[jax.Device] | None, given: PyTree, opened: tuple[type, ...] = ()
) -> Iterator[tuple[Mesh | None, PyTree]]:
    """Yields the mesh that is to share a call's rows, and the `given` objects with whole arrays.

    It is that of `devices`; or else the current one; or else that over which any of those arrays
    is spread. The dataclasses in `opened` are searched for arrays too, as pytrees are.
    """
    try:
        current = jax.sharding.get_mesh()
    except ValueError:  # The caller's jit, grad or vmap decides where the work goes.
        if devices is not None:
            raise ValueError(
                "devices does not apply under jit, grad or vmap: shard the points instead"
            ) from None
        yield None, given
        return
    spread: list[jax.Array] = []

    def noted(array: jax.Array) -> jax.Array:
        spread.append(array)
        return array

    _replaced(given, noted, opened)
    with contextlib.ExitStack() as scope:
        if devices is None and current.size > 1:
            # A model may name its axes, so it stays current, with the compiler free to choose.
            mesh = current.update(axis_types=(AxisType.Auto,) * len(current.axis_names))
            scope.enter_context(jax.set_mesh(mesh))
        else:
            if devices is None and spread:
                widest = max((array.sharding.device_set for array in spread), key=len)
                devices = sorted(widest, key=operator.attrgetter("id"))
            mesh = scope.enter_context(working_on(devices))
        yield mesh, _replaced(given, _made_whole, opened) if spread else given


def automatically(function: Callable[..., Array], *given: PyTree) -> Array:
    """Calls a function, with the compiler free to shard traced arrays whose types have a mesh."""
    leaves, structure = jax.tree.flatten(given)
    arrays = {i: leaf for i, leaf in enumerate(leaves) if isinstance(leaf, jax.Array)}
    meshes = [jax.typeof(leaf).sharding.mesh for leaf in arrays.values() if is_traced(leaf)]
    if not (explicit := [mesh for mesh in meshes if mesh.explicit_axes]):
        return function(*given)

    def on_arrays(arrays: dict[int, jax.Array]) -> Array:
        return function(*jax.tree.unflatten(structure, (dict(enumerate(leaves)) | arrays).values()))

    whole = NamedSharding(explicit[0], PartitionSpec())
    return jax.sharding.auto_axes(on_arrays, out_sharding=whole)(arrays)


def is_current(mesh: Mesh) -> bool:
    """Whether it is the one that `jax.set_mesh` has set."""
    return mesh.abstract_mesh == jax.sharding.get_abstract_mesh()


def _replaced(
    given: PyTree, change: Callable[[jax.Array], jax.Array], opened: tuple[type, ...]
) -> PyTree:
    """With a function of each array that lies on several devices. Dicts keep their order."""
    inner = functools.partial(_replaced, change=change, opened=opened)
    if isinstance(given, jax.Array):
        sharding = getattr(given, "sharding", None)  # A traced array has none.
        return change(given) if sharding and len(sharding.device_set) > 1 else given
    if isinstance(given, opened):
        return dataclasses.replace(given, **inner(vars(given)))  # type: ignore[type-var]
    if type(given) is dict:
        return {key: inner(value) for key, value in given.items()}
    if jax.tree_util.all_leaves([given]):
        return given
    return jax.tree.map(inner, given, is_leaf=lambda node: node is not given)


def _made_whole(array: jax.Array) -> jax.Array:
    """The same on the default device, and free to move."""
    if jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key):
        with jax.set_mesh(None):  # type: ignore[arg-type]
            data = jax.random.key_data(array)
        return jax.random.wrap_key_data(_made_whole(data), impl=jax.random.key_impl(array))
    with jax.enable_x64(True):
        return jnp.asarray(gather(array))


@contextlib.contextmanager
def dealing_to(devices: Sequence[jax.Device] | None) -> Iterator[Mesh]:
    """The same for runs side by side, which have a mesh even of JAX's default device alone."""
    with working_on(devices) as mesh, jax.set_mesh(None):  # type: ignore[arg-type]
        yield mesh_of([hardware.default_device()]) if mesh is None else mesh


def place(array: Array, mesh: Mesh, axis: int | None = None) -> jax.Array:
    """An array that every process holds whole, split along `axis` or copied to each device."""
    whole = np.asarray(array)
    return jax.make_array_from_callback(whole.shape, split(mesh, axis), lambda i: whole[i])


def split(mesh: Mesh, axis: int | None) -> NamedSharding:
    """Along that axis over all the devices; for None, a copy on each."""
    spec = PartitionSpec() if axis is None else PartitionSpec(*[None] * axis, mesh.axis_names)
    return NamedSharding(mesh, spec)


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
    spec = split(mesh, 0).spec

    def whole(*trees: PyTree) -> PyTree:
        shapes = None

        def part(*filled: PyTree) -> PyTree:
            nonlocal shapes
            result = function(*_with_empty(filled, trees, 1 / mesh.size))
            shapes = jax.tree.map(jax.typeof, result)
            return _without_empty(result)

        by_part = jax.shard_map(part, mesh=mesh, in_specs=spec, out_specs=spec, check_vma=False)
        joined = by_part(*_without_empty(trees))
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
