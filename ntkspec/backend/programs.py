"""Knowing a function by what it computes, and not by which Python object it is.

`jax.jit` goes by the object. So it compiles an inline `optax.adam(...)` again at every call, and
keeps running the old code of a function whose globals have changed. Tracing the function and
comparing the traces has neither fault.
"""

import functools
import hashlib
import re
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, TypeVar

import jax
import numpy as np
from jax.extend import core

from ntkspec.backend.arrays import PyTree
from ntkspec.backend.precision import is_traced

Result = TypeVar("Result")

EXECUTABLES_KEPT = 64
# Arguments of primitives that do not change a result, and that are new objects in every trace. A
# custom derivative's rule is among them: it shows in the trace of the derivative.
_IMMATERIAL = frozenset(
    {"name", "debug_info", "policy", "jvp_jaxpr_fun", "fwd_jaxpr_thunk", "bwd", "out_trees"}
)
_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")


@dataclass(frozen=True)
class Program:
    """A traced function. Two are equal if they do the same arithmetic on the same constants.

    Attributes:
        digest: A hash of the trace, which is the same in every process.
        handles: What the trace refers to and text cannot identify, such as callbacks and settings.
        trace: The jaxpr.
    """

    digest: str
    handles: tuple[object, ...] = field(hash=False)
    trace: core.ClosedJaxpr = field(compare=False)

    @classmethod
    def of(cls, trace: core.ClosedJaxpr) -> "Program":
        """The program of a jaxpr that closes over no traced value."""
        reader = _Reader()
        return cls(reader.text(trace), tuple(reader.handles), trace)


def trace_of(function: Callable[..., PyTree], *args: PyTree) -> tuple[core.ClosedJaxpr, PyTree]:
    """A function's jaxpr as it is now, and the shapes of its result."""
    # JAX would answer from its cache for a function that it has seen, so it gets a new one.
    trace, result = jax.make_jaxpr(lambda *given: function(*given), return_shape=True)(*args)
    # While a trace holds a NumPy array, JAX remembers the dtype that it gave it there. A trace in
    # float64 would then break the user's own float32 calls on that array, so it keeps copies.
    constants = [np.array(c) if _is_on_host(c) else c for c in trace.consts]
    return trace.replace(consts=constants), result


def _is_on_host(constant: object) -> bool:
    return not isinstance(constant, jax.Array) and not is_traced(constant)


def without_traced(trace: core.ClosedJaxpr) -> tuple[core.ClosedJaxpr, list[jax.Array]]:
    """A jaxpr whose first arguments are the traced values that it closed over; and those."""
    traced = {i: constant for i, constant in enumerate(trace.consts) if is_traced(constant)}
    if not traced:
        return trace, []

    def opened(given: dict[int, jax.Array], *args: jax.Array) -> list[jax.Array]:
        constants = [given.get(i, constant) for i, constant in enumerate(trace.consts)]
        return core.jaxpr_as_fun(trace.replace(consts=constants))(*args)

    return trace_of(opened, traced, *arguments_of(trace))[0], list(traced.values())


def arguments_of(trace: core.ClosedJaxpr) -> list[jax.ShapeDtypeStruct]:
    """The shapes and dtypes that a jaxpr takes."""
    return [jax.ShapeDtypeStruct(each.shape, each.dtype) for each in trace.in_avals]


def parameters(equation: core.JaxprEqn) -> dict[str, Any]:
    """Those of an operation that bear on its result."""
    return {key: equation.params[key] for key in sorted(equation.params.keys() - _IMMATERIAL)}


def key_of(value: object) -> Hashable:
    """Equal for constants, or for operations' parameters, that are."""
    reader = _Reader()
    text = reader.text(list(value.items()) if isinstance(value, dict) else value)
    return text, *reader.handles


def are_equal(first: object, second: object) -> bool:
    """Whether two constants or parameters of traces are. Traced ones must be the very same."""
    if first is second:
        return True
    try:
        return key_of(first) == key_of(second)
    except jax.errors.TracerArrayConversionError:
        return False


def equations(trace: core.ClosedJaxpr | core.Jaxpr) -> Iterator[core.JaxprEqn]:
    """Every operation of a jaxpr, those in its loops, branches and calls too."""
    for equation in trace.eqns:
        yield equation
        for inner in core.jaxprs_in_params(equation.params):
            yield from equations(inner)


def depends_on(trace: core.ClosedJaxpr, positions: Iterable[int]) -> bool:
    """Whether any operation leads from the arguments at those positions to a result."""
    reached = {trace.jaxpr.invars[position] for position in positions}
    for equation in trace.eqns:
        if any(isinstance(atom, core.Var) and atom in reached for atom in equation.invars):
            reached.update(equation.outvars)
    return any(isinstance(atom, core.Var) and atom in reached for atom in trace.jaxpr.outvars)


def reusable(function: Callable[..., Result]) -> Callable[..., Result]:
    """Like `jax.jit`, but all functions with equal programs share one executable.

    The result traces `function` once for each shape, so make it anew in each public call. It
    takes pytrees of arrays, and is not to be called under another transformation.
    """
    by_shapes: dict[object, tuple[Callable[..., Any], Any]] = {}

    def call(*args: PyTree) -> Result:
        leaves, structure = jax.tree.flatten(args)
        shapes = (structure, *map(jax.typeof, leaves))
        if shapes not in by_shapes:
            trace, result = trace_of(function, *args)
            by_shapes[shapes] = _executable(Program.of(trace)), jax.tree.structure(result)
        executable, result_structure = by_shapes[shapes]
        return jax.tree.unflatten(result_structure, executable(*leaves))

    return call


@functools.lru_cache(maxsize=EXECUTABLES_KEPT)
def _executable(program: Program) -> Callable[..., Any]:
    evaluate = core.jaxpr_as_fun(program.trace)

    def ntkspec_program(*leaves: jax.Array) -> list[jax.Array]:
        return evaluate(*leaves)

    return jax.jit(ntkspec_program)


class _Reader:
    """Turns a jaxpr into text that is free of names and addresses."""

    def __init__(self) -> None:
        self.handles: list[object] = []
        self._seen: dict[int, str] = {}

    def text(self, value: object) -> str:
        if value is None or isinstance(value, str | np.dtype):
            return str(value)
        if isinstance(value, int | float | complex):
            return repr(value)
        if isinstance(value, tuple | list):
            return f"({','.join(map(self.text, value))})"
        if isinstance(value, core.ClosedJaxpr | core.Jaxpr):
            if id(value) not in self._seen:
                self._seen[id(value)] = _hash("\n".join(self._lines(value)).encode())
            return self._seen[id(value)]
        if hasattr(value, "dtype") and hasattr(value, "__array__"):  # An abstract value is none.
            return _array_text(value)
        self.handles.append(value)
        return _ADDRESS.sub("", repr(value))

    def _lines(self, jaxpr: Any) -> Iterator[str]:
        numbers: dict[core.Var, int] = {}

        def name(atom: core.Var | core.Literal) -> str:
            if isinstance(atom, core.Literal):
                return f"{_array_text(atom.val)}:{atom.aval}"
            if atom not in numbers:
                numbers[atom] = len(numbers)
                return f"new:{atom.aval}"
            return str(numbers[atom])

        yield self.text(list(getattr(jaxpr, "consts", ())))
        yield " ".join(map(name, [*jaxpr.constvars, *jaxpr.invars]))
        for equation in jaxpr.eqns:
            yield equation.primitive.name
            # The settings under which it was traced are those under which it will be compiled.
            self.handles.append(equation.ctx)
            if equation.primitive.name.startswith(("random_", "threefry")):
                with equation.ctx.manager:
                    is_default = jax.threefry_partitionable.value
                yield from () if is_default else ["not partitionable"]
            yield " ".join(map(name, [*equation.invars, *equation.outvars]))
            yield from (f"{key}={self.text(value)}" for key, value in parameters(equation).items())
        yield " ".join(map(name, jaxpr.outvars))


def _array_text(array: Any) -> str:
    if hasattr(array, "dtype") and jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key):
        array = jax.random.key_data(array)
    values = np.asarray(array)
    return f"{values.dtype}{values.shape}{_hash(values.tobytes())}"


def _hash(content: bytes) -> str:
    return hashlib.blake2b(content, digest_size=16).hexdigest()
