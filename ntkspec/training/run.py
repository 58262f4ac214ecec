"""`Run`: a trained network, and its history."""

import functools
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from ntkspec.backend.arrays import Leaves, PyTree
from ntkspec.boundary.layout import Name, by_term
from ntkspec.boundary.tables import Table, Tabular
from ntkspec.objective.objective import Objective
from ntkspec.tangents.linearisation import Linearisation
from ntkspec.training.trajectory import Trajectory

STATUSES = CONVERGED, STEP_CAP, DIVERGED = "converged", "step_cap", "diverged"
STALLED = "stalled"  # Only Gauss–Newton can tell that no step would help.
INTERRUPTED = "interrupted"
CENTRED = "Centred: predict(x) is apply(params, x) − apply(initial_params, x)."


class Outcome(NamedTuple):
    """How a run went, on the host.

    Attributes:
        losses: From step 0.
        term_losses: Each term's part of them, (steps + 1, terms).
        projections: The residual's, on each probe, at the same steps.
        status: Why it stopped.
        engine: What took its steps.
        offset_size: The root mean square of the initial outputs, if they were subtracted.
    """

    losses: np.ndarray
    term_losses: np.ndarray
    projections: np.ndarray
    status: str
    engine: str
    offset_size: float = 0.0


@dataclass(frozen=True, eq=False, repr=False)
class Run(Tabular):
    """A trained finite network, and its history.

    Attributes:
        network: The network, as it was given; or the pair `(params, terms)`.
        width: Its width, if it is built in.
        losses: `losses[t]` is the loss after t steps, from t = 0; with minibatches, on the batch
            that comes next. From `gauss_newton` it is the lowest so far, on all the points.
        projections: The residual y − f's weighted mean against each probe, (steps + 1, probes).
        status: Why it stopped: "converged", "diverged", or "step_cap" after all its steps; from
            `gauss_newton`, "stalled" if no step could lower the loss; or "interrupted".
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
        """The variables after the last step, trained or not; for a built module, the module.

        They are a copy, and give the last loss in your own code. Only if the run is `centered` do
        they not stand alone: `predict(x)` is then `apply(params, x) - apply(initial_params, x)`.
        Under a schedule-free or lookahead optimiser, they are the ones meant for evaluation.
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
        at = Linearisation([network]).outputs
        outputs = at(self.trajectory.end)
        return network.layout.restore(outputs - at(network.trained) if self.centered else outputs)

    @functools.cached_property
    def kernel_drift(self) -> float:
        """‖H_end − H_start‖ / ‖H_start‖, for the empirical NTK on 32 of the training points."""
        return self.trajectory.kernel_drift()

    @functools.cached_property
    def nonlinearity(self) -> float:
        """How far the network has left its linearisation, on 32 of the training points.

        It is ‖Δf − J Δθ‖ / ‖Δf‖: the share of the outputs' change over the run that the Jacobian
        at the start does not account for. The spectrum's predictions need it to be small.
        """
        return self.trajectory.nonlinearity()

    def table(self) -> Table:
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


def run_of(objective: Objective, end: Leaves, outcome: Outcome, tests: dict[int, float]) -> Run:
    """The run that ended at these parameters, with its held-out losses by step."""
    return Run(
        network=objective.given,
        width=objective.network.variables.width,
        losses=outcome.losses,
        projections=outcome.projections,
        status=outcome.status,
        engine=outcome.engine,
        centered=bool(objective.recipe.center),
        trajectory=Trajectory.of(objective.networks, end),
        test_steps=np.array(list(tests), int),
        test_losses=np.array(list(tests.values()), float),
        term_losses=by_term(outcome.term_losses.T, objective.layouts),
    )
