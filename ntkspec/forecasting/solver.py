"""Products with a problem's kernel, until the curves of a rule have converged."""

import dataclasses
import math

import numpy as np
from scipy import linalg
from tqdm import tqdm

from ntkspec.boundary.layout import row_ranges
from ntkspec.forecasting import search
from ntkspec.forecasting.krylov import ROUNDINGS, HeldOut, Krylov, Shrinkage, reduced
from ntkspec.forecasting.problem import LeastSquares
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
        self.gram.require_finite(product, held_out)
        self.bar.update()
        return product


class _Source:
    """Lanczos' method from one vector over the rows, with its products' held-out rows."""

    def __init__(self, problem: LeastSquares, values: np.ndarray, bar: tqdm) -> None:
        self.start, self.kept = (
            np.sqrt(problem.weights) * values,
            Rows(len(problem.held_out.targets)),
        )
        self.norm = float(linalg.norm(self.start))
        self.lanczos = Lanczos(
            Weighted(_Watched(problem.gram, bar, self.kept), problem.weights),
            self.start / self.norm if self.norm else np.eye(1, self.start.size)[0],
        )

    def extend(self, products: int) -> None:
        """Goes on to that many, or to one from a vector of zeros."""
        wanted = products if self.norm else 1
        while self.lanczos.products < wanted and not self.lanczos.is_exhausted:
            self.lanczos.step()

    def images(self) -> np.ndarray:
        """The rows of H V, which need no further product."""
        basis = self.lanczos.basis
        return self.lanczos.tridiagonal.extended()[: basis.count].T @ basis.matrix()


class Solver:
    """Lanczos' method on H = √w K √w.

    Attributes:
        largest: H's largest eigenvalue, from a random start, since the target may miss its vector.
    """

    def __init__(self, problem: LeastSquares, weight_decay: float, seed: int, bar: tqdm) -> None:
        self.problem, self.weight_decay, self.bar = problem, weight_decay, bar
        self._entry_error = problem.gram.entry_error(problem.point_weights)
        operator = Weighted(_Watched(problem.gram, bar), problem.weights)
        lowest, largest, *_ = extreme_eigenvalues(operator, seed)
        self.largest = max(largest, 0.0)
        self._require_positive(lowest)
        self._sources = [_Source(problem, problem.residual, bar)]
        if weight_decay:
            initial, self._shrinking_held_out = problem.along_parameters()
            self._sources.append(_Source(problem, initial, bar))

    def _require_positive(self, lowest: float) -> None:
        noise = max(ROUNDINGS * self.problem.gram.rounding * self.largest, 2 * self._entry_error)
        if defect := self.problem.gram.negativity(lowest, self.largest, noise):
            raise ValueError(f"{defect}, so descent diverges")

    def limit(self, dynamics: Dynamics) -> float:
        """The rate from which this rule diverges on the full batch."""
        return dynamics.limit(log_of(self.largest + self.weight_decay))

    def solve(self, dynamics: Dynamics, last_step: int, rtol: float) -> tuple[Krylov, list[Rows]]:
        """What the curves need, up to `last_step`; and the directions."""
        wanted, bases = FIRST_CHECK, [source.lanczos.basis for source in self._sources]
        steady, steady_steps = dynamics.steady(last_step)
        while True:
            for source in self._sources:
                source.extend(wanted)
                values, _ = source.lanczos.tridiagonal.eigenpairs()
                self._require_positive(values[0])
                self.largest = max(self.largest, float(values[-1]))
            # One training loss at a constant rate is cheap to check, so the rest waits for it.
            krylov, is_last = self._of_training_loss(), wanted == MOST_PRODUCTS
            if dynamics.learning_rate >= self.limit(dynamics):
                return self._of_all_losses(), bases  # The forecast refuses such a rate.
            step = (
                None
                if self.weight_decay
                else search.first_unmet(krylov, steady, steady_steps, rtol)
            )
            if step is None or is_last:
                krylov = self._of_all_losses()
                step = search.first_unmet(krylov, dynamics, last_step, rtol)
            if step is None or is_last:
                return krylov, bases
            self.bar.set_postfix_str(f"good before step {step:,}")
            wanted = min(math.ceil(CHECK_GROWTH * wanted) + 1, MOST_PRODUCTS)

    def _of_training_loss(self) -> Krylov:
        """Without weight decay."""
        targets = self._sources[0]
        return Krylov(
            tridiagonal=targets.lanczos.tridiagonal,
            norm=targets.norm,
            largest=self.largest,
            rounding=self.problem.gram.rounding,
            entry_error=self._entry_error,
            held_out=HeldOut.none(),
            held_out_products=np.zeros((targets.lanczos.products, 0)),
        )

    def _of_all_losses(self) -> Krylov:
        wanted, layouts = self._sources[0].start, self.problem.layouts
        held_out, terms, shrinkage = [source.kept.matrix() for source in self._sources], [], None
        if self.weight_decay or len(layouts) > 1:
            images = np.vstack([source.images() for source in self._sources])
            if self.weight_decay:
                initial = self._sources[1]
                scale = (self.largest or 1) / (initial.norm or 1)
                images = np.vstack([images, -scale * initial.start])
                held_out.append(-scale * self._shrinking_held_out)
                shrinkage = Shrinkage(
                    self.weight_decay,
                    initial.lanczos.tridiagonal,
                    initial.norm,
                    scale,
                    reduced(images, wanted),
                )
            if len(layouts) > 1:
                terms = [reduced(images[:, rows], wanted[rows]) for rows in row_ranges(layouts)]
        return dataclasses.replace(
            self._of_training_loss(),
            held_out=self.problem.held_out,
            held_out_products=np.vstack(held_out),
            terms=terms,
            shrinkage=shrinkage,
        )
