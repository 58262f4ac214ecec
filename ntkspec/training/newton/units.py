"""The units of terms and parameters, as a Jacobian shows them, so that a user's do not matter."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ntkspec.steering import balance
from ntkspec.tangents.rows import real_size
from ntkspec.training.newton.blocks import Block, errors
from ntkspec.training.newton.damped_step import NotFiniteStepError
from ntkspec.training.newton.step_jacobian import ROUNDINGS_IN_AN_ENTRY, step_jacobian

# Each entry of a leaf up to this size has its own unit. Those of a larger one share theirs.
FEW_ENTRIES = 16
# Squared norms of columns are brought to within this factor of the median. Most are there already.
USUAL_SPREAD = 1e4
# A residual is far if its square is so many times what a change of 1 in each parameter would make.
FAR = 100
# A term whose target is a constant is measured against what this relative change of them makes.
TYPICAL_CHANGE = 0.01


class MeasuredUnits(NamedTuple):
    """The fields of `GaussNewtonState` that have these names."""

    factors: np.ndarray
    scales: np.ndarray
    influence: np.ndarray
    sizes: np.ndarray


def measured(
    terms: Sequence[Sequence[Block]],
    parameters: np.ndarray,
    influence: np.ndarray,
    highest: np.ndarray,
) -> MeasuredUnits:
    """On each term's blocks, at those parameters. The other two are the state's.

    As in MINPACK, a parameter's scale comes from the largest norm that its column has had.
    """
    groups, ones = _groups(_leaf_sizes(terms[0][0])), np.ones_like(parameters)
    squares = np.array([step_jacobian(each, parameters, ones).column_squares() for each in terms])
    if not np.isfinite(squares).all():
        raise NotFiniteStepError
    shared = np.array([_mean_by(groups, of_term) for of_term in squares])
    influence = np.maximum(influence, _influence(shared))
    known = np.where(influence > 0, influence, 1)
    scales = np.sqrt(np.clip(known, 1 / USUAL_SPREAD, USUAL_SPREAD) / known)
    for blocks, of_term in zip(terms, shared, strict=True):
        scales = _within_reach(blocks, parameters, of_term, scales)

    weights = np.array([sum(np.sum(block.multipliers**2) for block in each) for each in terms])
    weights = np.where(weights > 0, weights, 1)

    def means_nearby() -> np.ndarray:
        moved = [list(map(_jostled, blocks)) for blocks in terms]
        found = [step_jacobian(each, parameters, scales).column_squares().sum() for each in moved]
        return np.array(found) / weights

    factors = balance.weights_from(
        terms[0][0].jacobian, squares @ scales**2 / weights, means_nearby
    )
    sizes = list(map(_size, terms, squares @ parameters**2, highest))
    return MeasuredUnits(factors, scales, influence, np.array(sizes))


def _influence(squares: np.ndarray) -> np.ndarray:
    """Each column's squared norm over its term's median, in the term where that is nearest to 1.

    A term's units cancel in that ratio, and a parameter's show in every term that it moves.
    """
    medians = [np.median(of_term[of_term > 0]) if of_term.any() else 1 for of_term in squares]
    ratios = squares / np.array(medians)[:, None]
    return np.take_along_axis(ratios, np.abs(np.log(ratios)).argmin(axis=0)[None], axis=0)[0]


def _leaf_sizes(block: Block) -> np.ndarray:
    return np.array(list(map(real_size, block.program.network.trained)))


def _groups(sizes: np.ndarray) -> np.ndarray:
    """For each parameter, a number that those of one unit share."""
    firsts = np.repeat(np.cumsum(sizes) - sizes, sizes)
    return np.where(np.repeat(sizes <= FEW_ENTRIES, sizes), np.arange(sizes.sum()), firsts)


def _mean_by(groups: np.ndarray, values: np.ndarray) -> np.ndarray:
    return np.bincount(groups, values)[groups] / np.bincount(groups)[groups]


def _jostled(block: Block) -> Block:
    return block._replace(jacobian=block.jacobian.on([balance.jostled(block.points.x)]))


def _weighted_errors(blocks: Sequence[Block], parameters: np.ndarray) -> np.ndarray:
    pairs = zip(blocks, errors(blocks, parameters), strict=True)
    return np.concatenate([np.abs(block.multipliers) * error for block, error in pairs])


def _size(blocks: Sequence[Block], sensitivity: float, highest: float) -> float:
    """The loss of the best constant, in the output that varies least.

    If the targets are constant, if only to rounding as sin π is, it is that of a change of the
    parameters, whose Σ θ² ‖∂f/∂θ‖² is the `sensitivity`. A parameter with a large offset would
    make that too generous, so it is no more than the term's `highest` loss.
    """
    y = np.concatenate([block.points.y for block in blocks])
    weights = np.concatenate([block.points.weights for block in blocks])
    deviations = y - y[0] - (np.average(y - y[0], 0, weights) if weights.any() else 0)
    spreads = weights @ deviations**2
    rounding = ROUNDINGS_IN_AN_ENTRY * blocks[0].program.network.rounding
    if (varying := spreads[spreads > rounding**2 * sensitivity]).size:
        return len(spreads) * float(varying.min()) / 2
    return min(TYPICAL_CHANGE**2 * sensitivity / 2, highest)


def _within_reach(
    blocks: Sequence[Block], parameters: np.ndarray, squares: np.ndarray, scales: np.ndarray
) -> np.ndarray:
    """Scales under which a far residual is left to the leaves that a term is linear in.

    Those can go any distance, as a last layer does to take on the targets' offset and scale. Any
    other would saturate on the way.
    """
    residual = _weighted_errors(blocks, parameters)
    distance = float(np.sum(residual**2))
    if not distance > FAR * (squares @ scales**2) > 0:
        return scales
    scales, ends = scales.copy(), np.cumsum(_leaf_sizes(blocks[0]))
    within = np.sqrt(blocks[0].program.network.rounding * distance)
    noise = np.random.default_rng(0).standard_normal(len(parameters))
    for leaf in map(slice, [0, *ends], ends):
        if (reach := squares[leaf] @ scales[leaf] ** 2) > 0:
            factor, change = np.sqrt(distance / reach), np.zeros_like(parameters)
            change[leaf] = factor * scales[leaf] * noise[leaf]
            once, twice = (_weighted_errors(blocks, parameters + k * change) for k in (1, 2))
            if (
                np.linalg.norm(twice - 2 * once + residual)
                < within
                < np.linalg.norm(once - residual)
            ):
                scales[leaf] *= factor
    return scales
