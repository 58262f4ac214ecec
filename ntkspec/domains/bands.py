"""`Bands`: values at fixed points, split by degree again and again."""

import abc

import numpy as np

from ntkspec.domains.box import Box
from ntkspec.domains.torus import Torus

OFF_GRID_BY = 0.05  # of the spacing, which allows for float32's rounding of the coordinates


class Bands(abc.ABC):
    """A way to split values by degree.

    Attributes:
        top: The highest degree that the points resolve.
    """

    top: int

    @abc.abstractmethod
    def split(self, values: np.ndarray) -> tuple[np.ndarray, float]:
        """The mean square in degrees 0…`top` of (channels, points) values, and the rest of it.

        Both are summed over the channels.
        """


def ring(squared_lengths: np.ndarray, domain: Box | Torus) -> np.ndarray:
    """A frequency's length in cycles, rounded with halves upward."""
    cycles_per_index = 0.5 if isinstance(domain, Box) else 1
    return (np.sqrt(squared_lengths) * cycles_per_index + 0.5).astype(np.intp)
