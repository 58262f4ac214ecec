"""Calling functions on the host, whether they are jitted, vectorised or for single numbers."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from ntkspec.backend.arrays import Array, SameArray, library_of

# A user's function of each entry, written for arrays of some library or for Python's floats.
Elementwise: TypeAlias = Callable[[Any], Any]

# A five-point difference balances its rounding against its truncation at about this step.
DIFFERENCE_STEP = 2.0**-13


def in_blocks(function: Elementwise, t: SameArray, sizes: tuple[int, ...]) -> SameArray:
    """Applies a jitted function to a vector in blocks of a fixed size, so that few are compiled."""
    size, xp = sizes[-1] if t.size >= sizes[-1] else sizes[0], library_of(t)
    padded = xp.pad(xp.asarray(t, float), (0, -t.size % size)).reshape(-1, size)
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


def slopes(function: Elementwise, x: np.ndarray) -> np.ndarray:
    """A smooth function's derivative at a vector of points, by differences."""
    h = DIFFERENCE_STEP
    near, far = (
        on_any_function(function, x + step) - on_any_function(function, x - step)
        for step in (h, 2 * h)
    )
    return (8 * near - far) / (12 * h)


def as_callback(function: Elementwise) -> Elementwise:
    """A function that JAX cannot trace as one that it can, with a numerical derivative."""

    def call(x: jax.Array, derivative: bool) -> jax.Array:
        words = jax.lax.bitcast_convert_type(x, jnp.uint32)
        shape = jax.ShapeDtypeStruct(words.shape, words.dtype)
        host = _OnWords(function, x.dtype, derivative)
        result = jax.pure_callback(host, shape, words, vmap_method="expand_dims")
        return jax.lax.bitcast_convert_type(result, x.dtype)

    on_any_function(function, np.linspace(-2, 2, 5))  # One that cannot work fails outside of jit.
    wrapped = jax.custom_jvp(lambda x: call(x, derivative=False))
    wrapped.defjvp(lambda x, dx: (wrapped(x[0]), call(x[0], derivative=True) * dx[0]))
    return wrapped


@dataclass(frozen=True)
class _OnWords:
    """The host's side of a callback. Equal ones let two traces share their compiled code.

    Floats travel as raw words, because the callback's thread is outside any float64 scope.
    """

    function: Elementwise = field(hash=False)
    dtype: np.dtype
    derivative: bool

    def __call__(self, words: Array) -> np.ndarray:
        floats = np.ascontiguousarray(words).view(self.dtype)
        evaluate = slopes if self.derivative else on_any_function
        values = evaluate(self.function, floats.astype(float).ravel())
        return values.reshape(floats.shape).astype(self.dtype).view(np.uint32)
