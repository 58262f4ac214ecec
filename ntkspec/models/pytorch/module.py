"""PyTorch."""

import functools
import inspect
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Self

import jax
import numpy as np
import torch
from torch import nn

from ntkspec.backend.arrays import PyTree
from ntkspec.models import inputs
from ntkspec.models.model import ForeignAdam, Library, Model, Options
from ntkspec.models.pytorch import adam, tensors
from ntkspec.models.pytorch.bridge import InJax
from ntkspec.models.pytorch.copies import Anatomy, WorkingCopy


class ModuleState:
    """A user's module as it was when it was first needed. The terms of a loss share one."""

    def __init__(self, given: nn.Module) -> None:
        self._given = given
        self._working: dict[tuple[object, ...], WorkingCopy] = {}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_working": {}}

    @functools.cached_property
    def anatomy(self) -> Anatomy:
        """That of a copy, which never runs."""
        return Anatomy.of(self._given).copy()

    @property
    def variables(self) -> dict[str, np.ndarray]:
        """Its parameters and then its buffers."""
        leaves = self.anatomy.leaves.items()
        return OrderedDict((name, tensors.to_numpy(leaf)) for name, leaf in leaves)

    def working_copy(self, values: Sequence[np.ndarray], trained_at: Sequence[int]) -> WorkingCopy:
        """The one that has the dtypes of those values, and is trained at those positions."""
        key = *(value.dtype for value in values), *trained_at
        if key not in self._working:
            self._working[key] = WorkingCopy(self.anatomy, values, trained_at)
        return self._working[key]


class TorchModule(Model):
    """A module, which is only ever read."""

    framework, vmap, has_parameters = "pytorch", "torch.vmap", True

    def __init__(self, given: nn.Module) -> None:
        super().__init__(given, type(_unwrapped(given)).__name__)
        self.snapshot = ModuleState(given)

    def init(self, key: jax.Array, example: PyTree, options: Options) -> PyTree:
        return self.snapshot.variables

    def apply(self, params: nn.Module, x: PyTree) -> Any:
        if isinstance(x, Mapping) and _takes(params, **x):
            return params(**x)
        if isinstance(x, tuple | list) and _takes(params, *x):
            return params(*x)
        return params(x)

    def present(self, variables: PyTree) -> nn.Module:
        return self.snapshot.anatomy.copy(list(variables.values())).module

    def starting_at(self, params: PyTree) -> Self:
        if not isinstance(params, nn.Module):
            raise TypeError(f"params is a {type(params).__name__}: pass the module itself")
        snapshot = ModuleState(params)
        other = super().starting_at(snapshot.variables)
        other.snapshot = snapshot
        return other

    def readings(self, x: object, points: int | None) -> Iterator[inputs.Reading]:
        """As they are first, since attention would add a mask that had become floats."""
        return iter(sorted(inputs.readings(x, points), key=lambda reading: not reading.as_given))


class PyTorch(Library):
    """Its modules, its Adam and its tensors."""

    def adopt(self, given: object) -> Model | None:
        if isinstance(given, nn.Module):
            return TorchModule(given)
        if any(isinstance(leaf, nn.Module) for leaf in jax.tree.leaves(given)):
            raise TypeError(
                "pass one torch.nn.Module: several, and any parameters of your own, can be its "
                "attributes"
            )
        return None

    def is_parameter(self, value: object, network: object, or_computed: bool) -> bool:
        if not isinstance(network, nn.Module):
            return False
        given = [leaf for leaf in jax.tree.leaves(value) if getattr(leaf, "requires_grad", False)]
        if or_computed:
            given += (tensors.leaf_of(node) for node in tensors.nodes_behind(given))
        trained = {id(leaf) for leaf in network.parameters() if leaf.requires_grad}
        return not trained.isdisjoint(map(id, given))

    def in_inference_mode(self, params: PyTree) -> PyTree:
        return (
            ModuleState(params).anatomy.module.eval() if isinstance(params, nn.Module) else params
        )

    def read_adam(self, state: object, params: object) -> ForeignAdam | None:
        if isinstance(state, torch.optim.Optimizer) or isinstance(params, nn.Module):
            return adam.read(state, params)
        return None

    def call_jax(self, function: Callable[..., jax.Array], constants: PyTree, *arrays: Any) -> Any:
        is_tensor = isinstance(arrays[0], torch.Tensor)
        return InJax.apply(function, constants, *arrays) if is_tensor else None


def _unwrapped(module: nn.Module) -> nn.Module:
    """The module within those that compile it or spread it over devices."""
    if isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return _unwrapped(module.module)
    inner = getattr(module, "_orig_mod", None)
    return module if inner is None else _unwrapped(inner)


def _takes(module: nn.Module, /, *args: object, **kwargs: object) -> bool:
    """Whether `forward` has a parameter for each of those."""
    try:
        inspect.signature(_unwrapped(module).forward).bind(*args, **kwargs)
    except TypeError:
        return False
    except ValueError:  # TorchScript shows no signature.
        return True
    return True


LIBRARY = PyTorch()
