"""Which of a model's leaves are trained."""

import inspect
from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from ntkspec.backend.arrays import PyTree

# A function of (path, leaf) or of a leaf; or a prefix of the variables, of such and of booleans.
Filter: TypeAlias = Callable[..., bool] | PyTree


def is_array(leaf: object) -> bool:
    """Whether a leaf is one of NumPy's or JAX's arrays."""
    return isinstance(leaf, jax.Array | np.ndarray | np.generic)


def is_inexact(leaf: Any) -> bool:
    """Whether a leaf is an array of floats or of complex numbers."""
    return is_array(leaf) and jnp.issubdtype(leaf.dtype, jnp.inexact)


def paths(variables: PyTree) -> list[str]:
    """Each leaf's place, such as "params/Dense_0/kernel"."""
    return [
        jax.tree_util.keystr(path, simple=True, separator="/")
        for path, _ in jax.tree.leaves_with_path(variables)
    ]


def marks(
    variables: PyTree, is_part: Callable[[Any], bool], rule: Callable[[Any], list[bool] | bool]
) -> list[bool]:
    """A flag per leaf: what `rule` says of the part that holds it, and False outside all parts."""
    flags: list[bool] = []
    for node in jax.tree.leaves(variables, is_leaf=is_part):
        verdict = is_part(node) and rule(node)
        flags += [verdict] * len(jax.tree.leaves(node)) if isinstance(verdict, bool) else verdict
    return flags


def selected(trainable: Filter, variables: PyTree) -> list[bool]:
    """Which leaves a filter names."""
    try:
        rules = jax.tree.leaves(jax.tree.broadcast(trainable, variables))
    except ValueError as error:
        raise ValueError(f"trainable is no prefix of the network's variables: {error}") from None
    leaves = zip(rules, paths(variables), jax.tree.leaves(variables), strict=True)
    return [_answer(rule, path, leaf) for rule, path, leaf in leaves]


def _answer(rule: object, path: str, leaf: object) -> bool:
    answer = rule
    if callable(rule):
        parameters = inspect.signature(rule).parameters.values()
        takes_path = sum(p.default is p.empty for p in parameters) > 1
        answer = rule(path, leaf) if takes_path else rule(leaf)
    if not isinstance(answer, bool | np.bool_):
        raise TypeError(
            f"trainable gives {answer!r} for {path}, where True or False is needed: pass a "
            "function such as lambda path, leaf: 'Dense_1' in path, or a pytree of booleans"
        )
    return bool(answer)
