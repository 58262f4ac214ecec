"""A sweep's finished runs, and the file that keeps them."""

import os
from pathlib import Path
from typing import Any

import jax
import numpy as np

from ntkspec.backend import placement
from ntkspec.boundary import storage
from ntkspec.boundary.feedback import TrainingWarning, warn
from ntkspec.measure.identity import SKETCH_TOLERANCES, Identity
from ntkspec.training.run import INTERRUPTED, STATUSES, Outcome

UNFINISHED = -1
LONGEST_CHANGE = 89  # characters, in a message


class Ledger:
    """The steps and the status of each run."""

    def __init__(self, path: str | os.PathLike | None, size: int) -> None:
        self._path, self._header = path, dict[str, Any]()
        self._rows = np.full((size, 2), UNFINISHED, np.int32)

    @property
    def unfinished(self) -> list[int]:
        """The indices of the runs that are still to do."""
        return np.flatnonzero(self._rows[:, 1] == UNFINISHED).tolist()

    @property
    def steps(self) -> np.ndarray:
        """What each run took."""
        return self._rows[:, 0]

    @property
    def status(self) -> np.ndarray:
        """Why each run stopped. One that is `UNFINISHED` was interrupted."""
        return np.array([*STATUSES, INTERRUPTED])[self._rows[:, 1]]

    def resume(self, identity: Identity) -> None:
        """Takes over the file's runs, or refuses a file of another sweep."""
        assert self._path is not None
        self._header = {
            "settings": identity.settings,
            "programs": identity.digests,
            "sketches": identity.sketches,
            "fingerprints": identity.fingerprints(),
            "versions": identity.versions,
        }
        if Path(self._path).expanduser().exists():
            saved = storage.read_json(self._path, "checkpoint")
            old = identity.fingerprints(format_1=True) if saved["version"] == 1 else None
            try:
                changes, doubt = (
                    self._compare(saved, identity.has_callbacks)
                    if old is None
                    else self._compare_1(saved, old)
                )
                for index, taken, status in [] if changes else saved["runs"]:
                    self._rows[index] = taken, STATUSES.index(status)
            except (LookupError, TypeError, ValueError, AttributeError) as error:
                raise storage.damaged(self._path, error) from None
            if changes:
                raise FileExistsError(
                    f"{self._path} was saved under other settings ({'; '.join(changes)}): "
                    "choose another place for the new results, or delete the old ones"
                )
            if doubt:
                warn(f"going on from {self._path}, which {doubt}", TrainingWarning)
        self._rows = np.array(placement.from_first_process(self._rows))

    def _compare(self, saved: dict[str, Any], has_callbacks: bool) -> tuple[list[str], str | None]:
        """What shows the file to be of another sweep, and any reason to doubt that it is not."""
        present = self._header
        changes = _changes(saved["settings"], present["settings"])
        differing = [
            k for k, digest in present["programs"].items() if saved["programs"][k] != digest
        ]
        for name, tolerance in SKETCH_TOLERANCES.items():
            if (
                np.abs(np.subtract(saved["sketches"][name], present["sketches"][name])).max()
                > tolerance
            ):
                changes.append(f"the {name} changed")
        shared = saved["versions"].keys() & present["versions"].keys()
        upgrades = _changes(
            *({k: each["versions"][k] for k in shared} for each in (saved, present))
        )
        if differing and not upgrades:
            changes += [f"the {name} changed" for name in differing]
        if not changes and (differing or has_callbacks):
            changes = _changes(saved["fingerprints"], present["fingerprints"])
        if not upgrades:
            return changes, None
        doubt = f"was saved under other versions ({'; '.join(upgrades)})"
        if differing:
            doubt += f"; the {' and the '.join(differing)} could only be compared to five digits"
        return changes, doubt

    def _compare_1(
        self, saved: dict[str, Any], fingerprints: dict[str, Any]
    ) -> tuple[list[str], str]:
        settings = self._header["settings"] | fingerprints
        if saved["settings"]["network"] == "custom network":  # Its name for every user's network.
            settings["network"] = "custom network"
        doubt = (
            "has format 1. That knows the network and the optimiser only to five digits, so delete "
            "it if either has changed"
        )
        return _changes(saved["settings"], settings), doubt

    def record(self, index: int, outcome: Outcome) -> None:
        """Adds a finished run, and saves it at once."""
        self._rows[index] = len(outcome.losses) - 1, STATUSES.index(outcome.status)
        if self._path is not None and jax.process_index() == 0:
            runs = [(i, t, STATUSES[c]) for i, (t, c) in enumerate(self._rows) if c != UNFINISHED]
            storage.write_json(self._path, "checkpoint", {**self._header, "runs": runs})


def _changes(saved: dict[str, Any], wanted: dict[str, Any]) -> list[str]:
    wanted = storage.plain(wanted)
    changes = [
        f"{key} was {saved.get(key)!r}, now {wanted.get(key)!r}"
        for key in sorted(saved.keys() | wanted.keys())
        if saved.get(key) != wanted.get(key)
    ]
    return [c if len(c) <= LONGEST_CHANGE else c[:LONGEST_CHANGE] + "…" for c in changes]
