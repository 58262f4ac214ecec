"""A network's inputs: an array, or a pytree of arrays that share their first axis."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sized
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ntkspec.backend.arrays import PyTree
from ntkspec.backend.precision import is_traced
from ntkspec.boundary import arguments
from ntkspec.boundary.pytorch import detached

MAX_TRIALS = 16  # of which integer leaves to keep, before all are kept


class InputReading(NamedTuple):
    """One way to take the user's inputs, and whether it leaves their dtypes as they were."""

    inputs: PyTree
    as_given: bool = True


def count(inputs: PyTree) -> int:
    """The number of points."""
    return len(jax.tree.leaves(inputs)[0])


def count_targets(y: object) -> int | None:
    """How many points there are targets for, which tells a tuple of rows from a pytree."""
    if isinstance(y, tuple | Mapping) and not _is_numbers(y):  # They may be a pytree themselves.
        return None
    return len(y) if isinstance(y, Sized) and getattr(y, "ndim", None) != 0 else None


def held_out(test: object) -> tuple[PyTree, object] | None:
    """The inputs and targets of a `test` argument, unchecked; None if it holds no points."""
    if test is None:
        return None
    if not (isinstance(test, tuple | list) and len(test) == 2):
        raise TypeError("test must be the pair (x, y) of the held-out points")
    x, y = test
    is_empty = count_targets(y) == 0 and all(0 in np.shape(leaf) for leaf in jax.tree.leaves(x))
    return None if is_empty else (x, y)


def take(inputs: PyTree, index: int | slice | np.ndarray | jax.Array | None) -> PyTree:
    """Some of the points."""
    return jax.tree.map(lambda leaf: leaf[index], inputs)


def in_blocks(inputs: PyTree, most: int, multiple: int = 1) -> tuple[PyTree, np.ndarray]:
    """The points in equal blocks of at most `most`, each padded to a `multiple`; and their slots.

    A slot holds the index of its point, or −1 for padding, which comes last.
    """
    points = count(inputs)
    size = math.ceil(points / math.ceil(points / most))
    size = multiple * math.ceil(size / multiple)
    slots = np.arange(size * math.ceil(points / size)).reshape(-1, size)
    slots[slots >= points] = -1
    return take(inputs, slots), slots


def sample(inputs: PyTree, points: int) -> PyTree:
    """At most that many of the points, always the same ones, in their order."""
    chosen = np.random.default_rng(0).permutation(count(inputs))[:points]
    return take(inputs, np.sort(chosen))


def cast(inputs: PyTree, dtype: np.dtype) -> PyTree:
    """The inputs with their floats in `dtype`."""
    return jax.tree.map(lambda a: a.astype(dtype, copy=False) if _is_float(a) else a, inputs)


def readings(x: object, points: int | None, name: str = "x") -> Iterator[InputReading]:
    """The ways to take `x`, in the order in which to try them on a network.

    Integers become floats, unless the network cannot be traced with them. Tokens that came as
    floats get the opposite chance last. `points` is how many there must be, if that is known.
    """
    for tree in _trees(x, points, name):
        leaves, structure = jax.tree.flatten(tree)
        whole = [i for i, leaf in enumerate(leaves) if not _is_float(leaf)]
        fewer = (kept for size in range(len(whole)) for kept in itertools.combinations(whole, size))
        for kept in itertools.islice(fewer, MAX_TRIALS):
            mixed = [a if i in kept else a.astype(float, copy=False) for i, a in enumerate(leaves)]
            yield InputReading(jax.tree.unflatten(structure, mixed), as_given=False)
        yield InputReading(tree)
        if any(_is_float(leaf) and _is_whole(leaf) for leaf in leaves):
            rounded = [a.astype(int) if _is_float(a) and _is_whole(a) else a for a in leaves]
            yield InputReading(jax.tree.unflatten(structure, rounded), as_given=False)


def as_arrays(name: str, values: object) -> PyTree:
    """An array or a pytree of them, checked. A list of arrays is taken for a tuple."""
    is_parts = isinstance(values, list) and not _is_numbers(values)
    return _tree(tuple(values) if is_parts else values, name)  # type: ignore[arg-type]


def like(x: object, example: PyTree, name: str) -> PyTree:
    """New points, in the structure, shapes and dtypes of those that a network was built on."""
    tree = _array(name, x) if jax.tree_util.all_leaves([example]) else _tree(x, name)
    found, wanted = _row_shapes(tree), _row_shapes(example)
    if found != wanted:
        raise ValueError(
            f"{name} has rows of shape {found}, and the network was trained on {wanted}"
        )
    leaves, structure = jax.tree.flatten(tree)
    for i, known in enumerate(jax.tree.leaves(example)):
        if _is_float(known):
            leaves[i] = leaves[i].astype(float, copy=False)
        elif _is_float(leaves[i]) and not _is_whole(leaves[i]):
            raise ValueError(f"{name} has fractions where the network takes whole numbers")
        else:
            leaves[i] = leaves[i].astype(bool if known.dtype == bool else int, copy=False)
    return jax.tree.unflatten(structure, leaves)


def _row_shapes(tree: PyTree) -> tuple[int, ...] | dict[str, tuple[int, ...]]:
    if jax.tree_util.all_leaves([tree]):
        return tree.shape[1:]
    return {jax.tree_util.keystr(path): a.shape[1:] for path, a in jax.tree.leaves_with_path(tree)}


def _trees(x: object, points: int | None, name: str) -> list[PyTree]:
    """`x` as checked arrays. A list or a tuple of arrays may be the rows of one, or a pytree."""
    if type(x) not in (list, tuple) or _is_numbers(x):
        return [_tree(x, name)]
    found, errors = [], []
    for as_rows in (isinstance(x, list), not isinstance(x, list)):
        try:
            found.append(_array(name, x) if as_rows else _tree(x, name))
        except (TypeError, ValueError) as error:
            errors.append(error)
    if not found:
        raise errors[0]
    return [tree for tree in found if count(tree) == points] or found


def _tree(x: object, name: str) -> PyTree:
    def checked(path: jax.tree_util.KeyPath, leaf: object) -> np.ndarray:
        return _array(name + jax.tree_util.keystr(path), leaf)

    if isinstance(x, Mapping) and jax.tree_util.all_leaves([x]):  # As a tokenizer's result is.
        x = dict(x)
    tree = jax.tree.map_with_path(checked, x, is_leaf=_is_numbers)
    lengths = {len(leaf) for leaf in jax.tree.leaves(tree)}
    if len(lengths) != 1:
        raise ValueError(
            f"the arrays in {name} have the lengths {sorted(lengths)}: each needs a row per point"
        )
    return tree


def _array(name: str, values: Any) -> Any:
    """Integers, booleans and traced arrays as they are, and anything else as finite float64."""
    if is_traced(values):
        return jnp.atleast_1d(jnp.asarray(values))
    values = detached(values)
    floats = arguments.real_array(name, values)
    if not floats.ndim or not floats.size:
        raise ValueError(f"{name} has shape {floats.shape}: it needs an input per row")
    given = np.asarray(values)
    return given if given.dtype.kind in "biu" else floats


def _is_numbers(value: object) -> bool:
    """Whether `value` is an array that is spelt as nested lists or tuples."""
    if type(value) not in (list, tuple):
        return False
    first = next(iter(value), 0)  # type: ignore[call-overload]
    return isinstance(first, int | float | np.generic) or _is_numbers(first)


def _is_float(array: np.ndarray) -> bool:
    return array.dtype.kind == "f"


def _is_whole(array: np.ndarray) -> bool:
    return not is_traced(array) and not (array % 1).any() and np.abs(array).max(initial=0) < 2.0**63
