"""PyTorch: its modules, its Adam, and a function of JAX's as an operation in its graph."""

import functools
import inspect
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Self

import jax
import numpy as np
import optax
import torch
from torch import Tensor, nn

from ntkspec.backend.arrays import PyTree
from ntkspec.backend.precision import working_in
from ntkspec.boundary import arguments
from ntkspec.models import inputs
from ntkspec.models.model import ForeignAdam, Library, Model, Options
from ntkspec.models.pytorch import tensors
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
            return read(state, params)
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


def read(optimizer: object, module: object) -> ForeignAdam:
    """Groups may differ in their rates. A parameter that is in none has the rate 0."""
    if not (isinstance(optimizer, torch.optim.Adam) and isinstance(module, nn.Module)):
        raise TypeError(
            f"adam_state is a {type(optimizer).__name__}, and the network a "
            f"{type(module).__name__}: a PyTorch module goes with its torch.optim.Adam or AdamW"
        )
    groups = optimizer.param_groups
    settings = {(*map(float, group["betas"]), float(group["eps"])) for group in groups}
    if len(settings) > 1:
        raise ValueError("the optimiser's groups differ in betas or eps, and must share them")
    ((b1, b2, eps),) = settings
    rates = {id(leaf): float(group["lr"]) for group in groups for leaf in group["params"]}
    trained = [leaf for leaf in Anatomy.of(module).leaves.values() if leaf.requires_grad]
    if not any(id(leaf) in rates for leaf in trained):
        raise ValueError("the optimiser holds none of this module's parameters")
    if any(leaf.is_complex() for leaf in trained):
        raise ValueError("PyTorch's Adam cannot be read for complex parameters: leave it out")

    states = [optimizer.state.get(leaf, {}) for leaf in trained]
    counts = [float(state.get("step", 0)) for state in states]
    first, second = [], []
    for leaf, state, count in zip(trained, states, counts, strict=True):
        if not count:  # It has had no gradient, and so has not moved.
            first.append(np.zeros(leaf.shape))
            second.append(np.zeros(leaf.shape))
            continue
        squares = tensors.to_numpy(state.get("max_exp_avg_sq", state["exp_avg_sq"]))
        first.append(tensors.to_numpy(state["exp_avg"]))
        # One that joined later has its own correction for the start at zero.
        second.append(squares * ((1 - b2 ** max(counts)) / (1 - b2**count)))
    by_leaf = [
        rates[id(leaf)] if count else 0.0 for leaf, count in zip(trained, counts, strict=True)
    ]
    return ForeignAdam(
        hyperparams={"b1": b1, "b2": b2, "eps": eps, "learning_rate": max(by_leaf)},
        inner_state=optax.ScaleByAdamState(count=max(counts), mu=first, nu=second),
        shares=[rate / max(by_leaf) if max(by_leaf) else 1.0 for rate in by_leaf],
    )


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
