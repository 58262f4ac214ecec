"""A fully connected network's kernels in closed form, on the real axis and off it.

neural-tangents has the activations' Gaussian moments for real floats only. Those here also take
complex and extended-precision arguments: the `Covariance` of a pair (u, v), and a namespace.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from types import SimpleNamespace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ntkspec.kernels.architecture import Architecture
from ntkspec.kernels.formula import ABOVE, RANGE, Cut, Namespace, Numbers
from ntkspec.kernels.functions import safe_root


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


_SMOOTH = {"erf": erf, "gelu": gelu, "sin": sin}


@dataclass(frozen=True, kw_only=True)
class Recursion(Architecture):
    """A `Formula` for the NTK or NNGP of a network whose activation has a closed-form dual.

    Attributes:
        activation: "kinked", "erf", "gelu" or "sin".
        negative_slope: Of a kinked activation.
    """

    activation: str
    negative_slope: Numbers

    def _run(
        self,
        z: Numbers,
        below: Numbers,
        above: Numbers,
        xp: Namespace,
        slope: bool,
        square: Numbers = 1,
    ) -> tuple[Numbers, Numbers]:
        """(shift, K or K′ divided by exp(shift)), for inputs with the product z and the squared
        length `square`, given q ∓ c of the first layer."""
        variance = self.first_covariance(xp.ones_like(z, shape=(1,)) * square)
        pair = Covariance(variance, self.first_covariance(z), below, above)
        ntk, shift = self.first_ntk(z), 0.0
        c_slope = ntk_slope = self.w_var
        for layer, dense in enumerate(self.later_layers, start=1):
            if self.activation == "kinked":
                m = kinked(self.negative_slope, pair, xp)
            elif self.activation == "sin" and layer == self.depth and slope:
                shift = np.abs(pair.c.real) - pair.q.real
                m = sin(pair, xp, shift)
            else:
                m = _SMOOTH[self.activation](pair, xp)
            linear = dense.unbiased()
            if slope:
                moment_slope = m.slope * c_slope
                passed_on = m.slope * ntk_slope + ntk * m.curvature() * c_slope
                ntk_slope = linear.ntk(ntk_slope, moment_slope, passed_on)
                c_slope = linear.covariance(c_slope, moment_slope)
            ntk = dense.ntk(ntk, m.c, m.slope * ntk)
            q, c = dense.covariance(pair.q, m.q), dense.covariance(pair.c, m.c)
            pair = Covariance(q, c, linear.covariance(pair.below, m.below), q + c)
        return shift, self.chosen(c_slope, ntk_slope) if slope else self.chosen(pair.c, ntk)

    def _at(self, z: Numbers, xp: Namespace, slope: bool) -> tuple[Numbers, Numbers]:
        return self._run(z, self.w_var * (1 - z), self.w_var * (1 + z) + 2 * self.b_var, xp, slope)

    def value(self, t: Numbers, xp: Namespace = np) -> Numbers:
        return self._at(t, xp, slope=False)[1]

    def at_equal_rows(self, squares: np.ndarray) -> np.ndarray:
        """K(x, x), for rows with these squared lengths."""
        variances = self.first_covariance(squares)
        return self._run(squares, 0 * squares, 2 * variances, np, slope=False, square=squares)[1]

    def log_slope(self, z: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        # K′ and not K: in a deep ordered network, a constant swamps the rest of K.
        shift, slope = self._at(z, np, slope=True)
        return np.broadcast_to(shift, z.shape), slope

    def cuts(self) -> list[Cut]:
        # A (leaky) ReLU's dual maps the upper half-plane into itself, and abs's does so in z².
        # So later layers add no singularity nearby to the first one's, where c = ±q.
        if self.activation != "kinked":
            return []
        log_start = float(np.log1p(2 * self.b_var / self.w_var))
        cuts = [Cut(1, 0.0, functools.partial(self._jump, 1))]
        if log_start < np.log(1.6):
            cuts.append(Cut(-1, log_start, functools.partial(self._jump, -1), self._clearance()))
        return cuts

    def _clearance(self) -> float:
        """1 + the second layer's correlation, where the first one's is −1.

        It is small if layers are near the identity. Their branch points then lie just beyond the
        first one's, and just across its cut.
        """
        w, b, slope = self.w_var, self.b_var, self.negative_slope
        variance = self.hidden.covariance(w + b, (w + b) * (1 + slope**2) / 2)
        return ((w + b) * w * (1 - slope) ** 2 / 2 + 2 * b) / variance if self.depth > 1 else np.inf

    def _jump(self, sign: int, u: np.ndarray) -> np.ndarray:
        start = 1 if sign > 0 else -1 - 2 * self.b_var / self.w_var
        near = -self.w_var * abs(start) * (u + ABOVE)
        far = 2 * (self.w_var + self.b_var) - near
        gaps = (near, far) if sign > 0 else (far, near)
        return self._run(start * (1 + u + ABOVE), *gaps, np, slope=False)[1].imag

    @functools.cached_property
    def _ends(self) -> np.ndarray:
        with np.errstate(all="ignore"):
            ends = self.value(np.array([-1.0, 1.0]))
        if not 1 / RANGE < ends[1] < RANGE:
            raise ValueError(
                f"the kernel leaves the range of float64 over {self.depth} layers: "
                "lower the depth, or bring w_std nearer to the value that keeps the variance"
            )
        return ends

    def ends(self) -> np.ndarray:
        """K(−1) and K(1), which neural-tangents gets right to only 7 digits under jit."""
        return self._ends

    def traced_ends(self) -> jax.Array:
        """The same for traced variances, in which neural-tangents' gradient is wrong there."""

        def polyval(terms: list[float], v: jax.Array) -> jax.Array:
            return jnp.polyval(jnp.asarray(terms), v)

        # A gap that is zero stays zero whatever the variances, and so has no gradient.
        xp = SimpleNamespace(**{**vars(jnp), "sqrt": safe_root, "polyval": polyval})
        return self.value(jnp.array([-1.0, 1.0]), xp)
