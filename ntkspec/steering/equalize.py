"""`equalize`: the gains that a kernel calls for, on some points."""

import dataclasses
import warnings
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from ntkspec.backend import programs
from ntkspec.backend.arrays import Leaves
from ntkspec.backend.precision import is_staging, is_traced, working_in
from ntkspec.boundary import arguments
from ntkspec.boundary.feedback import SpectrumWarning
from ntkspec.domains import Hypercube, Sphere, Torus
from ntkspec.domains.box import Box
from ntkspec.domains.coordinates import matching_rows, points_of, weights_of
from ntkspec.domains.torus import MAX_DEGREE
from ntkspec.kernels.kernel import Kernel
from ntkspec.kernels.torus import TorusKernel
from ntkspec.models import libraries
from ntkspec.models.model import Filter, Options
from ntkspec.objective.objective import Objective
from ntkspec.spectral.dispatch import spectrum
from ntkspec.spectral.result import Spectrum
from ntkspec.steering.equalizer import Equalizer, strength_of
from ntkspec.steering.waves import squares_in_waves, waves_of
from ntkspec.tangents.building import build
from ntkspec.tangents.linearisation import Linearisation
from ntkspec.tangents.network import Network

STRENGTH = 0.5
# Random directions that measure the eigenvalues. On a line a degree has only two waves.
SAMPLES = 8
SAMPLES_ON_A_LINE = 32
# A kernel's spectrum is taken up to this degree, by which any has met the gains' floor, or is flat.
KERNEL_DEGREES = 2048
WEIGHTS_AGREE_WITHIN = 1e-4


def equalize(
    network: object,
    domain: Box | Torus | Sphere,
    x: ArrayLike,
    *,
    strength: float = STRENGTH,
    weights: ArrayLike | None = None,
    max_degree: int | None = None,
    samples: int | None = None,
    width: int | None = None,
    seed: int = 0,
    dtype: DTypeLike | None = None,
    trainable: Filter | None = None,
) -> Equalizer:
    """A loss under which the slow degrees are learnt sooner.

    Degree k of the residual gets the gain g_k ∝ (λ_k / λ_max + 1e-5)^−strength, and then decays
    as (1 − η g_k λ_k)^t. A real network's kernel changes, so make a fresh one every hundred steps
    or so, and fade the strength to 0 before the end. `train(equalize=domain)` does both.

    Args:
        network: A finite network as for `curvature`, with its `width`, `dtype` and `trainable`,
            whose kernel is measured at its present parameters. Or a `Spectrum`, whose eigenvalue of
            degree k serves any domain's, and whose last one serves all beyond. Or a `Kernel`, for
            its spectrum on a sphere or on its own torus, and otherwise on the circle.
        domain: A `Box`, a `Torus` or a `Sphere`. Degrees are those of a `Monitor`.
        x: The coordinates, (points, coordinates) or as in (height, width, 2), which the network
            takes. A full grid, in any order, has a fast transform. Any other points have a matrix
            of up to 1,024 waves that they resolve, and the rest gets the last degree's gain.
        strength: From 0, for the plain loss, to 1, under which all degrees are equally fast.
        weights: The points' weights in the loss, such as those of `Sphere.grid`, or a mask. They
            are scaled to sum to 1. On a grid they act as a window.
        max_degree: The highest degree with a gain of its own, if the points resolve it. Off a grid
            it may have up to 8,192 waves.
        samples: How many random directions measure a network's eigenvalues: 8, or 32 in one
            dimension. Each takes about a step of training.
        seed: For those directions, and for the network's parameters if they are still to be drawn.

    Returns:
        The `Equalizer`, whose `loss(outputs, y)` takes the place of ½ mean ‖outputs − y‖².

    Example:
        >>> circle = ns.Sphere(1)
        >>> x, _ = circle.grid(64)
        >>> e = ns.equalize(ns.TwoLayerReLU().ntk, circle, x, strength=1)
        >>> (e.gains * e.eigenvalues / (e.gains * e.eigenvalues)[0])[[1, 4, 8]].round(2)
        array([1., 1., 1.])
    """
    if is_staging() or is_traced(*jax.tree.leaves((network, x, strength))):
        raise TypeError("call equalize outside jax.jit and jax.grad, and pass its result in")
    plain = _plain_equalizer(domain, x, strength, weights, max_degree)
    options = Options(width=width, seed=seed, dtype=dtype, trainable=trainable)
    if isinstance(network, Spectrum | Kernel | TorusKernel):
        why = "applies to a finite network, and not to a kernel or a spectrum"
        arguments.refuse(why, samples=samples, width=width, dtype=dtype, trainable=trainable)
        eigenvalues = _by_degree(network, domain, top=int(plain.degrees[-1]))
    else:
        finite = _on_points(network, x, options, points=len(plain.waves.weights))
        eigenvalues = Gauge(finite, plain, samples).eigenvalues(finite.trained)
        if not np.isfinite(eigenvalues).all():
            raise ValueError("the network's gradients are not finite at some of the points")
    # The large arrays go to the device now, and not at each of the user's steps.
    return dataclasses.replace(tuned(plain, eigenvalues), waves=jax.device_put(plain.waves))


def _plain_equalizer(
    domain: object,
    x: Any,
    strength: object,
    weights: Any,
    max_degree: int | None = None,
    target: np.ndarray | None = None,
) -> Equalizer:
    """One for the user's points, on the host, whose eigenvalues are still all equal."""
    if not isinstance(domain, Box | Torus | Sphere):
        raise TypeError(f"domain={domain!r} must be a Box(d), a Torus(d) or a Sphere(d)")
    strength = strength_of(strength)
    points, shape = _coordinates(domain, x)
    top = None if max_degree is None else arguments.integer("max_degree", max_degree, 1)
    by_channel = None if target is None else target.reshape(len(points), -1).T
    waves = waves_of(domain, points, weights_of(weights, shape), top, by_channel)
    counts = waves.counts()
    if len(counts) == 1:
        raise ValueError(
            f"these {len(points):,} points resolve no degree of {domain} but 0: use a full grid, "
            "or more points, spread evenly"
        )
    if top is not None and top < len(counts):
        counts = np.append(counts[:top], counts[top:].sum())
    return Equalizer(
        domain=domain,
        strength=np.float64(strength),
        shape=shape,
        points=points,
        waves=waves,
        shares=counts / counts.sum(),
        relative=np.ones(len(counts)),
        largest=np.float64(1),
    )


def _coordinates(domain: Box | Torus | Sphere, x: Any) -> tuple[np.ndarray, tuple[int, ...]]:
    try:
        return points_of(domain, x)
    except (TypeError, ValueError) as error:
        error.add_note("To equalise, x must be coordinates: compute any features in the network.")
        raise


def tuned(equalizer: Equalizer, eigenvalues: np.ndarray) -> Equalizer:
    """The same for those eigenvalues. If all are 0, so that nothing is learnt, it is plain."""
    largest = eigenvalues.max()
    with np.errstate(invalid="ignore"):  # Those of a run that has diverged may be infinite.
        return dataclasses.replace(
            equalizer, relative=eigenvalues / (largest or 1), largest=largest
        )


class Gauge:
    """Measures λ_k as the mean square of J v in each wave of degree k, for random signs v."""

    def __init__(self, network: Network, equalizer: Equalizer, samples: int | None = None) -> None:
        waves, by_default = (
            equalizer.waves,
            SAMPLES if equalizer.domain.d > 1 else SAMPLES_ON_A_LINE,
        )
        self._samples = by_default if samples is None else arguments.integer("samples", samples, 1)
        self._waves, self._degrees = waves, len(equalizer.degrees)
        self._rng = np.random.default_rng(network.variables.seed)
        self._linearisation, self._dtype = Linearisation([network]), network.dtype
        self._like = network.trained
        self._squares = programs.reusable(squares_in_waves)

    def eigenvalues(self, trained: Leaves) -> np.ndarray:
        """At those parameters, and averaged over the channels."""
        trained = self._linearisation.jacobian.put(trained)
        squares = sum(self._squares_of_a_change(trained) for _ in range(self._samples))
        return self._waves.by_degree(np.divide(squares, self._samples))[: self._degrees]

    def _squares_of_a_change(self, trained: Leaves) -> np.ndarray:
        change = self._linearisation.jvp(trained, random_signs(self._like, self._rng))
        by_point = change.astype(self._dtype).reshape(len(self._waves.weights), -1)
        with working_in(self._dtype):
            return np.array(self._squares(self._waves, by_point), float) / by_point.shape[1]


def random_signs(like: Leaves, rng: np.random.Generator) -> Leaves:
    """A direction v among the parameters, with E v vᵀ = I."""

    def of_one(leaf: Any) -> np.ndarray:
        real, imaginary = 2 * rng.integers(2, size=(2, *leaf.shape), dtype=np.int8) - 1
        return np.asarray(real + 1j * imaginary if jnp.iscomplexobj(leaf) else real, leaf.dtype)

    return list(map(of_one, like))


def equalizer_for(
    objective: Objective, domain: object, x: Any, strength: object, max_degree: int | None = None
) -> Equalizer:
    """The plain one for an objective of one term, whose rows of `x` may be lines of a grid."""
    (term,) = objective.terms
    points = int(np.prod(np.shape(x)[:-1])) if np.ndim(x) > 2 else term.network.points
    _require_outputs_at(term.network, points)
    weights = np.repeat(term.weights, points // term.network.points)
    return _plain_equalizer(
        domain, x, strength, weights, max_degree, target=term.loss.as_outputs(term.y)
    )


def matched(equalizer: Equalizer, objective: Objective, x: Any) -> Equalizer:
    """The same in the order of the objective's points `x`, which must be its own, as weighted."""
    weights, of_rows = np.asarray(equalizer.waves.weights), objective.point_weights
    of_rows, count = of_rows / of_rows.sum(), len(weights)
    points = _coordinates(equalizer.domain, x)[0]
    if len(points) != count:
        raise ValueError(f"the equaliser is for {count:,} points, and x has {len(points):,}")
    _require_outputs_at(objective.network, count)
    of_points = np.repeat(of_rows, count // len(of_rows))
    order = matching_rows(np.asarray(equalizer.points), weights, points, of_points)
    if order is None:
        raise ValueError(
            "the equaliser is for other points than x: make it from this x, in any order, or pass "
            f"equalize={equalizer.domain}"
        )
    by_row = weights[order].reshape(len(of_rows), -1).sum(axis=1)
    if not np.allclose(by_row, of_rows, rtol=WEIGHTS_AGREE_WITHIN, atol=0):
        raise ValueError(
            "the equaliser has other weights than the run: give each point the same in both, "
            "with x as (points, coordinates)"
        )
    waves = equalizer.waves.reordered(order)
    return dataclasses.replace(equalizer, shape=(count,), points=points, waves=waves)


def _require_outputs_at(network: Network, points: int) -> None:
    """Refuses a network that does not give each coordinate its own outputs."""
    if network.layout.size % points:
        raise ValueError(
            f"the network gives {network.layout.size:,} numbers for the {points:,} points of x: "
            "pass x as (points, coordinates), with a row of outputs for each"
        )


def _on_points(given: object, x: Any, options: Options, points: int) -> Network:
    """The network gets a grid in its own shape if it can take that, and else a row per point."""
    try:
        model = libraries.adopt(given)
    except TypeError as error:
        error.add_note("equalize also takes a Kernel, or a Spectrum by degree.")
        raise
    try:
        network = build(model, x, options)
        _require_outputs_at(network, points)
    except (TypeError, ValueError):
        if np.ndim(x) <= 2:
            raise
        network = build(model, arguments.real_array("x", x).reshape(points, -1), options)
    return network


def _by_degree(
    source: Spectrum | Kernel | TorusKernel, domain: Box | Torus | Sphere, top: int
) -> np.ndarray:
    """An unresolved degree counts as the bound on it, so that its gain errs on the stable side."""
    known = source if isinstance(source, Spectrum) else _spectrum_of(source, domain, top)
    if isinstance(known.domain, Hypercube):
        raise ValueError(f"the degrees of a spectrum on {known.domain} are not those of {domain}")
    values = np.where(known.resolved, np.maximum(known.estimates, 0), known.errors)
    last = int(known.degrees.max())
    rings = np.floor(known.radii + 0.5).astype(int)
    means = (np.bincount(rings, values) / np.maximum(np.bincount(rings), 1))[: last + 1]
    beyond = next((value for value in means[::-1] if value > 0), 0.0)
    return np.append(means, np.full(max(top - last, 0), beyond))[: top + 1]


def _spectrum_of(kernel: Kernel | TorusKernel, domain: Box | Torus | Sphere, top: int) -> Spectrum:
    natural: Sphere | Torus = domain if isinstance(domain, Sphere) else Sphere(1)
    if isinstance(kernel, TorusKernel):
        natural = kernel.encoding.domain
        top = min(top, MAX_DEGREE.get(natural.d, top))
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".* can resolve at ", SpectrumWarning)
        return spectrum(kernel, natural, min(top, KERNEL_DEGREES))
