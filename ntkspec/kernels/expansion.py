"""The layers of a fully connected network whose activation has known Hermite coefficients."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ntkspec.kernels import mehler
from ntkspec.kernels.architecture import Architecture
from ntkspec.kernels.formula import RANGE, Numbers
from ntkspec.kernels.mehler import Dual, Hermite

NUDGE = 1e-6  # the relative change of a variance, by which its effect on the next is measured

# Takes a layer's dual and its inputs' covariance to E φ(u)φ(v) and E φ′(u)φ′(v).
Moments = Callable[[Dual, Numbers], tuple[Numbers, Numbers]]


@dataclass(frozen=True, kw_only=True)
class Expansion(Architecture):
    """The NTK or NNGP of such a network, whose activation's coefficients are `hermite`."""

    hermite: Hermite

    def _next_variance(self, q: float) -> float:
        with np.errstate(over="ignore"):
            return self.hidden.covariance(q, mehler.mean_square(self.hermite.function, q))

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
            return mehler.mean_square(hermite.function, q), mehler.mean_square(hermite.slope, q)

        return self.at(1.0, moments)

    def at(self, t: Numbers, moments: Moments) -> Numbers:
        """K(t), in any arithmetic that adds and multiplies."""
        c, ntk = self.first_covariance(t), self.first_ntk(t)
        for dual, dense in zip(self.duals, self.later_layers, strict=True):
            values, slopes = moments(dual, c)
            c, ntk = dense.covariance(c, values), dense.ntk(ntk, values, slopes * ntk)
        return self.chosen(c, ntk)
