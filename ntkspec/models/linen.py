"""Flax Linen."""

import re
from collections.abc import Callable
from typing import Any

import jax
from flax import errors, linen

from ntkspec.backend.arrays import PyTree
from ntkspec.models.model import Library, Model, Options, paths

_MISSING_FLAG = re.compile(r"required .*argument.*'(train|training|is_training|deterministic)'")


class LinenModule(Model):
    """A module. One that is bound to variables starts from them."""

    def __init__(self, given: Any) -> None:
        super().__init__(given, type(given).__name__)
        self.bound: PyTree
        self.module, self.bound = given.unbind() if given.scope else (given, None)

    def init(self, key: jax.Array, example: PyTree, options: Options) -> PyTree:
        return self.module.init(key, example) if self.bound is None else self.bound

    def apply(self, params: PyTree, x: PyTree) -> jax.Array:
        return self.module.apply(params, x)

    def for_optimizer(self, trained: PyTree) -> PyTree:
        params = trained.get("params")
        holds_all = len(jax.tree.leaves(params)) == len(jax.tree.leaves(trained))
        return params if holds_all else trained


class Linen(Library):
    """Only the collection "params" is trained."""

    def adopt(self, given: object) -> Model | None:
        return LinenModule(given) if isinstance(given, linen.Module) else None

    def untrained(self, variables: PyTree, trace: Callable[[], object]) -> list[bool]:
        """Nothing marks a dict as Linen's, so this watches which collections its modules get."""
        names = paths(variables)
        if all(name.startswith("params/") and "/params/" not in name for name in names):
            return [False] * len(names)
        state: dict[str, list[object]] = {}

        def watch(method: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
            scope = context.module.scope
            if scope is not None and scope.parent is None and not context.module.is_initializing():
                for name in context.module.variables.keys() - {"params"}:
                    state.setdefault(name, []).extend(
                        jax.tree.leaves(context.module.variables[name])
                    )
            return method(*args, **kwargs)

        with linen.intercept_methods(watch):
            trace()
        # A leaf is known by itself or, if it was cast on its way, by its collection's name.
        seen = {id(leaf) for leaves in state.values() for leaf in leaves}
        flags = []
        for path, leaf in jax.tree.leaves_with_path(variables):
            keys = [getattr(step, "key", None) for step in path]
            collection = next((key for key in keys if key == "params" or key in state), None)
            flags.append(id(leaf) in seen or collection in state)
        return flags

    def explain(self, error: Exception) -> str | None:
        in_training = isinstance(error, errors.InvalidRngError | errors.ModifyScopeVariableError)
        if not (in_training or _MISSING_FLAG.search(str(error))):
            return None
        return (
            "give Dropout deterministic=True, BatchNorm use_running_average=True and SpectralNorm "
            "update_stats=False; or, if a flag sets them, pass "
            "(partial(model.init, train=False), partial(model.apply, train=False))"
        )


LIBRARY = Linen()
