"""Finding the outer products among a network's gradients.

They are found in the trace of the gradient, and not of the network. So a leaf that is also used
elsewhere, or has a custom derivative, is never mistaken for one, and a layer may stand within inner
derivatives. The trace is evaluated as it is, and the compiler drops whatever goes unused.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from ntkspec.backend import programs
from ntkspec.backend.arrays import Array, Leaves, PyTree
from ntkspec.tangents.outer import (
    Expanded,
    Factor,
    Factored,
    OneHot,
    Outer,
    Piece,
    Sliding,
    Windows,
    keeps_order,
)
from ntkspec.tangents.rows import JacobianRows, flattened, real_size

# If they keep an array's size, these leave its entries in their order.
_RESHAPING = frozenset({"reshape", "squeeze", "broadcast_in_dim", "reduce_sum", "copy"})
_SCALING = frozenset({"mul", "div", "neg", "convert_element_type"})
_INLINED = frozenset({"jit", "remat2"})


class RowFunction(NamedTuple):
    """What gives the rows of a network whose points do not interact.

    Attributes:
        at_points: Takes the arrays that all points share, the points, and any cotangents.
        shapes: Those of one point's rows.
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

    trace, form = programs.trace_of(one_row, *given)
    varies = _reached_from(trace.jaxpr, trace.jaxpr.invars[-1])

    def at_one(leaves: Leaves, weights: Array | None) -> JacobianRows:
        row = functools.partial(core.jaxpr_as_fun(trace), *leaves)
        arrays = jax.vmap(row)(jnp.eye(outputs, dtype=dtype) if weights is None else weights)
        pairs = zip(arrays, varies, strict=True)
        kept = [array if is_varied or not any(varies) else array[:1] for array, is_varied in pairs]
        return dataclasses.replace(form, arrays=kept)

    @jax.jit
    def at_points(shared: Leaves, x: PyTree, cotangents: Array | None) -> JacobianRows:
        points = [leaf[:, None] for leaf in jax.tree.leaves(x)]
        rows = jax.vmap(lambda point, u: at_one([*shared, *point], u))(points, cotangents)
        return rows.compacted()

    point = form.map(lambda a: jax.ShapeDtypeStruct((1, 1, *a.shape), a.dtype))
    return RowFunction(at_points, jax.eval_shape(JacobianRows.compacted, point))


def _reached_from(jaxpr: core.Jaxpr, argument: core.Var) -> list[bool]:
    """Whether each result may depend on an argument."""
    reached = {argument}
    for equation in jaxpr.eqns:
        if any(isinstance(atom, core.Var) and atom in reached for atom in equation.invars):
            reached.update(equation.outvars)
    return [isinstance(atom, core.Var) and atom in reached for atom in jaxpr.outvars]


class _Keys(NamedTuple):
    """Those of an outer product's two factors. Factors with one key are equal."""

    left: Hashable
    right: Hashable


@dataclass(frozen=True, eq=False)
class _Value:
    """An array of the gradient's trace.

    Attributes:
        key: Two values with one key have the same entries in the same order.
        factored: The outer products that it is the sum of, if it is known to be one. Their arrays
            have only the axes (positions, channels).
        keys: Those of each of them.
    """

    array: Array
    key: Hashable
    factored: Factored | None = None
    keys: tuple[_Keys, ...] = ()

    def made_of(self, factored: Factored, *keys: _Keys) -> "_Value":
        return dataclasses.replace(self, factored=factored, keys=keys)

    @property
    def is_zero(self) -> bool:
        return self.key == (_ZEROS, jax.typeof(self.array).dtype)


_ZEROS = "zeros"  # The key of the gradient of a leaf that is not used.


class _Evaluator:
    """Evaluates a trace, and gives one key to all the values that it computes in the same way."""

    def __init__(self) -> None:
        self._keys: dict[Hashable, int] = {}

    def results(self, jaxpr: Any, given: Sequence[_Value]) -> list[_Value]:
        constants = map(_constant, getattr(jaxpr, "consts", ()))
        known = dict(zip(jaxpr.constvars, constants, strict=True))
        known |= zip(jaxpr.invars, given, strict=True)

        def read(atom: core.Var | core.Literal) -> _Value:
            return _constant(atom.val) if isinstance(atom, core.Literal) else known[atom]

        for equation in jaxpr.eqns:
            operands = [read(atom) for atom in equation.invars]
            if equation.primitive.name in _INLINED:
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
    if not all(np.size(operand.array) for operand in operands):
        return result
    if name in _MAKERS:
        return _MAKERS[name](operands, params, result)
    if name == "add_any":
        return _added(first, operands[1], result)
    if name == "transpose":
        return _transposed(first, params["permutation"], result)
    if name in _RESHAPING and result.array.size == np.size(first.array):
        is_moved = name == "reshape" and params["dimensions"] is not None
        return result if is_moved else dataclasses.replace(first, array=result.array)
    return _scaled(name, operands, result) if name in _SCALING else result


def _product(operands: list[_Value], params: dict[str, Any], result: _Value) -> _Value:
    summed, batched = params["dimension_numbers"]
    if math.prod(np.shape(operands[0].array)[i] for i in batched[0]) > 1:
        return result
    by_position = functools.partial(_by_position, dtype=result.array.dtype)
    matrices, keys = zip(*map(by_position, operands, summed), strict=True)
    return result.made_of(Factored((Outer(*map(Factor, matrices)),)), _Keys(*keys))


def _convolution(operands: list[_Value], params: dict[str, Any], result: _Value) -> _Value:
    """In a layer's gradient, the cotangent is the filter, and the result's pixels are the taps."""
    if params["feature_group_count"] > 1:
        return result
    of_image, of_filter, of_result = params["dimension_numbers"]
    (image, cotangent), dtype = operands, result.array.dtype
    pixels, positions, taps = (
        [np.shape(value.array)[axis] for axis in axes]
        for value, axes in ((image, of_image), (cotangent, of_filter), (result, of_result))
    )
    slidings = map(
        Sliding,
        *(pixels[2:], positions[2:], taps[2:], params["rhs_dilation"], params["window_strides"]),
        *([before for before, _ in params["padding"]], params["lhs_dilation"]),
    )
    axes = (Sliding(pixels[1], positions[1]), *slidings)
    (left, left_key), (right, right_key) = map(
        functools.partial(_by_position, dtype=dtype),
        (cotangent, image),
        (of_filter[1:], of_image[1:]),
    )
    found = Factored((Outer(Factor(left), Windows(right, axes)),), (), params["batch_group_count"])
    places = np.argsort([*of_result[1:], of_result[0]]).tolist()
    in_order = found.permuted((*taps[1:], taps[0]), tuple(places))
    return result.made_of(in_order, _Keys(left_key, (right_key, axes)))


def _scatter(operands: list[_Value], params: dict[str, Any], result: _Value) -> _Value:
    """An embedding's gradient adds whole rows to a table."""
    (table, indices, updates), numbers = operands, params["dimension_numbers"]
    (size, *row), shape = result.array.shape or (0,), np.shape(updates.array)
    leading = len(shape) - len(numbers.update_window_dims)
    if (
        numbers.scatter_dims_to_operand_dims[:1] != (0,)
        or numbers.operand_batching_dims
        or numbers.update_window_dims != tuple(range(leading, len(shape)))
        or list(shape[leading:]) != (row if numbers.inserted_window_dims == (0,) else [1, *row])
    ):
        return result
    starts = jnp.reshape(indices.array, (-1, np.shape(indices.array)[-1]))
    tokens, vectors = jnp.clip(starts[:, :1], 0, size - 1), updates.array.reshape(len(starts), -1)
    if params["mode"] != jax.lax.GatherScatterMode.CLIP:
        is_inside = (tokens == starts[:, :1]) & (starts[:, 1:] == 0).all(axis=1, keepdims=True)
        vectors = jnp.where(is_inside, vectors, 0)
    return _with_rows_added(table, tokens, vectors, result)


def _update(operands: list[_Value], params: dict[str, Any], result: _Value) -> _Value:
    """That of an embedding of one token writes one row."""
    table, update, *starts = operands
    if not (table.is_zero and starts and np.shape(update.array) == (1, *result.array.shape[1:])):
        return result
    token = jnp.clip(starts[0].array, 0, len(result.array) - 1).reshape(1, 1)
    return _with_rows_added(table, token, update.array.reshape(1, -1), result)


def _with_rows_added(table: _Value, tokens: Array, vectors: Array, result: _Value) -> _Value:
    term = Outer(OneHot(tokens.astype(int), len(result.array)), Factor(vectors))
    found = result.made_of(Factored((term,)), _Keys(object(), object()))
    return found if table.is_zero else _added(table, found, result)


_MAKERS = {
    "dot_general": _product,
    "conv_general_dilated": _convolution,
    "scatter-add": _scatter,
    "dynamic_update_slice": _update,
}


def _by_position(value: _Value, summed: Sequence[int], dtype: np.dtype) -> tuple[Array, Hashable]:
    """As (positions, channels), where the positions are all the summed axes; and its key."""
    shape = np.shape(value.array)
    axes = (*summed, *(axis for axis in range(len(shape)) if axis not in summed))
    positions = math.prod(shape[axis] for axis in summed)
    matrix = jnp.asarray(value.array, dtype).transpose(axes).reshape(positions, -1)
    key = value.key if keeps_order(shape, axes) else (value.key, shape, axes)
    return matrix, (key, positions, dtype)


def _added(one: _Value, other: _Value, result: _Value) -> _Value:
    if not (one.factored and other.factored and one.factored.layout == other.factored.layout):
        return result
    both = dataclasses.replace(one.factored, terms=one.factored.terms + other.factored.terms)
    return result.made_of(both, *one.keys, *other.keys)


def _transposed(value: _Value, axes: tuple[int, ...], result: _Value) -> _Value:
    shape, keys = np.shape(value.array), value.keys
    if keeps_order(shape, axes):
        return dataclasses.replace(value, array=result.array)
    if value.factored is None:
        return result
    if value.factored.is_transposed_by(shape, axes):
        keys = tuple(_Keys(right, left) for left, right in keys)
    return result.made_of(value.factored.permuted(shape, axes), *keys)


def _scaled(name: str, operands: list[_Value], result: _Value) -> _Value:
    """The result of multiplying by a number, or of a change of dtype."""
    value, *numbers = operands[::-1] if name == "mul" and not operands[0].factored else operands
    if not value.factored or any(np.size(number.array) != 1 for number in numbers):
        return result
    dtype, how = result.array.dtype, (name, *(number.key for number in numbers))
    scale = jnp.reshape(numbers[0].array, ()) if numbers else -1 if name == "neg" else 1
    operation = jnp.divide if name == "div" else jnp.multiply
    terms, keys = [], []
    for (left, right), (left_key, right_key) in zip(value.factored.terms, value.keys, strict=True):
        if right.array.dtype != dtype:
            right, right_key = jax.tree.map(lambda array: array.astype(dtype), right), object()
        if isinstance(left, OneHot):
            right, right_key = Factor(operation(right.array, scale)), object()
        else:
            left, left_key = Factor(operation(left.array.astype(dtype), scale)), (left_key, how)
        terms.append(Outer(left, right))
        keys.append(_Keys(left_key, right_key))
    return result.made_of(dataclasses.replace(value.factored, terms=tuple(terms)), *keys)


class _Use(NamedTuple):
    """What one use of a layer adds to its gradient."""

    term: Outer
    keys: _Keys


def _merged(uses: Sequence[_Use], side: Literal["left", "right"]) -> list[_Use]:
    """With one use for all those whose factors on that side are equal, by summing the others."""
    merged: dict[Hashable, _Use] = {}
    other = "right" if side == "left" else "left"
    for term, keys in uses:
        if (earlier := merged.get(key := getattr(keys, side))) is not None:
            total = getattr(earlier.term, other).array + getattr(term, other).array
            term, keys = term._replace(**{other: Factor(total)}), keys._replace(**{other: object()})
        merged[key] = _Use(term, keys)
    return list(merged.values())


def _row_of(gradients: list[_Value]) -> JacobianRows:
    """Equal factors become one array, so that it is kept and multiplied once."""
    arrays: dict[Hashable, jax.Array] = {}

    def joined(keys: Sequence[Hashable], parts: Sequence[Array]) -> jax.Array:
        return arrays.setdefault(tuple(keys), jnp.concatenate(parts))

    def as_one_term(uses: Sequence[_Use]) -> Outer:
        """The positions of some uses of a dense layer, one after another."""
        # Either side may be the layer's input, which is what uses have in common.
        ways = (_merged(_merged(uses, "left"), "right"), _merged(_merged(uses, "right"), "left"))
        terms, keys = zip(
            *min(ways, key=lambda way: sum(use.term.left.positions for use in way)), strict=True
        )
        sides = ([[each[i] for each in keys], [term[i].array for term in terms]] for i in (0, 1))
        return Outer(*(Factor(joined(*side)) for side in sides))

    def piece_of(gradient: _Value) -> Piece:
        if gradient.is_zero and arrays:  # One array must stay, to count the rows.
            return None
        if gradient.factored is None:
            whole = flattened([jnp.conj(gradient.array)])  # JAX's gradients are conjugated.
            return Expanded(joined([(gradient.key, 1, gradient.array.dtype)], [whole[None]]))
        uses = list(map(_Use, gradient.factored.terms, gradient.keys))
        dense = [use for use in uses if use.term.is_dense]
        terms = [use.term for use in uses if not use.term.is_dense]
        terms += [as_one_term(dense)] if dense else []
        return dataclasses.replace(gradient.factored, terms=tuple(terms))

    pieces = list(map(piece_of, gradients))
    return JacobianRows.of(pieces, [real_size(jnp.asarray(each.array)) for each in gradients])
