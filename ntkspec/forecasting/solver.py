"""Products with a problem's kernel, until a rule's curves converge; and what follows from them."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import linalg
from tqdm import tqdm

from ntkspec.boundary import arguments
from ntkspec.boundary.feedback import progress_bar, rescaling
from ntkspec.boundary.layout import Layout, row_ranges
from ntkspec.forecasting.features import Features
from ntkspec.forecasting.format_3 import Density, ModelledMinibatches
from ntkspec.forecasting.krylov import ROUNDINGS, HeldOut, Krylov, Shrinkage, reduced
from ntkspec.forecasting.minibatches import Minibatches
from ntkspec.forecasting.problem import LeastSquares, RealNetwork
from ntkspec.kernels.gram import Gram
from ntkspec.linalg.lanczos import Lanczos, Rows, extreme_eigenvalues
from ntkspec.linalg.operator import Operator, Weighted
from ntkspec.theory.dynamics import Dynamics, log_of

MOST_PRODUCTS = 2000
# The error is looked at after this many products, and again each time that they have grown so.
FIRST_CHECK = 8
CHECK_GROWTH = 1.1

SUMMED = "a forecast of minibatches is for reduction='mean': multiply the rate by the batch size"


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
            step = None if self.weight_decay else krylov.first_unmet(steady, steady_steps, rtol)
            if step is None or is_last:
                krylov = self._of_all_losses()
                step = krylov.first_unmet(dynamics, last_step, rtol)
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
