"""`Criterion`: a function of outputs and targets, with its derivatives in the outputs."""

import abc
import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from ntkspec.backend import programs
from ntkspec.backend.arrays import AnyArray, Array, PyTree
from ntkspec.backend.precision import EPS, float64
from ntkspec.models import inputs


@dataclass(frozen=True, eq=False)
class Criterion(abc.ABC):
    """Its methods take and give arrays on the host, with outputs as real (points, outputs).

    Attributes:
        function: Gives a batch's loss, or an array whose mean is that.
        shape: That in which it takes one point's output.
        is_complex: Whether it takes complex outputs, each made of two real ones.
    """

    function: Callable[[Any, Any], Any]
    shape: tuple[int, ...]
    is_complex: bool = False

    @property
    def outputs(self) -> int:
        """How many real ones a point has."""
        return math.prod(self.shape) * (2 if self.is_complex else 1)

    @property
    def rounding(self) -> float:
        """The relative precision in which it runs."""
        return EPS

    def __call__(self, outputs: AnyArray, y: PyTree) -> AnyArray:
        """The function's result, for the framework's own arrays."""
        whole = outputs[:, ::2] + 1j * outputs[:, 1::2] if self.is_complex else outputs
        return self.function(whole.reshape(len(outputs), *self.shape), y)

    @abc.abstractmethod
    def gives_points(self, y: PyTree) -> bool:
        """Whether its result has a row for each point. It raises whatever the function does."""

    @abc.abstractmethod
    def values(self, outputs: np.ndarray, y: PyTree) -> np.ndarray:
        """The function's result."""

    @abc.abstractmethod
    def gradient(self, outputs: np.ndarray, y: PyTree) -> np.ndarray:
        """That of the batch's loss."""

    @abc.abstractmethod
    def hessian(self, outputs: np.ndarray, y: PyTree) -> Callable[[np.ndarray], np.ndarray]:
        """What multiplies by the Hessian of the batch's loss."""


class JaxCriterion(Criterion):
    """It runs in float64, since a confident softmax has a Hessian below float32's rounding."""

    def __call__(self, outputs: Array, y: PyTree) -> jax.Array:
        with jax.numpy_rank_promotion("allow"):
            result = super().__call__(outputs, y)
        if not isinstance(result, jax.Array) or jnp.iscomplexobj(result):
            raise TypeError(f"loss gave a {type(result).__name__}, and must give real numbers")
        return result

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        """Leaves out the compiled code, so that a result can be pickled."""
        return type(self), (self.function, self.shape, self.is_complex)

    def _gradient(self, outputs: Array, y: PyTree) -> jax.Array:
        return jax.grad(lambda at: self(at, y).mean())(outputs)

    def _hessian_times(self, outputs: Array, y: PyTree, u: Array) -> jax.Array:
        return jax.vjp(lambda at: self._gradient(at, y), outputs)[1](u)[0]

    @functools.cached_property
    def _compiled(self) -> Callable[[Callable[..., jax.Array]], Callable[..., jax.Array]]:
        return functools.cache(programs.reusable)

    def _run(self, function: Callable[..., jax.Array], *arrays: PyTree) -> np.ndarray:
        with float64():
            return np.asarray(self._compiled(function)(*arrays), float)

    def trace_on(self, y: PyTree) -> core.ClosedJaxpr:
        """The function on as many points as there are targets."""
        with float64():
            outputs = jax.ShapeDtypeStruct((inputs.count(y), self.outputs), np.float64)
            return programs.trace_of(self, outputs, y)[0]

    def gives_points(self, y: PyTree) -> bool:
        return self.trace_on(y).out_avals[0].shape[:1] == (inputs.count(y),)

    def values(self, outputs: np.ndarray, y: PyTree) -> np.ndarray:
        return self._run(self, outputs, y)

    def gradient(self, outputs: np.ndarray, y: PyTree) -> np.ndarray:
        return self._run(self._gradient, outputs, y)

    def hessian(self, outputs: np.ndarray, y: PyTree) -> Callable[[np.ndarray], np.ndarray]:
        return functools.partial(self._run, self._hessian_times, outputs, y)
