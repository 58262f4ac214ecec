"""Kernels that depend on the cosine between two unit vectors."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ntkspec import arguments
from ntkspec.domains.points import LENGTH_TOLERANCE, cosines, unit_rows
from ntkspec.feedback import SpectrumWarning, warn
from ntkspec.networks import tangents
from ntkspec.networks.formula import ALL_POWERS, Formula, Gaussian, Laplace, Powers
from ntkspec.precision import float64, is_traced


def in_blocks(function: Callable[..., Any], t: np.ndarray, sizes: tuple[int, ...]) -> np.ndarray:
    """Applies a jitted function in blocks of a fixed size, so that few shapes are compiled."""
    size = sizes[-1] if t.size >= sizes[-1] else sizes[0]
    padded = np.zeros((-(-t.size // size), size))
    padded.flat[: t.size] = t
    results = [function(block) for block in padded]
    return np.concatenate([np.asarray(result) for result in results])[: t.size]


def on_any_function(function: Callable[[Any], Any], t: np.ndarray) -> np.ndarray:
    """Calls a function of arrays, or failing that a function of single numbers."""

    def at(cosine: float) -> Any:
        try:
            return function(cosine)
        except (ValueError, ArithmeticError) as error:
            raise ValueError(f"the function failed at t={cosine!r}: {error}") from error

    with np.errstate(all="ignore"):
        try:
            values = function(t.copy())
        except (TypeError, ValueError):
            values = None
        if values is None or np.shape(values) != t.shape:
            values = [at(cosine) for cosine in t.tolist()]
    array = np.asarray(values)
    if array.shape != t.shape or np.iscomplexobj(array):
        raise ValueError("the function must return one real number for each that it is given")
    return array.astype(float)


def gram_in_blocks(
    values: Callable[[np.ndarray], np.ndarray], x1: np.ndarray, x2: np.ndarray
) -> np.ndarray:
    """The Gram matrix of clean unit rows, with little memory beside it."""
    if x1.shape[1] != x2.shape[1]:
        raise ValueError(f"x1 has {x1.shape[1]} coordinates and x2 has {x2.shape[1]}")
    arguments.require_memory(
        8 * len(x1) * len(x2),
        f"a Gram matrix of {len(x1):,} × {len(x2):,} points",
        "for its leading eigenpairs, use sample_spectrum(kernel, x, top=...)",
    )
    gram = np.empty((len(x1), len(x2)))
    step = max(1, 2**21 // len(x2))
    for start in range(0, len(x1), step):
        rows = slice(start, start + step)
        if x1 is x2:
            gram[rows, start:] = values(cosines(x1[rows], x2[start:]))
            gram[rows, rows] = (gram[rows, rows] + gram[rows, rows].T) / 2
            gram[start + step :, rows] = gram[rows, start + step :].T
        else:
            gram[rows] = values(cosines(x1[rows], x2))
    return gram


@dataclass(frozen=True, eq=False)
class Kernel:
    """A kernel K(t) of the cosine t = x·x′.

    Take one from a network's `ntk` or `nngp`, or build it with one of the class methods.

    Attributes:
        name: What tables and plots call it.

    Example:
        >>> ns.TwoLayerReLU().ntk([-1, 0, 1])
        array([0.   , 0.125, 0.5  ])
    """

    name: str
    _function: Callable[[Any], Any]
    _block_sizes: tuple[int, ...] = ()  # empty for a function that is not jitted
    _ends: Callable[[], Any] | None = None  # K(−1) and K(1), where `_function` is inexact
    _formula: Formula | None = None
    _powers: Powers = ALL_POWERS
    _uncertainty: Callable[[np.ndarray], np.ndarray] | None = None  # bounds `_function`'s error
    _input_dim: int | None = None

    def __repr__(self) -> str:
        return f"Kernel({self.name})"

    def __call__(self, t: Any) -> Any:
        """K at cosines of any shape: in NumPy's float64, or traced under jit, vmap and grad."""
        if not is_traced(t):
            cosine = arguments.real_array("t", t)
            if cosine.size and np.abs(cosine).max() > 1 + 2 * LENGTH_TOLERANCE:
                raise ValueError(
                    f"t={cosine.flat[np.abs(cosine).argmax()]:g} is no cosine: "
                    "normalise the points, so that their products lie in [-1, 1]"
                )
            try:
                return self._values(np.clip(cosine, -1, 1))[()]
            except jax.errors.TracerArrayConversionError:
                pass  # The kernel's own parameters are traced.
        return self._traced(jnp.asarray(t))

    def _traced(self, t: jax.Array, interior: bool = False) -> jax.Array:
        """K at traced cosines. With `interior` none is ±1, so the ends need no compiling."""
        t = jnp.clip(t.astype(jnp.result_type(t, 1.0)), -1, 1)
        try:
            values = jnp.broadcast_to(self._function(t.ravel()), t.size).reshape(t.shape)
        except (jax.errors.TracerArrayConversionError, jax.errors.ConcretizationTypeError) as error:
            raise TypeError(f"{self} cannot be traced: write it with jax.numpy") from error
        if self._ends is None or interior:
            return values
        low, high = jnp.asarray(self._ends(), values.dtype)
        return jnp.where(t == 1, high, jnp.where(t == -1, low, values))

    def _values(self, t: np.ndarray) -> np.ndarray:
        """K at float64 cosines that are known to lie in [−1, 1]."""
        flat = np.ravel(t)
        if not flat.size:
            return np.zeros(t.shape)
        with float64():
            if self._block_sizes:
                values = in_blocks(self._function, flat, self._block_sizes)
            else:
                values = on_any_function(self._function, flat)
        if self._ends is not None:
            values[flat == -1], values[flat == 1] = self._ends()
        if not np.isfinite(values).all():
            first = np.flatnonzero(~np.isfinite(values))[0]
            raise ValueError(
                f"{self} is {values[first]} at the cosine t={float(flat[first])!r}: "
                "a kernel must be finite on [-1, 1]"
            )
        return values.reshape(np.shape(t))

    def _check_dimension(self, input_dim: int) -> None:
        if self._input_dim not in (None, input_dim):
            warn(
                f"{self} was built with input_dim={self._input_dim} but is used in R^{input_dim}; "
                "neural-tangents divides x·x′ by the input dimension, so its scale may be wrong",
                SpectrumWarning,
            )

    def _embed(self, x: Any, name: str = "x") -> np.ndarray:
        rows = unit_rows(x, name)
        self._check_dimension(rows.shape[1])
        return rows

    def gram(self, x1: Any, x2: Any = None) -> np.ndarray:
        """The matrix K(x1_i·x2_j), for rows of unit vectors. `x2` defaults to `x1`."""
        rows = self._embed(x1, "x1")
        return gram_in_blocks(self._values, rows, rows if x2 is None else unit_rows(x2, "x2"))

    @classmethod
    def from_function(
        cls, function: Callable[[Any], Any], *, name: str | None = None, uncertainty: float = 0.0
    ) -> "Kernel":
        """A kernel from any function of the cosine, written with NumPy, `math` or `jax.numpy`.

        Args:
            function: K(t) for −1 ≤ t ≤ 1. To be traced, it must use `jax.numpy`.
            name: A label for tables and plots.
            uncertainty: A bound on the error of its values, if that is more than rounding.
        """
        if not callable(function):
            raise TypeError(f"function={function!r} must be a function of the cosine")
        own = getattr(function, "__name__", None) or getattr(function, "name", "<lambda>")
        label = str(name or ("K" if own == "<lambda>" else own))
        return cls(label, function, _uncertainty=_constant(uncertainty))

    @classmethod
    def from_stax(
        cls,
        kernel_fn: Any,
        input_dim: int,
        get: str = "ntk",
        radius: float = 1.0,
        *,
        name: str | None = None,
        uncertainty: float = 0.0,
    ) -> "Kernel":
        """A kernel from a neural-tangents `kernel_fn`, on inputs of one length.

        neural-tangents divides x·x′ by the input dimension. So a first layer `Dense(width, w_std)`
        has covariance w_std² t for `radius=input_dim**0.5`.

        Args:
            kernel_fn: The third item that `ns.stax.serial` returns, or all three.
            input_dim: The number of coordinates, d + 1.
            get: "ntk" or "nngp".
            radius: The inputs' length.
            name: A label for tables and plots.
            uncertainty: A bound on the error of its values, for `ElementwiseNumerical` layers.
        """
        if isinstance(kernel_fn, tuple) and len(kernel_fn) == 3:
            kernel_fn = kernel_fn[2]
        if not callable(kernel_fn):
            raise TypeError(f"kernel_fn={kernel_fn!r} must come from ns.stax")
        input_dim = arguments.integer("input_dim", input_dim, 2, 10**5)
        get = arguments.choice("get", get, ("ntk", "nngp"))
        radius = arguments.number("radius", radius)
        if not uncertainty and tangents.integrates_numerically(kernel_fn):
            warn(
                "this kernel_fn has an ElementwiseNumerical layer, whose own error a spectrum "
                "cannot see: pass uncertainty=..., or use MLP(activation=function), which has one",
                SpectrumWarning,
            )

        def function(t: jax.Array) -> jax.Array:
            return tangents.at_cosines(kernel_fn, t, get, input_dim, radius)[0]

        ends = _ends_if_isotropic(kernel_fn, get, input_dim, radius)
        return cls(
            str(name or f"stax {get}"),
            jax.jit(function),
            _block_sizes=(int(np.clip(2**24 // input_dim, 128, 2048)),),
            _ends=lambda: ends,
            _uncertainty=_constant(uncertainty),
            _input_dim=input_dim,
        )

    @classmethod
    def laplace(cls, bandwidth: float = 1.0) -> "Kernel":
        """The Laplace kernel exp(−‖x − x′‖ / bandwidth). It decays like a ReLU network's NTK."""
        return cls._classical(Laplace, bandwidth)

    @classmethod
    def gaussian(cls, bandwidth: float = 1.0) -> "Kernel":
        """The Gaussian kernel exp(−‖x − x′‖² / (2 bandwidth²))."""
        return cls._classical(Gaussian, bandwidth)

    @classmethod
    def _classical(cls, family: type[Laplace | Gaussian], bandwidth: Any) -> "Kernel":
        traced = is_traced(bandwidth)
        formula = family(bandwidth if traced else arguments.number("bandwidth", bandwidth))
        return cls(
            family.__name__ if traced else f"{family.__name__}({formula.bandwidth:g})",
            functools.partial(formula.value, xp=jnp),
            _block_sizes=(4096,),
            _formula=None if traced else formula,
        )


def _constant(uncertainty: float) -> Callable[[np.ndarray], np.ndarray] | None:
    bound = arguments.number("uncertainty", uncertainty, zero=True)
    return functools.partial(np.full_like, fill_value=bound) if bound else None


def _ends_if_isotropic(kernel_fn: Any, get: str, input_dim: int, radius: float) -> np.ndarray:
    """K(−1) and K(1), after checking that turning a pair of points leaves the kernel as it is."""
    refusal = (
        f"kernel_fn is not a function of the cosine between points of R^{input_dim}, as happens "
        "with convolution and pooling: use sample_spectrum(kernel_fn, x) on your inputs instead"
    )
    t = np.array([-1.0, 1.0, -0.6, 0.1, 0.8])
    axes = np.linalg.qr(np.random.default_rng(0).standard_normal((input_dim, 2)))[0].T
    turned = radius * np.stack([t, np.sqrt(1 - t**2)], axis=1) @ axes
    with float64(), jax.ensure_compile_time_eval(), jax.numpy_rank_promotion("allow"):
        try:
            here = np.asarray(
                tangents.at_cosines(kernel_fn, jnp.asarray(t), get, input_dim, radius)
            )
            there = np.asarray(kernel_fn(jnp.asarray(turned[1:2]), jnp.asarray(turned), get))
        except (ValueError, TypeError, IndexError, NotImplementedError, AssertionError) as error:
            raise ValueError(f"{refusal} (it raised {error!r})") from error
        if here.shape != (1, 5) or np.abs(here - there)[0, 2:].max() > 1e-7 * np.abs(here).max():
            raise ValueError(refusal)
        try:
            return np.asarray(tangents.at_ends(kernel_fn, get, input_dim, radius))
        except (TypeError, AttributeError):  # A user's wrapper may take only arrays.
            return here[0, :2]
