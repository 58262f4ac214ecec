"""`Solution`: the products with a problem's kernel, from which any rule's forecast follows."""

import dataclasses
import functools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ntkspec.boundary import arguments
from ntkspec.boundary.feedback import progress_bar, rescaling
from ntkspec.boundary.layout import Layout
from ntkspec.forecasting.density import Density, Surveyor
from ntkspec.forecasting.krylov import Krylov
from ntkspec.forecasting.noise import Noise
from ntkspec.forecasting.nonlinearity import RealNetwork
from ntkspec.theory.dynamics import Dynamics, spread_steps
from ntkspec.theory.schedules import require_followable

# The loss of the mean residual, which feeds the noise, is interpolated between this many steps.
MEAN_STEPS = 2000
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
        density: What minibatches need, if it has been measured.
        is_summed: Whether the loss is a sum over the points, and not their mean.
    """

    name: str
    layouts: list[Layout]
    krylov: Krylov
    rtol: float
    is_kernel: bool
    weights_sum: float
    real: RealNetwork | None = None
    density: Density | None = None
    is_summed: bool = False

    @functools.cached_property
    def _with_density(self) -> "Solution":
        if self.real is None:
            raise ValueError(
                "this forecast has no network to measure the noise of batches on: pass a "
                "batch_size to ns.forecast itself"
            )
        given = self.real.gram, self.real.root**2, self.krylov.held_out.weights, self.krylov.largest
        with progress_bar(None, "forecast", " products", None) as bar:
            return dataclasses.replace(
                self,
                density=Surveyor(*given, bar).density(
                    self.layouts, self.krylov.norm * self.real.bases[0].first
                ),
            )

    def for_minibatches(self) -> "Solution":
        """The same with its `density`."""
        if self.is_summed:
            raise ValueError(SUMMED)
        return self._with_density if self.density is None else self

    def _noise(self, batch_size: int) -> Noise:
        assert self.density is not None
        return Noise.of(self.density, self.layouts, batch_size, self.krylov.weight_decay)

    def limit(self, dynamics: Dynamics, batch_size: int | None) -> float:
        """The largest stable rate."""
        limit = dynamics.limit(self.krylov.log_top)
        return limit if batch_size is None else self._noise(batch_size).limit(dynamics, limit)

    def of_the_mean(self, dynamics: Dynamics, batch_size: int | None) -> Dynamics:
        """The rule that the expected outputs follow."""
        if batch_size is None:
            return dynamics
        return self._noise(batch_size).of_the_mean(dynamics, dynamics.limit(self.krylov.log_top))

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

    def added(self, dynamics: Dynamics, last_step: int, batch_size: int) -> np.ndarray:
        """What noise adds at every step to the training loss, the held-out one and each term's."""
        require_followable(last_step, "the noise of minibatches")
        known = np.union1d(spread_steps(last_step + 1, MEAN_STEPS), 0)
        means = self.krylov.term_losses(self.of_the_mean(dynamics, batch_size), known)
        at_all = np.array([np.interp(np.arange(last_step + 1), known, own) for own in means])
        held_out, *terms = self._noise(batch_size).losses(dynamics, at_all)
        return np.array([sum(terms), held_out, *terms])


def batches_of(batch_size: object, layouts: Sequence[Layout]) -> int | None:
    """From a `batch_size` argument; None if it takes all the points."""
    if batch_size is None:
        return None
    size = arguments.integer("batch_size", batch_size, 1)
    return None if layouts and size >= max(layout.points for layout in layouts) else size
