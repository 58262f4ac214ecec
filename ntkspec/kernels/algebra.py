"""Factorisations of a whole Gram matrix: on an accelerator that has float64, and else by SciPy."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from scipy import linalg

from ntkspec.backend import hardware
from ntkspec.backend.precision import float64
from ntkspec.boundary import arguments
from ntkspec.kernels.gram import Gram

MAX_DENSE = 12_000
# The matrix, its factor and the solver's workspace. SciPy writes the factor over the matrix.
COPIES_ON_HOST, COPIES_ON_DEVICE = 4, 6


class Eigenpairs(NamedTuple):
    """Eigenvalues, largest first, with their vectors as columns.

    Attributes:
        values: Those that were asked for.
        vectors: Theirs.
        all_values: Every one. It may be just `values`, unless the Gram `must_be_positive`.
    """

    values: np.ndarray
    vectors: np.ndarray
    all_values: np.ndarray


class Whitened(NamedTuple):
    """From L Lᵀ = K + noise · I. Both vectors are NaN if that is not positive definite.

    Attributes:
        pivots: The diagonal of L.
        targets: L⁻¹ y.
        largest_entry: That of the matrix.
    """

    pivots: np.ndarray
    targets: np.ndarray
    largest_entry: float


def eigenpairs(gram: Gram, root: np.ndarray, fix: str, count: int | None = None) -> Eigenpairs:
    """The `count` leading pairs of diag(root) K diag(root); or an error that ends in `fix`."""
    n, count = gram.size, count or gram.size
    if _goes_to_device(gram, fix):
        with float64():
            scale = jnp.asarray(root)
            matrix = scale[:, None] * gram.device_matrix() * scale[None]
            found = jnp.linalg.eigh(matrix, symmetrize_input=False)
            every, vectors = np.array(found.eigenvalues), np.array(found.eigenvectors[:, -count:])
        return Eigenpairs(every[::-1][:count], vectors[:, ::-1], every)
    on_host = gram.matrix()
    on_host *= root[:, None]
    on_host *= root
    if count == n:
        values, vectors = linalg.eigh(on_host, overwrite_a=True, driver="evd")
        return Eigenpairs(values[::-1], vectors[:, ::-1], values)
    checked = linalg.eigvalsh(on_host) if gram.must_be_positive else None
    values, vectors = linalg.eigh(on_host, overwrite_a=True, subset_by_index=(n - count, n - 1))
    return Eigenpairs(values[::-1], vectors[:, ::-1], values if checked is None else checked)


def whiten(gram: Gram, noise: float, y: np.ndarray, fix: str) -> Whitened:
    """Solves with the Cholesky factor; or an error that ends in `fix`."""
    if _goes_to_device(gram, fix):
        with float64():
            matrix = gram.device_matrix().at[jnp.diag_indices(gram.size)].add(noise)
            root = jnp.linalg.cholesky(matrix, symmetrize_input=False)
            white = jax.scipy.linalg.solve_triangular(root, y, lower=True)
            return Whitened(
                np.array(root.diagonal()), np.array(white), float(matrix.diagonal().max())
            )
    on_host = gram.matrix()
    on_host[np.diag_indices(gram.size)] += noise
    largest = float(on_host.diagonal().max())
    try:
        factor = linalg.cholesky(on_host, lower=True, overwrite_a=True)
    except linalg.LinAlgError:
        return Whitened(np.full_like(y, np.nan), np.full_like(y, np.nan), largest)
    return Whitened(factor.diagonal(), linalg.solve_triangular(factor, y, lower=True), largest)


def _goes_to_device(gram: Gram, fix: str) -> bool:
    """Whether the device is to factorise it, once it is sure that there is room."""
    entries, what = 8 * gram.size**2, f"the Gram matrix of {gram.points:,} points"
    if gram.outputs > 1:
        what += f" and {gram.outputs:,} outputs"
    if gram.size > MAX_DENSE:
        raise ValueError(
            f"factorising {what} would need {COPIES_ON_HOST * entries / 1e9:,.1f} GB of memory, "
            f"and the limit is {MAX_DENSE:,} rows: {fix}"
        )
    free = hardware.free_memory()
    # What is too large for a small card may still fit the host.
    if hardware.current().holds_matrices and (free is None or COPIES_ON_DEVICE * entries <= free):
        return True
    arguments.require_memory(COPIES_ON_HOST * entries, what, fix)
    return False
