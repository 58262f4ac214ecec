"""The check of a loss's terms: one whose kernel dwarfs another's, so that the other is ignored."""

import math

import numpy as np

from ntkspec.diagnosis.examiner import Examiner, Reading
from ntkspec.diagnosis.layers import root_mean_square
from ntkspec.diagnosis.result import Finding, rounded, shown

MOST_IMBALANCE = 30
# A network that has begun to learn ignores a term if it misses its targets by this share of the
# size of the solution.
IGNORED_FROM = 0.1


def term_imbalance(examiner: Examiner, reading: Reading) -> Finding | None:
    """A term is learnt at a speed in proportion to its weight times its kernel's mean diagonal."""
    terms, kernels = examiner.objective.terms, reading.traces.sum(axis=1)
    weights = np.array([term.weights.sum() for term in terms])
    # Rounding errors alone give a kernel to a term that the parameters cannot move.
    floor = (100 * examiner.objective.network.rounding) ** 2 * kernels.max()
    moved = np.flatnonzero((weights > 0) & (kernels > floor))
    if len(moved) < 2:
        return None
    speeds = {int(i): weights[i] * kernels[i] * terms[i].network.layout.outputs for i in moved}
    slowest, fastest = (pick(speeds, key=speeds.__getitem__) for pick in (min, max))
    ratio = speeds[fastest] / speeds[slowest]
    if ratio <= MOST_IMBALANCE or (reading.has_learnt and not _is_ignored(reading, slowest)):
        return None
    blamed = max(fastest, slowest, key=lambda i: _oddness(i, speeds, weights))
    factor = rounded(np.median([s for i, s in speeds.items() if i != blamed]) / speeds[blamed])
    names = [term.network.model.term for term in terms]
    return Finding(
        "term_imbalance",
        str(names[blamed]),
        f"Term {names[fastest]!r} has {shown(ratio)} times the weighted kernel of term "
        f"{names[slowest]!r}, which is learnt that much more slowly.",
        f"Multiply the weight of term {names[blamed]!r} by {factor:g}, or let ns.balance set the "
        "weights as the network learns.",
        factor,
    )


def _is_ignored(reading: Reading, term: int) -> bool:
    """If its targets are 0, another term's give the size, in the units that the kernels imply."""
    kernels, sizes = reading.traces.sum(axis=1), list(map(root_mean_square, reading.set_up.y))
    pairs = zip(sizes, kernels, strict=True)
    implied = (size * math.sqrt(kernels[term] / kernel) for size, kernel in pairs if size * kernel)
    size = sizes[term] or min(implied, default=0)
    return root_mean_square(reading.outputs[term] - reading.set_up.y[term]) > IGNORED_FROM * size


def _oddness(term: int, speeds: dict[int, float], weights: np.ndarray) -> tuple[float, float]:
    """How far it is from most terms. Of two, the odder weight is blamed, or else the faster."""
    if len(speeds) > 2:
        return abs(math.log(speeds[term] / np.median([*speeds.values()]))), speeds[term]
    return round(abs(math.log10(weights[term])), 1), speeds[term]
