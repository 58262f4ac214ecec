"""`find_learning_rate`: a probe of how far a step moves the outputs, and short trials around it."""

import dataclasses
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from ntkspec.backend.arrays import PyTree
from ntkspec.boundary import arguments
from ntkspec.boundary.feedback import TrainingWarning, progress_bar, warn
from ntkspec.boundary.tables import Table, Tabular
from ntkspec.models import libraries
from ntkspec.models.model import Filter, Options, is_inexact
from ntkspec.objective import loaders, terms
from ntkspec.objective.objective import Objective, Recipe, objective_of
from ntkspec.tangents.building import module_for
from ntkspec.training.rate_finding.rehearsal import (
    Rehearsal,
    StepBatch,
    batches_of_arrays,
    batches_of_loader,
)

# The probe moves its rate towards that at which a step changes logits by this root mean square, or
# other outputs by this share of their targets' spread.
AIMED_CHANGE = 0.4
PROBE_STEPS, BOLD_STEPS, AVERAGED_STEPS = 25, 5, 8
FIRST_RATE = 1e-4
MOST_FALL, MOST_RISE = 10, 4  # in a bold step. Later ones take the square root.
# The probe starts again, at a rate so many times higher or lower, if its first step is far off.
RESTART_FACTOR, MOST_RESTARTS, FAR_BELOW = 100, 8, 1e-5

TRIAL_STEPS = 64
WARM_UP_SHARE, JUDGED_SHARE = 0.45, 0.2  # of a trial: its first steps, and its last
TRIALS, MOST_TRIALS = 5, 8  # The second holds only while no trial has lowered the loss.
BLOWN_UP = 100  # times the first loss
BROKEN_BELOW = 0.5  # of the best trial's progress
# A short trial favours too low a rate if the loss has soon settled, and too high a one if the
# network is slow to start. By the share of its progress that came after its peak, the best trial's
# rate is multiplied by between these factors. The probe's rate may move the result a little.
LATE_SHARES, CORRECTIONS, PROBES_SAY = (0.05, 0.7), (1.6, 0.25), 1.3
# The result keeps so far below a trial that broke, and below the highest that did not blow up: a
# short run survives about 1.8 times the rate from which a long one diverges.
BELOW_BROKEN, BELOW_SURVIVED = 2**1.5, 2


@dataclass(frozen=True, eq=False, repr=False)
class RateSearch(Tabular):
    """What `find_learning_rate` found, and what it saw.

    Attributes:
        name: The network's.
        learning_rate: The peak of a schedule with a warm-up.
        probed_rate: That at which a step moves the outputs by a usual amount.
        rates: The trials' peaks, lowest first.
        losses: The mean loss of each trial's last steps; inf where it blew up.
        halfway_losses: That of the steps about its peak.
        first_loss: That before any step.
        steps: How many were taken in all.
    """

    name: str
    learning_rate: float
    probed_rate: float
    rates: np.ndarray
    losses: np.ndarray
    halfway_losses: np.ndarray
    first_loss: float
    steps: int

    def table(self) -> Table:
        verdicts = _verdicts(self.losses, self.first_loss)
        note = (
            f"Use it as the peak of a schedule with a warm-up. A step moves the outputs by a usual "
            f"amount at {self.probed_rate:.2g}. The trials began at a loss of "
            f"{self.first_loss:.3g}, and all this took {self.steps:,} steps."
        )
        rows = list(zip(self.rates, self.losses, verdicts, strict=True))
        title = f"Learning rate of {self.name}: {self.learning_rate:.2g}"
        return Table(title, ["peak rate", "last loss", "trial"], rows, note)


def find_learning_rate(
    network: object,
    x: PyTree,
    y: ArrayLike | None = None,
    *,
    optimizer: Callable[..., Any],
    loss: str | Callable[[Any, Any], Any] = "squared",
    batch_size: int | None = None,
    trial_steps: int = TRIAL_STEPS,
    weights: ArrayLike | None = None,
    center: bool | None = None,
    width: int | None = None,
    seed: int = 0,
    dtype: DTypeLike | None = None,
    trainable: Filter | None = None,
    progress: bool | None = None,
) -> RateSearch:
    """Finds the peak learning rate of any optimiser, in about 350 steps on a copy of the network.

    A probe of 25 steps finds the rate at which a step moves the outputs by a usual amount. Up to
    five short trials, each with a warm-up and a decay, then look around that rate by factors of 2.
    The answer is the best trial's rate, corrected for its shortness, and kept well below any rate
    that broke one.

    Args:
        network: As for `curvature`, and so are all the arguments not listed here. It is trained in
            its own mode, and does not change.
        x: The inputs; or, with no `y`, a loader, of which `trial_steps` batches are read.
        optimizer: Makes an optimiser for a rate, without a schedule: `optimizer(rate)` in JAX, such
            as `optax.adamw`, and `optimizer(parameters, rate)` in PyTorch, such as
            `torch.optim.AdamW`. In PyTorch it may give a list of them.
        loss: Any loss, convex or not.
        batch_size: That of your loop, if `x` is no loader; all the points by default.
        trial_steps: The length of a trial. Raise it for a network that is slow to start learning.
        progress: Whether to show a bar; by default it appears in a terminal.

    Returns:
        A result with the `learning_rate`, which prints what the trials saw.

    Warns:
        TrainingWarning: If no trial lowered the loss.

    Example:
        >>> import numpy as np, optax
        >>> x = np.diag([1.0, 0.3, 0.1]) * 3**0.5  # Descent diverges from the rate 2.
        >>> found = ns.find_learning_rate((np.zeros(3), lambda w, x: x @ w), x, np.ones(3),
        ...                               optimizer=optax.sgd)
        >>> 0.5 < found.learning_rate < 2
        True
    """
    if not callable(optimizer):
        raise TypeError(
            f"optimizer is a {type(optimizer).__name__}, and must make one for a rate: pass "
            "optax.adamw or torch.optim.AdamW itself, or a function of the rate"
        )
    length = arguments.integer("trial_steps", trial_steps, 10)
    size = None if batch_size is None else arguments.integer("batch_size", batch_size, 1)
    options = Options(width=width, seed=seed, dtype=dtype, trainable=trainable, training=True)
    network = libraries.as_it_trains(network)
    if terms.find(x) is None and loaders.is_loader(x, y):
        arguments.refuse("applies to arrays, and not to a loader", weights=weights)
        loaded = loaders.first_batches(x, length, options.seed).with_batch_size(size)
        objective = loaded.objective(network, Recipe(loss=loss, center=center), options)
        batch_at = batches_of_loader(objective, loaded.sizes)
    else:
        objective = objective_of(network, x, y, options, weights=weights, loss=loss, center=center)
        batch_at = batches_of_arrays(objective, size)
    framework = module_for(objective.network.model, "ntkspec.training.rate_finding.{}")
    rehearsal = framework.REHEARSAL(objective, optimizer)
    with progress_bar(None, "learning rate", " steps", progress) as bar:
        search = _Search(rehearsal, batch_at, length, bar.update)
        return search.result()


class _Search:
    """The probe and the trials. Each starts from the user's network, on the same batches."""

    def __init__(
        self,
        rehearsal: Rehearsal,
        batch_at: Callable[[int], StepBatch],
        trial_steps: int,
        on_step: Callable[[], object],
    ) -> None:
        self._rehearsal, self._batch_at, self._on_step = rehearsal, batch_at, on_step
        self._steps, self._first_loss = 0, math.nan
        rising = round(WARM_UP_SHARE * trial_steps)
        falling = np.cos(np.linspace(0, np.pi / 2, trial_steps - rising)) ** 2
        self._schedule = np.append(np.linspace(0, 1, rising + 1)[1:], falling)

    def _step(self, step: int, rate: float, watches: bool = False) -> tuple[float, float]:
        if not step:
            self._rehearsal.restart(rate)
        found = self._rehearsal.step(self._batch_at(step), rate, watches)
        self._steps += 1
        self._on_step()
        if not step:
            if not math.isfinite(found.loss):
                raise ValueError("the loss is not finite before the first step")
            self._first_loss = found.loss
        return found

    def probe(self) -> float:
        """The rate at which a step moves the outputs by the change that is aimed at."""
        aim, rate = AIMED_CHANGE * _unit_of_outputs(self._rehearsal.objective), FIRST_RATE
        rates, restarts, has_moved = list[float](), 0, False
        while len(rates) < PROBE_STEPS:
            _, change = self._step(len(rates), rate, watches=True)
            is_thrown = not math.isfinite(change) or (not rates and change > MOST_FALL * aim)
            if is_thrown and len(rates) > AVERAGED_STEPS:
                break
            if is_thrown:
                if (restarts := restarts + 1) > MOST_RESTARTS:
                    raise ValueError(
                        f"even the rate {rate:.0e} ruins the outputs: is the gradient finite?"
                    )
                rate, rates = rate / RESTART_FACTOR, []
                continue
            if not rates and change < FAR_BELOW * aim and restarts < MOST_RESTARTS:
                rate, restarts = rate * RESTART_FACTOR, restarts + 1
                continue
            rates, has_moved = [*rates, rate], has_moved or change > 0
            factor = float(np.clip(aim / change, 1 / MOST_FALL, MOST_RISE)) if change else MOST_RISE
            rate *= factor if len(rates) <= BOLD_STEPS else math.sqrt(factor)
        if not has_moved:
            raise ValueError(
                "no step moves the outputs: their gradient is 0, or the optimiser is idle. "
                "ns.diagnose can tell which"
            )
        return math.exp(np.log(rates[-AVERAGED_STEPS:]).mean())

    def trial(self, peak: float) -> tuple[float, float]:
        """The mean loss of its last steps, and of as many about its peak."""
        losses = []
        for step, share in enumerate(self._schedule):
            losses.append(self._step(step, peak * share)[0])
            if not losses[-1] - losses[0] <= BLOWN_UP * abs(losses[0]):
                return math.inf, math.inf
        count = round(JUDGED_SHARE * len(losses))
        halfway = int(self._schedule.argmax()) - count // 2
        return float(np.mean(losses[-count:])), float(np.mean(losses[halfway : halfway + count]))

    def result(self) -> RateSearch:
        """Walks by factors of 2 from the probe's rate, until the trials surround the answer."""
        probed, losses = self.probe(), dict[int, tuple[float, float]]()
        budget, coming = self._steps + TRIALS * len(self._schedule), [0]
        while coming:
            losses[coming[0]] = self.trial(probed * 2.0 ** coming[0])
            tried = sorted(losses)
            last, halfway = np.transpose([losses[k] for k in tried])
            found = RateSearch(
                name=self._rehearsal.objective.network.model.name,
                learning_rate=math.nan,
                probed_rate=probed,
                rates=probed * 2.0 ** np.array(tried),
                losses=last,
                halfway_losses=halfway,
                first_loss=self._first_loss,
                steps=self._steps,
            )
            if not last.min() < self._first_loss:
                coming = [tried[0] - 2] if len(tried) < MOST_TRIALS else []
                continue
            best = tried[last.argmin()]
            coming = [k for k in (best - 1, best + 1) if k not in losses]
            if _wanted(found) > found.rates[-1] / BELOW_SURVIVED and np.isfinite(last[-1]):
                coming.append(tried[-1] + 1)
            if _wanted(found) < found.rates[0]:
                coming.append(tried[0] - 1)
            if self._steps + len(self._schedule) > budget:
                break
        return dataclasses.replace(found, learning_rate=_chosen(found))


def _unit_of_outputs(objective: Objective) -> float:
    """The spread of targets that are values of the outputs, and else 1, as for logits."""
    term = objective.terms[0]
    is_like_outputs = is_inexact(term.y) and term.y.size == term.network.layout.size
    if not is_like_outputs or objective.recipe.loss == "cross_entropy":
        return 1.0
    return float(np.concatenate([each.y for each in objective.terms], axis=None).std()) or 1.0


def _verdicts(losses: np.ndarray, first_loss: float) -> list[str]:
    best = int(losses.argmin())
    progress = first_loss - losses[best]

    def of(place: int, loss: float) -> str:
        if not math.isfinite(loss):
            return "blew up"
        if not progress > 0:
            return "no progress"
        if place <= best:
            return "best" if place == best else "slower"
        return "worse" if first_loss - loss >= BROKEN_BELOW * progress else "broke"

    return [of(place, loss) for place, loss in enumerate(losses)]


def _wanted(found: RateSearch) -> float:
    """The rate for a long run, from the best trial and the probe."""
    best = found.losses.argmin()
    late = (found.halfway_losses - found.losses[best])[best] / (
        found.first_loss - found.losses[best]
    )
    centre = found.rates[best] * math.exp(np.interp(late, LATE_SHARES, np.log(CORRECTIONS)))
    return float(np.clip(found.probed_rate, centre / PROBES_SAY, centre * PROBES_SAY))


def _chosen(found: RateSearch) -> float:
    """That rate, as far as the trials show it to be safe."""
    verdicts = np.array(_verdicts(found.losses, found.first_loss))
    if "best" not in verdicts:
        warn(
            f"no trial lowered the loss from {found.first_loss:.3g}, so the rate is a guess: raise "
            "trial_steps, or ask ns.diagnose what keeps the network from learning",
            TrainingWarning,
        )
        return float(found.rates[found.losses.argmin()] / BELOW_SURVIVED)
    survived = found.rates[np.isfinite(found.losses)].max()
    broken = found.rates[verdicts == "broke"].min(initial=math.inf)
    return float(min(_wanted(found), survived / BELOW_SURVIVED, broken / BELOW_BROKEN))
