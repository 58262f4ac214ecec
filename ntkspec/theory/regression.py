"""Learning curves of kernel regression (Bordelon, Canatar and Pehlevan; Simon et al.)."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import optimize, special

from ntkspec import arguments
from ntkspec.spectral.result import Spectrum
from ntkspec.tables import Table, Tabular


@dataclass(frozen=True, eq=False, repr=False)
class LearningCurve(Tabular):
    """The expected test error of kernel regression, against the number of training points.

    Attributes:
        name: The kernel's name.
        n: The numbers of points.
        test_mse: The mean squared error on fresh labels, their noise included.
        learnability: The share λ_k / (λ_k + κ) of each degree that is learnt, (len(n), degrees).
        kappa: κ, the eigenvalue at which a mode is half learnt.
    """

    name: str
    n: np.ndarray
    test_mse: np.ndarray
    learnability: np.ndarray
    kappa: np.ndarray

    def table(self) -> Table:
        """A row per sample size."""
        rows = list(zip(self.n, self.test_mse, self.kappa, strict=True))
        return Table(f"Learning curve of {self.name}", ("n", "test MSE", "kappa"), rows)


def learning_curve(
    spectrum: Spectrum, target_power: Any, n: Any, ridge: float = 0.0, noise: float = 0.0
) -> LearningCurve:
    """Predicts the test error of the regression (gram + ridge · I) α = y on n uniform points.

    κ solves n = Σ L_i + ridge/κ, with L_i = λ_i / (λ_i + κ) for every mode. The error is then
    n / (n − Σ L_i²) · (Σ (1 − L_i)² v_i² + noise). The kernel's trace beyond `max_degree`, and in
    unresolved degrees, counts as extra ridge, which is right while those eigenvalues are far
    below κ: let the spectrum have many more modes than n.

    Args:
        spectrum: The kernel's spectrum.
        target_power: The target's mean square per degree, as a sequence or a {degree: power} dict.
        n: The numbers of training points.
        ridge: What is added to the Gram matrix's diagonal.
        noise: The variance of the labels' noise.

    Example:
        >>> s = ns.spectrum(ns.MLP(depth=2).ntk, ns.Sphere(9), max_degree=20)
        >>> ns.learning_curve(s, {2: 1.0}, n=[10, 100, 1000]).test_mse.round(2)
        array([1.1, 0.3, 0. ])
    """
    if not isinstance(spectrum, Spectrum):
        raise TypeError("spectrum must be what ns.spectrum returns")
    power, sizes = spectrum._power(target_power), arguments.integers("n", n, 1)
    ridge = arguments.number("ridge", ridge, zero=True)
    noise = arguments.number("noise", noise, zero=True)
    spectrum._require_known(spectrum.resolved, "learning_curve")
    logs = np.where(spectrum.resolved, spectrum.log_eigenvalues, -np.inf)
    counts = spectrum.log_multiplicities
    # What a subtraction leaves of the trace is no smaller than its rounding.
    ridge += max(spectrum.trace - np.exp(logs + counts).sum(), 1e-16 * spectrum.trace)

    def excess(log_kappa: float, size: int) -> float:
        learnt = special.logsumexp(counts + special.log_expit(logs - log_kappa))
        return np.logaddexp(learnt, np.log(ridge) - log_kappa) - np.log(size)

    bracket = np.log([ridge / 2, 2 * (ridge + spectrum.trace)])
    roots = np.array([optimize.brentq(excess, *(bracket - np.log(s)), args=(s,)) for s in sizes])
    learnt, left = (special.log_expit(sign * (logs - roots[:, None])) for sign in (1, -1))
    room = np.exp(counts + learnt + left).sum(axis=1) + ridge * np.exp(-roots)  # n − Σ L²
    errors = sizes / room * (np.exp(2 * left) @ power + noise)
    return LearningCurve(spectrum.name, sizes, errors, np.exp(learnt), np.exp(roots))
