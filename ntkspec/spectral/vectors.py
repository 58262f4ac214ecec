"""A Gram matrix's eigenvectors, as columns or as waves, and the degrees that they belong to."""

import itertools
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from scipy import fft

from ntkspec.boundary import memory
from ntkspec.boundary.feedback import progress_bar
from ntkspec.domains import Sphere, gegenbauer

MAX_HARMONICS = 2500
# Harmonics of mean square 1 add a direction to the sample's span if this much of them is new.
NEW_ABOVE = 1e-9
SURELY_NEW_ABOVE = 1e-5  # on a triangular factor's diagonal, which only hints at the rank


class Eigenvectors(Protocol):
    """Orthonormal vectors with a row per point and output."""

    def matrix(self) -> np.ndarray:
        """The vectors as columns, (rows, vectors)."""

    def project(self, vector: np.ndarray) -> np.ndarray:
        """Their products with a vector, up to sign."""

    def degrees(self, directions: np.ndarray | None, weights: np.ndarray) -> np.ndarray:
        """The degree that holds the most of each, given the points as unit vectors; else −1."""


@dataclass(frozen=True, eq=False)
class CircleWaves:
    """The eigenvectors on a grid of the circle.

    Attributes:
        frequencies: k for a cosine, and −k for a sine.
        places: Each point's index on the grid.
    """

    frequencies: np.ndarray
    places: np.ndarray

    @property
    def _norms(self) -> np.ndarray:
        n = len(self.places)
        return np.sqrt(np.where(2 * self.frequencies % n == 0, 1, 2) / n)

    def matrix(self) -> np.ndarray:
        n, k = len(self.places), self.frequencies
        memory.require(32 * n * len(k), "the eigenvectors", "pass top=...")
        phases = 2 * np.pi / n * (np.outer(self.places, np.abs(k)) % n)
        return np.cos(phases - np.pi / 2 * (k < 0)) * self._norms

    def project(self, vector: np.ndarray) -> np.ndarray:
        amplitudes = fft.rfft(vector[np.argsort(self.places)])[np.abs(self.frequencies)]
        return np.where(self.frequencies < 0, amplitudes.imag, amplitudes.real) * self._norms

    def degrees(self, directions: np.ndarray | None, weights: np.ndarray) -> np.ndarray:
        return np.abs(self.frequencies)


@dataclass(frozen=True, eq=False)
class Columns:
    """Eigenvectors that are stored."""

    columns: np.ndarray

    def matrix(self) -> np.ndarray:
        return self.columns

    def project(self, vector: np.ndarray) -> np.ndarray:
        return vector @ self.columns

    def degrees(self, directions: np.ndarray | None, weights: np.ndarray) -> np.ndarray:
        """Splits each vector among what the degrees, in turn, add to the span of those before."""
        if directions is None:
            return np.full(self.columns.shape[1], -1)
        n, sphere = len(directions), Sphere(directions.shape[1] - 1)
        span, shares, most = np.empty((n, 0)), [], min(MAX_HARMONICS, 4 * n)
        with progress_bar(None, "labelling", " degrees", None) as bar:
            for degree in itertools.count():
                if span.shape[1] >= n or sphere.count_harmonics(degree) > most:
                    break
                harmonics = np.sqrt(weights)[:, None] * _spanning(sphere, degree, directions)
                added = _new_directions(harmonics, span)
                span = np.hstack([span, added])
                shares.append(((added.T @ self.columns) ** 2).sum(axis=0))
                bar.update()
        labels = np.argmax([*shares, 1 - np.sum(shares, axis=0)], axis=0)
        return np.where(labels == len(shares), -1, labels)


def _spanning(sphere: Sphere, degree: int, x: np.ndarray) -> np.ndarray:
    """Harmonics of mean square 1 that span a degree. They need not be orthogonal, as a basis is."""
    if sphere.d <= 2:
        return sphere.basis(degree, x)
    size = round(float(np.exp(sphere.log_multiplicities(degree))))
    poles = sphere.sample(size, seed=degree)
    return np.sqrt(size) * gegenbauer.polynomial(degree, sphere.d, x @ poles.T)


def _new_directions(columns: np.ndarray, span: np.ndarray) -> np.ndarray:
    """An orthonormal basis of what `columns` add to the orthonormal `span`."""
    for _ in range(2):  # The second pass removes the first one's rounding.
        columns = columns - span @ (span.T @ columns)
    basis, triangle = np.linalg.qr(columns)
    room = len(span) - span.shape[1]
    if np.abs(triangle.diagonal()[:room]).min() > SURELY_NEW_ABOVE:
        return basis[:, :room]
    directions, sizes, _ = np.linalg.svd(triangle, full_matrices=False)
    return basis @ directions[:, sizes > NEW_ABOVE]
