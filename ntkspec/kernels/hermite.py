"""Gaussian moments of any activation, from its Hermite expansion.

For two inputs with the correlation ρ, E φ(u)φ(v) = Σ a_n b_n ρⁿ, where a and b are the expansions
at their two variances. neural-tangents' `ElementwiseNumerical` takes a double sum for every entry
instead, and has no estimate of its error.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ntkspec.backend.arrays import PyTree
from ntkspec.kernels.functions import Elementwise, clipped, safe_root, with_slope
from ntkspec.kernels.tangents import Covariances, Layer, kernel_layer

TERMS = 2048
NODES = 2**14


class Resolution(NamedTuple):
    """The trapezoid rule's step and offset, and the share of the series' tail that is kept."""

    step: float
    offset: float
    tail: float


FINE = Resolution(1 / 640, 0.5, 1.0)
# Their differences from FINE bound the errors of the truncation and of the rule. The rule's error
# at a kink depends on where the nodes fall, so it takes two rules not to miss it by chance.
ROUGH = (FINE._replace(tail=0.0), Resolution(1 / 163, 0.0, 1.0), Resolution(1 / 149, 0.37, 1.0))
MARGINS = (1.0, 2.0, 2.0)  # The first difference brackets its error; the others estimate.


# Rows of several lengths need an expansion each, and get a shorter rule. Its nodes are symmetric.
NODES_ON_ROWS = 2**12
FINE_ON_ROWS, ROUGH_ON_ROWS = Resolution(1 / 160, 0.5, 1.0), Resolution(1 / 113, 0.5, 0.0)


def _rule(size: int, how: Resolution, dtype: np.dtype) -> tuple[jax.Array, jax.Array]:
    """Nodes and weights of the trapezoid rule for a standard normal."""
    x = (jnp.arange(size, dtype=dtype) - size // 2 + how.offset) * how.step
    return x, jnp.exp(-(x**2) / 2) * how.step / (2 * jnp.pi) ** 0.5


def _map_polynomials(use: Elementwise, x: jax.Array, weights: jax.Array) -> jax.Array:
    """Applies `use` to the weights times each orthonormal Hermite polynomial, up to `TERMS`."""

    def step(pair: PyTree, n: jax.Array) -> tuple[PyTree, jax.Array]:
        previous, current = pair
        following = (x * current - jnp.sqrt(n) * previous) / jnp.sqrt(n + 1)
        return (current, following), use(current)

    # Two steps at a time leave each of the pair in its own buffer, which saves copying them.
    orders = jnp.arange(TERMS + 1, dtype=x.dtype)
    return jax.lax.scan(step, (0 * weights, weights), orders, unroll=2)[1]


class Series(NamedTuple):
    """E φ², and the Taylor coefficients in ρ of E φφ and of E φ′φ′, a column for each."""

    variance: jax.Array
    terms: jax.Array

    def at(self, rho: jax.Array) -> jax.Array:
        """The two sums, along a new first axis. `jnp.polyval` would take seconds to compile."""

        def total(terms: jax.Array) -> jax.Array:
            def step(rest: jax.Array, term: jax.Array) -> tuple[jax.Array, None]:
                return rest * rho + term, None

            return jax.lax.scan(step, jnp.zeros_like(rho), terms, reverse=True, unroll=8)[0]

        return jnp.stack([total(terms) for terms in self.terms.T])


def expand(function: Elementwise, q: jax.Array, how: Resolution) -> Series:
    """The moments for inputs of the variance q."""
    how = jax.tree.map(lambda number: jnp.asarray(number, q.dtype), how)
    x, weights = _rule(NODES, how, q.dtype)
    u = jnp.sqrt(q) * jnp.where(weights > 0, x, 0)
    samples, mirrored = jnp.hsplit(jnp.stack(with_slope(function, jnp.concatenate([u, -u]))), 2)
    orders = jnp.arange(TERMS + 1, dtype=q.dtype)
    squares = _map_polynomials(lambda p: samples @ p, x, weights).T ** 2
    total, opposite = (samples**2) @ weights, (samples * mirrored) @ weights
    # Stein's identity gives φ′ from φ, which the rule integrates better at a kink. Where φ jumps
    # it counts a spike that autodiff, and so the finite network, does not have.
    stein = (orders * squares[0])[1:] / q
    derivative = jnp.where(stein.sum() > 1.01 * total[1], squares[1, :-1], stein)
    head = jnp.stack([squares[0, :-1], derivative])
    # What the first terms leave of the values at ρ = ±1 goes to the next even and odd power.
    even = (total + opposite) / 2 - head[:, ::2].sum(axis=1)
    odd = (total - opposite) / 2 - head[:, 1::2].sum(axis=1)
    series = jnp.column_stack([head, how.tail * even, how.tail * odd])
    return Series(total[0], series.T)


def layer_on_rows(function: Elementwise, how: Resolution) -> Layer:
    """A neural-tangents layer for `function`, on inputs of any variances."""

    def kernel_fn(k: Covariances, **kwargs: object) -> Covariances:
        x, weights = _rule(NODES_ON_ROWS, how, k.nngp.dtype)
        basis = _map_polynomials(lambda p: p, x, weights)[:TERMS]
        rows, variances = len(k.cov1), jnp.concatenate([k.cov1, k.cov2])
        u = jnp.outer(safe_root(variances), x)
        # Below, the first axis holds φ and φ′, and the second the inputs.
        samples = jnp.stack(with_slope(function, u))
        head = samples @ basis.T
        total, opposite = samples**2 @ weights, (samples * samples[..., ::-1]) @ weights
        even = (total + opposite) / 2 - (head[..., ::2] ** 2).sum(axis=-1)
        odd = (total - opposite) / 2 - (head[..., 1::2] ** 2).sum(axis=-1)
        tail = safe_root(how.tail * jnp.stack([even, odd], axis=-1))
        terms = jnp.moveaxis(jnp.concatenate([head, tail], axis=-1), -1, 0)
        scale = safe_root(jnp.outer(k.cov1, k.cov2))
        rho = clipped(k.nngp / jnp.where(scale > 0, scale, 1))

        def step(sums: jax.Array, term: jax.Array) -> tuple[jax.Array, None]:
            return sums * rho[None] + term[:, :rows, None] * term[:, None, rows:], None

        zeros = jnp.zeros((2, *rho.shape), rho.dtype)
        values, slopes = jax.lax.scan(step, zeros, terms, reverse=True, unroll=8)[0]
        return k.replace(
            cov1=total[0, :rows],
            cov2=total[0, rows:],
            nngp=values,
            ntk=k.ntk * slopes,
            is_gaussian=False,
        )

    return kernel_layer(kernel_fn)
