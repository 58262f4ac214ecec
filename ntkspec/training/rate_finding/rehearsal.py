"""`Rehearsal`: short runs of the user's optimiser on a copy, and the batches that they see."""

import abc
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from ntkspec.backend.arrays import PyTree
from ntkspec.models import inputs
from ntkspec.objective.objective import Objective, Summand
from ntkspec.training.plan import epochs


class TermBatch(NamedTuple):
    """Some of one summand's, with weights that make their loss stand for all of its own."""

    x: PyTree
    y: PyTree
    weights: np.ndarray

    @classmethod
    def of(cls, term: Summand, chosen: np.ndarray | slice, scale: float) -> "TermBatch":
        """With their weights times `scale`, over their number."""
        x, y, weights = inputs.take((term.network.x, term.y, term.weights), chosen)
        return cls(x, y, weights * scale / len(weights))


# The points of one step, by the position of their summand.
StepBatch: TypeAlias = dict[int, TermBatch]


class Step(NamedTuple):
    """A batch's loss before an update; and, if asked for, how far that moved its outputs."""

    loss: float
    change: float


class Rehearsal(abc.ABC):
    """A copy of an objective's network, under the optimiser that `make_optimizer` gives for a rate.

    Each framework has a file with a subclass, as its `REHEARSAL`.
    """

    def __init__(self, objective: Objective, make_optimizer: Callable[..., Any]) -> None:
        self.objective, self.make_optimizer = objective, make_optimizer

    @abc.abstractmethod
    def restart(self, rate: float) -> None:
        """Goes back to the user's variables and the same random numbers, with a new optimiser."""

    @abc.abstractmethod
    def step(self, batch: StepBatch, rate: float, watches: bool = False) -> Step:
        """One update. If it `watches`, the outputs' change is found, as a root mean square."""


def batches_of_arrays(objective: Objective, size: int | None) -> Callable[[int], StepBatch]:
    """Each step's batch, from shuffled epochs. A term with no more points is taken whole."""
    streams = [
        itertools.chain.from_iterable(epochs(network, size, position))
        if size is not None and size < network.points
        else itertools.repeat(slice(None))
        for position, network in enumerate(objective.networks)
    ]
    chosen: list[list[Any]] = []

    def batch_at(step: int) -> StepBatch:
        while len(chosen) <= step:
            chosen.append([next(stream) for stream in streams])
        pairs = enumerate(zip(objective.terms, chosen[step], strict=True))
        return {i: TermBatch.of(term, rows, scale=term.network.points) for i, (term, rows) in pairs}

    return batch_at


def batches_of_loader(
    objective: Objective, sizes: Sequence[Sequence[int]]
) -> Callable[[int], StepBatch]:
    """The same for summands that each join batches of those sizes. They take turns, over and over.

    A batch that is shorter than the others of its summand is left out.
    """
    places = []
    for position, its_sizes in enumerate(sizes):
        for count, end in enumerate(itertools.accumulate(its_sizes)):
            if its_sizes[count] == max(its_sizes):
                places.append(
                    (count / len(its_sizes), position, slice(end - its_sizes[count], end))
                )
    places.sort(key=lambda place: place[:2])

    def batch_at(step: int) -> StepBatch:
        _, position, rows = places[step % len(places)]
        term = objective.terms[position]
        return {position: TermBatch.of(term, rows, scale=term.network.points)}

    return batch_at
