"""The activations that `MLP` knows, by their names and by their values."""

import functools
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from scipy import special

from ntkspec.backend import programs
from ntkspec.backend.arrays import Scalar
from ntkspec.backend.precision import EPS, float64
from ntkspec.kernels import duals, functions, mehler
from ntkspec.kernels.formula import (
    ALL_POWERS,
    EVEN_AND_LINEAR,
    EVEN_POWERS,
    ODD_AND_CONSTANT,
    ODD_AND_QUADRATIC,
    ODD_POWERS,
    Powers,
)
from ntkspec.kernels.functions import Elementwise
from ntkspec.kernels.tangents import Covariances, Layer, stax

# A function is compared with the known ones here: densely where they bend, and far out for a cap.
# The offset keeps the points away from kinks at round numbers.
_PROBES = np.concatenate(
    [
        np.arange(-2560, 2560) / 128 + 0.0037,
        np.outer([-1, 1], np.geomspace(1e-9, 1e12, 128)).ravel(),
    ]
)


class _Known(NamedTuple):
    function: Elementwise
    on_host: Elementwise
    powers: Powers
    dual: str | None = None
    layer: Callable[[], Layer] | None = None
    negative_slope: float = 0.0
    hermite: mehler.Hermite | None = None


def _expanded(
    function: Elementwise,
    hermite: mehler.Hermite,
    powers: Powers,
    layer: Callable[[], Layer] | None = None,
) -> _Known:
    return _Known(function, hermite.function, powers, layer=layer, hermite=hermite)


def _rectified_square() -> Layer:
    """neural-tangents' `RectifiedMonomial` divides 0 by 0 for equal inputs, and is noise nearby."""
    xp = SimpleNamespace(sqrt=functions.safe_root, arctan2=jnp.arctan2, pi=np.pi)

    def kernel_fn(k: Covariances, **kwargs: object) -> Covariances:
        q = jnp.outer(functions.safe_root(k.cov1), functions.safe_root(k.cov2))
        rho = functions.clipped(k.nngp / jnp.where(q > 0, q, 1))
        values, slopes = duals.rectified_square(q, rho, xp)
        cov1, cov2 = 1.5 * k.cov1**2, 1.5 * k.cov2**2
        return k.replace(cov1=cov1, cov2=cov2, nngp=values, ntk=k.ntk * slopes, is_gaussian=False)

    init_fn, apply_fn, _ = stax.Identity()
    return init_fn, apply_fn, kernel_fn


_KNOWN = {
    "relu": _Known(jax.nn.relu, lambda u: np.maximum(u, 0), EVEN_AND_LINEAR, "kinked", stax.Relu),
    "abs": _Known(jnp.abs, np.abs, EVEN_POWERS, "kinked", stax.Abs, negative_slope=-1.0),
    "erf": _Known(jax.scipy.special.erf, special.erf, ODD_POWERS, "erf", stax.Erf),
    "gelu": _Known(
        functools.partial(jax.nn.gelu, approximate=False),
        lambda u: u * special.ndtr(u),
        EVEN_AND_LINEAR,
        "gelu",
        stax.Gelu,
    ),
    "sin": _Known(jnp.sin, np.sin, ODD_POWERS, "sin", stax.Sin),
    "tanh": _expanded(jnp.tanh, mehler.TANH, ODD_POWERS),
    "sigmoid": _expanded(jax.nn.sigmoid, mehler.SIGMOID, ODD_AND_CONSTANT),
    "silu": _expanded(jax.nn.silu, mehler.SILU, EVEN_AND_LINEAR),
    "softplus": _expanded(jax.nn.softplus, mehler.SOFTPLUS, EVEN_AND_LINEAR),
    "relu2": _expanded(
        lambda u: jax.nn.relu(u) ** 2, mehler.RELU2, ODD_AND_QUADRATIC, _rectified_square
    ),
}
NAMES = ("relu", "leaky_relu", *list(_KNOWN)[1:])


@dataclass(frozen=True)
class Activation:
    """What a kernel needs to know of an activation. Equal ones share compiled code.

    Attributes:
        identity: Its name, or its program; None if that closes over a traced value.
        function: φ, for JAX.
        powers: Those of E φ(u)φ(v), as a series in the correlation.
        dual: The name of that expectation's closed form, if it has one.
        layer: Makes its neural-tangents layer from the negative slope, if it has one.
        negative_slope: Of a kinked activation.
        hermite: Its Hermite coefficients, if they are known and `dual` is not.
    """

    identity: Hashable
    function: Elementwise = field(compare=False)
    powers: Powers = ALL_POWERS
    dual: str | None = None
    layer: Callable[[Scalar], Layer] | None = field(default=None, compare=False)
    negative_slope: Scalar = field(default=0.0, compare=False)
    hermite: mehler.Hermite | None = None


def function_of(activation: str | Elementwise, negative_slope: Scalar) -> Elementwise:
    """φ for a finite network: the user's function, as a callback if JAX cannot trace it."""
    if isinstance(activation, str):
        return _named(activation, negative_slope).function
    try:
        _, result = programs.trace_of(activation, jax.ShapeDtypeStruct((3,), jnp.float32))
    except TypeError:
        return functions.as_callback(activation)
    if getattr(result, "shape", None) != (3,):
        raise ValueError("an activation must act on each entry of an array by itself")
    return activation


def lookup(activation: str | Elementwise, negative_slope: Scalar) -> Activation:
    """Describes a named activation, or a user's function as it behaves now."""
    if isinstance(activation, str):
        return _named(activation, negative_slope)
    function = function_of(activation, negative_slope)

    def with_slope(u: jax.Array) -> tuple[jax.Array, jax.Array]:
        return jax.jvp(function, (u,), (jnp.ones_like(u),))

    with float64():
        trace, _ = programs.trace_of(with_slope, _PROBES)
        if programs.closes_over_traced(trace):
            return Activation(identity=None, function=function)
        with jax.ensure_compile_time_eval():
            values, slopes = (np.asarray(a, float) for a in with_slope(jnp.asarray(_PROBES)))
            among_others = np.asarray(function(jnp.asarray(np.abs(_PROBES))), float)
    if not np.allclose(among_others[_PROBES > 0], values[_PROBES > 0], equal_nan=True):
        raise ValueError("an activation must act on each entry of an array by itself")
    return _recognised(values, slopes) or Activation(programs.Program.of(trace), function)


def _named(name: str, negative_slope: Scalar) -> Activation:
    if name == "leaky_relu":
        return Activation(
            identity=name,
            function=functools.partial(jax.nn.leaky_relu, negative_slope=negative_slope),
            powers=EVEN_AND_LINEAR,
            dual="kinked",
            layer=stax.LeakyRelu,
            negative_slope=negative_slope,
        )
    known = _KNOWN[name]
    make = known.layer
    return Activation(
        identity=name,
        function=known.function,
        powers=known.powers,
        dual=known.dual,
        layer=None if make is None else lambda slope: make(),
        negative_slope=known.negative_slope,
        hermite=known.hermite,
    )


def _recognised(values: np.ndarray, slopes: np.ndarray) -> Activation | None:
    """The named activation with these values and slopes at `_PROBES`, if there is one."""
    # Differences serve only away from the kink at zero, and where their step is not rounded away.
    moderate = (np.abs(_PROBES) > 1e-3) & (np.abs(_PROBES) < 1e3)

    def equals(on_host: Elementwise) -> bool:
        exact = on_host(_PROBES)
        rounding = 16 * EPS * (np.abs(exact) + np.minimum(np.abs(_PROBES), 10))
        if not (np.abs(values - exact) <= rounding).all():
            return False
        # A surrogate gradient gives the same values another tangent kernel.
        return np.allclose(slopes[moderate], functions.slopes(on_host, _PROBES[moderate]), 0, 1e-7)

    for name, known in _KNOWN.items():
        if equals(known.on_host):
            return _named(name, 0.0)
    leak = float(f"{values[0] / _PROBES[0]:.15g}")
    if 0 < leak < 1 and equals(lambda u: np.maximum(u, leak * u)):
        return _named("leaky_relu", leak)
    return None
