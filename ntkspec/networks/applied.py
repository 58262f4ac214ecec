"""`Applied`: any function of a model's parameters and some points, as a model itself."""

from collections.abc import Callable, Iterator
from typing import Any

import jax

from ntkspec.backend.arrays import PyTree
from ntkspec.boundary.layout import Name
from ntkspec.networks import inputs
from ntkspec.networks.model import Model, Options

_OF_A_BATCH = "The function gets all its points at once: if it is written for one, use"


class Applied(Model):
    """`function(params, x)`, for one term of a loss. The `holder` knows the parameters' library."""

    def __init__(
        self, given: Any, name: str, *, holder: Model, function: Callable[..., Any], term: Name
    ) -> None:
        super().__init__(given, name)
        self._holder, self.function, self.term = holder, function, term

    @property
    def holder(self) -> Model:
        return self._holder

    @classmethod
    def adopt(cls, given: object) -> None:
        """Never: a term's model is made from the term."""

    def init(self, key: jax.Array, example: PyTree, options: Options) -> PyTree:
        return self.holder.init(key, example, options)

    def apply(self, variables: PyTree, x: PyTree) -> jax.Array:
        try:
            return self.function(self.holder.for_a_call(variables), x)
        except (TypeError, ValueError, IndexError) as error:
            kind = TypeError if isinstance(error, TypeError) else ValueError
            raise kind(f"{error}\n{_OF_A_BATCH} {self.holder.vmap}") from error

    def after_a_call(self, variables: PyTree, x: PyTree) -> PyTree:
        self.function(params := self.present(variables), x)
        return params

    def present(self, variables: PyTree) -> PyTree:
        return self.holder.present(variables)

    def variables_of(self, params: PyTree) -> PyTree:
        return self.holder.variables_of(params)

    def readings(self, x: object, points: int | None) -> Iterator[inputs.Reading]:
        return self.holder.readings(x, points)

    def for_optimizer(self, trained: PyTree) -> PyTree:
        return self.holder.for_optimizer(trained)
