"""Gaussian moments of any activation, from its Hermite expansion.

For two inputs of equal variance and correlation ρ, E φ(u)φ(v) = Σ a_n² ρⁿ. neural-tangents'
`ElementwiseNumerical` takes a double sum for every entry instead, and has no estimate of its error.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ntkspec.networks.tangents import stax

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
MARGINS = np.array([1.0, 2.0, 2.0])  # The first difference brackets its error; the others estimate.


def _series(function: Callable[..., Any], q: jax.Array, how: Resolution) -> tuple[Any, ...]:
    """E φ², and the Taylor coefficients in ρ of E φφ and of E φ′φ′."""
    x = (jnp.arange(NODES, dtype=q.dtype) - NODES // 2 + how.offset) * how.step
    weights = jnp.exp(-(x**2) / 2) * how.step / (2 * jnp.pi) ** 0.5
    u = jnp.sqrt(q) * jnp.where(weights > 0, x, 0)
    both = jnp.concatenate([u, -u])
    values, slopes = jax.jvp(function, (both,), (jnp.ones_like(both),))
    samples = jnp.stack([values[:NODES], slopes[:NODES]]).astype(q.dtype)
    mirrored = jnp.stack([values[NODES:], slopes[NODES:]]).astype(q.dtype)

    def step(pair: Any, n: jax.Array) -> tuple[Any, jax.Array]:
        previous, current = pair
        following = (x * current - jnp.sqrt(n) * previous) / jnp.sqrt(n + 1)
        return (current, following), samples @ current

    orders = jnp.arange(TERMS + 1, dtype=q.dtype)
    squares = jax.lax.scan(step, (0 * weights, weights), orders)[1].T ** 2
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
    return total[0], series[0], series[1]


def _horner(series: jax.Array, rho: jax.Array) -> jax.Array:
    """`jnp.polyval` as a loop. Unrolled, this many terms take seconds to compile."""

    def step(total: jax.Array, term: jax.Array) -> tuple[jax.Array, None]:
        return total * rho + term, None

    return jax.lax.scan(step, jnp.zeros_like(rho), series, reverse=True, unroll=8)[0]


def layer(function: Callable[..., Any], how: Resolution) -> Any:
    """A neural-tangents layer for `function`, on inputs that all have the same variance."""

    def kernel_fn(k: Any, **kwargs: Any) -> Any:
        q = k.cov1[0]
        variance, values, slopes = _series(function, q, how)
        rho = jnp.clip(k.nngp / q, -1, 1)
        return k.replace(
            cov1=jnp.full_like(k.cov1, variance),
            cov2=jnp.full_like(k.cov2, variance),
            nngp=_horner(values, rho),
            ntk=k.ntk * _horner(slopes, rho),
            is_gaussian=False,
        )

    init_fn, apply_fn, _ = stax.Identity()
    return init_fn, apply_fn, kernel_fn
