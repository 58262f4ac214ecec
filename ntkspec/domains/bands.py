"""Values at fixed points, split by degree again and again: by a transform, or by least squares."""

import abc
import bisect
import itertools
import math
from collections.abc import Callable, Iterator

import numpy as np
from scipy import fft, linalg

from ntkspec.boundary import arguments
from ntkspec.domains.box import Box
from ntkspec.domains.cube import Hypercube
from ntkspec.domains.sphere import Sphere
from ntkspec.domains.torus import Torus

OFF_GRID_BY = 0.05  # of the spacing, which allows for float32's rounding of the coordinates
# Unless a degree is asked for, a fit has at most this many waves, and this many values of them.
MOST_WAVES, MOST_ENTRIES = 1024, 2**25
MOST_WAVES_ASKED = 8192
# Scattered points resolve some waves if they are this many times as numerous, and if every
# combination of the waves shows at least this share of its mean square on them.
POINTS_PER_WAVE, SHOWN_AT_LEAST = 4, 0.05
ORTHONORMAL_WITHIN = 1e-4


class Bands(abc.ABC):
    """A way to split values by degree.

    Attributes:
        top: The highest degree that the points resolve.
        is_whole: Whether those degrees hold all of any values.
    """

    top: int
    is_whole: bool

    @abc.abstractmethod
    def power(self, values: np.ndarray) -> np.ndarray:
        """The mean square in degrees 0…`top` of (channels, points) values, summed over channels."""


def bands_of(
    domain: Box | Torus | Sphere | Hypercube,
    x: np.ndarray,
    weights: np.ndarray,
    target: np.ndarray,
    max_degree: int | None,
) -> Bands:
    """For checked points. `target`, (channels, points), shows whether a grid's ends repeat."""
    if isinstance(domain, Sphere):
        sizes = (np.exp(domain.log_multiplicities(k)).round() for k in itertools.count())
        return _Fitted(sizes, lambda k: domain.basis(k, x), weights, max_degree)
    if isinstance(domain, Hypercube):
        if 2**domain.d == len(x) and (grid := _Grid.of(np.sign(x))) and set(grid.shape) == {2}:
            return _Transformed(domain, grid, weights)
        counts = (math.comb(domain.d, k) for k in range(domain.d + 1))
        return _Fitted(counts, lambda k: _parities(k, x), weights, max_degree)
    if grid := _Grid.of(x):
        if isinstance(domain, Torus):
            grid = grid.without_repeated_ends(x, target)
        # Weights on repeated ends, as the trapezoid rule has them, are no window.
        if grid.points.size == len(x) or not np.ptp(weights):
            return _Transformed(domain, grid, weights)
    if domain.d > 3:
        raise ValueError(f"scattered points need a torus of up to 3 dimensions, and not {domain}")
    waves = _Waves(domain, x)
    return _Fitted(map(waves.count, itertools.count()), waves.at_points, weights, max_degree)


def _sides(x: np.ndarray) -> np.ndarray:
    """How many lines an even grid through these points would have, along each axis."""
    gaps = np.diff(np.sort(x, axis=0), axis=0)
    return 1 + (gaps > gaps.max(axis=0, initial=0) / 2).sum(axis=0)


class _Grid:
    """A full, evenly spaced grid. `points` holds the index of the point in each cell."""

    def __init__(self, points: np.ndarray) -> None:
        self.points, self.shape = points, points.shape

    @classmethod
    def of(cls, x: np.ndarray) -> "_Grid | None":
        sides, spans = _sides(x), np.ptp(x, axis=0)
        if math.prod(sides.tolist()) != len(x):
            return None
        places = (x - x.min(axis=0)) * ((sides - 1) / np.where(spans > 0, spans, 1))
        cells = np.ravel_multi_index(tuple(places.round().astype(int).T), sides)
        if np.abs(places - places.round()).max() > OFF_GRID_BY or np.bincount(cells).max() > 1:
            return None
        return cls(np.argsort(cells).reshape(sides))

    def without_repeated_ends(self, x: np.ndarray, target: np.ndarray) -> "_Grid":
        """On a torus, 1 is 0 again if the target agrees. If not, coordinates are just labels."""
        points, rounding = self.points, 1e-5 * np.abs(target).max()
        for axis in np.flatnonzero(np.isclose(np.ptp(x, axis=0), 1, rtol=0, atol=1e-7)):
            first, last = (target[:, points.take(end, axis)] for end in (0, -1))
            if np.abs(first - last).max() <= rounding:
                points = np.delete(points, -1, axis)
        return _Grid(points)


def _ring(squared_lengths: np.ndarray, domain: Box | Torus) -> np.ndarray:
    """The length in cycles, rounded with halves upward. On a box, an index is half a cycle."""
    return (np.sqrt(squared_lengths) / (1 + isinstance(domain, Box)) + 0.5).astype(np.intp)


class _Transformed(Bands):
    """All the waves of a full grid. Unequal weights act as a window."""

    def __init__(self, domain: Box | Torus | Hypercube, grid: _Grid, weights: np.ndarray) -> None:
        self._shape, order = grid.shape, grid.points.ravel()
        self.is_whole, self._is_periodic = len(order) == len(weights), isinstance(domain, Torus)
        is_sorted = self.is_whole and (order == np.arange(len(order))).all()
        self._order = None if is_sorted else order
        self._window = np.sqrt(len(weights) * weights[order]) if np.ptp(weights) else None
        indices = [np.arange(side) for side in grid.shape]
        self._counts = np.ones(1)
        if self._is_periodic:
            indices = [np.minimum(j, len(j) - j) for j in indices]
            # The real transform leaves out the mirror image of each wave along the last axis.
            self._counts = np.bincount(indices[-1]).astype(float)
            indices[-1] = np.arange(len(self._counts))
        squares = np.ravel(sum(j**2 for j in np.ix_(*indices)))
        # On two points the cosines are 1 and ±1, so on a cube they are the parities.
        self._degrees = squares if isinstance(domain, Hypercube) else _ring(squares, domain)
        self.top = int(self._degrees.max())

    def power(self, values: np.ndarray) -> np.ndarray:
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
        return total / math.prod(self._shape)


class _Fitted(Bands):
    """A least-squares fit of the waves up to the highest degree that the points resolve."""

    is_whole = False

    def __init__(
        self,
        sizes: Iterator[float],
        basis: Callable[[int], np.ndarray],
        weights: np.ndarray,
        max_degree: int | None,
    ) -> None:
        """`basis(k)` gives degree k's orthonormal waves as columns, and `sizes` their numbers."""
        n, used = len(weights), int(np.count_nonzero(weights))
        by_default = min(MOST_WAVES, max(1, MOST_ENTRIES // n))
        most = min(used, by_default if max_degree is None else MOST_WAVES_ASKED)
        totals = itertools.islice(
            itertools.accumulate(sizes), None if max_degree is None else max_degree + 1
        )
        ends = [int(end) for end in itertools.takewhile(lambda end: end <= most, totals)]
        arguments.require_memory(32 * n * ends[-1], f"max_degree={max_degree}", "lower it")
        self._root = np.sqrt(weights)
        waves = self._root[:, None] * np.hstack([basis(k) for k in range(len(ends))])
        overlaps = waves.T @ waves

        def is_unresolved(end: int) -> bool:
            own = overlaps[:end, :end]
            if np.abs(own - np.eye(end)).max() < ORTHONORMAL_WITHIN:
                return False
            return POINTS_PER_WAVE * end > used or float(linalg.eigvalsh(own)[0]) < SHOWN_AT_LEAST

        self.top = bisect.bisect_left(ends, True, key=is_unresolved) - 1
        self._starts, end = [0, *ends[: self.top]], ends[self.top]
        self._waves, self._inverse = waves[:, :end].copy(), np.linalg.inv(overlaps[:end, :end])

    def power(self, values: np.ndarray) -> np.ndarray:
        products = (values * self._root) @ self._waves
        coefficients = products @ self._inverse
        power = np.add.reduceat((coefficients**2).sum(axis=0), self._starts)
        # Off a grid the waves overlap a little. The powers share what the fit has on these points.
        return power * ((coefficients * products).sum() / power.sum()) if power.any() else power


def _parities(degree: int, x: np.ndarray) -> np.ndarray:
    subsets = itertools.combinations(range(x.shape[1]), degree)
    return np.stack([np.sign(x[:, list(subset)]).prod(axis=1) for subset in subsets], axis=1)


class _Waves:
    """The waves of a box or a torus, at scattered points."""

    def __init__(self, domain: Box | Torus, x: np.ndarray) -> None:
        self.domain, spans = domain, np.ptp(x, axis=0)
        # The domain reaches half a spacing beyond the outermost points, as a grid's does.
        lines = np.array([len(np.unique(column)) for column in x.T])
        lengths = np.where(spans > 0, spans * lines / np.maximum(lines - 1, 1), 1)
        self.places = (x - x.min(axis=0)) / lengths + 0.5 / lines
        if isinstance(domain, Torus) and spans.max() <= 1:
            self.places = x

    def _indices(self, degree: int) -> np.ndarray:
        """The frequencies of a ring."""
        own = np.arange(2 * degree + 1) - degree * isinstance(self.domain, Torus)
        vectors = np.array(np.meshgrid(*[own] * self.domain.d)).reshape(self.domain.d, -1).T
        return vectors[_ring((vectors**2).sum(axis=1), self.domain) == degree]

    def count(self, degree: int) -> int:
        return len(self._indices(degree))

    def at_points(self, degree: int) -> np.ndarray:
        indices = self._indices(degree)
        if isinstance(self.domain, Torus):
            phases = 2 * np.pi * self.places @ indices.T
            return np.cos(phases) + np.sin(phases)  # For k and −k, these span the cosine and sine.
        factors = (
            np.cos(np.pi * np.outer(place, j)) * np.where(j > 0, np.sqrt(2), 1)
            for place, j in zip(self.places.T, indices.T, strict=True)
        )
        return np.prod(list(factors), axis=0)
