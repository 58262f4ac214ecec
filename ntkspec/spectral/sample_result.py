"""The eigenpairs of a Gram matrix, and which degrees they belong to."""

import functools
import itertools
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import fft

from ntkspec import arguments
from ntkspec.domains import Sphere
from ntkspec.feedback import listed
from ntkspec.networks.formula import Powers
from ntkspec.tables import Table, Tabular

MAX_HARMONICS = 2500


@dataclass(frozen=True, eq=False, repr=False)
class SampleSpectrum(Tabular):
    """Eigenpairs of `gram / n`, largest first.

    With weights w the matrix is √w K √w, and a target y stands for the vector √w y.

    Attributes:
        name: The kernel's name.
        method: "dense", "fft" or "lobpcg".
        estimates: The solver's raw eigenvalues.
        residuals: ‖Av − λv‖ for each pair, which bounds λ's error. For "dense" and "fft" it is
            the size of their rounding.
        weights: The points' weights, which sum to 1.
    """

    name: str
    method: str
    estimates: np.ndarray
    residuals: np.ndarray
    weights: np.ndarray
    _vectors: np.ndarray | None  # None on a circle grid, where they are waves
    _waves: np.ndarray | None  # each pair's signed frequency: k for a cosine and −k for a sine
    _places: np.ndarray | None  # each point's index on the grid
    _points: np.ndarray | None  # if they are on a sphere
    _powers: Powers

    @property
    def resolved(self) -> np.ndarray:
        """Which eigenvalues stand clear of their residuals."""
        return np.abs(self.estimates) > 2 * self.residuals

    @property
    def eigenvalues(self) -> np.ndarray:
        """Largest first. One that is lost in rounding is 0 if it is `null`, and raw otherwise."""
        lost = ~self.resolved
        return np.where(lost & self.null, 0.0, self.estimates) if lost.any() else self.estimates

    @property
    def log_eigenvalues(self) -> np.ndarray:
        """log λ: −inf where the matrix is singular to rounding, and NaN where λ is negative."""
        with np.errstate(all="ignore"):
            return np.where(self.resolved, np.log(self.estimates), -np.inf)

    @functools.cached_property
    def eigenvectors(self) -> np.ndarray:
        """Orthonormal columns, of shape (points, pairs)."""
        if self._vectors is not None:
            return self._vectors
        assert self._waves is not None and self._places is not None
        n = len(self.weights)
        arguments.require_memory(32 * n * len(self._waves), "the eigenvectors", "pass top=...")
        phases = 2 * np.pi / n * (np.outer(self._places, np.abs(self._waves)) % n)
        return np.cos(phases - np.pi / 2 * (self._waves < 0)) * self._wave_norms()

    def _wave_norms(self) -> np.ndarray:
        assert self._waves is not None
        n = len(self.weights)
        return np.sqrt(np.where(2 * self._waves % n == 0, 1, 2) / n)

    @functools.cached_property
    def degrees(self) -> np.ndarray:
        """The degree that holds the most of each eigenvector.

        It is −1 off a sphere, and for a vector that lies mostly beyond the degrees that the
        sample, or 2500 harmonics, can span.
        """
        if self._waves is not None:
            return np.abs(self._waves)
        if self._points is None:
            return np.full(len(self.estimates), -1)
        return _label(self._points, self.weights, self.eigenvectors)

    @property
    def null(self) -> np.ndarray:
        """Which eigenvectors belong to a degree that the kernel lacks by its structure.

        Their eigenvalues need not be zero: on a finite sample, high degrees alias into them.
        """
        if all(self._powers):
            return np.zeros(len(self.estimates), bool)
        return (self.degrees >= 0) & self._powers.null(self.degrees)

    def alignment(self, y: Any) -> np.ndarray:
        """The target's mean square along each eigenvector. Over all pairs it sums to mean(y²)."""
        scaled = np.sqrt(self.weights) * arguments.vector("y", y, len(self.weights))
        if self._waves is None or self._places is None:
            return (scaled @ self.eigenvectors) ** 2
        amplitudes = fft.rfft(scaled[np.argsort(self._places)])[np.abs(self._waves)]
        return (
            np.where(self._waves < 0, amplitudes.imag, amplitudes.real) * self._wave_norms()
        ) ** 2

    _power = alignment

    @property
    def _complete(self) -> bool:
        return len(self.estimates) == len(self.weights)

    def _require_known(self, used: np.ndarray, purpose: str) -> None:
        if np.isnan(self.log_eigenvalues[used]).any():
            raise ValueError(f"{purpose} needs a positive definite kernel, and {self.name} is not")

    def _null_among(self, modes: np.ndarray) -> str:
        null = np.unique(self.degrees[modes & self.null])
        return listed(null) if null.size else f"{modes.sum()} of the Gram matrix's eigenvectors"

    def table(self) -> Table:
        """A row per eigenpair."""
        rows = list(zip(itertools.count(1), self.eigenvalues, self.residuals))
        title = f"{self.name} on {len(self.weights):,} points ({self.method})"
        return Table(title, ("rank", "eigenvalue", "residual"), rows)


def _label(x: np.ndarray, weights: np.ndarray, vectors: np.ndarray) -> np.ndarray:
    """Splits each vector among what the degrees, in turn, add to the span of those before."""
    sphere, root = Sphere(x.shape[1] - 1), np.sqrt(weights)[:, None]
    span, shares = np.empty((len(x), 0)), []
    for degree in itertools.count():
        if span.shape[1] >= len(x) or sphere._dimension(degree) > min(MAX_HARMONICS, 4 * len(x)):
            break
        new = root * sphere.basis(degree, x)
        for _ in range(2):
            new = new - span @ (span.T @ new)
        directions, sizes, _ = np.linalg.svd(new, full_matrices=False)
        directions = directions[:, sizes > 1e-9]
        span = np.hstack([span, directions])
        shares.append(((directions.T @ vectors) ** 2).sum(axis=0))
    labels = np.argmax([*shares, 1 - np.sum(shares, axis=0)], axis=0)
    return np.where(labels == len(shares), -1, labels)
