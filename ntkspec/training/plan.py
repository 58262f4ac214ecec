"""`Plan`: how a network is to be trained, whatever the network and the data."""

import functools
import math
from collections.abc import Hashable
from dataclasses import dataclass

import jax
import numpy as np
import optax

from ntkspec.backend.arrays import Array
from ntkspec.backend.precision import FULL, product_precision
from ntkspec.boundary import arguments

LOSSES = ("squared", "cross_entropy")
MAX_STEPS = 10**8
DEFAULT_TESTS = 100  # per run, if `test_every` is not given
PROBABILITIES_WITHIN = 1e-3  # of summing to 1


@dataclass(frozen=True)
class Plan:
    """The optimiser, the loss, the batches and the stopping rule, as `train` describes them."""

    optimizer: optax.GradientTransformation
    steps: int
    loss: str = "squared"
    reduction: str = "mean"
    center: bool = True
    tolerance: float | None = None
    target_loss: float | None = None
    batch_size: int | None = None
    test_every: int | None = None
    precision: str = FULL

    def __post_init__(self) -> None:
        put = functools.partial(object.__setattr__, self)
        if not (hasattr(self.optimizer, "init") and hasattr(self.optimizer, "update")):
            raise TypeError(
                f"optimizer={self.optimizer!r} must come from optax, such as optax.sgd(1.0)"
            )
        put("steps", arguments.integer("steps", self.steps, 0, MAX_STEPS))
        put("loss", arguments.choice("loss", self.loss, LOSSES))
        put("reduction", arguments.choice("reduction", self.reduction, ("mean", "sum")))
        put("center", arguments.flag("center", self.center))
        put("precision", product_precision(self.precision))
        for name in ("batch_size", "test_every"):
            if getattr(self, name) is not None:
                put(name, arguments.integer(name, getattr(self, name), 1))
        if self.target_loss is not None:
            put("target_loss", arguments.number("target_loss", self.target_loss))
        if self.tolerance is not None:
            put("tolerance", arguments.number("tolerance", self.tolerance, below=1))
            if self.loss != "squared" or self.target_loss is not None:
                raise ValueError(
                    "tolerance is a ratio of residual norms, for loss='squared' without a "
                    "target_loss: pass target_loss alone"
                )

    @property
    def identity(self) -> Hashable:
        """Equal for plans with the same settings and the very same optimiser."""
        settings = (value for name, value in vars(self).items() if name != "optimizer")
        return id(self.optimizer), *settings

    @property
    def check_every(self) -> int:
        """The steps between two losses on all the points."""
        return self.test_every or max(1, math.ceil(self.steps / DEFAULT_TESTS))

    def has_minibatches(self, points: int) -> bool:
        """Whether a step sees fewer than all the points."""
        return self.batch_size is not None and self.batch_size < points

    def targets(self, name: str, y: object, points: int, shape: tuple[int, ...]) -> np.ndarray:
        """The user's targets as (points, outputs), for outputs of `shape` at each point."""
        values = arguments.targets(name, y, points, shape)
        if self.loss == "cross_entropy" and _classes(shape) == 1:
            if not (np.isin(values, (-1, 1)).all() or np.isin(values, (0, 1)).all()):
                raise ValueError(
                    f"loss='cross_entropy' on one output needs labels in {name} that are all ±1, "
                    "or all 0 or 1: for more classes, give the network an output for each"
                )
            values = np.where(values > 0, 1.0, -1.0)
        elif self.loss == "cross_entropy":
            wrong = (np.abs(values.sum(axis=-1) - 1) > PROBABILITIES_WITHIN) | (values < 0).any(-1)
            if wrong.any():
                raise ValueError(
                    f"row {np.argwhere(wrong)[0, 0]} of {name} holds no probabilities: "
                    "loss='cross_entropy' needs labels, or rows that are not negative and sum to 1"
                )
        return values.reshape(points, -1)

    def scaled(self, weights: np.ndarray) -> np.ndarray:
        """Weights that sum to 1, as the loss applies them."""
        return weights * (len(weights) if self.reduction == "sum" else 1)

    def threshold(self, y: np.ndarray, weights: np.ndarray) -> float:
        """The loss at which a run has converged, for `scaled` weights; −inf if there is none."""
        if self.tolerance is not None:
            return self.tolerance**2 * float(weights @ (y**2).sum(axis=1)) / 2
        return -math.inf if self.target_loss is None else self.target_loss

    def total(self, outputs: Array, y: Array, weights: Array, shape: tuple[int, ...]) -> Array:
        """The loss. `outputs` and `y` have one more axis than `weights`: a point's outputs."""
        if self.loss == "squared":
            return (weights * optax.l2_loss(outputs, y).sum(axis=-1)).sum()
        if _classes(shape) == 1:
            return (weights * jax.nn.softplus(-y * outputs).mean(axis=-1)).sum()
        by_position = (*weights.shape, -1, _classes(shape))
        losses = optax.softmax_cross_entropy(outputs.reshape(by_position), y.reshape(by_position))
        return (weights * losses.mean(axis=-1)).sum()


def _classes(shape: tuple[int, ...]) -> int:
    return shape[-1] if shape else 1
