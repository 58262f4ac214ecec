"""Tensors: those of a module, those behind a result, and how they cross to and from NumPy."""

import itertools
from collections.abc import Container, Iterable

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn
from torch.autograd.graph import Node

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


def nodes_behind(ends: Iterable[object], known: Container[Node] = ()) -> list[Node]:
    """Those that made any tensors among `ends`, as far back as the ones that are `known`."""
    waiting = [end.grad_fn for end in ends if isinstance(end, Tensor)]
    found: dict[Node, None] = {}
    while waiting:
        node = waiting.pop()
        if node is not None and node not in found and node not in known:
            found[node] = None
            waiting.extend(earlier for earlier, _ in node.next_functions)
    return list(found)


def leaf_of(node: Node | None) -> Tensor | None:
    """The tensor whose gradient a node collects, if it is of that kind."""
    return node.variable if node is not None and node.name().endswith("AccumulateGrad") else None
