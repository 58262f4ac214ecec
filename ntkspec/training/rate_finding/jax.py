"""Short runs under optax."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from ntkspec.backend import programs
from ntkspec.backend.arrays import Leaves, PyTree, Scalar
from ntkspec.backend.precision import working_in
from ntkspec.models import inputs
from ntkspec.objective.objective import Objective
from ntkspec.tangents.jax.network import traceable
from ntkspec.training.rate_finding.rehearsal import Rehearsal, Step, StepBatch
from ntkspec.training.stepper import Stepper


class _State(NamedTuple):
    step: jax.Array
    trained: Leaves
    written: Leaves
    optimizer: PyTree


class OptaxRehearsal(Rehearsal):
    """One compiled step serves every rate, which the user's function gets as a traced number."""

    def __init__(self, objective: Objective, make_optimizer: Callable[..., Any]) -> None:
        super().__init__(objective, make_optimizer)
        self._networks = list(map(traceable, objective.networks))
        self._network = self._networks[0]
        self._begin, self._step = programs.reusable(self._first), programs.reusable(self._next)
        self._change = programs.reusable(self._change_between)

    def _stepper(self, rate: Scalar) -> Stepper:
        optimizer = self.make_optimizer(rate)
        if not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
            raise TypeError(
                f"optimizer(rate) gave a {type(optimizer).__name__}, and a JAX network needs an "
                "optax transformation: pass optax.adamw, or lambda rate: optax.sgd(rate, 0.9)"
            )
        return Stepper(optimizer, self._network.for_optimizer)

    def _first(self, trained: Leaves, written: Leaves, rate: Scalar) -> _State:
        return _State(jnp.int32(0), trained, written, self._stepper(rate).init(trained))

    def _outputs(
        self, given: tuple[Leaves, Leaves], now: _State, batch: StepBatch, trained: Leaves
    ) -> dict[int, jax.Array]:
        start, fixed = given[0], self._network.at_step(now.written, given[1], now.step)

        def at(leaves: Leaves) -> dict[int, jax.Array]:
            return {
                i: self._networks[i].apply(leaves, fixed, points.x) for i, points in batch.items()
            }

        return (
            optax.tree.sub(at(trained), at(start)) if self.objective.recipe.center else at(trained)
        )

    def _next(
        self, given: tuple[Leaves, Leaves], now: _State, batch: StepBatch, rate: Scalar
    ) -> tuple[_State, jax.Array]:
        def loss_at(trained: Leaves) -> jax.Array:
            parts = []
            for i, outputs in self._outputs(given, now, batch, trained).items():
                loss, points = self.objective.terms[i].loss, batch[i]
                parts.append(loss.weighted(loss.criterion(outputs, points.y), points.weights))
            return jnp.stack(parts).sum()

        value, gradient = jax.value_and_grad(loss_at)(now.trained)
        updates, optimizer = self._stepper(rate).update(
            now.optimizer, now.trained, value, gradient, loss_at
        )
        written = now.written
        for i, points in batch.items():
            fixed = self._network.at_step(written, given[1], now.step)
            written = written and self._networks[i].state_after(now.trained, fixed, points.x)
        return _State(
            now.step + 1, optax.apply_updates(now.trained, updates), written, optimizer
        ), value

    def _change_between(
        self, given: tuple[Leaves, Leaves], before: _State, batch: StepBatch, trained: Leaves
    ) -> jax.Array:
        old, new = (self._outputs(given, before, batch, at) for at in (before.trained, trained))
        return jnp.sqrt(jnp.mean(jnp.concatenate([(new[i] - old[i]).ravel() for i in batch]) ** 2))

    def restart(self, rate: float) -> None:
        network = self._network
        with working_in(network.dtype):
            self._now = self._begin(
                network.trained, network.variables.state, network.dtype.type(rate)
            )

    def step(self, batch: StepBatch, rate: float, watches: bool = False) -> Step:
        network, before = self._network, self._now
        given, batch = (network.trained, network.fixed), inputs.cast(batch, network.dtype)
        with working_in(network.dtype):
            self._now, loss = self._step(given, before, batch, network.dtype.type(rate))
            change = self._change(given, before, batch, self._now.trained) if watches else np.nan
        return Step(float(loss), float(change))


REHEARSAL = OptaxRehearsal
