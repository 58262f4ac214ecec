"""The algebra of a Jacobian's rows, against the whole Jacobian."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cases import long_after
from reference import assert_close

from ntkspec.tangents import rows
from ntkspec.tangents.outer import Expanded, Factor, Factored, OneHot, Outer, Sliding, Windows
from ntkspec.tangents.rows import JacobianRows

RNG = np.random.default_rng(0)
SIZES, OUTPUTS = [30, 5, 30, 30, 30], 2
INTERLEAVED = (((5, 2, 3), (1, 0, 2)),)


def term_of(kind, points):
    """With its two sides written out. A number is that of a dense layer's positions."""
    positions = kind if isinstance(kind, int) else 3
    left = RNG.normal(size=(points, 1 if kind == 4 else OUTPUTS, positions, 5))
    right = RNG.normal(size=(points, OUTPUTS if kind in (2, 4, "table") else 1, positions, 6))
    if kind == "table":
        tokens = RNG.integers(5, size=(points, 1, positions, 1))
        return Outer(OneHot(tokens, 5), Factor(right)), np.eye(5)[tokens[..., 0]], right
    if kind == "windows":
        image = RNG.normal(size=(points, 1, 5, 3))
        padded = np.pad(image, [(0, 0), (0, 0), (1, 0), (0, 0)]).reshape(right.shape)
        return Outer(Factor(left), Windows(image, (Sliding(5, 3, 2, 2, padding=1),))), left, padded
    return Outer(Factor(left), Factor(right)), left, right


def drawn(points, kinds):
    """Rows, and the same as one matrix. The second leaf is the first one's bias, if it can be."""
    pieces, whole = [], []
    for size, kind in zip(SIZES, kinds, strict=True):
        if isinstance(kind, tuple):
            terms, lefts, rights = zip(*(term_of(use, points) for use in kind[0]), strict=True)
            pieces.append(Factored(terms, kind[1]))
            product = sum(a.mT @ b for a, b in zip(lefts, rights, strict=True)).reshape(-1, 5, 2, 3)
            whole.append((product.swapaxes(1, 2) if kind[1] else product).reshape(-1, size))
            continue
        array = RNG.normal(size=(points, OUTPUTS, 1, size))
        array = pieces[0].terms[0].left.array if kind == "bias" else array
        pieces.append(None if kind == "zeros" else Expanded(array))
        whole.append(array.reshape(-1, size) * (kind != "zeros"))
    return JacobianRows.of(pieces, SIZES), np.hstack(whole)


KINDS = [
    [([1], ()), "bias", (["table", 3], ()), (["windows"], INTERLEAVED), "whole"],
    [([2], ()), "whole", "whole", ([1], ()), "zeros"],
    ["zeros", "whole", ([1], INTERLEAVED), (["windows", "windows"], INTERLEAVED), (["table"], ())],
    [([1], ()), "whole", (["table"], ()), ([4], INTERLEAVED), ([2], ())],
]


@pytest.fixture(params=["in factors", "by token", "in tiles", "side by side"])
def route(request, monkeypatch):
    """Each way to a product, in pieces that leave a remainder."""
    pair_cost = {"in factors": -np.inf, "by token": -4}.get(request.param, np.inf)
    monkeypatch.setattr(rows, "PAIR_COST", pair_cost)
    monkeypatch.setattr(rows, "LOOKUP_COST", -np.inf if request.param == "by token" else np.inf)
    monkeypatch.setattr(rows, "SMALL_LEAF", 100 if request.param == "side by side" else 0)
    for name in ("TILE_ENTRIES", "PAIRS_AT_ONCE"):
        monkeypatch.setattr(rows, name, 60)
    monkeypatch.setattr(rows, "TILE_DEPTH", 4)
    monkeypatch.setattr(rows, "STRIP_COST", 1)


@pytest.mark.usefixtures("route")
@pytest.mark.parametrize("second", KINDS)
@pytest.mark.parametrize("first", KINDS)
def test_products_of_any_two_kinds(first, second):
    (one, matrix), (other, other_matrix) = drawn(5, first), drawn(7, second)
    assert_close(rows.products(one, other), matrix @ other_matrix.T, 1e-14)
    assert_close(rows.gram(other), other_matrix @ other_matrix.T, 1e-14)
    assert_close(rows.joined([one, other]).whole(), np.vstack([matrix, other_matrix]), 1e-14)


@pytest.mark.usefixtures("route")
@pytest.mark.parametrize("kinds", long_after(1, KINDS))
def test_what_is_made_of_one_in_compiled_loops(kinds):
    (found, matrix), values = drawn(5, kinds), RNG.random(5 * OUTPUTS)
    scales = [RNG.random(size) for size in SIZES]

    def everything(found, values, scales):
        squares = rows.squares(found), rows.squares(found, scales)
        sums = rows.transposed_times(found, values), found.summed(5).whole()
        by_leaf = [scale if i % 2 else scale[0] for i, scale in enumerate(scales)]
        sums += (rows.scaled(found, by_leaf).whole(),)
        return found.whole(), rows.gram(found), *squares, *sums

    squares = (matrix**2).sum(axis=1), matrix**2 @ np.concatenate(scales)
    units = np.concatenate([s if i % 2 else s[0] + 0 * s for i, s in enumerate(scales)])
    sums = values @ matrix, matrix.reshape(5, OUTPUTS, -1).sum(axis=0), matrix * units
    wanted = matrix, matrix @ matrix.T, *squares, *sums
    with jax.enable_x64(True):
        results = jax.jit(everything)(*jax.tree.map(jnp.asarray, (found, values, scales)))
    for result, exact in zip(results, wanted, strict=True):
        assert_close(result, exact, 1e-14)
