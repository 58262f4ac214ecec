"""A few leading eigenpairs by LOBPCG, for an operator whose products are dear but may be wide.

SciPy's `lobpcg` waits for the spare vectors too, and takes two further products at each call.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy import linalg

from ntkspec.boundary import memory
from ntkspec.boundary.feedback import SpectrumWarning, progress_bar, warn
from ntkspec.linalg.operator import Operator

MOST_PRODUCTS = 60
BLOCKS_IN_MEMORY = 20
SHARE_FOR_APPROXIMATION = 0.5  # of the residual allowed; its own error may take the rest


class Eigenpairs(NamedTuple):
    """Eigenvalues, largest first; their vectors as columns; and each ‖Av − λv‖.

    Attributes:
        lowest: The lowest vᵀAv that was met on the way. Some eigenvalue is at least as low.
    """

    values: np.ndarray
    vectors: np.ndarray
    residuals: np.ndarray
    lowest: float

    def are_within(self, share: float, count: int) -> bool:
        """Whether the first residuals are at most this share of the largest eigenvalue."""
        return bool(self.residuals[:count].max() <= share * self.values[0])


def block_size(count: int) -> int:
    """Eigenvalues come in clusters of one degree, which a block must span to converge fast.
    Spare vectors cost little beside the kernel's entries."""
    return count + max(108, count // 2)


def leading_eigenpairs(
    operator: Operator, count: int, rtol: float, seed: int, progress: bool | None
) -> Eigenpairs:
    """The `count` largest, once their residuals are below `rtol` times the first eigenvalue.

    An approximation's pairs are the start, if there is one. One exact product often confirms them.
    """
    shape = operator.size, block_size(count)
    what = f"top={count} on {operator.size:,} points"
    memory.require(8 * BLOCKS_IN_MEMORY * shape[0] * shape[1], what, "ask for fewer")
    with progress_bar(None, "Gram matrix", " products", progress) as bar:

        def converged(matrix: Operator, start: np.ndarray, within: float) -> Eigenpairs:
            for pairs in _iterates(matrix, start):
                bar.update()
                bar.set_postfix_str(f"residual {pairs.residuals[:count].max():.0e}")
                if pairs.are_within(within, count):
                    break
            return pairs

        start = np.random.default_rng(seed).standard_normal(shape)
        if (cheaper := operator.approximation()) is not None:
            start = converged(cheaper, start, SHARE_FOR_APPROXIMATION * rtol).vectors
        pairs = converged(operator, start, rtol)
    if not pairs.are_within(rtol, count):
        warn(
            f"LOBPCG stopped with a residual of {pairs.residuals[:count].max():.1e}, above "
            f"rtol={rtol:g} times the largest eigenvalue, {pairs.values[0]:.3g}: "
            "see `residuals`, or raise top",
            SpectrumWarning,
        )
    values, vectors, residuals, lowest = pairs
    return Eigenpairs(values[:count], vectors[:, :count].copy(), residuals[:count], lowest)


def _orthonormal(*blocks: np.ndarray) -> np.ndarray:
    """Householder's columns stay orthogonal even where the blocks add nothing new."""
    return linalg.qr(np.hstack(blocks), overwrite_a=True, mode="economic")[0]


def _iterates(operator: Operator, start: np.ndarray) -> Iterator[Eigenpairs]:
    """After each product, the best pairs in the span of the last two and their residuals."""
    width, directions, lowest = start.shape[1], start, np.inf
    basis = products = np.empty((operator.size, 0))
    for _ in range(MOST_PRODUCTS):
        new = _orthonormal(basis, directions)[:, -width:].copy()
        products = np.hstack([products, operator.matmat(new)])
        basis = np.hstack([basis, new])
        values, mixes = np.linalg.eigh(basis.T @ products)
        lowest, size = min(lowest, values[0]), np.abs(values).max() or 1.0
        values, mixes = values[::-1][:width], mixes[:, ::-1][:, :width]
        # The first columns of the basis are the last pairs' vectors, and will be these pairs'.
        kept = _orthonormal(mixes, np.eye(len(mixes), width))
        basis, products = basis @ kept, products @ kept
        directions = products[:, :width] - basis[:, :width] * values
        residuals = size * np.linalg.norm(directions / size, axis=0)  # Squares could underflow.
        yield Eigenpairs(values, basis[:, :width], residuals, lowest)
