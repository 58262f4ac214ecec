"""A learning curve from a sample: kernel regression on some of its points, tested on the rest.

With L Lᵀ the Gram matrix in a random order and z = L⁻¹ y, the fit to the first n points predicts
Σ_{k < n} L[j, k] z[k] at any later point j. So one Cholesky factor serves every n.
A ridge that is chosen for each fit takes an eigendecomposition for each n instead.
"""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy import linalg

from ntkspec.backend.precision import EPS
from ntkspec.boundary.feedback import SpectrumWarning, progress_bar, warn
from ntkspec.spectral.sample_result import SampleSpectrum

# There are as many orders as make about this many held-out errors at the largest n, within limits.
ERRORS_WANTED, FEWEST_ORDERS, MOST_ORDERS = 20_000, 8, 100
FEWEST_POINTS = 5
MOST_FITTED = 0.9  # of the sample. The rest is held out.
# Beyond that, a power law goes on from n between these shares of the largest.
LAW_FROM = (0.25, 0.5, 1.0)
# Times the rounding of an entry, this ridge makes a singular matrix's fit the least-norm one.
JITTER = 100
# The best ridge is sought among these multiples of the fitted matrix's trace.
RIDGES = np.logspace(-10, 2, 37)
MOST_ORDERS_FOR_BEST = 24


class Resampled(NamedTuple):
    """The mean squared error at each n, and its standard error."""

    test_mse: np.ndarray
    errors: np.ndarray


def resampled_curve(
    spectrum: SampleSpectrum, y: object, sizes: np.ndarray, ridge: float | None, seed: int
) -> Resampled:
    """Measures the curve as far as the sample allows, and extrapolates the rest with a warning.

    With a `ridge` of None, each fit has the one that is best by leave-one-out on its own points.
    """
    spectrum.require_no_terms("a learning curve")
    points = len(spectrum.weights)
    if points < FEWEST_POINTS:
        raise ValueError(
            f"a learning curve needs {FEWEST_POINTS} points, and the sample has {points}"
        )
    targets = spectrum.origin.layouts[0].for_targets(y).read("y", y)
    matrix, most = _gram_matrix(spectrum, ridge or 0.0), int(MOST_FITTED * points)
    beyond = sizes > most
    anchors = np.multiply(LAW_FROM, most).astype(int)
    measured = np.union1d(sizes[~beyond], anchors if beyond.any() else sizes)
    mse, errors = _measure(matrix, targets, measured, np.random.default_rng(seed), ridge is None)
    place = np.searchsorted(measured, np.minimum(sizes, most))
    result = Resampled(mse[place], errors[place])
    if beyond.any():
        at = np.searchsorted(measured, anchors)
        result.test_mse[beyond], result.errors[beyond] = _extrapolate(
            anchors, mse[at], errors[at], sizes[beyond]
        )
        warn(
            f"a sample of {points:,} points measures the curve up to n = {most:,}. From n = "
            f"{sizes[beyond].min():,} it is extrapolated by a power law, which misses any floor "
            "that noise in the labels sets",
            SpectrumWarning,
        )
    return result


def _gram_matrix(spectrum: SampleSpectrum, ridge: float) -> np.ndarray:
    """gram + ridge · I, from the eigenpairs."""
    points, size, values = len(spectrum.weights), spectrum.size, spectrum.estimates
    if len(values) < size:
        raise ValueError("a learning curve needs all of a sample's eigenpairs: leave out top")
    if np.ptp(spectrum.weights):
        raise ValueError("a learning curve draws the points alike: leave out weights")
    if values.min() < -2 * spectrum.residuals.max():
        raise ValueError(
            f"a learning curve needs a positive definite kernel: {spectrum.name} is not"
        )
    # A fit would interpolate through eigenvalues that are only noise, as float32 leaves them.
    values = np.where(values > spectrum.residuals, values, 0)
    scaled = spectrum.eigenvectors * np.sqrt(points * values)
    matrix = scaled @ scaled.T
    rounding = EPS * np.sqrt(size) * points * values.max() or 1.0
    matrix[np.diag_indices(size)] += max(ridge, JITTER * rounding)
    return matrix


def _measure(
    matrix: np.ndarray,
    targets: np.ndarray,
    sizes: np.ndarray,
    rng: np.random.Generator,
    is_tuned: bool,
) -> Resampled:
    """The error at some rising sizes."""
    points, rows_each = len(targets), len(matrix) // len(targets)
    fit, most = (_tuned_fits, MOST_ORDERS_FOR_BEST) if is_tuned else (_nested_fits, MOST_ORDERS)
    orders = int(np.clip(ERRORS_WANTED / (points - sizes[-1]), FEWEST_ORDERS, most))
    by_order = np.empty((orders, len(sizes)))
    totals, counts = np.zeros((2, len(sizes), points))
    with progress_bar(orders, "learning curve", " orders", None) as bar:
        for means in by_order:
            order = rng.permutation(points)
            rows = (rows_each * order[:, None] + np.arange(rows_each)).ravel()
            columns = matrix[np.ix_(rows, rows[: rows_each * sizes[-1]])]
            residuals = fit(columns, targets[order].reshape(len(matrix), -1), sizes, rows_each)
            for i, (n, residual) in enumerate(zip(sizes, residuals, strict=True)):
                squares = (residual.reshape(points, -1)[n:] ** 2).sum(axis=1)
                means[i] = squares.mean()
                totals[i, order[n:]] += squares
                counts[i, order[n:]] += 1
            bar.update()
    # The orders are few, and so are the points that stand for all fresh ones.
    by_point = np.ma.masked_equal(counts, 0) ** -1 * totals
    variance = by_order.var(axis=0, ddof=1) / orders + by_point.var(axis=1) / by_point.count(axis=1)
    return Resampled(by_order.mean(axis=0), np.sqrt(np.asarray(variance)))


def _nested_fits(
    columns: np.ndarray, y: np.ndarray, sizes: np.ndarray, rows_each: int
) -> Iterator[np.ndarray]:
    """y less the fit to the first n points, for each n. `columns` are those of the largest fit."""
    fitted = columns.shape[1]
    top = linalg.cholesky(columns[:fitted], lower=True)
    factor = np.vstack([top, linalg.solve_triangular(top, columns[fitted:].T, lower=True).T])
    residual, white = y, linalg.solve_triangular(top, y[:fitted], lower=True)
    for last, n in itertools.pairwise([0, *sizes]):
        new = slice(rows_each * last, rows_each * n)
        residual = residual - factor[:, new] @ white[new]
        yield residual


def _tuned_fits(
    columns: np.ndarray, y: np.ndarray, sizes: np.ndarray, rows_each: int
) -> Iterator[np.ndarray]:
    """The same at the best ridge. Left out, a point has the residual (A⁻¹ᵢᵢ)⁻¹ (A⁻¹ y)ᵢ."""
    for n in sizes:
        fitted = rows_each * n
        values, vectors = np.linalg.eigh(columns[:fitted, :fitted])
        by_point, parts = vectors.reshape(n, rows_each, fitted), vectors.T @ y[:fitted]
        fits, errors = [], []
        # From the largest, which so wins the tie that a lone point gives.
        for ridge in RIDGES[::-1] * values.sum():
            inverses = 1 / (values + ridge)
            fits.append(vectors @ (inverses[:, None] * parts))
            blocks = (by_point * inverses) @ by_point.transpose(0, 2, 1)
            errors.append(np.sum(np.linalg.solve(blocks, fits[-1].reshape(n, rows_each, -1)) ** 2))
        yield y - columns[:, :fitted] @ fits[np.argmax(errors <= min(errors) * (1 + 1e-9))]


def _extrapolate(
    anchors: np.ndarray, mse: np.ndarray, errors: np.ndarray, sizes: np.ndarray
) -> Resampled:
    """The last octave's slope goes on. The error grows with its change from the octave before."""
    logs = np.log(np.maximum(mse, np.finfo(float).tiny))
    earlier, slope = np.diff(logs) / np.diff(np.log(anchors))
    reach = np.log(sizes / anchors[-1])
    values = mse[-1] * np.exp(min(slope, 0) * reach)
    share = errors[-1] / max(mse[-1], np.finfo(float).tiny)
    return Resampled(values, values * (share + (share + abs(slope - earlier)) * reach))
