"""The eigenvalues of the paper's two kernels, in every dimension."""

import numpy as np

from ntkspec.backend.precision import EPS
from ntkspec.domains.gegenbauer import log_gamma_ratio
from ntkspec.kernels.profile import Profile
from ntkspec.kernels.recursion import Recursion
from ntkspec.spectral.result import Estimate


def applies(kernel: Profile) -> bool:
    """Whether `kernel` is the NTK of a `TwoLayerReLU`."""
    formula = kernel.formula
    return isinstance(formula, Recursion) and formula.fixed_readout and formula.get == "ntk"


def eigenvalues(kernel: Profile, d: int, max_degree: int) -> Estimate:
    """Of (w t + b)(π − θ)/2π.

    The second factor is the step function's convolution with itself, so its eigenvalues are the
    squares of s_k = E[1(t > 0) P_k]. Multiplying by t then mixes neighbouring degrees.
    """
    formula = kernel.formula
    assert isinstance(formula, Recursion)
    k = np.arange(max_degree + 2.0)
    odd, half = k[1::2] / 2, (d + 1) / 2
    low, high = np.minimum(odd, half), np.maximum(odd, half)
    log_beta = log_gamma_ratio(1, low - 1) - log_gamma_ratio(high, low)
    step = np.full(len(k), -np.inf)
    step[0], step[1::2] = np.log(1 / 4), 2 * (log_beta - np.log(2 * np.pi))

    k = k[:-1]
    with np.errstate(divide="ignore"):
        down = k / np.maximum(2 * k + d - 1, 1)
        times_t = np.logaddexp(np.log(down) + np.roll(step, 1)[:-1], np.log1p(-down) + step[1:])
        logs = np.logaddexp(np.log(formula.w_var) + times_t, np.log(formula.b_gain) + step[:-1])
    nonzero = np.isfinite(logs)
    rounding = EPS * (256 + 16 * np.abs(np.where(nonzero, logs, 0)))
    return Estimate(logs, nonzero.astype(float), logs + np.log(rounding))
