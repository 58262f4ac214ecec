"""An objective's arrays as its engines want them, and its loss and gradient at any parameters."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from ntkspec.backend import programs
from ntkspec.backend.arrays import Array, Leaves, PyTree
from ntkspec.models import inputs
from ntkspec.models.modes import Mode
from ntkspec.objective.losses import Loss
from ntkspec.objective.objective import Objective
from ntkspec.steering.equalizer import Equalizer
from ntkspec.training.engine import Engine
from ntkspec.training.plan import Batch


class Points(NamedTuple):
    """One term's arrays. The first axes of all but `inputs` are the engine's slots.

    Attributes:
        offset: The initial outputs, once they are known, if they are subtracted.
        probes: Functions to project the residual on, times the weights that sum to 1.
        is_short: For a batch, whether it is an epoch's last and has been filled up.
    """

    inputs: PyTree
    y: PyTree
    weights: Array
    offset: Array | None = None
    probes: Array | None = None
    is_short: Array | None = None


class Data(NamedTuple):
    """All the arrays of an objective.

    Attributes:
        factors: What each term is multiplied by in the loss that is descended on.
        equalizer: What that loss is instead, for a single term.
    """

    start: Leaves
    fixed: Leaves
    terms: list[Points]
    factors: Array | None = None
    equalizer: Equalizer | None = None


class Found(NamedTuple):
    """What a pass finds. The compiler drops whatever is not used.

    Attributes:
        record: The user's own loss, then each term's if there are several, and the projections.
        descended: The loss that is descended on.
        gradient: Its gradient.
    """

    record: jax.Array
    descended: jax.Array
    gradient: Leaves


class Evaluation:
    """Passes over the arrays of one objective, or of any other with the same program."""

    def __init__(
        self, objective: Objective, engines: Sequence[Engine], batch_size: int | None = None
    ) -> None:
        """`batch_size` is None unless some term has more points, or draws them."""
        has_minibatches, self._batch_size = batch_size is not None, batch_size
        self.objective, self.engines, self.has_minibatches = objective, engines, has_minibatches
        self._is_training = any(each.model.mode is Mode.TRAINING for each in objective.networks)
        # If a point's output depends on its batch, so does its initial output.
        network, is_centred = engines[0].network, has_minibatches and objective.recipe.center
        self._centres_each_batch = is_centred and not (
            network.has_outputs_proved_apart or network.is_pointwise
        )
        self._offsets = programs.reusable(self._initial_outputs)
        self.loss = programs.reusable(lambda data, trained: self.at(data, trained).record[0])

    def arrange(self, objective: Objective, probes: np.ndarray | None = None) -> Data:
        """On the host. `probes` has the shape (points, outputs, probes)."""
        dtype, terms = objective.network.dtype, []
        for engine, term in zip(self.engines, objective.terms, strict=True):
            x, slots = engine.arrange(inputs.cast(term.network.x, dtype))
            in_slots = functools.partial(_in_slots, slots=slots, dtype=dtype)
            weights, arranged = jax.tree.map(in_slots, (term.weights, probes))
            y = inputs.take(
                inputs.cast(term.y, dtype), slots
            )  # Padding gets targets that are valid.
            terms.append(Points(x, y, weights, probes=arranged))
        return Data(objective.network.trained, objective.network.fixed, terms)

    def centred(self, data: Data) -> Data:
        """With the offsets, if the objective has any. They are the engines' own, and so cancel."""
        return self._with_offsets(data, self._offsets) if self.objective.recipe.center else data

    @staticmethod
    def _with_offsets(data: Data, outputs: Callable[[Data], list[jax.Array]]) -> Data:
        pairs = zip(data.terms, outputs(data), strict=True)
        return data._replace(terms=[points._replace(offset=offset) for points, offset in pairs])

    def _initial_outputs(self, data: Data) -> list[jax.Array]:
        return [self._outputs(i, data, data.start) for i in range(len(self.engines))]

    def _outputs(self, position: int, data: Data, trained: Leaves) -> jax.Array:
        engine, points = self.engines[position], data.terms[position]
        like = jnp.zeros(
            (*points.weights.shape, engine.network.layout.outputs), engine.network.dtype
        )
        return engine.outputs(trained, data.fixed, points.inputs, like)

    def at_step(self, data: Data, state: Leaves, step: jax.Array) -> Data:
        """With the state that a network in training mode has come to, and that step's key."""
        if not self._is_training:
            return data
        return data._replace(fixed=self.engines[0].network.at_step(state, data.fixed, step))

    def state_after(self, data: Data, trained: Leaves, state: Leaves) -> Leaves:
        """That after a step on the points of `at_step`'s data, which meets each term in turn.

        The compiler shares this pass with that of `at`.
        """
        fixed = data.fixed
        for engine, points in zip(self.engines, data.terms, strict=True):
            if state:
                x = _by_point(points.inputs, slot_axes=2)
                state = engine.network.state_after(trained, fixed, x)
                fixed = engine.network.at_step(state, fixed[:-1], step=fixed[-1])
        return state

    def on_batches(self, data: Data, batches: Sequence[Batch | None]) -> Data:
        """Some points of each term, or all of those that have None. To be traced."""
        terms = list(data.terms)
        for i, batch in enumerate(batches):
            if batch is not None and batch.drawn is not None:
                terms[i] = Points(*batch.drawn, batch.weights)
            elif batch is not None and batch.indices is not None:
                rows = jax.tree.map(functools.partial(_rows, indices=batch.indices), terms[i])
                terms[i] = rows._replace(weights=batch.weights, is_short=self._is_short(i, batch))
        chosen = data._replace(terms=terms)
        if not self._centres_each_batch:
            return chosen
        return self._with_offsets(chosen, self._initial_outputs)

    def _is_short(self, position: int, batch: Batch) -> jax.Array | None:
        """For a loss of the whole batch, which has no weights but those that mark the filling."""
        if self.objective.terms[position].loss.is_pointwise or self._batch_size is None:
            return None
        return batch.weights.ravel()[self._batch_size - 1] == 0

    def at(self, data: Data, trained: Leaves) -> Found:
        """To be traced."""
        losses, descended, gradients, projections = [], [], [], []
        terms = zip(self.engines, self.objective.terms, data.terms, strict=True)
        for i, (engine, term, points) in enumerate(terms):
            total = (
                functools.partial(_total, term.loss) if term.loss.is_pointwise else self._of_batch
            )
            arrays = points._replace(inputs=None, probes=None)
            run = functools.partial(engine.run, trained, data.fixed, points.inputs)
            if data.equalizer is None and term.loss.is_pointwise:
                outputs, gradient = run(arrays, jax.grad(total))
                value = total(outputs, arrays)
            else:  # A point's slope depends on all the outputs, so they come first.
                outputs, whole = self._outputs(i, data, trained), total
                if data.equalizer is not None:
                    whole = functools.partial(self._equalized, equalizer=data.equalizer)
                value, slopes = jax.value_and_grad(whole)(outputs, arrays)
                _, gradient = run(slopes, lambda _, known: known)
            if data.factors is not None:
                value, gradient = optax.tree.scale(data.factors[i], (value, gradient))
            losses.append(total(outputs, arrays))
            descended.append(value)
            gradients.append(gradient)
            if points.probes is not None:
                residual = points.y - _centred(outputs, points)
                found = jnp.tensordot(residual, points.probes, outputs.ndim, precision="highest")
                projections.append(found)
        shown = [sum(losses), *losses] if len(losses) > 1 else losses
        return Found(
            record=jnp.concatenate([jnp.stack(shown), *projections]),
            descended=functools.reduce(jnp.add, descended),
            gradient=[functools.reduce(jnp.add, leaves) for leaves in zip(*gradients, strict=True)],
        )

    def _of_batch(self, outputs: jax.Array, points: Points) -> jax.Array:
        """A loss that must get its batch whole, and without padding. It is the only term's."""
        (term,), slots = self.objective.terms, points.weights.ndim
        places = self._places if points.is_short is None else slice(self._batch_size)
        arrays = _centred(outputs, points), points.y, points.weights
        rows, y, weights = inputs.take(_by_point(arrays, slots), places)

        def of_first(count: int) -> jax.Array:
            values = term.loss.criterion(rows[:count], inputs.take(y, slice(count)))
            return jnp.asarray(term.loss.weighted(values, weights[:count]), rows.dtype)

        left_over = term.network.points % len(rows)
        if points.is_short is None or not left_over or term.loss.is_by_point:
            return of_first(len(rows))
        return jax.lax.cond(
            points.is_short, lambda: of_first(left_over), lambda: of_first(len(rows))
        )

    def _equalized(self, outputs: jax.Array, points: Points, equalizer: Equalizer) -> jax.Array:
        residual = (_centred(outputs, points) - points.y).reshape(-1, outputs.shape[-1])
        by_point = residual[self._places].reshape(len(equalizer.waves.weights), -1)
        return float(self.objective.point_weights.sum()) * equalizer.loss(by_point, 0)

    @functools.cached_property
    def _places(self) -> slice | np.ndarray:
        """Where the first term's points are, among its engine's slots."""
        network = self.objective.network
        with jax.ensure_compile_time_eval():
            slots = self.engines[0].arrange(inputs.cast(network.x, network.dtype))[1].ravel()
        places = np.argsort(slots)[-network.points :]
        return slice(network.points) if (places == np.arange(network.points)).all() else places

    @property
    def _losses_recorded(self) -> int:
        return 1 if len(self.engines) == 1 else 1 + len(self.engines)

    def record_length(self, data: Data) -> int:
        """How many numbers a record has."""
        probes = data.terms[0].probes
        return self._losses_recorded + (0 if probes is None else probes.shape[-1])

    def split(self, records: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The losses, those of the terms, and the projections, from a record on each row."""
        losses, projections = np.hsplit(records, [self._losses_recorded])
        return losses[:, 0], losses[:, -len(self.engines) :], projections


def _in_slots(array: np.ndarray, slots: np.ndarray, dtype: np.dtype) -> np.ndarray:
    arranged = array[slots].astype(dtype)
    arranged[slots < 0] = 0
    return arranged


def _rows(array: jax.Array, indices: Array) -> jax.Array:
    """Some points of an array that the dense engine has arranged, in blocks and in their order."""
    by_point = array.reshape(-1, *array.shape[2:])
    return by_point.at[indices].get(mode="promise_in_bounds", wrap_negative_indices=False)


def _centred(outputs: jax.Array, points: Points) -> jax.Array:
    return outputs if points.offset is None else outputs - points.offset


def _total(loss: Loss, outputs: jax.Array, points: Points) -> jax.Array:
    """For a loss that takes each point by itself, and so any block of them."""
    values = loss.criterion(*_by_point((_centred(outputs, points), points.y), points.weights.ndim))
    return jnp.sum(points.weights * values.reshape(*points.weights.shape, -1).mean(axis=-1))


def _by_point(arrays: PyTree, slot_axes: int) -> PyTree:
    return jax.tree.map(lambda array: array.reshape(-1, *array.shape[slot_axes:]), arrays)
