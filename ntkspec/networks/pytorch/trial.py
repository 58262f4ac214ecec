"""`Trial`: what a module shows of itself on a few points, in place of a trace."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ntkspec.backend.arrays import PyTree
from ntkspec.networks import inputs
from ntkspec.networks.pytorch.graph import Graph

if TYPE_CHECKING:
    from ntkspec.networks.pytorch.network import TorchNetwork

TF32_ROUNDING = 2.0**-10


@dataclass(frozen=True, eq=False)
class Trial:
    """One pass, at a network's own parameters.

    Attributes:
        activations_per_point: How many numbers its operations made for each.
        rounding: That of the narrowest floats that it differentiates.
        draws: Whether it drew random numbers.
    """

    graph: Graph
    activations_per_point: int
    rounding: float
    draws: bool

    @classmethod
    def of(cls, network: "TorchNetwork", x: PyTree) -> "Trial":
        """Raises whatever the model does."""
        points, device = inputs.count(x), network.copy.device
        state = network.state(network.trained, network.fixed)
        with _generators_restored(device) as have_drawn, _Census(points) as census:
            graph = Graph(network, state, x)
            draws = have_drawn()
        rounding = max(torch.finfo(dtype).eps for dtype in {graph.outputs.dtype, *census.dtypes})
        if device.type == "cuda" and torch.backends.cuda.matmul.fp32_precision == "tf32":
            rounding = max(rounding, TF32_ROUNDING) if torch.float32 in census.dtypes else rounding
        return cls(graph, max(1, census.activations // points), rounding, draws)


class _Census(TorchFunctionMode):
    """Counts the operations' results that grow with the points, and notes the dtypes in a graph."""

    def __init__(self, points: int) -> None:
        super().__init__()
        self._points, self.activations, self.dtypes = points, 0, set[torch.dtype]()

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        results = func(*args, **(kwargs or {}))
        for result in results if isinstance(results, tuple | list) else [results]:
            if isinstance(result, Tensor):
                if any(size % self._points == 0 for size in result.shape):
                    self.activations += result.numel()
                if result.grad_fn is not None:
                    self.dtypes.add(result.dtype)
        return results


@contextlib.contextmanager
def _generators_restored(device: torch.device) -> Iterator[Callable[[], bool]]:
    """Yields what tells whether any has been used since."""
    accelerators = [] if device.type == "cpu" else [device]

    def states() -> list[Tensor]:
        own = (torch.get_device_module(each).get_rng_state(each) for each in accelerators)
        return [torch.get_rng_state(), *own]

    before = states()
    with torch.random.fork_rng(accelerators, device_type=device.type):
        yield lambda: not all(map(torch.equal, before, states()))
