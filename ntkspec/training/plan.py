"""`Plan`: an objective's steps and stopping rule, and the points that each step sees."""

import functools
import math
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import jax
import numpy as np
import optax

from ntkspec.backend.arrays import Array, PyTree
from ntkspec.backend.precision import FULL, product_precision
from ntkspec.boundary import arguments
from ntkspec.models import inputs
from ntkspec.objective.objective import Objective, Summand
from ntkspec.objective.terms import STEPS_DRAW
from ntkspec.tangents.network import Network

MAX_STEPS = 10**8
DEFAULT_TESTS = 100  # per run, if `test_every` is not given

Callback: TypeAlias = Callable[[int, PyTree], object]


@dataclass(frozen=True, kw_only=True)
class Plan:
    """The steps, the batches and the stopping rule, as `train` describes them."""

    steps: int
    tolerance: float | None = None
    target_loss: float | None = None
    batch_size: int | None = None
    test_every: int | None = None
    callback: Callback | None = None

    def __post_init__(self) -> None:
        put = functools.partial(object.__setattr__, self)
        put("steps", arguments.integer("steps", self.steps, 0, MAX_STEPS))
        for name in ("batch_size", "test_every"):
            if getattr(self, name) is not None:
                put(name, arguments.integer(name, getattr(self, name), 1))
        if self.callback is not None and not callable(self.callback):
            raise TypeError(f"callback={self.callback!r} must be a function of (step, params)")
        if self.target_loss is not None:
            put("target_loss", arguments.number("target_loss", self.target_loss))
        if self.tolerance is not None:
            put("tolerance", arguments.number("tolerance", self.tolerance, below=1))

    @property
    def check_every(self) -> int:
        """The steps between two losses on all the points."""
        return self.test_every or max(1, math.ceil(self.steps / DEFAULT_TESTS))

    def points_in_a_step(self, term: Summand) -> int:
        """How many of a term's points one step sees."""
        size = self.batch_size or term.network.points
        return size if term.source else min(size, term.network.points)

    def samples(self, term: Summand) -> bool:
        """Whether a step sees other points than all of those that the term holds."""
        return bool(term.source) or self.points_in_a_step(term) < term.network.points

    def has_minibatches(self, objective: Objective) -> bool:
        """Whether that is so of any term."""
        return any(map(self.samples, objective.terms))

    def require_use_of_checks(self, objective: Objective, test: object) -> None:
        """Refuses a `test_every` that nothing would follow."""
        has_checks = math.isfinite(self.threshold(objective)) and self.has_minibatches(objective)
        if test is None and self.callback is None and not has_checks:
            why = "applies only with test or callback, or to the checks of a run on batches"
            arguments.refuse(why, test_every=self.test_every)

    def threshold(self, objective: Objective) -> float:
        """The loss at which a run has converged; −inf if there is none."""
        if self.tolerance is None:
            return -math.inf if self.target_loss is None else self.target_loss
        if self.target_loss is not None or not all(t.loss.is_squared for t in objective.terms):
            raise ValueError(
                "tolerance is a ratio of residual norms, for loss='squared' without a "
                "target_loss: pass target_loss alone"
            )
        if objective.has_terms and not objective.target_size:
            raise ValueError(
                "tolerance is a share of the targets, which are all 0: pass target_loss"
            )
        return self.tolerance**2 * float(objective.row_weights @ objective.targets**2) / 2


@dataclass(frozen=True)
class OptaxPlan(Plan):
    """The same with an optimiser, and the precision of its products."""

    optimizer: optax.GradientTransformation
    precision: str = FULL

    def __post_init__(self) -> None:
        if not (hasattr(self.optimizer, "init") and hasattr(self.optimizer, "update")):
            raise TypeError(
                f"optimizer={self.optimizer!r} must come from optax, such as optax.sgd(1.0)"
            )
        object.__setattr__(self, "precision", product_precision(self.precision))
        super().__post_init__()

    @property
    def identity(self) -> Hashable:
        """Equal for plans with the same settings and the very same optimiser."""
        settings = (value for name, value in vars(self).items() if name != "optimizer")
        return id(self.optimizer), *settings


class Batch(NamedTuple):
    """Some points and their weights, as (blocks, points in a block); or that for many steps.

    Attributes:
        indices: Theirs among a term's fixed points.
        drawn: In place of those, fresh inputs and their targets.
    """

    weights: Array
    indices: Array | None = None
    drawn: tuple[PyTree, Array] | None = None


def epochs(network: Network, size: int, position: int) -> Iterator[np.ndarray]:
    """Each epoch's points for the term at that position, a row per batch.

    The last batch is filled up with the epoch's first points.
    """
    rng, points = np.random.default_rng([network.variables.seed, position]), network.points
    while True:
        yield np.resize(rng.permutation(points), (math.ceil(points / size), size))


class Sampler:
    """The batches of one term. Each epoch has an order of its own, or a draw of its own."""

    def __init__(self, objective: Objective, position: int, batch_size: int, multiple: int) -> None:
        """A block's points are padded to the `multiple`."""
        self._term, self._is_mean = objective.terms[position], objective.recipe.reduction == "mean"
        most = self._term.network.block_size(batch_size) * multiple
        _, self._slots = inputs.in_blocks(np.arange(batch_size), most, multiple)
        each = self._each_draw if self._term.source else self._each_epoch
        self._epochs = each(position, batch_size)
        self._coming = next(self._epochs)

    def _each_epoch(self, position: int, batch_size: int) -> Iterator[Batch]:
        """The points that only fill up the last batch get no weight there."""
        network, points = self._term.network, self._term.network.points
        shape = (math.ceil(points / batch_size), batch_size)
        shares = (np.arange(math.prod(shape)) < points).reshape(shape).astype(float)
        if self._is_mean:
            shares *= points / shares.sum(axis=1, keepdims=True)
        shares = shares[:, self._slots] * (self._slots >= 0)
        for epoch in epochs(network, batch_size, position):
            indices = epoch[:, self._slots].astype(np.int32)
            yield Batch((shares * self._term.weights[indices]).astype(network.dtype), indices)

    def _each_draw(self, position: int, batch_size: int) -> Iterator[Batch]:
        """Small batches are drawn many at a time."""
        network = self._term.network
        rng = np.random.default_rng([network.variables.seed, position, STEPS_DRAW])
        count = math.ceil(network.points / batch_size)
        places = np.arange(count * batch_size).reshape(count, -1)[:, self._slots]
        weights = np.broadcast_to(self._slots >= 0, places.shape) * self._term.weights.sum()
        while True:
            drawn = inputs.take(self._term.draw(rng, count * batch_size), places)
            yield inputs.cast(Batch(weights / batch_size, drawn=drawn), network.dtype)

    def take(self, count: int, padded_to: int) -> Batch:
        """The next `count` batches, and then zeros."""
        taken = jax.tree.map(lambda a: np.zeros((padded_to, *a.shape[1:]), a.dtype), self._coming)
        done = 0
        while done < count:
            if not inputs.count(self._coming):
                self._coming = next(self._epochs)
            more = min(count - done, inputs.count(self._coming))
            for whole, part in zip(*map(jax.tree.leaves, (taken, self._coming)), strict=True):
                whole[done : done + more] = part[:more]
            self._coming = inputs.take(self._coming, slice(more, None))
            done += more
        return taken
