"""What the two jitted loops share. Python runs between chunks of steps only, for progress, Ctrl-C
and the losses on all the points."""

import time
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import jax
import numpy as np
from tqdm import tqdm

from ntkspec.arrays import Leaves

CHUNK = 1024
SECONDS_PER_CHUNK = 0.25
# A spike that recovers reaches a loss of about the width, however small the target.
RUNAWAY = 1e12
# A run whose loss rose by this factor, and did not come back, has diverged too.
SPIKE = 10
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


class Progress(Protocol):
    """One run, or several side by side, under way."""

    @property
    def step(self) -> int:
        """The steps that the furthest has taken."""

    def advance(self, until: int) -> None:
        """Steps on to `until`, at most `CHUNK` away, unless a run ends before that."""

    def parameters(self) -> Leaves:
        """The trained leaves now, on the host."""

    def outcomes(self) -> list[Outcome]:
        """One for each run."""


def drive(
    progress: Progress,
    steps: int,
    bar: tqdm,
    checks: Sequence[Callable[[], None]] = (),
    check_every: int = 1,
) -> None:
    """Advances until all runs end. `checks` are called at the first step, the last, and between."""
    size, checked, ended = 1, None, False
    while True:
        done, ended = progress.step, ended or progress.step == steps
        if done != checked and (ended or done % check_every == 0):
            checked = done
            for check in checks:
                check()
        if ended:
            return
        next_check = (done // check_every + 1) * check_every if checks else steps
        until = min(done + size, next_check, steps)
        started = time.perf_counter()
        progress.advance(until)
        bar.update(progress.step - done)
        ended = progress.step < until
        if jax.process_count() > 1:  # Every process must make the same calls, whatever its clock.
            size = min(4 * size, CHUNK)
        else:
            affordable = (until - done) * SECONDS_PER_CHUNK / (time.perf_counter() - started)
            size = int(np.clip(affordable, 1, min(16 * size, CHUNK)))
