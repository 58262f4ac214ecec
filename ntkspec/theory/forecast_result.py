"""`Forecast`: the losses that training will give, and how far to trust them."""

import bisect
import dataclasses
import functools
import itertools
import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from ntkspec.boundary import arguments
from ntkspec.boundary.feedback import SpectrumWarning, TrainingWarning, warn
from ntkspec.boundary.tables import Table, Tabular
from ntkspec.networks.linearised import Linearised
from ntkspec.spectral.lanczos import Rows
from ntkspec.theory.forecast_rule import Rule, floored
from ntkspec.theory.krylov import Krylov
from ntkspec.theory.momentum import describe_rule

MOST_PRODUCTS = 2000
LAZY_BELOW = 0.1
ROUNDING_SHOWS_ABOVE = 0.1  # of a loss. The estimate is usually far above the true error.
LOOKS_AT_NONLINEARITY = 6  # that decide whether to warn of it
TABLE_ROWS = 12
ADAM_NOTE = (
    "Rough: Adam's preconditioner is frozen, its momentum starts from rest, and any weight decay "
    "is left out. Real Adam keeps adapting."
)


@dataclass(frozen=True, eq=False)
class RealNetwork:
    """What it takes to set the real network beside a forecast. A file cannot hold it.

    Attributes:
        linearised: The network.
        basis: The directions of Lanczos' method.
        root: √w, as a column.
        initial_outputs: At the training points.
    """

    linearised: Linearised
    basis: Rows
    root: np.ndarray
    initial_outputs: np.ndarray

    def distance(self, krylov: Krylov, coefficients: np.ndarray) -> float:
        """‖√w (Δf − J Δθ)‖ / ‖b‖ at the parameters that these coefficients stand for."""
        if not coefficients.any():
            return 0.0
        shape, padded = self.initial_outputs.shape, np.append(coefficients, 0)
        values = self.root * self.basis.combined(padded).reshape(shape)
        change = self.root * (self.linearised.real_outputs(values) - self.initial_outputs)
        linear = self.basis.combined(krylov.tridiagonal.times(coefficients))
        with np.errstate(all="ignore"):
            distance = float(np.linalg.norm(change.ravel() - linear) / krylov.norm)
        return math.inf if math.isnan(distance) else distance


@dataclass(frozen=True, eq=False, repr=False)
class Forecast(Tabular):
    """What training will give, if the network stays linear in its parameters.

    Attributes:
        name: The network's or the kernel's.
        steps: About 100 steps, spaced by ratio from 0 to the last, with `best_step` among them.
        losses: The training loss at those steps, as `train` would give it.
        test_losses: The held-out loss. Empty without `test=`.
        errors: An estimate of the solver's absolute error, in either loss.
        best_step: The step with the lowest held-out loss, among all up to the last; None without
            `test=`.
    """

    name: str
    steps: np.ndarray
    losses: np.ndarray
    test_losses: np.ndarray
    errors: np.ndarray
    best_step: int | None
    rule: Rule
    krylov: Krylov
    is_kernel: bool
    real: RealNetwork | None = None
    saved_nonlinearity: np.ndarray | None = None

    @classmethod
    def of(
        cls, name: str, rule: Rule, krylov: Krylov, is_kernel: bool, real: RealNetwork | None
    ) -> "Forecast":
        """The curves of one rule, with a warning for each reason to distrust them.

        :meta private:
        """
        rule.require_stable(krylov.largest)
        best = rule.best_step(krylov)
        steps = rule.reported_steps(best)
        curves = krylov.curves(rule.dynamics, steps)
        scales = np.array([[rule.scale], [rule.test_scale]])
        losses, test_losses = scales * curves.losses
        result = cls(
            name=name,
            steps=steps,
            losses=losses,
            test_losses=np.zeros(0) if best is None else test_losses,
            errors=(scales * (curves.solver_errors + curves.rounding_errors)).max(axis=0),
            best_step=best,
            rule=rule,
            krylov=krylov,
            is_kernel=is_kernel,
            real=real,
        )
        if (unmet := rule.unmet(curves)).any():
            warn(
                f"from step {steps[unmet][0]:,}, the forecast's {result.products:,} products leave "
                f"an error above rtol={rule.rtol:g} of the loss: see `errors`. A new call of "
                f"forecast makes as many as its own rule needs, up to {MOST_PRODUCTS:,}",
                SpectrumWarning,
            )
        rounded = (curves.rounding_errors > ROUNDING_SHOWS_ABOVE * floored(curves.losses)).any(
            axis=0
        )
        if rounded.any():
            warn(
                f"from step {steps[rounded][0]:,}, the kernel's rounding may be over "
                f"{ROUNDING_SHOWS_ABOVE:.0%} of the loss: see `errors`, and use float64 if you can",
                SpectrumWarning,
            )
        if (step := result.first_nonlinear_step()) is not None:
            warn(
                f"distrust this forecast from step {step:,}: by then the real network is over "
                f"{LAZY_BELOW:.0%} of the target away from its linearisation (see `nonlinearity`). "
                f"{_what_holds(best, step)}. A wider network, or a smaller target, stays closer",
                TrainingWarning,
            )
        return result

    @property
    def learning_rate(self) -> float:
        """The rate that it is for."""
        return self.rule.learning_rate

    @property
    def momentum(self) -> float:
        """The momentum that it is for."""
        return self.rule.momentum

    @property
    def max_learning_rate(self) -> float:
        """The rate at and above which the linearised network diverges, under this momentum."""
        return self.rule.limit(self.krylov.largest)

    @property
    def products(self) -> int:
        """How many products with the kernel the curves rest on."""
        return len(self.krylov.diagonal)

    @functools.cached_property
    def nonlinearity(self) -> np.ndarray:
        """How far the real network is from its linearisation at each of `steps`.

        It is the distance between their training outputs, at the parameters that the forecast
        reaches, over the norm of what there was to learn. That is a sign of the gap to a real run,
        and no bound on it; it can exceed 1. It costs a pass over the points for each step. It is 0
        for a kernel, and NaN under a new rule for a forecast from a file.
        """
        if self.saved_nonlinearity is not None:
            return self.saved_nonlinearity
        if self.real is None:
            return np.full(len(self.steps), 0.0 if self.is_kernel else np.nan)
        coefficients = self.krylov.coefficients(self.rule.dynamics, self.steps)
        return np.array([self.real.distance(self.krylov, own) for own in coefficients])

    def first_nonlinear_step(self) -> int | None:
        """Where `nonlinearity` passes its limit, from a few of its values.

        :meta private:
        """
        if (real := self.real) is None:
            return None
        coefficients = self.krylov.coefficients(self.rule.dynamics, self.steps)

        def is_far(index: int) -> bool:
            return real.distance(self.krylov, coefficients[index]) > LAZY_BELOW

        looks = np.unique(
            np.linspace(0, len(self.steps) - 1, LOOKS_AT_NONLINEARITY + 1).astype(int)
        )
        for low, high in itertools.pairwise(looks):
            if is_far(high):
                return int(self.steps[bisect.bisect_left(range(high), True, low, key=is_far)])
        return None

    def predict(self, step: ArrayLike | None = None) -> np.ndarray:
        """The held-out outputs after any step up to the last; by default, `best_step`.

        Returns:
            An array of the held-out targets' shape, one-hot for labels. For several steps, their
            axes come first.
        """
        if self.best_step is None:
            raise ValueError("predict gives the held-out outputs: pass test=(x, y) to forecast")
        step = self.best_step if step is None else step
        steps = arguments.integers("step", np.ravel(step), 0, self.rule.steps)
        outputs = self.krylov.test_outputs(self.rule.dynamics, steps)
        return outputs.reshape(*np.shape(step), *outputs.shape[1:])

    def at(
        self,
        learning_rate: float | None = None,
        momentum: float | None = None,
        *,
        nesterov: bool | None = None,
        steps: int | None = None,
    ) -> "Forecast":
        """The forecast of another rule, from the same products. What is left out stays as it is.

        The products suffice while steps · rate / (1 − momentum) does not grow much. Beyond that,
        `errors` grows and a warning says from which step.

        Returns:
            A new `Forecast`, with its own `steps`.
        """
        given = {
            "learning_rate": learning_rate,
            "momentum": momentum,
            "nesterov": nesterov,
            "steps": steps,
        }
        changes: dict[str, Any] = {key: value for key, value in given.items() if value is not None}
        rule = dataclasses.replace(self.rule, **changes)
        return Forecast.of(self.name, rule, self.krylov, self.is_kernel, self.real)

    def table(self) -> Table:
        """The table that it prints as.

        Returns:
            A row for each of a few steps, the best among them, with its losses.
        """
        spread = np.linspace(0, len(self.steps) - 1, TABLE_ROWS).round().astype(int)
        shown = np.union1d(spread, np.searchsorted(self.steps, self.best_step or 0))
        columns = {"step": self.steps, "loss": self.losses}
        notes = [
            f"Stable below the rate {self.max_learning_rate:.4g}. The loss has a factor ½: "
            "for one without it, halve the rates."
        ]
        if self.best_step is not None:
            columns["held-out loss"] = self.test_losses
            end = (
                ", the last, so more steps may lower it"
                if self.best_step == self.rule.steps
                else ""
            )
            notes.append(f"The held-out loss is lowest at step {self.best_step:,}{end}.")
        columns["solver error"] = np.array([f"{error:.0e}" for error in self.errors])
        rows = list(zip(*(column[shown].tolist() for column in columns.values()), strict=True))
        rule = describe_rule(self.learning_rate, self.momentum, self.rule.nesterov)
        title = f"Forecast of {self.name} at {rule}"
        note = "\n".join([*notes, ADAM_NOTE] if self.rule.is_adam else notes)
        return Table(title, list(columns), rows, note)


def _what_holds(best: int | None, first_nonlinear: int) -> str:
    """What a forecast is still good for, though the network leaves its linearisation."""
    rate = "The stable rate is that of the start"
    if best is None:
        return rate
    if best < first_nonlinear:
        return f"{rate}. The best step, {best:,}, comes earlier, and holds"
    return f"{rate}. The best step, {best:,}, is only a guide: check it with train(test=...)"
