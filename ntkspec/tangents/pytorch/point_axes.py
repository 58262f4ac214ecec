"""Where the points lie in each result of a graph, and whether a pass back keeps them apart.

Beside a pass over another number of points, the axis that holds them is the one of another length.
For the usual layers the graph proves the rest: no operation drops that axis, doubles it or works
along it. For any other, one further pass back shows it.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import Node

from ntkspec.models.pytorch.tensors import nodes_behind
from ntkspec.tangents.pytorch.graph import Graph, random_like

UNSIGNED = 2**64  # A node reports a negative integer modulo this.


class PointAxis(NamedTuple):
    """Where the points lie in a node's result.

    Attributes:
        axis: It runs over (repeats, points, anything else), in that order.
        repeats: More than 1 if positions come before the points, as they do in attention.
    """

    axis: int
    repeats: int
    points: int

    def split(self, tensor: Tensor, leading: int = 0) -> Tensor:
        """With a first axis for the points, and then that many `leading` axes of the tensor."""
        axis = self.axis + leading
        by_point = tensor.unflatten(axis, (self.repeats, self.points, -1)).movedim(axis + 1, 0)
        return by_point.flatten(axis + 1, axis + 2)


class GrowingNodes(NamedTuple):
    """The nodes whose results grow with the points.

    Attributes:
        axes: The axis of each that does.
        proved: Where the points lie in each, if the graph shows that none reaches another's part.
    """

    axes: dict[Node, int]
    proved: dict[Node, PointAxis] | None = None

    @classmethod
    def of(cls, graph: Graph, nodes: list[Node], twins: Sequence[Graph]) -> "GrowingNodes":
        """The `twins` are other passes. Without one of the same form, the axes are a guess."""
        points, names = len(graph.outputs), [node.name() for node in nodes]
        for twin in (twin for twin in twins if len(twin.outputs) != points):
            others = nodes_behind([twin.outputs])
            if names == [node.name() for node in others]:
                pairs = zip(map(shape_of, nodes), map(shape_of, others), strict=True)
                grows = [[a != b for a, b in zip(*pair, strict=False)] for pair in pairs]
                axes = _first_axes(nodes, grows)
                is_plain = axes and max(map(sum, grows)) == 1
                return cls(axes, _proved(nodes, axes, points) if is_plain else None)
        grows = [[size % points == 0 for size in shape_of(node)] for node in nodes]
        return cls(_first_axes(nodes, grows))


def _first_axes(nodes: list[Node], grows: list[list[bool]]) -> dict[Node, int]:
    return {node: flags.index(True) for node, flags in zip(nodes, grows, strict=True) if any(flags)}


def shape_of(node: Node, result: int = 0) -> tuple[int, ...]:
    """That of a result of the node's operation."""
    return tuple(node._input_metadata[result].shape)


def saved(node: Node, name: str, default: object = None) -> Any:
    """An argument or a result of its operation, which it keeps for the pass back."""
    return getattr(node, f"_saved_{name}", default)


def signed(axis: int) -> int:
    """An axis that a node has saved."""
    return axis - UNSIGNED if axis >= UNSIGNED // 2 else axis


# These keep the entries in their order.
RESHAPING = frozenset(
    f"{name}Backward" for name in ("View", "UnsafeView", "ReshapeAlias", "Unsqueeze", "Squeeze")
)
# These could mix the points only by changing the length of their axis.
_BY_POINT = """
    Abs Add Alias Cat Clamp ClampMin Clone Cos Div Elu Exp Expand Gelu Hardswish Hardtanh LeakyRelu
    Log MaskedFill Mean Mish Mul Neg Permute Pow Relu Rsqrt Select Sigmoid Silu Sin Slice Softplus
    Sqrt Stack Sub Sum T Tanh ToCopy Transpose Where
""".split()  # noqa: SIM905
# These take a batch of images on their first axis.
_BY_IMAGE = (
    "AdaptiveAvgPool2D",
    "AvgPool2D",
    "Convolution",
    "MaxPool2DWithIndices",
    "NativeGroupNorm",
)

# The axes of an operand along which each of these works, from the node, the operand's position
# and its number of axes.
_ALONG: dict[str, Callable[[Node, int, int], Iterable[int]]] = {
    **{f"{name}Backward": lambda *_: () for name in _BY_POINT},
    **{f"{name}Backward": lambda _, i, axes: range(0 if i else 1, axes) for name in _BY_IMAGE},
    **{
        f"{name}Backward": lambda node, *_: [signed(saved(node, "dim"))]
        for name in ("Softmax", "LogSoftmax", "SafeSoftmax")
    },
    **dict.fromkeys(("MmBackward", "BmmBackward"), lambda _, i, __: [-1 - i]),
    "AddmmBackward": lambda _, i, __: [-i] if i else [],
    "NativeLayerNormBackward": lambda node, *_: range(-len(saved(node, "normalized_shape")), 0),
    "NativeBatchNormBackward": lambda node, _, axes: range(
        0 if saved(node, "training") else 1, axes
    ),
}


def kind_of(node: Node) -> str:
    """Its name, without the number that tells an operation's signatures apart.

    A user's `Function` has no number, and gets no kind, whatever it is called.
    """
    return node.name()[:-1] if node.name()[-1].isdigit() else ""


def _proved(nodes: list[Node], axes: dict[Node, int], points: int) -> dict[Node, PointAxis] | None:
    """From the outputs back. Each of the `nodes` comes after one that reads it."""
    found = {nodes[0]: PointAxis(0, 1, points)}
    for node in nodes:
        for operand, (source, _) in enumerate(node.next_functions):
            if source not in axes:
                continue
            if node not in found:
                return None
            (axis, repeats, _), shape, before = found[node], shape_of(node), shape_of(source)
            if kind_of(node) in RESHAPING:
                slower = repeats * math.prod(shape[:axis])
                repeats, rest = divmod(slower, max(1, math.prod(before[: axes[source]])))
                is_apart = repeats and not (rest or before[axes[source]] % (repeats * points))
            elif is_apart := kind_of(node) in _ALONG and before[axes[source]] == shape[axis]:
                along = _ALONG[kind_of(node)](node, operand, len(before))
                is_apart = axes[source] not in [each % len(before) for each in along]
            where = PointAxis(axes[source], repeats, points)
            if not is_apart or found.setdefault(source, where) != where:
                return None
    return found if found.keys() == axes.keys() else None


def observed(
    stack: Tensor, mixed: Tensor, axis: int, weights: Tensor, share: float
) -> PointAxis | None:
    """Where the points lie in a node's cotangents; None if one's outputs reach another's part.

    `stack` has those of k passes back, and `mixed` that of their sum under `weights` of the shape
    (points, k). They are compared as a random vector sees them.
    """
    (points, _), size = weights.shape, mixed.shape[axis]
    if not mixed.numel() or size % points:
        return None
    probe = random_like(mixed.new_empty(math.prod(mixed.shape[axis + 1 :])))
    seen = torch.stack([each.reshape(-1, size, len(probe)) @ probe for each in (mixed, *stack)], -1)
    for repeats in (count for count in range(1, size // points + 1) if size // points % count == 0):
        by_point = seen.unflatten(1, (repeats, points, -1))
        wanted, found = by_point[..., 0], (by_point[..., 1:] * weights[:, None]).sum(-1)
        if (found - wanted).abs().max() <= share * wanted.abs().max():
            return PointAxis(axis, repeats, points)
    return None
