"""`Waves`: an orthogonal transform of values at fixed points, which JAX can differentiate."""

import abc
import dataclasses
import math
from dataclasses import dataclass, field
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
import scipy.fft
from jax.scipy import fft

from ntkspec.backend.arrays import Array
from ntkspec.boundary import memory
from ntkspec.boundary.feedback import SpectrumWarning, warn
from ntkspec.domains import Sphere, Torus
from ntkspec.domains.bands import Grid
from ntkspec.domains.box import Box
from ntkspec.domains.fitted import MOST_WAVES, MOST_WAVES_ASKED, SHOWN_AT_LEAST, Fitted
from ntkspec.domains.maps import columns_around

FEW_WAVES = 16  # times fewer than the points, from which a warning is due
LOWEST_WAVES = 32  # of a grid, that are fitted if its weights are unequal
_STATIC = {"static": True}


@dataclass(frozen=True, eq=False)
class Waves(abc.ABC):
    """The subclasses are pytrees.

    Attributes:
        weights: The points', which sum to 1.
        degrees: Each wave's.
    """

    weights: Array
    degrees: Array

    @abc.abstractmethod
    def squares(self, values: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The mean square of (points, channels) values in each wave, and in none of them."""

    @abc.abstractmethod
    def gain_of_rest(self, gains: Array) -> Array:
        """That of what is in no wave, given each degree's."""

    @abc.abstractmethod
    def reordered(self, order: np.ndarray) -> Self:
        """The same waves for the points `x[order]`, on the host."""

    def by_degree(self, squares: np.ndarray) -> np.ndarray:
        """The mean over each degree's waves, on the host."""
        degrees = np.asarray(self.degrees)
        return np.bincount(degrees, squares) / np.maximum(np.bincount(degrees), 1)

    def counts(self) -> np.ndarray:
        """How many independent functions get each degree's gain."""
        return np.bincount(self.degrees)

    def _weighted(self, values: jax.Array) -> jax.Array:
        return jnp.sqrt(self.weights).astype(values.dtype)[:, None] * values


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class OfGrid(Waves):
    """Those of a full grid, by a fast transform.

    Unequal weights act as a window, which spreads a wave over all degrees. The lowest degrees are
    the largest, and would then meet the highest gains. So they are fitted and taken out first.

    Attributes:
        order: The point in each cell, and then those that repeat a torus's first lines. None if
            that is their own order.
        lowest: The lowest waves, as `OfPoints.basis`. None if the weights are equal.
        lowest_at: The place of each of those among the grid's waves.
    """

    order: Array | None
    lowest: Array | None
    lowest_at: Array | None
    shape: tuple[int, ...] = field(metadata=_STATIC)
    is_periodic: bool = field(metadata=_STATIC)

    def squares(self, values: jax.Array) -> tuple[jax.Array, jax.Array]:
        weighted = self._weighted(values)
        if self.lowest is None:
            return self._transformed(weighted)
        fitted, left = _projected(weighted, self.lowest)
        squares, rest = self._transformed(left)
        return squares.at[self.lowest_at].add(fitted), rest

    def _transformed(self, weighted: jax.Array) -> tuple[jax.Array, jax.Array]:
        ordered = weighted if self.order is None else weighted[self.order]
        cells, repeats = jnp.split(ordered, [math.prod(self.shape)])
        by_channel, axes = cells.T.reshape(-1, *self.shape), range(1, len(self.shape) + 1)
        if self.is_periodic:
            waves = jnp.fft.fftn(by_channel, axes=tuple(axes), norm="ortho")
            squares = waves.real**2 + waves.imag**2
        else:
            squares = by_channel
            for axis in axes:
                squares = fft.dct(squares, axis=axis, norm="ortho")
            squares = squares**2
        return squares.sum(axis=0).ravel(), jnp.sum(repeats**2)

    def gain_of_rest(self, gains: Array) -> Array:
        """A single line holds all degrees, and a high gain on the low ones would be unstable."""
        return gains.min()

    def reordered(self, order: np.ndarray) -> Self:
        places = np.argsort(order).astype(np.int32)
        return dataclasses.replace(
            self,
            weights=np.asarray(self.weights)[order],
            order=_unless_sorted(places if self.order is None else places[np.asarray(self.order)]),
            lowest=None if self.lowest is None else np.asarray(self.lowest)[order],
        )


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class OfPoints(Waves):
    """Those that any points resolve, as a matrix. What lies beyond counts as the highest degree.

    Attributes:
        basis: Orthonormal columns, (points, waves), which include the roots of the weights.
    """

    basis: Array

    def squares(self, values: jax.Array) -> tuple[jax.Array, jax.Array]:
        # As a difference of squares the rest would be mostly rounding, under the highest gain.
        squares, left = _projected(self._weighted(values), self.basis)
        return squares, jnp.sum(left**2)

    def gain_of_rest(self, gains: Array) -> Array:
        return gains[-1]

    def reordered(self, order: np.ndarray) -> Self:
        weights, basis = np.asarray(self.weights), np.asarray(self.basis)
        return dataclasses.replace(self, weights=weights[order], basis=basis[order])

    def counts(self) -> np.ndarray:
        counts = super().counts()
        counts[-1] += np.count_nonzero(self.weights) - counts.sum()
        return counts


def _projected(weighted: jax.Array, basis: Array) -> tuple[jax.Array, jax.Array]:
    """The squares of (points, channels) values along orthonormal columns, and what is left."""
    basis = basis.astype(weighted.dtype)
    parts = jnp.matmul(weighted.T, basis, precision="highest").T
    return jnp.sum(parts**2, axis=1), weighted - jnp.matmul(basis, parts, precision="highest")


def _unless_sorted(order: np.ndarray) -> np.ndarray | None:
    return None if (np.diff(order) == 1).all() else order


def squares_in_waves(waves: Waves, values: jax.Array) -> jax.Array:
    """The first of `waves.squares`, as a function that can be compiled."""
    return waves.squares(values)[0]


def waves_of(
    domain: Box | Torus | Sphere,
    x: np.ndarray,
    weights: np.ndarray,
    max_degree: int | None = None,
    target: np.ndarray | None = None,
) -> Waves:
    """For checked points, on the host. A `target`, (channels, points), shows if ends repeat."""
    grid = _grid_of(domain, x, target)
    if grid is None:
        most = min(len(x), MOST_WAVES if max_degree is None else MOST_WAVES_ASKED)
        memory.require(
            3 * 8 * len(x) * most,
            f"equalising {len(x):,} points that are no full grid",
            "use a grid, or fewer points",
        )
        basis, degrees = Fitted(domain, x, weights, max_degree).orthonormal()
        if max_degree is None and FEW_WAVES * len(degrees) < min(int((weights > 0).sum()), most):
            warn(
                f"these points cover {domain} so unevenly that only the degrees up to "
                f"{degrees.max()} get gains of their own: if they are part of a grid, pass all of "
                "it, with weights of 0 elsewhere",
                SpectrumWarning,
            )
        return OfPoints(weights, degrees.astype(np.int32), basis)
    flat = Torus(1) if isinstance(domain, Sphere) else domain
    cells = grid.points.ravel()
    order = np.append(cells, np.setdiff1d(np.arange(len(x)), cells)).astype(np.int32)
    degrees = grid.degrees(flat).ravel().astype(np.int32)
    lowest = _lowest_waves(flat, grid, weights) if np.ptp(weights) else None
    by_degree = np.argsort(degrees, kind="stable")
    return OfGrid(
        weights=weights,
        degrees=degrees,
        order=_unless_sorted(order),
        lowest=lowest,
        lowest_at=None if lowest is None else by_degree[: lowest.shape[1]].astype(np.int32),
        shape=grid.shape,
        is_periodic=isinstance(flat, Torus),
    )


def _lowest_waves(domain: Box | Torus, grid: Grid, weights: np.ndarray) -> np.ndarray:
    """As many of the grid's lowest waves as the weights resolve, as `OfPoints.basis`."""
    cells, degrees = grid.points.ravel(), grid.degrees(domain).ravel()
    first = np.argsort(degrees, kind="stable")[:LOWEST_WAVES]
    units = np.zeros((len(first), len(cells)))
    units[np.arange(len(first)), first] = np.sqrt(len(cells))
    units, axes = units.reshape(-1, *grid.shape), range(1, len(grid.shape) + 1)
    if isinstance(domain, Torus):
        complex_waves = scipy.fft.ifftn(units, axes=axes, norm="ortho")
        waves = complex_waves.real + complex_waves.imag  # For k and −k, they span cosine and sine.
    else:
        waves = scipy.fft.idctn(units, axes=axes, norm="ortho")
    weighted = np.zeros((len(weights), len(first)))
    weighted[cells] = np.sqrt(weights[cells, None]) * waves.reshape(len(first), -1).T
    basis, triangle = np.linalg.qr(weighted)
    is_resolved = np.diag(triangle) ** 2 >= SHOWN_AT_LEAST
    return basis[:, : np.cumprod(is_resolved).sum()]


def _grid_of(domain: Box | Torus | Sphere, x: np.ndarray, target: np.ndarray | None) -> Grid | None:
    if isinstance(domain, Sphere):
        columns = columns_around(x) if domain.d == 1 else None
        if columns is None or len(x) > columns.max() + 2:  # At most the two ends may coincide.
            return None
        return Grid(np.unique(columns, return_index=True)[1])
    grid = Grid.of(x)
    if grid is None or isinstance(domain, Box):
        return grid
    target = np.zeros((1, len(x))) if target is None else target
    return grid.without_repeated_ends(x, target, is_literal=False)
