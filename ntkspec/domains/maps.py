"""Bands of a latitude–longitude map of S², by a transform along its rows and a fit across them."""

import bisect
from typing import NamedTuple

import numpy as np
from scipy import fft, linalg, special

from ntkspec.boundary import memory
from ntkspec.domains.bands import OFF_GRID_BY, Bands
from ntkspec.domains.fitted import SHOWN_AT_LEAST
from ntkspec.domains.points import ranks_of

SAME_ANGLE_WITHIN = 1e-5  # radians, which allows for float32's rounding of the coordinates
# Unless a degree is asked for, there are at most this many values of Legendre's functions.
MOST_ENTRIES = 2**25
MOST_DEGREE = 640  # SciPy's functions overflow soon after.
AREAS_WITHIN = 0.2  # Weights that are this close to the rows' areas are meant as those.


def columns_around(x: np.ndarray) -> np.ndarray | None:
    """Each point's column, if the directions of these (points, 2) go evenly all the way round."""
    angles = np.arctan2(x[:, 1], x[:, 0])
    angles = (angles - angles[0] + 2 * SAME_ANGLE_WITHIN) % (2 * np.pi)
    count = ranks_of(angles, SAME_ANGLE_WITHIN).max() + 1
    places = angles * count / (2 * np.pi)
    is_even = count > 2 and np.abs(places - places.round()).max() <= OFF_GRID_BY
    return places.round().astype(int) % count if is_even else None


class _Cells(NamedTuple):
    """Where each point lies on a map, which may repeat a meridian, and hold a pole many times.

    Attributes:
        rows: Each point's.
        columns: Each point's; 0 at a pole.
        polar: Each row's angle from the first pole.
    """

    rows: np.ndarray
    columns: np.ndarray
    polar: np.ndarray

    @classmethod
    def of(cls, x: np.ndarray, axis: int) -> "_Cells | None":
        """Those of a map whose poles are on that axis, if it has every cell."""
        across = np.delete(x, axis, axis=1)
        polar = np.arctan2(np.hypot(*across.T), x[:, axis])
        rows, is_inner = ranks_of(polar, SAME_ANGLE_WITHIN), np.sin(polar) > SAME_ANGLE_WITHIN
        inner = columns_around(across[is_inner]) if is_inner.any() and rows.any() else None
        if inner is None:
            return None
        filled = np.unique(rows[is_inner] * (inner.max() + 1) + inner)
        if len(filled) < len(np.unique(rows[is_inner])) * (inner.max() + 1):
            return None
        columns = np.zeros(len(x), int)
        columns[is_inner] = inner
        return cls(rows, columns, np.bincount(rows, polar) / np.bincount(rows))

    @property
    def is_pole(self) -> np.ndarray:
        """Whether each row is a pole, as (rows,)."""
        return np.sin(self.polar) <= SAME_ANGLE_WITHIN

    def areas(self, weights: np.ndarray) -> np.ndarray | None:
        """Each row's share of the sphere; None if the weights are neither equal nor such shares."""
        between = (self.polar[1:] + self.polar[:-1]) / 2
        areas = -np.diff(np.cos(np.r_[0, between, np.pi])) / 2
        if not np.ptp(weights):
            return areas
        given, highest = np.bincount(self.rows, weights), np.zeros(len(areas))
        np.maximum.at(highest, self.rows, weights)
        is_repeated = self.counts[self.rows, self.columns] > 1
        is_level = (np.isclose(weights, highest[self.rows], atol=0) | is_repeated).all()
        are_areas = (np.abs(given / areas - 1)[~self.is_pole] < AREAS_WITHIN).all()
        return np.where(self.is_pole, areas, given) if is_level and are_areas else None

    @property
    def counts(self) -> np.ndarray:
        """The points in each cell, as (rows, columns)."""
        return self.sums(np.ones(len(self.rows)))

    def sums(self, values: np.ndarray) -> np.ndarray:
        """Those of some values over the points in each cell."""
        shape = len(self.polar), self.columns.max() + 1
        cells = np.ravel_multi_index((self.rows, self.columns), shape)
        return np.bincount(cells, values, minlength=shape[0] * shape[1]).reshape(shape)


class Map(Bands):
    """The harmonics of each order m are fitted across the rows, each row weighted by its area."""

    def __init__(self, cells: _Cells, areas: np.ndarray, max_degree: int | None) -> None:
        self._cells, self._counts, self._root = cells, cells.counts, np.sqrt(areas)
        rows, columns = self._counts.shape
        by_default = int(np.sqrt(MOST_ENTRIES / rows))
        most = min(
            rows - 1,
            (columns - 1) // 2,
            MOST_DEGREE,
            by_default if max_degree is None else max_degree,
        )
        memory.require(32 * rows * most**2, f"max_degree={max_degree}", "lower it")
        values = special.sph_legendre_p_all(most, most, cells.polar)[0] * np.sqrt(4 * np.pi)
        by_order = [self._root[:, None] * values[m:, m].T for m in range(most + 1)]

        def is_unresolved(top: int) -> bool:
            up_to_top = (waves[:, : top + 1 - m] for m, waves in enumerate(by_order[: top + 1]))
            return any(linalg.eigvalsh(waves.T @ waves)[0] < SHOWN_AT_LEAST for waves in up_to_top)

        self.top = bisect.bisect_left(range(most + 1), True, key=is_unresolved) - 1
        self._waves = [by_order[m][:, : self.top + 1 - m] for m in range(self.top + 1)]
        self._inverses = [np.linalg.inv(waves.T @ waves) for waves in self._waves]

    @classmethod
    def of(cls, x: np.ndarray, weights: np.ndarray, max_degree: int | None) -> "Map | None":
        """For unit rows, if they are a map of the whole sphere with its poles on any axis."""
        for axis in (2, 0, 1):
            if (cells := _Cells.of(x, axis)) and (areas := cells.areas(weights)) is not None:
                return cls(cells, areas, max_degree)
        return None

    def split(self, values: np.ndarray) -> tuple[np.ndarray, float]:
        means = np.array([self._cells.sums(channel) for channel in values]) / np.maximum(
            self._counts, 1
        )
        means[:, self._cells.is_pole] = means[:, self._cells.is_pole, :1]
        along = fft.rfft(means, norm="forward") * self._root[:, None]
        power = np.zeros(self.top + 1)
        left = float((means**2).mean(axis=2).sum(axis=0) @ self._root**2)
        for m, (waves, inverse) in enumerate(zip(self._waves, self._inverses, strict=True)):
            # The real and imaginary parts are those of the cosine and the sine, each half as large.
            parts = np.vstack([along[..., m].real, along[..., m].imag]) * (np.sqrt(2) if m else 1)
            products = parts @ waves
            coefficients = products @ inverse
            power[m:] += (coefficients**2).sum(axis=0)
            left -= (coefficients * products).sum()
        return power, left
