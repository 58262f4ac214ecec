"""How far the rounding within a kernel's entries can move its eigenvalues, from a few points.

A kernel loses most digits between points that are nearly parallel or opposite, where its slope may
be infinite. So those are sought out, and random points stand for the rest.
"""

from dataclasses import dataclass

import numpy as np

from ntkspec.backend.precision import EPS
from ntkspec.domains.points import directions_of

MOST_POINTS = 128
SAME_DIRECTION_WITHIN = 4 * EPS


def _apart(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """The distance between unit vectors, or from the opposite one. It keeps its digits."""
    return np.minimum(*(np.linalg.norm(first - sign * second, axis=-1) for sign in (1, -1)))


def are_aligned(x: np.ndarray) -> np.ndarray:
    """Which pairs of rows are parallel or opposite, to their last bits."""
    directions = directions_of(x)
    return np.array([_apart(row, directions) for row in directions]) <= SAME_DIRECTION_WITHIN


@dataclass(frozen=True, eq=False)
class Probe:
    """Some of a sample's points.

    Attributes:
        indices: Theirs. The first `random` were drawn at random, unless these are all the points.
    """

    indices: np.ndarray
    random: int = 0

    @classmethod
    def of(cls, x: np.ndarray, most: int = MOST_POINTS) -> "Probe":
        """Half at random, and half in the closest pairs."""
        if len(x) <= most:
            return cls(np.arange(len(x)))
        rng, rows = np.random.default_rng(0), x.reshape(len(x), -1)
        directions, axis = directions_of(rows), rng.standard_normal(rows.shape[1])
        # Close points are neighbours along any axis.
        order = np.lexsort((rows @ axis, np.abs(directions @ axis)))
        gaps = _apart(directions[order[1:]], directions[order[:-1]])
        closest = np.argsort(np.where(gaps > SAME_DIRECTION_WITHIN, gaps, np.inf))[: most // 4]
        near = np.union1d(order[closest], order[closest + 1])
        drawn = rng.choice(np.setdiff1d(np.arange(len(x)), near), most - len(near), replace=False)
        return cls(np.append(drawn, near), random=len(drawn))

    def norm(self, errors: np.ndarray, weights: np.ndarray) -> float:
        """That of √w E √w on all the points, from the sizes of E's entries on these."""
        root, unit = np.sqrt(weights[self.indices]), errors.max() or 1.0
        shares = errors / unit
        total = np.linalg.norm(root[:, None] * shares * root)
        if self.random > 1:
            others = shares[: self.random, : self.random][~np.eye(self.random, dtype=bool)]
            total += weights.sum() * np.sqrt(np.mean(others**2))
            total += weights.max() * shares.diagonal().max()
        return float(unit * total)
