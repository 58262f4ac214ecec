"""A finite network's eigenvalues by degree, from its tangent kernel at its start."""

import itertools

import numpy as np
from numpy.typing import DTypeLike

from ntkspec.boundary import arguments
from ntkspec.domains import Sphere, gegenbauer
from ntkspec.domains.points import cosines, require_points
from ntkspec.domains.sphere import require_sphere
from ntkspec.models import libraries
from ntkspec.models.model import Filter, Options
from ntkspec.spectral.result import Estimate, Spectrum, warn_about
from ntkspec.tangents.building import build
from ntkspec.tangents.gram import TangentGram

GROUPS = 16
SPARE_DEGREES = 4
MAX_POINTS = 8192


def empirical_spectrum(
    network: object,
    domain: Sphere,
    max_degree: int,
    *,
    width: int | None = None,
    seed: int = 0,
    dtype: DTypeLike | None = None,
    n: int | None = None,
    trainable: Filter | None = None,
) -> Spectrum:
    """A finite network's eigenvalues by degree: E[H(x, x′) P_k(x·x′)] for its empirical kernel H.

    That is the mean of ⟨Y, H Y⟩ over the harmonics Y of degree k, whether or not H is invariant
    under rotations. On S¹ and S² it comes from a grid, and its error from a second, coarser one.
    Elsewhere H is regressed on the P_k over all pairs of random points, and the error is four
    jackknife standard errors: likely, but not certain, to hold.

    Args:
        network: As for `curvature`, and so are `width`, `seed`, `dtype` and `trainable`.
        domain: The sphere.
        max_degree: The highest degree.
        n: The number of points, at most 8192. More of them resolve more degrees.

    Returns:
        A `Spectrum`, whose arrays have shape (max_degree + 1,).

    Example:
        >>> s = ns.empirical_spectrum(ns.TwoLayerReLU(), ns.Sphere(1), max_degree=2, width=8000)
        >>> s.eigenvalues.round(2)
        array([0.18, 0.11, 0.03])
    """
    require_sphere(
        domain,
        hint=". For coordinates, record the outputs of forecast(...).predict(step) in a Monitor; "
        "for other data, use sample_spectrum",
    )
    degrees = domain.degrees(max_degree)
    top = int(degrees[-1])
    ample = {1: max(512, 48 * top), 2: 2048}.get(domain.d, 1024)
    n = min(ample, MAX_POINTS) if n is None else arguments.integer("n", n, 1, MAX_POINTS)
    needed = 2**domain.d * domain.count_harmonics(top) * domain.d if domain.d <= 2 else 16 * GROUPS
    require_points(n, needed, top, domain)

    options = Options(width=width, seed=seed, dtype=dtype, trainable=trainable)
    x, weights = domain.grid(n) if domain.d <= 2 else (domain.sample(n, options.seed), None)
    finite = build(libraries.adopt(network), x, options)
    finite.require_one_output("empirical_spectrum")
    gram = TangentGram([finite])
    matrix = gram.matrix()
    if weights is not None:
        values, trace = _on_grid(matrix, x, weights, top)
        x, weights = domain.grid(n // 2**domain.d)
        coarse, _ = _on_grid(TangentGram([finite.on(x)]).matrix(), x, weights, top)
        errors = np.abs(values - coarse)
    else:
        (values, errors), trace = _by_regression(matrix, x, domain, top), matrix.diagonal().mean()
    result = Spectrum(
        name=gram.name,
        domain=domain,
        method="empirical",
        degrees=degrees,
        null=np.zeros(top + 1, bool),
        trace=float(trace),
        log_estimate=Estimate.of(values, errors + 16 * gram.rounding * np.abs(values).max()),
    )
    warn_about(result, "a larger n would help, and `estimates` has the rough values")
    return result


def _on_grid(
    matrix: np.ndarray, x: np.ndarray, w: np.ndarray, top: int
) -> tuple[np.ndarray, float]:
    polynomials = gegenbauer.polynomials(x.shape[1] - 1, cosines(x, x))
    values = [w @ (matrix * p) @ w for p in itertools.islice(polynomials, top + 1)]
    return np.array(values), w @ matrix.diagonal()


def _by_regression(
    matrix: np.ndarray, x: np.ndarray, domain: Sphere, top: int
) -> tuple[np.ndarray, np.ndarray]:
    """A plain average over pairs would leave the low degrees as noise in the high ones."""
    size = top + 1 + SPARE_DEGREES
    scales = np.exp(np.minimum(domain.log_multiplicities(np.arange(size)) / 2, 150))
    groups = np.array_split(np.arange(len(x)), GROUPS)
    normal = np.zeros((GROUPS, GROUPS, size, size + 1))
    for a, b in itertools.combinations(range(GROUPS), 2):
        polynomials = gegenbauer.polynomials(domain.d, (x[groups[a]] @ x[groups[b]].T).ravel())
        design = scales[:, None] * np.array(list(itertools.islice(polynomials, size)))
        targets = matrix[np.ix_(groups[a], groups[b])].ravel()
        normal[a, b] = design @ np.vstack([design, targets]).T

    def fit(equations: np.ndarray) -> np.ndarray:
        return (np.linalg.lstsq(equations[:, :-1], equations[:, -1])[0] / scales)[: top + 1]

    total = normal.sum(axis=(0, 1))
    without = [fit(total - normal[g].sum(axis=0) - normal[:, g].sum(axis=0)) for g in range(GROUPS)]
    return fit(total), 4 * np.sqrt(GROUPS - 1) * np.std(without, axis=0)
