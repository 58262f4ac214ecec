"""Gaussian moments of an activation with kinks, integrated between them.

Take two inputs u and v by their difference and their mean, which are independent. For one
difference, each kink of u or of v is a point at which to split the integral over the mean. The
integral over the difference is split where two such points meet. Every piece gets a tanh-sinh
rule, which stays accurate where a power such as z^0.75 ends it.

That is too slow for each entry of a kernel. So the moments are tabulated once, as Chebyshev series
in asinh(atanh ρ), in which their singularities at ρ = ±1 are far away.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from scipy import special

from ntkspec.backend.arrays import Array, PyTree
from ntkspec.backend.precision import EPS
from ntkspec.kernels.functions import Elementwise, with_slope

AT_END_WITHIN = 8  # roundings, by which a correlation of ±1 may be off
SPAN = float(np.arcsinh(np.arctanh(1 - AT_END_WITHIN * EPS)))
# The nodes are tanh(BULK · sinh t). The usual π/2 would leave too few for the bell in the middle.
BULK, LAST_T = 0.6, 4.7


class Rule(NamedTuple):
    """The nodes in each piece, the terms of a series, and the standard deviations covered."""

    nodes: int
    terms: int
    reach: float


# Each one checks the next.
RULES = (
    Rule(76, 192, 9.0),
    Rule(96, 256, 9.5),
    Rule(160, 288, 11.0),
    Rule(256, 320, 12.5),
)


class ChebyshevSeries(NamedTuple):
    """E φ(u)φ(v) and E φ′(u)φ′(v) for one variance, in the last axis of each array.

    Attributes:
        ends: At ρ = 1 and at ρ = −1.
        series: The Chebyshev coefficients in between.
    """

    ends: Array
    series: Array

    @property
    def variance(self) -> Array:
        """The activation's mean square E φ(u)², as a scalar."""
        return self.ends[0, 0]

    def padded(self, terms: int) -> "ChebyshevSeries":
        """Each layer's with this many terms, so that it shares another's compiled code."""
        padding = ((0, 0), (0, terms - self.series.shape[1]), (0, 0))
        return self._replace(series=np.pad(self.series, padding))

    def at(self, rho: jax.Array) -> jax.Array:
        """The two moments, along a new first axis."""
        eps = jnp.finfo(rho.dtype).eps
        at_end = jnp.abs(rho) >= 1 - AT_END_WITHIN * eps
        # At an end the series' own slope is noise, so that of a short chord stands in.
        chords = np.array([1, -1], rho.dtype) * eps**0.5
        both = self._between(jnp.append(np.sign(chords) - chords, jnp.where(at_end, 0, rho)))
        slopes, between = (self.ends - both[:, :2].T) / chords[:, None], both[:, 2:]
        side, moved = jnp.where(rho > 0, 0, 1), rho - jax.lax.stop_gradient(rho)
        ends = self.ends.T[:, side] + jax.lax.stop_gradient(slopes).T[:, side] * moved[None]
        return jnp.where(at_end[None], ends, between.reshape(2, *rho.shape))

    def _between(self, rho: jax.Array) -> jax.Array:
        """By Clenshaw's recurrence, for a vector."""
        place = (jnp.arcsinh(jnp.arctanh(rho)) / SPAN)[None]

        def step(pair: PyTree, term: Array) -> tuple[PyTree, None]:
            return (term[:, None] + 2 * place * pair[0] - pair[1], pair[0]), None

        zeros = jnp.zeros((2, len(rho)), rho.dtype)
        (last, before), _ = jax.lax.scan(step, (zeros, zeros), self.series, reverse=True, unroll=8)
        return last - place * before


def tabulate(
    function: Elementwise, kinks: tuple[float, ...], q: jax.Array, how: Rule
) -> ChebyshevSeries:
    """The moments for inputs of the variance q."""
    places, to_series = _chebyshev(how.terms)
    gaps = special.expit(-2 * np.sinh(SPAN * np.abs(places)))  # (1 − |ρ|) / 2

    @jax.checkpoint
    def between(case: jax.Array) -> jax.Array:
        return _CorrelatedInputs(function, kinks, q, case[0], how).moments(gap=case[1])

    def at_end(sign: jax.Array) -> jax.Array:
        return _CorrelatedInputs(function, kinks, q, sign, how).given(jnp.zeros(1, q.dtype), q)[
            :, 0
        ]

    values = jax.lax.map(between, jnp.asarray(np.column_stack([np.sign(places), gaps]), q.dtype))
    ends = jax.lax.map(at_end, jnp.array([1, -1], q.dtype))
    # Without its mean, the table is smaller, and so is the rounding of these sums.
    mean = values.mean(axis=0, keepdims=True)
    series = jnp.matmul(to_series.astype(q.dtype), values - mean, precision="highest")
    return ChebyshevSeries(ends, series.at[:1].add(mean))


class _CorrelatedInputs(NamedTuple):
    """Inputs u and sign · v of the variance q, where u and v have no negative correlation.

    The nodes carry no gradient, so that one in q passes through the densities alone.
    """

    function: Elementwise
    kinks: tuple[float, ...]
    q: jax.Array
    sign: jax.Array
    how: Rule

    def moments(self, gap: jax.Array) -> jax.Array:
        """The two moments at the correlation 1 − 2 gap."""
        variance = 4 * gap * self.q
        reach = self.how.reach * jnp.sqrt(jax.lax.stop_gradient(variance))
        same, opposite = self._meetings()
        edges = jnp.clip(jnp.where(self.sign > 0, same, opposite).astype(gap.dtype), -reach, reach)
        differences, weights = (a.ravel() for a in _rule(edges, jnp.diff(edges), self.how.nodes))
        inner = self.given(differences, (1 - gap) * self.q)
        return (inner * (weights * _density(differences, variance))[None]).sum(axis=1)

    def _meetings(self) -> list[np.ndarray]:
        """For each sign, the u − v at which two kinks meet, and the two infinite ends."""
        kinks = np.array(self.kinks)
        both = [np.unique(np.append(kinks[:, None] - sign * kinks, -np.inf)) for sign in (1, -1)]
        count = max(map(len, both)) + 1
        return [np.pad(each, (0, count - len(each)), constant_values=np.inf) for each in both]

    def given(self, differences: jax.Array, variance: jax.Array) -> jax.Array:
        """The two moments for each u − v, if their mean has this variance."""
        difference = differences[:, None]
        reach = self.how.reach * jnp.sqrt(jax.lax.stop_gradient(variance))
        kinks = jnp.tile(jnp.array(self.kinks, difference.dtype), (len(difference), 1))
        bounds = jnp.array([[-1, 1]], difference.dtype) * reach
        # Both inputs are kept for each edge, so that each has all its digits near its own kinks.
        u = jnp.hstack([bounds + difference / 2, kinks, self.sign * kinks + difference])
        v = jnp.hstack([bounds - difference / 2, kinks - difference, self.sign * kinks])
        u, v = jax.lax.sort([jnp.clip(each, each[:, :1], each[:, 1:2]) for each in (u, v)])
        lengths = jnp.diff(u)
        (u, weights), (v, _) = (_rule(edges, lengths, self.how.nodes) for edges in (u, v))
        weights *= _density((u + v) / 2, variance)
        products = (a * b for a, b in zip(self._at(u), self._at(self.sign * v), strict=True))
        return jnp.stack([(product * weights).sum(axis=(1, 2)) for product in products])

    def _at(self, u: jax.Array) -> tuple[jax.Array, jax.Array]:
        """φ and φ′. A node that rounds onto a kink weighs nothing, but may have no slope."""
        values, slopes = with_slope(self.function, u)
        on_kink = functools.reduce(jnp.logical_or, (u == kink for kink in self.kinks))
        return values, jnp.where(on_kink, 0, slopes)


def _density(x: jax.Array, variance: jax.Array) -> jax.Array:
    return jnp.exp(-(x**2) / (2 * variance)) / jnp.sqrt(2 * np.pi * variance)


def _rule(edges: jax.Array, lengths: jax.Array, size: int) -> tuple[jax.Array, jax.Array]:
    """Nodes and weights, along a new last axis. Each node is measured from its nearer edge."""
    t, step = np.linspace(-LAST_T, LAST_T, size, retstep=True)
    share = special.expit(-2 * BULK * np.sinh(np.abs(t)))
    weights = 2 * BULK * np.cosh(t) * share * (1 - share) * step
    offsets = jnp.tensordot(lengths, (-np.sign(t) * share).astype(edges.dtype), axes=0)
    nearer = jnp.concatenate(
        [jnp.repeat(each[..., None], size // 2, -1) for each in (edges[..., :-1], edges[..., 1:])],
        axis=-1,
    )
    return nearer + offsets, jnp.tensordot(lengths, weights.astype(edges.dtype), axes=0)


def _chebyshev(size: int) -> tuple[np.ndarray, np.ndarray]:
    """Chebyshev's points from 1 down to −1, and the matrix from values there to coefficients."""
    odd = 2 * np.arange(size) + 1
    # Whole turns are taken off exactly, since a large angle's cosine has lost digits.
    matrix = np.cos(np.outer(np.arange(size), odd) % (4 * size) * np.pi / (2 * size)) * 2 / size
    matrix[0] /= 2
    return np.cos(odd * np.pi / (2 * size)), matrix
