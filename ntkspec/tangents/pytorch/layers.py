"""What each kind of layer adds to the gradient of its weights, point by point.

Layers are known by their nodes in the graph, and not by their modules. So one may be reused or
followed by an operation in place, may be written with `functional`, and may stand in an inner
derivative. Each rule gives the gradients of one operand, or None if it does not apply.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import Node

from ntkspec.tangents.outer import (
    Expanded,
    Factor,
    Factored,
    OneHot,
    Outer,
    Piece,
    Sliding,
    Windows,
)
from ntkspec.tangents.pytorch.point_axes import (
    RESHAPING,
    PointAxis,
    kind_of,
    saved,
    shape_of,
    signed,
)


class Call(NamedTuple):
    """An operation on the points.

    Attributes:
        cotangent: That of its result: (points, outputs, *the shape of one point's result).
    """

    node: Node
    cotangent: Tensor
    where: PointAxis

    def by_point(self, name: str) -> Tensor:
        """A saved tensor that has the points where the result has, as (points, 1, …)."""
        return self.where.split(saved(self.node, name).detach())[:, None]


def _operand_shape(call: Call, operand: int) -> tuple[int, ...]:
    return shape_of(*call.node.next_functions[operand])


def _product(call: Call, operand: int) -> Piece:
    """A matrix or a vector that multiplies the points' rows, or their columns."""
    node, back, shape = call.node, call.cotangent, _operand_shape(call, operand)
    names = _MULTIPLIED[node.name()]
    is_first = names[operand] == next(filter(None, names))
    if saved(call.node, "alpha", 1) != 1 or math.prod(shape[:-2]) > 1:
        return None
    if call.where.axis != max(len(shape) - 2, 0) + is_first:
        return None
    given = call.by_point(names[operand + 1 if is_first else operand - 1])
    if len(shape) == 1:
        return None if is_first else Expanded(back[:, :, None] @ given)
    if len(shape) == 3:
        back, given = back[:, :, 0], given[:, :, 0]
    left, right = (back.mT, given.mT) if is_first else (given, back)
    return Factored((Outer(Factor(left), Factor(right)),))


_MULTIPLIED = {
    "MmBackward0": ("self", "mat2"),
    "BmmBackward0": ("self", "mat2"),
    "MvBackward0": ("self", "vec"),
    "AddmmBackward0": ("", "mat1", "mat2"),
}


def _affine(call: Call, operand: int) -> Piece:
    if operand:
        return _product(call, operand)
    return _summed(call, operand, call.cotangent) if saved(call.node, "beta") == 1 else None


def _summed(call: Call, operand: int, entries: Tensor) -> Piece:
    """For an operand that was broadcast over the points."""
    shape = _operand_shape(call, operand)
    shape = (1,) * (entries.ndim - 2 - len(shape)) + shape
    if shape[call.where.axis] != 1:
        return None
    total = entries.sum_to_size(*entries.shape[:2], *shape)
    if entries.shape[2:] == shape == (1, shape[-1]):
        return Expanded(entries)  # A dense layer's cotangent itself, whose products it shares.
    return Expanded(total.reshape(*entries.shape[:2], 1, -1))


def _added(call: Call, operand: int) -> Piece:
    sign = -1 if operand and call.node.name() == "SubBackward0" else 1
    scale = sign * saved(call.node, "alpha", 1) if operand else 1
    return _summed(call, operand, call.cotangent if scale == 1 else scale * call.cotangent)


def _multiplied(call: Call, operand: int) -> Piece:
    other = saved(call.node, "self" if operand else "other").detach()
    by_point = call.where.split(other.to(call.cotangent).expand(shape_of(call.node)))
    return _summed(call, operand, call.cotangent * by_point[:, None])


def _repeated(call: Call, operand: int) -> Piece:
    """Instance normalisation repeats its weights for each point."""
    back, shape = call.cotangent, _operand_shape(call, operand)
    if call.where.repeats == 1 and back.shape[2:] == shape:
        return Expanded(back.reshape(*back.shape[:2], 1, -1))
    return None


def _by_channel(entries: Tensor) -> Expanded:
    """The sums over a point's images and pixels, from (points, outputs, images, channels, …)."""
    return Expanded(entries.sum((2, *range(4, entries.ndim)))[:, :, None])


def _convolution(call: Call, operand: int) -> Piece:
    if call.where.axis or not operand:
        return None
    if operand == 2:
        return _by_channel(call.cotangent)
    node, (rows, columns, *taps) = call.node, _operand_shape(call, operand)
    plain, image = call.cotangent, call.by_point("input")
    if saved(node, "transposed"):  # Its windows lie in its result.
        plain, image = image, plain
    steps = _steps(node, len(taps))
    images = Sliding(image.shape[2], image.shape[2])
    axes = images, *map(Sliding, image.shape[4:], plain.shape[4:], taps, *steps)
    left, right = (tensor.movedim(3, -1).flatten(2, -2) for tensor in (plain, image))
    found = Factored((Outer(Factor(left), Windows(right, axes)),), groups=saved(node, "groups"))
    are_shared = plain.shape[1] > 1 and found.groups == 1  # The windows serve several outputs.
    if found.is_compact or are_shared or saved(node, "transposed"):
        return found.permuted((rows, math.prod(taps), columns), (0, 2, 1))
    return _by_groups(node, plain, image)


def _steps(node: Node, axes: int) -> list[list[int]]:
    """A convolution's strides, dilations and paddings. One number may stand for all the axes."""
    settings = (list(saved(node, name)) for name in ("stride", "dilation", "padding"))
    return [setting * (axes // len(setting)) for setting in settings]


def _by_groups(node: Node, back: Tensor, image: Tensor) -> Expanded:
    """PyTorch's own gradient, with a group for each point. Windows of few channels are slower."""
    (points, outputs, count), groups = back.shape[:3], saved(node, "groups")
    rows, columns, *taps = shape_of(*node.next_functions[1])
    stride, dilation, padding = _steps(node, len(taps))
    by_group = back.unflatten(3, (groups, -1)).movedim((2, 3), (0, 2))
    _, gradients, _ = torch.ops.aten.convolution_backward(
        by_group.reshape(count, -1, *back.shape[4:]),
        image.movedim(2, 0).reshape(count, -1, *image.shape[4:]),
        back.new_empty(points * outputs * rows, columns, *taps),
        *(None, stride, padding, dilation, False, [0], points * groups, (False, True, False)),
    )
    by_output = gradients.reshape(points, groups, outputs, -1).transpose(1, 2)
    return Expanded(by_output.reshape(points, outputs, 1, -1))


def _embedding(call: Call, operand: int) -> Piece:
    node, back = call.node, call.cotangent
    if saved(node, "scale_grad_by_freq") or call.where.axis == back.ndim - 3:
        return None
    return _looked_up(call, call.by_point("indices"), skipped=saved(node, "padding_idx"))


def _indexed(call: Call, operand: int) -> Piece:
    """As in `table[tokens]`."""
    tokens, *others = saved(call.node, "indices")
    if others or tokens.dtype not in (torch.int32, torch.int64) or call.where.axis >= tokens.ndim:
        return None
    return _looked_up(call, call.where.split(tokens) % _operand_shape(call, operand)[0])


def _looked_up(call: Call, tokens: Tensor, skipped: int = -1) -> Factored:
    size, tokens = _operand_shape(call, 0)[0], tokens.reshape(len(tokens), 1, -1, 1).long()
    vectors = call.cotangent.reshape(*call.cotangent.shape[:2], tokens.shape[2], -1)
    if 0 <= skipped < size:
        vectors = torch.where(tokens == skipped, 0, vectors)
    return Factored((Outer(OneHot(tokens, size), Factor(vectors)),))


def _layer_norm(call: Call, operand: int) -> Piece:
    if operand != 1:
        return _summed(call, operand, call.cotangent) if operand else None
    normalised = (call.by_point("input") - call.by_point("result1")).mul_(call.by_point("result2"))
    return _summed(call, operand, call.cotangent * normalised)


def _channel_norm(call: Call, operand: int) -> Piece:
    """Over groups of channels, or by the statistics of a batch or of earlier ones."""
    if call.where.axis or not operand:
        return None
    if operand == 2:
        return _by_channel(call.cotangent)
    node, given = call.node, saved(call.node, "input").detach()
    if saved(call.node, "training", True):
        mean, scale = saved(node, "result1").detach(), saved(node, "result2").detach()
    else:
        mean, variance = saved(node, "running_mean"), saved(node, "running_var")
        scale = (variance + saved(node, "eps")).rsqrt()
    grouped = given.reshape(len(given), mean.shape[-1], -1)
    normalised = (grouped - mean[..., None]).mul_(scale[..., None]).reshape(*given.shape[:2], -1)
    back = call.cotangent.reshape(*call.cotangent.shape[:4], -1)
    return _by_channel(back * call.where.split(normalised)[:, None])


RULES: dict[str, Callable[[Call, int], Piece]] = {
    **dict.fromkeys(_MULTIPLIED, _product),
    "AddmmBackward0": _affine,
    **dict.fromkeys(("AddBackward0", "SubBackward0", "ExpandBackward0"), _added),
    "MulBackward0": _multiplied,
    "RepeatBackward0": _repeated,
    "ConvolutionBackward0": _convolution,
    "EmbeddingBackward0": _embedding,
    "IndexBackward0": _indexed,
    "NativeLayerNormBackward0": _layer_norm,
    **dict.fromkeys(("NativeBatchNormBackward0", "NativeGroupNormBackward0"), _channel_norm),
}


def only_rearranges(node: Node) -> bool:
    """Whether its result has just the entries of its operand."""
    if kind_of(node) in RESHAPING | {"CloneBackward", "AliasBackward", "ExpandBackward"}:
        return math.prod(shape_of(node)) == math.prod(shape_of(*node.next_functions[0]))
    return node.name() in ("TBackward0", "TransposeBackward0", "PermuteBackward0")


def rearranged(piece: Expanded | Factored, node: Node) -> Piece:
    """The gradients of such a node's operand, from those of its result; None for any other node."""
    if not only_rearranges(node):
        return None
    name, shape = node.name(), shape_of(node)
    axes = list(range(len(shape)))
    if name == "TBackward0":
        axes.reverse()
    elif name == "TransposeBackward0":
        one, other = (signed(axis) for axis in (saved(node, "dim0"), saved(node, "dim1")))
        axes[one], axes[other] = axes[other], axes[one]
    elif name == "PermuteBackward0":
        moved = [axes[signed(axis)] for axis in saved(node, "dims")]
        axes = list(map(moved.index, axes))
    else:
        return piece
    if isinstance(piece, Expanded):
        return dataclasses.replace(piece, order=(*piece.order, (shape, tuple(axes))))
    return piece.permuted(shape, tuple(axes))
