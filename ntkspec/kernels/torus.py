"""The kernel of a network behind Fourier features."""

from dataclasses import dataclass
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from ntkspec.backend.arrays import Array
from ntkspec.backend.precision import is_traced
from ntkspec.boundary import arguments
from ntkspec.domains import Torus
from ntkspec.kernels.kernel import Kernel
from ntkspec.kernels.pairs import Pairs

ENTRIES_AT_ONCE = 2**22


@dataclass(frozen=True, eq=False)
class Encoding:
    """γ(v) = [a_j cos 2πb_j·v, a_j sin 2πb_j·v] / ‖a‖, with a row of `frequencies` per b_j."""

    frequencies: Array
    amplitudes: Array

    @property
    def domain(self) -> Torus:
        """The torus that the inputs lie on."""
        return Torus(self.frequencies.shape[1])

    @property
    def shares(self) -> Array:
        """Each feature's share a_j² / ‖a‖² of the squared amplitudes, as (features,)."""
        return self.amplitudes**2 / (self.amplitudes**2).sum()

    def features(self, v: Any, name: str = "x") -> Any:
        """γ(v), of shape (points, 2 · features); traced if anything is."""
        xp: Any = jnp if is_traced(v, self.frequencies, self.amplitudes) else np
        rows = jnp.reshape(v, (-1, self.domain.d)) if is_traced(v) else self.domain.checked(v, name)
        phases = 2 * np.pi * (rows @ self.frequencies.T % 1)
        a = self.amplitudes[None] / xp.linalg.norm(self.amplitudes)
        return xp.hstack([a * xp.cos(phases), a * xp.sin(phases)])

    def cosines(self, offsets: Array, xp: ModuleType) -> Any:
        """γ(v)·γ(v′) for rows v − v′. Written with sines, it is exactly 1 where they coincide."""
        turns = offsets @ self.frequencies.T.astype(offsets.dtype)
        return 1 - 2 * xp.sin(xp.pi * (turns - xp.round(turns))) ** 2 @ self.shares

    def cosines_in_blocks(self, offsets: np.ndarray) -> np.ndarray:
        """The same on the host, in bounded memory."""
        count = 1 + offsets.size * len(self.frequencies) // ENTRIES_AT_ONCE
        parts = [self.cosines(block, np) for block in np.array_split(offsets, count)]
        return np.clip(np.concatenate(parts), -1, 1)


@dataclass(frozen=True, eq=False)
class TorusKernel:
    """K(Σ a_j² cos 2πb_j·(v − v′) / ‖a‖²): the kernel of a network behind Fourier features."""

    name: str
    base: Kernel
    encoding: Encoding

    def __repr__(self) -> str:
        return f"Kernel({self.name})"

    def __call__(self, offsets: ArrayLike) -> Any:
        """The kernel at offsets v − v′: of any shape on `Torus(1)`, and otherwise (…, d).

        Returns:
            An array with one value for each offset.
        """
        encoding, profile, d = self.encoding, self.base.profile(), self.encoding.domain.d
        traced = is_traced(offsets, encoding.frequencies, encoding.amplitudes)
        v = jnp.asarray(offsets, float) if traced else arguments.real_array("offsets", offsets)
        if d > 1 and v.shape[-1:] != (d,):
            raise ValueError(f"offsets has shape {v.shape}: {encoding.domain} needs (..., {d})")
        shape = v.shape[:-1] if d > 1 or (v.ndim == 2 and v.shape[1] == 1) else v.shape
        if not traced:
            return self.base(encoding.cosines_in_blocks(np.reshape(v, (-1, d))).reshape(shape))
        with jax.default_matmul_precision("highest"):
            t = encoding.cosines(v.reshape(-1, d), jnp).reshape(shape)
            return profile.traced(t, stationary=True)

    def pairs(self, x1: ArrayLike, x2: ArrayLike | None = None) -> Pairs:
        """The network's kernel between the points' features.

        :meta private:
        """
        rows = self.encoding.features(x1)
        others = rows if x2 is None else self.encoding.features(x2, "x2")
        return Pairs(self.base.profile(), rows, others)

    def gram(self, x1: ArrayLike, x2: ArrayLike | None = None) -> Array:
        """The matrix K(x1_i − x2_j), for points of the torus. `x2` defaults to `x1`.

        Returns:
            An array of shape (len(x1), len(x2)).
        """
        if not is_traced(x1, x2, self.encoding.frequencies, self.encoding.amplitudes):
            return self.pairs(x1, x2).matrix()
        d = self.encoding.domain.d
        a, b = (jnp.asarray(x, float).reshape(-1, d) for x in (x1, x1 if x2 is None else x2))
        return self((a[:, None] - b[None]).reshape(-1, d)).reshape(len(a), len(b))
