"""The methods with relative accuracy on a sphere, and which degrees each of them takes."""

import math
from typing import NamedTuple

import numpy as np

from ntkspec.domains import Sphere
from ntkspec.kernels.expansion import Expansion
from ntkspec.kernels.formula import Formula
from ntkspec.kernels.profile import Profile
from ntkspec.spectral import composed, extended, quadrature, series
from ntkspec.spectral.estimate import TARGET, Estimate
from ntkspec.spectral.truncated import Truncated

# Below the smallest eigenvalue. Where that is only bounded from above, it takes more.
SPARE_BITS, SPARE_BITS_BELOW_LOWER_BOUND = 96, 56
FIRST_SERIES_SECONDS = 0.5  # Past this, extended precision is usually the cheaper way on.
QUADRATURE_REACH = 1e-14  # Its error in float64 is at least this share of K(1) / √N_k.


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
