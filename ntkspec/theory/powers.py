"""A target's power by degree, from any of the ways to write it."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from ntkspec.boundary import arguments
from ntkspec.boundary.feedback import SpectrumWarning, warn
from ntkspec.domains.decomposition import Decomposition

# A bare sequence may be values at points if it is this long, mostly not zero, does not descend,
# and has this share of its sum in its upper half. Powers seldom do.
AMBIGUOUS_LENGTH, AMBIGUOUS_SHARE = 8, 0.1
FOR_VALUES = "for values at points, use sample_spectrum, or split them with decompose first"


def by_degree(target: Any, degrees: np.ndarray) -> np.ndarray:
    """The mean square at each of `degrees`.

    `target` maps degrees to powers, as a dict, a pandas Series, pairs or a `Decomposition`; or it
    is a sequence in the order of `degrees`.
    """
    pairs = _pairs(target)
    if pairs is None:
        power = _in_order(target, len(degrees))
    else:
        rows = {tuple(np.ravel(k)): i for i, k in enumerate(degrees)}
        keys = [tuple(np.ravel(degree)) for degree, _ in pairs]
        if len(set(keys)) < len(keys):
            raise ValueError("the target names a degree twice")
        values = arguments.vector("the target's power", [p for _, p in pairs], len(pairs), "degree")
        power = np.zeros(len(degrees))
        for key, (degree, _), value in zip(keys, pairs, values, strict=True):
            if key in rows:
                power[rows[key]] = value
            elif value:
                raise ValueError(f"the target's degree {degree} is not in this spectrum")
    if (power < 0).any():
        raise ValueError(
            f"the target's power is a mean square per degree: it cannot be negative; {FOR_VALUES}"
        )
    return power


def _pairs(target: Any) -> list[tuple[Any, Any]] | None:
    """(degree, power) for each that is named; None if the target goes by position."""
    if isinstance(target, Decomposition):
        return list(zip(target.degrees, target.power.clip(0), strict=True))
    if isinstance(target, Mapping):
        return list(target.items())
    if hasattr(target, "items") and getattr(target, "ndim", None) == 1:
        items = list(target.items())
        return None if [key for key, _ in items] == list(range(len(items))) else items
    arguments.require_unmasked("the target's power", target)
    if not isinstance(target, Iterable) or getattr(target, "ndim", 1) == 0:
        return None
    is_iterator = iter(target) is target
    rows = list(np.asarray(target) if hasattr(target, "shape") else target)
    if rows and all(isinstance(row, tuple | list | np.ndarray) and len(row) == 2 for row in rows):
        return [(degree, power) for degree, power in rows]
    return list(enumerate(rows)) if is_iterator else None


def _in_order(target: object, count: int) -> np.ndarray:
    power = arguments.real_array("the target's power", target)
    if power.size != max(power.shape, default=1):
        raise ValueError(
            f"the target's power has shape {power.shape}: give a {{degree: power}} dict, or a "
            "sequence in the order of the spectrum's degrees"
        )
    power = power.ravel()
    if power[count:].any():
        raise ValueError(
            f"the target's power has {len(power)} entries, and the spectrum only {count} degrees: "
            f"give a mean square per degree, or raise max_degree; {FOR_VALUES}"
        )
    if _may_be_values(power):
        warn(
            f"the target is taken as a mean square for each of {len(power)} degrees, but looks "
            f"like values at points: {FOR_VALUES}. To say that they are powers, pass "
            "dict(enumerate(powers))",
            SpectrumWarning,
        )
    return np.concatenate([power, np.zeros(count)])[:count]


def _may_be_values(power: np.ndarray) -> bool:
    if len(power) < AMBIGUOUS_LENGTH or power.min() < 0 or np.mean(power > 0) < 1 / 3:
        return False
    descends = (np.diff(power[1:]) < 0).all()
    return not descends and power[len(power) // 2 :].sum() > AMBIGUOUS_SHARE * power.sum()
