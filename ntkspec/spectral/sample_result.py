"""The eigenpairs of a Gram matrix, and which degrees they belong to."""

import functools
import itertools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import ArrayLike
from scipy import fft

from ntkspec.backend.precision import EPS
from ntkspec.boundary import arguments, memory
from ntkspec.boundary.feedback import progress_bar, rescaling
from ntkspec.boundary.layout import Layout, Name, by_row, columns
from ntkspec.boundary.tables import Table, Tabular
from ntkspec.domains import Sphere, gegenbauer
from ntkspec.kernels.formula import Powers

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


def solver_rounding(size: int, values: np.ndarray) -> float:
    """What float64 leaves uncertain in each eigenvalue of a matrix with `size` rows."""
    return float((16 + np.sqrt(size)) * EPS * np.abs(values).max())


@dataclass(frozen=True, eq=False)
class Origin:
    """What a spectrum keeps of its `Gram`, whose attributes these are."""

    layouts: list[Layout]
    max_rank: int
    directions: np.ndarray | None
    powers: Powers
    weights_sum: float  # what the user's weights were divided by


@dataclass(frozen=True, eq=False, repr=False)
class SampleSpectrum(Tabular):
    """Eigenpairs of `gram / n`, largest first.

    With weights w the matrix is √w K √w, and a target y stands for the vector √w y.

    Attributes:
        name: The kernel's name.
        method: "dense", "fft" or "lobpcg".
        estimates: The solver's raw eigenvalues.
        residuals: A bound on each eigenvalue's error: ‖Av − λv‖, or for "dense" and "fft" the size
            of their rounding, plus what the matrix's entries may be off by.
        weights: The points' weights, which sum to 1; for terms, those of each in turn, in the
            loss's own units.
    """

    name: str
    method: str
    estimates: np.ndarray
    residuals: np.ndarray
    weights: np.ndarray
    vectors: Eigenvectors
    origin: Origin

    @property
    def size(self) -> int:
        """The Gram matrix's rows, and so its eigenpairs, whether or not all were computed.

        :meta private:
        """
        return sum(layout.size for layout in self.origin.layouts)

    def require_no_terms(self, what: str) -> None:
        """Refuses `what` for the spectrum of terms, whose points are not one sample.

        :meta private:
        """
        if self.origin.layouts[0].term is not None:
            raise ValueError(f"{what} needs the spectrum of one sample, and not of terms")

    @property
    def resolved(self) -> np.ndarray:
        """Which eigenvalues stand clear of their residuals."""
        return np.abs(self.estimates) > 2 * self.residuals

    @property
    def _zero(self) -> np.ndarray:
        lost = ~self.resolved
        return lost & self.null if lost.any() else lost

    @property
    def eigenvalues(self) -> np.ndarray:
        """Largest first. One that is not `resolved` is 0 if it is `null`, and raw otherwise."""
        return np.where(self._zero, 0.0, self.estimates)

    @property
    def log_eigenvalues(self) -> np.ndarray:
        """log λ: −inf where λ is null, and NaN where it is negative or too small to resolve."""
        with np.errstate(all="ignore"):
            return np.select([self.resolved, self._zero], [np.log(self.estimates), -np.inf], np.nan)

    @functools.cached_property
    def eigenvectors(self) -> np.ndarray:
        """Orthonormal columns, of shape (points, pairs). With c outputs, a point has c rows."""
        return self.vectors.matrix()

    @functools.cached_property
    def degrees(self) -> np.ndarray:
        """The degree that holds the most of each eigenvector.

        It is −1 off a sphere, and for a vector that lies mostly beyond the degrees that the
        sample, or 2500 harmonics, can span.
        """
        return self.vectors.degrees(self.origin.directions, self.weights)

    @property
    def null(self) -> np.ndarray:
        """Which eigenvectors the kernel lacks by its structure.

        They belong to a null degree; their eigenvalues need not be zero then, since on a finite
        sample high degrees alias into them. Or they lie beyond the rank that duplicate points, zero
        weights or a network's number of parameters allow.
        """
        null = np.arange(len(self.estimates)) >= self.origin.max_rank
        null &= ~self.resolved
        if not all(self.origin.powers):
            null |= (self.degrees >= 0) & self.origin.powers.null(self.degrees)
        return null

    def decay_exponent(self, ranks: ArrayLike) -> float:
        """Minus the slope of log λ against the log of its rank, over `ranks`, which count from 1.

        It needs no degrees, and so serves any inputs. A law k^(−p) by degree on S^d is
        rank^(−p / d). The smallest eigenvalues are the sample's own and not the kernel's, so
        keep the ranks under about a tenth of the points.

        Returns:
            The p of λ ≈ c rank^(−p), as a float.

        Example:
            >>> x = ns.Sphere(1).grid(1000)[0] * [2, 1]  # unevenly spaced, on an ellipse
            >>> s = ns.sample_spectrum(ns.MLP(1, b_std=1).ntk, x)
            >>> round(s.decay_exponent(range(20, 100)), 1)
            2.0
        """
        used = np.unique(arguments.integers("ranks", ranks, 1, len(self.estimates)))
        logs = self.log_eigenvalues[used - 1]
        if not np.isfinite(logs).all():
            raise ValueError(
                f"the eigenvalue of rank {used[~np.isfinite(logs)][0]} is null, negative or too "
                "small to resolve: give decay_exponent lower ranks"
            )
        if len(used) < 2:
            raise ValueError("decay_exponent needs at least two ranks")
        return -float(np.polyfit(np.log(used), logs, 1)[0])

    def alignment(self, y: ArrayLike | Mapping[Name, ArrayLike]) -> np.ndarray:
        """The target's mean square along each eigenvector. Over all pairs it sums to mean(y²).

        With several outputs, that is summed over them, and whole numbers are labels. For terms, `y`
        is a dict of values by name, such as what each has left to learn.

        Returns:
            An array of shape (pairs,).
        """
        return np.sum([self.vectors.project(vector) ** 2 for vector in self.weighted(y)], axis=0)

    def weighted(self, y: ArrayLike | Mapping[Name, ArrayLike]) -> np.ndarray:
        """The vector √w y that a target stands for, as a row; or two, if it is complex.

        :meta private:
        """
        layouts = self.origin.layouts
        return np.sqrt(by_row(self.weights, layouts)) * columns(y, layouts).T

    def table(self) -> Table:
        rows = list(zip(itertools.count(1), self.eigenvalues, self.residuals))
        title = f"{self.name} on {len(self.weights):,} points ({self.method})"
        note = rescaling(self.origin.weights_sum).strip()
        return Table(title, ("rank", "eigenvalue", "residual"), rows, note)
