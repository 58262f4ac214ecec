"""From each format's fields to the next one's."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from ntkspec.files.records import Fields, built
from ntkspec.networks.mlp import DEFAULT_SLOPE


def _record(name: str, /, **fields: Any) -> Fields:
    return Fields({"class": name, **fields})


def _run_1(old: Fields) -> dict[str, Any]:
    """Format 1 kept every real float leaf, trained them all, and did not keep the seed."""
    every = list(range(len(old["start"])))
    start = _record("Variables", leaves=old["start"], trained_at=every, seed=0, width=old["width"])
    trajectory = _record(
        "Trajectory",
        name="custom network" if old["network"] is None else repr(built(old["network"])),
        start=Fields(upgraded(start, version=2), sample=old["probe_points"]),
        end=old["end"],
        floats_only=True,
    )
    return {
        "trajectory": upgraded(trajectory, version=2),
        "test_steps": np.zeros(0, int),
        "test_losses": np.zeros(0),
    }


def _forecast_2(old: Fields) -> dict[str, Any]:
    """Format 2 had the products of the mean loss, and a rule that scaled them to the user's."""
    rule, krylov = old["rule"], old["krylov"]
    scale, targets, pushed = rule["scale"], krylov["test_targets"], krylov["pushed"]
    layout = _record(
        "Layout", points=len(targets), shape=targets.shape[1:], term=None, is_complex=False
    )
    held_out = _record(
        "HeldOut",
        layouts=[layout] if targets.size else [],
        weights=np.full(targets.size, rule["test_scale"] / max(len(targets), 1)),
        targets=targets.ravel(),
        offsets=krylov["test_offsets"].ravel(),
    )
    diagonals = {"diagonal": scale * krylov["diagonal"], "off_diagonal": scale * krylov["links"]}
    scaled = _record(
        "Krylov",
        tridiagonal=_record("Tridiagonal", **diagonals),
        norm=math.sqrt(scale) * krylov["norm"],
        largest=scale * krylov["largest"],
        rounding=krylov["rounding"],
        entry_error=scale * krylov["entry_error"],
        held_out=held_out,
        held_out_products=math.sqrt(scale) * pushed.reshape(len(pushed), -1),
        terms=[],
        shrinkage=None,
    )
    optimizer = {key: rule[key] for key in ("learning_rate", "momentum", "nesterov")}
    kind, kept = "Momentum" if rule["momentum"] else "Descent", ("name", "is_kernel")
    return {
        "term_losses": {},
        "dynamics": _record(kind, **optimizer, scale=1, is_averaged=rule["is_adam"]),
        "solution": _record(
            "Solution",
            **{key: old[key] for key in kept},
            layouts=[],
            krylov=scaled,
            rtol=rule["rtol"],
            weights_sum=1.0,
            features=None,
            density=None,
            is_summed=False,
        ),
        "batch_size": None,
    }


# The fields to add or replace, by the version that they start from and by the record's name.
_STEPS: dict[int, dict[str, Callable[[Fields], dict[str, Any]]]] = {
    1: {
        "MLP": lambda _: {"outputs": 1},
        "Spectrum": lambda _: {"log_beyond": math.inf},
        "Run": _run_1,
        "Decay": lambda _: {"momentum": 0.0, "nesterov": False},
    },
    2: {
        "Trajectory": lambda old: {"samples": [old["start"]["sample"]], "outputs": None},
        "Run": lambda _: {"term_losses": {}},
        "Monitor": lambda _: {"is_literal": True},
        "Forecast": _forecast_2,
    },
    3: {
        # A slope that had no effect was once accepted.
        "MLP": lambda old: (
            {} if old["activation"] == "leaky_relu" else {"negative_slope": DEFAULT_SLOPE}
        ),
        "KernelHistory": lambda _: {"watched": None},
        "Variables": lambda _: {"written_at": []},
        "Run": lambda _: {"solver_state": None},
        "Trajectory": lambda _: {"measured": None, "state": None},
        "Solution": lambda _: {"features": None},
    },
}


def upgraded(fields: Fields, version: int) -> Fields:
    """A record's fields in the present format."""
    for start, steps in _STEPS.items():
        if start >= version and fields["class"] in steps:
            fields = Fields(fields | steps[fields["class"]](fields))
    return fields
