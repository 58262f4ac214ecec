"""A network's Jacobian in factors, so that its products with itself are cheap.

At one point, the gradient of a dense layer's weights is the outer product of the layer's input and
its cotangent. Two such gradients have the product (input · input′)(cotangent · cotangent′), which
takes a + b terms for weights of a × b. This module finds such leaves in the trace of the gradient,
and not of the network: so a leaf that is also used elsewhere, or has a custom derivative, is never
mistaken for one. Any other leaf keeps its whole gradient.
"""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.extend import core

from ntkspec import programs
from ntkspec.arrays import Leaves, PyTree
from ntkspec.networks.network import Network

# If they keep an array's size, these only move or flip its entries, which changes no inner product.
_REARRANGING = frozenset(
    {"transpose", "reshape", "squeeze", "broadcast_in_dim", "reduce_sum", "copy", "neg"}
)
_FOLLOWED = _REARRANGING | {"dot_general", "convert_element_type", "mul", "div"}


class Outer(NamedTuple):
    """Σ_p left[p] ⊗ right[p], in some order of its entries. p runs over positions, as in a text."""

    left: jax.Array
    right: jax.Array

    @property
    def pays(self) -> bool:
        """Whether a product of two takes less work in factors."""
        (positions, a), (_, b) = self.left.shape, self.right.shape
        return positions**2 * (a + b) < a * b


class Factors(NamedTuple):
    """Rows of the Jacobian.

    Attributes:
        whole: (rows, entries), for all the leaves that are not factored.
        outers: For each of the others, arrays of (rows, positions, entries).
    """

    whole: jax.Array
    outers: list[Outer]


def at_points(network: Network, trained: Leaves, fixed: Leaves, x: PyTree) -> Factors:
    """A row for each point and output. A complex leaf counts as its real and imaginary parts."""
    each_output = jax.vmap(functools.partial(_row, network, trained, fixed), in_axes=(None, 0))
    points = jax.tree.map(lambda a: a[:, None], x)
    units = jnp.eye(network.outputs, dtype=network.dtype)
    rows = jax.vmap(each_output, in_axes=(0, None))(points, units)
    return jax.tree.map(lambda a: a.reshape(math.prod(a.shape[:2]), *a.shape[2:]), rows)


def row_shapes(network: Network, trained: Leaves, fixed: Leaves, point: PyTree) -> Factors:
    """The shapes in one row, without that axis."""
    unit = jax.ShapeDtypeStruct((network.outputs,), network.dtype)
    return programs.trace_of(functools.partial(_row, network), trained, fixed, point, unit)[1]


def _row(
    network: Network, trained: Leaves, fixed: Leaves, point: PyTree, weights: jax.Array
) -> Factors:
    """The gradient of a weighted sum of one point's outputs."""

    def gradient(trained: Leaves, fixed: Leaves, point: PyTree, weights: jax.Array) -> Leaves:
        _, pull = jax.vjp(lambda own: network.apply(own, fixed, point)[0], list(trained))
        return pull(weights)[0]

    given = (trained, fixed, point, weights)
    trace, _ = programs.trace_of(gradient, *given)
    whole, outers = [jnp.zeros(0, network.dtype)], []
    for value, outer in _evaluate(trace, [_Value(leaf) for leaf in jax.tree.leaves(given)]):
        if outer is not None and outer.pays:
            outers.append(outer)
        else:
            parts = (value.real, value.imag) if jnp.iscomplexobj(value) else (value,)
            whole.extend(map(jnp.ravel, parts))
    return Factors(jnp.concatenate(whole), outers)


@jax.jit
def products(first: Factors, second: Factors) -> jax.Array:
    """J₁ J₂ᵀ."""
    total = jnp.inner(first.whole, second.whole)
    for own, other in zip(first.outers, second.outers, strict=True):
        by_position = jnp.inner(own.left, other.left) * jnp.inner(own.right, other.right)
        total += by_position.sum(axis=(1, 3))
    return total


class _Value(NamedTuple):
    """An array, and its factors if they are known. The compiler drops whichever goes unused."""

    array: jax.Array
    outer: Outer | None = None


def _evaluate(trace: core.ClosedJaxpr, given: Sequence[_Value]) -> list[_Value]:
    jaxpr = trace.jaxpr
    known = dict(zip(jaxpr.constvars, map(_Value, trace.consts), strict=True))
    known |= zip(jaxpr.invars, given, strict=True)

    def read(atom: core.Var | core.Literal) -> _Value:
        return _Value(atom.val) if isinstance(atom, core.Literal) else known[atom]

    for equation in jaxpr.eqns:
        primitive, operands = equation.primitive, [read(atom) for atom in equation.invars]
        if primitive.name == "jit":
            results = _evaluate(equation.params["jaxpr"], operands)
        else:
            parameters = primitive.get_bind_params(equation.params)
            with equation.ctx.manager:
                found = primitive.bind(*(operand.array for operand in operands), **parameters)
            if primitive.multiple_results:
                results = [_Value(array) for array in found]
            else:
                results = [_Value(found, _factored(equation, operands, found))]
        known |= zip(equation.outvars, results, strict=True)
    return [read(atom) for atom in jaxpr.outvars]


def _factored(equation: core.JaxprEqn, operands: list[_Value], result: jax.Array) -> Outer | None:
    """The factors of an operation's result, if it makes an outer product or keeps one."""
    name = equation.primitive.name
    if name not in _FOLLOWED or not jnp.issubdtype(jax.typeof(result).dtype, jnp.floating):
        return None
    if name == "dot_general":
        summed, batched = equation.params["dimension_numbers"]
        first, second = (jnp.asarray(operand.array, result.dtype) for operand in operands)
        if (
            not first.size
            or not second.size
            or math.prod(first.shape[axis] for axis in batched[0]) > 1
        ):
            return None
        return Outer(_by_position(first, summed[0]), _by_position(second, summed[1]))
    if name == "mul" and operands[0].outer is None:
        operands = operands[::-1]
    outer = operands[0].outer
    if outer is None or result.size != operands[0].array.size:
        return None
    if name in _REARRANGING:
        return outer
    if name == "convert_element_type":
        return Outer(outer.left.astype(result.dtype), outer.right.astype(result.dtype))
    if name in ("mul", "div") and jnp.size(operands[1].array) == 1:
        number = jnp.reshape(operands[1].array, ())
        return outer._replace(left=outer.left * number if name == "mul" else outer.left / number)
    return None


def _by_position(array: jax.Array, summed: Sequence[int]) -> jax.Array:
    """(positions, entries), where the positions are all the summed axes together."""
    positions = math.prod(array.shape[axis] for axis in summed)
    return jnp.moveaxis(array, tuple(summed), tuple(range(len(summed)))).reshape(
        max(positions, 1), -1
    )
