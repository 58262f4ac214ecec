"""The flat torus."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from ntkspec.boundary import arguments, memory
from ntkspec.domains.points import require_points

MAX_DIMENSION = 10**6
# A spectrum lists every frequency, and so exists in these dimensions only.
MAX_DEGREE = {1: arguments.MAX_NUMERICAL_DEGREE, 2: 256}


@dataclass(frozen=True)
class Torus:
    """[0, 1)^d with its ends joined. Its harmonics are waves of integer frequency.

    Args:
        d: The number of coordinates. A spectrum needs 1 or 2.

    Example:
        >>> ns.Torus(2).degrees(1)[:3].tolist()
        [[0, 0], [-1, 0], [0, -1]]
    """

    d: int

    def __post_init__(self) -> None:
        object.__setattr__(self, "d", arguments.integer("d", self.d, 1, MAX_DIMENSION))

    def __repr__(self) -> str:
        return f"Torus({self.d})"

    def degrees(self, max_degree: int) -> np.ndarray:
        """0, …, `max_degree`; for d = 2, every vector with entries up to that size, by length.

        Returns:
            Integers, of shape (max_degree + 1,) for d = 1, and ((2 max_degree + 1)², 2) for d = 2.
        """
        if self.d not in MAX_DEGREE:
            raise ValueError(
                f"a spectrum on a torus needs d = 1 or 2, and not {self}: "
                "use sample_spectrum(kernel, x) on points of it"
            )
        top = arguments.integer("max_degree", max_degree, 0, MAX_DEGREE[self.d])
        if self.d == 1:
            return np.arange(top + 1)
        vectors = np.indices((2 * top + 1,) * 2).reshape(2, -1).T - top
        return vectors[np.argsort((vectors**2).sum(axis=1), kind="stable")]

    def log_multiplicities(self, degrees: ArrayLike) -> np.ndarray:
        """For d = 1 a degree stands for both k and −k. For d = 2 each vector stands for itself.

        Returns:
            log N_k, of shape (degrees,).
        """
        if self.d == 1:
            return np.where(np.asarray(degrees) == 0, 0.0, np.log(2))
        return np.zeros(len(np.asarray(degrees)))

    def checked(self, v: ArrayLike, name: str = "x") -> np.ndarray:
        """The user's points as rows of d coordinates.

        :meta private:
        """
        rows = arguments.real_array(name, v)
        if self.d == 1 and rows.ndim < 2:
            rows = rows.reshape(-1, 1)
        if rows.ndim != 2 or rows.shape[1] != self.d or not rows.size:
            raise ValueError(f"{name} has shape {rows.shape}: {self} needs (points, {self.d})")
        return rows

    def checked_frequencies(self, k: ArrayLike, name: str) -> np.ndarray:
        """The user's frequencies as rows of d whole numbers.

        :meta private:
        """
        rows = self.checked(k, name)
        if (rows != np.round(rows)).any():
            raise ValueError(f"{name} must be whole numbers on {self}, so that the waves close")
        return rows.astype(np.int64)

    def sample(self, n: int, seed: int = 0) -> np.ndarray:
        """`n` independent uniform points, as rows.

        Returns:
            An array of shape (n, d).
        """
        n = arguments.integer("n", n, 1)
        memory.require(8 * n * self.d, f"n={n}", "draw fewer points")
        return np.random.default_rng(arguments.integer("seed", seed)).random((n, self.d))

    def grid(self, n: int) -> tuple[np.ndarray, np.ndarray]:
        """Points and equal weights of the smallest regular grid with at least `n` points.

        Returns:
            The points, (m, d), and the weights, (m,).
        """
        n = arguments.integer("n", n, 1)
        side = round(n ** (1 / self.d))
        side += side**self.d < n
        size = min(side**self.d, 10**30)
        memory.require(24 * self.d * size, f"n={n}", "use fewer points")
        v = np.indices((side,) * self.d).reshape(self.d, -1).T / side
        return v, np.full(len(v), 1 / len(v))

    def design(self, degrees: np.ndarray, n: int | None, seed: int) -> tuple[np.ndarray, ...]:
        """Weighted points on which these degrees can be told apart.

        :meta private:
        """
        top = int(np.abs(degrees).max())
        n = n or (max(1024, 32 * top) if self.d == 1 else max(48, 8 * top) ** 2)
        require_points(n, (2 * top + 1) ** self.d, top, self)
        return self.grid(n)

    def harmonic(self, degree: ArrayLike, x: ArrayLike) -> np.ndarray:
        """The wave √2 cos 2πk·v, or 1 for k = 0. Its mean square is 1.

        Returns:
            Its values, of shape (points,).
        """
        (k,) = self.checked_frequencies(np.reshape(degree, (1, -1)), "degree")
        return np.cos(2 * np.pi * (self.checked(x) @ k)) * (np.sqrt(2) if k.any() else 1)
