"""`Density`: all of H's spectrum, which the noise of minibatches reaches whatever the target is.

The modes that Lanczos' method converges to are taken as they are. The rest is sampled from random
starts, each of which gives a quadrature rule whose nodes stand for many modes.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from tqdm import tqdm

from ntkspec.backend.precision import TINY
from ntkspec.boundary.layout import Layout, row_ranges
from ntkspec.forecasting.krylov import ROUNDINGS
from ntkspec.forecasting.solver import Watched
from ntkspec.kernels.gram import Gram
from ntkspec.linalg.lanczos import Lanczos, Rows
from ntkspec.linalg.operator import Operator, Weighted

PRODUCTS_FOR_A_START = 32
CONVERGED_WITHIN = 0.05  # A mode's residual, over its eigenvalue.
# Starts look for further such modes for as long as one finds this share of the trace in them.
WORTH_FINDING = 0.05
TRACE_WITHIN = 0.025  # The standard error that decides how many starts sample the rest.
FEWEST_STARTS, MOST_STARTS = 2, 16


class Density(NamedTuple):
    """Nodes of the spectrum, each as one mode v. `shares` and the next two are (terms, nodes).

    Attributes:
        eigenvalues: λ.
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


class _Nodes(NamedTuple):
    """Ritz pairs, with their vectors as rows."""

    eigenvalues: np.ndarray
    counts: np.ndarray
    held_out: np.ndarray
    vectors: np.ndarray
    is_converged: np.ndarray

    def converged(self) -> "_Nodes":
        kept = _Nodes(*(own[self.is_converged] for own in self))
        return kept._replace(counts=np.ones(len(kept.counts)))

    @property
    def trace(self) -> float:
        return float(self.counts @ self.eigenvalues)


class _Deflated(Operator):
    def __init__(self, inner: Operator, known: Rows) -> None:
        self._inner, self._known = inner, known
        self.size, self.rounding = inner.size, inner.rounding

    def matmat(self, block: np.ndarray) -> np.ndarray:
        product = self._inner.matmat(_beyond(self._known, block[:, 0])[:, None])
        return _beyond(self._known, product[:, 0])[:, None]


def _beyond(known: Rows, vector: np.ndarray) -> np.ndarray:
    return vector - known.combined(known.matvec(vector)) if known.count else vector


class Surveyor:
    """Measures the density of √w K √w, whose `largest` eigenvalue is known."""

    def __init__(
        self,
        gram: Gram,
        weights: np.ndarray,
        held_out_weights: np.ndarray,
        largest: float,
        bar: tqdm,
    ) -> None:
        self._gram, self._weights, self._held_out_weights = gram, weights, held_out_weights
        self._noise, self._bar = ROUNDINGS * gram.rounding * largest, bar
        self._rng, self._known = np.random.default_rng(0), Rows(len(weights))

    def density(self, layouts: Sequence[Layout], start: np.ndarray) -> Density:
        """For the terms of those layouts, and the weighted residual at the `start`."""
        found: list[_Nodes] = []
        while True:
            rest = self._from_a_start()
            trace = rest.trace + sum(nodes.trace for nodes in found)
            if rest.converged().trace <= WORTH_FINDING * trace or len(found) == MOST_STARTS:
                break
            found.append(rest.converged())
            for vector in found[-1].vectors:
                # Rounding leaves a trace of the known ones in it, which later starts would magnify.
                new = _beyond(self._known, _beyond(self._known, vector))
                self._known.append(new / np.linalg.norm(new))
        # The last start is spent on these, since its own nodes would meet their spread too well.
        leading = np.vstack([own.vectors for own in (*found, rest.converged())])
        spreads = (start - leading @ start @ leading) ** 2, _spread_of_noise([*found, rest])
        variance = 2 * rest.counts @ (rest.eigenvalues / (trace or 1)) ** 2
        starts = int(np.clip(math.ceil(variance / TRACE_WITHIN**2), FEWEST_STARTS, MOST_STARTS))
        parts = [_reduced(nodes, layouts, spreads) for nodes in found]
        for _ in range(starts):
            own = self._from_a_start()
            parts.append(_reduced(own._replace(counts=own.counts / starts), layouts, spreads))
        lasting = np.array([spreads[0][rows].sum() / 2 for rows in row_ranges(layouts)])
        return Density._make([*map(np.hstack, zip(*parts, strict=True)), lasting])

    def _from_a_start(self) -> _Nodes:
        kept = Rows(len(self._held_out_weights))
        whole = Weighted(Watched(self._gram, self._bar, kept), self._weights)
        operator = _Deflated(whole, self._known)
        start = _beyond(self._known, self._rng.standard_normal(operator.size))
        lanczos = Lanczos(operator, start / (np.linalg.norm(start) or 1))
        for _ in range(PRODUCTS_FOR_A_START):
            lanczos.step()
            if lanczos.tridiagonal.off_diagonal[-1] <= self._noise:
                break
        values, vectors = lanczos.tridiagonal.eigenpairs()
        residuals = lanczos.tridiagonal.off_diagonal[-1] * np.abs(vectors[-1])
        return _Nodes(
            eigenvalues=np.where(values > self._noise, values, 0),
            counts=(operator.size - self._known.count) * vectors[0] ** 2,
            held_out=(vectors.T @ kept.matrix()) ** 2 @ self._held_out_weights,
            vectors=vectors.T @ lanczos.basis.matrix()[: lanczos.products],
            is_converged=(values > self._noise) & (residuals <= CONVERGED_WITHIN * values),
        )


def _spread_of_noise(found: Sequence[_Nodes]) -> np.ndarray:
    """How its square lies over the rows: as H's diagonal, and more where a row feeds itself.

    Noise that enters at a row stays in the modes j and k in proportion to λ_j λ_k / (λ_j + λ_k).
    """
    values = np.hstack([own.eigenvalues for own in found])
    squares = np.vstack([own.counts[:, None] * own.vectors**2 for own in found])
    if not values.any():
        return np.ones(squares.shape[1])
    values = values / values.max()
    diagonal = values @ squares
    staying = 2 * np.outer(values, values) / (np.add.outer(values, values) + TINY)
    fed_back = np.sum(squares * (staying @ squares), axis=0)
    return diagonal * (1 + fed_back / np.average(diagonal, weights=diagonal))


def _reduced(
    nodes: _Nodes, layouts: Sequence[Layout], spreads: Sequence[np.ndarray]
) -> list[np.ndarray]:
    """The arrays of a `Density` that run over nodes."""
    squares, terms = nodes.vectors**2, list(zip(layouts, row_ranges(layouts), strict=True))
    meetings = (
        [
            own.points * squares[:, rows] @ spread[rows] / (spread[rows].sum() or 1)
            for own, rows in terms
        ]
        for spread in spreads
    )
    shares = [squares[:, rows].sum(axis=1) for _, rows in terms]
    return [nodes.eigenvalues, nodes.counts, nodes.held_out, *map(np.array, (shares, *meetings))]
