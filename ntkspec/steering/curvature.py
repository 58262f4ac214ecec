"""`curvature`: a rate finder that trains nothing."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh
from numpy.typing import ArrayLike, DTypeLike

from ntkspec.backend import placement
from ntkspec.backend.arrays import PyTree
from ntkspec.boundary import memory
from ntkspec.boundary.layout import row_ranges
from ntkspec.linalg.lanczos import Top, top_of_product
from ntkspec.linalg.operator import Operator
from ntkspec.models.model import Filter, Options
from ntkspec.objective.hessian import Hessian, NoCurvatureError
from ntkspec.objective.sampling import SAMPLED_POINTS, Sample
from ntkspec.objective.terms import Term
from ntkspec.steering.optimizer import FrozenOptimizer, required
from ntkspec.steering.rates import Curvature
from ntkspec.tangents.gram import TangentGram
from ntkspec.tangents.network import Network

TOP_WITHIN = 0.01  # A bound. The error is usually far less.
MOST_PRODUCTS = 20
VECTORS_KEPT = 100  # over the outputs, by Lanczos' method and the probes
PROBES = 32  # passes for the trace, at most
# A network that is this cheap, in bytes of activations over all passes, gets up to so many.
CHEAP_BYTES, MOST_CHEAP_PASSES = 2**27, 512


def curvature(
    network: object,
    x: PyTree,
    y: ArrayLike | None = None,
    *,
    loss: str | Callable[[Any, Any], Any] = "squared",
    batch_size: int | None = None,
    weights: ArrayLike | None = None,
    center: bool | None = None,
    max_points: int | None = SAMPLED_POINTS,
    optimizer: Any = None,
    adam_state: PyTree = None,
    width: int | None = None,
    seed: int = 0,
    dtype: DTypeLike | None = None,
    trainable: Filter | None = None,
    devices: Sequence[jax.Device] | None = None,
) -> Curvature:
    """Finds the rate of SGD for any batch size and momentum, without training.

    It measures the Gauss–Newton matrix Jᵀ H J at the network's present parameters, where H is the
    Hessian of the loss in the outputs. For the squared loss ½ mean ‖y − f‖², that has the
    eigenvalues of `gram / n`. It takes at most 20 products with the kernel, and a pass back for
    each output, and makes no matrix.

    A network in training mode is measured so: with each batch's own statistics, and with one mask
    of dropout for each batch. Its buffers, its mode and your random state stay as they are.

    Args:
        network: As for `train`, and so are all the arguments not listed here. It may be a PyTorch
            module. For a loss of several parts, pass `(params, terms)`.
        x: The inputs; or, with no `y`, a loader: any iterable of batches `(x, y)`.
        loss: A name; or a function of (outputs, targets) in the network's framework, such as
            `torch.nn.CrossEntropyLoss()`. It must be convex in the outputs. Results are in its
            units.
        batch_size: That of your loop, if `x` is no loader. It matters to batch statistics and to a
            loss that sums; without it, the points that are measured are one batch.
        center: Whether the outputs are taken to be 0, as at the start of a centred run.
        max_points: A term with more is measured on a random sample of this many, in which rare
            large rows are not missed; or of fewer, if they have over 4 million outputs. None takes
            all.
        optimizer: Your PyTorch optimiser, or your optax transformation, after some real steps. The
            matrix is then preconditioned as its steps are: by 1 / (√v̂ + ε), for Adam.
        adam_state: The state of that transformation, whether it is Adam or another.
        devices: Those that share the points, as for `empirical_kernel`.

    Returns:
        The `Curvature`, whose `learning_rate(batch_size, momentum)` is the rate to use.

    Example:
        >>> import numpy as np
        >>> x = np.tile(np.diag([2.0, 1.0, 1.0, 1.0]), (50, 1))
        >>> c = ns.curvature((np.zeros(4), lambda w, x: x @ w), x, np.ones(200))
        >>> round(c.top, 6), round(c.trace, 6), round(c.max_learning_rate(batch_size=1), 3)
        (1.0, 1.75, 0.727)
    """
    options = Options(width=width, seed=seed, dtype=dtype, trainable=trainable, training=True)
    given = network, x, y, weights, adam_state
    with placement.sharing(devices, given, (Term,)) as (mesh, (network, x, y, weights, adam_state)):
        sample = Sample.of(
            network,
            x,
            y,
            options,
            max_points=max_points,
            batch_size=batch_size,
            weights=weights,
            loss=loss,
            center=center,
        )
        now = sample.objective.network
        frozen = required(optimizer, adam_state, network, now)
        return CurvatureEstimator(sample, mesh).measure(now, frozen)


class CurvatureEstimator:
    """Measures a sample's curvature at any parameters, and compiles only once.

    Attributes:
        sample: The points that it measures.
        gram: The kernel there, at the start.
        offsets: What is subtracted from the outputs.
    """

    def __init__(self, sample: Sample, mesh: Mesh | None = None) -> None:
        rows = sum(layout.size for layout in sample.objective.layouts)
        what = f"the curvature in {rows:,} outputs"
        memory.require(8 * VECTORS_KEPT * rows, what, "lower max_points, or the size of a batch")
        self.sample, self.gram = sample, TangentGram(sample.objective.networks, mesh=mesh)
        self.offsets = sample.objective.offsets(self.gram.linearisation)

    def measure(self, now: Network, optimizer: FrozenOptimizer | None) -> Curvature:
        """At the variables of a network that computes as its own do."""
        preconditioner = None if optimizer is None else optimizer.preconditioner
        gram = self.gram.at(now.trained).with_state(now.fixed, preconditioner)
        ranges, hessians = row_ranges(gram.layouts), self._hessians(gram)

        def hessian_times(u: np.ndarray) -> np.ndarray:
            pairs = zip(hessians, ranges, strict=True)
            return np.concatenate([each.matmat(u[rows, None])[:, 0] for each, rows in pairs])

        seed = now.variables.seed
        top = top_of_product(_Finite(gram), hessian_times, seed, TOP_WITHIN, MOST_PRODUCTS)
        traces, trace_variance, top_variance, bias = np.zeros(len(ranges)), 0.0, 0.0, 0.0
        for i, chances in enumerate(self.sample.chances):
            parts, probe_variance = _parts_of_trace(gram, i, hessians[i], top)
            shares = top.shares[ranges[i]].reshape(len(chances), -1).sum(axis=1)
            traces[i] = parts.sum()
            trace_variance += probe_variance + _variance_of_sum(parts, chances)
            top_variance += _variance_of_sum(top.value * shares, chances)
            # A sample's top eigenvalue is too high, by about one point's part of the trace.
            bias += max(0.0, float(np.mean((1 - chances) * parts)))
        pairs = zip(gram.layouts, hessians, strict=True)
        noise = traces / [each.outputs if h.treats_outputs_alike else 1 for each, h in pairs]
        if not self.sample.objective.has_terms:  # A loader's shapes of row are one term.
            traces, noise = traces.sum(keepdims=True), noise.sum(keepdims=True)
        return Curvature(
            name=now.model.name,
            top=top.value,
            trace=float(traces.sum()),
            top_error=top.error + math.sqrt(top_variance) + min(bias, top.value),
            trace_error=math.sqrt(trace_variance),
            products=len(top.duals),
            n=gram.points,
            batch_size=self.sample.batch_size,
            points=self.sample.points,
            traces=traces,
            noise=noise,
            summed_over=self.sample.points_in_a_step if hessians[0].is_summed else None,
            dynamics=None if optimizer is None else optimizer.dynamics,
        )

    def _hessians(self, gram: TangentGram) -> list[Hessian]:
        """Each summand's, at the outputs that the kernel's parameters give."""
        outputs = gram.linearisation.outputs(gram.trained) - self.offsets
        gram.linearisation.require_finite(outputs)
        batch_size, hessians = self.sample.points_in_a_step, []
        for term, rows in zip(self.sample.objective.terms, row_ranges(gram.layouts), strict=True):
            hessians.append(
                Hessian(term, outputs[rows].reshape(term.network.points, -1), batch_size)
            )
            if not term.loss.is_convex:
                hessians[-1].require_convex()
        if all(hessian.is_zero for hessian in hessians):
            raise NoCurvatureError(
                "the loss has no curvature at these outputs, as L1 and the hinge have none, and so "
                "no rate at which it turns unstable: use find_learning_rate"
            )
        return hessians


class _Finite(Operator):
    """A kernel that refuses a product which its gradient has spoilt."""

    def __init__(self, gram: TangentGram) -> None:
        self._gram, self.size, self.rounding = gram, gram.size, gram.rounding

    def matmat(self, block: np.ndarray) -> np.ndarray:
        product = self._gram.matmat(block)
        self._gram.require_finite(product)
        return product


def _variance_of_sum(parts: np.ndarray, chances: np.ndarray) -> float:
    """That which drawing its points gives to a sum over a sample."""
    doubts = np.maximum(1 - chances, 0)
    return float(doubts @ (parts - np.average(parts, weights=doubts)) ** 2) if doubts.any() else 0.0


def _parts_of_trace(
    gram: TangentGram, position: int, hessian: Hessian, top: Top
) -> tuple[np.ndarray, float]:
    """Each point's part of tr(K H) in one summand, and the variance that probes add to it."""
    network, rng = gram.networks[position], np.random.default_rng(0)
    shape = network.points, network.layout.outputs
    work = network.workspace(network.points) + network.variables.size * network.dtype.itemsize
    passes = np.clip(CHEAP_BYTES // work, PROBES, MOST_CHEAP_PASSES)
    if network.is_pointwise and not hessian.couples_points:
        if shape[1] <= passes:
            return gram.squares(position, hessian.roots_by_point()).sum(axis=1), 0.0
        by_probe = _by_polarisation(
            gram, position, hessian, rng.choice([-1.0, 1.0], (PROBES // 2, *shape))
        )
    elif hessian.size <= passes:
        units = np.eye(hessian.size).reshape(-1, *shape)
        return _by_products(gram, position, hessian, units, top).sum(axis=1), 0.0
    else:
        by_probe = _by_products(
            gram, position, hessian, rng.choice([-1.0, 1.0], (PROBES, *shape)), top
        )
    return by_probe.mean(axis=1), float(by_probe.sum(axis=0).var(ddof=1) / by_probe.shape[1])


def _by_products(
    gram: TangentGram, position: int, hessian: Hessian, probes: np.ndarray, top: Top
) -> np.ndarray:
    """zᵀ K H z for each probe z, as (points, probes), but for the large eigenvalues.

    Those would make most of the noise, and the `top` has their part exactly.
    """
    rows, parts = row_ranges(gram.layouts)[position], []
    for probe in probes:
        column = -(top.duals[:, rows] @ probe.ravel()) @ top.duals
        column[rows] += hessian.times(probe).ravel()
        product = gram.matmat(column[:, None])[rows, 0] * probe.ravel()
        parts.append(
            (product + top.diagonal[rows] * probe.ravel() ** 2).reshape(probe.shape).sum(axis=1)
        )
    return np.column_stack(parts)


def _by_polarisation(
    gram: TangentGram, position: int, hessian: Hessian, probes: np.ndarray
) -> np.ndarray:
    """The same within each point, which is far less noisy, as a difference of two squares."""
    z = np.moveaxis(probes, 0, 1)
    pushed = np.stack([hessian.times(probe) for probe in probes], axis=1)
    sizes = np.sqrt(np.mean(pushed**2, axis=2, keepdims=True))
    pushed /= np.where(sizes > 0, sizes, 1)
    plus, minus = (gram.squares(position, z + sign * pushed) for sign in (1, -1))
    return sizes[..., 0] * (plus - minus) / 4
