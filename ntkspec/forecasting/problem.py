"""What is forecast: least squares over a kernel's rows, and the real network behind it."""

import bisect
import dataclasses
import itertools
import math
from dataclasses import dataclass

import numpy as np
from jax.sharding import Mesh

from ntkspec.backend.arrays import Leaves
from ntkspec.boundary import arguments
from ntkspec.boundary.layout import Layout, by_row
from ntkspec.forecasting.krylov import HeldOut, Krylov
from ntkspec.kernels.gram import Gram, KeptGram
from ntkspec.linalg.lanczos import Rows
from ntkspec.models import inputs
from ntkspec.objective.objective import Objective, Recipe
from ntkspec.tangents.gram import TangentGram
from ntkspec.tangents.linearisation import Linearisation

# The real network's outputs may be this share of the target away from the linearised ones;
LAZY_BELOW = 0.1
# and this share of what is left to learn, which is as far as halves the loss.
LEFT_SHARE = 1 - math.sqrt(0.5)
LOOKS = 6  # at the real network, that decide whether to warn


@dataclass(frozen=True, eq=False)
class LeastSquares:
    """Descent on ½ Σ weights · r² under a kernel.

    Attributes:
        gram: The kernel, which also knows the held-out points.
        layouts: What the rows stand for. A kernel of one output may serve several.
        point_weights: In the user's units.
        residual: r at step 0.
        held_out: The held-out points.
        real: The kernel again, if there is a real network behind it.
    """

    gram: Gram
    layouts: list[Layout]
    point_weights: np.ndarray
    residual: np.ndarray
    held_out: HeldOut
    real: TangentGram | None = None

    @property
    def weights(self) -> np.ndarray:
        """The weight of each row."""
        return by_row(self.point_weights, self.layouts)

    def along_parameters(self) -> tuple[np.ndarray, np.ndarray]:
        """J θ at the points, and at the held-out ones. A kernel has no parameters to shrink."""
        if self.real is None:
            return 0 * self.residual, 0 * self.held_out.targets
        at_points, *held_out = self.real.along_parameters()
        return at_points, np.concatenate([np.zeros(0), *held_out])

    @classmethod
    def of_objective(
        cls, objective: Objective, test: object, preconditioner: Leaves | None, mesh: Mesh | None
    ) -> "LeastSquares":
        """That of a finite network's linearisation."""
        objective.require_squarable()
        others = objective.held_out(test)
        gram = TangentGram(
            objective.networks, others.networks if others else (), preconditioner, mesh
        )

        def offsets(linearisation: Linearisation) -> np.ndarray:
            outputs = linearisation.finite_outputs()
            return 0 * outputs if objective.recipe.center else outputs

        residual, held_out = objective.targets - offsets(gram.linearisation), HeldOut.none()
        if others is not None:
            held_out = HeldOut(
                layouts=[network.layout for network in others.networks],
                weights=others.row_weights,
                targets=others.targets,
                offsets=offsets(*gram.held_out),
            )
        return cls(gram, gram.layouts, objective.point_weights, residual, held_out, real=gram)

    @classmethod
    def of_kernel(
        cls, gram: Gram, y: object, weights: object, test: object, recipe: Recipe, mesh: Mesh | None
    ) -> "LeastSquares":
        """That of a kernel, whose outputs start at zero."""
        if y is None:
            raise TypeError("y is missing: a kernel needs targets")
        point_weights = recipe.weights(weights, gram.points)
        y, _ = arguments.without_missing("y", y, point_weights)
        layout = gram.layouts[0].for_targets(y)
        residual = layout.read("y", y).ravel()
        cross, held_out = None, HeldOut.none()
        if (pair := inputs.held_out(test)) is not None:
            cross = gram.towards(pair[0])
            other = dataclasses.replace(layout, points=cross.points)
            targets = other.read("the held-out y", pair[1]).ravel()
            by_point = recipe.weights(None, cross.points)
            held_out = HeldOut([other], by_row(by_point, [other]), targets, offsets=0 * targets)
        return cls(KeptGram(gram, cross, mesh), [layout], point_weights, residual, held_out)


@dataclass(frozen=True, eq=False)
class RealNetwork:
    """What it takes to run the real network along a forecast. A file cannot hold it.

    Attributes:
        gram: Its kernel.
        bases: The directions of each of a `Krylov`'s tridiagonal matrices.
        problem: What is forecast.
    """

    gram: TangentGram
    bases: list[Rows]
    problem: LeastSquares

    def distance(self, krylov: Krylov, coefficients: np.ndarray) -> float:
        """‖√w (Δf − J Δθ)‖ / ‖b‖ at the parameters that these coefficients stand for."""
        if not coefficients.any():
            return 0.0
        root = np.sqrt(self.problem.weights)
        values, linear, shrunk = np.zeros_like(root), np.zeros_like(root), 0.0
        size = krylov.norm
        for basis, tridiagonal in zip(self.bases, krylov.tridiagonals, strict=True):
            in_basis, coefficients = np.split(coefficients, [len(tridiagonal.diagonal)])
            values += basis.combined(np.append(in_basis, 0))
            linear += basis.combined(tridiagonal.extended() @ in_basis)
        if krylov.shrinkage is not None:
            shrunk = float(coefficients[0] * krylov.shrinkage.scale)
            linear -= shrunk * krylov.shrinkage.norm * self.bases[1].first
            size = size or krylov.shrinkage.norm
        change = self.gram.real_change(root * values, shrunk)
        with np.errstate(all="ignore"):
            distance = float(np.linalg.norm(root * change - linear) / size)
        return math.inf if math.isnan(distance) else distance

    def first_far(self, krylov: Krylov, coefficients: np.ndarray, losses: np.ndarray) -> int | None:
        """The first of some steps at which it is not lazy, from a few looks. They start at 0."""

        def is_far(index: int) -> bool:
            left = math.sqrt(losses[index] / losses[0])
            return self.distance(krylov, coefficients[index]) > min(LAZY_BELOW, LEFT_SHARE * left)

        if not losses[0]:
            return None
        looks = np.unique(np.linspace(0, len(coefficients) - 1, LOOKS + 1).astype(int))
        for low, high in itertools.pairwise(looks):
            if is_far(high):
                return bisect.bisect_left(range(high), True, low, key=is_far)
        return None
