"""Flax NNX."""

from collections.abc import Callable
from typing import Any

import jax

from ntkspec.backend.arrays import PyTree
from ntkspec.networks.model import Model, Options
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

    def present(self, variables: PyTree) -> PyTree:
        from flax import nnx

        # A layer that counts or caches must write to fresh variables, of the current trace.
        return nnx.merge(self.graph, jax.tree.map(lambda leaf: leaf, variables))

    def as_holder(self) -> Model:
        return self

    def for_optimizer(self, trained: PyTree) -> PyTree:
        from flax import nnx

        return nnx.filter_state(trained, lambda path, value: bool(jax.tree.leaves(value)))

    def select(self, trainable: Filter, variables: PyTree) -> list[bool]:
        from flax import nnx

        if not isinstance(trainable, type):
            return super().select(trainable, variables)
        return marks(variables, _is(nnx.Variable), _is(trainable))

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
    def objection(params: PyTree, draws: bool, is_pointwise: Callable[[], bool]) -> str | None:
        from flax import nnx

        parts = jax.tree.leaves(params, is_leaf=_is(nnx.Variable))
        if draws and any(map(_is(nnx.RngState), parts)):
            return "call model.eval() first, or every step would drop the same units"
        if any(map(_is(nnx.BatchStat), parts)) and not is_pointwise():
            return "call model.eval() first, since the running averages would not be updated"
        return None


def _is(*kinds: type) -> Callable[[object], bool]:
    return lambda node: isinstance(node, kinds)


MODEL = NNX
