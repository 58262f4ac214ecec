"""`TorchJacobian`: products by two passes back, over graphs that are kept if they fit."""

import math
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Self

import jax
import numpy as np
import torch
from jax.sharding import Mesh
from torch import Tensor

from ntkspec.backend import arrays as any_arrays
from ntkspec.backend import placement
from ntkspec.backend.arrays import Leaves, PyTree
from ntkspec.boundary import memory
from ntkspec.linalg import factorising
from ntkspec.linalg.operator import cut
from ntkspec.models import inputs
from ntkspec.models.pytorch import tensors
from ntkspec.tangents.jacobian import Jacobian
from ntkspec.tangents.outer import Expanded
from ntkspec.tangents.pytorch import factors
from ntkspec.tangents.pytorch.graph import Graph, blaming_jvp, differentiating, passes_back
from ntkspec.tangents.pytorch.network import TorchNetwork
from ntkspec.tangents.rows import JacobianRows, real_size

SHARE_KEPT = 0.25  # of the device's memory
GRAPH_OVER_ACTIVATIONS = 3  # It has those of the pass back too, and the allocator leaves gaps.
# Of the activations and gradients in a batch of passes back, for the leaves that no rule covers.
BATCHED_ENTRIES = 2**21


class TorchJacobian(Jacobian):
    """If there is no room to keep the graphs, each block's is made again for each use."""

    networks: Sequence[TorchNetwork]

    def __init__(self, networks: Sequence[TorchNetwork], x: list[PyTree], fixed: Leaves) -> None:
        self.networks, self._x, self.fixed = networks, x, fixed
        self._device = networks[0].copy.device
        self._kept: tuple[Leaves, list[Graph]] | None = None

    @classmethod
    def of(cls, networks: Sequence[TorchNetwork], mesh: Mesh | None = None) -> Self:
        if mesh is not None and not placement.is_current(mesh):
            raise ValueError("devices are JAX's: a PyTorch module runs where its parameters are")
        empty = cls(networks, [], [])
        return empty.on([network.x for network in networks]).with_fixed(networks[0].fixed)

    def put(self, leaves: Leaves) -> Leaves:
        """The graphs are kept for as long as calls come with these very tensors."""
        return self.networks[0].as_tensors(list(leaves))

    def on(self, points: Sequence[PyTree]) -> Self:
        return type(self)(self.networks, self.networks[0].as_tensors(list(points)), self.fixed)

    def with_fixed(self, fixed: Leaves) -> Self:
        return type(self)(self.networks, self._x, self.put(fixed))

    def part(self, position: int) -> Self:
        return type(self)([self.networks[position]], [self._x[position]], self.fixed)

    def _graphs(self, trained: Leaves, keep: bool = True) -> Iterable[Graph]:
        """Those of each network's blocks in turn."""
        if self._kept is not None and all(map(operator.is_, self._kept[0], trained)):
            return self._kept[1]
        state = self.networks[0].state(trained, self.fixed)
        blocks = [
            (network, inputs.take(x, part))
            for network, x in zip(self.networks, self._x, strict=True)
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
        total = memory.host_memory()
        if self._device.type == "cuda":
            _, total = torch.cuda.mem_get_info(self._device)
        return GRAPH_OVER_ACTIVATIONS * activations + gradients <= SHARE_KEPT * total

    def room_for_matrices(self) -> float:
        return torch.cuda.mem_get_info(self._device)[0] if self._device.type == "cuda" else 0

    def release(self) -> None:
        self._kept = None

    def outputs(self, trained: Leaves) -> Tensor:
        graphs = self._graphs(trained, keep=False)
        return torch.cat([graph.outputs.detach().ravel() for graph in graphs])

    def jvp(self, trained: Leaves, direction: Leaves) -> Tensor:
        rounding = max(network.rounding for network in self.networks)
        changes = (blaming_jvp(graph, direction, rounding) for graph in self._graphs(trained))
        return torch.cat([change.ravel() for change in changes])

    def vjp(self, trained: Leaves, values: Tensor) -> Leaves:
        total: Leaves = []
        for graph in self._graphs(trained):
            u, values = values.tensor_split([graph.outputs.numel()])
            gradient = graph.gradient(u.reshape(graph.outputs.shape))
            total = list(map(operator.add, total, gradient)) if total else gradient
        return total

    def points(self) -> PyTree:
        return self._x[0]

    def row_shapes(self) -> JacobianRows:
        (network,) = self.networks
        pieces = dict(network.layer_trial.pieces)
        for i, leaf in enumerate(network.copy.trained):
            pieces.setdefault(i, Expanded(torch.empty(1, 1, 1, real_size(leaf), device="meta")))
        return self._rows_of(pieces, (1, 1))

    def rows(self, trained: Leaves, x: PyTree, cotangents: Tensor | None = None) -> JacobianRows:
        (network,) = self.networks
        graph = network.graph(network.state(trained, self.fixed), x := network.as_tensors(x))
        with graph.resumed():
            if cotangents is None:
                units = tensors.like(graph.outputs, np.eye(network.layout.outputs))
                cotangents = units.expand(inputs.count(x), -1, -1)
            twins, _, failed = network.layer_trial
            pieces = factors.factors(graph, cotangents, network.rounding, twins, failed)
            if others := [i for i in range(len(graph.trained)) if i not in pieces]:
                found = self._by_passes(graph, x, cotangents, others)
                pieces.update(zip(others, map(Expanded, found), strict=True))
            return self._rows_of(pieces, cotangents.shape[:2])

    def _rows_of(self, pieces: factors.Pieces, shape: Sequence[int]) -> JacobianRows:
        leaves = self.networks[0].copy.trained
        in_order, sizes = [pieces[i] for i in range(len(leaves))], list(map(real_size, leaves))
        if not any(in_order):  # One array must count the rows.
            in_order[0] = Expanded(leaves[0].real.new_zeros(*shape, 1, sizes[0]))
        return JacobianRows.of(in_order, sizes)

    def _by_passes(
        self, graph: Graph, x: PyTree, cotangents: Tensor, positions: Sequence[int]
    ) -> list[Tensor]:
        """Those leaves' whole gradients, by a batch of passes back with one for each row.

        Each pass is over a few points, or over all if they interact.
        """
        (network,), (points, k, _) = self.networks, cotangents.shape
        leaves = [graph.trained[i] for i in positions]
        found = [cotangents.new_zeros(points * k, real_size(leaf)) for leaf in leaves]
        in_a_point = network.trial.activations_per_point + sum(map(real_size, leaves))
        few = max(1, math.isqrt(BATCHED_ENTRIES // (k * in_a_point)))
        for part in cut(points, few if few < points and network.is_pointwise else points):
            size = part.stop - part.start
            if size < points:
                graph = network.graph(graph.state, inputs.take(x, part))
            if not graph.outputs.requires_grad:
                continue
            flat = cotangents[part].flatten(0, 1)
            for rows in cut(size * k, max(1, BATCHED_ENTRIES // (size * in_a_point))):
                index = torch.arange(rows.start, rows.stop, device=flat.device)
                values = flat.new_zeros(len(index), *graph.outputs.shape)
                values[index - rows.start, index // k] = flat[rows]
                for whole, gradient in zip(
                    found, passes_back(graph.outputs, leaves, values), strict=True
                ):
                    if gradient is not None:
                        parts = tensors.as_real(gradient.reshape(len(index), -1))
                        whole[part.start * k :][rows] = parts.movedim(-1, 1).flatten(1)
        return [whole.reshape(points, k, 1, -1) for whole in found]

    def in_blocks(self, function: Callable[..., Tensor], arrays: PyTree, most: int) -> Tensor:
        parts = cut(inputs.count(arrays), most)
        return torch.cat([function(*inputs.take(arrays, part)) for part in parts])

    @staticmethod
    def compiled(function: Callable[..., PyTree]) -> Callable[..., PyTree]:
        def call(jacobian: TorchJacobian, *arrays: PyTree) -> PyTree:
            network = jacobian.networks[0]
            with differentiating(network.copy.device):
                return function(jacobian, *network.as_tensors(arrays))

        return call

    def compute(self, function: Callable[..., Tensor], *arrays: PyTree) -> Tensor:
        def placed(array: Tensor | np.ndarray) -> Tensor:
            return array if isinstance(array, Tensor) else tensors.from_numpy(array, self._device)

        with differentiating(self._device):
            return function(*jax.tree.map(placed, arrays))


any_arrays.to_host.register(Tensor, tensors.to_numpy)
any_arrays.to_device.register(Tensor, Tensor.double)


@any_arrays.added_at.register(Tensor)
def _added_at(vectors: Tensor, indices: Tensor, size: int) -> Tensor:
    total = vectors.new_zeros(size, vectors.shape[1])
    total.squeeze(1).index_add_(0, indices, vectors.squeeze(1))  # Lone numbers are far faster flat.
    return total


@factorising.cholesky.register(Tensor)
def _cholesky(matrix: Tensor, shift: np.ndarray) -> Tensor | None:
    shifted = matrix.clone()
    shifted.diagonal().add_(tensors.like(matrix, shift))
    root, failure = torch.linalg.cholesky_ex(shifted)
    return None if failure else root


@factorising.solve_triangular.register(Tensor)
def _solve_triangular(root: Tensor, b: np.ndarray, transposed: bool = False) -> Tensor:
    columns = torch.as_tensor(b, device=root.device).reshape(len(b), -1)
    solved = torch.linalg.solve_triangular(
        root.T if transposed else root, columns, upper=transposed
    )
    return solved.reshape(b.shape)
