"""`TorchLinearisation`: products by two passes back, over graphs that are kept if they fit."""

import functools
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Self

import numpy as np
from torch import Tensor

from ntkspec.backend.arrays import Leaves, PyTree
from ntkspec.linalg.operator import cut
from ntkspec.networks import diagonal, inputs
from ntkspec.networks.linearisation import Linearisation, Parameters, RowMaker
from ntkspec.networks.pytorch import blame, rows, tensors
from ntkspec.networks.pytorch.graph import Gradient, Graph, added, on_host

if TYPE_CHECKING:
    from ntkspec.networks.pytorch.network import TorchNetwork

SHARE_KEPT = 0.25  # of the device's memory
GRAPH_OVER_ACTIVATIONS = 3  # It has those of the pass back too, and the allocator leaves gaps.


class TorchLinearisation(Linearisation):
    """If there is no room to keep the graphs, each block's is made again for each use."""

    networks: Sequence["TorchNetwork"]

    def __init__(
        self,
        networks: Sequence["TorchNetwork"],
        points: Sequence[PyTree] | None = None,
        fixed: Leaves | None = None,
    ) -> None:
        self.networks, self.fixed = networks, networks[0].fixed if fixed is None else fixed
        self._points = [network.x for network in networks] if points is None else points
        self._kept: tuple[Leaves, list[Graph]] | None = None

    def on(self, points: Sequence[PyTree]) -> Self:
        return type(self)(self.networks, points, self.fixed)

    def with_fixed(self, fixed: Leaves) -> Self:
        return type(self)(self.networks, self._points, fixed)

    def put(self, leaves: Leaves) -> Leaves:
        """The graphs are kept for as long as calls come with this very list."""
        return list(leaves)

    def graphs(self, trained: Leaves, keep: bool = True) -> Iterable[Graph]:
        """Those of each network's blocks in turn."""
        if self._kept is not None and self._kept[0] is trained:
            return self._kept[1]
        state = self.networks[0].state(trained, self.fixed)
        blocks = [
            (network, inputs.take(x, part))
            for network, x in zip(self.networks, self._points, strict=True)
            for part in cut(network.points, network.block_size(network.points))
        ]
        graphs = (network.graph(state, x) for network, x in blocks)
        if not (keep and self._has_room(len(blocks))):
            return graphs
        self.release()
        self._kept = trained, list(graphs)
        return self._kept[1]

    def _has_room(self, blocks: int) -> bool:
        """Whether all the graphs can be kept. Each also holds a gradient."""
        first = self.networks[0]
        activations = sum(network.workspace(network.points) for network in self.networks)
        gradients = blocks * first.variables.size * first.dtype.itemsize
        size = GRAPH_OVER_ACTIVATIONS * activations + gradients
        return size <= SHARE_KEPT * tensors.memory_of(first.copy.device)

    def release(self) -> None:
        self._kept = None

    def _as_tensors(self, leaves: Leaves) -> list[Tensor]:
        network = self.networks[0]
        own = (network.copy.leaves[i].device for i in network.variables.trained_at)
        given = zip(leaves, network.trained, own, strict=True)
        return [tensors.from_numpy(np.asarray(a, like.dtype), device) for a, like, device in given]

    def _gradient(self, trained: Leaves, values: np.ndarray, keep: bool = True) -> Gradient:
        total: Gradient = [None] * len(trained)
        first = 0
        for graph in self.graphs(trained, keep):
            own = values[first : first + graph.outputs.numel()].reshape(graph.outputs.shape)
            total = added(total, graph.vjp(tensors.like(graph.outputs, own)))
            first += own.size
        return total

    def _direction(self, at: Parameters, values: np.ndarray, keep: bool = True) -> Gradient:
        gradient = self._gradient(at.trained, values, keep)
        if at.preconditioner is None:
            return gradient
        pairs = zip(gradient, self._as_tensors(at.preconditioner), strict=True)
        return [None if own is None else own * scale for own, scale in pairs]

    def outputs(self, trained: Leaves) -> np.ndarray:
        return tensors.to_host([own.outputs.detach() for own in self.graphs(trained, keep=False)])

    def jvp(self, trained: Leaves, direction: Leaves) -> np.ndarray:
        return _change(self.graphs(trained), list(self._as_tensors(direction)))

    def vjp(self, trained: Leaves, values: np.ndarray) -> list[np.ndarray]:
        found = on_host(self._gradient(trained, values), trained)
        return [leaf.astype(np.result_type(leaf, float)) for leaf in found]

    def kernel_times(
        self, at: Parameters, values: np.ndarray, others: Sequence[Self] = ()
    ) -> np.ndarray:
        direction = self._direction(at, values)
        return np.concatenate(
            [_change(own.graphs(at.trained), direction) for own in (self, *others)]
        )

    def real_change(self, at: Parameters, values: np.ndarray, shrinkage: float) -> np.ndarray:
        direction = on_host(self._direction(at, values, keep=False), at.trained)
        pairs = zip(at.trained, direction, strict=True)
        with np.errstate(all="ignore"):  # The step may be that of a run that diverges.
            moved = [leaf + (change - float(shrinkage) * leaf) for leaf, change in pairs]
            return self.outputs(moved) - self.outputs(at.trained)

    def row_makers(self, factored: bool) -> list[RowMaker]:
        return [
            RowMaker(functools.partial(_rows, own, factored), *rows.size_of_a_row(own, factored))
            for own in self.networks
        ]

    def squares(self, position: int, at: Parameters, cotangents: np.ndarray) -> np.ndarray:
        network, x = self.networks[position], self._points[position]
        if not network.is_pointwise:
            return self._squares_by_probe(position, at, np.moveaxis(cotangents, 1, 0))[None]
        state, k = network.state(at.trained, self.fixed), cotangents.shape[1]
        scales = at.preconditioner and self._as_tensors(at.preconditioner)
        most = max(1, rows.ENTRIES_AT_ONCE // (k * rows.size_of_a_row(network)[0]))
        total = np.zeros((network.points, k))
        for part in cut(network.points, min(most, network.block_size(network.points))):
            pieces = rows.pieces_of(network, state, inputs.take(x, part), cotangents[part])
            with tensors.differentiating(network.copy.device):
                for i, piece in enumerate(pieces):
                    if piece is not None:
                        own = rows.squares(piece, scales[i] if scales else None)
                        total[part] += tensors.to_numpy(own).reshape(-1, k)
        return total

    def _squares_by_probe(self, position: int, at: Parameters, probes: np.ndarray) -> np.ndarray:
        own = type(self)([self.networks[position]], [self._points[position]], self.fixed)
        scales = at.preconditioner or [np.ones(())] * len(at.trained)

        def of_one(probe: np.ndarray) -> float:
            pairs = zip(own.vjp(at.trained, probe.ravel()), scales, strict=True)
            return sum(np.vdot(leaf, scale * leaf).real for leaf, scale in pairs)

        return np.array(list(map(of_one, probes)))

    def mean_diagonals(self, trained: Leaves) -> np.ndarray:
        at, means = Parameters(trained), []
        for position, network in enumerate(self.networks):
            layout = network.layout
            if layout.outputs <= diagonal.PROBES and network.is_pointwise:
                squares = self.squares(position, at, rows.units(layout.points, layout.outputs))
            else:
                probes = np.asarray(diagonal.probes_of(layout.size, np))
                squares = self._squares_by_probe(position, at, probes)
            means.append(squares.sum() / layout.size)
        return np.array(means)


def _change(graphs: Iterable[Graph], direction: Gradient) -> np.ndarray:
    return tensors.to_host([blame.jvp(graph, direction) for graph in graphs])


def _rows(
    network: "TorchNetwork", factored: bool, trained: Leaves, fixed: Leaves, x: PyTree
) -> rows.TorchRows:
    return rows.rows_of(network, network.state(trained, fixed), x, factored)
