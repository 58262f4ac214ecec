"""From users' arguments to what the loop runs."""

import functools
from dataclasses import dataclass
from typing import Any

import numpy as np
import optax

from ntkspec import arguments
from ntkspec.training.engines import Engine
from ntkspec.training.loop import LOSSES, Problem

MAX_STEPS = 10**8


@functools.lru_cache(maxsize=32)
def descent(learning_rate: float) -> optax.GradientTransformation:
    """Plain gradient descent. The same rate gives the same object, and so no new compilation."""
    return optax.sgd(learning_rate)


def require_optimizer(optimizer: Any) -> None:
    """Refuses anything but an optax optimiser."""
    if not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
        raise TypeError(f"optimizer={optimizer!r} must come from optax, such as optax.sgd(1.0)")


@dataclass(frozen=True)
class Objective:
    """A loss, and when it counts as low enough."""

    loss: str
    reduction: str
    tolerance: float | None
    target_loss: float | None

    def __post_init__(self) -> None:
        put = functools.partial(object.__setattr__, self)
        put("loss", arguments.choice("loss", self.loss, LOSSES))
        put("reduction", arguments.choice("reduction", self.reduction, ("mean", "sum")))
        if self.target_loss is not None:
            put("target_loss", arguments.number("target_loss", self.target_loss))
        if self.tolerance is not None:
            put("tolerance", arguments.number("tolerance", self.tolerance, below=1))
            if self.loss != "squared" or self.target_loss is not None:
                raise ValueError(
                    "tolerance is a ratio of residual norms, for loss='squared' without a "
                    "target_loss: pass target_loss alone"
                )

    def problem(
        self,
        engine: Engine,
        start: Any,
        x: np.ndarray,
        y: Any,
        weights: Any,
        probes: Any,
        dtype: Any,
    ) -> Problem:
        """One run's arrays, checked and arranged."""
        n = len(x)
        y, weights = arguments.vector("y", y, n), arguments.sample_weights(weights, n)
        if self.loss == "cross_entropy":
            if not (np.isin(y, (-1, 1)).all() or np.isin(y, (0, 1)).all()):
                raise ValueError("loss='cross_entropy' needs labels that are all ±1, or all 0 or 1")
            y = np.where(y > 0, 1.0, -1.0)
        probes = np.zeros((0, n)) if probes is None else arguments.real_array("probes", probes)
        if probes.ndim != 2 or probes.shape[1] != n:
            raise ValueError(f"probes has shape {probes.shape}: it needs (probes, {n})")
        probes = probes * weights
        weights = weights * (n if self.reduction == "sum" else 1)
        target = -np.inf if self.target_loss is None else self.target_loss
        if self.tolerance is not None:
            target = self.tolerance**2 * (weights @ y**2) / 2
        inputs, slots = engine.arrange(x, dtype)
        arranged = (
            np.where(slots < 0, 0, a[..., slots]).astype(dtype) for a in (y, weights, probes)
        )
        y, weights, probes = arranged
        return Problem(start, inputs, y, weights, probes, np.asarray(target, dtype))
