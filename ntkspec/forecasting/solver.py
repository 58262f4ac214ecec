"""Products with a problem's kernel, until the curves of a rule have converged."""

import dataclasses
import math

import numpy as np
from scipy import linalg
from tqdm import tqdm

from ntkspec.boundary.layout import row_ranges
from ntkspec.forecasting import search
from ntkspec.forecasting.krylov import ROUNDINGS, HeldOut, Krylov, reduced
from ntkspec.forecasting.problem import Problem
from ntkspec.kernels.gram import Gram
from ntkspec.linalg.lanczos import Lanczos, Rows, extreme_eigenvalues
from ntkspec.linalg.operator import Operator, Weighted
from ntkspec.theory.dynamics import Dynamics, log_of

MOST_PRODUCTS = 2000
# The error is looked at after this many products, and again each time that they have grown so.
FIRST_CHECK = 8
CHECK_GROWTH = 1.1


class _Watched(Operator):
    """A kernel whose products are counted and checked. `kept` gets their held-out rows."""

    def __init__(self, gram: Gram, bar: tqdm, kept: Rows | None = None) -> None:
        self.gram, self.bar, self.kept = gram, bar, kept
        self.size, self.rounding = gram.size, gram.rounding

    def matmat(self, block: np.ndarray) -> np.ndarray:
        if self.kept is None:
            product, held_out = self.gram.matmat(block), block[:0]
        else:
            product, held_out = self.gram.matmat_with_held_out(block)
            self.kept.append(held_out.ravel())
        if not (np.isfinite(product).all() and np.isfinite(held_out).all()):
            raise ValueError(f"the gradient of {self.gram.name} is not finite at some point")
        self.bar.update()
        return product


class Solver:
    """Lanczos' method on H = √w K √w.

    Attributes:
        largest: H's largest eigenvalue, from a random start, since the target may miss its vector.
    """

    def __init__(self, problem: Problem, seed: int, bar: tqdm) -> None:
        self.problem, self.bar = problem, bar
        self._entry_error = problem.gram.entry_error(problem.point_weights)
        operator = Weighted(_Watched(problem.gram, bar), problem.weights)
        lowest, largest = extreme_eigenvalues(operator, seed)
        self.largest = max(largest, 0.0)
        self._require_positive(lowest)

    def _require_positive(self, lowest: float) -> None:
        noise = max(ROUNDINGS * self.problem.gram.rounding * self.largest, 2 * self._entry_error)
        if defect := self.problem.gram.negativity(lowest, self.largest, noise):
            raise ValueError(f"{defect}, so descent diverges")

    def solve(self, dynamics: Dynamics, last_step: int, rtol: float) -> tuple[Krylov, Rows]:
        """What the curves need, up to `last_step`; and the directions."""
        problem, wanted = self.problem, FIRST_CHECK
        start = np.sqrt(problem.weights) * problem.residual
        kept = Rows(len(problem.held_out.targets))
        norm = float(linalg.norm(start))
        lanczos = Lanczos(
            Weighted(_Watched(problem.gram, self.bar, kept), problem.weights),
            start / norm if norm else np.eye(1, start.size)[0],
        )
        while True:
            while lanczos.products < wanted and not lanczos.is_exhausted:
                lanczos.step()
            values, _ = lanczos.tridiagonal.eigenpairs()
            self._require_positive(values[0])
            self.largest = max(self.largest, float(values[-1]))
            is_last = lanczos.products == MOST_PRODUCTS
            # The training loss alone is cheap to check, so the other losses wait for it.
            krylov = Krylov(
                tridiagonal=lanczos.tridiagonal,
                norm=norm,
                largest=self.largest,
                rounding=problem.gram.rounding,
                entry_error=self._entry_error,
                held_out=HeldOut.none(),
                held_out_products=np.zeros((lanczos.products, 0)),
            )
            if dynamics.learning_rate >= dynamics.limit(log_of(self.largest)):
                return krylov, lanczos.basis  # The forecast refuses such a rate.
            step = search.first_unmet(krylov, dynamics, last_step, rtol)
            if (step is None or is_last) and (problem.held_out.layouts or len(problem.layouts) > 1):
                krylov = dataclasses.replace(
                    krylov,
                    held_out=problem.held_out,
                    held_out_products=kept.matrix(),
                    terms=self._terms(lanczos, start),
                )
                step = search.first_unmet(krylov, dynamics, last_step, rtol)
            if step is None or is_last:
                return krylov, lanczos.basis
            self.bar.set_postfix_str(f"good before step {step:,}")
            wanted = min(math.ceil(CHECK_GROWTH * wanted) + 1, MOST_PRODUCTS)

    def _terms(self, lanczos: Lanczos, start: np.ndarray) -> list[np.ndarray]:
        """Each term's loss, reduced, from its rows of H V. That needs no further product."""
        if len(self.problem.layouts) == 1:
            return []
        images = lanczos.tridiagonal.extended()[: lanczos.basis.count].T @ lanczos.basis.matrix()
        return [reduced(images[:, rows], start[rows]) for rows in row_ranges(self.problem.layouts)]
