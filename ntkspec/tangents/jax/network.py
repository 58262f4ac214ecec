"""`JaxNetwork`: a network that JAX can trace, and so can also train."""

import functools
import itertools
import math
from collections.abc import Hashable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from ntkspec.backend import programs
from ntkspec.backend.arrays import Leaves, PyTree
from ntkspec.backend.precision import is_traced, rounding_of, working_in
from ntkspec.boundary.layout import Layout
from ntkspec.models import inputs, libraries
from ntkspec.models.model import Model, is_array, is_inexact, paths
from ntkspec.models.modes import Mode
from ntkspec.tangents import network
from ntkspec.tangents.jacobian import Verdict
from ntkspec.tangents.jax.point_axes import keeps_points_apart
from ntkspec.tangents.network import Network
from ntkspec.tangents.rows import flattened

CHECKSUM_PRIME = 65_521  # Round numbers have only zeros in their low bits.


class Effects(NamedTuple):
    """What a step of training does beside giving outputs.

    Attributes:
        written_at: The positions of the leaves that it writes to.
        reads_state: Whether the outputs depend on those.
        draws: Whether it draws random numbers, from the step's key or by a count of its own.
    """

    written_at: list[int]
    reads_state: bool
    draws: bool


class JaxNetwork(Network):
    """Its float arrays are arguments of compiled code. All other leaves, masks too, are constants
    of it, since `apply` may branch on them.

    In a run, the `fixed` leaves are followed by the number of the step, which chooses its key.
    """

    def apply(self, trained: Leaves, fixed: Leaves, x: PyTree) -> jax.Array:
        """The outputs, of shape (points, outputs)."""
        return self._as_rows(self._outputs(trained, fixed, x))

    def _as_rows(self, outputs: jax.Array) -> jax.Array:
        real = jnp.stack([outputs.real, outputs.imag], -1) if jnp.iscomplexobj(outputs) else outputs
        return real.reshape(len(real), -1).astype(self.dtype)

    def _outputs(self, trained: Leaves, fixed: Leaves, x: PyTree) -> jax.Array:
        outputs, _ = self._call(trained, fixed, x)
        outputs = jnp.asarray(outputs) if isinstance(outputs, list) else outputs
        if not hasattr(outputs, "shape"):
            raise TypeError(
                f"the output is a {type(outputs).__name__}, and must be one array: pass a function "
                "that picks it out, as in (init, apply)"
            )
        return jnp.asarray(self._by_point(outputs, inputs.count(x)))

    def _call(self, trained: Leaves, fixed: Leaves, x: PyTree) -> tuple[Any, dict[int, jax.Array]]:
        """What the model gives, and by their positions the leaves that it has written to."""
        model, count = self.model, len(self.variables.fixed_at)
        variables, step = self.whole(trained, fixed[:count]), fixed[count:]
        params = model.present(variables)
        with jax.numpy_rank_promotion("allow"):
            if model.mode is Mode.AS_WRITTEN:
                return model.outputs(params, x), {}
            # Each batch of a linearisation has a mask of its own, and keeps it.
            number = step[0] if step else 0 if self.batch_size is None else _checksum(x)
            for library in libraries.imported():
                if model.mode is Mode.INFERENCE:
                    params = library.in_inference_mode(params)
                elif self.batch_size is not None:
                    library.redrawn(params, number)
            before = _by_path(model.variables_of(params))
            if model.term is None:
                key = jax.random.fold_in(jax.random.key(self.variables.seed), number)
                outputs, params = model.apply_in_mode(params, x, key)
            else:
                outputs = model.outputs(params, x)
        after = _by_path(model.variables_of(params))
        changed = {path for path, leaf in before.items() if _is_new(after.get(path), leaf)}
        return outputs, {i: after[p] for i, p in enumerate(paths(variables)) if p in changed}

    def present(self, trained: Leaves, state: Leaves) -> PyTree:
        """Its state is in JAX's arrays, since a layer writes traced values to those."""
        return super().present(trained, list(map(jnp.array, state)))

    def at_step(self, state: Leaves, fixed: Leaves, step: jax.Array) -> Leaves:
        """What `apply` takes as `fixed` at that step of a run, which has come to that state."""
        now = dict(zip(self.variables.written_at, state, strict=True))
        return [
            *(now.get(i, leaf) for i, leaf in zip(self.variables.fixed_at, fixed, strict=True)),
            step,
        ]

    def state_after(self, trained: Leaves, fixed: Leaves, x: PyTree) -> Leaves:
        """The leaves that a pass writes to, after that over a batch."""
        before = dict(zip(self.variables.fixed_at, fixed, strict=False))
        after = before | self._call(trained, fixed, x)[1]
        return [jnp.asarray(after[i], before[i].dtype) for i in self.variables.written_at]

    @functools.cached_property
    def effects(self) -> Effects:
        """What a step does beside giving outputs."""
        written: list[int] = []

        def call(step: jax.Array, trained: Leaves, fixed: Leaves, x: PyTree) -> PyTree:
            outputs, state = self._call(trained, [*fixed, step], x)
            written.extend(state)
            return outputs

        with working_in(self.dtype):
            given = np.uint32(0), self.trained, self.fixed, self.input_shapes(self.points)
            trace, _ = programs.trace_of(call, *given)
        places = dict(zip(self.variables.fixed_at, itertools.count(1 + len(self.trained))))
        counts = [i for i in written if not is_inexact(self.variables.leaves[i])]
        is_random = any(e.primitive.name == "random_bits" for e in programs.equations(trace))
        return Effects(
            written_at=written,
            reads_state=programs.depends_on(trace, [places[i] for i in written if i in places]),
            draws=is_random and (bool(counts) or programs.depends_on(trace, [0])),
        )

    @property
    def draws(self) -> bool:
        return self.model.mode is Mode.TRAINING and self.effects.draws

    @property
    def is_training(self) -> bool:
        """A count or a cache that no output reads is no sign of it."""
        if self.draws or not self.variables.written_at:
            return self.draws
        return self.effects.reads_state or not self.is_pointwise

    def traced_inputs(self) -> PyTree:
        """The inputs as JAX's arrays. Call it in the working precision."""
        return jax.tree.map(jnp.asarray, inputs.cast(self.x, self.dtype))

    def input_shapes(self, points: int) -> PyTree:
        """The shapes and dtypes of that many inputs."""

        def abstract(leaf: np.ndarray) -> jax.ShapeDtypeStruct:
            dtype = jax.dtypes.canonicalize_dtype(self.dtype if is_inexact(leaf) else leaf.dtype)
            return jax.ShapeDtypeStruct((points, *leaf.shape[1:]), dtype)

        with working_in(self.dtype):
            return jax.tree.map(abstract, self.x)

    @functools.cached_property
    def _traces(self) -> dict[int, core.ClosedJaxpr]:
        return {}

    def trace_on(self, points: int) -> core.ClosedJaxpr:
        """The model on that many inputs."""
        if points not in self._traces:
            with working_in(self.dtype):
                given = self.trained, self.fixed, self.input_shapes(points)
                self._traces[points] = programs.trace_of(self._outputs, *given)[0]
        return self._traces[points]

    def call_on_own_arrays(self) -> None:
        """Traces the model anew with its variables as they are, for whoever watches its layers."""
        with working_in(self.dtype):
            call = functools.partial(self._outputs, self.trained, self.fixed)
            programs.trace_of(call, self.input_shapes(self.points))

    @property
    def trace(self) -> core.ClosedJaxpr:
        """The model on all the inputs."""
        return self.trace_on(self.points)

    def takes(self, points: int) -> bool:
        try:
            self.trace_on(points)
        except Exception:  # The user's code may raise anything on inputs that it dislikes.
            return False
        return True

    @property
    def takes_one_point(self) -> bool:
        """Whether a point alone gets as many outputs as it does among the others."""
        return (
            self.takes(1)
            and self.trace_on(1).out_avals[0].size * self.points == self.trace.out_avals[0].size
        )

    def at_point(self, trained: Leaves, fixed: Leaves, point: PyTree) -> jax.Array:
        """The outputs for a batch of one point. The model's own code, often slow, runs once."""
        (outputs,) = core.jaxpr_as_fun(self.trace_on(1))(*trained, *fixed, *jax.tree.leaves(point))
        return self._as_rows(outputs)[0]

    @functools.cached_property
    def layout(self) -> Layout:
        (result,) = self.trace.out_avals
        return self._layout_of(result.shape, jnp.issubdtype(result.dtype, jnp.complexfloating))

    @property
    def output_shape(self) -> tuple[int, ...]:
        return self.trace.out_avals[0].shape[1:]

    def operations(self, name: str) -> list[Any]:
        """The operations of `apply` whose primitive's name starts with `name`."""
        return [e for e in programs.equations(self.trace) if e.primitive.name.startswith(name)]

    @functools.cached_property
    def rounding(self) -> float:
        narrowed = [
            cast.outvars[0].aval.dtype
            for cast in self.operations("convert_element_type")
            if cast.invars[0].aval.dtype == self.dtype and cast.invars[0].aval.ndim
        ]
        return max(map(rounding_of, [self.dtype, *narrowed]))

    @functools.cached_property
    def has_custom_pass_back(self) -> bool:
        return bool(self.operations("custom_vjp"))

    @property
    def cotangent_size(self) -> float:
        """That at which to take a pass back. A custom one may clip, and is linear only near 0."""
        return self.rounding if self.has_custom_pass_back else 1.0

    @functools.cached_property
    def gradient_at_a_point(self) -> tuple[programs.Program, Leaves]:
        """That of a weighted sum of one point's outputs; and the traced values that it closes over.

        The program takes those, the trained and fixed leaves, the point, and last the weights.
        """
        if self._proved_gradient:
            return self._proved_gradient[0], []
        size = self.cotangent_size

        def gradient(trained: Leaves, fixed: Leaves, point: PyTree, weights: jax.Array) -> Leaves:
            _, backward = jax.vjp(lambda at: self.at_point(at, fixed, point), list(trained))
            if size == 1:
                return backward(weights)[0]
            return [leaf / size for leaf in backward(size * weights)[0]]

        weights = jax.ShapeDtypeStruct((self.layout.outputs,), self.dtype)
        with working_in(self.dtype):
            given = self.trained, self.fixed, self.input_shapes(points=1), weights
            trace, closure = programs.without_traced(programs.trace_of(gradient, *given)[0])
        program = programs.Program.of(trace)
        if not closure and self.is_proved_pointwise:
            self._proved_gradient.append(program)
        return program, closure

    @property
    def has_rows(self) -> bool:
        """Whether `gradient_at_a_point` gives the rows of its Jacobian."""
        return bool(self._proved_gradient) or self.is_pointwise

    @functools.cached_property
    def _proved_gradient(self) -> list[programs.Program]:
        """Holds that program once any network of its `identity` has been proved to have rows."""
        return [] if self.identity is None else _kept_for(self.identity)

    @functools.cached_property
    def identity(self) -> Hashable:
        """Equal for networks with the same outputs and Jacobian on any arrays of their shapes.

        It is None if that cannot be told from the trace and its custom rules.
        """
        if self.has_custom_pass_back or is_traced(*self.trace.consts):
            return None
        with working_in(self.dtype):
            rules = _rules_of(self.operations("custom_jvp"))
        if is_traced(*rules.consts):
            return None
        return *map(programs.Program.of, (self.trace, rules)), *self.variables.trained_at

    def computes_as(self, other: Network) -> bool:
        return isinstance(other, JaxNetwork) and self.identity == other.identity is not None

    @functools.cached_property
    def is_pointwise(self) -> bool:
        if self.batch_size is not None or self.draws:
            return False
        if self.is_proved_pointwise:
            return True
        if not (self.takes_one_point and self.takes(min(self._most_points, self.points))):
            return False
        check, x = programs.reusable(self._agrees), inputs.cast(self.x, self.dtype)
        blocks = network.blocks_to_try(self.points, self._most_points)
        with working_in(self.dtype):
            return all(check(self.trained, self.fixed, inputs.take(x, block)) for block in blocks)

    def is_pointwise_under_a_trace(self) -> Verdict:
        """The same under the caller's own jit, vmap or grad. What is not proved is checked."""
        if self.is_proved_pointwise:
            return True
        given = self.trained, self.fixed, self.traced_inputs()
        return self.takes_one_point and self._agrees(*jax.lax.stop_gradient(given))

    @functools.cached_property
    def has_outputs_proved_apart(self) -> bool:
        """Whether the traces show that no output depends on other points, for all parameters."""
        if self.model.is_pointwise or self.points == 1:
            return True
        return self.takes_one_point and keeps_points_apart(
            self.trace, self.trace_on(1), self.points
        )

    @functools.cached_property
    def is_proved_pointwise(self) -> bool:
        """Whether they show it of the gradients too. They do for the usual layers."""
        # A custom rule shows only in the derivative's trace.
        has_rules = (
            self.points > 1 and not self.model.is_pointwise and self.operations("custom_jvp")
        )
        if not (has_rules and self.has_outputs_proved_apart):
            return self.has_outputs_proved_apart
        with working_in(self.dtype):
            traces = self.trace, self.trace_on(1)
            many, one = (_differentiated(trace, len(self.trained)) for trace in traces)
        return keeps_points_apart(many, one, self.points)

    def _agrees(self, trained: Leaves, fixed: Leaves, x: PyTree) -> jax.Array:
        """Whether a batch's outputs and a random Jᵀ u are those of its points alone."""
        shapes = [(inputs.count(x), self.layout.outputs), *(leaf.shape for leaf in trained)]
        u, *noise = _random_arrays(shapes, self.dtype)

        def outputs_and_gradient(alone: bool, at: Leaves) -> tuple[jax.Array, Leaves]:
            def outputs(leaves: Leaves) -> jax.Array:
                if not alone:
                    return self.apply(leaves, fixed, x)
                points = jax.tree.map(lambda leaf: leaf[:, None], x)
                return jax.vmap(functools.partial(self.at_point, leaves, fixed))(points)

            found, backward = jax.vjp(outputs, at)
            (gradient,) = backward(self.cotangent_size * u)
            return found, [flattened(gradient)]  # One vector compiles sooner than many leaves.

        def agrees_after(jolt: jax.Array) -> jax.Array:
            together, apart = (functools.partial(outputs_and_gradient, a) for a in (False, True))
            moved = network.jolted(list(map(jnp.asarray, trained)), noise, jolt)
            share = network.share_allowed(self.rounding)
            return network.agree(together, apart, moved, (share, share))

        return jax.lax.map(agrees_after, jnp.array([0, network.JOLT], self.dtype)).all()

    @property
    def is_traced(self) -> bool:
        return is_traced(*self.variables.leaves, *jax.tree.leaves(self.x), *self.trace.consts)

    @functools.cached_property
    def _activations_per_point(self) -> int:
        points, total = self.points, 0
        for equation in programs.equations(self.trace):
            shapes = (getattr(result.aval, "shape", ()) for result in equation.outvars)
            sizes = [math.prod(s) for s in shapes if any(size % points == 0 for size in s)]
            total += sum(sizes)
        return max(1, total // points)


def require_traceable(model: Model | None) -> None:
    """Refuses a model of another framework, for a call that traces it."""
    if model is not None and model.framework != "jax":
        raise TypeError(
            "JAX cannot trace a PyTorch module, and train, sweep and measure_decay are optax's "
            "loops. Train it in your own loop, where curvature, balance, equalize and "
            "KernelMonitor serve it, or with gauss_newton"
        )


def traceable(network: Network) -> JaxNetwork:
    """The network, for a call that traces it; or an error that says which calls do not."""
    require_traceable(network.model)
    assert isinstance(network, JaxNetwork)
    return network


def _by_path(variables: PyTree) -> dict[str, Any]:
    return dict(zip(paths(variables), jax.tree.leaves(variables), strict=True))


def _is_new(after: Any, before: Any) -> bool:
    return (
        after is not before
        and is_array(before)
        and np.shape(after) == before.shape
        and after is not None
    )


def _checksum(x: PyTree) -> jax.Array:
    """A number that differs between batches, and is the same on any devices."""
    floats = (jnp.asarray(leaf, jnp.float32) for leaf in jax.tree.leaves(x))
    bits = (jax.lax.bitcast_convert_type(leaf, jnp.uint32) % CHECKSUM_PRIME for leaf in floats)
    return functools.reduce(jnp.add, (each.sum(dtype=jnp.uint32) for each in bits))


def _differentiated(trace: core.ClosedJaxpr, trained: int) -> core.ClosedJaxpr:
    """The trace of its derivative in its first `trained` arguments."""

    def tangents(*leaves: jax.Array) -> PyTree:
        moving, others = leaves[:trained], leaves[trained:]
        return jax.jvp(lambda *moved: core.jaxpr_as_fun(trace)(*moved, *others), moving, moving)

    return programs.trace_of(tangents, *programs.arguments_of(trace))[0]


def _rules_of(calls: list[Any]) -> core.ClosedJaxpr:
    """The trace of some operations' derivatives, each by itself. The calls' own traces hide it."""

    def tangents(call: core.JaxprEqn, operands: list[jax.Array]) -> PyTree:
        parameters = call.primitive.get_bind_params(call.params)
        floats = {i: operand for i, operand in enumerate(operands) if is_inexact(operand)}

        def called(moved: dict[int, jax.Array]) -> PyTree:
            return call.primitive.bind(*(dict(enumerate(operands)) | moved).values(), **parameters)

        return jax.jvp(called, (floats,), (floats,))

    shapes = [[jax.ShapeDtypeStruct(v.aval.shape, v.aval.dtype) for v in c.invars] for c in calls]
    return programs.trace_of(lambda *given: list(map(tangents, calls, given)), *shapes)[0]


@functools.lru_cache(maxsize=programs.EXECUTABLES_KEPT)
def _kept_for(identity: Hashable) -> list[programs.Program]:
    return []


def _random_arrays(shapes: list[tuple[int, ...]], dtype: np.dtype) -> list[jax.Array]:
    """From one draw, since each takes long to compile."""
    ends = list(itertools.accumulate(map(math.prod, shapes)))
    parts = jnp.split(jax.random.uniform(jax.random.key(0), (ends[-1],), dtype, -1, 2), ends[:-1])
    return [part.reshape(shape) for part, shape in zip(parts, shapes, strict=True)]
