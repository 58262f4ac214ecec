"""`Operator`: all that a solver may ask of a symmetric matrix."""

import abc

import numpy as np

from ntkspec.backend import hardware
from ntkspec.backend.arrays import AnyArray, placed_like, to_device
from ntkspec.backend.precision import EPS


def cut(size: int, side: int) -> list[slice]:
    """Consecutive parts of `size` indices, each of at most `side`."""
    return [slice(start, min(start + side, size)) for start in range(0, size, side)]


class Operator(abc.ABC):
    """A symmetric matrix, known by its products.

    Attributes:
        size: The number of rows.
        rounding: The relative precision of a product.
    """

    size: int
    rounding: float = EPS

    @abc.abstractmethod
    def matmat(self, block: np.ndarray) -> np.ndarray:
        """The product with a block of shape (size, columns), in float64 on the host."""

    def approximation(self) -> "Operator | None":
        """A matrix close to this one, if its products cost far less."""
        return None

    def matrix(self) -> np.ndarray:
        """A new copy of the whole matrix."""
        return self.matmat(np.eye(self.size))

    def room_on_device(self) -> float:
        """The bytes that the device has for `device_matrix`; 0 if the host is to hold it."""
        return hardware.room_for_matrices()

    def device_matrix(self) -> AnyArray:
        """The same on the device that computes it. Call it with float64 enabled."""
        return to_device(self.matrix())


class Weighted(Operator):
    """√w K √w, which has the eigenvalues of the loss ½ Σ w r² under the kernel K.

    With c weights for each row of K, it is c copies of K that do not mix, with their rows
    interleaved: so a kernel of one output serves a target of c. That form gives only products.
    """

    def __init__(self, inner: Operator, weights: np.ndarray) -> None:
        self.inner, self.root = inner, np.sqrt(weights)[:, None]
        self.size, self.rounding = len(weights), inner.rounding

    def matmat(self, block: np.ndarray) -> np.ndarray:
        by_row_of_inner = (self.root * block).reshape(self.inner.size, -1)
        return self.root * self.inner.matmat(by_row_of_inner).reshape(block.shape)

    def approximation(self) -> Operator | None:
        inner = self.inner.approximation()
        return None if inner is None else Weighted(inner, self.root[:, 0] ** 2)

    def matrix(self) -> np.ndarray:
        matrix = self.inner.matrix()
        matrix *= self.root
        matrix *= self.root.T
        return matrix

    def room_on_device(self) -> float:
        return self.inner.room_on_device()

    def device_matrix(self) -> AnyArray:
        matrix = self.inner.device_matrix()
        root = placed_like(matrix, self.root)
        return matrix * root * root.T
