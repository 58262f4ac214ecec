"""The kinds of array that pass between modules."""

import functools
from collections.abc import Sequence
from typing import Any, TypeAlias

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
# Nested containers of arrays, for which Python has no better type.
PyTree: TypeAlias = Any
# A pytree's arrays, in the order of `jax.tree.leaves`.
Leaves: TypeAlias = Sequence[AnyArray]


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


def bytes_in(tree: PyTree) -> int:
    """The size of a pytree's arrays, which may be shapes and dtypes alone."""
    return sum(int(leaf.size) * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))
