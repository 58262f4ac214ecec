"""Learning curves of kernel regression (Bordelon, Canatar and Pehlevan; Simon et al.)."""

from dataclasses import dataclass, field

import numpy as np
from numpy.typing import ArrayLike
from scipy import optimize, special

from ntkspec.boundary import arguments
from ntkspec.boundary.feedback import SpectrumWarning, warn
from ntkspec.boundary.tables import Table, Tabular
from ntkspec.spectral.result import Spectrum
from ntkspec.theory.modes import (
    TRACE_ROUNDING,
    AnySpectrum,
    DegreeModes,
    by_degree,
    require_spectrum,
)
from ntkspec.theory.resampling import RIDGES, resampled_curve

# The degrees that were not computed may change the error by this share before a warning is due,
# unless the change is a negligible share of the target.
TRUNCATION_WITHIN, NEGLIGIBLE = 0.15, 1e-12
# The formula takes the harmonics at the points for independent Gaussians, which in low dimension
# they are far from. By dimension, the share of κ that the ridge must supply for simulated
# regressions to come within about a fifth of it.
RIDGE_SHARE_NEEDED = {1: 0.65, 2: 0.5, 3: 0.15}


@dataclass(frozen=True, eq=False, repr=False)
class LearningCurve(Tabular):
    """The expected test error of kernel regression, against the number of training points.

    Attributes:
        name: The kernel's name.
        n: The numbers of points.
        test_mse: The mean squared error on fresh labels, their noise included.
        learnability: The share λ_k / (λ_k + κ) of each degree that is learnt, (len(n), degrees).
        kappa: κ, the eigenvalue at which a mode is half learnt.
        errors: From a sample, the standard error of `test_mse`; and otherwise empty. A sample has
            no degrees, so `learnability` then has no columns, and `kappa` is NaN.
    """

    name: str
    n: np.ndarray
    test_mse: np.ndarray
    learnability: np.ndarray
    kappa: np.ndarray
    errors: np.ndarray = field(default_factory=lambda: np.zeros(0))

    def table(self) -> Table:
        name, last = ("error", self.errors) if self.errors.size else ("kappa", self.kappa)
        rows = list(zip(self.n, self.test_mse, last, strict=True))
        return Table(f"Learning curve of {self.name}", ("n", "test MSE", name), rows)


def learning_curve(
    spectrum: AnySpectrum,
    target_power: object,
    n: ArrayLike,
    ridge: float | str = 0.0,
    noise: float = 0.0,
    *,
    seed: int = 0,
) -> LearningCurve:
    """Predicts the test error of the regression (gram + ridge · I) α = y on n random points.

    From a sample of N points and their labels, it fits n of them and tests on the rest, in many
    random orders. With several outputs, the squared error is summed over them.

    From a spectrum by degree, the points are uniform.
    κ solves n = Σ L_i + ridge/κ, with L_i = λ_i / (λ_i + κ) for every mode. The error is then
    n / (n − Σ L_i²) · (Σ (1 − L_i)² v_i² + noise). The kernel's trace beyond `max_degree`, and in
    unresolved degrees, counts as extra ridge, which is right while those eigenvalues are far
    below κ: let the spectrum have many more modes than n.

    Args:
        spectrum: From `spectrum`; or from `sample_spectrum`, with all its eigenpairs.
        target_power: The target's mean square per degree, in any form that `predict_loss` takes.
            For a sample, the targets y. A kernel with one output takes any number of columns, so
            give it classes as one-hot rows.
        n: The numbers of training points.
        ridge: What is added to the Gram matrix's diagonal. Without it the fit goes through the
            labels' noise, and is far worse than training that stops early. For such training use
            "best": each fit to a sample takes the ridge with the least leave-one-out error on its
            own n points, and a spectrum by degree the one with the least predicted error.
        noise: The variance of the labels' noise. A sample's labels hold their own.
        seed: For a sample's orders.

    Returns:
        The `LearningCurve`, with `test_mse` of shape (len(n),).

    Warns:
        SpectrumWarning: If the degrees beyond `max_degree` could matter; and with little ridge in
            up to three dimensions, where the formula is too low. For a sample, if n is above
            0.9 N, from where the curve is extrapolated.

    Example:
        >>> s = ns.spectrum(ns.MLP(depth=2).ntk, ns.Sphere(9), max_degree=20)
        >>> ns.learning_curve(s, {2: 1.0}, n=[10, 100, 1000]).test_mse.round(2)
        array([1.1, 0.3, 0. ])
    """
    sizes, fixed = arguments.integers("n", n, 1), None
    if isinstance(ridge, str):
        arguments.choice("ridge", ridge, ("best",), ", or a number")
    else:
        fixed = arguments.number("ridge", ridge, zero=True)
    noise, seed = arguments.number("noise", noise, zero=True), arguments.seed(seed)
    require_spectrum(spectrum)
    if isinstance(spectrum, Spectrum):
        return _by_degree(spectrum, target_power, sizes, fixed, noise)
    if noise:
        raise ValueError("a sample's labels hold their own noise: add any more to y itself")
    test_mse, errors = resampled_curve(spectrum, target_power, sizes, fixed, seed)
    return LearningCurve(
        name=spectrum.name,
        n=sizes,
        test_mse=test_mse,
        learnability=np.zeros((len(sizes), 0)),
        kappa=np.full(len(sizes), np.nan),
        errors=errors,
    )


def _by_degree(
    spectrum: Spectrum, target_power: object, sizes: np.ndarray, given: float | None, noise: float
) -> LearningCurve:
    power = by_degree(target_power, spectrum.degrees)
    spectrum.require_known(spectrum.resolved, "learning_curve")
    modes, counts = DegreeModes(spectrum), spectrum.log_multiplicities
    logs = np.where(spectrum.resolved, modes.logs, -np.inf)
    problem = _Regression(logs, counts, power, modes.leftover, noise)
    ridge = problem.best_ridges(sizes) if given is None else np.full(len(sizes), given)
    curve = problem.curve(spectrum.name, sizes, ridge)

    if modes.log_beyond > -np.inf:
        # The truth lies between the leftover as ridge, and as the fewest modes that could hold it.
        fewest = _Regression(
            logs=np.append(logs, modes.log_beyond),
            log_counts=np.append(counts, np.log(modes.leftover) - modes.log_beyond),
            power=np.append(power, 0),
            leftover=TRACE_ROUNDING * spectrum.trace,
            noise=noise,
        )
        other = fewest.curve(spectrum.name, sizes, ridge).test_mse
        doubt = np.abs(curve.test_mse - other) - TRUNCATION_WITHIN * curve.test_mse
        if (doubtful := doubt > NEGLIGIBLE * (power.sum() + noise)).any():
            warn(
                f"{modes.leftover / spectrum.trace:.1%} of the kernel's trace lies beyond this "
                f"spectrum's degrees, and counts as ridge; from n = {sizes[doubtful].min():,} "
                "those degrees may be learnt, and the curve may be far off: raise max_degree",
                SpectrumWarning,
            )
    if (ridge / (sizes * curve.kappa) < RIDGE_SHARE_NEEDED.get(spectrum.domain.d, 0)).any():
        warn(
            f"with little or no ridge, this average-case formula is too low on {spectrum.domain}, "
            "by up to 8 times on the circle: it holds in higher dimension, or with more ridge",
            SpectrumWarning,
        )
    return curve


@dataclass(frozen=True)
class _Regression:
    """Groups of modes, with their log λ, the log of their number, and the target's power.

    The trace that is `leftover` beyond them acts as a ridge.
    """

    logs: np.ndarray
    log_counts: np.ndarray
    power: np.ndarray
    leftover: float
    noise: float

    def curve(self, name: str, sizes: np.ndarray, ridges: np.ndarray) -> LearningCurve:
        """With a ridge for each size."""
        ridges = ridges + self.leftover
        roots = np.array(list(map(self._log_kappa, sizes, ridges)))
        learnt, left = (special.log_expit(sign * (self.logs - roots[:, None])) for sign in (1, -1))
        # n − Σ L², without its cancellation
        room = np.exp(self.log_counts + learnt + left).sum(axis=1) + ridges * np.exp(-roots)
        errors = sizes / room * (np.exp(2 * left) @ self.power + self.noise)
        return LearningCurve(
            name=name, n=sizes, test_mse=errors, learnability=np.exp(learnt), kappa=np.exp(roots)
        )

    def best_ridges(self, sizes: np.ndarray) -> np.ndarray:
        """For each size, that of the least error."""
        trace = np.exp(self.logs + self.log_counts).sum() + self.leftover
        grids = np.outer(sizes * trace, RIDGES)
        curves = (
            self.curve("", np.full(len(RIDGES), n), ridges)
            for n, ridges in zip(sizes, grids, strict=True)
        )
        return grids[np.arange(len(sizes)), [curve.test_mse.argmin() for curve in curves]]

    def _log_kappa(self, size: int, ridge: float) -> float:
        def excess(log_kappa: float) -> float:
            learnt = special.logsumexp(self.log_counts + special.log_expit(self.logs - log_kappa))
            return np.logaddexp(learnt, np.log(ridge) - log_kappa) - np.log(size)

        trace = np.exp(self.logs + self.log_counts).sum() + ridge
        return optimize.brentq(excess, *np.log(np.array([ridge / 2, 2 * trace]) / size))
