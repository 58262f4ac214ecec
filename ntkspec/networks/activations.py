"""The activations that `MLP` knows by name."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ntkspec.networks.formula import ALL_POWERS, EVEN_AND_LINEAR, EVEN_POWERS, ODD_POWERS, Powers
from ntkspec.networks.kernel import on_any_function
from ntkspec.networks.tangents import stax

NAMES = ("relu", "leaky_relu", "abs", "erf", "gelu", "sin", "tanh")


class Activation(NamedTuple):
    """An activation's function and, if it has them, its neural-tangents layer and its dual."""

    function: Callable[[Any], Any]
    powers: Powers  # of E φ(u)φ(v) as a series in the correlation
    layer: Callable[[], Any] | None = None
    dual: str | None = None
    negative_slope: float = 0.0


@functools.lru_cache(maxsize=64)
def lookup(activation: str | Callable[[Any], Any], negative_slope: float) -> Activation:
    """The description of a named activation, or of a user's function."""
    if callable(activation):
        return Activation(_traceable(activation), ALL_POWERS)
    return {
        "relu": Activation(jax.nn.relu, EVEN_AND_LINEAR, stax.Relu, "kinked"),
        "leaky_relu": Activation(
            functools.partial(jax.nn.leaky_relu, negative_slope=negative_slope),
            EVEN_AND_LINEAR,
            functools.partial(stax.LeakyRelu, negative_slope),
            "kinked",
            negative_slope,
        ),
        "abs": Activation(jnp.abs, EVEN_POWERS, stax.Abs, "kinked", -1.0),
        "erf": Activation(jax.scipy.special.erf, ODD_POWERS, stax.Erf, "erf"),
        "gelu": Activation(
            functools.partial(jax.nn.gelu, approximate=False), EVEN_AND_LINEAR, stax.Gelu, "gelu"
        ),
        "sin": Activation(jnp.sin, ODD_POWERS, stax.Sin, "sin"),
        "tanh": Activation(jnp.tanh, ODD_POWERS),
    }[activation]


def _traceable(function: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """The function itself if JAX can trace it; else a callback, with a numerical derivative."""
    try:
        shape = jax.eval_shape(lambda x: function(x), jnp.zeros(3)).shape
    except TypeError:
        return _as_callback(function)
    if shape != (3,):
        raise ValueError("an activation must act on each entry of an array by itself")
    return function


def _as_callback(function: Callable[[Any], Any]) -> Callable[[Any], Any]:
    def values(x: np.ndarray) -> np.ndarray:
        return on_any_function(function, x.ravel()).reshape(x.shape)

    def slopes(x: np.ndarray) -> np.ndarray:
        h = 2.0**-13
        near, far = (values(x + step) - values(x - step) for step in (h, 2 * h))
        return (8 * near - far) / (12 * h)

    def call(host: Callable[[np.ndarray], np.ndarray], x: jax.Array) -> jax.Array:
        # Floats travel as raw words: the callback's thread is outside any float64 scope.
        def on_words(words: Any) -> np.ndarray:
            floats = np.ascontiguousarray(words).view(x.dtype)
            return host(floats.astype(float)).astype(x.dtype).view(np.uint32)

        words = jax.lax.bitcast_convert_type(x, jnp.uint32)
        shape = jax.ShapeDtypeStruct(words.shape, words.dtype)
        result = jax.pure_callback(on_words, shape, words, vmap_method="expand_dims")
        return jax.lax.bitcast_convert_type(result, x.dtype)

    values(np.linspace(-2, 2, 5))  # A function that cannot work fails here, outside of jit.
    wrapped = jax.custom_jvp(functools.partial(call, values))
    wrapped.defjvp(lambda x, dx: (wrapped(x[0]), call(slopes, x[0]) * dx[0]))
    return wrapped
