"""`Gram`: a kernel on points, as an operator. Solvers never ask what it was made from."""

import abc
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from array_api_compat import array_namespace
from jax.sharding import Mesh

from ntkspec.backend import hardware, placement
from ntkspec.backend.arrays import AnyArray, Array, to_device, to_host
from ntkspec.backend.precision import float64, matrix_library
from ntkspec.boundary.feedback import SpectrumWarning, warn
from ntkspec.boundary.layout import Layout, by_row
from ntkspec.kernels.profile import Profile
from ntkspec.linalg.operator import Operator, cut

# A negative eigenvalue above this share of the largest is more than a square-root end's noise.
NEGATIVE_ABOVE = 1e-6

# Entries are kept for the next product up to this size, and are otherwise computed again.
MOST_BYTES_KEPT = 2**31


class Cross(NamedTuple):
    """A kernel between some new points and those of a `Gram`, block by block."""

    points: int
    block: Callable[[slice, slice], Array]


def require_like(new: np.ndarray, known: np.ndarray) -> None:
    """Refuses held-out inputs of another shape."""
    if new.shape[1:] != known.shape[1:] or not new.size:
        raise ValueError(
            f"the held-out x has rows of shape {new.shape[1:]}, and x has {known.shape[1:]}"
        )


class Gram(Operator):
    """A kernel's matrix, of which any block can be computed.

    Attributes:
        name: What tables and messages call it.
        layouts: What its rows stand for: one layout, or one for each term of a loss.
        side: How many rows a block should span.
        inputs: A row per point, such that equal rows make equal rows of the matrix; if known.
        directions: The points as unit vectors, if they lie on a sphere.
        profile: The kernel, if it is a function of those vectors' cosine.
        get: "ntk" or "nngp", if it is known to be one of them.
        must_be_positive: Whether a negative eigenvalue is the user's mistake.
        is_compiled: Whether the blocks come from compiled code as JAX's arrays, on a CPU too.
    """

    side: int
    inputs: np.ndarray | None = None
    directions: np.ndarray | None = None
    profile: Profile | None = None
    get: str | None = None
    must_be_positive: bool = False
    is_compiled: bool = False

    def __init__(self, name: str, layouts: Sequence[Layout]) -> None:
        self.name, self.layouts = name, list(layouts)
        self.points = sum(layout.points for layout in layouts)
        self.size = sum(layout.size for layout in layouts)

    @property
    def parts(self) -> list[slice]:
        """The rows of each block."""
        return cut(self.size, self.side)

    @abc.abstractmethod
    def block(self, rows: slice, columns: slice) -> Array:
        """The entries between two of the `parts`, on the host or on the device."""

    def towards(self, x: object) -> Cross:
        """The kernel between the user's held-out points and these."""
        raise NotImplementedError(f"{self.name} has no held-out points")

    def entry_error(self, weights: np.ndarray) -> float:
        """How far the entries' errors, beyond rounding, can move an eigenvalue of √w K √w."""
        return 0.0

    def negativity(self, lowest: float, largest: float, noise: float) -> str | None:
        """What to say of an eigenvalue that is negative beyond its `noise`; None if it is not."""
        if lowest >= -max(NEGATIVE_ABOVE * largest, noise):
            return None
        return (
            f"{self.name} is not positive definite on these points: gram / n has an eigenvalue of "
            f"{lowest:.3g} or less, and its largest is {largest:.3g}"
        )

    def require_finite(self, *products: np.ndarray) -> None:
        """Refuses to go on from products that a network's gradient has spoilt."""
        if not all(np.isfinite(product).all() for product in products):
            raise ValueError(f"the gradient of {self.name} is not finite at some point")

    def max_rank(self, used: np.ndarray) -> int:
        """A bound on the rank among the `used` points: a duplicate adds nothing to it."""
        if self.inputs is None:
            return int(by_row(used, self.layouts).sum())
        return len(np.unique(self.inputs[used], axis=0)) * self.layouts[0].outputs

    def _upper_blocks(
        self, placed: Callable[[AnyArray], AnyArray]
    ) -> Iterator[tuple[int, int, Array]]:
        """Yields (i, j, block) over the upper triangle, where i and j count the `parts`."""
        parts = enumerate(self.parts)
        for (i, rows), (j, columns) in itertools.combinations_with_replacement(parts, 2):
            block = placed(self.block(rows, columns))
            yield i, j, (block + block.T) / 2 if i == j else block

    def matmat(self, block: np.ndarray) -> np.ndarray:
        with matrix_library(self.is_compiled) as xp:
            pieces = [xp.asarray(block[part], float) for part in self.parts]
            products = [xp.zeros_like(piece) for piece in pieces]
            for i, j, entries in self._upper_blocks(functools.partial(xp.asarray, dtype=float)):
                products[i] += entries @ pieces[j]
                if i != j:
                    products[j] += entries.T @ pieces[i]
            return np.concatenate(products)

    def matmat_with_held_out(self, block: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """K · block, and the same for the rows of any held-out points that it was made with."""
        return self.matmat(block), block[:0]

    def matrix(self, out: np.ndarray | None = None) -> np.ndarray:
        """The whole matrix; in `out`, if that is given."""
        matrix, parts = np.empty((self.size, self.size)) if out is None else out, self.parts
        with matrix_library(self.is_compiled):
            for i, j, block in self._upper_blocks(
                lambda block: to_host(block).astype(float, copy=False)
            ):
                matrix[parts[i], parts[j]] = block
                if i != j:
                    matrix[parts[j], parts[i]] = block.T
        return matrix

    def device_matrix(self) -> AnyArray:
        upper = {(i, j): block for i, j, block in self._upper_blocks(to_device)}
        xp, indices = array_namespace(upper[0, 0]), range(len(self.parts))
        strips = ([upper[i, j] if i <= j else upper[j, i].T for j in indices] for i in indices)
        return xp.concat([xp.concat(strip, axis=1) for strip in strips], axis=0)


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
        for part, columns, entries in self._cross_blocks():
            both[self.size :][part, columns] = entries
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
