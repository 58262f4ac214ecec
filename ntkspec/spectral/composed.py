"""The series method for an `Expansion`: its layers composed as power series."""

from typing import NamedTuple

import numpy as np

from ntkspec.backend.precision import EPS
from ntkspec.kernels.expansion import Expansion
from ntkspec.kernels.mehler import Dual
from ntkspec.spectral import power_series, series
from ntkspec.spectral.estimate import TARGET, Estimate
from ntkspec.spectral.power_series import PowerSeries

FEWEST_COEFFICIENTS = 256
TERMS_PER_COEFFICIENT, TERMS_IN_ALL_LAYERS = 64, 2**22  # the most that are taken of the duals
COST_OF_DOUBLING = 6  # the coefficients: a product costs four times more, and there are √2 as many
UNDERFLOW = 1e-290  # of K(1), in each coefficient


class Coefficients(NamedTuple):
    """The first Taylor coefficients, a bound on the sum of the others, and roughly their cost."""

    head: Estimate
    beyond: float
    seconds: float


def coefficients(expansion: Expansion, count: int, seconds: float) -> Coefficients:
    """`count` of them, or as many as can be had in about this time."""
    # The first layer is cheap, since its correlation is linear in t.
    while count > FEWEST_COEFFICIENTS:
        if (expansion.depth - 1) * power_series.usual_seconds(count) <= seconds:
            break
        count = max(FEWEST_COEFFICIENTS, 3 * count // 4)
    most_terms = min(TERMS_PER_COEFFICIENT * count, TERMS_IN_ALL_LAYERS // expansion.depth)
    costs = []

    def moments(dual: Dual, covariance: PowerSeries) -> tuple[PowerSeries, PowerSeries]:
        composed = power_series.compose(dual, covariance, most_terms)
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
