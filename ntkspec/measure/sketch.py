"""A few numbers that change with some arrays, but not with their last bits."""

import numpy as np
from numpy.typing import ArrayLike

PROJECTIONS = 3


class Sketch:
    """Random projections of each array's direction and of the logarithm of its size.

    Each array adds about 1 to each number, and the result is scaled back to that size.
    """

    def __init__(self, projections: int = PROJECTIONS) -> None:
        self._rng, self._sums, self._count = np.random.default_rng(0), np.zeros(projections), 0

    def add(self, array: ArrayLike) -> "Sketch":
        """Takes in one more array."""
        values = np.ravel(array)
        parts = np.append(values.real, values.imag) if np.iscomplexobj(values) else values
        flat = np.nan_to_num(parts.astype(float))
        size = float(np.linalg.norm(flat)) or 1.0
        for i in range(len(self._sums)):
            self._sums[i] += self._rng.standard_normal(flat.size) @ flat / size
            self._sums[i] += self._rng.normal() * np.log(size)
        self._count += 1
        return self

    def numbers(self) -> list[float]:
        """The sketch."""
        return (self._sums / np.sqrt(self._count)).tolist()

    def five_digits(self) -> str:
        """The fingerprint of format 1, if there is one projection."""
        return f"{self._sums[0]:.4f}"
