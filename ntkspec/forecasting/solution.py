"""`Solution`: the products with a problem's kernel, from which any rule's forecast follows."""

import dataclasses
import functools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ntkspec.boundary import arguments
from ntkspec.boundary.feedback import progress_bar, rescaling
from ntkspec.boundary.layout import Layout
from ntkspec.forecasting.features import Features
from ntkspec.forecasting.format_3 import Density, ModelledMinibatches
from ntkspec.forecasting.krylov import Krylov
from ntkspec.forecasting.minibatches import Minibatches
from ntkspec.forecasting.nonlinearity import RealNetwork
from ntkspec.theory.dynamics import Dynamics

SUMMED = "a forecast of minibatches is for reduction='mean': multiply the rate by the batch size"


@dataclass(frozen=True, eq=False)
class Solution:
    """What the forecasts of one problem share, whatever their rule.

    Attributes:
        name: The network's or the kernel's.
        layouts: Those of the training points.
        krylov: The products.
        rtol: The solver's error that is wanted, as a share of each loss.
        is_kernel: Whether there is no network behind it.
        weights_sum: What the user's weights were divided by.
        real: That network, unless a file has lost it.
        features: What minibatches are run on, if they have been measured.
        density: What a file of format 3 has in their place.
        is_summed: Whether the loss is a sum over the points, and not their mean.
    """

    name: str
    layouts: list[Layout]
    krylov: Krylov
    rtol: float
    is_kernel: bool
    weights_sum: float
    real: RealNetwork | None = None
    features: Features | None = None
    density: Density | None = None
    is_summed: bool = False

    @functools.cached_property
    def _with_features(self) -> "Solution":
        if self.real is None:
            raise ValueError(
                "this forecast has no network to measure the noise of batches on: pass a "
                "batch_size to ns.forecast itself"
            )
        largest, decays = self.krylov.largest, bool(self.krylov.weight_decay)
        with progress_bar(None, "forecast", " products", None) as bar:
            features = Features.of(self.real.problem, largest, decays, bar)
        return dataclasses.replace(self, features=features)

    def for_minibatches(self) -> "Solution":
        """The same with what `minibatches` needs."""
        if self.is_summed:
            raise ValueError(SUMMED)
        return self._with_features if self.features is None and self.density is None else self

    def minibatches(
        self, batch_size: int, progress: bool | None = None
    ) -> Minibatches | ModelledMinibatches:
        """What gives the limit, the curves and the outputs at that batch size."""
        if self.features is not None:
            return Minibatches(self.features, batch_size, self.krylov.weight_decay, progress)
        assert self.density is not None
        points = np.array([layout.points for layout in self.layouts])
        return ModelledMinibatches(self.density, points, batch_size, self.krylov.weight_decay)

    def limit(self, dynamics: Dynamics, batch_size: int | None) -> float:
        """The largest stable rate."""
        limit = dynamics.limit(self.krylov.log_top)
        return limit if batch_size is None else self.minibatches(batch_size).limit(dynamics, limit)

    def require_stable(self, dynamics: Dynamics, batch_size: int | None) -> None:
        """Refuses a rate that is not below it."""
        note = rescaling(self.weights_sum)
        if batch_size is not None and dynamics.learning_rate >= (
            limit := self.limit(dynamics, batch_size)
        ):
            raise ValueError(
                f"learning_rate={dynamics.learning_rate:g} diverges: in batches of {batch_size:,}, "
                f"this kernel needs less than {limit:.4g}.{note}"
            )
        dynamics.require_stable(self.krylov.log_top, "this kernel", note)


def batches_of(batch_size: object, layouts: Sequence[Layout]) -> int | None:
    """From a `batch_size` argument; None if it takes all the points."""
    if batch_size is None:
        return None
    size = arguments.integer("batch_size", batch_size, 1)
    return None if layouts and size >= max(layout.points for layout in layouts) else size
