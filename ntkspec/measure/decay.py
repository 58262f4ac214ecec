"""`measure_decay`: a real network against (1 − ηλ_k)^t."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np
import optax
from numpy.typing import ArrayLike, DTypeLike

from ntkspec.backend import placement
from ntkspec.boundary import arguments, memory
from ntkspec.boundary.feedback import TrainingWarning, progress_bar, warn
from ntkspec.domains import Domain, Torus, require_domain
from ntkspec.kernels.gram import Gram
from ntkspec.kernels.kernel import Kernel
from ntkspec.kernels.torus import TorusKernel
from ntkspec.linalg import factorising
from ntkspec.linalg.lanczos import extreme_eigenvalues
from ntkspec.linalg.operator import Weighted
from ntkspec.measure.decay_result import Decay
from ntkspec.models import libraries
from ntkspec.models.model import Filter, Options
from ntkspec.objective.objective import Objective, Recipe
from ntkspec.spectral.dispatch import spectrum
from ntkspec.spectral.operators import gram_of
from ntkspec.spectral.result import Spectrum
from ntkspec.steering.equalize import random_signs
from ntkspec.tangents.building import build
from ntkspec.tangents.gram import TangentGram
from ntkspec.tangents.jax.network import require_traceable
from ntkspec.tangents.linearisation import Linearisation
from ntkspec.tangents.network import Network
from ntkspec.theory.descent import warn_if_truncated
from ntkspec.theory.dynamics import Dynamics, log_of
from ntkspec.theory.modes import modes_of
from ntkspec.theory.momentum import dynamics_of
from ntkspec.training import lanes
from ntkspec.training.optax_run import Training
from ntkspec.training.plan import OptaxPlan
from ntkspec.training.run import Outcome, Run, run_of

# Small enough to stay lazy, and large enough to stand above the outputs' rounding.
AMPLITUDES = {"float64": 1e-4, "float32": 1e-3}
LAZY_BELOW = 0.05
MAX_DEFAULT_STEPS = 100_000
DEFAULT_DECAY = 3.5  # By default a run lasts until the slowest degree is at exp(−3.5), or 3%.
FEWEST_DEFAULT_STEPS = 34
ENTRIES_AT_ONCE = 2**22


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
    require_domain(domain)
    degrees = _distinct(degrees, domain)
    options = Options(width=width, seed=seed, dtype=dtype, trainable=trainable)
    design = _Design.of(domain, degrees, n, options.seed)
    require_traceable(model := libraries.adopt(network))
    finite = build(model, design.x, options)
    finite.require_one_output("measure_decay")
    finite.require_steady("measure_decay")
    amplitude = AMPLITUDES[finite.dtype.name] if amplitude is None else amplitude
    amplitude, split = arguments.number("amplitude", amplitude), arguments.flag("split", split)

    # On a torus, only a network behind features has a kernel whose eigenfunctions are waves.
    if kernel is None and trainable is None and (model.embeds or not isinstance(domain, Torus)):
        kernel = model.kernel(design.x.shape[1])
    dynamics = dynamics_of(1.0 if learning_rate is None else learning_rate, momentum, nesterov)
    if kernel is None:
        (values, log_largest), top = design.rayleigh_quotients(finite), "the largest eigenvalue"
    else:
        known = _spectrum_with(kernel, domain, degrees)
        values = known.eigenvalues[list(map(known.degrees.tolist().index, degrees.tolist()))]
        modes = modes_of(known)
        log_largest, top = modes.log_largest, modes.name_largest()
        warn_if_truncated(modes, dynamics, np.inf if learning_rate is None else learning_rate)
    if learning_rate is None:
        dynamics = dynamics.at_half_the_limit(log_largest)
    dynamics.require_stable(log_largest, top)

    plan = OptaxPlan(
        optimizer=optax.sgd(dynamics.learning_rate, dynamics.momentum or None, dynamics.nesterov),
        steps=_enough_steps(dynamics, values) if steps is None else steps,
        precision=precision,
    )
    memory.require(64 * plan.steps * len(degrees), f"steps={plan.steps}", "take fewer")
    every_step = np.arange(plan.steps + 1)

    def training_on(targets: np.ndarray) -> Training:
        y = amplitude * targets.sum(axis=0)
        objective = Objective.of(finite, y, design.weights, Recipe(center=True))
        return Training(objective, plan, probes=targets, devices=devices)

    if shared is None:
        shared = model.embeds or training_on(design.targets).engine.name != "circle"
    count = 1 if arguments.flag("shared", shared) else len(degrees)
    groups = np.array_split(np.arange(len(degrees)), count)
    curves_of = functools.partial(
        design.linear_curves, groups=groups, dynamics=dynamics, steps=every_step
    )
    sampled = curves_of(gram_of(kernel, design.x)) if split and kernel is not None else None
    linearized = curves_of(TangentGram([finite])) if split else None

    trainings = [training_on(design.targets[group]) for group in groups]
    runs = _run_all(trainings, progress)
    _warn_unless_lazy(trainings, runs, amplitude)
    measured = np.full((len(every_step), len(degrees)), np.nan)
    for group, (run, _) in zip(groups, runs, strict=True):
        measured[: run.steps + 1, group] = run.projections / run.projections[0]
    return Decay(
        name=model.name,
        domain=domain,
        degrees=degrees,
        steps=every_step,
        measured=measured,
        predicted=dynamics.residual(log_of(values), every_step),
        eigenvalues=values,
        learning_rate=dynamics.learning_rate,
        amplitude=amplitude,
        n=len(design.x),
        kernel_drift=float(np.max([run.kernel_drift for run, _ in runs])),
        sampled=sampled,
        linearized=linearized,
        momentum=dynamics.momentum,
        nesterov=dynamics.nesterov,
    )


class _Design(NamedTuple):
    """Points, their weights, and an orthonormal target for each degree, as (degrees, points)."""

    x: np.ndarray
    weights: np.ndarray
    targets: np.ndarray

    @classmethod
    def of(cls, domain: Domain, degrees: np.ndarray, n: int | None, seed: int) -> "_Design":
        x, weights = domain.design(degrees, n if n is None else arguments.integer("n", n, 1), seed)
        harmonics = np.array([domain.harmonic(k, x) for k in degrees])
        # Harmonics are orthonormal on a grid, but on random points only roughly.
        root = np.linalg.cholesky((harmonics * weights) @ harmonics.T)
        return cls(x, weights, np.linalg.solve(root, harmonics))

    def rayleigh_quotients(self, network: Network) -> tuple[np.ndarray, float]:
        """The targets' under the empirical kernel, and the log of its largest eigenvalue."""
        operator = Weighted(TangentGram([network]), self.weights)
        vectors = (np.sqrt(self.weights) * self.targets).T
        quotients = (vectors * operator.matmat(vectors)).sum(axis=0)
        return quotients, log_of(extreme_eigenvalues(operator).top)

    def linear_curves(
        self, gram: Gram, groups: Sequence[np.ndarray], dynamics: Dynamics, steps: np.ndarray
    ) -> np.ndarray:
        """What a linear network with this kernel would leave of each group's targets (Eq. 5)."""
        root, fix = np.sqrt(self.weights), "lower n, or leave out split"
        values, vectors = factorising.eigenpairs(Weighted(gram, self.weights), fix)
        parts = (root * self.targets) @ vectors
        mixed = np.vstack([parts[group] * parts[group].sum(axis=0) for group in groups])
        blocks = np.array_split(steps, 1 + steps.size * len(root) // ENTRIES_AT_ONCE)
        with np.errstate(invalid="ignore"):
            return np.vstack([dynamics.residual(log_of(values), t) @ mixed.T for t in blocks])


def _run_all(trainings: Sequence[Training], progress: bool | None) -> list[tuple[Run, Outcome]]:
    """Side by side on the default device; or, if each takes some `devices`, one after another."""
    if trainings[0].devices is not None:
        return [training.run(progress=progress) for training in trainings]
    runs, total = {}, sum(training.plan.steps for training in trainings)
    with (
        placement.dealing_to(None) as mesh,
        progress_bar(total, "training", " steps", progress) as bar,
    ):
        for done in lanes.run_all(trainings.__getitem__, range(len(trainings)), bar, mesh):
            run = run_of(done.training.objective, done.parameters(), [], done.outcome, tests={})
            done.training.warn_of_failure(run)
            runs[done.position] = run, done.outcome
    return [runs[position] for position in range(len(trainings))]


def _warn_unless_lazy(
    trainings: Sequence[Training], runs: Sequence[tuple[Run, Outcome]], amplitude: float
) -> None:
    network, departures = trainings[0].network, []
    linearisation, weights = Linearisation([network]), trainings[0].objective.point_weights
    for training, (run, _) in zip(trainings, runs, strict=True):
        # The kernel's norm is that of its low degrees, so its drift can miss the high ones.
        _, beyond = linearisation.beyond_linear(network.trained, run.trajectory.end)
        departures.extend((training.probes * weights) @ beyond / amplitude)
    drift, departure = max(run.kernel_drift for run, _ in runs), float(np.abs(departures).max())
    rounded = max(runs[0][1].offset_size, _sensitivity(network, linearisation))
    # Rounding passes for nonlinearity too, whose cure would make it worse.
    if not trainings[0].warn_of_rounding(rounded, amplitude) and max(drift, departure) > LAZY_BELOW:
        warn(
            "the run left the lazy regime, so the prediction need not hold: its kernel drifted "
            f"by {drift:.1%}, and {departure:.1%} of a target was learnt by second-order "
            f"change. Lower amplitude={amplitude:g}, or widen the network.",
            TrainingWarning,
        )


def _enough_steps(dynamics: Dynamics, values: np.ndarray) -> int:
    needed = dynamics.steps_to(log_of(values[values > 0]), np.exp(-DEFAULT_DECAY))
    return int(min(needed.max(initial=FEWEST_DEFAULT_STEPS), MAX_DEFAULT_STEPS + 1))


def _sensitivity(network: Network, linearisation: Linearisation) -> float:
    """How far the outputs move if each parameter moves by its own size, with a random sign.

    That times ε is what the parameters' rounding does, even to outputs that start at zero.
    """
    signs = random_signs(network.trained, np.random.default_rng(0))
    jolt = [np.asarray(leaf) * sign for leaf, sign in zip(network.trained, signs, strict=True)]
    moves = linearisation.jvp(network.trained, jolt)
    return float(np.sqrt(np.mean(moves**2)))


def _distinct(degrees: ArrayLike, domain: Domain) -> np.ndarray:
    if isinstance(domain, Torus) and domain.d > 1:
        result = domain.checked_frequencies(degrees, "degrees")
        same = [max(tuple(k), tuple(-k)) for k in result]
    else:
        result = arguments.integers("degrees", degrees, 0, arguments.MAX_NUMERICAL_DEGREE)
        same = result.tolist()
    if len(set(same)) < len(same):
        raise ValueError(f"degrees={result.tolist()} names a degree twice")
    return result


def _spectrum_with(kernel: Kernel | TorusKernel, domain: Domain, degrees: np.ndarray) -> Spectrum:
    """One that reaches the degrees, and the largest eigenvalue."""
    top = max(1, int(np.abs(degrees).max()))
    if isinstance(kernel, TorusKernel):
        top = max(top, int(np.abs(kernel.encoding.frequencies).max()))
    return spectrum(kernel, domain, top)
