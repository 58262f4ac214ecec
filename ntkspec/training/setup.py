"""A network, a plan and an engine, made ready once for any number of runs."""

import contextlib
import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar

import jax
import numpy as np

from ntkspec.feedback import TrainingWarning, progress_bar, warn
from ntkspec.networks.network import Network
from ntkspec.precision import working_in
from ntkspec.training import devices as placement
from ntkspec.training import engines, loop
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
    """`devices` are those to split the network's width over."""

    network: Network
    plan: Plan
    engine_name: str = "auto"
    devices: Sequence[jax.Device] | None = None

    @property
    def _has_minibatches(self) -> bool:
        return self.plan.has_minibatches(self.network.variables.points)

    @functools.cached_property
    def engine(self) -> Engine:
        """The engine that was asked for, if it applies."""
        return engines.choose(self.engine_name, self.network, self._has_minibatches)

    @functools.cached_property
    def _full_batch(self) -> FullBatch:
        return FullBatch(self.engine, self.plan)

    def run(
        self, data: Data, test: Data | None = None, progress: bool | None = None
    ) -> tuple[Run, loop.Outcome]:
        """Trains from the network's start, and warns if that diverges."""
        network, plan, engine = self.network, self.plan, self.engine
        test_steps, test_losses = [], []
        placing = contextlib.nullcontext() if self.devices is None else placement.own_placement()
        with placing, working_in(network.dtype):
            held_out = None if test is None else WholeLoss(network, plan, test)
            under_way: loop.Progress
            checks = []
            if self._has_minibatches:
                if data.probes.size:
                    raise ValueError("probes need all the points at every step: drop batch_size")
                under_way = MinibatchProgress(network, plan, data, self._place)
                if np.isfinite(data.threshold):
                    checks.append(under_way.apply_stopping_rule)
            else:
                under_way = FullBatchProgress(
                    self._full_batch, self._place(Problem.of(engine, data))
                )

            def record_test() -> None:
                assert held_out is not None
                test_steps.append(under_way.step)
                test_losses.append(held_out(under_way.parameters()))

            if held_out is not None:
                checks.append(record_test)
            with progress_bar(plan.steps, "training", " steps", progress) as bar:
                loop.drive(under_way, plan.steps, bar, checks, plan.check_every)
            (outcome,), end = under_way.outcomes(), under_way.parameters()
        if outcome.status == loop.DIVERGED:
            warn(_divergence(outcome.losses), TrainingWarning)
        run = Run(
            network=network.model.given,
            width=network.variables.width,
            losses=outcome.losses,
            projections=outcome.projections,
            status=outcome.status,
            engine=engine.name,
            centered=plan.center,
            trajectory=Trajectory.of(network, end),
            test_steps=np.array(test_steps, int),
            test_losses=np.array(test_losses, float),
        )
        return run, outcome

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


def warn_of_rounding(network: Network, output_size: float, target_size: float) -> bool:
    """Warns if the rounding of outputs of one size shows in a target of the other, and says so."""
    share = network.rounding * output_size / target_size if target_size else 0.0
    if share > ROUNDING_SHOWS_ABOVE:
        warn(
            f"rounding shows in this run: the network's outputs are rounded by about "
            f"{network.rounding * output_size:.0e}, which is {share:.1%} of a target of size "
            f"{target_size:.0e}. Use a larger target, or float64 throughout.",
            TrainingWarning,
        )
    return share > ROUNDING_SHOWS_ABOVE
