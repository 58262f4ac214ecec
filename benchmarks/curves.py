"""A solver's error against wall time."""

import contextlib
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

Watch = Callable[[int, Any], None]


class Curve(NamedTuple):
    """A run's errors, and the seconds from its call to each."""

    seconds: np.ndarray
    errors: np.ndarray

    def error_at(self, seconds: float) -> float:
        """The lowest so far; that of the start, if it is still compiling."""
        return float(np.nanmin(self.errors[self.seconds <= seconds]))

    def seconds_to(self, error: float) -> float:
        """Infinite if it never got there."""
        return float(self.seconds[self.errors <= error].min(initial=np.inf))


def follow(
    solve: Callable[[Watch], Any],
    start: Any,
    errors: Callable[[Sequence[Any]], np.ndarray],
    limit: float,
    spacing: float = 0.0,
) -> Curve:
    """Times a solver, and finds its errors afterwards.

    Args:
        solve: Takes a function, which it calls with each step's number and parameters.
        start: The initial parameters.
        errors: Of a list of parameters.
        limit: The seconds after which the solver is stopped.
        spacing: The least seconds between two points of the curve.
    """
    seconds, iterates = [0.0], [start]

    def watch(_: int, params: Any) -> None:
        now = time.perf_counter() - started
        if now >= min(seconds[-1] + spacing, limit):
            iterates.append(jax.tree.map(np.array, params))
            seconds.append(time.perf_counter() - started)
        if now > limit:
            raise TimeoutError

    started = time.perf_counter()
    with contextlib.suppress(TimeoutError):
        solve(watch)
    return Curve(np.array(seconds), errors(iterates))
