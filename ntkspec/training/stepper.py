"""An optax optimiser on a network's trained leaves, with whatever else it asks for."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import optax

from ntkspec.backend.arrays import Array, Leaves, PyTree

# Line searches ask for the first three, Sophia for `obj_fn` and SAM for `grad_fn`. Some refuse
# what they did not ask for, so these are offered in turn.
_OFFERS = (
    ("value", "grad", "value_fn"),
    ("value", "grad", "value_fn", "obj_fn", "grad_fn"),
    ("grad_fn",),
    (),
)


@dataclass(frozen=True)
class Stepper:
    """The optimiser sees the leaves in the pytree that `as_tree` makes of them."""

    optimizer: optax.GradientTransformation
    as_tree: Callable[[Leaves], PyTree]

    def init(self, trained: Leaves) -> PyTree:
        """The state at the start."""
        params = self.as_tree(trained)
        fast_and_slow = optax.LookaheadParams.init_synced(params)
        if self._is_lookahead(fast_and_slow):
            return _Lookahead(self.optimizer.init(fast_and_slow), slow=list(trained))
        return self.optimizer.init(params)

    def _is_lookahead(self, fast_and_slow: optax.LookaheadParams) -> bool:
        """Whether it keeps two sets of parameters, as the state that it makes for two shows."""
        try:
            state = jax.eval_shape(lambda: self.optimizer.init(fast_and_slow))
        except Exception:  # Any other optimiser may refuse such parameters.
            return False
        return bool(_parts(state, optax.LookaheadState))

    def update(
        self,
        state: PyTree,
        trained: Leaves,
        loss: jax.Array,
        grads: Leaves,
        loss_at: Callable[[Leaves], Array],
    ) -> tuple[list[jax.Array], PyTree]:
        """What to add to each leaf, and the next state."""

        def value_fn(params: PyTree) -> Array:
            return loss_at(jax.tree.leaves(params))

        def grad_fn(params: PyTree, _: object) -> PyTree:
            return jax.tree.map(jnp.conj, jax.grad(value_fn)(params))

        # JAX's gradient in a complex leaf is the conjugate of the direction of ascent.
        grad, params = self.as_tree([jnp.conj(leaf) for leaf in grads]), self.as_tree(trained)
        extras = {"value": loss, "grad": grad, "value_fn": value_fn}
        extras |= {"obj_fn": value_fn, "grad_fn": grad_fn}
        if not isinstance(state, _Lookahead):
            updates, state = self._call(grad, state, params, extras)
            return jax.tree.leaves(updates), state
        both = optax.LookaheadParams(fast=params, slow=self.as_tree(state.slow))
        updates, inner = self._call(grad, state.inner, both, extras)
        slow = optax.apply_updates(state.slow, jax.tree.leaves(updates.slow))
        return jax.tree.leaves(updates.fast), _Lookahead(inner, slow)

    def _call(self, grad: PyTree, state: PyTree, params: PyTree, extras: dict[str, Any]) -> Any:
        update, errors = optax.with_extra_args_support(self.optimizer).update, []
        for names in _OFFERS:
            try:
                return update(grad, state, params, **{name: extras[name] for name in names})
            except (TypeError, ValueError) as error:
                errors.append(error)
        errors[0].add_note(
            "The optimiser's update failed. Beside the gradient, its state and the parameters, "
            f"ntkspec can give it: {', '.join(extras)}."
        )
        raise errors[0]

    def evaluates_elsewhere(self, state: PyTree) -> bool:
        """Whether the parameters to evaluate differ from those that gradients are taken at."""
        return bool(
            _parts(state, _Lookahead, optax.contrib.ScheduleFreeState, optax.contrib.SAMState)
        )

    def evaluated(self, state: PyTree, trained: Leaves) -> Leaves:
        """The parameters to evaluate and to keep."""
        if isinstance(state, _Lookahead):
            return state.slow
        params = self.as_tree(trained)
        for part in _parts(state, optax.contrib.ScheduleFreeState, optax.contrib.SAMState):
            params = _evaluated_by(part, params)
        return jax.tree.leaves(params)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class _Lookahead:
    """`optax.lookahead` leaves it to its caller to keep the slow parameters."""

    inner: PyTree
    slow: Leaves


def _parts(state: PyTree, *kinds: type) -> list[Any]:
    """The states of these kinds within a state, however it is chained or wrapped."""
    nodes = jax.tree.leaves(state, is_leaf=lambda node: isinstance(node, kinds))
    return [node for node in nodes if isinstance(node, kinds)]


def _evaluated_by(state: Any, params: PyTree) -> PyTree:
    is_sam = isinstance(state, optax.contrib.SAMState)
    if is_sam and state.cache is None:
        return params

    def is_masked(node: object) -> bool:
        return isinstance(node, optax.MaskedNode)

    def one(kept: Any, leaf: PyTree) -> PyTree:
        if is_masked(kept):
            return leaf
        if is_sam:  # Between two of its real steps, it has climbed away from the parameters.
            return jnp.where(state.steps_since_sync == 0, leaf, kept)
        evaluated = optax.contrib.schedule_free_eval_params(state._replace(z=kept), leaf)
        return evaluated.astype(leaf.dtype)

    return jax.tree.map(one, state.cache if is_sam else state.z, params, is_leaf=is_masked)
