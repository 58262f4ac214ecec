"""Copies of a PyTorch optimiser."""

import copy
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from ntkspec.models.optimizer import Memory, OptimizerCopy
from ntkspec.models.pytorch import tensors
from ntkspec.models.pytorch.copies import Anatomy


class TorchOptimizerCopy(OptimizerCopy):
    """A parameter that is in none of its groups does not move."""

    def __init__(self, optimizer: object, module: object, trained_at: Sequence[int]) -> None:
        if not (isinstance(optimizer, torch.optim.Optimizer) and isinstance(module, nn.Module)):
            raise TypeError(
                f"the optimiser is a {type(optimizer).__name__}, and the network a "
                f"{type(module).__name__}: a PyTorch module goes with its torch.optim.Optimizer"
            )
        leaves = list(Anatomy.of(module).leaves.values())
        self._optimizer, self._trained = optimizer, [leaves[i] for i in trained_at]
        self._held = [leaf for group in optimizer.param_groups for leaf in group["params"]]
        trained = set(map(id, self._trained))
        groups = [g for g in optimizer.param_groups if trained.intersection(map(id, g["params"]))]
        if not groups:
            raise ValueError("the optimiser holds none of this module's parameters")
        if any(leaf.is_complex() for leaf in self._trained):
            raise ValueError("an optimiser cannot be tried on complex parameters: leave it out")
        self.rate = max(float(group["lr"]) for group in groups)

    @torch.inference_mode(False)
    def last_update(self, gradients: Sequence[np.ndarray], memory: Memory) -> np.ndarray:
        twins = {id(leaf): nn.Parameter(_widened(leaf)) for leaf in (*self._held, *self._trained)}
        optimizer = copy.deepcopy(self._optimizer, memo=dict(twins))
        for group in optimizer.param_groups:  # Adam would add it to the gradients that we give.
            group["weight_decay"] = 0.0
        for twin, state in optimizer.state.items():
            for name, value in state.items():
                if isinstance(value, Tensor) and name != "step" and value.is_floating_point():
                    state[name] = value = value.double()
                is_moment = name != "step" and np.shape(value) == twin.shape
                if memory is Memory.NONE or (memory is Memory.THEIR_NUMBER and is_moment):
                    state[name] = value * 0 if is_moment or name == "step" else value
        # One that has had no gradient, while others have, is out of use.
        is_started = any(optimizer.state.values())
        used = [not is_started or bool(self._optimizer.state.get(a)) for a in self._trained]
        ends = np.cumsum([leaf.numel() for leaf in self._trained])[:-1]
        for gradient in gradients:
            for leaf, part, is_used in zip(
                self._trained, np.split(gradient, ends), used, strict=True
            ):
                twin = twins[id(leaf)]
                twin.data.copy_(leaf.detach())
                twin.grad = tensors.like(twin, part.reshape(twin.shape)) if is_used else None
            optimizer.step()
        changes = (twins[id(leaf)].detach() - leaf.detach() for leaf in self._trained)
        return np.concatenate([tensors.to_numpy(change).ravel() for change in changes])


def _widened(leaf: Tensor) -> Tensor:
    return leaf.detach().to(torch.float64, copy=True)
