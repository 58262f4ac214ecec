"""`Residuals`: an objective's squared loss on some of its points, on the host."""

import dataclasses
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from ntkspec.backend.arrays import Leaves
from ntkspec.boundary.layout import by_row, row_ranges
from ntkspec.models import inputs
from ntkspec.objective.objective import Objective
from ntkspec.tangents.gram import TangentGram
from ntkspec.tangents.network import Network
from ntkspec.training.batches import epochs


@dataclass(frozen=True, eq=False)
class Residuals:
    """½ Σ weights · (f − targets)², over the rows of a `gram`."""

    gram: TangentGram
    targets: np.ndarray
    weights: np.ndarray

    @classmethod
    def of(cls, objective: Objective) -> "Residuals":
        """On all its points."""
        gram = TangentGram(objective.networks)
        offsets = objective.offsets(gram.linearisation)
        return cls(gram, objective.targets + offsets, objective.row_weights)

    def at(self, trained: Leaves) -> np.ndarray:
        """√weights · (f − targets)."""
        return np.sqrt(self.weights) * (self.gram.linearisation.outputs(trained) - self.targets)

    def term_losses(self, trained: Leaves) -> np.ndarray:
        """Each term's part of the loss."""
        residual = self.at(trained)
        return np.array([loss_of(residual[rows]) for rows in row_ranges(self.gram.layouts)])

    def scaled(self, factors: np.ndarray) -> "Residuals":
        """With each term's weights multiplied by its factor."""
        by_term = np.repeat(factors, [layout.size for layout in self.gram.layouts])
        return dataclasses.replace(self, weights=self.weights * by_term)

    def batches(self, sizes: Sequence[int]) -> Iterator["Residuals"]:
        """Without end, on that many points of each term, with weights that stand for all."""
        networks, layouts = self.gram.networks, self.gram.layouts
        gram = TangentGram(list(map(_on_a_batch, networks, sizes)))
        shares = np.repeat(
            [n.points / size for n, size in zip(networks, sizes, strict=True)], sizes
        )
        factors = by_row(shares, gram.layouts)
        rows_of_points = [
            np.arange(rows.start, rows.stop).reshape(layout.points, -1)
            for layout, rows in zip(layouts, row_ranges(layouts), strict=True)
        ]
        streams = map(_shuffled, networks, sizes, itertools.count())
        for chosen in zip(*streams, strict=True):
            points = [inputs.take(n.x, batch) for n, batch in zip(networks, chosen, strict=True)]
            rows = np.concatenate(list(map(inputs.take, rows_of_points, chosen)), axis=None)
            on_points = gram.at(gram.trained, points)
            yield Residuals(on_points, self.targets[rows], self.weights[rows] * factors)


def loss_of(residual: np.ndarray) -> float:
    """Half the squared norm, and infinite in place of NaN."""
    loss = float(residual @ residual) / 2
    return math.inf if math.isnan(loss) else loss


def _on_a_batch(network: Network, size: int) -> Network:
    if (few := network.sample(size)).points != size:
        term = network.model.term
        what = "the network" if term is None else f"term {term!r}"
        raise ValueError(f"{what} runs only on all its {network.points:,} points: drop batch_size")
    return few


def _shuffled(network: Network, size: int, position: int) -> Iterator[np.ndarray]:
    """A term's batches. One that is taken whole keeps its order."""
    if size == network.points:
        return itertools.repeat(np.arange(size))
    return itertools.chain.from_iterable(epochs(network, size, position))
