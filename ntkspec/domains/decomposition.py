"""The split of sampled values on a sphere by degree."""

import itertools
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from ntkspec.boundary import arguments, memory
from ntkspec.boundary.feedback import SpectrumWarning, warn
from ntkspec.boundary.layout import Layout, columns
from ntkspec.boundary.tables import Table, Tabular
from ntkspec.domains import gegenbauer
from ntkspec.domains.points import are_uneven, cosines, require_points
from ntkspec.domains.sphere import Sphere, require_sphere

METHODS = ("auto", "quadrature", "least_squares", "estimate")
MAX_BASIS = 2500
UNEVEN_SCORE = 8.0  # standard errors, which uniform points all but never reach
# A fit that leaves less than this share of the mean square is exact, to float32's rounding.
EXACT_FIT = 1e-10
UNEVEN = "the points are not uniform on {}, and so do not show the powers of y there"
USE_SAMPLE = "for its parts along the data's own modes, use sample_spectrum(kernel, x).alignment(y)"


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
        rows = list(zip(self.degrees, self.power, self.errors, strict=True))
        return Table(f"Power by degree ({self.method})", ("degree", "power", "error"), rows)


def decompose(
    domain: Sphere,
    x: ArrayLike,
    y: ArrayLike,
    max_degree: int,
    *,
    weights: ArrayLike | None = None,
    method: str = "auto",
) -> Decomposition:
    """Splits the values `y` at the points `x` into spherical harmonics, degree by degree.

    Args:
        domain: The sphere.
        x: Unit vectors, (points, d + 1).
        y: The values there. The power of complex ones is that of both their parts.
        max_degree: The highest degree.
        weights: Quadrature weights, as `Sphere.grid` returns them.
        method: "quadrature" is exact on a grid. "least_squares" fits every harmonic up to
            `max_degree`, on any points. "estimate" averages y_i y_j N_k P_k(x_i·x_j) over pairs:
            it needs uniform points but no basis, and so serves in high dimension. "auto" takes
            the first of these that applies.

    Returns:
        The `Decomposition`, with `power` of shape (max_degree + 1,), and `components` of shape
        (max_degree + 1, points).

    Raises:
        ValueError: If the method needs uniform points, and these are plainly not.

    Warns:
        SpectrumWarning: If the points are not uniform and y has higher degrees, which then leak
            into a least-squares fit.

    Example:
        >>> sphere = ns.Sphere(2)
        >>> x, weights = sphere.grid(128)
        >>> y = 3 * sphere.harmonic(2, x)
        >>> ns.decompose(sphere, x, y, max_degree=3, weights=weights).power.round(9)
        array([0., 0., 9., 0.])
    """
    require_sphere(domain)
    x = domain.checked(x)
    n, degrees = len(x), domain.degrees(max_degree)
    parts = columns(y, [Layout(n)]).T
    if len(parts) == 2:
        re, im = (
            decompose(domain, x, part, max_degree, weights=weights, method=method) for part in parts
        )
        errors, components = np.hypot(re.errors, im.errors), re.components + 1j * im.components
        return Decomposition(degrees, re.power + im.power, errors, components, re.method)
    y, w = parts[0], arguments.sample_weights(weights, n)
    method = arguments.choice("method", method, METHODS)
    top = arguments.integer("max_degree", max_degree, 0, arguments.MAX_NUMERICAL_DEGREE)
    size = domain.count_harmonics(top)
    if method == "auto" and domain.d > 2 and weights is None and size > min(n / 2, MAX_BASIS):
        method = "estimate"
    if method == "estimate":
        if np.ptp(w) > 0:
            raise ValueError("method='estimate' takes uniform random points, without weights")
        require_points(n, 4, top, domain)
        return _estimate(domain, x, y, degrees)

    require_points(n, size, top, domain)
    memory.require(32 * n * size + 32 * size**2, f"max_degree={top}", "lower it")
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
    if not exact and w @ (y - basis @ coefficients) ** 2 > EXACT_FIT * (w @ y**2):
        _check_leakage(domain, overlaps[0, 1:], w, sum(power), w @ y**2)
    name = "quadrature" if exact else "least_squares"
    return Decomposition(degrees, np.array(power), np.array(errors), np.array(components), name)


def _check_leakage(
    domain: Sphere, means: np.ndarray, w: np.ndarray, fitted: float, mean_square: float
) -> None:
    """Objects to a fit on points where the harmonics' `means` are too far from zero for chance."""
    if not are_uneven(means, w):
        return
    if fitted > 2 * mean_square:
        raise ValueError(
            f"{UNEVEN.format(domain)}: the fitted ones sum to {fitted:.3g}, where its mean square "
            f"is {mean_square:.3g}; {USE_SAMPLE}"
        )
    warn(
        f"{UNEVEN.format(domain)}: its higher degrees leak into the fit by more than `errors` "
        f"says. Pass weights that even the points out; or, {USE_SAMPLE}",
        SpectrumWarning,
    )


def _estimate(domain: Sphere, x: np.ndarray, y: np.ndarray, degrees: np.ndarray) -> Decomposition:
    """The U-statistic for each degree's power, with its jackknife error."""
    n, count = len(x), len(degrees)
    # Centred data shows that it is uneven only from degree 2 on.
    log_sizes = domain.log_multiplicities(np.arange(max(count, 3)))
    if log_sizes[-1] > 300:
        raise ValueError(f"max_degree={degrees[-1]} has too many harmonics on {domain}: lower it")
    functions = np.stack([y, np.ones(n)])
    components = np.empty((2, len(log_sizes), n))
    step = max(1, 2**22 // n)
    for start in range(0, n, step):
        rows = slice(start, start + step)
        polynomials = gegenbauer.polynomials(domain.d, cosines(x[rows], x))
        for k, p in enumerate(itertools.islice(polynomials, len(log_sizes))):
            from_others = functions @ p.T - functions[:, rows]
            components[:, k, rows] = np.exp(log_sizes[k]) * from_others / (n - 1)
    shares = components * functions[:, None]
    power, errors = shares.mean(axis=2), 2 * np.sqrt(n - 1) / (n - 2) * shares.std(axis=2)

    # On uniform points a constant has no power above degree 0, but for this much scatter.
    scatter = np.maximum(errors[1], np.sqrt(2 * np.exp(log_sizes) / (n * (n - 1))))
    uneven = np.flatnonzero(power[1, 1:] > UNEVEN_SCORE * scatter[1:]) + 1
    if uneven.size:
        raise ValueError(
            f"{UNEVEN.format(domain)}: a constant would get the power {power[1, uneven[0]]:.3g} "
            f"at degree {uneven[0]}; {USE_SAMPLE}"
        )
    return Decomposition(
        degrees=degrees,
        power=power[0, :count],
        errors=errors[0, :count],
        components=components[0, :count],
        method="estimate",
    )
