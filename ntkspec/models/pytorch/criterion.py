"""A loss that is written in PyTorch, as a function or a module."""

import contextlib
import copy
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
import torch
from torch import Tensor, nn

from ntkspec.backend.arrays import PyTree
from ntkspec.models import inputs
from ntkspec.models.criterion import Criterion
from ntkspec.models.pytorch import tensors

TRIAL_POINTS = 7
TRIAL_OUTPUT = 0.5  # It passes for a logit, a probability or a variance.


@dataclass(frozen=True, eq=False, kw_only=True)
class TorchCriterion(Criterion):
    """Its function gets tensors of that `dtype`, on that `device`."""

    dtype: torch.dtype
    device: torch.device

    @classmethod
    def of(cls, function: Callable[[Any, Any], Any], **settings: Any) -> "TorchCriterion":
        """With a copy of a module, whose class weights are cast and whose state may move."""
        if isinstance(function, nn.Module):
            with torch.inference_mode(False):
                function = copy.deepcopy(function).to(settings["device"], settings["dtype"])
        return cls(function, **settings)

    @property
    def rounding(self) -> float:
        return torch.finfo(self.dtype).eps

    def __call__(self, outputs: Tensor, y: PyTree) -> Tensor:
        result = super().__call__(outputs, y)
        if not (isinstance(result, Tensor) and result.is_floating_point()):
            raise TypeError(f"loss gave a {type(result).__name__}, and must give a real tensor")
        return result

    def placed(self, arrays: PyTree) -> PyTree:
        """Arrays from the host, as the function takes them."""

        def one(array: np.ndarray) -> Tensor:
            tensor = tensors.from_numpy(array, self.device)
            return tensor.to(self.dtype) if tensor.is_floating_point() else tensor

        return jax.tree.map(one, arrays)

    @contextlib.contextmanager
    def _recording(self) -> Iterator[None]:
        without_autocast = torch.autocast(self.device.type, enabled=False)
        with torch.inference_mode(False), torch.enable_grad(), without_autocast:
            yield

    def gives_points(self, y: PyTree) -> bool:
        few = inputs.take(y, slice(TRIAL_POINTS))
        outputs = np.full((inputs.count(few), self.outputs), TRIAL_OUTPUT)
        self.gradient(outputs, few)  # Some dtypes are refused only on the way back.
        return self.values(outputs, few).shape[:1] == (len(outputs),)

    def values(self, outputs: np.ndarray, y: PyTree) -> np.ndarray:
        with self._recording():
            return _on_host(self(*self.placed((outputs, y))))

    def _derivative(self, outputs: np.ndarray, y: PyTree) -> tuple[Tensor, Tensor]:
        """The outputs as a tensor, and the gradient there with its graph."""
        with self._recording():
            at = self.placed(outputs).requires_grad_()
            value = self(at.clone(), self.placed(y)).mean()
            if not value.requires_grad:
                raise ValueError("loss has no gradient in the outputs: look for detach or argmax")
            return at, torch.autograd.grad(value, at, create_graph=True)[0]

    def gradient(self, outputs: np.ndarray, y: PyTree) -> np.ndarray:
        return _on_host(self._derivative(outputs, y)[1])

    def hessian(self, outputs: np.ndarray, y: PyTree) -> Callable[[np.ndarray], np.ndarray]:
        at, gradient = self._derivative(outputs, y)

        def times(u: np.ndarray) -> np.ndarray:
            if not gradient.requires_grad:
                return np.zeros_like(u)
            try:
                with self._recording():
                    (product,) = torch.autograd.grad(
                        gradient, at, self.placed(u), retain_graph=True, materialize_grads=True
                    )
            except RuntimeError as error:
                raise ValueError(f"loss has no second derivative: {error}") from error
            return _on_host(product)

        return times


def _on_host(tensor: Tensor) -> np.ndarray:
    return tensors.to_numpy(tensor).astype(float)
