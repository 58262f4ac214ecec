"""`LeastSquares`: what is forecast, as vectors over a kernel's rows."""

import dataclasses
from dataclasses import dataclass

import numpy as np
from jax.sharding import Mesh

from ntkspec.backend.arrays import Leaves
from ntkspec.boundary import arguments
from ntkspec.boundary.layout import Layout, by_row
from ntkspec.forecasting.krylov import HeldOut
from ntkspec.kernels.gram import Gram
from ntkspec.kernels.kept import KeptGram
from ntkspec.models import inputs
from ntkspec.objective.objective import Objective, Recipe
from ntkspec.tangents.gram import TangentGram
from ntkspec.tangents.linearisation import Linearisation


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
