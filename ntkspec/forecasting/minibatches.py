"""`Minibatches`: expected losses, outputs and the largest stable rate, from shuffled runs.

Features that lack a share of the kernel's trace lack up to that share of the batches' noise. They
are then run twice: as they are, and with the noise raised to that of the whole trace. The forecast
is midway, and the gap between the two counts as error. So does the faster learning that the missed
modes would give, since a point is drawn again only when its last step in them has faded.
"""

import functools
import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy import ndimage

from ntkspec.backend.precision import TINY
from ntkspec.boundary.feedback import SpectrumWarning, progress_bar, warn
from ntkspec.forecasting.ensemble import STEPS_BETWEEN_SPLITS, Ensemble, Sampling
from ntkspec.forecasting.features import Features
from ntkspec.forecasting.krylov import NEIGHBOURING_STEPS, Curves, Krylov, reported_steps
from ntkspec.theory.dynamics import Dynamics, spread_steps
from ntkspec.theory.momentum import dynamics_of

GROUPS = 16
STANDARD_ERRORS = 4  # in `errors`, so that they hold at all of a hundred steps
# There are as many runs as read this many entries of the features, within the bounds below.
ENTRIES_FOR_CURVES, ENTRIES_FOR_A_TRIAL = 2**29, 2**26
MOST_RUNS_IN_A_GROUP = 128
FEWEST_TRIAL_RUNS, MOST_TRIAL_RUNS = 8, 256
PASSES_OVER_A_STATE = 4  # in a step, beside reading its batch
SEARCHED_STEPS = 300

# A trial of a rate has three windows, each of whole epochs. The first lets the runs settle.
FEWEST_STEPS_IN_A_WINDOW = 128
MEMORIES_IN_A_WINDOW = 10  # of 1 / (1 − momentum) steps
DECISIVE_CHANGE = 1e12  # in the energy, which ends a trial early
LIMIT_WITHIN = 0.025

NEAR_THE_LIMIT = 0.85  # of the largest rate
ROUGH_ABOVE = 0.25  # of the loss


@dataclass(frozen=True, eq=False)
class Minibatches:
    """Batches of `batch_size` from each term of the `features`; `progress` as in `forecast`."""

    features: Features
    batch_size: int
    weight_decay: float
    progress: bool | None = None

    @functools.cached_property
    def _self_steps(self) -> tuple[float, float]:
        """How much of its residual a drawn row removes at rate 1: by Φ, and by what Φ lacks."""
        kept, missed = 0.0, 0.0
        for rows, trace in zip(self.features.terms, self.features.missed, strict=True):
            if len(rows) > self.batch_size:
                in_a_batch = self.batch_size * rows.shape[1]
                kept += np.sum(rows[..., : self.features.rank] ** 2) / in_a_batch
                missed += trace / in_a_batch
        return kept, missed

    @property
    def _gains(self) -> list[float]:
        """What the noise is multiplied by: 1, and then what makes up for any missed trace."""
        kept, missed = self._self_steps
        return [1.0, math.sqrt(1 + missed / kept)] if kept and missed else [1.0]

    def _sampling(self, gain: float) -> Sampling:
        return Sampling(self.batch_size, self.weight_decay, gain)

    def _affordable_runs(self, entries: int, steps: int) -> int:
        """How many runs of that many steps read so many entries."""
        terms, columns = self.features.terms, self.features.columns
        in_a_step = sum(rows[: self.batch_size].size for rows in terms)
        in_a_step += PASSES_OVER_A_STATE * columns * terms[0].shape[-1]
        return entries // (steps * in_a_step + sum(rows.size for rows in terms))

    def limit(self, dynamics: Dynamics, full_batch_limit: float) -> float:
        """The rate from which the expected loss grows, up to that of the full batch."""
        rule = f"batch {self.batch_size}, momentum {dynamics.momentum}, {dynamics.nesterov}"
        if rule not in self.features.limits:
            self.features.limits[rule] = self._bisected_limit(dynamics, full_batch_limit)
        return min(self.features.limits[rule], full_batch_limit)

    def _bisected_limit(self, dynamics: Dynamics, full_batch_limit: float) -> float:
        if not self.features.rank:
            return math.inf
        grows = functools.partial(self._grows, dynamics)
        low, high = full_batch_limit / 2, full_batch_limit
        while grows(low):
            low, high = low / 2, low
        while high > (1 + LIMIT_WITHIN) * low:
            middle = low * math.sqrt(high / low)
            low, high = (low, middle) if grows(middle) else (middle, high)
        return high

    def _grows(self, dynamics: Dynamics, rate: float) -> bool:
        """Whether the expected energy of runs without targets grows at this rate."""
        epoch = self.features.epoch(self.batch_size)
        fewest = max(FEWEST_STEPS_IN_A_WINDOW, MEMORIES_IN_A_WINDOW / (1 - dynamics.momentum))
        window = epoch * math.ceil(fewest / epoch)
        affordable = self._affordable_runs(ENTRIES_FOR_A_TRIAL, 3 * window)
        shape = 1, int(np.clip(affordable, FEWEST_TRIAL_RUNS, MOST_TRIAL_RUNS))
        rule = dynamics_of(rate, dynamics.momentum, dynamics.nesterov)
        sampling = self._sampling(self._gains[-1])
        runs = Ensemble(self.features, sampling, rule, shape, has_targets=False)
        first, log_changes = runs.mean(runs.energies()).item(), np.zeros(3)
        for step in range(3 * window):
            runs.advance(rate)
            if step % window % STEPS_BETWEEN_SPLITS == 0:
                change = runs.mean(runs.energies()).item() / first
                if not 1 / DECISIVE_CHANGE < change < DECISIVE_CHANGE:
                    return not change < 1
                log_changes[step // window] += math.log(change)
        return bool(log_changes[2] > log_changes[1])

    def _followed(
        self,
        read: Callable[[Ensemble], np.ndarray],
        dynamics: Dynamics,
        steps: np.ndarray,
        gain: float,
        shape: tuple[int, int],
    ) -> np.ndarray:
        """Each group's mean of what is read at some rising steps, (steps, groups, ...)."""
        runs = Ensemble(self.features, self._sampling(gain), dynamics, shape)
        rates, means = dynamics.rates_until(steps[-1]), []
        with progress_bar(len(rates), "forecast", " steps", self.progress) as bar:
            for start, stop in itertools.pairwise([0, *steps]):
                for rate in rates[start:stop]:
                    runs.advance(rate)
                    bar.update()
                means.append(read(runs))
        return np.array(means)

    def _shape(self, last_step: int) -> tuple[int, int]:
        affordable = self._affordable_runs(ENTRIES_FOR_CURVES, last_step) // GROUPS
        return GROUPS, int(np.clip(affordable, 1, MOST_RUNS_IN_A_GROUP))

    def curves(
        self, krylov: Krylov, dynamics: Dynamics, last_step: int
    ) -> tuple[np.ndarray, int | None, Curves]:
        """The steps to report, the best among them, and the expected losses at those."""
        searched = spread_steps(last_step + 1, SEARCHED_STEPS)
        searched = np.union1d(searched, reported_steps(last_step))

        def read(runs: Ensemble) -> np.ndarray:
            """In the order of `Curves`."""
            held_out, *terms = runs.mean(runs.losses()).T
            return np.column_stack([sum(terms), held_out, *(terms if krylov.terms else [])])

        shape = self._shape(last_step)
        by_gain = np.array(
            [self._followed(read, dynamics, searched, gain, shape) for gain in self._gains]
        ).transpose(0, 2, 3, 1)  # (gains, groups, losses, steps)
        best = None
        if krylov.held_out.layouts:
            best = int(searched[by_gain.mean(axis=(0, 1))[1].argmin()])
        steps = reported_steps(last_step, best)
        by_gain = by_gain[..., np.searchsorted(searched, steps)]

        losses, full_batch = by_gain.mean(axis=(0, 1)), krylov.curves(dynamics, steps)
        shares = by_gain / (losses + TINY)[None, None]
        spread = STANDARD_ERRORS * shares.mean(axis=0).std(axis=0, ddof=1) / math.sqrt(GROUPS)
        spread += np.ptp(shares.mean(axis=1), axis=0)
        # Both can be small by chance at one step, so neighbouring steps count too.
        errors = losses * ndimage.maximum_filter1d(spread, 2 * NEIGHBOURING_STEPS + 1)
        if self.features.missed.any():  # Truncation also shows on the full batch, which is known.
            quiet = self._followed(read, dynamics, steps, 0.0, (1, 1))[:, 0].T
            errors += np.abs(quiet - full_batch.losses) + full_batch.solver_errors
            speed = 1 + self._self_steps[1] * dynamics.learning_rate / (1 - dynamics.momentum)
            slower = [np.interp(steps / speed, steps, curve) for curve in full_batch.losses]
            errors += np.abs(slower - full_batch.losses)
        curves = Curves(losses, errors, full_batch.rounding_errors)
        self._warn(curves, steps, dynamics, dynamics.limit(krylov.log_top))
        return steps, best, curves

    def _warn(
        self, curves: Curves, steps: np.ndarray, dynamics: Dynamics, full_batch_limit: float
    ) -> None:
        share = dynamics.learning_rate / self.limit(dynamics, full_batch_limit)
        is_rough = curves.solver_errors.max(axis=0) > ROUGH_ABOVE * curves.floored.max(axis=0)
        if share > NEAR_THE_LIMIT:
            warn(
                f"the rate is {share:.0%} of the largest for batches of {self.batch_size:,}. There "
                "a few rare orders carry the expected loss, which may be off by more than `errors` "
                f"says: stay below {NEAR_THE_LIMIT:.0%}",
                SpectrumWarning,
            )
        elif is_rough.any():
            kept, missed = self._self_steps
            lacking = (
                f", and {missed / (kept + missed + TINY):.0%} of the kernel's trace is left out"
            )
            cause = lacking if missed else ""
            warn(
                f"at step {steps[is_rough][0]:,}, the forecast's error first passes "
                f"{ROUGH_ABOVE:.0%} of the loss: see `errors`. Its runs differ widely{cause}. A "
                "lower rate or a larger batch has less noise, and fewer steps allow more runs",
                SpectrumWarning,
            )

    def test_outputs(
        self, krylov: Krylov, dynamics: Dynamics, last_step: int, steps: np.ndarray
    ) -> np.ndarray:
        """The mean held-out outputs of the runs behind `curves`, (steps, held-out rows)."""
        rising, places = np.unique(steps, return_inverse=True)

        def read(runs: Ensemble) -> np.ndarray:
            return runs.mean(runs.states).mean(axis=0)

        shape = self._shape(last_step)
        by_gain = [self._followed(read, dynamics, rising, gain, shape) for gain in self._gains]
        residuals = self.features.held_out @ np.mean(by_gain, axis=0).mT
        return krylov.held_out.targets[None] + residuals.reshape(len(rising), -1)[places]
