"""The split of sampled values on a sphere by degree."""

import itertools
from dataclasses import dataclass
from typing import Any

import numpy as np

from ntkspec import arguments
from ntkspec.domains import gegenbauer
from ntkspec.domains.points import cosines, require_points
from ntkspec.domains.sphere import Sphere
from ntkspec.tables import Table, Tabular

METHODS = ("auto", "quadrature", "least_squares", "estimate")
MAX_BASIS = 2500


@dataclass(frozen=True, eq=False, repr=False)
class Decomposition(Tabular):
    """A function on a sphere, split by degree.

    Attributes:
        degrees: 0, …, `max_degree`.
        power: The function's mean square in each degree. Off a grid it is an unbiased estimate,
            which can fall below zero where the true power is within its error of zero.
        errors: Standard errors of `power`. On a grid they are zero, which holds if the function
            has no degrees high enough to alias.
        components: Each degree's part at the points, of shape (degrees, points).
        method: "quadrature", "least_squares" or "estimate".
    """

    degrees: np.ndarray
    power: np.ndarray
    errors: np.ndarray
    components: np.ndarray
    method: str

    def table(self) -> Table:
        """Power by degree."""
        rows = list(zip(self.degrees, self.power, self.errors, strict=True))
        return Table(f"Power by degree ({self.method})", ("degree", "power", "error"), rows)


def decompose(
    domain: Sphere, x: Any, y: Any, max_degree: int, *, weights: Any = None, method: str = "auto"
) -> Decomposition:
    """Splits the values `y` at the points `x` into spherical harmonics, degree by degree.

    Args:
        domain: The sphere.
        x: Unit vectors, (points, d + 1).
        y: The values there.
        max_degree: The highest degree.
        weights: Quadrature weights, as `Sphere.grid` returns them.
        method: "quadrature" is exact on a grid. "least_squares" fits every harmonic up to
            `max_degree`, on any points. "estimate" averages y_i y_j N_k P_k(x_i·x_j) over pairs:
            it needs uniform points but no basis, and so serves in high dimension. "auto" takes
            the first of these that applies.

    Example:
        >>> sphere = ns.Sphere(2)
        >>> x, weights = sphere.grid(128)
        >>> y = 3 * sphere.harmonic(2, x)
        >>> ns.decompose(sphere, x, y, max_degree=3, weights=weights).power.round(9)
        array([0., 0., 9., 0.])
    """
    if not isinstance(domain, Sphere):
        raise TypeError(f"domain={domain!r} must be a Sphere(d)")
    x = domain._points(x)
    n, degrees = len(x), domain.degrees(max_degree)
    y, w = arguments.vector("y", y, n), arguments.sample_weights(weights, n)
    method = arguments.choice("method", method, METHODS)
    top = arguments.integer("max_degree", max_degree, 0, arguments.MAX_NUMERICAL_DEGREE)
    size = domain._dimension(top)
    if method == "auto" and domain.d > 2 and weights is None and size > min(n / 2, MAX_BASIS):
        method = "estimate"
    if method == "estimate":
        if np.ptp(w) > 0:
            raise ValueError("method='estimate' takes uniform random points, without weights")
        require_points(n, 4, top, domain)
        return _estimate(domain, x, y, degrees)

    require_points(n, size, top, domain)
    arguments.require_memory(32 * n * size + 32 * size**2, f"max_degree={top}", "lower it")
    bases = [domain.basis(k, x) for k in degrees]
    basis = np.hstack(bases)
    overlaps = basis.T @ (w[:, None] * basis)
    # float32 coordinates leave a grid's harmonics orthonormal only to about this much.
    on_grid = np.abs(overlaps - np.eye(len(overlaps))).max() < 1e-6 * (top + 1)
    if method == "quadrature" and not on_grid:
        needed = 2 * (top + 1) ** min(domain.d, 50)
        raise ValueError(
            f"these points and weights do not integrate degree {top} exactly: use the weights of "
            f"a grid of at least {needed:,} points, or method='least_squares'"
        )
    if np.linalg.cond(overlaps) > 1e10:
        raise ValueError(
            f"these {n} points cover {domain} too unevenly to resolve degree {top}: it needs "
            f"about {4 * size:,.0f} uniform points; or lower max_degree"
        )
    influence = np.linalg.solve(overlaps, basis.T * w)
    coefficients = influence @ y
    exact = on_grid and method != "least_squares"
    # The sandwich covariance, with each residual enlarged by its point's leverage.
    leverage = np.einsum("ij,ji->i", basis, influence)
    misfit = 0.0 if exact else (y - basis @ coefficients) / np.sqrt(np.maximum(1 - leverage, 1e-12))
    cuts = np.cumsum([b.shape[1] for b in bases])[:-1]
    power, errors, components = [], [], []
    for b, c, root in zip(
        bases, np.split(coefficients, cuts), np.split(influence * misfit, cuts), strict=True
    ):
        covariance = root @ root.T
        power.append(c @ c - np.trace(covariance))
        errors.append(np.sqrt(4 * np.sum((c @ root) ** 2) + 2 * np.sum(covariance**2)))
        components.append(b @ c)
    name = "quadrature" if exact else "least_squares"
    return Decomposition(degrees, np.array(power), np.array(errors), np.array(components), name)


def _estimate(domain: Sphere, x: np.ndarray, y: np.ndarray, degrees: np.ndarray) -> Decomposition:
    """The U-statistic for each degree's power, with its jackknife error."""
    n = len(x)
    log_sizes = domain.log_multiplicities(degrees)
    if log_sizes[-1] > 300:
        raise ValueError(f"max_degree={degrees[-1]} has too many harmonics on {domain}: lower it")
    components = np.empty((len(degrees), n))
    step = max(1, 2**22 // n)
    for start in range(0, n, step):
        rows = slice(start, start + step)
        polynomials = gegenbauer.polynomials(domain.d, cosines(x[rows], x))
        for k, p in enumerate(itertools.islice(polynomials, len(degrees))):
            components[k, rows] = np.exp(log_sizes[k]) * (p @ y - y[rows]) / (n - 1)
    shares = components * y
    errors = 2 * np.sqrt(n - 1) / (n - 2) * shares.std(axis=1)
    return Decomposition(degrees, shares.mean(axis=1), errors, components, "estimate")
