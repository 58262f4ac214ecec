"""A `Gram` that is ready for many products, also at held-out points."""

import itertools
from collections.abc import Iterator

import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from ntkspec.backend import hardware, placement
from ntkspec.backend.arrays import Array
from ntkspec.backend.precision import float64
from ntkspec.boundary.feedback import SpectrumWarning, warn
from ntkspec.kernels.gram import Cross, Gram
from ntkspec.linalg.operator import cut

# Entries are kept for the next product up to this size, and are otherwise computed again.
MOST_BYTES_KEPT = 2**31


class KeptGram(Gram):
    """It keeps K above the held-out rows if they are small enough, split over a `mesh`."""

    def __init__(self, gram: Gram, cross: Cross | None, mesh: Mesh | None) -> None:
        super().__init__(gram.name, gram.layouts)
        self.gram, self.cross, self.side = gram, cross, gram.side
        self.is_compiled = gram.is_compiled
        self._held_out = 0 if cross is None else cross.points * gram.layouts[0].outputs
        size = 8 * self.size * (self.size + self._held_out)
        is_kept = size <= min(MOST_BYTES_KEPT, (hardware.free_memory() or np.inf) / 2)
        if mesh is not None and not (is_kept and hardware.current().has_float64):
            why = "they have no float64" if is_kept else "its matrix is too large to keep"
            warn(f"devices is not used for {self.name}, since {why}", SpectrumWarning)
            mesh = None
        self._kept = self._both_matrices(mesh) if is_kept else None
        if not is_kept:
            gram.block(slice(0, 1), slice(0, 1))  # A function shows its precision once called.
        self.rounding = gram.rounding

    def block(self, rows: slice, columns: slice) -> Array:
        return self.gram.block(rows, columns)

    def entry_error(self, weights: np.ndarray) -> float:
        return self.gram.entry_error(weights)

    def _cross_blocks(self) -> Iterator[tuple[slice, slice, np.ndarray]]:
        """Yields (rows, columns, entries) over the held-out rows."""
        if self.cross is not None:
            for rows, columns in itertools.product(cut(self._held_out, self.side), self.parts):
                yield rows, columns, np.asarray(self.cross.block(rows, columns), float)

    def _both_matrices(self, mesh: Mesh | None) -> Array:
        """With rows of zeros beneath, until the devices can share them equally."""
        rows, devices = self.size + self._held_out, 1 if mesh is None else mesh.size
        both = np.zeros((rows + -rows % devices, self.size))
        self.matrix(out=both[: self.size])
        for own, columns, entries in self._cross_blocks():
            both[self.size :][own, columns] = entries
        with float64():
            if mesh is not None:
                return placement.place(both, mesh, 0)
            return jnp.asarray(both) if hardware.current().holds_matrices else both

    def matmat(self, block: np.ndarray) -> np.ndarray:
        return super().matmat(block) if self._kept is None else self.matmat_with_held_out(block)[0]

    def matmat_with_held_out(self, block: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        if self._kept is not None:
            with float64():
                both = placement.gather(self._kept @ block)
            return both[: self.size], both[self.size :][: self._held_out]
        held_out = np.zeros((self._held_out, block.shape[1]))
        for rows, columns, entries in self._cross_blocks():
            held_out[rows] += entries @ block[columns]
        return self.matmat(block), held_out
