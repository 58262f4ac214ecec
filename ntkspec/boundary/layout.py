"""`Layout`: between the user's arrays and the rows of a kernel."""

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from ntkspec.boundary import arguments, memory
from ntkspec.boundary.feedback import SpectrumWarning, warn

# What the user calls a term of a loss.
Name: TypeAlias = str | int


@dataclass(frozen=True)
class Layout:
    """The outputs at some points. With c at each, point i has the c rows from i · c on.

    Attributes:
        points: n.
        shape: That of one point's output; () for a single number.
        term: Its name, if it is one of the terms of a loss.
        is_complex: Whether each output has two rows: its real part, and then its imaginary part.
    """

    points: int
    shape: tuple[int, ...] = ()
    term: Name | None = None
    is_complex: bool = False

    @property
    def outputs(self) -> int:
        """The number c of rows that each point has."""
        return math.prod(self.shape) * (2 if self.is_complex else 1)

    @property
    def size(self) -> int:
        """The number of rows."""
        return self.points * self.outputs

    def for_targets(self, y: object) -> "Layout":
        """That of a kernel's targets. A kernel with one output serves any number of them."""
        if self.outputs > 1:
            return self
        array = arguments.any_array("y", y)
        shape = array.shape[1:] if math.prod(array.shape[1:]) > 1 else ()
        if shape or np.iscomplexobj(array):
            return Layout(self.points, shape, is_complex=np.iscomplexobj(array))
        distinct = np.unique(array)
        if 2 < len(distinct) <= array.size / 3 and (distinct == np.arange(len(distinct))).all():
            warn(
                f"y looks like labels of {len(distinct)} classes, but a kernel with one output "
                f"fits them as numbers: for classes, pass np.eye({len(distinct)})[y]",
                SpectrumWarning,
            )
        return self

    def read(self, name: str, y: object) -> np.ndarray:
        """The user's targets, as (points, outputs) floats.

        With several outputs, whole numbers in place of the last axis are labels, made one-hot.
        A term has no labels, and its targets are broadcast.
        """
        array, wanted = arguments.any_array(name, y), (self.points, *self.shape)
        arguments.require_squarable(name, array)
        if np.iscomplexobj(array) and not self.is_complex:
            array = _as_pairs(name, array, wanted)
        if self.term is not None:
            array = self._broadcast(name, array)
        elif not self.shape:
            if array.shape not in (wanted, (*wanted, 1)):
                raise ValueError(
                    f"{name} has shape {array.shape}: it needs {wanted}, a value per point"
                )
        elif array.shape != wanted and (self.shape[-1] > 1 or array.shape != wanted[:-1]):
            array = _one_hot(name, array, wanted)
        if self.is_complex:
            array = np.stack([array.real, array.imag], axis=-1)
        return array.reshape(self.points, self.outputs)

    def _broadcast(self, name: str, array: np.ndarray) -> np.ndarray:
        wanted = (self.points, *self.shape)
        try:
            is_column = not self.shape and array.shape[1:] == (1,)
            return np.broadcast_to(array[:, 0] if is_column else array, wanted)
        except ValueError:
            raise ValueError(
                f"{name} has shape {array.shape}, and the function's outputs have {wanted}"
            ) from None

    def restore(self, rows: np.ndarray) -> np.ndarray:
        """Values whose last axis runs over the rows, in the shape that the user knows."""
        values = rows[..., ::2] + 1j * rows[..., 1::2] if self.is_complex else rows
        return values.reshape(*rows.shape[:-1], self.points, *self.shape)


def row_ranges(layouts: Sequence[Layout]) -> list[slice]:
    """Each layout's rows, when they stand one after another."""
    ends = itertools.accumulate((layout.size for layout in layouts), initial=0)
    return [slice(*pair) for pair in itertools.pairwise(ends)]


def restore(rows: np.ndarray, layouts: Sequence[Layout]) -> Any:
    """`Layout.restore`; for terms, a dict of that by name."""
    if layouts[0].term is None:
        return layouts[0].restore(rows)
    parts = zip(layouts, row_ranges(layouts), strict=True)
    return {layout.term: layout.restore(rows[..., part]) for layout, part in parts}


def columns(y: Any, layouts: Sequence[Layout]) -> np.ndarray:
    """The user's values as a column over the rows; two, if one output has complex targets.

    Those of terms come by name, or as that column already.
    """
    names = [layout.term for layout in layouts]
    if isinstance(y, Mapping):
        if names == [None]:
            raise TypeError("a sample takes the values y at its points, and not powers by degree")
        if y.keys() != set(names):
            raise ValueError(f"y has values for {list(y)}, and the terms are {names}")
        parts = [each.read(f"y[{each.term!r}]", y[each.term]) for each in layouts]
        return np.concatenate(parts, axis=None)[:, None]
    layout = layouts[0] if names == [None] else Layout(sum(each.size for each in layouts))
    if layout.outputs == 1:
        is_complex = np.iscomplexobj(arguments.any_array("y", y))
        return Layout(layout.points, is_complex=is_complex).read("y", y)
    return layout.read("y", y).reshape(-1, 1)


def by_term(values: Iterable[np.ndarray], layouts: Sequence[Layout]) -> dict[Name, np.ndarray]:
    """A value for each layout, by its term's name; empty if there are no terms."""
    pairs = zip(layouts, values, strict=False)
    return {layout.term: value for layout, value in pairs if layout.term is not None}


def by_row(by_point: np.ndarray, layouts: Sequence[Layout]) -> np.ndarray:
    """A value for each point of all the layouts, repeated for each of its rows."""
    outputs = np.concatenate([np.full(layout.points, layout.outputs) for layout in layouts])
    return np.repeat(by_point, outputs)


def _as_pairs(name: str, array: np.ndarray, wanted: tuple[int, ...]) -> np.ndarray:
    """Complex targets for real outputs, of which each takes two."""
    if array.shape[:1] != wanted[:1] or 2 * array.size != math.prod(wanted):
        raise ValueError(
            f"{name} is complex, of shape {array.shape}, and the outputs are real, of {wanted}: "
            "a complex target needs a complex output, or two real ones"
        )
    return np.stack([array.real, array.imag], axis=-1).reshape(wanted)


def _one_hot(name: str, array: np.ndarray, wanted: tuple[int, ...]) -> np.ndarray:
    classes = wanted[-1]
    if np.iscomplexobj(array) or array.shape not in (wanted[:-1], (*wanted[:-1], 1)):
        raise ValueError(
            f"{name} has shape {array.shape}: it needs {wanted}, a value for each of the network's "
            f"outputs, or {wanted[:-1]} for labels from 0 to {classes - 1}"
        )
    labels = array.reshape(wanted[:-1])
    if (labels % 1).any():
        raise ValueError(
            f"{name} has one output per point, and the network has {classes}: give it the shape "
            f"{wanted}, or whole numbers as labels"
        )
    if labels.min() < 0 or labels.max() >= classes:
        is_from_one = labels.min() >= 1 and labels.max() == classes
        fix = f"pass {name} - 1" if is_from_one else "renumber them, or add outputs"
        raise ValueError(
            f"{name} has labels from {labels.min():g} to {labels.max():g}, and the network's "
            f"{classes} outputs stand for 0 to {classes - 1}: {fix}"
        )
    memory.require(8 * math.prod(wanted), f"{name} as one-hot rows", "use fewer points")
    return (labels[..., None] == np.arange(classes)).astype(float)
