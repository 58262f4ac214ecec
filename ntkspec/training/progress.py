"""A run under way. Python runs between chunks of steps only, for progress, Ctrl-C, steering and
the losses on all the points."""

import time
from collections.abc import Callable, Sequence

import jax
import numpy as np
from tqdm import tqdm

from ntkspec.backend import placement
from ntkspec.backend.arrays import Leaves
from ntkspec.training.batches import Sampler
from ntkspec.training.loop import CHUNK, Loop, Problem
from ntkspec.training.outcome import SPIKE, Outcome

SECONDS_PER_CHUNK = 0.25
# On a CPU each chunk maps its temporaries anew, which takes as long as a few steps of a large
# network. So a chunk gets this many steps, as far as Ctrl-C can be left waiting.
FEWEST_STEPS = 64
LONGEST_SECONDS = 3.0


class Pace:
    """Sizes the chunks so that each takes about `SECONDS_PER_CHUNK`, or longer for slow steps."""

    def __init__(self) -> None:
        self._size, self._started = 1, 0.0

    def start(self) -> int:
        """Starts the clock, and gives the steps for this chunk."""
        self._started = time.perf_counter()
        return self._size

    def stop(self, taken: int) -> None:
        """Stops it after `taken` steps."""
        if jax.process_count() > 1:  # Every process must make the same calls, whatever its clock.
            self._size = min(4 * self._size, CHUNK)
        else:
            rate = taken / (time.perf_counter() - self._started)
            wanted = np.clip(FEWEST_STEPS, rate * SECONDS_PER_CHUNK, rate * LONGEST_SECONDS)
            self._size = int(np.clip(wanted, 1, min(16 * self._size, CHUNK)))


class Progress:
    """The run of a `Problem` that is on its devices. Call everything under `loop.working`."""

    def __init__(self, loop: Loop, problem: Problem) -> None:
        self.loop, self.step = loop, 0
        self._problem, self._state = loop.begin(problem)
        objective, plan = loop.evaluation.objective, loop.plan
        self._threshold = plan.threshold(objective)
        self._samplers = [
            Sampler(objective, i, size)
            if (size := plan.points_in_a_step(each)) < each.points
            else None
            for i, each in enumerate(objective.networks)
        ]
        self._history: list[np.ndarray] = []

    def parameters(self) -> Leaves:
        """The trained leaves now, on the devices."""
        return self.loop.parameters(self._problem, self._state)

    def finish(self, bar: tqdm, checks: Sequence[Callable[[], None]] = ()) -> Outcome:
        """Goes on to the end. `checks` are called at the first step, the last, and between."""
        plan, pace, checked, has_ended = self.loop.plan, Pace(), None, False
        if self.loop.has_minibatches and np.isfinite(self._threshold):
            checks = [self._apply_stopping_rule, *checks]
        every = plan.check_every if checks else plan.steps + 1
        refresh_every = self.loop.steering.every or plan.steps + 1
        while True:
            before = self.step
            if before != checked and (has_ended or before % every == 0):
                checked = before
                for check in checks:
                    check()
            if has_ended:
                return self._outcome()
            if self.loop.steering.every and before % refresh_every == 0 and before < plan.steps:
                self._refresh()
            until_due = min(period - before % period for period in (every, refresh_every))
            count = min(pace.start(), until_due, plan.steps + 1 - before, self.loop.chunk)
            has_ended = self._advance(count)
            pace.stop(count)
            bar.update(self.step - before)

    def _refresh(self) -> None:
        trained = placement.gather(self.parameters())
        data = self.loop.steering.refreshed(self._problem.data, trained, self.step)
        self._problem = self._problem._replace(data=data)

    def _advance(self, count: int) -> bool:
        """Takes that many turns, and says whether the run has ended."""
        batches = [each and each.take(count, padded_to=self.loop.chunk) for each in self._samplers]
        state, records, _ = self.loop.advance(self._problem, self._state, np.uint32(count), batches)
        step, has_ended, records = placement.gather((state.step, state.has_ended, records))
        turns = step - self.step + 1 if has_ended else count
        self._history.append(records[:turns].copy())
        self._state, self.step = state, int(step)
        return bool(has_ended)

    def _whole_loss(self, trained: Leaves) -> float:
        return float(placement.gather(self.loop.evaluation.loss(self._problem.data, trained)))

    def _apply_stopping_rule(self) -> None:
        """Ends a run on minibatches here, if the loss on all the points is low enough."""
        if self._whole_loss(self.parameters()) <= self._threshold:
            self._problem = self._problem._replace(threshold=np.asarray(np.inf, self.loop.dtype))

    def _outcome(self) -> Outcome:
        records, whole_losses = np.concatenate(self._history), None
        if self.loop.has_minibatches:
            # One batch proves little, so all the points decide whether a rise was real.
            first, last = records[0, 0], records[-len(records) // 10 :, 0].mean()
            ends = self._problem.data.start, self.parameters()
            has_risen = not last <= SPIKE * first
            whole_losses = np.array(list(map(self._whole_loss, ends)) if has_risen else [first])
        return Outcome.of(self.loop, self._problem, self._state, records, whole_losses)
