"""`WorkingCopy`: what runs in place of the user's module."""

import copy
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from ntkspec.networks.pytorch import tensors


class WorkingCopy:
    """A deep copy, whose tensors take other values in place.

    They stay the same objects, so a weight that is tied, or kept in a list, is still the one.

    Attributes:
        module: The copy.
        leaves: Its tensors, in the order of its variables.
        require_grad: Which of them did so in the user's module.
    """

    def __init__(self, given: nn.Module) -> None:
        self.module = _deep_copy(given)
        self.leaves = list(tensors.of_module(self.module).values())
        self.require_grad = [leaf.requires_grad for leaf in tensors.of_module(given).values()]

    @property
    def device(self) -> torch.device:
        """That of its inputs."""
        return self.leaves[0].device

    @property
    def loose(self) -> list[Tensor]:
        """The tensors that it holds as plain attributes."""
        own = set(map(id, self.leaves))
        return [tensor for tensor in _tensors_of(self.module) if id(tensor) not in own]

    def holding(self, values: Sequence[Tensor]) -> nn.Module:
        """The module with those values, each of which is trained if it requires a gradient."""
        for leaf, value in zip(self.leaves, values, strict=True):
            leaf.requires_grad_(False).data = value.data
            leaf.requires_grad_(value.requires_grad)
        return self.module

    def another(self, values: Sequence[np.ndarray]) -> nn.Module:
        """A copy for the user to keep, with those values."""
        with torch.inference_mode(False):
            own = zip(self.leaves, values, self.require_grad, strict=True)
            fresh = [tensors.from_numpy(a, old.device).requires_grad_(flag) for old, a, flag in own]
            return _deep_copy(self.holding(fresh))


def _deep_copy(module: nn.Module) -> nn.Module:
    """A tensor in a graph, such as the old `weight_norm` leaves behind, is taken out of it."""
    with torch.inference_mode(False), torch.no_grad():
        detached = {id(own): own.detach().clone() for own in _tensors_of(module) if not own.is_leaf}
        try:
            return copy.deepcopy(module, memo=detached)
        except (TypeError, RuntimeError) as error:
            error.add_note("ntkspec works on a copy.deepcopy of the module, and that has failed.")
            raise


def _tensors_of(module: nn.Module) -> Iterator[Tensor]:
    return _tensors_in([vars(layer) for layer in module.modules()])


def _tensors_in(value: object) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _tensors_in(item)
