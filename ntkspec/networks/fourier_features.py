"""Fourier features in front of a network (Tancik et al., 2020)."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ntkspec import arguments
from ntkspec.domains import Torus
from ntkspec.networks.kernel import Kernel, gram_in_blocks
from ntkspec.networks.mlp import MLP
from ntkspec.networks.two_layer import TwoLayerReLU
from ntkspec.precision import is_traced


@dataclass(frozen=True, eq=False)
class FourierFeatures:
    """A network on [0, 1)^d that sees γ(v) = [a_j cos 2πb_j·v, a_j sin 2πb_j·v] / ‖a‖.

    γ(v) is a unit vector, and the network's kernels become functions of the offset v − v′.

    Args:
        network: The `MLP` or `TwoLayerReLU` behind the features.
        frequencies: The b_j, of shape (features,) on `Torus(1)` or (features, 2) on `Torus(2)`.
            A spectrum needs whole numbers.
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
        b = arguments.real_array("frequencies", self.frequencies)
        b = (b.reshape(-1, 1) if b.ndim < 2 else b).copy()
        if b.ndim != 2 or b.shape[1] > 2 or not b.size:
            raise ValueError(
                f"frequencies has shape {b.shape}: it needs (features,) or (features, 2)"
            )
        a = np.ones(len(b)) if self.amplitudes is None else self.amplitudes
        if not is_traced(a):
            a = arguments.vector("amplitudes", a, len(b), per="frequency").copy()
            if not a.any():
                raise ValueError("amplitudes are all zero: at least one must not be")
            a.flags.writeable = False
        b.flags.writeable = False
        object.__setattr__(self, "frequencies", b)
        object.__setattr__(self, "amplitudes", a)

    def __repr__(self) -> str:
        count = len(self.frequencies)
        return f"FourierFeatures({self.network}, {count} frequenc{'y' if count == 1 else 'ies'})"

    @property
    def domain(self) -> Torus:
        """The torus that the inputs lie on."""
        return Torus(self.frequencies.shape[1])

    @property
    def _shares(self) -> Any:
        return self.amplitudes**2 / (self.amplitudes**2).sum()

    def features(self, v: Any) -> np.ndarray:
        """γ(v), of shape (points, 2 · features)."""
        phases = 2 * np.pi * (self.domain._points(v) @ self.frequencies.T % 1)
        a = self.amplitudes / np.linalg.norm(self.amplitudes)
        return np.hstack([a * np.cos(phases), a * np.sin(phases)])

    @property
    def ntk(self) -> "TorusKernel":
        """The neural tangent kernel at infinite width."""
        return TorusKernel(f"{self}.ntk", self.network.ntk, self)

    @property
    def nngp(self) -> "TorusKernel":
        """The output's covariance at the start, without centring."""
        return TorusKernel(f"{self}.nngp", self.network.nngp, self)


@dataclass(frozen=True, eq=False)
class TorusKernel:
    """K(Σ a_j² cos 2πb_j·(v − v′) / ‖a‖²): the kernel of a network behind Fourier features."""

    name: str
    _base: Kernel
    _encoding: FourierFeatures

    def __repr__(self) -> str:
        return f"Kernel({self.name})"

    def _cosines(self, offsets: Any, xp: Any) -> Any:
        # Written with sines, the cosine is exactly 1 wherever the features coincide.
        turns = offsets @ self._encoding.frequencies.T.astype(offsets.dtype)
        return 1 - 2 * xp.sin(xp.pi * (turns - xp.round(turns))) ** 2 @ self._encoding._shares

    def __call__(self, offsets: Any) -> Any:
        """The kernel at offsets v − v′: of any shape on `Torus(1)`, and (…, 2) on `Torus(2)`."""
        traced = is_traced(offsets) or is_traced(self._encoding.amplitudes)
        v = jnp.asarray(offsets, float) if traced else arguments.real_array("offsets", offsets)
        d = self._encoding.domain.d
        if d == 2 and v.shape[-1:] != (2,):
            raise ValueError(f"offsets has shape {v.shape}: Torus(2) needs (..., 2)")
        shape = v.shape[:-1] if d == 2 or (v.ndim == 2 and v.shape[1] == 1) else v.shape
        rows: Any = v.reshape(-1, d)
        if traced:
            with jax.default_matmul_precision("highest"):
                return self._base(self._cosines(rows, jnp).reshape(shape))
        return self._base(self._cosines_in_blocks(rows).reshape(shape))

    def _cosines_in_blocks(self, offsets: np.ndarray) -> np.ndarray:
        blocks = np.array_split(
            offsets, 1 + offsets.size * len(self._encoding.frequencies) // 2**22
        )
        return np.clip(np.concatenate([self._cosines(block, np) for block in blocks]), -1, 1)

    def _embed(self, v: Any) -> np.ndarray:
        return self._encoding.features(v)

    def _values(self, t: np.ndarray) -> np.ndarray:
        return self._base._values(t)

    def gram(self, x1: Any, x2: Any = None) -> np.ndarray:
        """The matrix K(x1_i − x2_j), for points of the torus. `x2` defaults to `x1`."""
        rows = self._embed(x1)
        return gram_in_blocks(self._values, rows, rows if x2 is None else self._embed(x2))
