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

from ntkspec import arguments
from ntkspec.feedback import SpectrumWarning, TrainingWarning, warn
from ntkspec.networks.linearised import Linearised
from ntkspec.spectral.lanczos import Rows
from ntkspec.tables import Table, Tabular
from ntkspec.theory.dynamics import Dynamics
from ntkspec.theory.krylov import Curves, Krylov
from ntkspec.theory.momentum import describe_rule, dynamics_of

MAX_STEPS, MOST_PRODUCTS = 10**12, 2000
REPORTED_STEPS, SEARCHED_STEPS = 110, 1000
# `rtol` is relative to each loss, but to no less than this share of the first one.
LOSS_FLOOR = 1e-9
LAZY_BELOW = 0.1
LOOKS_AT_NONLINEARITY = 6  # that decide whether to warn of it
TABLE_ROWS = 12
ADAM_NOTE = (
    "Rough: Adam's preconditioner is frozen, its momentum starts from rest, and any weight decay "
    "is left out. Real Adam keeps adapting."
)


@dataclass(frozen=True)
class Rule:
    """What is forecast.

    Attributes:
        learning_rate: As optax takes it.
        momentum: Likewise.
        nesterov: Likewise.
        steps: The last one.
        rtol: The solver's error that is wanted, as a share of each loss.
        scale: The training loss over its mean: the number of points, if it sums over them.
        test_scale: The same for the held-out loss.
        is_adam: Whether momentum averages the gradients, as Adam's does, and does not sum them.
    """

    learning_rate: float
    momentum: float
    nesterov: bool
    steps: int
    rtol: float
    scale: int
    test_scale: int
    is_adam: bool

    def __post_init__(self) -> None:
        put = functools.partial(object.__setattr__, self)
        put("learning_rate", arguments.number("learning_rate", self.learning_rate))
        put("momentum", arguments.number("momentum", self.momentum, zero=True, below=1))
        put("nesterov", arguments.flag("nesterov", self.nesterov))
        put("steps", arguments.integer("steps", self.steps, 0, MAX_STEPS))
        put("rtol", arguments.number("rtol", self.rtol, below=1))

    @property
    def dynamics(self) -> Dynamics:
        """On the eigenvalues of the mean loss."""
        scale = self.scale * (1 - self.momentum if self.is_adam else 1)
        return dynamics_of(self.learning_rate, self.momentum, self.nesterov, scale=scale)

    @property
    def spaced_steps(self) -> np.ndarray:
        """Step 0, and about 100 by ratio up to the last."""
        return _by_ratio(self.steps, REPORTED_STEPS)

    def limit(self, largest: float) -> float:
        """The rate at which the mode of that eigenvalue stops decaying."""
        return self.dynamics.limit(math.log(largest)) if largest > 0 else math.inf

    def require_stable(self, largest: float) -> None:
        """Refuses a rate at or above the limit."""
        if largest > 0:
            self.dynamics.require_stable(math.log(largest), "the kernel's top mode")

    def unmet(self, curves: Curves) -> np.ndarray:
        """At which steps the solver's error is above `rtol`, and shows above the rounding."""
        allowed = self.rtol * np.maximum(curves.losses, LOSS_FLOOR * curves.losses[:, :1])
        return (curves.solver_errors > np.maximum(allowed, curves.rounding_errors)).any(axis=0)


def _by_ratio(last: int, count: int) -> np.ndarray:
    spaced = np.geomspace(1, max(last, 1), count).round().astype(np.int64)
    return np.unique(np.append(0, np.minimum(spaced, last)))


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
        has_test = bool(krylov.test_targets.size)
        best = _best_step(krylov, rule) if has_test else None
        steps = np.union1d(rule.spaced_steps, best or 0)
        curves = krylov.curves(rule.dynamics, steps)
        scales = np.array([[rule.scale], [rule.test_scale]])
        losses, test_losses = scales * curves.losses
        result = cls(
            name=name,
            steps=steps,
            losses=losses,
            test_losses=test_losses if has_test else np.zeros(0),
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
        if (step := result.first_nonlinear_step()) is not None:
            warn(
                f"distrust this forecast from step {step:,}: by then the real network is over "
                f"{LAZY_BELOW:.0%} of the target away from its linearisation (see `nonlinearity`). "
                "A wider network, or a smaller target, stays closer",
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
        and no bound on it. It costs a pass over the points for each step. It is 0 for a kernel,
        and NaN under a new rule for a forecast from a file.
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
        """The losses at a few of the steps."""
        spread = np.linspace(0, len(self.steps) - 1, TABLE_ROWS).round().astype(int)
        shown = np.union1d(spread, np.searchsorted(self.steps, self.best_step or 0))
        columns = {"step": self.steps, "loss": self.losses}
        notes = [f"Stable below the rate {self.max_learning_rate:.4g}."]
        if self.best_step is not None:
            columns["held-out loss"] = self.test_losses
            end = ", the last" if self.best_step == self.rule.steps else ""
            notes.append(f"The held-out loss is lowest at step {self.best_step:,}{end}.")
        columns["error"] = np.array([f"{error:.0e}" for error in self.errors])
        rows = list(zip(*(column[shown].tolist() for column in columns.values()), strict=True))
        rule = describe_rule(self.learning_rate, self.momentum, self.rule.nesterov)
        title = f"Forecast of {self.name} at {rule}"
        note = " ".join(notes) + f"\n{ADAM_NOTE}" * self.rule.is_adam
        return Table(title, list(columns), rows, note)


def _best_step(krylov: Krylov, rule: Rule) -> int:
    """From steps spaced by ratio, and then ever finer ones around the best so far."""
    steps = _by_ratio(rule.steps, SEARCHED_STEPS)
    while True:
        best = int(krylov.test_losses(rule.dynamics, steps).argmin())
        low, high = steps[max(best - 1, 0)], steps[min(best + 1, len(steps) - 1)]
        if steps[best] - low <= 1 and high - steps[best] <= 1:
            return int(steps[best])
        steps = np.union1d(
            np.linspace(low, high, REPORTED_STEPS).round().astype(np.int64), steps[best]
        )
