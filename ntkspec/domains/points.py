"""Unit vectors as users bring them, and the cosines between them."""

from typing import Any

import numpy as np

from ntkspec.arguments import real_array

LENGTH_TOLERANCE = 1e-3


def unit_rows(x: Any, name: str = "x") -> np.ndarray:
    """Returns float64 rows of length 1, from rows that have that length up to rounding."""
    fix = f"{name} / np.linalg.norm({name}, axis=1, keepdims=True)"
    try:
        rows = real_array(name, x)
    except ValueError as error:
        raise ValueError(f"{error}, then normalise with {fix}") from None
    if rows.ndim != 2 or rows.shape[0] == 0 or rows.shape[1] < 2:
        raise ValueError(
            f"{name} has shape {rows.shape}: it needs (points, d + 1), a unit vector per row; "
            "for angles on the circle, pass np.stack([np.cos(angles), np.sin(angles)], axis=1)"
        )
    lengths = np.linalg.norm(rows, axis=1)
    wrong = np.flatnonzero(np.abs(lengths - 1) > LENGTH_TOLERANCE)
    if wrong.size:
        raise ValueError(
            f"row {wrong[0]} of {name} has length {lengths[wrong[0]]:.6g}, not 1: "
            f"drop any zero rows, then normalise with {fix}"
        )
    return rows / lengths[:, None]


def cosines(x1: np.ndarray, x2: np.ndarray) -> np.ndarray:
    """Products of unit rows, exactly ±1 for equal and opposite ones.

    ReLU kernels have square-root ends, which would turn a cosine's last bit into an error of 1e-8.
    """
    t = x1 @ x2.T
    edge = 1 - (4 + np.sqrt(x1.shape[1])) * np.finfo(float).eps
    t[t > edge] = 1
    t[t < -edge] = -1
    return t


def require_points(points: int, needed: float, degree: Any, domain: Any) -> None:
    """Refuses a sample that is too small to tell a degree from the others."""
    if points < needed:
        raise ValueError(
            f"{points:,} points cannot resolve degree {degree} on {domain}: "
            f"that needs at least {needed:,.0f} points"
        )
