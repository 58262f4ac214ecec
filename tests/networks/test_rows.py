"""The algebra of a Jacobian's rows, against the whole Jacobian."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from reference import assert_close

from ntkspec.tangents import rows
from ntkspec.tangents.rows import JacobianRows, Outer

RNG = np.random.default_rng(0)
SIZES = [24, 6, 24, 24, 5]
INTERLEAVED = (((4, 2, 3), (1, 0, 2)),)


def drawn(count, kinds):
    """Rows, and the same as one matrix. The second leaf is the first one's bias, if it can be."""
    pieces, whole = [], []
    for size, kind in zip(SIZES, kinds, strict=True):
        if isinstance(kind, tuple):
            positions, order = kind
            left, right = (RNG.normal(size=(count, positions, side)) for side in (4, 6))
            pieces.append(Outer(left, right, order))
            product = np.einsum("npa,npb->nab", left, right).reshape(count, 4, 2, 3)
            whole.append((product.swapaxes(1, 2) if order else product).reshape(count, size))
            continue
        array = pieces[0].right if kind == "bias" else RNG.normal(size=(count, 1, size))
        pieces.append(None if kind == "zeros" else array)
        whole.append(array[:, 0] * (kind != "zeros"))
    return JacobianRows.of(pieces, SIZES), np.hstack(whole)


KINDS = [
    [(1, ()), "bias", (3, ()), (2, INTERLEAVED), "whole"],
    [(2, ()), "whole", "whole", (1, ()), "zeros"],
    ["zeros", "whole", (1, INTERLEAVED), (3, INTERLEAVED), "whole"],
]


@pytest.mark.parametrize("second", KINDS)
@pytest.mark.parametrize("first", KINDS)
def test_products_of_any_two_kinds(first, second):
    (one, matrix), (other, other_matrix) = drawn(5, first), drawn(7, second)
    assert_close(rows.products(one, other), matrix @ other_matrix.T, 1e-14)


@pytest.mark.parametrize("place", [np.asarray, jnp.asarray])
@pytest.mark.parametrize("kinds", KINDS)
def test_what_is_made_of_one(kinds, place):
    (found, matrix), values = drawn(371, kinds), RNG.random(371)
    scales = [RNG.random(size) for size in SIZES]
    with jax.enable_x64(True):
        found, placed, on_leaves = jax.tree.map(place, (found, values, scales))
        assert_close(found.whole(), matrix, 1e-14)
        assert_close(rows.gram(found), matrix @ matrix.T, 1e-14)
        assert_close(rows.squares(found), (matrix**2).sum(axis=1), 1e-14)
        assert_close(rows.squares(found, on_leaves), matrix**2 @ np.concatenate(scales), 1e-14)
        assert_close(rows.transposed_times(found, placed), values @ matrix, 1e-14)
        assert_close(rows.normal_matrix(found, placed), matrix.T * values @ matrix, 1e-14)
