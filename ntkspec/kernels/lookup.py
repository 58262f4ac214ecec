"""A kernel of the cosine, read from a table: right to about five digits, and far cheaper."""

import numpy as np

from ntkspec.boundary.layout import Layout
from ntkspec.domains.points import cosines
from ntkspec.kernels.gram import Gram
from ntkspec.kernels.profile import Profile

# They are equal in the angle, in which a kernel with square-root ends is smooth.
INTERVALS = 2**16
TILE = 512  # A tile's several arrays then stay in the processor's cache.


class LookupGram(Gram):
    """Each entry is the kernel at the nearest angle of a grid."""

    def __init__(self, profile: Profile, x: np.ndarray) -> None:
        super().__init__(profile.name, [Layout(len(x))])
        self.side, self._x = TILE, x
        self._table = profile.values(np.cos(np.linspace(0, np.pi, INTERVALS + 1)))

    def block(self, rows: slice, columns: slice) -> np.ndarray:
        angles = np.arccos(cosines(self._x[rows], self._x[columns]))
        return self._table.take((angles * (INTERVALS / np.pi) + 0.5).astype(np.intp))
