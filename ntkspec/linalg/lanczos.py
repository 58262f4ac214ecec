"""Lanczos' method: a symmetric operator as a small tridiagonal matrix, seen from one vector."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy import linalg

from ntkspec.boundary import memory
from ntkspec.linalg.operator import Operator, cut

MOST_ROWS_AT_ONCE = 32
MOST_BYTES_AT_ONCE = 2**27
# A new direction this many roundings long, against the operator's norm, is noise.
EXHAUSTED_BELOW = 4
TOP_WITHIN = 1e-4
MOST_PRODUCTS_FOR_TOP = 300
# A random start has less than this share of its usual weight on one eigenvector once in 1,250.
UNLUCKY_SHARE = 1e-6


class Rows:
    """A matrix that grows by a row at a time, and is never copied.

    Its products avoid BLAS, whose threads would spin against XLA's between two of them.
    """

    def __init__(self, length: int) -> None:
        self.length, self.count = length, 0
        self._blocks: list[np.ndarray] = []
        self._rows_per_block = min(
            max(1, MOST_BYTES_AT_ONCE // (8 * length + 1)), MOST_ROWS_AT_ONCE
        )

    def append(self, row: np.ndarray) -> None:
        """Adds a row."""
        place = self.count % self._rows_per_block
        if not place:
            size = 8 * self.length * (self.count + self._rows_per_block)
            what = f"keeping {self.count:,} products of {self.length:,} numbers"
            memory.require(size, what, "take fewer steps or points, or raise rtol")
            self._blocks.append(np.empty((self._rows_per_block, self.length)))
        self._blocks[-1][place] = row
        self.count += 1

    @property
    def first(self) -> np.ndarray:
        """The row that was added first."""
        return self._blocks[0][0]

    def _filled(self) -> list[tuple[slice, np.ndarray]]:
        parts = cut(self.count, self._rows_per_block)
        return [
            (part, block[: part.stop - part.start])
            for part, block in zip(parts, self._blocks, strict=True)
        ]

    def matvec(self, vector: np.ndarray) -> np.ndarray:
        """Each row's product with a vector."""
        return np.concatenate([np.einsum("ij,j", block, vector) for _, block in self._filled()])

    def combined(self, coefficients: np.ndarray) -> np.ndarray:
        """The sum of the rows, each times its coefficient."""
        total = np.zeros(self.length)
        for part, block in self._filled():
            total += np.einsum("i,ij", coefficients[part], block)
        return total

    def matrix(self) -> np.ndarray:
        """A copy of all the rows, (count, length)."""
        return np.vstack([block for _, block in self._filled()])


class Tridiagonal(NamedTuple):
    """T, with H V = V T + off_diagonal[−1] · v eₘᵀ for the next direction v.

    Attributes:
        diagonal: Its m entries.
        off_diagonal: The m − 1 beside them, and then the one that leads out; 0 if none does.
    """

    diagonal: np.ndarray
    off_diagonal: np.ndarray

    def eigenpairs(self) -> tuple[np.ndarray, np.ndarray]:
        """The eigenvalues, lowest first, and the vectors as columns."""
        return np.linalg.eigh(np.diag(self.diagonal) + np.diag(self.off_diagonal[:-1], -1))

    def extended(self) -> np.ndarray:
        """H V, in the basis of V and then the next direction: T with one more row."""
        below = np.diag(self.off_diagonal, -1)
        return (np.diag(np.append(self.diagonal, 0)) + below + below.T)[:, :-1]

    def first(self, count: int) -> "Tridiagonal":
        """What fewer products gave."""
        return Tridiagonal(self.diagonal[:count], self.off_diagonal[:count])

    def ceiling(self, weight: float) -> float:
        """No eigenvalue beyond this holds that much of the start's squared norm.

        An eigenvalue t holds at most 1 / Σ p_j(t)², over the method's orthonormal polynomials.
        """
        values = self.eigenpairs()[0]
        if not self.off_diagonal[-1]:
            return float(values[-1])
        places = values[-1] + max(values[-1], self.off_diagonal[-1]) * np.geomspace(
            1e-12, 1e12, 1000
        )
        before, now, total, link_before = 0 * places, 1 + 0 * places, 1 + 0 * places, 0.0
        with np.errstate(all="ignore"):  # Far out, they overflow.
            for entry, link in zip(self.diagonal, self.off_diagonal, strict=True):
                before, now = now, ((places - entry) * now - link_before * before) / link
                total, link_before = total + now**2, link
        return float(places[np.argmax(~(total * weight < 1))])

    def through_zero(self) -> "Tridiagonal":
        """With the last entry lowered until 0 is an eigenvalue: the Gauss–Radau rule.

        It puts as much of the start as it can into modes that never decay. Plain descent's true
        loss lies between this rule's and T's own.
        """
        pivot = self.diagonal[0]
        for entry, link in zip(self.diagonal[1:], self.off_diagonal[:-1], strict=True):
            if pivot <= 0:  # Rounding has found 0 already.
                return self
            pivot = entry - link * (link / pivot)
        return Tridiagonal(
            np.append(self.diagonal[:-1], self.diagonal[-1] - pivot), self.off_diagonal
        )


class Lanczos:
    """The method under way, with each direction made orthogonal to all before it.

    With a positive semidefinite `metric` H it runs on the product K H, in the inner product of H.

    Attributes:
        basis: The directions V as rows, and then the next one unless there is none.
        duals: The same times H.
        is_exhausted: Whether they span all that the operator makes of the start.
    """

    def __init__(
        self,
        operator: Operator,
        start: np.ndarray,
        metric: Callable[[np.ndarray], np.ndarray] | None = None,
    ) -> None:
        """`start` has length 1."""
        self._operator, self._metric = operator, metric
        self._diagonal: list[float] = []
        self._off_diagonal: list[float] = []
        self.basis, self.is_exhausted = Rows(len(start)), False
        self.duals = self.basis if metric is None else Rows(len(start))
        self._next = start
        self._turn_to(start, start if metric is None else metric(start))

    def _turn_to(self, direction: np.ndarray, dual: np.ndarray) -> None:
        self._last: np.ndarray = self._next
        self._next, self._dual = direction, dual
        self.basis.append(direction)
        if self._metric is not None:
            self.duals.append(dual)

    @property
    def products(self) -> int:
        """The number m that it has made so far."""
        return len(self._diagonal)

    @property
    def tridiagonal(self) -> Tridiagonal:
        """The matrix T, of the products so far."""
        return Tridiagonal(np.array(self._diagonal), np.array(self._off_diagonal))

    def step(self) -> None:
        """Makes one more product."""
        rest = self._operator.matmat(self._dual[:, None])[:, 0]
        self._diagonal.append(float(self._dual @ rest))
        rest = rest - self._diagonal[-1] * self._next
        if self._off_diagonal:
            rest -= self._off_diagonal[-1] * self._last
        for _ in range(2):  # A pass that removes much leaves its own rounding behind.
            before = float(linalg.norm(rest))
            rest -= self.basis.combined(self.duals.matvec(rest))
            link = float(linalg.norm(rest))
            if link > before / 2:
                break
        dual = rest
        if self._metric is not None:
            dual = self._metric(rest)
            link = math.sqrt(max(rest @ dual, 0))
        noise = EXHAUSTED_BELOW * self._operator.rounding * np.abs(self._diagonal).max()
        self.is_exhausted = bool(link <= noise or self.products == len(rest))
        self._off_diagonal.append(0.0 if self.is_exhausted else link)
        if not self.is_exhausted:
            self._turn_to(rest / link, dual / link)


class Ends(NamedTuple):
    """What a random start shows of an operator's spectrum.

    Attributes:
        lowest: An upper bound on the lowest eigenvalue.
        top: The largest, from below.
        residual: There is an eigenvalue within this of `top`.
        lanczos: The method, which can go on.
    """

    lowest: float
    top: float
    residual: float
    lanczos: Lanczos


def extreme_eigenvalues(
    operator: Operator, seed: int = 0, within: float = TOP_WITHIN, most: int = MOST_PRODUCTS_FOR_TOP
) -> Ends:
    """Makes products until the top's residual is that share of it, and no more than `most`."""
    start = np.random.default_rng(seed).standard_normal(operator.size)
    lanczos = Lanczos(operator, start / np.linalg.norm(start))
    while True:
        lanczos.step()
        values, vectors = lanczos.tridiagonal.eigenpairs()
        residual = float(lanczos.tridiagonal.off_diagonal[-1] * abs(vectors[-1, -1]))
        if residual <= within * np.abs(values).max() or lanczos.products == most:
            return Ends(float(values[0]), float(values[-1]), residual, lanczos)


class Top(NamedTuple):
    """The largest eigenvalue of a product K H.

    Attributes:
        value: From below.
        error: How far above that it may be, even behind a cluster that has not been resolved.
        shares: Each row's part in its eigenvector, which sum to 1.
        duals: D, of the shape (products, rows), such that H − Dᵀ D lacks what the method has found.
        diagonal: That of K Dᵀ D.
    """

    value: float
    error: float
    shares: np.ndarray
    duals: np.ndarray
    diagonal: np.ndarray


def top_of_product(
    operator: Operator,
    metric: Callable[[np.ndarray], np.ndarray],
    seed: int,
    within: float,
    most: int,
) -> Top:
    """Makes products until the error is that share of the value, and no more than `most`."""
    start = np.random.default_rng(seed).standard_normal(operator.size)
    lanczos = Lanczos(operator, start / math.sqrt(abs(start @ metric(start))), metric)
    while True:
        lanczos.step()
        values, vectors = lanczos.tridiagonal.eigenpairs()
        residual = lanczos.tridiagonal.off_diagonal[-1] * abs(vectors[-1, -1])
        error = max(
            lanczos.tridiagonal.ceiling(UNLUCKY_SHARE / operator.size) - values[-1], residual
        )
        if error <= within * abs(values[-1]) or lanczos.products == most:
            break
    basis, duals, top = (
        lanczos.basis.matrix(),
        lanczos.duals.matrix()[: len(values)],
        vectors[:, -1],
    )
    images = lanczos.tridiagonal.extended()[: len(basis)].T @ basis
    shares = (top @ basis[: len(top)]) * (top @ duals)
    return Top(
        max(float(values[-1]), 0.0), float(error), shares, duals, (images * duals).sum(axis=0)
    )
