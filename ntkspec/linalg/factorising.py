"""Factorisations of a whole matrix: on an accelerator that has float64, and else by SciPy."""

import functools
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from scipy import linalg

from ntkspec.backend import hardware
from ntkspec.backend.precision import float64
from ntkspec.boundary import arguments
from ntkspec.linalg.operator import Operator

MAX_DENSE = 12_000
# The matrix, its factor and the solver's workspace. SciPy writes the factor over the matrix.
COPIES_ON_HOST = 4
COPIES_ON_DEVICE = 6

Matrix = TypeVar("Matrix", np.ndarray, jax.Array)


class Whitened(NamedTuple):
    """From L Lᵀ = K + noise · I. Both arrays are NaN if that is not positive definite.

    Attributes:
        pivots: The diagonal of L.
        targets: L⁻¹ y.
        largest_entry: That of the matrix.
    """

    pivots: np.ndarray
    targets: np.ndarray
    largest_entry: float


def eigenpairs(
    operator: Operator, fix: str, count: int | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """The `count` largest eigenvalues, and their vectors as columns; or an error with `fix`."""
    size, count = operator.size, count or operator.size
    if goes_to_device(size, fix):
        with float64():
            found = jnp.linalg.eigh(_finite(operator.device_matrix()), symmetrize_input=False)
            values, vectors = (np.array(array[..., -count:]) for array in found)
    else:
        how = {"driver": "evd"} if count == size else {"subset_by_index": (size - count, size - 1)}
        values, vectors = linalg.eigh(_finite(operator.matrix()), overwrite_a=True, **how)
    return values[::-1], vectors[:, ::-1]


def _finite(matrix: Matrix) -> Matrix:
    if not np.isfinite(matrix.diagonal()).all():
        raise ValueError("the kernel is not finite at some point, as where a gradient is not")
    return matrix


def whiten(operator: Operator, noise: float, y: np.ndarray, fix: str) -> Whitened:
    """Solves with the Cholesky factor; or an error that ends in `fix`."""
    diagonal = np.diag_indices(operator.size)
    if goes_to_device(operator.size, fix):
        with float64():
            matrix = _finite(operator.device_matrix()).at[diagonal].add(noise)
            root = jnp.linalg.cholesky(matrix, symmetrize_input=False)
            white = jax.scipy.linalg.solve_triangular(root, y, lower=True)
            return Whitened(
                np.array(root.diagonal()), np.array(white), float(matrix.diagonal().max())
            )
    on_host = _finite(operator.matrix())
    on_host[diagonal] += noise
    largest = float(on_host.diagonal().max())
    try:
        factor = linalg.cholesky(on_host, lower=True, overwrite_a=True)
    except linalg.LinAlgError:
        return Whitened(np.full(len(y), np.nan), np.full_like(y, np.nan), largest)
    return Whitened(factor.diagonal(), linalg.solve_triangular(factor, y, lower=True), largest)


class Shifted:
    """A whole matrix A, kept where it is factorised, to solve (A + diag(shift)) z = b.

    Attributes:
        diagonal: That of A, on the host.
    """

    def __init__(self, operator: Operator, fix: str) -> None:
        self._is_on_device = goes_to_device(operator.size, fix)
        with float64():
            self._matrix = operator.device_matrix() if self._is_on_device else operator.matrix()
            self.diagonal = np.array(self._matrix.diagonal())

    def solver(self, shift: np.ndarray) -> Callable[[np.ndarray], np.ndarray] | None:
        """What gives z from b; None if rounding has left the matrix short of positive definite."""
        return self._on_device(shift) if self._is_on_device else self._on_host(shift)

    def _on_host(self, shift: np.ndarray) -> Callable[[np.ndarray], np.ndarray] | None:
        matrix = np.array(self._matrix).T  # LAPACK works in place on columns.
        matrix[np.diag_indices_from(matrix)] += shift
        try:
            root, _ = linalg.cho_factor(matrix, lower=True, overwrite_a=True, check_finite=False)
        except linalg.LinAlgError:
            return None
        # For one vector this is several times faster than `cho_solve`.
        solve = functools.partial(linalg.blas.dtrsv, root, lower=True)
        return lambda b: solve(solve(b), trans=True)

    def _on_device(self, shift: np.ndarray) -> Callable[[np.ndarray], np.ndarray] | None:
        with float64():
            matrix = jnp.asarray(self._matrix).at[np.diag_indices(len(self._matrix))].add(shift)
            root = jnp.linalg.cholesky(matrix, symmetrize_input=False)
            if not np.isfinite(root.diagonal()).all():
                return None

        def solve(b: np.ndarray) -> np.ndarray:
            with float64():
                return np.array(jax.scipy.linalg.cho_solve((root, True), b))

        return solve


def goes_to_device(size: int, fix: str) -> bool:
    """Whether the device is to factorise a matrix, once it is sure that there is room."""
    one_copy, what = 8 * size**2, f"factorising a matrix of {size:,} rows (points × outputs)"
    if size > MAX_DENSE:
        raise ValueError(
            f"{what} would need {COPIES_ON_HOST * one_copy / 1e9:,.1f} GB of memory, "
            f"and the limit is {MAX_DENSE:,} rows: {fix}"
        )
    free = hardware.free_memory()
    # What is too large for a small card may still fit the host.
    if hardware.current().holds_matrices and (free is None or COPIES_ON_DEVICE * one_copy <= free):
        return True
    arguments.require_memory(COPIES_ON_HOST * one_copy, what, fix)
    return False
