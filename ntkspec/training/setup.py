"""A network, a plan and an engine, made ready once for any number of runs."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

import jax
import numpy as np

from ntkspec.backend import hardware, placement
from ntkspec.backend.arrays import Leaves
from ntkspec.backend.precision import FAST, working_in
from ntkspec.boundary.feedback import TrainingWarning, progress_bar, warn
from ntkspec.networks.network import Network
from ntkspec.training import engines, loop, minibatch
from ntkspec.training.data import Data, WholeLoss
from ntkspec.training.engine import Engine
from ntkspec.training.full_batch import FullBatch, FullBatchProgress, Problem
from ntkspec.training.minibatch import MinibatchProgress, Pool
from ntkspec.training.plan import Plan
from ntkspec.training.run import Run, Trajectory

Arrays = TypeVar("Arrays", Problem, Pool)

# Rounding shows in a run's curves from about this share of the target.
ROUNDING_SHOWS_ABOVE = 0.003


@dataclass(frozen=True, eq=False)
class Setup:
    """`devices` are those that the runs are for. `run` splits the network's width over them."""

    network: Network
    plan: Plan
    engine_name: str = "auto"
    devices: Sequence[jax.Device] | None = None

    def __post_init__(self) -> None:
        if self.devices is not None:
            placement.mesh_of(self.devices)
        if self.plan.precision == FAST and self.network.dtype != np.float32:
            raise ValueError("precision='fast' applies to float32: pass dtype='float32' with it")

    @property
    def _has_minibatches(self) -> bool:
        return self.plan.has_minibatches(self.network.variables.points)

    @functools.cached_property
    def engine(self) -> Engine:
        """The engine that was asked for, if it applies."""
        with hardware.on_one_of(self.devices):
            return engines.choose(self.engine_name, self.network, self._has_minibatches)

    @functools.cached_property
    def full_batch(self) -> FullBatch:
        """The loop over all the points."""
        return FullBatch(self.engine, self.plan)

    def require_room(self, measure: Callable[[], float], runs: int = 1) -> None:
        """Refuses to put that many runs on an accelerator without the room.

        `measure` gives one run's bytes. That takes a trace, which a run on the host is spared.
        """
        what = f"{self.network.model.name} on {self.network.variables.points:,} points"
        with hardware.on_one_of(self.devices):
            if hardware.free_memory() is None:
                return
            run_size, fix = measure(), "use a smaller network, fewer points or dtype='float32'"
            hardware.require_memory(run_size, f"training {what}", fix)
            hardware.require_memory(runs * run_size, f"{runs:,} runs of {what}", "lower batch")

    def run(
        self, data: Data, test: Data | None = None, progress: bool | None = None
    ) -> tuple[Run, loop.Outcome]:
        """Trains from the network's start, and warns if that diverges."""
        network, plan = self.network, self.plan
        test_steps, test_losses = [], []
        placing = contextlib.nullcontext() if self.devices is None else placement.own_placement()
        with placing, working_in(network.dtype, plan.precision):
            under_way, checks = self._start(data)
            held_out = None if test is None else WholeLoss(network, plan, test)

            def record_test() -> None:
                assert held_out is not None
                test_steps.append(under_way.step)
                test_losses.append(held_out(under_way.parameters()))

            if held_out is not None:
                checks.append(record_test)
            with progress_bar(plan.steps, "training", " steps", progress) as bar:
                loop.drive(under_way, plan.steps, bar, checks, plan.check_every)
            outcome, end = under_way.outcome(), under_way.parameters()
        return self.result(outcome, end, test_steps, test_losses), outcome

    def result(
        self,
        outcome: loop.Outcome,
        end: Leaves,
        test_steps: Sequence[int] = (),
        test_losses: Sequence[float] = (),
    ) -> Run:
        """The `Run` that ended at these parameters, with a warning if it diverged."""
        if outcome.status == loop.DIVERGED:
            warn(_divergence(outcome.losses), TrainingWarning)
        return Run(
            network=self.network.model.given,
            width=self.network.variables.width,
            losses=outcome.losses,
            projections=outcome.projections,
            status=outcome.status,
            engine=self.engine.name,
            centered=self.plan.center,
            trajectory=Trajectory.of(self.network, end),
            test_steps=np.array(test_steps, int),
            test_losses=np.array(test_losses, float),
        )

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

    def _start(self, data: Data) -> tuple[loop.Progress, list[Callable[[], None]]]:
        """The run at step 0, and what to call at each of the plan's checks."""
        engine, parts = self.engine, 1 if self.devices is None else len(self.devices)
        if not self._has_minibatches:
            problem = Problem.of(engine, self.network, data)
            self.require_room(lambda: self.full_batch.size(problem) / parts)
            return FullBatchProgress(self.full_batch, self._place(problem)), []
        if data.probes.size:
            raise ValueError("probes need all the points at every step: drop batch_size")
        self.require_room(lambda: minibatch.size_of(self.network, self.plan, data) / parts)
        under_way = MinibatchProgress(self.network, self.plan, data, self._place)
        return under_way, [under_way.apply_stopping_rule] if np.isfinite(data.threshold) else []

    def _place(self, arrays: Arrays) -> Arrays:
        if self.devices is None:
            return jax.device_put(arrays)
        mesh, width = placement.mesh_of(self.devices), self.network.variables.width
        if (width or 0) % mesh.size:
            raise ValueError(f"width={width} must be a multiple of the {mesh.size} devices")
        copied = jax.tree.map(
            lambda a: placement.place(a, mesh), arrays._replace(start=[], fixed=[])
        )
        start, fixed = placement.split_units((arrays.start, arrays.fixed), mesh)
        return copied._replace(start=start, fixed=fixed)


def _divergence(losses: np.ndarray) -> str:
    if not np.isfinite(losses[0]):
        return (
            f"training diverged before its first step, where the loss is {losses[0]}: the "
            "network's outputs are not finite, as happens with a token beyond its embedding"
        )
    return (
        f"training diverged: the loss went from {losses[0]:.3g} to {losses[-1]:.3g} in "
        f"{len(losses) - 1} steps. Lower the learning rate: see max_learning_rate."
    )
