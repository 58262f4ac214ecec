"""`Products`: a kernel's products with vectors, at the training points and at held-out ones."""

import abc
import itertools
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from ntkspec.backend import hardware, placement
from ntkspec.backend.precision import float64
from ntkspec.boundary.feedback import SpectrumWarning, warn
from ntkspec.kernels.gram import Cross, Gram, cut

# Entries are kept for the next product up to this size, and are otherwise computed again.
MOST_BYTES_KEPT = 2**31


class Products(abc.ABC):
    """The operators K and K∗, whose columns are the training points.

    Attributes:
        name: What tables and messages call the kernel.
        points: The number of training points.
        held_out: The number of held-out ones.
        output_shape: That of one point's output. A kernel with () serves any number of outputs.
        rounding: The relative precision of a product.
    """

    name: str
    points: int
    held_out: int
    output_shape: tuple[int, ...]
    rounding: float

    @abc.abstractmethod
    def times(self, values: np.ndarray, held_out: bool) -> tuple[np.ndarray, np.ndarray | None]:
        """K · values, and K∗ · values if asked. All three have the shape (points, outputs)."""

    def entry_error(self, weights: np.ndarray) -> float:
        """As for a `Gram`."""
        return 0.0


class GramProducts(Products):
    """From a `Gram`, whose matrices are kept if they are small enough, with rows over a `mesh`."""

    def __init__(self, gram: Gram, cross: Cross | None, mesh: Mesh | None) -> None:
        self.gram, self.cross, self.mesh = gram, cross, mesh
        self.name, self.points, self.output_shape = gram.name, gram.points, gram.output_shape
        self.held_out = 0 if cross is None else cross.points
        self._kept: np.ndarray | jax.Array | None = None
        size = 8 * gram.size * (self.points + self.held_out) * gram.outputs
        is_kept = size <= min(MOST_BYTES_KEPT, (hardware.free_memory() or np.inf) / 2)
        if mesh is not None:
            with hardware.on_one_of(list(mesh.devices.flat)):
                has_float64 = hardware.current().has_float64
            if not (is_kept and has_float64):
                why = "they have no float64" if is_kept else "its matrix is too large to keep"
                warn(f"devices is not used for {self.name}, since {why}", SpectrumWarning)
                self.mesh = None
        if is_kept:
            self._kept = self._placed(self._both_matrices())
        else:
            gram.block(slice(0, 1), slice(0, 1))  # A function shows its precision once called.
        self.rounding = gram.rounding

    def entry_error(self, weights: np.ndarray) -> float:
        return self.gram.entry_error(weights)

    def _cross_blocks(self) -> Iterator[tuple[slice, slice, np.ndarray]]:
        """Yields (rows, columns, block), indexed by the matrix's rows and columns."""
        if self.cross is None:
            return
        c, side = self.gram.outputs, self.cross.side
        for a, b in itertools.product(cut(self.held_out, side), cut(self.points, side)):
            rows, columns = (slice(c * part.start, c * part.stop) for part in (a, b))
            yield rows, columns, np.asarray(self.cross.block(a, b), float)

    def _both_matrices(self) -> np.ndarray:
        """K above K∗, and then rows of zeros until the devices can share them equally."""
        size, parts = self.gram.size, 1 if self.mesh is None else self.mesh.size
        rows = size + self.held_out * self.gram.outputs
        both = np.zeros((rows + -rows % parts, size))
        self.gram.matrix(out=both[:size])
        for own, columns, block in self._cross_blocks():
            both[size:][own, columns] = block
        return both

    def _placed(self, matrix: np.ndarray) -> np.ndarray | jax.Array:
        with float64():
            if self.mesh is not None:
                return placement.place(matrix, self.mesh, 0)
            return jnp.asarray(matrix) if hardware.current().holds_matrices else matrix

    def times(self, values: np.ndarray, held_out: bool) -> tuple[np.ndarray, np.ndarray | None]:
        size, more = self.gram.size, self.held_out * self.gram.outputs
        vectors = values.reshape(size, -1)
        if self._kept is None:
            own, others = self.gram.times(vectors), np.zeros((more, vectors.shape[1]))
            for rows, columns, block in self._cross_blocks() if held_out else ():
                others[rows] += block @ vectors[columns]
        else:
            with float64():
                own, others, _ = np.split(
                    placement.gather(self._kept @ vectors), [size, size + more]
                )
        return own.reshape(values.shape), others.reshape(-1, values.shape[1]) if held_out else None
