"""`Curvature`: the learning rates that a loss's top eigenvalue and trace allow."""

import math
from dataclasses import dataclass

import numpy as np

from ntkspec.boundary import arguments
from ntkspec.boundary.tables import Table, Tabular
from ntkspec.theory.dynamics import Dynamics, log_of
from ntkspec.theory.momentum import dynamics_of

ADVISED_SHARE = 0.25  # of the largest rate
# An epoch's short last batch lowers the limit, and the advice stays below this share of that.
SHARE_WITH_LAST_BATCH = 0.5
SHOWN_BATCHES = (1, 4, 16, 64, 256, 1024)
SHOWN_MOMENTUM = 0.9


@dataclass(frozen=True, eq=False, repr=False)
class Curvature(Tabular):
    """The size of a loss's Gauss–Newton matrix, from `curvature`, and the rates that follow.

    Attributes:
        name: The network's.
        top: The largest eigenvalue.
        trace: The sum of all the eigenvalues.
        top_error: An estimate of how far `top` is from that of all the points.
        trace_error: The standard error of `trace`.
        products: How many products with the kernel `top` took.
        n: How many points were measured.
        batch_size: That of the loader, or the one that was given. Rates are for it by default.
    """

    name: str
    top: float
    trace: float
    top_error: float
    trace_error: float
    products: int
    n: int
    points: np.ndarray  # of each term
    traces: np.ndarray  # of each term
    # How much each term's batches shake the parameters. Under a squared loss a point's noise is
    # shared among its outputs, so this is the trace over their number.
    noise: np.ndarray
    summed_over: int | None  # the points in a batch, if the loss is their sum
    dynamics: Dynamics | None  # that of the optimiser by which the matrix is preconditioned
    batch_size: int | None = None

    @property
    def critical_batch_size(self) -> float:
        """The batch size at which noise halves the largest rate, without momentum.

        Below it the rate grows in proportion to the batch, so that an epoch learns as much with
        any. Far above it, a larger batch allows no larger rate. It is `trace / top`, and under the
        squared loss that over the number of outputs.
        """
        return float(self.noise.sum() / self.top) if self.top else math.nan

    def max_learning_rate(
        self,
        batch_size: int | None = None,
        momentum: float | None = None,
        *,
        nesterov: bool = False,
    ) -> float:
        """About the rate from which training diverges or collapses.

        It is 1 / (top / 2(1 + β) + trace / 2b(1 − β)) for momentum β and batches of b, where the
        second part fades as a batch nears all the points. Under the squared loss, that part is
        divided by the number of outputs.

        Args:
            batch_size: The points of each term in a step. By default that of the call, or all.
            momentum: That of `optax.sgd`, or Adam's `b1`. By default that of the optimiser, or 0.
            nesterov: Whether it is Nesterov's.

        Returns:
            A rate for SGD, or for the optimiser if one was given, under the loss that was given.
        """
        sizes = self._sizes(batch_size)
        return self._limit(sizes, self._variances(sizes), momentum, nesterov)

    def _sizes(self, batch_size: int | None) -> np.ndarray:
        if batch_size is None:
            return np.minimum(self.batch_size or self.points, self.points)
        return np.minimum(arguments.integer("batch_size", batch_size, 1), self.points)

    def _variances(self, sizes: np.ndarray) -> np.ndarray:
        """That of each term's mean over a batch, against that of one point."""
        return (self.points - sizes) / (sizes * np.maximum(self.points - 1, 1))

    def _limit(
        self, sizes: np.ndarray, variances: np.ndarray, momentum: float | None, nesterov: bool
    ) -> float:
        if momentum is None and self.dynamics is not None:
            momentum, nesterov = self.dynamics.momentum, nesterov or self.dynamics.nesterov
        is_averaged = self.dynamics is not None and self.dynamics.is_averaged
        rule = dynamics_of(1.0, momentum, nesterov, is_averaged=is_averaged)
        shaking = float(variances @ self.noise)
        steady = 1 / rule.limit(log_of(self.top))
        total = steady + shaking * math.exp(rule.log_rate) / (2 * (1 - rule.momentum))
        if self.summed_over:
            total *= float(sizes[0] / self.summed_over)
        return 1 / total if total else math.inf

    def learning_rate(
        self,
        batch_size: int | None = None,
        momentum: float | None = None,
        *,
        nesterov: bool = False,
    ) -> float:
        """The rate to use, which leaves the curvature room to grow.

        Returns:
            A quarter of `max_learning_rate` for the same arguments; or less, if an epoch's last
            batch is so short that its noise calls for that.
        """
        sizes = self._sizes(batch_size)
        whole, last = np.divmod(self.points, sizes)
        in_an_epoch = whole * self._variances(sizes) + (last > 0) * self._variances(
            np.maximum(last, 1)
        )
        with_last = self._limit(sizes, in_an_epoch / (whole + (last > 0)), momentum, nesterov)
        largest = self.max_learning_rate(batch_size, momentum, nesterov=nesterov)
        return min(ADVISED_SHARE * largest, SHARE_WITH_LAST_BATCH * with_last)

    def table(self) -> Table:
        rules: dict[str, float | None] = {"": None}
        if self.dynamics is None:
            rules[f", momentum {SHOWN_MOMENTUM}"] = SHOWN_MOMENTUM
        rates = {"advised": self.learning_rate, "largest": self.max_learning_rate}
        most = int(self.points.max())
        sizes = {size for size in SHOWN_BATCHES if size < most} | {
            min(self.batch_size or most, most)
        }
        rows = [
            (
                size,
                *(rate(size, momentum) for momentum in rules.values() for rate in rates.values()),
            )
            for size in sorted(sizes)
        ]
        columns = ["batch", *(kind + rule for rule in rules for kind in rates)]
        note = (
            f"Top eigenvalue {self.top:.4g} ± {self.top_error:.2g}, trace {self.trace:.4g} ± "
            f"{self.trace_error:.2g}, critical batch size {self.critical_batch_size:.3g}."
        )
        optimizer = "SGD" if self.dynamics is None else "the optimiser at its present state"
        return Table(f"Learning rates of {self.name}, under {optimizer}", columns, rows, note)
