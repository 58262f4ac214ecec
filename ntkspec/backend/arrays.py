"""The kinds of array that pass between modules."""

from collections.abc import Sequence
from types import ModuleType
from typing import Any, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

# On the host or on a device, and perhaps traced.
Array: TypeAlias = jax.Array | np.ndarray
# One of the two throughout a call.
SameArray = TypeVar("SameArray", jax.Array, np.ndarray)
# A number that may be traced.
Scalar: TypeAlias = float | jax.Array
# Nested containers of arrays, for which Python has no better type.
PyTree: TypeAlias = Any
# A pytree's arrays, in the order of `jax.tree.leaves`.
Leaves: TypeAlias = Sequence[Array]


def library_of(array: Array) -> ModuleType:
    """NumPy or jax.numpy, whichever leaves the array where it is."""
    return jnp if isinstance(array, jax.Array) else np


def bytes_in(tree: PyTree) -> int:
    """The size of a pytree's arrays, which may be shapes and dtypes alone."""
    return sum(int(leaf.size) * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))
