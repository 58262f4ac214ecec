"""Rows of a Jacobian, and the algebra of them, for the arrays of any framework.

At one point, the gradient of a dense layer's weights is the outer product of the layer's input and
its cotangent. Two such gradients have the product (input · input′)(cotangent · cotangent′), which
takes a + b terms for weights of a × b. A layer that is used at several positions, as in a text or
under a derivative, has a sum of outer products. Any other leaf keeps its whole gradient.

Every function here leaves its arrays where they lie, and can be traced.
"""

import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

import jax
import numpy as np
from array_api_compat import array_namespace, device

from ntkspec.backend.arrays import AnyArray, Leaves
from ntkspec.linalg.operator import cut

# A symmetric product is made in up to this many strips of one triangle, of at least so many rows.
MOST_STRIPS, STRIP_ROWS = 4, 120

# Steps that each give some entries a shape, and then permute its axes.
Order: TypeAlias = tuple[tuple[tuple[int, ...], tuple[int, ...]], ...]


class Outer(NamedTuple):
    """Σ_p left[p] ⊗ right[p], whose factors have the shape (…, positions, entries).

    Attributes:
        order: What takes the entries of that matrix to those of its leaf.
    """

    left: AnyArray
    right: AnyArray
    order: Order = ()

    @property
    def pays(self) -> bool:
        """Whether the product of two takes less work in factors."""
        (positions, a), b = self.left.shape[-2:], self.right.shape[-1]
        return positions**2 * (a + b) < a * b

    def expanded(self) -> AnyArray:
        """The leaf's gradients themselves, (rows, entries)."""
        xp, rows = array_namespace(self.left), self.left.shape[0]
        entries = self.left.mT @ self.right
        for shape, axes in self.order:
            entries = xp.permute_dims(entries.reshape(rows, *shape), (0, *(i + 1 for i in axes)))
        return entries.reshape(rows, -1)

    def as_matrix(self, entries: AnyArray) -> AnyArray:
        """A value for each of the leaf's entries, laid out as left ⊗ right is."""
        for shape, axes in reversed(self.order):
            permuted = entries.reshape([shape[i] for i in axes])
            entries = array_namespace(entries).permute_dims(permuted, np.argsort(axes).tolist())
        return entries.reshape(self.left.shape[-1], self.right.shape[-1])


class _Leaf(NamedTuple):
    """Which arrays hold a leaf's gradient: none for zeros, one for it whole, or two factors."""

    arrays: tuple[int, ...]
    size: int
    order: Order = ()


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class JacobianRows:
    """Gradients in the trained leaves, of which a complex one counts as in `flattened`.

    Attributes:
        arrays: Each of the shape (rows, positions, entries). A bias shares its layer's cotangent.
        leaves: How each leaf's gradient is made of them.
    """

    arrays: list[AnyArray]
    leaves: tuple[_Leaf, ...] = field(metadata={"static": True})

    @classmethod
    def of(cls, pieces: Sequence[Outer | AnyArray | None], sizes: Sequence[int]) -> "JacobianRows":
        """From each leaf's factors, its whole gradient as one position, or None for zeros."""
        arrays: dict[int, AnyArray] = {}
        leaves = []
        for piece, size in zip(pieces, sizes, strict=True):
            held = piece[:2] if isinstance(piece, Outer) else [] if piece is None else [piece]
            arrays |= {id(array): array for array in held}
            places = tuple(list(arrays).index(id(array)) for array in held)
            leaves.append(_Leaf(places, size, piece.order if isinstance(piece, Outer) else ()))
        return cls(list(arrays.values()), tuple(leaves))

    @property
    def entries(self) -> int:
        """How many numbers a row takes."""
        return max(1, sum(math.prod(array.shape[-2:]) for array in self.arrays))

    @property
    def positions(self) -> int:
        """The most outer products that one leaf's gradient is the sum of; at least 1."""
        return max(array.shape[-2] for array in self.arrays)

    def take(self, rows: slice) -> "JacobianRows":
        """Some of them."""
        return JacobianRows([array[rows] for array in self.arrays], self.leaves)

    def outer(self, leaf: int) -> Outer | None:
        """The factors of the leaf at that position, if it has any."""
        held, _, order = self.leaves[leaf]
        return Outer(self.arrays[held[0]], self.arrays[held[1]], order) if len(held) == 2 else None

    def whole(self, leaves: Sequence[int] | None = None) -> AnyArray:
        """The gradients in those leaves, or in all, side by side: (rows, entries)."""
        like = self.arrays[0]
        xp, parts = array_namespace(like), []
        for i in range(len(self.leaves)) if leaves is None else leaves:
            held, size, _ = self.leaves[i]
            if outer := self.outer(i):
                parts.append(outer.expanded())
            elif held:
                parts.append(self.arrays[held[0]][:, 0])
            else:
                parts.append(xp.zeros((like.shape[0], size), dtype=like.dtype, device=device(like)))
        return xp.concat(parts, axis=1)


def products(first: JacobianRows, second: JacobianRows) -> AnyArray:
    """The kernel J₁ J₂ᵀ between two sets of rows, as (the first's, the second's)."""

    @functools.cache
    def inner(i: int, j: int, position: int) -> AnyArray:
        """Between all positions of the first's array and one of the second's: (n, positions, m)."""
        left, right = first.arrays[i], second.arrays[j][:, position]
        return (left.reshape(-1, left.shape[2]) @ right.T).reshape(*left.shape[:2], -1)

    factored, unfactored = list[int](), list[int]()
    for i, (one, other) in enumerate(zip(first.leaves, second.leaves, strict=True)):
        if one.arrays and other.arrays:
            is_alike = _layout(first.outer(i)) == _layout(second.outer(i)) is not None
            (factored if is_alike else unfactored).append(i)

    def pairs(leaf: int) -> list[tuple[int, int]]:
        return list(zip(first.leaves[leaf].arrays, second.leaves[leaf].arrays, strict=False))

    like, known = first.arrays[0], {pair for leaf in factored for pair in pairs(leaf)}
    xp, shape = array_namespace(like), (like.shape[0], second.arrays[0].shape[0])
    total = xp.zeros(shape, dtype=like.dtype, device=device(like))
    for leaf in factored:
        left, right = pairs(leaf)
        for position in range(second.arrays[left[1]].shape[1]):
            total += xp.sum(inner(*left, position) * inner(*right, position), axis=1)
    biases = [
        leaf
        for leaf in unfactored
        if not (first.outer(leaf) or second.outer(leaf)) and pairs(leaf)[0] in known
    ]
    for leaf in biases:
        total += inner(*pairs(leaf)[0], 0)[:, 0]
    if others := [leaf for leaf in unfactored if leaf not in biases]:
        total += first.whole(others) @ second.whole(others).T
    return total


def _layout(outer: Outer | None) -> tuple[object, ...] | None:
    """Equal for outer products that can meet in factors."""
    return outer and (outer.left.shape[-1], outer.order)


def gram(rows: JacobianRows) -> AnyArray:
    """J Jᵀ, of which little more than one triangle is computed."""
    like = rows.arrays[0]
    xp, count = array_namespace(like), like.shape[0]
    strips = cut(count, math.ceil(count / np.clip(count // STRIP_ROWS, 1, MOST_STRIPS)))
    upper = [products(rows.take(strip), rows.take(slice(strip.start, None))) for strip in strips]
    joined = []
    for i, strip in enumerate(strips):
        above = zip(upper[:i], strips, strict=False)
        mirrored = [block[:, strip.start - s.start : strip.stop - s.start].T for block, s in above]
        joined.append(xp.concat([*mirrored, upper[i]], axis=1))
    return xp.concat(joined, axis=0)


def squares(rows: JacobianRows, preconditioner: Leaves | None = None) -> AnyArray:
    """The diagonal of J P Jᵀ, for a diagonal P that is laid out as the leaves are."""
    xp = array_namespace(rows.arrays[0])
    total = xp.zeros_like(rows.arrays[0][:, 0, 0])
    for i, leaf in enumerate(rows.leaves):
        scale = None if preconditioner is None else _for_both_parts(preconditioner[i])
        if outer := rows.outer(i):
            total += _squares_of_factors(outer, scale)
        elif leaf.arrays:
            entries = rows.arrays[leaf.arrays[0]][:, 0] ** 2
            total += xp.sum(entries, axis=1) if scale is None else entries @ scale
    return total


def _squares_of_factors(outer: Outer, scale: AnyArray | None) -> AnyArray:
    xp, (left, right, _) = array_namespace(outer.left), outer
    if scale is None:
        return xp.sum((left @ left.mT) * (right @ right.mT), axis=(1, 2))
    matrix, positions = outer.as_matrix(scale), cut(left.shape[1], 1)
    by_position = (((left * left[:, p]) @ matrix) * right * right[:, p] for p in positions)
    return xp.sum(sum(by_position), axis=(1, 2))


def _for_both_parts(scale: AnyArray) -> AnyArray:
    xp, flat = array_namespace(scale), scale.reshape(-1)
    return xp.concat([flat.real, flat.real]) if is_complex(scale) else flat


def transposed_times(rows: JacobianRows, values: AnyArray) -> AnyArray:
    """Jᵀ · values, in the order of `flattened` and the precision of the values."""
    xp = array_namespace(values)
    rows = JacobianRows([xp.astype(a, values.dtype, copy=False) for a in rows.arrays], rows.leaves)
    pieces: list[Outer | AnyArray | None] = []
    for i, leaf in enumerate(rows.leaves):
        if outer := rows.outer(i):  # Each row's positions become positions of one row.
            both = values[:, None, None] * outer.left, outer.right
            left, right = (factor.reshape(1, -1, factor.shape[2]) for factor in both)
            pieces.append(Outer(left, right, outer.order))
        else:
            whole = rows.arrays[leaf.arrays[0]][:, 0] if leaf.arrays else None
            pieces.append(None if whole is None else (values @ whole)[None, None])
    return JacobianRows.of(pieces, [leaf.size for leaf in rows.leaves]).whole()[0]


def normal_matrix(rows: JacobianRows, weights: AnyArray) -> AnyArray:
    """Jᵀ diag(weights) J, in the precision of the weights."""
    weighted = weights[:, None] ** 0.5 * rows.whole()
    return weighted.T @ weighted


def is_complex(array: AnyArray) -> bool:
    """Whether its dtype is."""
    return array_namespace(array).isdtype(array.dtype, "complex floating")


def flattened(leaves: Leaves) -> AnyArray:
    """One real vector, in which a complex leaf has its real part and then its imaginary part."""
    parts = ((leaf.real, leaf.imag) if is_complex(leaf) else (leaf,) for leaf in leaves)
    return array_namespace(*leaves).concat([part.reshape(-1) for part in itertools.chain(*parts)])


def real_size(leaf: AnyArray) -> int:
    """How many entries it has there."""
    return math.prod(leaf.shape) * (2 if is_complex(leaf) else 1)


def like(leaves: Leaves, vector: np.ndarray) -> list[np.ndarray]:
    """Undoes `flattened` on the host, for leaves of those shapes and dtypes."""
    result, ends = [], np.cumsum(list(map(real_size, leaves)))
    for leaf, part in zip(leaves, np.split(vector, ends[:-1]), strict=True):
        values = part[: leaf.size] + 1j * part[leaf.size :] if is_complex(leaf) else part
        result.append(values.reshape(leaf.shape).astype(leaf.dtype))
    return result
