"""Taylor coefficients of a kernel, each to relative accuracy, from FFTs on complex circles."""

from dataclasses import dataclass

import numpy as np
from scipy import fft

from ntkspec.backend.precision import EPS
from ntkspec.kernels.formula import Formula
from ntkspec.spectral.estimate import Estimate

# How far, in natural logarithms, a circle may be from the best one for a coefficient.
LOSS = 3.0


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
