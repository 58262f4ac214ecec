"""The activations that `MLP` knows, by their names and by their values."""

import functools
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace
from types import SimpleNamespace
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from scipy import special

from ntkspec.backend import programs
from ntkspec.backend.arrays import Scalar
from ntkspec.backend.precision import float64, is_traced
from ntkspec.kernels import functions, mehler, recursion, traits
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
from ntkspec.kernels.tangents import Covariances, Layer, kernel_layer, stax
from ntkspec.kernels.traits import PROBES, Probed

STRETCH = 4.0  # on the steps of differences, to see how far those are off

_MakeLayer: TypeAlias = Callable[[Scalar], Layer]


@dataclass(frozen=True)
class Activation:
    """What a kernel needs to know of an activation. Equal ones share compiled code.

    Attributes:
        identity: Its name, or its program; None if that closes over a traced value.
        function: φ, for JAX.
        on_host: φ for NumPy, by which a user's function is known to be a named one.
        powers: Those of E φ(u)φ(v), as a series in the correlation.
        dual: The name of that expectation's closed form, if it has one.
        layer: Makes its neural-tangents layer from the negative slope, if it has one.
        negative_slope: Of a kinked activation.
        hermite: Its Hermite coefficients, if they are known and `dual` is not.
        kinks: Where it is not smooth, if it is integrated numerically.
        has_ntk: Whether E φ′² is finite.
        sketch: A hash of its values, which tells when a callback has changed its behaviour.
        coarser: The same with longer steps, if its slope is taken by differences near kinks.
    """

    identity: Hashable
    function: Elementwise = field(compare=False)
    on_host: Elementwise | None = field(default=None, compare=False)
    powers: Powers = ALL_POWERS
    dual: str | None = None
    layer: _MakeLayer | None = field(default=None, compare=False)
    negative_slope: Scalar = field(default=0.0, compare=False)
    hermite: mehler.Hermite | None = None
    kinks: tuple[float, ...] = ()
    has_ntk: bool = True
    sketch: int = 0
    coarser: "Activation | None" = None

    def compiled(self, jitted: Callable[..., Any]) -> Callable[..., Any]:
        """An activation that closes over a traced value must not enter jit's cache."""
        return jitted if self.identity else jitted.__wrapped__  # type: ignore[attr-defined]


def _rectified_square(_: Scalar) -> Layer:
    """neural-tangents' `RectifiedMonomial` divides 0 by 0 for equal inputs, and is noise nearby."""
    xp = SimpleNamespace(sqrt=functions.safe_root, arctan2=jnp.arctan2, pi=np.pi)

    def kernel_fn(k: Covariances, **kwargs: object) -> Covariances:
        q = jnp.outer(functions.safe_root(k.cov1), functions.safe_root(k.cov2))
        rho = functions.clipped(k.nngp / jnp.where(q > 0, q, 1))
        values, slopes = recursion.rectified_square(q, rho, xp)
        cov1, cov2 = 1.5 * k.cov1**2, 1.5 * k.cov2**2
        return k.replace(cov1=cov1, cov2=cov2, nngp=values, ntk=k.ntk * slopes, is_gaussian=False)

    return kernel_layer(kernel_fn)


def _elu(u: np.ndarray, alpha: float = 1.0) -> np.ndarray:
    return np.maximum(u, 0) + alpha * np.expm1(np.minimum(u, 0))


def _selu(u: np.ndarray) -> np.ndarray:
    return 1.0507009873554805 * _elu(u, alpha=1.6732632423543772)


def _kinked(name: str, function: Elementwise, slope: Scalar, layer: _MakeLayer) -> Activation:
    def on_host(u: np.ndarray) -> np.ndarray:
        return np.maximum(u, slope * u)

    powers = EVEN_POWERS if name == "abs" else EVEN_AND_LINEAR
    return Activation(name, function, on_host, powers, "kinked", layer, slope)


def _expanded(
    name: str, function: Elementwise, hermite: mehler.Hermite, powers: Powers
) -> Activation:
    return Activation(name, function, hermite.function, powers, hermite=hermite)


_gelu = functools.partial(jax.nn.gelu, approximate=False)
_relu2 = _expanded("relu2", lambda u: jax.nn.relu(u) ** 2, mehler.RELU2, ODD_AND_QUADRATIC)
_KNOWN = (
    _kinked("relu", jax.nn.relu, 0.0, lambda _: stax.Relu()),
    _kinked("abs", jnp.abs, -1.0, lambda _: stax.Abs()),
    Activation("erf", jax.scipy.special.erf, special.erf, ODD_POWERS, "erf", lambda _: stax.Erf()),
    Activation(
        "gelu", _gelu, lambda u: u * special.ndtr(u), EVEN_AND_LINEAR, "gelu", lambda _: stax.Gelu()
    ),
    Activation("sin", jnp.sin, np.sin, ODD_POWERS, "sin", lambda _: stax.Sin()),
    _expanded("tanh", jnp.tanh, mehler.TANH, ODD_POWERS),
    _expanded("sigmoid", jax.nn.sigmoid, mehler.SIGMOID, ODD_AND_CONSTANT),
    _expanded("silu", jax.nn.silu, mehler.SILU, EVEN_AND_LINEAR),
    _expanded("softplus", jax.nn.softplus, mehler.SOFTPLUS, EVEN_AND_LINEAR),
    replace(_relu2, layer=_rectified_square),
    Activation("elu", jax.nn.elu, _elu, kinks=(0.0,)),
    Activation("selu", jax.nn.selu, _selu, kinks=(0.0,)),
)
NAMES = ("relu", "leaky_relu", *(str(known.identity) for known in _KNOWN[1:]))


def function_of(activation: str | Elementwise, negative_slope: Scalar) -> Elementwise:
    """φ for a finite network: the user's function, as a callback if JAX cannot trace it."""
    if isinstance(activation, str):
        return _named(activation, negative_slope).function
    try:
        _, result = programs.trace_of(activation, jax.ShapeDtypeStruct((3,), jnp.float32))
    except TypeError:
        return functions.as_callback(activation)
    if getattr(result, "shape", None) != (3,):
        raise ValueError(traits.NOT_ELEMENTWISE)
    return activation


def lookup(activation: str | Elementwise, negative_slope: Scalar) -> Activation:
    """Describes a named activation, or a user's function as it behaves now."""
    if isinstance(activation, str):
        return _named(activation, negative_slope)
    function = function_of(activation, negative_slope)
    with float64():
        trace, _ = programs.trace_of(functools.partial(functions.with_slope, function), PROBES)
        if is_traced(*trace.consts):
            return Activation(identity=None, function=function)
        with jax.ensure_compile_time_eval():
            probed = Probed.of(function)
            unnamed = Activation(
                identity=programs.Program.of(trace),
                function=function,
                sketch=hash(probed.values.tobytes()),
            )
            return _recognised(probed) or _described(unnamed, probed, given=activation)


def _described(activation: Activation, probed: Probed, given: Elementwise) -> Activation:
    """Adds the symmetry and the kinks of a function that has no name."""
    is_callback = activation.function is not given
    if probed.is_flat_where_undefined():
        activation = replace(
            activation, function=functions.flat_where_undefined(activation.function)
        )
        probed = Probed.of(activation.function)
    activation = replace(activation, powers=probed.powers())
    if is_callback and not functions.takes_arrays(given):
        # The pieces take 10⁷ values a layer, which is too many to ask for one by one.
        return activation
    found = _kinks(activation, has_exact_slopes=not is_callback)
    activation = replace(activation, kinks=found)
    if is_callback and found:
        coarser = replace(activation, function=functions.as_callback(given, found, stretch=STRETCH))
        activation = replace(
            activation, function=functions.as_callback(given, found), coarser=coarser
        )
    sample = functools.partial(traits.sample, activation.function)
    return replace(activation, has_ntk=traits.has_integrable_slope(sample, found, not is_callback))


@functools.lru_cache(maxsize=16)
def _kinks(activation: Activation, has_exact_slopes: bool) -> tuple[float, ...]:
    return traits.find(lambda u: traits.sample(activation.function, u)[: 1 + has_exact_slopes])


def _named(name: str, negative_slope: Scalar) -> Activation:
    if name == "leaky_relu":
        function = functools.partial(jax.nn.leaky_relu, negative_slope=negative_slope)
        return _kinked(name, function, negative_slope, stax.LeakyRelu)
    return next(known for known in _KNOWN if known.identity == name)


def _recognised(probed: Probed) -> Activation | None:
    """The named activation with these values and slopes, if there is one."""
    leak = float(f"{probed.values[0] / PROBES[0]:.15g}")
    candidates = (*_KNOWN, _named("leaky_relu", leak)) if 0 < leak < 1 else _KNOWN
    return next((each for each in candidates if each.on_host and probed.equals(each.on_host)), None)
