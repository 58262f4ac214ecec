"""A leaf's gradients at many points, as sums of outer products.

At one point, the gradient of a layer's weights is Σ_p left[p] ⊗ right[p] over the positions p at
which the layer is used. A dense layer has its cotangent and its input there, a convolution has a
window of its input, and an embedding has a token's one-hot vector.

Every array has the axes (points, outputs, positions, channels). One that is the same for all of a
point's outputs, as a layer's input is, has the length 1 on the second.
"""

import dataclasses
import functools
import itertools
import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Self, TypeAlias

import jax
import numpy as np
from array_api_compat import array_namespace, device

from ntkspec.backend.arrays import AnyArray, Index, sliced

# Steps that each give some entries a shape, and then permute its axes.
Order: TypeAlias = tuple[tuple[tuple[int, ...], tuple[int, ...]], ...]


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Factor:
    """A vector at each position: one side of the outer products."""

    array: AnyArray

    @property
    def positions(self) -> int:
        """How many vectors a row has."""
        return self.array.shape[-2]

    @property
    def channels(self) -> int:
        """The length of the axis that `part` cuts."""
        return self.array.shape[-1]

    @property
    def entries(self) -> int:
        """The length of a vector."""
        return self.channels

    def vectors(self) -> AnyArray:
        """They, written out: (points, outputs, positions, entries)."""
        return self.array

    def part(self, start: Index, size: int) -> Self:
        """That of some channels."""
        return dataclasses.replace(self, array=sliced(self.array, start, size, axis=-1))


class Sliding(NamedTuple):
    """How a window moves along one axis of an image.

    At a position p, its tap t reads the pixel (p · stride + t · dilation − padding) / spread, or a
    zero if there is no such pixel.
    """

    pixels: int
    positions: int
    taps: int = 1
    stride: int = 1
    dilation: int = 1
    padding: int = 0
    spread: int = 1


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Windows(Factor):
    """Those of an image, which has its pixels on the third axis. Entries go by (tap, channel).

    They stand on the right.
    """

    axes: tuple[Sliding, ...] = field(metadata={"static": True})

    @property
    def positions(self) -> int:
        return math.prod(axis.positions for axis in self.axes)

    @property
    def entries(self) -> int:
        return math.prod(axis.taps for axis in self.axes) * self.channels

    def vectors(self) -> AnyArray:
        xp, image = array_namespace(self.array), self.array
        padded = xp.concat([image, xp.zeros_like(image[:, :, :1])], axis=2)
        pixels = xp.asarray(_pixels_read(self.axes), device=device(image))
        return xp.take(padded, pixels, axis=2).reshape(*image.shape[:2], self.positions, -1)


def _pixels_read(axes: Sequence[Sliding]) -> np.ndarray:
    """By position and tap, flattened. A zero is read from one place past the last pixel."""
    pixels, is_inside = np.zeros((1, 1), int), np.ones((1, 1), bool)
    for axis in axes:
        starts = np.arange(axis.positions)[:, None, None] * axis.stride - axis.padding
        pixel, gap = np.divmod(starts + np.arange(axis.taps) * axis.dilation, axis.spread)
        shape = len(pixels) * axis.positions, -1
        pixels = (pixels[:, None, :, None] * axis.pixels + pixel).reshape(shape)
        exists = (gap == 0) & (pixel >= 0) & (pixel < axis.pixels)
        is_inside = (is_inside[:, None, :, None] & exists).reshape(shape)
    return np.where(is_inside, pixels, math.prod(axis.pixels for axis in axes)).ravel()


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class OneHot(Factor):
    """Unit vectors, whose `array` holds their indices in one channel. It stands on the left."""

    size: int = field(metadata={"static": True})

    @property
    def channels(self) -> int:
        return self.size

    def vectors(self) -> AnyArray:
        xp = array_namespace(self.array)
        return self.array == xp.arange(self.size, device=device(self.array))[None, None, None]

    def part(self, start: Index, size: int) -> Self:
        return type(self)(self.array - start, size)


class Outer(NamedTuple):
    """Σ_p left[p] ⊗ right[p]."""

    left: Factor
    right: Factor

    @property
    def is_dense(self) -> bool:
        """Whether both sides are plain vectors, as a dense layer's are."""
        return type(self.left) is type(self.right) is Factor


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Expanded:
    """A leaf's gradients themselves, as one position.

    Attributes:
        order: What takes their entries to those of the leaf.
    """

    array: AnyArray
    order: Order = field(default=(), metadata={"static": True})

    @property
    def layout(self) -> tuple[object, ...]:
        """Equal for gradients whose entries are in one order."""
        return (self.order,)

    def whole(self) -> "Expanded":
        """Itself."""
        return self

    def in_order(self) -> AnyArray:
        """With the leaf's own order of entries: (points, outputs, entries)."""
        entries, rows = self.array, self.array.shape[:2]
        for shape, axes in self.order:
            xp, moved = array_namespace(entries), (axis + 2 for axis in axes)
            entries = xp.permute_dims(entries.reshape(*rows, *shape), (0, 1, *moved))
        return entries.reshape(*rows, -1)


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Factored:
    """A leaf's gradients, as the sum of some matrices of one shape.

    Attributes:
        terms: Several if the leaf has several uses, as an embedding that is also the last layer.
        order: What takes the entries of that sum to those of the leaf.
        groups: Into how many the channels of both sides fall. Only those of one group meet.
    """

    terms: tuple[Outer, ...]
    order: Order = field(default=(), metadata={"static": True})
    groups: int = field(default=1, metadata={"static": True})

    @property
    def shape(self) -> tuple[int, int]:
        """That of the matrix."""
        left, right = self.terms[0]
        return left.entries, right.entries // self.groups

    @property
    def layout(self) -> tuple[object, ...]:
        """Equal for gradients that can be added, or multiplied in factors."""
        left, right = self.terms[0]
        return self.shape, left.channels, right.channels, self.order, self.groups

    @property
    def is_compact(self) -> bool:
        """Whether the factors are worth keeping, since they take less memory than the gradients."""
        stored = sum(math.prod(side.array.shape[-2:]) for term in self.terms for side in term)
        return self.groups == 1 and stored < math.prod(self.shape)

    def compacted(self) -> "Factored | Expanded":
        """In that form if so, and else written out."""
        return self if self.is_compact else self.whole()

    def permuted(self, shape: tuple[int, ...], axes: tuple[int, ...]) -> "Factored":
        """After the entries are given that shape, and its axes are permuted."""
        if keeps_order(shape, axes):
            return self
        if self.is_transposed_by(shape, axes):
            return self.swapped()
        return dataclasses.replace(self, order=(*self.order, (shape, axes)))

    def swapped(self) -> "Factored":
        """The transposed matrices of dense layers."""
        return Factored(tuple(Outer(right, left) for left, right in self.terms))

    def is_transposed_by(self, shape: tuple[int, ...], axes: tuple[int, ...]) -> bool:
        """Whether such a permutation only swaps the sides of dense layers' outer products."""
        if self.order or not all(term.is_dense for term in self.terms):
            return False
        return any(
            keeps_order(shape, axes[first:] + axes[:first])
            and math.prod(shape[axis] for axis in axes[first:]) == self.shape[0]
            for first in range(len(axes))
        )

    def part(self, side: str, start: Index, size: int) -> "Factored":
        """That of some channels of the "left" or the "right" side."""
        cut = (t._replace(**{side: getattr(t, side).part(start, size)}) for t in self.terms)
        return Factored(tuple(cut))

    def matrices(self) -> AnyArray:
        """The sums themselves: (points, outputs, *shape)."""
        return functools.reduce(operator.add, (_summed(term, self.groups) for term in self.terms))

    def whole(self) -> Expanded:
        """The same gradients, written out."""
        matrices = self.matrices()
        return Expanded(matrices.reshape(*matrices.shape[:2], 1, -1), self.order)

    def as_matrix(self, entries: AnyArray) -> AnyArray:
        """A value for each of the leaf's entries, laid out as the matrix is."""
        for shape, axes in reversed(self.order):
            permuted = entries.reshape([shape[i] for i in axes])
            entries = array_namespace(entries).permute_dims(permuted, np.argsort(axes).tolist())
        return entries.reshape(self.shape)


# One leaf's gradients. None stands for zeros.
Piece: TypeAlias = Expanded | Factored | None


def _summed(term: Outer, groups: int) -> AnyArray:
    """Over the positions, in one product for each point and group.

    In memory, the outputs are followed by the side that varies with them.
    """
    xp, right = array_namespace(term.right.array), term.right.vectors()
    left = xp.astype(term.left.vectors(), right.dtype, copy=False)
    if groups == 1 and left.shape[1] < right.shape[1]:
        return xp.einsum("nkpb,nkpa->nkba", right, left).mT
    if groups == 1:
        return xp.einsum("nkpa,nkpb->nkab", left, right)
    left = left.reshape(*left.shape[:3], groups, -1)
    right = right.reshape(*right.shape[:3], -1, groups, term.right.channels // groups)
    found = xp.einsum("nkpga,nkptgb->nkgatb", left, right)
    return found.reshape(*found.shape[:2], term.left.entries, -1)


def keeps_order(shape: Sequence[int], axes: Sequence[int]) -> bool:
    """Whether that permutation of the axes moves only those of length 1."""
    return all(a < b for a, b in itertools.pairwise(axis for axis in axes if shape[axis] > 1))
