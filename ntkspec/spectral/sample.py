"""`sample_spectrum`: the eigenpairs of a kernel on the user's own points."""

from collections.abc import Sequence

import jax
import numpy as np
from jax.sharding import Mesh
from numpy.typing import ArrayLike, DTypeLike
from scipy import fft

from ntkspec.backend import placement
from ntkspec.backend.arrays import PyTree
from ntkspec.backend.precision import EPS
from ntkspec.boundary import arguments
from ntkspec.boundary.feedback import SpectrumWarning, warn
from ntkspec.boundary.layout import by_row
from ntkspec.kernels.formula import ALL_POWERS
from ntkspec.kernels.gram import Gram, KeptGram
from ntkspec.linalg import factorising, leading
from ntkspec.linalg.operator import Weighted
from ntkspec.models.model import Filter, Options
from ntkspec.objective import terms
from ntkspec.objective.objective import objective_of
from ntkspec.spectral.operators import gram_of, require_get
from ntkspec.spectral.sample_result import (
    CircleWaves,
    Columns,
    Eigenvectors,
    Origin,
    SampleSpectrum,
    solver_rounding,
)
from ntkspec.tangents.gram import TangentGram

DENSE_FOR_TOP = 3000


def sample_spectrum(
    kernel: object,
    x: PyTree = None,
    *,
    top: int | None = None,
    weights: ArrayLike | None = None,
    get: str | None = None,
    rtol: float = 1e-6,
    progress: bool | None = None,
    width: int | None = None,
    seed: int = 0,
    dtype: DTypeLike | None = None,
    trainable: Filter | None = None,
    devices: Sequence[jax.Device] | None = None,
) -> SampleSpectrum:
    """The eigenpairs of `gram / n` on the points `x`, largest first.

    A circle that is equally spaced to within 1e-6, in any order, is taken for the exact grid, and
    goes through an FFT. Other samples of up to 12,000 points are diagonalised whole. With `top`,
    larger ones go through LOBPCG, which needs only a few products with the matrix, and never
    stores it. It may miss a small negative eigenvalue.

    With `(params, terms)` in place of `(kernel, x)`, they are those of the loss's own kernel: each
    term's rows weigh its weight over its number of points. So rates are in that loss's units.

    Args:
        kernel: A `Kernel`; a neural-tangents `kernel_fn`; a function `k(x1, x2)` that gives a
            matrix, as scikit-learn's do; the Gram matrix itself; or a finite network as for
            `train`, with its `width`, `seed`, `dtype` and `trainable`, whose empirical kernel is
            meant. A stax triple is a finite network, and `triple[2]` its `kernel_fn`.
        x: The points, a row each. A matrix needs none.
        top: How many leading pairs to find; all by default.
        weights: The points' weights in the loss; equal by default. They are scaled to sum to 1,
            and the eigenvalues and rates are for that loss. A `Term` keeps its weights as they are.
        get: "ntk", the default, or "nngp", for a `kernel_fn`.
        rtol: LOBPCG stops once every residual is below this share of the largest eigenvalue.
        progress: Whether LOBPCG shows a bar; by default it does in a terminal.
        devices: Those that share a finite network's points, as for `empirical_kernel`. Of any other
            kernel they share the rows in LOBPCG's products, as in `forecast`.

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
    given, opened = (kernel, x, weights), (terms.Term,)
    with placement.sharing(devices, given, opened) as (mesh, (kernel, x, weights)):
        if terms.find(x) is None:
            gram = gram_of(kernel, x, get, options, mesh=mesh)
            w = arguments.sample_weights(weights, gram.points)
        else:
            require_get(get, "ntk", "a finite network")
            objective = objective_of(kernel, x, None, options, weights=weights)
            gram, w = TangentGram(objective.networks, mesh=mesh), objective.point_weights
            gram.linearisation.finite_outputs()
        unused = None if devices is None or isinstance(gram, TangentGram) else mesh
        return _spectrum_of(gram, w, weights, top, rtol, options.seed, progress, unused)


def _spectrum_of(
    gram: Gram,
    w: np.ndarray,
    weights: ArrayLike | None,
    top: int | None,
    rtol: float,
    seed: int,
    progress: bool | None,
    mesh: Mesh | None,
) -> SampleSpectrum:
    """`w` are the `weights` as the loss has them. A `mesh` is to share a kernel's matrix."""
    count = gram.size if top is None else arguments.integer("top", top, 1, gram.size)
    rtol = arguments.number("rtol", rtol, below=1)
    row_weights, places = by_row(w, gram.layouts), _places_on_grid(gram, w)
    operator = Weighted(gram, row_weights)
    vectors: Eigenvectors
    residuals, lowest = np.zeros(count), np.inf
    if places is not None:
        method, (values, vectors) = "fft", _by_fft(gram, places, count)
    elif top is None or gram.size <= max(DENSE_FOR_TOP, 5 * leading.block_size(count)):
        fix = "pass top=... for a few leading eigenpairs, which need little"
        values, columns = factorising.eigenpairs(operator, fix, count)
        method, vectors = "dense", Columns(columns)
        if gram.must_be_positive and count < gram.size:  # The leading pairs would not show it.
            every = np.linalg.eigvalsh(operator.matrix())
            _check_positive(gram, every.min(), every.max(), error=_entries_rounding(gram, every))
    else:
        if mesh is not None:
            operator = Weighted(KeptGram(gram, None, mesh), row_weights)
        found = leading.leading_eigenpairs(operator, count, rtol, seed, progress)
        values, columns, residuals, lowest = found
        method, vectors = "lobpcg", Columns(columns)
    if mesh is not None and method != "lobpcg":
        warn(
            f"devices is not used for {gram.name}, since it is diagonalised whole", SpectrumWarning
        )
    floor = solver_rounding(gram.size, values)
    if gram.rounding > EPS:
        floor += _entries_rounding(gram, values)
    residuals = np.maximum(residuals, floor) + gram.entry_error(w)
    _check_positive(gram, min(lowest, values.min()), values.max(), error=residuals.max())
    origin = Origin(
        layouts=gram.layouts,
        max_rank=gram.max_rank(w > 0),
        directions=gram.directions,
        powers=gram.profile.powers if gram.profile else ALL_POWERS,
        weights_sum=arguments.weights_sum(weights, w),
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


def _entries_rounding(gram: Gram, values: np.ndarray) -> float:
    """How far it can move an eigenvalue. An entry rounds as the diagonal does."""
    return 4 * gram.rounding * float(np.abs(values).sum())


def _check_positive(gram: Gram, lowest: float, highest: float, error: float) -> None:
    if defect := gram.negativity(lowest, highest, noise=2 * error):
        if gram.must_be_positive:
            raise ValueError(defect)
        warn(defect, SpectrumWarning)


def _by_fft(gram: Gram, places: np.ndarray, count: int) -> tuple[np.ndarray, CircleWaves]:
    assert gram.profile is not None
    n = gram.points
    k = np.arange(n) - (n - 1) // 2
    half = np.cos(2 * np.pi * np.arange(n // 2 + 1) / n)
    values = fft.irfft(gram.profile.values(half), n)[np.abs(k)]
    order = np.argsort(-values, kind="stable")[:count]
    return values[order], CircleWaves(k[order], places)


def _places_on_grid(gram: Gram, weights: np.ndarray) -> np.ndarray | None:
    """Each point's index, if the points are equally spaced on a circle, to float32's rounding."""
    x = gram.directions
    if gram.profile is None or x is None or x.shape[1] != 2 or np.ptp(weights):
        return None
    n, angles = len(x), np.arctan2(x[:, 1], x[:, 0])
    steps = (angles - angles[0]) * n / (2 * np.pi)
    places = np.round(steps).astype(np.int64) % n
    regular = np.abs(steps - np.round(steps)).max() * 2 * np.pi / n < 1e-6
    return places if regular and len(np.unique(places)) == n else None
