"""Unit vectors as users bring them, and the cosines between them."""

import numpy as np
from array_api_compat import array_namespace
from scipy import special

from ntkspec.backend.arrays import AnyArray
from ntkspec.backend.precision import EPS
from ntkspec.boundary.arguments import real_array, require_unmasked

LENGTH_TOLERANCE = 1e-3
FALSE_ALARM = 1e-9  # how often uniform points are taken for uneven ones


def near_unit(rows: np.ndarray) -> bool:
    """Whether every row is a point of a sphere, up to rounding."""
    lengths = np.linalg.norm(rows, axis=1)
    return rows.shape[1] > 1 and bool(np.abs(lengths - 1).max() <= LENGTH_TOLERANCE)


def any_rows(x: object, name: str = "x") -> np.ndarray:
    """Returns float64 rows of any length. A vector stands for points of one coordinate."""
    rows = real_array(name, x)
    if rows.ndim not in (1, 2) or not rows.size:
        raise ValueError(
            f"{name} has shape {rows.shape}: it needs (points, coordinates), "
            f"as {name}.reshape(len({name}), -1) gives for images"
        )
    return rows.reshape(len(rows), -1)


def unit_rows(x: object, name: str = "x") -> np.ndarray:
    """Returns float64 rows of length 1, from rows that have that length up to rounding."""
    fix = f"{name} / np.linalg.norm({name}, axis=1, keepdims=True)"
    require_unmasked(name, x)
    try:
        rows = real_array(name, x)
    except ValueError as error:
        raise ValueError(f"{error}; normalising with {fix} makes NaN of a zero row") from None
    if rows.ndim != 2 or rows.shape[0] == 0 or rows.shape[1] < 2:
        raise ValueError(
            f"{name} has shape {rows.shape}: it needs (points, d + 1), a unit vector per row; "
            "for angles on the circle, pass np.stack([np.cos(angles), np.sin(angles)], axis=1)"
        )
    lengths = np.linalg.norm(rows, axis=1)
    wrong = np.flatnonzero(np.abs(lengths - 1) > LENGTH_TOLERANCE)
    if wrong.size:
        raise ValueError(
            f"row {wrong[0]} of {name} has length {lengths[wrong[0]]:.6g}, not 1, and this call "
            "needs points of a sphere. If the lengths matter, as they do in coordinates, use MLP, "
            "which takes any rows, or FourierFeatures on [0, 1)^d. If only the directions do, "
            f"drop any zero rows and pass {fix}"
        )
    return rows / lengths[:, None]


def directions_of(x: np.ndarray) -> np.ndarray:
    """Rows of length 1, except that zero rows stay zero."""
    lengths = np.linalg.norm(x, axis=-1, keepdims=True)
    return x / np.where(lengths > 0, lengths, 1)


def cosines(x1: AnyArray, x2: AnyArray) -> AnyArray:
    """Products of unit rows, exactly ±1 for equal and opposite ones.

    ReLU kernels have square-root ends, which would turn a cosine's last bit into an error of 1e-8.
    """
    t, xp = x1 @ x2.T, array_namespace(x1)
    edge = 1 - (4 + np.sqrt(x1.shape[1])) * EPS
    return xp.where(abs(t) > edge, xp.sign(t), t)


def are_uneven(means: np.ndarray, weights: np.ndarray) -> bool:
    """Whether some harmonics' weighted means on the points are too far from zero for chance."""
    return bool(
        means.size
        and means @ means / (weights @ weights) >= special.chdtri(len(means), FALSE_ALARM)
    )


def require_points(points: int, needed: float, degree: int, domain: object) -> None:
    """Refuses a sample that is too small to tell a degree from the others."""
    if points < needed:
        raise ValueError(
            f"{points:,} points cannot resolve degree {degree} on {domain}: "
            f"that needs at least {needed:,.0f} points"
        )


def ranks_of(values: np.ndarray, same_within: float) -> np.ndarray:
    """For each value of a vector, its rank among the distinct ones."""
    order, ranks = np.argsort(values), np.empty(len(values), int)
    ranks[order] = np.append(0, np.cumsum(np.diff(values[order]) > same_within))
    return ranks
