"""`gauss_newton`: a run that learns every eigenvalue above its damping at once."""

from collections.abc import Mapping

from numpy.typing import ArrayLike, DTypeLike

from ntkspec.backend.arrays import PyTree
from ntkspec.boundary import arguments
from ntkspec.boundary.feedback import progress_bar
from ntkspec.models.model import Options
from ntkspec.models.trainable import Filter
from ntkspec.objective.objective import objective_of
from ntkspec.objective.terms import Term
from ntkspec.training.driver import drive
from ntkspec.training.newton.levenberg_marquardt import LevenbergMarquardt
from ntkspec.training.plan import Callback, Plan
from ntkspec.training.run import Run


def gauss_newton(
    network: object,
    x: PyTree,
    y: ArrayLike | None = None,
    *,
    steps: int = 100,
    tolerance: float | None = None,
    target_loss: float | None = None,
    balance: bool = False,
    batch_size: int | None = None,
    damping: float = 1e-3,
    test: tuple[PyTree, ArrayLike] | Mapping[str, Term] | None = None,
    test_every: int | None = None,
    callback: Callback | None = None,
    weights: ArrayLike | None = None,
    center: bool | None = None,
    width: int | None = None,
    seed: int = 0,
    dtype: DTypeLike | None = None,
    trainable: Filter | None = None,
    progress: bool | None = None,
) -> Run:
    """Minimises the squared loss by damped Gauss–Newton, with no rate to tune.

    A step is −Jᵀ (K + μ)⁻¹ r, with geodesic acceleration, so every eigenvalue of the kernel K above
    the damping μ is learnt at once. One that does not lower the loss is tried again with more
    damping. It takes a matrix as large as the rows (points × outputs) or the parameters, whichever
    are fewer, and time as the cube of that: beyond a few thousand, pass a `batch_size`.

    Args:
        network: As for `train`, and so are `x`, `y` and all the arguments not listed here. It may
            be a PyTorch module. For a loss of several parts, pass `(params, terms)`.
        steps: The most updates to make.
        balance: Whether to multiply each term's weight by that from `balance`, which is taken anew
            every 100 steps.
        batch_size: The points of each term in a step; all by default.
        damping: The first μ, as a share of the kernel's trace. From there it follows how well the
            steps do. With 0, the first step is as good as undamped.
        test_every: The steps between two held-out losses or callbacks; and with batches, between
            two losses on all the points. By default a hundredth of `steps`.

    Returns:
        The run, which ends at the best parameters that it met. `losses[t]` is your own loss on all
        the points, at the best within t steps, and `test_losses` are of the same parameters. The
        `status` is "stalled" if no step could lower the loss, as at the end of the precision.

    Raises:
        KeyboardInterrupt: On Ctrl-C, with the run so far as its `run`, as in `train`.

    Example:
        >>> import jax.numpy as jnp, numpy as np
        >>> t = np.linspace(0, 4, 20)
        >>> model = np.array([1.0, 1.0]), lambda p, t: p[0] * jnp.exp(-p[1] * t)
        >>> run = ns.gauss_newton(model, t, 3 * np.exp(-t / 2), tolerance=1e-10)
        >>> run.status, run.params.round(8)
        ('converged', array([3. , 0.5]))
    """
    plan = Plan(
        steps=steps,
        tolerance=tolerance,
        target_loss=target_loss,
        batch_size=batch_size,
        test_every=test_every,
        callback=callback,
    )
    damping = arguments.number("damping", damping, zero=True)
    options = Options(width=width, seed=seed, dtype=dtype, trainable=trainable)
    objective = objective_of(network, x, y, options, weights=weights, center=center)
    objective.require_squarable()
    plan.require_use_of_checks(objective, test, for_batches=True)
    method = LevenbergMarquardt(objective, plan, damping, objective.is_to_be_balanced(balance))
    with progress_bar(plan.steps, "Gauss–Newton", " steps", progress) as bar:
        return drive(method, objective.held_out(test), bar)[0]
