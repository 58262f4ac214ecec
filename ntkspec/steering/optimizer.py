"""The user's optimiser, frozen at its present state: what a copy makes of small gradients.

Near its state, Adam is momentum with a rate for each entry, and so are SGD, RMSProp and their kin.
An impulse on top of zero gradients shows those rates, and its echo in later steps the momentum.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from ntkspec.backend import programs
from ntkspec.backend.arrays import Leaves, PyTree
from ntkspec.backend.precision import float64
from ntkspec.models import libraries
from ntkspec.models.model import is_inexact, paths
from ntkspec.models.optimizer import Memory, OptimizerCopy
from ntkspec.objective.hessian import NoCurvatureError
from ntkspec.tangents.network import Network
from ntkspec.theory.dynamics import Dynamics
from ntkspec.theory.momentum import dynamics_of

SMALL, LARGE = 1e-6, 1e6  # gradients
# An impulse is tuned until it moves each entry by this share of the rate: far above rounding, and
# far too little to change the optimiser's own scales.
RESPONSE = 1e-5
MOST_TUNINGS = 6
FITS_WITHIN = 0.05
UNLIKE = (
    "the optimiser's steps are not those of momentum with a rate for each entry, as Lion's, "
    "Muon's, LAMB's and MultiSteps' are not: leave it out. find_learning_rate finds its rate"
)
IDLE = (
    "the optimiser has no scale yet, or does not move at this step: take some real steps first, "
    "or get its rate from find_learning_rate"
)


@dataclass(frozen=True, eq=False)
class FrozenOptimizer:
    """Its step is that of `dynamics`, on the gradient times the `preconditioner`.

    Attributes:
        preconditioner: For each trained leaf. Adam's is 1 / (√v̂ + ε), times its group's share of
            the rate; SGD's is that share alone.
        dynamics: With its rate, and an averaged momentum if the optimiser adapts.
    """

    preconditioner: Leaves
    dynamics: Dynamics


def frozen(optimizer: Any, state: Any, params: object, network: Network) -> FrozenOptimizer | None:
    """From `optimizer` and `adam_state`, for the user's `params`; None if it is idle."""
    given = optimizer if state is None else state
    for library in libraries.imported():
        if found := library.copy_optimizer(given, params, network.variables.trained_at):
            return _Impulses(found, network.trained).frozen()
    return _Impulses(OptaxCopy(optimizer, state, network), network.trained).frozen()


def required(
    optimizer: Any, state: Any, params: object, network: Network
) -> FrozenOptimizer | None:
    """The same, but None if neither is given, and an error if it is idle."""
    if optimizer is None and state is None:
        return None
    if (found := frozen(optimizer, state, params, network)) is None:
        raise ValueError(IDLE)
    return found


class _Impulses:
    """The experiments on one copy."""

    def __init__(self, copy: OptimizerCopy, trained: Leaves) -> None:
        self._copy, self._trained = copy, trained
        self._zeros = np.zeros(sum(leaf.size for leaf in trained))

    def response(
        self,
        impulse: np.ndarray | float,
        memory: Memory = Memory.ALL,
        before: Sequence[float] = (),
        after: int = 0,
    ) -> np.ndarray:
        """What an impulse takes off the last update. Some constant gradients may come `before` it,
        and some zeros `after` it."""

        def update(middle: np.ndarray | float) -> np.ndarray:
            gradients = [self._zeros + each for each in (*before, middle, *[0.0] * after)]
            return self._copy.last_update(gradients, memory)

        return update(0.0) - update(impulse)

    def tuned(self, rate: float, memory: Memory) -> np.ndarray:
        """The impulse whose response is about `RESPONSE` of the rate, in each entry that moves."""
        impulse = self._zeros + SMALL
        for _ in range(MOST_TUNINGS):
            size = np.abs(self.response(impulse, memory)) / (RESPONSE * rate)
            excess = np.where(size > 0, size, 1)
            impulse = np.minimum(impulse / excess, math.sqrt(SMALL))
            if excess.max() < 1 / math.sqrt(RESPONSE):
                break
        return impulse

    def frozen(self) -> FrozenOptimizer | None:
        at_rest = self.response(SMALL, Memory.NONE)
        if not np.isfinite(at_rest).all():
            raise ValueError("the optimiser's update is not finite where a gradient is 0")
        # Near the end of a schedule, the steps that show the momentum may have the rate 0.
        if not (at_rest.any() and self.response(SMALL, Memory.NONE, before=[0.0, 0.0]).any()):
            return None
        quiet, stirred = (self.response(SMALL, Memory.NONE, before=[size]) for size in (0.0, 1.0))
        if _are_near(quiet, stirred):
            return self._of_descent()
        return self._of_adaptive()

    def _of_descent(self) -> FrozenOptimizer:
        self._require_rates_by_entry(self._zeros + SMALL)
        momentum, nesterov = self._momentum(self._zeros + SMALL)
        gains = self.response(SMALL) / SMALL / (1 + nesterov * momentum)
        rate = self._copy.rate or float(gains.max())
        return FrozenOptimizer(self._as_leaves(gains / rate), dynamics_of(rate, momentum, nesterov))

    def _of_adaptive(self) -> FrozenOptimizer | None:
        # From rest, Adam moves by its rate, however large the gradient is.
        rate = self._copy.rate or float(self.response(LARGE, Memory.NONE).max())
        impulse, tiny = self.tuned(rate, Memory.ALL), self.tuned(rate, Memory.THEIR_NUMBER)

        def gains(memory: Memory, before: Sequence[float] = ()) -> np.ndarray:
            size = impulse if memory is Memory.ALL else tiny
            return self.response(size, memory, before) / size

        now, blank, at_rest = map(gains, (Memory.ALL, Memory.THEIR_NUMBER, Memory.NONE))
        is_blank = np.allclose(now, blank, rtol=FITS_WITHIN, atol=0)
        if is_blank and _are_near(blank, at_rest):
            return None
        self._require_rates_by_entry(impulse)
        momentum, nesterov = self._momentum(tiny)
        # Over the gain with blank moments, no schedule is left, and no correction of the momentum's
        # start. Each zero gradient thins Adam's mean square, which is traced back to the present.
        later = ([gains(m, [0.0] * k) for m in (Memory.ALL, Memory.THEIR_NUMBER)] for k in (1, 2))
        first, second, third = (_ratio(*pair) ** 2 for pair in ((now, blank), *later))
        decay = np.clip(_ratio(second - first, third - second), 1 / 2, 2)
        relative = np.sqrt(np.clip(first - decay * (second - first), first / 4, first))
        if not nesterov and not _are_near(blank, at_rest):  # Its momentum is a corrected average.
            steady = relative * at_rest
        else:
            steady = relative * blank / ((1 - momentum) * (1 + nesterov * momentum))
        dynamics = dynamics_of(rate, momentum, nesterov, is_averaged=True)
        return FrozenOptimizer(self._as_leaves(steady / rate), dynamics)

    def _require_rates_by_entry(self, impulse: np.ndarray) -> None:
        """Each entry's response must follow its own impulse, in proportion."""
        factors = np.random.default_rng(0).choice([-2, -1, 1, 2], len(impulse))
        plain, scrambled = self.response(impulse), self.response(factors * impulse)
        if not (plain.any() and _are_near(scrambled, factors * plain)):
            raise NoCurvatureError(UNLIKE)

    def _momentum(self, impulse: np.ndarray) -> tuple[float, bool]:
        """It and whether it is Nesterov's, from the echoes of the last three steps in one.

        The moments are blank, since an echo would be rounded away in one of half precision.
        """
        first, second, third = (
            self.response(impulse, Memory.THEIR_NUMBER, before=[0.0] * (2 - lag), after=lag)
            for lag in range(3)
        )
        echo, later_echo = (float(each @ first / (first @ first)) for each in (second, third))
        if abs(echo) < FITS_WITHIN and abs(later_echo) < FITS_WITHIN:
            return 0.0, False
        if 0 < later_echo < echo and _are_near(second, echo * first):
            momentum = later_echo / echo
            for nesterov, expected in ((False, momentum), (True, momentum**2 / (1 + momentum))):
                if math.isclose(echo, expected, rel_tol=FITS_WITHIN):
                    return round(momentum, 4), nesterov
        raise NoCurvatureError(UNLIKE)

    def _as_leaves(self, vector: np.ndarray) -> Leaves:
        parts = _split(np.maximum(vector, 0), self._trained)
        return [part.astype(leaf.dtype) for part, leaf in zip(parts, self._trained, strict=True)]


def _split(vector: Any, like: Leaves) -> list[Any]:
    ends = np.cumsum([leaf.size for leaf in like])
    return [vector[end - a.size : end].reshape(a.shape) for a, end in zip(like, ends, strict=True)]


def _are_near(first: np.ndarray, second: np.ndarray, share: float = FITS_WITHIN) -> bool:
    return bool(np.linalg.norm(first - second) <= share * np.linalg.norm(second))


def _ratio(part: np.ndarray, whole: np.ndarray) -> np.ndarray:
    return np.divide(part, whole, out=np.zeros_like(part), where=whole != 0)


class OptaxCopy(OptimizerCopy):
    """A transformation with its state; or an object that has both, as `tx` and `opt_state`."""

    def __init__(self, optimizer: Any, state: Any, network: Network) -> None:
        for holder in (optimizer, state):
            if hasattr(holder, "tx") and hasattr(holder, "opt_state"):
                optimizer, state = holder.tx, holder.opt_state
        if not (hasattr(optimizer, "init") and hasattr(optimizer, "update")) or state is None:
            raise TypeError(
                "an optax optimiser is called with its state, so pass both: optimizer=optax.adam("
                "...), and adam_state= what its update last returned"
            )
        self._optimizer, self._trained = optax.with_extra_args_support(optimizer), network.trained
        with float64():
            self._as_tree, blank = self._fitting(network, state)
            params = _widened(self._as_tree(network.trained))
            kept = _widened(jax.tree.unflatten(jax.tree.structure(blank), jax.tree.leaves(state)))
        shapes = [leaf.shape for leaf in network.trained]
        self._states = {memory: _forgetting(kept, blank, shapes, memory) for memory in Memory}
        # Which leaves of that tree are trained.
        marked = jax.tree.leaves(self._as_tree([_Mark()] * len(shapes)))
        self._places = [i for i, leaf in enumerate(marked) if isinstance(leaf, _Mark)]
        self._update = programs.reusable(self._traced_update)
        with float64():
            # Weight decay would be all that blank moments see. If it joins the gradient, and so
            # does not grow with the parameters, it is left out for the present moments too.
            zeros, nothing = optax.tree.zeros_like(params), np.zeros(sum(map(math.prod, shapes)))
            once, twice = (
                np.asarray(self._update(nothing, self._states[Memory.NONE], at)[0])
                for at in (params, optax.tree.scale(2, params))
            )
        self._params = dict.fromkeys(Memory, zeros)
        if _are_near(twice, 2 * once):
            self._params[Memory.ALL] = params

    def _fitting(
        self, network: Network, state: PyTree
    ) -> tuple[Callable[[Leaves], PyTree], PyTree]:
        """What makes the pytree that the user's loop hands it, and its first state for that."""
        wanted, found = list(map(np.shape, jax.tree.leaves(state))), []
        for as_tree in (network.for_optimizer, network.trained_alone, network.whole):
            try:
                blank = self._optimizer.init(_widened(as_tree(network.trained)))
            except Exception:  # A mask that is written for another tree may raise anything.
                continue
            if list(map(np.shape, jax.tree.leaves(blank))) == wanted:
                found.append((as_tree, _widened(blank)))
        if not found:
            raise ValueError(
                f"adam_state has leaves of the shapes {wanted}, and is no state of this optimizer "
                f"for the shapes that the network trains, {[a.shape for a in network.trained]}"
            )
        return max(found, key=lambda pair: paths(pair[1]) == paths(state))

    def _traced_update(self, gradient: jax.Array, state: PyTree, params: PyTree) -> PyTree:
        leaves, structure = jax.tree.flatten(optax.tree.zeros_like(params))
        for i, part in zip(self._places, _split(gradient, self._trained), strict=True):
            leaves[i] = part.astype(leaves[i].dtype)
        # A loss that has fallen sets off no schedule that waits for a plateau.
        gradients = jax.tree.unflatten(structure, leaves)
        try:
            updates, state = self._optimizer.update(gradients, state, params, value=-jnp.inf)
        except TypeError as error:  # It wants a line search, or keeps to one precision.
            raise NoCurvatureError(UNLIKE) from error
        moved = jax.tree.leaves(updates)
        return jnp.concatenate([moved[i].real.ravel() for i in self._places]), state

    def last_update(self, gradients: Sequence[np.ndarray], memory: Memory) -> np.ndarray:
        state = self._states[memory]
        with float64():
            for gradient in gradients:
                update, state = self._update(gradient, state, self._params[memory])
        return np.asarray(update, float)


class _Mark:
    """Stands for a trained leaf."""


def _widened(tree: PyTree) -> PyTree:
    def one(leaf: Any) -> Any:
        return jnp.asarray(leaf, complex if jnp.iscomplexobj(leaf) else float)

    return jax.tree.map(lambda leaf: one(leaf) if is_inexact(leaf) else leaf, tree)


def _forgetting(
    state: PyTree, blank: PyTree, shapes: list[tuple[int, ...]], memory: Memory
) -> PyTree:
    """The state with the moments of the `blank` one, and perhaps with the counts beside them.

    optax keeps each transformation's state in a named tuple, and its moments in the fields of
    that which are pytrees like the parameters.
    """

    def is_part(node: object) -> bool:
        return hasattr(node, "_fields") and not isinstance(node, optax.MaskedNode)

    def is_moment(field: PyTree) -> bool:
        nodes = jax.tree.leaves(field, is_leaf=is_part)
        return any(is_inexact(leaf) and leaf.shape in shapes for leaf in nodes)

    def forgotten(part: Any, fresh: Any) -> Any:
        if not is_part(part):
            return part
        if any(map(is_part, jax.tree.leaves(tuple(part), is_leaf=is_part))):  # It wraps others.
            return type(part)(*jax.tree.map(forgotten, tuple(part), tuple(fresh), is_leaf=is_part))
        moments = list(map(is_moment, part))
        lost = [any(moments)] * len(part) if memory is Memory.NONE else moments
        return type(part)(*(b if flag else a for a, b, flag in zip(part, fresh, lost, strict=True)))

    return state if memory is Memory.ALL else jax.tree.map(forgotten, state, blank, is_leaf=is_part)
