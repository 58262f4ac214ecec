"""`sample_spectrum`: the eigenpairs of a kernel on the user's own points."""

import warnings

import numpy as np
from numpy.typing import ArrayLike, DTypeLike
from scipy import fft
from scipy.sparse.linalg import lobpcg

from ntkspec.backend.arrays import PyTree
from ntkspec.backend.precision import EPS
from ntkspec.boundary import arguments
from ntkspec.boundary.feedback import SpectrumWarning, progress_bar, warn
from ntkspec.kernels import algebra
from ntkspec.kernels.formula import ALL_POWERS
from ntkspec.kernels.gram import Gram
from ntkspec.networks.model import Options
from ntkspec.networks.trainable import Filter
from ntkspec.spectral.operators import gram_of
from ntkspec.spectral.sample_result import Origin, SampleSpectrum, solver_rounding
from ntkspec.spectral.vectors import Columns, Eigenvectors, Waves

DENSE_FOR_TOP = 3000
ROUNDS, ITERATIONS_PER_ROUND = 12, 4
# A negative eigenvalue above this share of the largest is more than a square-root end's noise.
NEGATIVE_ABOVE = 1e-6


def sample_spectrum(
    kernel: object,
    x: PyTree = None,
    *,
    top: int | None = None,
    weights: ArrayLike | None = None,
    get: str = "ntk",
    rtol: float = 1e-6,
    progress: bool | None = None,
    width: int | None = None,
    seed: int = 0,
    dtype: DTypeLike | None = None,
    trainable: Filter | None = None,
) -> SampleSpectrum:
    """The eigenpairs of `gram / n` on the points `x`, largest first.

    An equally spaced circle, in any order, goes through an FFT. Other samples of up to 12,000
    points are diagonalised whole. With `top`, larger ones go through SciPy's LOBPCG, which needs
    only products with the matrix, and never stores it.

    Args:
        kernel: A `Kernel`; a neural-tangents `kernel_fn`, or a stax triple, which stands for its
            `kernel_fn`; a function `k(x1, x2)` that gives a matrix, as scikit-learn's do; the Gram
            matrix itself; or a finite network as for `train`, with its `width`, `seed`, `dtype`
            and `trainable`, whose empirical kernel is meant.
        x: The points, a row each. A matrix needs none.
        top: How many leading pairs to find; all by default.
        weights: The points' weights in the loss; equal by default.
        get: "ntk" or "nngp", for a `kernel_fn`.
        rtol: LOBPCG stops once every residual is below this share of the largest eigenvalue.
        progress: Whether LOBPCG shows a bar; by default it does in a terminal.

    Returns:
        The `SampleSpectrum`, with `eigenvalues` of shape (pairs,), and `eigenvectors` of shape
        (points · outputs, pairs).

    Raises:
        ValueError: If the kernel is not symmetric, or a matrix is not positive semi-definite.

    Warns:
        SpectrumWarning: If any other kernel is not positive semi-definite on these points.

    Example:
        >>> x, _ = ns.Sphere(1).grid(16)
        >>> s = ns.sample_spectrum(ns.TwoLayerReLU(bias=False).ntk, x)
        >>> sorted(set(s.degrees[s.null].tolist()))
        [3, 5, 7]
        >>> ns.sample_spectrum(lambda a, b: a @ b.T, x, top=2).eigenvalues
        array([0.5, 0.5])
    """
    options = Options(width=width, seed=seed, dtype=dtype, trainable=trainable)
    gram = gram_of(kernel, x, get, options)
    count = gram.size if top is None else arguments.integer("top", top, 1, gram.size)
    w, rtol = (
        arguments.sample_weights(weights, gram.points),
        arguments.number("rtol", rtol, below=1),
    )
    root = np.sqrt(np.repeat(w, gram.outputs))[:, None]
    places = None if np.ptp(w) else _places_on_grid(gram)
    vectors: Eigenvectors
    residuals = np.zeros(count)
    if places is not None:
        method, (values, vectors) = "fft", _by_fft(gram, places, count)
    elif top is None or gram.size <= max(DENSE_FOR_TOP, 5 * _block_size(count)):
        method, (values, vectors) = "dense", _dense(gram, root, count)
    else:
        method, (values, vectors, residuals) = "lobpcg", _leading(gram, root, count, rtol, progress)
    floor = solver_rounding(gram.size, values)
    if gram.rounding > EPS:
        floor += 4 * gram.rounding * np.abs(values).sum()  # An entry rounds as the diagonal does.
    residuals = np.maximum(residuals, floor) + gram.entry_error(w)
    _check_positive(gram, values, residuals)
    origin = Origin(
        output_shape=gram.output_shape,
        max_rank=gram.max_rank(w > 0),
        directions=gram.directions,
        powers=gram.profile.powers if gram.profile else ALL_POWERS,
    )
    return SampleSpectrum(
        name=gram.name,
        method=method,
        estimates=values,
        residuals=residuals,
        weights=w,
        vectors=vectors,
        origin=origin,
    )


def _check_positive(gram: Gram, values: np.ndarray, residuals: np.ndarray) -> None:
    lowest, largest = values.min(), np.abs(values).max()
    if lowest < -max(NEGATIVE_ABOVE * largest, 2 * residuals.max()):
        message = (
            f"{gram.name} is not positive definite on these points: gram / n has the eigenvalue "
            f"{lowest:.3g}, and its largest is {values.max():.3g}"
        )
        if gram.must_be_positive:
            raise ValueError(message)
        warn(message, SpectrumWarning)


def _by_fft(gram: Gram, places: np.ndarray, count: int) -> tuple[np.ndarray, Waves]:
    assert gram.profile is not None
    n = gram.points
    k = np.arange(n) - (n - 1) // 2
    half = np.cos(2 * np.pi * np.arange(n // 2 + 1) / n)
    values = fft.irfft(gram.profile.values(half), n)[np.abs(k)]
    order = np.argsort(-values, kind="stable")[:count]
    return values[order], Waves(k[order], places)


def _dense(gram: Gram, root: np.ndarray, count: int) -> tuple[np.ndarray, Columns]:
    fix = "pass top=... for a few leading eigenpairs, which need little"
    values, vectors, every = algebra.eigenpairs(gram, root.ravel(), fix, count)
    if gram.must_be_positive and count < gram.size:  # The leading pairs would not show it.
        _check_positive(gram, every, 4 * gram.rounding * np.abs(every).sum(keepdims=True))
    return values, Columns(vectors)


def _places_on_grid(gram: Gram) -> np.ndarray | None:
    """Each point's index, if the points are equally spaced on a circle, to float32's rounding."""
    x = gram.directions
    if gram.profile is None or x is None or x.shape[1] != 2:
        return None
    n, angles = len(x), np.arctan2(x[:, 1], x[:, 0])
    steps = (angles - angles[0]) * n / (2 * np.pi)
    places = np.round(steps).astype(np.int64) % n
    regular = np.abs(steps - np.round(steps)).max() * 2 * np.pi / n < 1e-6
    return places if regular and len(np.unique(places)) == n else None


def _block_size(count: int) -> int:
    """Eigenvalues come in clusters of one degree, which a block must span to converge fast.
    Spare vectors cost little beside the kernel's entries."""
    return count + max(108, count // 2)


def _leading(
    gram: Gram, root: np.ndarray, count: int, rtol: float, progress: bool | None
) -> tuple[np.ndarray, Columns, np.ndarray]:
    """The leading eigenvalues, eigenvectors and residuals, from products with the matrix."""
    n, size = len(root), _block_size(count)
    arguments.require_memory(160 * n * size, f"top={count} on {n:,} points", "ask for fewer")
    with progress_bar(None, "Gram matrix", " blocks", progress) as bar:

        def times(vectors: np.ndarray) -> np.ndarray:
            return root * gram.times(root * vectors, bar.update)

        vectors = np.linalg.qr(times(np.random.default_rng(0).standard_normal((n, size))))[0]
        # LOBPCG would wait for the spare vectors too, so it runs a few iterations at a time.
        for _ in range(ROUNDS):
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                values, vectors, history = lobpcg(
                    times,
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
    return values[:count], Columns(vectors[:, :count].copy()), residuals
