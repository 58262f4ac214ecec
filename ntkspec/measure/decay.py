"""`measure_decay`: a real network against (1 − ηλ_k)^t."""

from collections.abc import Sequence

import jax
from numpy.typing import ArrayLike, DTypeLike

from ntkspec.backend import placement
from ntkspec.boundary.feedback import progress_bar
from ntkspec.domains import Domain
from ntkspec.kernels.kernel import Kernel
from ntkspec.kernels.torus import TorusKernel
from ntkspec.measure.decay_result import Decay
from ntkspec.measure.decay_trial import Trial
from ntkspec.models.model import Filter, Options
from ntkspec.training import lanes
from ntkspec.training.run import run_of


def measure_decay(
    network: object,
    domain: Domain,
    degrees: ArrayLike,
    *,
    width: int | None = None,
    learning_rate: float | None = None,
    steps: int | None = None,
    seed: int = 0,
    dtype: DTypeLike | None = None,
    n: int | None = None,
    amplitude: float | None = None,
    shared: bool | None = None,
    split: bool = False,
    kernel: Kernel | TorusKernel | None = None,
    devices: Sequence[jax.Device] | None = None,
    progress: bool | None = None,
    trainable: Filter | None = None,
    precision: str = "full",
    momentum: float | None = None,
    nesterov: bool = False,
) -> Decay:
    """Trains a network on one harmonic of each degree, and records how the residual decays.

    The target is the network's initial output plus the harmonic. The run is gradient descent, on
    a quadrature grid where the domain has one, and on random points otherwise.

    Args:
        network: As for `train`, with one output; and so are `width`, `seed`, `dtype`, `devices`,
            `progress`, `trainable` and `precision`.
        domain: A `Sphere`, a `Hypercube` or a `Torus`.
        degrees: Distinct degrees; on `Torus(2)`, integer vectors.
        learning_rate: By default, half of the largest stable one.
        steps: By default, what the slowest degree should need to fall to 3%, up to 100,000.
        n: The number of points; by default, enough to keep aliasing small on a grid.
        amplitude: Each target's root mean square; by default, small enough to stay lazy.
        shared: Whether one run learns all the targets at once, or each has its own. Sharing is
            faster, but lets the degrees disturb each other a little. It is the default except
            for `TwoLayerReLU` on the circle, where runs are cheap.
        split: Whether to find the causes of the gap too (see `Decay.gaps`). That diagonalises two
            n × n matrices.
        kernel: The infinite-width kernel that predicts. By default it is the network's `ntk`. If
            there is none, or `trainable` is given, λ_k is each target's Rayleigh quotient under
            the empirical kernel.
        momentum: As in `optax.sgd`, for the run and the prediction.
        nesterov: Whether the momentum is Nesterov's.

    Returns:
        The `Decay`, with `measured` and `predicted` of shape (steps + 1, degrees).

    Warns:
        TrainingWarning: If the run is not lazy: the kernel drifts by over 5%, or the network's
            linearisation misses over 5% of what it learnt of a target. Or if the amplitude is so
            small that the outputs' rounding shows.

    Example:
        >>> d = ns.measure_decay(ns.TwoLayerReLU(), ns.Sphere(1), degrees=[2, 5], width=16384)
        >>> bool(d.gaps["total"].max() < 0.02)
        True
    """
    trial = Trial(
        network,
        domain,
        degrees,
        Options(width=width, seed=seed, dtype=dtype, trainable=trainable),
        learning_rate=learning_rate,
        steps=steps,
        n=n,
        amplitude=amplitude,
        shared=shared,
        split=split,
        kernel=kernel,
        devices=devices,
        precision=precision,
        momentum=momentum,
        nesterov=nesterov,
    )
    if devices is None:
        return measure_together([trial], progress)[0]
    # Each run takes all the devices, so they go one after another.
    return trial.result([training.run(progress=progress) for training in trial.trainings])


def measure_together(trials: Sequence[Trial], progress: bool | None = None) -> list[Decay]:
    """Several measurements on the default device. Runs of one shape go side by side."""
    trainings, runs = [training for trial in trials for training in trial.trainings], {}
    total = sum(training.plan.steps for training in trainings)
    with (
        placement.dealing_to(None) as mesh,
        progress_bar(total, "training", " steps", progress) as bar,
    ):
        for done in lanes.run_all(trainings.__getitem__, range(len(trainings)), bar, mesh):
            run = run_of(done.training.objective, done.parameters(), done.outcome, tests={})
            done.training.warn_of_failure(run)
            runs[done.position] = run, done.outcome
    in_order = (runs[position] for position in range(len(trainings)))
    return [trial.result([next(in_order) for _ in trial.trainings]) for trial in trials]
