"""Lazy gradient descent, where each mode decays as (1 − ηλ)^t, and the bound on its test error."""

import math

import numpy as np
from numpy.typing import ArrayLike
from scipy import special

from ntkspec.boundary import arguments, memory
from ntkspec.boundary.feedback import SpectrumWarning, warn
from ntkspec.theory.dynamics import Dynamics
from ntkspec.theory.modes import AnySpectrum, Modes, modes_of
from ntkspec.theory.momentum import dynamics_of

# A warning is due once unresolved eigenvalues could change a result by this share.
MATERIAL = 0.01
# An eigenvalue that was not computed may tie with the largest, to within that one's error.
LOG_TIE = 0.02


def _loss_scale(modes: Modes, reduction: str, n: int | None) -> int:
    """What the loss is multiplied by, against the mean."""
    if arguments.choice("reduction", reduction, ("mean", "sum")) == "mean":
        arguments.refuse("applies only to reduction='sum': pass that, or leave n out", n=n)
        return 1
    return modes.sample_size(n, "reduction='sum'")


def warn_if_truncated(modes: Modes, dynamics: Dynamics, rate: float) -> None:
    """Warns if an eigenvalue beyond the modes could make that rate unstable."""
    safe = dynamics.limit(modes.log_beyond)
    if modes.log_beyond > modes.log_largest + LOG_TIE and rate >= safe:
        warn(
            f"the trace of {modes.name} leaves room for an eigenvalue of up to "
            f"{math.exp(modes.log_beyond):.3g} beyond this spectrum's degrees, so only rates below "
            f"{safe:.4g} are sure to be stable: raise max_degree",
            SpectrumWarning,
        )


def _stable(
    spectrum: AnySpectrum,
    learning_rate: float,
    reduction: str,
    n: int | None,
    momentum: float | None,
    nesterov: bool,
    flow: bool,
) -> tuple[Modes, Dynamics]:
    """A spectrum's modes, and the dynamics of a rule on them, unless it diverges."""
    modes = modes_of(spectrum)
    dynamics = dynamics_of(
        learning_rate, momentum, nesterov, flow=flow, scale=_loss_scale(modes, reduction, n)
    )
    if modes.log_largest > -math.inf:
        dynamics.require_stable(modes.log_largest, modes.name_largest(), modes.rate_note)
    warn_if_truncated(modes, dynamics, dynamics.learning_rate)
    return modes, dynamics


def _checked_steps(steps: ArrayLike, modes: Modes, dynamics: Dynamics) -> np.ndarray:
    t = arguments.real_array("steps", steps)
    if (t < 0).any() or (dynamics.is_discrete and (t % 1).any()):
        raise ValueError("steps must be at least 0, and whole numbers unless flow=True")
    memory.require(40 * t.size * len(modes.logs), "this prediction", "ask for fewer steps")
    return t


def _steps_by_mode(steps: ArrayLike, modes: Modes, dynamics: Dynamics) -> np.ndarray:
    """The checked steps, with a warning if an unresolved mode could have moved by then."""
    t = _checked_steps(steps, modes, dynamics)
    most = dynamics.learnt(modes.log_ceilings[modes.hidden], t.max(initial=0)).max(initial=0)
    if most > MATERIAL:
        modes.warn_of_hidden(
            f"by the last step, anything up to {most:.0%} of their modes is learnt"
        )
    return t


def max_learning_rate(
    spectrum: AnySpectrum,
    *,
    reduction: str = "mean",
    n: int | None = None,
    momentum: float | None = None,
    nesterov: bool = False,
) -> float:
    """2 / λ_max, the rate at and above which gradient descent diverges.

    λ_max is the largest eigenvalue in `spectrum`. For a network on a sphere or a cube that is λ_0
    or λ_1; on a torus, let `max_degree` reach the features' frequencies. If the kernel's trace
    leaves room for a larger one beyond `max_degree`, a warning gives the rate that is sure.

    A sample's `weights` are scaled to sum to 1, and the rate is for that loss: divide it by their
    sum for a loop that uses them as they are, or give them to a `Term`, which keeps them.

    Args:
        spectrum: From `spectrum` or `sample_spectrum`.
        reduction: "mean" for ½ mean(r²), or "sum" for the paper's ½ Σ r².
        n: The number of points, for "sum".
        momentum: β, as in `optax.sgd`. It multiplies the limit by 1 + β.
        nesterov: Whether the momentum is Nesterov's, which also divides the limit by 1 + 2β.

    Returns:
        The rate, as a float.

    Example:
        >>> s = ns.spectrum(ns.TwoLayerReLU().ntk, ns.Sphere(1), max_degree=4)
        >>> round(ns.max_learning_rate(s), 2)
        11.39
    """
    modes = modes_of(spectrum)
    dynamics = dynamics_of(1.0, momentum, nesterov, scale=_loss_scale(modes, reduction, n))
    warn_if_truncated(modes, dynamics, rate=math.inf)
    return dynamics.limit(modes.log_largest)


def predict_residual(
    spectrum: AnySpectrum,
    learning_rate: float,
    steps: ArrayLike,
    *,
    flow: bool = False,
    reduction: str = "mean",
    n: int | None = None,
    momentum: float | None = None,
    nesterov: bool = False,
) -> np.ndarray:
    """(1 − ηλ_k)^t: the signed share of each degree that is left after t steps.

    Args:
        spectrum: From `spectrum`, or from `sample_spectrum` for a value per eigenvector.
        learning_rate: η, below `max_learning_rate`.
        steps: One t, or an array of them.
        flow: Whether to use gradient flow, exp(−ηλt), in place of discrete steps.
        reduction: "mean" for ½ mean(r²), or "sum" for the paper's ½ Σ r².
        n: The number of points, for "sum".
        momentum: As in `optax.sgd`, whose polynomial in ηλ then takes the place of (1 − ηλ)^t.
        nesterov: Whether the momentum is Nesterov's.

    Returns:
        An array of shape `steps.shape + (degrees,)`: 1 where null, and NaN where a degree is
        unresolved. A sample's unresolved modes get numbers, and a warning once those could matter.

    Example:
        >>> s = ns.spectrum(ns.TwoLayerReLU(bias=False).ntk, ns.Sphere(2), max_degree=3)
        >>> ns.predict_residual(s, learning_rate=6.0, steps=2).round(3)
        array([0.391, 0.25 , 0.699, 1.   ])
    """
    modes, dynamics = _stable(spectrum, learning_rate, reduction, n, momentum, nesterov, flow)
    return dynamics.residual(modes.logs, _steps_by_mode(steps, modes, dynamics))


def early_stopping_filter(
    spectrum: AnySpectrum,
    learning_rate: float,
    steps: ArrayLike,
    *,
    flow: bool = False,
    reduction: str = "mean",
    n: int | None = None,
    momentum: float | None = None,
    nesterov: bool = False,
) -> np.ndarray:
    """1 − (1 − ηλ_k)^t: the low-pass filter that stopping after t steps applies to a target.

    It takes the arguments of `predict_residual`, and keeps its relative accuracy where it is tiny.

    Returns:
        An array of shape `steps.shape + (degrees,)`.

    Example:
        >>> s = ns.spectrum(ns.TwoLayerReLU().ntk, ns.Sphere(1), max_degree=16)
        >>> ns.early_stopping_filter(s, learning_rate=5.0, steps=100)[[2, 8, 16]].round(2)
        array([1.  , 0.34, 0.1 ])
    """
    modes, dynamics = _stable(spectrum, learning_rate, reduction, n, momentum, nesterov, flow)
    return dynamics.learnt(modes.logs, _steps_by_mode(steps, modes, dynamics))


def steps_to_learn(
    spectrum: AnySpectrum,
    learning_rate: float,
    tolerance: float = 0.05,
    *,
    flow: bool = False,
    reduction: str = "mean",
    n: int | None = None,
    momentum: float | None = None,
    nesterov: bool = False,
) -> np.ndarray:
    """The least t with abs(1 − ηλ_k)^t ≤ `tolerance`, for each degree, as floats.

    It is inf where the degree is null (or t is beyond float64), and NaN where it is unresolved.
    For a sample's unresolved modes it is what their residuals allow, and a warning says so.
    Under momentum a residual may swing through zero, so it is the t from which it stays that low.
    `tolerance` is a ratio of residual norms. The other arguments are those of `predict_residual`.

    Returns:
        Floats, of shape (degrees,), or (pairs,) for a sample.

    Example:
        >>> s = ns.spectrum(ns.TwoLayerReLU(bias=False).ntk, ns.Sphere(1), max_degree=4)
        >>> ns.steps_to_learn(s, learning_rate=1.0)
        array([ 29.,  23.,  52.,  inf, 390.])
    """
    tolerance = arguments.number("tolerance", tolerance, below=1)
    modes, dynamics = _stable(spectrum, learning_rate, reduction, n, momentum, nesterov, flow)
    if modes.hidden.any():
        modes.warn_of_hidden("their modes may take any number of steps more than those given")
    return dynamics.steps_to(modes.logs, tolerance)


def predict_loss(
    spectrum: AnySpectrum,
    target: object,
    learning_rate: float,
    steps: ArrayLike,
    *,
    flow: bool = False,
    reduction: str = "mean",
    n: int | None = None,
    momentum: float | None = None,
    nesterov: bool = False,
) -> np.ndarray:
    """The loss after t steps from a zero output, ½ Σ (1 − ηλ_i)^(2t) power_i (the paper's Eq. 5).

    For a `SampleSpectrum`, `target` is the values y at its points. For a `Spectrum` it is the mean
    square per degree: a {degree: power} dict, pairs, a pandas Series, a `Decomposition`, or a
    sequence, which draws a warning if it looks like values. The other arguments are those of
    `predict_residual`.

    If only the leading eigenpairs are known, the rest of y counts as never learnt, which makes the
    result an upper bound.

    Returns:
        An array of the shape of `steps`.

    Example:
        >>> x, _ = ns.Sphere(1).grid(64)
        >>> s = ns.sample_spectrum(ns.TwoLayerReLU().ntk, x)
        >>> ns.predict_loss(s, x[:, 0], learning_rate=1.0, steps=[0, 10]).round(3)
        array([0.25 , 0.023])
    """
    modes, dynamics = _stable(spectrum, learning_rate, reduction, n, momentum, nesterov, flow)
    power, rest = modes.target(target, "predict_loss")
    t, used = _checked_steps(steps, modes, dynamics), power > 0
    modes.warn_if_unlearnable(power, "that part is never learnt")

    def loss(logs: np.ndarray) -> np.ndarray:
        return (dynamics.residual(logs[used], t) ** 2 @ power[used] + rest) / 2 * dynamics.scale

    if (used & modes.hidden).any():
        low, high = loss(modes.log_ceilings), loss(np.where(modes.hidden, -np.inf, modes.logs))
        if np.any(high - low > MATERIAL * high):
            modes.warn_of_hidden(f"the last loss lies between {low.min():.3g} and {high.min():.3g}")
    return loss(modes.logs)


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
