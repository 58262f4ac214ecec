"""`measure_decay`: a real network against (1 − ηλ_k)^t."""

from collections.abc import Sequence

import jax
import numpy as np
import optax
from numpy.typing import ArrayLike, DTypeLike
from scipy.sparse.linalg import LinearOperator, eigsh

from ntkspec import arguments
from ntkspec.domains import Domain, Torus, require_domain
from ntkspec.feedback import TrainingWarning, warn
from ntkspec.kernels.gram import Gram
from ntkspec.kernels.kernel import Kernel
from ntkspec.kernels.torus import TorusKernel
from ntkspec.measure.decay_result import Decay
from ntkspec.networks import libraries
from ntkspec.networks.building import build
from ntkspec.networks.model import Options
from ntkspec.networks.network import Network
from ntkspec.networks.tangent import Tangent, TangentGram
from ntkspec.networks.trainable import Filter
from ntkspec.spectral.dispatch import spectrum
from ntkspec.spectral.operators import gram_of
from ntkspec.theory.descent import max_learning_rate, stable_dynamics
from ntkspec.theory.dynamics import Descent, Dynamics
from ntkspec.theory.modes import modes_of
from ntkspec.training.data import Data
from ntkspec.training.plan import Plan
from ntkspec.training.setup import Setup, warn_of_rounding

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
) -> Decay:
    """Trains a network on one harmonic of each degree, and records how the residual decays.

    The run is plain gradient descent from a zero output, on a quadrature grid where the domain has
    one, and on random points otherwise.

    Args:
        network: As for `train`, with one output; and so are `width`, `seed`, `dtype`, `devices`,
            `progress` and `trainable`.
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
    n = None if n is None else arguments.integer("n", n, 1)
    x, w = domain.design(degrees, n, options.seed)
    targets = _orthonormal(np.array([domain.harmonic(k, x) for k in degrees]), w)
    finite, rows = build(libraries.adopt(network), x, options)
    finite.require_one_output("measure_decay")
    amplitude = AMPLITUDES[finite.dtype.name] if amplitude is None else amplitude
    amplitude = arguments.number("amplitude", amplitude)

    # On a torus, only a network behind features has a kernel whose eigenfunctions are waves.
    if (
        kernel is None
        and trainable is None
        and (finite.model.embeds or not isinstance(domain, Torus))
    ):
        kernel = finite.model.kernel(x.shape[1])
    if kernel is None:
        values, dynamics = _by_rayleigh(TangentGram(finite, rows), w, targets, learning_rate)
    else:
        values, dynamics = _by_degree(kernel, domain, degrees, learning_rate)
    steps = _enough_steps(dynamics, values) if steps is None else steps
    plan = Plan(optimizer=optax.sgd(dynamics.learning_rate), steps=steps)
    arguments.require_memory(64 * plan.steps * len(degrees), f"steps={steps}", "take fewer")
    t = np.arange(plan.steps + 1)

    setup = Setup(finite, plan, devices=devices)
    if shared is None:
        shared = setup.engine.name != "circle" or finite.model.embeds
    runs = 1 if arguments.flag("shared", shared) else len(degrees)
    groups = np.array_split(np.arange(len(degrees)), runs)
    sampled = linearized = None
    if arguments.flag("split", split):
        if kernel is not None:
            sampled = _linear_curves(gram_of(kernel, x), w, targets, groups, dynamics, t)
        linearized = _linear_curves(TangentGram(finite, rows), w, targets, groups, dynamics, t)

    tangent = Tangent(finite, rows)
    measured, drifts, departures = np.full((len(t), len(degrees)), np.nan), [], []
    for group in groups:
        data = Data.of(
            finite, plan, rows, amplitude * targets[group].sum(axis=0), w, targets[group]
        )
        run, outcome = setup.run(data, progress=progress)
        measured[: run.steps + 1, group] = run.projections / run.projections[0]
        drifts.append(run.kernel_drift)
        # The kernel's norm is that of its low degrees, so its drift alone can miss the high ones.
        _, beyond = tangent.beyond_linear(finite.trained, run.trajectory.end)
        departures.extend((targets[group] * w) @ beyond[:, 0] / amplitude)
    drift, departure = float(np.max(drifts)), float(np.abs(departures).max())
    rounded = max(outcome.offset_size, _sensitivity(finite, tangent))
    # Rounding passes for nonlinearity too, whose cure would make it worse.
    if not warn_of_rounding(finite, rounded, amplitude) and max(drift, departure) > LAZY_BELOW:
        warn(
            f"the run left the lazy regime, so the prediction need not hold: its kernel drifted by "
            f"{drift:.1%}, and {departure:.1%} of a target was learnt by second-order change. "
            f"Lower amplitude={amplitude:g}, or widen the network.",
            TrainingWarning,
        )
    return Decay(
        name=finite.model.name,
        domain=domain,
        degrees=degrees,
        steps=t,
        measured=measured,
        predicted=dynamics.residual(_logs(values), t),
        eigenvalues=values,
        learning_rate=dynamics.learning_rate,
        amplitude=amplitude,
        n=len(x),
        kernel_drift=drift,
        sampled=sampled,
        linearized=linearized,
    )


def _logs(values: np.ndarray) -> np.ndarray:
    """log λ, where only rounding makes λ negative."""
    with np.errstate(divide="ignore"):
        return np.log(np.maximum(values, 0))


def _enough_steps(dynamics: Dynamics, values: np.ndarray) -> int:
    needed = dynamics.steps_to(_logs(values[values > 0]), np.exp(-DEFAULT_DECAY))
    return int(min(needed.max(initial=FEWEST_DEFAULT_STEPS), MAX_DEFAULT_STEPS + 1))


def _sensitivity(network: Network, tangent: Tangent) -> float:
    """How far the outputs move if each parameter moves by its own size, with a random sign.

    That times ε is what the parameters' rounding does, even to outputs that start at zero.
    """
    rng = np.random.default_rng(0)
    jolt = [
        np.asarray(leaf) * rng.choice(np.array([-1, 1], np.int8), leaf.shape)
        for leaf in network.trained
    ]
    return float(np.sqrt(np.mean(tangent.push(network.trained, jolt) ** 2)))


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


def _by_degree(
    kernel: Kernel | TorusKernel, domain: Domain, degrees: np.ndarray, learning_rate: float | None
) -> tuple[np.ndarray, Dynamics]:
    """λ_k at the degrees, and descent at a rate that all of the kernel's eigenvalues allow."""
    top = max(1, int(np.abs(degrees).max()))
    if isinstance(kernel, TorusKernel):
        top = max(top, int(np.abs(kernel.encoding.frequencies).max()))
    s = spectrum(kernel, domain, top)
    rows = [
        np.flatnonzero((s.degrees == k).reshape(len(s.degrees), -1).all(axis=1))[0] for k in degrees
    ]
    if learning_rate is None:
        return s.eigenvalues[rows], Descent(max_learning_rate(s) / 2)
    return s.eigenvalues[rows], stable_dynamics(modes_of(s), learning_rate)


def _by_rayleigh(
    gram: Gram, w: np.ndarray, targets: np.ndarray, learning_rate: float | None
) -> tuple[np.ndarray, Dynamics]:
    """The same from a Gram operator, with the targets' Rayleigh quotients for λ_k."""
    root = np.sqrt(w)[:, None]

    def times(vectors: np.ndarray) -> np.ndarray:
        return root * gram.times(root * vectors.reshape(len(w), -1))

    start = np.random.default_rng(0).standard_normal(len(w))
    operator = LinearOperator((len(w), len(w)), times, dtype=float)
    (largest,) = eigsh(operator, 1, v0=start, tol=1e-4, return_eigenvectors=False)
    values = (root * targets.T * times(root * targets.T)).sum(axis=0)
    if learning_rate is None:
        return values, Descent(1 / float(largest))
    dynamics = Descent(arguments.number("learning_rate", learning_rate))
    dynamics.require_stable(np.log(largest), "the largest eigenvalue")
    return values, dynamics


def _linear_curves(
    gram: Gram,
    w: np.ndarray,
    targets: np.ndarray,
    groups: list[np.ndarray],
    dynamics: Dynamics,
    t: np.ndarray,
) -> np.ndarray:
    """What `measured` would be if the network were linear, with this Gram matrix (Eq. 5)."""
    root = np.sqrt(w)
    matrix = gram.to_factorise("lower n, or leave out split")
    values, vectors = np.linalg.eigh(root[:, None] * matrix * root)
    parts = (root * targets) @ vectors
    mixed = np.vstack([parts[group] * parts[group].sum(axis=0) for group in groups])
    blocks = np.array_split(t, 1 + t.size * len(w) // ENTRIES_AT_ONCE)
    with np.errstate(invalid="ignore"):
        return np.vstack([dynamics.residual(_logs(values), block) @ mixed.T for block in blocks])
