"""`Kernel`: a kernel that depends on the cosine between two unit vectors."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from ntkspec.backend.arrays import Array, Scalar
from ntkspec.backend.precision import is_traced
from ntkspec.boundary import arguments
from ntkspec.domains.points import LENGTH_TOLERANCE
from ntkspec.kernels import stax_profile
from ntkspec.kernels.formula import Gaussian, Laplace
from ntkspec.kernels.functions import Elementwise
from ntkspec.kernels.pairs import Pairs
from ntkspec.kernels.profile import Profile
from ntkspec.kernels.tangents import KernelFn, Layer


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
    # Each public call asks anew, because a user's activation may have changed since the last.
    profile: Callable[[], Profile]

    def __repr__(self) -> str:
        return f"Kernel({self.name})"

    def __call__(self, t: ArrayLike) -> Any:
        """K at cosines of any shape: in NumPy's float64, or traced under jit, vmap and grad.

        Where K has an infinite slope, as a ReLU network's NTK has at t = 1, its gradient is as
        large as at the nearest cosines, but finite.

        Returns:
            An array of the shape of `t`.
        """
        profile = self.profile()
        if not is_traced(t):
            cosine = arguments.real_array("t", t)
            if cosine.size and np.abs(cosine).max() > 1 + 2 * LENGTH_TOLERANCE:
                hint = "pass the products of unit vectors"
                if profile.any_rows:
                    hint += "; for rows of other lengths, use gram(x)"
                raise ValueError(f"t={cosine.flat[np.abs(cosine).argmax()]:g} is no cosine: {hint}")
            try:
                return profile.values(np.clip(cosine, -1, 1))[()]
            except jax.errors.TracerArrayConversionError:
                pass  # The kernel's own parameters are traced.
        return profile.traced(jnp.asarray(t))

    def gram(self, x1: ArrayLike, x2: ArrayLike | None = None) -> Array:
        """The matrix K(x1_i, x2_j). `x2` defaults to `x1`.

        The rows must be unit vectors, except for the kernels of an `MLP`, which take any. Under
        jit, vmap and grad the result is traced.

        Returns:
            An array of shape (len(x1), len(x2)).
        """
        profile = self.profile()
        if not is_traced(x1, x2):
            return Pairs.of(profile, x1, x2).matrix()
        rows = [jnp.asarray(x, float) for x in (x1, x1 if x2 is None else x2)]
        if profile.any_rows:
            return profile.any_rows.traced(*rows)
        a, b = (x / jnp.linalg.norm(x, axis=1, keepdims=True) for x in rows)
        return profile.traced(jnp.inner(a, b, precision="highest"), stationary=True)

    @classmethod
    def of(cls, profile: Profile) -> "Kernel":
        """The kernel with a profile that does not change.

        :meta private:
        """
        return cls(profile.name, functools.partial(_itself, profile))

    @classmethod
    def from_function(
        cls, function: Elementwise, *, name: str | None = None, uncertainty: float = 0.0
    ) -> "Kernel":
        """A kernel from any function of the cosine, written with NumPy, `math` or `jax.numpy`.

        Args:
            function: K(t) for −1 ≤ t ≤ 1. To be traced, it must use `jax.numpy`.
            name: A label for tables and plots.
            uncertainty: A bound on the error of its values, if that is more than rounding.

        Returns:
            The kernel, whose spectrum comes from quadrature.
        """
        if not callable(function):
            raise TypeError(f"function={function!r} must be a function of the cosine")
        called = getattr(function, "__name__", None) or getattr(function, "name", "<lambda>")
        label = str(name or ("K" if called == "<lambda>" else called))
        bound = arguments.number("uncertainty", uncertainty, zero=True)
        everywhere = functools.partial(np.full_like, fill_value=bound)
        return cls.of(Profile(label, function, uncertainty=everywhere if bound else None))

    @classmethod
    def from_stax(
        cls,
        kernel_fn: KernelFn | Layer,
        input_dim: int,
        get: str = "ntk",
        radius: Scalar = 1.0,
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

        Returns:
            The kernel, whose spectrum comes from quadrature.

        Raises:
            ValueError: If the kernel is no function of the cosine, as with convolution, pooling
                or dropout. `sample_spectrum` takes those.
        """
        if isinstance(kernel_fn, tuple) and len(kernel_fn) == 3:
            kernel_fn = kernel_fn[2]
        if not callable(kernel_fn):
            raise TypeError(f"kernel_fn={kernel_fn!r} must come from ns.stax")
        source = stax_profile.StaxKernel(
            kernel_fn=kernel_fn,
            get=arguments.choice("get", get, ("ntk", "nngp")),
            input_dim=arguments.integer("input_dim", input_dim, 2, 10**5),
            radius=radius if is_traced(radius) else arguments.number("radius", radius),
        )
        bound = arguments.number("uncertainty", uncertainty, zero=True)
        return cls.of(stax_profile.profile(source, str(name or f"stax {source.get}"), bound))

    @classmethod
    def laplace(cls, bandwidth: Scalar = 1.0) -> "Kernel":
        """The Laplace kernel exp(−‖x − x′‖ / bandwidth). It decays like a ReLU network's NTK.

        Returns:
            The kernel, for unit vectors.
        """
        return cls._classical(Laplace, bandwidth)

    @classmethod
    def gaussian(cls, bandwidth: Scalar = 1.0) -> "Kernel":
        """The Gaussian kernel exp(−‖x − x′‖² / (2 bandwidth²)).

        Returns:
            The kernel, for unit vectors.
        """
        return cls._classical(Gaussian, bandwidth)

    @classmethod
    def _classical(cls, family: type[Laplace | Gaussian], bandwidth: Scalar) -> "Kernel":
        traced = is_traced(bandwidth)
        formula = family(bandwidth if traced else arguments.number("bandwidth", bandwidth))
        ends = functools.partial(formula.ends, jnp if traced else np)
        profile = Profile(
            name=family.__name__ if traced else f"{family.__name__}({formula.bandwidth:g})",
            function=functools.partial(formula.value, xp=jnp),
            block_sizes=(4096,),
            ends=ends if formula.cuts() else None,
            formula=None if traced else formula,
            positive=True,
        )
        return cls.of(profile)


def _itself(profile: Profile) -> Profile:
    """In place of a lambda, which could not be pickled."""
    return profile
