"""`Forecast`: the losses that training will give, and how far to trust them."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from types import EllipsisType
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from ntkspec.boundary import arguments
from ntkspec.boundary.feedback import SpectrumWarning, TrainingWarning, rescaling, warn
from ntkspec.boundary.layout import Name, by_term, restore
from ntkspec.boundary.tables import Table, Tabular
from ntkspec.forecasting.adam import refuse_recipe_of_adam
from ntkspec.forecasting.krylov import MAX_STEPS, Curves, reported_steps
from ntkspec.forecasting.solver import MOST_PRODUCTS, Solution, batches_of
from ntkspec.theory.dynamics import Dynamics
from ntkspec.theory.momentum import describe_rule, dynamics_of
from ntkspec.theory.schedules import Scheduled, require_followable, rule_of

ROUNDING_SHOWS_ABOVE = 0.1  # of a loss. The estimate is usually far above the true error.
ADAM_NOTE = (
    "Rough: Adam's preconditioner is frozen, its momentum starts from rest, and any weight decay "
    "is left out. Real Adam keeps adapting."
)


@dataclass(frozen=True, eq=False, repr=False)
class Forecast(Tabular):
    """What training will give, if the network stays linear in its parameters.

    Attributes:
        name: The network's or the kernel's.
        steps: About 100 steps, spaced by ratio from 0 to the last, with `best_step` among them.
        losses: The training loss at those steps, as `train` would give it. With minibatches it is
            the expected loss on all the points, and so are the others.
        test_losses: The held-out loss. Empty without `test=`.
        errors: An estimate of the solver's absolute error, in any of the losses. With minibatches
            it includes that of sampling their orders, and of any truncation of the kernel.
        best_step: The step with the lowest held-out loss, among all up to the last; None without
            `test=`. With minibatches it is among up to 400 steps, spaced by ratio.
        term_losses: With terms, each one's part of `losses` by its name, weight included.
        batch_size: That of the minibatches; None for the full batch.
    """

    name: str
    steps: np.ndarray
    losses: np.ndarray
    test_losses: np.ndarray
    errors: np.ndarray
    best_step: int | None
    dynamics: Dynamics
    solution: Solution
    saved_nonlinearity: np.ndarray | None = None
    term_losses: dict[Name, np.ndarray] = field(default_factory=dict)
    batch_size: int | None = None

    @classmethod
    def of(
        cls,
        solution: Solution,
        dynamics: Dynamics,
        last_step: int,
        batch_size: int | None,
        progress: bool | None = None,
    ) -> "Forecast":
        """The curves of one rule, with a warning for each reason to distrust them.

        :meta private:
        """
        krylov, real = solution.krylov, solution.real
        solution.require_stable(dynamics, batch_size)
        if batch_size is None:
            best = krylov.best_step(dynamics, last_step)
            steps = reported_steps(last_step, best)
            curves = krylov.curves(dynamics, steps)
        else:
            require_followable(last_step, "the noise of minibatches")
            batches = solution.minibatches(batch_size, progress)
            steps, best, curves = batches.curves(krylov, dynamics, last_step)
        if not np.isfinite(curves).all():
            raise ValueError(
                f"the kernel's largest eigenvalue is {krylov.largest:.0e} and the target's size "
                f"{krylov.norm:.0e}, whose ratio float64 cannot hold: scale one of them"
            )
        if batch_size is None:
            _warn_of_products(curves, steps, solution.rtol, krylov.products)
        _warn_of_rounding(curves, steps)
        if real and (
            far := real.first_far(krylov, krylov.coefficients(dynamics, steps), curves.floored[0])
        ):
            warn(_far_from_lazy(steps[far], best), TrainingWarning)
        return cls(
            name=solution.name,
            steps=steps,
            losses=curves.losses[0],
            test_losses=np.zeros(0) if best is None else curves.losses[1],
            errors=(curves.solver_errors + curves.rounding_errors).max(axis=0),
            best_step=best,
            term_losses=by_term(
                curves.losses[2:] if krylov.terms else curves.losses, solution.layouts
            ),
            dynamics=dynamics,
            solution=solution,
            batch_size=batch_size,
        )

    @property
    def learning_rate(self) -> float:
        """The rate that it is for; under a schedule, the highest."""
        return self.dynamics.learning_rate

    @property
    def momentum(self) -> float:
        """The momentum that it is for."""
        return self.dynamics.momentum

    @property
    def max_learning_rate(self) -> float:
        """The rate at and above which the linearised network diverges, under this momentum.

        With minibatches it is an estimate of that for the expected loss, at this batch size. It
        is for `weights` that are scaled to sum to 1. Those of a `Term` stay as they are.
        """
        return self.solution.limit(self.dynamics, self.batch_size)

    @property
    def products(self) -> int:
        """How many products with the kernel the curves rest on."""
        return self.solution.krylov.products

    @functools.cached_property
    def nonlinearity(self) -> np.ndarray:
        """How far the real network is from its linearisation at each of `steps`.

        It is the distance between their training outputs, at the parameters that the forecast
        reaches, over the norm of what there was to learn. That is a sign of the gap to a real run,
        and no bound on it; it can exceed 1. It costs a pass over the points for each step. It is 0
        for a kernel, and NaN under a new rule for a forecast from a file. With minibatches, the
        parameters are those that the full batch reaches under the same rule.
        """
        if self.saved_nonlinearity is not None:
            return self.saved_nonlinearity
        krylov, real = self.solution.krylov, self.solution.real
        if real is None:
            return np.full(len(self.steps), 0.0 if self.solution.is_kernel else np.nan)
        coefficients = krylov.coefficients(self.dynamics, self.steps)
        return np.array([real.distance(krylov, at_step) for at_step in coefficients])

    def predict(self, step: ArrayLike | None = None) -> Any:
        """The held-out outputs after any step up to the last; by default, `best_step`.

        With minibatches they are the mean of its runs, which each call takes again.

        Returns:
            An array of the held-out targets' shape, one-hot for labels. For several steps, their
            axes come first. For held-out terms, a dict of those by name.
        """
        if self.best_step is None:
            raise ValueError("predict gives the held-out outputs: pass test=(x, y) to forecast")
        step = self.best_step if step is None else step
        steps = arguments.integers("step", np.ravel(step), 0, self.steps[-1])
        krylov = self.solution.krylov
        if self.batch_size is None:
            outputs = krylov.test_outputs(self.dynamics, steps)
        else:
            batches = self.solution.minibatches(self.batch_size)
            outputs = batches.test_outputs(krylov, self.dynamics, int(self.steps[-1]), steps)
        return restore(outputs.reshape(*np.shape(step), -1), krylov.held_out.layouts)

    def at(
        self,
        learning_rate: float | Callable[[Any], Any] | None = None,
        momentum: float | None = None,
        *,
        nesterov: bool | None = None,
        steps: int | None = None,
        batch_size: int | EllipsisType | None = ...,
    ) -> "Forecast":
        """The forecast of another rule, from the same products. What is left out stays as it is.

        The products suffice while steps · rate / (1 − momentum) does not grow much. Beyond that,
        `errors` grows and a warning says from which step. Minibatches need products of their own.
        A forecast of the full batch lacks those, and makes them once, if it has its network. Each
        rule with minibatches is also run on many orders.

        Args:
            learning_rate: A number, or an optax schedule.
            batch_size: None for the full batch. A smaller one may need a lower rate too.

        Returns:
            A new `Forecast`, with its own `steps`.
        """
        like = dynamics_of(
            1.0,
            self.momentum if momentum is None else momentum,
            self.dynamics.nesterov if nesterov is None else nesterov,
            is_averaged=self.dynamics.is_averaged,
        )
        last = arguments.integer("steps", self.steps[-1] if steps is None else steps, 0, MAX_STEPS)
        rate = self.dynamics if isinstance(self.dynamics, Scheduled) else self.learning_rate
        dynamics = rule_of(rate if learning_rate is None else learning_rate, like, last)
        size = (
            self.batch_size if batch_size is ... else batches_of(batch_size, self.solution.layouts)
        )
        if like.is_averaged:
            refuse_recipe_of_adam(learning_rate, size)
        solution = self.solution if size is None else self.solution.for_minibatches()
        return self.of(solution, dynamics, last, size)

    def table(self) -> Table:
        columns = {"step": self.steps, "loss": self.losses}
        notes = [
            f"Stable below the rate {self.max_learning_rate:.4g}. The loss has a factor ½: "
            "for one without it, halve the rates." + rescaling(self.solution.weights_sum)
        ]
        if self.best_step is not None:
            columns["held-out loss"] = self.test_losses
            end = (
                ", the last, so more steps may lower it" if self.best_step == self.steps[-1] else ""
            )
            notes.append(f"The held-out loss is lowest at step {self.best_step:,}{end}.")
        columns |= {f"of {name}": losses for name, losses in self.term_losses.items()}
        columns["solver error"] = np.array([f"{error:.0e}" for error in self.errors])
        rule = describe_rule(self.learning_rate, self.momentum, self.dynamics.nesterov)
        title = f"Forecast of {self.name} at {rule}"
        if isinstance(self.dynamics, Scheduled):
            title = f"Forecast of {self.name} under a schedule, up to {rule}"
        if self.batch_size is not None:
            title += f", batches of {self.batch_size:,}"
        if decay := self.solution.krylov.weight_decay:
            title += f", weight decay {decay:g}"
        note = "\n".join([*notes, ADAM_NOTE] if self.dynamics.is_averaged else notes)
        best = int(np.searchsorted(self.steps, self.best_step or 0))
        return Table.of_columns(title, columns, note, also=[best])


def _warn_of_products(curves: Curves, steps: np.ndarray, rtol: float, products: int) -> None:
    if (unmet := curves.lack_products(rtol)).any():
        warn(
            f"from step {steps[unmet][0]:,}, the forecast's {products:,} products leave an error "
            f"above rtol={rtol:g} of the loss: see `errors`. A new call of forecast makes as many "
            f"as its own rule needs, up to {MOST_PRODUCTS:,}",
            SpectrumWarning,
        )


def _warn_of_rounding(curves: Curves, steps: np.ndarray) -> None:
    if (rounded := (curves.rounding_errors > ROUNDING_SHOWS_ABOVE * curves.floored).any(0)).any():
        warn(
            f"from step {steps[rounded][0]:,}, the kernel's rounding may be over "
            f"{ROUNDING_SHOWS_ABOVE:.0%} of the loss: see `errors`, and use float64 if you can",
            SpectrumWarning,
        )


def _far_from_lazy(step: int, best: int | None) -> str:
    """The warning, with what the forecast is still good for."""
    holds = "The stable rate is that of the start"
    if best is not None and best < step:
        holds += f". The best step, {best:,}, comes earlier, and holds"
    elif best is not None:
        holds += f". The best step, {best:,}, is only a guide: check it with train(test=...)"
    return (
        f"distrust this forecast from step {step:,}: by then the real network is far from its "
        "linearisation, beside what is left to learn (see `nonlinearity`). "
        f"{holds}. A wider network, or a smaller target, stays closer"
    )
