"""What a user's activation shows of itself at fixed points: its symmetry, and its kinks.

A kink is a jump in it or in one of its first derivatives, or a power.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from ntkspec.backend.precision import EPS
from ntkspec.domains import gegenbauer
from ntkspec.kernels import functions
from ntkspec.kernels.formula import (
    ALL_POWERS,
    EVEN_AND_LINEAR,
    EVEN_POWERS,
    ODD_AND_CONSTANT,
    ODD_POWERS,
    Powers,
)
from ntkspec.kernels.functions import Elementwise

# Dense where activations bend, and far out for a cap. The offset keeps the points away from kinks
# at round numbers.
PROBES = np.concatenate(
    [
        np.arange(-2560, 2560) / 128 + 0.0037,
        np.outer([-1, 1], np.geomspace(1e-9, 1e12, 128)).ravel(),
    ]
)
# Differences serve only away from the kink at zero, and where their step is not rounded away.
_MODERATE = (np.abs(PROBES) > 1e-3) & (np.abs(PROBES) < 1e3)
_NEAR_ONE = np.argmin(np.abs(PROBES - 1))
ROUNDING, SLOPES_WITHIN = 16 * EPS, 1e-7
NOT_ELEMENTWISE = "an activation must act on each entry of an array by itself"

REACH, FIRST_WIDTH = 128, 4.0
# A panel that is this narrow, and on which the function is still no polynomial, holds a kink.
NARROW, NARROWEST = 2e-4, 4 * EPS
MOST_KINKS = 4  # The integrals' cost grows as the cube of their number.
MOST_PANELS = 4096  # More than this many at once show noise, or kinks without end.
NOISE = 256 * EPS
# Between these distances from a kink, φ′² times the distance must fall by at least this share.
CLOSING_IN, FALLS_BY = (1e-9, 1e-12), 0.01
CLOSING_IN_BY_DIFFERENCES = (1e-3, 1e-5)  # whose steps are too long to come nearer

# Takes a vector of points to a row of values, and to a second one of slopes if those are exact.
Sampler = Callable[[np.ndarray], np.ndarray]


def sample(function: Elementwise, u: np.ndarray) -> np.ndarray:
    """A row of φ and a row of φ′. Every call has the probes' shape, so nothing compiles anew."""
    blocks = np.pad(u, (0, -len(u) % len(PROBES))).reshape(-1, len(PROBES))
    both = [functions.with_slope(function, jnp.asarray(block)) for block in blocks]
    return np.concatenate(np.array(both), axis=1)[:, : len(u)]


class Probed(NamedTuple):
    """A function's values and slopes at `PROBES`. Use it in float64, and outside any trace."""

    function: Elementwise
    values: np.ndarray
    slopes: np.ndarray

    @classmethod
    def of(cls, function: Elementwise) -> "Probed":
        """Refuses a function whose value at one entry depends on the others."""
        probed = cls(function, *sample(function, PROBES))
        among_others, positive = sample(function, np.abs(PROBES))[0], PROBES > 0
        if not np.allclose(among_others[positive], probed.values[positive], equal_nan=True):
            raise ValueError(NOT_ELEMENTWISE)
        return probed

    def equals(self, on_host: Elementwise) -> bool:
        """Whether it is this function of NumPy's."""
        exact = on_host(PROBES)
        rounding = ROUNDING * (np.abs(exact) + np.minimum(np.abs(PROBES), 10))
        if not (np.abs(self.values - exact) <= rounding).all():
            return False
        # A surrogate gradient gives the same values another tangent kernel.
        differences = functions.slopes(on_host, PROBES[_MODERATE])
        return np.allclose(self.slopes[_MODERATE], differences, rtol=0, atol=SLOPES_WITHIN)

    def is_flat_where_undefined(self) -> bool:
        """Whether some slopes are NaN, and each of their values equals a neighbour's."""
        order = np.argsort(PROBES)
        repeats = self.values[order][1:] == self.values[order][:-1]
        is_flat = np.append(repeats, False) | np.append(False, repeats)
        undefined = np.isnan(self.slopes[order])
        return bool(undefined.any() and is_flat[undefined].all())

    def powers(self) -> Powers:
        """Those that its symmetry leaves to its dual."""
        mirrored_values, mirrored_slopes = sample(self.function, -PROBES)

        def has_part(sign: int, shape: np.ndarray) -> bool:
            """Whether φ(u) + sign · φ(−u) is a multiple of `shape`, and its slope agrees."""
            part = self.values + sign * mirrored_values
            multiple = part[_NEAR_ONE] / (shape[_NEAR_ONE] or np.inf)
            sizes = np.abs(self.values) + np.abs(mirrored_values) + np.abs(multiple * shape)
            if not (np.abs(part - multiple * shape) <= ROUNDING * sizes).all():
                return False
            slopes = (self.slopes - sign * mirrored_slopes)[_MODERATE]
            return np.allclose(slopes, multiple if sign < 0 else 0, rtol=0, atol=SLOPES_WITHIN)

        with np.errstate(all="ignore"):
            if has_part(sign=1, shape=0 * PROBES):
                return ODD_POWERS
            if has_part(sign=1, shape=np.ones_like(PROBES)):
                return ODD_AND_CONSTANT
            if has_part(sign=-1, shape=0 * PROBES):
                return EVEN_POWERS
            return EVEN_AND_LINEAR if has_part(sign=-1, shape=PROBES) else ALL_POWERS


def find(sample: Sampler) -> tuple[float, ...]:
    """The kinks within `REACH` of zero, in order; none if there are more than `MOST_KINKS`.

    Panels are halved for as long as the function is no polynomial on them. They overlap by half,
    since a kink at a panel's edge does not show.
    """
    unit = np.abs(np.nan_to_num(sample(np.linspace(-1.003, 1, 64)), posinf=0, neginf=0))
    scales = np.quantile(unit, 0.75, axis=1)
    width = FIRST_WIDTH
    centres = np.arange(-REACH, REACH + width / 2, width / 2)
    narrow: list[tuple[float, float]] = []
    while 0 < len(centres) <= MOST_PANELS and width > NARROWEST:
        centres = centres[_is_no_polynomial(sample, centres, width, scales)]
        if width < NARROW:
            narrow += [(centre, width) for centre in centres.tolist()]
        width /= 2
        centres = np.unique(centres[:, None] + np.array([-0.5, 0, 0.5]) * width)
    kinks: list[float] = []
    for centre, width in reversed(narrow):
        if all(abs(centre - kink) > 2 * width for kink in kinks):
            kinks.append(_roundest(centre, within=width / 2))
        if len(kinks) > MOST_KINKS:
            return ()
    return tuple(sorted(kinks)) if len(centres) <= MOST_PANELS else ()


def has_integrable_slope(sample: Sampler, kinks: tuple[float, ...], is_exact: bool) -> bool:
    """Whether φ′² has a finite integral across the kinks, unlike that of max(z, 0)^½."""
    if not kinks:
        return True
    distances = CLOSING_IN if is_exact else CLOSING_IN_BY_DIFFERENCES
    points = np.add.outer(np.outer(distances, [-1, 1]), kinks)
    slopes = sample(points.ravel())[1].reshape(points.shape)
    far, near = slopes**2 * np.abs(points - np.array(kinks))
    # No positive power grows faster than this. A steep but smooth step may seem to.
    most = far * distances[0] / distances[1]
    return not ((near > (1 - FALLS_BY) * far) & (near < most)).any()


def _is_no_polynomial(
    sample: Sampler, centres: np.ndarray, width: float, scales: np.ndarray
) -> np.ndarray:
    offsets = gegenbauer.panel_probes() * width / 2
    samples = sample((centres[:, None] + offsets).ravel()).reshape(-1, len(centres), len(offsets))
    with np.errstate(all="ignore"):
        # The points' own rounding moves the samples too. The median leaves out a jump.
        steepness = np.median(np.abs(np.diff(samples) / np.diff(offsets)), axis=-1)
        sizes = scales[:, None] + np.abs(samples).max(axis=-1) + np.abs(centres) * steepness
        return (gegenbauer.panel_misfits(samples) > NOISE * sizes).any(axis=0)


def _roundest(number: float, within: float) -> float:
    """With the fewest decimals. Kinks lie at round numbers, which samples can only bracket."""
    rounded = (round(number, decimals) + 0.0 for decimals in range(17))
    return next((each for each in rounded if abs(each - number) <= within), number)
