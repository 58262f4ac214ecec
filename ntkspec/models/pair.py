"""`(init, apply)` in plain JAX, and the triples of stax."""

import inspect
import itertools

import jax

from ntkspec.backend.arrays import PyTree
from ntkspec.kernels.kernel import Kernel
from ntkspec.models.model import Library, Model, Options


class Pair(Model):
    """`apply(params, x)`, with the parameters or a function that makes them."""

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

    def kernel(self, input_dim: int) -> Kernel | None:
        is_stax = len(self.given) == 3 and input_dim > 1
        return Kernel.from_stax(self.given[2], input_dim) if is_stax else None


class PlainJax(Library):
    """Pairs of functions, and stax."""

    def adopt(self, given: object) -> Model | None:
        is_pair = isinstance(given, tuple | list) and len(given) in (2, 3) and callable(given[1])
        return Pair(given) if is_pair else None

    def explain(self, error: Exception) -> str | None:
        is_dropout = "Dropout layer requires apply_fun" in str(error)
        return "give stax's Dropout the rate 1, or call apply with an rng" if is_dropout else None


LIBRARY = PlainJax()
