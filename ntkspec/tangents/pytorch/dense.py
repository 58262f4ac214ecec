"""The gradients of dense layers at each point, from one pass back over all the points.

At one point, a layer's weights have the outer product of its input and its cotangent for their
gradient. The products of matrices are found in the graph, and not by hooks on `nn.Linear`. So a
layer may be reused or followed by an operation in place, and may stand in an inner derivative.
"""

from collections import defaultdict
from collections.abc import Set
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, Node

from ntkspec.models.pytorch.tensors import leaf_of, nodes_behind
from ntkspec.tangents.network import share_allowed
from ntkspec.tangents.pytorch.graph import Graph, random_like
from ntkspec.tangents.rows import Outer

TRANSPOSE = "TBackward0"
BIAS = None
# By a node's name and the position of a leaf among its operands: where it keeps the layer's input.
USES = {
    ("MmBackward0", 1): "_saved_self",
    ("AddmmBackward0", 2): "_saved_mat1",
    ("AddmmBackward0", 0): BIAS,
}
SCALES = ("_saved_alpha", "_saved_beta")  # that a product may have
ENTRYWISE = frozenset(
    f"{name}Backward0"
    for name in ("Add", "Mul", "Relu", "LeakyRelu", "Gelu", "Silu", "Tanh", "Sigmoid", "Sin", "Cos")
)


# By the leaf's position, as `JacobianRows.of` takes them. One that the graph does not use has None.
Pieces: TypeAlias = dict[int, Outer | Tensor | None]


class _Use(NamedTuple):
    """A product of matrices that takes a leaf. `saved` is one of the values of `USES`."""

    node: Node
    saved: str | None
    is_transposed: bool


def factors(
    graph: Graph, cotangents: Tensor, rounding: float, tried: Set[int] = frozenset()
) -> Pieces:
    """The rows uᵀ J, for `cotangents` u of the shape (points, k, outputs).

    A leaf is left out if it has any other use, or if its rows do not add up to a random Jᵀ u, as
    when points interact. Those that have been `tried` so on other points need no second check in a
    graph that keeps its rows apart.
    """
    uses = _uses(graph)
    unused: Pieces = dict.fromkeys(i for i in range(len(graph.trained)) if i not in uses)
    with graph.resumed():
        outers = _outers(graph, cotangents, {i: found for i, found in uses.items() if found})
        if outers and not (outers.keys() <= tried and _keeps_rows_apart(graph)):
            weights = random_like(cotangents[..., 0])
            values = (weights[..., None] * cotangents).sum(1)
            products = graph.vjp(values, [graph.trained[i] for i in outers])
            outers = {
                i: outer
                for (i, outer), product in zip(outers.items(), products, strict=True)
                if _adds_up(outer, weights, product, share_allowed(rounding))
            }
        return unused | {i: _piece(outer, graph.trained[i]) for i, outer in outers.items()}


def _piece(outer: Outer, leaf: Tensor) -> Outer | Tensor:
    """A bias that is used once is its layer's cotangent itself, and so shares its products."""
    if leaf.ndim == 1 and outer.left.shape[1] == 1:
        return outer.left
    return outer if outer.pays else outer.expanded()[:, None]


def _outers(graph: Graph, cotangents: Tensor, uses: dict[int, list[_Use]]) -> dict[int, Outer]:
    """On the guess that each product's rows are those of the points in turn."""
    points, nodes = (
        len(cotangents),
        list({use.node: None for found in uses.values() for use in found}),
    )
    if not nodes:
        return {}
    edges = [GradientEdge(node, 0) for node in nodes]
    by_node = zip(*(graph.vjp(u, edges) for u in cotangents.unbind(1)), strict=True)
    backs = {
        node: _by_point(torch.stack(back), points)
        for node, back in zip(nodes, by_node, strict=True)
        if back[0] is not None and len(back[0]) and len(back[0]) % points == 0
    }
    return {
        i: _joined([_outer(use, backs[use.node], points) for use in found])
        for i, found in uses.items()
        if all(use.node in backs for use in found)
    }


def _keeps_rows_apart(graph: Graph) -> bool:
    """Whether it has only dense layers, and operations on each entry by itself."""

    def is_plain(node: Node) -> bool:
        if any(getattr(node, name, 1) != 1 for name in SCALES):
            return False
        held = [
            operand
            for i, (operand, _) in enumerate(node.next_functions)
            if (node.name(), i) in USES
        ]
        if node.name() == TRANSPOSE:
            held = [node]
        if not held:
            return node.name() in ENTRYWISE or leaf_of(node) is not None
        return all(
            operand is None or leaf_of(_untransposed(operand)[0]) is not None for operand in held
        )

    return graph.result.ndim == 2 and all(map(is_plain, nodes_behind([graph.result])))


def _untransposed(node: Node | None) -> tuple[Node | None, bool]:
    """What lies behind any transposes, and whether their number is odd."""
    is_transposed = False
    while node is not None and node.name() == TRANSPOSE:
        node, is_transposed = node.next_functions[0][0], not is_transposed
    return node, is_transposed


def _uses(graph: Graph) -> dict[int, list[_Use] | None]:
    """Those of each leaf in the graph; None if it has any of another kind."""
    positions = {id(leaf): i for i, leaf in enumerate(graph.trained)}
    uses, others = defaultdict(list), set()
    for node in nodes_behind([graph.outputs]):
        for operand, (source, _) in enumerate(node.next_functions):
            origin, is_transposed = _untransposed(source)
            i = positions.get(id(leaf_of(origin)))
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
    given = getattr(use.node, use.saved).detach().clone()  # It may be a view of a parameter.
    given = _by_point(given.expand(len(back) // points, -1, -1), points)
    return Outer(back, given) if use.is_transposed else Outer(given, back)


def _joined(outers: list[Outer]) -> Outer:
    if len(outers) == 1:
        return outers[0]
    lefts, rights, _ = zip(*outers, strict=True)
    return Outer(torch.cat(lefts, dim=1), torch.cat(rights, dim=1))


def _adds_up(outer: Outer, weights: Tensor, product: Tensor, share: float) -> bool:
    """Whether the rows have that weighted sum, as a random vector sees it."""
    if outer.left.shape[2] * outer.right.shape[2] != product.numel():  # A bias was broadcast.
        return False
    probe = random_like(outer.right[0, 0])
    along = weights.reshape(-1, 1) * (outer.right * probe).sum(dim=2)
    found = (along[..., None] * outer.left).sum(dim=(0, 1))
    wanted = (product.reshape(-1, len(probe)) * probe).sum(dim=1)
    return bool((found - wanted).abs().max() <= share * wanted.abs().max())
