"""`Run`: a trained network, and its history."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ntkspec.backend.arrays import Leaves, PyTree
from ntkspec.boundary.layout import Name, by_term
from ntkspec.boundary.tables import Table, Tabular
from ntkspec.networks.linearisation import Linearisation
from ntkspec.networks.network import Network, Variables
from ntkspec.networks.tangent_gram import TangentGram
from ntkspec.networks.trainable import is_inexact
from ntkspec.objective.objective import Objective
from ntkspec.training.outcome import CONVERGED, DIVERGED, STALLED

OUTPUTS_KEPT = 4096
CENTRED = (
    "Centred: predict(x) is apply(params, x) − apply(initial_params, x). "
    "Train with center=False for parameters that stand alone."
)


@dataclass(frozen=True, eq=False)
class Trajectory:
    """Where a run began and ended, on the host.

    Attributes:
        name: The network's.
        start: Its variables at step 0.
        end: Its trained leaves after the last step.
        samples: A few of each term's inputs.
        floats_only: Whether `start` lacks the leaves that are no real floats, as format 1 did.
        outputs: Some at the start and at the end, by which a file knows its code; if it has them.
        networks: Each term's code, on its sample; none if a file has come without it.
    """

    name: str
    start: Variables
    end: Leaves
    samples: list[PyTree]
    floats_only: bool = False
    outputs: np.ndarray | None = None
    networks: Sequence[Network] = ()

    @classmethod
    def of(cls, networks: Sequence[Network], end: Leaves) -> "Trajectory":
        """From networks at their start, which may be on a device."""
        start = networks[0].variables.on_host()
        few = [dataclasses.replace(n, variables=start).sample() for n in networks]
        return cls(
            name=networks[0].model.name,
            start=start,
            end=list(map(np.array, end)),
            samples=[network.x for network in few],
            networks=few,
        )

    def params(self, trained: Leaves) -> PyTree:
        """The variables as the network's library has them; without that, their float leaves."""
        if not self.networks:
            return [leaf for leaf in self.start.after(trained).leaves if is_inexact(leaf)]
        return self.networks[0].present(trained)

    def _some_outputs(self) -> np.ndarray:
        at = Linearisation.of(self.networks).outputs
        both = np.array([at(self.start.trained), at(self.end)])
        return both[:, :: math.ceil(both.shape[1] / OUTPUTS_KEPT)]

    def with_outputs(self) -> "Trajectory":
        """With its `outputs`, if its code can give them."""
        can_run = self.networks and all(each.takes(each.points) for each in self.networks)
        if self.outputs is not None or not can_run:
            return self
        return dataclasses.replace(self, outputs=self._some_outputs())

    def gives(self, outputs: np.ndarray | None) -> bool:
        """Whether its code gives a file's outputs, to half of their digits."""
        if outputs is None:
            return True
        found = self.with_outputs().outputs
        if found is None or found.shape != outputs.shape:
            return False
        sizes = np.abs(outputs).max(axis=1, keepdims=True, where=np.isfinite(outputs), initial=0)
        within = math.sqrt(max(network.rounding for network in self.networks)) * sizes
        return bool(np.isclose(found, outputs, rtol=0, atol=within, equal_nan=True).all())

    def require_networks(self) -> Sequence[Network]:
        """The networks, or the way to get them back."""
        if not self.networks:
            raise ValueError("a file cannot hold your own code: use ns.load(path, network=...)")
        return self.networks


@dataclass(frozen=True, eq=False, repr=False)
class Run(Tabular):
    """A trained finite network, and its history.

    Attributes:
        network: The network, as it was given; or the pair `(params, terms)`.
        width: Its width, if it is built in.
        losses: `losses[t]` is the loss after t steps, from t = 0; with minibatches, on the batch
            that comes next. From `gauss_newton` it is the lowest so far, on all the points.
        projections: The residual y − f's weighted mean against each probe, (steps + 1, probes).
        status: Why it stopped: "converged", "diverged", or "step_cap" after all its steps; or,
            from `gauss_newton`, "stalled" if no step could lower the loss.
        engine: The engine's name. From `gauss_newton` it is "kernel" or "parameters", for the
            side on which it solved.
        centered: Whether the initial output is subtracted from the network's.
        test_steps: The steps at which the held-out loss was taken, the first and the last among
            them. Empty without `test=`.
        test_losses: The held-out loss at those steps.
        term_losses: With terms, each one's part of `losses` by its name, weight included.
    """

    network: Any
    width: int | None
    losses: np.ndarray
    projections: np.ndarray
    status: str
    engine: str
    centered: bool
    trajectory: Trajectory
    test_steps: np.ndarray = field(default_factory=lambda: np.zeros(0, int))
    test_losses: np.ndarray = field(default_factory=lambda: np.zeros(0))
    term_losses: dict[Name, np.ndarray] = field(default_factory=dict)

    @property
    def steps(self) -> int:
        """The number of steps that were taken."""
        return len(self.losses) - 1

    @property
    def converged(self) -> bool:
        """Whether the loss reached its tolerance or target."""
        return self.status == CONVERGED

    @property
    def diverged(self) -> bool:
        """Whether the loss stopped being finite, or grew and did not come back."""
        return self.status == DIVERGED

    @property
    def params(self) -> PyTree:
        """The variables after the last step, trained or not; in NNX and Equinox, the model.

        If the run is `centered`, as it is by default, they alone do not give what was trained:
        `predict(x)` is `apply(params, x) - apply(initial_params, x)`. Under `center=False` it is
        `apply(params, x)`. Under a schedule-free or lookahead optimiser, they are the ones meant
        for evaluation.
        """
        return self.trajectory.params(self.trajectory.end)

    @property
    def initial_params(self) -> PyTree:
        """The same at step 0."""
        return self.trajectory.params(self.trajectory.start.trained)

    def predict(self, x: PyTree, term: Name | None = None) -> np.ndarray:
        """The trained network's outputs at new points, less the initial ones if it is `centered`.

        In a run of several terms, `term` names the one whose function is meant.

        Returns:
            An array of shape (points,) for one output, and else (points, outputs). It is
            complex if the outputs are.
        """
        by_name = {network.model.term: network for network in self.trajectory.require_networks()}
        name = next(iter(by_name)) if term is None and len(by_name) == 1 else term
        if name not in by_name:
            raise ValueError(
                f"term={term!r} must be one of the run's terms, {list(self.term_losses)}"
            )
        network = by_name[name].on(x)
        at = Linearisation.of([network]).outputs
        outputs = at(self.trajectory.end)
        return network.layout.restore(outputs - at(network.trained) if self.centered else outputs)

    @functools.cached_property
    def kernel_drift(self) -> float:
        """‖H_end − H_start‖ / ‖H_start‖, for the empirical NTK on 32 of the training points."""
        networks = self.trajectory.require_networks()
        before = TangentGram(networks).matrix()
        after = TangentGram([network.after(self.trajectory.end) for network in networks]).matrix()
        with np.errstate(all="ignore"):
            return float(np.linalg.norm(after - before) / np.linalg.norm(before))

    @functools.cached_property
    def nonlinearity(self) -> float:
        """How far the network has left its linearisation, on 32 of the training points.

        It is ‖Δf − J Δθ‖ / ‖Δf‖: the share of the outputs' change over the run that the Jacobian
        at the start does not account for. The spectrum's predictions need it to be small.
        """
        linearisation = Linearisation.of(self.trajectory.require_networks())
        ends = self.trajectory.start.trained, self.trajectory.end
        change, beyond = linearisation.beyond_linear(*ends)
        with np.errstate(all="ignore"):
            return float(np.linalg.norm(beyond) / np.linalg.norm(change)) if beyond.any() else 0.0

    def table(self) -> Table:
        """The table that it prints as.

        Returns:
            One row, with the status, the steps and the losses.
        """
        cells = {
            "status": self.status,
            "steps": self.steps,
            "first loss": self.losses[0],
            "last loss": self.losses[-1],
            **({"held-out loss": self.test_losses[-1]} if self.test_losses.size else {}),
            "engine": self.engine,
            "dtype": self.trajectory.start.dtype,
        }
        title, note = f"Run of {self.trajectory.name}", CENTRED if self.centered else ""
        if self.term_losses:
            parts = (f"{name} {losses[-1]:.4g}" for name, losses in self.term_losses.items())
            note = f"The last loss by term: {', '.join(parts)}."
        if self.status == STALLED:
            note = f"It stopped where no step could lower the loss. {note}".strip()
        return Table(title, list(cells), [list(cells.values())], note)


def run_of(
    objective: Objective,
    end: Leaves,
    *,
    losses: np.ndarray,
    term_losses: np.ndarray,
    projections: np.ndarray,
    tests: dict[int, float],
    status: str,
    engine: str,
) -> Run:
    """The run that ended at these parameters. `term_losses` has a row for each step."""
    return Run(
        network=objective.network.model.given,
        width=objective.network.variables.width,
        losses=losses,
        projections=projections,
        status=status,
        engine=engine,
        centered=objective.recipe.center,
        trajectory=Trajectory.of(objective.networks, end),
        test_steps=np.array(list(tests), int),
        test_losses=np.array(list(tests.values()), float),
        term_losses=by_term(term_losses.T, [network.layout for network in objective.networks]),
    )
