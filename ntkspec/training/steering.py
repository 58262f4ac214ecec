"""`Steering`: what `train` descends on in place of the user's own loss, as the run goes on."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import optax

from ntkspec.backend import programs
from ntkspec.backend.arrays import Leaves, PyTree
from ntkspec.backend.precision import rounding_of, working_in
from ntkspec.boundary import arguments
from ntkspec.linalg.lanczos import extreme_eigenvalues
from ntkspec.linalg.operator import Operator
from ntkspec.objective.objective import Objective
from ntkspec.steering.balance import REFRESH_EVERY, weigher
from ntkspec.steering.equalize import STRENGTH, Gauge, equalizer_for, matched, tuned
from ntkspec.steering.equalizer import Equalizer
from ntkspec.tangents import rows
from ntkspec.tangents.linearisation import Linearisation
from ntkspec.tangents.network import Network
from ntkspec.tangents.rows import flattened
from ntkspec.training.evaluation import Data
from ntkspec.training.plan import OptaxPlan
from ntkspec.training.stepper import Stepper

MOST_PRODUCTS = 12  # for one eigenvalue. Each takes about a step and a half of training.

# The strength falls to 0 between these shares of the run, which so ends on the user's own loss.
FADE_FROM = 0.4
FADE_UNTIL = 0.8
# An optimiser is tried for this many steps, which see it past the start of a warm-up. The trial's
# gradient has this norm: below any usual clipping, and far above Adam's ε.
TRIAL_STEPS = 32
TRIAL_NORM = 1e-2


class Sharpness:
    """Measures the top eigenvalue of Jᵀ H J, where H is a loss's Hessian in the outputs.

    The largest g_k λ_k is no substitute. A real kernel is not diagonal in the waves, and its top
    eigenvalue under the gains is some times higher.
    """

    def __init__(self, network: Network) -> None:
        self._network, self._linearisation = network, Linearisation([network])
        self._hessian_times = programs.reusable(jax.grad(Equalizer.loss, argnums=1))

    def ratio(self, equalizer: Equalizer, trained: Leaves) -> float:
        """That under the equaliser over that under the plain loss; 1 if either is 0."""
        plain = self._top(equalizer, np.zeros_like(equalizer.strength), trained)
        equalised = self._top(equalizer, equalizer.strength, trained)
        return equalised / plain if min(plain, equalised) > 0 else 1.0

    def _top(self, equalizer: Equalizer, strength: np.ndarray, trained: Leaves) -> float:
        dtype, placed = self._network.dtype, self._linearisation.jacobian.put(trained)

        def times(direction: np.ndarray) -> np.ndarray:
            change = self._linearisation.jvp(placed, rows.like(trained, direction))
            by_point = change.astype(dtype).reshape(len(equalizer.points), -1)
            with working_in(dtype):
                slopes = self._hessian_times(equalizer, by_point, np.zeros((), dtype), strength)
            product = self._linearisation.vjp(placed, np.array(slopes, float).ravel())
            # A run that is diverging is left for the loop to stop.
            return np.nan_to_num(rows.flattened(product).astype(float), posinf=0, neginf=0)

        matrix = _ByProducts(times, len(rows.flattened(trained)), rounding_of(dtype))
        return extreme_eigenvalues(matrix, self._network.variables.seed, most=MOST_PRODUCTS).top


class _ByProducts(Operator):
    def __init__(
        self, times: Callable[[np.ndarray], np.ndarray], size: int, rounding: float
    ) -> None:
        self._times, self.size, self.rounding = times, size, rounding

    def matmat(self, block: np.ndarray) -> np.ndarray:
        return np.column_stack([self._times(column) for column in block.T])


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

    def __init__(self, objective: Objective, plan: OptaxPlan) -> None:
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
        strength = self._left(step) * data.equalizer.strength
        return data._replace(equalizer=dataclasses.replace(data.equalizer, strength=strength))

    def _left(self, step: jax.Array) -> jax.Array:
        """The share of the strength that has not faded."""
        done = step.astype(self._dtype) / self._steps
        return jnp.clip((FADE_UNTIL - done) / (FADE_UNTIL - FADE_FROM), 0, 1)


class _ScaledGains(_MeasuredGains):
    """The gains are scaled so that the top eigenvalue stays that of the user's own loss.

    SGD's rate is set by that eigenvalue, which gains of mean 1 lower some 20 to 200 times. Adam is
    better off with those: the scaled gradient shrinks as the strength fades, and Adam's steps with
    it, since it divides by the size of past gradients.

    Between refreshes, `Data.factors` holds the scale of (λ_k / λ_max + 1e-5)^−strength at the full
    strength. The top eigenvalue under those is log-convex in the strength. So with that scale to
    the power of the share that is left, it stays at most the plain one throughout the fade.
    """

    def __init__(self, objective: Objective, equalizer: Equalizer, steps: int) -> None:
        super().__init__(objective, equalizer, steps)
        self._sharpness = Sharpness(objective.network)

    def prepared(self, data: Data) -> Data:
        return super().prepared(data)._replace(factors=np.ones(1, self._dtype))

    def refreshed(self, data: Data, trained: Leaves, step: int) -> Data:
        if step >= FADE_UNTIL * self._steps:
            return data
        data = super().refreshed(data, trained, step)
        assert data.equalizer is not None
        equalizer = jax.device_get(data.equalizer)
        rise = self._sharpness.ratio(equalizer, trained) * equalizer.mean_gain(equalizer.strength)
        return data._replace(factors=np.full(1, 1 / rise, self._dtype))

    def at_step(self, data: Data, step: jax.Array) -> Data:
        data = super().at_step(data, step)
        assert data.equalizer is not None and data.factors is not None
        mean = data.equalizer.mean_gain(data.equalizer.strength)
        return data._replace(factors=mean * data.factors ** self._left(step))


def _steps_grow_with_the_loss(plan: OptaxPlan, network: Network) -> bool:
    """Whether the optimiser's steps grow in proportion to the gradient, as SGD's do and not Adam's.

    It is tried on the gradients −g, g and 2g. Differences leave out any weight decay.
    """
    stepper = Stepper(plan.optimizer, network.for_optimizer)
    entry = TRIAL_NORM / sum(leaf.size for leaf in network.trained) ** 0.5

    def travelled(trained: Leaves, scale: jax.Array) -> Leaves:
        def loss_at(moved: Leaves) -> jax.Array:
            return 1 + scale * entry * optax.tree.sum(optax.tree.sub(moved, trained)).real

        def turn(now: tuple[Leaves, PyTree], _: None) -> tuple[tuple[Leaves, PyTree], None]:
            loss, gradient = jax.value_and_grad(loss_at)(trained)
            updates, state = stepper.update(now[1], trained, loss, gradient, loss_at)
            return (optax.apply_updates(now[0], updates), state), None

        start = optax.tree.zeros_like(trained), stepper.init(trained)
        return jax.lax.scan(turn, start, length=TRIAL_STEPS)[0][0]

    with working_in(network.dtype):
        trial, trained = programs.reusable(travelled), list(network.trained)
        back, once, twice = (
            flattened(jax.device_get(trial(trained, np.asarray(scale, network.dtype))))
            for scale in (-1, 1, 2)
        )
    # The ratio of these two is ½ for SGD, and 0 for Adam.
    return bool(np.linalg.norm(twice - once) > np.linalg.norm(once - back) / 4)


def steering_of(
    objective: Objective,
    plan: OptaxPlan,
    x: PyTree,
    balance: bool,
    equalize: object,
    strength: object,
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
        return _FixedGains(objective, matched(equalize, objective, x))
    plain = equalizer_for(objective, equalize, x, STRENGTH if strength is None else strength)
    if _steps_grow_with_the_loss(plan, objective.network):
        return _ScaledGains(objective, plain, plan.steps)
    return _MeasuredGains(objective, plain, plan.steps)
