"""`Job`: an objective, a plan and its engines, ready to run."""

import contextlib
import functools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field

import jax
import numpy as np

from ntkspec.backend import hardware, placement
from ntkspec.backend.arrays import Leaves
from ntkspec.backend.precision import FAST, working_in
from ntkspec.backend.programs import Program
from ntkspec.boundary import arguments
from ntkspec.boundary.feedback import TrainingWarning, progress_bar, warn
from ntkspec.networks.jax_network import JaxNetwork
from ntkspec.objective.objective import Objective
from ntkspec.training import diagnosis, engines
from ntkspec.training.engine import Engine
from ntkspec.training.engines.dense import Dense
from ntkspec.training.evaluation import Data, Evaluation
from ntkspec.training.loop import Loop, Problem
from ntkspec.training.outcome import Outcome
from ntkspec.training.plan import Callback, Plan
from ntkspec.training.progress import Progress
from ntkspec.training.run import Run, run_of
from ntkspec.training.steering import Steering

# Rounding shows in a run's curves from about this share of the target.
ROUNDING_SHOWS_ABOVE = 0.003


@dataclass(frozen=True, eq=False)
class Job:
    """`probes`, `engine_name` and `devices` are as `train` describes them."""

    objective: Objective
    plan: Plan
    probes: object = None
    engine_name: str = "auto"
    devices: Sequence[jax.Device] | None = None
    steering: Steering = field(default_factory=Steering)

    def __post_init__(self) -> None:
        self.objective.require_squarable()
        if self.devices is not None:
            placement.mesh_of(self.devices)
        if self.plan.precision == FAST and self.network.dtype != np.float32:
            raise ValueError("precision='fast' applies to float32: pass dtype='float32' with it")

    @property
    def network(self) -> JaxNetwork:
        """The one whose variables are trained."""
        return self.objective.network.in_jax()

    @property
    def kind(self) -> Hashable:
        """Equal for jobs that can share a loop. Two seeds cannot if they draw other constants."""
        program = Program.of(self.network.trace)
        block = self.network.block_size(self.network.points)
        probes = None if self._probes is None else self._probes.shape
        settings = self.plan.identity, self.objective.recipe, self.loop.keeps_change
        return program, block, probes, settings

    @functools.cached_property
    def loop(self) -> Loop:
        """The loop, with the engine that was asked for if that applies."""
        name, minibatches = self.engine_name, self.plan.has_minibatches(self.objective)
        with hardware.on_one_of(self.devices):
            chosen = [engines.choose(name, each, minibatches) for each in self.objective.networks]
        return Loop(Evaluation(self.objective, chosen, minibatches), self.plan, self.steering)

    @property
    def engine(self) -> Engine:
        """That of the first term."""
        return self.loop.evaluation.engines[0]

    @functools.cached_property
    def _probes(self) -> np.ndarray | None:
        """Times the weights that sum to 1, as (points, outputs, probes)."""
        if self.probes is None:
            return None
        if self.objective.has_terms:
            raise ValueError("probes does not apply to terms: pass a term as test=... instead")
        rows, layout = arguments.any_array("probes", self.probes), self.network.layout
        if rows.shape[1:] != (layout.points, *layout.shape):
            wanted = ", ".join(map(str, (layout.points, *layout.shape)))
            raise ValueError(f"probes has shape {rows.shape}: it needs (probes, {wanted})")
        if not rows.size:
            return None
        if self.plan.has_minibatches(self.objective):
            raise ValueError("probes need all the points at every step: drop batch_size")
        by_point = np.stack([layout.read("probes", row) for row in rows], axis=-1)
        weights = self.objective.point_weights
        return by_point * (weights / weights.sum())[:, None, None]

    def problem(self, loop: Loop) -> Problem:
        """The job's arrays on the host, for its own loop or for that of a job of its `kind`."""
        return loop.problem(self.objective, self._probes)

    def require_room(self, problem: Problem, runs: float) -> None:
        """Refuses to put that many runs, or that share of one, on an accelerator without room."""
        what = f"{self.network.model.name} on {len(self.objective.point_weights):,} points"
        with hardware.on_one_of(self.devices):
            if hardware.free_memory() is None:  # The size takes a trace, which the host is spared.
                return
            size = self.loop.size(problem)
            fix = "use a smaller network, fewer points or dtype='float32'"
            hardware.require_memory(min(runs, 1) * size, f"training {what}", fix)
            hardware.require_memory(runs * size, f"{runs:,} runs of {what}", "lower batch")

    def run(
        self, held_out: Objective | None = None, progress: bool | None = None
    ) -> tuple[Run, Outcome]:
        """Trains from the network's start, with its width split over the `devices`."""
        problem, tests = self.problem(self.loop), dict[int, float]()
        self.require_room(problem, runs=1 if self.devices is None else 1 / len(self.devices))
        placing = contextlib.nullcontext() if self.devices is None else placement.own_placement()
        with placing, self.loop.working():
            under_way = Progress(self.loop, problem._replace(data=self._place(problem.data)))
            checks = [] if held_out is None else [self._tester(held_out, under_way, tests)]
            if self.plan.callback is not None:
                checks.append(functools.partial(self._call_back, self.plan.callback, under_way))
            with progress_bar(self.plan.steps, "training", " steps", progress) as bar:
                outcome = under_way.finish(bar, checks)
            end = placement.gather(under_way.parameters())
        return self.result(outcome, end, tests), outcome

    def _call_back(self, callback: Callback, under_way: Progress) -> None:
        callback(under_way.step, self.network.present(placement.gather(under_way.parameters())))

    def _tester(
        self, held_out: Objective, under_way: Progress, tests: dict[int, float]
    ) -> Callable[[], None]:
        """What adds the held-out loss of the present step to `tests`, in full precision."""
        evaluation = Evaluation(held_out, [Dense(network) for network in held_out.networks])
        with working_in(self.network.dtype):
            data = evaluation.centred(self._place(evaluation.arrange(held_out)))

        def record() -> None:
            trained = under_way.parameters()
            with working_in(self.network.dtype):
                tests[under_way.step] = float(placement.gather(evaluation.loss(data, trained)))

        return record

    def _place(self, data: Data) -> Data:
        if self.devices is None:
            return placement.put(data, mesh=None)
        mesh, width = placement.mesh_of(self.devices), self.network.variables.width
        if (width or 0) % mesh.size:
            raise ValueError(f"width={width} must be a multiple of the {mesh.size} devices")
        start, fixed = placement.split_units((data.start, data.fixed), mesh)
        others = placement.put(data._replace(start=[], fixed=[]), mesh)
        return others._replace(start=start, fixed=fixed)

    def result(self, outcome: Outcome, end: Leaves, tests: dict[int, float]) -> Run:
        """The `Run` that ended at these parameters, with a warning if it diverged or collapsed."""
        run = run_of(
            self.objective,
            end,
            losses=outcome.losses,
            term_losses=outcome.term_losses,
            projections=outcome.projections,
            tests=tests,
            status=outcome.status,
            engine=self.engine.name,
        )
        if run.diverged:
            warn(diagnosis.divergence(run), TrainingWarning)
        elif collapse := diagnosis.collapse(run, self.objective, self.plan):
            warn(collapse, TrainingWarning)
        return run

    def warn_of_rounding(self, output_size: float, target_size: float) -> bool:
        """Warns if the rounding of outputs of one size shows in a target of the other."""
        rounding, fix = self.network.rounding, "float64 throughout"
        if self.plan.precision == FAST and self.engine.has_float_products:
            rounding, fix = max(rounding, self.engine.hardware.fast_rounding), "precision='full'"
        share = rounding * output_size / target_size if target_size else 0.0
        if share > ROUNDING_SHOWS_ABOVE:
            warn(
                f"rounding shows in this run: the network's outputs are rounded by about "
                f"{rounding * output_size:.0e}, which is {share:.1%} of a target of size "
                f"{target_size:.0e}. Use a larger target, or {fix}.",
                TrainingWarning,
            )
        return share > ROUNDING_SHOWS_ABOVE
