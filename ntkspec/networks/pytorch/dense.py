"""The gradients of dense layers at each point, from one pass back over all the points.

At one point, a layer's weights have the outer product of its input and its cotangent for their
gradient. The products of matrices are found in the graph, and not by hooks on `nn.Linear`. So a
layer may be reused or followed by an operation in place, and may stand in an inner derivative.
"""

from collections import defaultdict
from typing import NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, Node

from ntkspec.networks.independence import share_allowed
from ntkspec.networks.pytorch.graph import Graph, leaf_of, nodes_behind, random_like

TRANSPOSE = "TBackward0"
BIAS = None
# By a node's name and the position of a leaf among its operands: where it keeps the layer's input.
USES = {
    ("MmBackward0", 1): "_saved_self",
    ("AddmmBackward0", 2): "_saved_mat1",
    ("AddmmBackward0", 0): BIAS,
}


class Outer(NamedTuple):
    """Σ_p left[p] ⊗ right[p] for each row. Both are (rows, positions, entries)."""

    left: Tensor
    right: Tensor

    @property
    def pays(self) -> bool:
        """Whether a product of two takes less work in factors."""
        (_, positions, a), (_, _, b) = self.left.shape, self.right.shape
        return positions == 1 or positions**2 * (a + b) < a * b

    def expanded(self, rows: slice = slice(None)) -> Tensor:
        """(rows, entries)."""
        return (self.left[rows].mT @ self.right[rows]).flatten(1)


class _Use(NamedTuple):
    """A product of matrices that takes a leaf. `saved` is one of the values of `USES`."""

    node: Node
    saved: str | None
    is_transposed: bool


def factors(graph: Graph, cotangents: Tensor) -> dict[int, Outer | None]:
    """The rows uᵀ J, for `cotangents` u of the shape (points, k, outputs), by the leaf's position.

    A leaf is left out if it has any other use, or if its rows do not add up to a random Jᵀ u, as
    when points interact. One that is not used at all has None.
    """
    uses = _uses(graph)
    found: dict[int, Outer | None] = {i: None for i in range(len(graph.trained)) if i not in uses}
    dense = {i: own for i, own in uses.items() if own is not None}
    nodes = list({use.node: None for own in dense.values() for use in own})
    if not nodes:
        return found
    edges = [GradientEdge(node, 0) for node in nodes]
    by_cotangent = [graph.vjp(u, edges) for u in cotangents.unbind(1)]
    weights = random_like(cotangents[..., 0])
    true = graph.vjp((weights[..., None] * cotangents).sum(1), [graph.trained[i] for i in dense])
    with graph.resumed():
        backs = {
            node: _by_point(torch.stack(own), len(cotangents))
            for node, own in zip(nodes, zip(*by_cotangent, strict=True), strict=True)
            if own[0] is not None and len(own[0]) and len(own[0]) % len(cotangents) == 0
        }
        for (i, own), product in zip(dense.items(), true, strict=True):
            if product is not None and all(use.node in backs for use in own):
                outer = _joined([_outer(use, backs[use.node], len(cotangents)) for use in own])
                if _adds_up(outer, weights.ravel(), product, share_allowed(graph.network)):
                    found[i] = outer
    return found


def _uses(graph: Graph) -> dict[int, list[_Use] | None]:
    """Those of each leaf in the graph; None if it has any of another kind."""
    positions = {id(leaf): i for i, leaf in enumerate(graph.trained)}
    uses, others = defaultdict(list), set()
    for node in nodes_behind([graph.outputs]):
        for operand, (source, _) in enumerate(node.next_functions):
            is_transposed = False
            while source is not None and source.name() == TRANSPOSE:
                source, is_transposed = source.next_functions[0][0], not is_transposed
            i = positions.get(id(leaf_of(source)))
            if i is None or node.name() == TRANSPOSE:
                continue
            kind, leaf = (node.name(), operand), graph.trained[i]
            axes = 1 if USES.get(kind) is BIAS else 2
            if kind in USES and leaf.ndim == axes and not leaf.is_complex():
                uses[i].append(_Use(node, USES[kind], is_transposed))
            else:
                others.add(i)
    return {**uses, **dict.fromkeys(others)}


def _by_point(matrices: Tensor, points: int) -> Tensor:
    """From (k, points · positions, entries) to (points · k, positions, entries)."""
    return matrices.unflatten(1, (points, -1)).transpose(0, 1).flatten(0, 1)


def _outer(use: _Use, back: Tensor, points: int) -> Outer:
    if use.saved is BIAS:
        return Outer(back, back.new_ones(*back.shape[:2], 1))
    given = getattr(use.node, use.saved).detach()
    given = _by_point(given.expand(len(back) // points, -1, -1), points)
    return Outer(back, given) if use.is_transposed else Outer(given, back)


def _joined(outers: list[Outer]) -> Outer:
    if len(outers) == 1:  # Its bias then shares the cotangent, and so their products.
        return outers[0]
    return Outer(*(torch.cat(side, dim=1) for side in zip(*outers, strict=True)))


def _adds_up(outer: Outer, weights: Tensor, product: Tensor, share: float) -> bool:
    """Whether the rows have that weighted sum, as a random vector sees it."""
    if outer.left.shape[2] * outer.right.shape[2] != product.numel():  # A bias was broadcast.
        return False
    probe = random_like(outer.right[0, 0])
    along = weights[:, None] * (outer.right @ probe)
    found, wanted = (
        along.ravel() @ outer.left.flatten(0, 1),
        product.reshape(-1, len(probe)) @ probe,
    )
    return bool((found - wanted).abs().max() <= share * wanted.abs().max())
