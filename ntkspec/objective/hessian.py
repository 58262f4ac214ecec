"""`Hessian`: that of a summand's loss in its outputs, found by calling the loss."""

import functools
from collections.abc import Callable

import jax
import numpy as np

from ntkspec.linalg.lanczos import extreme_eigenvalues
from ntkspec.linalg.operator import Operator, cut
from ntkspec.models import inputs
from ntkspec.objective.objective import Summand

PRODUCTS_FOR_CONVEXITY = 20
# An eigenvalue may be negative by this share of the largest, or by so many roundings.
NEGATIVE_SHARE, ROUNDINGS = 0.01, 100
DOUBLED_WITHIN = 1e-3


class NoCurvatureError(ValueError):
    """A loss or an optimiser has no matrix that would say what rate is stable."""


class Hessian(Operator):
    """Its rows are the summand's. Each point counts by its weight.

    A loss that sums over its points, or lets them interact, is taken as on the user's batches.

    Attributes:
        couples_points: Whether it has entries between points, as a contrastive loss does.
        is_summed: Whether the loss sums over its points, and does not average.
    """

    def __init__(self, term: Summand, outputs: np.ndarray, batch_size: int) -> None:
        """`outputs` has the shape (points, outputs)."""
        self._term, self._outputs = term, outputs
        self.size, self.rounding = outputs.size, term.loss.criterion.rounding
        self._probe = np.random.default_rng(0).uniform(1, 2, outputs.shape)
        self._take_batches(len(outputs))
        self.couples_points = not term.loss.is_pointwise and self._has_entries_between_points()
        self.is_summed = not term.loss.is_by_point and self._doubles()
        has_batches = batch_size < len(outputs) and not term.loss.is_pointwise
        if has_batches and (self.couples_points or self._depends_on_its_batch(batch_size)):
            self._take_batches(batch_size)
        if self.is_summed:
            self._roots = np.sqrt(term.weights * batch_size)[:, None]

    def _take_batches(self, size: int) -> None:
        term, self._parts = self._term, cut(len(self._outputs), size)
        self._products: list[Callable[[np.ndarray], np.ndarray]] = [
            term.loss.criterion.hessian(self._outputs[part], inputs.take(term.y, part))
            for part in self._parts
        ]
        sizes = np.concatenate([np.full(p.stop - p.start, p.stop - p.start) for p in self._parts])
        self._roots = np.sqrt(term.weights * sizes)[:, None]

    def _has_entries_between_points(self) -> bool:
        is_pushed = np.random.default_rng(0).permutation(len(self._outputs)) % 2 == 0
        product = np.abs(self.times(self._probe * is_pushed[:, None]))
        return bool(product[~is_pushed].max(initial=0) > self.rounding**0.5 * product.max())

    def _depends_on_its_batch(self, size: int) -> bool:
        """Whether some points' blocks change by more than a factor when the others are gone."""
        term, among = self._term, self._products[0](self._probe)[:size].ravel()
        times = term.loss.criterion.hessian(self._outputs[:size], inputs.take(term.y, slice(size)))
        alone = times(self._probe[:size]).ravel()
        gap = alone * np.abs(among).sum() - among * np.abs(alone).sum()
        return bool(
            np.abs(gap).sum() > self.rounding**0.5 * np.abs(among).sum() * np.abs(alone).sum()
        )

    def _doubles(self) -> bool:
        """Whether the loss of each point twice is twice as large."""
        both = self._outputs, self._term.y
        twice = jax.tree.map(lambda rows: np.concatenate([rows, rows]), both)
        once, doubled = (self._term.loss.criterion.values(*each).mean() for each in (both, twice))
        return bool(abs(doubled - 2 * once) < DOUBLED_WITHIN * abs(once))

    def times(self, u: np.ndarray) -> np.ndarray:
        """H u, both of the shape (points, outputs)."""
        scaled, pairs = self._roots * u, zip(self._products, self._parts, strict=True)
        product = self._roots * np.concatenate([times(scaled[part]) for times, part in pairs])
        if not np.isfinite(product).all():
            raise NoCurvatureError("the loss's second derivative is not finite at these outputs")
        return product

    def matmat(self, block: np.ndarray) -> np.ndarray:
        return np.column_stack(
            [self.times(u.reshape(self._outputs.shape)).ravel() for u in block.T]
        )

    @functools.cached_property
    def is_zero(self) -> bool:
        """Whether the loss is linear about these outputs."""
        return not self.times(self._probe).any()

    def require_convex(self) -> None:
        """Refuses a loss that curves down."""
        ends = extreme_eigenvalues(self, within=0, most=PRODUCTS_FOR_CONVEXITY)
        noise = ROUNDINGS * self.rounding * self._term.weights.max()
        if ends.lowest < -(NEGATIVE_SHARE * abs(ends.top) + noise):
            raise NoCurvatureError(
                f"the loss is not convex in the outputs: its Hessian has eigenvalues from "
                f"{ends.lowest:.2g} to {ends.top:.2g}. Move a last sigmoid or softmax from the "
                "loss into the network; or use find_learning_rate, which takes any loss"
            )

    @property
    def treats_outputs_alike(self) -> bool:
        """Whether each point's block is a multiple of the identity, as under a squared loss."""
        ratios = self.times(self._probe) / self._probe
        return bool(np.ptp(ratios, axis=1).max() <= self.rounding**0.5 * np.abs(ratios).max())

    def roots_by_point(self) -> np.ndarray:
        """B with B Bᵀ = H at each point, as (points, columns, outputs), if none are coupled."""
        points, outputs = self._outputs.shape
        blocks = np.stack([self.times(np.tile(unit, (points, 1))) for unit in np.eye(outputs)], 1)
        values, vectors = np.linalg.eigh(blocks)
        return np.sqrt(np.maximum(values, 0))[:, :, None] * vectors.mT
