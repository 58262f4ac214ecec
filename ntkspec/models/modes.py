"""Training mode in JAX: the flags and keys that a model takes, and the state that it gives."""

import enum
import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from ntkspec.backend.arrays import PyTree

# The names that a flag for the mode goes by, each with its value in training.
FLAGS = {
    **dict.fromkeys(("train", "training", "is_training"), True),
    **dict.fromkeys(("deterministic", "inference", "use_running_average"), False),
}
KEYS = ("key", "rng", "rng_key", "prng_key", "dropout_key", "dropout_rng")


class Mode(enum.Enum):
    """How a model is called. Only in the last two does it get flags and a key, and give state."""

    AS_WRITTEN = enum.auto()
    TRAINING = enum.auto()
    INFERENCE = enum.auto()


class Switches:
    """The parameters by which a function is told its mode.

    Attributes:
        flags: Those of `FLAGS` that its user has left open.
        keys: Those that take a key, and have none.
        unset: All that it has beyond its inputs, and whose default is None or False.
    """

    def __init__(self, function: Callable[..., Any], inputs: int, module: object = None) -> None:
        """Its first `inputs` parameters are none. An attribute of its `module` settles a flag."""
        self._bound = function.keywords if isinstance(function, functools.partial) else {}
        try:
            parameters = list(inspect.signature(function).parameters.values())[inputs:]
        except ValueError:  # Compiled code may show no signature.
            parameters = []
        named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
        free = [p for p in named if p.name not in self._bound]
        self.flags = [
            p.name
            for p in free
            if p.name in FLAGS and not isinstance(getattr(module, p.name, None), bool)
        ]
        self._required = {p.name for p in free if p.default is p.empty}
        self.unset = self._required | {
            p.name for p in free if p.default is None or p.default is False
        }
        self.keys = [name for name in KEYS if name in self.unset]

    def __bool__(self) -> bool:
        return bool(self.flags or self.keys)

    def flags_for(self, mode: Mode) -> dict[str, bool]:
        """In inference mode, those of a `functools.partial` are switched too."""
        if mode is Mode.INFERENCE:
            return {name: not FLAGS[name] for name in {*self.flags, *self._bound} & FLAGS.keys()}
        return {name: FLAGS[name] for name in self.flags}

    def arguments(self, mode: Mode, key: jax.Array) -> dict[str, Any]:
        """The flags and keys. A function with no flag is in inference mode if it gets no key."""
        flags = self.flags_for(mode)
        gets_key = mode is Mode.TRAINING or flags
        return flags | {name: key for name in self.keys if gets_key or name in self._required}


def with_state(variables: PyTree, state: PyTree) -> PyTree | None:
    """The variables after a call that gave that state; None if it is no state of theirs.

    It may be all of them, some entries of their dict, or the one part that has its form.
    """

    def form(tree: PyTree) -> tuple[object, ...]:
        leaves, structure = jax.tree.flatten(tree)
        return structure, *map(np.shape, leaves)

    if (
        isinstance(variables, Mapping)
        and isinstance(state, Mapping)
        and set(state) <= set(variables)
    ):
        return {**variables, **state}
    if form(state) == form(variables):
        return state
    parts, structure = jax.tree.flatten(variables, is_leaf=lambda node: node is not variables)
    fitting = [i for i, part in enumerate(parts) if form(part) == form(state)]
    if len(fitting) != 1:
        return None
    return jax.tree.unflatten(structure, [*parts[: fitting[0]], state, *parts[fitting[0] + 1 :]])
