"""What a forecast of Adam cannot take, and the sign that its state is not that of this loss."""

import math

import numpy as np

from ntkspec.backend.arrays import Leaves
from ntkspec.boundary import arguments
from ntkspec.boundary.feedback import TrainingWarning, warn
from ntkspec.objective.objective import Objective
from ntkspec.steering.optimizer import FrozenOptimizer
from ntkspec.tangents.linearisation import Linearisation

INSTEAD = "Use ns.curvature or ns.find_learning_rate for its rate, and ns.KernelMonitor to watch it"
FITS_WITHIN = 1.5  # times the gradient's norm, for √v̂


def refuse_recipe_of_adam(
    learning_rate: object, batch_size: object, weight_decay: float = 0
) -> None:
    """Refuses what a frozen preconditioner is too rough for."""
    arguments.refuse(
        f"cannot be forecast under Adam. {INSTEAD}",
        batch_size=batch_size,
        weight_decay=weight_decay or None,
        **{"a schedule": learning_rate if callable(learning_rate) else None},
    )


def require_adam(optimizer: FrozenOptimizer, objective: Objective) -> None:
    """Refuses one that does not adapt, and warns if its scales are not those of this loss."""
    if not optimizer.dynamics.is_averaged:
        raise ValueError(
            "optimizer is for Adam and its kin: for SGD, pass learning_rate and momentum"
        )
    # √v̂ remembers larger gradients of the past, so only one that is too small is suspect.
    pairs = list(zip(_gradient(objective), optimizer.preconditioner, strict=True))
    gradient = _norm([leaf[scale != 0] for leaf, scale in pairs])
    remembered = _norm([1 / scale[scale != 0] for _, scale in pairs])
    if gradient > FITS_WITHIN * remembered:
        warn(
            f"distrust this forecast: the gradient's norm is {gradient:.3g}, and that of √v̂ only "
            f"{remembered:.3g}. The optimiser may have seen clipped gradients, or another loss or "
            "other parameters",
            TrainingWarning,
        )


def _gradient(objective: Objective) -> Leaves:
    linearisation, trained = Linearisation(objective.networks), objective.network.trained
    outputs = 0 if objective.recipe.center else linearisation.outputs(trained)
    return linearisation.vjp(trained, objective.row_weights * (outputs - objective.targets))


def _norm(leaves: Leaves) -> float:
    return math.sqrt(sum(float((np.abs(leaf) ** 2).sum()) for leaf in leaves))
