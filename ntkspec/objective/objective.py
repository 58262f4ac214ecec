"""`Objective`: what a run minimises, as a sum of terms that share their parameters."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ntkspec.backend.arrays import PyTree
from ntkspec.boundary import arguments
from ntkspec.boundary.layout import Name, by_row
from ntkspec.networks import inputs, libraries
from ntkspec.networks.building import build
from ntkspec.networks.linearisation import Linearisation
from ntkspec.networks.model import Model, Options
from ntkspec.networks.network import Network
from ntkspec.objective import losses, terms
from ntkspec.objective.terms import Term

# A network is centred unless the user says otherwise, and terms never are.
CENTRED: Any = arguments.Default(True)


@dataclass(frozen=True)
class Recipe:
    """The arguments that make an objective of a model and its data, as `train` describes them."""

    loss: str = losses.SQUARED
    reduction: str = "mean"
    center: bool = True

    def __post_init__(self) -> None:
        for name, options in {"loss": losses.NAMES, "reduction": ("mean", "sum")}.items():
            object.__setattr__(self, name, arguments.choice(name, getattr(self, name), options))
        center = True if self.center is CENTRED else self.center
        object.__setattr__(self, "center", arguments.flag("center", center))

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

    def sample(self, points: int) -> "Summand":
        """On that many of its points, if it runs on them, drawn in proportion to their weights."""
        few, total = self.network.sample(points), self.weights.sum()
        if few.points == self.network.points:
            return self
        order = np.random.default_rng(few.variables.seed).permutation(self.network.points)
        marks = (np.arange(points) + 0.5) * total / points
        chosen = order[np.searchsorted(np.cumsum(self.weights[order]), marks)]
        drawn = dataclasses.replace(few, x=inputs.take(self.network.x, chosen))
        return Summand(drawn, self.y[chosen], np.full(points, total / points), self.loss)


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

    @classmethod
    def of_terms(cls, params: object, given: Mapping[Name, Term], options: Options) -> "Objective":
        """That of the user's terms."""
        return cls._summed(terms.networks_of(params, given, options), given, kind="term")

    @classmethod
    def _summed(
        cls, networks: Sequence[Network], given: Mapping[Name, Term], kind: str
    ) -> "Objective":
        summands = []
        for network, (name, term) in zip(networks, given.items(), strict=True):
            with terms.naming(name, kind):
                loss = losses.Squared(network.layout)
                weights = terms.point_weights(term, network.points)
                summands.append(Summand(network, loss.read("y", term.y), weights, loss))
        if not any(summand.weights.any() for summand in summands):
            raise ValueError(f"every {kind} has the weight 0: {list(given)}")
        return cls(tuple(summands), Recipe(center=False))

    def sample(self, points: int) -> "Objective":
        """The same on a sample of each term."""
        return dataclasses.replace(self, terms=tuple(term.sample(points) for term in self.terms))

    def held_out(self, test: object) -> "Objective | None":
        """The same loss on the points of a `test` argument, if it has any."""
        given = terms.find(test)
        if test is not None and (given is not None) != self.has_terms:
            if self.has_terms:
                raise TypeError("test must be a dict of terms, as the loss is")
            raise TypeError("test must be a pair (x, y), not terms")
        if given is not None:
            (params, _), variables = self.network.model.given, self.network.variables
            options = Options(dtype=variables.dtype, trainable=True)
            built = terms.networks_of(params, given, options, kind="held-out term")
            networks = [dataclasses.replace(network, variables=variables) for network in built]
            return self._summed(networks, given, kind="held-out term")
        if (pair := inputs.held_out(test)) is None:
            return None
        network = self.network.on(pair[0], "the held-out x")
        return self.of(network, pair[1], None, self.recipe, name="the held-out y")

    @property
    def has_terms(self) -> bool:
        """Whether the user wrote it as terms, which then have names."""
        return self.network.model.term is not None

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

    def is_to_be_balanced(self, balance: object) -> bool:
        """From a `balance` argument."""
        if arguments.flag("balance", balance) and not self.has_terms:
            raise ValueError("balance weighs a loss's terms: pass (params, terms), with ns.Term")
        return bool(balance)

    def require_squarable(self) -> None:
        """Refuses a loss that the precision cannot hold. Outputs can make up for tiny targets."""
        residual, dtype = self.targets, self.network.dtype
        lowest, _ = arguments.squarable_range(dtype)
        if not self.recipe.center and 0 < np.abs(residual).max() < lowest:
            residual = residual - Linearisation.of(self.networks).finite_outputs()
        arguments.require_squarable("y", residual, dtype)


def objective_of(
    network: object,
    x: PyTree,
    y: object,
    options: Options,
    *,
    weights: object = None,
    loss: str = losses.SQUARED,
    reduction: str = "mean",
    center: bool = CENTRED,
) -> Objective:
    """From a public call's `(network, x, y)`, or from its `(params, terms)`."""
    recipe = Recipe(loss=loss, reduction=reduction, center=center)
    if (given := terms.find(x)) is None:
        if y is None:
            raise TypeError(
                "y is missing: pass (network, x, y), or (params, terms) with an ns.Term"
            )
        return Objective.of_model(libraries.adopt(network), x, y, weights, recipe, options)
    arguments.refuse(
        "does not apply to terms. Each has its own y and weight, and is half a mean square that is "
        "not centred",
        y=y,
        weights=weights,
        width=options.width,
        loss=None if recipe.loss == losses.SQUARED else loss,
        reduction=None if recipe.reduction == "mean" else reduction,
        center=arguments.said(center) or None,
    )
    return Objective.of_terms(network, given, options)
