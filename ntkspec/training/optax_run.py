"""A run under optax: its set-up, and its compiled chunks of steps."""

import functools
import time
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh

from ntkspec.backend import hardware, placement
from ntkspec.backend.arrays import Leaves
from ntkspec.backend.precision import FAST
from ntkspec.backend.programs import Program
from ntkspec.boundary import arguments, memory
from ntkspec.boundary.feedback import TrainingWarning, progress_bar, warn
from ntkspec.objective.objective import Objective
from ntkspec.tangents.jax.network import JaxNetwork, traceable
from ntkspec.training import engines, outcomes
from ntkspec.training.driver import Method, drive, loss_at
from ntkspec.training.engine import Engine
from ntkspec.training.evaluation import Data, Evaluation
from ntkspec.training.loop import CHUNK, Loop, Problem, State
from ntkspec.training.plan import OptaxPlan, Sampler
from ntkspec.training.run import Outcome, Run
from ntkspec.training.steering import Steering

SECONDS_PER_CHUNK = 0.25
# On a CPU each chunk maps its temporaries anew, which takes as long as a few steps of a large
# network. So a chunk gets this many steps, as far as Ctrl-C can be left waiting.
FEWEST_STEPS = 64
LONGEST_SECONDS = 3.0
# Rounding shows in a run's curves from about this share of the target.
ROUNDING_SHOWS_ABOVE = 0.003


@dataclass(frozen=True, eq=False)
class Training:
    """An objective with its plan. `probes`, `engine_name` and `devices` are those of `train`."""

    objective: Objective
    plan: OptaxPlan
    probes: Any = None
    engine_name: str = "auto"
    devices: Sequence[jax.Device] | None = None
    steering: Steering = field(default_factory=Steering)

    def __post_init__(self) -> None:
        self.objective.require_squarable()
        if self.objective.recipe.center:
            self.objective.require_steady("center=True")
        if self.plan.precision == FAST and self.network.dtype != np.float32:
            raise ValueError("precision='fast' applies to float32: pass dtype='float32' with it")

    @property
    def network(self) -> JaxNetwork:
        """The one whose variables are trained."""
        return traceable(self.objective.network)

    @property
    def kind(self) -> Hashable:
        """Equal for runs that can share a loop. Two seeds cannot if they draw other constants."""
        program = Program.of(self.network.trace)
        block = self.network.block_size(self.network.points)
        probes = None if self._probes is None else self._probes.shape
        settings = self.plan.identity, self.objective.recipe, self.loop.keeps_change
        return program, block, probes, settings

    @functools.cached_property
    def loop(self) -> Loop:
        """The loop, with the engine that was asked for if that applies."""
        name, minibatches = self.engine_name, self.plan.has_minibatches(self.objective)
        with placement.working_on(self.devices) as mesh:
            shares = 1 if mesh is None else mesh.size
            chosen = [engines.choose(name, n, minibatches, shares) for n in self.objective.networks]
        sizes = map(self.plan.points_in_a_step, filter(self.plan.samples, self.objective.terms))
        evaluation = Evaluation(self.objective, chosen, max(sizes, default=None))
        return Loop(evaluation, self.plan, self.steering)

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
        if callable(self.objective.recipe.loss):
            raise ValueError("probes project a residual, and so need a named loss")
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
        """Its arrays on the host, for its own loop or for that of another of its `kind`."""
        return loop.problem(self.objective, self._probes)

    def require_room(self, problem: Problem, runs: float) -> None:
        """Refuses to put that many runs, or that share of one, on an accelerator without room."""
        what = f"{self.network.model.name} on {len(self.objective.point_weights):,} points"
        if hardware.free_memory() is None:  # The size takes a trace, which the host is spared.
            return
        size, room = self.loop.size(problem), hardware.room()
        fix = "use a smaller network, fewer points or dtype='float32'"
        memory.require(min(runs, 1) * size, f"training {what}", fix, room)
        memory.require(runs * size, f"{runs:,} runs of {what}", "lower runs_at_once", room)

    def run(
        self, held_out: Objective | None = None, progress: bool | None = None
    ) -> tuple[Run, Outcome]:
        """Trains from the network's start."""
        with placement.working_on(self.devices) as mesh:
            problem = self.problem(self.loop)
            self.require_room(problem, runs=1 if mesh is None else 1 / mesh.size)
            with self.loop.working():
                placed = problem._replace(data=self._place(problem.data, mesh))
            with progress_bar(self.plan.steps, "training", " steps", progress) as bar:
                run, outcome = drive(OptaxSteps(self.loop, placed, mesh), held_out, bar)
        self.warn_of_failure(run)
        return run, outcome

    def _place(self, data: Data, mesh: Mesh | None) -> Data:
        """The devices share the points, or the units if an engine's work lies in those."""
        if mesh is None or self.loop.has_minibatches:  # Those are split as they are drawn.
            return placement.put(data, mesh)
        if not self.engine.splits_units:
            terms = placement.put_blocks(data.terms, mesh, axis=1)
            return placement.put(data._replace(terms=[]), mesh)._replace(terms=terms)
        if (width := self.network.variables.width or 0) % mesh.size:
            raise ValueError(f"width={width} must be a multiple of the {mesh.size} devices")
        start, fixed = placement.put_blocks((data.start, data.fixed), mesh, axis=-1)
        others = placement.put(data._replace(start=[], fixed=[]), mesh)
        return others._replace(start=start, fixed=fixed)

    def warn_of_failure(self, run: Run) -> None:
        """Warns if its run diverged, collapsed or stalled."""
        if run.diverged:
            warn(outcomes.divergence(run), TrainingWarning)
        elif collapse := outcomes.collapse(run, self.objective, self.plan):
            warn(collapse, TrainingWarning)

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


class Pace:
    """Sizes the chunks so that each takes about `SECONDS_PER_CHUNK`, or longer for slow steps."""

    def __init__(self) -> None:
        self._size, self._started = 1, 0.0

    def start(self) -> int:
        """Starts the clock, and gives the steps for this chunk."""
        self._started = time.perf_counter()
        return self._size

    def stop(self, taken: int) -> None:
        """Stops it after `taken` steps."""
        if jax.process_count() > 1:  # Every process must make the same calls, whatever its clock.
            self._size = min(4 * self._size, CHUNK)
        else:
            rate = taken / (time.perf_counter() - self._started)
            wanted = np.clip(FEWEST_STEPS, rate * SECONDS_PER_CHUNK, rate * LONGEST_SECONDS)
            self._size = int(np.clip(wanted, 1, min(16 * self._size, CHUNK)))


class _Position(NamedTuple):
    """Where a run is. It is replaced whole, so that Ctrl-C cannot part its fields.

    Attributes:
        chunks: How many of the history's entries lead up to it.
    """

    state: State
    step: int = 0
    has_ended: bool = False
    chunks: int = 0


class OptaxSteps(Method):
    """The run of a `Problem` that is on its devices. Python runs only between chunks of steps."""

    def __init__(self, loop: Loop, problem: Problem, mesh: Mesh | None) -> None:
        self.objective, self.plan = loop.evaluation.objective, loop.plan
        self._loop, self._mesh, self._pace = loop, mesh, Pace()
        with loop.working():
            self._problem, state = loop.begin(problem)
        self._now, self._history = _Position(state), list[np.ndarray]()
        self._threshold = self.plan.threshold(self.objective)
        self._stops_at_checks = loop.has_minibatches and np.isfinite(self._threshold)
        self._samplers = [
            Sampler(self.objective, i, self.plan.points_in_a_step(term), engine.shares)
            if self.plan.samples(term)
            else None
            for i, (term, engine) in enumerate(
                zip(self.objective.terms, loop.evaluation.engines, strict=True)
            )
        ]

    @property
    def step(self) -> int:
        return self._now.step

    @property
    def has_ended(self) -> bool:
        return self._now.has_ended

    def parameters(self) -> Leaves:
        return placement.gather(self._on_devices())

    def state(self) -> Leaves:
        return placement.gather(self._now.state.written)

    def _on_devices(self) -> Leaves:
        with self._loop.working():
            return self._loop.parameters(self._problem, self._now.state)

    def advance(self, most: int) -> None:
        step, steering = self.step, self._loop.steering
        if self._stops_at_checks:
            if step % self.plan.check_every == 0:
                self._apply_stopping_rule()
            most = min(most, self.plan.check_every - step % self.plan.check_every)
        if steering.every:
            if step % steering.every == 0 and step < self.plan.steps:
                with self._loop.working():
                    data = steering.refreshed(self._problem.data, self.parameters(), step)
                self._problem = self._problem._replace(data=data)
            most = min(most, steering.every - step % steering.every)
        count = min(self._pace.start(), most, self.plan.steps + 1 - step, self._loop.chunk)
        self._take_turns(count)
        self._pace.stop(count)
        if self._stops_at_checks and self.has_ended:
            self._apply_stopping_rule()

    def stop(self) -> None:
        if self._mesh is not None and jax.process_count() > 1:
            raise RuntimeError("the other processes may not come to take the last loss")
        if not self.has_ended:
            self._problem = self._problem._replace(cap=np.asarray(self.step, np.int32))
            self._take_turns(1)

    def _take_turns(self, count: int) -> None:
        now, loop = self._now, self._loop
        batches = [each and each.take(count, padded_to=loop.chunk) for each in self._samplers]
        with loop.working():
            if self._mesh is not None:
                batches = placement.put_blocks(batches, self._mesh, axis=2)
            state, records, _ = loop.advance(self._problem, now.state, np.uint32(count), batches)
        step, has_ended, records = placement.gather((state.step, state.has_ended, records))
        turns = step - now.step + 1 if has_ended else count
        self._history[now.chunks :] = [records[:turns].copy()]
        self._now = _Position(state, int(step), bool(has_ended), now.chunks + 1)

    def _whole_loss(self, trained: Leaves) -> float:
        """In training mode, all the points would be one batch, so this one is for inference."""
        if any(network.is_training for network in self.objective.networks):
            return self._loss_in_inference(placement.gather(trained), self.state())
        with self._loop.working():
            return float(placement.gather(self._loop.evaluation.loss(self._problem.data, trained)))

    @functools.cached_property
    def _loss_in_inference(self) -> Callable[[Leaves, Leaves], float]:
        networks = [network.for_inference() for network in self.objective.networks]
        return loss_at(self.objective.with_networks(networks))

    def _apply_stopping_rule(self) -> None:
        """Ends a run on minibatches here, if the loss on all the points is low enough."""
        if self._whole_loss(self._on_devices()) <= self._threshold:
            self._problem = self._problem._replace(threshold=np.asarray(np.inf, self._loop.dtype))

    def outcome(self) -> Outcome:
        records, whole_losses = np.concatenate(self._history[: self._now.chunks]), None
        if self._loop.has_minibatches:
            # One batch proves little, so all the points decide whether a rise was real.
            first, last = records[0, 0], records[-len(records) // 10 :, 0].mean()
            ends = self._problem.data.start, self._on_devices()
            has_risen = not last <= outcomes.SPIKE * first
            whole_losses = np.array(list(map(self._whole_loss, ends)) if has_risen else [first])
        return outcomes.outcome_of(
            self._loop, self._problem, self._now.state, records, whole_losses
        )
