"""`(init, apply)` in plain JAX, and the triples of stax."""

import inspect
import itertools
from typing import Any

import jax

from ntkspec.backend.arrays import PyTree
from ntkspec.kernels.kernel import Kernel
from ntkspec.models.model import Library, Model, Options
from ntkspec.models.modes import Switches, with_state


class Pair(Model):
    """`apply(params, x)`, with the parameters or a function that makes them.

    In training, `apply` may also take a flag and a key, and give new state beside its outputs.
    """

    def __init__(self, given: Any) -> None:
        super().__init__(given)
        self.has_switches = callable(given[1]) and bool(Switches(given[1], inputs=2))

    def init(self, key: jax.Array, example: PyTree, options: Options) -> PyTree:
        """Calls `init` in the convention of stax, of Flax, or with the key alone."""
        init = self.given[0]
        if not (callable(init) and jax.tree_util.all_leaves([init])):
            return init
        second = next(itertools.islice(inspect.signature(init).parameters.values(), 1, None), None)
        if second is None or second.kind == second.VAR_KEYWORD:
            return init(key)
        if "shape" in second.name:
            return init(key, jax.tree.map(lambda a: (-1, *a.shape[1:]), example))[1]
        return init(key, example) if second.default is second.empty else init(key)

    def apply(self, params: PyTree, x: PyTree) -> jax.Array:
        return self.given[1](params, x)

    def apply_in_mode(self, params: PyTree, x: PyTree, key: jax.Array) -> tuple[Any, PyTree]:
        switches = Switches(self.given[1], inputs=2)
        extras = switches.arguments(self.mode, key)
        if {"rngs", "mutable"} <= switches.unset:  # It is the `apply` of a Linen module.
            extras["mutable"] = [name for name in params if name != "params"]
        if "rngs" in switches.unset:
            extras["rngs"] = {"params": key, "dropout": key}
        result = self.given[1](params, x, **extras)
        if not (isinstance(result, tuple) and len(result) == 2):
            return result, params
        if (after := with_state(params, result[1])) is None:
            raise TypeError(
                "the output is a tuple, and must be one array: pass a function that picks it out. "
                "A second result can be new state, if it has the form of a part of the parameters"
            )
        return result[0], after

    def kernel(self, input_dim: int) -> Kernel | None:
        is_stax = len(self.given) == 3 and input_dim > 1
        return Kernel.from_stax(self.given[2], input_dim) if is_stax else None


class PlainJax(Library):
    """Pairs of functions, and stax."""

    def adopt(self, given: object) -> Model | None:
        is_pair = isinstance(given, tuple | list) and len(given) in (2, 3) and callable(given[1])
        return Pair(given) if is_pair else None


LIBRARY = PlainJax()
