"""The eigenvalues of a kernel on a domain, with what is known of their accuracy."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from ntkspec.boundary import arguments
from ntkspec.boundary.feedback import SpectrumWarning, listed, warn
from ntkspec.boundary.tables import Table, Tabular
from ntkspec.domains import Domain, Sphere, Torus

TARGET = 5e-10  # `auto` tries a further method where the relative error is above this

RESOLVED_BELOW = 0.01


class Estimate(NamedTuple):
    """log |λ_k|, the sign of λ_k, and the logarithm of a bound on its absolute error."""

    log_size: np.ndarray
    sign: np.ndarray
    log_error: np.ndarray

    @classmethod
    def of(cls, values: np.ndarray, errors: np.ndarray) -> "Estimate":
        """From plain floats, in which anything under 1e-300 may have underflowed."""
        with np.errstate(divide="ignore"):
            return cls(np.log(np.abs(values)), np.sign(values), np.log(errors + 1e-300))

    def relative_error(self) -> np.ndarray:
        """The bound as a share of the value; inf for a value of zero."""
        with np.errstate(over="ignore", invalid="ignore"):
            return np.nan_to_num(np.exp(self.log_error - self.log_size), nan=np.inf, posinf=np.inf)

    def or_better(self, other: "Estimate") -> "Estimate":
        """At each degree, whichever of the two has the smaller error."""
        better = other.log_error < self.log_error
        return Estimate(*(np.where(better, b, a) for a, b in zip(self, other, strict=True)))

    def padded(self, count: int) -> "Estimate":
        """Lengthened to `count` by degrees of which nothing is known."""
        fills = zip(self, (-np.inf, 0, np.inf), strict=True)
        return Estimate(*(np.pad(a, (0, count - len(a)), constant_values=v) for a, v in fills))


def _exp(logs: np.ndarray) -> np.ndarray:
    with np.errstate(over="ignore", under="ignore"):
        return np.exp(logs)


def _scientific(log: float, sign: float = 1, digits: int = 9) -> str:
    """A number as text from its logarithm, so that it may lie beyond float64."""
    if log == -np.inf:
        return "0"
    exponent = int(np.floor(log / np.log(10)))
    mantissa, carry = f"{sign * np.exp(log - exponent * np.log(10)):.{digits}e}".split("e")
    return f"{mantissa}e{exponent + int(carry):+03d}"


@dataclass(frozen=True, eq=False, repr=False)
class Spectrum(Tabular):
    """A kernel's eigenvalues by degree.

    Each degree is `resolved` (its error is under 1% of it), `null` (zero by the kernel's
    structure), or neither: too small for the method to see, so that its eigenvalue is NaN.

    Attributes:
        name: The kernel's name.
        domain: The sphere, cube or torus.
        method: How the eigenvalues were computed.
        degrees: What the arrays are indexed by: 0, 1, …, or integer vectors on `Torus(2)`.
        null: Which degrees are zero by the kernel's structure.
        trace: K(1), the sum of N_k λ_k over all degrees, those beyond `max_degree` too.
    """

    name: str
    domain: Domain
    method: str
    degrees: np.ndarray
    null: np.ndarray
    trace: float
    log_estimate: Estimate
    # log of a bound on every eigenvalue beyond `degrees`, if the kernel's structure gives one
    log_beyond: float = math.inf

    @property
    def resolved(self) -> np.ndarray:
        """Which degrees are known to within 1%."""
        return ~self.null & (self.log_estimate.relative_error() < RESOLVED_BELOW)

    @property
    def estimates(self) -> np.ndarray:
        """The method's raw, signed values, at null and unresolved degrees too."""
        return self.log_estimate.sign * _exp(self.log_estimate.log_size)

    @property
    def eigenvalues(self) -> np.ndarray:
        """λ_k: 0 where null, and NaN where unresolved. Below 1e-308 use `log_eigenvalues`."""
        return np.select([self.null, self.resolved], [0.0, self.estimates], np.nan)

    @property
    def log_eigenvalues(self) -> np.ndarray:
        """log λ_k: −inf where null, and NaN where unresolved or negative."""
        positive = self.resolved & (self.log_estimate.sign > 0)
        return np.select([self.null, positive], [-np.inf, self.log_estimate.log_size], np.nan)

    @property
    def log_errors(self) -> np.ndarray:
        """log `errors`.

        :meta private:
        """
        size, _, error = self.log_estimate
        return np.select([self.null, self.resolved], [-np.inf, error], np.logaddexp(size, error))

    @property
    def errors(self) -> np.ndarray:
        """A bound on the absolute error where resolved, and on λ_k's size where unresolved."""
        return _exp(self.log_errors)

    @property
    def relative_errors(self) -> np.ndarray:
        """The error as a share of the estimate; 0 where null. It holds where λ_k underflows."""
        return np.where(self.null, 0.0, self.log_estimate.relative_error())

    @property
    def log_multiplicities(self) -> np.ndarray:
        """The logarithm of N_k, the number of harmonics of each degree, as (degrees,)."""
        return self.domain.log_multiplicities(self.degrees)

    @property
    def multiplicities(self) -> np.ndarray:
        """N_k, the number of eigenfunctions of each degree, as floats; inf beyond float64."""
        return np.round(_exp(self.log_multiplicities))

    @property
    def fourier_coefficients(self) -> np.ndarray:
        """On the circle, the cosine coefficients N_k λ_k of the paper's Eqs. 12 and 13."""
        if self.domain not in (Sphere(1), Torus(1)):
            raise ValueError(f"fourier_coefficients exist on the circle only, not on {self.domain}")
        return self.multiplicities * self.eigenvalues

    @property
    def radii(self) -> np.ndarray:
        """Each degree, or on `Torus(2)` its length.

        :meta private:
        """
        return self.degrees if self.degrees.ndim == 1 else np.linalg.norm(self.degrees, axis=1)

    def decay_exponent(self, degrees: ArrayLike) -> float:
        """Minus the slope of log λ_k against log k over `degrees`, null ones left out.

        On `Torus(2)` it takes every frequency whose length rounds to one of `degrees`.

        Returns:
            The p of λ_k ≈ c k^(−p), as a float.
        """
        wanted = arguments.integers("degrees", degrees, 1, int(self.degrees.max()))
        used = np.isin(np.round(self.radii), wanted) & ~self.null
        self.require_known(used, "decay_exponent")
        if len(np.unique(self.radii[used])) < 2:
            raise ValueError("decay_exponent needs at least two degrees that are not null")
        return -float(np.polyfit(np.log(self.radii[used]), self.log_eigenvalues[used], 1)[0])

    def require_known(self, used: np.ndarray, purpose: str) -> None:
        """Refuses to go on if a degree that is `used` is unresolved or negative.

        :meta private:
        """
        unknown = used & np.isnan(self.log_eigenvalues)
        if unknown.any():
            raise ValueError(
                f"{purpose} needs {listed(self.degrees[unknown])}, where the spectrum is "
                "unresolved or negative: leave those out, or use a built-in kernel"
            )

    @property
    def statuses(self) -> np.ndarray:
        """A word for each degree: "null", "resolved" or "unresolved".

        :meta private:
        """
        return np.select([self.null, self.resolved], ["null", "resolved"], "unresolved")

    def table(self) -> Table:
        size, sign, _ = self.log_estimate
        bounds, errors, counts = self.log_errors, self.relative_errors, self.log_multiplicities
        rows = []
        for i, status in enumerate(self.statuses):
            value, error = "0", None
            if status == "resolved":
                digits = int(np.clip(-np.log10(errors[i] + 1e-17), 2, 9))
                value, error = _scientific(size[i], sign[i], digits), f"{errors[i]:.0e}"
            elif status == "unresolved":
                value = f"< {_scientific(bounds[i], digits=1)}"
            count = round(np.exp(counts[i])) if counts[i] < 20 else _scientific(counts[i], digits=3)
            rows.append((self.degrees[i].tolist(), value, error, count, str(status)))
        columns = ("degree", "eigenvalue", "rel. error", "multiplicity", "status")
        return Table(f"{self.name} on {self.domain} ({self.method})", columns, rows)


def warn_about(result: Spectrum, advice: str) -> None:
    """Warns once of negative degrees, and once of unresolved ones."""
    negative = result.resolved & (result.log_estimate.sign < 0)
    if negative.any():
        warn(
            f"{result.name} is not positive definite on {result.domain}: its eigenvalues are "
            f"negative at {listed(result.degrees[negative])}",
            SpectrumWarning,
        )
    unresolved = ~result.resolved & ~result.null
    if not unresolved.any():
        return
    warn(
        f"{result.name} on {result.domain} is below what method {result.method!r} can resolve at "
        f"{listed(result.degrees[unresolved])}. There the eigenvalue is NaN, and `errors` bounds "
        f"it. Lower max_degree if you can; {advice}.",
        SpectrumWarning,
    )
