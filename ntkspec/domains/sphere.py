"""The unit sphere."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike
from scipy import special

from ntkspec.boundary import arguments, memory
from ntkspec.domains import gegenbauer
from ntkspec.domains.points import require_points, unit_rows

MAX_DIMENSION = 10**6
MAX_DEFAULT_POINTS = 8192
MAX_DEFAULT_GRID = 2**15


@dataclass(frozen=True)
class Sphere:
    """S^d, the unit vectors of R^(d+1), under the uniform probability measure.

    Args:
        d: The dimension, from 1 (the circle) to 10^6.

    Example:
        >>> x, weights = ns.Sphere(2).grid(200)
        >>> round(float(weights @ ns.Sphere(2).harmonic(3, x) ** 2), 12)
        1.0
    """

    d: int

    def __post_init__(self) -> None:
        object.__setattr__(self, "d", arguments.integer("d", self.d, 1, MAX_DIMENSION))

    def __repr__(self) -> str:
        return f"Sphere({self.d})"

    def degrees(self, max_degree: int) -> np.ndarray:
        """The degrees of a spectrum up to `max_degree`.

        Returns:
            0, 1, …, of shape (max_degree + 1,).
        """
        return np.arange(arguments.integer("max_degree", max_degree, 0, arguments.MAX_DEGREE) + 1)

    def log_multiplicities(self, degrees: ArrayLike) -> np.ndarray:
        """log N_k, where N_k counts the independent harmonics of degree k.

        Returns:
            An array of the shape of `degrees`.
        """
        k = np.maximum(np.asarray(degrees, float), 1)
        low, high = np.minimum(k, self.d - 1), np.maximum(k, self.d - 1)
        log_binomial = gegenbauer.log_gamma_ratio(high + 1, low) - special.gammaln(low + 1)
        logs = np.log((2 * k + self.d - 1) / (k + self.d - 1)) + log_binomial
        return np.where(np.asarray(degrees) == 0, 0.0, logs)

    def count_harmonics(self, max_degree: int) -> float:
        """The number of independent harmonics up to a degree: N_k of the next sphere.

        :meta private:
        """
        log = special.logsumexp(self.log_multiplicities(np.arange(max_degree + 1)))
        return round(math.exp(log)) if log < 700 else math.inf

    def checked(self, x: ArrayLike, name: str = "x") -> np.ndarray:
        """The user's points as unit rows of this sphere.

        :meta private:
        """
        rows = unit_rows(x, name)
        if rows.shape[1] != self.d + 1:
            raise ValueError(
                f"the rows of {name} have {rows.shape[1]} coordinates, so they lie on "
                f"Sphere({rows.shape[1] - 1}); {self} needs {self.d + 1}"
            )
        return rows

    def sample(self, n: int, seed: int = 0) -> np.ndarray:
        """`n` independent uniform points, as rows.

        Returns:
            An array of shape (n, d + 1).
        """
        n = arguments.integer("n", n, 1)
        memory.require(16 * n * (self.d + 1), f"n={n}", "draw fewer points")
        rng = np.random.default_rng(arguments.integer("seed", seed))
        x = rng.standard_normal((n, self.d + 1))
        return x / np.linalg.norm(x, axis=1, keepdims=True)

    def grid(self, n: int) -> tuple[np.ndarray, np.ndarray]:
        """Points and weights of a quadrature grid.

        The circle gets `n` equally spaced points. S^d gets r Gauss rings, each a grid on S^(d−1),
        for the least r with 2r^d ≥ `n`. They integrate polynomials below degree 2r exactly.

        Returns:
            The points, (m, d + 1), and their weights, (m,), which sum to 1. m is at least `n`.
        """
        n = arguments.integer("n", n, 1)
        rings = math.ceil((n / 2) ** (1 / self.d) - 1e-9)
        size = n if self.d == 1 else 2.0 * rings ** min(self.d, 100)
        memory.require(32 * size * self.d, f"this grid on {self}", "use sample(n)")
        around = n if self.d == 1 else 2 * rings
        angles = 2 * np.pi * np.arange(around) / around
        x, weights = np.stack([np.cos(angles), np.sin(angles)], axis=1), np.full(around, 1 / around)
        for d in range(2, self.d + 1):
            heights, shares = gegenbauer.cosine_rule(d, rings)
            rest = np.kron(np.sqrt(1 - heights**2)[:, None], x)
            x = np.column_stack([np.repeat(heights, len(x)), rest])
            weights = np.kron(shares, weights)
        return x, weights

    def design(self, degrees: np.ndarray, n: int | None, seed: int) -> tuple[np.ndarray, ...]:
        """Weighted points on which these degrees can be told apart.

        :meta private:
        """
        top = int(degrees.max())
        if self.d <= 2:
            needed = 2 * top + 1 if self.d == 1 else 2 * (top + 1) ** 2
            ample = max(1024, 32 * top) if self.d == 1 else 2 * max(16, 4 * top) ** 2
            n = n or min(ample, MAX_DEFAULT_GRID)
            require_points(n, needed, top, self)
            return self.grid(n)
        dimension = self.count_harmonics(top)
        n = n or int(np.clip(32 * dimension, 1024, MAX_DEFAULT_POINTS))
        require_points(n, dimension, top, self)
        return self.sample(n, seed), np.full(n, 1 / n)

    def harmonic(self, degree: int, x: ArrayLike, pole: ArrayLike | None = None) -> np.ndarray:
        """The zonal harmonic √N_k P_k(x·pole), whose mean square is 1.

        The pole is the first axis by default, which on the circle gives √2 cos kθ.

        Returns:
            Its values, of shape (points,).
        """
        degree = arguments.integer("degree", degree, 0, arguments.MAX_NUMERICAL_DEGREE)
        rows = self.checked(x)
        t = rows[:, 0] if pole is None else rows @ self.checked(np.atleast_2d(pole), "pole")[0]
        log_scale = float(self.log_multiplicities(degree)) / 2
        if log_scale > 690:
            raise ValueError(f"degree={degree} is too high for {self}: its harmonics overflow")
        return math.exp(log_scale) * gegenbauer.polynomial(degree, self.d, t)

    def basis(self, degree: int, x: ArrayLike) -> np.ndarray:
        """An orthonormal basis of the harmonics of one degree.

        Returns:
            Its values, of shape (points, N_k).
        """
        degree = arguments.integer("degree", degree, 0, arguments.MAX_NUMERICAL_DEGREE)
        rows = self.checked(x)
        if degree == 0:
            return np.ones((len(rows), 1))
        if self.d <= 2:
            azimuth = np.arctan2(rows[:, -1], rows[:, -2])[:, None]
            if self.d == 1:
                return np.sqrt(2) * np.hstack([np.cos(degree * azimuth), np.sin(degree * azimuth)])
            polar = np.arctan2(np.hypot(rows[:, 1], rows[:, 2]), rows[:, 0])[:, None]
            y = np.sqrt(8 * np.pi) * special.sph_harm_y(degree, range(degree + 1), polar, azimuth)
            return np.hstack([y[:, :1].real / np.sqrt(2), y[:, 1:].real, y[:, 1:].imag])
        size = round(math.exp(min(float(self.log_multiplicities(degree)), 100)))
        memory.require(
            64.0 * size * (2 * size + len(rows)), f"a basis of degree {degree}", "lower the degree"
        )
        # Zonal harmonics about enough poles span the degree, and P_k gives their inner products.
        poles = self.sample(2 * size, seed=degree)
        values, vectors = np.linalg.eigh(gegenbauer.polynomial(degree, self.d, poles @ poles.T))
        whiten = vectors[:, size:] * np.sqrt(size / values[size:])
        return gegenbauer.polynomial(degree, self.d, rows @ poles.T) @ whiten


def require_sphere(domain: object, hint: str = "") -> None:
    """Refuses any other domain. `hint` ends the message."""
    if not isinstance(domain, Sphere):
        raise TypeError(f"domain={domain!r} must be a Sphere(d){hint}")
