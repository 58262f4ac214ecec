"""`Sample`: a few of a set-up's points, which stand for all of them in its curvature."""

import dataclasses
import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np

from ntkspec.backend.arrays import PyTree
from ntkspec.boundary import arguments
from ntkspec.models import inputs, libraries
from ntkspec.models.model import Options, is_inexact
from ntkspec.objective import loaders, terms
from ntkspec.objective.objective import Objective, Recipe, Summand, objective_of

SAMPLED_POINTS = 512
MOST_ROWS = 2**22  # A point with very many outputs, such as a text's logits, needs less company.
# A row's chance grows with its squared norm, from this many times the mean.
LARGE_FROM = 4


class Drawn(NamedTuple):
    """Some points of a term, and the chance that each had. Its weights make up for those."""

    term: Summand
    chances: np.ndarray


@dataclass(frozen=True, eq=False)
class Sample:
    """What `curvature` and `KernelMonitor` measure.

    Attributes:
        objective: On the points that were drawn. A loader has a summand for each shape of row.
        chances: Those of each summand's points.
        points: How many each of the user's terms has in all.
        batch_size: The user's, if it is known.
        source: The `x` and `y` on the host that give it again; None for terms.
    """

    objective: Objective
    chances: list[np.ndarray]
    points: np.ndarray
    batch_size: int | None
    source: tuple[PyTree, PyTree] | None

    @property
    def points_in_a_step(self) -> int:
        """Those of the largest term."""
        most = int(self.points.max())
        return min(self.batch_size or most, most)

    @classmethod
    def of(
        cls,
        network: object,
        x: PyTree,
        y: object,
        options: Options,
        *,
        max_points: int | None,
        batch_size: int | None,
        weights: object,
        loss: Any,
        center: bool | None,
    ) -> "Sample":
        """From a public call's `(network, x, y)`, `(params, terms)` or `(network, loader)`."""
        most = None if max_points is None else arguments.integer("max_points", max_points, 2)
        size = None if batch_size is None else arguments.integer("batch_size", batch_size, 1)
        network = libraries.as_it_trains(network)
        if terms.find(x) is None and loaders.is_loader(x, y):
            arguments.refuse("applies to arrays, and not to a loader", weights=weights)
            loaded = loaders.read(x, most, options.seed).with_batch_size(size)
            whole = loaded.objective(network, Recipe(loss=loss, center=center), options)
            return cls.of_loader(whole, loaded, most)
        whole = objective_of(network, x, y, options, weights=weights, loss=loss, center=center)
        return cls.of_arrays(whole, x, most, size)

    @classmethod
    def of_arrays(
        cls, whole: Objective, x: PyTree, most: int | None, batch_size: int | None
    ) -> "Sample":
        """Up to `most` points of each term of the objective that was made of the user's `x`."""
        drawn = [_of_arrays(term, most, batch_size) for term in whole.terms]
        return cls(
            objective=dataclasses.replace(whole, terms=tuple(each.term for each in drawn)),
            chances=[each.chances for each in drawn],
            points=np.array([each.points for each in whole.networks]),
            batch_size=batch_size,
            source=None if whole.has_terms else _source(whole, x),
        )

    @classmethod
    def of_loader(cls, whole: Objective, loaded: loaders.Loaded, most: int | None) -> "Sample":
        """About `most` points of the objective that was made of a loader's batches."""
        seen, drawn = sum(map(sum, loaded.sizes)), []
        for term, sizes in zip(whole.terms, loaded.sizes, strict=True):
            share = sum(sizes) / seen
            weighted = dataclasses.replace(term, weights=share * term.weights)
            drawn.append(_of_batches(weighted, sizes, most and max(2, round(share * most))))
        return cls(
            objective=dataclasses.replace(whole, terms=tuple(each.term for each in drawn)),
            chances=[each.chances * seen / loaded.points for each in drawn],
            points=np.array([loaded.points]),
            batch_size=loaded.batch_size,
            source=([tuple(batch) for group in loaded.groups for batch in group], None),
        )


def _source(whole: Objective, x: Any) -> tuple[PyTree, PyTree]:
    (term,), network = whole.terms, whole.network
    y = term.y if callable(whole.recipe.loss) else network.layout.restore(term.y.ravel())
    return arguments.real_array("x", x) if network.model.is_built_in else network.x, y


def _of_arrays(term: Summand, most: int | None, batch_size: int | None) -> Drawn:
    """Points that interact are dealt into batches of the user's size, as an epoch deals them."""
    points, count = term.network.points, _count(term, most)
    size = batch_size if batch_size is not None and batch_size < points else count
    in_batches = count - count % size or count
    drawn = _draw(term, count if count == points else in_batches, favours_large=True)
    network = drawn.term.network
    if network.is_pointwise or not term.network.takes(size):
        return drawn
    if network.mixes_points:
        in_batches = max(in_batches, size)
    has_batches = size < points and size != count
    return _in_batches(_draw(term, in_batches, not network.mixes_points, has_batches), size)


def _count(term: Summand, most: int | None) -> int:
    """How many points to draw."""
    points, outputs = term.network.points, term.network.layout.outputs
    return points if most is None else min(most, max(2, MOST_ROWS // outputs), points)


def _of_batches(term: Summand, sizes: list[int], most: int | None) -> Drawn:
    """Points that interact stay in the loader's own batches, less any of another size."""
    drawn = _of_arrays(term, most, sizes[0])
    if not drawn.term.network.mixes_points:
        return drawn
    full = np.flatnonzero(np.repeat(np.equal(sizes, sizes[0]), sizes))
    chosen = full[: sizes[0] * max(1, _count(term, most) // sizes[0])]
    chances = np.full(len(chosen), len(chosen) / term.network.points)
    return _in_batches(_taken(term, chosen, chances), sizes[0])


def _in_batches(drawn: Drawn, size: int) -> Drawn:
    network = drawn.term.network
    if network.points <= size or network.points % size:
        return drawn
    batched = dataclasses.replace(network, batch_size=size)
    return drawn._replace(term=dataclasses.replace(drawn.term, network=batched))


def _draw(term: Summand, count: int, favours_large: bool, shuffles: bool = False) -> Drawn:
    """That many points, each at most once, with chances that follow their weights."""
    network = term.network
    everything = Drawn(term, np.ones(network.points))
    if count == network.points and not shuffles:
        return everything
    if network.sample(count).points != count:  # It is written for its own number of points.
        return everything
    scores = term.weights * (_largeness(network.x) if favours_large else 1)
    chances = _chances(scores if scores.any() else np.ones(network.points), count)
    order = np.random.default_rng(network.variables.seed).permutation(network.points)
    marks = np.arange(round(chances.sum())) + 0.5
    chosen = order[np.searchsorted(np.cumsum(chances[order]), marks)]
    return _taken(term, chosen, chances[chosen])


def _taken(term: Summand, chosen: np.ndarray, chances: np.ndarray) -> Drawn:
    network = dataclasses.replace(term.network, x=inputs.take(term.network.x, chosen))
    weights = term.weights[chosen] / chances
    return Drawn(Summand(network, inputs.take(term.y, chosen), weights, term.loss), chances)


def _largeness(x: PyTree) -> np.ndarray:
    """1 for an ordinary row. A first layer's gradient grows with its input, and so does this."""
    squares = np.zeros(inputs.count(x))
    for leaf in filter(is_inexact, jax.tree.leaves(x)):
        rows = np.reshape(leaf, (len(leaf), -1))
        squares += np.einsum("ij,ij->i", rows, rows)
    mean = squares.mean()
    return (
        np.maximum(1, squares / (LARGE_FROM * mean))
        if 0 < mean < math.inf
        else np.ones(len(squares))
    )


def _chances(scores: np.ndarray, count: int) -> np.ndarray:
    """In proportion to the scores but at most 1, and `count` in all if so many are positive."""
    if np.count_nonzero(scores) <= count:
        return (scores > 0).astype(float)
    falling = np.sort(scores)[::-1]
    # If the i largest are certain, the others share what is left in this proportion.
    factors = (count - np.arange(count)) / np.cumsum(falling[::-1])[::-1][:count]
    return np.minimum(1, scores * factors[np.argmax(factors * falling[:count] <= 1)])
