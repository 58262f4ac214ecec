"""Rows of a module's Jacobian: in factors for its dense layers, and whole for all others."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeAlias

import numpy as np
import torch
from torch import Tensor

from ntkspec.backend.arrays import PyTree
from ntkspec.linalg.operator import cut
from ntkspec.networks import inputs
from ntkspec.networks.pytorch import dense, tensors
from ntkspec.networks.pytorch.dense import Outer
from ntkspec.networks.pytorch.graph import Graph, State

if TYPE_CHECKING:
    from ntkspec.networks.pytorch.network import TorchNetwork

ENTRIES_AT_ONCE = 2**23  # of gradients that are made, used and dropped
STRIP_ROWS = 128

# One leaf's part of the rows: in factors, as (rows, entries), or None for zeros.
Piece: TypeAlias = Outer | Tensor | None


@dataclass(frozen=True, eq=False)
class TorchRows:
    """If they are factored, they have a piece for each trained leaf; and else one for all."""

    pieces: list[Piece]
    count: int
    device: torch.device
    is_factored: bool

    @property
    def whole(self) -> np.ndarray:
        """The one piece."""
        return tensors.to_numpy(self.pieces[0])

    def products(self, other: "TorchRows") -> np.ndarray:
        """J₁ J₂ᵀ."""

        @functools.cache
        def inner(first: Tensor, second: Tensor) -> Tensor:
            rows = first.flatten(0, 1)
            product = _with_itself(rows) if first is second else rows @ second.flatten(0, 1).T
            return product.reshape(*first.shape[:2], *second.shape[:2])

        def of_one(own: Outer | Tensor, theirs: Outer | Tensor) -> Tensor:
            if not isinstance(own, Outer):
                if isinstance(theirs, Outer):
                    return of_one(theirs, own).T
                return _with_itself(own) if own is theirs else own @ theirs.T
            if not isinstance(theirs, Outer):
                parts = cut(len(own.left), max(1, ENTRIES_AT_ONCE // theirs.shape[1]))
                return torch.cat([own.expanded(part) @ theirs.T for part in parts])
            both = inner(own.left, theirs.left) * inner(own.right, theirs.right)
            return both[:, 0, :, 0] if both.shape[1::2] == (1, 1) else both.sum(dim=(1, 3))

        total = None
        with tensors.differentiating(self.device):
            for own, theirs in zip(self.pieces, other.pieces, strict=True):
                if own is not None and theirs is not None:
                    part = of_one(own, theirs)
                    total = part if total is None else total.add_(part.to(total.device))
        return np.zeros((self.count, other.count)) if total is None else tensors.to_numpy(total)


def _with_itself(rows: Tensor) -> Tensor:
    """rows @ rows.T, of which PyTorch would compute both halves."""
    product = rows.new_empty(len(rows), len(rows))
    for strip in cut(len(rows), STRIP_ROWS):
        product[strip, strip.start :] = rows[strip] @ rows[strip.start :].T
        product[strip.stop :, strip] = product[strip, strip.stop :].T
    return product


def rows_of(network: "TorchNetwork", state: State, x: PyTree, factored: bool) -> TorchRows:
    """A row for each of those points and each output."""
    shape = inputs.count(x), network.layout.outputs
    pieces = pieces_of(network, state, x, units(*shape))
    count, device = shape[0] * shape[1], network.copy.device
    if factored:
        return TorchRows(pieces, count, device, is_factored=True)
    leaves = [state[i].detach() for i in network.variables.trained_at]
    with tensors.differentiating(device):
        whole = (_whole(own, count, leaf) for own, leaf in zip(pieces, leaves, strict=True))
        joined = torch.cat([own.to(device) for own in whole], dim=1)
    return TorchRows([joined], count, device, is_factored=False)


def _whole(piece: Piece, rows: int, leaf: Tensor) -> Tensor:
    if piece is None:
        return _zeros(rows, leaf)
    return piece.expanded() if isinstance(piece, Outer) else piece


def units(points: int, outputs: int) -> np.ndarray:
    """The cotangents that pick each output of each point."""
    return np.broadcast_to(np.eye(outputs), (points, outputs, outputs))


def pieces_of(network: "TorchNetwork", state: State, x: PyTree, u: np.ndarray) -> list[Piece]:
    """The rows uᵀ J, for cotangents of the shape (points, k, outputs)."""
    graph = network.graph(state, x)
    with graph.resumed():
        cotangents = tensors.like(graph.outputs, u)
        factors = (
            dense.factors(graph, cotangents, network.dense_leaves.keys()) if len(u) > 1 else {}
        )
        pieces: dict[int, Piece] = {
            i: own if own is None or own.pays else own.expanded() for i, own in factors.items()
        }
        if others := [i for i in range(len(graph.trained)) if i not in pieces]:
            pieces.update(zip(others, _row_by_row(graph, cotangents, others), strict=True))
    return [pieces[i] for i in range(len(pieces))]


def _row_by_row(graph: Graph, cotangents: Tensor, positions: Sequence[int]) -> list[Tensor]:
    """By a pass back for each: over its own point, or over all if they interact."""
    network, (points, k, _) = graph.network, cotangents.shape
    leaves = [graph.trained[i] for i in positions]
    found = [_zeros(points * k, leaf) for leaf in leaves]
    is_apart = points > 1 and network.is_pointwise
    for point in range(points):
        alone = slice(point, point + 1)
        own = network.graph(graph.state, inputs.take(graph.x, alone)) if is_apart else graph
        for row, u in enumerate(cotangents[point], start=point * k):
            values = torch.zeros_like(own.outputs)
            values[0 if is_apart else point] = u
            for rows, gradient in zip(found, own.vjp(values, leaves), strict=True):
                if gradient is not None:
                    rows[row] = _flat(gradient)
    return found


def _flat(leaf: Tensor) -> Tensor:
    """In the order of `flattened`."""
    return torch.cat([leaf.real.ravel(), leaf.imag.ravel()]) if leaf.is_complex() else leaf.ravel()


def _zeros(rows: int, leaf: Tensor) -> Tensor:
    real = tensors.as_real(leaf)
    return real.new_zeros(rows, real.numel())


def squares(piece: Outer | Tensor, scale: Tensor | None) -> Tensor:
    """Each row's sum of squares, with a factor for each entry if there is a `scale`."""
    if scale is not None:
        scale = scale.real.ravel().repeat(2 if scale.is_complex() else 1)
    if not isinstance(piece, Outer):
        return piece.square().sum(1) if scale is None else piece.square() @ scale
    left, right = piece
    if scale is None:
        return ((left @ left.mT) * (right @ right.mT)).sum(dim=(1, 2))
    by_entry = scale.reshape(left.shape[2], right.shape[2])
    return sum(
        (((left * left[:, [p]]) @ by_entry) * right * right[:, [p]]).sum(dim=(1, 2))
        for p in range(left.shape[1])
    )


def size_of_a_row(network: "TorchNetwork", factored: bool = True) -> tuple[int, int]:
    """Its entries and its most positions, as the network's trial shows them."""
    graph, factors = network.trial.graph, network.dense_leaves if factored else {}
    outers = {i: own for i, own in factors.items() if own is not None and own.pays}
    whole = (leaf for i, leaf in enumerate(graph.trained) if i not in outers)
    entries = sum(tensors.as_real(leaf).numel() for leaf in whole)
    entries += sum(own.left[0].numel() + own.right[0].numel() for own in outers.values())
    return entries, max((own.left.shape[1] for own in outers.values()), default=1)
