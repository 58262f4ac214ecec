"""A proof, from a model's traces alone, that its points do not interact.

The traces on n points and on one are set side by side. An axis that is n times as long in the first
runs over the points. They do not interact if both traces do the same to the same constants, and no
operation makes that axis, drops it, doubles it, or works along it. Only a broadcast may make it, by
repeating a value. This holds for any parameters and inputs, traced ones too. An operation that is
not listed here is not taken on trust.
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
    concatenate conj convert_element_type copy cos cosh digamma div dynamic_slice eq erf
    erf_inv erfc exp exp2 expm1 fft floor ge gt imag integer_pow is_finite le lgamma log log1p
    logistic lt max min mul name ne neg not one_minus_square or pow real reduce_and reduce_max
    reduce_min reduce_or reduce_precision reduce_prod reduce_sum rem round rsqrt select_n sign sin
    sinh slice split sqrt square squeeze stack stop_gradient sub tan tanh transpose unstack xor
""".split()  # noqa: SIM905
# Parameters with an entry for each axis of the first operand, which count its points.
_EXTENTS = {"limit_indices", "slice_sizes"}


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
        return all(_axis(a, b, points) == 0 for a, b in _pairs(many.out_avals, one.out_avals))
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
        for part, other in _pairs(many, one):
            _compare(part, other, points)
    elif isinstance(many, core.ClosedJaxpr | core.Jaxpr):
        _compare(getattr(many, "consts", ()), getattr(one, "consts", ()), points)
        _compare_jaxprs(many, one, points)
    else:
        _require(programs.are_equal(many, one))


class _Unstretched:
    """A jaxpr without its broadcasts, since JAX leaves out one that stretches an axis to length 1.

    Attributes:
        equations: The others.
        reads: What they read, and then the jaxpr's results.
    """

    def __init__(self, jaxpr: core.Jaxpr) -> None:
        self.equations: list[core.JaxprEqn] = []
        self._broadcasts: dict[core.Var, core.JaxprEqn] = {}
        for equation in jaxpr.eqns:
            if equation.primitive.name == "broadcast_in_dim":
                self._broadcasts[equation.outvars[0]] = equation
            else:
                self.equations.append(equation)
        self.reads = [*(atom for each in self.equations for atom in each.invars), *jaxpr.outvars]
        made = (variable for each in self.equations for variable in each.outvars)
        self._numbers = {v: i for i, v in enumerate([*jaxpr.constvars, *jaxpr.invars, *made])}

    def source(self, atom: Any) -> tuple[Any, list[int]]:
        """The value of which an atom is a broadcast, and where in it each of its axes lies."""
        if isinstance(atom, core.Literal) or atom not in self._broadcasts:
            return atom, list(range(len(getattr(atom.aval, "shape", ()))))
        broadcast = self._broadcasts[atom]
        source, places = self.source(broadcast.invars[0])
        return source, [broadcast.params["broadcast_dimensions"][place] for place in places]

    def identity(self, source: Any) -> tuple[str, object]:
        """What its counterpart in the other jaxpr must share with it."""
        if isinstance(source, core.Literal):
            return "literal", source.val
        return "variable", self._numbers[source]


def _compare_jaxprs(many_trace: Any, one_trace: Any, points: int) -> None:
    many, one = (_Unstretched(getattr(each, "jaxpr", each)) for each in (many_trace, one_trace))
    for part, other in _pairs(many.equations, one.equations):
        _compare_equations(part, other, points)
    for part, other in _pairs(many.reads, one.reads):
        (source, places), (alone, places_alone) = many.source(part), one.source(other)
        _compare((many.identity(source), places), (one.identity(alone), places_alone), points)
        if (axis := _axis(source.aval, alone.aval, points)) is not None:
            _require(_axis(part.aval, other.aval, points) == places[axis])


def _compare_equations(many: core.JaxprEqn, one: core.JaxprEqn, points: int) -> None:
    name, params = many.primitive.name, programs.parameters(many)
    _require(many.primitive is one.primitive)
    for key in params.keys() - _EXTENTS - {"new_sizes"}:  # The results' shapes are compared.
        _compare(params[key], one.params[key], points)
    atoms = _pairs([*many.invars, *many.outvars], [*one.invars, *one.outvars])
    axes = [_axis(a.aval, b.aval, points) for a, b in atoms]
    if name in _CALLS or set(axes) <= {None}:
        return
    of_operands, of_results = set(axes[: len(many.invars)]) - {None}, axes[len(many.invars) :]
    _require(of_operands and None not in of_results)
    for key in params.keys() & _EXTENTS:
        extents = enumerate(_pairs(params[key], one.params[key]))
        _require(all(size == alone or axis == axes[0] for axis, (size, alone) in extents))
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
    elif name != "dot_general":  # Its operands' points can meet only in a batch axis, one by one.
        _require(name in _ALONG and len(of_operands) == 1)
        _require(of_operands.isdisjoint(_ALONG[name](params)))
