"""Measured and predicted decay, degree by degree."""

from dataclasses import dataclass

import numpy as np

from ntkspec.boundary import arguments
from ntkspec.boundary.tables import Table, Tabular
from ntkspec.domains import Domain
from ntkspec.theory.momentum import describe_rule


@dataclass(frozen=True, eq=False, repr=False)
class Decay(Tabular):
    """The share of each degree's target that is left, step by step. Every curve is 1 at step 0.

    Attributes:
        name: The network's name.
        domain: Where its inputs lie.
        degrees: The degrees, one per column of the curves.
        steps: The steps, one per row.
        measured: The real network's residual, projected on each target, with its sign.
        predicted: (1 − ηλ_k)^t, or its like under momentum.
        eigenvalues: The λ_k of the prediction.
        learning_rate: η.
        amplitude: Each target's root mean square.
        n: The number of points.
        kernel_drift: The relative change of the empirical kernel over the run.
        sampled: With `split=True`, the curves for the infinite-width kernel on the sample.
        linearized: With `split=True`, the curves for the finite network's kernel at its start.
        momentum: That of the run; 0 for plain descent.
        nesterov: Whether it is Nesterov's.
    """

    name: str
    domain: Domain
    degrees: np.ndarray
    steps: np.ndarray
    measured: np.ndarray
    predicted: np.ndarray
    eigenvalues: np.ndarray
    learning_rate: float
    amplitude: float
    n: int
    kernel_drift: float
    sampled: np.ndarray | None = None
    linearized: np.ndarray | None = None
    momentum: float = 0.0
    nesterov: bool = False

    @property
    def gaps(self) -> dict[str, np.ndarray]:
        """The largest distance between curves, per degree.

        "total" lies between `predicted` and `measured`. With `split=True` there are also its three
        causes: "sampling", "finite_width" and "nonlinearity". A network without an infinite-width
        kernel has "mixing", of the degrees by its empirical kernel, in place of the first two.
        """
        pairs = {"total": (self.predicted, self.measured)}
        if self.linearized is not None:
            if self.sampled is None:
                pairs["mixing"] = (self.predicted, self.linearized)
            else:
                pairs["sampling"] = (self.predicted, self.sampled)
                pairs["finite_width"] = (self.sampled, self.linearized)
            pairs["nonlinearity"] = (self.linearized, self.measured)
        return {name: np.abs(a - b).max(axis=0) for name, (a, b) in pairs.items()}

    def measured_steps(self, tolerance: float = 0.05) -> np.ndarray:
        """The first step at which each degree is within `tolerance`; NaN if there is none.

        Under momentum a residual may swing through zero, so it must also stay within.

        Returns:
            Floats, of shape (degrees,).
        """
        return self._first_below(self.measured, tolerance)

    def _first_below(self, curves: np.ndarray, tolerance: float) -> np.ndarray:
        below = np.abs(curves) <= arguments.number("tolerance", tolerance, below=1)
        if self.momentum:
            below = np.logical_and.accumulate(below[::-1])[::-1]
        return np.where(below.any(axis=0), self.steps[below.argmax(axis=0)], np.nan)

    def table(self) -> Table:
        counts = [
            [f"> {self.steps[-1]}" if np.isnan(t) else int(t) for t in self._first_below(c, 0.05)]
            for c in (self.predicted, self.measured)
        ]
        counts[0] = [
            "never" if v == 0 else t for v, t in zip(self.eigenvalues, counts[0], strict=True)
        ]
        gaps = self.gaps
        rounded = [[f"{value:.4f}" for value in gap] for gap in gaps.values()]
        rows = list(zip(self.degrees.tolist(), self.eigenvalues, *counts, *rounded, strict=True))
        names = [name.replace("total", "gap").replace("_", " ") for name in gaps]
        rule = describe_rule(self.learning_rate, self.momentum, self.nesterov)
        title = f"{self.name} on {self.domain}: steps to 5% at {rule}"
        return Table(title, ("degree", "eigenvalue", "predicted", "measured", *names), rows)
