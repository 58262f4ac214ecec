"""The scales of an array's columns, and the `Rescaling` that would make them usual."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ntkspec.diagnosis.layers import root_mean_square
from ntkspec.diagnosis.result import Finding, Kind, rounded, shown

# The columns are measured on about so many numbers, but on no fewer rows than the second.
MOST_NUMBERS, FEWEST_ROWS = 2**16, 32
MOST_OFFSET = 10  # deviations between the mean and 0
SHIFTED_FROM = 2  # the same, from which a cure subtracts the mean
ODD_COLUMN = 20  # times a typical column, or as far below it
MOST_COLUMNS_ALONE = 3  # More odd columns make one finding.


class Limits(NamedTuple):
    """Values have an odd scale if their size is above the first, or their spread below the last."""

    size: float
    spread: float


@dataclass(frozen=True)
class Rescaling:
    """(values − shift) · factor, with a number or one for each column."""

    shift: float | np.ndarray
    factor: float | np.ndarray

    def __call__(self, values: np.ndarray) -> np.ndarray:
        return (values - self.shift) * self.factor

    @classmethod
    def of(cls, mean: float, deviation: float, wanted: float = 1.0) -> "Rescaling":
        """What gives values the `wanted` deviation, in round numbers."""
        factor = rounded(wanted / deviation) if deviation else 1.0
        if abs(mean) <= SHIFTED_FROM * deviation:
            return cls(0.0, factor)
        digits = 2 + math.ceil(math.log10(abs(mean) / deviation)) if deviation else 6
        return cls(rounded(mean, digits), factor)

    def finding(self, kind: Kind, where: str, evidence: str) -> Finding:
        """The one that advises it."""
        undo = " Undo that on the predictions." if kind == "target_scale" else ""
        if np.ndim(self.factor):
            advice = "Standardise each column: subtract its mean, and divide by its deviation."
            return Finding(kind, where, evidence, advice + undo)
        advice = f"Multiply {where} by {self.factor:g}."
        if self.shift:
            advice = f"Subtract {self.shift:.12g} from {where}, and multiply it by {self.factor:g}."
        return Finding(kind, where, evidence, advice + undo, float(self.factor), float(self.shift))


class Remedy(NamedTuple):
    """For some columns, the oddest first: what to advise, and that as a change of the array."""

    places: np.ndarray
    advised: Rescaling
    change: Rescaling


class ColumnScales(NamedTuple):
    """The statistics of an array's columns. An image or a sequence counts as one column.

    Attributes:
        size: The root mean square of the entries that are not 0.
        spread: That of the distances from the median that are not 0. So a sparse column, such as
            an indicator or an image's corner, does not count as small.
        is_dense: Whether most of its entries differ from the median.
    """

    mean: np.ndarray
    deviation: np.ndarray
    size: np.ndarray
    spread: np.ndarray
    is_dense: np.ndarray

    @classmethod
    def of(cls, arrays: Sequence[np.ndarray]) -> "ColumnScales":
        """Those of some arrays' rows together."""
        rng, parts = np.random.default_rng(0), []
        for array in arrays:
            rows = max(FEWEST_ROWS, MOST_NUMBERS // array[0].size)
            chosen = array[rng.choice(len(array), min(rows, len(array)), replace=False)]
            parts.append(chosen if array.ndim == 2 else chosen.reshape(-1, 1))
        table = np.concatenate(parts).astype(float)
        distances = table - np.median(table, axis=0)
        return cls(
            mean=table.mean(axis=0),
            deviation=table.std(axis=0),
            size=_size_without_zeros(table),
            spread=_size_without_zeros(distances),
            is_dense=np.mean(distances != 0, axis=0) > 0.5,
        )

    def are_odd(self, limits: Limits) -> bool:
        """Whether a typical column is too large, too small or too far from 0."""
        size, spread = typical(self.size), typical(self.spread)
        return size > limits.size or spread < limits.spread or size > MOST_OFFSET * spread

    def odd_ones(self) -> tuple[np.ndarray, np.ndarray]:
        """Which are far larger than a typical one, and which far smaller."""
        spread = typical(self.spread)
        is_large = self.size > ODD_COLUMN * max(spread, typical(self.size))
        return is_large, ~is_large & self.is_dense & (self.spread * ODD_COLUMN < spread)

    def described(self, chosen: np.ndarray | slice = slice(None)) -> str:
        """The scale of some of them, in words."""
        mean, deviation = np.median(self.mean[chosen]), root_mean_square(self.deviation[chosen])
        return f"a mean of {shown(mean, within=deviation)} and a deviation of {shown(deviation)}"

    def standardising(self) -> Rescaling:
        """For all of them: one shift and one factor, if those serve every column."""
        deviation = root_mean_square(self.deviation)
        is_level = np.std(self.mean) <= SHIFTED_FROM * deviation
        if is_level and not np.logical_or(*self.odd_ones()).any():
            return Rescaling.of(float(self.mean.mean()), deviation)
        return Rescaling(self.mean, 1 / np.where(self.deviation > 0, self.deviation, 1))

    def remedies(self, is_odd: np.ndarray) -> Iterator[Remedy]:
        """Those that bring the odd columns to the scale of the others."""
        wanted, places = typical(self.deviation[~is_odd]), np.flatnonzero(is_odd)
        places = places[np.argsort(-np.abs(np.log(self.size[places] / wanted)))]
        if len(places) > MOST_COLUMNS_ALONE:
            yield Remedy(places, self.standardising(), self.standardising())
            return
        for place in places.tolist():
            advised = Rescaling.of(self.mean[place], self.deviation[place], wanted)
            is_it = np.arange(len(is_odd)) == place
            change = Rescaling(is_it * advised.shift, np.where(is_it, advised.factor, 1))
            yield Remedy(np.array([place]), advised, change)


def _size_without_zeros(table: np.ndarray) -> np.ndarray:
    return np.sqrt(np.sum(table**2, axis=0) / np.maximum(np.count_nonzero(table, axis=0), 1))


def typical(values: np.ndarray) -> float:
    """The median of those that are not 0; of two in the middle, the one that is nearer to 1."""
    found = np.sort(values[values > 0])
    middle = found[(len(found) - 1) // 2 : len(found) // 2 + 1]
    return float(min(middle, key=lambda value: abs(math.log(value)), default=1.0))


def column_names(array: str, places: np.ndarray, labels: Sequence[object] | None) -> list[str]:
    """As their user would index them. `labels` are a data frame's."""
    return [f"{array}[:, {i}]" if labels is None else f"{array}[{labels[i]!r}]" for i in places]
