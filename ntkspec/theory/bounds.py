"""The generalisation bound of the paper's Eq. 14."""

from typing import Any

import numpy as np
from scipy import special

from ntkspec import arguments
from ntkspec.spectral.sample_result import SampleSpectrum
from ntkspec.theory.descent import AnySpectrum, target_power, warn_if_unlearnable


def generalization_bound(spectrum: AnySpectrum, target: Any, n: int | None = None) -> float:
    """√(2 yᵀH⁻¹y / n), where H is the Gram matrix; that is, √(2 Σ (power_i / λ_i) / n).

    Args:
        spectrum: A whole `SampleSpectrum` for the exact value, or a `Spectrum` for its limit.
        target: The values y for the first; the mean square per degree for the second.
        n: The number of points. A `SampleSpectrum` knows its own.

    Returns:
        The bound. If the target has a null degree it is inf, and a warning names the degree.

    Example:
        >>> s = ns.spectrum(ns.TwoLayerReLU().ntk, ns.Sphere(1), max_degree=5)
        >>> round(ns.generalization_bound(s, {5: 0.5}, n=10_000), 4)  # cos 5θ: √(2π² 5² / n)
        0.2221
    """
    power = target_power(spectrum, target, "generalization_bound")
    if isinstance(spectrum, SampleSpectrum):
        if not spectrum._complete:
            raise ValueError("the bound depends on the smallest eigenvalues: leave out top=...")
        n = len(spectrum.weights) if n is None else n
    if n is None:
        raise ValueError("the bound needs n, the number of training points")
    n = arguments.integer("n", n, 1)
    warn_if_unlearnable(spectrum, power, "the bound is infinite")
    used = power > 0
    if not used.any():
        return 0.0
    log_norm = special.logsumexp(np.log(power[used]) - spectrum.log_eigenvalues[used])
    with np.errstate(over="ignore"):
        return float(np.exp((log_norm + np.log(2 / n)) / 2))
