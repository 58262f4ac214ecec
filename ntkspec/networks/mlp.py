"""Fully connected networks: in NTK parameterisation, and in the paper's standard one."""

import functools
import itertools
from collections.abc import Callable
from dataclasses import MISSING, dataclass, fields
from typing import Any

import jax
import jax.numpy as jnp

from ntkspec.backend.arrays import Array, Scalar
from ntkspec.backend.precision import is_traced
from ntkspec.boundary import arguments, memory
from ntkspec.kernels import activations
from ntkspec.kernels.functions import Elementwise
from ntkspec.kernels.kernel import Kernel
from ntkspec.kernels.profile import Profile
from ntkspec.kernels.stack import Stack

MAX_DEPTH = 1000
DEFAULT_SLOPE = 0.01

Layers = list[dict[str, jax.Array]]


def describe(network: Any) -> str:
    """A dataclass's constructor call, without the arguments that have their default."""
    parts = []
    for field in fields(network):
        value = getattr(network, field.name)
        if not callable(value) and is_traced(value):
            parts.append(f"{field.name}=…")
        elif field.default is MISSING or value != field.default:
            text = f"{value:.6g}" if isinstance(value, float) else repr(value)
            parts.append(f"{field.name}={getattr(value, '__name__', text)}")
    return f"{type(network).__name__}({', '.join(parts)})"


def normal(key: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """Standard normals in the default dtype, the same ones in float32 and in float64."""
    return jax.random.normal(key, shape, jnp.float32).astype(float)


@dataclass(frozen=True)
class MLP:
    """A fully connected network, all of whose layers are trained.

    The first pre-activation has covariance w_std² x·x′ + b_std² in every dimension. The inputs may
    be any rows; a spectrum by degree is that of unit ones. `w_std`, `b_std`, `negative_slope` and
    whatever the activation closes over may be traced, to differentiate `project` in them.

    Args:
        depth: The number of hidden layers, at most 1000.
        activation: "relu", "leaky_relu", "abs", "erf", "gelu", "sin", "tanh", "sigmoid", "silu",
            "softplus", "relu2" (ReLU squared), "elu", "selu", or a function, which may have up to
            four kinks. One that equals a named activation gets the same kernel. `jax.nn.gelu`
            equals "gelu" only with `approximate=False`.
        w_std: The weights' standard deviation, times √fan-in.
        b_std: The biases' multiplier. 0 means that there are none.
        bias_init: "normal", or "zero" for biases that start at zero, and so add to the NTK but
            not to the NNGP.
        residual: Whether each hidden layer after the first is h ← h + Dense(φ(h)).
        negative_slope: The slope of "leaky_relu" below zero, in [0, 1).
        outputs: The number of outputs.

    Example:
        >>> round(float(ns.MLP(depth=3).ntk(1.0)), 12)
        8.0
    """

    depth: int
    activation: str | Elementwise = "relu"
    w_std: Scalar = 2**0.5
    b_std: Scalar = 0.0
    bias_init: str = "normal"
    residual: bool = False
    negative_slope: Scalar = DEFAULT_SLOPE
    outputs: int = 1

    def __post_init__(self) -> None:
        put = functools.partial(object.__setattr__, self)
        put("depth", arguments.integer("depth", self.depth, 1, MAX_DEPTH))
        if not callable(self.activation):
            put("activation", arguments.choice("activation", self.activation, activations.NAMES))
        for name in ("w_std", "b_std"):
            if not is_traced(getattr(self, name)):
                put(name, arguments.number(name, getattr(self, name), zero=name == "b_std"))
        put("bias_init", arguments.choice("bias_init", self.bias_init, ("normal", "zero")))
        put("residual", arguments.flag("residual", self.residual))
        if not is_traced(self.negative_slope):
            slope = arguments.number("negative_slope", self.negative_slope, zero=True, below=1)
            put("negative_slope", slope)
            if slope != DEFAULT_SLOPE and self.activation != "leaky_relu":
                raise ValueError("negative_slope applies to activation='leaky_relu' only")
        put("outputs", arguments.integer("outputs", self.outputs, 1))

    __repr__ = describe

    @property
    def ntk(self) -> Kernel:
        """The neural tangent kernel at infinite width. Each output has it, and they do not mix."""
        return self._kernel("ntk")

    @property
    def nngp(self) -> Kernel:
        """An output's covariance at the start, at infinite width and without centring."""
        return self._kernel("nngp")

    def _kernel(self, get: str) -> Kernel:
        return Kernel(f"{self}.{get}", functools.partial(self._profile, get))

    def _profile(self, get: str) -> Profile:
        activation = activations.lookup(self.activation, self.negative_slope)
        stack = Stack(
            activation=activation,
            depth=self.depth,
            residual=self.residual,
            zero_bias=self.bias_init == "zero",
            get=get,
            w_std=self.w_std,
            b_std=self.b_std,
            negative_slope=activation.negative_slope,
        )
        return stack.profile(f"{self}.{get}")

    def init(self, key: jax.Array, input_dim: int, width: int) -> list[dict[str, jax.Array]]:
        """Standard normal parameters of the finite network.

        Returns:
            A dict for each of the depth + 1 layers: "w", of shape (inputs, units), and if there is
            a bias "b", of shape (units,).
        """
        sizes = [input_dim, *[arguments.integer("width", width, 1)] * self.depth, self.outputs]
        layers = []
        for i, layer_key in enumerate(jax.random.split(key, self.depth + 1)):
            w_key, b_key = jax.random.split(layer_key)
            layer = {"w": normal(w_key, (sizes[i], sizes[i + 1]))}
            if is_traced(self.b_std) or self.b_std > 0:
                layer["b"] = normal(b_key, (sizes[i + 1],)) * (self.bias_init != "zero")
            layers.append(layer)
        return layers

    def apply(self, params: list[dict[str, jax.Array]], x: Array) -> jax.Array:
        """The finite network's outputs.

        Returns:
            An array of shape (points,) for one output, and else (points, outputs).
        """

        def dense(layer: dict[str, jax.Array], h: Array, fan_in: int) -> jax.Array:
            out = (h @ layer["w"]) * (self.w_std / fan_in**0.5)
            return out + self.b_std * layer["b"][None] if "b" in layer else out

        phi = activations.function_of(self.activation, self.negative_slope)
        h = dense(params[0], x, 1)
        for layer in params[1:-1]:
            update = dense(layer, phi(h), h.shape[1])
            h = h + update if self.residual else update
        outputs = dense(params[-1], phi(h), h.shape[1])
        return outputs[:, 0] if self.outputs == 1 else outputs


def standard_mlp(
    depth: int, width: int, *, residual: bool = False
) -> tuple[Callable[[jax.Array, jax.Array], Layers], Callable[[Layers, jax.Array], jax.Array]]:
    """`(init, apply)` of a ReLU network in standard parameterisation, for `train` and `sweep`.

    Weights and biases start uniform, with standard deviation 1/√(3 fan-in). Such a network has no
    kernel that is free of its width; `empirical_spectrum` gives that of one width.

    Args:
        depth: The number of hidden layers.
        width: The units in each.
        residual: Whether each hidden layer after the first is h ← h + ReLU(Wh + b).

    Returns:
        `init(key, x)`, which gives a dict per layer; and `apply(params, x)`, which gives outputs of
        shape (points,).

    Example:
        >>> ns.empirical_kernel(ns.standard_mlp(5, 32), ns.Sphere(1).sample(3)).shape
        (3, 3)
    """
    depth = arguments.integer("depth", depth, 1, MAX_DEPTH)
    width, residual = arguments.integer("width", width, 1), arguments.flag("residual", residual)
    memory.require(80.0 * width * (3 + (depth - 1) * width), f"width={width:,}", "lower it")

    def init(key: jax.Array, x: jax.Array) -> Layers:
        sizes = itertools.pairwise([x.shape[1], *[width] * depth, 1])
        layers = []
        for layer_key, (fan_in, fan_out) in zip(
            jax.random.split(key, depth + 1), sizes, strict=True
        ):
            both = (
                jax.random.uniform(layer_key, (fan_in + 1, fan_out), jnp.float32, -1, 1)
                / fan_in**0.5
            )
            layers.append({"w": both[1:], "b": both[:1]})
        return layers

    def apply(params: Layers, x: jax.Array) -> jax.Array:
        h = jax.nn.relu(x @ params[0]["w"] + params[0]["b"])
        for layer in params[1:-1]:
            update = jax.nn.relu(h @ layer["w"] + layer["b"])
            h = h + update if residual else update
        return (h @ params[-1]["w"] + params[-1]["b"])[:, 0]

    return init, apply
