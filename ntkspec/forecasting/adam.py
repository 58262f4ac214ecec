"""The signs that a state is not simply that of Adam on the loss that is forecast."""

import math

import numpy as np

from ntkspec.backend.arrays import Leaves
from ntkspec.boundary import arguments
from ntkspec.boundary.feedback import TrainingWarning, warn
from ntkspec.objective.objective import Objective
from ntkspec.steering.adam import FrozenAdam
from ntkspec.tangents.linearisation import Linearisation

INSTEAD = "Use ns.curvature for its rate, and ns.KernelMonitor to follow its kernel"
FITS_WITHIN = 1.5  # times the gradient's norm, for √v̂
# Adamax's `nu` is a running maximum of |g|, so no entry of its `mu` is much larger. In Adam it is a
# mean of g², which a small gradient's `mu` exceeds by far.
ADAMAX_BOUND = 1.02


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


def checked_preconditioner(adam: FrozenAdam, objective: Objective) -> Leaves:
    """With a warning if it is not all that steers the run."""
    preconditioner = adam.preconditioner(objective.network.trained)
    if doubt := adam.doubt or _misfit(adam, objective):
        warn(f"distrust this forecast, which is for plain Adam: {doubt}", TrainingWarning)
    return preconditioner


def _misfit(adam: FrozenAdam, objective: Objective) -> str | None:
    """√v̂ remembers larger gradients of the past, so only some states are suspect for that."""
    gradient, remembered = _norm(_gradient(objective)), _norm(adam.roots(objective.network.trained))
    if gradient > FITS_WITHIN * remembered:
        return (
            f"the gradient's norm is {gradient:.3g}, and that of √v̂ only {remembered:.3g}. The "
            "state may have seen clipped gradients, or another loss or other parameters"
        )
    pairs = zip(adam.moment("mu"), adam.moment("nu"), strict=True)
    is_bounded = all((np.abs(mu) <= ADAMAX_BOUND * nu.real).all() for mu, nu in pairs)
    if is_bounded and remembered > FITS_WITHIN * gradient:
        return (
            f"the gradient's norm is {gradient:.3g}, and that of √v̂ is {remembered:.3g}. The "
            "state may be Adamax's, which keeps the gradient's size and not its square"
        )
    return None


def _gradient(objective: Objective) -> Leaves:
    linearisation, trained = Linearisation(objective.networks), objective.network.trained
    outputs = 0 if objective.recipe.center else linearisation.outputs(trained)
    return linearisation.vjp(trained, objective.row_weights * (outputs - objective.targets))


def _norm(leaves: Leaves) -> float:
    return math.sqrt(sum(float((np.abs(leaf) ** 2).sum()) for leaf in leaves))
