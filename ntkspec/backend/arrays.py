"""The kinds of array that pass between modules."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from array_api_compat import array_namespace, device

# On the host or on a device, and perhaps traced.
Array: TypeAlias = jax.Array | np.ndarray
# That of any framework, used through the array API. They share no type.
AnyArray: TypeAlias = Any
# A number that may be traced.
Scalar: TypeAlias = float | jax.Array
# A place along an axis, which is traced within a loop.
Index: TypeAlias = int | jax.Array
# Nested containers of arrays, for which Python has no better type.
PyTree: TypeAlias = Any
# A pytree's arrays, in the order of `jax.tree.leaves`.
Leaves: TypeAlias = Sequence[AnyArray]

Carry = TypeVar("Carry")


def placed_like(other: AnyArray, values: np.ndarray) -> AnyArray:
    """Values from the host, in another array's framework and dtype and on its device."""
    return array_namespace(other).asarray(values, dtype=other.dtype, device=device(other))


@functools.singledispatch
def to_host(array: AnyArray) -> np.ndarray:
    """As NumPy's. A framework that NumPy cannot read registers its own way."""
    return np.asarray(array)


@functools.singledispatch
def to_device(array: AnyArray) -> AnyArray:
    """In float64, on the device where it lies; or, from the host, on JAX's default one."""
    return jnp.asarray(array, float)


@functools.singledispatch
def added_at(vectors: AnyArray, indices: AnyArray, size: int) -> AnyArray:
    """That many rows of zeros, to which each vector is added at its index. The default is JAX's."""
    return jax.ops.segment_sum(vectors, indices, size)


@added_at.register
def _added_on_host(vectors: np.ndarray, indices: np.ndarray, size: int) -> np.ndarray:
    np.add.at(total := np.zeros((size, vectors.shape[1]), vectors.dtype), indices, vectors)
    return total


def in_slices(
    step: Callable[[Carry, Index, int], Carry], carry: Carry, length: int, most: int
) -> Carry:
    """Runs `step(carry, start, size)` over the parts of an axis, each of at most that size.

    JAX's arrays get a compiled loop, in which one part's memory serves the next.
    """
    done = 0
    if length >= 2 * most and isinstance(jax.tree.leaves(carry)[0], jax.Array):
        carry = jax.lax.fori_loop(0, length // most, lambda i, c: step(c, i * most, most), carry)
        done = length - length % most
    for start in range(done, length, most):
        carry = step(carry, start, min(most, length - start))
    return carry


def sliced(array: AnyArray, start: Index, size: int, axis: int) -> AnyArray:
    """The part of an array that such a step is for."""
    if isinstance(start, int):
        return array[(*[slice(None)] * (axis % array.ndim), slice(start, start + size))]
    return jax.lax.dynamic_slice_in_dim(array, start, size, axis % array.ndim)


def bytes_in(tree: PyTree) -> int:
    """The size of a pytree's arrays, which may be shapes and dtypes alone."""
    return sum(int(leaf.size) * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))
