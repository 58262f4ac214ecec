"""Crossing between PyTorch and NumPy, and the settings under which a module is differentiated."""

import contextlib
import itertools
import sys
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from ntkspec.boundary import arguments

HALF_PRECISION = (torch.float16, torch.bfloat16)


def of_module(module: nn.Module) -> dict[str, Tensor]:
    """Its parameters and then its buffers, each once. Sparse buffers count as part of its code."""
    named = itertools.chain(module.named_parameters(), module.named_buffers())
    found = {name: tensor for name, tensor in named if tensor.layout == torch.strided}
    for name, tensor in found.items():
        if nn.parameter.is_lazy(tensor) or tensor.is_meta:
            raise ValueError(f"{name} has no values yet: load the module, or run it once")
    return found


def to_numpy(tensor: Tensor) -> np.ndarray:
    """Half precision becomes float32. The result may share the tensor's memory."""
    return (tensor.float() if tensor.dtype in HALF_PRECISION else tensor).numpy(force=True)


def in_precision(array: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """In a real `dtype`, or in its complex counterpart if the array is complex."""
    return array.astype(np.result_type(dtype, 1j) if np.iscomplexobj(array) else dtype, copy=False)


def to_host(tensors: Sequence[Tensor]) -> np.ndarray:
    """One float64 vector of them all."""
    return np.concatenate([to_numpy(tensor).ravel() for tensor in tensors], dtype=float)


@torch.inference_mode(False)
def from_numpy(array: ArrayLike, device: torch.device) -> Tensor:
    """A copy, which a module is free to write to."""
    return torch.from_numpy(np.array(array, order="C")).to(device)


@torch.inference_mode(False)
def like(tensor: Tensor, array: ArrayLike) -> Tensor:
    """A copy in that tensor's dtype, and on its device."""
    return torch.from_numpy(np.array(array, order="C")).to(tensor.device, tensor.dtype)


def as_real(tensor: Tensor) -> Tensor:
    """With a last axis for the real and imaginary parts, if it is complex."""
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def memory_of(device: torch.device) -> float:
    """In bytes."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    return arguments.host_memory()


@contextlib.contextmanager
def differentiating(device: torch.device) -> Iterator[None]:
    """Records graphs whatever the caller's mode is, by operations that have second derivatives.

    Fused attention has none, and nor have cuDNN's recurrent layers or compiled code.
    """
    had_cudnn, had_fused = torch.backends.cudnn.enabled, torch.backends.mha.get_fastpath_enabled()
    with contextlib.ExitStack() as settings:
        settings.enter_context(torch.inference_mode(False))
        settings.enter_context(torch.enable_grad())
        settings.enter_context(torch.autocast(device.type, enabled=False))
        settings.enter_context(sdpa_kernel(SDPBackend.MATH))
        if "torch._dynamo" in sys.modules:  # Without it nothing is compiled, and it loads slowly.
            settings.enter_context(torch.compiler.set_stance("force_eager"))
        settings.callback(setattr, torch.backends.cudnn, "enabled", had_cudnn)
        settings.callback(torch.backends.mha.set_fastpath_enabled, had_fused)
        torch.backends.cudnn.enabled = False
        torch.backends.mha.set_fastpath_enabled(False)
        yield
