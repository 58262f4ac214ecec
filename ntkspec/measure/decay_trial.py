"""A measurement of decay: its targets and prediction before the runs, and its result after."""

import functools
from collections.abc import Sequence

import jax
import numpy as np
import optax
from numpy.typing import ArrayLike

from ntkspec.backend.precision import FULL
from ntkspec.boundary import arguments, memory
from ntkspec.boundary.feedback import TrainingWarning, warn
from ntkspec.domains import Domain, Torus, require_domain
from ntkspec.kernels.gram import Gram
from ntkspec.kernels.kernel import Kernel
from ntkspec.kernels.torus import TorusKernel
from ntkspec.linalg import factorising
from ntkspec.linalg.lanczos import extreme_eigenvalues
from ntkspec.linalg.operator import Weighted
from ntkspec.measure.decay_result import Decay
from ntkspec.models import libraries
from ntkspec.models.model import Options
from ntkspec.objective.objective import Objective, Recipe
from ntkspec.spectral.dispatch import spectrum
from ntkspec.spectral.operators import gram_of
from ntkspec.spectral.result import Spectrum
from ntkspec.tangents.building import build
from ntkspec.tangents.gram import TangentGram
from ntkspec.tangents.jax.network import require_traceable
from ntkspec.tangents.linearisation import Linearisation
from ntkspec.tangents.network import Network
from ntkspec.theory.descent import warn_if_truncated
from ntkspec.theory.dynamics import Dynamics, log_of
from ntkspec.theory.modes import modes_of
from ntkspec.theory.momentum import dynamics_of
from ntkspec.training.optax_run import Training
from ntkspec.training.plan import OptaxPlan
from ntkspec.training.run import Outcome, Run

# Small enough to stay lazy, and large enough to stand above the outputs' rounding.
AMPLITUDES = {"float64": 1e-4, "float32": 1e-3}
LAZY_BELOW = 0.05
MAX_DEFAULT_STEPS = 100_000
DEFAULT_DECAY = 3.5  # By default a run lasts until the slowest degree is at exp(−3.5), or 3%.
FEWEST_DEFAULT_STEPS = 34
ENTRIES_AT_ONCE = 2**22


class Trial:
    """A measurement that is ready to run, from the arguments of `measure_decay`.

    Attributes:
        trainings: Its runs, each on one group of the degrees.
    """

    def __init__(
        self,
        network: object,
        domain: Domain,
        degrees: ArrayLike,
        options: Options,
        *,
        learning_rate: float | None = None,
        steps: int | None = None,
        n: int | None = None,
        amplitude: float | None = None,
        shared: bool | None = None,
        split: bool = False,
        kernel: Kernel | TorusKernel | None = None,
        devices: Sequence[jax.Device] | None = None,
        precision: str = FULL,
        momentum: float | None = None,
        nesterov: bool = False,
    ) -> None:
        require_domain(domain)
        self.domain, self.degrees = domain, _distinct(degrees, domain)
        n = None if n is None else arguments.integer("n", n, 1)
        self.x, self.w = self.domain.design(self.degrees, n, options.seed)
        harmonics = np.array([self.domain.harmonic(k, self.x) for k in self.degrees])
        self.targets = _orthonormal(harmonics, self.w)
        require_traceable(model := libraries.adopt(network))
        self.network = build(model, self.x, options)
        self.network.require_one_output("measure_decay")
        amplitude = AMPLITUDES[self.network.dtype.name] if amplitude is None else amplitude
        self.amplitude = arguments.number("amplitude", amplitude)

        # On a torus, only a network behind features has a kernel whose eigenfunctions are waves.
        has_harmonics = model.embeds or not isinstance(domain, Torus)
        if kernel is None and options.trainable is None and has_harmonics:
            kernel = model.kernel(self.x.shape[1])
        rule = dynamics_of(1.0 if learning_rate is None else learning_rate, momentum, nesterov)
        self.values, self.dynamics = self._prediction(kernel, rule, learning_rate)
        plan = OptaxPlan(
            optimizer=_optimizer(self.dynamics),
            steps=_enough_steps(self.dynamics, self.values) if steps is None else steps,
            precision=precision,
        )
        size = 64 * plan.steps * len(self.degrees)
        memory.require(size, f"steps={plan.steps}", "take fewer")
        self.steps = np.arange(plan.steps + 1)
        training = functools.partial(self._training, plan=plan, devices=devices)

        if shared is None:
            shared = training(self.targets).engine.name != "circle" or self.network.model.embeds
        runs = 1 if arguments.flag("shared", shared) else len(self.degrees)
        self.groups = np.array_split(np.arange(len(self.degrees)), runs)
        self.trainings = [training(self.targets[group]) for group in self.groups]
        self.sampled = self.linearized = None
        if arguments.flag("split", split):
            if kernel is not None:
                self.sampled = self._linear_curves(gram_of(kernel, self.x))
            self.linearized = self._linear_curves(TangentGram([self.network]))

    def _prediction(
        self, kernel: Kernel | TorusKernel | None, dynamics: Dynamics, rate: float | None
    ) -> tuple[np.ndarray, Dynamics]:
        """λ_k at the degrees, and descent at a rate that all of the kernel's eigenvalues allow."""
        if kernel is None:  # The targets' Rayleigh quotients stand for λ_k.
            operator = Weighted(TangentGram([self.network]), self.w)
            vectors = (np.sqrt(self.w) * self.targets).T
            values = (vectors * operator.matmat(vectors)).sum(axis=0)
            log_largest, top = log_of(extreme_eigenvalues(operator).top), "the largest eigenvalue"
        else:
            s = _spectrum_with(kernel, self.domain, self.degrees)
            known = s.degrees.tolist()
            values = s.eigenvalues[[known.index(k) for k in self.degrees.tolist()]]
            modes = modes_of(s)
            log_largest, top = modes.log_largest, modes.name_largest()
            warn_if_truncated(modes, dynamics, rate=np.inf if rate is None else rate)
        dynamics = dynamics.at_half_the_limit(log_largest) if rate is None else dynamics
        dynamics.require_stable(log_largest, top)
        return values, dynamics

    def _training(
        self, targets: np.ndarray, plan: OptaxPlan, devices: Sequence[jax.Device] | None
    ) -> Training:
        objective = Objective.of(
            self.network, self.amplitude * targets.sum(axis=0), self.w, Recipe(center=True)
        )
        return Training(objective, plan, probes=targets, devices=devices)

    def _linear_curves(self, gram: Gram) -> np.ndarray:
        """What `measured` would be if the network were linear, with this Gram matrix (Eq. 5)."""
        root = np.sqrt(self.w)
        fix = "lower n, or leave out split"
        values, vectors = factorising.eigenpairs(Weighted(gram, self.w), fix)
        parts = (root * self.targets) @ vectors
        mixed = np.vstack([parts[group] * parts[group].sum(axis=0) for group in self.groups])
        blocks = np.array_split(self.steps, 1 + self.steps.size * len(root) // ENTRIES_AT_ONCE)
        with np.errstate(invalid="ignore"):
            return np.vstack([self.dynamics.residual(log_of(values), t) @ mixed.T for t in blocks])

    def result(self, runs: Sequence[tuple[Run, Outcome]]) -> Decay:
        """Sets the runs beside the prediction, and warns if they are not lazy."""
        network, linearisation = self.network, Linearisation([self.network])
        measured = np.full((len(self.steps), len(self.degrees)), np.nan)
        drifts, departures = [], []
        for group, (run, _) in zip(self.groups, runs, strict=True):
            measured[: run.steps + 1, group] = run.projections / run.projections[0]
            drifts.append(run.kernel_drift)
            # The kernel's norm is that of its low degrees, so its drift can miss the high ones.
            _, beyond = linearisation.beyond_linear(network.trained, run.trajectory.end)
            departures.extend((self.targets[group] * self.w) @ beyond / self.amplitude)
        drift, departure = float(np.max(drifts)), float(np.abs(departures).max())
        rounded = max(runs[0][1].offset_size, _sensitivity(network, linearisation))
        # Rounding passes for nonlinearity too, whose cure would make it worse.
        is_rounded = self.trainings[0].warn_of_rounding(rounded, self.amplitude)
        if not is_rounded and max(drift, departure) > LAZY_BELOW:
            warn(
                "the run left the lazy regime, so the prediction need not hold: its kernel drifted "
                f"by {drift:.1%}, and {departure:.1%} of a target was learnt by second-order "
                f"change. Lower amplitude={self.amplitude:g}, or widen the network.",
                TrainingWarning,
            )
        return Decay(
            name=network.model.name,
            domain=self.domain,
            degrees=self.degrees,
            steps=self.steps,
            measured=measured,
            predicted=self.dynamics.residual(log_of(self.values), self.steps),
            eigenvalues=self.values,
            learning_rate=self.dynamics.learning_rate,
            amplitude=self.amplitude,
            n=len(self.x),
            kernel_drift=drift,
            sampled=self.sampled,
            linearized=self.linearized,
            momentum=self.dynamics.momentum,
            nesterov=self.dynamics.nesterov,
        )


@functools.lru_cache(maxsize=1)
def _optimizer(dynamics: Dynamics) -> optax.GradientTransformation:
    """One object for trials of one rule, by which their runs are known to share a loop."""
    return optax.sgd(dynamics.learning_rate, dynamics.momentum or None, dynamics.nesterov)


def _enough_steps(dynamics: Dynamics, values: np.ndarray) -> int:
    needed = dynamics.steps_to(log_of(values[values > 0]), np.exp(-DEFAULT_DECAY))
    return int(min(needed.max(initial=FEWEST_DEFAULT_STEPS), MAX_DEFAULT_STEPS + 1))


def _sensitivity(network: Network, linearisation: Linearisation) -> float:
    """How far the outputs move if each parameter moves by its own size, with a random sign.

    That times ε is what the parameters' rounding does, even to outputs that start at zero.
    """
    rng = np.random.default_rng(0)
    jolt = [
        np.asarray(leaf) * rng.choice(np.array([-1, 1], np.int8), leaf.shape)
        for leaf in network.trained
    ]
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


def _orthonormal(targets: np.ndarray, w: np.ndarray) -> np.ndarray:
    """Harmonics are orthonormal on a grid, but on random points only roughly."""
    return np.linalg.solve(np.linalg.cholesky((targets * w) @ targets.T), targets)


def _spectrum_with(kernel: Kernel | TorusKernel, domain: Domain, degrees: np.ndarray) -> Spectrum:
    """One that reaches the degrees, and the largest eigenvalue."""
    top = max(1, int(np.abs(degrees).max()))
    if isinstance(kernel, TorusKernel):
        top = max(top, int(np.abs(kernel.encoding.frequencies).max()))
    return spectrum(kernel, domain, top)
