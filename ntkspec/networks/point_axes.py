"""A proof, from a model's traces alone, that its points do not interact.

The traces on n points and on one are set side by side. An axis that is n times as long in the first
runs over the points. They do not interact if both traces do the same to the same constants, and no
operation drops that axis, doubles it, or works along it. This holds for any parameters and inputs,
traced ones too. An operation that is not listed here is not taken on trust.
"""

import math
from collections.abc import Callable, Iterable
from typing import Any

from jax.extend import core

from ntkspec.backend import programs

# Their inner jaxprs are checked in turn.
_CALLS = {"jit", "closed_call", "custom_jvp_call", "remat2", "scan", "while", "cond"}
# These could mix the points only by changing their axis, or a parameter of their own.
_BY_POINT = """
    abs acos acosh add add_any and argmax argmin asin asinh atan atan2 atanh cbrt ceil clamp complex
    concatenate conj convert_element_type copy cos cosh digamma div dot_general dynamic_slice eq erf
    erf_inv erfc exp exp2 expm1 fft floor ge gt imag integer_pow is_finite le lgamma log log1p
    logistic lt max min mul name ne neg not or pow real reduce_and reduce_max reduce_min reduce_or
    reduce_precision reduce_prod reduce_sum rem round rsqrt select_n sign sin sinh slice split sqrt
    square squeeze stack stop_gradient sub tan tanh transpose unstack xor
""".split()  # noqa: SIM905
# Parameters that repeat the result's shape, which is compared itself.
_SHAPES = {"new_sizes", "limit_indices", "slice_sizes"}


def _windowed(params: dict[str, Any]) -> list[int]:
    by_axis = zip(params["window_dimensions"], params["padding"], strict=True)
    return [axis for axis, (size, padding) in enumerate(by_axis) if size > 1 or any(padding)]


# The axes of its operands along which each of these works.
_ALONG: dict[str, Callable[[dict[str, Any]], Iterable[int]]] = {
    **dict.fromkeys(_BY_POINT, lambda _: ()),
    **dict.fromkeys(("cumsum", "cumprod", "cummax", "cummin"), lambda params: [params["axis"]]),
    **dict.fromkeys(("reduce_window_sum", "reduce_window_max", "select_and_gather_add"), _windowed),
    "rev": lambda params: params["dimensions"],
    "sort": lambda params: [params["dimension"]],
    "pad": lambda params: [i for i, config in enumerate(params["padding_config"]) if any(config)],
}


class _Unproved(Exception):
    """The traces do not show that the points are independent, which they may still be."""


def keeps_points_apart(many: core.ClosedJaxpr, one: core.ClosedJaxpr, points: int) -> bool:
    """Whether a trace on that many points is sure to be the trace on one, for each of them."""
    try:
        _compare(many, one, points)
        return [_axis(a, b, points) for a, b in _pairs(many.out_avals, one.out_avals)] == [0] * len(
            one.out_avals
        )
    except _Unproved:
        return False


def _require(condition: object) -> None:
    if not condition:
        raise _Unproved


def _pairs(first: Any, second: Any) -> list[tuple[Any, Any]]:
    _require(len(first) == len(second))
    return list(zip(first, second, strict=True))


def _axis(many: Any, one: Any, points: int) -> int | None:
    """The axis of an abstract value that runs over the points, if it has one."""
    sizes = _pairs(getattr(many, "shape", ()), getattr(one, "shape", ()))
    axes = [axis for axis, (size, alone) in enumerate(sizes) if size != alone]
    _require(len(axes) <= 1 and all(sizes[axis][0] == points * sizes[axis][1] for axis in axes))
    return next(iter(axes), None)


def _compare(many: Any, one: Any, points: int) -> None:
    """Two values of one parameter: jaxprs, tuples, or anything that must be equal."""
    if isinstance(many, tuple | list):
        for own, other in _pairs(many, one):
            _compare(own, other, points)
    elif isinstance(many, core.ClosedJaxpr | core.Jaxpr):
        _compare(getattr(many, "consts", ()), getattr(one, "consts", ()), points)
        # A broadcast mixes nothing, and JAX leaves out one that stretches an axis to length 1.
        steps = ([e for e in own.eqns if not _stretches(e)] for own in (many, one))
        for own, other in _pairs(*steps):
            _compare_equations(own, other, points)
        _compare(_literals(many), _literals(one), points)
    else:
        _require(programs.are_equal(many, one))


def _stretches(equation: core.JaxprEqn) -> bool:
    return equation.primitive.name == "broadcast_in_dim"


def _literals(trace: Any) -> list[object]:
    atoms = [atom for equation in trace.eqns for atom in equation.invars]
    return [atom.val for atom in atoms if isinstance(atom, core.Literal)]


def _compare_equations(many: core.JaxprEqn, one: core.JaxprEqn, points: int) -> None:
    name, params = many.primitive.name, programs.parameters(many)
    _require(many.primitive is one.primitive)
    for key in params.keys() - _SHAPES:
        _compare(params[key], one.params[key], points)
    atoms = _pairs([*many.invars, *many.outvars], [*one.invars, *one.outvars])
    axes = [_axis(a.aval, b.aval, points) for a, b in atoms]
    if name in _CALLS or set(axes) <= {None}:
        return
    _require(None not in axes[len(many.invars) :])
    shapes = [
        (a.aval.shape, axis) for (a, _), axis in zip(atoms, axes, strict=True) if axis is not None
    ]
    if name == "reshape":  # The points must stay the slowest index of their axis.
        before = {math.prod(shape[:axis]) for shape, axis in shapes}
        _require(len(before) == 1 and params["dimensions"] is None)
        return
    _require(len({shape[axis] for shape, axis in shapes}) == 1)
    if name == "gather":
        numbers, (operand, indices, _) = params["dimension_numbers"], axes
        is_whole = indices is None and operand not in numbers.start_index_map
        _require(operand is None or is_whole or operand in numbers.operand_batching_dims)
    elif name == "conv_general_dilated":
        _require(axes[:2] == [params["dimension_numbers"].lhs_spec[0], None])
    else:
        _require(name in _ALONG and set(axes).isdisjoint(_ALONG[name](params)))
