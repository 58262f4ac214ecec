"""Gauss quadrature of a kernel's values against Gegenbauer polynomials."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from ntkspec.backend.arrays import PyTree, Scalar
from ntkspec.backend.precision import EPS, float64
from ntkspec.boundary.feedback import progress_bar
from ntkspec.domains import gegenbauer
from ntkspec.kernels.profile import Profile
from ntkspec.spectral.result import Estimate

DEGREES_PER_CALL = 128
MAX_SPLITS = 4096
# A rule is padded to a power of two, with room for some splits, so that few shapes are compiled.
FEWEST_NODES = 2048

OfAngles = Callable[[np.ndarray], np.ndarray]
Pair = tuple[jax.Array, jax.Array]


def scan_degrees(
    d: Scalar,
    t: jax.Array,
    start: Scalar,
    pair: Pair,
    length: int,
    use: Callable[[jax.Array], PyTree],
) -> tuple[Pair, PyTree]:
    """Applies `use` to P_k(t) for `length` degrees from `start`; `pair` is (P_{k−1}, P_k) there."""

    def step(pair: Pair, k: jax.Array) -> tuple[Pair, PyTree]:
        previous, current = pair
        # At k = 0 the recurrence's second term vanishes, but on the circle it would read 0/0.
        following = gegenbauer.next_polynomial(k, jnp.where(k == 0, 2, d), t, current, previous)
        return (current, following), use(current)

    return jax.lax.scan(step, pair, start + jnp.arange(length, dtype=t.dtype))


@jax.jit
def _next_sums(
    d: Scalar, t: jax.Array, rows: jax.Array, start: Scalar, pair: Pair
) -> tuple[Pair, PyTree]:
    def use(p: jax.Array) -> jax.Array:
        return jnp.stack([rows[0] @ p, rows[1] @ jnp.abs(p), rows[2] @ jnp.abs(p)])

    return scan_degrees(d, t, start, pair, DEGREES_PER_CALL, use)


def _integrate(
    d: int,
    max_degree: int,
    t: np.ndarray,
    weighted: np.ndarray,
    slack: np.ndarray,
    progress: bool | None,
) -> tuple[np.ndarray, np.ndarray]:
    """Σ weighted · P_k, and a bound on its error from `slack` in each term and from rounding."""
    padding = max(FEWEST_NODES, 1 << (t.size - 1).bit_length()) - t.size
    rows = np.pad([a.ravel() for a in (weighted, np.abs(weighted), slack)], ((0, 0), (0, padding)))
    sums = []
    with float64(), progress_bar(max_degree + 1, "quadrature", " degrees", progress) as bar:
        nodes, terms = jnp.asarray(np.pad(t.ravel(), (0, padding))), jnp.asarray(rows)
        pair = (nodes, jnp.ones_like(nodes))
        for start in range(0, max_degree + 1, DEGREES_PER_CALL):
            pair, block = _next_sums(float(d), nodes, terms, float(start), pair)
            sums.append(np.asarray(block))
            bar.update(min(DEGREES_PER_CALL, max_degree + 1 - start))
    values, sizes, errors = np.concatenate(sums)[: max_degree + 1].T
    # A node's last bit moves P_k by about k ε, and the density by up to d ε.
    return values, errors + EPS * (32 + np.arange(max_degree + 1) + d) * sizes


def _refine(profile: OfAngles, d: int, edges: np.ndarray) -> list[np.ndarray]:
    """Halves panels until the profile is a polynomial on each, or what is left does not count.

    Returns the nodes' angles, weights, values and misfits, a row per panel.
    """
    left, right = edges[:-1], edges[1:]
    finished, splits, scale = [], 0, 0.0
    while left.size:
        angles, weights = gegenbauer.angle_rule(d, left, right)
        samples = profile(np.column_stack([angles, left, right]))
        misfits = gegenbauer.panel_misfits(samples)
        scale = scale or float(np.abs(samples).max())
        noise = 64 * EPS * np.abs(samples).max(axis=1)
        split = (misfits > noise) & (misfits * weights.sum(axis=1) > 2 * EPS * scale)
        split &= right - left > 1e-14
        splits += split.sum()
        split &= splits <= MAX_SPLITS
        finished.append([a[~split] for a in (angles, weights, samples[:, :-2], misfits[:, None])])
        middle = (left + right)[split] / 2
        left, right = np.concatenate([left[split], middle]), np.concatenate([middle, right[split]])
    return [np.concatenate(parts) for parts in zip(*finished, strict=True)]


def over_angles(
    profile: OfAngles,
    uncertainty: OfAngles | None,
    d: int,
    max_degree: int,
    progress: bool | None,
    panels: int = 32,
) -> tuple[np.ndarray, np.ndarray]:
    """E[profile(θ) P_k(cos θ)] and its errors, by an adaptive Gauss rule in the angle.

    ReLU kernels have square-root ends in t but are analytic in θ, so that this rule converges
    exponentially. Halving panels keeps that so across kinks and jumps.
    """
    edges = gegenbauer.panel_edges(d, max_degree, panels)
    angles, weights, values, misfits = _refine(profile, d, edges)
    slack = 2 * misfits + (uncertainty(angles) if uncertainty else 0)
    return _integrate(d, max_degree, np.cos(angles), weights * values, weights * slack, progress)


def of_cosines(kernel: Profile, cosines: OfAngles) -> tuple[OfAngles, OfAngles | None]:
    """A kernel's values and their uncertainty, as functions of what gives the cosines."""
    bound = kernel.uncertainty
    return (
        lambda angles: kernel.values(cosines(angles)),
        (lambda angles: bound(cosines(angles))) if bound else None,
    )


def in_angle(kernel: Profile, d: int, max_degree: int, progress: bool | None) -> Estimate:
    """The eigenvalues by the rule in the angle."""
    return Estimate.of(*over_angles(*of_cosines(kernel, np.cos), d, max_degree, progress))


def in_cosine(
    kernel: Profile, d: int, max_degree: int, nodes: int, progress: bool | None
) -> Estimate:
    """The eigenvalues by the plain Gauss–Gegenbauer rule in t.

    It converges as a power for ReLU kernels and erratically at a jump, so two node counts say
    little about its error. Its distance from the rule in the angle does.
    """
    t, weights = gegenbauer.cosine_rule(d, nodes)
    values, _ = _integrate(d, max_degree, t, weights * kernel.values(t), np.zeros(nodes), progress)
    better, errors = over_angles(*of_cosines(kernel, np.cos), d, max_degree, progress)
    return Estimate.of(values, np.abs(values - better) + errors)
