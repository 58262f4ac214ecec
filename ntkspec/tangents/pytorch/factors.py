"""Each point's gradients, from passes back over all the points at once.

From each leaf, the graph is followed to the first operations whose results grow with the points.
Their cotangents give the gradients, by the rules in `layers.py`. That holds if each point's outputs
reach only its own part of those cotangents, which one further pass checks.
"""

import dataclasses
import functools
import math
from collections import defaultdict
from collections.abc import Container, Sequence
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, Node

from ntkspec.models.pytorch.tensors import leaf_of, nodes_behind
from ntkspec.tangents import rows
from ntkspec.tangents.network import share_allowed
from ntkspec.tangents.outer import Factor, Factored, Outer, Piece, Whole
from ntkspec.tangents.pytorch import layers
from ntkspec.tangents.pytorch.graph import Graph, passes_back, random_like
from ntkspec.tangents.pytorch.layers import Call, PointAxis, shape_of

# By the leaf's position. One that the graph does not use has None.
Pieces: TypeAlias = dict[int, Piece]


class _Use(NamedTuple):
    """An operation on the points, and which of its operands is made from a leaf.

    Attributes:
        path: The operations that make it, from the last to the first.
    """

    node: Node
    operand: int
    path: tuple[Node, ...]


def factors(
    graph: Graph,
    cotangents: Tensor,
    rounding: float,
    twins: Sequence[Graph],
    left_out: Container[int] = (),
) -> Pieces:
    """The rows uᵀ J, for `cotangents` u of the shape (points, k, outputs).

    `twins` are passes over other numbers of points. A leaf is missing from the result if it has a
    use that no rule covers, or one behind which the points interact.
    """
    nodes = nodes_behind([graph.outputs])
    axes = _point_axes(graph, nodes, twins)
    uses = {i: found for i, found in _uses(graph, nodes, axes).items() if i not in left_out}
    with graph.resumed():
        wanted = {use.node: axes[use.node] for found in uses.values() for use in found}
        calls = _calls(graph, cotangents, wanted, share_allowed(rounding))
        pieces: Pieces = {}
        for i, found in uses.items():
            if not all(use.node in calls for use in found):
                continue
            parts = [_piece(graph, i, use, call) for use in found if (call := calls[use.node])]
            if None not in parts:
                piece = _added([part for part in parts if part])
                pieces[i] = piece.compacted() if isinstance(piece, Factored) else piece
        return pieces


class LayerTrial(NamedTuple):
    """The rules, tried on a few points against PyTorch's own gradient.

    Attributes:
        graphs: That pass and its twins.
        pieces: The rows there, for one cotangent.
        failed: The leaves whose rows had another sum, as under a hook that no rule knows of.
    """

    graphs: list[Graph]
    pieces: Pieces
    failed: set[int]

    @classmethod
    def of(cls, graph: Graph, twins: Sequence[Graph], rounding: float) -> "LayerTrial":
        """The arguments are those of `factors`."""
        u, failed = random_like(graph.outputs), set()
        pieces, gradient = factors(graph, u[:, None], rounding, twins), graph.gradient(u)
        allowed = share_allowed(rounding) * max(map(torch.linalg.vector_norm, gradient))
        with graph.resumed():
            for i, piece in pieces.items():
                if piece is not None:
                    alone = rows.JacobianRows.of([piece], [gradient[i].numel()])
                    total = rows.transposed_times(alone, u.new_ones(len(u)))
                    if torch.dist(total, gradient[i].ravel()) > allowed:
                        failed.add(i)
        return cls([graph, *twins], {i: pieces[i] for i in pieces.keys() - failed}, failed)


def _point_axes(graph: Graph, nodes: list[Node], twins: Sequence[Graph]) -> dict[Node, int]:
    """The nodes whose results grow with the points, and the axis that does.

    Without a twin of the same form it is a guess, which `_calls` checks as it does any.
    """
    points, names = len(graph.outputs), [node.name() for node in nodes]
    shapes = list(map(shape_of, nodes))
    grows = [[size % points == 0 for size in shape] for shape in shapes]
    for twin in (twin for twin in twins if len(twin.outputs) != points):
        others = nodes_behind([twin.outputs])
        if names == [node.name() for node in others]:
            pairs = zip(shapes, map(shape_of, others), strict=True)
            grows = [[a != b for a, b in zip(*pair, strict=False)] for pair in pairs]
            break
    return {node: flags.index(True) for node, flags in zip(nodes, grows, strict=True) if any(flags)}


def _uses(graph: Graph, nodes: list[Node], growing: Container[Node]) -> dict[int, list[_Use]]:
    """Those of each real leaf whose uses all have rules."""
    readers = defaultdict(list)
    for node in nodes:
        for operand, (source, _) in enumerate(node.next_functions):
            readers[source].append((node, operand))
    collectors = {id(leaf_of(node)): node for node in nodes}
    uses = {}
    for i, leaf in enumerate(graph.trained):
        found, seen = [], set()
        waiting = [(collectors[id(leaf)], tuple[Node, ...]())] if id(leaf) in collectors else []
        while waiting:
            source, path = waiting.pop()
            for node, operand in readers[source]:
                if node in growing and not layers.only_rearranges(node):
                    found.append(_Use(node, operand, path))
                elif node not in seen:
                    seen.add(node)
                    waiting.append((node, (node, *path)))
        is_known = all(use.node.name() in layers.RULES for use in found)
        if is_known and nodes[0] not in seen and leaf.numel() and not leaf.is_complex():
            uses[i] = found
    return uses


def _calls(
    graph: Graph, cotangents: Tensor, axes: dict[Node, int], share: float
) -> dict[Node, Call | None]:
    """Those of the nodes whose cotangents fall apart by point. One that has none gives None."""
    if not axes:
        return {}
    edges, (points, count, _) = [GradientEdge(node, 0) for node in axes], cotangents.shape
    stacks: list[Tensor | None] = [None] * len(edges)
    for j, u in enumerate(cotangents.unbind(1)):
        for i, back in enumerate(graph.vjp(u, edges)):
            if back is not None and count == 1:
                stacks[i] = back[None]
            elif back is not None:
                if (stack := stacks[i]) is None:
                    stack = stacks[i] = _stack_for(back, count, axes[edges[i].node])
                stack[j] = back
    weights = random_like(cotangents[..., 0])
    mixtures = graph.vjp((weights[..., None] * cotangents).sum(1), edges)
    calls: dict[Node, Call | None] = {}
    for (node, axis), stack, mixed in zip(axes.items(), stacks, mixtures, strict=True):
        if stack is None or mixed is None:
            calls[node] = None
        elif stack.dtype == cotangents.dtype and (
            repeats := _repeats(stack, mixed, axis, weights, share)
        ):
            where = PointAxis(axis, repeats, points)
            calls[node] = Call(node, where.split(stack, leading=1), where)
    return calls


def _stack_for(back: Tensor, count: int, axis: int) -> Tensor:
    """Room for that many like it. Those of one image lie together, as a convolution wants them."""
    if axis == 0 and back.ndim > 2:
        return back.new_empty(len(back), count, *back.shape[1:]).transpose(0, 1)
    return back.new_empty(count, *back.shape)


def _repeats(stack: Tensor, mixed: Tensor, axis: int, weights: Tensor, share: float) -> int | None:
    """The `PointAxis.repeats` with which each point's own weights mix its part of the cotangents.

    There is none if one point's outputs reach another's part. The cotangents are compared as a
    random vector sees them.
    """
    if not mixed.numel():
        return None
    probe = random_like(mixed.new_empty(math.prod(mixed.shape[axis + 1 :])))
    shape = math.prod(mixed.shape[:axis]), mixed.shape[axis], len(probe)
    seen = torch.stack([each.reshape(shape) @ probe for each in (mixed, *stack)], dim=-1)
    positions, rest = divmod(mixed.shape[axis], len(weights))
    for repeats in (count for count in range(1, positions + 1) if not (rest or positions % count)):
        by_point = seen.unflatten(1, (repeats, len(weights), -1))
        wanted, found = by_point[..., 0], (by_point[..., 1:] * weights[:, None]).sum(-1)
        if (found - wanted).abs().max() <= share * wanted.abs().max():
            return repeats
    return None


def _piece(graph: Graph, position: int, use: _Use, call: Call) -> Piece:
    """What one use adds to a leaf's gradients; None if its rule does not apply."""
    of_operand = piece = layers.RULES[use.node.name()](call, use.operand)
    for node in use.path:
        piece = piece and layers.rearranged(piece, node)
    leaf = graph.trained[position]
    is_masked = any(leaf is masked for masked, _ in graph.copy.anatomy.masks)
    if of_operand is None or (piece and not is_masked):
        return piece
    # The operand is some other function of the leaf, as under weight normalisation.
    source, entries = use.node.next_functions[use.operand], of_operand.whole().in_order()
    values = entries.reshape(-1, *shape_of(*source))
    (found,) = passes_back(GradientEdge(*source), [leaf], values)
    return None if found is None else Whole(found.reshape(*entries.shape[:2], 1, -1))


def _added(parts: list[Whole | Factored]) -> Piece:
    """The sum of several uses' gradients. Those of a dense layer become positions of one."""
    factored = [part for part in parts if isinstance(part, Factored)]
    if len(parts) < 2:
        return next(iter(parts), None)
    if len(factored) < len(parts) or len({part.layout for part in factored}) > 1:
        entries = functools.reduce(torch.add, (part.whole().in_order() for part in parts))
        return Whole(entries[:, :, None])
    terms = [term for part in factored for term in part.terms]
    if dense := [term for term in terms if term.is_dense]:
        joined = Outer(*(_side_by_side(side) for side in zip(*dense, strict=True)))
        terms = [*(term for term in terms if not term.is_dense), joined]
    return dataclasses.replace(factored[0], terms=tuple(terms))


def _side_by_side(sides: Sequence[Factor]) -> Factor:
    outputs = max(side.array.shape[1] for side in sides)
    return Factor(torch.cat([side.array.expand(-1, outputs, -1, -1) for side in sides], dim=2))
