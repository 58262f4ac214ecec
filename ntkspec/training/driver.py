"""The driver of any run: progress, held-out losses, callbacks and interrupts."""

import abc
import contextlib
from collections.abc import Callable

from tqdm import tqdm

from ntkspec.backend.arrays import Leaves
from ntkspec.objective.objective import Objective
from ntkspec.tangents.linearisation import Linearisation
from ntkspec.training.plan import Plan
from ntkspec.training.run import INTERRUPTED, Outcome, Run, run_of


class Method(abc.ABC):
    """An optimiser under way. An exception at any moment leaves it at some whole step.

    Attributes:
        objective: What it minimises.
        plan: Its steps, batches and stopping rule.
    """

    objective: Objective
    plan: Plan

    @property
    @abc.abstractmethod
    def step(self) -> int:
        """How many updates it has made."""

    @property
    @abc.abstractmethod
    def has_ended(self) -> bool:
        """Whether it has taken its last loss."""

    @abc.abstractmethod
    def advance(self, most: int) -> None:
        """Makes up to that many updates, and fewer if they would keep Ctrl-C waiting."""

    @abc.abstractmethod
    def stop(self) -> None:
        """Ends it at its present step."""

    @abc.abstractmethod
    def parameters(self) -> Leaves:
        """The trained leaves that it would end with now, on the host."""

    def state(self) -> Leaves:
        """The leaves that the network itself has written to by now, on the host."""
        return self.objective.network.variables.state

    @abc.abstractmethod
    def outcome(self) -> Outcome:
        """How it went, once it has ended."""


def drive(method: Method, held_out: Objective | None, bar: tqdm) -> tuple[Run, Outcome]:
    """Runs a method to its end. Any exception goes on, with the run so far as its `run`."""
    objective, plan, tests = method.objective, method.plan, dict[int, float]()
    held_out_loss = None if held_out is None else loss_at(held_out)
    is_watched = held_out is not None or plan.callback is not None
    every, looked_at = plan.check_every if is_watched else plan.steps + 1, None

    def look(is_last: bool) -> None:
        nonlocal looked_at
        if is_watched and method.step != looked_at and (is_last or method.step % every == 0):
            looked_at, trained = method.step, method.parameters()
            if held_out_loss is not None:
                tests[method.step] = held_out_loss(trained, method.state())
            if plan.callback is not None:
                plan.callback(method.step, objective.network.present(trained, method.state()))

    try:
        look(is_last=False)
        while not method.has_ended:
            before = method.step
            method.advance(every - before % every)
            bar.update(method.step - before)
            look(is_last=method.has_ended)
        outcome = method.outcome()
        return run_of(objective, method.parameters(), method.state(), outcome, tests), outcome
    except BaseException as error:
        error.run = None  # type: ignore[attr-defined]
        with contextlib.suppress(Exception):  # What ended the run may also stop its last loss.
            method.stop()
            trained, outcome = method.parameters(), method.outcome()._replace(status=INTERRUPTED)
            if held_out_loss is not None:
                tests[method.step] = held_out_loss(trained, method.state())
            run = run_of(objective, trained, method.state(), outcome, tests)
            error.run = run  # type: ignore[attr-defined]
            error.add_note(
                f"The run up to step {method.step:,} is this exception's `run`: at a prompt, "
                "sys.last_value.run"
            )
        raise


def loss_at(objective: Objective) -> Callable[[Leaves, Leaves], float]:
    """What gives its loss at any parameters and state, in full precision."""
    linearisation = Linearisation(objective.networks)
    offsets = objective.offsets(linearisation)

    def loss(trained: Leaves, state: Leaves) -> float:
        now = linearisation
        if state:
            fixed = objective.network.variables.with_state(state).fixed
            now = linearisation.using(linearisation.jacobian.with_fixed(fixed))
        return objective.loss_of(now.outputs(trained) - offsets)

    return loss
