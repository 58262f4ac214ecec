"""The user's points on a domain, with their weights and targets, in whatever shape they came."""

import math

import numpy as np
from numpy.typing import ArrayLike

from ntkspec.boundary import arguments
from ntkspec.domains.box import Box
from ntkspec.domains.cube import Hypercube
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
