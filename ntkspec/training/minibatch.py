"""The loop over a few of the points at each step."""

import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from ntkspec import programs
from ntkspec.arrays import Array, Leaves, PyTree
from ntkspec.networks import inputs
from ntkspec.networks.network import Network
from ntkspec.training import devices
from ntkspec.training.data import Data, WholeLoss
from ntkspec.training.loop import CHUNK, CONVERGED, DIVERGED, RUNAWAY, SPIKE, STEP_CAP, Outcome
from ntkspec.training.plan import Plan
from ntkspec.training.stepper import Stepper

INDICES_PER_CHUNK = 2**18


class Pool(NamedTuple):
    """The arrays of a run, from which each batch is taken."""

    start: Leaves
    fixed: Leaves
    inputs: PyTree
    y: Array
    weights: Array
    offset: Array


class State(NamedTuple):
    """The parameters, the optimiser's state, and the loss from which the run has diverged."""

    trained: Leaves
    optimizer: PyTree
    ceiling: Array


def batches(points: int, size: int, seed: int) -> Iterator[tuple[np.ndarray, int]]:
    """Each batch's indices, and how many of them count. Every epoch has its own order.

    An epoch's last batch is filled up with its first points, which do not count again.
    """
    rng, count = np.random.default_rng(seed), -(-points // size)
    sizes = [size] * (count - 1) + [points - (count - 1) * size]
    while True:
        yield from zip(np.resize(rng.permutation(points), (count, size)), sizes, strict=True)


class MinibatchProgress:
    """A run under way. `losses[t]` is that of the batch which step t + 1 descends on."""

    def __init__(
        self, network: Network, plan: Plan, data: Data, place: Callable[[Pool], Pool]
    ) -> None:
        assert plan.batch_size is not None
        self.network, self.plan, self.data = network, plan, data
        self.stepper = Stepper(plan.optimizer, network.for_optimizer)
        # If a point's output depends on its batch, so does its initial output.
        self._offsets_vary = plan.center and not network.is_pointwise
        self._offset = self.whole_loss.offset if plan.center else 0 * data.y
        y, weights, offset = (a.astype(network.dtype) for a in (data.y, data.weights, self._offset))
        x = inputs.cast(data.x, network.dtype)
        self.pool = place(Pool(network.trained, network.fixed, x, y, weights, offset))
        self.state = programs.reusable(self._begin)(self.pool.start)
        self._advance = programs.reusable(self._steps)
        self._parameters = programs.reusable(
            lambda s: self.stepper.evaluated(s.optimizer, s.trained)
        )
        self._batches = batches(len(y), plan.batch_size, network.variables.seed)
        self._shape = (
            int(np.clip(INDICES_PER_CHUNK // plan.batch_size, 1, CHUNK)),
            plan.batch_size,
        )
        self._losses: list[np.ndarray] = []
        self._status, self.step = STEP_CAP, 0

    @functools.cached_property
    def whole_loss(self) -> WholeLoss:
        """The loss on all the training points."""
        return WholeLoss(self.network, self.plan, self.data)

    def _begin(self, start: Leaves) -> State:
        return State(start, self.stepper.init(start), jnp.zeros((), self.network.dtype))

    def _step(self, pool: Pool, now: State, index: Array, size: Array) -> tuple[State, Array]:
        x, y, weights, offset = inputs.take((pool.inputs, pool.y, pool.weights, pool.offset), index)
        if self._offsets_vary:
            offset = self.network.apply(pool.start, pool.fixed, x)
        weights = jnp.where(jnp.arange(len(index)) < size, weights, 0)
        if self.plan.reduction == "mean":
            weights *= len(pool.y) / size.astype(weights.dtype)

        def loss_at(trained: Leaves) -> Array:
            outputs = self.network.apply(trained, pool.fixed, x) - offset
            return self.plan.total(outputs, y, weights, self.network.output_shape)

        loss, grads = jax.value_and_grad(loss_at)(now.trained)
        updates, inner = self.stepper.update(now.optimizer, now.trained, loss, grads, loss_at)
        if self.stepper.evaluates_elsewhere(inner):
            loss = loss_at(self.stepper.evaluated(now.optimizer, now.trained))
        first_ceiling = RUNAWAY * jnp.maximum(loss, pool.weights.sum())
        ceiling = jnp.where(now.ceiling == 0, first_ceiling, now.ceiling)
        return State(optax.apply_updates(now.trained, updates), inner, ceiling), loss

    def _steps(
        self, pool: Pool, state: State, indices: Array, sizes: Array, count: Array
    ) -> PyTree:
        """Takes `count` steps unless the loss runs away. Gives (state, steps, losses)."""

        def going(carry: PyTree) -> jax.Array:
            now, done, losses = carry
            return (done < count) & ((done == 0) | (losses[done - 1] < now.ceiling))

        def step(carry: PyTree) -> PyTree:
            now, done, losses = carry
            after, loss = self._step(pool, now, indices[done], sizes[done])
            return after, done + 1, losses.at[done].set(loss)

        losses = jnp.zeros(len(indices), self.network.dtype)
        return jax.lax.while_loop(going, step, (state, jnp.int32(0), losses))

    def _run(self, count: int) -> tuple[State, np.ndarray]:
        """The state after the next `count` batches, and their losses."""
        indices, sizes = np.zeros(self._shape, np.int32), np.ones(self._shape[0], np.int32)
        for row in range(count):
            indices[row], sizes[row] = next(self._batches)
        state, *history = self._advance(self.pool, self.state, indices, sizes, np.int32(count))
        done, losses = devices.gather(history)
        return state, losses[:done].astype(float)

    def advance(self, until: int) -> None:
        while self.step < until and self._status == STEP_CAP:
            self.state, losses = self._run(min(until - self.step, self._shape[0]))
            self._losses.append(losses)
            self.step += len(losses)
            if not losses[-1] < devices.gather(self.state.ceiling):
                self._status = DIVERGED

    def apply_stopping_rule(self) -> None:
        """Ends the run if the loss on all the points is low enough."""
        if self.whole_loss(self.parameters()) <= self.data.threshold:
            self._status = CONVERGED

    def parameters(self) -> Leaves:
        return devices.gather(self._parameters(self.state))

    def outcomes(self) -> list[Outcome]:
        # The last loss comes from one more step, whose state is dropped.
        losses = np.concatenate([*self._losses, self._run(1)[1]])
        status = self._status
        if status == STEP_CAP and not losses[-len(losses) // 10 :].mean() <= SPIKE * losses[0]:
            # One batch proves little, so all the points decide.
            first, last = self.whole_loss(self.network.trained), self.whole_loss(self.parameters())
            status = STEP_CAP if last <= SPIKE * first else DIVERGED
        outcome = Outcome(
            losses=losses,
            projections=np.zeros((len(losses), 0)),
            status=status,
            offset_size=float(np.sqrt(np.mean(self._offset**2))),
        )
        return [outcome]
