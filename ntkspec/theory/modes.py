"""`Modes`: a spectrum as the predictions see it, whether it is by degree or of a sample."""

import abc
import math
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from ntkspec.boundary import arguments
from ntkspec.boundary.feedback import SpectrumWarning, listed, rescaling, warn
from ntkspec.domains import Hypercube, Torus
from ntkspec.domains.decomposition import Decomposition
from ntkspec.spectral.result import Spectrum
from ntkspec.spectral.sample_result import SampleSpectrum, solver_rounding

AnySpectrum = Spectrum | SampleSpectrum

STRAY_BELOW = 1e-13  # the square of what float32 leaves of a sampled target in the other modes
TRACE_ROUNDING = 1e-16

# A bare sequence may be values at points if it is this long, mostly not zero, does not descend,
# and has this share of its sum in its upper half. Powers seldom do.
AMBIGUOUS_LENGTH, AMBIGUOUS_SHARE = 8, 0.1
FOR_VALUES = "for values at points, use sample_spectrum, or split them with decompose first"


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
        return Target(by_degree(target, self.spectrum.degrees), rest=0.0)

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


def by_degree(target: Any, degrees: np.ndarray) -> np.ndarray:
    """The mean square at each of `degrees`.

    `target` maps degrees to powers, as a dict, a pandas Series, pairs or a `Decomposition`; or it
    is a sequence in the order of `degrees`.
    """
    pairs = _pairs(target)
    if pairs is None:
        power = _in_order(target, len(degrees))
    else:
        rows = {tuple(np.ravel(k)): i for i, k in enumerate(degrees)}
        keys = [tuple(np.ravel(degree)) for degree, _ in pairs]
        if len(set(keys)) < len(keys):
            raise ValueError("the target names a degree twice")
        values = arguments.vector("the target's power", [p for _, p in pairs], len(pairs), "degree")
        power = np.zeros(len(degrees))
        for key, (degree, _), value in zip(keys, pairs, values, strict=True):
            if key in rows:
                power[rows[key]] = value
            elif value:
                raise ValueError(f"the target's degree {degree} is not in this spectrum")
    if (power < 0).any():
        raise ValueError(
            f"the target's power is a mean square per degree: it cannot be negative; {FOR_VALUES}"
        )
    return power


def _pairs(target: Any) -> list[tuple[Any, Any]] | None:
    """(degree, power) for each that is named; None if the target goes by position."""
    if isinstance(target, Decomposition):
        return list(zip(target.degrees, target.power.clip(0), strict=True))
    if isinstance(target, Mapping):
        return list(target.items())
    if hasattr(target, "items") and getattr(target, "ndim", None) == 1:
        items = list(target.items())
        return None if [key for key, _ in items] == list(range(len(items))) else items
    arguments.require_unmasked("the target's power", target)
    if not isinstance(target, Iterable) or getattr(target, "ndim", 1) == 0:
        return None
    is_iterator = iter(target) is target
    rows = list(np.asarray(target) if hasattr(target, "shape") else target)
    if rows and all(isinstance(row, tuple | list | np.ndarray) and len(row) == 2 for row in rows):
        return [(degree, power) for degree, power in rows]
    return list(enumerate(rows)) if is_iterator else None


def _in_order(target: object, count: int) -> np.ndarray:
    power = arguments.real_array("the target's power", target)
    if power.size != max(power.shape, default=1):
        raise ValueError(
            f"the target's power has shape {power.shape}: give a {{degree: power}} dict, or a "
            "sequence in the order of the spectrum's degrees"
        )
    power = power.ravel()
    if power[count:].any():
        raise ValueError(
            f"the target's power has {len(power)} entries, and the spectrum only {count} degrees: "
            f"give a mean square per degree, or raise max_degree; {FOR_VALUES}"
        )
    if _may_be_values(power):
        warn(
            f"the target is taken as a mean square for each of {len(power)} degrees, but looks "
            f"like values at points: {FOR_VALUES}. To say that they are powers, pass "
            "dict(enumerate(powers))",
            SpectrumWarning,
        )
    return np.concatenate([power, np.zeros(count)])[:count]


def _may_be_values(power: np.ndarray) -> bool:
    if len(power) < AMBIGUOUS_LENGTH or power.min() < 0 or np.mean(power > 0) < 1 / 3:
        return False
    descends = (np.diff(power[1:]) < 0).all()
    return not descends and power[len(power) // 2 :].sum() > AMBIGUOUS_SHARE * power.sum()
