"""What is known of a built-in kernel beyond its values, and the two classical kernels."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np

from ntkspec.backend.arrays import Array

# A formula runs on floats, complex numbers, traced arrays and python-flint's balls alike. They
# share no type, and neither do the namespaces (`xp`) that hold the functions for each.
Numbers: TypeAlias = Any
Namespace: TypeAlias = Any


class Powers(NamedTuple):
    """Which powers of t a kernel's Taylor series can hold."""

    constant: bool = False
    linear: bool = False
    square: bool = False
    higher_odd: bool = False
    higher_even: bool = False

    def null(self, degrees: np.ndarray) -> np.ndarray:
        """The degrees that get nothing, since tⁿ holds only the degrees n, n − 2, …."""
        reached = np.where(degrees % 2 == 0, self.higher_even, self.higher_odd)
        reached |= self.constant & (degrees == 0)
        reached |= self.linear & (degrees == 1)
        reached |= self.square & ((degrees == 0) | (degrees == 2))
        return ~reached


EVEN_POWERS = Powers(constant=True, square=True, higher_even=True)
ODD_POWERS = Powers(linear=True, higher_odd=True)
EVEN_AND_LINEAR = EVEN_POWERS._replace(linear=True)
ODD_AND_CONSTANT = ODD_POWERS._replace(constant=True)
ODD_AND_QUADRATIC = ODD_AND_CONSTANT._replace(square=True)
ALL_POWERS = EVEN_AND_LINEAR._replace(higher_odd=True)

RANGE = 1e290  # A variance or a kernel must lie between this and its inverse, with room for sums.

# An imaginary part that picks the side of a branch cut and is otherwise lost in rounding.
ABOVE = 1e-150j


class Cut(NamedTuple):
    """A branch cut from t = sign · exp(log_start) outwards.

    `jump(u)` is Im K at start · (1 + u + i0). It keeps its relative accuracy for tiny u. The next
    branch point lies at u = `clearance` or further out.
    """

    sign: int
    log_start: float
    jump: Callable[[np.ndarray], np.ndarray]
    clearance: float = np.inf


class Formula(Protocol):
    """A kernel whose Taylor coefficients are non-negative, and its analytic continuation."""

    @property
    def depth(self) -> int:
        """How many stages add their rounding to a value."""

    def value(self, t: Numbers, xp: Namespace = np) -> Numbers:
        """K(t), in the arithmetic of the namespace `xp`."""

    def ends(self) -> Array:
        """The kernel at the cosines −1 and 1, as (2,)."""

    def log_slope(self, z: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """(s, f) with K′(z) = f · exp(s). For real z beyond the radius of convergence, f is NaN."""

    def cuts(self) -> list[Cut]:
        """The kernel's only singularities within |z| < 1.6, if one lies at 1; otherwise none."""


@dataclass(frozen=True)
class Gaussian:
    """exp((t − 1) / bandwidth²)."""

    bandwidth: Numbers
    depth: int = 1

    def value(self, t: Numbers, xp: Namespace = np) -> Numbers:
        return xp.exp((t - 1) / self.bandwidth / self.bandwidth)

    def ends(self, xp: Namespace = np) -> Array:
        return self.value(xp.array([-1.0, 1.0]), xp)

    def log_slope(self, z: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        exponent = z / self.bandwidth**2
        phase = np.exp(exponent - exponent.real)
        return exponent.real - self.bandwidth**-2, phase / self.bandwidth**2

    def cuts(self) -> list[Cut]:
        return []


@dataclass(frozen=True)
class Laplace:
    """exp(−√(2 − 2t) / bandwidth)."""

    bandwidth: Numbers
    depth: int = 1

    def value(self, t: Numbers, xp: Namespace = np) -> Numbers:
        apart = t < 1  # The guard keeps gradients finite at t = 1.
        distance = xp.where(apart, xp.sqrt(xp.where(apart, 2 - 2 * t, 1 + 0 * t)), 0 * t)
        return xp.exp(-distance / self.bandwidth)

    def ends(self, xp: Namespace = np) -> Array:
        return self.value(xp.array([-1.0, 1.0]), xp)

    def log_slope(self, z: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        distance = np.sqrt(2 - 2 * z)
        exponent = -distance / self.bandwidth
        return exponent.real, np.exp(exponent - exponent.real) / (self.bandwidth * distance)

    def cuts(self) -> list[Cut]:
        return [Cut(1, 0.0, lambda u: np.sin(np.sqrt(2 * u) / self.bandwidth))]
