"""Other optimisers of physics-informed networks, on the hard problems' own network and residuals.

Each takes `points` inside the domain, and a quarter as many for each other condition, whose mean
square is multiplied by `weight`. It runs until `watch` stops it.
"""

import itertools
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import equinox
import jax
import jax.numpy as jnp
import numpy as np
import optax
import ssbroyden_optimistix
import torch
from jax.flatten_util import ravel_pytree
from pytorch_optimizer import SOAP
from scimba_jax.nonlinear_approximation.approximation_spaces.approximation_spaces import (
    ApproximationSpace,
)
from scimba_jax.nonlinear_approximation.model_class.funcparam_vectorial import ParamVecFunction
from scimba_jax.nonlinear_approximation.networks.scimba_module import ScimbaModule
from scimba_jax.nonlinear_approximation.numerical_solvers.projectors import Projector
from scimba_jax.physical_models.abstract_physical_model import AbstractPhysicalModel
from scimba_jax.physical_models.abstract_residuals import DataResidual
from scimba_jax.utils.scimba_pytree import trainable

from benchmarks.curves import Watch
from benchmarks.hard_equations import Field, Problem

INSIDE_PER_EDGE_POINT = 4
STEPS_AT_ONCE = 10
ADAM_POINTS = 256
ADAM_SHARE = {"L-BFGS": 0.3, "SS-Broyden": 0.1}  # of the time
MEMORY = 100  # of L-BFGS

Sample = dict[str, tuple[np.ndarray, np.ndarray]]


@dataclass(frozen=True)
class Task:
    """A problem, as a peer is given it."""

    problem: Problem
    params: Any
    rng: np.random.Generator
    seconds: float
    weight: float

    def sample(self, points: int) -> Sample:
        """Fresh points for each condition, and their targets as a row for each."""
        drawn = {}
        for name, (_, draw, y) in self.problem.conditions.items():
            x = draw(self.rng, points if name == "equation" else points // INSIDE_PER_EDGE_POINT)
            targets = y(x) if callable(y) else np.full(len(x), float(y))
            drawn[name] = x, targets.reshape(len(x), -1)
        return drawn

    def weight_of(self, name: str) -> float:
        return 1.0 if name == "equation" else self.weight

    def loss(self, params: Any, sample: Sample) -> jax.Array:
        total = jnp.zeros(())
        for name, term in self.problem.terms().items():
            x, y = sample[name]
            residuals = term.function(params, x).reshape(len(x), -1) - y
            total += self.weight_of(name) * jnp.sum(residuals**2) / len(x)
        return total


def _cosine_decay(rate: float, seconds: float) -> Callable[[], float]:
    """By the clock, so that it ends with the budget. It is 0 from then on."""
    started = time.perf_counter()

    def rate_now() -> float:
        done = min((time.perf_counter() - started) / seconds, 1)
        return rate * (1 + np.cos(np.pi * done)) / 2

    return rate_now


def _adam(task: Task, watch: Watch, rate: float, share: float) -> Any:
    """The parameters after that share of the time, on fresh points."""
    rate_now, adam = _cosine_decay(rate, share * task.seconds), optax.scale_by_adam()

    @jax.jit
    def step(params: Any, state: Any, sample: Sample, rate: float) -> tuple[Any, Any]:
        direction, state = adam.update(jax.grad(task.loss)(params, sample), state)
        return optax.tree.add_scale(params, -rate, direction), state

    params, state = task.params, adam.init(task.params)
    for done in itertools.takewhile(lambda _: rate_now() > 0, itertools.count()):
        params, state = jax.block_until_ready(
            step(params, state, task.sample(ADAM_POINTS), rate_now())
        )
        watch(done, params)
    return params


def _repeat(
    step: Callable[[int, Any], Any], start: tuple[Any, Any], unravel: Callable, watch: Watch
) -> None:
    """Takes steps on (flat parameters, state), a few in each compiled call."""
    advance = jax.jit(lambda carried: jax.lax.fori_loop(0, STEPS_AT_ONCE, step, carried))
    carried = jax.tree.map(np.asarray, start)
    for done in itertools.count():
        carried = jax.block_until_ready(advance(carried))
        watch(done, unravel(carried[0]))


def adam_then_lbfgs(task: Task, watch: Watch, points: int, rate: float) -> None:
    """L-BFGS is optax's, on fixed points."""
    flat, unravel = ravel_pytree(_adam(task, watch, rate, ADAM_SHARE["L-BFGS"]))
    sample, lbfgs = task.sample(points), optax.lbfgs(memory_size=MEMORY)

    def loss(flat: jax.Array) -> jax.Array:
        return task.loss(unravel(flat), sample)

    def step(_: int, carried: tuple[Any, Any]) -> tuple[Any, Any]:
        flat, state = carried
        value, gradient = optax.value_and_grad_from_state(loss)(flat, state=state)
        update, state = lbfgs.update(
            gradient, state, flat, value=value, grad=gradient, value_fn=loss
        )
        return flat + update, state

    _repeat(step, (flat, lbfgs.init(flat)), unravel, watch)


def ss_broyden(task: Task, watch: Watch, points: int, rate: float) -> None:
    """On fixed points, after a short run of Adam."""
    flat, unravel = ravel_pytree(_adam(task, watch, rate, ADAM_SHARE["SS-Broyden"]))
    sample, solver = task.sample(points), ssbroyden_optimistix.SSBroyden(rtol=0.0, atol=0.0)
    common = {
        "fn": lambda flat, _: (task.loss(unravel(flat), sample), None),
        "args": None,
        "options": {},
        "tags": frozenset(),
    }
    state = solver.init(y=flat, f_struct=jax.eval_shape(jnp.sum, flat), aux_struct=None, **common)
    arrays, static = equinox.partition(state, equinox.is_array)

    def step(_: int, carried: tuple[Any, Any]) -> tuple[Any, Any]:
        flat, arrays = carried
        flat, state, _ = solver.step(y=flat, state=equinox.combine(arrays, static), **common)
        return flat, equinox.filter(state, equinox.is_array)

    _repeat(step, (flat, arrays), unravel, watch)


def soap(task: Task, watch: Watch, points: int, rate: float) -> None:
    """On fresh points. Its gradients come from JAX, whose are faster than PyTorch's."""
    torch.set_num_threads(1)  # Its matrices are too small to share out.
    rate_now, gradient = _cosine_decay(rate, task.seconds), jax.jit(jax.grad(task.loss))
    params = jax.tree.map(np.array, task.params)
    tensors = [torch.from_numpy(leaf) for leaf in jax.tree.leaves(params)]  # They share memory.
    optimizer = SOAP(tensors, weight_decay=0.0, precondition_1d=True)
    for done in itertools.count():
        leaves = jax.tree.leaves(gradient(params, task.sample(points)))
        for tensor, leaf in zip(tensors, leaves, strict=True):
            tensor.grad = torch.from_numpy(np.array(leaf))
        optimizer.param_groups[0]["lr"] = rate_now()
        optimizer.step()
        watch(done, params)


def _projector(task: Task, method: str, **options: Any) -> Projector:
    """The task in scimba's classes. Its residuals of data take any points that a step is given."""
    problem, sizes = task.problem, {}

    class Network(ScimbaModule):
        layers = trainable(True)

        def __init__(self) -> None:
            self.layers = jax.tree.map(jnp.array, task.params)

        def __call__(self, point: jax.Array) -> jax.Array:
            return problem.network(self.layers, point)

    class Condition(DataResidual):
        def __init__(self, function: Callable[[Field, jax.Array], jax.Array], data: Any) -> None:
            size = jax.eval_shape(lambda point: function(Network(), point), data[0][0]).size
            super().__init__(size, model_type="x", data=data)
            self.function = function

        def construct_residual(self, u: ParamVecFunction) -> ParamVecFunction:
            def at(space: ApproximationSpace, point: jax.Array) -> jax.Array:
                return self.function(space.models[0], point).reshape(self.size)

            return ParamVecFunction(self.size, u.dims, at, u.f_type)

    model = AbstractPhysicalModel(time_domain=(0.0, 1.0))
    for name, data in task.sample(INSIDE_PER_EDGE_POINT).items():
        model.add_data_residual(name, Condition(problem.conditions[name][0], data))
        sizes[name] = model.data_residuals[name].size
    networks = [(Network(), "vec", problem.outputs)]
    space = ApproximationSpace({"x": len(problem.low)}, networks, model_type="x")
    weights = {name: [task.weight_of(name)] * size for name, size in sizes.items()}
    return Projector(model, space, None, optimizer=method, weights=weights, **options)


def _natural_gradient(task: Task, watch: Watch, points: int, method: str, **options: Any) -> None:
    """One of scimba's, on fresh points."""
    projector = _projector(task, method, **options)
    sizes = {name: each.size for name, each in projector.model.data_residuals.items()}
    step = jax.jit(lambda optimizer, space, sample: optimizer.update(space, sample))
    optimizer, space = jax.tree.map(np.asarray, (projector.optimizer, projector.space))
    for done in itertools.count():
        drawn = task.sample(points).items()
        sample = {name: (x, np.broadcast_to(y, (len(x), sizes[name]))) for name, (x, y) in drawn}
        _, space, optimizer = jax.block_until_ready(step(optimizer, space, sample))
        watch(done, space.models[0].layers)


def eng(task: Task, watch: Watch, points: int) -> None:
    """The energy natural gradient, whose damping does better when it adapts."""
    options = {"adaptive_matrix_regularization": True, "adaptive_matrix_regularization_min": 1e-16}
    _natural_gradient(task, watch, points, "ENG", linesearch="armijo", **options)


def dsgnar(task: Task, watch: Watch, points: int, rows: int) -> None:
    """Its default sketches, hashes and probes are for a GPU, and make a step far slower here."""
    parameters = sum(leaf.size for leaf in jax.tree.leaves(task.params))
    sketches = {"residual_sketch": rows, "parameter_sketch": parameters}
    _natural_gradient(task, watch, points, "DSGNAR", n_hashes=1, n_probes=8, **sketches)


def anagram(task: Task, watch: Watch, points: int, threshold: float) -> None:
    """It drops the singular values below the threshold."""
    _natural_gradient(task, watch, points, "ANaGRAM", svd_threshold=threshold)
