"""How rough a target on a few coordinates is, and how well a kernel predicts it.

Both depend on the points' density. So they are measured on a few neighbourhoods, and never on a
thinned sample.
"""

import functools
import itertools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy import spatial

from ntkspec.networks.mlp import MLP

NEIGHBOURS, NEIGHBOURHOODS = 160, 4
# Ridges, as shares of the top eigenvalue. The lowest stands for the longest run.
RIDGES = np.geomspace(1e-4, 1, 13)
NEGLIGIBLE = 1e-3  # An error below this share of the targets' variance is as good as none.
# A target is rough if a polynomial misses this share of its variance, and so many times what a
# Gaussian kernel misses.
ROUGH_FROM, BEYOND_NOISE = 0.05, 1.5
MOST_DEGREE, POINTS_FOR_A_TERM, MOST_POINTS_FITTED = 8, 5, 1024
BANDWIDTHS = 1.5, 3, 6, 12  # of that kernel, in distances between nearest neighbours
FEATURE_LENGTHS = 1.5, 3, 6, 12, 24, 48  # 1/σ of the Fourier features that may be advised, likewise
# Training sharpens a network's features, and never smooths them. So the error an octave higher has
# this weight in a scale's score.
SHARPENING = 1 / 3


class Field(NamedTuple):
    """Targets at coordinates.

    Attributes:
        x: As the network takes them.
        y: The targets, as (points, outputs).
        groups: The indices of each neighbourhood's points.
    """

    x: np.ndarray
    y: np.ndarray
    groups: list[np.ndarray]

    @classmethod
    def of(cls, x: np.ndarray, y: np.ndarray) -> "Field":
        """With the nearest points to some that are far apart."""
        places, rng = _standardised(x), np.random.default_rng(0)
        count = min(NEIGHBOURHOODS, math.ceil(len(x) / NEIGHBOURS))
        candidates = rng.choice(len(x), 4 * count, replace=False)
        groups, gaps, centre = [], np.full(len(candidates), np.inf), candidates[0]
        for _ in range(count):
            distances = np.sum((places - places[centre]) ** 2, axis=1)
            groups.append(np.argpartition(distances, min(NEIGHBOURS, len(x)) - 1)[:NEIGHBOURS])
            gaps = np.minimum(gaps, distances[candidates])
            centre = candidates[gaps.argmax()]
        return cls(x, y.reshape(len(y), -1), groups)

    def thinned(self, count: int) -> np.ndarray:
        """The indices of up to that many points from all over."""
        return np.random.default_rng(0).choice(len(self.x), min(count, len(self.x)), replace=False)

    def error(self, kernels: list[np.ndarray], residuals: list[np.ndarray]) -> float:
        """That of kernel ridge regression at its best ridge, over the targets' variance."""
        by_ridge = np.mean(list(map(leave_one_out, kernels, residuals)), axis=0)
        return float(by_ridge.min() / self.y.var(axis=0).mean()) + NEGLIGIBLE

    def frequency_if_rough(self) -> float | None:
        """The σ of the Fourier features that suit it; None if it is smooth, or only noisy."""
        if (of_polynomial := self._error_of_a_polynomial()) < ROUGH_FROM:
            return None
        places = [self.x[group].reshape(len(group), -1) for group in self.groups]
        distances = [spatial.distance.cdist(each, each) for each in places]
        nearest = np.concatenate([np.where(d > 0, d, np.inf).min(axis=1) for d in distances])
        spacing, targets = float(np.median(nearest)), [self.y[group] for group in self.groups]

        def error_of(profile: Callable[[np.ndarray], np.ndarray], length: float) -> float:
            return self.error([profile(d / (length * spacing)) for d in distances], targets)

        if of_polynomial <= BEYOND_NOISE * min(error_of(_gaussian, b) for b in BANDWIDTHS):
            return None
        errors = [error_of(_of_fourier_features(), length) for length in FEATURE_LENGTHS]
        best = np.argmin([sharpened(here, higher) for higher, here in itertools.pairwise(errors)])
        return 1 / (spacing * FEATURE_LENGTHS[best + 1])

    def _error_of_a_polynomial(self) -> float:
        chosen = self.thinned(MOST_POINTS_FITTED)
        places, y = _standardised(self.x[chosen]), self.y[chosen]
        powers = sorted(itertools.product(range(MOST_DEGREE + 1), repeat=places.shape[1]), key=sum)
        powers = [
            each for each in powers[: len(y) // POINTS_FOR_A_TERM] if sum(each) <= MOST_DEGREE
        ]
        by_power = places[:, :, None] ** np.arange(MOST_DEGREE + 1)
        basis, _ = np.linalg.qr(by_power[:, np.arange(places.shape[1]), powers].prod(axis=2))
        missed = np.sum((y - basis @ (basis.T @ y)) ** 2) / (len(y) - len(powers))
        return float(missed / self.y.var(axis=0).sum())


def _gaussian(distances: np.ndarray) -> np.ndarray:
    return np.exp(-(distances**2) / 2)


@functools.cache
def _of_fourier_features() -> Callable[[np.ndarray], np.ndarray]:
    """A ReLU network's tangent kernel on features of σ = 1, whose cosines are Gaussian."""
    distances = np.linspace(0, 6, 2000)
    values = MLP(depth=2).ntk(_gaussian(distances))
    return lambda wanted: np.interp(wanted, distances, values)


def sharpened(here: float, higher: float) -> float:
    """The score of a scale, from the kernel's errors at it and an octave higher."""
    return here ** (1 - SHARPENING) * higher**SHARPENING


def _standardised(x: np.ndarray) -> np.ndarray:
    places = x.reshape(len(x), -1)
    return (places - places.mean(axis=0)) / np.where(places.std(axis=0) > 0, places.std(axis=0), 1)


def leave_one_out(kernel: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """The mean squared error at each of the `RIDGES`, with the targets' mean taken as learnt."""
    values, vectors = np.linalg.eigh(kernel)
    inverses = 1 / (np.maximum(values, 0) + values[-1] * RIDGES[:, None])
    along = vectors.T @ (targets - targets.mean(axis=0))
    errors = vectors @ (inverses[:, :, None] * along) / (inverses @ vectors.T**2)[:, :, None]
    return np.mean(errors**2, axis=(1, 2))
