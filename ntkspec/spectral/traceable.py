"""`project`: eigenvalues under jit, vmap and grad."""

import jax
import jax.numpy as jnp
import numpy as np

from ntkspec.boundary import arguments
from ntkspec.domains import Domain, Hypercube, Sphere, gegenbauer
from ntkspec.kernels.kernel import Kernel
from ntkspec.kernels.profile import Profile
from ntkspec.kernels.torus import Encoding, TorusKernel
from ntkspec.spectral import fourier, walsh
from ntkspec.spectral.dispatch import require_match
from ntkspec.spectral.quadrature import scan_degrees


def project(kernel: Kernel | TorusKernel, domain: Domain, max_degree: int) -> jax.Array:
    """The eigenvalues by a fixed quadrature rule, as a JAX array that can be traced.

    They are differentiable in the numbers that the kernel was built from: a network's scales and
    slope, a bandwidth, the amplitudes of `FourierFeatures`, and whatever an activation, a stax
    layer or a `jax.numpy` kernel function closes over. They come in JAX's current default
    precision, and with no error estimate: what lies below about ε K(1) / √N_k is rounding.
    `spectrum` tells which degrees that leaves.

    Args:
        kernel: The kernel, built inside the traced function from its arguments.
        domain: A `Sphere`, a `Hypercube` or a `Torus`.
        max_degree: The highest degree; it must not be traced.

    Returns:
        An array of shape (degrees,), in the order of `domain.degrees(max_degree)`.

    Example:
        >>> import jax
        >>> def third(w_std):
        ...     return ns.project(ns.MLP(2, w_std=w_std).ntk, ns.Sphere(2), max_degree=3)[3]
        >>> round(float(jax.grad(third)(1.0) / third(1.0)), 2)  # λ grows as w_std⁶
        6.0
    """
    profile = require_match(kernel, domain)
    degrees = domain.degrees(max_degree)
    top = arguments.integer("max_degree", max_degree, 0, arguments.MAX_NUMERICAL_DEGREE)
    with jax.default_matmul_precision("highest"):
        if isinstance(kernel, TorusKernel):
            return _on_torus(profile, kernel.encoding, degrees, top)
        if isinstance(domain, Hypercube):
            t = jnp.asarray(1 - 2 * np.arange(domain.d + 1) / domain.d)
            return jnp.asarray(walsh.weights(domain.d, top)) @ profile.traced(t, stationary=True)
        assert isinstance(domain, Sphere)
        edges = gegenbauer.panel_edges(domain.d, top)
        angles, weights = gegenbauer.angle_rule(domain.d, edges[:-1], edges[1:])
        t = jnp.asarray(np.cos(angles).ravel())
        return _sums(domain.d, top, t, weights.ravel() * profile.traced(t, interior=True))


def _sums(d: int, max_degree: int, t: jax.Array, terms: jax.Array) -> jax.Array:
    return scan_degrees(d, t, 0, (t, jnp.ones_like(t)), max_degree + 1, lambda p: p @ terms)[1]


def _on_torus(profile: Profile, encoding: Encoding, degrees: np.ndarray, top: int) -> jax.Array:
    b = fourier.frequencies(encoding)
    if b.shape[1] == 1:
        edges = gegenbauer.panel_edges(1, top, max(8, int(np.abs(b).max())))
        angles, weights = (a.ravel() for a in gegenbauer.angle_rule(1, edges[:-1], edges[1:]))
        t = encoding.cosines(jnp.asarray(angles[:, None] / (2 * np.pi)), jnp)
        return _sums(
            1, top, jnp.asarray(np.cos(angles)), weights * profile.traced(t, stationary=True)
        )
    size = max(128, 16 * max(top, int(np.abs(b).max())))
    half = jnp.fft.rfft2(jnp.zeros((size, size)).at[tuple(b.T)].add(encoding.shares)).real
    half = jnp.where(1 - half < 8 * jnp.finfo(half.dtype).eps, 1, half)
    return jnp.fft.irfft2(profile.traced(half, stationary=True))[tuple(degrees.T)]
