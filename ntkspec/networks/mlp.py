"""Fully connected networks in NTK parameterisation."""

import functools
from collections.abc import Callable
from dataclasses import MISSING, dataclass, fields
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ntkspec import arguments
from ntkspec.networks import activations, hermite, tangents
from ntkspec.networks.formula import ALL_POWERS, EVEN_POWERS, ODD_POWERS, Powers
from ntkspec.networks.kernel import Kernel, in_blocks
from ntkspec.networks.recursion import Recursion
from ntkspec.networks.tangents import stax
from ntkspec.precision import float64, is_traced

MAX_DEPTH = 1000
BLOCK_SIZES = (2048, 2**17)


def describe(network: Any) -> str:
    """A dataclass's constructor call, without the arguments that have their default."""
    parts = []
    for field in fields(network):
        value = getattr(network, field.name)
        if is_traced(value):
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
    """A fully connected network with one output, all of whose layers are trained.

    On unit inputs the first pre-activation has covariance w_std² t + b_std² in every dimension.
    `w_std` and `b_std` may be traced, to differentiate `project` in them.

    Args:
        depth: The number of hidden layers, at most 1000.
        activation: "relu", "leaky_relu", "abs", "erf", "gelu", "sin", "tanh", or a function.
        w_std: The weights' standard deviation, times √fan-in.
        b_std: The biases' multiplier. 0 means that there are none.
        bias_init: "normal", or "zero" for biases that start at zero, and so add to the NTK but
            not to the NNGP.
        residual: Whether each hidden layer after the first is h ← h + Dense(φ(h)).
        negative_slope: The slope of "leaky_relu" below zero, in [0, 1).

    Example:
        >>> round(float(ns.MLP(depth=3).ntk(1.0)), 12)
        8.0
    """

    depth: int
    activation: str | Callable[[Any], Any] = "relu"
    w_std: Any = 2**0.5
    b_std: Any = 0.0
    bias_init: str = "normal"
    residual: bool = False
    negative_slope: float = 0.01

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
        slope = arguments.number("negative_slope", self.negative_slope, zero=True, below=1)
        put("negative_slope", slope)

    __repr__ = describe

    @property
    def _activation(self) -> activations.Activation:
        return activations.lookup(self.activation, self.negative_slope)

    @property
    def ntk(self) -> Kernel:
        """The neural tangent kernel at infinite width."""
        return self._kernel("ntk")

    @property
    def nngp(self) -> Kernel:
        """The output's covariance at the start, at infinite width and without centring."""
        return self._kernel("nngp")

    def _kernel(self, get: str) -> Kernel:
        activation, zero_bias = self._activation, self.bias_init == "zero"
        layout = _Layout(activation, self.depth, self.residual, zero_bias, get)
        function = functools.partial(_infinite_width, layout, self.w_std, self.b_std)
        name = f"{self}.{get}"
        traced = is_traced(self.w_std) or is_traced(self.b_std)
        if traced and activation.dual != "kinked":
            return Kernel(name, function, BLOCK_SIZES)
        if activation.dual is None:
            bound = functools.partial(_numerical_error, function)
            return Kernel(
                name, function, BLOCK_SIZES, _powers=self._powers(get), _uncertainty=bound
            )
        formula = Recursion(
            activation.dual,
            activation.negative_slope,
            self.depth,
            w_var=self.w_std**2,
            b_var=0.0 if zero_bias else self.b_std**2,
            b_gain=self.b_std**2,
            residual=self.residual,
            get=get,
        )
        if traced:
            return Kernel(name, function, BLOCK_SIZES, formula.traced_ends)
        return Kernel(name, function, BLOCK_SIZES, formula.ends, formula, self._powers(get))

    def _powers(self, get: str) -> Powers:
        """A bias mixes the parities; without one, they follow from the activation's symmetry."""
        if self.b_std > 0 and (get == "ntk" or self.bias_init == "normal"):
            return ALL_POWERS
        own = self._activation.powers
        kept = own == ODD_POWERS or (own == EVEN_POWERS and not self.residual)
        return own if kept or self.depth == 1 else ALL_POWERS

    def init(self, key: jax.Array, input_dim: int, width: int) -> list[dict[str, jax.Array]]:
        """Standard normal parameters of the finite network, a dict per layer."""
        sizes = [input_dim, *[arguments.integer("width", width, 1)] * self.depth, 1]
        layers = []
        for i, layer_key in enumerate(jax.random.split(key, self.depth + 1)):
            w_key, b_key = jax.random.split(layer_key)
            layer = {"w": normal(w_key, (sizes[i], sizes[i + 1]))}
            if self.b_std > 0:
                layer["b"] = normal(b_key, (sizes[i + 1],)) * (self.bias_init != "zero")
            layers.append(layer)
        return layers

    def apply(self, params: list[dict[str, jax.Array]], x: jax.Array) -> jax.Array:
        """The finite network's outputs, (points,), for unit rows `x`."""

        def dense(layer: dict[str, jax.Array], h: jax.Array, fan_in: int) -> jax.Array:
            out = (h @ layer["w"]) * (self.w_std / fan_in**0.5)
            return out + self.b_std * layer["b"][None] if "b" in layer else out

        phi = self._activation.function
        h = dense(params[0], x, 1)
        for layer in params[1:-1]:
            update = dense(layer, phi(h), h.shape[1])
            h = h + update if self.residual else update
        return dense(params[-1], phi(h), h.shape[1])[:, 0]


class _Layout(NamedTuple):
    """All that a kernel is compiled for. The two scales are not among it."""

    activation: activations.Activation
    depth: int
    residual: bool
    zero_bias: bool
    get: str


@functools.partial(jax.jit, static_argnums=0)
@tangents.trusted()
def _infinite_width(
    layout: _Layout, w_std: Any, b_std: Any, t: jax.Array, how: hermite.Resolution = hermite.FINE
) -> jax.Array:
    """The kernel at the cosines `t`, from neural-tangents."""
    w_std, b_std, how = jax.tree.map(lambda v: jnp.asarray(v, t.dtype), (w_std, b_std, how))

    def dense(scale: jax.Array) -> Any:
        if not layout.zero_bias:
            return stax.Dense(1, scale, b_std)
        # Only the standard parameterisation has a bias that starts at zero and is trained.
        bias = stax.serial(
            stax.Dense(1, 0.0, None),
            stax.Dense(1, 0.0, 0.0, parameterization="standard"),
            stax.Dense(1, b_std, None),
        )
        return tangents.summed(stax.Dense(1, scale, None), bias)

    make = layout.activation.layer
    phi = make() if make else hermite.layer(layout.activation.function, how)
    readout = block = stax.serial(phi, dense(w_std))
    if layout.residual:
        block = tangents.summed(stax.Identity(), block)
    # The points lie in a plane, so neural-tangents divides their products by 2.
    first = tangents.at_cosines(dense(w_std * 2**0.5)[2], t, None)
    names = ("nngp", "ntk", "cov1", "cov2")

    def deeper(arrays: dict[str, jax.Array], _: None) -> tuple[dict[str, jax.Array], None]:
        result = block[2](first.replace(**arrays))
        return {name: getattr(result, name) for name in names}, None

    start = {name: getattr(first, name) for name in names}
    arrays, _ = jax.lax.scan(deeper, start, length=layout.depth - 1)
    return getattr(readout[2](first.replace(**arrays)), layout.get)[0]


def _numerical_error(function: Callable[..., jax.Array], t: np.ndarray) -> np.ndarray:
    """A bound on the error of a kernel whose activation is integrated numerically."""
    both = np.concatenate([t.ravel(), np.abs(t).ravel(), [1.0]])
    with float64():
        fine, *rough = (
            in_blocks(functools.partial(function, how=how), both, BLOCK_SIZES[:1])
            for how in (hermite.FINE, *hermite.ROUGH)
        )
    # The terms left out may cancel at a negative cosine, but not at its mirror image.
    spread = (hermite.MARGINS @ np.abs(np.array(rough) - fine))[:-1].reshape(2, *t.shape)
    return spread.max(axis=0) + 1e-14 * abs(fine[-1])
