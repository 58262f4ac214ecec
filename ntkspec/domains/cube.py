"""The Boolean cube."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from ntkspec.boundary import arguments, memory
from ntkspec.domains.points import require_points, unit_rows

MAX_DIMENSION = 4096
DEFAULT_POINTS = 4096


@dataclass(frozen=True)
class Hypercube:
    """The 2^d points whose coordinates are ±1/√d. Its harmonics are the parities.

    Args:
        d: The number of coordinates, from 2 to 4096.

    Example:
        >>> ns.spectrum(ns.MLP(2).ntk, ns.Hypercube(4), max_degree=4).multiplicities
        array([1., 4., 6., 4., 1.])
    """

    d: int

    def __post_init__(self) -> None:
        object.__setattr__(self, "d", arguments.integer("d", self.d, 2, MAX_DIMENSION))

    def __repr__(self) -> str:
        return f"Hypercube({self.d})"

    def degrees(self, max_degree: int) -> np.ndarray:
        """The degrees of a spectrum up to `max_degree`, which is at most d.

        Returns:
            0, 1, …, of shape (max_degree + 1,).
        """
        return np.arange(arguments.integer("max_degree", max_degree, 0, self.d) + 1)

    def log_multiplicities(self, degrees: ArrayLike) -> np.ndarray:
        """log C(d, k), the number of parities of k coordinates.

        Returns:
            An array of shape (degrees,).
        """
        return np.array([math.log(math.comb(self.d, int(k))) for k in np.ravel(degrees)])

    def sample(self, n: int, seed: int = 0) -> np.ndarray:
        """`n` independent uniform corners, as rows.

        Returns:
            An array of shape (n, d).
        """
        n = arguments.integer("n", n, 1)
        memory.require(16 * n * self.d, f"n={n}", "draw fewer points")
        rng = np.random.default_rng(arguments.integer("seed", seed))
        return rng.choice([-1.0, 1.0], (n, self.d)) / np.sqrt(self.d)

    def grid(self) -> tuple[np.ndarray, np.ndarray]:
        """All the corners, and their equal weights.

        Returns:
            The points, (2^d, d), and the weights, (2^d,).
        """
        size = 24.0 * self.d * 2.0 ** min(self.d, 99)
        memory.require(size, f"every corner of {self}", "use sample(n)")
        bits = np.arange(2**self.d)[:, None] >> np.arange(self.d) & 1
        return (1 - 2 * bits) / np.sqrt(self.d), np.full(len(bits), 1 / len(bits))

    def design(self, degrees: np.ndarray, n: int | None, seed: int) -> tuple[np.ndarray, ...]:
        """Weighted points on which these degrees can be told apart.

        :meta private:
        """
        n = n or DEFAULT_POINTS
        if 2**self.d <= n:
            return self.grid()
        top = int(degrees.max())
        needed = sum(math.comb(self.d, k) for k in range(top + 1))
        require_points(n, min(needed, 10**300), top, self)
        return self.sample(n, seed), np.full(n, 1 / n)

    def harmonic(self, degree: int, x: ArrayLike) -> np.ndarray:
        """The parity of the first `degree` coordinates, ±1.

        Returns:
            Its values, of shape (points,).
        """
        degree = arguments.integer("degree", degree, 0, self.d)
        rows = unit_rows(x)
        if rows.shape[1] != self.d or not np.allclose(np.abs(rows), self.d**-0.5, rtol=1e-3):
            raise ValueError(f"x is not on {self}: each row needs {self.d} entries ±1/√{self.d}")
        return np.prod(np.sign(rows[:, :degree]), axis=1)
