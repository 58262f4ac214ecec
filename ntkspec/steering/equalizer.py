"""`Equalizer`: a squared loss with a gain for each degree."""

import itertools
import operator
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from ntkspec.backend.arrays import Array
from ntkspec.backend.precision import is_traced
from ntkspec.boundary import arguments
from ntkspec.boundary.tables import Table, Tabular
from ntkspec.domains import Sphere, Torus
from ntkspec.domains.box import Box
from ntkspec.models import libraries
from ntkspec.steering.waves import Waves

FLOOR = 1e-5  # of the largest eigenvalue. It bounds the gains.


def strength_of(given: object) -> float:
    """From a `strength` argument."""
    if (strength := arguments.number("strength", given, zero=True)) > 1:
        raise ValueError(f"strength={strength:g} must be from 0 to 1")
    return strength


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False, repr=False)
class Equalizer(Tabular):
    """A squared loss with a gain for each degree, from `equalize`.

    It is a pytree. Pass it to your jitted step as an argument, and a fresh one on the same points
    compiles nothing, whatever its strength.

    Attributes:
        domain: The domain.
        strength: From 0, for the plain loss, to 1, under which all degrees are equally fast.
    """

    domain: Box | Torus | Sphere = field(metadata={"static": True})
    strength: Any
    shape: tuple[int, ...] = field(metadata={"static": True})  # that the points came in
    points: Array  # (points, coordinates)
    waves: Waves
    shares: Array  # of all functions on the points, that get each degree's gain
    relative: Array  # The eigenvalues over the largest, which float32 can hold at any scale.
    largest: Any

    @property
    def degrees(self) -> np.ndarray:
        """0, 1, …, up to the highest that has a gain of its own."""
        return np.arange(len(self.relative))

    @property
    def eigenvalues(self) -> Array:
        """λ_k, from which the gains are made, as (degrees,)."""
        return self.largest * self.relative

    @property
    def gains(self) -> Array:
        """g_k ∝ (λ_k / λ_max + 1e-5)^−strength, as (degrees,).

        Their mean over all the waves is 1, so white noise keeps its loss.
        """
        return self._gains_at(self.strength)

    def _gains_at(self, strength: Any) -> Array:
        return (self.relative + FLOOR) ** -strength / self.mean_gain(strength)

    def mean_gain(self, strength: Any) -> Any:
        """The mean of (λ_k / λ_max + 1e-5)^−strength over the waves, which `gains` are divided by.

        :meta private:
        """
        return ((self.relative + FLOOR) ** -strength * self.shares).sum()

    def loss(self, outputs: ArrayLike, y: ArrayLike, strength: ArrayLike | None = None) -> Any:
        """½ Σ_k g_k · (the mean square of outputs − y in degree k, summed over the channels).

        At strength 0 it is ½ mean ‖outputs − y‖². It works under `jax.jit` and `jax.grad`.
        For PyTorch's tensors it is a tensor, and `backward()` goes through it.

        Args:
            outputs: A row for each point, in the order of `x`; or in the grid's own shape, as in
                (height, width, channels). They may be complex.
            y: The targets, in either of those shapes, or one number for all. Those of a point of
                weight 0 are ignored, and may be NaN.
            strength: One in place of its own, to fade it from step to step. It may be traced.

        Returns:
            A scalar.
        """
        if strength is not None and not is_traced(strength):
            strength = strength_of(strength)
        if isinstance(y, np.ndarray | list | tuple) and not is_traced(self.waves.weights):
            y = self._checked("y", y)  # Other libraries would refuse the NaN that it takes out.
        for library in libraries.imported():
            if (loss := library.call_jax(_loss, (self, strength), outputs, y)) is not None:
                return loss
        values, targets = self._by_point("outputs", outputs), self._by_point("y", y)
        if targets.ndim and targets.shape != values.shape:
            raise ValueError(
                f"outputs has shape {np.shape(outputs)}, and y has {np.shape(y)}: both need the "
                "same number of channels"
            )
        residual = jnp.where(self.waves.weights[:, None] > 0, values - targets, 0)
        if jnp.iscomplexobj(residual):
            residual = jnp.hstack([residual.real, residual.imag])
        squares, rest = self.waves.squares(residual)
        gains = jnp.asarray(
            self._gains_at(self.strength if strength is None else strength), residual.dtype
        )
        by_wave = gains.at[self.waves.degrees].get(mode="clip")
        return (jnp.sum(by_wave * squares) + self.waves.gain_of_rest(gains) * rest) / 2

    def _checked(self, name: str, values: Any) -> np.ndarray:
        """Values from the host, which may be NaN only where the weight is 0."""
        weights = self.waves.weights
        if not is_traced(weights):
            return arguments.without_missing(name, values, np.asarray(weights))[0]
        # Any weight may turn out to be 0. If that of a NaN does not, the loss is NaN.
        array, is_missing = arguments.without_missing(name, values, np.zeros(len(weights)))
        return np.where(is_missing, np.nan, array)

    def _by_point(self, name: str, values: Any) -> jax.Array:
        is_jax = isinstance(values, jax.Array) or is_traced(values)
        array = jnp.asarray(values if is_jax else self._checked(name, values))
        # Integers would wrap around, and half precision has no fast transform.
        array = array.astype(jnp.promote_types(array.dtype, jnp.float32))
        points = len(self.waves.weights)
        if not array.ndim and name == "y":
            return array
        has_points = points in itertools.accumulate(array.shape, operator.mul)
        is_in_shape = len(self.shape) == 1 or array.shape[: len(self.shape)] == self.shape
        if not (has_points and (is_in_shape or array.shape[:1] == (points,))):
            raise ValueError(
                f"{name} has shape {array.shape}: it needs the {points:,} points first, as one "
                "axis or in the grid's shape, and then any channels"
            )
        return array.reshape(points, -1)

    def table(self) -> Table:
        columns = np.asarray(self.eigenvalues), np.asarray(self.gains)
        rows = list(zip(self.degrees, *columns, strict=True))
        title = f"Equalizer on {self.domain}, at strength {float(self.strength):g}"
        return Table(title, ("degree", "eigenvalue", "gain"), rows)


def _loss(settings: tuple[Equalizer, Any], outputs: jax.Array, y: jax.Array) -> jax.Array:
    equalizer, strength = settings
    return equalizer.loss(outputs, y, strength)
