"""The curves of linearised training under any rule, from the products that Lanczos' method made.

With H = √w K √w and b = √w y, the residual after t steps is p_t(H) b, for a polynomial p_t.
The outputs are K √w · q_t(H) b at any points, with q_t(λ) = (1 − p_t(λ)) / λ. Both are taken with
the tridiagonal matrix in place of H.

Weight decay γ turns q_t(λ) into q_t(λ + γ). It also shrinks the initial parameters θ, which takes
the same steps again from s = √w J θ.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import numpy as np
from scipy import ndimage

from ntkspec.backend.precision import EPS, TINY
from ntkspec.boundary.layout import Layout
from ntkspec.linalg.lanczos import Tridiagonal
from ntkspec.theory.dynamics import Dynamics, log_of, spread_steps

# The solver's error is `MARGIN` times what changes with a share of the products, or with the
# Gauss–Radau rule. Under momentum those curves cross by chance, so neighbouring steps count too.
COMPARISON_SHARE = 0.85
MARGIN = 2
NEIGHBOURING_STEPS = 2
# Errors are relative to each loss, but to no less than this share of the first one.
LOSS_FLOOR = 1e-9
ROUNDINGS = 16  # in one product, with its orthogonalisation
SMALLEST_SHARE = 1e-40  # of the largest eigenvalue. It stands for 0, at which q_t is a limit.

MAX_STEPS = 10**12
REPORTED_STEPS = 110
SEARCHED_STEPS = 1000
# Swings under momentum β die out within this many steps over 1 − β. Each of those is searched.
SWINGS_LAST = 20
MOST_SWINGING_STEPS = 200_000


class Curves(NamedTuple):
    """Losses at some steps, and their absolute errors from the solver and from rounding.

    Each has a row for the training loss, one for the held-out loss, and one for each term's.
    """

    losses: np.ndarray
    solver_errors: np.ndarray
    rounding_errors: np.ndarray

    @property
    def floored(self) -> np.ndarray:
        """What the errors are measured against."""
        first = self.losses[:, :1].max() or self.losses.max()  # Weight decay can start from none.
        return np.maximum(self.losses, LOSS_FLOOR * first)

    def lack_products(self, rtol: float) -> np.ndarray:
        """At which steps the solver's error is above `rtol`, and shows above the rounding."""
        allowed = np.maximum(rtol * self.floored, self.rounding_errors)
        return (self.solver_errors > allowed).any(axis=0)


class HeldOut(NamedTuple):
    """Held-out points, with a weight, a target and an output at step 0 for each of their rows."""

    layouts: list[Layout]
    weights: np.ndarray
    targets: np.ndarray
    offsets: np.ndarray

    @classmethod
    def none(cls) -> "HeldOut":
        """What stands for them if there are none."""
        return cls([], *np.zeros((3, 0)))


def reduced(products: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """A matrix [R z] of few rows, such that ‖R c − z‖ = ‖c · products − wanted‖ for every c."""
    return np.asarray(np.linalg.qr(np.vstack([products, wanted]).T, mode="r"))


def _losses(triangle: np.ndarray, coefficients: np.ndarray) -> np.ndarray:
    return ((coefficients @ triangle[:, :-1].T - triangle[:, -1]) ** 2).sum(axis=1) / 2


class Shrinkage(NamedTuple):
    """What weight decay adds. A direction's coefficients are those of b, of s, and last of −θ.

    Attributes:
        weight_decay: The factor γ of the parameters in the gradient.
        tridiagonal: Lanczos' matrix T, from the start s.
        norm: The length of s.
        scale: The length of θ's direction, over that of θ. It makes its image as long as others'.
        training: The `reduced` training loss.
    """

    weight_decay: float
    tridiagonal: Tridiagonal
    norm: float
    scale: float
    training: np.ndarray


# The eigenvalues and vectors of each tridiagonal matrix.
_Eigenpairs: TypeAlias = list[tuple[np.ndarray, np.ndarray]]


class _Path(NamedTuple):
    """The training loss at some steps, and q_t(H) b as (steps, directions)."""

    losses: np.ndarray
    coefficients: np.ndarray


@dataclass(frozen=True, eq=False)
class Krylov:
    """All that a forecast keeps of its products.

    Attributes:
        tridiagonal: Lanczos' matrix T, from the start b.
        norm: The length of b.
        largest: H's largest eigenvalue.
        rounding: The relative precision of a product.
        entry_error: How far the kernel's own error can move an eigenvalue.
        held_out: The held-out points.
        held_out_products: K √w times each direction at those, (directions, rows).
        terms: The `reduced` loss of each term, if there are several.
        shrinkage: What weight decay adds, if there is any.
    """

    tridiagonal: Tridiagonal
    norm: float
    largest: float
    rounding: float
    entry_error: float
    held_out: HeldOut
    held_out_products: np.ndarray
    terms: Sequence[np.ndarray] = ()
    shrinkage: Shrinkage | None = None

    @property
    def tridiagonals(self) -> list[Tridiagonal]:
        """That from b, and any from s."""
        return [part.tridiagonal for part in (self, self.shrinkage) if part is not None]

    @property
    def products(self) -> int:
        """The number of directions that they have."""
        return sum(len(matrix.diagonal) for matrix in self.tridiagonals)

    @property
    def weight_decay(self) -> float:
        """The weight decay γ; 0 without any."""
        return 0.0 if self.shrinkage is None else self.shrinkage.weight_decay

    @property
    def log_top(self) -> float:
        """The logarithm of the largest curvature."""
        return log_of(self.largest + self.weight_decay)

    @property
    def _unit(self) -> float:
        """The size of H, which is divided out before anything is squared."""
        return self.largest or 1.0

    @functools.cached_property
    def _eigenpairs(self) -> _Eigenpairs:
        return [matrix.eigenpairs() for matrix in self.tridiagonals]

    @functools.cached_property
    def _rivals(self) -> list[_Eigenpairs]:
        """The eigenpairs of two other answers, which agree with T's once it has converged."""

        def fewer(matrix: Tridiagonal) -> Tridiagonal:
            return matrix.first(max(1, int(COMPARISON_SHARE * len(matrix.diagonal)) - 1))

        if not any(matrix.off_diagonal[-1] for matrix in self.tridiagonals):
            return []
        return [
            [
                (rival(matrix) if matrix.off_diagonal[-1] else matrix).eigenpairs()
                for matrix in self.tridiagonals
            ]
            for rival in (fewer, Tridiagonal.through_zero)
        ]

    @functools.cached_property
    def _reduced_held_out(self) -> np.ndarray:
        root, wanted = np.sqrt(self.held_out.weights), self.held_out.targets - self.held_out.offsets
        return reduced(self.held_out_products * root, wanted * root)

    def _path(self, eigenpairs: _Eigenpairs, dynamics: Dynamics, steps: np.ndarray) -> _Path:
        lowest, decay = max(SMALLEST_SHARE * self._unit, TINY), self.weight_decay
        values = [np.maximum(np.minimum(ritz, self.largest), lowest) for ritz, _ in eigenpairs]

        def filter_at(values: np.ndarray) -> np.ndarray:
            return dynamics.learnt(np.log(values + decay), steps) / (values + decay)

        def in_basis(source: int, filtered: np.ndarray) -> np.ndarray:
            vectors, directions = eigenpairs[source][1], len(self.tridiagonals[source].diagonal)
            return np.pad(
                (filtered * vectors[0]) @ vectors.T, [(0, 0), (0, directions - len(vectors))]
            )

        coefficients = in_basis(0, self.norm * filter_at(values[0]))
        if self.shrinkage is None:
            left = dynamics.residual(np.log(values[0]), steps)
            return _Path(left**2 @ (self.norm * eigenpairs[0][1][0]) ** 2 / 2, coefficients)
        shrunk = decay * filter_at(np.zeros(1))
        restored = self.shrinkage.norm * (shrunk - decay * filter_at(values[1]))
        # For a mode too slow to show beside γ, that difference is only rounding.
        restored = np.where(values[1] > ROUNDINGS * EPS * decay, restored / values[1], 0)
        coefficients = np.hstack(
            [coefficients, in_basis(1, restored), shrunk / self.shrinkage.scale]
        )
        return _Path(_losses(self.shrinkage.training, coefficients), coefficients)

    def coefficients(self, dynamics: Dynamics, steps: np.ndarray) -> np.ndarray:
        """q_t(H) b in the directions' basis, (steps, directions)."""
        return self._path(self._eigenpairs, dynamics, steps).coefficients

    def test_outputs(self, dynamics: Dynamics, steps: np.ndarray) -> np.ndarray:
        """The held-out outputs, (steps, held-out rows)."""
        return self.held_out.offsets + self.coefficients(dynamics, steps) @ self.held_out_products

    def test_losses(self, dynamics: Dynamics, steps: np.ndarray) -> np.ndarray:
        """The held-out loss."""
        return _losses(self._reduced_held_out, self.coefficients(dynamics, steps))

    def term_losses(self, dynamics: Dynamics, steps: np.ndarray) -> np.ndarray:
        """Each term's training loss, (terms, steps)."""
        path = self._path(self._eigenpairs, dynamics, steps)
        return np.array([_losses(each, path.coefficients) for each in self.terms] or [path.losses])

    def curves(self, dynamics: Dynamics, steps: np.ndarray) -> Curves:
        """All the losses, with their errors, at steps that rise by a ratio."""
        path = self._path(self._eigenpairs, dynamics, steps)
        triangles = [self._reduced_held_out, *self.terms]
        losses = np.array([path.losses, *(_losses(each, path.coefficients) for each in triangles)])

        def moved_by(distance: np.ndarray) -> np.ndarray:
            """The most that each loss changes if the outputs move that far."""
            return distance * np.sqrt(2 * losses) + distance**2 / 2

        def gap_to(eigenpairs: _Eigenpairs) -> np.ndarray:
            other = self._path(eigenpairs, dynamics, steps)
            change = other.coefficients - path.coefficients
            apart = [np.linalg.norm(change @ each[:, :-1].T, axis=1) for each in triangles]
            gaps = moved_by(np.array([0 * steps, *apart]))
            gaps[0] = np.abs(other.losses - path.losses)
            return gaps

        solver = MARGIN * np.max([0 * losses, *map(gap_to, self._rivals)], axis=0)
        solver = ndimage.maximum_filter1d(solver, size=2 * NEIGHBOURING_STEPS + 1, mode="nearest")

        # An error E in the operator moves the outputs by about E q_t(H) b, and a mode that
        # oscillates also by the shift of its phase.
        relative = ROUNDINGS * self.rounding
        size = max(1.0, np.linalg.norm(triangles[0][:, :-1] / self._unit, axis=0).max())
        error = relative * size * self.largest + self.entry_error
        distance = np.linalg.norm(error * path.coefficients, axis=1)
        distance += ROUNDINGS * EPS * np.sqrt(2 * losses.max())
        shifted = [(ritz - relative * self.largest, vectors) for ritz, vectors in self._eigenpairs]
        rounding = moved_by(distance) + gap_to(shifted)
        if not self.held_out.layouts:
            rounding[1] = 0
        return Curves(losses, solver, rounding)

    def best_step(
        self, dynamics: Dynamics, last_step: int, added: np.ndarray | None = None
    ) -> int | None:
        """That of the lowest held-out loss: from many steps, and then ever finer ones.

        `added` is what noise adds to that loss at every step.
        """
        if not self.held_out.layouts:
            return None
        swinging = min(last_step, SWINGS_LAST / (1 - dynamics.momentum), MOST_SWINGING_STEPS)
        spread = spread_steps(last_step + 1, SEARCHED_STEPS)
        steps = np.unique(np.r_[np.arange(int(swinging)), reported_steps(last_step), spread])
        while True:
            parts = np.array_split(steps, math.ceil(len(steps) / SEARCHED_STEPS))
            losses = np.concatenate([self.test_losses(dynamics, part) for part in parts])
            best = int(np.argmin(losses if added is None else losses + added[steps]))
            low, high = steps[max(best - 1, 0)], steps[min(best + 1, len(steps) - 1)]
            if steps[best] - low <= 1 and high - steps[best] <= 1:
                return int(steps[best])
            between = np.linspace(low, high, REPORTED_STEPS).round().astype(np.int64)
            steps = np.union1d(between, steps[best])

    def first_unmet(self, dynamics: Dynamics, last_step: int, rtol: float) -> int | None:
        """The first of the reported steps for which there are too few products."""
        steps = reported_steps(last_step, self.best_step(dynamics, last_step))
        unmet = steps[self.curves(dynamics, steps).lack_products(rtol)]
        return int(unmet[0]) if unmet.size else None


def reported_steps(last_step: int, best_step: int | None = None) -> np.ndarray:
    """Step 0, about 100 by ratio up to the last, and the best."""
    return np.union1d(spread_steps(last_step + 1, REPORTED_STEPS), [0, best_step or 0])
