"""The series method for an `Expansion`: its layers composed as power series.

No term of such a series is negative, so every one keeps its digits.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ntkspec.backend.precision import EPS
from ntkspec.kernels.mehler import Dual, Expansion
from ntkspec.spectral import series
from ntkspec.spectral.result import TARGET, Estimate

TINY = 1e-300  # Smaller terms are taken for zero.
LIFT = 1e150  # of both factors, so that no product of terms is subnormal, and so slow
SECONDS_PER_PRODUCT, SECONDS_PER_PAIR = 3e-5, 2.5e-10  # of series, and of terms within it
FEWEST_POWERS = 16

FEWEST_COEFFICIENTS = 256
TERMS_PER_COEFFICIENT, TERMS_IN_ALL_LAYERS = 64, 2**22  # the most that are taken of the duals
COST_OF_DOUBLING = 6  # the coefficients: a product costs four times more, and there are √2 as many
UNDERFLOW = 1e-290  # of K(1), in each coefficient


@dataclass(frozen=True)
class PowerSeries:
    """The coefficients of the first `count` powers, and a bound on the sum of all others.

    `head` may be shorter than `count`, if zeros follow.
    """

    head: np.ndarray
    beyond: float
    count: int

    @classmethod
    def of(cls, terms: np.ndarray, beyond: float, count: int) -> "PowerSeries":
        """From any number of coefficients."""
        head = terms[:count]
        return cls(np.where(head < TINY, 0, head), beyond + terms[count:].sum(), count)

    def padded(self, length: int) -> np.ndarray:
        """The head, with zeros up to this length."""
        result = np.zeros(length)
        result[: len(self.head)] = self.head
        return result

    def __add__(self, other: "PowerSeries | float") -> "PowerSeries":
        if not isinstance(other, PowerSeries):
            other = PowerSeries(np.array([other]), 0.0, self.count)
        length = max(len(self.head), len(other.head))
        terms = self.padded(length) + other.padded(length)
        return PowerSeries.of(terms, self.beyond + other.beyond, min(self.count, other.count))

    def __mul__(self, other: "PowerSeries | float") -> "PowerSeries":
        if not isinstance(other, PowerSeries):
            return PowerSeries.of(self.head * other, self.beyond * other, self.count)
        own_sum, other_sum = self.head.sum(), other.head.sum()
        # An FFT would be faster, but has the largest term's rounding in all of them.
        lifted = np.convolve(
            self.head / (own_sum or 1) * LIFT, other.head / (other_sum or 1) * LIFT
        )
        beyond = self.beyond * (other_sum + other.beyond) + own_sum * other.beyond
        terms = lifted / LIFT**2 * (own_sum * other_sum)
        return PowerSeries.of(terms, beyond, min(self.count, other.count))


class Composed(NamedTuple):
    """A dual's two series at a correlation that is itself a series, and roughly what they cost."""

    values: PowerSeries
    slopes: PowerSeries
    seconds: float


def _block_size(count: int) -> int:
    return max(FEWEST_POWERS, math.isqrt(3 * count))


def _seconds(products: int, length: int, other_length: int) -> float:
    return products * (SECONDS_PER_PRODUCT + SECONDS_PER_PAIR * length * other_length)


def usual_seconds(count: int) -> float:
    """What `compose` takes for a full series, if it needs as many of the dual's terms."""
    return _seconds(2 * _block_size(count), count, count)


def compose(dual: Dual, covariance: PowerSeries, most_terms: int) -> Composed:
    """Paterson and Stockmeyer's rule: Σ a_m ρ^m in blocks, each a sum of the same few powers of ρ.

    It stops when the dual's remaining terms can change no coefficient. If `most_terms` are too
    few for that, the result has only as many coefficients as are settled.
    """
    count, size = covariance.count, _block_size(covariance.count)
    head = covariance.head / dual.variance
    # A correlation's terms sum to 1. A looser bound would grow without limit in its powers.
    rho = PowerSeries(
        head, min(covariance.beyond / dual.variance, abs(1 - head.sum()) + EPS), count
    )
    powers = [PowerSeries(np.ones(1), 0.0, count)]
    for _ in range(size):
        powers.append(powers[-1] * rho)
    power, stride = powers[0], powers.pop()
    table = np.array([np.append(p.padded(len(stride.head)), p.beyond) for p in powers])
    totals, start = [power * 0.0, power * 0.0], 0
    while True:
        for i, block in enumerate(dual.terms(start, start + size) @ table):
            totals[i] += power * PowerSeries(block[:-1], block[-1], count)
        power, start = power * stride, start + size
        rest = dual.tail(start)
        settled = _settled(totals, rest, power)
        if settled == count or start >= most_terms:
            break
    # With nothing settled, the constant term is kept all the same, and `rest` is its error.
    values, slopes = (
        PowerSeries.of(total.head, total.beyond + more, max(settled, 1))
        for total, more in zip(totals, rest, strict=True)
    )
    seconds = _seconds(size, len(stride.head), len(head))
    seconds += _seconds(3 * start // size, len(power.head), len(stride.head))
    return Composed(values, slopes, seconds)


def _settled(totals: list[PowerSeries], rest: np.ndarray, power: PowerSeries) -> int:
    """How many leading coefficients the terms after `power`, which sum to `rest`, cannot change.

    A higher power of ρ has no more weight up to any tⁿ than `power` has.
    """
    sizes = np.array([total.padded(power.count) for total in totals])
    # A term that parity keeps at zero is measured by the one before or after it.
    beside = np.hstack([sizes[:, 1:2], sizes[:, :-1]])
    allowed = EPS * np.where(sizes > 0, sizes, beside) + TINY
    open_ended = (np.outer(rest, np.cumsum(power.padded(power.count))) > allowed).any(axis=0)
    return int(np.append(open_ended, True).argmax())


class Coefficients(NamedTuple):
    """The first Taylor coefficients, a bound on the sum of the others, and roughly their cost."""

    head: Estimate
    beyond: float
    seconds: float


def coefficients(expansion: Expansion, count: int, seconds: float) -> Coefficients:
    """`count` of them, or as many as can be had in about this time."""
    # The first layer is cheap, since its correlation is linear in t.
    while count > FEWEST_COEFFICIENTS:
        if (expansion.depth - 1) * usual_seconds(count) <= seconds:
            break
        count = max(FEWEST_COEFFICIENTS, 3 * count // 4)
    most_terms = min(TERMS_PER_COEFFICIENT * count, TERMS_IN_ALL_LAYERS // expansion.depth)
    costs = []

    def moments(dual: Dual, covariance: PowerSeries) -> tuple[PowerSeries, PowerSeries]:
        composed = compose(dual, covariance, most_terms)
        costs.append(composed.seconds)
        return composed.values, composed.slopes

    with np.errstate(under="ignore"):
        kernel = expansion.at(PowerSeries(np.array([0.0, 1.0]), 0.0, count), moments)
        values = kernel.padded(kernel.count)
        floor = UNDERFLOW * (values.sum() + kernel.beyond) / min(1, *expansion.variances)
        rounding = EPS * expansion.roundings * (64 + 4 * np.arange(kernel.count))
        head = Estimate.of(values, rounding * values + floor)
    return Coefficients(head, kernel.beyond + floor, sum(costs))


def eigenvalues(
    expansion: Expansion, d: int, null: np.ndarray, seconds: float, progress: bool | None
) -> Estimate:
    """Doubles the coefficients until the error is small, or they would take over `seconds`.

    What is left out is positive, so each value is also a lower bound.
    """
    top = len(null) - 1
    count = max(FEWEST_COEFFICIENTS, 2 * top + series.SPARE_TERMS)
    while True:
        found = coefficients(expansion, count, seconds)
        estimate = series.from_coefficients(found.head, found.beyond, d, top, progress)
        is_last = len(found.head.sign) < count or 2 * count > series.MAX_COEFFICIENTS
        if is_last or COST_OF_DOUBLING * found.seconds > seconds:
            return estimate
        if (estimate.relative_error()[~null] <= TARGET).all():
            return estimate
        count *= 2
