"""A sweep's finished runs, the file that keeps them, and what makes two sweeps the same one.

Code is known by a hash of its trace. Arrays are known by a few random projections, which another
processor's last bits do not change, and any other change does. The engine, the devices and the
runs at once change no result, and are no part of it.
"""

import dataclasses
import functools
import os
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from numpy.typing import ArrayLike

from ntkspec.backend import placement, programs
from ntkspec.backend.arrays import Leaves, PyTree
from ntkspec.backend.precision import FULL, working_in
from ntkspec.boundary import storage
from ntkspec.boundary.feedback import TrainingWarning, warn
from ntkspec.measure.runs import Runs
from ntkspec.models import inputs
from ntkspec.models.model import is_inexact
from ntkspec.tangents.jax.building import as_format_1_drew
from ntkspec.tangents.jax.network import JaxNetwork, traceable
from ntkspec.tangents.linearisation import Linearisation
from ntkspec.training.run import INTERRUPTED, STATUSES, Outcome
from ntkspec.training.stepper import Stepper

LIBRARIES = ("ntkspec", "jax", "optax", "numpy", "flax", "equinox")
# How far two sketches of the same arrays may differ. Parameters are drawn in float32.
SKETCH_TOLERANCES = {"data": 1e-12, "initial parameters": 2e-6}
TRIAL_POINTS = 8
PROJECTIONS = 3

UNFINISHED = -1
LONGEST_CHANGE = 89  # characters, in a message


class Projections:
    """A few numbers that change with some arrays, but not with their last bits.

    They are random projections of each array's direction and of the logarithm of its size.
    Each array adds about 1 to each number, and the result is scaled back to that size.
    """

    def __init__(self, projections: int = PROJECTIONS) -> None:
        self._rng, self._sums, self._count = np.random.default_rng(0), np.zeros(projections), 0

    def add(self, array: ArrayLike) -> "Projections":
        """Takes in one more array."""
        values = np.ravel(array)
        parts = np.append(values.real, values.imag) if np.iscomplexobj(values) else values
        flat = np.nan_to_num(parts.astype(float))
        size = float(np.linalg.norm(flat)) or 1.0
        for i in range(len(self._sums)):
            self._sums[i] += self._rng.standard_normal(flat.size) @ flat / size
            self._sums[i] += self._rng.normal() * np.log(size)
        self._count += 1
        return self

    def numbers(self) -> list[float]:
        """One for each projection."""
        return (self._sums / np.sqrt(self._count)).tolist()

    def five_digits(self) -> str:
        """The fingerprint of format 1, if there is one projection."""
        return f"{self._sums[0]:.4f}"


@dataclass(frozen=True, eq=False)
class Identity:
    """The parts of a sweep's identity, in the form that a checkpoint keeps."""

    runs: Runs

    @property
    def _network(self) -> JaxNetwork:
        return traceable(self.runs.first.network)

    @functools.cached_property
    def settings(self) -> dict[str, Any]:
        """The plain arguments."""
        runs, plan = self.runs, self.runs.plan
        return {
            "network": runs.model.name,
            "width": runs.options.width or 0,
            "degrees": runs.degrees,
            "seeds": runs.seeds,
            "steps": plan.steps,
            "dtype": self._network.dtype.name,
            "center": runs.first.recipe.center,
            "loss": runs.recipe.loss,
            "reduction": runs.recipe.reduction,
            "tolerance": plan.tolerance,
            "target_loss": plan.target_loss,
            # A file without this key is of full precision.
            "precision": None if plan.precision == FULL else plan.precision,
        }

    @property
    def versions(self) -> dict[str, str]:
        """Of the loaded libraries whose next release may trace the same code otherwise."""
        return {name: sys.modules[name].__version__ for name in LIBRARIES if name in sys.modules}

    @functools.cached_property
    def digests(self) -> dict[str, str]:
        """Hashes of the network with its derivative, and of the optimiser."""
        network = self._network
        stepper = Stepper(self.runs.plan.optimizer, network.for_optimizer)

        def differentiated(trained: Leaves, fixed: Leaves, x: PyTree) -> PyTree:
            outputs, backward = jax.vjp(lambda at: network.apply(at, fixed, x), trained)
            return outputs, backward(outputs)

        def loss_at(trained: Leaves) -> jax.Array:
            return jnp.asarray(sum(jnp.sum(jnp.abs(leaf) ** 2) for leaf in trained))

        def stepped(trained: Leaves, loss: jax.Array, grads: Leaves) -> PyTree:
            return stepper.update(stepper.init(trained), trained, loss, grads, loss_at)

        trained, loss = network.trained, np.ones((), network.dtype)
        with working_in(network.dtype):
            traces = {
                "network": programs.trace_of(
                    differentiated, trained, network.fixed, network.input_shapes(network.points)
                ),
                "optimizer": programs.trace_of(stepped, trained, loss, trained),
            }
        return {name: programs.Program.of(trace).digest for name, (trace, _) in traces.items()}

    @property
    def has_callbacks(self) -> bool:
        """Whether the network calls Python code, which no trace shows."""
        return bool(self._network.operations("pure_callback"))

    @functools.cached_property
    def sketches(self) -> dict[str, list[float]]:
        """Of all the data, and of the first run's variables."""
        parameters = Projections()
        for leaf in filter(is_inexact, self._network.variables.leaves):
            parameters.add(leaf)
        return {"data": self._of_data[0].numbers(), "initial parameters": parameters.numbers()}

    @functools.cached_property
    def _of_data(self) -> tuple[Projections, Projections]:
        """The data's sketch, and the one for its fingerprint, from one pass over it."""
        fine, rough = Projections(), Projections(projections=1)
        for index in range(len(self.runs.pieces)):
            x, y, weights = self.runs.given(index)
            rows = jax.tree.leaves(self._network.on(x, f"the x of data{self.runs.pieces[index]}").x)
            for array in [*rows, y] if weights is None else [*rows, y, weights]:
                fine.add(array)
                rough.add(array)
        return fine, rough

    def fingerprints(self, format_1: bool = False) -> dict[str, str | None]:
        """Five digits of the data and of what the code does in a trial.

        They outlast a library's release, and can show that two sweeps differ, but not that they
        are the same. Format 1 had no more than these, and drew the network otherwise.
        """
        network, x = self._network, self._network.x
        if format_1:
            network = as_format_1_drew(network.model, x, network.variables)
        some = inputs.take(x, slice(TRIAL_POINTS)) if format_1 or network.is_pointwise else x
        linearisation = Linearisation([dataclasses.replace(network, x=some)])
        outputs = linearisation.outputs(network.trained)
        with working_in(network.dtype):
            trial = self._trial()
        return {
            "optimizer_fingerprint": None
            if trial is None
            else Projections(1).add(trial).five_digits(),
            "network_fingerprint": Projections(1).add(outputs).five_digits(),
            "data_fingerprint": self._of_data[1].five_digits(),
        }

    def _trial(self) -> np.ndarray | None:
        """Where the optimiser goes under set gradients; None if it needs the real parameters."""
        stepper = Stepper(self.runs.plan.optimizer, lambda leaves: leaves[0])

        def step(t: jax.Array, carry: PyTree) -> PyTree:
            params, state = carry
            grads = jnp.array([1.0, -30.0, 0.01]) / (1 + t % 3)
            (updates,), state = stepper.update(
                state, [params], params @ grads, [grads], lambda at: at[0] @ grads
            )
            return optax.apply_updates(params, updates), state

        def trial() -> jax.Array:
            start = jnp.array([0.5, -1.0, 2.0])
            carry = (start, stepper.init([start]))
            return jax.lax.fori_loop(0, self.runs.plan.steps, step, carry)[0] - start

        try:
            return np.asarray(programs.reusable(trial)())
        except (TypeError, ValueError, LookupError, AttributeError):
            return None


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
