"""Whether a module gives each point the outputs and gradients that it would get alone."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from ntkspec.backend.arrays import Leaves
from ntkspec.networks import inputs
from ntkspec.networks.flat import flattened
from ntkspec.networks.independence import JOLT, LARGEST_SHARE_ALLOWED, blocks_to_try, share_allowed
from ntkspec.networks.pytorch import tensors
from ntkspec.networks.pytorch.graph import Gradient, State, added, on_host

if TYPE_CHECKING:
    from ntkspec.networks.pytorch.network import TorchNetwork

PIECES = 4  # that a batch is dealt into, beside one point alone
# Rounding may put a unit on the other side of its kink, which changes its gradient by far more.
ROOTS_OF_ROUNDING_ALLOWED = 30


def is_observed(network: "TorchNetwork", most: int) -> bool:
    """Whether it is so on all the network's points, of which `most` can be taken at once.

    One block is tried in full: at the parameters, and at random ones near them, since a zero would
    hide what lies behind it. Of any further blocks, the outputs are tried at the latter.
    """
    if not (network.takes(1) and network.takes(2)):
        return False
    rng = np.random.default_rng(0)
    first, *others = blocks_to_try(network.points, most)
    jolted = network.state(_jolted(network.trained, rng), network.fixed)
    return (
        _agrees(network, network.trial.graph.state, first, rng)
        and _agrees(network, jolted, first, rng)
        and all(_agrees(network, jolted, own, rng, of_gradients=False) for own in others)
    )


def _jolted(trained: Leaves, rng: np.random.Generator) -> Leaves:
    def of_one(leaf: np.ndarray) -> np.ndarray:
        size = float(np.linalg.norm(leaf.ravel())) / math.sqrt(max(leaf.size, 1)) or 1.0
        return np.asarray(leaf + JOLT * size * rng.standard_normal(leaf.shape, np.float32))

    return [of_one(np.asarray(leaf)) for leaf in trained]


def _agrees(
    network: "TorchNetwork",
    state: State,
    block: np.ndarray,
    rng: np.random.Generator,
    of_gradients: bool = True,
) -> bool:
    """Whether the outputs and a random Jᵀ u on a block of points are those of its pieces."""
    u, order = rng.uniform(-1, 2, (len(block), network.layout.outputs)), rng.permutation(len(block))

    def in_pieces(pieces: Sequence[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
        outputs = np.empty_like(u)
        gradient: Gradient = [None] * len(network.trained)
        for own in filter(len, pieces):
            graph = network.graph(state, inputs.take(network.x, block[own]))
            outputs[own] = tensors.to_numpy(graph.outputs)
            if of_gradients:
                gradient = added(gradient, graph.vjp(tensors.like(graph.outputs, u[own])))
        return outputs, flattened(on_host(gradient, network.trained)) if of_gradients else u[:0]

    outputs, gradient = in_pieces([np.arange(len(block))])
    apart, summed = in_pieces([order[:1], *np.array_split(order[1:], PIECES)])
    loose = min(ROOTS_OF_ROUNDING_ALLOWED * math.sqrt(network.rounding), LARGEST_SHARE_ALLOWED)
    return _are_close(outputs, apart, share_allowed(network)) and _are_close(
        gradient, summed, loose
    )


def _are_close(first: np.ndarray, second: np.ndarray, share: float) -> bool:
    """Entries that are not finite count as 0, and so must be such in both."""
    own, other = (np.nan_to_num(a, posinf=0, neginf=0).astype(float) for a in (first, second))
    with np.errstate(all="ignore"):
        return bool(np.linalg.norm(own - other) <= share * np.linalg.norm(own))
