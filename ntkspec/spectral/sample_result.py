"""The eigenpairs of a Gram matrix, and which degrees they belong to."""

import functools
import itertools
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from ntkspec.backend.precision import EPS
from ntkspec.boundary import arguments
from ntkspec.boundary.feedback import rescaling
from ntkspec.boundary.layout import Layout, Name, by_row, columns
from ntkspec.boundary.tables import Table, Tabular
from ntkspec.kernels.formula import Powers
from ntkspec.spectral.vectors import Eigenvectors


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
