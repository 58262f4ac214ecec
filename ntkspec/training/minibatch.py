"""The loop over a few of the points at each step."""

import functools
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from ntkspec.backend import placement, programs
from ntkspec.backend.arrays import Array, Leaves, PyTree, bytes_in
from ntkspec.backend.precision import working_in
from ntkspec.networks import inputs
from ntkspec.networks.network import Network
from ntkspec.training.data import Data, WholeLoss
from ntkspec.training.loop import (
    CHUNK,
    CONVERGED,
    DIVERGED,
    RUNAWAY,
    SPIKE,
    STATES_HELD,
    STEP_CAP,
    Outcome,
    noise_floor,
)
from ntkspec.training.plan import Plan
from ntkspec.training.stepper import Stepper

INDICES_PER_CHUNK = 2**18


class Pool(NamedTuple):
    """The arrays of a run, from which each batch is taken."""

    start: Leaves
    fixed: Leaves
    inputs: PyTree
    y: Array
    offset: Array


class State(NamedTuple):
    """The parameters, and the optimiser's state."""

    trained: Leaves
    optimizer: PyTree


class Batch(NamedTuple):
    """Some points, and their weights in the batch's loss; or a row of both for each step."""

    indices: Array
    weights: Array


def epochs(plan: Plan, weights: np.ndarray, seed: int) -> Iterator[Batch]:
    """Each epoch's batches, in an order of its own.

    The last batch is filled up with the epoch's first points, which get no weight there.
    """
    assert plan.batch_size is not None
    points, rng = len(weights), np.random.default_rng(seed)
    shape = (-(-points // plan.batch_size), plan.batch_size)
    shares = (np.arange(math.prod(shape)) < points).reshape(shape).astype(float)
    if plan.reduction == "mean":
        shares *= points / shares.sum(axis=1, keepdims=True)
    while True:
        indices = np.resize(rng.permutation(points), shape)
        yield Batch(indices, shares * weights[indices])


def size_of(network: Network, plan: Plan, data: Data) -> int:
    """About how many bytes a run takes on its device."""
    assert plan.batch_size is not None
    with working_in(network.dtype):
        stepper = Stepper(plan.optimizer, network.for_optimizer)
        state = State(network.trained, programs.trace_of(stepper.init, network.trained)[1])
    x, y = inputs.cast(inputs.take((data.x, data.y), slice(1)), network.dtype)
    points = 2 * len(data.y) * bytes_in((x, y))  # `WholeLoss` has a copy.
    variables = bytes_in((network.trained, network.fixed)) + STATES_HELD * bytes_in(state)
    return points + variables + network.workspace(plan.batch_size)


class MinibatchProgress:
    """A run under way. `losses[t]` is that of the batch which step t + 1 descends on."""

    def __init__(
        self, network: Network, plan: Plan, data: Data, place: Callable[[Pool], Pool]
    ) -> None:
        self.network, self.plan, self.data = network, plan, data
        self.stepper = Stepper(plan.optimizer, network.for_optimizer)
        self._offset = self.whole_loss.offset if plan.center else 0 * data.y
        x, y, offset = inputs.cast((data.x, data.y, self._offset), network.dtype)
        self.pool = place(Pool(network.trained, network.fixed, x, y, offset))
        self.state = State(self.pool.start, programs.reusable(self.stepper.init)(self.pool.start))
        # If a point's output depends on its batch, so does its initial output.
        self._offsets_vary = plan.center and not network.is_pointwise
        self._advance = programs.reusable(self._steps)
        self._evaluated = programs.reusable(self.stepper.evaluated)
        self._epochs = epochs(plan, data.weights, network.variables.seed)
        self._coming = next(self._epochs)
        self._chunk = int(np.clip(INDICES_PER_CHUNK // self._coming.indices.shape[1], 1, CHUNK))
        self._losses: list[np.ndarray] = []
        self._status, self._ceiling, self.step = STEP_CAP, math.inf, 0

    @functools.cached_property
    def whole_loss(self) -> WholeLoss:
        """The loss on all the training points."""
        return WholeLoss(self.network, self.plan, self.data)

    def _step(self, pool: Pool, now: State, batch: Batch) -> tuple[State, Array]:
        def rows(array: jax.Array) -> jax.Array:
            return array.at[batch.indices].get(
                mode="promise_in_bounds", wrap_negative_indices=False
            )

        x, y = jax.tree.map(rows, (pool.inputs, pool.y))
        offset: Array | float = 0.0
        if self._offsets_vary:
            offset = self.network.apply(pool.start, pool.fixed, x)
        elif self.plan.center:
            offset = rows(jnp.asarray(pool.offset))

        def loss_at(trained: Leaves) -> Array:
            outputs = self.network.apply(trained, pool.fixed, x) - offset
            return self.plan.total(outputs, y, batch.weights, self.network.output_shape)

        loss, grads = jax.value_and_grad(loss_at)(now.trained)
        updates, inner = self.stepper.update(now.optimizer, now.trained, loss, grads, loss_at)
        if self.stepper.evaluates_elsewhere(inner):
            loss = loss_at(self.stepper.evaluated(now.optimizer, now.trained))
        return State(optax.apply_updates(now.trained, updates), inner), loss

    def _steps(
        self, pool: Pool, state: State, batches: Batch, count: Array, ceiling: Array
    ) -> PyTree:
        """Takes `count` steps unless the loss runs away. Gives (state, steps, losses)."""

        def going(carry: PyTree) -> jax.Array:
            _, done, _, last = carry
            return (done < count) & (last < ceiling)

        def step(carry: PyTree) -> PyTree:
            now, done, losses, _ = carry
            after, loss = self._step(pool, now, inputs.take(batches, done))
            return after, done + 1, jax.lax.dynamic_update_index_in_dim(losses, loss, done, 0), loss

        losses = jnp.zeros(self._chunk, self.network.dtype)
        return jax.lax.while_loop(going, step, (state, jnp.uint32(0), losses, losses[0]))[:3]

    def _next_batches(self, count: int) -> Batch:
        """The next `count`, padded to a whole chunk."""
        parts, rows = [self._coming], len(self._coming.indices)
        while rows < count:
            parts.append(next(self._epochs))
            rows += len(parts[-1].indices)
        joined = parts[0] if len(parts) == 1 else Batch(*map(np.vstack, zip(*parts, strict=True)))
        self._coming = inputs.take(joined, slice(count, None))
        shape = (self._chunk, joined.indices.shape[1])
        indices, weights = np.zeros(shape, np.int32), np.zeros(shape, self.network.dtype)
        indices[:count], weights[:count] = inputs.take(joined, slice(count))
        return Batch(indices, weights)

    def _run(self, count: int) -> tuple[State, np.ndarray]:
        """The state after the next `count` batches, and their losses."""
        limits = np.uint32(count), self.network.dtype.type(self._ceiling)
        state, *history = self._advance(self.pool, self.state, self._next_batches(count), *limits)
        done, losses = placement.gather(history)
        return state, losses[:done].astype(float)

    def advance(self, until: int) -> None:
        while self.step < until and self._status == STEP_CAP:
            self.state, losses = self._run(min(until - self.step, self._chunk))
            if not self.step:
                ceiling = RUNAWAY * max(losses[0], self.data.weights.sum())
                self._ceiling = np.fmin(ceiling, np.finfo(self.network.dtype).max)
            self._losses.append(losses)
            self.step += len(losses)
            if not losses[-1] < self._ceiling:
                self._status = DIVERGED

    def apply_stopping_rule(self) -> None:
        """Ends the run if the loss on all the points is low enough."""
        if self.whole_loss(self.parameters()) <= self.data.threshold:
            self._status = CONVERGED

    def parameters(self) -> Leaves:
        return placement.gather(self._evaluated(self.state.optimizer, self.state.trained))

    def outcome(self) -> Outcome:
        # The last loss comes from one more step, whose state is dropped.
        losses = np.concatenate([*self._losses, self._run(1)[1]])
        status, offset_size = self._status, float(np.sqrt(np.mean(self._offset**2)))
        if status == STEP_CAP and not losses[-len(losses) // 10 :].mean() <= SPIKE * losses[0]:
            # One batch proves little, so all the points decide.
            first, last = self.whole_loss(self.network.trained), self.whole_loss(self.parameters())
            noise = noise_floor(offset_size, self.network.rounding, self.data.weights.sum())
            status = STEP_CAP if last <= SPIKE * max(first, noise) else DIVERGED
        return Outcome(
            losses=losses,
            projections=np.zeros((len(losses), 0)),
            status=status,
            offset_size=offset_size,
        )
