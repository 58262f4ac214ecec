"""Fourier features in front of a network (Tancik et al., 2020)."""

from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from ntkspec.backend.arrays import Array
from ntkspec.backend.precision import is_traced
from ntkspec.boundary import arguments
from ntkspec.domains import Torus
from ntkspec.kernels.torus import Encoding, TorusKernel
from ntkspec.networks.mlp import MLP
from ntkspec.networks.two_layer import TwoLayerReLU


@dataclass(frozen=True, eq=False)
class FourierFeatures:
    """A network on [0, 1)^d that sees γ(v) = [a_j cos 2πb_j·v, a_j sin 2πb_j·v] / ‖a‖.

    γ(v) is a unit vector, and the network's kernels become functions of the offset v − v′.

    Args:
        network: The `MLP` or `TwoLayerReLU` behind the features.
        frequencies: The b_j, of shape (features,) on `Torus(1)` or (features, d) on `Torus(d)`.
            A spectrum by frequency needs whole numbers, and d = 1 or 2.
        amplitudes: The a_j; equal by default. They may be traced, for `project`.

    Example:
        >>> net = ns.FourierFeatures(ns.TwoLayerReLU(), [2, 4], [1.0, 0.5])
        >>> ns.spectrum(net.ntk, ns.Torus(1), max_degree=3).null.tolist()
        [False, True, False, True]
    """

    network: MLP | TwoLayerReLU
    frequencies: Any
    amplitudes: Any = None

    def __post_init__(self) -> None:
        if not isinstance(self.network, MLP | TwoLayerReLU):
            raise TypeError(f"network={self.network!r} must be an MLP or a TwoLayerReLU")
        b = _frozen("frequencies", self.frequencies)
        b = b.reshape(-1, 1) if b.ndim < 2 else b
        if b.ndim != 2 or not b.size:
            raise ValueError(
                f"frequencies has shape {b.shape}: it needs (features,) or (features, d)"
            )
        a = _frozen("amplitudes", np.ones(len(b)) if self.amplitudes is None else self.amplitudes)
        if a.shape not in ((len(b),), (len(b), 1)):
            raise ValueError(
                f"amplitudes has shape {a.shape}: it needs ({len(b)},), a value per frequency"
            )
        if not is_traced(a) and not a.any():
            raise ValueError("amplitudes are all zero: at least one must not be")
        object.__setattr__(self, "frequencies", b)
        object.__setattr__(self, "amplitudes", a.reshape(len(b)))

    def __repr__(self) -> str:
        count = len(self.frequencies)
        return f"FourierFeatures({self.network}, {count} frequenc{'y' if count == 1 else 'ies'})"

    @property
    def _encoding(self) -> Encoding:
        return Encoding(self.frequencies, self.amplitudes)

    @property
    def domain(self) -> Torus:
        """The torus that the inputs lie on."""
        return self._encoding.domain

    def features(self, v: ArrayLike) -> np.ndarray:
        """The features γ(v) of points of the torus.

        Returns:
            An array of shape (points, 2 · features).
        """
        return self._encoding.features(v)

    @property
    def ntk(self) -> TorusKernel:
        """The neural tangent kernel at infinite width."""
        return TorusKernel(f"{self}.ntk", self.network.ntk, self._encoding)

    @property
    def nngp(self) -> TorusKernel:
        """The output's covariance at the start, without centring."""
        return TorusKernel(f"{self}.nngp", self.network.nngp, self._encoding)


def _frozen(name: str, values: ArrayLike) -> Array:
    """A checked copy that cannot be changed; or, of traced values, a traced array."""
    if is_traced(values):
        return jnp.asarray(values, float)
    array = arguments.real_array(name, values).copy()
    array.flags.writeable = False
    return array
