"""PyTorch. JAX cannot trace it, so its networks are those of `networks/pytorch`."""

import functools
import inspect
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, NoReturn

import jax

from ntkspec.backend.arrays import PyTree
from ntkspec.networks import inputs
from ntkspec.networks.model import ForeignAdam, Framework, Model, Options

if TYPE_CHECKING:
    from ntkspec.networks.pytorch.working_copy import WorkingCopy


class TorchModule(Model):
    """A module, which is only ever read. Its variables are its parameters and then its buffers."""

    package = "torch"
    vmap = "torch.vmap"

    def __init__(self, given: Any) -> None:
        super().__init__(given, type(_uncompiled(given)).__name__)

    @classmethod
    def adopt(cls, given: object) -> Model | None:
        import torch

        if isinstance(given, torch.nn.Module):
            return cls(given)
        if any(isinstance(leaf, torch.nn.Module) for leaf in jax.tree.leaves(given)):
            raise TypeError(
                "pass one torch.nn.Module: several, and any parameters of your own, can be its "
                "attributes"
            )
        return None

    @functools.cached_property
    def copy(self) -> "WorkingCopy":
        """What runs in its place."""
        from ntkspec.networks.pytorch.working_copy import WorkingCopy

        return WorkingCopy(self.given)

    def framework(self) -> Framework:
        from ntkspec.networks.pytorch.building import FRAMEWORK

        return FRAMEWORK

    def require_jax(self) -> NoReturn:
        raise TypeError(
            "JAX cannot trace a PyTorch module, and train, sweep and measure_decay are optax's "
            "loops. Train it in your own loop, where curvature, balance, equalize and "
            "KernelMonitor serve it, or with gauss_newton"
        )

    def init(self, key: jax.Array, example: PyTree, options: Options) -> PyTree:
        return self.variables_of(self.given)

    def apply(self, variables: PyTree, x: PyTree) -> Any:
        module = self.for_a_call(variables)
        if isinstance(x, Mapping) and _takes(module, **x):
            return module(**x)
        if isinstance(x, tuple | list) and _takes(module, *x):
            return module(*x)
        return module(x)

    def for_a_call(self, variables: PyTree) -> PyTree:
        return self.copy.holding(list(variables.values()))

    def present(self, variables: PyTree) -> PyTree:
        return self.copy.another(list(variables.values()))

    def variables_of(self, params: PyTree) -> PyTree:
        from ntkspec.networks.pytorch import tensors

        if self.adopt(params) is None:
            raise TypeError(f"params is a {type(params).__name__}: pass the module itself")
        own = tensors.of_module(params).items()
        return OrderedDict((name, tensors.to_numpy(tensor).copy()) for name, tensor in own)

    def as_holder(self) -> Model:
        return self

    def readings(self, x: object, points: int | None) -> Iterator[inputs.Reading]:
        """As they are first, since attention would add a mask that had become floats."""
        return iter(sorted(inputs.readings(x, points), key=lambda reading: not reading.as_given))

    @staticmethod
    def read_adam(state: object, params: object) -> ForeignAdam | None:
        import torch

        if not (isinstance(state, torch.optim.Optimizer) or isinstance(params, torch.nn.Module)):
            return None
        from ntkspec.networks.pytorch import adam

        return adam.read(state, params)

    @staticmethod
    def call_jax(function: Callable[..., jax.Array], constants: PyTree, *arrays: Any) -> Any:
        import torch

        if not isinstance(arrays[0], torch.Tensor):
            return None
        from ntkspec.networks.pytorch.bridge import InJax

        return InJax.apply(function, constants, *arrays)


def _uncompiled(module: Any) -> Any:
    return getattr(module, "_orig_mod", module)


def _takes(module: Any, /, *args: object, **kwargs: object) -> bool:
    """Whether `forward` has a parameter for each of those."""
    try:
        inspect.signature(_uncompiled(module).forward).bind(*args, **kwargs)
    except TypeError:
        return False
    except ValueError:  # TorchScript shows no signature.
        return True
    return True


MODEL = TorchModule
