"""Names for the kinds of array that pass between modules."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import jax
import numpy as np

# On the host or on a device, and perhaps traced.
Array: TypeAlias = jax.Array | np.ndarray
# A number that may be traced.
Scalar: TypeAlias = float | jax.Array
# Nested containers of arrays, for which Python has no better type.
PyTree: TypeAlias = Any
# A pytree's arrays, in the order of `jax.tree.leaves`.
Leaves: TypeAlias = Sequence[Array]
