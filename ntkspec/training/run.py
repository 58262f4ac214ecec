"""`Run`: a trained network and its history, and what a file may keep of them."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import numpy as np

from ntkspec.backend.arrays import Leaves, PyTree
from ntkspec.boundary.layout import Name, by_term
from ntkspec.boundary.tables import Table, Tabular
from ntkspec.domains.points import near_unit
from ntkspec.models.model import is_inexact
from ntkspec.models.modes import Mode
from ntkspec.objective.objective import Objective
from ntkspec.tangents.gram import TangentGram
from ntkspec.tangents.linearisation import Linearisation
from ntkspec.tangents.network import Network, Variables, copied
from ntkspec.training.newton.state import GaussNewtonState

OUTPUTS_KEPT = 4096
MOST_ROWS_FOR_A_FILE = 1024  # of the kernels whose drift is measured when a run is saved

STATUSES = CONVERGED, STEP_CAP, DIVERGED = "converged", "step_cap", "diverged"
STALLED, OVERFITTED, TIME_CAP = "stalled", "overfitted", "time_cap"  # Gauss–Newton's alone
INTERRUPTED = "interrupted"
CENTRED = "Centred: predict(x) is apply(params, x) − apply(initial_params, x)."


@dataclass(frozen=True, eq=False)
class Trajectory:
    """Where a run began and ended, on the host.

    Attributes:
        name: The network's.
        start: Its variables at step 0.
        end: Its trained leaves after the last step.
        samples: A few of each term's inputs. A file has random ones of their shapes and dtypes.
        state: The leaves that it writes to after the last step, if it ran in training mode.
        floats_only: Whether `start` lacks the leaves that are no real floats, as format 1 did.
        outputs: Some at the start and at the end, by which a file knows its code; if it has them.
        measured: `kernel_drift` and `nonlinearity`, if the `samples` are no longer the user's.
        networks: Each term's code, on its sample; none if a file has come without it.
    """

    name: str
    start: Variables
    end: Leaves
    samples: list[PyTree]
    state: Leaves | None = None
    floats_only: bool = False
    outputs: np.ndarray | None = None
    measured: tuple[float, float] | None = None
    networks: Sequence[Network] = ()

    @classmethod
    def of(cls, networks: Sequence[Network], end: Leaves, state: Leaves = ()) -> "Trajectory":
        """From networks at their start, which may be on a device."""
        start = networks[0].variables.on_host()
        few = [network.with_variables(start).sample() for network in networks]
        return cls(
            name=networks[0].model.name,
            start=start,
            end=list(map(np.array, end)),
            samples=[network.x for network in few],
            state=list(state) if any(n.model.mode is Mode.TRAINING for n in networks) else None,
            networks=few,
        )

    @property
    def last(self) -> Variables:
        """The variables after the last step."""
        return self.start.after(self.end).with_state(self.state or [])

    def params(self, variables: Variables) -> PyTree:
        """A copy of the variables as the network's library has them; or else of their floats."""
        if not self.networks:
            return [copied(leaf) for leaf in variables.leaves if is_inexact(leaf)]
        return self.networks[0].present(variables.trained, variables.state)

    def require_networks(self) -> Sequence[Network]:
        """The networks, or the way to get them back."""
        if not self.networks:
            raise ValueError("a file cannot hold your own code: use ns.load(path, network=...)")
        return self.networks

    def kernel_drift(self) -> float:
        """As in `Run`."""
        if self.measured is not None:
            return self.measured[0]
        gram = TangentGram(self.require_networks())
        before, after = gram.matrix(), gram.at(self.end).matrix()
        with np.errstate(all="ignore"):
            return float(np.linalg.norm(after - before) / np.linalg.norm(before))

    def nonlinearity(self) -> float:
        """As in `Run`."""
        if self.measured is not None:
            return self.measured[1]
        linearisation = Linearisation(self.require_networks())
        change, beyond = linearisation.beyond_linear(self.start.trained, self.end)
        with np.errstate(all="ignore"):
            return float(np.linalg.norm(beyond) / np.linalg.norm(change)) if beyond.any() else 0.0

    def for_a_file(self) -> "Trajectory":
        """The same without the user's rows, and so with what is measured on those."""
        if self.measured is not None:
            return self
        is_small = sum(network.layout.size for network in self.networks) <= MOST_ROWS_FOR_A_FILE
        drift = _or_nan(self.kernel_drift) if is_small else math.nan
        rng = np.random.default_rng(0)
        samples = jax.tree.map(lambda rows: _stand_in(rows, rng), self.samples)
        pairs = zip(self.networks, samples, strict=False)
        public = dataclasses.replace(
            self,
            samples=samples,
            measured=(drift, _or_nan(self.nonlinearity)),
            networks=[dataclasses.replace(network, x=x) for network, x in pairs],
        )
        return dataclasses.replace(public, outputs=public.some_outputs())

    def some_outputs(self) -> np.ndarray | None:
        """Those on the samples at the start and at the end; None if its code cannot give them."""
        # The user's code may raise anything on inputs that it dislikes.
        with contextlib.suppress(Exception):
            at = Linearisation(self.require_networks()).outputs
            both = np.array([at(self.start.trained), at(self.end)])
            return both[:, :: math.ceil(both.shape[1] / OUTPUTS_KEPT)]
        return None

    def gives_its_outputs(self) -> bool:
        """Whether its code gives those of its file, to half of their digits."""
        if (saved := self.outputs) is None:
            return True
        found = self.some_outputs()
        if found is None or found.shape != saved.shape:
            return False
        sizes = np.abs(saved).max(axis=1, keepdims=True, where=np.isfinite(saved), initial=0)
        within = math.sqrt(max(network.rounding for network in self.networks)) * sizes
        return bool(np.isclose(found, saved, rtol=0, atol=within, equal_nan=True).all())


def _or_nan(measure: Callable[[], float]) -> float:
    """A run is saved even if its network has no kernel, or none that fits in memory."""
    try:
        return measure()
    except Exception:
        return math.nan


def _stand_in(rows: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Random rows that most models take: floats within (0, 1), and tokens or flags of 0 and 1."""
    if not is_inexact(rows):
        return rng.integers(2 if rows.any() else 1, size=rows.shape).astype(rows.dtype)
    drawn = rng.uniform(0.1, 0.9, rows.shape)
    is_unit = rows.ndim == 2 and near_unit(rows)  # A built-in network then normalises new rows too.
    return drawn / np.linalg.norm(drawn, axis=1, keepdims=True) if is_unit else drawn


class Outcome(NamedTuple):
    """How a run went, on the host.

    Attributes:
        losses: From step 0.
        term_losses: Each term's part of them, (steps + 1, terms).
        projections: The residual's, on each probe, at the same steps.
        status: Why it stopped.
        engine: What took its steps.
        offset_size: The root mean square of the initial outputs, if they were subtracted.
        solver_state: Gauss–Newton's, at the end.
    """

    losses: np.ndarray
    term_losses: np.ndarray
    projections: np.ndarray
    status: str
    engine: str
    offset_size: float = 0.0
    solver_state: GaussNewtonState | None = None


@dataclass(frozen=True, eq=False, repr=False)
class Run(Tabular):
    """A trained finite network, and its history.

    Attributes:
        network: The network, as it was given; or the pair `(params, terms)`.
        width: Its width, if it is built in.
        losses: `losses[t]` is the loss after t steps, from t = 0; with minibatches, on the batch
            that comes next. From `gauss_newton` it is the lowest so far, on all the points.
        projections: The residual y − f's weighted mean against each probe, (steps + 1, probes).
        status: Why it stopped: "converged", "diverged", or "step_cap" after all its steps; or
            "interrupted". From `gauss_newton` it may also be "time_cap", "stalled" if no step
            could lower the loss, or "overfitted" if it missed the points that it held back.
        engine: The engine's name. From `gauss_newton` it is "kernel" or "parameters", for the
            side on which it solved.
        centered: Whether the initial output is subtracted from the network's.
        test_steps: The steps at which the held-out loss was taken, the first and the last among
            them. Empty without `test=`.
        test_losses: The held-out loss at those steps.
        term_losses: With terms, each one's part of `losses` by its name, weight included.
        solver_state: From `gauss_newton`, what `resume` and `GaussNewton.step` go on from.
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
    solver_state: GaussNewtonState | None = None

    @property
    def steps(self) -> int:
        """The number of steps that were taken."""
        return len(self.losses) - 1

    @property
    def converged(self) -> bool:
        """Whether the loss reached its tolerance or target; or `gauss_newton` solved its terms."""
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
        return self.trajectory.params(self.trajectory.last)

    @property
    def initial_params(self) -> PyTree:
        """The same at step 0."""
        return self.trajectory.params(self.trajectory.start)

    def predict(self, x: PyTree, term: Name | None = None) -> np.ndarray:
        """The trained network's outputs at new points, less the initial ones if it is `centered`.

        In a run of several terms, `term` names the one whose function is meant. A network that
        trained in training mode predicts in inference mode.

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
        start = self.trajectory.start.with_state(self.trajectory.last.state)
        network = by_name[name].with_variables(start).for_inference().on(x)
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


def run_of(
    objective: Objective, end: Leaves, state: Leaves, outcome: Outcome, tests: dict[int, float]
) -> Run:
    """The run that ended at these parameters, with its held-out losses by step."""
    return Run(
        network=objective.given,
        width=objective.network.variables.width,
        losses=outcome.losses,
        projections=outcome.projections,
        status=outcome.status,
        engine=outcome.engine,
        centered=bool(objective.recipe.center),
        trajectory=Trajectory.of(objective.networks, end, state),
        test_steps=np.array(list(tests), int),
        test_losses=np.array(list(tests.values()), float),
        term_losses=by_term(outcome.term_losses.T, objective.layouts),
        solver_state=outcome.solver_state,
    )
