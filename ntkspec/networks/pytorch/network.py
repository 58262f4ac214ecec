"""`TorchNetwork`: a PyTorch module on some points."""

import functools
from collections.abc import Sequence
from typing import NoReturn, cast

import jax
import numpy as np
from jax.sharding import Mesh
from torch import Tensor

from ntkspec.backend.arrays import Leaves, PyTree
from ntkspec.backend.precision import is_traced
from ntkspec.boundary.layout import Layout
from ntkspec.networks import inputs
from ntkspec.networks.libraries.pytorch import TorchModule
from ntkspec.networks.network import Network
from ntkspec.networks.pytorch import dense, independence, tensors
from ntkspec.networks.pytorch.graph import Graph, State, random_like
from ntkspec.networks.pytorch.linearisation import TorchLinearisation
from ntkspec.networks.pytorch.trial import Trial
from ntkspec.networks.pytorch.working_copy import WorkingCopy

# A prime, so that an axis that it divides is that of the points.
TRIAL_POINTS = 7


class TorchNetwork(Network):
    """Its variables and inputs are NumPy's, and become tensors for each pass."""

    @classmethod
    def linearise(cls, networks: Sequence[Network], mesh: Mesh | None) -> TorchLinearisation:
        if mesh is not None:
            raise ValueError("devices are JAX's: a PyTorch module runs where its parameters are")
        return TorchLinearisation(cast(Sequence[TorchNetwork], networks))

    @property
    def _holder(self) -> TorchModule:
        return cast(TorchModule, self.model.holder)

    @property
    def copy(self) -> WorkingCopy:
        """The module that runs."""
        return self._holder.copy

    def in_jax(self) -> NoReturn:
        self._holder.require_jax()

    def state(self, trained: Leaves, fixed: Leaves) -> State:
        """Those values as tensors, where the module has its own."""
        pairs = zip(jax.tree.leaves(self.whole(trained, fixed)), self.copy.leaves, strict=True)
        state = [tensors.from_numpy(value, leaf.device) for value, leaf in pairs]
        for i in self.variables.trained_at:
            state[i].requires_grad_()
        return state

    def run(self, state: State, x: PyTree) -> Tensor:
        """The outputs, with the points first. A term may differentiate in its points."""

        def as_tensor(leaf: np.ndarray) -> Tensor:
            tensor = tensors.from_numpy(leaf, self.copy.device)
            return tensor.requires_grad_(self.model.term is not None and tensor.is_floating_point())

        given = jax.tree.map(as_tensor, inputs.cast(x, self.dtype))
        outputs = self.model.apply(jax.tree.unflatten(self.structure, state), given)
        if not isinstance(outputs, Tensor):
            raise TypeError(
                f"the output is a {type(outputs).__name__}, and must be one tensor: wrap the "
                "module in one whose forward picks it out"
            )
        return self._by_point(outputs, inputs.count(x))

    def graph(self, state: State, x: PyTree) -> Graph:
        """A pass over any of its points."""
        graph = Graph(self, state, x)
        if graph.outputs.shape[1] != self.layout.outputs:
            raise ValueError(
                f"the outputs have the shape {tuple(graph.result.shape)}, but on fewer points "
                f"{tuple(self.trial.graph.result.shape)}: each point needs the same number"
            )
        return graph

    @functools.cached_property
    def trial(self) -> Trial:
        """On a few points; or on all, if it takes no fewer."""
        if is_traced(*jax.tree.leaves(self.x)):
            self.in_jax()
        try:
            return Trial.of(self, inputs.sample(self.x, TRIAL_POINTS))
        except Exception:  # The user's code may raise anything on inputs that it dislikes.
            if self.points <= TRIAL_POINTS:
                raise
        return Trial.of(self, self.x)

    @functools.cached_property
    def dense_leaves(self) -> dense.Factored:
        """The factors that have passed their check in the trial."""
        graph = self.trial.graph
        return dense.factors(graph, random_like(graph.outputs)[:, None])

    def takes(self, points: int) -> bool:
        try:
            self.graph(self.trial.graph.state, inputs.sample(self.x, points))
        except Exception:  # As above.
            return False
        return True

    @functools.cached_property
    def layout(self) -> Layout:
        result = self.trial.graph.result
        return self._layout_of(result.shape, result.is_complex())

    @property
    def rounding(self) -> float:
        return self.trial.rounding

    @functools.cached_property
    def is_pointwise(self) -> bool:
        return self.points == 1 or independence.is_observed(self, self._most_points)

    @property
    def _activations_per_point(self) -> int:
        return self.trial.activations_per_point
