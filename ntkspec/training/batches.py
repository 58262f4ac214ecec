"""Minibatches: which points of each term a step sees, and with what weights."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ntkspec.backend.arrays import Array
from ntkspec.models import inputs
from ntkspec.objective.objective import Objective
from ntkspec.tangents.network import Network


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
