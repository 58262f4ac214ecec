"""`Network`: the one form of a finite network that everything below the public calls sees."""

import dataclasses
import functools
import math
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from ntkspec.backend import programs
from ntkspec.backend.arrays import Array, Leaves, PyTree
from ntkspec.backend.precision import is_traced, rounding_of, working_in
from ntkspec.boundary.layout import Layout
from ntkspec.networks import independence, inputs
from ntkspec.networks.model import Model
from ntkspec.networks.trainable import is_inexact

# Of all operations' results in one pass. The compiler fuses most, and so holds far fewer.
ACTIVATIONS_AT_ONCE = 2**26
SAMPLE_POINTS = 32


@dataclass(frozen=True, eq=False)
class Variables:
    """What a file can keep of a finite network: everything but its code and its inputs.

    Attributes:
        leaves: Every leaf of its variables, with the float arrays in the working precision.
        trained_at: The positions of those that are trained.
        seed: What it was drawn from.
        width: That of a built-in network.
    """

    leaves: list[Any]
    trained_at: list[int]
    seed: int
    width: int | None

    @property
    def dtype(self) -> np.dtype:
        """The working precision."""
        return np.finfo(self.leaves[self.trained_at[0]].dtype).dtype

    @property
    def trained(self) -> list[Array]:
        """The trained leaves."""
        return [self.leaves[i] for i in self.trained_at]

    @property
    def size(self) -> int:
        """How many real numbers are trained."""
        return sum(2 * leaf.size if jnp.iscomplexobj(leaf) else leaf.size for leaf in self.trained)

    @functools.cached_property
    def fixed_at(self) -> list[int]:
        """The positions of the float arrays that are not trained."""
        floats = {i for i, leaf in enumerate(self.leaves) if is_inexact(leaf)}
        return sorted(floats - set(self.trained_at))

    def on_host(self) -> "Variables":
        """The same with NumPy's float arrays, which keep float64 whatever JAX's setting is."""
        leaves = [np.asarray(leaf) if is_inexact(leaf) else leaf for leaf in self.leaves]
        return dataclasses.replace(self, leaves=leaves)

    def after(self, trained: Leaves) -> "Variables":
        """The same with other values in the trained leaves."""
        return dataclasses.replace(self, leaves=_filled(self.leaves, self.trained_at, trained))


@dataclass(frozen=True, eq=False)
class Network:
    """A model with its variables drawn, on some inputs `x` that it has read.

    Its float arrays are arguments of compiled code, as two lists: `trained` and `fixed`. All other
    leaves, masks too, are constants of it, since `apply` may branch on them.
    """

    model: Model
    structure: jax.tree_util.PyTreeDef
    variables: Variables
    x: PyTree

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        """Leaves out the cached trace, so that a run can be pickled."""
        return Network, (self.model, self.structure, self.variables.on_host(), self.x)

    @property
    def dtype(self) -> np.dtype:
        """The working precision."""
        return self.variables.dtype

    @property
    def points(self) -> int:
        """The number of inputs."""
        return inputs.count(self.x)

    @property
    def trained(self) -> list[Array]:
        """The trained leaves, at the start."""
        return self.variables.trained

    @property
    def fixed(self) -> list[Array]:
        """The float arrays that stay as they are."""
        return [self.variables.leaves[i] for i in self.variables.fixed_at]

    def whole(self, trained: Leaves, fixed: Leaves | None = None) -> PyTree:
        """The model's own pytree of variables."""
        own = self.variables
        leaves = _filled(own.leaves, own.trained_at, trained)
        leaves = _filled(leaves, own.fixed_at, self.fixed if fixed is None else fixed)
        return jax.tree.unflatten(self.structure, leaves)

    def present(self, trained: Leaves) -> PyTree:
        """The variables as the network's library has them."""
        return self.model.present(self.whole(trained))

    def read_params(self, params: PyTree) -> tuple[Leaves, Leaves]:
        """The trained and the fixed leaves of all the user's variables, or of the trained ones."""
        own, given = self.variables, jax.tree.leaves(self.model.variables_of(params))
        if len(given) == len(own.trained_at):
            given = _filled(own.leaves, own.trained_at, given)
        found, wanted = ([np.shape(leaf) for leaf in each] for each in (given, own.leaves))
        if found != wanted:
            raise ValueError(f"params has leaves of the shapes {found}, and the network {wanted}")
        trained, fixed = (
            [np.array(given[i], own.leaves[i].dtype) for i in positions]
            for positions in (own.trained_at, own.fixed_at)
        )
        return trained, fixed

    def for_optimizer(self, trained: Leaves) -> PyTree:
        """Trained leaves in the pytree that a mask for optax is written against."""
        leaves = _filled([None] * self.structure.num_leaves, self.variables.trained_at, trained)
        return self.model.for_optimizer(jax.tree.unflatten(self.structure, leaves))

    def apply(self, trained: Leaves, fixed: Leaves, x: PyTree) -> jax.Array:
        """The outputs, of shape (points, outputs)."""
        return self._as_rows(self._outputs(trained, fixed, x))

    def _as_rows(self, outputs: jax.Array) -> jax.Array:
        real = jnp.stack([outputs.real, outputs.imag], -1) if jnp.iscomplexobj(outputs) else outputs
        return real.reshape(len(real), -1).astype(self.dtype)

    def _outputs(self, trained: Leaves, fixed: Leaves, x: PyTree) -> jax.Array:
        with jax.numpy_rank_promotion("allow"):
            outputs = self.model.apply(self.whole(trained, fixed), x)
        outputs = jnp.asarray(outputs) if isinstance(outputs, list) else outputs
        if not hasattr(outputs, "shape"):
            raise TypeError(
                f"the output is a {type(outputs).__name__}, and must be one array: pass a function "
                "that picks it out, as in (init, apply)"
            )
        points = inputs.count(x)
        if outputs.shape[:1] != (points,):
            if points > 1:
                raise ValueError(
                    f"the function gave the shape {outputs.shape} for {points} points: it "
                    "needs one output per point, or a row of them, so wrap a function of one "
                    "point in jax.vmap"
                )
            outputs = outputs[None]  # It has squeezed the only point's axis away.
        return jnp.asarray(outputs)

    def on(self, x: object, name: str = "x") -> "Network":
        """The same network on further inputs of the user's, which must be like its own."""
        return dataclasses.replace(self, x=self.model.read_like(x, self.x, name))

    def after(self, trained: Leaves) -> "Network":
        """The same network with other values in the trained leaves."""
        return dataclasses.replace(self, variables=self.variables.after(trained))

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

    @property
    def trace(self) -> core.ClosedJaxpr:
        """The model on all the inputs."""
        return self.trace_on(self.points)

    def takes(self, points: int) -> bool:
        """Whether the model runs on that many inputs. One of a graph, say, takes just its own."""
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

    def sample(self, points: int = SAMPLE_POINTS) -> "Network":
        """The same network on a few of its points, or on all if it takes no fewer."""
        few = dataclasses.replace(self, x=inputs.sample(self.x, points))
        is_any_size = self.model.is_pointwise or few.points == self.points
        return few if is_any_size or few.takes(few.points) else self

    def at_point(self, trained: Leaves, fixed: Leaves, point: PyTree) -> jax.Array:
        """The outputs for a batch of one point. The model's own code, often slow, runs once."""
        (outputs,) = core.jaxpr_as_fun(self.trace_on(1))(*trained, *fixed, *jax.tree.leaves(point))
        return self._as_rows(outputs)[0]

    @functools.cached_property
    def layout(self) -> Layout:
        """That of the outputs."""
        (result,) = self.trace.out_avals
        shape = result.shape[1:] if math.prod(result.shape[1:]) > 1 else ()
        is_complex = bool(jnp.issubdtype(result.dtype, jnp.complexfloating))
        return Layout(self.points, shape, self.model.term, is_complex)

    def require_one_output(self, call: str) -> None:
        """Refuses a network with several outputs."""
        if (outputs := self.layout.outputs) > 1:
            raise ValueError(
                f"{call} needs one output per point, and the network has {outputs}: pick one"
            )

    def operations(self, name: str) -> list[Any]:
        """The operations of `apply` whose primitive's name starts with `name`."""
        return [e for e in programs.equations(self.trace) if e.primitive.name.startswith(name)]

    @functools.cached_property
    def rounding(self) -> float:
        """The outputs' relative precision, which is lower if `apply` narrows its floats."""
        narrowed = [
            cast.outvars[0].aval.dtype
            for cast in self.operations("convert_element_type")
            if cast.invars[0].aval.dtype == self.dtype and cast.invars[0].aval.ndim
        ]
        return max(map(rounding_of, [self.dtype, *narrowed]))

    @functools.cached_property
    def is_pointwise(self) -> bool:
        """Whether each point's output and gradient are the same without the others. They are not if
        `apply` takes statistics of its batch, or is written for one number of points."""
        return independence.is_proved(self) or independence.is_observed(self, self._most_points)

    @property
    def is_traced(self) -> bool:
        """Whether it depends on the arguments of an enclosing jit, vmap or grad."""
        return is_traced(*self.variables.leaves, *jax.tree.leaves(self.x), *self.trace.consts)

    @property
    def _most_points(self) -> int:
        return max(1, ACTIVATIONS_AT_ONCE // self._activations_per_point)

    def block_size(self, points: int) -> int:
        """How many of `points` may go through `apply` at once."""
        return points if points <= self._most_points or not self.is_pointwise else self._most_points

    def workspace(self, points: int) -> int:
        """About the bytes that differentiating `apply` takes, on that many points at once."""
        return points * self._activations_per_point * self.dtype.itemsize

    @functools.cached_property
    def _activations_per_point(self) -> int:
        points, total = self.points, 0
        for equation in programs.equations(self.trace):
            shapes = (getattr(result.aval, "shape", ()) for result in equation.outvars)
            sizes = [math.prod(s) for s in shapes if any(size % points == 0 for size in s)]
            total += sum(sizes)
        return max(1, total // points)


def _filled(leaves: list[Any], positions: list[int], values: Leaves) -> list[Any]:
    replaced = dict(zip(positions, values, strict=True))
    return [replaced.get(i, leaf) for i, leaf in enumerate(leaves)]
