"""A scalar function of JAX's, as an operation in PyTorch's graph."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import torch
from torch import Tensor

from ntkspec.backend.arrays import PyTree
from ntkspec.backend.precision import working_in
from ntkspec.boundary import arguments
from ntkspec.models.pytorch import tensors


@functools.cache
def _with_gradients(function: Callable[..., jax.Array]) -> Callable[..., Any]:
    return jax.jit(jax.value_and_grad(lambda arrays, constants: function(constants, *arrays)))


class InJax(torch.autograd.Function):
    """Its `apply` is `Library.call_jax`. The numbers cross through the host."""

    @staticmethod
    def forward(
        context: Any, function: Callable[..., jax.Array], constants: PyTree, *arrays: Any
    ) -> Tensor:
        dtype = np.dtype("float64" if arrays[0].dtype.to_real() == torch.float64 else "float32")
        with working_in(dtype):
            value, gradients = _with_gradients(function)(
                [_floats(array, dtype) for array in arrays], constants
            )
        wanted = zip(arrays, gradients, context.needs_input_grad[2:], strict=True)
        # JAX's gradients are conjugated.
        context.gradients = [
            tensors.like(a, np.conj(part)) if flag else None for a, part, flag in wanted
        ]
        return tensors.from_numpy(value, arrays[0].device)

    @staticmethod
    def backward(context: Any, cotangent: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise RuntimeError("this loss has no second derivative: leave out create_graph=True")
        return (
            None,
            None,
            *(None if part is None else cotangent * part for part in context.gradients),
        )


def _floats(array: Any, dtype: np.dtype) -> np.ndarray:
    part = tensors.to_numpy(array) if isinstance(array, Tensor) else arguments.any_array("y", array)
    return tensors.in_precision(part, dtype)
