"""Descent under a schedule of rates, which has no closed form and is followed step by step."""

import dataclasses
import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ntkspec.backend import hardware
from ntkspec.backend.precision import float64
from ntkspec.theory.dynamics import Dynamics
from ntkspec.theory.momentum import dynamics_of

MAX_FOLLOWED_STEPS = 10**6
# Arrays are padded to multiples of these, so that few shapes are compiled.
STEPS_AT_ONCE, MODES_AT_ONCE = 2048, 128


@dataclass(frozen=True, eq=False)
class Scheduled(Dynamics):
    """`optax.sgd` at the `rates` of the steps from 0. Its `learning_rate` is the highest."""

    rates: np.ndarray = field(kw_only=True)
    is_discrete = True

    @classmethod
    def of(cls, schedule: Callable[[Any], Any], steps: int, like: Dynamics) -> "Scheduled":
        """An optax schedule, with the momentum of another rule."""
        require_followable(steps, "a schedule")
        try:
            with hardware.on_host(), float64():
                counts = jnp.arange(max(steps, 1), dtype=np.int32)
                rates = np.array(jax.vmap(schedule)(counts), float)
        except jax.errors.JAXTypeError as error:
            raise TypeError(
                "write the schedule with optax or jax.numpy, as train needs too"
            ) from error
        if rates.ndim > 1:
            raise ValueError("the schedule must give one number for each step")
        if (bad := np.flatnonzero(~(np.isfinite(rates) & (rates >= 0)))).size:
            raise ValueError(f"the schedule gives the rate {rates[bad[0]]:g} at step {bad[0]}")
        if not rates.any():
            raise ValueError(f"the schedule's rate is 0 at all {len(rates):,} steps")
        return cls(float(rates.max()), momentum=like.momentum, nesterov=like.nesterov, rates=rates)

    def steady(self, last_step: int) -> tuple[Dynamics, int]:
        at_the_peak = dynamics_of(self.learning_rate, self.momentum, self.nesterov)
        return at_the_peak, math.ceil(self.rates[:last_step].sum() / self.learning_rate)

    def with_rates(self, change: Callable[[np.ndarray], np.ndarray]) -> Dynamics:
        rates = change(self.rates)
        return dataclasses.replace(self, learning_rate=float(rates.max()), rates=rates)

    def rates_until(self, last_step: int) -> np.ndarray:
        if last_step > len(self.rates):
            raise ValueError(
                f"the schedule is known for {len(self.rates):,} steps: pass it again for more"
            )
        return self.rates[:last_step]

    @property
    def stable_below(self) -> float:
        return self.steady(0)[0].stable_below

    def learnt(self, logs: np.ndarray, steps: np.ndarray) -> np.ndarray:
        rates, found = self.rates_until(int(steps.max())), np.zeros((len(steps), len(logs)))
        eigenvalues = padded(np.exp(logs), MODES_AT_ONCE)
        state: Any = np.zeros((2, len(eigenvalues)))
        with hardware.on_host(), float64():
            for i, chunk in enumerate(padded(rates, STEPS_AT_ONCE).reshape(-1, STEPS_AT_ONCE)):
                state, each = _follow(state, chunk, eigenvalues, self.momentum, self.nesterov)
                places = steps - 1 - i * STEPS_AT_ONCE
                is_here = (places >= 0) & (places < STEPS_AT_ONCE)
                found[is_here] = np.asarray(each)[places[is_here], : len(logs)]
        return found

    def log_residual(self, logs: np.ndarray, steps: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        residual = 1 - self.learnt(logs, steps)
        with np.errstate(divide="ignore"):
            return np.log(np.abs(residual)), np.where(residual < 0, -1, 1)

    def steps_to(self, logs: np.ndarray, tolerance: float) -> np.ndarray:
        raise NotImplementedError("only forecasts take a schedule")


def rule_of(
    rate: "float | Callable[[Any], Any] | Scheduled", like: Dynamics, last_step: int
) -> Dynamics:
    """The rule `like` at the user's rate or schedule, or at the schedule of an earlier rule."""
    if isinstance(rate, Scheduled):
        rate.rates_until(last_step)
        return dataclasses.replace(rate, momentum=like.momentum, nesterov=like.nesterov)
    if callable(rate):
        return Scheduled.of(rate, last_step, like)
    return dynamics_of(rate, like.momentum, like.nesterov, is_averaged=like.is_averaged)


def require_followable(steps: int, what: str) -> None:
    """Refuses too many steps to take one by one."""
    if steps > MAX_FOLLOWED_STEPS:
        raise ValueError(
            f"{what} is followed step by step, for at most {MAX_FOLLOWED_STEPS:,}: "
            f"lower steps={steps:,}"
        )


def padded(array: np.ndarray, multiple: int) -> np.ndarray:
    """With zeros at the end of its last axis."""
    return np.pad(array, [(0, 0)] * (array.ndim - 1) + [(0, -array.shape[-1] % multiple)])


@functools.partial(jax.jit, static_argnames="nesterov")
def _follow(
    state: jax.Array, rates: jax.Array, eigenvalues: jax.Array, momentum: float, nesterov: bool
) -> tuple[jax.Array, jax.Array]:
    def step(state: jax.Array, rate: jax.Array) -> tuple[jax.Array, jax.Array]:
        learnt, velocity = state
        slope = eigenvalues * (1 - learnt)
        velocity = momentum * velocity + slope
        learnt += rate * (slope + momentum * velocity if nesterov else velocity)
        return jnp.stack([learnt, velocity]), learnt

    return jax.lax.scan(step, state, rates)
