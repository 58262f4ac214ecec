"""Equinox."""

import inspect
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ntkspec.backend.arrays import PyTree
from ntkspec.backend.precision import is_traced
from ntkspec.networks.model import Model, Options
from ntkspec.networks.trainable import is_array, marks


class Weights(np.ndarray):
    """A NumPy array that a traced index can look up, as `eqx.nn.Embedding` does under vmap.

    A trained model holds NumPy arrays, since JAX's own cannot keep float64 where it is off.
    """

    def __getitem__(self, index: Any) -> Any:
        array = np.asarray(self)
        return (jnp.asarray(array) if is_traced(index) else array)[index]


class Equinox(Model):
    """A module of one point, which is mapped over the batch; or a pair of that and its state."""

    package = "equinox"
    is_pointwise = True

    @classmethod
    def adopt(cls, given: object) -> Model | None:
        import equinox as eqx

        module, state = _split(given)
        if isinstance(module, eqx.Module) and (state is None or isinstance(state, eqx.nn.State)):
            return cls(given, type(module).__name__)
        return None

    def init(self, key: jax.Array, example: PyTree, options: Options) -> PyTree:
        return self.given

    def apply(self, variables: PyTree, x: PyTree) -> jax.Array:
        module, state = _split(variables)
        key = inspect.signature(module.__call__).parameters.get("key")
        no_key = {"key": None} if key is not None and key.default is key.empty else {}
        state = _own_state(module) if state is None else state
        if state is None:
            return jax.vmap(lambda point: module(point, **no_key))(x)
        # A state can be used once, and copying the pytree makes a new one.
        fresh = jax.tree.map(lambda leaf: leaf, state)
        return jax.vmap(lambda point: module(point, fresh, **no_key)[0])(x)

    def present(self, variables: PyTree) -> PyTree:
        return jax.tree.map(lambda a: a.view(Weights) if type(a) is np.ndarray else a, variables)

    def as_holder(self) -> Model:
        return self

    def for_optimizer(self, trained: PyTree) -> PyTree:
        module, state = _split(trained)
        return trained if jax.tree.leaves(state) else module

    @staticmethod
    def untrained(variables: PyTree, trace: Callable[[], object]) -> list[bool]:
        import equinox as eqx

        def is_state(node: object) -> bool:
            return isinstance(node, eqx.nn.State | eqx.nn.StateIndex)

        def settings(module: PyTree) -> list[bool]:
            return [not is_array(leaf) for leaf in jax.tree.leaves(module)]

        states = marks(variables, is_state, lambda _: True)
        others = marks(variables, lambda node: isinstance(node, eqx.Module), settings)
        return [a or b for a, b in zip(states, others, strict=True)]

    @staticmethod
    def explain(error: Exception) -> str | None:
        signs = ("Dropout requires a key", "unbound axis name")
        in_training = any(sign in str(error) for sign in signs)
        return "in Equinox, pass eqx.nn.inference_mode(model)" if in_training else None


def _split(given: Any) -> tuple[Any, Any]:
    return tuple(given) if isinstance(given, tuple | list) and len(given) == 2 else (given, None)


def _own_state(module: PyTree) -> PyTree:
    """The state that a module's layers start with; None if they have none."""
    import equinox as eqx

    def is_index(node: object) -> bool:
        return isinstance(node, eqx.nn.StateIndex)

    if not any(map(is_index, jax.tree.leaves(module, is_leaf=is_index))):
        return None
    try:
        return eqx.nn.State(module)
    except ValueError as error:
        raise ValueError(
            "this Equinox model has layers with state: pass the pair (model, state) that "
            "eqx.nn.make_with_state returns"
        ) from error


MODEL = Equinox
