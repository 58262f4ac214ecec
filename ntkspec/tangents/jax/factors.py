"""Finding the outer products among a network's gradients.

They are found in the trace of the gradient, and not of the network. So a leaf that is also used
elsewhere, or has a custom derivative, is never mistaken for one, and a layer may stand within inner
derivatives. The trace is evaluated as it is, and the compiler drops whatever goes unused.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from ntkspec.backend import programs
from ntkspec.backend.arrays import Array, Leaves, PyTree
from ntkspec.tangents.rows import JacobianRows, Order, Outer, flattened, real_size

# If they keep an array's size, these leave its entries in their order.
_RESHAPING = frozenset({"reshape", "squeeze", "broadcast_in_dim", "reduce_sum", "copy"})
_SCALING = frozenset({"mul", "div", "neg", "convert_element_type"})


class RowFunction(NamedTuple):
    """What gives the rows of a network whose points do not interact.

    Attributes:
        at_points: Takes the arrays that all points share, the points, and any cotangents.
        shapes: Those of one row, without that axis.
    """

    at_points: Callable[[Leaves, PyTree, Array | None], JacobianRows]
    shapes: JacobianRows


@functools.lru_cache(maxsize=programs.EXECUTABLES_KEPT)
def row_function(gradient: programs.Program) -> RowFunction:
    """`gradient` is that of a weighted sum of one point's outputs. The weights come last."""
    given = programs.arguments_of(gradient.trace)
    dtype, outputs = given[-1].dtype, given[-1].size

    def one_row(*leaves: Array) -> JacobianRows:
        values = _Evaluator().results(gradient.trace, [_Value(leaf, object()) for leaf in leaves])
        return _row_of(values)

    @jax.jit
    def at_points(shared: Leaves, x: PyTree, cotangents: Array | None) -> JacobianRows:
        def at_one(weights: Array | None, *point: jax.Array) -> JacobianRows:
            row = functools.partial(one_row, *shared, *point)
            return jax.vmap(row)(jnp.eye(outputs, dtype=dtype) if weights is None else weights)

        rows = jax.vmap(at_one)(cotangents, *(leaf[:, None] for leaf in jax.tree.leaves(x)))
        return jax.tree.map(lambda a: a.reshape(math.prod(a.shape[:2]), *a.shape[2:]), rows)

    return RowFunction(at_points, jax.eval_shape(one_row, *given))


class _Factor(NamedTuple):
    """An array of the shape (positions, entries). Two with one `key` are equal."""

    array: jax.Array
    key: Hashable


class _Use(NamedTuple):
    """What one use of a layer adds to its gradient: Σ_p left[p] ⊗ right[p]."""

    left: _Factor
    right: _Factor


@dataclass(frozen=True, eq=False)
class _Value:
    """An array of the gradient's trace.

    Attributes:
        key: Two values with one key have the same entries in the same order.
        uses: The outer products that it is the sum of, if it is known to be one.
        order: What takes the entries of that sum to its own.
    """

    array: Array
    key: Hashable
    uses: tuple[_Use, ...] = ()
    order: Order = ()

    @property
    def layout(self) -> Hashable:
        """Equal for values whose `uses` can be put together."""
        return self.uses[0].left.array.shape[1], self.order


_ZEROS = "zeros"  # The key of the gradient of a leaf that is not used.


class _Evaluator:
    """Evaluates a trace, and gives one key to all the values that it computes in the same way."""

    def __init__(self) -> None:
        self._keys: dict[Hashable, int] = {}

    def results(self, jaxpr: core.ClosedJaxpr, given: Sequence[_Value]) -> list[_Value]:
        known = dict(zip(jaxpr.constvars, map(_constant, jaxpr.consts), strict=True))
        known |= zip(jaxpr.invars, given, strict=True)

        def read(atom: core.Var | core.Literal) -> _Value:
            return _constant(atom.val) if isinstance(atom, core.Literal) else known[atom]

        for equation in jaxpr.eqns:
            operands = [read(atom) for atom in equation.invars]
            if equation.primitive.name == "jit":
                results = self.results(equation.params["jaxpr"], operands)
            else:
                results = self._evaluated(equation, operands)
            known |= zip(equation.outvars, results, strict=True)
        return [read(atom) for atom in jaxpr.outvars]

    def _evaluated(self, equation: core.JaxprEqn, operands: list[_Value]) -> list[_Value]:
        primitive = equation.primitive
        with equation.ctx.manager:
            parameters = primitive.get_bind_params(equation.params)
            found = primitive.bind(*(operand.array for operand in operands), **parameters)
        operation = object() if equation.effects else programs.key_of(programs.parameters(equation))
        recipe = primitive, operation, *((v.key, np.shape(v.array)) for v in operands)
        key = self._keys.setdefault(recipe, len(self._keys))
        if primitive.multiple_results:
            return [_Value(array, (key, i)) for i, array in enumerate(found)]
        return [_followed(equation, operands, _Value(found, key))]


def _constant(array: Array) -> _Value:
    return _Value(array, programs.key_of(array))


def _followed(equation: core.JaxprEqn, operands: list[_Value], result: _Value) -> _Value:
    """An operation's result, with its factors if it makes an outer product or keeps one."""
    name, params = equation.primitive.name, equation.params
    if not operands or not jnp.issubdtype(jax.typeof(result.array).dtype, jnp.floating):
        return result
    first, atom = operands[0], equation.invars[0]
    if name == "broadcast_in_dim" and isinstance(atom, core.Literal) and not np.any(atom.val):
        return _Value(result.array, (_ZEROS, result.array.dtype))
    if name == "dot_general":
        return _product(operands, params["dimension_numbers"], result)
    if name == "add_any" and all(each.uses and each.layout == first.layout for each in operands):
        return _Value(result.array, result.key, first.uses + operands[1].uses, first.order)
    if name == "transpose":
        return _transposed(first, params["permutation"], result)
    if name in _RESHAPING and result.array.size == np.size(first.array):
        is_moved = name == "reshape" and params["dimensions"] is not None
        return result if is_moved else dataclasses.replace(first, array=result.array)
    return _scaled(name, operands, result) if name in _SCALING else result


def _product(operands: list[_Value], dimension_numbers: PyTree, result: _Value) -> _Value:
    summed, batched = dimension_numbers
    shape = np.shape(operands[0].array)
    if not all(np.size(v.array) for v in operands) or math.prod(shape[i] for i in batched[0]) > 1:
        return result
    left, right = map(functools.partial(_by_position, dtype=result.array.dtype), operands, summed)
    return dataclasses.replace(result, uses=(_Use(left, right),))


def _by_position(value: _Value, summed: Sequence[int], dtype: np.dtype) -> _Factor:
    """The positions are all the summed axes together."""
    shape = np.shape(value.array)
    axes = (*summed, *(axis for axis in range(len(shape)) if axis not in summed))
    positions = math.prod(shape[axis] for axis in summed)
    matrix = jnp.asarray(value.array, dtype).transpose(axes).reshape(positions, -1)
    key = value.key if _keeps_order(shape, axes) else (value.key, shape, axes)
    return _Factor(matrix, (key, positions, dtype))


def _keeps_order(shape: Sequence[int], axes: Sequence[int]) -> bool:
    """Whether that permutation of the axes moves only those of length 1."""
    return all(a < b for a, b in itertools.pairwise(axis for axis in axes if shape[axis] > 1))


def _transposed(value: _Value, axes: tuple[int, ...], result: _Value) -> _Value:
    shape = np.shape(value.array)
    if _keeps_order(shape, axes):
        return dataclasses.replace(value, array=result.array)
    if not value.uses:
        return result
    for first in range(len(axes)):
        moved_last = math.prod(shape[axis] for axis in axes[first:])
        is_swap = _keeps_order(shape, axes[first:] + axes[:first])
        if is_swap and value.layout == (moved_last, ()):
            return dataclasses.replace(result, uses=tuple(_Use(b, a) for a, b in value.uses))
    return dataclasses.replace(result, uses=value.uses, order=(*value.order, (shape, axes)))


def _scaled(name: str, operands: list[_Value], result: _Value) -> _Value:
    """The result of multiplying by a number, or of a change of dtype."""
    value, *numbers = operands[::-1] if name == "mul" and not operands[0].uses else operands
    if not value.uses or any(np.size(number.array) != 1 for number in numbers):
        return result
    dtype, keys = result.array.dtype, tuple(number.key for number in numbers)
    scale = jnp.reshape(numbers[0].array, ()) if numbers else -1 if name == "neg" else 1
    operation = jnp.divide if name == "div" else jnp.multiply
    uses = [
        _Use(
            _Factor(operation(left.array.astype(dtype), scale), (left.key, name, keys, dtype)),
            right if right.array.dtype == dtype else _Factor(right.array.astype(dtype), object()),
        )
        for left, right in value.uses
    ]
    return dataclasses.replace(result, uses=tuple(uses), order=value.order)


def _merged(uses: Sequence[_Use], side: Literal["left", "right"]) -> list[_Use]:
    """With one use for all those whose factors on that side are equal, by summing the others."""
    merged: dict[Hashable, _Use] = {}
    other = "right" if side == "left" else "left"
    for use in uses:
        if (earlier := merged.get(key := getattr(use, side).key)) is not None:
            total = getattr(earlier, other).array + getattr(use, other).array
            use = use._replace(**{other: _Factor(total, object())})
        merged[key] = use
    return list(merged.values())


def _row_of(gradients: list[_Value]) -> JacobianRows:
    """Equal factors become one array, so that their products are computed once."""
    arrays: dict[Hashable, jax.Array] = {}

    def joined(factors: Sequence[_Factor]) -> jax.Array:
        key = tuple(factor.key for factor in factors)
        return arrays.setdefault(key, jnp.concatenate([factor.array for factor in factors]))

    def piece_of(gradient: _Value) -> Outer | jax.Array | None:
        dtype = gradient.array.dtype
        if gradient.key == (_ZEROS, dtype) and arrays:  # One array must stay, to count the rows.
            return None
        if gradient.uses:
            # Either side may be the layer's input, which is what uses have in common.
            ways = (
                _merged(_merged(gradient.uses, "left"), "right"),
                _merged(_merged(gradient.uses, "right"), "left"),
            )
            fewest = min(ways, key=lambda uses: sum(len(use.left.array) for use in uses))
            lefts, rights = zip(*fewest, strict=True)
            outer = Outer(joined(lefts), joined(rights), gradient.order)
            if outer.pays:
                return outer
        whole = flattened([jnp.conj(gradient.array)])  # JAX's gradients are conjugated.
        return joined([_Factor(whole[None], (gradient.key, 1, dtype))])

    pieces = list(map(piece_of, gradients))
    return JacobianRows.of(pieces, [real_size(jnp.asarray(each.array)) for each in gradients])
