"""What the jitted loops share. Python runs between chunks of steps only, for progress, Ctrl-C
and the losses on all the points."""

import time
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import jax
import numpy as np
from tqdm import tqdm

from ntkspec.backend.arrays import Leaves

CHUNK = 1024
SECONDS_PER_CHUNK = 0.25
# On a CPU each chunk maps its temporaries anew, which takes as long as a few steps of a large
# network. So a chunk gets this many steps, as far as Ctrl-C can be left waiting.
FEWEST_STEPS, LONGEST_SECONDS = 64, 3.0
# A spike that recovers reaches a loss of about the width, however small the target.
RUNAWAY = 1e12
# A run whose loss rose by this factor, and did not come back, has diverged too.
SPIKE = 10
# Sums whose order varies, as a GPU's do, can move the outputs by several of their roundings.
ROUNDINGS_OF_NOISE = 10
# A loop holds the state that it was given and the one that it makes, and temporaries as large.
STATES_HELD = 3
STATUSES = CONVERGED, STEP_CAP, DIVERGED = "converged", "step_cap", "diverged"


class Outcome(NamedTuple):
    """A finished run, on the host.

    Attributes:
        losses: From step 0.
        projections: The residual's, on each probe, at the same steps.
        status: Why it stopped.
        offset_size: The root mean square of the initial outputs, if they were subtracted.
    """

    losses: np.ndarray
    projections: np.ndarray
    status: str
    offset_size: float


def noise_floor(output_size: float, rounding: float, total_weight: float) -> float:
    """The loss that rounding alone can give outputs of that size. A rise to it is no spike."""
    return total_weight * (ROUNDINGS_OF_NOISE * rounding * output_size) ** 2 / 2


class Progress(Protocol):
    """A run under way."""

    step: int

    def advance(self, until: int) -> None:
        """Steps on to `until`, at most `CHUNK` away, unless the run ends before that."""

    def parameters(self) -> Leaves:
        """The trained leaves now, on the host."""

    def outcome(self) -> Outcome:
        """How it went."""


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


def drive(
    progress: Progress,
    steps: int,
    bar: tqdm,
    checks: Sequence[Callable[[], None]] = (),
    check_every: int = 1,
) -> None:
    """Advances until the run ends. `checks` are called at the first step, the last, and between."""
    pace, checked, ended = Pace(), None, False
    while True:
        done, ended = progress.step, ended or progress.step == steps
        if done != checked and (ended or done % check_every == 0):
            checked = done
            for check in checks:
                check()
        if ended:
            return
        next_check = (done // check_every + 1) * check_every if checks else steps
        until = min(done + pace.start(), next_check, steps)
        progress.advance(until)
        pace.stop(until - done)
        bar.update(progress.step - done)
        ended = progress.step < until
