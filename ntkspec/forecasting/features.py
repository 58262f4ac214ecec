"""`Features`: the linearised network as a linear model, which is small enough to run and to save.

With H = √w K √w and orthonormal directions Q, they are Nyström's Φ = H Q (Qᵀ H Q)^(−½). The
directions come from block Lanczos, started at the targets and at random vectors. Once they span
H's range, Φ Φᵀ = H. Before that, Φ holds the leading modes and those that the targets move.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
from scipy import linalg
from tqdm import tqdm

from ntkspec.boundary import memory
from ntkspec.boundary.layout import row_ranges
from ntkspec.forecasting.krylov import ROUNDINGS
from ntkspec.forecasting.problem import LeastSquares

# There are as many directions as make `MOST_ENTRIES`, within these bounds.
FEWEST_DIRECTIONS, MOST_DIRECTIONS = 256, 1024
MOST_ENTRIES = 2**22
RANDOM_STARTS = 8
TRACE_PROBES = 16
COPIES_WHILE_MEASURING = 4  # of an array as large as Φ


@dataclass(frozen=True, eq=False)
class Features:
    """Rows [Φ s y], whose product with [θ; u I; −I] is the weighted residual.

    θ starts at 0. u starts at 1, and is what weight decay has left of the initial parameters. So s
    is √w J times those, and y is s plus the weighted residual at step 0. θ, s and y have one column
    each, or one for each output that a kernel of one output serves.

    Attributes:
        terms: The rows of each term, (points, rows of a point, rank + 2 · columns).
        held_out: Those of the held-out points, without √w, (rows, rank + 2 · columns).
        held_out_weights: The weight of each of those rows.
        eigenvalues: The diagonal of Φᵀ Φ, which has no other entries, (rank,).
        missed: The trace of H − Φ Φᵀ within each term; zeros if Φ is exact.
        limits: The largest stable rates found so far, by batch size and momentum in words.
    """

    terms: list[np.ndarray]
    held_out: np.ndarray
    held_out_weights: np.ndarray
    eigenvalues: np.ndarray
    missed: np.ndarray
    limits: dict[str, float] = field(default_factory=dict)

    @classmethod
    def of(cls, problem: LeastSquares, largest: float, decays: bool, bar: tqdm) -> "Features":
        """Measures them, given H's `largest` eigenvalue and whether there is weight decay."""
        gram, held_out = problem.gram, problem.held_out
        columns = len(problem.residual) // gram.size
        root = np.sqrt(problem.weights[::columns, None])

        def times(block: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            product, at_held_out = gram.matmat_with_held_out(root * block)
            gram.require_finite(product, at_held_out)
            bar.update(block.shape[1])
            return root * product, at_held_out

        def s_and_y(initial: np.ndarray, residual: np.ndarray) -> np.ndarray:
            return np.hstack([part.reshape(-1, columns) for part in (initial, initial + residual)])

        none = 0 * problem.residual, 0 * held_out.targets
        initial, initial_held_out = problem.along_parameters() if decays else none
        fixed = root * s_and_y(initial, problem.residual)
        fixed_held_out = s_and_y(initial_held_out, held_out.targets - held_out.offsets)

        noise, rng = ROUNDINGS * gram.rounding * largest, np.random.default_rng(0)
        starts = fixed[:, fixed.any(axis=0)]
        directions, images, images_held_out, is_exact = _block_lanczos(times, starts, noise, rng)
        values, vectors = np.linalg.eigh(directions.T @ images)
        whitening = vectors[:, values > noise] / np.sqrt(values[values > noise])
        features = images @ whitening
        eigenvalues, rotation = np.linalg.eigh(features.T @ features)
        features = features @ rotation

        parts, missed = row_ranges(gram.layouts), np.zeros(len(gram.layouts))
        if not is_exact:  # Hutchinson's estimate of the trace of H − Φ Φᵀ.
            probes = rng.choice([-1.0, 1.0], (gram.size, TRACE_PROBES))
            lacking = np.mean(probes * (times(probes)[0] - features @ (features.T @ probes)), 1)
            missed = np.maximum([lacking[part].sum() for part in parts], 0)
        rows = np.hstack([features, fixed])
        return cls(
            terms=[
                rows[part].reshape(layout.points, layout.outputs, -1)
                for layout, part in zip(gram.layouts, parts, strict=True)
            ],
            held_out=np.hstack([images_held_out @ (whitening @ rotation), fixed_held_out]),
            held_out_weights=held_out.weights[::columns],
            eigenvalues=eigenvalues,
            missed=missed,
        )

    @property
    def rank(self) -> int:
        """The number of features."""
        return len(self.eigenvalues)

    @property
    def columns(self) -> int:
        """The number of columns in θ."""
        return (self.held_out.shape[1] - self.rank) // 2

    def epoch(self, batch_size: int) -> int:
        """The number of steps in an epoch of the largest term."""
        return math.ceil(max(map(len, self.terms)) / batch_size)

    @functools.cached_property
    def triangles(self) -> list[np.ndarray]:
        """Fewer rows with the same loss: for the held-out points, and then for each term."""
        weighted = np.sqrt(self.held_out_weights)[:, None] * self.held_out
        every = [weighted, *(np.concatenate(rows) for rows in self.terms)]
        return [np.asarray(np.linalg.qr(rows, mode="r")) for rows in every]

    @functools.cached_property
    def projections(self) -> np.ndarray:
        """Φᵀ [s y] over all the terms, (rank, 2 · columns)."""
        rows = np.vstack(self.triangles[1:])
        return rows[:, : self.rank].T @ rows[:, self.rank :]


def _block_lanczos(
    times: Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]],
    starts: np.ndarray,
    noise: float,
    rng: np.random.Generator,
) -> tuple[np.ndarray, np.ndarray, np.ndarray, bool]:
    """Q, H Q, its held-out rows, and whether Q spans all of H's range that is above `noise`."""
    size = len(starts)
    most = min(size, int(np.clip(MOST_ENTRIES // size, FEWEST_DIRECTIONS, MOST_DIRECTIONS)))
    what = f"forecasting minibatches of {size:,} outputs"
    memory.require(8 * COPIES_WHILE_MEASURING * size * most, what, "use fewer points")
    directions, count, products = np.empty((most, size)).T, 0, []
    block = np.hstack([starts, rng.standard_normal((size, RANDOM_STARTS))])
    is_exhausted = False
    while count < most and not is_exhausted:
        block, known = block[:, : most - count], directions[:, :count]
        for _ in range(2):  # A pass that removes much leaves its own rounding behind.
            block = np.linalg.qr(block - known @ (known.T @ block))[0]
        directions[:, count : count + block.shape[1]] = block
        count += block.shape[1]
        products.append(times(block))
        block = products[-1][0]
        is_exhausted = bool(linalg.norm(block.ravel()) <= noise)
        # A column that holds nothing new becomes a random start, as a repeated eigenvalue needs.
        block = block + noise / size * rng.standard_normal(block.shape)
    images, images_held_out = map(np.hstack, zip(*products, strict=True))
    return directions[:, :count], images, images_held_out, is_exhausted or count == size
