"""`Plan`: an objective's steps and stopping rule, and the points that each step sees."""

import functools
import math
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import numpy as np
import optax

from ntkspec.backend.arrays import Array, PyTree
from ntkspec.backend.precision import FULL, product_precision
from ntkspec.boundary import arguments
from ntkspec.models import inputs
from ntkspec.objective.objective import Objective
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

    def points_in_a_step(self, network: Network) -> int:
        """How many of a term's points one step sees."""
        return min(self.batch_size or network.points, network.points)

    def has_minibatches(self, objective: Objective) -> bool:
        """Whether a step sees fewer than all the points."""
        return any(self.points_in_a_step(each) < each.points for each in objective.networks)

    def require_use_of_checks(self, objective: Objective, test: object, for_batches: bool) -> None:
        """Refuses a `test_every` that nothing would follow. `for_batches`: whether batches do."""
        has_checks = for_batches and self.has_minibatches(objective)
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
    """Some points and their weights, as (blocks, points in a block); or that for many steps."""

    indices: Array
    weights: Array


def epochs(network: Network, size: int, position: int) -> Iterator[np.ndarray]:
    """Each epoch's points for the term at that position, a row per batch.

    The last batch is filled up with the epoch's first points.
    """
    rng, points = np.random.default_rng([network.variables.seed, position]), network.points
    while True:
        yield np.resize(rng.permutation(points), (math.ceil(points / size), size))


class Sampler:
    """The batches of one term. Each epoch has an order of its own."""

    def __init__(self, objective: Objective, position: int, batch_size: int, multiple: int) -> None:
        """A block's points are padded to the `multiple`."""
        self._term, self._is_mean = objective.terms[position], objective.recipe.reduction == "mean"
        self._epochs = self._each_epoch(position, batch_size, multiple)
        self._coming = next(self._epochs)

    def _each_epoch(self, position: int, batch_size: int, multiple: int) -> Iterator[Batch]:
        """The points that only fill up the last batch get no weight there."""
        network, points = self._term.network, self._term.network.points
        shape = (math.ceil(points / batch_size), batch_size)
        shares = (np.arange(math.prod(shape)) < points).reshape(shape).astype(float)
        if self._is_mean:
            shares *= points / shares.sum(axis=1, keepdims=True)
        most = network.block_size(batch_size) * multiple
        _, slots = inputs.in_blocks(np.arange(batch_size), most, multiple)
        shares = shares[:, slots] * (slots >= 0)
        for epoch in epochs(network, batch_size, position):
            indices = epoch[:, slots]
            yield Batch(indices, shares * self._term.weights[indices])

    def take(self, count: int, padded_to: int) -> Batch:
        """The next `count` batches, and then zeros."""
        shape = (padded_to, *self._coming.indices.shape[1:])
        indices, weights = np.zeros(shape, np.int32), np.zeros(shape, self._term.network.dtype)
        done = 0
        while done < count:
            if not len(self._coming.indices):
                self._coming = next(self._epochs)
            more = min(count - done, len(self._coming.indices))
            indices[done : done + more] = self._coming.indices[:more]
            weights[done : done + more] = self._coming.weights[:more]
            self._coming = Batch(self._coming.indices[more:], self._coming.weights[more:])
            done += more
        return Batch(indices, weights)
