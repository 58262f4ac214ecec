"""`Modes`: a spectrum as the predictions see it, whether it is by degree or of a sample."""

import abc
import math
from typing import Any, NamedTuple

import numpy as np

from ntkspec.boundary import arguments
from ntkspec.boundary.feedback import SpectrumWarning, listed, rescaling, warn
from ntkspec.domains import Hypercube, Torus
from ntkspec.spectral.result import Spectrum
from ntkspec.spectral.sample_result import SampleSpectrum, solver_rounding
from ntkspec.theory import powers

AnySpectrum = Spectrum | SampleSpectrum

STRAY_BELOW = 1e-13  # the square of what float32 leaves of a sampled target in the other modes
TRACE_ROUNDING = 1e-16


class Target(NamedTuple):
    """A target's mean square in each mode, and in all that were not computed."""

    power: np.ndarray
    rest: float


class Modes(abc.ABC):
    """Eigenvalues, and what else a prediction has to know of them.

    Attributes:
        name: The kernel's name.
        logs: log λ; −inf for a null mode, and NaN for one that nothing can be said of.
        hidden: Which modes are only known to lie between zero and `log_ceilings`.
        log_ceilings: The most that each log λ may be.
        log_beyond: log of the most that an eigenvalue which was not computed may be.
        rate_note: What a rate must be followed by, in a message.
        is_whole: Whether a target always lies within these modes.
    """

    name: str
    logs: np.ndarray
    hidden: np.ndarray
    log_ceilings: np.ndarray
    log_beyond: float = -math.inf
    is_whole: bool = True
    rate_note: str = ""

    @property
    def log_largest(self) -> float:
        """log of the largest eigenvalue that was computed."""
        return float(np.nan_to_num(self.logs, nan=-np.inf, neginf=-np.inf).max())

    @abc.abstractmethod
    def name_largest(self) -> str:
        """The mode of that eigenvalue, for a message."""

    @abc.abstractmethod
    def name_null(self, chosen: np.ndarray) -> str:
        """Some null modes, for a message."""

    @abc.abstractmethod
    def _split(self, target: object) -> Target:
        """The user's target by mode."""

    @abc.abstractmethod
    def _require_known(self, used: np.ndarray, purpose: str) -> None:
        """Refuses to go on if nothing can be said of a mode that is used."""

    def sample_size(self, n: int | None, purpose: str) -> int:
        """The user's number of points, which a sample knows by itself."""
        if n is None:
            raise ValueError(f"{purpose} needs n, the number of training points")
        return arguments.integer("n", n, 1)

    def target(self, target: object, purpose: str) -> Target:
        """The target by mode, without the traces that rounding leaves in the doubtful ones."""
        power, rest = self._split(target)
        doubtful = self.hidden | ~np.isfinite(self.logs)
        power = np.where(doubtful & (power < STRAY_BELOW * power.sum()), 0.0, power)
        self._require_known(power > 0, purpose)
        return Target(power, rest)

    def warn_if_unlearnable(self, power: np.ndarray, outcome: str) -> None:
        """Names the null modes that a target reaches into."""
        stuck = (power > 0) & (self.logs == -np.inf)
        if stuck.any():
            warn(
                f"{power[stuck].sum() / power.sum():.0%} of the target lies in the null space of "
                f"{self.name}, at {self.name_null(stuck)}: {outcome}",
                SpectrumWarning,
            )

    def warn_of_hidden(self, outcome: str) -> None:
        """Says that a result rests on eigenvalues that could not be resolved."""
        warn(
            f"{self.hidden.sum()} eigenvalues of {self.name} are unresolved on these points, and "
            f"lie anywhere from 0 to {np.exp(self.log_ceilings[self.hidden].max()):.1e}: {outcome}",
            SpectrumWarning,
        )


class DegreeModes(Modes):
    """The degrees of a `Spectrum`.

    Attributes:
        spectrum: The spectrum.
        leftover: The part of the kernel's trace that lies in no resolved degree.
    """

    def __init__(self, spectrum: Spectrum) -> None:
        self.spectrum, self.name = spectrum, spectrum.name
        self.logs = self.log_ceilings = spectrum.log_eigenvalues
        self.hidden = np.zeros(len(self.logs), bool)
        counted = np.nansum(np.exp(self.logs + spectrum.log_multiplicities))
        # What a subtraction leaves of the trace is no smaller than its rounding.
        self.leftover = float(max(spectrum.trace - counted, TRACE_ROUNDING * spectrum.trace))
        if self.leftover > 0:
            by_trace = math.log(self.leftover) - _log_fewest_beyond(spectrum)
            self.log_beyond = min(by_trace, spectrum.log_beyond)

    def name_largest(self) -> str:
        return f"degree {self.spectrum.degrees[np.nanargmax(self.logs)]}"

    def name_null(self, chosen: np.ndarray) -> str:
        return listed(self.spectrum.degrees[chosen])

    def _split(self, target: object) -> Target:
        return Target(powers.by_degree(target, self.spectrum.degrees), rest=0.0)

    def _require_known(self, used: np.ndarray, purpose: str) -> None:
        self.spectrum.require_known(used, purpose)


def _log_fewest_beyond(spectrum: Spectrum) -> float:
    """log of the fewest eigenfunctions that share an eigenvalue beyond the spectrum's degrees."""
    domain, top = spectrum.domain, int(spectrum.degrees.max())
    if isinstance(domain, Hypercube):
        return math.inf if top == domain.d else 0.0
    return math.log(2) if isinstance(domain, Torus) else float(domain.log_multiplicities(top + 1))


class SampleModes(Modes):
    """The eigenpairs of a `SampleSpectrum`. One that is lost in rounding counts at its ceiling."""

    def __init__(self, spectrum: SampleSpectrum) -> None:
        self.spectrum, self.name = spectrum, spectrum.name
        estimates, logs = spectrum.estimates, spectrum.log_eigenvalues
        self.rate_note = rescaling(spectrum.origin.weights_sum)
        self.is_whole = len(estimates) == spectrum.size
        self.hidden = np.isnan(logs) & ~spectrum.resolved
        ceilings = np.abs(estimates) + spectrum.residuals
        is_noise = estimates <= 2 * solver_rounding(spectrum.size, estimates)
        with np.errstate(divide="ignore"):
            self.logs = np.where(self.hidden, np.log(np.where(is_noise, ceilings, estimates)), logs)
            self.log_ceilings = np.where(self.hidden, np.log(ceilings), logs)

    def name_largest(self) -> str:
        return "the top mode"

    def sample_size(self, n: int | None, purpose: str) -> int:
        self.spectrum.require_no_terms(purpose)
        return super().sample_size(len(self.spectrum.weights) if n is None else n, purpose)

    def name_null(self, chosen: np.ndarray) -> str:
        if not all(self.spectrum.origin.powers):
            degrees = np.unique(self.spectrum.degrees[chosen])
            degrees = degrees[(degrees >= 0) & self.spectrum.origin.powers.null(degrees)]
            if degrees.size:
                return listed(degrees)
        return f"{chosen.sum()} of the Gram matrix's eigenvectors"

    def _split(self, target: Any) -> Target:
        power = self.spectrum.alignment(target)
        rest = 0.0 if self.is_whole else (self.spectrum.weighted(target) ** 2).sum() - power.sum()
        return Target(power, rest=max(rest, 0.0))

    def _require_known(self, used: np.ndarray, purpose: str) -> None:
        if np.isnan(self.logs[used]).any():
            raise ValueError(f"{purpose} needs a positive definite kernel, and {self.name} is not")


def require_spectrum(spectrum: object) -> None:
    """Refuses anything else as a `spectrum` argument."""
    if not isinstance(spectrum, AnySpectrum):
        raise TypeError("spectrum must be what ns.spectrum or ns.sample_spectrum returns")


def modes_of(spectrum: AnySpectrum) -> Modes:
    """The modes of a `spectrum` argument."""
    require_spectrum(spectrum)
    return DegreeModes(spectrum) if isinstance(spectrum, Spectrum) else SampleModes(spectrum)
