"""`Steering`: what `train` descends on in place of the user's own loss, as the run goes on."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

from ntkspec.backend.arrays import Leaves, PyTree
from ntkspec.boundary import arguments
from ntkspec.objective.objective import Objective
from ntkspec.steering.balance import REFRESH_EVERY, weigher
from ntkspec.steering.equalize import STRENGTH, Gauge, equalizer_for, tuned
from ntkspec.steering.equalizer import Equalizer
from ntkspec.training.evaluation import Data
from ntkspec.training.plan import Plan

# The strength falls to 0 between these shares of the run, which so ends on the user's own loss.
FADE_FROM = 0.4
FADE_UNTIL = 0.8


class Steering:
    """This class leaves the loss as it is.

    Attributes:
        every: The steps between two refreshes, the first of which is at step 0; None for none.
    """

    every: int | None = None

    def prepared(self, data: Data) -> Data:
        """On the host, before the run."""
        return data

    def refreshed(self, data: Data, trained: Leaves, step: int) -> Data:
        """With arrays of the same shapes, for the kernel at these parameters."""
        return data

    def at_step(self, data: Data, step: jax.Array) -> Data:
        """To be traced."""
        return data


class _Balanced(Steering):
    every = REFRESH_EVERY

    def __init__(self, objective: Objective, plan: Plan) -> None:
        self._dtype = objective.network.dtype
        self._weights_at = weigher(objective, plan.batch_size)

    def prepared(self, data: Data) -> Data:
        return data._replace(factors=np.ones(len(data.terms), self._dtype))

    def refreshed(self, data: Data, trained: Leaves, step: int) -> Data:
        return data._replace(factors=self._weights_at(trained).astype(self._dtype))


class _FixedGains(Steering):
    def __init__(self, objective: Objective, equalizer: Equalizer) -> None:
        self._dtype, self._equalizer = objective.network.dtype, equalizer

    def prepared(self, data: Data) -> Data:
        return data._replace(equalizer=self._cast(self._equalizer))

    def _cast(self, arrays: PyTree) -> PyTree:
        def one(leaf: np.ndarray) -> np.ndarray:
            return np.asarray(leaf, self._dtype if leaf.dtype.kind == "f" else None)

        return jax.tree.map(one, arrays)


class _MeasuredGains(_FixedGains):
    every = REFRESH_EVERY

    def __init__(self, objective: Objective, equalizer: Equalizer, steps: int) -> None:
        super().__init__(objective, equalizer)
        self._gauge, self._steps = Gauge(objective.network, equalizer), max(steps, 1)

    def refreshed(self, data: Data, trained: Leaves, step: int) -> Data:
        assert data.equalizer is not None
        if step >= FADE_UNTIL * self._steps:
            return data
        relative = self._cast(tuned(self._equalizer, self._gauge.eigenvalues(trained)).relative)
        return data._replace(equalizer=dataclasses.replace(data.equalizer, relative=relative))

    def at_step(self, data: Data, step: jax.Array) -> Data:
        assert data.equalizer is not None
        done = step.astype(self._dtype) / self._steps
        left = jnp.clip((FADE_UNTIL - done) / (FADE_UNTIL - FADE_FROM), 0, 1)
        strength = left * data.equalizer.strength
        return data._replace(equalizer=dataclasses.replace(data.equalizer, strength=strength))


def steering_of(
    objective: Objective, plan: Plan, x: PyTree, balance: bool, equalize: object, strength: object
) -> Steering:
    """From the arguments of `train`."""
    if equalize is None or isinstance(equalize, Equalizer):
        arguments.refuse("applies to equalize=domain only", strength=strength)
    is_balanced = objective.is_to_be_balanced(balance)
    if equalize is None:
        return _Balanced(objective, plan) if is_balanced else Steering()
    if objective.has_terms:
        raise ValueError(
            "equalize applies to (network, x, y). For one term among several, use the loss of "
            "ns.equalize((params, function), domain, x) in your own loop"
        )
    (term,) = objective.terms
    if not term.loss.is_squared:
        raise ValueError("equalize needs loss='squared'")
    if plan.has_minibatches(objective):
        raise ValueError("equalize needs all the points at every step: drop batch_size")
    if isinstance(equalize, Equalizer):
        _require_same_points(equalize, objective)
        return _FixedGains(objective, equalize)
    plain = equalizer_for(objective, equalize, x, STRENGTH if strength is None else strength)
    return _MeasuredGains(objective, plain, plan.steps)


def _require_same_points(equalizer: Equalizer, objective: Objective) -> None:
    own, given = np.asarray(equalizer.waves.weights), objective.point_weights
    if len(own) % len(given) or objective.network.layout.size % len(own):
        raise ValueError(f"the equaliser is for {len(own):,} points, and x has {len(given):,}")
    by_row = own.reshape(len(given), -1).sum(axis=1)
    if not np.allclose(by_row, given / given.sum(), rtol=1e-4, atol=0):
        raise ValueError(
            "the equaliser has other weights than the run: give both the same, "
            "with x as (points, coordinates)"
        )
