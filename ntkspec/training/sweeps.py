"""`sweep`: many runs to convergence, over degrees and seeds."""

import dataclasses
import itertools
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from ntkspec import arguments, storage
from ntkspec.feedback import progress_bar
from ntkspec.precision import training_dtype, working_in
from ntkspec.training import devices as placement
from ntkspec.training import engines, loop, tangent
from ntkspec.training.model import build, embed, name_of
from ntkspec.training.objective import MAX_STEPS, Objective, require_optimizer
from ntkspec.training.sweep_result import Sweep

STATUSES = ("converged", "step_cap", "diverged")
ACCELERATOR_BATCH = 8


def sweep(
    network: Any,
    data: Callable[[int, int], tuple[Any, ...]],
    degrees: Any,
    seeds: Any = (0,),
    *,
    width: int | None = None,
    optimizer: optax.GradientTransformation,
    steps: int,
    dtype: Any = None,
    tolerance: float | None = None,
    target_loss: float | None = None,
    loss: str = "squared",
    reduction: str = "mean",
    center: bool = True,
    batch: int | None = None,
    checkpoint: str | os.PathLike | None = None,
    devices: Sequence[Any] | None = None,
    progress: bool | None = None,
) -> Sweep:
    """Counts the steps that a network needs to converge, for each degree and seed.

    Arguments that are not listed here are those of `train`. Without a `tolerance` or a
    `target_loss`, the tolerance is 0.05.

    Args:
        data: `data(degree, seed)` returns `(x, y)` or `(x, y, weights)`, always of one shape.
            Give a point no weight to leave it out.
        degrees: The degrees.
        seeds: The seeds, for `data` and for the initial parameters.
        steps: The cap. A run that reaches it is reported as not converged.
        batch: The runs that a device takes at once: by default 1 on a CPU, and 8 elsewhere.
        checkpoint: A JSON file that gets each finished run. The same call goes on from it, and one
            with other settings is refused.
        devices: Devices to deal the runs out to, such as `jax.devices()`.

    Example:
        >>> import optax
        >>> circle = ns.Sphere(1)
        >>> x, _ = circle.grid(256)
        >>> result = ns.sweep(
        ...     ns.TwoLayerReLU(), lambda k, seed: (x, 1e-4 * circle.harmonic(k, x)), [5, 7, 9],
        ...     width=4000, optimizer=optax.sgd(10.0), steps=1000)
        >>> round(result.exponent().value, 1)
        2.0
    """
    if tolerance is None and target_loss is None:
        tolerance = 0.05
    objective = Objective(loss, reduction, tolerance, target_loss)
    require_optimizer(optimizer)
    degrees, seeds = arguments.integers("degrees", degrees), arguments.integers("seeds", seeds)
    if len(set(degrees)) < len(degrees) or len(set(seeds)) < len(seeds):
        raise ValueError("degrees and seeds must each be distinct")
    steps, center = (
        arguments.integer("steps", steps, 0, MAX_STEPS),
        arguments.flag("center", center),
    )
    if batch is None:
        batch = 1 if jax.default_backend() == "cpu" else ACCELERATOR_BATCH
    mesh = placement.mesh_of(jax.local_devices()[:1] if devices is None else devices)
    pieces = list(itertools.product(degrees.tolist(), seeds.tolist()))
    lanes = mesh.size * min(arguments.integer("batch", batch, 1), -(-len(pieces) // mesh.size))
    dtype = training_dtype(dtype)

    def load(degree: int, seed: int) -> tuple[np.ndarray, Any, Any]:
        x, y, weights, *_ = *data(degree, seed), None
        return embed(network, x), y, weights

    with working_in(dtype):
        rows = load(*pieces[0])[0]
        model, start = build(network, rows, width, pieces[0][1], dtype)
        recipe = loop.Recipe(
            engines.choose("auto", model, rows), optimizer, objective.loss, center, mesh
        )

        def problem(degree: int, seed: int) -> loop.Problem:
            x, y, weights = load(degree, seed)
            if x.shape != rows.shape:
                raise ValueError(
                    f"data({degree}, {seed}) has inputs of shape {x.shape}, after {rows.shape}: "
                    "keep one shape, and give unwanted points no weight"
                )
            params = build(network, x, width, seed, dtype)[1]
            return objective.problem(recipe.engine, params, x, y, weights, None, dtype)

        ledger = _Ledger(checkpoint, len(pieces))
        if checkpoint is not None:
            ledger.resume(
                {
                    "network": name_of(network),
                    "width": model.width,
                    "degrees": degrees,
                    "seeds": seeds,
                    "steps": steps,
                    "dtype": dtype.name,
                    "center": center,
                    **dataclasses.asdict(objective),
                    "optimizer_fingerprint": _fingerprint([_trial(optimizer, steps)]),
                    "network_fingerprint": _fingerprint([tangent.outputs(model, start, rows[:8])]),
                    "data_fingerprint": _fingerprint(a for piece in pieces for a in load(*piece)),
                }
            )
        todo = np.flatnonzero(ledger.results[:, 1] < 0)
        with progress_bar(len(pieces), "sweep", " runs", progress) as bar:
            bar.update(len(pieces) - len(todo))
            for first in range(0, len(todo), lanes):
                own = todo[first : first + lanes]
                problems = [problem(*pieces[i]) for i in own]
                stacked = _stack(problems + problems[-1:] * (lanes - len(own)), mesh)
                with progress_bar(
                    steps, f"degree {pieces[own[0]][0]}", " steps", progress
                ) as inner:
                    _, outcomes = loop.descend(recipe, stacked, steps, inner)
                ledger.record(own, outcomes)
                bar.update(len(own))
    taken, codes = ledger.results.T.reshape(2, len(degrees), len(seeds))
    return Sweep(
        name_of(network),
        degrees,
        seeds,
        np.where(codes == 0, taken, np.nan),
        np.array(STATUSES)[codes],
    )


def _stack(problems: list[loop.Problem], mesh: Any) -> loop.Problem:
    def stack(*leaves: Any) -> jax.Array:
        if not leaves[
            0
        ].size:  # An empty array carries a count in its shape: the largest serves all.
            leaves = (max(leaves, key=np.shape),) * len(leaves)
        return placement.place(np.stack(leaves), mesh, 0)

    return jax.tree.map(stack, *problems)


def _trial(optimizer: optax.GradientTransformation, steps: int) -> np.ndarray:
    """Where an optimiser goes under set gradients. It has no other identity to compare."""
    optimizer = optax.with_extra_args_support(optimizer)

    def step(t: jax.Array, carry: Any) -> Any:
        params, state = carry
        grads = jnp.array([1.0, -30.0, 0.01]) / (1 + t % 3)
        updates, state = optimizer.update(
            grads, state, params, value=params @ grads, grad=grads, value_fn=lambda p: p @ grads
        )
        return optax.apply_updates(params, updates), state

    try:
        start = jnp.array([0.5, -1.0, 2.0])
        return np.asarray(
            jax.lax.fori_loop(0, steps, step, (start, optimizer.init(start)))[0] - start
        )
    except (TypeError, ValueError, KeyError) as error:
        raise ValueError(
            "a checkpoint cannot identify an optimiser that is tied to the parameters' structure"
        ) from error


def _fingerprint(arrays: Any) -> str:
    """Five digits that change with the arrays, but not with their last bits."""
    rng, total = np.random.default_rng(0), 0.0
    for array in arrays:
        if array is not None:
            flat = np.nan_to_num(np.ravel(np.asarray(array, float)))
            size = float(np.linalg.norm(flat)) or 1.0
            total += rng.standard_normal(flat.size) @ flat / size + rng.normal() * np.log(size)
    return f"{total:.4f}"


class _Ledger:
    """The steps and status of each run, −1 until it ends, and the file that keeps them."""

    def __init__(self, path: str | os.PathLike | None, size: int) -> None:
        self.path, self.results = path, np.full((size, 2), -1, np.int32)
        self.settings: dict[str, Any] = {}

    def resume(self, settings: dict[str, Any]) -> None:
        self.settings = settings
        if self.path is not None and Path(self.path).expanduser().exists():
            saved = storage.read_json(self.path, "checkpoint")
            try:
                storage.require_same_settings(self.path, saved["settings"], settings)
                for index, taken, status in saved["runs"]:
                    self.results[index] = taken, STATUSES.index(status)
            except (LookupError, TypeError, ValueError, AttributeError) as error:
                raise storage.damaged(self.path, error) from None
        self.results = np.array(placement.from_first_process(self.results))

    def record(self, indices: np.ndarray, outcomes: list[loop.Outcome]) -> None:
        for index, outcome in zip(indices, outcomes, strict=False):
            self.results[index] = len(outcome.records) - 1, STATUSES.index(outcome.status)
        if self.path is not None and jax.process_index() == 0:
            runs = [(i, t, STATUSES[code]) for i, (t, code) in enumerate(self.results) if code >= 0]
            storage.write_json(self.path, "checkpoint", {"settings": self.settings, "runs": runs})
