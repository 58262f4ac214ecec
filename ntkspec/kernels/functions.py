"""Calling functions on the host, whether they are jitted, vectorised or for single numbers."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from array_api_compat import array_namespace

from ntkspec.backend.arrays import AnyArray, Array

# A user's function of each entry, written for arrays of some library or for Python's floats.
Elementwise: TypeAlias = Callable[[Any], Any]

# A five-point difference balances its rounding against its truncation at about this step.
DIFFERENCE_STEP = 2.0**-13
# Near a kink it shrinks with the distance, down to a share of the numbers whose rounding it meets.
STEP_PER_DISTANCE, SHORTEST_STEP = 2.0**-10, 2.0**-24


def in_blocks(function: Elementwise, t: AnyArray, sizes: tuple[int, ...]) -> AnyArray:
    """Applies a jitted function to a vector in blocks of a fixed size, so that few are compiled."""
    size, xp = sizes[-1] if t.size >= sizes[-1] else sizes[0], array_namespace(t)
    padded = xp.pad(xp.asarray(t, dtype=float), (0, -t.size % size)).reshape(-1, size)
    results = [function(block) for block in padded]
    return xp.concatenate([xp.asarray(result) for result in results])[: t.size]


def on_any_function(function: Elementwise, t: np.ndarray) -> np.ndarray:
    """Calls a function of arrays, or failing that a function of single numbers."""

    def at(cosine: float) -> object:
        try:
            return function(cosine)
        except (ValueError, ArithmeticError) as error:
            raise ValueError(f"the function failed at t={cosine!r}: {error}") from error

    with np.errstate(all="ignore"):
        try:
            values = function(t.copy())
        except (TypeError, ValueError):
            values = None
        if values is None or np.shape(values) != t.shape:
            values = [at(cosine) for cosine in t.tolist()]
    array = np.asarray(values)
    if array.shape != t.shape or np.iscomplexobj(array):
        raise ValueError("the function must return one real number for each that it is given")
    return array.astype(float)


def clipped(t: jax.Array) -> jax.Array:
    """t within [−1, 1]. Unlike `jnp.clip`, it keeps its whole derivative at the two ends."""
    return t + jax.lax.stop_gradient(jnp.clip(t, -1, 1) - t)


def safe_root(v: jax.Array) -> jax.Array:
    """√max(v, 0), with no gradient where that is zero."""
    return jnp.where(v > 0, jnp.sqrt(jnp.where(v > 0, v, 1)), 0)


def with_slope(function: Elementwise, u: jax.Array) -> tuple[jax.Array, jax.Array]:
    """φ and φ′, in the dtype of u."""
    values, slopes = jax.jvp(function, (u,), (jnp.ones_like(u),))
    return values.astype(u.dtype), slopes.astype(u.dtype)


def flat_where_undefined(function: Elementwise) -> Elementwise:
    """The same with the slope 0 where autodiff has none, as for max(z, 0)^0.75 up to 0."""

    def slope(u: jax.Array) -> jax.Array:
        by_autodiff = with_slope(function, u)[1]
        return jnp.where(jnp.isfinite(by_autodiff), by_autodiff, 0)

    return _with_derivative(function, slope)


def _with_derivative(function: Elementwise, derivative: Elementwise) -> Elementwise:
    wrapped = jax.custom_jvp(lambda x: function(x))
    wrapped.defjvp(lambda x, dx: (wrapped(x[0]), derivative(x[0]) * dx[0]))
    return wrapped


def slopes(
    function: Elementwise, x: np.ndarray, kinks: tuple[float, ...] = (), stretch: float = 1.0
) -> np.ndarray:
    """The derivative at a vector of points, by differences that stay clear of the kinks.

    Every step is multiplied by `stretch`.
    """
    h: float | np.ndarray = stretch * DIFFERENCE_STEP
    for kink in kinks:
        size = abs(kink) + abs(on_any_function(function, np.array([kink, kink]))[0])
        shortest, offset = stretch * SHORTEST_STEP * size + 1e-100, x - kink
        h = np.minimum(h, np.maximum(np.abs(offset) * stretch * STEP_PER_DISTANCE, shortest))
        x = np.where(np.abs(offset) < 3 * shortest, kink + np.copysign(3 * shortest, offset), x)
    near, far = (
        on_any_function(function, x + step) - on_any_function(function, x - step)
        for step in (h, 2 * h)
    )
    return (8 * near - far) / (12 * h)


def takes_arrays(function: Elementwise) -> bool:
    """Whether a function of NumPy's or Python's numbers can be given many at once."""
    try:
        with np.errstate(all="ignore"):
            return np.shape(function(np.array([-1.0, 1.0]))) == (2,)
    except (TypeError, ValueError):
        return False


def as_callback(
    function: Elementwise, kinks: tuple[float, ...] = (), stretch: float = 1.0
) -> Elementwise:
    """A function that JAX cannot trace as one that it can, with `slopes` for its derivative."""

    def call(x: jax.Array, derivative: bool) -> jax.Array:
        words = jax.lax.bitcast_convert_type(x, jnp.uint32)
        shape = jax.ShapeDtypeStruct(words.shape, words.dtype)
        host = _OnWords(function, x.dtype, derivative, kinks, stretch)
        result = jax.pure_callback(host, shape, words, vmap_method="expand_dims")
        return jax.lax.bitcast_convert_type(result, x.dtype)

    on_any_function(function, np.linspace(-2, 2, 5))  # One that cannot work fails outside of jit.
    return _with_derivative(lambda x: call(x, derivative=False), lambda x: call(x, derivative=True))


@dataclass(frozen=True)
class _OnWords:
    """The host's side of a callback. Equal ones let two traces share their compiled code.

    Floats travel as raw words, because the callback's thread is outside any float64 scope.
    """

    function: Elementwise = field(hash=False)
    dtype: np.dtype
    derivative: bool
    kinks: tuple[float, ...]
    stretch: float

    def __call__(self, words: Array) -> np.ndarray:
        floats = np.ascontiguousarray(words).view(self.dtype)
        x = floats.astype(float).ravel()
        if self.derivative:
            values = slopes(self.function, x, self.kinks, self.stretch)
        else:
            values = on_any_function(self.function, x)
        return values.reshape(floats.shape).astype(self.dtype).view(np.uint32)
