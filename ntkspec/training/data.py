"""Points with their targets, and a network's loss on all of them."""

import functools
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from ntkspec.backend import programs
from ntkspec.backend.arrays import Leaves, PyTree
from ntkspec.backend.precision import working_in
from ntkspec.boundary import arguments
from ntkspec.networks import inputs
from ntkspec.networks.network import Network
from ntkspec.networks.tangent import Tangent
from ntkspec.training.plan import Plan


@dataclass(frozen=True)
class Data:
    """Checked arrays on the host, each with a row per point.

    Attributes:
        x: The inputs.
        y: The targets, (points, outputs).
        weights: As the loss applies them.
        probes: Functions times the weights that sum to 1, (points, outputs, probes).
        threshold: The loss at which a run has converged.
    """

    x: PyTree
    y: np.ndarray
    weights: np.ndarray
    probes: np.ndarray
    threshold: float

    @classmethod
    def of(
        cls,
        network: Network,
        plan: Plan,
        x: PyTree,
        y: object,
        weights: ArrayLike | None = None,
        probes: ArrayLike | None = None,
        name: str = "y",
    ) -> "Data":
        """Checks the user's arrays against inputs that the network has read."""
        n, shape = inputs.count(x), network.output_shape
        targets, shares = plan.targets(name, y, n, shape), arguments.sample_weights(weights, n)
        rows = (
            np.zeros((0, n, *shape)) if probes is None else arguments.real_array("probes", probes)
        )
        if rows.shape[1:] != (n, *shape):
            wanted = ", ".join(map(str, (n, *shape)))
            raise ValueError(f"probes has shape {rows.shape}: it needs (probes, {wanted})")
        by_point = np.moveaxis(rows.reshape(len(rows), n, network.outputs), 0, -1)
        return cls(
            x=x,
            y=targets,
            weights=plan.scaled(shares),
            probes=by_point * shares[:, None, None],
            threshold=plan.threshold(targets, plan.scaled(shares)),
        )

    @property
    def target_size(self) -> float:
        """The targets' root mean square."""
        return float(np.sqrt(np.average((self.y**2).mean(axis=1), weights=self.weights)))


class WholeLoss:
    """The loss on all of some data, in bounded memory.

    Attributes:
        offset: The initial outputs if the plan subtracts them, and otherwise zeros.
    """

    def __init__(self, network: Network, plan: Plan, data: Data) -> None:
        self.network, self.data, self.tangent = network, data, Tangent(network, data.x)
        self.offset = self.tangent.outputs(network.trained) if plan.center else 0 * data.y
        self._total = programs.reusable(functools.partial(plan.total, shape=network.output_shape))

    def __call__(self, trained: Leaves) -> float:
        outputs = self.tangent.outputs(trained) - self.offset
        with working_in(self.network.dtype):
            return float(self._total(outputs, self.data.y, self.data.weights))
