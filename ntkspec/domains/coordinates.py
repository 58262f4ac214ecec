"""The user's points on a domain, in whatever shape they came, and the `Bands` that suit them."""

import math

import numpy as np
from numpy.typing import ArrayLike

from ntkspec.boundary import arguments
from ntkspec.boundary.feedback import SpectrumWarning, warn
from ntkspec.domains.bands import Bands, Grid, Transformed
from ntkspec.domains.box import Box
from ntkspec.domains.cube import Hypercube
from ntkspec.domains.fitted import Fitted
from ntkspec.domains.maps import Map, columns_around
from ntkspec.domains.points import ranks_of
from ntkspec.domains.sphere import Sphere
from ntkspec.domains.torus import Torus

# Two coordinates are the same within this share of their axis's span, which allows for float32's
# rounding, and within this share of the mean gap between its distinct values.
SAME_WITHIN_SPAN = 1e-5
SAME_WITHIN_GAP = 0.1


def weights_of(weights: ArrayLike | None, shape: tuple[int, ...]) -> np.ndarray:
    """A weight for each point, summing to 1. They may come in the points' own shape."""
    if weights is not None and np.shape(weights) == shape:
        weights = arguments.real_array("weights", weights).ravel()
    return arguments.sample_weights(weights, math.prod(shape))


def points_of(
    domain: Box | Torus | Sphere | Hypercube, x: ArrayLike
) -> tuple[np.ndarray, tuple[int, ...]]:
    """A row for each point, and the shape that the points came in."""
    array, coordinates = arguments.real_array("x", x), domain.d
    if isinstance(domain, Sphere):
        rows = array.reshape(-1, array.shape[-1]) if array.ndim > 1 else array
        return domain.checked(rows), array.shape[:-1]
    if coordinates == 1 and array.ndim == 1:
        array = array[:, None]
    if array.ndim < 2 or array.shape[-1] != coordinates or not array.size:
        raise ValueError(
            f"x has shape {array.shape}: {domain} needs (points, {coordinates}), with the "
            "coordinates last, as np.stack(np.meshgrid(...), axis=-1) gives them"
        )
    rows = array.reshape(-1, coordinates).copy()
    if isinstance(domain, Hypercube) and not np.allclose(
        abs(rows), abs(rows[0, 0]) or 1, rtol=1e-3
    ):
        raise ValueError(f"x is not on {domain}: each row needs {domain.d} entries ±1/√{domain.d}")
    return rows, array.shape[:-1]


def matching_rows(
    points: np.ndarray, weights: np.ndarray, others: np.ndarray, other_weights: np.ndarray
) -> np.ndarray | None:
    """The order in which `points[order]` are the `others`; None if they are not the same points.

    Both have the shape (points, coordinates). Points that coincide are paired by their weights.
    """
    spans = np.where(np.ptp(points, axis=0) > 0, np.ptp(points, axis=0), np.abs(points[0]))
    lines = np.array([len(np.unique(column)) for column in points.T])
    within = spans * np.minimum(SAME_WITHIN_SPAN, SAME_WITHIN_GAP / lines)
    both, count = np.vstack([points, others]), len(points)
    ranks = np.array([ranks_of(column, gap) for column, gap in zip(both.T, within, strict=True)])
    order = np.empty(count, int)
    order[np.lexsort([other_weights, *ranks[:, count:]])] = np.lexsort([weights, *ranks[:, :count]])
    return order if (np.abs(points[order] - others) <= SAME_WITHIN_SPAN * spans).all() else None


def bands_of(
    domain: Box | Torus | Sphere | Hypercube,
    x: np.ndarray,
    weights: np.ndarray,
    target: np.ndarray,
    max_degree: int | None,
    is_literal: bool = False,
) -> Bands:
    """For checked points. `target`, (channels, points), shows whether a grid's ends repeat.
    It is NaN where it is missing.

    A file of format 2 `is_literal`: its records were made without regard to maps, or to any period
    but 1, and further ones must be like them.
    """
    if isinstance(domain, Hypercube):
        if 2**domain.d == len(x) and (grid := Grid.of(np.sign(x))) and set(grid.shape) == {2}:
            return Transformed(domain, grid, weights)
    elif not isinstance(domain, Sphere):
        if grid := Grid.of(x):
            if isinstance(domain, Torus):
                grid = grid.without_repeated_ends(x, target, is_literal)
            # Weights on repeated ends, as the trapezoid rule has them, are no window.
            if grid.points.size == len(x) or not np.ptp(weights):
                return Transformed(domain, grid, weights)
    elif domain.d == 2 and not is_literal:
        # A map reads all its points, even a pole or a repeated meridian of weight 0.
        if not np.isnan(target).any() and (bands := Map.of(x, weights, max_degree)):
            return bands
    elif domain.d == 1 and not is_literal and not np.ptp(weights):
        columns = columns_around(x)
        if columns is not None and len(x) == columns.max() + 2:  # The two ends share one weight.
            weights = 1 / (np.bincount(columns)[columns] * (len(x) - 1))
    fitted = Fitted(domain, x, weights, max_degree)
    if isinstance(domain, Sphere) and fitted.is_uneven and not (is_literal or np.ptp(weights)):
        warn(
            f"the points are not uniform on {domain}, so the powers are shares of the mean square "
            "on them, and not on the sphere: pass weights that even them out",
            SpectrumWarning,
        )
    return fitted
