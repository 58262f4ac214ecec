"""One view of every kind of finite network: built in, or a user's own."""

import inspect
import math
import operator
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ntkspec import arguments
from ntkspec.domains.points import unit_rows
from ntkspec.networks.fourier_features import FourierFeatures
from ntkspec.networks.mlp import MLP
from ntkspec.networks.two_layer import TwoLayerReLU, Units

BuiltIn = MLP | TwoLayerReLU | FourierFeatures
COPIES = 10  # of the parameters that a run holds: start, change, gradient, optimiser, temporaries


def _is_trained(leaf: Any) -> bool:
    return hasattr(leaf, "dtype") and jnp.issubdtype(leaf.dtype, jnp.floating)


def _is_none(leaf: Any) -> bool:
    return leaf is None


@dataclass(frozen=True, eq=False)
class Custom:
    """A user's `apply`, with the leaves of their parameters that are not float arrays."""

    function: Any
    fixed: Any

    def whole(self, params: Any) -> Any:
        """The user's own pytree, from its trained leaves."""
        return jax.tree.map(
            lambda a, b: b if a is None else a, params, self.fixed, is_leaf=_is_none
        )

    def apply(self, params: Any, x: jax.Array) -> jax.Array:
        with jax.numpy_rank_promotion("allow"):
            outputs = jnp.asarray(self.function(self.whole(params), x))
        if outputs.shape not in ((len(x),), (len(x), 1)):
            raise ValueError(
                f"apply(params, x) gave the shape {outputs.shape} for {len(x)} points: it needs "
                "one output per point, so pick one, or wrap a function of one point in jax.vmap"
            )
        return outputs.reshape(len(x)).astype(x.dtype)


def trained_leaves(params: Any) -> Any:
    """A pytree with None in place of whatever is not a float array."""
    return jax.tree.map(lambda leaf: leaf if _is_trained(leaf) else None, params)


def movable(params: Any) -> Any:
    """What the optimiser sees: all the parameters but a two-layer network's signs."""
    return params.w if isinstance(params, Units) else params


def moved(params: Any, change: Any) -> Any:
    """The parameters after a change to their movable part."""
    after = jax.tree.map(operator.add, movable(params), change)
    return params._replace(w=after) if isinstance(params, Units) else after


def embed(network: Any, x: Any) -> np.ndarray:
    """The inputs, checked, as the first trained layer sees them."""
    if isinstance(network, FourierFeatures):
        return network.features(x)
    if isinstance(network, BuiltIn):
        return unit_rows(x)
    if not (isinstance(network, tuple | list) and len(network) in (2, 3) and callable(network[1])):
        raise TypeError(
            f"network={network!r} must be an MLP, a TwoLayerReLU, FourierFeatures, "
            "or your own (init, apply)"
        )
    rows = arguments.real_array("x", x)
    if not rows.ndim or not rows.size:
        raise ValueError(f"x has shape {rows.shape}: it needs an input per row")
    return rows


def name_of(network: Any) -> str:
    """What tables and plots call a network."""
    return repr(network) if isinstance(network, BuiltIn) else "custom network"


@dataclass(frozen=True)
class Model:
    """A finite network's function. It is hashable, so that equal networks share compiled code."""

    core: MLP | TwoLayerReLU | Custom
    width: int = 0
    block: int = field(default=8192, compare=False)  # points whose activations fit in memory

    def apply(self, params: Any, x: jax.Array) -> jax.Array:
        """The outputs, (points,), at embedded inputs."""
        return self.core.apply(params, x)

    def whole(self, params: Any) -> Any:
        """The parameters as the network's own `apply` takes them."""
        return self.core.whole(params) if isinstance(self.core, Custom) else params


def build(
    network: Any, x: np.ndarray, width: int | None, seed: int, dtype: Any
) -> tuple[Model, Any]:
    """The model for embedded inputs `x`, and its initial parameters. Call it in `working_in`."""
    key = jax.random.key(arguments.integer("seed", seed, 0, 2**31 - 1))
    if not isinstance(network, BuiltIn):
        if width is not None:
            raise ValueError("width applies to built-in networks only: your own has its width")
        whole = _initialise(network[0], key, jnp.asarray(x[:1], dtype))
        fixed = jax.tree.map(lambda leaf: None if _is_trained(leaf) else leaf, whole)
        params = jax.tree.map(lambda leaf: jnp.asarray(leaf, dtype), trained_leaves(whole))
        if not jax.tree.leaves(params):
            raise ValueError("the network's parameters hold no float array to train")
        return Model(Custom(network[1], fixed)), params

    if width is None:
        raise ValueError(f"{network} needs a width: pass width=...")
    width = arguments.integer("width", width, 1, 2**31 - 1)
    core = network.network if isinstance(network, FourierFeatures) else network
    depth = core.depth if isinstance(core, MLP) else 1
    size = float(width) * (x.shape[1] + 2 + (depth - 1) * width) * np.dtype(dtype).itemsize
    arguments.require_memory(COPIES * size, f"{network} at width={width:,}", "lower the width")
    block = max(1, math.ceil(2**24 / (width * depth)))
    return Model(core, width, block), core.init(key, x.shape[1], width)


def _initialise(init: Any, key: jax.Array, example: jax.Array) -> Any:
    """Calls `init` in the convention of stax, of Flax, or with the key alone; or takes it as is."""
    if not (callable(init) and jax.tree_util.all_leaves([init])):
        return init
    parameters = list(inspect.signature(init).parameters.values())[1:]
    with jax.numpy_rank_promotion("allow"):
        if parameters and "shape" in parameters[0].name:
            return init(key, (-1, *example.shape[1:]))[1]
        if parameters and parameters[0].default is inspect.Parameter.empty:
            positional = parameters[0].kind != inspect.Parameter.VAR_KEYWORD
            return init(key, example) if positional else init(key)
        return init(key)
