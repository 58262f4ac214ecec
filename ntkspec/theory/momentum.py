"""Descent with momentum, as `optax.sgd(learning_rate, momentum, nesterov)` takes it.

With s = ηλ, a mode's residual obeys r(t + 1) = a r(t) − b r(t − 1), from r(0) = 1 and r(1) = 1 − c:

    heavy ball:  a = 1 + β − s,        b = β,          c = s
    Nesterov:    a = (1 + β)(1 − s),   b = β (1 − s),  c = (1 + β) s

So it is a sum of the powers of the roots of z² − a z + b, which are complex if it oscillates.
"""

import math
from typing import NamedTuple

import numpy as np

from ntkspec.boundary import arguments
from ntkspec.theory.dynamics import Dynamics, Flow, GradientDescent

# Below this log ηλ, the residual's logarithm is linear in it to the last bit, at any useful β.
LOG_LINEAR_BELOW = -70
SMALLEST_ROOT = 1e-150  # It stands for 0, which Nesterov's rule has at s = 1.
# The lesser root's powers count as gone at this share of the tolerance.
LOG_NEGLIGIBLE = -25
ENTRIES_AT_ONCE = 2**20


class _Roots(NamedTuple):
    """The recurrence for each mode; where a < 0, that of (−1)^t r(t), so that a ≥ 0 in all."""

    is_flipped: np.ndarray
    a: np.ndarray
    b: np.ndarray
    discriminant: np.ndarray
    log_larger: np.ndarray  # of the larger real root z
    lead: np.ndarray  # r(1) / z − 1
    first: np.ndarray  # r(1)


class Momentum(Dynamics):
    """The heavy ball, or Nesterov's rule."""

    is_discrete = True

    @property
    def stable_below(self) -> float:
        return 2 * (1 + self.momentum) / (1 + 2 * self.momentum * self.nesterov)

    @property
    def _kick(self) -> float:
        """The factor on ηλ in the first step: 1, or 1 + β under Nesterov's rule."""
        return 1 + self.momentum * self.nesterov

    def _roots(self, logs: np.ndarray) -> _Roots:
        beta, s = self.momentum, np.exp(self.log_rate + logs)
        gap = 1 - beta + self._kick * s  # 2 − a
        a, b, first = 2 - gap, beta * (1 - s * self.nesterov), 1 - self._kick * s
        # For a small s, the root's distance from 1 is had without cancellation.
        is_small, sign = (s < 0.25) & (a > 0), np.where(a < 0, -1, 1)
        discriminant = np.where(is_small, gap**2 - 4 * s, a**2 - 4 * b)
        root = np.sqrt(np.maximum(discriminant, 0))
        larger, below_one = np.maximum((abs(a) + root) / 2, SMALLEST_ROOT), 2 * s / (gap + root)
        return _Roots(
            is_flipped=a < 0,
            a=abs(a),
            b=b,
            discriminant=discriminant,
            log_larger=np.where(is_small, np.log1p(-below_one), np.log(larger)),
            lead=np.where(is_small, below_one - self._kick * s, sign * first - larger) / larger,
            first=sign * first,
        )

    def log_residual(self, logs: np.ndarray, steps: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        t = np.asarray(steps, float)[..., None]
        with np.errstate(all="ignore"):
            roots = self._roots(logs)
            oscillates = roots.discriminant < 0
            sizes, signs = np.empty((2, *t.shape[:-1], len(logs)))
            for chosen, solve in ((oscillates, _by_complex_roots), (~oscillates, _by_real_roots)):
                of_chosen = _Roots(*(field[chosen] for field in roots))
                sizes[..., chosen], signs[..., chosen] = solve(of_chosen, t)
            signs[..., roots.is_flipped] *= np.where(t % 2 == 1, -1, 1)
            is_tiny = self.log_rate + logs < LOG_LINEAR_BELOW
            log_time = np.log(self._plain_steps(t))
            sizes[..., is_tiny] = -np.exp(self.log_rate + logs[is_tiny] + log_time)
        return np.where(t == 0, 0.0, sizes), np.where(t == 0, 1, signs)

    def _plain_steps(self, t: np.ndarray) -> np.ndarray:
        """The steps of plain descent that take a very slow mode as far as t of these."""
        gain = 1 / (1 - self.momentum)
        return gain * (t - (gain - self._kick) * -np.expm1(t * math.log(self.momentum)))

    def steps_to(self, logs: np.ndarray, tolerance: float) -> np.ndarray:
        """The first step from which each residual stays within `tolerance`."""
        log_tolerance = math.log(tolerance)
        # The lesser root is at most √β. From here on, a residual is the larger root's power alone.
        settled = math.ceil(2 * (LOG_NEGLIGIBLE + log_tolerance) / math.log(self.momentum)) + 2
        excess = self.log_residual(logs, np.array(settled))[0] - log_tolerance
        with np.errstate(all="ignore"):
            log_slopes = np.where(
                self.log_rate + logs < LOG_LINEAR_BELOW,
                self.log_rate + logs - math.log(1 - self.momentum),
                np.log(-self._roots(logs).log_larger),
            )
            steps = settled + np.ceil(np.exp(np.log(excess) - log_slopes) * (1 - 1e-14))
        # The others are searched for their last excursion, from the end.
        searched, stop = np.flatnonzero(excess <= 0), settled
        while searched.size:
            t = np.arange(
                stop - 1, max(stop - 1 - max(1, ENTRIES_AT_ONCE // searched.size), -1), -1
            )
            outside = self.log_residual(logs[searched], t)[0] > log_tolerance
            found = outside.any(axis=0)
            steps[searched[found]] = t[outside.argmax(axis=0)[found]] + 1
            searched, stop = searched[~found], t[-1]
        return steps


def _by_real_roots(roots: _Roots, t: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """z^t (1 + lead · (1 + q + … + q^(t − 1))), where q is the lesser root over the larger."""
    larger = np.exp(roots.log_larger)
    apart = np.where(larger > 2 * SMALLEST_ROOT, np.sqrt(roots.discriminant) / larger, 1)  # 1 − q
    left = np.where(apart < 1, -np.expm1(t * np.log1p(-apart)), 1 - (1 - apart) ** t)
    more = roots.lead * np.where(apart > 0, left / apart, t)
    log_factor = np.where(more > -1, np.log1p(more), np.log(-1 - more))
    return t * roots.log_larger + log_factor, np.where(more < -1, -1, 1)


def _by_complex_roots(roots: _Roots, t: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """ρ^t (cos tφ + k sin tφ), for the roots ρ exp(±iφ)."""
    twice_imaginary = np.sqrt(-roots.discriminant)
    angles = t * np.arctan2(twice_imaginary, roots.a)
    wave = np.cos(angles) + (2 * roots.first - roots.a) / twice_imaginary * np.sin(angles)
    return t * np.log(roots.b) / 2 + np.log(abs(wave)), np.where(wave < 0, -1, 1)


def dynamics_of(
    learning_rate: float,
    momentum: float | None = None,
    nesterov: bool = False,
    *,
    flow: bool = False,
    scale: float = 1,
    is_averaged: bool = False,
) -> Dynamics:
    """The rule that the user's arguments name."""
    learning_rate = arguments.number("learning_rate", learning_rate)
    beta = 0.0 if momentum is None else arguments.number("momentum", momentum, zero=True, below=1)
    nesterov = arguments.flag("nesterov", nesterov)
    if arguments.flag("flow", flow):
        if beta:
            raise ValueError("flow=True has no momentum: divide the rate by 1 − momentum instead")
        return Flow(learning_rate, scale)
    return (Momentum if beta else GradientDescent)(
        learning_rate, scale, beta, nesterov, is_averaged
    )


def describe_rule(learning_rate: float, momentum: float, nesterov: bool) -> str:
    """The rule in a few words, for a title."""
    kind = "Nesterov momentum" if nesterov else "momentum"
    return f"rate {learning_rate:.4g}" + (f", {kind} {momentum:g}" if momentum else "")
