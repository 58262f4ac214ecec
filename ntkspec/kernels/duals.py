"""Closed-form Gaussian moments of activations, for complex and extended-precision arguments.

neural-tangents has these for real floats only. Each function takes the `Covariance` of a pair
(u, v), and an array namespace.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

from ntkspec.kernels.formula import Namespace, Numbers


class Covariance(NamedTuple):
    """Variance q, covariance c, and q ∓ c, which are kept apart to stay accurate near zero."""

    q: Numbers
    c: Numbers
    below: Numbers
    above: Numbers


class Moments(NamedTuple):
    """E φ(u)², E φ(u)φ(v), their difference, and the second one's two derivatives in c.

    The first derivative is E φ′(u)φ′(v). The second is computed only when it is called.
    """

    q: Numbers
    c: Numbers
    below: Numbers
    slope: Numbers
    curvature: Callable[[], Numbers]


# Taylor coefficients of (sin a − a cos a) / a³ in a², highest first.
_BEND = [(-1) ** j * (2 * j + 2) / math.factorial(2 * j + 3) for j in reversed(range(8))]


def _sign(c: Numbers, xp: Namespace) -> Numbers:
    return xp.where(xp.real(c) < 0, -1, 1)


def kinked(negative_slope: Numbers, pair: Covariance, xp: Namespace) -> Moments:
    """max(x, 0) + negative_slope · min(x, 0), as a multiple of x plus a multiple of abs(x)."""
    one = xp.ones_like(pair.q)
    linear, even = ((one + negative_slope) / 2) ** 2, ((one - negative_slope) / 2) ** 2
    sign = _sign(pair.c, xp)
    gap = xp.where(sign > 0, pair.below, pair.above) / pair.q
    angle = 2 * xp.arcsin(xp.sqrt(gap / 2))  # to the nearer of the two poles
    sine = xp.sqrt(gap * (2 - gap))
    bend = sine - angle * (1 - gap)
    if bend.dtype != object:  # Extended precision has digits to spare for the cancellation.
        bend = xp.where(abs(angle) < 0.5, angle**3 * xp.polyval(_BEND, angle**2), bend)
    q = (linear + even) * pair.q
    below = linear * pair.below + even * pair.q * (gap - 2 * bend / xp.pi)
    slope = linear + even * sign * (1 - 2 * angle / xp.pi)
    return Moments(q, q - below, below, slope, lambda: 2 * even / (xp.pi * pair.q * sine))


def erf(pair: Covariance, xp: Namespace) -> Moments:
    """The moments of φ(x) = erf(x)."""

    def parts(c: Numbers, below: Numbers, above: Numbers) -> tuple[Numbers, Numbers]:
        root = xp.sqrt(0.5 + below) * xp.sqrt(0.5 + above)
        return root, 2 * xp.arctan(c / root) / xp.pi

    q, (root, c) = parts(pair.q, 0 * pair.q, 2 * pair.q)[1], parts(*pair[1:])
    slope = 2 / (xp.pi * root)
    return Moments(q, c, q - c, slope, lambda: slope * pair.c / root**2)


def gelu(pair: Covariance, xp: Namespace) -> Moments:
    """The moments of φ(x) = x Φ(x), where Φ is the normal distribution function."""
    edge = 1 + pair.q

    def parts(c: Numbers, below: Numbers, above: Numbers) -> tuple[Numbers, Numbers, Numbers]:
        root = xp.sqrt(1 + below) * xp.sqrt(1 + above)
        angle = xp.arctan(c / root)
        even = (c / edge) ** 2 / root + (pair.q / edge) ** 2 * root + c * angle
        return root, angle, c / 4 + even / (2 * xp.pi)

    q, (root, angle, c) = parts(pair.q, 0 * pair.q, 2 * pair.q)[2], parts(*pair[1:])
    slope = (xp.pi / 2 + angle + pair.c / root * (1 / root**2 + 2 / edge)) / (2 * xp.pi)

    def curvature() -> Numbers:
        return (1 + (2 * edge + (edge**2 + 2 * pair.c**2) / root**2) / root**2) / (2 * xp.pi * root)

    return Moments(q, c, q - c, slope, curvature)


def sin(pair: Covariance, xp: Namespace, shift: Numbers = 0) -> Moments:
    """The sine. All but the variance are divided by exp(shift), to stay in range."""
    sign = _sign(pair.c, xp)
    size = xp.exp(sign * pair.c - pair.q - shift) / 2
    rest = xp.expm1(-2 * sign * pair.c)
    q, c = -xp.expm1(-2 * pair.q) / 2, -sign * size * rest
    return Moments(q, c, q - c, size * (2 + rest), lambda: c)


def rectified_square(q: Numbers, rho: Numbers, xp: Namespace) -> tuple[Numbers, Numbers]:
    """max(x, 0)²: E φ(u)φ(v) and E φ′(u)φ′(v), for real correlations.

    For inputs of two variances, q is their geometric mean.
    """
    sine = xp.sqrt((1 - rho) * (1 + rho))
    angle = xp.arctan2(sine, -rho)  # to the opposite pole
    values = (3 * sine * rho + angle * (1 + 2 * rho * rho)) / xp.pi * q * q / 2
    return values, (sine + angle * rho) / xp.pi * q * 2
