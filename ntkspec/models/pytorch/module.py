"""PyTorch: its modules, its generators, and a function of JAX's as an operation in its graph."""

import functools
import inspect
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Self

import jax
import numpy as np
import torch
from torch import Tensor, nn

from ntkspec.backend.arrays import PyTree
from ntkspec.backend.precision import working_in
from ntkspec.boundary import arguments
from ntkspec.boundary.randomness import Source
from ntkspec.models import inputs
from ntkspec.models.criterion import Criterion
from ntkspec.models.model import Library, Model, Options
from ntkspec.models.optimizer import OptimizerCopy
from ntkspec.models.pytorch import tensors
from ntkspec.models.pytorch.copies import Anatomy, WorkingCopy
from ntkspec.models.pytorch.criterion import TorchCriterion
from ntkspec.models.pytorch.optimizer import TorchOptimizerCopy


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
    """A module, which only `updated` writes to."""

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

    def updated(self, params: nn.Module, variables: PyTree) -> nn.Module:
        """In place."""
        with torch.no_grad():
            for name, parameter in params.named_parameters():
                if name in variables:  # Any other lies within one of them.
                    parameter.copy_(tensors.from_numpy(variables[name], parameter.device))
        return params

    def own_arrays(self, state: PyTree) -> PyTree:
        """`torch.load` is told that their class is safe to make."""
        torch.serialization.add_safe_globals([type(state)])
        return jax.tree.map(torch.tensor, state)

    def loop_dtype(self) -> None:
        return None

    def starting_at(self, params: PyTree) -> Self:
        if not isinstance(params, nn.Module):
            raise TypeError(f"params is a {type(params).__name__}: pass the module itself")
        snapshot = ModuleState(params)
        other = super().starting_at(snapshot.variables)
        other.snapshot = snapshot
        return other

    def criteria(
        self,
        function: Callable[[Any, Any], Any],
        shape: tuple[int, ...],
        is_complex: bool,
        dtype: np.dtype,
    ) -> list[Criterion]:
        """A function that closes over tensors may refuse float64."""
        device = next(iter(self.snapshot.anatomy.leaves.values())).device
        return [
            TorchCriterion.of(
                function, shape=shape, is_complex=is_complex, dtype=each, device=device
            )
            for each in dict.fromkeys([torch.float64, getattr(torch, dtype.name)])
        ]

    def readings(self, x: object, points: int | None) -> Iterator[inputs.InputReading]:
        """As they are first, since attention would add a mask that had become floats."""
        return iter(sorted(inputs.readings(x, points), key=lambda reading: not reading.as_given))


class PyTorch(Library):
    """Its modules, optimisers and tensors."""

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

    def as_it_trains(self, params: PyTree) -> PyTree:
        if not isinstance(params, nn.Module) or params.training:
            return params
        norms = [a for a in params.modules() if getattr(a, "running_var", None) is not None]
        is_fresh = any(not a.running_mean.any() and (a.running_var == 1).all() for a in norms)
        return ModuleState(params).anatomy.module.train() if is_fresh else params

    def sources(self, holder: object) -> list[Source]:
        parts = holder.modules() if isinstance(holder, nn.Module) else _parts_of_loader(holder)
        held = (value for part in parts for value in getattr(part, "__dict__", {}).values())
        generators = {id(each): each for each in held if isinstance(each, torch.Generator)}
        tensors_held = holder.parameters() if isinstance(holder, nn.Module) else ()
        accelerators = {tensor.device for tensor in tensors_held} - {torch.device("cpu")}
        own = (torch.default_generator, *generators.values())
        return [*map(_source_of, own), *map(_source_on, accelerators)]

    def copy_optimizer(
        self, optimizer: object, params: object, trained_at: list[int]
    ) -> OptimizerCopy | None:
        if isinstance(optimizer, torch.optim.Optimizer) or isinstance(params, nn.Module):
            return TorchOptimizerCopy(optimizer, params, trained_at)
        return None

    def call_jax(self, function: Callable[..., jax.Array], constants: PyTree, *arrays: Any) -> Any:
        is_tensor = isinstance(arrays[0], torch.Tensor)
        return InJax.apply(function, constants, *arrays) if is_tensor else None


def _parts_of_loader(loader: object) -> list[object]:
    batches = getattr(loader, "batch_sampler", None)
    return [loader, getattr(loader, "sampler", None), batches, getattr(batches, "sampler", None)]


def _source_of(generator: torch.Generator) -> Source:
    return Source(
        state=lambda: bytearray(generator.get_state().numpy()),
        restore=lambda state: generator.set_state(torch.frombuffer(state, dtype=torch.uint8)),
        seed=generator.manual_seed,
    )


def _source_on(device: torch.device) -> Source:
    """An accelerator's own generator."""
    kind = torch.get_device_module(device)

    def restore(state: bytearray) -> None:
        kind.set_rng_state(torch.frombuffer(state, dtype=torch.uint8), device)

    return Source(
        state=lambda: bytearray(kind.get_rng_state(device).numpy()),
        restore=restore,
        seed=lambda seed: restore(_source_of(torch.Generator(device).manual_seed(seed)).state()),
    )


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
