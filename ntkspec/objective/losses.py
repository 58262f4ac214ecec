"""`Loss`: how outputs are compared with targets, by the user's function or by a named one."""

import abc
import contextlib
import math
from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import numpy as np
import optax
from scipy import special

from ntkspec.backend.arrays import Array, PyTree
from ntkspec.boundary import arguments
from ntkspec.boundary.layout import Layout
from ntkspec.models import inputs
from ntkspec.models.criterion import Criterion, JaxCriterion
from ntkspec.tangents.jax.point_axes import keeps_points_apart
from ntkspec.tangents.network import Network

SQUARED = "squared"
NAMES = (SQUARED, "cross_entropy")
PROBABILITIES_WITHIN = 1e-3  # of summing to 1

# A `loss` argument: a name, or a function of (outputs, targets).
Given: TypeAlias = str | Callable[[Any, Any], Any]


class Loss:
    """A function of a batch's outputs and targets, with what is known of it.

    Attributes:
        criterion: The function.
        is_by_point: Whether it gives each point's loss, and not the batch's.
        is_pointwise: Whether each of those is known to depend on its own point alone.
        is_convex: Whether it is known to be so in the outputs.
        is_squared: Whether it is half the residual's squared norm, as the theory needs.
    """

    is_convex = is_squared = False

    def __init__(self, criterion: Criterion, is_by_point: bool, is_pointwise: bool) -> None:
        self.criterion, self.is_by_point, self.is_pointwise = criterion, is_by_point, is_pointwise

    def total(self, outputs: np.ndarray, y: PyTree, weights: np.ndarray) -> float:
        """The loss of outputs of the shape (points, outputs), on the host."""
        return float(self.weighted(self.criterion.values(outputs, y), weights))

    def weighted(self, values: Array, weights: Array) -> Array:
        """The loss from what the function gave. Only one that `is_by_point` has weights."""
        if not self.is_by_point:
            return values.mean()
        return weights @ values.reshape(len(weights), -1).mean(axis=1)

    def with_slope(
        self, outputs: np.ndarray, y: PyTree, weights: np.ndarray
    ) -> tuple[float, np.ndarray]:
        """The `total`, and its gradient in the outputs."""
        slope = self.criterion.gradient(outputs, y) * len(weights) * weights[:, None]
        return self.total(outputs, y, weights), slope

    def as_outputs(self, y: PyTree) -> np.ndarray:
        """The outputs that the targets ask for; for labels, the way that the loss pulls from 0."""
        shape = inputs.count(y), self.criterion.outputs
        if isinstance(y, np.ndarray) and y.size == math.prod(shape):
            return y.reshape(shape).astype(float)
        return np.nan_to_num(-self.criterion.gradient(np.zeros(shape), y), posinf=0, neginf=0)

    def of_best_constant(self, y: PyTree, weights: np.ndarray) -> float:
        """The lowest weighted sum for outputs that are the same at every point; NaN if unknown."""
        return math.nan

    def classifies(self, y: PyTree) -> bool:
        """Whether the targets stand for classes."""
        return True


class Named(Loss, abc.ABC):
    """A function of ours in JAX, which reads its targets as rows like the outputs of a `layout`."""

    is_convex = True

    def __init__(self, layout: Layout) -> None:
        self.layout = layout
        criterion = JaxCriterion(self.at_points, shape=(layout.outputs,))
        super().__init__(criterion, is_by_point=True, is_pointwise=True)

    def read(self, name: str, y: object) -> np.ndarray:
        """The user's targets, as (points, outputs)."""
        return self.layout.read(name, y)

    @abc.abstractmethod
    def at_points(self, outputs: Array, y: Array) -> Array:
        """Each point's loss. Both arguments have the shape (points, outputs)."""


class Squared(Named):
    """½ ‖f − y‖²."""

    is_squared = True

    def at_points(self, outputs: Array, y: Array) -> Array:
        return optax.l2_loss(outputs, y).sum(axis=-1)

    def of_best_constant(self, y: np.ndarray, weights: np.ndarray) -> float:
        return float(weights @ ((y - np.average(y, 0, weights)) ** 2).sum(axis=1) / 2)

    def classifies(self, y: np.ndarray) -> bool:
        return self.layout.outputs > 1 and bool(np.isin(y, (0, 1)).all())


class Logistic(Named):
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


class Softmax(Named):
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


def checked(loss: object) -> Given:
    """A `loss` argument, with a name in its one spelling."""
    if isinstance(loss, type):
        raise TypeError(f"loss={loss.__name__} is a class: pass {loss.__name__}()")
    hint = ", or pass a function of (outputs, targets)"
    return loss if callable(loss) else arguments.choice("loss", loss, NAMES, hint)


def with_targets(
    loss: Given, network: Network, name: str, y: object, weights: np.ndarray
) -> tuple[Loss, PyTree]:
    """What a checked `loss` argument means for a network, and the targets as it takes them."""
    if callable(loss):
        return _of_function(loss, network, name, y)
    layout = network.layout
    if loss != SQUARED and layout.is_complex:
        raise ValueError(f"loss={loss!r} needs real outputs, and the network's are complex")
    has_classes = layout.shape and layout.shape[-1] > 1
    named = (Squared if loss == SQUARED else Softmax if has_classes else Logistic)(layout)
    return named, named.read(name, arguments.without_missing(name, y, weights)[0])


def _of_function(
    function: Callable[[Any, Any], Any], network: Network, name: str, y: object
) -> tuple[Loss, PyTree]:
    """The targets keep their dtypes, unless the function takes them only in others."""
    form = network.output_shape, network.layout.is_complex, network.dtype
    readings = sorted(inputs.readings(y, network.points, name), key=lambda each: not each.as_given)
    if (count := inputs.count(readings[0].inputs)) != network.points:
        raise ValueError(f"{name} has {count} rows, and there are {network.points} points")
    failures = []
    for criterion in network.model.criteria(function, *form):
        for reading in readings:
            targets = jax.tree.map(_as_labels, reading.inputs)
            try:
                is_by_point = criterion.gives_points(targets)
            except Exception as error:  # The user's code may raise anything on targets it dislikes.
                failures.append(error)
                continue
            is_pointwise = is_by_point and _is_proved_pointwise(criterion, targets)
            return Loss(criterion, is_by_point, is_pointwise), targets
    failures[0].add_note(
        f"This came from loss(outputs, {name}), with outputs of the shape "
        f"{(network.points, *network.output_shape)}. It must be written in the network's framework."
    )
    raise failures[0]


def _as_labels(targets: np.ndarray) -> np.ndarray:
    """Whole numbers in the one dtype that every framework's losses take."""
    return targets.astype(np.int64) if targets.dtype.kind in "iu" else targets


def _is_proved_pointwise(criterion: Criterion, y: PyTree) -> bool:
    with contextlib.suppress(Exception):  # It may be written for its own number of points.
        if isinstance(criterion, JaxCriterion):
            many, one = map(criterion.trace_on, (y, inputs.take(y, slice(1))))
            return keeps_points_apart(many, one, inputs.count(y))
    return False
