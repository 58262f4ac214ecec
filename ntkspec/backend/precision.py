"""Scoped precision, so that nothing depends on JAX's global settings or changes them."""

import contextlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from types import ModuleType

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import DTypeLike

from ntkspec.backend import hardware
from ntkspec.boundary.arguments import choice

EPS = float(np.finfo(float).eps)
TINY = float(np.finfo(float).tiny)
FULL, FAST = "full", "fast"
_JAX_NAMES = {
    "highest": FULL,
    "float32": FULL,
    "default": FAST,
    "high": FAST,
    "fastest": FAST,
    "tensorfloat32": FAST,
    "bfloat16": FAST,
    "bfloat16_3x": FAST,
}


@contextlib.contextmanager
def float64() -> Iterator[None]:
    """Computes in float64: on the default device, or on the host if that device cannot."""
    place = contextlib.nullcontext() if hardware.current().has_float64 else hardware.on_host()
    with jax.enable_x64(True), jax.numpy_dtype_promotion("standard"), place:
        yield


@contextlib.contextmanager
def matrix_library(beside_jax: bool = False) -> Iterator[ModuleType]:
    """Yields jax.numpy, in float64, if the default device is to hold Gram matrices; else NumPy.

    Work that alternates with compiled code is `beside_jax`. It stays in JAX on a CPU too, since
    the threads of BLAS would spin against XLA's.
    """
    device = hardware.current()
    if device.holds_matrices or (beside_jax and device.has_float64):
        with float64():
            yield jnp
    else:
        yield np


def training_dtype(dtype: DTypeLike | None) -> np.dtype:
    """Returns float32 or float64; for None, the widest that the default device has."""
    has_float64 = hardware.current().has_float64
    if dtype is None:
        return np.dtype("float64" if has_float64 else "float32")
    with contextlib.suppress(TypeError):
        dtype = np.dtype(dtype).name
    name = choice("dtype", str(dtype).removeprefix("torch."), ("float32", "float64"))
    if name == "float64" and not has_float64:
        raise ValueError("dtype='float64' does not exist on a TPU: pass dtype='float32'")
    return np.dtype(name)


@contextlib.contextmanager
def working_in(dtype: np.dtype, products: str = FULL) -> Iterator[None]:
    """Makes `dtype` the default. Products are in its full precision, or in the device's own."""
    in_jax = "highest" if products == FULL else "default"
    with (
        jax.enable_x64(dtype == np.float64),
        jax.default_matmul_precision(in_jax),
        jax.numpy_dtype_promotion("standard"),
    ):
        yield


def has_float64_throughout() -> bool:
    """Whether JAX has float64 in every thread, and not only within a scope of this one."""
    with ThreadPoolExecutor(1) as other:
        return other.submit(jax.dtypes.canonicalize_dtype, np.float64).result() == np.float64


def product_precision(precision: object) -> str:
    """Returns "full" or "fast", from those words or from JAX's names for the same."""
    with contextlib.suppress(ValueError):
        name = getattr(precision, "name", precision)  # A `jax.lax.Precision` has one.
        return _JAX_NAMES[choice("precision", name, _JAX_NAMES)]
    return choice("precision", precision, (FULL, FAST))


def rounding_of(dtype: np.dtype) -> float:
    """The relative spacing of a dtype's numbers, and no less than float64's."""
    return max(float(jnp.finfo(dtype).eps), EPS) if jnp.issubdtype(dtype, jnp.inexact) else EPS


def is_traced(*values: object) -> bool:
    """Whether any of the values holds an array of an enclosing jit, vmap or grad."""
    for value in values:
        try:
            np.asarray(value)
        except jax.errors.TracerArrayConversionError:
            return True
        except (TypeError, ValueError, RuntimeError):  # The last is for a tensor in a graph.
            continue
    return False


def is_staging() -> bool:
    """Whether a jit or a loop encloses the call, so that even arrays made here are traced."""
    return is_traced(jnp.add(1, 1))
