"""Steps to converge by degree and seed, and the power law through them."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy import stats

from ntkspec.boundary import arguments
from ntkspec.boundary.feedback import TrainingWarning, listed, warn
from ntkspec.boundary.tables import Table, Tabular


class Exponent(NamedTuple):
    """A fitted exponent, its confidence interval, and the degrees that it was fitted over."""

    value: float
    low: float
    high: float
    degrees: np.ndarray


@dataclass(frozen=True, eq=False, repr=False)
class Sweep(Tabular):
    """The steps that a network took to converge.

    Attributes:
        name: The network's name.
        degrees: One per row.
        seeds: One per column.
        steps: Of shape (degrees, seeds); NaN for a run that did not converge.
        status: "converged", "step_cap", "diverged" or "interrupted", of the same shape.
    """

    name: str
    degrees: np.ndarray
    seeds: np.ndarray
    steps: np.ndarray
    status: np.ndarray

    def exponent(self, confidence: float = 0.95) -> Exponent:
        """The slope of log steps against log degree, with Student's interval over the seeds.

        A degree counts only if all its runs converged, since the others would flatter it; a
        warning names those left out. With one seed the interval is NaN.

        Returns:
            A named tuple: the exponent's `value`, its interval's `low` and `high`, and the
            `degrees` that it was fitted over.
        """
        confidence = arguments.number("confidence", confidence, below=1)
        whole = ~np.isnan(self.steps).any(axis=1)
        used = whole & (self.degrees > 0) & (self.steps > 0).all(axis=1)
        if used.sum() < 2:
            raise ValueError(
                "an exponent needs two positive degrees at which every run converged, and there "
                f"are {used.sum()}: raise steps, or lower the degrees"
            )
        if not whole.all():
            warn(
                f"the fit leaves out {listed(self.degrees[~whole])}, where runs did not converge",
                TrainingWarning,
            )
        slopes = np.polyfit(np.log(self.degrees[used]), np.log(self.steps[used]), 1)[0]
        count, mean = len(slopes), float(slopes.mean())
        reach = (
            stats.t.ppf((1 + confidence) / 2, count - 1) * stats.sem(slopes)
            if count > 1
            else np.nan
        )
        return Exponent(mean, mean - float(reach), mean + float(reach), self.degrees[used])

    def table(self) -> Table:
        rows = [
            (k, None if np.isnan(steps).any() else round(np.median(steps)), *counts)
            for k, steps, *counts in zip(
                self.degrees,
                self.steps,
                *((self.status == s).sum(axis=1) for s in ("converged", "step_cap", "diverged")),
                strict=True,
            )
        ]
        columns = ("degree", "median steps", "converged", "at step cap", "diverged")
        return Table(f"Steps to converge for {self.name}", columns, rows)
