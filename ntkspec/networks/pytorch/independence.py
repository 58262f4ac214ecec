"""Whether a module gives each point the outputs and gradients that it would get alone."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from ntkspec.backend.arrays import Leaves, PyTree
from ntkspec.networks import inputs
from ntkspec.networks.independence import JOLT, LARGEST_SHARE_ALLOWED, blocks_to_try, share_allowed
from ntkspec.networks.pytorch import tensors
from ntkspec.networks.pytorch.graph import Gradient, State

if TYPE_CHECKING:
    from ntkspec.networks.pytorch.network import TorchNetwork

PIECES = 4  # that a batch is dealt into, beside one point alone
# Rounding may put a unit on the other side of its kink, which changes its gradient by far more.
ROOTS_OF_ROUNDING_ALLOWED = 30


def is_observed(network: "TorchNetwork", most: int) -> bool:
    """Whether it is so on all the network's points, of which `most` can be taken at once.

    It is tried at the parameters and at random ones near them, since a zero would hide what lies
    behind it.
    """
    if not (network.takes(1) and network.takes(2)):
        return False
    rng, blocks = np.random.default_rng(0), blocks_to_try(network.points, most)
    for trained in (network.trained, _jolted(network.trained, rng)):
        state = network.state(trained, network.fixed)
        if not all(_agrees(network, state, inputs.take(network.x, own), rng) for own in blocks):
            return False
    return True


def _jolted(trained: Leaves, rng: np.random.Generator) -> Leaves:
    def of_one(leaf: np.ndarray) -> np.ndarray:
        size = float(np.linalg.norm(leaf.ravel())) / math.sqrt(max(leaf.size, 1)) or 1.0
        return np.asarray(leaf + JOLT * size * rng.standard_normal(leaf.shape, np.float32))

    return [of_one(np.asarray(leaf)) for leaf in trained]


def _agrees(network: "TorchNetwork", state: State, x: PyTree, rng: np.random.Generator) -> bool:
    """Whether the outputs and a random Jᵀ u on a batch are those of its pieces."""
    points = inputs.count(x)
    u, order = rng.uniform(-1, 2, (points, network.layout.outputs)), rng.permutation(points)

    def in_pieces(pieces: Sequence[np.ndarray]) -> tuple[np.ndarray, list[np.ndarray]]:
        outputs, total = np.empty_like(u), [np.zeros((), network.dtype)] * len(network.trained)
        for own in filter(len, pieces):
            graph = network.graph(state, inputs.take(x, own))
            outputs[own] = tensors.to_numpy(graph.outputs)
            total = _added(total, graph.vjp(tensors.like(graph.outputs, u[own])))
        return outputs, total

    with np.errstate(all="ignore"):
        outputs, gradient = in_pieces([np.arange(points)])
        apart, summed = in_pieces([order[:1], *np.array_split(order[1:], PIECES)])
        loose = min(ROOTS_OF_ROUNDING_ALLOWED * math.sqrt(network.rounding), LARGEST_SHARE_ALLOWED)
        return _are_close([outputs], [apart], share_allowed(network)) and _are_close(
            gradient, summed, loose
        )


def _added(total: list[np.ndarray], gradient: Gradient) -> list[np.ndarray]:
    pairs = zip(total, gradient, strict=True)
    return [old if new is None else old + tensors.to_numpy(new) for old, new in pairs]


def _are_close(first: list[np.ndarray], second: list[np.ndarray], share: float) -> bool:
    """Entries that are not finite count as 0, and so must be such in both."""
    gap = size = 0.0
    for pair in zip(first, second, strict=True):
        own, other = (np.where(np.isfinite(leaf), leaf, 0) for leaf in pair)
        gap += np.square(np.abs(own - other), dtype=float).sum()
        size += np.square(np.abs(own), dtype=float).sum()
    return bool(gap <= share**2 * size)
