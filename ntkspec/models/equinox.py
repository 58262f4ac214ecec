"""Equinox."""

import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from ntkspec.backend import programs
from ntkspec.backend.arrays import PyTree
from ntkspec.backend.precision import is_traced
from ntkspec.models import inputs
from ntkspec.models.model import Library, Model, Options, is_inexact, marks
from ntkspec.models.modes import Switches


class Weights(np.ndarray):
    """A NumPy array that a traced index can look up, as `eqx.nn.Embedding` does under vmap.

    A trained model holds NumPy arrays, since JAX's own cannot keep float64 where it is off.
    """

    def __getitem__(self, index: Any) -> Any:
        array = np.asarray(self)
        return (jnp.asarray(array) if is_traced(index) else array)[index]


class EquinoxModule(Model):
    """A module of one point, which is mapped over the batch; or a pair of that and its state."""

    has_parameters = is_pointwise = True

    def __init__(self, given: Any) -> None:
        module, _ = _split(given)
        super().__init__(given, type(module).__name__)
        # Nearly every layer takes a key, and one that needs it says so.
        self.has_switches = callable(module) and bool(Switches(module, 1, module).flags)

    def init(self, key: jax.Array, example: PyTree, options: Options) -> PyTree:
        return self.given

    def apply(self, params: PyTree, x: PyTree) -> jax.Array:
        module, state = _split(params)
        state = _initial_state(module) if state is None else state

        def call(x: PyTree, **key: jax.Array | None) -> jax.Array:
            if state is None:
                return jax.vmap(lambda point: module(point, **key))(x)
            # A state can be used once, and copying the pytree makes a new one.
            fresh = jax.tree.map(lambda leaf: leaf, state)
            return jax.vmap(lambda point: module(point, fresh, **key)[0])(x)

        parameter = inspect.signature(module.__call__).parameters.get("key")
        if parameter is None:
            return call(x)
        try:
            return call(x, key=None) if parameter.default is parameter.empty else call(x)
        except (TypeError, ValueError, AssertionError):  # It may split a key that it never uses.
            with_key = functools.partial(call, key=jax.random.key(0))
        trace, _ = programs.trace_of(with_key, x)
        if any(each.primitive.name == "random_bits" for each in programs.equations(trace)):
            raise ValueError("the model draws random numbers, and so needs a key")
        return with_key(x)

    def apply_in_mode(self, params: PyTree, x: PyTree, key: jax.Array) -> tuple[Any, PyTree]:
        module, given_state = _split(params)
        state = _initial_state(module) if given_state is None else given_state
        switches = Switches(module, inputs=1, module=module)

        def at_point(point: PyTree, key: jax.Array) -> tuple[Any, PyTree]:
            extras = switches.flags_for(self.mode) | dict.fromkeys(switches.keys, key)
            if state is None:
                return module(point, **extras), None
            return module(point, jax.tree.map(lambda leaf: leaf, state), **extras)

        norms = (layer for layer in _layers(module) if isinstance(layer, eqx.nn.BatchNorm))
        axis = next(iter(jax.tree.leaves([norm.axis_name for norm in norms])), "batch")
        keys = jax.random.split(key, inputs.count(x))
        outputs, after = jax.vmap(at_point, out_axes=(0, None), axis_name=axis)(x, keys)
        return outputs, params if given_state is None else (module, after)

    def present(self, variables: PyTree) -> PyTree:
        return jax.tree.map(lambda a: a.view(Weights) if type(a) is np.ndarray else a, variables)

    def for_optimizer(self, trained: PyTree) -> PyTree:
        module, state = _split(trained)
        return trained if jax.tree.leaves(state) else module


class Equinox(Library):
    """A module's float arrays are trained, but not those of its state."""

    def adopt(self, given: object) -> Model | None:
        module, state = _split(given)
        if isinstance(module, eqx.Module) and (state is None or isinstance(state, eqx.nn.State)):
            return EquinoxModule(given)
        return None

    def in_inference_mode(self, params: PyTree) -> PyTree:
        return eqx.nn.inference_mode(params) if list(_layers(params)) else params

    def untrained(self, variables: PyTree, trace: Callable[[], object]) -> list[bool]:
        def is_state(node: object) -> bool:
            return isinstance(node, eqx.nn.State | eqx.nn.StateIndex)

        def settings(module: PyTree) -> list[bool]:
            return [not is_inexact(leaf) for leaf in jax.tree.leaves(module)]

        states = marks(variables, is_state, lambda _: True)
        others = marks(variables, lambda node: isinstance(node, eqx.Module), settings)
        return [a or b for a, b in zip(states, others, strict=True)]

    def has_state(self, variables: PyTree) -> bool:
        return bool(_states(variables))

    def as_it_trains(self, params: PyTree) -> PyTree:
        norms = [layer for layer in _layers(params) if isinstance(layer, eqx.nn.BatchNorm)]
        if not (norms and all(norm.inference for norm in norms)):
            return params
        states = _states(params) or [_initial_state(params)]
        if len(states) > 1 or not any(_is_fresh(norm, states[0]) for norm in norms):
            return params
        switched = eqx.nn.inference_mode(params, value=False)
        return (
            switched
            if _states(params) or not isinstance(params, eqx.Module)
            else (switched, states[0])
        )


def _split(given: Any) -> tuple[Any, Any]:
    return tuple(given) if isinstance(given, tuple | list) and len(given) == 2 else (given, None)


def _layers(tree: PyTree) -> Iterator[Any]:
    """Every module within a pytree, the inner ones too."""

    def is_inner(node: object) -> bool:
        return isinstance(node, eqx.Module) and node is not tree

    for node in filter(is_inner, jax.tree.leaves(tree, is_leaf=is_inner)):
        yield from _layers(node)
    if isinstance(tree, eqx.Module):
        yield tree


def _states(tree: PyTree) -> list[Any]:
    nodes = jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, eqx.nn.State))
    return [node for node in nodes if isinstance(node, eqx.nn.State)]


def _is_fresh(norm: Any, state: eqx.nn.State) -> bool:
    if norm.mode == "ema":
        return bool(state.get(norm.ema_first_time_index))
    return not state.get(norm.batch_counter)


def _initial_state(module: PyTree) -> PyTree:
    """The state that a module's layers start with; None if they have none."""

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


LIBRARY = Equinox()
