"""A kernel of the cosine between two sets of points, tile by tile."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ntkspec.backend import hardware
from ntkspec.backend.arrays import Array
from ntkspec.backend.precision import EPS, matrix_library
from ntkspec.boundary import memory
from ntkspec.boundary.feedback import SpectrumWarning, warn
from ntkspec.boundary.layout import Layout
from ntkspec.domains.points import any_rows, cosines, near_unit, unit_rows
from ntkspec.kernels import gram, probe
from ntkspec.kernels.profile import Profile
from ntkspec.linalg.operator import cut

TILE = 1024
FEWEST_ENTRIES_IN_JAX = 2**26  # Fewer would not repay the compiling for each shape of tile.
# A kernel whose entries are less certain than this share of their size draws a warning.
ROUGH_ENTRIES = 1e-6
NOISE_PROBES = 256  # random entries of a Gram matrix, on which its noise is measured

# A table's intervals are equal in the angle, in which a kernel with square-root ends is smooth.
LOOKUP_INTERVALS = 2**16
LOOKUP_TILE = 512  # A tile's several arrays then stay in the processor's cache.


@dataclass(frozen=True, eq=False)
class Pairs:
    """A kernel and two sets of checked rows, which are one object if the matrix is symmetric.

    Attributes:
        profile: The kernel.
        x1: The rows' points.
        x2: The columns' points.
        off_sphere_error: None for unit vectors; for other rows, the entries' largest error.
    """

    profile: Profile
    x1: np.ndarray
    x2: np.ndarray
    off_sphere_error: float | None = None

    @classmethod
    def of(cls, profile: Profile, x1: object, x2: object = None) -> "Pairs":
        """Checks the user's points. Rows that are all near unit length count as unit vectors."""
        given = {"x": x1} if x2 is None else {"x1": x1, "x2": x2}
        check = any_rows if profile.any_rows else unit_rows
        rows = [check(x, name) for name, x in given.items()]
        if rows[0].shape[1] != rows[-1].shape[1]:
            raise ValueError(f"x1 has {rows[0].shape[1]} coordinates and x2 has {rows[1].shape[1]}")
        profile.check_dimension(rows[0].shape[1])
        if profile.any_rows is None:
            return cls(profile, rows[0], rows[-1])
        if all(map(near_unit, rows)):
            rows = [unit_rows(x) for x in rows]
            return cls(profile, rows[0], rows[-1])
        return cls(profile, rows[0], rows[-1], _error_off_sphere(profile, np.vstack(rows)))

    @property
    def on_sphere(self) -> bool:
        """Whether the rows are unit vectors."""
        return self.off_sphere_error is None

    @property
    def is_compiled(self) -> bool:
        """Whether whole blocks are best left to JAX on a CPU too."""
        is_large = len(self.x1) * len(self.x2) >= FEWEST_ENTRIES_IN_JAX
        return is_large and self.on_sphere and bool(self.profile.block_sizes)

    def block(self, rows: slice, columns: slice) -> Array:
        """A part of the matrix. A compiled kernel of the cosine leaves it where it is computed."""
        a, b = self.x1[rows], self.x2[columns]
        if self.on_sphere or self.profile.any_rows is None:
            if not self.profile.block_sizes:
                return self.profile.values(cosines(a, b))
            with matrix_library(self.is_compiled) as xp:
                return self.profile.values(cosines(xp.asarray(a), xp.asarray(b)))
        values = self.profile.any_rows.values(a, b)
        if not np.isfinite(values).all():
            raise ValueError(f"{self.profile} leaves the range of float64: scale the rows down")
        return values

    def rounding_errors(self) -> np.ndarray:
        """For a few points: how far each entry moves if its cosines move by their rounding."""
        profile, x, every = self.profile, self.x1, slice(None)
        jolt = 2 * (4 + np.sqrt(x.shape[1])) * EPS
        if profile.jolted is not None:
            moved = dataclasses.replace(self, profile=profile.jolted(jolt)).block(every, every)
        elif self.on_sphere:
            moved = profile.values(cosines(x, x) * (1 - jolt))
        else:
            return np.zeros((len(x), len(x)))
        errors = np.abs(np.asarray(moved) - np.asarray(self.block(every, every)))
        has_exact_ends = self.on_sphere or (profile.any_rows and profile.any_rows.is_homogeneous)
        return np.where(probe.are_aligned(x), 0, errors) if has_exact_ends else errors

    def matrix(self) -> Array:
        """The whole matrix, with little memory beside it; traced if the kernel is."""
        n, m = len(self.x1), len(self.x2)
        memory.require(
            8 * n * m,
            f"a Gram matrix of {n:,} × {m:,} points",
            "for its leading eigenpairs, use sample_spectrum(kernel, x, top=...)",
        )
        try:
            if self.x1 is self.x2:
                return KernelGram(self).matrix()
            result = np.empty((n, m))
            for rows in cut(n, TILE):
                for columns in cut(m, TILE):
                    result[rows, columns] = self.block(rows, columns)
            return result
        except (jax.errors.TracerArrayConversionError, jax.errors.TracerBoolConversionError):
            if self.on_sphere or self.profile.any_rows is None:
                return self.profile.traced(jnp.asarray(cosines(self.x1, self.x2)), stationary=True)
            return self.profile.any_rows.traced(self.x1, self.x2)


def _error_off_sphere(profile: Profile, x: np.ndarray) -> float:
    assert profile.any_rows is not None
    try:
        error = profile.any_rows.error(x)
    except jax.errors.TracerArrayConversionError:
        return 0.0
    if error:
        longest = x[[np.linalg.norm(x, axis=1).argmax()]]
        share = error / profile.any_rows.values(longest, longest).item()
        if share > ROUGH_ENTRIES:
            warn(
                f"{profile} integrates its activation numerically, and on these rows may be off by "
                f"{share:.0e} of its largest entry: shorter rows, or a smoother activation, help",
                SpectrumWarning,
            )
    return error


class KernelGram(gram.Gram):
    """A `Kernel` on points."""

    def __init__(
        self,
        pairs: Pairs,
        *,
        name: str | None = None,
        features: Callable[[Any, str], np.ndarray] | None = None,
    ) -> None:
        """`features` made the rows, if they are not the user's own points."""
        profile, x = pairs.profile, pairs.x1
        super().__init__(name or profile.name, [Layout(len(x))])
        self.side, self.get, self.is_compiled = TILE, profile.get, pairs.is_compiled
        self.pairs, self.inputs, self._features = pairs, x, features
        if pairs.on_sphere and features is None:
            self.directions, self.profile = x, profile

    def block(self, rows: slice, columns: slice) -> Array:
        return self.pairs.block(rows, columns)

    def approximation(self) -> gram.Gram | None:
        if not self.pairs.on_sphere or hardware.current().holds_matrices:
            return None
        return LookupGram(self.pairs.profile, self.pairs.x1)

    def towards(self, x: object) -> gram.Cross:
        profile, name = self.pairs.profile, "the held-out x"
        rows = (self._features or any_rows)(x, name)
        gram.require_like(rows, self.pairs.x1)
        rows = rows if profile.any_rows else unit_rows(rows, name)
        return gram.Cross(len(rows), Pairs.of(profile, rows, self.pairs.x1).block)

    def entry_error(self, weights: np.ndarray) -> float:
        few = probe.Probe.of(self.pairs.x1)
        x = self.pairs.x1[few.indices]
        rounding = dataclasses.replace(self.pairs, x1=x, x2=x).rounding_errors()
        return few.norm(rounding, weights) + weights.sum() * self._stated_error(
            weights / weights.sum()
        )

    def _stated_error(self, weights: np.ndarray) -> float:
        """What the kernel's own uncertainty can do, under weights that sum to 1."""
        if self.pairs.off_sphere_error is not None:
            return self.pairs.off_sphere_error
        # The norm of the errors off the diagonal is at most their root mean square.
        x, rng = self.pairs.x1, np.random.default_rng(0)
        i, j = rng.choice(len(x), (2, NOISE_PROBES), p=weights)
        t = np.clip((x[i] * x[j]).sum(axis=1), -1, 1)[i != j]
        diagonal, *others = self.pairs.profile.noise(np.append(1.0, t))
        return float(diagonal * weights.max() + np.linalg.norm(others) / np.sqrt(NOISE_PROBES))


class LookupGram(gram.Gram):
    """Each entry is the kernel at the nearest angle of a table: about five digits, far cheaper."""

    def __init__(self, profile: Profile, x: np.ndarray) -> None:
        super().__init__(profile.name, [Layout(len(x))])
        self.side, self._x = LOOKUP_TILE, x
        self._table = profile.values(np.cos(np.linspace(0, np.pi, LOOKUP_INTERVALS + 1)))

    def block(self, rows: slice, columns: slice) -> np.ndarray:
        angles = np.arccos(cosines(self._x[rows], self._x[columns]))
        return self._table.take((angles * (LOOKUP_INTERVALS / np.pi) + 0.5).astype(np.intp))
