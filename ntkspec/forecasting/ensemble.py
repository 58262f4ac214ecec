"""`Ensemble`: many runs of a linear model on shuffled minibatches, side by side.

At a high rate a few unlucky orders carry most of the expected loss, and a plain mean of runs misses
them. So each run has a probability, as in the weighted ensemble method: a run with a large part of
the expected loss is split in two, and a pair with a small part is merged. That changes no
expectation. Runs are split and merged within independent groups, whose spread gives the error.
"""

import math
from typing import NamedTuple

import numpy as np

from ntkspec.forecasting.features import Features
from ntkspec.linalg.operator import cut
from ntkspec.theory.dynamics import Dynamics

STEPS_BETWEEN_SPLITS = 8  # or an epoch's, if that is fewer
SPLIT_ABOVE = 2  # times the part of the pair that is merged to make room
ENTRIES_IN_CACHE = 2**16


class Sampling(NamedTuple):
    """How gradients are drawn.

    Attributes:
        batch_size: The points of each term in a step.
        weight_decay: What the parameters are multiplied by, to be added to the gradient.
        gain: What a batch's departure from the full gradient is multiplied by; 1 in a real run.
    """

    batch_size: int
    weight_decay: float
    gain: float = 1.0


class Ensemble:
    """Runs under `optax.sgd`, on batches as `train` draws them.

    Attributes:
        states: Each run's [θ; u I; −I] of `Features`, transposed: (runs, columns, row length).
        probabilities: Each run's, (groups, runs in a group). A group's sum to 1.
    """

    def __init__(
        self,
        features: Features,
        sampling: Sampling,
        dynamics: Dynamics,
        shape: tuple[int, int],
        has_targets: bool = True,
    ) -> None:
        """`shape` is that of `probabilities`. Without targets, the runs start at random."""
        self._features, self._sampling, self._dynamics = features, sampling, dynamics
        self._rng, self._step, self._has_targets = np.random.default_rng(0), 0, has_targets
        runs, rank, columns = shape[0] * shape[1], features.rank, features.columns
        self.probabilities = np.full(shape, 1 / shape[1])
        self.states = np.zeros((runs, columns if has_targets else 1, rank + 2 * columns))
        if has_targets:
            self.states[..., rank:] = np.hstack([np.eye(columns), -np.eye(columns)])
        else:
            # It is drawn over the rows, so that it does not depend on the eigenvectors' signs.
            for rows in map(np.concatenate, features.terms):
                white = self._rng.standard_normal((runs, len(rows))) @ rows[:, :rank]
                self.states[:, 0, :rank] += white / np.sqrt(features.eigenvalues)
        self._between_splits = min(STEPS_BETWEEN_SPLITS, features.epoch(sampling.batch_size))
        self._velocities = np.zeros_like(self.states)
        self._orders = [
            np.tile(np.arange(len(rows), dtype=np.int32), (runs, 1)) for rows in features.terms
        ]

    def mean(self, values: np.ndarray) -> np.ndarray:
        """Each group's expectation of some values, whose first axis runs over the runs."""
        by_group = values.reshape(*self.probabilities.shape, *values.shape[1:])
        return np.einsum("gr,gr...->g...", self.probabilities, by_group)

    def losses(self) -> np.ndarray:
        """Each run's held-out loss and then each term's, (runs, 1 + terms)."""
        flat = self.states.reshape(-1, self.states.shape[-1])
        residuals = (
            (flat @ rows.T).reshape(len(self.states), -1) for rows in self._features.triangles
        )
        return np.column_stack([np.einsum("ri,ri->r", each, each) / 2 for each in residuals])

    def energies(self) -> np.ndarray:
        """Each run's losses, with what its momentum is about to add to them, (runs,)."""
        moving = self._velocities[..., : self._features.rank]
        mass = self._dynamics.momentum * self._dynamics.learning_rate
        losses = self.losses() if self._has_targets else self.losses()[:, 1:]
        return losses.sum(axis=1) + mass * np.einsum("rci,rci->r", moving, moving) / 2

    def advance(self, rate: float) -> None:
        """Takes one step in every run."""
        momentum, gradients = self._dynamics.momentum, self._gradients()
        self._velocities *= momentum
        self._velocities += gradients
        is_nesterov = self._dynamics.nesterov
        self.states -= rate * (
            gradients + momentum * self._velocities if is_nesterov else self._velocities
        )
        self._step += 1
        if self._step % self._between_splits == 0 and self.probabilities.shape[1] > 2:
            self._split_and_merge()

    def _drawn(self, order: np.ndarray) -> int:
        """How many of a term's points this epoch has used."""
        size = self._sampling.batch_size
        return self._step % math.ceil(order.shape[1] / size) * size

    def _gradients(self) -> np.ndarray:
        features, rank, (size, decay, gain) = self._features, self._features.rank, self._sampling
        gradients = np.zeros_like(self.states)
        for rows, order in zip(features.terms, self._orders, strict=True):
            if not (first := self._drawn(order)):
                self._rng.permuted(order, axis=1, out=order)
            batches = order[:, first : first + size]
            scale = gain * len(rows) / batches.shape[1]
            for runs in cut(len(order), max(1, ENTRIES_IN_CACHE // rows[: batches.shape[1]].size)):
                batch = rows.take(batches[runs], axis=0)
                batch = batch.reshape(len(batch), -1, rows.shape[-1])
                gradients[runs] += (scale * (self.states[runs] @ batch.mT)) @ batch
        gradients[..., rank:] = 0
        if gain != 1:
            full = self.states[..., :rank] * features.eigenvalues[None, None]
            full += self.states[..., rank:] @ features.projections.T
            gradients[..., :rank] += (1 - gain) * full
        if decay:
            trained = slice(rank + features.columns)
            gradients[..., trained] += decay * self.states[..., trained]
        return gradients

    def _split_and_merge(self) -> None:
        groups, members = self.probabilities.shape
        probabilities, energies = self.probabilities.reshape(-1), self.energies()
        offsets, count = members * np.arange(groups)[:, None], members // 2

        def ranked(values: np.ndarray) -> np.ndarray:
            return offsets + values.reshape(groups, members).argsort(axis=1, kind="stable")

        # Neighbours in energy are paired, so that it matters little which of them goes on.
        pairs = ranked(energies)[:, : 2 * count].reshape(groups, count, 2)
        pair_parts = probabilities[pairs].sum(axis=2) * energies[pairs[..., 1]]
        pairs = np.take_along_axis(pairs, pair_parts.argsort(axis=1)[..., None], axis=1)
        parts = probabilities * energies
        largest = ranked(-parts)[:, :count]
        is_split = parts[largest] > SPLIT_ABOVE * np.sort(pair_parts, axis=1)
        parents, (lower, upper) = largest[is_split], pairs[is_split].T

        merged = probabilities[lower] + probabilities[upper]
        keeps_lower = self._rng.random(len(merged)) * merged < probabilities[lower]
        kept, children = np.where(keeps_lower, [lower, upper], [upper, lower])
        probabilities[kept] = merged
        probabilities[parents] /= 2
        for array in (probabilities, self.states, self._velocities, *self._orders):
            array[children] = array[parents]
        for order in self._orders:
            left = children, slice(self._drawn(order), None)
            order[left] = self._rng.permuted(order[left], axis=1)
