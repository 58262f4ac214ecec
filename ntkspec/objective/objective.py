"""`Objective`: what a run minimises, as a sum of terms that share their parameters."""

from dataclasses import dataclass

import numpy as np

from ntkspec.backend.arrays import PyTree
from ntkspec.boundary import arguments
from ntkspec.boundary.layout import by_row
from ntkspec.networks import inputs
from ntkspec.networks.building import build
from ntkspec.networks.model import Model, Options
from ntkspec.networks.network import Network
from ntkspec.objective import losses


@dataclass(frozen=True)
class Recipe:
    """The arguments that make an objective of a model and its data, as `train` describes them."""

    loss: str = losses.SQUARED
    reduction: str = "mean"
    center: bool = True

    def __post_init__(self) -> None:
        for name, options in {"loss": losses.NAMES, "reduction": ("mean", "sum")}.items():
            object.__setattr__(self, name, arguments.choice(name, getattr(self, name), options))
        object.__setattr__(self, "center", arguments.flag("center", self.center))

    def weights(self, given: object, points: int) -> np.ndarray:
        """Each point's factor in the loss, from a `weights` argument."""
        return arguments.sample_weights(given, points) * (points if self.reduction == "sum" else 1)


@dataclass(frozen=True, eq=False)
class Summand:
    """One term, checked: Σ weights · loss(f, y) over the points of a network f.

    Attributes:
        y: The targets, (points, outputs).
        weights: Each point's factor, in the user's units.
    """

    network: Network
    y: np.ndarray
    weights: np.ndarray
    loss: losses.Loss


@dataclass(frozen=True, eq=False)
class Objective:
    """A sum of terms. A model with its data is one."""

    terms: tuple[Summand, ...]
    recipe: Recipe

    @classmethod
    def of(
        cls, network: Network, y: object, weights: object, recipe: Recipe, name: str = "y"
    ) -> "Objective":
        """That of a network that has read its inputs, and the user's other arrays."""
        loss = losses.named(recipe.loss, network.layout)
        term = Summand(network, loss.read(name, y), recipe.weights(weights, network.points), loss)
        return cls((term,), recipe)

    @classmethod
    def of_model(
        cls, model: Model, x: PyTree, y: object, weights: object, recipe: Recipe, options: Options
    ) -> "Objective":
        """The same for a model that is still to be drawn."""
        return cls.of(build(model, x, options, inputs.count_targets(y)), y, weights, recipe)

    def held_out(self, test: object) -> "Objective | None":
        """The same loss on the points of a `test` argument, if it has any."""
        if (pair := inputs.held_out(test)) is None:
            return None
        network = self.network.on(pair[0], "the held-out x")
        return self.of(network, pair[1], None, self.recipe, name="the held-out y")

    @property
    def networks(self) -> list[Network]:
        """Each term's."""
        return [term.network for term in self.terms]

    @property
    def network(self) -> Network:
        """The first, whose variables are those of all."""
        return self.terms[0].network

    @property
    def targets(self) -> np.ndarray:
        """y, for the rows of each term in turn."""
        return np.concatenate([term.y.ravel() for term in self.terms])

    @property
    def point_weights(self) -> np.ndarray:
        """The weights of each term's points in turn."""
        return np.concatenate([term.weights for term in self.terms])

    @property
    def row_weights(self) -> np.ndarray:
        """The weight of each of the `targets`."""
        return by_row(self.point_weights, [network.layout for network in self.networks])

    @property
    def target_size(self) -> float:
        """The targets' root mean square."""
        return float(np.sqrt(np.average(self.targets**2, weights=self.row_weights)))
