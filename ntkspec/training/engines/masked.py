"""A two-layer ReLU network through its pattern of active units, at one byte an entry.

With M = (x·w > 0), the outputs are rowsum(x ∘ M (a ∘ w)) and the gradient is a ∘ Mᵀ (x ∘ slope).
A GPU's time goes into writing and reading the n × m matrix, so M is kept as int8. The other
operand is cut into int8 digits, and the products are exact in int32.
"""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ntkspec.backend.arrays import Leaves, PyTree
from ntkspec.backend.precision import working_in
from ntkspec.linalg.operator import cut
from ntkspec.models import inputs
from ntkspec.training.engine import Pass, Slope, TwoLayerEngine, add_up, outer_sum

BASE = 128
LARGEST_DIGIT = BASE // 2
LONGEST_SUM = 2**24  # of digits, which then stays within int32
BITS_IN_BYTE, BYTES_IN_WORD = 8, 4
ALIGNED_POINTS = 16  # A GPU's integer products would otherwise pad a copy of the mask.


class Digits(NamedTuple):
    """A float matrix whose column j is Σ_i digits[:, i, j] · places[i, j], to its rounding."""

    digits: jax.Array
    places: jax.Array

    @classmethod
    def of(cls, matrix: jax.Array) -> "Digits":
        """One digit for each byte of the dtype: 55 bits for float64, and 27 for float32."""
        largest = jnp.abs(matrix).max(axis=0, keepdims=True)
        # If XLA computed this anew for each digit, it might not round alike each time.
        rest = jax.lax.optimization_barrier(matrix / jnp.where(largest > 0, largest, 1))
        rest, digits = rest * LARGEST_DIGIT, []
        for _ in range(matrix.dtype.itemsize):
            digit = jnp.round(rest)
            digits.append(digit.astype(jnp.int8))
            rest = (rest - digit) * BASE
        shares = float(BASE) ** -np.arange(len(digits)) / LARGEST_DIGIT
        return cls(jnp.stack(digits, axis=1), shares.astype(matrix.dtype)[:, None] * largest)

    def under(self, mask: jax.Array, axis: int) -> jax.Array:
        """The matrix's rows summed where the mask is 1, with its `axis` running over them."""
        side_by_side = self.digits.reshape(len(self.digits), -1)

        def exact_sums(part: slice) -> jax.Array:
            return jax.lax.dot_general(
                jax.lax.slice_in_dim(mask, part.start, part.stop, axis=axis),
                side_by_side[part],
                dimension_numbers=(((axis,), (0,)), ((), ())),
                precision=jax.lax.Precision.DEFAULT,
                preferred_element_type=jnp.int32,
            ).astype(self.places.dtype)

        sums = jnp.asarray(sum(map(exact_sums, cut(len(self.digits), LONGEST_SUM))))
        return (sums.reshape(-1, *self.places.shape) * self.places[None]).sum(axis=1)


@functools.partial(jax.custom_jvp, nondiff_argnums=(2,))
def sums_under(mask: jax.Array, matrix: jax.Array, axis: int) -> jax.Array:
    """`Digits.under`. Rounding to digits has no derivative, so it takes that of the plain product,
    which a line search or SAM may ask for."""
    return Digits.of(matrix).under(mask, axis)


@sums_under.defjvp
def _tangent_of_sums(axis: int, given: PyTree, tangents: PyTree) -> tuple[jax.Array, jax.Array]:
    (mask, matrix), (_, tangent) = given, tangents
    moved = jnp.tensordot(mask.astype(matrix.dtype), tangent, ((axis,), (0,)), precision="highest")
    return sums_under(mask, matrix, axis), moved


def active(x: jax.Array, w: jax.Array) -> jax.Array:
    """x @ w > 0 as int8, for a multiple of eight points.

    Written directly, it has a GPU load each weight anew for every point. So the signs of eight
    points are first found together, as the bits of a byte, and then spread out a word at a time.
    """
    width = w.shape[1]
    shifts = np.arange(BITS_IN_BYTE, dtype=np.uint8)[:, None, None]
    is_on = (outer_sum(x, w) > 0).astype(jnp.uint8).reshape(BITS_IN_BYTE, -1, width)
    packed = jax.lax.optimization_barrier((is_on << shifts).sum(axis=0, dtype=jnp.uint8))
    word = np.dtype(f"u{math.gcd(width, BYTES_IN_WORD)}")
    lowest_bits = np.ones((1, 1, word.itemsize), np.uint8).view(word)
    spread = (packed.view(word)[None] >> shifts) & lowest_bits
    # The barrier has the mask written once, and not recomputed inside each product.
    return jax.lax.optimization_barrier(spread).view(jnp.int8).reshape(len(x), width)


class Masked(TwoLayerEngine):
    """The engine for `TwoLayerReLU` on a GPU. Its integer operand widens with the dimension."""

    name, rank = "masked", 20
    has_float_products = False

    def suits_device(self) -> bool:
        return self.coordinates <= self.hardware.masked_up_to

    @property
    def _block(self) -> int:
        return min(self.points, max(1, self.hardware.block_entries // self.width))

    def workspace(self) -> int:
        (weights,) = self.network.trained
        aligned = ALIGNED_POINTS * math.ceil(self._block / ALIGNED_POINTS)
        # The weights' digits are as large as the weights, and their int32 sums four times that.
        return aligned * self.width + 6 * weights.nbytes

    def arrange(self, x: np.ndarray) -> tuple[PyTree, np.ndarray]:
        with working_in(x.dtype):
            lifted = np.asarray(self.two_layer.lift(x))
        return inputs.in_blocks(lifted, self._block, multiple=ALIGNED_POINTS)

    def run(self, trained: Leaves, fixed: Leaves, x: PyTree, arrays: PyTree, slope: Slope) -> Pass:
        units = self.network.whole(trained, fixed)
        signs = units.readout[None]
        signed = (units.w * signs).T

        def one_block(lifted: jax.Array, in_block: PyTree) -> Pass:
            mask = active(lifted, units.w)
            outputs = (lifted * sums_under(mask, signed, 1)).sum(axis=1, keepdims=True)
            return outputs, [sums_under(mask, lifted * slope(outputs, in_block), 0).T]

        outputs, (grads,) = add_up(one_block, trained, (x, arrays))
        return outputs, [grads * signs]


ENGINE = Masked
