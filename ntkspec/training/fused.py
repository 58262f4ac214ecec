"""The two passes of a two-layer ReLU network in few dimensions, as loops that a CPU vectorises.

Neither stores a number for each point and unit, so neither waits for a cache or for memory. Both
are unrolled, and are jitted so that they are traced once for each shape.
"""

import functools
from collections.abc import Iterable

import jax
import jax.numpy as jnp
import numpy as np

from ntkspec.training.engine import outer_sum

FOLD = 16  # units, whose outputs are added up before any is stored
WORD, BYTE = 32, 8  # points, at a bit each
_BITS = (np.arange(2**BYTE)[:, None] >> np.arange(BYTE)) % 2


@jax.jit
def outputs(x: jax.Array, w: jax.Array, readout: jax.Array) -> jax.Array:
    """relu(x @ w) @ readout. The inner loop runs over the points, with the weights held still."""
    padding = -len(readout) % FOLD
    w = jnp.pad(w.T, ((0, padding), (0, 0))).reshape(-1, FOLD, len(w))
    readout = jnp.pad(readout, (0, padding)).reshape(-1, FOLD)
    columns = jax.lax.optimization_barrier(x.T)
    before = (outer_sum(w[:, unit], columns) for unit in range(FOLD))
    folded = _total(jnp.where(z <= 0, 0, z) * readout[:, i, None] for i, z in enumerate(before))
    # XLA has a fast kernel for this product, and none for a sum over the first axis.
    return jnp.ones(len(folded), folded.dtype) @ folded


@jax.jit
def sums_where_active(x: jax.Array, w: jax.Array, rows: jax.Array) -> jax.Array:
    """rows.T @ (x @ w > 0), for a multiple of `WORD` points.

    A unit's pattern on eight points is a byte, which looks up the sum of those rows in a table.
    """
    # An integer as wide as the floats fills the same vector lanes.
    unsigned = np.dtype(f"uint{8 * w.dtype.itemsize}").type
    bytes_of_rows = rows.reshape(-1, WORD // BYTE, BYTE, rows.shape[1])

    def add_word(total: jax.Array, word: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, None]:
        points, own_rows = word
        active = (outer_sum(point[None], w)[0] > 0 for point in points)
        bits = _total(jnp.where(on, unsigned(2**i), unsigned(0)) for i, on in enumerate(active))
        bits = jax.lax.optimization_barrier(bits)
        tables = jnp.einsum("kp,bpc->bkc", _BITS.astype(rows.dtype), own_rows)
        for i, table in enumerate(tables):
            byte = ((bits >> (BYTE * i)) & (2**BYTE - 1)).astype(jnp.int32)
            total += table.at[byte].get(mode="promise_in_bounds", wrap_negative_indices=False)
        return total, None

    words = x.reshape(-1, WORD, x.shape[1]), bytes_of_rows
    return jax.lax.scan(add_word, jnp.zeros((w.shape[1], rows.shape[1]), w.dtype), words)[0].T


def _total(terms: Iterable[jax.Array]) -> jax.Array:
    return functools.reduce(jnp.add, terms)
