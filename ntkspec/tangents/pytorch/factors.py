"""Each point's gradients, from passes back over all the points at once.

From each leaf, the graph is followed to the first operations whose results grow with the points.
Their cotangents give the gradients, by the rules in `layers.py`. That holds if each point's outputs
reach only its own part of those cotangents, which `point_axes.py` proves or checks.
"""

import dataclasses
import functools
from collections import defaultdict
from collections.abc import Container, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import jax
import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, Node

from ntkspec.models.pytorch.tensors import leaf_of, nodes_behind
from ntkspec.tangents import rows
from ntkspec.tangents.network import share_allowed
from ntkspec.tangents.outer import Expanded, Factor, Factored, Outer, Piece
from ntkspec.tangents.pytorch import layers
from ntkspec.tangents.pytorch.graph import Graph, passes_back, random_like
from ntkspec.tangents.pytorch.layers import Call
from ntkspec.tangents.pytorch.point_axes import GrowingNodes, PointAxis, observed, shape_of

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
    growing = GrowingNodes.of(graph, nodes, twins)
    uses = {i: found for i, found in _uses(graph, nodes, growing.axes).items() if i not in left_out}
    with graph.resumed():
        wanted = list({use.node: None for found in uses.values() for use in found})
        calls = _calls(graph, cotangents, wanted, growing, share_allowed(rounding))
        pieces: Pieces = {}
        for i, found in uses.items():
            if not all(use.node in calls for use in found):
                continue
            parts = [_piece(graph, i, use, call) for use in found if (call := calls[use.node])]
            if None not in parts:
                piece = _added([part for part in parts if part])
                pieces[i] = piece.compacted() if isinstance(piece, Factored) else piece
        # A factor may be a view of the module's tensors, which take other values in place.
        reused = {leaf.untyped_storage().data_ptr() for leaf in graph.copy.leaves}
        return jax.tree.map(
            lambda a: a.clone() if a.untyped_storage().data_ptr() in reused else a, pieces
        )


class LayerTrial(NamedTuple):
    """The rules, tried on a few points against PyTorch's own gradient.

    Attributes:
        graphs: That pass and its twins.
        pieces: The rows there, for one cotangent.
        failed: The leaves whose rows had another weighted sum, as they do under a hook.
    """

    graphs: list[Graph]
    pieces: Pieces
    failed: set[int]

    @classmethod
    def of(cls, graph: Graph, twins: Sequence[Graph], rounding: float) -> "LayerTrial":
        """The arguments are those of `factors`."""
        u, failed = random_like(graph.outputs), set()
        pieces = factors(graph, u[:, None], rounding, twins)
        weights = torch.linspace(1, 2, len(u)).to(u)
        gradient = graph.gradient(weights[:, None] * u)
        allowed = share_allowed(rounding) * max(map(torch.linalg.vector_norm, gradient))
        with graph.resumed():
            for i, piece in pieces.items():
                if piece is not None:
                    alone = rows.JacobianRows.of([piece], [gradient[i].numel()])
                    total = rows.transposed_times(alone, weights)
                    if torch.linalg.vector_norm(total.sub_(gradient[i].ravel())) > allowed:
                        failed.add(i)
        return cls([graph, *twins], {i: pieces[i] for i in pieces.keys() - failed}, failed)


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
    graph: Graph, cotangents: Tensor, nodes: list[Node], growing: GrowingNodes, share: float
) -> dict[Node, Call | None]:
    """Those of the nodes whose cotangents fall apart by point. One that has none gives None."""
    if not nodes:
        return {}
    edges, count = [GradientEdge(node, 0) for node in nodes], cotangents.shape[1]
    stacks: dict[Node, Tensor] = {}
    for j, u in enumerate(cotangents.unbind(1)):
        for node, back in zip(nodes, graph.vjp(u, edges), strict=True):
            if back is not None and count == 1:
                stacks[node] = back[None]
            elif back is not None:
                if node not in stacks:
                    stacks[node] = _stack_for(back, count, growing.axes[node])
                stacks[node][j] = back
    calls: dict[Node, Call | None] = {node: None for node in nodes if node not in stacks}
    places: Mapping[Node, PointAxis | None] | None = growing.proved
    if places is None:
        weights = random_like(cotangents[..., 0])
        mixtures = graph.vjp((weights[..., None] * cotangents).sum(1), edges)
        places = {
            node: observed(stacks[node], mixed, growing.axes[node], weights, share)
            for node, mixed in zip(nodes, mixtures, strict=True)
            if node in stacks
        }
    for node, stack in stacks.items():
        if (where := places[node]) and stack.dtype == cotangents.dtype and stack.numel():
            calls[node] = Call(node, where.split(stack, leading=1), where)
    return calls


def _stack_for(back: Tensor, count: int, axis: int) -> Tensor:
    """Room for that many like it. Those of one image lie together, as a convolution wants them."""
    if axis == 0 and back.ndim > 2:
        return back.new_empty(len(back), count, *back.shape[1:]).transpose(0, 1)
    return back.new_empty(count, *back.shape)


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
    return None if found is None else Expanded(found.reshape(*entries.shape[:2], 1, -1))


def _added(parts: list[Expanded | Factored]) -> Piece:
    """The sum of several uses' gradients. Those of a dense layer become positions of one."""
    factored = [part for part in parts if isinstance(part, Factored)]
    if len(parts) < 2:
        return next(iter(parts), None)
    if len(factored) < len(parts) or len({part.layout for part in factored}) > 1:
        entries = functools.reduce(torch.add, (part.whole().in_order() for part in parts))
        return Expanded(entries[:, :, None])
    terms = [term for part in factored for term in part.terms]
    if dense := [term for term in terms if term.is_dense]:
        joined = Outer(*(_side_by_side(side) for side in zip(*dense, strict=True)))
        terms = [*(term for term in terms if not term.is_dense), joined]
    return dataclasses.replace(factored[0], terms=tuple(terms))


def _side_by_side(sides: Sequence[Factor]) -> Factor:
    outputs = max(side.array.shape[1] for side in sides)
    return Factor(torch.cat([side.array.expand(-1, outputs, -1, -1) for side in sides], dim=2))
