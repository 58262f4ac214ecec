"""Gegenbauer polynomials scaled to P_k(1) = 1, their weight, and Gauss rules for it."""

import functools
import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.polynomial import legendre
from scipy import linalg, special

PANEL_NODES = 32


def log_gamma_ratio(a: float | np.ndarray, b: float | np.ndarray) -> np.ndarray:
    """log Γ(a + b) − log Γ(a), without the cancellation that a large `a` brings."""

    def stirling(z: np.ndarray) -> np.ndarray:
        w = z**-2.0
        return (1 / 12 - w * (1 / 360 - w * (1 / 1260 - w * (1 / 1680 - w / 1188)))) / z

    a = np.asarray(a, float)
    z = np.maximum(a, 20)
    large = (z - 0.5) * np.log1p(b / z) + b * (np.log(z + b) - 1) + stirling(z + b) - stirling(z)
    return np.where(a < 20, special.gammaln(a + b) - special.gammaln(a), large)


def next_polynomial(k: Any, d: Any, t: Any, current: Any, previous: Any) -> Any:
    """P_{k+1} from P_k and P_{k−1}, for k ≥ 1, in any arithmetic."""
    product = t * current
    return product + (product - previous) * (k / (k + d - 1))


def polynomials(d: int, t: np.ndarray) -> Iterator[np.ndarray]:
    """Yields P_0(t), P_1(t), … on S^d. They are Chebyshev's on the circle."""
    previous, current = np.ones_like(t), t
    yield previous
    for k in itertools.count(1):
        yield current
        previous, current = current, next_polynomial(k, d, t, current, previous)


def polynomial(degree: int, d: int, t: np.ndarray) -> np.ndarray:
    """Gegenbauer's polynomial of that degree for S^d, with P(1) = 1, in the shape of `t`."""
    return next(itertools.islice(polynomials(d, t), degree, None))


def angle_density(d: int, angles: np.ndarray) -> np.ndarray:
    """The density on [0, π] of the angle between two uniform points of S^d."""
    scale = np.exp(log_gamma_ratio(d / 2, 0.5)) / np.sqrt(np.pi)
    return scale * np.sin(angles) ** (d - 1)


def panel_edges(d: int, max_degree: int, at_least: int = 8) -> np.ndarray:
    """Equal panels of [0, π], on each of which P_k times the density is a polynomial of degree
    `PANEL_NODES`, to rounding. That leaves as many degrees of the Gauss rule to the kernel."""
    frequency = np.sqrt(max_degree * (max_degree + d)) + 8 * np.sqrt(d)
    return np.linspace(0, np.pi, max(at_least, int(frequency * np.pi / 16) + 1) + 1)


@functools.cache
def legendre_rule() -> tuple[np.ndarray, np.ndarray]:
    """The Gauss–Legendre rule on [−1, 1] that each panel uses."""
    return legendre.leggauss(PANEL_NODES)


def panel_probes() -> np.ndarray:
    """Where on [−1, 1] `panel_misfits` needs a function's values: the nodes, then the ends."""
    return np.append(legendre_rule()[0], [-1.0, 1.0])


def panel_misfits(samples: np.ndarray) -> np.ndarray:
    """How far a function is from a polynomial on each panel, from its values on the last axis."""
    return np.abs(samples @ _misfit_rows().T).max(axis=-1)


@functools.cache
def _misfit_rows() -> np.ndarray:
    """Rows that take a panel's values to its last Legendre coefficients, and to the interpolant's
    errors at the ends. The ends reveal a jump that lies outside all the nodes."""
    to_coefficients = np.linalg.inv(legendre.legvander(legendre_rule()[0], PANEL_NODES - 1))
    at_ends = legendre.legvander([-1.0, 1.0], PANEL_NODES - 1) @ to_coefficients
    return np.block([[to_coefficients[-4:], np.zeros((4, 2))], [at_ends, -np.eye(2)]])


def angle_rule(d: int, left: np.ndarray, right: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Angles and probability weights of a composite Gauss rule, a row per panel."""
    nodes, weights = legendre_rule()
    half = (right - left)[:, None] / 2
    angles = left[:, None] + half * (1 + nodes)
    return angles, half * weights * angle_density(d, angles)


@functools.lru_cache(maxsize=8)
def cosine_rule(d: int, size: int) -> tuple[np.ndarray, np.ndarray]:
    """Nodes and probability weights of the Gauss–Gegenbauer rule in t.

    SciPy's `roots_gegenbauer` overflows in high dimension. Here the nodes are the Jacobi matrix's
    eigenvalues, and a weight is 1 / Σ p_k(t)² over the orthonormal polynomials.
    """
    k = np.arange(2, size, dtype=float)
    squares = k * (k + d - 2) / ((2 * k + d - 1) * (2 * k + d - 3))
    links = np.sqrt(np.concatenate([[1 / (d + 1)], squares]))[: size - 1]
    nodes = linalg.eigvalsh_tridiagonal(np.zeros(size), links, lapack_driver="sterf")
    nodes = (nodes - nodes[::-1]) / 2
    previous, current, total = np.zeros(size), np.ones(size), np.ones(size)
    with np.errstate(over="ignore", invalid="ignore"):
        for before, link in itertools.pairwise([0.0, *links]):
            previous, current = current, (nodes * current - before * previous) / link
            total += current**2
    weights = np.where(np.isfinite(total), 1 / total, 0)
    return nodes, weights / weights.sum()
