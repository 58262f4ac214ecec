"""Seeing whether a model gives each point the outputs and gradients that it would get alone."""

import math
from collections.abc import Callable
from typing import TypeAlias

import numpy as np
from array_api_compat import array_namespace

from ntkspec.backend.arrays import AnyArray, Leaves
from ntkspec.tangents.rows import flattened

# Outputs and gradients may change by this many roundings when their points are alone.
ROUNDINGS_ALLOWED = 1000
LARGEST_SHARE_ALLOWED = 0.02
JOLT = 0.3  # of a leaf's root mean square, or itself for a leaf of zeros

# From some parameters to the outputs on a block of points, and a random Jᵀ u there.
Pass: TypeAlias = Callable[[Leaves], tuple[AnyArray, Leaves]]


def share_allowed(rounding: float) -> float:
    """By how much of its size a result may differ, if it is computed in another way."""
    return min(ROUNDINGS_ALLOWED * rounding, LARGEST_SHARE_ALLOWED)


def blocks_to_try(points: int, most: int) -> np.ndarray:
    """The indices of blocks of at most that many points, as (blocks, points in a block).

    If one block cannot hold the points, they are taken in their order and then shuffled, since
    those that interact may be neighbours or far apart.
    """
    order, size = np.arange(points), min(most, points)
    if size < points:
        order = np.append(order, np.random.default_rng(0).permutation(points))
    return np.resize(order, (math.ceil(len(order) / size), size))


def jolted(trained: Leaves, noise: Leaves, jolt: float | AnyArray = JOLT) -> Leaves:
    """Parameters near those. A model is tried there too, since a zero hides what lies behind it."""
    xp, moved = array_namespace(*trained), []
    for leaf, change in zip(trained, noise, strict=True):
        size = xp.linalg.vector_norm(leaf) / math.sqrt(max(math.prod(leaf.shape), 1))
        moved.append(leaf + xp.astype(jolt * xp.where(size > 0, size, 1) * change, leaf.dtype))
    return moved


def agree(together: Pass, apart: Pass, trained: Leaves, shares: tuple[float, float]) -> AnyArray:
    """Whether two passes give the same outputs and gradients, to those shares. It can be traced."""
    (outputs, gradient), (alone, summed) = together(trained), apart(trained)
    same = _are_close(outputs, alone, shares[0])
    return same & _are_close(flattened(gradient), flattened(summed), shares[1]) if summed else same


def _are_close(first: AnyArray, second: AnyArray, share: float) -> AnyArray:
    """Entries that are not finite count as 0, and so must be such in both."""
    xp = array_namespace(first)
    first, second = (xp.where(xp.isfinite(array), array, 0) for array in (first, second))
    largest = xp.maximum(xp.max(xp.abs(first)), xp.max(xp.abs(second)))
    unit = xp.where(largest > 0, largest, 1)  # Squares could overflow or underflow.
    gap, size = (xp.linalg.vector_norm(array / unit) for array in (first - second, first))
    return gap <= share * size
