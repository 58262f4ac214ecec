"""`Bands`: values at fixed points, split by degree; and those of a full grid, by a transform."""

import abc
import math

import numpy as np
from scipy import fft

from ntkspec.domains.box import Box
from ntkspec.domains.cube import Hypercube
from ntkspec.domains.torus import Torus

OFF_GRID_BY = 0.05  # of the spacing, which allows for float32's rounding of the coordinates

# The spans of a torus's coordinates that people mean as one whole period.
USUAL_PERIODS = (1.0, 2.0, 2 * math.pi, 360.0)
SPANS_AGREE_WITHIN = 1e-7
ENDS_AGREE_WITHIN = 1e-5  # of the target's size
# A reading that concentrates the spectrum so much is taken, whatever the span suggests.
CONCENTRATED_BELOW = 0.9


class Bands(abc.ABC):
    """A way to split values by degree.

    Attributes:
        top: The highest degree that the points resolve.
    """

    top: int

    @abc.abstractmethod
    def split(self, values: np.ndarray) -> tuple[np.ndarray, float]:
        """The mean square in degrees 0…`top` of (channels, points) values, and the rest of it.

        Both are summed over the channels.
        """


def ring(squared_lengths: np.ndarray, domain: Box | Torus) -> np.ndarray:
    """A frequency's length in cycles, rounded with halves upward."""
    cycles_per_index = 0.5 if isinstance(domain, Box) else 1
    return (np.sqrt(squared_lengths) * cycles_per_index + 0.5).astype(np.intp)


def _sides(x: np.ndarray) -> np.ndarray:
    """How many lines an even grid through these points would have, along each axis."""
    gaps = np.diff(np.sort(x, axis=0), axis=0)
    return 1 + (gaps > gaps.max(axis=0, initial=0) / 2).sum(axis=0)


class Grid:
    """A full, evenly spaced grid. `points` holds the index of the point in each cell."""

    def __init__(self, points: np.ndarray) -> None:
        self.points, self.shape = points, points.shape

    @classmethod
    def of(cls, x: np.ndarray) -> "Grid | None":
        sides, spans = _sides(x), np.ptp(x, axis=0)
        if math.prod(sides.tolist()) != len(x):
            return None
        places = (x - x.min(axis=0)) * ((sides - 1) / np.where(spans > 0, spans, 1))
        cells = np.ravel_multi_index(tuple(places.round().astype(int).T), sides)
        if np.abs(places - places.round()).max() > OFF_GRID_BY or np.bincount(cells).max() > 1:
            return None
        return cls(np.argsort(cells).reshape(sides))

    def degrees(self, domain: Box | Torus | Hypercube) -> np.ndarray:
        """That of each wave, in the order of the cosine transform, or on a torus of the FFT."""
        indices = [np.arange(side) for side in self.shape]
        if isinstance(domain, Torus):
            indices = [np.minimum(j, len(j) - j) for j in indices]
        squares = np.asarray(sum(j**2 for j in np.ix_(*indices)))
        # On two points the cosines are 1 and ±1, so on a cube they are the parities.
        return squares if isinstance(domain, Hypercube) else ring(squares, domain)

    def without_repeated_ends(self, x: np.ndarray, target: np.ndarray, is_literal: bool) -> "Grid":
        """On a torus, the last line may be the first again, if the target agrees.

        If it does not, coordinates are just labels. For `is_literal` points only 1 is 0 again.
        A target that is NaN is missing, and agrees with any.
        """
        known = np.nan_to_num(target)
        points, rounding = self.points, ENDS_AGREE_WITHIN * np.abs(known).max()
        for axis, span in enumerate(np.ptp(x, axis=0)):
            first, last = (target[:, points.take(end, axis)] for end in (0, -1))
            if not span or (np.abs(first - last) > rounding).any():
                continue
            shorter = np.delete(points, -1, axis)
            without, with_end = known[:, shorter], known[:, points]
            if is_literal:
                is_repeated = math.isclose(span, 1, rel_tol=SPANS_AGREE_WITHIN)
            elif any(
                math.isclose(span, period, rel_tol=SPANS_AGREE_WITHIN) for period in USUAL_PERIODS
            ):
                is_repeated = not _is_sharper(with_end, without, axis + 1)
            else:
                is_repeated = _is_sharper(without, with_end, axis + 1)
            if is_repeated:
                points = shorter
        return Grid(points)


def _is_sharper(values: np.ndarray, others: np.ndarray, axis: int) -> bool:
    """Whether some values have far fewer waves along an axis, by the sum of their amplitudes."""
    sums = [np.abs(fft.fft(each, axis=axis, norm="forward")).sum() for each in (values, others)]
    return bool(sums[0] < CONCENTRATED_BELOW * sums[1])


class Transformed(Bands):
    """All the waves of a full grid. Unequal weights act as a window."""

    def __init__(self, domain: Box | Torus | Hypercube, grid: Grid, weights: np.ndarray) -> None:
        self._shape, order = grid.shape, grid.points.ravel()
        self._is_whole, self._is_periodic = len(order) == len(weights), isinstance(domain, Torus)
        is_sorted = self._is_whole and (order == np.arange(len(order))).all()
        self._weights = weights
        self._order = None if is_sorted else order
        self._window = np.sqrt(len(weights) * weights[order]) if np.ptp(weights) else None
        degrees, self._counts = grid.degrees(domain), np.ones(1)
        if self._is_periodic:
            # The real transform leaves out the mirror image of each wave along the last axis.
            last = np.arange(grid.shape[-1])
            self._counts = np.bincount(np.minimum(last, len(last) - last)).astype(float)
            degrees = degrees[..., : len(self._counts)]
        self._degrees = degrees.ravel()
        self.top = int(self._degrees.max())

    def split(self, values: np.ndarray) -> tuple[np.ndarray, float]:
        total = np.zeros(self.top + 1)
        for channel in values:
            if self._order is not None:
                channel = channel[self._order]
            if self._window is not None:
                channel = channel * self._window
            if self._is_periodic:
                waves = fft.rfftn(channel.reshape(self._shape), norm="ortho")
                squares = (waves.real**2 + waves.imag**2) * self._counts
            else:
                squares = fft.dctn(channel.reshape(self._shape), norm="ortho") ** 2
            total += np.bincount(self._degrees, squares.ravel())
        power = total / math.prod(self._shape)
        if self._is_whole:
            return power, 0.0
        return power, (values**2).sum(axis=0) @ self._weights - power.sum()
