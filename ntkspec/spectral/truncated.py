"""An `Expansion` whose duals are cut short, so that it has values in extended precision.

The coefficients stay in float64. They are positive, so their rounding changes each eigenvalue by a
like share of itself, however small that is. Only the sums over them need more digits.
"""

import functools
import math
from dataclasses import dataclass

import numpy as np
from flint import arb_poly

from ntkspec.backend.precision import EPS
from ntkspec.kernels.expansion import Expansion
from ntkspec.kernels.formula import Namespace, Numbers
from ntkspec.kernels.mehler import TAIL_GRID, Dual
from ntkspec.spectral.estimate import Estimate
from ntkspec.spectral.power_series import TINY, PowerSeries

MOST_TERMS = 2**16
LOG_SHARE_LOST = math.log(1e-12)  # of what the faintest degree adds to K(1)


@dataclass(frozen=True)
class Truncated:
    """The kernel with the first `lengths[dual]` terms of each dual that has no closed form."""

    expansion: Expansion
    lengths: dict[Dual, int]

    @classmethod
    def resolving(cls, expansion: Expansion, log_share: float) -> "Truncated | None":
        """Long enough for a degree whose N_k λ_k is exp(`log_share`), if that can be had."""
        if expansion.hermite.closed_form is not None:
            return cls(expansion, {})
        allowed = math.exp(log_share + LOG_SHARE_LOST)
        # Later layers magnify what earlier ones lose. A first try shows by how much.
        share = allowed / expansion.variances[-1]
        first = cls._leaving(expansion, share)
        if first is None or first.lost <= allowed:
            return first
        return cls._leaving(expansion, share * allowed / first.lost)

    @classmethod
    def _leaving(cls, expansion: Expansion, share: float) -> "Truncated | None":
        lengths = {}
        for dual in expansion.duals:
            enough = (dual.tails <= share * dual.terms(0, 4).sum(axis=1)[:, None]).all(axis=0)
            if share < TINY or not enough[TAIL_GRID <= MOST_TERMS].any():
                return None
            lengths[dual] = int(TAIL_GRID[enough.argmax()])
        return cls(expansion, lengths)

    @property
    def depth(self) -> int:
        return self.expansion.depth

    @property
    def terms(self) -> int:
        """How many go into a value."""
        return 2 * sum(self.lengths.get(dual, 0) for dual in self.expansion.duals)

    @functools.cached_property
    def lost(self) -> float:
        """A bound on Σ |Δb_n|, over what the cut changes in the kernel's Taylor coefficients."""

        def moments(dual: Dual, covariance: PowerSeries) -> tuple[PowerSeries, PowerSeries]:
            length = self.lengths[dual]
            terms, share = dual.terms(0, length), min(1, covariance.beyond / dual.variance)
            losses = dual.tail(length) + terms @ np.minimum(1, share * np.arange(length))
            values, slopes = terms.sum(axis=1, keepdims=True)
            return PowerSeries(values, losses[0], 1), PowerSeries(slopes, losses[1], 1)

        if not self.lengths:
            return 0.0
        # Twice, since `value` hands what is lost to the other powers.
        return 2 * self.expansion.at(PowerSeries(np.ones(1), 0.0, 1), moments).beyond

    @functools.cached_property
    def _polynomials(self) -> dict[Dual, list[arb_poly]]:
        return {
            dual: [arb_poly(row) for row in dual.terms(0, length).tolist()]
            for dual, length in self.lengths.items()
        }

    def value(self, t: Numbers, xp: Namespace) -> Numbers:
        """K at a vector of `arb`."""
        closed_form = self.expansion.hermite.closed_form

        def moments(dual: Dual, covariances: Numbers) -> tuple[Numbers, Numbers]:
            # The last is at t = 1. Dividing by the variance in float64 instead would leave that
            # correlation off by a rounding, which chaotic layers magnify.
            rho = xp.real(covariances / covariances[-1])
            if closed_form is not None:
                return closed_form(dual.variance, rho, xp)
            values, slopes = (p.evaluate(list(rho), "iter") for p in self._polynomials[dual])
            return np.array(values), np.array(slopes)

        return self.expansion.at(np.append(t, xp.ones_like(t[:1])), moments)[:-1]

    def with_errors(self, estimate: Estimate, log_multiplicities: np.ndarray) -> Estimate:
        """This kernel's eigenvalues, with errors that also cover its distance from the true one.

        No power of t gives a degree more than 1 / N_k.
        """
        logs = np.abs(np.nan_to_num(estimate.log_size + log_multiplicities, neginf=0))
        rounding = 16 * EPS * self.expansion.roundings * (16 + np.arange(len(logs)) + logs)
        errors = (
            estimate.log_error,
            estimate.log_size + np.log(rounding),
            (math.log(self.lost) if self.lost else -math.inf) - log_multiplicities,
        )
        return estimate._replace(log_error=np.logaddexp.reduce(errors))
