"""Scoped precision, so that nothing depends on JAX's global settings or changes them."""

import contextlib
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from ntkspec.arguments import choice


@contextlib.contextmanager
def float64() -> Iterator[None]:
    """Computes in float64: on the default device, or on the host if that is a TPU."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(jax.enable_x64(True))
        if jax.default_backend() == "tpu":
            stack.enter_context(jax.default_device(jax.local_devices(backend="cpu")[0]))
        yield


def training_dtype(dtype: Any) -> np.dtype:
    """Returns float32 or float64; for None, the widest that the default device has."""
    on_tpu = jax.default_backend() == "tpu"
    if dtype is None:
        return np.dtype("float32" if on_tpu else "float64")
    with contextlib.suppress(TypeError):
        dtype = np.dtype(dtype).name
    name = choice("dtype", dtype, ("float32", "float64"))
    if on_tpu and name == "float64":
        raise ValueError("dtype='float64' does not exist on a TPU: pass dtype='float32'")
    return np.dtype(name)


@contextlib.contextmanager
def working_in(dtype: np.dtype) -> Iterator[None]:
    """Makes `dtype` the default, with products in full precision rather than TF32 or bfloat16."""
    with jax.enable_x64(dtype == np.float64), jax.default_matmul_precision("highest"):
        yield


def is_traced(value: Any) -> bool:
    """Whether `value` belongs to an enclosing jit, vmap or grad."""
    try:
        np.asarray(value)
    except jax.errors.TracerArrayConversionError:
        return True
    except ValueError:
        pass
    return False
