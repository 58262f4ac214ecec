"""A classifier's accuracy over training, as measured and as forecast."""

import warnings
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np
import optax

import ntkspec as ns
from ntkspec.backend.arrays import Array, PyTree
from ntkspec.boundary.feedback import progress_bar
from ntkspec.paper.context import Numbers

Apply = Callable[[PyTree, PyTree], jax.Array]


class Labelled(NamedTuple):
    """Inputs, and their classes as whole numbers."""

    x: PyTree
    labels: np.ndarray


def accuracy(outputs: Array, labels: np.ndarray) -> np.ndarray:
    """The share of points whose largest output is their label's. Leading axes are kept."""
    return (np.argmax(outputs, axis=-1) == labels).mean(axis=-1)


def forecast(
    network: tuple[PyTree, Apply], seen: Labelled, held_out: Labelled, steps: int, share: float
) -> ns.Forecast:
    """Under momentum 0.9, at that share of the largest stable rate."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ns.TrainingWarning)  # The real run will show how far off.
        warnings.simplefilter("ignore", ns.SpectrumWarning)  # `errors` is reported.
        limit = ns.forecast(
            network, *seen, steps=0, momentum=0.9, dtype="float32"
        ).max_learning_rate
        return ns.forecast(
            network,
            *seen,
            steps=steps,
            learning_rate=share * limit,
            momentum=0.9,
            test=held_out,
            center=True,
            rtol=0.01,
            dtype="float32",
        )


def follow(
    network: tuple[PyTree, Apply],
    optimizer: optax.GradientTransformation,
    loss: Callable[[jax.Array, Array], jax.Array],
    seen: Labelled,
    held_out: Labelled,
    steps: np.ndarray,
) -> tuple[PyTree, Numbers]:
    """Trains on the full batch. Gives the last parameters, and the curves at the rising `steps`."""
    params, apply = network

    @jax.jit
    def advance(carry: PyTree, data: Labelled, count: int) -> PyTree:
        def step(_: int, now: PyTree) -> PyTree:
            grads = jax.grad(lambda params: loss(apply(params, data.x), data.labels))(now[0])
            updates, state = optimizer.update(grads, now[1], now[0])
            return optax.apply_updates(now[0], updates), state

        return jax.lax.fori_loop(0, count, step, carry)

    carry, outputs_of, rows = (params, optimizer.init(params)), jax.jit(apply), []
    with progress_bar(steps[-1], "training", " steps", None) as bar:
        for count in np.diff(steps, prepend=0).tolist():
            carry = advance(carry, seen, count)
            on_seen, others = outputs_of(carry[0], seen.x), outputs_of(carry[0], held_out.x)
            test_loss = float(loss(others, held_out.labels))
            rows.append(
                (accuracy(on_seen, seen.labels), accuracy(others, held_out.labels), test_loss)
            )
            bar.update(count)
    names = ("training_accuracy", "accuracy", "test_losses")
    return carry[0], dict(zip(names, np.array(rows).T, strict=True))
