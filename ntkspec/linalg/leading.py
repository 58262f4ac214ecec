"""A few leading eigenpairs, from products alone."""

import warnings

import numpy as np
from scipy.sparse.linalg import lobpcg

from ntkspec.boundary import arguments
from ntkspec.boundary.feedback import SpectrumWarning, progress_bar, warn
from ntkspec.linalg.operator import Operator

ROUNDS = 12
ITERATIONS_PER_ROUND = 4


def block_size(count: int) -> int:
    """Eigenvalues come in clusters of one degree, which a block must span to converge fast.
    Spare vectors cost little beside the kernel's entries."""
    return count + max(108, count // 2)


def leading_eigenpairs(
    operator: Operator, count: int, rtol: float, seed: int, progress: bool | None
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The `count` largest eigenvalues, their vectors as columns, and their residuals."""
    shape = operator.size, block_size(count)
    what = f"top={count} on {operator.size:,} points"
    arguments.require_memory(160 * shape[0] * shape[1], what, "ask for fewer")
    with progress_bar(None, "Gram matrix", " products", progress) as bar:

        def matmat(block: np.ndarray) -> np.ndarray:
            bar.update()
            return operator.matmat(block)

        vectors = np.linalg.qr(matmat(np.random.default_rng(seed).standard_normal(shape)))[0]
        # LOBPCG would wait for the spare vectors too, so it runs a few iterations at a time.
        for _ in range(ROUNDS):
            with warnings.catch_warnings(action="ignore"):
                values, vectors, history = lobpcg(
                    matmat,
                    vectors,
                    tol=1e-300,
                    maxiter=ITERATIONS_PER_ROUND - 1,
                    retResidualNormsHistory=True,
                )
            residuals = np.asarray(history[-1])[:count]
            bar.set_postfix_str(f"residual {residuals.max() / values[0]:.0e}")
            if residuals.max() <= rtol * values[0]:
                break
        else:
            warn(
                f"LOBPCG stopped with a residual of {residuals.max() / values[0]:.1e} times the "
                f"largest eigenvalue, above rtol={rtol:g}: see `residuals`, or raise top",
                SpectrumWarning,
            )
    return values[:count], vectors[:, :count].copy(), residuals
