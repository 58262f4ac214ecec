"""The runs that a sweep consists of, each made when it is needed."""

import dataclasses
import functools
import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import jax
import numpy as np
from numpy.typing import ArrayLike

from ntkspec.backend.arrays import PyTree
from ntkspec.models.model import Model, Options
from ntkspec.objective.objective import Objective, Recipe
from ntkspec.training.plan import OptaxPlan


class Given(NamedTuple):
    """What the user's `data(degree, seed)` returns."""

    x: PyTree
    y: ArrayLike
    weights: ArrayLike | None = None


@dataclass(frozen=True, eq=False)
class Runs:
    """Every degree with every seed. `options` are those of the first run."""

    model: Model
    options: Options
    recipe: Recipe
    plan: OptaxPlan
    data: Callable[[int, int], tuple[PyTree, ...]]
    degrees: np.ndarray
    seeds: np.ndarray

    @functools.cached_property
    def pieces(self) -> list[tuple[int, int]]:
        """Each run's degree and seed."""
        return list(itertools.product(self.degrees.tolist(), self.seeds.tolist()))

    @functools.cached_property
    def first(self) -> Objective:
        """The first run, whose shapes all the others must have."""
        return self._built(0)

    def given(self, index: int) -> Given:
        """A run's arrays, unchecked."""
        arrays = self.data(*self.pieces[index])
        if not hasattr(arrays, "__len__") or len(arrays) < 2:
            raise TypeError("data(degree, seed) must return (x, y) or (x, y, weights)")
        return Given(*arrays[:3])

    def prepare(self, index: int) -> Objective:
        """A run's network with its checked data."""
        objective = self._built(index) if index else self.first
        found, wanted = (jax.tree.map(np.shape, each.network.x) for each in (objective, self.first))
        if found != wanted:
            raise ValueError(
                f"data{self.pieces[index]} has inputs of shape {found}, after {wanted}: "
                "keep one shape, and give unwanted points no weight"
            )
        return objective

    def _built(self, index: int) -> Objective:
        x, y, weights = self.given(index)
        options = dataclasses.replace(self.options, seed=self.pieces[index][1])
        objective = Objective.of_model(self.model, x, y, weights, self.recipe, options)
        objective.require_steady("sweep")
        return objective
