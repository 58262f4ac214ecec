"""A network's Jacobian in factors, so that its products with itself are cheap.

At one point, the gradient of a dense layer's weights is the outer product of the layer's input and
its cotangent. Two such gradients have the product (input · input′)(cotangent · cotangent′), which
takes a + b terms for weights of a × b. This module finds such leaves in the trace of the gradient,
and not of the network: so a leaf that is also used elsewhere, or has a custom derivative, is never
mistaken for one. Any other leaf keeps its whole gradient.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from ntkspec.backend import programs
from ntkspec.backend.arrays import Array, Leaves, PyTree
from ntkspec.backend.precision import working_in
from ntkspec.networks import inputs
from ntkspec.networks.linearisation import factors_pay

if TYPE_CHECKING:
    from ntkspec.networks.jax_network import JaxNetwork

# If they keep an array's size, these only move or flip its entries, which changes no inner product.
_REARRANGING = frozenset(
    {"transpose", "reshape", "squeeze", "broadcast_in_dim", "reduce_sum", "copy", "neg"}
)
_FOLLOWED = _REARRANGING | {"dot_general", "convert_element_type", "mul", "div"}


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Outer:
    """Σ_p left[p] ⊗ right[p], in some order of its entries. p runs over positions, as in a text.

    Attributes:
        ones: How many entries of 1 each factor has beyond its own: a layer's input has one for the
            bias, whose gradient is then part of this.
    """

    left: jax.Array
    right: jax.Array
    ones: tuple[int, int] = field(default=(0, 0), metadata={"static": True})

    @property
    def pays(self) -> bool:
        """Whether a product of two takes less work in factors."""
        (positions, a), (_, b) = self.left.shape, self.right.shape
        return factors_pay(positions, a, b)


class Factors(NamedTuple):
    """Rows of the Jacobian.

    Attributes:
        whole: (rows, entries), for all the leaves that are not factored.
        outers: For each of the others, arrays of (rows, positions, entries).
    """

    whole: jax.Array
    outers: list[Outer]

    @property
    def is_factored(self) -> bool:
        """Whether any leaf is."""
        return bool(self.outers)

    def products(self, other: "Factors") -> jax.Array:
        """J₁ J₂ᵀ, in their precision."""
        with working_in(self.whole.dtype):
            return products(self, other)


class Jacobian(NamedTuple):
    """A network's rows of the Jacobian. A complex leaf counts as its real and imaginary parts.

    Attributes:
        at: Gives a row for each point and output, from `(trained, fixed, x)`. With `cotangents`
            of shape (points, k, outputs), it gives each point k such sums of its rows instead.
        row: The shapes in one row, without that axis.
    """

    at: Callable[..., Factors]
    row: Factors

    @property
    def entries(self) -> int:
        """How many numbers a row takes."""
        return max(1, sum(leaf.size for leaf in jax.tree.leaves(self.row)))

    @property
    def positions(self) -> int:
        """The most that any outer product has."""
        return max((outer.left.shape[0] for outer in self.row.outers), default=1)


def jacobians_of(networks: Sequence["JaxNetwork"], factored: bool = True) -> list[Jacobian]:
    """For networks that share their variables, and whose points do not interact.

    Call the results in the networks' precision. Unless they are `factored`, the rows are whole,
    with the leaves in their own order.
    """
    with working_in(networks[0].dtype):
        gradients, closures = zip(*map(_gradient_at_a_point, networks), strict=True)
        shared = None
        if not factored:
            shared = (False,) * len(networks[0].trained)
        elif len(set(gradients)) > 1:
            # The factors of two programs meet only if both put a leaf's entries in the same order.
            by_leaf = zip(*map(_orders, gradients), strict=True)
            shared = tuple(None not in orders and len(set(orders)) == 1 for orders in by_leaf)
        jacobians = [_from_gradient(gradient, shared) for gradient in gradients]
    return [
        jacobian._replace(at=functools.partial(jacobian.at, closure=closure))
        for jacobian, closure in zip(jacobians, closures, strict=True)
    ]


def _gradient_at_a_point(network: "JaxNetwork") -> tuple[programs.Program, Leaves]:
    """Its program, which first takes whatever traced values the model closes over; and those."""

    def gradient(trained: Leaves, fixed: Leaves, point: PyTree, weights: jax.Array) -> Leaves:
        _, backward = jax.vjp(lambda own: network.at_point(own, fixed, point), list(trained))
        return backward(weights)[0]

    weights = jax.ShapeDtypeStruct((network.layout.outputs,), network.dtype)
    given = network.trained, network.fixed, network.input_shapes(points=1), weights
    trace, closure = programs.without_traced(programs.trace_of(gradient, *given)[0])
    return programs.Program.of(trace), closure


@functools.lru_cache(maxsize=programs.EXECUTABLES_KEPT)
def _orders(gradient: programs.Program) -> list[Hashable]:
    """For each leaf, the order of its factors' entries; None if it is not worth factoring."""
    orders: list[Hashable] = []

    def note(*leaves: Array) -> None:
        values = _evaluate(gradient.trace, [_Value(leaf) for leaf in leaves])
        orders.extend(value.order if value.is_factored else None for value in values)

    jax.eval_shape(note, *programs.arguments_of(gradient.trace))
    return orders


@functools.lru_cache(maxsize=programs.EXECUTABLES_KEPT)
def _from_gradient(gradient: programs.Program, shared: tuple[bool, ...] | None) -> Jacobian:
    """`gradient` is that of a weighted sum of one point's outputs. The weights come last.

    `shared` says which leaves to factor, if the result is to meet that of another program.
    """
    given = programs.arguments_of(gradient.trace)
    dtype, outputs = given[-1].dtype, given[-1].size

    def one_row(*leaves: Array) -> Factors:
        values = _evaluate(gradient.trace, [_Value(leaf) for leaf in leaves])
        flags = shared or [value.is_factored for value in values]
        others = [value for value, flag in zip(values, flags, strict=True) if not flag]
        biases = others if shared is None else []
        outers = [_with_bias(value, biases) for value in itertools.compress(values, flags)]
        whole = [jnp.zeros(0, dtype)]
        for array in (value.array for value in others):  # JAX's gradients are conjugated.
            whole += map(
                jnp.ravel, (array.real, -array.imag) if jnp.iscomplexobj(array) else [array]
            )
        return Factors(jnp.concatenate(whole), outers)

    @jax.jit
    def at_points(
        trained: Leaves, fixed: Leaves, x: PyTree, closure: Leaves, cotangents: Array | None = None
    ) -> Factors:
        def at_one(own: Array | None, *point: jax.Array) -> Factors:
            row = functools.partial(one_row, *closure, *trained, *fixed, *point)
            return jax.vmap(row)(jnp.eye(outputs, dtype=dtype) if own is None else own)

        rows = jax.vmap(at_one)(cotangents, *(leaf[:, None] for leaf in jax.tree.leaves(x)))
        return jax.tree.map(lambda a: a.reshape(math.prod(a.shape[:2]), *a.shape[2:]), rows)

    return Jacobian(at_points, jax.eval_shape(one_row, *given))


@jax.jit
def products(first: Factors, second: Factors) -> jax.Array:
    """J₁ J₂ᵀ."""
    total = jnp.inner(first.whole, second.whole)
    for own, other in zip(first.outers, second.outers, strict=True):
        left, right = _inner(own.left, other.left), _inner(own.right, other.right)
        total += ((left + own.ones[0]) * (right + own.ones[1])).sum(axis=(1, 3))
    return total


def squares(rows: Factors) -> jax.Array:
    """The diagonal of J Jᵀ."""

    def of_one(row: Factors) -> jax.Array:
        alone = inputs.take(row, np.newaxis)
        return products(alone, alone)[0, 0]

    return jax.vmap(of_one)(rows)


def _inner(first: jax.Array, second: jax.Array) -> jax.Array:
    """`jnp.inner` as a product of matrices, for which XLA need not copy its operands."""
    flat = first.reshape(-1, first.shape[-1]) @ second.reshape(-1, second.shape[-1]).T
    return flat.reshape(*first.shape[:-1], *second.shape[:-1])


@dataclass(frozen=True, eq=False)
class _Value:
    """An array of the gradient's trace. The compiler drops whatever goes unused.

    Attributes:
        array: Itself.
        outer: Its factors, if they are known.
        origins: The arrays that those two are mere rearrangements of, if they are.
        rearranges: The same for itself.
        order: The factors' sizes, and each operation that has moved or flipped their product.
    """

    array: Array
    outer: Outer | None = None
    origins: tuple["_Value | None", "_Value | None"] = (None, None)
    rearranges: "_Value | None" = None
    order: tuple[Hashable, ...] = ()

    @property
    def is_factored(self) -> bool:
        return self.outer is not None and self.outer.pays

    @property
    def origin(self) -> "_Value":
        return self.rearranges or self


def _with_bias(weights: _Value, others: list[_Value]) -> Outer:
    """Takes a layer's bias out of `others`: its gradient is the cotangent, times an input of 1."""
    assert weights.outer is not None
    for side, origin in enumerate(weights.origins if len(weights.outer.left) == 1 else ()):
        if bias := next((value for value in others if value.origin is origin), None):
            others.remove(bias)
            return dataclasses.replace(weights.outer, ones=(0, 1) if side == 0 else (1, 0))
    return weights.outer


def _evaluate(jaxpr: core.ClosedJaxpr, given: Sequence[_Value]) -> list[_Value]:
    known = dict(zip(jaxpr.constvars, map(_Value, jaxpr.consts), strict=True))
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
                results = [_followed(equation, operands, found)]
        known |= zip(equation.outvars, results, strict=True)
    return [read(atom) for atom in jaxpr.outvars]


def _followed(equation: core.JaxprEqn, operands: list[_Value], result: jax.Array) -> _Value:
    """An operation's result, with its factors if it makes an outer product or keeps one."""
    name, plain = equation.primitive.name, _Value(result)
    if name not in _FOLLOWED or not jnp.issubdtype(jax.typeof(result).dtype, jnp.floating):
        return plain
    if name == "dot_general":
        summed, batched = equation.params["dimension_numbers"]
        first, second = (jnp.asarray(operand.array, result.dtype) for operand in operands)
        if not first.size or not second.size or math.prod(first.shape[i] for i in batched[0]) > 1:
            return plain
        outer = Outer(_by_position(first, summed[0]), _by_position(second, summed[1]))
        return _Value(
            result,
            outer,
            origins=(operands[0].origin, operands[1].origin),
            order=(outer.left.shape[1], outer.right.shape[1]),
        )
    own, *rest = operands[::-1] if name == "mul" and operands[0].outer is None else operands
    if result.size != np.size(own.array):
        return plain
    if name in _REARRANGING:
        axes = equation.params.get("permutation") or equation.params.get("dimensions")
        moves = name in ("transpose", "reshape") and axes is not None
        step = [(np.shape(own.array), axes)] if moves else ["neg"] if name == "neg" else []
        return _Value(result, own.outer, own.origins, own.origin, order=(*own.order, *step))
    if own.outer is None:
        return plain
    left, right = own.outer.left, own.outer.right
    if name == "convert_element_type":
        return _Value(
            result, Outer(left.astype(result.dtype), right.astype(result.dtype)), order=own.order
        )
    if np.size(rest[0].array) > 1:
        return plain
    number = jnp.reshape(rest[0].array, ())
    return _Value(
        result, Outer(left * number if name == "mul" else left / number, right), order=own.order
    )


def _by_position(array: jax.Array, summed: Sequence[int]) -> jax.Array:
    """(positions, entries), where the positions are all the summed axes together."""
    positions = math.prod(array.shape[axis] for axis in summed)
    return jnp.moveaxis(array, tuple(summed), tuple(range(len(summed)))).reshape(positions, -1)
