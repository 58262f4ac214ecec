"""`Loss`: how a point's outputs are compared with its target."""

import abc
from dataclasses import dataclass
from typing import ClassVar

import jax
import numpy as np
import optax
from scipy import special

from ntkspec.backend.arrays import Array
from ntkspec.boundary import arguments
from ntkspec.boundary.layout import Layout

SQUARED = "squared"
NAMES = (SQUARED, "cross_entropy")
PROBABILITIES_WITHIN = 1e-3  # of summing to 1


@dataclass(frozen=True)
class Loss(abc.ABC):
    """A loss for outputs of one layout.

    Attributes:
        is_squared: Whether it is half the residual's squared norm, as the theory needs.
    """

    layout: Layout
    is_squared: ClassVar[bool] = False

    def read(self, name: str, y: object) -> np.ndarray:
        """The user's targets, as (points, outputs)."""
        return self.layout.read(name, y)

    @abc.abstractmethod
    def at_points(self, outputs: Array, y: Array) -> Array:
        """Each point's loss. The arguments' last axis is a point's outputs, and is dropped."""

    @abc.abstractmethod
    def of_best_constant(self, y: np.ndarray, weights: np.ndarray) -> float:
        """The lowest weighted sum that outputs can reach which are the same at every point."""

    def classifies(self, y: np.ndarray) -> bool:
        """Whether the targets stand for classes."""
        return True

    @abc.abstractmethod
    def root_times(self, outputs: np.ndarray, u: np.ndarray) -> np.ndarray:
        """B u at each point, where B Bᵀ is the Hessian of its loss in its outputs."""

    def root_transposed_times(self, outputs: np.ndarray, u: np.ndarray) -> np.ndarray:
        """Bᵀ u at each point, in the shape of u."""
        return self.root_times(outputs, u)


class Squared(Loss):
    """½ ‖f − y‖²."""

    is_squared = True

    def at_points(self, outputs: Array, y: Array) -> Array:
        return optax.l2_loss(outputs, y).sum(axis=-1)

    def of_best_constant(self, y: np.ndarray, weights: np.ndarray) -> float:
        return float(weights @ ((y - np.average(y, 0, weights)) ** 2).sum(axis=1) / 2)

    def classifies(self, y: np.ndarray) -> bool:
        return self.layout.outputs > 1 and bool(np.isin(y, (0, 1)).all())

    def root_times(self, outputs: np.ndarray, u: np.ndarray) -> np.ndarray:
        return u


class Logistic(Loss):
    """log(1 + exp(−y f)), for one output and y = ±1."""

    def read(self, name: str, y: object) -> np.ndarray:
        labels = super().read(name, y)
        if not (np.isin(labels, (-1, 1)).all() or np.isin(labels, (0, 1)).all()):
            raise ValueError(
                f"loss='cross_entropy' on one output needs labels in {name} that are all ±1, "
                "or all 0 or 1: for more classes, give the network an output for each"
            )
        return np.where(labels > 0, 1.0, -1.0)

    def at_points(self, outputs: Array, y: Array) -> Array:
        return jax.nn.softplus(-y * outputs).mean(axis=-1)

    def of_best_constant(self, y: np.ndarray, weights: np.ndarray) -> float:
        shares = np.average([y > 0, y < 0], 1, weights)
        return float(weights.sum() * special.entr(shares).sum(axis=0).mean())

    def root_times(self, outputs: np.ndarray, u: np.ndarray) -> np.ndarray:
        return np.sqrt(special.expit(outputs) * special.expit(-outputs) / self.layout.outputs) * u


class Softmax(Loss):
    """Cross-entropy over the outputs' last axis, averaged over any axes before it."""

    def _by_position(self, values: Array) -> Array:
        return values.reshape(*values.shape[:-1], -1, self.layout.shape[-1])

    def read(self, name: str, y: object) -> np.ndarray:
        targets = super().read(name, y)
        rows = self._by_position(targets)
        wrong = (np.abs(rows.sum(axis=-1) - 1) > PROBABILITIES_WITHIN) | (rows < 0).any(axis=-1)
        if wrong.any():
            raise ValueError(
                f"row {np.argwhere(wrong)[0, 0]} of {name} holds no probabilities: "
                "loss='cross_entropy' needs labels, or rows that are not negative and sum to 1"
            )
        return targets

    def at_points(self, outputs: Array, y: Array) -> Array:
        losses = optax.softmax_cross_entropy(self._by_position(outputs), self._by_position(y))
        return losses.mean(axis=-1)

    def of_best_constant(self, y: np.ndarray, weights: np.ndarray) -> float:
        shares = self._by_position(np.average(y, 0, weights))
        return float(weights.sum() * special.entr(shares).sum(axis=-1).mean())

    def root_times(self, outputs: np.ndarray, u: np.ndarray) -> np.ndarray:
        """B = diag(√p) − p √pᵀ, for the probabilities p."""
        p = special.softmax(self._by_position(outputs), axis=-1)
        scaled = np.sqrt(p / p.shape[-2]) * self._by_position(u)
        return (scaled - p * scaled.sum(axis=-1, keepdims=True)).reshape(u.shape)

    def root_transposed_times(self, outputs: np.ndarray, u: np.ndarray) -> np.ndarray:
        p, by_position = special.softmax(self._by_position(outputs), axis=-1), self._by_position(u)
        centred = by_position - (p * by_position).sum(axis=-1, keepdims=True)
        return (np.sqrt(p / p.shape[-2]) * centred).reshape(u.shape)


def named(name: str, layout: Layout) -> Loss:
    """The loss that a `loss` argument means for these outputs."""
    if arguments.choice("loss", name, NAMES) == SQUARED:
        return Squared(layout)
    if layout.is_complex:
        raise ValueError(f"loss={name!r} needs real outputs, and the network's are complex")
    return Softmax(layout) if layout.shape and layout.shape[-1] > 1 else Logistic(layout)
