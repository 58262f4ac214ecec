"""`Dynamics`: what an optimiser leaves of an eigenvalue's residual after t steps.

Everything is in logarithms, since eigenvalues may lie far below what float64 holds. NaN stands for
an eigenvalue that is not known, and −inf for a null one.
"""

import abc
import dataclasses
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

# Below this log ηλ, −log(1 − ηλ) equals ηλ to the last bit.
LOG_LINEAR_BELOW = -40


@dataclass(frozen=True)
class Dynamics(abc.ABC):
    """An optimiser on the linearised network, under the squared loss.

    Attributes:
        learning_rate: η.
        scale: What the loss is multiplied by, against the mean; that multiplies each λ.
        momentum: β; 0 for a rule without it.
        nesterov: Whether that is Nesterov's.
        is_averaged: Whether momentum averages the gradients, as Adam's does, and does not sum them.
        is_discrete: Whether time goes in whole steps.
    """

    learning_rate: float
    scale: float = 1
    momentum: float = 0.0
    nesterov: bool = False
    is_averaged: bool = False
    is_discrete: ClassVar[bool]

    @property
    @abc.abstractmethod
    def stable_below(self) -> float:
        """The ηλ at which a mode stops decaying."""

    @property
    def _log_gain(self) -> float:
        return math.log(self.scale) + (math.log1p(-self.momentum) if self.is_averaged else 0)

    @property
    def log_rate(self) -> float:
        """log η, for the mean loss and a momentum that sums."""
        return math.log(self.learning_rate) + self._log_gain

    def limit(self, log_eigenvalue: float) -> float:
        """The learning rate at which this eigenvalue's mode would stop decaying."""
        with np.errstate(over="ignore"):
            return float(self.stable_below * np.exp(-log_eigenvalue - self._log_gain))

    def steady(self, last_step: int) -> tuple["Dynamics", int]:
        """A rule of a constant rate, and the steps in which it gets about as far."""
        return self, last_step

    def with_rates(self, change: Callable[[np.ndarray], np.ndarray]) -> "Dynamics":
        """The same with a function of each rate in its place."""
        return dataclasses.replace(
            self, learning_rate=float(change(np.array([self.learning_rate]))[0])
        )

    def rates_until(self, last_step: int) -> np.ndarray:
        """That of each step before the last."""
        return np.full(last_step, self.learning_rate)

    def at_half_the_limit(self, log_eigenvalue: float) -> "Dynamics":
        """The same rule at the default rate, unless any rate is stable."""
        half = self.limit(log_eigenvalue) / 2
        return dataclasses.replace(self, learning_rate=half) if half < math.inf else self

    def require_stable(self, log_eigenvalue: float, mode: str, note: str = "") -> None:
        """Refuses a rate at which this eigenvalue's mode, named `mode`, does not decay."""
        limit = self.limit(log_eigenvalue)
        if self.learning_rate >= limit * (1 - 1e-14):
            raise ValueError(
                f"learning_rate={self.learning_rate:g} diverges: {mode} needs less than {limit:.4g}"
                + (note and f".{note}")
            )

    @abc.abstractmethod
    def log_residual(self, logs: np.ndarray, steps: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """log |residual| and its sign, of shape (*steps.shape, modes), from each log λ."""

    @abc.abstractmethod
    def steps_to(self, logs: np.ndarray, tolerance: float) -> np.ndarray:
        """The steps after which each residual is within `tolerance`."""

    def residual(self, logs: np.ndarray, steps: np.ndarray) -> np.ndarray:
        """The signed share of each mode that is left."""
        sizes, signs = self.log_residual(logs, steps)
        with np.errstate(over="ignore"):
            return signs * np.exp(sizes)

    def learnt(self, logs: np.ndarray, steps: np.ndarray) -> np.ndarray:
        """1 − `residual`, with its relative accuracy where it is tiny."""
        sizes, signs = self.log_residual(logs, steps)
        return np.where(signs > 0, -np.expm1(sizes), 1 + np.exp(sizes)) + 0.0


class Flow(Dynamics):
    """Gradient flow: exp(−ηλt)."""

    stable_below = math.inf
    is_discrete = False

    def log_residual(self, logs: np.ndarray, steps: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        sizes = _decay(self.log_rate + logs, steps)
        return sizes, np.ones_like(sizes)

    def steps_to(self, logs: np.ndarray, tolerance: float) -> np.ndarray:
        return _time(self.log_rate + logs, tolerance)


class GradientDescent(Dynamics):
    """Gradient descent: (1 − ηλ)^t."""

    stable_below = 2.0
    is_discrete = True

    def _rates(self, logs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """ηλ, and the logarithm of the size of log |1 − ηλ|."""
        logs = self.log_rate + logs
        with np.errstate(all="ignore"):
            step = np.exp(logs)
            exact = np.log(np.abs(np.log1p(np.where(step > 1, step - 2, -step))))
        return step, np.where(logs < LOG_LINEAR_BELOW, logs, exact)

    def log_residual(self, logs: np.ndarray, steps: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        step, rates = self._rates(logs)
        sizes = np.where(step > self.stable_below, -1, 1) * _decay(rates, steps)
        return sizes, np.where((step > 1) & (steps[..., None] % 2 == 1), -1, 1)

    def steps_to(self, logs: np.ndarray, tolerance: float) -> np.ndarray:
        # Rounding must not add a step where (1 − ηλ)^t equals the tolerance.
        return np.maximum(np.ceil(_time(self._rates(logs)[1], tolerance) * (1 - 1e-14)), 1)


def log_of(eigenvalues: Any) -> Any:
    """log λ, where only rounding makes λ negative."""
    with np.errstate(divide="ignore"):
        return np.log(np.maximum(eigenvalues, 0))


def _decay(log_rates: np.ndarray, steps: np.ndarray) -> np.ndarray:
    """The exponent −rate · t of each mode at each step, as `steps.shape + (modes,)`."""
    t = steps[..., None]
    with np.errstate(all="ignore"):
        return np.where(t == 0, 0.0, -np.exp(np.log(t) + log_rates))


def _time(log_rates: np.ndarray, tolerance: float) -> np.ndarray:
    """The t at which exp(−rate · t) is `tolerance`."""
    with np.errstate(over="ignore"):
        return np.exp(math.log(-math.log(tolerance)) - log_rates)


def spread_steps(count: int, most: int) -> np.ndarray:
    """About `most` steps in 1…count − 1, evenly spread on a logarithmic axis."""
    return np.unique(np.geomspace(1, max(count - 1, 1), most).round().astype(np.int64))[: count - 1]
