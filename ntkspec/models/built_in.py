"""`MLP`, `TwoLayerReLU`, and either of them behind `FourierFeatures`."""

from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp

from ntkspec.backend import hardware
from ntkspec.backend.arrays import PyTree
from ntkspec.backend.precision import is_traced, training_dtype, working_in
from ntkspec.boundary import memory
from ntkspec.domains.points import any_rows, near_unit, unit_rows
from ntkspec.kernels.kernel import Kernel
from ntkspec.kernels.torus import TorusKernel
from ntkspec.models import inputs
from ntkspec.models.model import Filter, Library, Model, Options, marks, selected
from ntkspec.networks.fourier_features import FourierFeatures
from ntkspec.networks.mlp import MLP
from ntkspec.networks.two_layer import TwoLayerReLU, Units

COPIES = 10  # of the parameters that a run holds: start, change, gradient, optimiser, temporaries
COPIES_TO_DRAW = 2  # on the default device. A run may then be split, and has its own check.


class BuiltIn(Model):
    """A network of this package."""

    is_built_in = is_pointwise = True

    def __init__(self, given: MLP | TwoLayerReLU | FourierFeatures) -> None:
        super().__init__(given, repr(given))
        self.embeds = isinstance(given, FourierFeatures)
        self.core = given.network if isinstance(given, FourierFeatures) else given
        self.two_layer = self.core if isinstance(self.core, TwoLayerReLU) else None

    def init(self, key: jax.Array, example: PyTree, options: Options) -> PyTree:
        width, dtype, input_dim = options.width, training_dtype(options.dtype), example.shape[1]
        if width is None:
            raise ValueError(f"{self.name} needs a width: pass width=...")
        rows = input_dim + 2
        if isinstance(self.core, MLP):
            rows += (self.core.depth - 1) * width + self.core.outputs
        size, what = float(width) * rows * dtype.itemsize, f"{self.name} at width={width:,}"
        memory.require(COPIES * size, what, "lower the width")
        memory.require(COPIES_TO_DRAW * size, what, "lower the width", hardware.room())
        with working_in(dtype):  # These networks draw the same numbers in both precisions.
            return self.core.init(key, input_dim, width)

    def apply(self, params: PyTree, x: PyTree) -> jax.Array:
        return self.core.apply(params, x)

    def for_optimizer(self, trained: PyTree) -> PyTree:
        return trained.w if self.two_layer else trained

    def readings(self, x: object, points: int | None) -> Iterator[inputs.InputReading]:
        yield inputs.InputReading(self._rows(x, "x", normalise=True))

    def read_like(self, x: object, example: PyTree, name: str) -> PyTree:
        return inputs.like(
            self._rows(x, name, normalise=not is_traced(example) and near_unit(example)),
            example,
            name,
        )

    def _rows(self, x: Any, name: str, normalise: bool) -> Any:
        """The inputs as the first trained layer sees them."""
        if self.embeds:
            return self.given.features(x)
        if is_traced(x):
            return jnp.reshape(jnp.asarray(x, float), (len(x), -1))
        if self.two_layer:
            return unit_rows(x, name)
        rows = any_rows(x, name)
        return unit_rows(rows) if normalise and near_unit(rows) else rows

    def kernel(self, input_dim: int) -> Kernel | TorusKernel:
        return self.given.ntk


class BuiltIns(Library):
    """The signs of a `TwoLayerReLU` are never trained."""

    def adopt(self, given: object) -> Model | None:
        return BuiltIn(given) if isinstance(given, MLP | TwoLayerReLU | FourierFeatures) else None

    def untrained(self, variables: PyTree, trace: Callable[[], object]) -> list[bool]:
        return marks(variables, lambda node: isinstance(node, Units), lambda _: [False, True])

    def select(self, trainable: Filter, variables: PyTree) -> list[bool] | None:
        if isinstance(variables, Units) and selected(trainable, variables)[1]:
            raise ValueError(
                "TwoLayerReLU's signs `a` cannot be trained: MLP(1) trains both layers"
            )
        return None


LIBRARY = BuiltIns()
