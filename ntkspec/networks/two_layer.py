"""The two-layer ReLU network of Basri et al. (2019)."""

import functools
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp

from ntkspec.backend.arrays import Array, Scalar
from ntkspec.backend.precision import is_traced
from ntkspec.boundary import arguments
from ntkspec.kernels import tangents
from ntkspec.kernels.formula import ALL_POWERS, EVEN_AND_LINEAR
from ntkspec.kernels.kernel import Kernel
from ntkspec.kernels.profile import Profile
from ntkspec.kernels.recursion import Recursion
from ntkspec.kernels.stack import BLOCK_SIZES
from ntkspec.kernels.tangents import stax
from ntkspec.networks.mlp import describe, normal


class Units(NamedTuple):
    """The weights, a column per unit, with any biases in the last row; and the untrained signs."""

    w: Array
    a: Array

    @property
    def readout(self) -> jax.Array:
        """a_r / √m."""
        return jax.lax.stop_gradient(self.a) * len(self.a) ** -0.5


@dataclass(frozen=True)
class TwoLayerReLU:
    """f(x) = m^(−1/2) Σ a_r max(w_r·x, 0), with random, fixed signs a_r and only w trained.

    With t = cos θ, its NTK is t (π − θ) / 2π without bias and (t + 1)(π − θ) / 4π with it.

    Args:
        bias: Whether x becomes (x, 1)/√2. The last weight then starts at zero.
        w_std: The weights' standard deviation at the start, the paper's κ. The NTK is free of it.

    Example:
        >>> s = ns.spectrum(ns.TwoLayerReLU(bias=False).ntk, ns.Sphere(2), max_degree=3)
        >>> (768 * s.eigenvalues).round(9)
        array([48., 64., 21.,  0.])
    """

    bias: bool = True
    w_std: Scalar = 1.0

    def __post_init__(self) -> None:
        object.__setattr__(self, "bias", arguments.flag("bias", self.bias))
        if not is_traced(self.w_std):
            object.__setattr__(self, "w_std", arguments.number("w_std", self.w_std))

    __repr__ = describe

    @property
    def ntk(self) -> Kernel:
        """The neural tangent kernel at infinite width."""
        return self._kernel("ntk", 1.0)

    @property
    def nngp(self) -> Kernel:
        """The output's covariance at the start, without centring."""
        return self._kernel("nngp", self.w_std**2)

    def _kernel(self, get: str, scale: Scalar) -> Kernel:
        share = 0.5 if self.bias else 1.0
        formula = Recursion(
            activation="kinked",
            negative_slope=0.0,
            depth=1,
            w_var=scale * share,
            b_var=0.0,
            b_gain=1 - share,
            residual=False,
            get=get,
            fixed_readout=True,
        )
        traced = is_traced(scale)
        profile = Profile(
            name=f"{self}.{get}",
            function=functools.partial(_infinite_width, self.bias, get, scale),
            block_sizes=BLOCK_SIZES,
            ends=formula.traced_ends if traced else formula.ends,
            formula=None if traced else formula,
            powers=ALL_POWERS if self.bias and get == "ntk" else EVEN_AND_LINEAR,
            positive=True,
            get=get,
        )
        return Kernel.of(profile)

    def init(self, key: jax.Array, input_dim: int, width: int) -> Units:
        """The finite network's parameters.

        Returns:
            A named tuple of the weights `w`, (input_dim, width), with one more row for a bias; and
            the signs `a`, (width,).
        """
        draws = normal(key, (input_dim + 1, arguments.integer("width", width, 1)))
        w = jnp.pad(self.w_std * draws[1:], ((0, int(self.bias)), (0, 0)))
        return Units(w, jnp.copysign(1, draws[0]))

    def lift(self, x: Array) -> Array:
        """The inputs as the weights see them.

        :meta private:
        """
        return jnp.pad(x, ((0, 0), (0, 1)), constant_values=1) * 0.5**0.5 if self.bias else x

    def apply(self, params: Units, x: jax.Array) -> jax.Array:
        """The finite network's outputs for unit rows `x`.

        Returns:
            An array of shape (points,).
        """
        return jax.nn.relu(self.lift(x) @ params.w) @ params.readout


@functools.partial(jax.jit, static_argnums=(0, 1))
def _infinite_width(bias: bool, get: str, scale: Scalar, t: jax.Array) -> jax.Array:
    """The kernel from neural-tangents, where the first layer's share of the NTK is ntk − nngp."""
    if bias:
        first = stax.Dense(1, 2**0.5, 0.0, parameterization="standard")
        last = stax.Dense(1, 0.5**0.5)
    else:
        first, last = stax.Dense(1, 2**0.5), stax.Dense(1, 1.0)
    both = tangents.at_cosines(stax.serial(first, stax.Relu(), last)[2], t, ("ntk", "nngp"))
    return (both.ntk - both.nngp)[0] if get == "ntk" else scale * both.nngp[0]
