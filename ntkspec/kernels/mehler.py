"""E φ(u)φ(v) = Σ a_n² ρⁿ, with each Hermite coefficient a_n to relative accuracy.

An integral of φ against a Hermite polynomial cancels down to a_n, and so loses its digits. But the
sigmoid is a mixture of normal distribution functions, σ(x) = E Φ(x / S), where S / 2 has
Kolmogorov's distribution (Stefanski, 1990). Φ's coefficients are known, and their signs
do not depend on S, so each a_n is an integral of positive terms. tanh, softplus and silu follow
from the sigmoid, and ReLU² has a closed form.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy import special

from ntkspec.domains.gegenbauer import log_gamma_ratio
from ntkspec.kernels import recursion
from ntkspec.kernels.architecture import Architecture
from ntkspec.kernels.formula import RANGE, Namespace, Numbers
from ntkspec.kernels.functions import Elementwise

# A trapezoid rule in log S. It covers, and resolves, the integrand of any a_n² above 1e-300.
LOG_STEP, SCALES_FROM, SCALES_TO = 0.02, 0.1, 10.0
LOG_FLOOR = -400.0  # exp of anything lower has a square of zero, and is slow to compute
THETA_TERMS, THETA_SWITCH = 8, 2.0  # of S's density: its two series are both short around there

# The sum beyond a power is bounded on a grid, since the terms descend from the fourth on.
TAIL_GRID = np.unique(np.floor(np.geomspace(4, 1e30, 320)))

# A trapezoid rule for E φ², in asinh of φ's argument, which spreads out both φ's bend and the bell.
SINH_STEP, STANDARD_DEVIATIONS = 1 / 16, 10.0

NUDGE = 1e-6  # the relative change of a variance, by which its effect on the next is measured

# Takes a layer's dual and its inputs' covariance to E φ(u)φ(v) and E φ′(u)φ′(v).
Moments = Callable[["Dual", Numbers], tuple[Numbers, Numbers]]


@functools.cache
def _mixture() -> tuple[np.ndarray, np.ndarray]:
    """The nodes S² and their weights."""
    s = np.exp(LOG_STEP * np.arange(*np.round(np.log([SCALES_FROM, SCALES_TO]) / LOG_STEP)))
    j = np.arange(1, THETA_TERMS + 1)[:, None]
    large = 2 * s * ((-1) ** (j - 1) * j**2 * np.exp(-((j * s) ** 2) / 2)).sum(axis=0)
    odd = ((2 * j - 1) * np.pi / s) ** 2
    small = 2 * np.sqrt(2 * np.pi) / s**2 * ((odd - 1) * np.exp(-odd / 2)).sum(axis=0)
    return s**2, np.where(s < THETA_SWITCH, small, large) * s * LOG_STEP


def _damping(q: float, n: np.ndarray) -> np.ndarray:
    """(q / (q + S²))^(n/2), which takes the step's a_n to that of Φ(x / S): a row for each n."""
    return np.exp(np.maximum(np.outer(-n / 2, np.log1p(_mixture()[0] / q)), LOG_FLOOR))


def _step(n: np.ndarray) -> np.ndarray:
    """a_n² of the unit step, for odd n."""
    return np.exp(-log_gamma_ratio(n / 2, 0.5)) / (2 * np.pi**1.5 * n)


def _sigmoid(q: float, n: np.ndarray) -> np.ndarray:
    return _step(n) * (_damping(q, n) @ _mixture()[1]) ** 2


def _silu(q: float, n: np.ndarray) -> np.ndarray:
    squares, weights = _mixture()
    plain, bent = (_damping(q, n - 1) @ np.stack([weights, weights * squares / (q + squares)], 1)).T
    return q * _step(n - 1) / n * (plain + (n - 1) * bent) ** 2


def _softplus_mean(q: float) -> float:
    squares, weights = _mixture()
    return np.sqrt((q + squares) / (2 * np.pi)) @ weights


class Hermite(NamedTuple):
    """An activation's a_n², as functions of its input's variance q.

    Attributes:
        function: φ, for NumPy.
        slope: φ′.
        first: The first few.
        later: Every second one from there on, and smoothly between. The others are zero.
        closed_form: Both sums, from q and ρ, where the terms fall too slowly to be cut short.
    """

    function: Elementwise
    slope: Elementwise
    first: Callable[[float], list[float]]
    later: Callable[[float, np.ndarray], np.ndarray]
    closed_form: Callable[[float, Numbers, Namespace], tuple[Numbers, Numbers]] | None = None


def _sigmoid_slope(u: np.ndarray) -> np.ndarray:
    return special.expit(u) * special.expit(-u)


SIGMOID = Hermite(special.expit, _sigmoid_slope, first=lambda q: [1 / 4], later=_sigmoid)
TANH = Hermite(
    function=np.tanh,
    slope=lambda u: 4 * _sigmoid_slope(2 * u),
    first=lambda q: [0],
    later=lambda q, n: 4 * _sigmoid(4 * q, n),
)
SOFTPLUS = Hermite(
    function=lambda u: np.logaddexp(u, 0),
    slope=special.expit,
    first=lambda q: [_softplus_mean(q) ** 2, q / 4],
    later=lambda q, n: q * _sigmoid(q, n - 1) / n,
)
SILU = Hermite(
    function=lambda u: u * special.expit(u),
    slope=lambda u: special.expit(u) + u * _sigmoid_slope(u),
    first=lambda q: [q * _sigmoid(q, np.ones(1))[0], q / 4],
    later=_silu,
)
RELU2 = Hermite(
    function=lambda u: np.maximum(u, 0) ** 2,
    slope=lambda u: 2 * np.maximum(u, 0),
    first=lambda q: [q * q / 4, 2 * q * q / np.pi, q * q / 2],
    later=lambda q, n: 4 * q * q * _step(n - 2) / (n * (n - 1)),
    closed_form=recursion.rectified_square,
)


def mean_square(function: Elementwise, q: float) -> float:
    """E φ(u)², for one of these activations or its slope, and u of the variance q."""
    unit = min(1.0, q**-0.5)
    half = int(np.arcsinh(STANDARD_DEVIATIONS / unit) / SINH_STEP) + 1
    angles = SINH_STEP * np.arange(-half, half + 1)
    z = unit * np.sinh(angles)
    weights = np.exp(-(z**2) / 2) * unit * np.cosh(angles) * SINH_STEP / np.sqrt(2 * np.pi)
    return float(function(q**0.5 * z) ** 2 @ weights)


@dataclass(eq=False)
class Dual:
    """E φ(u)φ(v) and E φ′(u)φ′(v) as series in the correlation, for inputs of one variance.

    What its methods return has a row for each of the two.
    """

    hermite: Hermite
    variance: float

    def __post_init__(self) -> None:
        self._squares = np.array(self.hermite.first(self.variance), float)
        self._parity = len(self._squares) % 2

    def terms(self, start: int, stop: int) -> np.ndarray:
        """The coefficients of the powers from `start` up to `stop`."""
        known = len(self._squares)
        if known <= stop:
            n = np.arange(known, max(stop + 1, 2 * known), dtype=float)
            more, present = np.zeros(len(n)), n % 2 == self._parity
            more[present] = self.hermite.later(self.variance, n[present])
            self._squares = np.concatenate([self._squares, more])
        slopes = np.arange(start + 1, stop + 1) * self._squares[start + 1 : stop + 1]
        return np.stack([self._squares[start:stop], slopes / self.variance])

    @functools.cached_property
    def tails(self) -> np.ndarray:
        """Bounds on the sums of all coefficients from each power of `TAIL_GRID` on."""
        # The last entry stands for all that follow, which fall at least as n^(−3/2).
        counts = np.append(np.diff(TAIL_GRID) / 2 + 1, TAIL_GRID[-1])
        sums = counts * self.hermite.later(self.variance, TAIL_GRID)
        both = np.stack([sums, sums * TAIL_GRID / self.variance])
        return np.cumsum(both[:, ::-1], axis=1)[:, ::-1]

    def tail(self, start: int) -> np.ndarray:
        """Those bounds from the power `start` on, which is at least 4."""
        return self.tails[:, np.searchsorted(TAIL_GRID, start, side="right") - 1]


@dataclass(frozen=True, kw_only=True)
class Expansion(Architecture):
    """The NTK or NNGP of such a network, whose activation's coefficients are `hermite`."""

    hermite: Hermite

    def _next_variance(self, q: float) -> float:
        with np.errstate(over="ignore"):
            return self.hidden.covariance(q, mean_square(self.hermite.function, q))

    @functools.cached_property
    def variances(self) -> list[float]:
        """Those of the pre-activations and the output; empty if they leave the range of float64."""
        result = [self.first_covariance()]
        while 1 / RANGE < result[-1] < RANGE:
            if len(result) > self.depth:
                return result
            result.append(self._next_variance(result[-1]))
        return []

    @functools.cached_property
    def duals(self) -> list[Dual]:
        """One for each hidden layer. Layers of one variance share it."""
        distinct = {q: Dual(self.hermite, q) for q in self.variances[:-1]}
        return [distinct[q] for q in self.variances[:-1]]

    @functools.cached_property
    def roundings(self) -> float:
        """How many roundings a value may gather: one for each layer, and those of a variance.

        The latter grow where the map from one variance to the next is unstable, as ReLU²'s is.
        """
        worst = carried = 1.0
        for q, following in zip(self.variances[:-2], self.variances[1:-1], strict=True):
            change = math.log(self._next_variance(q * (1 + NUDGE)) / following)
            carried = 1 + carried * abs(change) / NUDGE
            worst = max(worst, carried)
        return self.depth + worst

    def trace(self) -> float:
        """The kernel at t = 1, which is the sum of all its eigenvalues on a sphere."""

        def moments(dual: Dual, _: float) -> tuple[float, float]:
            q, hermite = dual.variance, self.hermite
            return mean_square(hermite.function, q), mean_square(hermite.slope, q)

        return self.at(1.0, moments)

    def at(self, t: Numbers, moments: Moments) -> Numbers:
        """K(t), in any arithmetic that adds and multiplies."""
        c, ntk = self.first_covariance(t), self.first_ntk(t)
        for dual, dense in zip(self.duals, self.later_layers, strict=True):
            values, slopes = moments(dual, c)
            c, ntk = dense.covariance(c, values), dense.ntk(ntk, values, slopes * ntk)
        return self.chosen(c, ntk)
