"""`spectrum`: the choice of a method for each degree, and the warnings about what it found."""

import math
from typing import Any, NamedTuple

import numpy as np

from ntkspec.backend.arrays import Scalar
from ntkspec.backend.precision import is_traced
from ntkspec.boundary import arguments
from ntkspec.boundary.arguments import MAX_NUMERICAL_DEGREE
from ntkspec.domains import Domain, Hypercube, Sphere, Torus, require_domain
from ntkspec.kernels.formula import Formula
from ntkspec.kernels.kernel import Kernel
from ntkspec.kernels.mehler import Expansion
from ntkspec.kernels.profile import Profile
from ntkspec.kernels.torus import TorusKernel
from ntkspec.models import libraries
from ntkspec.spectral import closed_form, composed, extended, fourier, quadrature, series, walsh
from ntkspec.spectral.empirical import empirical_spectrum
from ntkspec.spectral.extended import Truncated
from ntkspec.spectral.result import TARGET, Estimate, Spectrum, warn_about

# Below the smallest eigenvalue. Where that is only bounded from above, it takes more.
SPARE_BITS, SPARE_BITS_BELOW_LOWER_BOUND = 96, 56
FIRST_SERIES_SECONDS = 0.5  # Past this, extended precision is usually the cheaper way on.
QUADRATURE_REACH = 1e-14  # Its error in float64 is at least this share of K(1) / √N_k.

SPHERE_METHODS = ("closed_form", "series", "extended", "quadrature", "gegenbauer")


class SphereRequest(NamedTuple):
    """What is wanted on a sphere: `null` has an entry for each degree."""

    method: str
    d: int
    null: np.ndarray
    trace: float
    progress: bool | None

    @property
    def seconds(self) -> float:
        """What one pass may take."""
        return extended.SECONDS_IF_ASKED if self.method == "extended" else extended.SECONDS

    def open_degrees(self, estimate: Estimate) -> np.ndarray:
        """Those that are left for a further method."""
        if self.method == "extended":
            return ~self.null
        return ~self.null & (estimate.relative_error() > TARGET) & (self.method == "auto")


def from_formula(formula: Formula, request: SphereRequest) -> tuple[str, Estimate]:
    """The method's name and its result, for a kernel that has a formula."""
    estimate = series.eigenvalues(formula, request.d, len(request.null) - 1, request.progress)
    wanted = request.open_degrees(estimate)
    if request.method != "extended" and not wanted.any():
        return "series", estimate
    # The series gives each value's size, or a bound on it, and so the bits that it needs.
    bits = SPARE_BITS + _bits_down_to(
        np.maximum(estimate.log_size, estimate.log_error), wanted, request
    )
    return _joined(estimate, _in_extended(formula, wanted, bits, request), request)


def from_expansion(
    kernel: Profile, expansion: Expansion, request: SphereRequest
) -> tuple[str, Estimate]:
    """The same for one that has an expansion."""
    method, d, null, _, progress = request
    seconds = request.seconds if method == "series" else FIRST_SERIES_SECONDS
    estimate = composed.eigenvalues(expansion, d, null, seconds, progress)
    wanted = request.open_degrees(estimate)
    if method != "extended" and not wanted.any():
        return "series", estimate
    log_counts = Sphere(d).log_multiplicities(np.arange(len(null)))
    faintest = (estimate.log_size + log_counts)[wanted].min(initial=math.log(request.trace))
    if (short := Truncated.resolving(expansion, faintest)) is not None:
        # Deep, ordered ReLU² layers leave the series no terms, and so only an upper bound.
        sizes = np.where(estimate.sign > 0, estimate.log_size, estimate.log_error)
        bits = SPARE_BITS_BELOW_LOWER_BOUND + _bits_down_to(sizes, wanted, request)
        if (precise := _in_extended(short, wanted, bits, request, short.terms)) is not None:
            return _joined(estimate, short.with_errors(precise, log_counts), request)
    if method == "extended":
        raise ValueError(
            f"method='extended' would need too many terms of the activation's series for "
            f"max_degree={len(null) - 1}: lower it, or use method='auto'"
        )
    name = "series"
    log_reach = math.log(QUADRATURE_REACH * request.trace) - log_counts / 2
    if (estimate.log_error > log_reach)[wanted].any():
        absolute = quadrature.in_angle(kernel, d, len(null) - 1, progress)
        if (absolute.log_error < estimate.log_error)[wanted].any():
            name, estimate = "series+quadrature", estimate.or_better(absolute)
    if request.open_degrees(estimate).any():
        longer = composed.eigenvalues(expansion, d, null, request.seconds, progress)
        estimate = estimate.or_better(longer)
    return name, estimate


def _bits_down_to(logs: np.ndarray, wanted: np.ndarray, request: SphereRequest) -> int:
    """From K(1) to the smallest of the wanted values."""
    log_trace = math.log(request.trace)
    return int(
        min((log_trace - logs[wanted].min(initial=log_trace)) / math.log(2), extended.MAX_BITS)
    )


def _in_extended(
    kernel: extended.Evaluable,
    wanted: np.ndarray,
    bits: int,
    request: SphereRequest,
    terms: int = 0,
) -> Estimate | None:
    """The eigenvalues up to the last wanted one, or None if `auto` cannot afford them."""
    top = len(wanted) - 1 if request.method == "extended" else int(np.flatnonzero(wanted)[-1])

    def affordable(bits: int) -> bool:
        return extended.cost(kernel.depth, terms, request.d, top, bits) < request.seconds

    if affordable(bits) and bits <= extended.MAX_BITS:
        precise = extended.eigenvalues(
            kernel, request.d, wanted[: top + 1], bits, affordable, request.progress
        )
        return precise.padded(len(wanted))
    if request.method == "auto":
        return None
    raise ValueError(
        f"method='extended' would take too long with the {bits:,} bits that "
        f"max_degree={top} needs: lower it, or use method='series'"
    )


def _joined(
    estimate: Estimate, precise: Estimate | None, request: SphereRequest
) -> tuple[str, Estimate]:
    if precise is None:
        return "series", estimate
    if request.method == "extended":
        return "extended", precise
    return "series+extended", estimate.or_better(precise)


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
        return from_formula(kernel.formula, request)
    if method != "quadrature" and kernel.expansion is not None and kernel.expansion.variances:
        return from_expansion(kernel, kernel.expansion, request)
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
