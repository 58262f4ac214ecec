"""`Curvature`: the learning rates that a loss's top eigenvalue and trace allow."""

import math
from dataclasses import dataclass

import numpy as np

from ntkspec.boundary import arguments
from ntkspec.boundary.tables import Table, Tabular
from ntkspec.theory.dynamics import log_of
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
    # How much each term's batches shake the parameters. Under the squared loss a point's noise is
    # shared among its outputs, so this is the trace over their number.
    noise: np.ndarray
    adam_momentum: float | None = None  # b1, if the matrix is preconditioned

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
            batch_size: The points of each term in a step; all by default.
            momentum: That of `optax.sgd`. With `adam_state` it is Adam's `b1`, and its default.
            nesterov: Whether it is Nesterov's.

        Returns:
            A rate for `optax.sgd`, or with `adam_state` for Adam.
        """
        return self._limit(self._variances(self._sizes(batch_size)), momentum, nesterov)

    def _sizes(self, batch_size: int | None) -> np.ndarray:
        if batch_size is None:
            return self.points
        return np.minimum(arguments.integer("batch_size", batch_size, 1), self.points)

    def _variances(self, sizes: np.ndarray) -> np.ndarray:
        """That of each term's mean over a batch, against that of one point."""
        return (self.points - sizes) / (sizes * np.maximum(self.points - 1, 1))

    def _limit(self, variances: np.ndarray, momentum: float | None, nesterov: bool) -> float:
        momentum = self.adam_momentum if momentum is None else momentum
        rule = dynamics_of(1.0, momentum, nesterov, is_averaged=self.adam_momentum is not None)
        shaking = float(variances @ self.noise)
        steady = 1 / rule.limit(log_of(self.top))
        total = steady + shaking * math.exp(rule.log_rate) / (2 * (1 - rule.momentum))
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
        with_last = self._limit(in_an_epoch / (whole + (last > 0)), momentum, nesterov)
        largest = self.max_learning_rate(batch_size, momentum, nesterov=nesterov)
        return min(ADVISED_SHARE * largest, SHARE_WITH_LAST_BATCH * with_last)

    def table(self) -> Table:
        rules: dict[str, float | None] = {"": None}
        if self.adam_momentum is None:
            rules[f", momentum {SHOWN_MOMENTUM}"] = SHOWN_MOMENTUM
        rates = {"advised": self.learning_rate, "largest": self.max_learning_rate}
        most = int(self.points.max())
        rows = [
            (
                size,
                *(rate(size, momentum) for momentum in rules.values() for rate in rates.values()),
            )
            for size in (*(size for size in SHOWN_BATCHES if size < most), most)
        ]
        columns = ["batch", *(kind + rule for rule in rules for kind in rates)]
        note = (
            f"Top eigenvalue {self.top:.4g} ± {self.top_error:.2g}, trace {self.trace:.4g} ± "
            f"{self.trace_error:.2g}, critical batch size {self.critical_batch_size:.3g}."
        )
        optimizer = "SGD" if self.adam_momentum is None else "Adam at its present state"
        return Table(f"Learning rates of {self.name}, under {optimizer}", columns, rows, note)
