"""`curvature`: a rate finder that trains nothing."""

import math
from collections.abc import Sequence

import jax
import numpy as np
from jax.sharding import Mesh
from numpy.typing import ArrayLike, DTypeLike

from ntkspec.backend import placement
from ntkspec.backend.arrays import PyTree
from ntkspec.boundary import arguments
from ntkspec.boundary.feedback import TrainingWarning, warn
from ntkspec.boundary.layout import row_ranges
from ntkspec.linalg.lanczos import extreme_eigenvalues
from ntkspec.linalg.operator import Operator
from ntkspec.models.model import Filter, Options
from ntkspec.objective.objective import Objective, Summand, objective_of
from ntkspec.objective.terms import Term
from ntkspec.steering.adam import DEFAULT_B2, DEFAULT_EPS, FrozenAdam, adam_of
from ntkspec.steering.rates import Curvature
from ntkspec.tangents.gram import TangentGram
from ntkspec.tangents.network import Network

SAMPLED_POINTS = 512
TOP_WITHIN = 0.01  # The residual, which bounds the error. That is usually far less.
MOST_PRODUCTS = 20
PROBES = 32  # passes back for the trace, at most


def curvature(
    network: object,
    x: PyTree,
    y: ArrayLike | None = None,
    *,
    loss: str = "squared",
    weights: ArrayLike | None = None,
    center: bool | None = None,
    max_points: int | None = SAMPLED_POINTS,
    adam_state: PyTree = None,
    b2: float = DEFAULT_B2,
    eps: float = DEFAULT_EPS,
    width: int | None = None,
    seed: int = 0,
    dtype: DTypeLike | None = None,
    trainable: Filter | None = None,
    devices: Sequence[jax.Device] | None = None,
) -> Curvature:
    """Finds the learning rate for any batch size and momentum, without training.

    It measures the Gauss–Newton matrix mean(Jᵀ H J) at the network's present parameters, where H is
    the Hessian of a point's loss in its outputs. For the squared loss ½ mean ‖y − f‖², that has
    the eigenvalues of `gram / n`. It takes at most 20 products with the kernel, and a pass back for
    each output, and makes no matrix.

    Args:
        network: As for `train`, and so are `x`, `y` and all the arguments not listed here. It may
            be a PyTorch module. For a loss of several parts, pass `(params, terms)`.
        center: Whether the outputs are taken to be 0, as at the start of a centred run. That
            matters only to cross-entropy.
        max_points: A term with more is measured on a random sample of this many. None takes all.
        adam_state: The optax state of Adam after some real steps, or a `torch.optim.Adam`, for the
            matrix that is preconditioned by 1 / (√v̂ + ε). `b2` and `eps` are as for `forecast`.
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
    given = network, x, y, weights, adam_state
    with placement.sharing(devices, given, (Term,)) as (mesh, (network, x, y, weights, adam_state)):
        adam = adam_of(adam_state, b2, eps, network)
        options = Options(width=width, seed=seed, dtype=dtype, trainable=trainable)
        whole = objective_of(network, x, y, options, weights=weights, loss=loss, center=center)
        most = None if max_points is None else arguments.integer("max_points", max_points, 2)
        return CurvatureEstimator(whole, most, mesh).measure(whole.network, adam)


class GaussNewtonMatrix(Operator):
    """Bᵀ √w K √w B, where B Bᵀ is each point's Hessian: it has the eigenvalues of Jᵀ w H J."""

    def __init__(self, gram: TangentGram, terms: Sequence[Summand], outputs: np.ndarray) -> None:
        self._gram, self._terms = gram, terms
        self._outputs, self.size, self.rounding = self.by_term(outputs), gram.size, gram.rounding

    def by_term(self, values: np.ndarray) -> list[np.ndarray]:
        """A vector over the rows, as (points, outputs) for each term."""
        pairs = zip(self._terms, row_ranges(self._gram.layouts), strict=True)
        return [values[rows].reshape(term.y.shape) for term, rows in pairs]

    def root_times(self, position: int, u: np.ndarray, transposed: bool = False) -> np.ndarray:
        """√w B u within one term, for u of the shape (…, points, outputs)."""
        term = self._terms[position]
        times = term.loss.root_transposed_times if transposed else term.loss.root_times
        return np.sqrt(term.weights)[:, None] * times(self._outputs[position], u)

    def matmat(self, block: np.ndarray) -> np.ndarray:
        def through_roots(columns: np.ndarray, transposed: bool) -> np.ndarray:
            parts = (enumerate(self.by_term(column)) for column in columns.T)
            found = ([self.root_times(i, u, transposed) for i, u in part] for part in parts)
            return np.column_stack([np.concatenate(column, axis=None) for column in found])

        product = self._gram.matmat(through_roots(block, transposed=False))
        self._gram.require_finite(product)
        return through_roots(product, transposed=True)


class CurvatureEstimator:
    """Measures an objective's curvature at any parameters, and compiles only once.

    Attributes:
        gram: The kernel on the points that it measures, at the start.
        offsets: What is subtracted from the outputs there.
    """

    def __init__(
        self, whole: Objective, max_points: int | None = None, mesh: Mesh | None = None
    ) -> None:
        self._whole = whole
        self._objective = whole if max_points is None else whole.sample(max_points)
        self.gram = TangentGram(self._objective.networks, mesh=mesh)
        self.offsets = self._objective.offsets(self.gram.linearisation)

    def measure(self, now: Network, adam: FrozenAdam | None) -> Curvature:
        """At the variables of a network that computes as its own do."""
        trained, fixed = now.trained, now.fixed
        preconditioner = None if adam is None else adam.preconditioner(trained)
        if adam is not None and adam.doubt:
            warn(f"this curvature is for plain Adam, and {adam.doubt}", TrainingWarning)
        gram, terms = self.gram.at(trained).with_state(fixed, preconditioner), self._objective.terms
        outputs = gram.linearisation.outputs(gram.trained) - self.offsets
        gram.linearisation.require_finite(outputs)
        matrix = GaussNewtonMatrix(gram, terms, outputs)
        ends = extreme_eigenvalues(
            matrix, gram.networks[0].variables.seed, TOP_WITHIN, MOST_PRODUCTS
        )
        top, shares = max(ends.top, 0.0), matrix.by_term(ends.top_vector() ** 2)
        points = np.array([network.points for network in self._whole.networks])
        sampled = np.array([network.points for network in gram.networks])
        left_out = 1 - sampled / points
        traces, trace_variance, top_variance = np.zeros(len(terms)), 0.0, 0.0
        for i in range(len(terms)):
            parts, probe_variance = _parts_of_trace(i, gram, matrix)
            traces[i] = parts.sum()
            trace_variance += probe_variance + left_out[i] * len(parts) * parts.var()
            top_variance += left_out[i] * sampled[i] * np.var(top * shares[i].sum(axis=1))
        # A sample's top eigenvalue is too high, by about the trace over its points.
        bias = float(left_out @ (traces / sampled))
        sharing = [term.network.layout.outputs if term.loss.is_squared else 1 for term in terms]
        return Curvature(
            name=self._whole.network.model.name,
            top=top,
            trace=float(traces.sum()),
            top_error=ends.residual + math.sqrt(top_variance) + bias,
            trace_error=math.sqrt(trace_variance),
            products=ends.lanczos.products,
            n=int(sampled.sum()),
            points=points,
            traces=traces,
            noise=traces / sharing,
            adam_momentum=None if adam is None else adam.settings["b1"],
        )


def _parts_of_trace(
    position: int, gram: TangentGram, matrix: GaussNewtonMatrix
) -> tuple[np.ndarray, float]:
    """A term's trace by point, if they do not interact; and the variance that probes add."""
    network = gram.networks[position]
    shape = network.points, network.layout.outputs
    size = shape[1] if network.is_pointwise else math.prod(shape)
    if size <= PROBES:
        probes = np.eye(size).reshape(size, -1, shape[1]) * np.ones((1, *shape))
    else:
        probes = np.random.default_rng(0).choice([-1, 1], (PROBES, *shape)) / math.sqrt(PROBES)
    cotangents = np.moveaxis(matrix.root_times(position, probes), 0, 1)
    squares = gram.squares(position, cotangents)
    variance = PROBES * squares.sum(axis=0).var() if size > PROBES else 0.0
    return squares.sum(axis=1), float(variance)
