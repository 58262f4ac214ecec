"""A user's neural-tangents `kernel_fn` as a function of the cosine, if it is one."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from numpy.polynomial import chebyshev

from ntkspec.backend.arrays import Array, Scalar
from ntkspec.backend.precision import float64, is_traced
from ntkspec.boundary.feedback import SpectrumWarning, warn
from ntkspec.kernels import tangents
from ntkspec.kernels.profile import Profile

# The ends first, then cosines at which a ReLU kernel has all its digits.
PROBES = np.array([-1.0, 1.0, -0.6, 0.1, 0.8])
ISOTROPIC_WITHIN = 1e-7
DIAGONAL_WITHIN = 1e-4  # At t = 1 a deep ReLU kernel has only half of its digits.

# Some layers divide 0 by 0 at t = ±1, and lose digits as 1/θ² nearby. Within LIMIT_ANGLE of such an
# end, K is continued by a polynomial in θ, fitted from there to FIT_ANGLE.
LIMIT_ANGLE, FIT_ANGLE, FIT_DEGREE = 0.004, 0.15, 8
_FIT_NODES = LIMIT_ANGLE + (FIT_ANGLE - LIMIT_ANGLE) * (1 + chebyshev.chebpts2(48)) / 2


@dataclass(frozen=True)
class StaxKernel:
    """A `kernel_fn`, which of its kernels is wanted, and the sphere that its inputs lie on."""

    kernel_fn: tangents.KernelFn
    get: str
    input_dim: int
    radius: Scalar

    def at_cosines(self, t: Array) -> jax.Array:
        """The kernel at a vector of cosines, in the shape of `t`."""
        return tangents.at_cosines(self.kernel_fn, t, self.get, self.input_dim, self.radius)[0]

    def ends(self) -> jax.Array:
        """The kernel at the cosines −1 and 1, as (2,)."""
        try:
            return tangents.at_ends(self.kernel_fn, self.get, self.input_dim, self.radius)
        except (TypeError, AttributeError, ZeroDivisionError):  # A wrapper may take only arrays.
            return self.at_cosines(jnp.asarray(PROBES))[:2]


def profile(source: StaxKernel, name: str, uncertainty: float) -> Profile:
    """Checks a kernel, and describes it. `uncertainty` is the user's bound on its error."""
    if not uncertainty and tangents.integrates_numerically(source.kernel_fn):
        warn(
            "this kernel_fn has an ElementwiseNumerical layer, whose own error a spectrum "
            "cannot see: pass uncertainty=..., or use MLP(activation=function), which has one",
            SpectrumWarning,
        )
    function: Callable[[Array], jax.Array] = source.at_cosines
    limit_error = 0.0
    with float64(), jax.ensure_compile_time_eval(), jax.numpy_rank_promotion("allow"):
        _require_zonal(source)
        ends = source.ends()
        known = jax.lax.stop_gradient(ends)
        if not is_traced(known) and not np.isfinite(known).all():
            function = functools.partial(_with_limits, source, FIT_DEGREE)
            ends = function(PROBES[:2])
            other = _with_limits(source, FIT_DEGREE + 2, PROBES[:2])
            limit_error = 4 * float(jax.lax.stop_gradient(jnp.abs(ends - other).max()))
    fixed_ends = ends if is_traced(ends) else np.asarray(ends)

    def bound(t: np.ndarray) -> np.ndarray:
        return uncertainty + limit_error * (np.abs(t) > np.cos(LIMIT_ANGLE))

    return Profile(
        name=name,
        function=jax.jit(function),
        block_sizes=(int(np.clip(2**24 // source.input_dim, 128, 2048)),),
        ends=lambda: fixed_ends,
        positive=True,
        uncertainty=bound if uncertainty or limit_error else None,
        input_dim=source.input_dim,
        get=source.get,
    )


def _require_zonal(source: StaxKernel) -> None:
    """Checks that turning a pair of points leaves the kernel as it is, and so does doubling one."""
    refusal = f"kernel_fn is not a function of the cosine between points of R^{source.input_dim}"
    fix = "use sample_spectrum(kernel_fn, x) on your inputs instead"
    axes = np.linalg.qr(np.random.default_rng(0).standard_normal((source.input_dim, 2)))[0].T
    turned = source.radius * jnp.asarray(np.stack([PROBES, np.sqrt(1 - PROBES**2)], axis=1) @ axes)
    anisotropic = f"{refusal}, as happens with convolution and pooling: {fix}"

    @jax.jit  # Each of its hundreds of operations would otherwise be compiled by itself.
    def at_probes(t: jax.Array, rows: jax.Array) -> tuple[jax.Array, jax.Array]:
        return source.at_cosines(t), source.kernel_fn(rows, rows, source.get)

    with tangents.explained():
        try:
            both = at_probes(jnp.asarray(PROBES), turned)
        except (ValueError, TypeError, IndexError, NotImplementedError, AssertionError) as error:
            raise ValueError(f"{anisotropic} (it raised {error!r})") from error
    both = jax.lax.stop_gradient(both)
    if both[0].shape != PROBES.shape:
        raise ValueError(anisotropic)
    if is_traced(*both):  # Under jit, the values are not known yet.
        return
    here, there = np.asarray(both[0]), np.asarray(both[1])[1]
    scale = np.abs(here[np.isfinite(here)]).max(initial=0)
    if np.abs(here[2:] - there[2:]).max() > ISOTROPIC_WITHIN * scale:
        raise ValueError(anisotropic)
    if np.isfinite([here[1], there[1]]).all() and abs(here[1] - there[1]) > DIAGONAL_WITHIN * scale:
        raise ValueError(
            f"{refusal}: it is {there[1]:.4g} on a Gram matrix's diagonal and tends to "
            f"{here[1]:.4g} beside it, as happens with dropout. Give Dropout mode='test', or {fix}"
        )


def _with_limits(source: StaxKernel, degree: int, t: Array) -> jax.Array:
    """K(t), continued to the ends from where it can be computed."""
    near_end = jnp.abs(t) > np.cos(LIMIT_ANGLE)
    nodes = np.outer([-1, 1], np.cos(_FIT_NODES)).ravel().astype(t.dtype)
    values = source.at_cosines(jnp.concatenate([nodes, jnp.where(near_end, 0, t)]))
    fit = np.linalg.pinv(np.vander(_FIT_NODES / FIT_ANGLE, degree + 1))
    low, high = jnp.inner(values[: len(nodes)].reshape(2, -1), fit, precision="highest")
    inside = jnp.abs(t) < 1
    angle = jnp.where(inside, jnp.arccos(jnp.where(inside, jnp.abs(t), 0)), 0) / FIT_ANGLE
    limits = jnp.where(t > 0, jnp.polyval(high, angle), jnp.polyval(low, angle))
    return jnp.where(near_end, limits, values[len(nodes) :])
