"""Norms of positive matrices, and of their differences, from products with a few fixed probes.

Nyström's approximation from some probes holds the large eigenvalues, and its norm is known exactly.
The other probes measure only what it misses, so the estimate has no bias and little variance.
"""

import abc
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from scipy import linalg

from ntkspec.backend.precision import TINY

PROBES = 56  # Half of them are projected.
FOLDS = 4
# In Nyström's approximation, eigenvalues below this many roundings of the largest are damped.
ROUNDINGS = 100

Projection = Callable[[np.ndarray], np.ndarray]


class Snapshot(abc.ABC):
    """What is kept of a matrix A. All that are compared have the same class and probes."""

    @property
    @abc.abstractmethod
    def size(self) -> int:
        """Its number of rows."""

    @abc.abstractmethod
    def distance(self, other: "Snapshot | None" = None) -> float:
        """‖A − other‖, or ‖A‖, in Frobenius' norm."""

    @abc.abstractmethod
    def projected_norm(self, project: Projection) -> float:
        """‖C A C‖, for the orthogonal projection C of a block."""

    @abc.abstractmethod
    def root(self, samples: Callable[[], np.ndarray]) -> np.ndarray:
        """G with E G Gᵀ = A. It may ask for `samples`: random columns whose covariance is A."""


@dataclass(frozen=True, eq=False)
class Whole(Snapshot):
    """The matrix itself, so that everything is exact."""

    matrix: np.ndarray

    @property
    def size(self) -> int:
        return len(self.matrix)

    def distance(self, other: Snapshot | None = None) -> float:
        assert other is None or isinstance(other, Whole)
        return float(np.linalg.norm(self.matrix - (0 if other is None else other.matrix)))

    def projected_norm(self, project: Projection) -> float:
        return float(np.linalg.norm(project(project(self.matrix).T)))

    def root(self, samples: Callable[[], np.ndarray]) -> np.ndarray:
        factor, pivots, rank, _ = linalg.lapack.dpstrf(self.matrix, lower=True)
        return (np.tril(factor) * (np.arange(len(factor)) < rank))[np.argsort(pivots)]


def probes_for(size: int, project: Projection, seed: int) -> np.ndarray:
    """Random signs, (size, `PROBES`), of which the second half is projected."""
    plain, others = np.hsplit(np.random.default_rng(seed).choice([-1.0, 1.0], (size, PROBES)), 2)
    return np.hstack([plain, project(others)])


@dataclass(frozen=True, eq=False)
class Sketch(Snapshot):
    """The `images` A · probes, from products of that relative `rounding`."""

    probes: np.ndarray
    images: np.ndarray
    rounding: float

    @property
    def size(self) -> int:
        return len(self.probes)

    def distance(self, other: Snapshot | None = None) -> float:
        assert other is None or isinstance(other, Sketch)
        sketches = [self] if other is None else [self, other]
        return _norm(sketches, tested=np.arange(PROBES // 2), project=lambda block: block)

    def projected_norm(self, project: Projection) -> float:
        return _norm([self], tested=np.arange(PROBES // 2, PROBES), project=project)

    def root(self, samples: Callable[[], np.ndarray]) -> np.ndarray:
        whitening, drawn = self.whitening(np.arange(PROBES)), samples()
        held = self.images @ whitening
        missed = drawn - held @ (whitening.T @ (self.probes.T @ drawn))
        return np.hstack([held, missed / np.sqrt(drawn.shape[1])])

    @functools.cached_property
    def _core(self) -> np.ndarray:
        return self.probes.T @ self.images

    def whitening(self, chosen: np.ndarray) -> np.ndarray:
        """W such that the images times W are a root of the approximation from those `chosen`."""
        core = self._core[np.ix_(chosen, chosen)]
        values, vectors = np.linalg.eigh(core + core.T)
        damped = (np.abs(values) + ROUNDINGS * self.rounding * values[-1]) / 2 + TINY
        return np.eye(PROBES)[:, chosen] @ (vectors / np.sqrt(damped))


def _norm(sketches: Sequence[Sketch], tested: np.ndarray, project: Projection) -> float:
    """That of the first matrix less any second one. Each fold of probes tests the others' fit."""
    signs, images = (
        (1, -1)[: len(sketches)],
        project(np.hstack([sketch.images for sketch in sketches])),
    )
    true = images[:, tested] - (images[:, PROBES + tested] if len(sketches) > 1 else 0)
    overlaps, met, estimates = images.T @ images, images.T @ sketches[0].probes, []
    for fold in np.array_split(tested, FOLDS):
        whitenings = [
            sketch.whitening(np.setdiff1d(np.arange(PROBES), fold)) for sketch in sketches
        ]
        # The fit is images · middle · imagesᵀ, whose norms need only small matrices.
        middle = linalg.block_diag(
            *(sign * w @ w.T for sign, w in zip(signs, whitenings, strict=True))
        )
        whole, on_fold = middle @ overlaps, middle @ met[:, fold]
        estimates.append(
            np.sum(whole * whole.T) - np.sum(on_fold * (overlaps @ on_fold)) / len(fold)
        )
    return float(np.sqrt(max(np.mean(estimates) + np.sum(true**2) / len(tested), 0)))
