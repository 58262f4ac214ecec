"""`Gram`: a kernel on points, as an operator. Solvers never ask what it was made from."""

import abc
import itertools
from collections.abc import Callable, Iterator

import numpy as np

from ntkspec import arguments
from ntkspec.kernels.profile import Profile
from ntkspec.precision import EPS

MAX_DENSE = 12_000


def cut(size: int, side: int) -> list[slice]:
    """Consecutive parts of `size` indices, each of at most `side`."""
    return [slice(start, min(start + side, size)) for start in range(0, size, side)]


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
    def block(self, rows: slice, columns: slice) -> np.ndarray:
        """The entries between two ranges of points, in float64."""

    def entry_error(self, weights: np.ndarray) -> float:
        """How far the entries' errors, beyond rounding, can move an eigenvalue of √w K √w."""
        return 0.0

    def max_rank(self, used: np.ndarray) -> int:
        """A bound on the rank among the `used` points: a duplicate adds nothing to it."""
        distinct = used.sum() if self.inputs is None else len(np.unique(self.inputs[used], axis=0))
        return int(distinct) * self.outputs

    def _upper_blocks(self) -> Iterator[tuple[slice, slice, np.ndarray]]:
        """Yields (rows, columns, block) over the upper triangle, indexed by the matrix's rows."""
        c = self.outputs
        for a, b in itertools.combinations_with_replacement(cut(self.points, self.side), 2):
            block = self.block(a, b)
            rows, columns = (slice(c * part.start, c * part.stop) for part in (a, b))
            yield rows, columns, (block + block.T) / 2 if a == b else block

    def times(self, vectors: np.ndarray, tick: Callable[[], object] = int) -> np.ndarray:
        """The product with some columns, without the whole matrix. `tick` marks progress."""
        product = np.zeros(vectors.shape)
        for rows, columns, block in self._upper_blocks():
            product[rows] += block @ vectors[columns]
            if rows != columns:
                product[columns] += block.T @ vectors[rows]
            tick()
        return product

    def matrix(self) -> np.ndarray:
        """The whole matrix."""
        matrix = np.empty((self.size, self.size))
        for rows, columns, block in self._upper_blocks():
            matrix[rows, columns], matrix[columns, rows] = block, block.T
        return matrix

    def to_factorise(self, fix: str) -> np.ndarray:
        """The whole matrix, if there is room to factorise it; else an error that ends in `fix`."""
        need, what = 32 * self.size**2, f"the Gram matrix of {self.points:,} points"
        if self.outputs > 1:
            what += f" and {self.outputs:,} outputs"
        if self.size > MAX_DENSE:
            raise ValueError(
                f"factorising {what} would need {need / 1e9:,.1f} GB of memory, "
                f"and the limit is {MAX_DENSE:,} rows: {fix}"
            )
        arguments.require_memory(need, what, fix)
        return self.matrix()
