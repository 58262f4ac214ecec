"""`JaxNetwork`: a network that JAX can trace, and so can also train."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core
from jax.sharding import Mesh

from ntkspec.backend import programs
from ntkspec.backend.arrays import Leaves, PyTree
from ntkspec.backend.precision import is_traced, rounding_of, working_in
from ntkspec.boundary.layout import Layout
from ntkspec.networks import independence, inputs
from ntkspec.networks.jax_linearisation import JaxLinearisation
from ntkspec.networks.network import Network
from ntkspec.networks.trainable import is_inexact


class JaxNetwork(Network):
    """Its float arrays are arguments of compiled code. All other leaves, masks too, are constants
    of it, since `apply` may branch on them."""

    @classmethod
    def linearise(cls, networks: Sequence[Network], mesh: Mesh | None) -> JaxLinearisation:
        return JaxLinearisation([network.in_jax() for network in networks], mesh)

    def in_jax(self) -> "JaxNetwork":
        return self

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
        return jnp.asarray(self._by_point(outputs, inputs.count(x)))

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
    def is_pointwise(self) -> bool:
        return independence.is_proved(self) or independence.is_observed(self, self._most_points)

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
