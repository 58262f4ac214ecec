"""Quadrature in extended precision: slow, but indifferent to cancellation.

An `Expansion` has values there once its duals are cut short.
The coefficients stay in float64. They are positive, so their rounding changes each eigenvalue by a
like share of itself, however small that is. Only the sums over them need more digits.
"""

import contextlib
import functools
import itertools
import math
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Protocol

import numpy as np
from flint import arb, arb_poly, ctx

from ntkspec.backend.precision import EPS
from ntkspec.boundary.feedback import progress_bar
from ntkspec.domains.gegenbauer import next_polynomial
from ntkspec.kernels.formula import Namespace, Numbers
from ntkspec.kernels.mehler import TAIL_GRID, Dual, Expansion
from ntkspec.spectral.composed import TINY, PowerSeries
from ntkspec.spectral.result import Estimate

MAX_BITS = 16_384
SECONDS, SECONDS_IF_ASKED = 15, 600  # that one pass may take: under "auto", and by name
_PRECISION_LOCK = threading.RLock()

MOST_TERMS = 2**16
LOG_SHARE_LOST = math.log(1e-12)  # of what the faintest degree adds to K(1)


class Evaluable(Protocol):
    """The part of a `Formula` that this method needs."""

    @property
    def depth(self) -> int: ...

    def value(self, t: Numbers, xp: Namespace) -> Numbers: ...


@contextlib.contextmanager
def precision(bits: int) -> Iterator[None]:
    """Sets python-flint's precision, and puts the user's back afterwards.

    There is one setting for the whole process. So threads take turns, or each would compute with
    the other's bits, and the last to finish would leave the wrong ones behind.
    """
    with _PRECISION_LOCK, ctx.workprec(bits):
        yield


def _namespace() -> SimpleNamespace:
    """The part of NumPy that formulas use, for object arrays of `arb`, at the current precision."""

    def each(function: Callable[[arb], arb]) -> arb:
        # Only midpoints are kept: the radii grow far beyond the true error.
        return np.frompyfunc(lambda v: function(arb(v).mid()), 1, 1)

    return SimpleNamespace(
        sqrt=each(lambda v: v.sqrt() if v > 0 else arb(0)),
        arcsin=each(arb.asin),
        arctan=each(arb.atan),
        arctan2=np.frompyfunc(lambda y, x: arb.atan2(arb(y).mid(), arb(x).mid()), 2, 1),
        exp=each(arb.exp),
        expm1=each(arb.expm1),
        real=each(arb.mid),
        ones_like=lambda like, shape=None: np.full(shape or like.shape, arb(1)),
        where=np.where,
        pi=arb.pi(),
    )


def values(formula: Evaluable, t: np.ndarray) -> np.ndarray:
    """The kernel at an object array of cosines."""
    return formula.value(t, _namespace())


def converge(
    compute: Callable[[int], list[arb]],
    wanted: np.ndarray,
    bits: int,
    depth: int,
    affordable: Callable[[int], bool],
) -> Estimate:
    """Raises the bits until two results agree to 13 digits at the `wanted` degrees.

    `compute(bits)` aims at an absolute error of 2^(−bits) K(1).
    """

    def run(bits: int) -> list[arb]:
        with precision(bits + 64 + 2 * depth):
            return [value.mid() for value in compute(bits)]

    def log(value: arb) -> float:
        return float(abs(value).mid().log()) if value.mid() != 0 else -math.inf

    earlier, growth = run(bits), 1.2
    while True:
        bits = int(growth * bits) + 32
        later = run(bits)
        with precision(bits + 64):
            sizes = np.array([log(value) for value in later])
            changes = np.array([log(a - b) for a, b in zip(earlier, later, strict=True)])
        errors = np.maximum(changes, sizes.max() - bits * math.log(2))
        done = (errors < sizes + math.log(1e-13))[wanted].all()
        earlier, growth = later, 1.6
        if done or bits > MAX_BITS or not affordable(int(growth * bits)):
            rounding = np.log(EPS * (8 * depth + 2 * np.abs(np.nan_to_num(sizes, neginf=0))))
            rounding = np.logaddexp(rounding, np.log(4 * EPS * (1 + np.arange(len(sizes)))))
            signs = np.array([(value > 0) - (value < 0) for value in later], float)
            return Estimate(sizes, signs, np.logaddexp(errors, sizes + rounding))


def cost(depth: int, terms: int, d: int, max_degree: int, bits: int) -> float:
    """Roughly how many seconds one pass takes, if a value takes that many layers and terms."""
    nodes = 0.7 * (max_degree + d) + 4 * bits
    return nodes * (max_degree * 1e-6 + value_cost(depth, terms)) * slowdown(bits)


def value_cost(depth: int, terms: int) -> float:
    """The seconds for the kernel at a cosine and its mirror image, with few bits."""
    return 40e-6 * depth + 0.3e-6 * terms


def slowdown(bits: int) -> float:
    """What that many bits multiply a cost by."""
    return 1 + (bits / 1000) ** 1.6


def eigenvalues(
    formula: Evaluable,
    d: int,
    wanted: np.ndarray,
    bits: int,
    affordable: Callable[[int], bool],
    progress: bool | None,
) -> Estimate:
    """The eigenvalues on S^d, as far as the bits that are `affordable` can resolve them."""
    compute = functools.partial(_integrate, formula, d, len(wanted) - 1, progress)
    return converge(compute, wanted, bits, formula.depth, affordable)


def _integrate(
    formula: Evaluable, d: int, max_degree: int, progress: bool | None, bits: int
) -> list[arb]:
    """Gauss–Legendre panels on [0, π/2] and its mirror image, halving towards the poles."""

    @functools.cache
    def rule(size: int) -> np.ndarray:
        return np.array([arb.legendre_p_root(size, i, weight=True) for i in range(size)]).T

    def panel(left: arb, right: arb) -> np.ndarray:
        half = (right - left) / 2
        nodes, weights = rule(bits // 4 + 4 + int(0.75 * (max_degree + d) * float(half)))
        angles = left + half * (1 + nodes)
        t = np.array([angle.cos() for angle in angles])
        near, far = values(formula, t), values(formula, -t)
        plain = half * weights
        density = plain * np.array([angle.sin() ** (d - 1) for angle in angles])
        return np.array(
            [t, density * (near + far), density * (near - far), plain * near, plain * far]
        )

    tolerance = values(formula, np.array([arb(1)]))[0] * arb(2) ** -bits
    edge = arb.pi() / 2
    panels, rest = [], panel(arb(0), edge)
    for _ in range(bits):
        outer, inner = panel(edge / 2, edge), panel(arb(0), edge / 2)
        change = rest[3:].sum(axis=1) - outer[3:].sum(axis=1) - inner[3:].sum(axis=1)
        panels.append(outer)
        rest, edge = inner, edge / 2
        if all(abs(c.mid()) < tolerance.mid() for c in change):
            break
    t, *weighted = np.hstack([*panels, rest])[:3]
    scale = (arb(d + 1) / 2).gamma() / (arb(d) / 2).gamma() / arb.pi().sqrt()
    previous, current, result = t, np.full(len(t), arb(1)), []
    with progress_bar(max_degree + 1, f"{bits:,} bits", " degrees", progress) as bar:
        for k, terms in zip(range(max_degree + 1), itertools.cycle(weighted)):
            result.append(scale * terms.dot(current))
            following = next_polynomial(arb(k), d, t, current, previous) if k else t
            previous, current = current, following
            bar.update()
    return result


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
