"""`spectrum`: the choice of a method, and the warnings about what it found."""

import math
from typing import Any

import numpy as np

from ntkspec.backend.arrays import Scalar
from ntkspec.backend.precision import is_traced
from ntkspec.boundary import arguments
from ntkspec.boundary.arguments import MAX_NUMERICAL_DEGREE
from ntkspec.domains import Domain, Hypercube, Sphere, Torus, require_domain
from ntkspec.kernels.kernel import Kernel
from ntkspec.kernels.profile import Profile
from ntkspec.kernels.torus import TorusKernel
from ntkspec.models import libraries
from ntkspec.spectral import closed_form, fourier, quadrature, relative, walsh
from ntkspec.spectral.empirical import empirical_spectrum
from ntkspec.spectral.estimate import Estimate
from ntkspec.spectral.relative import SphereRequest
from ntkspec.spectral.result import Spectrum, warn_about

SPHERE_METHODS = ("closed_form", "series", "extended", "quadrature", "gegenbauer")


def _is_own_model(kernel: object) -> bool:
    """Whether it is a finite network that is whole without a width."""
    model = libraries.find(kernel)
    return model is not None and not model.is_built_in


def require_match(kernel: object, domain: Domain) -> Profile:
    """The kernel's function of the cosine, if the kernel and the domain belong together."""
    if _is_own_model(kernel):
        raise TypeError(
            "this needs a kernel of infinite width, and your own model has none: for its finite "
            "kernel use spectrum, or under jit and grad empirical_kernel"
        )
    if not isinstance(kernel, Kernel | TorusKernel):
        raise TypeError(
            f"kernel={kernel!r} must be a Kernel: pass a network's .ntk or .nngp, "
            "or Kernel.from_function(...) or Kernel.from_stax(...)"
        )
    require_domain(domain)
    if isinstance(kernel, TorusKernel):
        if domain != kernel.encoding.domain:
            raise ValueError(f"{kernel} lives on {kernel.encoding.domain}, not on {domain}")
        return kernel.base.profile()
    if isinstance(domain, Torus):
        raise ValueError(
            f"{domain} needs a kernel of offsets: use FourierFeatures(network, ...).ntk"
        )
    profile = kernel.profile()
    profile.check_dimension(domain.d + 1 if isinstance(domain, Sphere) else domain.d)
    return profile


def spectrum(
    kernel: Any,
    domain: Domain,
    max_degree: int,
    method: str = "auto",
    *,
    nodes: int | None = None,
    progress: bool | None = None,
) -> Spectrum:
    """The eigenvalues of a kernel, degree by degree.

    On a sphere λ_k = E[K(t) P_k(t)] under the uniform probability measure, with P_k(1) = 1. So
    Σ N_k λ_k = K(1), and `kernel.gram(x) / n` has eigenvalues near λ_k.

    Args:
        kernel: A network's `ntk` or `nngp`, or any other `Kernel`. Your own finite model gets its
            `empirical_spectrum`.
        domain: A `Sphere`, a `Hypercube`, or for Fourier features a `Torus`.
        max_degree: The highest degree: up to 20,000, or 10^6 in closed form.
        method: "auto" takes the most accurate one. The others on a sphere are "closed_form" (the
            NTK of `TwoLayerReLU`), "series" and "extended" (Laplace, Gaussian, and an `MLP` with a
            named activation other than "elu" or "selu"), "quadrature" (a Gauss rule in the angle)
            and "gegenbauer" (the plain rule in t).
        nodes: The size of the "gegenbauer" rule.
        progress: Whether a long computation shows a bar; by default it does in a terminal.

    Returns:
        The `Spectrum`. Its `eigenvalues` and `errors` have shape (degrees,), in the order of
        `domain.degrees(max_degree)`.

    Warns:
        SpectrumWarning: If some degrees are unresolved, or negative.

    Example:
        >>> s = ns.spectrum(ns.MLP(depth=3).ntk, ns.Sphere(783), max_degree=1000)
        >>> s.method, round(float(s.log_eigenvalues[1000]), 6)
        ('series', -1228.160909)
    """
    if _is_own_model(kernel):
        arguments.choice("method", method, ("auto", "empirical"), hint=" for a finite model")
        arguments.refuse("applies to a kernel, and not to a finite model", nodes=nodes)
        return empirical_spectrum(kernel, domain, max_degree)  # type: ignore[arg-type]
    profile = require_match(kernel, domain)
    degrees = domain.degrees(max_degree)
    top = int(degrees.max())
    methods = {Sphere: SPHERE_METHODS, Hypercube: ("walsh",), Torus: ("fourier",)}[type(domain)]
    method = arguments.choice("method", method, ("auto", *methods))
    if nodes is not None and method != "gegenbauer":
        raise ValueError("nodes applies to method='gegenbauer' only: the others choose their own")

    trace = _trace(profile)
    encoding = kernel.encoding if isinstance(kernel, TorusKernel) else None
    if is_traced(trace) or (encoding and is_traced(encoding.amplitudes)):
        raise TypeError("spectrum cannot run under jit, vmap or grad: use project there")
    if encoding:
        null = fourier.null(encoding, profile.powers, degrees)
        method, estimate = "fourier", fourier.eigenvalues(profile, encoding, degrees, progress)
        # No sum of the features' frequencies outweighs all of those, and 0.
        outweighing = slice(None) if top >= np.abs(encoding.frequencies).max() else None
    else:
        null = profile.powers.null(degrees)
        if isinstance(domain, Hypercube):
            method, estimate = "walsh", walsh.eigenvalues(profile, domain.d, top)
        else:
            request = SphereRequest(method, domain.d, null, float(trace), progress)
            method, estimate = _on_sphere(profile, request, nodes)
        # Without negative Taylor coefficients, the eigenvalues of each parity descend.
        outweighing = slice(-2, None) if profile.positive and top > 0 else None
    ceilings = np.logaddexp(estimate.log_size, estimate.log_error)
    result = Spectrum(
        name=kernel.name,
        domain=domain,
        method=method,
        degrees=degrees,
        null=null,
        trace=float(trace),
        log_estimate=estimate,
        log_beyond=math.inf if outweighing is None else float(ceilings[outweighing].max()),
    )
    warn_about(result, _advice(method, profile))
    return result


def _trace(kernel: Profile) -> Scalar:
    """K(1), without compiling anything where that can be avoided."""
    if (ends := kernel.exact_ends()) is not None:
        return ends[1]
    if (expansion := kernel.expansion) and expansion.variances:
        return expansion.trace()
    return Kernel.of(kernel)(1.0)


def _on_sphere(kernel: Profile, request: SphereRequest, nodes: int | None) -> tuple[str, Estimate]:
    method, d, top = request.method, request.d, len(request.null) - 1
    if method in ("auto", "closed_form") and closed_form.applies(kernel):
        return "closed_form", closed_form.eigenvalues(kernel, d, top)
    if method == "closed_form":
        raise ValueError(f"{kernel} has no closed form, as only TwoLayerReLU's NTK does")
    arguments.integer("max_degree", top, 0, MAX_NUMERICAL_DEGREE)
    if method == "gegenbauer":
        size = max(2000, 2 * top) if nodes is None else nodes
        size = arguments.integer("nodes", size, top + 2, 2 * MAX_NUMERICAL_DEGREE)
        return method, quadrature.in_cosine(kernel, d, top, size, request.progress)
    if method != "quadrature" and kernel.formula is not None:
        return relative.from_formula(kernel.formula, request)
    if method != "quadrature" and kernel.expansion is not None and kernel.expansion.variances:
        return relative.from_expansion(kernel, kernel.expansion, request)
    if method in ("auto", "quadrature"):
        return "quadrature", quadrature.in_angle(kernel, d, top, request.progress)
    raise ValueError(
        f"method={method!r} needs a formula, and {kernel} is known only by its values: "
        "use method='quadrature'"
    )


def _advice(method: str, kernel: Profile) -> str:
    if method == "fourier":
        return "features at those frequencies would raise them"
    if kernel.formula is None and kernel.expansion is None:
        return (
            "the built-in kernels that have a series, as 'relu' and 'tanh' do, reach further "
            "(jax.nn.gelu is 'gelu' only with approximate=False)"
        )
    if method in ("quadrature", "gegenbauer"):
        return "method='auto' has no cancellation"
    return "method='extended' spends more time on them"
