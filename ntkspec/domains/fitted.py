"""Bands of scattered points, by least squares."""

import bisect
import functools
import itertools
import math
from collections.abc import Callable, Iterator

import numpy as np
from scipy import linalg

from ntkspec.domains.bands import Bands, ring
from ntkspec.domains.box import Box
from ntkspec.domains.cube import Hypercube
from ntkspec.domains.points import are_uneven
from ntkspec.domains.sphere import Sphere
from ntkspec.domains.torus import Torus
from ntkspec.linalg.operator import cut

MOST_WAVES = 1024  # unless a degree is asked for
MOST_WAVES_ASKED = 8192
# The waves' values are computed so many at a time. So many are kept, and the rest computed anew.
ENTRIES_AT_ONCE = 2**23
ENTRIES_KEPT = 2**27
# Scattered points resolve some waves if they are this many times as numerous, and if every
# combination of the waves shows at least this share of its mean square on them.
POINTS_PER_WAVE = 4
SHOWN_AT_LEAST = 0.05
ORTHONORMAL_WITHIN = 1e-4


class Fitted(Bands):
    """A least-squares fit of the waves up to the highest degree that the points resolve.

    Attributes:
        is_uneven: Whether the points are too far from uniform for chance.
    """

    def __init__(
        self,
        domain: Box | Torus | Sphere | Hypercube,
        x: np.ndarray,
        weights: np.ndarray,
        max_degree: int | None,
    ) -> None:
        sizes, self._basis = _waves_of(domain, x)
        used = int(np.count_nonzero(weights))
        most = min(used, MOST_WAVES if max_degree is None else MOST_WAVES_ASKED)
        totals = itertools.islice(
            itertools.accumulate(sizes), None if max_degree is None else max_degree + 1
        )
        ends = [int(end) for end in itertools.takewhile(lambda end: end <= most, totals)]
        self._weights, self._parts = weights, cut(len(x), ENTRIES_AT_ONCE // ends[-1])
        overlaps, kept = np.zeros((ends[-1], ends[-1])), []
        for part in self._parts:
            waves = self._weighted(part, degrees=len(ends))
            overlaps += waves.T @ waves
            kept += [waves] if part.stop * ends[-1] <= ENTRIES_KEPT else []

        def is_unresolved(end: int) -> bool:
            block = overlaps[:end, :end]
            if np.abs(block - np.eye(end)).max() < ORTHONORMAL_WITHIN:
                return False
            return POINTS_PER_WAVE * end > used or float(linalg.eigvalsh(block)[0]) < SHOWN_AT_LEAST

        self.top = bisect.bisect_left(ends, True, key=is_unresolved) - 1
        self._starts, end = [0, *ends[: self.top]], ends[self.top]
        self.is_uneven = are_uneven(overlaps[0, 1:end], weights)
        self._kept = [np.ascontiguousarray(waves[:, :end]) for waves in kept]
        self._inverse = np.linalg.inv(overlaps[:end, :end])

    def _weighted(self, part: slice, degrees: int) -> np.ndarray:
        return np.sqrt(self._weights[part, None]) * self._basis(part, degrees)

    def orthonormal(self) -> tuple[np.ndarray, np.ndarray]:
        """The waves times √weights, as columns, each made orthogonal to those before; and their
        degrees."""
        size, degrees = len(self._inverse), self.top + 1
        root = linalg.cholesky(np.linalg.inv(self._inverse))
        whiten = linalg.solve_triangular(root, np.eye(size))
        waves = np.vstack([self._weighted(part, degrees) @ whiten for part in self._parts])
        return waves, np.repeat(np.arange(degrees), np.diff([*self._starts, size]))

    def split(self, values: np.ndarray) -> tuple[np.ndarray, float]:
        weighted = values * np.sqrt(self._weights)
        products = np.zeros((len(values), len(self._inverse)))
        for part, waves in itertools.zip_longest(self._parts, self._kept):
            products += weighted[:, part] @ (
                self._weighted(part, self.top + 1) if waves is None else waves
            )
        coefficients = products @ self._inverse
        power = np.add.reduceat((coefficients**2).sum(axis=0), self._starts)
        # Off a grid the waves overlap a little. The powers share what the fit has on these points.
        if power.any():
            power *= (coefficients * products).sum() / power.sum()
        return power, float((weighted**2).sum() - power.sum())


def _waves_of(
    domain: Box | Torus | Sphere | Hypercube, x: np.ndarray
) -> tuple[Iterator[float], Callable[[slice, int], np.ndarray]]:
    """How many waves each degree has; and the first degrees' waves at some points, as columns."""
    if isinstance(domain, Box | Torus):
        if domain.d > 3:
            raise ValueError(
                f"scattered points need a torus of up to 3 dimensions, and not {domain}"
            )
        waves = _ScatteredWaves(domain, x)
        return (len(waves.indices(k)) for k in itertools.count()), waves.at_points
    sizes: Iterator[float]
    basis: Callable[[int, np.ndarray], np.ndarray]
    if isinstance(domain, Sphere):
        sizes = (np.exp(domain.log_multiplicities(k)).round() for k in itertools.count())
        basis = domain.basis
    else:
        sizes, basis = (math.comb(domain.d, k) for k in range(domain.d + 1)), _parities
    return sizes, functools.partial(_stacked, basis, x)


def _stacked(
    basis: Callable[[int, np.ndarray], np.ndarray], x: np.ndarray, part: slice, degrees: int
) -> np.ndarray:
    return np.hstack([basis(k, x[part]) for k in range(degrees)])


def _parities(degree: int, x: np.ndarray) -> np.ndarray:
    subsets = itertools.combinations(range(x.shape[1]), degree)
    return np.stack([np.sign(x[:, list(subset)]).prod(axis=1) for subset in subsets], axis=1)


class _ScatteredWaves:
    """The waves of a box or a torus, at scattered points."""

    def __init__(self, domain: Box | Torus, x: np.ndarray) -> None:
        self.domain, spans = domain, np.ptp(x, axis=0)
        self._is_periodic = isinstance(domain, Torus)
        # The domain reaches half a spacing beyond the outermost points, as a grid's does.
        lines = np.array([len(np.unique(column)) for column in x.T])
        lengths = np.where(spans > 0, spans * lines / np.maximum(lines - 1, 1), 1)
        self.places = (x - x.min(axis=0)) / lengths + 0.5 / lines
        if self._is_periodic and spans.max() <= 1:
            self.places = x

    def indices(self, degree: int) -> np.ndarray:
        """The frequencies of a ring."""
        along_axis = np.arange(2 * degree + 1) - (degree if self._is_periodic else 0)
        vectors = np.array(np.meshgrid(*[along_axis] * self.domain.d)).reshape(self.domain.d, -1).T
        return vectors[ring((vectors**2).sum(axis=1), self.domain) == degree]

    def at_points(self, part: slice, degrees: int) -> np.ndarray:
        """Each wave is a product of one for each axis, and those are few."""
        factors = []
        every = np.vstack([self.indices(k) for k in range(degrees)])
        for place, indices in zip(self.places[part].T, every.T, strict=True):
            j, which = np.unique(indices, return_inverse=True)
            if self._is_periodic:
                along = np.exp(2j * np.pi * np.outer(j, place))
            else:
                along = np.cos(np.pi * np.outer(j, place)) * np.where(j > 0, np.sqrt(2), 1)[:, None]
            factors.append(along[which])
        waves = functools.reduce(np.multiply, factors).T
        # For k and −k, these sums span the cosine and the sine.
        return waves.real + waves.imag if self._is_periodic else waves
