"""Flax NNX."""

import functools
from collections.abc import Callable
from typing import Any

import jax

from ntkspec.backend.arrays import PyTree
from ntkspec.networks.model import Model, Moves, Options
from ntkspec.networks.trainable import Filter, marks


class NNX(Model):
    """A module, which is copied and never changed. Its variables are its `nnx.State`."""

    package = "flax.nnx"

    def __init__(self, given: Any) -> None:
        from flax import nnx

        super().__init__(given, type(given).__name__)
        self.graph, self.state = nnx.split(given)

    @classmethod
    def adopt(cls, given: object) -> Model | None:
        from flax import nnx

        return cls(given) if isinstance(given, nnx.Module) else None

    def init(self, key: jax.Array, example: PyTree, options: Options) -> PyTree:
        return self.state

    def apply(self, variables: PyTree, x: PyTree) -> jax.Array:
        return self.present(variables)(x)

    def after_a_call(self, variables: PyTree, x: PyTree) -> PyTree:
        (module := self.present(variables))(x)
        return module

    def present(self, variables: PyTree) -> PyTree:
        from flax import nnx

        # A layer that counts or caches must write to fresh variables, of the current trace.
        return nnx.merge(self.graph, jax.tree.map(lambda leaf: leaf, variables))

    def variables_of(self, params: PyTree) -> PyTree:
        from flax import nnx

        return nnx.state(params) if isinstance(params, nnx.Module) else params

    def as_holder(self) -> Model:
        return self

    def for_optimizer(self, trained: PyTree) -> PyTree:
        from flax import nnx

        return nnx.filter_state(trained, lambda path, value: bool(jax.tree.leaves(value)))

    @staticmethod
    def select(trainable: Filter, variables: PyTree) -> list[bool] | None:
        from flax import nnx

        parts = jax.tree.leaves_with_path(variables, is_leaf=_is(nnx.Variable))
        if not (_is_filter(trainable) and any(isinstance(part, nnx.Variable) for _, part in parts)):
            return None
        is_chosen, flags = nnx.filterlib.to_predicate(trainable), []
        for path, part in parts:
            keys = jax.tree_util.keystr(path, simple=True, separator="\0").split("\0")
            as_in_flax = tuple(int(key) if key.isdigit() else key for key in keys)
            flags += [bool(is_chosen(as_in_flax, part))] * len(jax.tree.leaves(part))
        return flags

    @staticmethod
    def untrained(variables: PyTree, trace: Callable[[], object]) -> list[bool]:
        from flax import nnx

        def all_but_params(part: PyTree) -> list[bool] | bool:
            nodes = jax.tree.leaves(part, is_leaf=_is(nnx.Variable))
            if not any(map(_is(nnx.Variable), nodes)):  # A state of bare arrays has no kinds.
                return False
            return [not flag for flag in marks(part, _is(nnx.Variable), _is(nnx.Param))]

        return marks(variables, _is(nnx.Module, nnx.State, nnx.Variable), all_but_params)

    @staticmethod
    def objection(params: PyTree, draws: bool, moves: Moves) -> str | None:
        from flax import nnx

        def of_kind(kind: type, tree: PyTree) -> list[object]:
            return list(filter(_is(kind), jax.tree.leaves(tree, is_leaf=_is(nnx.Variable))))

        if draws and of_kind(nnx.RngState, params):
            return "call model.eval() first, or every step would drop the same units"
        if of_kind(nnx.BatchStat, params) and moves(functools.partial(of_kind, nnx.BatchStat)):
            return (
                "call model.eval() first, since running averages and vectors would not be updated"
            )
        return None


def _is_filter(trainable: object) -> bool:
    """Whether it is one of Flax's filters. A bare function takes our paths and leaves instead."""
    from flax import nnx

    if isinstance(trainable, list | tuple):
        return any(map(_is_filter, trainable))
    is_flaxs = type(trainable).__module__ == nnx.filterlib.__name__
    return is_flaxs or trainable is ... or isinstance(trainable, type | str)


def _is(*kinds: type) -> Callable[[object], bool]:
    return lambda node: isinstance(node, kinds)


MODEL = NNX
