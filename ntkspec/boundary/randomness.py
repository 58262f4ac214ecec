"""Running a user's code on random numbers of our own, so that theirs stay as they are."""

import contextlib
import random
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np


class Source(NamedTuple):
    """A generator of random numbers. Its states can be compared."""

    state: Callable[[], Any]
    restore: Callable[[Any], object]
    seed: Callable[[int], object]


def _state_of_numpy() -> tuple[Any, ...]:
    name, keys, *rest = np.random.get_state()  # noqa: NPY002
    return name, tuple(np.asarray(keys).tolist()), *rest


GLOBAL_SOURCES = (
    Source(random.getstate, random.setstate, random.seed),
    Source(_state_of_numpy, np.random.set_state, np.random.seed),
)


@contextlib.contextmanager
def seeded(seed: int, sources: Iterable[Source]) -> Iterator[Callable[[], bool]]:
    """Seeds those and Python's and NumPy's for a while. Yields what tells if any has been used."""
    every = [*GLOBAL_SOURCES, *sources]
    seeds = np.random.SeedSequence(seed).generate_state(len(every)).tolist()
    with contextlib.ExitStack() as afterwards:
        for source, its_seed in zip(every, seeds, strict=True):
            afterwards.callback(source.restore, source.state())
            source.seed(its_seed)
        fresh = [source.state() for source in every]
        yield lambda: fresh != [source.state() for source in every]
