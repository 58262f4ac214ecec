"""Factorisations of a whole matrix: on the accelerator that computes it, and else by SciPy."""

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import threadpoolctl
from array_api_compat import array_namespace
from scipy import linalg

from ntkspec.backend.arrays import AnyArray, placed_like, to_host
from ntkspec.backend.precision import EPS, float64
from ntkspec.boundary import memory
from ntkspec.linalg.operator import Operator

MAX_DENSE = 12_000
QR_BLOCK = 64  # columns
THREADS_FROM = 2560  # rows
# The matrix, its factor and the solver's workspace.
COPIES_ON_HOST = 4
COPIES_ON_DEVICE = 6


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
    whole = _whole(operator, fix)
    with float64():
        matrix = _finite(whole)
        if isinstance(matrix, np.ndarray):
            some = {"subset_by_index": (size - count, size - 1)}
            found = linalg.eigh(
                matrix, overwrite_a=True, **some if count < size else {"driver": "evd"}
            )
        else:
            pairs = array_namespace(matrix).linalg.eigh(matrix)
            found = [np.array(to_host(array[..., -count:])) for array in pairs]
    return found[0][::-1], found[1][:, ::-1]


def whiten(operator: Operator, noise: float, y: np.ndarray, fix: str) -> Whitened:
    """Solves with the Cholesky factor; or an error that ends in `fix`."""
    whole = _whole(operator, fix)
    with float64():
        matrix = _finite(whole)
        largest = float(matrix.diagonal().max()) + noise
        if (root := cholesky(matrix, np.full(len(y), noise))) is None:
            return Whitened(np.full(len(y), np.nan), np.full_like(y, np.nan), largest)
        return Whitened(to_host(root.diagonal()), to_host(solve_triangular(root, y)), largest)


class Shifted:
    """A whole matrix A, kept where it is factorised, to solve (A + diag(shift)) z = b.

    Attributes:
        diagonal: That of A, on the host.
    """

    def __init__(self, matrix: AnyArray) -> None:
        self._matrix = matrix
        with float64():
            self.diagonal = np.array(to_host(self._matrix.diagonal()))

    def solver(self, shift: np.ndarray) -> Callable[[np.ndarray], np.ndarray] | None:
        """What gives z from b; None if rounding has left the matrix short of positive definite."""
        with float64():
            root = self._root(shift)

        def solve(b: np.ndarray) -> np.ndarray:
            with float64():
                return to_host(solve_triangular(root, solve_triangular(root, b), transposed=True))

        return None if root is None else solve

    def _root(self, shift: np.ndarray) -> AnyArray | None:
        return cholesky(self._matrix, shift)


class ShiftedProduct(Shifted):
    """The same for A = B Bᵀ, where B has no more rows than columns.

    A shift below A's rounding takes a QR factorisation of Bᵀ, which keeps twice the digits and
    takes a few times as long.
    """

    def __init__(self, rows: AnyArray) -> None:
        self._rows = rows
        with float64():
            self.diagonal = np.array(to_host(array_namespace(rows).vecdot(rows, rows)))

    @functools.cached_property
    def _matrix(self) -> AnyArray:  # type: ignore[override]
        return self._rows @ self._rows.T

    @functools.cached_property
    def _triangle(self) -> AnyArray:
        return triangle_of(self._rows.T)

    def _root(self, shift: np.ndarray) -> AnyArray | None:
        is_coarse = (shift >= EPS * self.diagonal * len(shift)).all() or (
            shift.min() >= EPS * self.diagonal.sum()
        )
        root = cholesky(self._matrix, shift) if is_coarse else None
        return shifted_triangle(self._triangle, shift).T if root is None else root


# The array API has no triangular solve, and leaves open how a factorisation fails. So these two are
# SciPy's, and each framework registers its own.


@functools.singledispatch
def cholesky(matrix: AnyArray, shift: np.ndarray) -> AnyArray | None:
    """The lower factor of matrix + diag(shift); None if that is not positive definite."""
    shifted = np.array(matrix).T  # LAPACK works in place on columns.
    shifted[np.diag_indices_from(shifted)] += shift
    try:
        return linalg.cho_factor(shifted, lower=True, overwrite_a=True, check_finite=False)[0]
    except linalg.LinAlgError:
        return None


@functools.singledispatch
def solve_triangular(root: AnyArray, b: AnyArray, transposed: bool = False) -> AnyArray:
    """Solves with a lower factor or its transpose, for a vector or for columns."""
    if b.ndim == 1:  # This is several times faster.
        return linalg.blas.dtrsv(root, b, lower=True, trans=transposed)
    return linalg.solve_triangular(root, b, lower=True, trans=int(transposed), check_finite=False)


def triangle_of(columns: AnyArray) -> AnyArray:
    """R, where Q R is a matrix with no more columns than rows."""
    if not isinstance(columns, np.ndarray):
        return array_namespace(columns).linalg.qr(columns)[1]
    size = columns.shape[1]
    return linalg.lapack.dgeqrt(min(QR_BLOCK, size), columns)[0][:size]


def shifted_triangle(triangle: AnyArray, shift: np.ndarray) -> AnyArray:
    """The upper factor of Rᵀ R + diag(shift). On the host, only upper triangles are meant."""
    roots, size = np.diag(np.sqrt(shift)).T, len(shift)
    if not isinstance(triangle, np.ndarray):
        return triangle_of(
            array_namespace(triangle).concat([triangle, placed_like(triangle, roots)])
        )
    upper = linalg.lapack.dtpqrt(size, min(QR_BLOCK, size), triangle, roots, overwrite_b=True)[0]
    return np.ascontiguousarray(upper)  # LAPACK takes its transpose by columns.


@cholesky.register(jax.Array)
def _cholesky_in_jax(matrix: jax.Array, shift: np.ndarray) -> jax.Array | None:
    shifted = matrix.at[np.diag_indices(len(matrix))].add(shift)
    root = jnp.linalg.cholesky(shifted, symmetrize_input=False)
    return root if jnp.isfinite(root.diagonal()).all() else None


@solve_triangular.register(jax.Array)
def _solve_in_jax(root: jax.Array, b: AnyArray, transposed: bool = False) -> jax.Array:
    return jax.scipy.linalg.solve_triangular(root, b, lower=True, trans=int(transposed))


def threads_for(size: int) -> AbstractContextManager[object]:
    """For work that alternates between compiled code and a matrix of that side on the host.

    BLAS's idle threads spin against the framework's, so a small matrix is faster with one.
    """
    return _thread_pools().limit(limits=1 if size < THREADS_FROM else None, user_api="blas")


_thread_pools = functools.cache(threadpoolctl.ThreadpoolController)


def require_size(size: int, fix: str) -> None:
    """Refuses a matrix of that side if it is too large to factorise anywhere."""
    if size > MAX_DENSE:
        raise ValueError(
            f"{_factorising(size)} would need {COPIES_ON_HOST * 8 * size**2 / 1e9:,.1f} GB of "
            f"memory, and the limit is {MAX_DENSE:,} × {MAX_DENSE:,}: {fix}"
        )


def fits_on_device(size: int, room: float, fix: str) -> bool:
    """Whether a matrix of that side can be factorised in that room; or else on the host."""
    require_size(size, fix)
    one_copy = 8 * size**2
    if COPIES_ON_DEVICE * one_copy <= room:
        return True
    memory.require(COPIES_ON_HOST * one_copy, _factorising(size), fix)
    return False


def _factorising(size: int) -> str:
    return f"factorising a matrix of {size:,} × {size:,}"


def _whole(operator: Operator, fix: str) -> AnyArray:
    """The matrix, on the device if that has room. What a small card lacks, the host may have.

    It is not to be called within `float64`, which would move a TPU's own work to the host.
    """
    if fits_on_device(operator.size, operator.room_on_device(), fix):
        with float64():
            return operator.device_matrix()
    return operator.matrix()


def _finite(matrix: AnyArray) -> AnyArray:
    if not np.isfinite(to_host(matrix.diagonal())).all():
        raise ValueError("the kernel is not finite at some point, as where a gradient is not")
    return matrix
