"""`find_learning_rate` beside a grid search, a range test and the default rate.

The cases import the set-ups themselves, since torch would add to every other benchmark's memory.
"""

import functools
import math
from typing import Any, NamedTuple

import numpy as np

import ntkspec as ns
from benchmarks.harness import Row
from ntkspec.training.rate_finding.search import PROBE_STEPS

SEEDS, TUNING_SEEDS = (0, 1, 2), (10, 11)
GRID_RATES = 10  # a factor of 2 apart. A best rate at an end gets further ones, which cost nothing.
DEFAULT_RATE = 1e-3
WITHIN_POINTS, WITHIN_DB = 2, 1
# A range test raises the rate from step to step, and takes a share of that of the lowest loss.
# Of eight shares from 0.05 to 0.7, this one did best on the set-ups for tuning.
RANGE, SMOOTHING, RANGE_SHARE = np.geomspace(1e-5, 30, 200), 0.05, 0.2
METHODS = ("ours", "range test", "1e-3")


class Outcome(NamedTuple):
    """For one seed. `gaps` are each method's score less the grid's best; NaN if it diverged."""

    best_rate: float
    best: float
    rate: float
    gaps: list[float]
    cost: float


def range_test(setup: Any, optimizer: Any, seed: int) -> float:
    """The rate at which the smoothed loss was lowest."""
    losses = np.nan_to_num(setup.train(optimizer, RANGE, seed)[1], posinf=1e9)
    kept = (1 - SMOOTHING) ** np.arange(len(RANGE))
    return float(RANGE[(np.convolve(losses, kept)[: len(RANGE)] / kept.cumsum()).argmin()])


def outcome(setup: Any, optimizer: Any, lowest: float, seed: int) -> Outcome:
    """Each method's rate gets a whole run, like those of the grid."""
    from benchmarks.setups import STEPS

    score = functools.cache(lambda rate: setup.score(optimizer, rate, seed))
    rates = list(lowest * 2.0 ** np.arange(GRID_RATES))
    while (best := max(rates, key=lambda rate: np.nan_to_num(score(rate)))) in (
        rates[0],
        rates[-1],
    ):
        rates = [rates[0] / 2, *rates] if best == rates[0] else [*rates, 2 * rates[-1]]
    found = ns.find_learning_rate(
        setup.model(seed), setup.batches(seed), loss=setup.loss, optimizer=optimizer
    )
    tried = found.learning_rate, RANGE_SHARE * range_test(setup, optimizer, seed), DEFAULT_RATE
    passes = found.steps + PROBE_STEPS / 3  # A step of the probe goes forward twice.
    gaps = [score(rate) - score(best) for rate in tried]
    return Outcome(best, score(best), found.learning_rate, gaps, passes / (GRID_RATES * STEPS))


def compare(is_tuning: bool) -> list[Row]:
    """A row for each set-up and optimiser, with a gap for each seed; and two rows of counts."""
    import torch

    from benchmarks import setups

    torch.set_num_threads(1)
    rows, gaps, hits = [], [], []
    for name, setup in (setups.TUNING if is_tuning else setups.REPORTED).items():
        for label, (optimizer, lowest) in setups.OPTIMIZERS.items():
            seeds = TUNING_SEEDS if is_tuning else SEEDS
            found = [outcome(setup, optimizer, lowest, seed) for seed in seeds]
            by_seed = np.array([each.gaps for each in found])
            gaps.extend(by_seed)
            hits.extend(by_seed >= -(WITHIN_DB if setup.is_picture else WITHIN_POINTS))
            cells = (", ".join(map(_signed, column)) for column in by_seed.T)
            rows.append(
                {
                    "set-up": name,
                    "optimiser": label,
                    "best rate": f"{np.median([each.best_rate for each in found]):.2g}",
                    "our rate": f"{np.median([each.rate for each in found]):.2g}",
                    "best score": f"{np.mean([each.best for each in found]):.1f}",
                    **dict(zip(METHODS, cells, strict=True)),
                    "our cost": f"{max(each.cost for each in found):.1%}",
                }
            )
    counts = {"near the best": np.sum(hits, axis=0), "diverged": np.isnan(gaps).sum(axis=0)}
    for name, by_method in counts.items():
        cells = (f"{count} of {len(gaps)}" for count in by_method)
        rows.append({"set-up": name, **dict(zip(METHODS, cells, strict=True))})
    return rows


def _signed(gap: float) -> str:
    return "diverged" if math.isnan(gap) else f"{gap:+.1f}"


GROUPS = {
    "torch-rates": (
        "The score at a found rate less the grid's best, in points of accuracy or in dB, by seed",
        [(compare, False)],
    ),
    "torch-rates-tuning": ("The same on the set-ups that fixed the constants", [(compare, True)]),
}
