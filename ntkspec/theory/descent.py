"""Gradient descent in the lazy regime, where each mode decays as (1 − ηλ)^t."""

import math
from typing import Any

import numpy as np

from ntkspec import arguments
from ntkspec.feedback import SpectrumWarning, warn
from ntkspec.spectral.result import Spectrum
from ntkspec.spectral.sample_result import SampleSpectrum

AnySpectrum = Spectrum | SampleSpectrum


def require_spectrum(spectrum: Any) -> None:
    """Refuses anything but a spectrum."""
    if not isinstance(spectrum, AnySpectrum):
        raise TypeError("spectrum must be what ns.spectrum or ns.sample_spectrum returns")


def target_power(spectrum: AnySpectrum, target: Any, purpose: str) -> np.ndarray:
    """The target's mean square by mode, without the traces that rounding leaves in the others."""
    require_spectrum(spectrum)
    power = spectrum._power(target)
    # 1e-13 is the square of what float32 leaves in a sampled target.
    stray = ~np.isfinite(spectrum.log_eigenvalues) & (power < 1e-13 * power.sum())
    power = np.where(stray, 0.0, power)
    spectrum._require_known(power > 0, purpose)
    return power


def warn_if_unlearnable(spectrum: AnySpectrum, power: np.ndarray, outcome: str) -> None:
    """Names the null degrees that a target reaches into."""
    stuck = (power > 0) & (spectrum.log_eigenvalues == -np.inf)
    if stuck.any():
        warn(
            f"{power[stuck].sum() / power.sum():.0%} of the target lies in the null space of "
            f"{spectrum.name}, at {spectrum._null_among(stuck)}: {outcome}",
            SpectrumWarning,
        )


def _log_scale(spectrum: AnySpectrum, reduction: str, n: int | None) -> float:
    """log of what the loss is multiplied by, against the mean."""
    require_spectrum(spectrum)
    if arguments.choice("reduction", reduction, ("mean", "sum")) == "mean":
        return 0.0
    if n is None and isinstance(spectrum, SampleSpectrum):
        n = len(spectrum.weights)
    if n is None:
        raise ValueError("reduction='sum' needs n, the number of points that the loss sums over")
    return math.log(arguments.integer("n", n, 1))


def max_learning_rate(
    spectrum: AnySpectrum, *, reduction: str = "mean", n: int | None = None
) -> float:
    """2 / λ_max, the rate at and above which gradient descent diverges.

    λ_max is the largest eigenvalue in `spectrum`. For a network on a sphere or a cube that is λ_0
    or λ_1; on a torus, let `max_degree` reach the features' frequencies.

    Args:
        spectrum: From `spectrum` or `sample_spectrum`.
        reduction: "mean" for ½ mean(r²), or "sum" for the paper's ½ Σ r².
        n: The number of points, for "sum".

    Example:
        >>> s = ns.spectrum(ns.TwoLayerReLU().ntk, ns.Sphere(1), max_degree=4)
        >>> round(ns.max_learning_rate(s), 2)
        11.39
    """
    scale = _log_scale(spectrum, reduction, n)
    largest = np.nan_to_num(spectrum.log_eigenvalues, nan=-np.inf, neginf=-np.inf).max()
    with np.errstate(over="ignore"):
        return float(2 * np.exp(-largest - scale))


def _rates(
    spectrum: AnySpectrum, learning_rate: float, flow: bool, reduction: str, n: int | None
) -> tuple[np.ndarray, np.ndarray]:
    """log of each mode's decay rate −log|1 − ηλ|, and which modes change sign at each step."""
    rate = arguments.number("learning_rate", learning_rate)
    logs = math.log(rate) + _log_scale(spectrum, reduction, n) + spectrum.log_eigenvalues
    if arguments.flag("flow", flow):
        return logs, np.zeros(len(logs), bool)
    limit = max_learning_rate(spectrum, reduction=reduction, n=n)
    if rate >= limit * (1 - 1e-14):
        top = np.nanargmax(logs)
        mode = (
            f"degree {spectrum.degrees[top]}" if isinstance(spectrum, Spectrum) else "the top mode"
        )
        raise ValueError(f"learning_rate={rate:g} diverges: {mode} needs less than {limit:.4g}")
    with np.errstate(all="ignore"):
        step = np.exp(logs)
        exact = np.log(-np.log1p(np.where(step > 1, step - 2, -step)))
    return np.where(logs < -40, logs, exact), step > 1


def _log_decay(
    spectrum: AnySpectrum,
    learning_rate: float,
    steps: Any,
    flow: bool,
    reduction: str,
    n: int | None,
) -> tuple[np.ndarray, np.ndarray]:
    """log |residual| and its sign, of shape (*steps.shape, modes)."""
    rates, alternating = _rates(spectrum, learning_rate, flow, reduction, n)
    t = arguments.real_array("steps", steps)[..., None]
    if (t < 0).any() or (not flow and (t % 1).any()):
        raise ValueError("steps must be at least 0, and whole numbers unless flow=True")
    arguments.require_memory(40 * t.size * len(rates), "this prediction", "ask for fewer steps")
    with np.errstate(all="ignore"):
        logs = np.where(t == 0, 0.0, -np.exp(np.log(t) + rates))
    return logs, np.where(alternating & (t % 2 == 1), -1, 1)


def predict_residual(
    spectrum: AnySpectrum,
    learning_rate: float,
    steps: Any,
    *,
    flow: bool = False,
    reduction: str = "mean",
    n: int | None = None,
) -> np.ndarray:
    """(1 − ηλ_k)^t: the signed share of each degree that is left after t steps.

    Args:
        spectrum: From `spectrum`, or from `sample_spectrum` for a value per eigenvector.
        learning_rate: η, below `max_learning_rate`.
        steps: One t, or an array of them.
        flow: Whether to use gradient flow, exp(−ηλt), in place of discrete steps.
        reduction: "mean" for ½ mean(r²), or "sum" for the paper's ½ Σ r².
        n: The number of points, for "sum".

    Returns:
        An array with one more axis than `steps`: 1 where null, and NaN where unresolved.

    Example:
        >>> s = ns.spectrum(ns.TwoLayerReLU(bias=False).ntk, ns.Sphere(2), max_degree=3)
        >>> ns.predict_residual(s, learning_rate=6.0, steps=2).round(3)
        array([0.391, 0.25 , 0.699, 1.   ])
    """
    logs, signs = _log_decay(spectrum, learning_rate, steps, flow, reduction, n)
    return signs * np.exp(logs)


def early_stopping_filter(
    spectrum: AnySpectrum,
    learning_rate: float,
    steps: Any,
    *,
    flow: bool = False,
    reduction: str = "mean",
    n: int | None = None,
) -> np.ndarray:
    """1 − (1 − ηλ_k)^t: the low-pass filter that stopping after t steps applies to a target.

    It takes the arguments of `predict_residual`, and keeps its relative accuracy where it is tiny.

    Example:
        >>> s = ns.spectrum(ns.TwoLayerReLU().ntk, ns.Sphere(1), max_degree=16)
        >>> ns.early_stopping_filter(s, learning_rate=5.0, steps=100)[[2, 8, 16]].round(2)
        array([1.  , 0.34, 0.1 ])
    """
    logs, signs = _log_decay(spectrum, learning_rate, steps, flow, reduction, n)
    return np.where(signs > 0, -np.expm1(logs), 1 + np.exp(logs)) + 0.0


def steps_to_learn(
    spectrum: AnySpectrum,
    learning_rate: float,
    tolerance: float = 0.05,
    *,
    flow: bool = False,
    reduction: str = "mean",
    n: int | None = None,
) -> np.ndarray:
    """The least t with abs(1 − ηλ_k)^t ≤ `tolerance`, for each degree, as floats.

    It is inf where the degree is null (or t is beyond float64), and NaN where it is unresolved.
    `tolerance` is a ratio of residual norms. The other arguments are those of `predict_residual`.

    Example:
        >>> s = ns.spectrum(ns.TwoLayerReLU(bias=False).ntk, ns.Sphere(1), max_degree=4)
        >>> ns.steps_to_learn(s, learning_rate=1.0)
        array([ 29.,  23.,  52.,  inf, 390.])
    """
    tolerance = arguments.number("tolerance", tolerance, below=1)
    rates, _ = _rates(spectrum, learning_rate, flow, reduction, n)
    with np.errstate(over="ignore"):
        time = np.exp(math.log(-math.log(tolerance)) - rates)
    if flow:
        return time
    # Rounding must not add a step where (1 − ηλ)^t equals the tolerance.
    return np.maximum(np.ceil(time * (1 - 1e-14)), 1)


def predict_loss(
    spectrum: AnySpectrum,
    target: Any,
    learning_rate: float,
    steps: Any,
    *,
    flow: bool = False,
    reduction: str = "mean",
    n: int | None = None,
) -> np.ndarray:
    """The loss after t steps from a zero output, ½ Σ (1 − ηλ_i)^(2t) power_i (the paper's Eq. 5).

    `target` is the values y for a `SampleSpectrum`, and the mean square per degree for a
    `Spectrum`, as a sequence or a dict. The other arguments are those of `predict_residual`.
    If only the leading eigenpairs are known, the rest of y counts as never learnt, which makes the
    result an upper bound.

    Example:
        >>> x, _ = ns.Sphere(1).grid(64)
        >>> s = ns.sample_spectrum(ns.TwoLayerReLU().ntk, x)
        >>> ns.predict_loss(s, x[:, 0], learning_rate=1.0, steps=[0, 10]).round(3)
        array([0.25 , 0.023])
    """
    power = target_power(spectrum, target, "predict_loss")
    logs, _ = _log_decay(spectrum, learning_rate, steps, flow, reduction, n)
    warn_if_unlearnable(spectrum, power, "that part is never learnt")
    total = np.exp(2 * logs[..., power > 0]) @ power[power > 0]
    if isinstance(spectrum, SampleSpectrum) and not spectrum._complete:
        whole = spectrum.weights @ arguments.vector("y", target, len(spectrum.weights)) ** 2
        total = total + max(whole - power.sum(), 0)
    return total / 2 * math.exp(_log_scale(spectrum, reduction, n))
