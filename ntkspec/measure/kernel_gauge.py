"""What a `KernelMonitor` measures of the kernel itself: its alignment, drift and degrees."""

import math
from typing import NamedTuple

import numpy as np

from ntkspec.backend import programs
from ntkspec.backend.precision import float64
from ntkspec.boundary.layout import row_ranges
from ntkspec.linalg import sketch
from ntkspec.steering.equalize import random_signs
from ntkspec.steering.equalizer import Equalizer
from ntkspec.steering.waves import squares_in_waves
from ntkspec.tangents.gram import TangentGram

# The whole matrix is made up to the first number of rows, and up to the second if it is cheap.
ALWAYS_WHOLE, MOST_ROWS_WHOLE = 256, 2048
DIRECTIONS = 24  # random ones, which measure the degrees that a sketch misses


class KernelStatistics(NamedTuple):
    """`eigenvalues` has one for each degree."""

    alignment: float
    drift: float
    eigenvalues: np.ndarray


class KernelGauge:
    """For the rows of a `gram`, their `targets`, and the degrees of a plain `equalizer`.

    Attributes:
        first: What is kept of the kernel that later ones drift from, once one has been read.
    """

    def __init__(self, gram: TangentGram, targets: np.ndarray, equalizer: Equalizer | None) -> None:
        self._layouts, self._seed = gram.layouts, gram.networks[0].variables.seed
        self._targets, self._equalizer = self._centred(targets[:, None]), equalizer
        if np.abs(self._targets).max() <= len(targets) * np.spacing(np.abs(targets).max()):
            self._targets *= 0  # They are constant.
        is_small = gram.size <= ALWAYS_WHOLE and gram.has_rows
        is_cheap = is_small or gram.matrix_cost <= sketch.PROBES
        is_whole = is_cheap and gram.size <= MOST_ROWS_WHOLE
        self._probes = None if is_whole else sketch.probes_for(gram.size, self._centred, self._seed)
        self.first: sketch.Snapshot | None = None
        self._squares = programs.reusable(squares_in_waves)

    def go_on_from(self, first: sketch.Snapshot | None) -> None:
        """Takes over the first kernel of another gauge on these rows, and so its probes."""
        if first is not None:
            self.first, self._probes = (
                first,
                first.probes if isinstance(first, sketch.Sketch) else None,
            )

    def _centred(self, block: np.ndarray) -> np.ndarray:
        """Less the mean over the points, for each term and output."""
        parts = []
        for layout, rows in zip(self._layouts, row_ranges(self._layouts), strict=True):
            by_point = block[rows].reshape(layout.points, -1)
            parts.append((by_point - by_point.mean(axis=0)).reshape(layout.size, -1))
        return np.vstack(parts)

    def read(self, gram: TangentGram) -> KernelStatistics:
        """The first kernel that is read is the one that later ones drift from."""
        now: sketch.Snapshot
        if self._probes is None:
            now = sketch.Whole(gram.matrix())
        else:
            now = sketch.Sketch(self._probes, gram.matmat(self._probes), gram.rounding)
        first = self.first or now
        along = float(np.vdot(self._targets, gram.matmat(self._targets)))
        reading = KernelStatistics(
            alignment=_ratio(along, now.projected_norm(self._centred) * np.sum(self._targets**2)),
            drift=0.0 if now is first else _ratio(now.distance(first), first.distance()),
            eigenvalues=self._eigenvalues(now, gram),
        )
        self.first = first
        return reading

    def _eigenvalues(self, now: sketch.Snapshot, gram: TangentGram) -> np.ndarray:
        if self._equalizer is None:
            return np.zeros(0)

        def changes() -> np.ndarray:
            rng = np.random.default_rng(self._seed)
            return np.column_stack(
                [gram.jvp(random_signs(gram.networks[0].trained, rng)) for _ in range(DIRECTIONS)]
            )

        waves = self._equalizer.waves
        points = len(waves.weights)
        with float64():
            squares = np.array(self._squares(waves, now.root(changes).reshape(points, -1)))
        return waves.by_degree(squares * points / gram.size)[: len(self._equalizer.degrees)]


def _ratio(part: float, whole: float) -> float:
    return float(part / whole) if whole else math.nan
