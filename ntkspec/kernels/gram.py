"""`Gram`: a kernel on points, as an operator. Solvers never ask what it was made from."""

import abc
import itertools
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ntkspec.backend.arrays import Array
from ntkspec.backend.precision import EPS, matrix_library
from ntkspec.kernels.profile import Profile


def cut(size: int, side: int) -> list[slice]:
    """Consecutive parts of `size` indices, each of at most `side`."""
    return [slice(start, min(start + side, size)) for start in range(0, size, side)]


class Cross(NamedTuple):
    """A kernel between new points and those of a `Gram`, whose attributes these are like."""

    points: int
    side: int
    block: Callable[[slice, slice], Array]


def require_like(new: np.ndarray, known: np.ndarray) -> None:
    """Refuses held-out inputs of another shape."""
    if new.shape[1:] != known.shape[1:] or not new.size:
        raise ValueError(
            f"the held-out x has rows of shape {new.shape[1:]}, and x has {known.shape[1:]}"
        )


class Gram(abc.ABC):
    """A symmetric matrix of which any block, any product and the whole can be computed.

    With c outputs, point i has the c rows from i · c on.

    Attributes:
        name: What tables and messages call it.
        points: n.
        side: How many points a block should span.
        output_shape: That of one point's output: () for a single number.
        rounding: The relative precision that the entries were computed in.
        inputs: A row per point, such that equal rows make equal rows of the matrix; if known.
        directions: The points as unit vectors, if they lie on a sphere.
        profile: The kernel, if it is a function of those vectors' cosine.
        must_be_positive: Whether a negative eigenvalue is the user's mistake.
    """

    output_shape: tuple[int, ...] = ()
    rounding: float = EPS
    inputs: np.ndarray | None = None
    directions: np.ndarray | None = None
    profile: Profile | None = None
    must_be_positive: bool = False

    def __init__(self, name: str, points: int, side: int) -> None:
        self.name, self.points, self.side = name, points, side

    @property
    def outputs(self) -> int:
        """c, the rows per point."""
        return int(np.prod(self.output_shape))

    @property
    def size(self) -> int:
        """The number of rows."""
        return self.points * self.outputs

    @abc.abstractmethod
    def block(self, rows: slice, columns: slice) -> Array:
        """The entries between two ranges of points, on the host or on the device."""

    def towards(self, x: object) -> Cross:
        """The kernel between the user's held-out points and these."""
        raise NotImplementedError(f"{self.name} has no held-out points")

    def entry_error(self, weights: np.ndarray) -> float:
        """How far the entries' errors, beyond rounding, can move an eigenvalue of √w K √w."""
        return 0.0

    def max_rank(self, used: np.ndarray) -> int:
        """A bound on the rank among the `used` points: a duplicate adds nothing to it."""
        distinct = used.sum() if self.inputs is None else len(np.unique(self.inputs[used], axis=0))
        return int(distinct) * self.outputs

    def _upper_blocks(self, xp: ModuleType) -> Iterator[tuple[int, int, Array]]:
        """Yields (i, j, block) over the upper triangle, where i and j count the `_parts`."""
        parts = enumerate(cut(self.points, self.side))
        for (i, rows), (j, columns) in itertools.combinations_with_replacement(parts, 2):
            block = xp.asarray(self.block(rows, columns), float)
            yield i, j, (block + block.T) / 2 if i == j else block

    @property
    def _parts(self) -> list[slice]:
        """The matrix's rows in each block."""
        return cut(self.size, self.side * self.outputs)

    def times(self, vectors: np.ndarray, tick: Callable[[], object] = int) -> np.ndarray:
        """The product with some columns, without the whole matrix. `tick` marks progress."""
        with matrix_library() as xp:
            pieces = [xp.asarray(vectors[part], float) for part in self._parts]
            products = [xp.zeros_like(piece) for piece in pieces]
            for i, j, block in self._upper_blocks(xp):
                products[i] += block @ pieces[j]
                if i != j:
                    products[j] += block.T @ pieces[i]
                tick()
            return np.concatenate(products)

    def matrix(self, out: np.ndarray | None = None) -> np.ndarray:
        """The whole matrix, on the host; in `out`, if that is given."""
        matrix, parts = np.empty((self.size, self.size)) if out is None else out, self._parts
        with matrix_library() as xp:
            for i, j, block in self._upper_blocks(xp):
                matrix[parts[i], parts[j]] = block
                matrix[parts[j], parts[i]] = np.asarray(block).T
        return matrix

    def device_matrix(self) -> jax.Array:
        """The whole matrix, on the default device. Call it with float64 enabled."""
        upper = {(i, j): block for i, j, block in self._upper_blocks(jnp)}
        indices = range(len(self._parts))
        return jnp.block(
            [[upper[i, j] if i <= j else upper[j, i].T for j in indices] for i in indices]
        )
