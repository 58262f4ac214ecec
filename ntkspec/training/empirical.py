"""The tangent kernel of a finite network at its start, and its spectrum."""

import itertools
from typing import Any

import numpy as np

from ntkspec import arguments
from ntkspec.domains import Sphere, gegenbauer
from ntkspec.domains.points import cosines, require_points
from ntkspec.precision import training_dtype, working_in
from ntkspec.spectral.dispatch import warn_about
from ntkspec.spectral.estimate import Estimate
from ntkspec.spectral.result import Spectrum
from ntkspec.training import tangent
from ntkspec.training.model import build, embed, name_of

GROUPS = 16
SPARE_DEGREES = 4
MAX_POINTS = 8192


def empirical_kernel(
    network: Any, x: Any, *, width: int | None = None, seed: int = 0, dtype: Any = None
) -> np.ndarray:
    """The matrix ∇f(x_i)·∇f(x_j) of a finite network at its start. It tends to `ntk.gram(x)`.

    The arguments are those of `train`.

    Example:
        >>> net, x = ns.MLP(depth=1), ns.Sphere(2).sample(4)
        >>> bool(abs(ns.empirical_kernel(net, x, width=100_000) - net.ntk.gram(x)).max() < 0.1)
        True
    """
    rows, dtype = embed(network, x), training_dtype(dtype)
    with working_in(dtype):
        return tangent.gram(*build(network, rows, width, seed, dtype), rows)


def empirical_spectrum(
    network: Any,
    domain: Sphere,
    max_degree: int,
    *,
    width: int | None = None,
    seed: int = 0,
    dtype: Any = None,
    n: int | None = None,
) -> Spectrum:
    """A finite network's eigenvalues by degree: E[H(x, x′) P_k(x·x′)] for its empirical kernel H.

    That is the mean of ⟨Y, H Y⟩ over the harmonics Y of degree k, whether or not H is invariant
    under rotations. On S¹ and S² it comes from a grid, and its error from a second, coarser one.
    Elsewhere H is regressed on the P_k over all pairs of random points, and the error is four
    jackknife standard errors: likely, but not certain, to hold.

    Args:
        network: As for `train`, and so are `width`, `seed` and `dtype`.
        domain: The sphere.
        max_degree: The highest degree.
        n: The number of points, at most 8192. More of them resolve more degrees.

    Example:
        >>> s = ns.empirical_spectrum(ns.TwoLayerReLU(), ns.Sphere(1), max_degree=2, width=8000)
        >>> s.eigenvalues.round(2)
        array([0.18, 0.11, 0.03])
    """
    if not isinstance(domain, Sphere):
        raise TypeError(f"domain={domain!r} must be a Sphere(d)")
    degrees = domain.degrees(max_degree)
    top = int(degrees[-1])
    ample = {1: max(512, 48 * top), 2: 2048}.get(domain.d, 1024)
    n = min(ample, MAX_POINTS) if n is None else arguments.integer("n", n, 1, MAX_POINTS)
    needed = 2**domain.d * domain._dimension(top) * domain.d if domain.d <= 2 else 16 * GROUPS
    require_points(n, needed, top, domain)

    def kernel(x: np.ndarray) -> np.ndarray:
        return empirical_kernel(network, x, width=width, seed=seed, dtype=dtype)

    if domain.d <= 2:
        grids = (domain.grid(n), domain.grid(n // 2**domain.d))
        (values, trace), (coarse, _) = (_on_grid(kernel(x), x, w, top) for x, w in grids)
        errors = np.abs(values - coarse)
    else:
        x = domain.sample(n, seed)
        matrix = kernel(x)
        (values, errors), trace = _by_regression(matrix, x, domain, top), matrix.diagonal().mean()
    errors = errors + 16 * np.finfo(training_dtype(dtype)).eps * np.abs(values).max()
    name, null = f"empirical NTK of {name_of(network)}", np.zeros(top + 1, bool)
    result = Spectrum(
        name, domain, "empirical", degrees, null, float(trace), Estimate.of(values, errors)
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
