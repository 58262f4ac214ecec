"""Copies of a module that train as it does.

`copy.deepcopy` alone does not make one. It gives each parameter new memory, which unties those that
share theirs; it drops the hooks on gradients; and it refuses a tensor that is in a graph.
"""

import copy
import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from ntkspec.models.pytorch import tensors

# A gradient this small passes a hook that clips, and half precision still holds it.
PROBE_SIZE = 2.0**-14


class View(NamedTuple):
    """A tensor that lies within a parameter's memory, as `weight.t()` does.

    Attributes:
        owner: The position of that parameter.
        offset: Where it begins within it.
        is_trained: Whether its gradient moves that memory.
    """

    tensor: Tensor
    owner: int
    offset: int
    is_trained: bool

    def of(self, owner: Tensor) -> Tensor:
        """The same view of another copy of its parameter."""
        base = owner if self.is_trained else owner.detach()
        return base.as_strided(self.tensor.shape, self.tensor.stride(), self.offset)


@dataclass(frozen=True, eq=False)
class Anatomy:
    """A module, with the part that each of its tensors plays.

    Attributes:
        leaves: Its parameters and then its buffers by name, less those that are `views`.
        views: The tensors that lie within a parameter.
        masks: Parameters whose gradients have hooks, each with the entries that those let through.
    """

    module: nn.Module
    leaves: dict[str, Tensor]
    views: list[View]
    masks: list[tuple[Tensor, Tensor]]

    @classmethod
    def of(cls, module: nn.Module) -> "Anatomy":
        """Reads a user's module, and changes nothing in it."""
        named, views = tensors.of_module(module), _views_in(module)
        hidden = {id(view.tensor) for view, _ in views}
        leaves = {name: tensor for name, tensor in named.items() if id(tensor) not in hidden}
        positions = {id(leaf): i for i, leaf in enumerate(leaves.values())}
        masks = [(leaf, _mask_of(name, leaf)) for name, leaf in module.named_parameters()]
        return cls(
            module=module,
            leaves=leaves,
            views=[view._replace(owner=positions[id(owner)]) for view, owner in views],
            masks=[(tensor, mask) for tensor, mask in masks if mask is not None],
        )

    @property
    def parameters_at(self) -> set[int]:
        """The positions of the leaves that are parameters. TorchScript's need not have the type."""
        parameters = set(map(id, self.module.parameters()))
        return {i for i, leaf in enumerate(self.leaves.values()) if id(leaf) in parameters}

    @property
    def loose(self) -> list[Tensor]:
        """The other tensors that it holds: plain attributes, and sparse buffers."""
        known = {*map(id, self.leaves.values()), *(id(view.tensor) for view in self.views)}
        return [tensor for tensor in _tensors_of(self.module) if id(tensor) not in known]

    def copy(
        self, values: Sequence[np.ndarray] | None = None, trained_at: Sequence[int] | None = None
    ) -> "Anatomy":
        """A copy with those values in its leaves, in their dtypes.

        With `trained_at`, it is one to differentiate in the leaves at those positions: a parameter
        that is a view then hands its gradient to its owner. Without, it is one for the user.
        """
        with torch.inference_mode(False), torch.enable_grad():
            twins = self._twins(values, trained_at)
            try:
                with torch.no_grad():
                    module = copy.deepcopy(self.module, memo=dict(twins))
            except (TypeError, RuntimeError) as error:
                error.add_note("ntkspec works on a copy.deepcopy of the module, which has failed.")
                raise
            found = tensors.of_module(module)
            for name, leaf in self.leaves.items():
                if found[name] is not (twin := twins[id(leaf)]):  # TorchScript copies by itself.
                    found[name].requires_grad_(False).data = twin.data
                    twins[id(leaf)] = found[name].requires_grad_(twin.requires_grad)
            masks = [(twins[id(tensor)], mask) for tensor, mask in self.masks]
            for twin, mask in masks:
                if twin.requires_grad:
                    twin.register_hook(functools.partial(_masked, mask))
        return Anatomy(
            module=module,
            leaves={name: twins[id(leaf)] for name, leaf in self.leaves.items()},
            views=[view._replace(tensor=twins[id(view.tensor)]) for view in self.views],
            masks=masks,
        )

    def _twins(
        self, values: Sequence[np.ndarray] | None, trained_at: Sequence[int] | None
    ) -> dict[int, Tensor]:
        """By the `id` of a tensor, what takes its place in a copy."""
        twins, leaves, casts = {}, list(self.leaves.values()), {}
        parameters = self.parameters_at
        for i, leaf in enumerate(leaves):
            value = leaf.detach() if values is None else tensors.from_numpy(values[i], leaf.device)
            twin = torch.empty_like(leaf, dtype=value.dtype, requires_grad=False).copy_(value)
            is_trained = leaf.requires_grad if trained_at is None else i in trained_at
            if i in parameters:
                twin, casts[leaf.dtype] = nn.Parameter(twin, is_trained), twin.dtype
                vars(twin).update(vars(leaf))
            twins[id(leaf)] = twin
        for view in self.views:
            twin = view.of(twins[id(leaves[view.owner])])
            if trained_at is None and isinstance(view.tensor, nn.Parameter):
                twin = nn.Parameter(twin.detach(), view.is_trained)
            twins[id(view.tensor)] = twin
        for tensor in self.loose:
            # One in a graph, such as the old `weight_norm` leaves behind, is taken out of it.
            dtype = casts.get(tensor.dtype, tensor.dtype)
            if not tensor.is_leaf or dtype != tensor.dtype:
                twin = tensor.detach().to(dtype, copy=True)
                twins[id(tensor)] = twin.requires_grad_(tensor.is_leaf and tensor.requires_grad)
        return twins


class WorkingCopy:
    """What runs in place of the user's module. Its tensors take other values in place.

    Attributes:
        anatomy: That of the copy.
        trained: The tensors that are differentiated in.
        device: That of its inputs.
    """

    def __init__(
        self, source: Anatomy, values: Sequence[np.ndarray], trained_at: Sequence[int]
    ) -> None:
        self.anatomy = source.copy(values, trained_at)
        self.leaves = list(self.anatomy.leaves.values())
        self.trained, self.device = [self.leaves[i] for i in trained_at], self.leaves[0].device
        self._held: list[Tensor | None] = [None] * len(self.leaves)
        positions = {id(leaf): i for i, leaf in enumerate(self.leaves)}
        self._buffers = [
            (layer, name, positions[id(buffer)])
            for layer in self.anatomy.module.modules()
            for name, buffer in layer.named_buffers(recurse=False, remove_duplicate=False)
            if id(buffer) in positions
        ]

    def forget_buffers(self) -> None:
        """Undoes what a pass may have written to them, or put in their places."""
        for layer, name, i in self._buffers:
            self._held[i] = None
            if getattr(layer, name) is not self.leaves[i]:
                setattr(layer, name, self.leaves[i])

    def written_to(self, values: Sequence[Tensor]) -> list[int]:
        """The positions of the buffers that no longer have those values."""

        def is_same(now: Tensor, before: Tensor) -> bool:
            return now.shape == before.shape and bool(((now == before) | before.isnan()).all())

        buffers = self._buffers
        return sorted({i for at, name, i in buffers if not is_same(getattr(at, name), values[i])})

    def holding(self, values: Sequence[Tensor]) -> nn.Module:
        """The module with those values. Graphs that it has made stay valid for their own values."""
        for i, (leaf, value) in enumerate(zip(self.leaves, values, strict=True)):
            if value is not self._held[i]:
                self._held[i] = None
                leaf.data.copy_(value)
                self._held[i] = value
        return self.anatomy.module


def _masked(mask: Tensor, gradient: Tensor | None) -> Tensor | None:
    return None if gradient is None else gradient * mask


def _mask_of(name: str, parameter: Tensor) -> Tensor | None:
    """What its hooks do to a gradient, if they do anything. They are called to find that out."""
    if not (parameter.requires_grad and parameter.is_floating_point()):
        return None
    with torch.inference_mode(False), torch.enable_grad():
        if _leaves_alone(parameter):
            return None
        probe = torch.linspace(PROBE_SIZE, 2 * PROBE_SIZE, parameter.numel())
        probe = probe.reshape(parameter.shape).to(parameter.device, parameter.dtype)
        (found,) = torch.autograd.grad(parameter, parameter, probe.clone())
        if torch.equal(found, probe):
            return None
        if not torch.equal(found, probe * (found != 0)):
            raise ValueError(
                f"a hook on {name} changes its gradient by more than a mask, so the module's steps "
                "are not those of its kernel: remove the hook, and leave scales to the optimiser"
            )
        return found != 0


def _leaves_alone(parameter: Tensor) -> bool:
    """Whether a gradient that is one number, repeated, comes back as the very same memory."""
    number = parameter.new_full((), PROBE_SIZE)
    try:
        (found,) = torch.autograd.grad(parameter, parameter, number.expand_as(parameter))
    except RuntimeError:  # A hook has tried to write to it.
        return False
    return (
        found.data_ptr() == number.data_ptr()
        and not any(found.stride())
        and bool(number == PROBE_SIZE)
    )


def _views_in(module: nn.Module) -> list[tuple[View, Tensor]]:
    """Each with the parameter that owns its memory. The views' positions are still to be set."""
    parameters = [leaf for leaf in module.parameters() if leaf.layout == torch.strided]
    parameters.sort(key=lambda leaf: (not leaf.requires_grad, -leaf.numel()))
    owners: dict[tuple[int, torch.dtype], list[Tensor]] = {}
    views = []
    for tensor in {id(each): each for each in (*parameters, *_tensors_of(module))}.values():
        if tensor.layout != torch.strided or not tensor.numel():
            continue
        neighbours = owners.setdefault((tensor.untyped_storage().data_ptr(), tensor.dtype), [])
        span = _span(tensor)
        for owner in neighbours:
            if span.start in (room := _span(owner)) and span[-1] in room:
                offset = span.start - room.start
                views.append((View(tensor, 0, offset, tensor.requires_grad), owner))
                break
        else:
            if isinstance(tensor, nn.Parameter) and len(span) == tensor.numel():
                neighbours.append(tensor)
    return views


def _span(tensor: Tensor) -> range:
    """The places in its storage from its first entry to its last."""
    axes = zip(tensor.shape, tensor.stride(), strict=True)
    first = tensor.storage_offset()
    return range(first, first + 1 + sum((size - 1) * stride for size, stride in axes))


def _tensors_of(module: nn.Module) -> Iterator[Tensor]:
    return _tensors_in([vars(layer) for layer in module.modules()])


def _tensors_in(value: object) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _tensors_in(item)
