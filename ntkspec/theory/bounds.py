"""The generalisation bound of the paper's Eq. 14."""

import numpy as np
from scipy import special

from ntkspec.theory.modes import AnySpectrum, modes_of


def generalization_bound(spectrum: AnySpectrum, target: object, n: int | None = None) -> float:
    """√(2 yᵀH⁻¹y / n), where H is the Gram matrix; that is, √(2 Σ (power_i / λ_i) / n).

    Args:
        spectrum: A whole `SampleSpectrum` for the exact value, or a `Spectrum` for its limit.
        target: The values y for the first; the mean square per degree for the second.
        n: The number of points. A `SampleSpectrum` knows its own.

    Returns:
        The bound, as a float. If the target has a null degree it is inf, and a warning names it.

    Example:
        >>> s = ns.spectrum(ns.TwoLayerReLU().ntk, ns.Sphere(1), max_degree=5)
        >>> round(ns.generalization_bound(s, {5: 0.5}, n=10_000), 4)  # cos 5θ: √(2π² 5² / n)
        0.2221
    """
    modes = modes_of(spectrum)
    power, _ = modes.target(target, "generalization_bound")
    if not modes.is_whole:
        raise ValueError("the bound depends on the smallest eigenvalues: leave out top=...")
    n, used = modes.sample_size(n, "the bound"), power > 0
    modes.warn_if_unlearnable(power, "the bound is infinite")
    if not used.any():
        return 0.0
    log_norm = special.logsumexp(np.log(power[used]) - modes.logs[used])
    if np.isfinite(log_norm) and (used & modes.hidden).any():
        modes.warn_of_hidden("the target reaches into them, so the bound may be any amount larger")
    with np.errstate(over="ignore"):
        return float(np.exp((log_norm + np.log(2 / n)) / 2))
