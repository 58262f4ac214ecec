"""`Objective`: what a run minimises, as a sum of terms that share their parameters."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ntkspec.backend.arrays import PyTree
from ntkspec.boundary import arguments
from ntkspec.boundary.layout import Layout, Name, by_row, row_ranges
from ntkspec.models import inputs, libraries
from ntkspec.models.model import Model, Options
from ntkspec.objective import losses, terms
from ntkspec.objective.terms import Term
from ntkspec.tangents.building import build
from ntkspec.tangents.linearisation import Linearisation
from ntkspec.tangents.network import Network


@dataclass(frozen=True)
class Recipe:
    """The arguments that make an objective of a model and its data, as `train` describes them."""

    loss: losses.Given = losses.SQUARED
    reduction: str = "mean"
    center: bool | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "loss", losses.checked(self.loss))
        reduction = arguments.choice("reduction", self.reduction, ("mean", "sum"))
        object.__setattr__(self, "reduction", reduction)
        if self.center is not None:
            object.__setattr__(self, "center", arguments.flag("center", self.center))

    def for_model(self, model: Model) -> "Recipe":
        """With `center` decided. Only the built-in networks' theory assumes it."""
        return dataclasses.replace(self, center=model.is_built_in) if self.center is None else self

    def weights(self, given: object, points: int) -> np.ndarray:
        """Each point's factor in the loss, from a `weights` argument."""
        return arguments.sample_weights(given, points) * (points if self.reduction == "sum" else 1)


@dataclass(frozen=True, eq=False)
class Summand:
    """One term, checked: Σ weights · loss(f, y) over the points of a network f.

    Attributes:
        y: The targets: (points, outputs) for a named loss, and else as the user's takes them.
        weights: Each point's factor, in the user's units.
        source: The user's term, if it draws its points.
    """

    network: Network
    y: PyTree
    weights: np.ndarray
    loss: losses.Loss
    source: Term | None = None

    def draw(self, rng: np.random.Generator, count: int) -> tuple[PyTree, np.ndarray]:
        """That many fresh points from its `source`, and their targets."""
        network, source = self.network, self.source
        assert source is not None and network.model.term is not None
        with terms.naming(network.model.term):
            fresh = terms.on_fixed_points(source, rng, count)
            x = network.model.read_like(fresh.x, network.x, "draw(rng, n)")
            loss = losses.Squared(dataclasses.replace(network.layout, points=count))
            return x, loss.read("y", arguments.without_missing("y", fresh.y, np.ones(count))[0])


@dataclass(frozen=True, eq=False)
class Objective:
    """A sum of terms. A model with its data is one.

    Attributes:
        given: The network as the user passed it, or the pair `(params, terms)`.
        options: Those that such terms were built with.
    """

    terms: tuple[Summand, ...]
    recipe: Recipe
    given: Any = None
    options: Options = field(default_factory=Options)

    @classmethod
    def of(
        cls, network: Network, y: object, weights: object, recipe: Recipe, name: str = "y"
    ) -> "Objective":
        """That of a network that has read its inputs, and the user's other arrays."""
        by_point = recipe.weights(weights, network.points)
        loss, targets = losses.with_targets(recipe.loss, network, name, y, by_point)
        if not loss.is_by_point:
            why = "needs a loss for each point, and this one gives that of the batch"
            arguments.refuse(why, weights=weights, reduction=recipe.reduction == "sum" or None)
        return cls(
            (Summand(network, targets, by_point, loss),),
            recipe.for_model(network.model),
            network.model.given,
        )

    @classmethod
    def of_model(
        cls, model: Model, x: PyTree, y: object, weights: object, recipe: Recipe, options: Options
    ) -> "Objective":
        """The same for a model that is still to be drawn."""
        libraries.refuse_parameters(model.given, or_computed=False, x=x, y=y, weights=weights)
        return cls.of(build(model, x, options, inputs.count_targets(y)), y, weights, recipe)

    @classmethod
    def of_terms(cls, params: object, given: Mapping[Name, Term], options: Options) -> "Objective":
        """That of the user's terms."""
        fixed = terms.all_on_fixed_points(given, options.seed)
        summed = cls._summed(terms.networks_of(params, fixed, options), fixed, kind="term")
        summands = tuple(
            dataclasses.replace(summand, source=term if terms.is_function(term.x) else None)
            for summand, term in zip(summed.terms, given.values(), strict=True)
        )
        return dataclasses.replace(summed, terms=summands, given=(params, given), options=options)

    @classmethod
    def _summed(
        cls, networks: Sequence[Network], given: Mapping[Name, Term], kind: str
    ) -> "Objective":
        summands = []
        for network, (name, term) in zip(networks, given.items(), strict=True):
            with terms.naming(name, kind):
                weights = terms.point_weights(term, network.points)
                loss, targets = losses.with_targets(losses.SQUARED, network, "y", term.y, weights)
                summands.append(Summand(network, targets, weights, loss))
        if not any(summand.weights.any() for summand in summands):
            raise ValueError(f"every {kind} has the weight 0: {list(given)}")
        return cls(tuple(summands), Recipe(center=False))

    def with_networks(self, networks: Sequence[Network]) -> "Objective":
        """The same for other networks on the same points."""
        pairs = zip(self.terms, networks, strict=True)
        summands = (dataclasses.replace(term, network=network) for term, network in pairs)
        return dataclasses.replace(self, terms=tuple(summands))

    def held_out(self, test: object) -> "Objective | None":
        """The same loss on the points of a `test` argument, if it has any."""
        given = terms.find(test)
        if test is not None and (given is not None) != self.has_terms:
            if self.has_terms:
                raise TypeError("test must be a dict of terms, as the loss is")
            raise TypeError("test must be a pair (x, y), not terms")
        if given is not None:
            (params, _), variables = self.given, self.network.variables
            options = dataclasses.replace(self.options, dtype=variables.dtype)
            kind = "held-out term"
            given = terms.all_on_fixed_points(given, options.seed, terms.HELD_OUT_DRAW, kind)
            built = terms.networks_of(params, given, options, kind)
            networks = [network.with_variables(variables).for_inference() for network in built]
            return self._summed(networks, given, kind)
        if (pair := inputs.held_out(test)) is None:
            return None
        network = self.network.on(pair[0], "the held-out x").for_inference()
        return self.of(network, pair[1], None, self.recipe, name="the held-out y")

    @property
    def has_terms(self) -> bool:
        """Whether the user wrote it as terms, which then have names."""
        return self.network.model.term is not None

    @property
    def networks(self) -> list[Network]:
        """That of each term."""
        return [term.network for term in self.terms]

    @property
    def layouts(self) -> list[Layout]:
        """Those of each term's outputs."""
        return [network.layout for network in self.networks]

    @property
    def network(self) -> Network:
        """The first, whose variables are those of all."""
        return self.terms[0].network

    @property
    def targets(self) -> np.ndarray:
        """y, for the rows of each term in turn."""
        return np.concatenate([term.loss.as_outputs(term.y).ravel() for term in self.terms])

    @property
    def point_weights(self) -> np.ndarray:
        """The weights of each term's points in turn."""
        return np.concatenate([term.weights for term in self.terms])

    @property
    def row_weights(self) -> np.ndarray:
        """The weight of each of the `targets`."""
        return by_row(self.point_weights, self.layouts)

    @property
    def target_size(self) -> float:
        """The targets' root mean square; 0 under the user's loss, where they may be anything."""
        if callable(self.recipe.loss):
            return 0.0
        return float(np.sqrt(np.average(self.targets**2, weights=self.row_weights)))

    def offsets(self, linearisation: Linearisation) -> np.ndarray | float:
        """What is subtracted from the outputs of its networks' `linearisation`."""
        return linearisation.outputs(self.network.trained) if self.recipe.center else 0.0

    def loss_of(self, outputs: np.ndarray) -> float:
        """The loss of a vector over its rows."""
        pairs = zip(self.terms, row_ranges(self.layouts), strict=True)
        with np.errstate(all="ignore"):  # The outputs may be those of a diverged run.
            return sum(
                term.loss.total(outputs[rows].reshape(len(term.weights), -1), term.y, term.weights)
                for term, rows in pairs
            )

    def is_to_be_balanced(self, balance: object) -> bool:
        """From a `balance` argument."""
        if arguments.flag("balance", balance) and not self.has_terms:
            raise ValueError("balance weighs a loss's terms: pass (params, terms), with ns.Term")
        return bool(balance)

    def require_steady(self, call: str) -> None:
        """As `Network.require_steady`, for each term."""
        for network in self.networks:
            network.require_steady(call)

    def require_squarable(self) -> None:
        """Refuses a loss that the precision cannot hold. Outputs can make up for tiny targets."""
        if callable(self.recipe.loss):
            return
        residual, dtype = self.targets, self.network.dtype
        lowest, _ = arguments.squarable_range(dtype)
        if not self.recipe.center and 0 < np.abs(residual).max() < lowest:
            residual = residual - Linearisation(self.networks).finite_outputs()
        arguments.require_squarable("y", residual, dtype)


def objective_of(
    network: object,
    x: PyTree,
    y: object,
    options: Options,
    *,
    weights: object = None,
    loss: losses.Given = losses.SQUARED,
    reduction: str = "mean",
    center: bool | None = None,
) -> Objective:
    """From a public call's `(network, x, y)`, or from its `(params, terms)`."""
    recipe = Recipe(loss=loss, reduction=reduction, center=center)
    if (given := terms.find(x)) is None:
        if y is None:
            raise TypeError(
                "y is missing: pass (network, x, y), or (params, terms) with an ns.Term. A loader "
                "serves diagnose, curvature, find_learning_rate and KernelMonitor"
            )
        return Objective.of_model(libraries.adopt(network), x, y, weights, recipe, options)
    why = (
        "does not apply to terms. Each has its own y and weight, and is half a mean square that is "
        "not centred"
    )
    arguments.refuse(why, y=y, weights=weights, width=options.width)
    for name, of_terms in {"loss": losses.SQUARED, "reduction": "mean", "center": False}.items():
        if getattr(recipe, name) not in (of_terms, None):
            raise ValueError(f"{name} {why}")
    return Objective.of_terms(network, given, options)
