"""From each format's fields to the next one's."""

import math
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from ntkspec.networks.network import Variables
from ntkspec.training.run import Trajectory

Fields: TypeAlias = dict[str, Any]


def _run_1(old: Fields) -> Fields:
    """Format 1 kept every real float leaf, trained them all, and kept neither seed nor size."""
    start = Variables(
        leaves=old["start"],
        trained_at=list(range(len(old["start"]))),
        sample=old["probe_points"],
        points=len(old["probe_points"]),
        seed=0,
        width=old["width"],
    )
    name = "custom network" if old["network"] is None else repr(old["network"])
    trajectory = Trajectory(name=name, start=start, end=old["end"], floats_only=True)
    return old | {
        "trajectory": trajectory,
        "test_steps": np.zeros(0, int),
        "test_losses": np.zeros(0),
    }


# By the version that they start from, and by the record's name.
_STEPS: dict[int, dict[str, Callable[[Fields], Fields]]] = {
    1: {
        "MLP": lambda old: old | {"outputs": 1},
        "Spectrum": lambda old: old | {"log_beyond": math.inf},
        "Run": _run_1,
        "Decay": lambda old: old | {"momentum": 0.0, "nesterov": False},
    },
}


def upgraded(name: str, fields: Fields, version: int) -> Fields:
    """A record's fields in the present format."""
    for start, steps in _STEPS.items():
        if start >= version and name in steps:
            fields = steps[name](fields)
    return fields
