"""Flax Linen."""

from collections.abc import Callable
from typing import Any

import jax
from flax import linen

from ntkspec.backend.arrays import PyTree
from ntkspec.models.model import Library, Model, Options, paths
from ntkspec.models.modes import FLAGS, Mode, Switches


class LinenModule(Model):
    """A module. One that is bound to variables starts from them."""

    def __init__(self, given: Any) -> None:
        super().__init__(given, type(given).__name__)
        self.bound: PyTree
        self.module, self.bound = given.unbind() if given.scope else (given, None)
        self.has_switches = bool(self._switches)

    @property
    def _switches(self) -> Switches:
        return Switches(self.module.__call__, inputs=1, module=self.module)

    def init(self, key: jax.Array, example: PyTree, options: Options) -> PyTree:
        if self.bound is not None:
            return self.bound
        extras = (
            {} if self.mode is Mode.AS_WRITTEN else self._switches.arguments(Mode.INFERENCE, key)
        )
        return self.module.init(key, example, **extras)

    def apply(self, params: PyTree, x: PyTree) -> jax.Array:
        return self.module.apply(params, x)

    def apply_in_mode(self, params: PyTree, x: PyTree, key: jax.Array) -> tuple[Any, PyTree]:
        module, extras = self.module, self._switches.arguments(self.mode, key)
        if self.mode is Mode.INFERENCE:
            settings = [name for name in FLAGS if isinstance(getattr(module, name, None), bool)]
            module = module.clone(**{name: not FLAGS[name] for name in settings})
        # A stream of random numbers with any other name falls back on that of "params".
        streams = {"params": key, "dropout": key}
        state = [name for name in params if name != "params"]
        outputs, written = module.apply(params, x, rngs=streams, mutable=state, **extras)
        return outputs, {**params, **written}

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


LIBRARY = Linen()
