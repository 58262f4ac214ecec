"""`Graph`: one pass of a module over some points, and both products with its Jacobian."""

import contextlib
import functools
import math
from collections.abc import Container, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, TypeAlias

import numpy as np
import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, Node

from ntkspec.backend.arrays import Leaves, PyTree
from ntkspec.networks.pytorch import tensors

if TYPE_CHECKING:
    from ntkspec.networks.pytorch.network import TorchNetwork

# A tensor for each of a network's variables. Those that are trained require a gradient.
State: TypeAlias = list[Tensor]
# None stands for zeros, where the outputs do not depend on a leaf.
Gradient: TypeAlias = list[Tensor | None]


class Graph:
    """The graph is kept, so that a product takes no pass forward.

    Attributes:
        network: Whose it is. `state` and `x` are what it ran on.
        result: What the model gave.
        outputs: The same, as real numbers of the shape (points, outputs).
        trained: The trained tensors in the graph.
    """

    def __init__(self, network: "TorchNetwork", state: State, x: PyTree) -> None:
        self.network, self.state, self.x = network, state, x
        self.trained = [network.copy.leaves[i] for i in network.variables.trained_at]
        with tensors.differentiating(network.copy.device):
            self.result = network.run(state, x)
            real = tensors.as_real(self.result).reshape(len(self.result), -1)
            self.outputs = real.to(getattr(torch, network.dtype.name))

    @contextlib.contextmanager
    def resumed(self) -> Iterator[None]:
        """For a pass back. Another graph may have left its own values in the module."""
        with tensors.differentiating(self.network.copy.device):
            self.network.copy.holding(self.state)
            yield

    def vjp(self, values: Tensor, at: Sequence[Tensor | GradientEdge] | None = None) -> Gradient:
        """Jᵀ · values, for the trained leaves or `at` other places in the graph."""
        with self.resumed():
            return pass_back([self.outputs], self.trained if at is None else at, [values])

    def jvp(self, direction: Gradient) -> Tensor:
        """J · direction, as the derivative of Jᵀ u in u.

        Each is checked by ⟨u, J v⟩ = ⟨Jᵀ u, v⟩, which takes no further pass.
        """
        with self.resumed():
            u, gradient = self._transposed
            both = zip(gradient, direction, strict=True)
            pairs = [(own, v) for own, v in both if own is not None and v is not None]
            (change,) = pass_back([own for own, _ in pairs], [u], [v for _, v in pairs])
            change = torch.zeros_like(u) if change is None else change
            if not are_equal([(u, change)], pairs, self.network.rounding):
                raise RuntimeError("the products fail the identity ⟨u, J v⟩ = ⟨Jᵀ u, v⟩")
            return change

    @functools.cached_property
    def _transposed(self) -> tuple[Tensor, Gradient]:
        u = random_like(self.outputs).requires_grad_()
        return u, pass_back([self.outputs], self.trained, [u], create_graph=True)


def pass_back(
    ends: Sequence[Tensor],
    starts: Sequence[Tensor | GradientEdge],
    values: Sequence[Tensor],
    create_graph: bool = False,
) -> Gradient:
    """`torch.autograd.grad`, for ends that may be constant. It keeps the graph."""
    live = [(end, value) for end, value in zip(ends, values, strict=True) if end.requires_grad]
    if not live:
        return [None] * len(starts)
    found = torch.autograd.grad(
        [end for end, _ in live],
        list(starts),
        [value for _, value in live],
        retain_graph=True,
        create_graph=create_graph,
        allow_unused=True,
    )
    return [None if part is None else part.to_dense() for part in found]


def added(first: Gradient, second: Gradient) -> Gradient:
    """Their sum."""
    pairs = zip(first, second, strict=True)
    return [new if old is None else old if new is None else old + new for old, new in pairs]


def on_host(gradient: Gradient, like: Leaves) -> list[np.ndarray]:
    """With its zeros written out."""
    pairs = zip(gradient, like, strict=True)
    return [np.zeros_like(leaf) if own is None else tensors.to_numpy(own) for own, leaf in pairs]


def random_like(tensor: Tensor) -> Tensor:
    """Always the same, and drawn without PyTorch's generator, which is the user's."""
    return tensors.like(tensor, np.random.default_rng(0).normal(size=tuple(tensor.shape)))


def are_equal(
    first: Iterable[tuple[Tensor, Tensor]], second: Iterable[tuple[Tensor, Tensor]], rounding: float
) -> bool:
    """Whether two sums of inner products agree, to half of the digits of their terms.

    What is not finite passes, since the caller has more to say of that.
    """
    gap = size = 0.0
    with torch.no_grad():
        for sign, pairs in ((1, first), (-1, second)):
            for left, right in pairs:
                terms = tensors.as_real(left) * tensors.as_real(right)
                gap += sign * float(terms.sum())
                size = math.hypot(size, _norm(terms))
    return not abs(gap) > math.sqrt(rounding) * size


def _norm(terms: Tensor) -> float:
    """The squares of small terms would underflow."""
    norm = float(torch.linalg.vector_norm(terms))
    return norm if norm**2 > torch.finfo(terms.dtype).tiny else float(terms.abs().sum())


def nodes_behind(ends: Iterable[object], known: Container[Node] = ()) -> list[Node]:
    """Those that made any tensors among `ends`, as far back as the ones that are `known`."""
    waiting = [end.grad_fn for end in ends if isinstance(end, Tensor)]
    found: dict[Node, None] = {}
    while waiting:
        node = waiting.pop()
        if node is not None and node not in found and node not in known:
            found[node] = None
            waiting.extend(earlier for earlier, _ in node.next_functions)
    return list(found)


def leaf_of(node: Node | None) -> Tensor | None:
    """The tensor whose gradient a node collects, if it is of that kind."""
    return node.variable if node is not None and node.name().endswith("AccumulateGrad") else None
