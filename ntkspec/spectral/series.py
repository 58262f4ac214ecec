"""Eigenvalues without cancellation: λ_k = Σ b_n E[tⁿ P_k], in which no term is negative.

The first b_n come from FFTs. A kernel that is singular at t = 1, as ReLU's are, has a tail that
decays as a power. There b_n is an integral along the branch cuts, smooth in n, so that the sum over
n becomes an integral over log n. A smooth kernel's tail is bounded, and dropped.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy import fft, special

from ntkspec.backend.precision import EPS
from ntkspec.boundary.feedback import progress_bar
from ntkspec.domains.gegenbauer import log_gamma_ratio
from ntkspec.kernels.formula import Cut, Formula
from ntkspec.spectral.result import Estimate

# How far, in natural logarithms, a circle may be from the best one for a coefficient.
LOSS = 3.0

HEAD = 96  # From here on, singularities beyond |z| = 1.6 add less than 1e-19 to b_n.
MAX_COEFFICIENTS = 2**16
LOG_TINY = -700.0  # exp of anything lower is subnormal, and so slow and as good as zero
LOG_NEGLIGIBLE = -42.0  # A term this far below the largest changes no digit of their sum.

# A smooth kernel's tail is bounded at powers that grow by this ratio, to 10¹³ times the first.
TAIL_RATIO, TAIL_POINTS = 1.02, 1500
SPARE_SHARE, SPARE_TERMS = 1.05, 64  # beyond the last term that counts
FEW_COEFFICIENTS = 2048  # where no affordable number would reach the tail

# A singular kernel's whole powers hand over to a trapezoid rule in log n, under an erfc window.
MAX_LOG_STEP = 0.02
STEPS_PER_WIDTH = 4  # of the window, which keeps it smooth enough for the rule
HALF_WINDOW = 6.5  # in widths; erfc is below 1e-19 there
FIRST_SMOOTH = 512  # powers past twice the top degree, from which the terms vary slowly in n
LOG_ROUNDING = -36.0  # of float64: coefficients are taken until a farther cut adds less than this
LOG_TAIL = -45.0  # The rule goes on until the terms' power law has fallen this far.

# Along a cut, a trapezoid rule in log log x runs from where x^(−n) is e^−60 down to where the
# integrand, at least as small as the distance^1.5, has fallen by e^−40.
CUT_STEP, CUT_DECAY, CUT_DEPTH = 0.08, 60.0, 27.0


@dataclass(frozen=True)
class Growth:
    """log K′(r) along log r, up to the radius of convergence. It bounds every coefficient."""

    log_radii: np.ndarray
    logs: np.ndarray

    @classmethod
    def of(cls, formula: Formula) -> "Growth":
        def logs(log_radii: np.ndarray) -> np.ndarray:
            with np.errstate(all="ignore"):
                shift, slope = formula.log_slope(np.exp(log_radii))
                values = shift + np.log(slope)
            return np.where(np.isfinite(values) & (values < 1e9), values, np.inf)

        low, high = (0.0, 0.0) if formula.cuts() else (-1e-3, 60.0)
        for _ in range(10 if high else 0):
            trial = np.linspace(low, high, 65)
            beyond = np.append(np.isinf(logs(trial[1:-1])), True).argmax()
            low, high = trial[beyond], trial[beyond + 1]
        log_radii = low - np.geomspace(low + 25, 1e-11, 10_000)
        values = logs(log_radii)
        if not np.isfinite(values).any():
            raise ValueError("the kernel varies by less than float64 can hold: lower the depth")
        return cls(log_radii[np.isfinite(values)], values[np.isfinite(values)])

    def best(self, n: np.ndarray) -> np.ndarray:
        """Indices of the circles on which zⁿ is the largest share of K′."""
        slopes = np.diff(self.logs) / np.diff(self.log_radii)
        # The slopes ascend, but for rounding where K′ is tiny.
        return np.searchsorted(np.minimum.accumulate(slopes[::-1])[::-1], n)

    def bound(self, n: np.ndarray, circle: np.ndarray) -> np.ndarray:
        """Cauchy's bound on the logarithm of zⁿ's coefficient in K′."""
        return self.logs[circle] - n * self.log_radii[circle]


def coefficients(formula: Formula, growth: Growth, count: int) -> Estimate:
    """b_0, …, b_{count−1} of K = Σ b_n tⁿ.

    One FFT resolves only the coefficients that are a fair share of the function on its circle.
    So the circles shrink, each starting at the highest power that the one before served badly.
    """
    n = np.arange(count - 1.0)
    circles, far = growth.best(n + 2.5), 7 * np.maximum(n + 1, 128)
    # On a larger circle than this, the powers beyond the FFT's length would alias into it.
    limits = (growth.logs[circles] - growth.bound(far, growth.best(far)) - 34) / far
    circles = np.minimum(circles, np.searchsorted(growth.log_radii, limits))
    best = growth.bound(n, circles)
    slope = Estimate(np.full(len(n), -np.inf), np.zeros(len(n)), np.full(len(n), np.inf))
    top = len(n) - 1
    while top >= 0:
        slope = slope.or_better(_on_circle(formula, growth.log_radii[circles[top]], top, len(n)))
        badly = np.flatnonzero((growth.bound(n, circles[top]) - best)[:top] > LOSS)
        top = int(badly[-1]) if badly.size else -1

    at_zero, at_one = formula.value(np.array([0.0, 1.0]))
    # A kinked dual is computed from its distance to K(1), and so has that size's rounding.
    rounding = 16 * EPS * formula.depth * (at_one if formula.cuts() else abs(at_zero))
    constant = Estimate.of(np.array([at_zero]), np.array([rounding]))
    # Rounding in the variances moves the argument by a few ε, and so b_n by n times that.
    drift = np.log(EPS * (64 + 4 * n) * np.sqrt(formula.depth)) + slope.log_size
    rest = (
        slope.log_size - np.log1p(n),
        slope.sign,
        np.logaddexp(slope.log_error, drift) - np.log1p(n),
    )
    return Estimate(*map(np.concatenate, zip(constant, rest, strict=True)))


def _on_circle(formula: Formula, log_radius: float, top: int, count: int) -> Estimate:
    """The coefficients of K′ from one circle, chosen for the power `top`."""
    size = 8 * fft.next_fast_len(max(top + 1, 128), real=True)
    z = np.exp(log_radius - 2j * np.pi * np.arange(size // 2 + 1) / size)
    with np.errstate(under="ignore", divide="ignore"):
        shift, slope = formula.log_slope(z)
        scaled = fft.irfft(slope * np.exp(shift - shift.max()), size)
        # The last coefficients hold nothing but rounding, and more than what aliases.
        noise = 4 * np.abs(scaled[-size // 8 :]).max() + 4 * EPS * np.abs(scaled).max()
        seen = min(count, size // 2)
        scale = shift.max() - np.arange(seen) * log_radius
        sizes = np.log(np.abs(scaled[:seen]))
    return Estimate(sizes + scale, np.sign(scaled[:seen]), np.log(noise) + scale).padded(count)


class Terms(NamedTuple):
    """Weighted coefficients of one parity at the powers `n`, which ascend and need not be whole.

    Each is exp(log_scale) times: its value; its value under a rule of twice the step; its error.
    """

    n: np.ndarray
    log_scale: np.ndarray
    rows: np.ndarray

    @classmethod
    def of(cls, n: np.ndarray, b: Estimate, fine: np.ndarray, coarse: np.ndarray) -> "Terms":
        scale = np.maximum(b.log_size, b.log_error)
        value, error = b.sign * np.exp(b.log_size - scale), np.exp(b.log_error - scale)
        return cls(n, scale, np.stack([value * fine, value * coarse, error * fine]))


def eigenvalues(formula: Formula, d: int, max_degree: int, progress: bool | None) -> Estimate:
    """The eigenvalues on S^d, with errors that cover the coefficients, the tail and rounding."""
    growth = Growth.of(formula)
    build = _singular_terms if formula.cuts() else _smooth_terms
    with np.errstate(under="ignore", divide="ignore"):
        parities = build(formula, growth, d, max_degree)
    return _sum_parities(parities, d, max_degree, progress)


def from_coefficients(
    head: Estimate, beyond: float, d: int, max_degree: int, progress: bool | None
) -> Estimate:
    """The same from the first b_n, and a bound on the sum of all that `head` leaves out."""
    # That sum may lie at any one power from the last on. The whole of it at each of these is more.
    n = len(head.sign) * TAIL_RATIO ** np.arange(TAIL_POINTS) - 1
    terms = _with_tail(head, n, np.full(len(n), np.log(beyond)))
    return _sum_parities(terms, d, max_degree, progress)


def _sum_parities(
    parities: list[Terms], d: int, max_degree: int, progress: bool | None
) -> Estimate:
    result = np.empty((3, max_degree + 1))
    bar = progress_bar(max_degree + 1, "series", " degrees", progress)
    with bar, np.errstate(under="ignore", divide="ignore"):
        for parity, terms in enumerate(parities):
            result[:, parity::2] = _sum(terms, d, np.arange(parity, max_degree + 1, 2), bar.update)
    return Estimate(*result)


def _log_moment(n: np.ndarray, d: int) -> np.ndarray:
    """log E[tⁿ], for even n and smoothly between."""
    low, high = np.minimum(n, d) / 2, np.maximum(n, d) / 2
    return log_gamma_ratio(0.5, low) - log_gamma_ratio(high + 0.5, low)


def _sum(terms: Terms, d: int, degrees: np.ndarray, tick: Callable[[], object]) -> np.ndarray:
    """Rows of an `Estimate` for degrees of one parity, from E[tⁿ P_{k+2}] / E[tⁿ P_k]."""
    result = np.empty((3, len(degrees)))
    n, rows = terms.n, terms.rows
    logs = terms.log_scale + _log_moment(n + degrees[:1].sum(), d)
    offset, first = np.longdouble(0), np.abs(logs)
    for i, k in enumerate(degrees):
        start = np.searchsorted(n, k)
        n, rows, logs, first = n[start:], rows[:, start:], logs[start:], first[start:]
        # Keeping the leading terms near zero keeps their rounding small.
        peak = logs.argmax()
        offset, logs = offset + logs[peak], logs - logs[peak]
        shares = np.exp(np.maximum(logs, LOG_TINY))
        value, coarse, error = rows @ shares
        rounding = EPS * (64 + 4 * k + 4 * first[peak] + 4 * abs(float(offset)))
        error += abs(value - coarse) + rounding * abs(value)
        result[:, i] = offset + np.log(abs(value)), np.sign(value), offset + np.log(error)
        logs += np.log((n - k) / (n + k + d + 1))
        tick()
    return result


def _smooth_terms(formula: Formula, growth: Growth, d: int, max_degree: int) -> list[Terms]:
    """Enough coefficients for the top degree, and Cauchy's bound on the rest as an error."""

    def tail(start: int) -> tuple[np.ndarray, np.ndarray]:
        n = start * TAIL_RATIO ** np.arange(TAIL_POINTS)
        stands_for = 2 + (TAIL_RATIO - 1) * n  # the whole powers up to the next of these
        logs = growth.bound(n - 1, growth.best(n - 1)) - np.log(n) + np.log(stands_for)
        return n, np.minimum(logs, np.log(formula.value(np.ones(1))))

    k = max_degree
    n, logs = tail(k + 1)
    low = (n - k + 1) / 2
    logs += log_gamma_ratio(n - k + 1, k) - log_gamma_ratio(low, k + d / 2)  # ∝ E[tⁿ P_k]
    needed = n[logs > logs.max() + LOG_NEGLIGIBLE].max() * SPARE_SHARE + SPARE_TERMS
    # Where the cap is far too low, more coefficients would not help.
    count = int(
        min(needed, MAX_COEFFICIENTS) if needed < 4 * MAX_COEFFICIENTS else FEW_COEFFICIENTS
    )
    count = max(count, 2 * k + SPARE_TERMS) if count < needed else count
    return _with_tail(coefficients(formula, growth, count), *tail(count))


def _with_tail(head: Estimate, powers: np.ndarray, log_bounds: np.ndarray) -> list[Terms]:
    """Each parity's share of the head, and then errors at these powers."""
    count = len(head.sign)
    rest = Estimate(np.full(len(powers), -np.inf), np.zeros(len(powers)), log_bounds)
    b = Estimate(*map(np.concatenate, zip(head, rest, strict=True)))
    n, place = np.concatenate([np.arange(count), powers]), np.arange(count + len(powers))
    chosen = [(place % 2 == parity) | (place >= count) for parity in (0, 1)]
    return [Terms.of(n[c], Estimate(*(a[c] for a in b)), c[c], c[c]) for c in chosen]


def _singular_terms(formula: Formula, growth: Growth, d: int, max_degree: int) -> list[Terms]:
    """Whole powers under a smooth window, and the rest as a trapezoid rule in log n."""
    # E[tⁿ P_k] has a peak whose relative width is at least 1 / √min(d, k).
    step = min(MAX_LOG_STEP, 0.25 / np.sqrt(min(d, max_degree + 1)))
    width = STEPS_PER_WIDTH * step
    window = 2 * HALF_WINDOW * width
    clearance = min(cut.clearance for cut in formula.cuts())
    count = int(np.clip(-LOG_ROUNDING / np.log1p(clearance), HEAD, MAX_COEFFICIENTS // 2))
    start = 2 * max_degree + FIRST_SMOOTH + count
    span = window + np.log1p(max_degree / d) - 2 * LOG_TAIL / (d + 1) + 2
    smooth = start * np.exp(step * np.arange(int(span / step)))
    whole = np.arange(int(start * np.exp(window)))
    n = np.concatenate([whole, smooth])
    past = np.log(np.maximum(n, 1) / start) / width - HALF_WINDOW
    fine = special.erfc(past) / 2
    fine[len(whole) :] = special.erfc(-past[len(whole) :]) / 2 * step * smooth / 2
    coarse = fine * np.concatenate([np.ones(len(whole)), 2 * (np.arange(len(smooth)) % 2)])

    head = coefficients(formula, growth, count)
    sides = [(cut.sign, *_along_cut(cut, n[count:], formula.depth)) for cut in formula.cuts()]
    result = []
    for parity in (0, 1):
        values = np.sum([sign**parity * value for sign, value, _ in sides], axis=0)
        rest = Estimate.of(values, np.sum([error for _, _, error in sides], axis=0))
        chosen = np.flatnonzero(np.concatenate([whole % 2 == parity, smooth > 0]))
        chosen = chosen[np.argsort(n[chosen])]
        b = Estimate(*(np.concatenate(pair)[chosen] for pair in zip(head, rest, strict=True)))
        result.append(Terms.of(n[chosen], b, fine[chosen], coarse[chosen]))
    return result


def _along_cut(cut: Cut, n: np.ndarray, depth: int) -> tuple[np.ndarray, np.ndarray]:
    """One cut's share of b_n, (1/π) ∫ Im K(x + i0) x^(−n−1) dx, and its error."""
    step = CUT_STEP
    log_x = np.exp(np.arange(np.log(CUT_DECAY / n.min()), -np.log(n.max()) - CUT_DEPTH, -step))
    fine = cut.jump(np.expm1(log_x)) * log_x * step / np.pi
    # One coarser rule could agree by chance, where a branch point spoils the convergence.
    coarser = [stride * fine * (np.arange(len(fine)) % stride == 1) for stride in (2, 3)]
    rows = np.stack([fine, np.abs(fine), *coarser], axis=1)
    blocks = np.array_split(n, 1 + len(n) // 2048)
    sums = np.concatenate([np.exp(np.maximum(-np.outer(b, log_x), -600)) @ rows for b in blocks])
    value, size, *coarse = sums.T * np.exp(-n * cut.log_start)
    return value, np.abs(value - coarse).sum(axis=0) + 64 * EPS * depth * size
