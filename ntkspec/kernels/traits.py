"""What a user's activation shows of itself at a fixed set of points."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from ntkspec.backend.precision import EPS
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
