"""`TorchNetwork`: a PyTorch module on some points, and what it shows of itself on a few."""

import contextlib
import functools
import math
import operator
import zlib
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import jax
import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ntkspec.backend.arrays import Leaves, PyTree
from ntkspec.boundary.layout import Layout
from ntkspec.models import inputs, libraries
from ntkspec.models.model import is_array, is_inexact
from ntkspec.models.pytorch import tensors
from ntkspec.models.pytorch.copies import WorkingCopy
from ntkspec.models.pytorch.module import TorchModule
from ntkspec.tangents import network
from ntkspec.tangents.network import Network
from ntkspec.tangents.pytorch import factors
from ntkspec.tangents.pytorch.graph import Graph, State, differentiating

TRIAL_POINTS = 7  # A prime, so that an axis that it divides is that of the points.
PIECES = 4  # that a batch is dealt into, beside one point alone, to see if its points interact
# Rounding may put a unit on the other side of its kink, which changes its gradient by far more.
ROOTS_OF_ROUNDING_ALLOWED = 30


class TrialPass(NamedTuple):
    """One pass at a network's own parameters, which takes the place of a trace.

    Attributes:
        x: Its points.
        activations_per_point: How many numbers its operations made for each.
        rounding: That of the narrowest floats that it differentiates.
        draws: Whether it drew random numbers.
        written_at: The positions of the buffers that it changed.
    """

    graph: Graph
    x: PyTree
    activations_per_point: int
    rounding: float
    draws: bool
    written_at: list[int]


class TorchNetwork(Network):
    """Its variables and inputs are NumPy's, and a `TorchJacobian` keeps them as tensors."""

    model: TorchModule

    @functools.cached_property
    def copy(self) -> WorkingCopy:
        """The module that runs."""
        return self.model.snapshot.working_copy(self.variables.leaves, self.variables.trained_at)

    def as_tensors(self, tree: PyTree) -> PyTree:
        """With tensors on the module's device, in the working precision, for NumPy's arrays."""

        def placed(leaf: Any) -> Any:
            array = tensors.in_precision(np.asarray(leaf), self.dtype) if is_inexact(leaf) else leaf
            return tensors.from_numpy(array, self.copy.device) if is_array(leaf) else leaf

        return jax.tree.map(placed, tree)

    def state(self, trained: Leaves, fixed: Leaves) -> State:
        """All its variables as tensors, with those values."""
        return self.as_tensors(jax.tree.leaves(self.whole(trained, fixed)))

    def graph(self, state: State, x: PyTree) -> Graph:
        """A pass over any of its points, which are tensors."""
        changes = self.trial.draws or self.trial.written_at
        with self._repeatable(x) if changes else contextlib.nullcontext():
            graph = self._graph(state, x)
        if graph.outputs.shape[1] != self.layout.outputs:
            raise ValueError(
                f"the outputs have the shape {tuple(graph.result.shape)}, but on fewer points "
                f"{tuple(self.trial.graph.result.shape)}: each point needs the same number"
            )
        return graph

    def _graph(self, state: State, x: PyTree) -> Graph:
        place = "the module" if self.model.term is None else f"term {self.model.term!r}"
        forward = functools.partial(self.forward, x=x)
        return Graph(self.copy, state, forward, getattr(torch, self.dtype.name), place)

    def forward(self, module: nn.Module, x: PyTree) -> Tensor:
        """What a copy of its module gives for some points, which are tensors."""
        is_term = self.model.term is not None
        # The module may write to its inputs, and a term may differentiate in them.
        given = jax.tree.map(
            lambda leaf: leaf.clone().requires_grad_(is_term and leaf.is_floating_point()), x
        )
        outputs = self.model.outputs(module, given)
        if not isinstance(outputs, Tensor):
            raise TypeError(
                f"the output is a {type(outputs).__name__}, and must be one tensor: wrap the "
                "module in one whose forward picks it out"
            )
        return self._by_point(outputs, inputs.count(x))

    @functools.cached_property
    def trial(self) -> TrialPass:
        """On a few points; or on all, if it takes no fewer."""
        # The user's code may raise anything on inputs that it dislikes.
        with contextlib.suppress(Exception):
            if self.points > TRIAL_POINTS:
                # An axis of the outputs may follow the points too, as when two arrays of inputs are
                # the sides of a grid. Only all the points then show the layout.
                trial = self._trial_on(inputs.sample(self.x, TRIAL_POINTS))
                fewer = self._trial_on(inputs.sample(self.x, TRIAL_POINTS - 1), trial.graph.state)
                if fewer.graph.outputs.shape[1] == trial.graph.outputs.shape[1]:
                    return trial
        return self._trial_on(self.x)

    def _trial_on(self, x: PyTree, state: State | None = None) -> TrialPass:
        state = state or self.state(self.trained, self.fixed)
        x = self.as_tensors(x)
        with self._repeatable(x) as have_drawn, _Census(inputs.count(x)) as census:
            graph = self._graph(state, x)
            draws = have_drawn()
        rounding = max(torch.finfo(dtype).eps for dtype in {graph.outputs.dtype, *census.dtypes})
        activations = max(1, census.activations // inputs.count(x))
        return TrialPass(graph, x, activations, rounding, draws, self.copy.written_to(state))

    def _repeatable(self, x: PyTree) -> AbstractContextManager[Callable[[], bool]]:
        """For a pass that starts from the module's own buffers, and has the batch's own mask."""
        self.copy.forget_buffers()
        seed = self.variables.seed + (0 if self.batch_size is None else _checksum(x))
        return libraries.seeded(seed, self.copy.anatomy.module)

    def repeats_itself(self) -> bool:
        """Whether a second pass gives the outputs of the trial."""
        trial = self.trial
        with self._repeatable(trial.x):
            again = self._graph(trial.graph.state, trial.x)
        first, second = ([graph.outputs.detach()] for graph in (trial.graph, again))
        return bool(network.are_close(first, second, network.share_allowed(self.rounding)))

    @property
    def draws(self) -> bool:
        return self.trial.draws

    @property
    def is_training(self) -> bool:
        layers = self.copy.anatomy.module.modules()
        return self.draws or (bool(self.variables.written_at) and any(a.training for a in layers))

    @functools.cached_property
    def layer_trial(self) -> factors.LayerTrial:
        """What the layers' rules make of the trial, beside a pass on another number of points."""
        graph, twins = self.trial.graph, []
        others = np.arange(3 if len(graph.outputs) == 2 else 2) % self.points
        with contextlib.suppress(Exception):  # As above.
            twins.append(self.graph(graph.state, self.as_tensors(inputs.take(self.x, others))))
        return factors.LayerTrial.of(graph, twins, self.rounding)

    def takes(self, points: int) -> bool:
        try:
            self.graph(self.trial.graph.state, self.as_tensors(inputs.sample(self.x, points)))
        except Exception:  # As above.
            return False
        return True

    @functools.cached_property
    def layout(self) -> Layout:
        result = self.trial.graph.result
        return self._layout_of(result.shape, result.is_complex())

    @property
    def output_shape(self) -> tuple[int, ...]:
        return tuple(self.trial.graph.result.shape[1:])

    @property
    def rounding(self) -> float:
        return self.trial.rounding

    @property
    def _activations_per_point(self) -> int:
        return self.trial.activations_per_point

    @functools.cached_property
    def is_pointwise(self) -> bool:
        """One block is tried in full, here and at jolted parameters. Of others, the outputs are."""
        if self.batch_size is not None or (self.draws and self.points > 1):
            return False
        if self.points == 1 or not (self.takes(1) and self.takes(2)):
            return self.points == 1
        rng, trained = np.random.default_rng(0), self.as_tensors(self.trained)
        noise = (rng.standard_normal(leaf.shape, np.float32) for leaf in trained)
        first, *others = network.blocks_to_try(self.points, self._most_points)
        with differentiating(self.copy.device):
            jolted = network.jolted(trained, map(self.as_tensors, noise))
            return all(self._agrees(at, first, rng, True) for at in (trained, jolted)) and all(
                self._agrees(jolted, block, rng, False) for block in others
            )

    def _agrees(
        self, trained: Leaves, block: np.ndarray, rng: np.random.Generator, of_gradients: bool
    ) -> bool:
        """Whether the outputs and a random Jᵀ u on a block of points are those of its pieces."""
        u = self.as_tensors(rng.uniform(-1, 2, (len(block), self.layout.outputs)))

        def in_pieces(pieces: Sequence[np.ndarray], at: Leaves) -> tuple[Tensor, Leaves]:
            state, outputs, total = self.state(at, self.fixed), torch.empty_like(u), list[Tensor]()
            for piece in filter(len, pieces):
                graph = self.graph(state, self.as_tensors(inputs.take(self.x, block[piece])))
                outputs[piece] = graph.outputs.detach()
                if of_gradients:
                    gradient = graph.gradient(u[piece])
                    total = list(map(operator.add, total, gradient)) if total else gradient
            return outputs, total

        order = rng.permutation(len(block))
        together = functools.partial(in_pieces, [np.arange(len(block))])
        apart = functools.partial(in_pieces, [order[:1], *np.array_split(order[1:], PIECES)])
        loose = ROOTS_OF_ROUNDING_ALLOWED * math.sqrt(self.rounding)
        shares = (
            network.share_allowed(self.rounding),
            min(loose, network.LARGEST_SHARE_ALLOWED),
        )
        return bool(network.agree(together, apart, trained, shares))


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


def _checksum(x: PyTree) -> int:
    """A number that differs between batches."""
    return sum(zlib.crc32(tensors.to_numpy(leaf).tobytes()) for leaf in jax.tree.leaves(x))
