"""Flax NNX."""

from collections.abc import Callable
from typing import Any, Self

import jax
from flax import nnx

from ntkspec.backend.arrays import PyTree
from ntkspec.models.model import Filter, Library, Model, Options, marks
from ntkspec.models.modes import Switches


class NNXModule(Model):
    """A module, which is copied and never changed. Its variables are its `nnx.State`."""

    has_parameters = True

    def __init__(self, given: Any) -> None:
        super().__init__(given, type(given).__name__)
        self.graph, self.state = nnx.split(given)
        self.has_switches = callable(given) and bool(Switches(given, inputs=1, module=given))

    def init(self, key: jax.Array, example: PyTree, options: Options) -> PyTree:
        return self.state

    def apply(self, params: nnx.Module, x: PyTree) -> jax.Array:
        return params(x)  # type: ignore[operator]

    def apply_in_mode(self, params: Any, x: PyTree, key: jax.Array) -> tuple[Any, PyTree]:
        switches = Switches(params, inputs=1, module=params)
        extras = switches.arguments(self.mode, key)
        if "rngs" in switches.unset and not _of_kind(nnx.RngKey, params):
            extras["rngs"] = nnx.Rngs(key)
        return params(x, **extras), params

    def variables_of(self, params: PyTree) -> PyTree:
        return nnx.state(params)

    def present(self, variables: PyTree) -> PyTree:
        # A layer that counts or caches must write to fresh variables, of the current trace.
        return nnx.merge(self.graph, jax.tree.map(lambda leaf: leaf, variables))

    def starting_at(self, params: PyTree) -> Self:
        other = super().starting_at(params)
        if isinstance(params, nnx.Module):
            other.graph, other.start = nnx.split(params)
        return other

    def for_optimizer(self, trained: PyTree) -> PyTree:
        return nnx.filter_state(trained, lambda path, value: bool(jax.tree.leaves(value)))


class NNX(Library):
    """Only an `nnx.Param` is trained."""

    def adopt(self, given: object) -> Model | None:
        return NNXModule(given) if isinstance(given, nnx.Module) else None

    def is_parameter(self, value: object, network: object, or_computed: bool) -> bool:
        return isinstance(value, nnx.Param)

    def in_inference_mode(self, params: PyTree) -> PyTree:
        def switched(node: PyTree) -> PyTree:
            if isinstance(node, nnx.Module):
                (node := nnx.clone(node)).eval()
            return node

        return jax.tree.map(switched, params, is_leaf=_is(nnx.Module))

    def select(self, trainable: Filter, variables: PyTree) -> list[bool] | None:
        parts = jax.tree.leaves_with_path(variables, is_leaf=_is(nnx.Variable))
        if not (_is_filter(trainable) and any(isinstance(part, nnx.Variable) for _, part in parts)):
            return None
        is_chosen, flags = nnx.filterlib.to_predicate(trainable), []
        for path, part in parts:
            keys = jax.tree_util.keystr(path, simple=True, separator="\0").split("\0")
            as_in_flax = tuple(int(key) if key.isdigit() else key for key in keys)
            flags += [bool(is_chosen(as_in_flax, part))] * len(jax.tree.leaves(part))
        return flags

    def untrained(self, variables: PyTree, trace: Callable[[], object]) -> list[bool]:
        def all_but_params(part: PyTree) -> list[bool] | bool:
            nodes = jax.tree.leaves(part, is_leaf=_is(nnx.Variable))
            if not any(map(_is(nnx.Variable), nodes)):  # A state of bare arrays has no kinds.
                return False
            return [not flag for flag in marks(part, _is(nnx.Variable), _is(nnx.Param))]

        return marks(variables, _is(nnx.Module, nnx.State, nnx.Variable), all_but_params)

    def has_state(self, variables: PyTree) -> bool:
        return not all(map(_is(nnx.Param), _of_kind(nnx.Variable, variables)))

    def parameters(self, variables: PyTree) -> list[bool]:
        """`SpectralNorm` scales its weights in place."""
        return marks(variables, _is(nnx.Variable), _is(nnx.Param))

    def as_it_trains(self, params: PyTree) -> PyTree:
        def switched(node: PyTree) -> PyTree:
            if not isinstance(node, nnx.Module):
                return node
            norms = [n for _, n in nnx.iter_graph(node) if isinstance(n, nnx.BatchNorm)]
            if all(n.use_running_average for n in norms) and any(map(_is_fresh, norms)):
                (node := nnx.clone(node)).train()
            return node

        if not _of_kind(nnx.Module, params):
            return params
        return jax.tree.map(switched, params, is_leaf=_is(nnx.Module))

    def redrawn(self, params: PyTree, number: jax.Array | int) -> None:
        for key in _of_kind(nnx.RngKey, params):
            keys = key[...]  # Layers under a scan have one each.
            key[...] = jax.vmap(jax.random.fold_in, (0, None))(keys.ravel(), number).reshape(
                keys.shape
            )


def _of_kind(kind: type, tree: PyTree) -> list[Any]:
    return list(filter(_is(kind), jax.tree.leaves(tree, is_leaf=_is(kind))))


def _is_fresh(norm: nnx.BatchNorm) -> bool:
    mean, variance = jax.device_get(jax.tree.leaves((norm.mean, norm.var)))
    return bool((mean == 0).all() and (variance == 1).all())


def _is_filter(trainable: object) -> bool:
    """Whether it is one of Flax's filters. A bare function takes our paths and leaves instead."""
    if isinstance(trainable, list | tuple):
        return any(map(_is_filter, trainable))
    is_flaxs = type(trainable).__module__ == nnx.filterlib.__name__
    return is_flaxs or trainable is ... or isinstance(trainable, type | str)


def _is(*kinds: type) -> Callable[[object], bool]:
    return lambda node: isinstance(node, kinds)


LIBRARY = NNX()
