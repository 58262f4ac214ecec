"""`Profile`: all that the spectral methods may ask of a kernel of the cosine."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import jax
import jax.numpy as jnp
import numpy as np
from array_api_compat import array_namespace

from ntkspec.backend.arrays import AnyArray, Array
from ntkspec.backend.precision import float64
from ntkspec.boundary.feedback import SpectrumWarning, warn
from ntkspec.domains import gegenbauer
from ntkspec.kernels import functions
from ntkspec.kernels.formula import ALL_POWERS, Formula, Powers
from ntkspec.kernels.mehler import Expansion

# Noise is measured on panels this short, so that a kernel is a polynomial on each.
NOISE_PANEL = 2e-4
# A panel's misfit is of the noise's typical size, and its worst value may be this much larger.
NOISE_MARGIN = 8


class AnyRows(Protocol):
    """A network's kernel between rows of any length."""

    @property
    def is_homogeneous(self) -> bool:
        """Whether the rows' lengths only scale the sphere's kernel."""

    def traced(self, x1: Array, x2: Array) -> jax.Array:
        """The matrix, in JAX's current precision."""

    def values(self, x1: np.ndarray, x2: np.ndarray) -> np.ndarray:
        """The matrix, in float64."""

    def error(self, x: np.ndarray) -> float:
        """An estimate of the largest error among the entries for these rows."""


@dataclass(frozen=True, eq=False)
class Profile:
    """K(t), and what is known of it beyond its values.

    Attributes:
        name: What messages call it.
        function: K on a vector of cosines.
        block_sizes: The lengths that a jitted `function` is called with; empty for any other.
        ends: Gives K(−1) and K(1), for a kernel with square-root ends, where `function` is inexact.
        formula: Its continuation to complex and extended-precision arguments.
        expansion: Its layers as power series, if it has those and no formula.
        powers: Which powers of t its Taylor series can hold.
        positive: Whether that series is known to have no negative term, as a network's has none.
        uncertainty: Bounds the error of `function`, if that is more than rounding.
        input_dim: The only dimension in which its scale is right.
        any_rows: Its extension off the sphere.
        get: "ntk" or "nngp", if it is a network's.
        jolted: Gives the same with each layer's covariances lowered by a share, if it has layers.
    """

    name: str
    function: functions.Elementwise
    block_sizes: tuple[int, ...] = ()
    ends: Callable[[], Array] | None = None
    formula: Formula | None = None
    expansion: Expansion | None = None
    powers: Powers = ALL_POWERS
    positive: bool = False
    uncertainty: Callable[[np.ndarray], np.ndarray] | None = None
    input_dim: int | None = None
    any_rows: AnyRows | None = None
    get: str | None = None
    jolted: Callable[[float], "Profile"] | None = None

    def __repr__(self) -> str:
        return f"Kernel({self.name})"

    def values(self, t: AnyArray) -> AnyArray:
        """K at float64 cosines that are known to lie in [−1, 1]; for a JAX array, on its device."""
        xp = array_namespace(t)
        flat = xp.ravel(t)
        if not flat.size:
            return xp.zeros(t.shape)
        with float64():
            if self.block_sizes:
                values = functions.in_blocks(self.function, flat, self.block_sizes)
            else:
                values = functions.on_any_function(self.function, flat)
        if (ends := self.exact_ends()) is not None:
            low, high = np.asarray(ends)
            values = xp.where(abs(flat) == 1, xp.where(flat > 0, high, low), values)
        if not xp.isfinite(values).all():
            first = np.flatnonzero(~np.isfinite(values))[0]
            raise ValueError(
                f"{self} is {values[first]} at the cosine t={float(flat[first])!r}: "
                "a kernel must be finite on [-1, 1]"
            )
        return values.reshape(np.shape(t))

    def exact_ends(self) -> Array | None:
        """K(−1) and K(1), if they can be had without `function`."""
        if self.ends is not None:
            return self.ends()
        return None if self.formula is None else self.formula.ends()

    def traced(self, t: jax.Array, *, interior: bool = False, stationary: bool = False) -> Array:
        """K at traced cosines.

        Args:
            t: The cosines.
            interior: Whether none is ±1, so that the ends need no compiling.
            stationary: Whether those at ±1 stay there, so that K's slope there is not needed.
        """
        t = functions.clipped(t.astype(jnp.result_type(t, 1.0)))
        if self.ends is None or interior:
            return self._call(t)
        at_end = jnp.abs(t) == 1
        low, high = jnp.asarray(self.ends(), t.dtype)
        ends = jnp.where(t > 0, high, low)
        if not stationary:
            low, high = jax.lax.stop_gradient(self._end_slopes(t.dtype))
            ends += jnp.where(t > 0, high, low) * (t - jax.lax.stop_gradient(t))
        return jnp.where(at_end, ends, self._call(jnp.where(at_end, 0, t)))

    def _call(self, t: jax.Array) -> jax.Array:
        try:
            return jnp.broadcast_to(self.function(t.ravel()), t.size).reshape(t.shape)
        except (jax.errors.TracerArrayConversionError, jax.errors.ConcretizationTypeError) as error:
            raise TypeError(f"{self} cannot be traced: write it with jax.numpy") from error

    def _end_slopes(self, dtype: np.dtype) -> jax.Array:
        """K′(−1) and K′(1), as limits from inside, where K′ moves as the root of the distance.

        An infinite slope comes out as large as at the nearest cosines. It must stay finite: on a
        Gram matrix's diagonal it is multiplied by zero.
        """
        gap = max(16 * float(jnp.finfo(dtype).eps), 2.0**-40)
        t = jnp.asarray(np.outer([1 - gap, 1 - 4 * gap], [-1, 1]), dtype)
        near, far = jax.jvp(self._call, (t,), (jnp.ones_like(t),))[1]
        return 2 * near - far

    def noise(self, t: np.ndarray) -> np.ndarray:
        """A bound on the error of each of `values(t)`, beyond the rounding of float64.

        A user's function may compute in a lower precision. That shows as a misfit from a
        polynomial just beside t, on both sides of it; a kink or a jump shows on one side only.
        """
        stated = np.zeros_like(t) if self.uncertainty is None else self.uncertainty(t)
        if self.block_sizes:
            return stated
        offsets = NOISE_PANEL * (3 + gegenbauer.panel_probes()) / 2
        beside = t[..., None, None] + np.array([[-1], [1]]) * offsets
        mirrored = np.where(np.abs(beside) > 1, 2 * np.sign(beside) - beside, beside)
        misfits = gegenbauer.panel_misfits(self.values(mirrored))
        return stated + NOISE_MARGIN * misfits.min(axis=-1)

    def check_dimension(self, input_dim: int) -> None:
        """Warns if the kernel was built for another dimension."""
        if self.input_dim not in (None, input_dim):
            warn(
                f"{self} was built with input_dim={self.input_dim} but is used in R^{input_dim}; "
                "neural-tangents divides x·x′ by the input dimension, so its scale may be wrong",
                SpectrumWarning,
            )
