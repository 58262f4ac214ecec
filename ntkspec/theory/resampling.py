"""A learning curve from a sample: kernel regression on some of its points, tested on the rest.

With L Lᵀ the Gram matrix in a random order and z = L⁻¹ y, the fit to the first n points predicts
Σ_{k < n} L[j, k] z[k] at any later point j. So one Cholesky factor serves every n.
"""

import itertools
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


class Resampled(NamedTuple):
    """The mean squared error at each n, and its standard error."""

    test_mse: np.ndarray
    errors: np.ndarray


def resampled_curve(
    spectrum: SampleSpectrum, y: object, sizes: np.ndarray, ridge: float, seed: int
) -> Resampled:
    """Measures the curve as far as the sample allows, and extrapolates the rest with a warning."""
    spectrum.require_no_terms("a learning curve")
    points = len(spectrum.weights)
    if points < FEWEST_POINTS:
        raise ValueError(
            f"a learning curve needs {FEWEST_POINTS} points, and the sample has {points}"
        )
    targets = spectrum.origin.layouts[0].for_targets(y).read("y", y)
    matrix, most = _gram_matrix(spectrum, ridge), int(MOST_FITTED * points)
    beyond = sizes > most
    anchors = np.multiply(LAW_FROM, most).astype(int)
    measured = np.union1d(sizes[~beyond], anchors if beyond.any() else sizes)
    mse, errors = _measure(matrix, targets, measured, np.random.default_rng(seed))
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
    matrix: np.ndarray, targets: np.ndarray, sizes: np.ndarray, rng: np.random.Generator
) -> Resampled:
    """The error at some rising sizes."""
    points, rows_each = len(targets), len(matrix) // len(targets)
    orders = int(np.clip(ERRORS_WANTED / (points - sizes[-1]), FEWEST_ORDERS, MOST_ORDERS))
    by_order = np.empty((orders, len(sizes)))
    totals, counts = np.zeros((2, len(sizes), points))
    with progress_bar(orders, "learning curve", " orders", None) as bar:
        for means in by_order:
            order = rng.permutation(points)
            rows = (rows_each * order[:, None] + np.arange(rows_each)).ravel()
            fitted = rows_each * sizes[-1]
            columns = matrix[np.ix_(rows, rows[:fitted])]
            top = linalg.cholesky(columns[:fitted], lower=True)
            factor = np.vstack(
                [top, linalg.solve_triangular(top, columns[fitted:].T, lower=True).T]
            )
            residual = targets[order].reshape(len(matrix), -1)
            white = linalg.solve_triangular(top, residual[:fitted], lower=True)
            for i, (last, n) in enumerate(itertools.pairwise([0, *sizes])):
                new = slice(rows_each * last, rows_each * n)
                residual = residual - factor[:, new] @ white[new]
                squares = (residual.reshape(points, -1)[n:] ** 2).sum(axis=1)
                means[i] = squares.mean()
                totals[i, order[n:]] += squares
                counts[i, order[n:]] += 1
            bar.update()
    # The orders are few, and so are the points that stand for all fresh ones.
    by_point = np.ma.masked_equal(counts, 0) ** -1 * totals
    variance = by_order.var(axis=0, ddof=1) / orders + by_point.var(axis=1) / by_point.count(axis=1)
    return Resampled(by_order.mean(axis=0), np.sqrt(np.asarray(variance)))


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
