"""The points of a Gauss–Newton step: fresh, where the residual is large, and summed into rows."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh

from ntkspec.backend.arrays import PyTree
from ntkspec.models import inputs
from ntkspec.objective.objective import Objective, Summand
from ntkspec.objective.terms import HELD_BACK_DRAW, STEPS_DRAW
from ntkspec.tangents.linearisation import Linearisation
from ntkspec.tangents.network import Network
from ntkspec.training.newton.blocks import Block, BlockProgram, WeightedPoints, errors

BLOCK_ROWS = 128
SUMMED_POINTS = 4  # in a row, so that rare points, such as a shock's, are in every step
CANDIDATES = 4  # for each point of a step
MOST_DRAWS = 64  # times the candidates, to find as many within a window of time

# Fixed points are taken whole if they have so few rows, or if their normal matrix takes so little
# arithmetic and their Jacobian so few entries.
WHOLE_ROWS, WHOLE_ARITHMETIC, WHOLE_ENTRIES = 2048, 2**33, 2**26
LARGEST_BLOCK, BLOCK_ENTRIES = 1024, 2**25  # its rows, and the numbers that they take

# A term of so many fixed points keeps this share from the steps, if the network might fit the rest
# exactly: that is, if there are at most so many rows for each parameter.
HELD_BACK_FROM, HELD_BACK_SHARE, ROWS_FOR_A_PARAMETER = 100, 0.1, 2


class Judgement(NamedTuple):
    """The loss of some parameters in each term, as the run measures it.

    Attributes:
        losses: On the fixed points, or on the draw that no step sees.
        in_window: The same, up to the latest time that is being learnt.
        fitted: On the points that are not held back, scaled to stand for all.
        unseen: On those that are. It is the same as `fitted` if there are none.
    """

    losses: np.ndarray
    in_window: np.ndarray
    fitted: np.ndarray
    unseen: np.ndarray


class Scope(NamedTuple):
    """Which points a step may see: none after the `latest` time, and perhaps none held back."""

    latest: float
    holds_back: bool


class TermSampler:
    """The points of one term.

    Attributes:
        network: The term's, or an earlier one that computes as it does.
        programs: Its compiled code, by the points in a block. `program` is that of the steps.
        points: All the fixed ones, or the draw that no step sees.
        is_held_back: A flag for each of them.
        is_sampled: Whether a step may see fewer than all.
        can_grow: Whether a step may have more rows than at first.
        first_blocks: The blocks of the first step.
    """

    network: Network
    programs: dict[int, BlockProgram]

    def __init__(
        self,
        term: Summand,
        position: int,
        y: np.ndarray,
        batch_size: int | None,
        time_axis: int | None,
        may_hold_back: bool,
        mesh: Mesh | None,
        earlier: "TermSampler | None",
    ) -> None:
        is_same = earlier is not None and term.network.computes_as(earlier.network)
        network = self.network = earlier.network if earlier and is_same else term.network
        lent = earlier.programs if earlier and is_same else {}
        self._term, self._time_axis = term, time_axis
        self.points = WeightedPoints(term.network.x, y, term.weights)
        self.is_drawn = term.source is not None
        self._seed, count = (network.variables.seed, position), network.points
        has_batches = batch_size is not None and (self.is_drawn or batch_size < count)
        is_large = batch_size is None and not _is_small(term)
        self.can_grow = network.is_pointwise and not has_batches and (self.is_drawn or is_large)
        self.is_sampled = self.is_drawn or has_batches or self.can_grow
        self._summed = SUMMED_POINTS if self.can_grow else 1

        in_a_step = batch_size if batch_size is not None and has_batches else count
        if self.can_grow:
            in_a_step = SUMMED_POINTS * max(1, BLOCK_ROWS // network.layout.outputs)
        most = max(1, _most_in_a_block(network, in_a_step, mesh) // self._summed)
        self.first_blocks = math.ceil(in_a_step / self._summed / most)
        size = self._summed * math.ceil(in_a_step / self._summed / self.first_blocks)
        judged_size = size if network.is_pointwise else count
        self.programs = {}
        for points in {size, judged_size}:
            program = lent.get(points) or BlockProgram(network, points, mesh)
            self.programs[points] = program.with_fixed(term.network.fixed)
        self.program = self.programs[size]
        self._judged_blocks = self.programs[judged_size].blocks(self.points)

        rng = np.random.default_rng([*self._seed, HELD_BACK_DRAW])
        self.is_held_back = np.zeros(count, bool)
        if may_hold_back and not self.is_drawn and count >= HELD_BACK_FROM:
            self.is_held_back[_to_hold_back(self.points.x, rng)] = True

    @property
    def entries(self) -> int:
        """About how many numbers a row takes."""
        return self.program.entries(self._summed)

    def rows(self, blocks: int) -> int:
        """Those of a step with that many blocks."""
        layout = self.network.layout
        if self.is_whole(blocks):
            return layout.size
        return blocks * layout.outputs * self.program.network.points // self._summed

    def is_whole(self, blocks: int) -> bool:
        """Whether such a step sees all the points."""
        rows = blocks * self.program.network.points // self._summed
        has_grown = self.can_grow and not self.is_drawn and rows >= len(self.points.weights)
        return has_grown or not self.is_sampled

    def times(self, x: PyTree) -> np.ndarray:
        """That of each point; −∞ if they have no time."""
        return (
            np.full(inputs.count(x), -np.inf)
            if self._time_axis is None
            else _as_columns(x)[:, self._time_axis]
        )

    def judge(self, parameters: np.ndarray, latest: float) -> Judgement:
        """This term's part of a judgement."""
        weights, is_held_back = self.points.weights, self.is_held_back
        by_point = _losses(self._judged_blocks, parameters)[: len(weights)]

        def among(chosen: np.ndarray) -> float:
            share = weights[chosen].sum() / (weights.sum() or 1)
            return by_point[chosen].sum() / share if share else 0.0

        fitted = among(~is_held_back)
        unseen = among(is_held_back) if is_held_back.any() else fitted
        in_window = among(self.times(self.points.x) <= latest)
        return Judgement(*np.array([by_point.sum(), in_window, fitted, unseen]))

    def blocks(self, step: int, count: int, scope: Scope, parameters: np.ndarray) -> list[Block]:
        """Those of a step. Their loss is, on average, that of all the points in the `scope`."""
        if self.is_whole(count):
            weights = self.points.weights * self._is_allowed(scope)
            return self.program.blocks(self.points._replace(weights=weights))
        rng = np.random.default_rng([*self._seed, STEPS_DRAW, step])
        size = count * self.program.network.points
        if not self.network.is_pointwise:
            return self.program.blocks(self._candidates(rng, size, scope))
        candidates = self._candidates(rng, CANDIDATES * size, scope)
        magnitudes = np.sqrt(_losses(self.program.blocks(candidates), parameters))
        blocks = self.program.blocks(_by_residual(candidates, magnitudes, size, rng))
        if self._summed == 1:
            return blocks
        return [
            block._replace(
                multipliers=block.multipliers * rng.choice([-1, 1], block.multipliers.shape),
                summed=self._summed,
            )
            for block in blocks
        ]

    def _is_allowed(self, scope: Scope) -> np.ndarray:
        is_early = self.times(self.points.x) <= scope.latest
        return is_early & ~self.is_held_back if scope.holds_back else is_early

    def _candidates(self, rng: np.random.Generator, count: int, scope: Scope) -> WeightedPoints:
        """That many within the scope, each as likely as any other."""
        if self.is_drawn:
            return self._drawn(rng, count, scope.latest)
        allowed = np.flatnonzero(self._is_allowed(scope) & (self.points.weights > 0))
        if not allowed.size:
            return self.points.taken(np.zeros(count, int))._replace(weights=np.zeros(count))
        chosen = self.points.taken(
            np.resize(rng.choice(allowed, min(count, allowed.size), False), count)
        )
        return chosen._replace(weights=chosen.weights * allowed.size / count)

    def _drawn(self, rng: np.random.Generator, count: int, latest: float) -> WeightedPoints:
        """The user's functions get the same number at every call, since they may compile."""
        at_once, kept, found, tried = self.network.points, [], 0, 0
        while found < count and tried < MOST_DRAWS * count:
            x, y = self._term.draw(rng, at_once)
            kept.append(inputs.take((x, y), self.times(x) <= latest))
            found, tried = found + len(kept[-1][1]), tried + at_once
            if not found:  # As for a term at the last time.
                return WeightedPoints(x, y, weights=np.zeros(at_once)).taken(np.zeros(count, int))
        x, y = jax.tree.map(lambda *parts: np.concatenate(parts), *kept)
        weights = np.full(found, self.points.weights.sum() * found / tried / count)
        return WeightedPoints(x, y, weights).taken(np.arange(count) % found)


def _losses(blocks: list[Block], parameters: np.ndarray) -> np.ndarray:
    """Each point's part of the loss."""
    weights = np.concatenate([block.points.weights for block in blocks])
    squares = np.sum(np.concatenate(errors(blocks, parameters)) ** 2, axis=1)
    return np.where(weights > 0, weights * squares / 2, 0)


def _by_residual(
    candidates: WeightedPoints, magnitudes: np.ndarray, count: int, rng: np.random.Generator
) -> WeightedPoints:
    """Each is kept with a chance ∝ |r| / mean |r| + 1, and its weight is divided by that chance."""
    magnitudes = np.nan_to_num(magnitudes, posinf=0)
    shares = 1 + magnitudes / (magnitudes.mean() or 1)
    chances = count * shares / shares.sum()
    places = np.searchsorted(np.cumsum(chances), np.arange(count) + rng.random())
    chosen = rng.permutation(np.minimum(places, len(chances) - 1))
    points = candidates.taken(chosen)
    return points._replace(weights=points.weights / chances[chosen])


def _to_hold_back(x: PyTree, rng: np.random.Generator) -> np.ndarray:
    """The indices of random points, and of the outermost along each column.

    A wrong solution of an equation can hide its whole residual in a thin layer at the edge or at
    the start, which random points would often miss.
    """
    order = rng.permutation(inputs.count(x))
    count = round(HELD_BACK_SHARE * len(order))
    if isinstance(x, np.ndarray):
        columns = _as_columns(x)[order]
        outermost = order[np.union1d(columns.argmin(axis=0), columns.argmax(axis=0))]
        order = np.concatenate([outermost[: count // 2], order])
    return np.array(list(dict.fromkeys(order))[:count])


def _is_small(term: Summand) -> bool:
    rows, parameters = term.network.layout.size, term.network.variables.size
    is_cheap = rows * parameters**2 <= WHOLE_ARITHMETIC and rows * parameters <= WHOLE_ENTRIES
    return rows <= WHOLE_ROWS or is_cheap


def _most_in_a_block(network: Network, points: int, mesh: Mesh | None) -> int:
    """Of that many points in a step. Those that interact must stay together."""
    if not network.is_pointwise:
        if points != network.points and not network.takes(points):
            name = network.model.term
            what = "the network" if name is None else f"term {name!r}"
            raise ValueError(
                f"{what} runs only on all its {network.points:,} points: drop batch_size"
            )
        return points
    entries = Linearisation([network], mesh).jacobian.row_shapes().entries
    return (
        min(network.block_size(LARGEST_BLOCK), BLOCK_ENTRIES // entries) // network.layout.outputs
    )


def samplers_of(
    objective: Objective,
    batch_size: int | None,
    time_axis: int | None,
    hold_back: bool,
    mesh: Mesh | None,
    earlier: Sequence[TermSampler],
) -> list[TermSampler]:
    """One for each term. Those of `earlier` lend their programs to the terms in their places."""
    fixed_rows = sum(term.network.layout.size for term in objective.terms if term.source is None)
    ratio = fixed_rows / objective.network.variables.size
    leaves_too_few = (1 - HELD_BACK_SHARE) * ratio < 1 <= ratio
    may_hold_back = hold_back and ratio <= ROWS_FOR_A_PARAMETER and not leaves_too_few
    samplers = []
    for position, (term, axis) in enumerate(
        zip(objective.terms, _time_axes(objective, time_axis), strict=True)
    ):
        y = term.y
        if objective.recipe.center:
            y = y + Linearisation([term.network]).finite_outputs().reshape(y.shape)
        lender = earlier[position] if position < len(earlier) else None
        samplers.append(
            TermSampler(term, position, y, batch_size, axis, may_hold_back, mesh, lender)
        )
    return samplers


def _as_columns(x: np.ndarray) -> np.ndarray:
    return x.reshape(len(x), -1)


def _time_axes(objective: Objective, time_axis: int | None) -> list[int | None]:
    """For each term. One whose points have fewer columns than another's has no time."""
    columns = [
        _as_columns(each.x).shape[1] if isinstance(each.x, np.ndarray) and each.x.ndim <= 2 else 0
        for each in objective.networks
    ]
    widest = max(columns)
    if time_axis is not None and not -widest <= time_axis < widest:
        raise ValueError(
            f"time_axis={time_axis} must name a column of the points, which have {widest}: they "
            "must be an array of the shape (points, columns)"
        )
    return [time_axis if count == widest else None for count in columns]
