"""Rows of a Jacobian, and the algebra of them, for the arrays of any framework.

Two outer products have the product (left · left′)(right · right′), which takes a + b terms for
weights of a × b. So sums of them over few positions meet in factors. Those over many are written
out, a tile of the leaf's entries at a time, so that no array has the size rows × parameters.

Every function here leaves its arrays where they lie, and can be traced.
"""

import dataclasses
import functools
import itertools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import jax
import numpy as np
from array_api_compat import array_namespace, device

from ntkspec.backend.arrays import AnyArray, Index, Leaves, added_at, in_slices, sliced
from ntkspec.linalg.operator import cut
from ntkspec.tangents.outer import Expanded, Factor, Factored, OneHot, Outer, Piece

# A symmetric product of n rows is made in √(n / STRIP_COST) strips of one triangle, up to so many.
MOST_STRIPS, STRIP_COST = 4, 32
# Of a tile of gradients, which is used as soon as it is made: in all, but at least so many a row.
TILE_ENTRIES, TILE_DEPTH = 2**20, 2**12
# Of the products between positions, which are fastest if they stay in the cache.
PAIRS_AT_ONCE = 2**19
# Leaves of up to this many entries are put side by side, and take one product together.
SMALL_LEAF = 2**12
# To multiply and add up two entries of the factors' products takes as long as so many terms of one.
PAIR_COST = 192
# The same for an entry that is looked up by its token.
LOOKUP_COST = 64


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class JacobianRows:
    """Gradients in the trained leaves, with a row for each point and output.

    A complex leaf counts as in `flattened`.

    Attributes:
        arrays: Those of the `pieces`, each once: a bias shares its layer's cotangent.
        places: Which array each leaf of the `structure` is.
        structure: That of the `pieces`, as a pytree.
        sizes: The entries of each trained leaf.
    """

    arrays: list[AnyArray]
    places: tuple[int, ...] = field(metadata={"static": True})
    structure: jax.tree_util.PyTreeDef = field(metadata={"static": True})
    sizes: tuple[int, ...] = field(metadata={"static": True})

    @classmethod
    def of(cls, pieces: Sequence[Piece], sizes: Sequence[int]) -> Self:
        """From each leaf's gradients, of which not all are None."""
        held, structure = jax.tree.flatten(list(pieces))
        arrays = {id(array): array for array in held}
        places = {key: place for place, key in enumerate(arrays)}
        return cls([*arrays.values()], tuple(places[id(a)] for a in held), structure, tuple(sizes))

    @property
    def pieces(self) -> list[Piece]:
        """Each leaf's gradients."""
        return jax.tree.unflatten(self.structure, [self.arrays[i] for i in self.places])

    @property
    def shape(self) -> tuple[int, int]:
        """The numbers of points and of outputs."""
        return self.arrays[0].shape[0], max(array.shape[1] for array in self.arrays)

    @property
    def entries(self) -> int:
        """How many numbers a row takes, at most."""
        return max(1, sum(math.prod(array.shape[-2:]) for array in self.arrays))

    @property
    def positions(self) -> int:
        """The most that a leaf has which meets in factors; at least 1."""
        factored = [p for p in self.pieces if isinstance(p, Factored) and _pays(p, p)]
        return max((term.left.positions for piece in factored for term in piece.terms), default=1)

    def map(self, function: Callable[[AnyArray], AnyArray]) -> Self:
        """With a function of each array in its place."""
        return dataclasses.replace(self, arrays=list(map(function, self.arrays)))

    def compacted(self) -> Self:
        """With each leaf's gradients in whichever form takes less memory."""
        pieces = [p.compacted() if isinstance(p, Factored) else p for p in self.pieces]
        return self.of(pieces, self.sizes)

    def summed(self, points: int) -> Self:
        """With the rows of every so many consecutive points added up, output by output."""

        def side_by_side(factor: Factor) -> Factor:
            array = factor.array.reshape(-1, points, *factor.array.shape[1:])
            moved = array_namespace(array).permute_dims(array, (0, 2, 1, 3, 4))
            shape = *moved.shape[:2], -1, moved.shape[4]
            return dataclasses.replace(factor, array=moved.reshape(shape))

        def of_piece(piece: Piece) -> Piece:
            if isinstance(piece, Factored):
                terms = (Outer(*map(side_by_side, _unfolded(term))) for term in piece.terms)
                return dataclasses.replace(piece, terms=tuple(terms))
            return jax.tree.map(lambda a: a.reshape(-1, points, *a.shape[1:]).sum(1), piece)

        return self if points == 1 else self.of(list(map(of_piece, self.pieces)), self.sizes)

    def zeros(self, *shape: int) -> AnyArray:
        """In the gradients' dtype, and where they lie."""
        xp = array_namespace(*self.arrays)
        like = next(array for array in self.arrays if xp.isdtype(array.dtype, "real floating"))
        return xp.zeros(shape, dtype=like.dtype, device=device(like))

    def whole(self, leaves: Sequence[int] | None = None) -> AnyArray:
        """The gradients in those leaves, or in all, side by side: (rows, entries)."""
        xp, pieces, parts = array_namespace(*self.arrays), self.pieces, []
        for i in range(len(pieces)) if leaves is None else leaves:
            entries = self.zeros(1) if (piece := pieces[i]) is None else piece.whole().in_order()
            parts.append(xp.broadcast_to(entries, (*self.shape, self.sizes[i])))
        joined = xp.concat(parts, axis=2)
        return joined.reshape(math.prod(self.shape), joined.shape[2])


def joined(blocks: Sequence[JacobianRows]) -> JacobianRows:
    """The rows of several blocks of points in turn."""
    first, xp = blocks[0], array_namespace(*blocks[0].arrays)
    if len({jax.tree.structure(block) for block in blocks}) == 1:
        by_array = list(zip(*(block.arrays for block in blocks), strict=True))
        if all(len({array.shape[1:] for array in arrays}) == 1 for arrays in by_array):
            return dataclasses.replace(first, arrays=list(map(xp.concat, by_array)))
    # The model has taken another path on some points.
    by_leaf = (xp.concat([block.whole([i]) for block in blocks]) for i in range(len(first.sizes)))
    pieces = [Expanded(rows.reshape(-1, first.shape[1], 1, rows.shape[1])) for rows in by_leaf]
    return JacobianRows.of(pieces, first.sizes)


def products(first: JacobianRows, second: JacobianRows) -> AnyArray:
    """The kernel J₁ J₂ᵀ between two sets of rows, as (the first's, the second's)."""
    everything = slice(0, first.shape[0]), slice(0, second.shape[0])
    return _Products(first, second, [everything]).blocks()[0]


def gram(rows: JacobianRows) -> AnyArray:
    """J Jᵀ, of which little more than one triangle is computed."""
    xp, (points, outputs) = array_namespace(*rows.arrays), rows.shape
    count = np.clip(math.isqrt(points * outputs // STRIP_COST), 1, MOST_STRIPS)
    strips = cut(points, math.ceil(points / count))
    upper = _Products(rows, rows, [(s, slice(s.start, points)) for s in strips]).blocks()
    whole_strips = []
    for i, strip in enumerate(strips):
        mirrored = [
            block[:, outputs * (strip.start - above.start) : outputs * (strip.stop - above.start)].T
            for block, above in zip(upper[:i], strips, strict=False)
        ]
        whole_strips.append(xp.concat([*mirrored, upper[i]], axis=1))
    return xp.concat(whole_strips, axis=0)


class _Products:
    """Some blocks of J₁ J₂ᵀ, each between a range of the first's points and one of the second's.

    Their running `totals` have the axes (points, outputs, points, outputs). All are made together,
    so that what has to be written out is written out once.
    """

    def __init__(
        self, first: JacobianRows, second: JacobianRows, ranges: list[tuple[slice, slice]]
    ) -> None:
        self._first, self._second, self._ranges = first, second, ranges
        self._most_rows = max(math.prod(rows.shape) for rows in (first, second))

    def blocks(self) -> list[AnyArray]:
        """They, as matrices."""
        first, second = self._first, self._second
        totals = [
            first.zeros(a.stop - a.start, first.shape[1], b.stop - b.start, second.shape[1])
            for a, b in self._ranges
        ]
        wholes, small, single = {}, [], []
        pieces = _on_both(lambda rows: rows.pieces, first, second)
        for i, (one, other) in enumerate(zip(*pieces, strict=True)):
            if one is None or other is None:
                continue
            is_alike = one.layout == other.layout
            if is_alike and isinstance(one, Factored) and isinstance(other, Factored):
                if _is_one_product(one) and _is_one_product(other):
                    single.append((one.terms[0], other.terms[0]))
                elif _pays(one, other):
                    for pair in itertools.product(one.terms, other.terms):
                        totals = self._add_in_factors(totals, *pair)
                elif first.sizes[i] > SMALL_LEAF:
                    totals = self._add_in_tiles(totals, one, other)
                else:
                    small.append(i)
            elif is_alike and isinstance(one, Expanded) and isinstance(other, Expanded):
                wholes[i] = one.array, other.array
            else:
                small.append(i)
        for one_term, other_term in single:
            sides = [(a.array, b.array) for a, b in zip(one_term, other_term, strict=True)]
            biases = [[i for i, pair in wholes.items() if _are_same(pair, side)] for side in sides]
            wholes = {i: pair for i, pair in wholes.items() if i not in biases[0] + biases[1]}
            product = functools.partial(_of_one_position, len(biases[0]), len(biases[1]))
            totals = self._add(totals, product, one_term, other_term)
        for i, pair in wholes.items():
            if first.sizes[i] > SMALL_LEAF:
                totals = self._add(totals, _of_entries, *pair)
            else:
                small.append(i)
        if small:
            both = _on_both(lambda r: r.whole(small).reshape(*r.shape, -1), first, second)
            totals = self._add(totals, _of_entries, *both)
        return [total.reshape(math.prod(total.shape[:2]), -1) for total in totals]

    def _add(
        self, totals: list[AnyArray], product: Callable[..., AnyArray], one: object, other: object
    ) -> list[AnyArray]:
        """Adds the product of two pytrees' points to each block."""
        totals = list(totals)
        for i, (rows, columns) in enumerate(self._ranges):
            totals[i] += product(_taken(one, rows), _taken(other, columns))
        return totals

    def _add_in_factors(self, totals: list[AnyArray], one: Outer, other: Outer) -> list[AnyArray]:
        """All of the one's positions meet a few of the other's at a time."""
        if _work_by_token(one, other) < _work_by_position(one, other):
            return self._add(totals, _of_lookups, one, other)
        one, other = _on_both(_unfolded, one, other)
        at_once = PAIRS_AT_ONCE // (math.prod(totals[0].shape) * one.left.positions)

        def add(totals: list[AnyArray], start: Index, size: int) -> list[AnyArray]:
            few = jax.tree.map(lambda array: sliced(array, start, size, axis=2), other)
            return self._add(totals, _of_factors, one, few)

        return in_slices(add, totals, other.left.positions, _power_of_two(at_once))

    def _add_in_tiles(
        self, totals: list[AnyArray], one: Factored, other: Factored
    ) -> list[AnyArray]:
        """Tiles are about square, so that their factors are far smaller than they are."""
        if all(term.is_dense for term in one.terms + other.terms) and _varies_on_the_right(one):
            one, other = _on_both(Factored.swapped, one, other)
        (left, right), entries = one.terms[0], max(TILE_DEPTH, TILE_ENTRIES // self._most_rows)
        taps, wide = right.entries // right.channels, max(entries**0.5, entries / left.entries)
        columns = min(right.channels, _power_of_two(int(2 * wide / taps)))
        rows = _power_of_two(entries // (columns * taps))
        # Any order of a tile's entries will do, and this is the one that they have in memory.
        axes = (0, 1, 3, 2) if _varies_on_the_right(one) else (0, 1, 2, 3)

        def add_strip(totals: list[AnyArray], start: Index, size: int) -> list[AnyArray]:
            def strip_of(piece: Factored) -> Factored:
                terms = piece.part("right", start, size).terms
                return Factored(tuple(t._replace(right=Factor(t.right.vectors())) for t in terms))

            add = functools.partial(add_tile, _on_both(strip_of, one, other))
            return in_slices(add, totals, left.channels, rows)

        def add_tile(strips: tuple, totals: list[AnyArray], start: Index, size: int) -> list:
            def tile_of(strip: Factored) -> AnyArray:
                tile = strip.part("left", start, size).matrices()
                return array_namespace(tile).permute_dims(tile, axes).reshape(*tile.shape[:2], -1)

            return self._add(totals, _of_entries, *_on_both(tile_of, *strips))

        return in_slices(add_strip, totals, right.channels, columns)


def _on_both(function: Callable[[Any], Any], one: object, other: object) -> tuple[Any, Any]:
    """It is called once if the two are one."""
    found = function(one)
    return found, found if one is other else function(other)


def _taken(tree: object, points: slice) -> object:
    return jax.tree.map(lambda array: array[points], tree)


def _are_same(one: Sequence[object], other: Sequence[object]) -> bool:
    return all(a is b for a, b in zip(one, other, strict=True))


def _power_of_two(most: int) -> int:
    """The largest up to that; at least 1. It divides most layers' widths."""
    return 2 ** (max(most, 1).bit_length() - 1)


def _varies_on_the_right(piece: Factored) -> bool:
    """Whether that side alone differs between a point's outputs."""
    left, right = piece.terms[0]
    return left.array.shape[1] < right.array.shape[1]


def _is_one_product(piece: Factored) -> bool:
    term, *others = piece.terms
    return not others and term.is_dense and term.left.positions == 1


def _pays(one: Factored, other: Factored) -> bool:
    """Whether the product of two rows takes less work in factors than written out."""
    pairs = itertools.product(one.terms, other.terms)
    work = sum(min(_work_by_position(*pair), _work_by_token(*pair)) for pair in pairs)
    size = math.prod(one.shape)
    return work < (size if size > SMALL_LEAF else 2 * size)  # A small leaf is copied once more.


def _work_by_position(one: Outer, other: Outer) -> float:
    """For two rows, in terms of a product. A side that serves all outputs takes its share."""
    sides = [
        (0 if OneHot in (type(a), type(b)) else a.entries, a.array.shape[1] * b.array.shape[1])
        for a, b in zip(one, other, strict=True)
    ]
    terms = sum(size * pairs for size, pairs in sides) / max(pairs for _, pairs in sides)
    return one.left.positions * other.left.positions * (terms + PAIR_COST)


def _work_by_token(one: Outer, other: Outer) -> float:
    """The same for `_of_lookups`."""
    if not (isinstance(one.left, OneHot) and isinstance(other.left, OneHot)):
        return math.inf
    return one.left.positions * one.right.entries * LOOKUP_COST / one.right.array.shape[1]


def _unfolded(term: Outer) -> Outer:
    """With any windows written out."""
    return Outer(*(side if isinstance(side, OneHot) else Factor(side.vectors()) for side in term))


def _dots(one: Factor, other: Factor) -> AnyArray:
    """Between the vectors at all positions of two unfolded factors: (…, the one's, the other's)."""
    if isinstance(one, OneHot) and isinstance(other, OneHot):
        return one.array == other.array.mT
    if isinstance(one, OneHot):
        return _dots(other, one).mT
    if isinstance(other, OneHot):
        return array_namespace(one.array).take_along_axis(one.array, other.array.mT, axis=-1)
    return one.array @ other.array.mT


def _of_factors(one: Outer, other: Outer) -> AnyArray:
    """The other's points come last, so that a side that serves all outputs broadcasts in runs."""
    xp = array_namespace(one.right.array)
    other = jax.tree.map(lambda array: xp.permute_dims(array, (2, 1, 0, 3)), other)

    def between_rows(first: Factor, second: Factor) -> AnyArray:
        flat = jax.tree.map(lambda array: array.reshape(-1, array.shape[3]), (first, second))
        return _dots(*flat).reshape(*first.array.shape[:2], -1, *second.array.shape[1:3])

    left, right = map(between_rows, one, other)
    is_mask = xp.isdtype(left.dtype, "bool")
    return xp.sum(xp.where(left, right, 0.0) if is_mask else left * right, axis=2).mT


def _of_lookups(one: Outer, other: Outer) -> AnyArray:
    """Between an embedding's uses, in work that grows as the positions and not as their square.

    A channel at a time, the other's gradients are written into a table that has only the one's
    tokens, and a last row for all the rest. The one's positions then read it.
    """
    xp, ours, theirs = array_namespace(one.right.array), one.right.array, other.right.array
    (points, outputs, positions, channels), others = ours.shape, len(theirs)
    tokens = xp.concat([term.left.array[:, 0].reshape(-1) for term in (one, other)])
    known = xp.sort(tokens[: (count := points * positions)])
    slots = xp.clip(xp.searchsorted(known, tokens), 0, count - 1)
    slots = xp.where(xp.take(known, slots) == tokens, slots, count)
    columns = xp.arange(others, device=device(ours))[:, None]
    places = (slots[count:].reshape(others, -1) * others + columns).reshape(-1)
    # Flattening lays each channel's entries side by side.
    read, written = (
        xp.permute_dims(array, axes).reshape(-1).reshape(channels, -1)
        for array, axes in ((ours, (3, 0, 1, 2)), (theirs, (3, 0, 2, 1)))
    )

    def add(total: AnyArray, channel: Index, _: int) -> AnyArray:
        left, right = (sliced(array, channel, 1, axis=0) for array in (read, written))
        table = added_at(right.reshape(len(places), -1), places, (count + 1) * others)
        found = xp.take(table.reshape(count + 1, -1), slots[:count], axis=0)
        return total + left.reshape(points, outputs, -1) @ found.reshape(points, positions, -1)

    shape = points, outputs, others * theirs.shape[1]
    total = in_slices(add, xp.zeros(shape, dtype=ours.dtype, device=device(ours)), channels, 1)
    return total.reshape(points, outputs, others, -1)


def _of_one_position(left_biases: int, right_biases: int, one: Outer, other: Outer) -> AnyArray:
    """With the products of those leaves whose gradient is one of the factors."""
    left, right = (_of_entries(a.array, b.array) for a, b in zip(one, other, strict=True))
    total = left * (right + left_biases if left_biases else right)
    return total + right_biases * right if right_biases else total


def _of_entries(one: AnyArray, other: AnyArray) -> AnyArray:
    left, right = (array.reshape(math.prod(array.shape[:2]), -1) for array in (one, other))
    return (left @ right.T).reshape(*one.shape[:2], *other.shape[:2])


def squares(rows: JacobianRows, preconditioner: Leaves | None = None) -> AnyArray:
    """The diagonal of J P Jᵀ, as (points, outputs). P is diagonal, and laid out as the leaves."""
    xp, total = array_namespace(*rows.arrays), rows.zeros(*rows.shape)
    for i, piece in enumerate(rows.pieces):
        scale = None if preconditioner is None else _for_both_parts(preconditioner[i])
        if isinstance(piece, Factored):
            total = _add_squares(total, piece, None if scale is None else piece.as_matrix(scale))
        elif piece is not None and scale is None:
            total += xp.sum(piece.array**2, axis=(2, 3))
        elif piece is not None:
            total += piece.in_order() ** 2 @ scale
    return total


def _add_squares(total: AnyArray, piece: Factored, scale: AnyArray | None) -> AnyArray:
    xp, terms = array_namespace(total), list(map(_unfolded, piece.terms))
    # A scale that differs by entry can go into the factors only where one side picks a row of it.
    others = [term for term in terms if scale is not None and not isinstance(term.left, OneHot)]
    for left, right in (term for term in terms if term not in others):
        if scale is not None:
            right = Factor(right.array * scale[left.array[..., 0]])
        for term in terms:
            pairs = _dots(left, term.left) * _dots(right, term.right)
            total += xp.sum(pairs, axis=(2, 3)) * (2 if term in others else 1)
    if not others:
        return total
    if _is_one_product(rest := Factored(tuple(others))):
        left, right = others[0]
        return total + xp.sum((left.array**2 @ scale) * right.array**2, axis=(2, 3))

    def add(total: AnyArray, start: Index, size: int) -> AnyArray:
        tile = rest.part("left", start, size).matrices()
        return total + xp.sum(tile**2 * sliced(scale, start, size, axis=0)[None, None], axis=(2, 3))

    at_once = TILE_ENTRIES // (math.prod(total.shape) * rest.shape[1])
    return in_slices(add, total, rest.shape[0], _power_of_two(at_once))


def _for_both_parts(scale: AnyArray) -> AnyArray:
    xp, flat = array_namespace(scale), scale.reshape(-1)
    return xp.concat([flat.real, flat.real]) if is_complex(scale) else flat


def transposed_times(rows: JacobianRows, values: AnyArray) -> AnyArray:
    """Jᵀ · values, in the order of `flattened` and the precision of the values."""
    xp, weights = array_namespace(values), values.reshape(*rows.shape, 1, 1)

    def weighted(array: AnyArray, outputs: int) -> AnyArray:
        """As one matrix, and summed over the outputs if the other side has one for all."""
        found = weights * array
        found = xp.sum(found, axis=1) if outputs == 1 else found
        return found.reshape(-1, array.shape[3])

    def of_term(term: Outer) -> AnyArray:
        left, right = (side.array for side in _unfolded(term))
        if isinstance(term.left, OneHot):
            return added_at(weighted(right, left.shape[1]), left.reshape(-1), term.left.size)
        if right.shape[1] > left.shape[1]:
            return of_term(Outer(Factor(right), Factor(left))).T
        flat = xp.astype(right, values.dtype, copy=False).reshape(-1, right.shape[3])
        return weighted(left, right.shape[1]).T @ flat

    parts, shape = [], rows.shape
    for piece, size in zip(rows.pieces, rows.sizes, strict=True):
        if piece is None:
            total = xp.zeros(size, dtype=values.dtype, device=device(values))
        elif isinstance(piece, Factored):
            total = functools.reduce(operator.add, map(of_term, piece.terms))
        else:
            by_row = xp.broadcast_to(piece.array, (*shape, 1, size)).reshape(len(values), size)
            total = values @ xp.astype(by_row, values.dtype, copy=False)
        if piece is not None and piece.order:
            total = Expanded(total.reshape(1, 1, 1, size), piece.order).in_order()
        parts.append(total.reshape(size))
    return xp.concat(parts) if len(parts) > 1 else parts[0]


def scaled(rows: JacobianRows, scales: Leaves) -> JacobianRows:
    """With each leaf's gradients multiplied by a number, or by one for each of its entries."""

    def of_piece(piece: Piece, scale: AnyArray) -> Piece:
        if piece is None:
            return None
        if scale.ndim:
            return Expanded(piece.whole().in_order()[:, :, None] * scale[None, None, None])
        if isinstance(piece, Expanded):
            return dataclasses.replace(piece, array=piece.array * scale)
        terms = (t._replace(right=jax.tree.map(lambda a: a * scale, t.right)) for t in piece.terms)
        return dataclasses.replace(piece, terms=tuple(terms))

    return rows.of(list(map(of_piece, rows.pieces, scales)), rows.sizes)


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


def like(leaves: Leaves, vector: AnyArray) -> list[AnyArray]:
    """Undoes `flattened`, for leaves of those shapes. On the host they get those dtypes too."""
    result, ends = [], list(itertools.accumulate(map(real_size, leaves)))
    for leaf, part in zip(leaves, map(slice, [0, *ends], ends), strict=False):
        values = vector[part]
        if is_complex(leaf):
            values = values[: leaf.size] + 1j * values[leaf.size :]
        is_on_host = isinstance(values, np.ndarray)
        result.append((values.astype(leaf.dtype) if is_on_host else values).reshape(leaf.shape))
    return result
