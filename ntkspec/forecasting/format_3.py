"""Minibatches for a forecast from a file of format 3, which holds a `Density` and no `Features`.

Nothing can be run on a density, so the noise is modelled, and `errors` does not cover the model.

A batch's gradient is the whole one plus noise, whose variance in a mode is in proportion to the
loss. So each mode's variance follows a linear recursion, and the modes meet only through the loss.
Epochs are shuffled: the noise that the mean residual causes sums to zero over each one. That takes
noise from the slow modes alone, so what feeds on itself is counted as for draws with replacement.
"""

import functools
import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from scipy import optimize, special

from ntkspec.backend import hardware
from ntkspec.backend.arrays import Array
from ntkspec.backend.precision import float64
from ntkspec.boundary.feedback import SpectrumWarning, warn
from ntkspec.forecasting.krylov import Curves, Krylov, reported_steps
from ntkspec.theory.dynamics import Dynamics, spread_steps
from ntkspec.theory.schedules import MODES_AT_ONCE, STEPS_AT_ONCE, padded

BOOSTS_TRIED = 32  # rates, between which the others are interpolated
# The loss of the mean residual, which feeds the noise, is interpolated between this many steps.
MEAN_STEPS = 2000


class Density(NamedTuple):
    """Nodes of the spectrum, each as one mode v. `shares` and the next two are (terms, nodes).

    Attributes:
        eigenvalues: Those of H.
        counts: How many modes each stands for.
        held_out: ‖√w K √w v‖² at the held-out points.
        shares: ‖v‖² within the term.
        meets_lasting: The term's points times Σ v² ρ, where ρ is each row's share of the lasting
            residual: what is left of the targets once the leading modes are learnt.
        meets_moving: The same for any other residual, which is spread as noise is.
        lasting: Each term's loss of the lasting residual.
    """

    eigenvalues: np.ndarray
    counts: np.ndarray
    held_out: np.ndarray
    shares: np.ndarray
    meets_lasting: np.ndarray
    meets_moving: np.ndarray
    lasting: np.ndarray


class _Draws(NamedTuple):
    """For some steps; all but the rates have a column for each term.

    Attributes:
        rates: The learning rates.
        sizes: The points in the batch.
        left: The epoch's points that were left before it.
        mean_losses: The loss of the mean residual.
        boosts: As `ModelledMinibatches._boosts` gives them.
    """

    rates: Array
    sizes: Array
    left: Array
    mean_losses: Array
    boosts: Array


@dataclass(frozen=True, eq=False)
class ModelledMinibatches:
    """Batches of `batch_size` from terms of those `points`, with the methods of `Minibatches`."""

    density: Density
    points: np.ndarray
    batch_size: int
    weight_decay: float

    def curves(
        self, krylov: Krylov, dynamics: Dynamics, last_step: int
    ) -> tuple[np.ndarray, int | None, Curves]:
        """The steps to report, the best among them, and the modelled losses at those."""
        warn(
            "this forecast comes from a file of format 3, so the noise of its minibatches is only "
            "modelled: the losses can be a third too low, and `errors` leaves that out. Call "
            "ns.forecast again for losses within `errors`",
            SpectrumWarning,
        )
        mean = self._of_the_mean(krylov, dynamics)
        known = np.union1d(spread_steps(last_step + 1, MEAN_STEPS), 0)
        every = np.arange(last_step + 1)
        means = [np.interp(every, known, losses) for losses in krylov.term_losses(mean, known)]
        held_out, *terms = self._added_losses(dynamics, np.array(means))
        best = krylov.best_step(mean, last_step, held_out)
        steps = reported_steps(last_step, best)
        curves = krylov.curves(mean, steps)
        added = np.array([sum(terms), held_out, *terms])[: len(curves.losses), steps]
        return steps, best, curves._replace(losses=curves.losses + added)

    def test_outputs(
        self, krylov: Krylov, dynamics: Dynamics, last_step: int, steps: np.ndarray
    ) -> np.ndarray:
        """The expected held-out outputs, (steps, held-out rows)."""
        return krylov.test_outputs(self._of_the_mean(krylov, dynamics), steps)

    def _batches(self, steps: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The `sizes` and `left` of those steps."""
        in_an_epoch = np.ceil(self.points / self.batch_size)
        left = self.points - (steps[:, None] % in_an_epoch[None]) * self.batch_size
        return np.minimum(left, self.batch_size), left

    def _boosts(self, rates: np.ndarray, momentum: float) -> np.ndarray:
        """A point's residual when it is drawn, over its mean in time, as (rates, terms).

        It is drawn once in an epoch, and so mostly when its own last step has faded.
        """
        density, tried = self.density, np.linspace(0, rates.max(), BOOSTS_TRIED)
        boosts = []
        for points, shares in zip(self.points, density.shares * density.counts, strict=True):
            other_steps = max(points / self.batch_size - 1, 0)
            in_an_epoch = np.outer(tried / (1 - momentum), other_steps * density.eigenvalues)
            faded = (1 - special.exprel(-in_an_epoch)) @ shares / (shares.sum() or 1)
            boosts.append(np.interp(rates, tried, 1 + faded))
        return np.column_stack(boosts)

    def _of_the_mean(self, krylov: Krylov, dynamics: Dynamics) -> Dynamics:
        """The rule that the mean residual follows, whose rates are raised by the `_boosts`."""
        full_batch_limit = dynamics.limit(krylov.log_top)
        traces = self.density.shares @ (self.density.counts * self.density.eigenvalues)

        def raised(rates: np.ndarray) -> np.ndarray:
            boost = 1 + (self._boosts(rates, dynamics.momentum) - 1) @ traces / (traces.sum() or 1)
            return np.minimum(rates * boost, (rates + full_batch_limit) / 2)

        return dynamics.with_rates(raised)

    def limit(self, dynamics: Dynamics, full_batch_limit: float) -> float:
        """The rate at which the batches return as much variance as the steps take away."""
        density, beta, nesterov = self.density, dynamics.momentum, dynamics.nesterov
        whole, last = np.divmod(self.points, self.batch_size)
        in_an_epoch = whole / self.batch_size + (last > 0) / np.maximum(last, 1)
        variances = np.where(self.points > self.batch_size, in_an_epoch / (whole + (last > 0)), 0)
        now, before = (1 + beta, -beta) if nesterov else (1.0, 0.0)  # a gradient's parts in a step

        def growth(rate: float) -> float:
            """Above 0 if noise grows. s, a and b are those of `theory/momentum.py`."""
            s = rate * (density.eigenvalues + self.weight_decay)
            b = beta * (1 - s) if nesterov else beta
            a = 1 + b - s
            response = ((now**2 + before**2) * (1 + b) + 2 * now * before * a) / (
                (1 - b) * (1 + a + b)
            )
            settled = response * np.divide(
                (rate * density.eigenvalues) ** 2, s, out=0 * s, where=s > 0
            )
            settled /= 1 + settled * (variances @ density.shares**2)
            loop = (density.shares * density.counts * settled) @ (
                variances[:, None] * density.meets_moving
            ).T
            return float(np.abs(np.linalg.eigvals(loop)).max()) - 1

        highest = full_batch_limit * (1 - 1e-9)
        if math.isinf(highest) or growth(highest) <= 0:
            return full_batch_limit
        return highest * optimize.brentq(lambda share: growth(share * highest), 0, 1, xtol=1e-14)

    def _added_losses(self, dynamics: Dynamics, mean_losses: np.ndarray) -> np.ndarray:
        """What noise adds to the held-out loss and to each term's, from the mean's of each term.

        Those are (terms, steps + 1), and the result has one more row, which comes first.
        """
        last_step = mean_losses.shape[1] - 1
        density = jax.tree.map(lambda array: padded(array, MODES_AT_ONCE), self.density)
        density = density._replace(lasting=self.density.lasting)
        rates, means = (
            padded(array, STEPS_AT_ONCE)
            for array in (dynamics.rates_until(last_step), mean_losses[:, :-1])
        )
        state: Any = np.zeros((3, 3, len(self.points) + 1, len(density.counts)))
        found = [np.zeros((1, len(self.points) + 1))]
        settings = self.points, self.weight_decay, dynamics.momentum, dynamics.nesterov
        with hardware.on_host(), float64():
            for steps in np.arange(len(rates)).reshape(-1, STEPS_AT_ONCE):
                draws = _Draws(
                    rates[steps],
                    *self._batches(steps),
                    means.T[steps],
                    self._boosts(rates[steps], dynamics.momentum),
                )
                state, added = _follow(state, draws, density, *settings)
                found.append(np.asarray(added))
        return np.concatenate(found)[: last_step + 1].T


@functools.partial(jax.jit, static_argnames="nesterov")
def _follow(
    covariances: jax.Array,
    draws: _Draws,
    density: Density,
    points: jax.Array,
    weight_decay: float,
    momentum: float,
    nesterov: bool,
) -> tuple[jax.Array, jax.Array]:
    """The covariances are of a mode's parameter, its velocity, and its epoch's sum of unit noise.

    They are kept apart by cause: each term's mean residual, and then the residual that noise left.
    """
    parameter, velocity, total, fresh = np.eye(4)[:, :, None, None]
    squares, others = density.eigenvalues**2, jnp.maximum(points - 1, 1)

    def added(covariances: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        """Each mode's square in the training outputs, and that of all by term and held out."""
        variance = covariances[0, 0].sum(axis=0)
        by_term = density.shares @ (density.counts * squares * variance)
        return squares * variance, by_term, density.held_out @ (density.counts * variance)

    def step(covariances: jax.Array, draw: _Draws) -> tuple[jax.Array, jax.Array]:
        in_mode, in_term, _ = added(covariances)
        among_left = points * (draw.left - draw.sizes) / (others * draw.sizes * draw.left)
        with_replacement = (points > draw.sizes) / draw.sizes
        lasting = jnp.minimum(draw.mean_losses, density.lasting)[:, None]
        passing = draw.mean_losses[:, None] - lasting
        meeting = lasting * density.meets_lasting + passing * density.meets_moving
        of_mean = 2 * draw.boosts[:, None] ** 2 * meeting
        of_noise = (with_replacement * in_term) @ density.meets_moving
        of_noise -= (with_replacement @ density.shares**2) * in_mode  # Its own mean is no noise.
        sizes = jnp.sqrt(jnp.vstack([of_mean, jnp.maximum(of_noise, 0)]))

        # Each of these holds its coefficients in the three old values and the fresh noise.
        noise = fresh - total * jnp.append(1 / draw.left, 0)[:, None]
        slope = (density.eigenvalues + weight_decay) * parameter + sizes * noise
        moving = momentum * velocity + slope
        moved = parameter - draw.rates * (slope + momentum * moving if nesterov else moving)
        summed = total + jnp.append(draw.sizes, 0)[:, None] * noise
        rows = jnp.stack(jnp.broadcast_arrays(moved, moving, summed))
        old = rows[:, :3]  # Sums of products, which XLA fuses where it would not fuse an einsum.
        half = (old[:, :, None] * covariances[None]).sum(axis=1)
        covariances = (half[:, None] * old[None]).sum(axis=2)
        covariances += jnp.append(among_left, 1)[:, None] * rows[:, None, 3] * rows[None, :, 3]
        _, by_term, held_out = added(covariances)
        return covariances, jnp.append(held_out, by_term) / 2

    with jax.numpy_rank_promotion("allow"):
        return jax.lax.scan(step, covariances, draws)
