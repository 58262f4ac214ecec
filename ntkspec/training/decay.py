"""`measure_decay`: a real network against (1 − ηλ_k)^t."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy.sparse.linalg import LinearOperator, eigsh

from ntkspec import arguments
from ntkspec.domains import Domain, Torus, require_domain
from ntkspec.feedback import TrainingWarning, warn
from ntkspec.networks.kernel import Kernel
from ntkspec.networks.two_layer import TwoLayerReLU
from ntkspec.precision import training_dtype, working_in
from ntkspec.spectral.dispatch import spectrum
from ntkspec.spectral.sample import Gram
from ntkspec.training import tangent
from ntkspec.training.decay_result import Decay
from ntkspec.training.empirical import empirical_kernel
from ntkspec.training.model import BuiltIn, build, embed, name_of
from ntkspec.training.objective import MAX_STEPS, descent
from ntkspec.training.run import train

# Small enough to stay lazy, and large enough to stand above the outputs' rounding.
AMPLITUDES = {"float64": 1e-4, "float32": 1e-3}
LAZY_BELOW = 0.05
MAX_DEFAULT_STEPS = 100_000


def measure_decay(
    network: Any,
    domain: Domain,
    degrees: Any,
    *,
    width: int | None = None,
    learning_rate: float | None = None,
    steps: int | None = None,
    seed: int = 0,
    dtype: Any = None,
    n: int | None = None,
    amplitude: float | None = None,
    shared: bool | None = None,
    split: bool = False,
    kernel: Any = None,
    devices: Sequence[Any] | None = None,
    progress: bool | None = None,
) -> Decay:
    """Trains a network on one harmonic of each degree, and records how the residual decays.

    The run is plain gradient descent from a zero output, on a quadrature grid where the domain has
    one, and on random points otherwise.

    Args:
        network: As for `train`, and so are `width`, `seed`, `dtype`, `devices` and `progress`.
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
            there is none, λ_k is each target's Rayleigh quotient under the empirical kernel.

    Warns:
        TrainingWarning: If the run is not lazy: the kernel drifts by over 5%, or the network's
            linearisation misses over 5% of what it learnt of a target.

    Example:
        >>> d = ns.measure_decay(ns.TwoLayerReLU(), ns.Sphere(1), degrees=[2, 5], width=16384)
        >>> bool(d.gaps["total"].max() < 0.02)
        True
    """
    require_domain(domain)
    degrees, dtype = _distinct(degrees, domain), training_dtype(dtype)
    n = None if n is None else arguments.integer("n", n, 1)
    amplitude = (
        AMPLITUDES[dtype.name] if amplitude is None else arguments.number("amplitude", amplitude)
    )
    x, w = domain._design(degrees, n, arguments.integer("seed", seed))
    targets = _orthonormal(np.array([domain.harmonic(k, x) for k in degrees]), w)
    finite: dict[str, Any] = {"width": width, "seed": seed, "dtype": dtype}

    kernel = _kernel_of(network, x.shape[1]) if kernel is None else kernel
    if kernel is None:
        values, largest = _empirical_eigenvalues(network, x, w, targets, **finite)
    else:
        values, largest = _eigenvalues(kernel, domain, degrees)
    rate = _stable_rate(learning_rate, largest)
    steps = _enough_steps(rate, values) if steps is None else steps
    t = np.arange(arguments.integer("steps", steps, 0, MAX_STEPS) + 1)
    arguments.require_memory(64 * t.size * len(degrees), f"steps={steps}", "take fewer")

    if shared is None:
        shared = not (isinstance(network, TwoLayerReLU) and x.shape[1] == 2)
    runs = 1 if arguments.flag("shared", shared) else len(degrees)
    groups = np.array_split(np.arange(len(degrees)), runs)
    sampled = linearized = None
    if arguments.flag("split", split):
        if kernel is not None:
            matrix = Gram(kernel, x).dense("lower n, or leave out split")
            sampled = _linear_curves(matrix, w, targets, groups, rate, t)
        matrix = empirical_kernel(network, x, **finite)
        linearized = _linear_curves(matrix, w, targets, groups, rate, t)

    measured, drifts, departures = np.full((len(t), len(degrees)), np.nan), [], []
    for group in groups:
        run = train(
            network,
            x,
            amplitude * targets[group].sum(axis=0),
            optimizer=descent(rate),
            steps=t[-1],
            weights=w,
            probes=targets[group],
            devices=devices,
            progress=progress,
            **finite,
        )
        measured[: run.steps + 1, group] = run.projections / run.projections[0]
        drifts.append(run.kernel_drift)
        # The kernel's norm is that of its low degrees, so its drift alone can miss the high ones.
        departures.extend((targets[group] * w) @ run._nonlinear_part(x) / amplitude)
    drift, departure = float(np.max(drifts)), float(np.abs(departures).max())
    if max(drift, departure) > LAZY_BELOW:
        warn(
            f"the run left the lazy regime, so the prediction need not hold: its kernel drifted by "
            f"{drift:.1%}, and {departure:.1%} of a target was learnt by second-order change. "
            f"Lower amplitude={amplitude:g}, or widen the network.",
            TrainingWarning,
        )
    predicted = (1 - rate * values) ** t[:, None]
    return Decay(
        name_of(network),
        domain,
        degrees,
        t,
        measured,
        predicted,
        values,
        rate,
        amplitude,
        len(x),
        drift,
        sampled,
        linearized,
    )


def _stable_rate(learning_rate: float | None, largest: float) -> float:
    if learning_rate is None:
        return 1 / largest
    rate = arguments.number("learning_rate", learning_rate)
    if rate * largest >= 2:
        raise ValueError(
            f"learning_rate={rate:g} diverges: "
            f"the largest eigenvalue needs less than {2 / largest:.4g}"
        )
    return rate


def _enough_steps(rate: float, values: np.ndarray) -> int:
    """What the slowest degree that is not null needs to fall to exp(−3.5), or 3%."""
    slowest = np.abs(1 - rate * values[values > 0]).max(initial=0.9)
    return int(min(3.5 / max(-np.log(slowest), 1e-9), MAX_DEFAULT_STEPS)) + 1


def _distinct(degrees: Any, domain: Domain) -> np.ndarray:
    if domain == Torus(2):
        result = Torus(2)._frequencies(degrees, "degrees")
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


def _kernel_of(network: Any, input_dim: int) -> Any:
    if isinstance(network, BuiltIn):
        return network.ntk
    is_stax = isinstance(network, tuple) and len(network) == 3
    return Kernel.from_stax(network, input_dim) if is_stax and input_dim > 1 else None


def _eigenvalues(kernel: Any, domain: Domain, degrees: np.ndarray) -> tuple[np.ndarray, float]:
    """λ_k at the degrees, and the largest eigenvalue of all."""
    top = max(1, int(np.abs(degrees).max()))
    if hasattr(kernel, "_encoding"):
        top = max(top, int(np.abs(kernel._encoding.frequencies).max()))
    s = spectrum(kernel, domain, top)
    rows = [
        np.flatnonzero((s.degrees == k).reshape(len(s.degrees), -1).all(axis=1))[0] for k in degrees
    ]
    return s.eigenvalues[rows], float(np.nanmax(s.eigenvalues))


def _empirical_eigenvalues(
    network: Any,
    x: np.ndarray,
    w: np.ndarray,
    targets: np.ndarray,
    width: Any,
    seed: int,
    dtype: Any,
) -> tuple[np.ndarray, float]:
    """The targets' Rayleigh quotients, and the largest eigenvalue, of the empirical kernel."""
    rows, root = embed(network, x), np.sqrt(w)
    with working_in(dtype):
        model, params = build(network, rows, width, seed, dtype)

        def times(v: np.ndarray) -> np.ndarray:
            return root * tangent.times(model, params, rows, root * v.ravel())

        start = np.random.default_rng(0).standard_normal(len(w))
        operator = LinearOperator((len(w), len(w)), times, dtype=float)
        (largest,) = eigsh(operator, 1, v0=start, tol=1e-4, return_eigenvectors=False)
        return np.array([v @ times(v) for v in root * targets]), float(largest)


def _linear_curves(
    matrix: np.ndarray, w: np.ndarray, targets: np.ndarray, groups: Any, rate: float, t: np.ndarray
) -> np.ndarray:
    """What `measured` would be if the network were linear, with this Gram matrix (Eq. 5)."""
    root = np.sqrt(w)
    values, vectors = np.linalg.eigh(root[:, None] * matrix * root)
    parts = (root * targets) @ vectors
    mixed = np.vstack([parts[group] * parts[group].sum(axis=0) for group in groups])
    blocks = np.array_split(t, 1 + t.size * len(w) // 2**22)
    with np.errstate(over="ignore", invalid="ignore"):
        return np.vstack([(1 - rate * values) ** block[:, None] @ mixed.T for block in blocks])
