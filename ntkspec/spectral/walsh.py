"""Eigenvalues on the Boolean cube: a finite sum over the d + 1 cosines that occur there."""

from collections.abc import Iterator

import numpy as np
from flint import arb, fmpz_poly
from scipy import special

from ntkspec.backend.precision import EPS
from ntkspec.domains import Hypercube
from ntkspec.kernels.mehler import Expansion
from ntkspec.kernels.profile import Profile
from ntkspec.spectral import composed, extended
from ntkspec.spectral.extended import Truncated
from ntkspec.spectral.result import Estimate


def _krawtchouk(d: int, max_degree: int) -> Iterator[np.ndarray]:
    """For each degree, the sum of its parity over the corners with j = 0…d minus signs."""
    plus, minus = fmpz_poly([1, 1]), fmpz_poly([1, -1])
    counts = plus**d
    for _ in range(max_degree + 1):
        yield np.array(counts.coeffs(), dtype=object)
        counts = counts * minus // plus


def weights(d: int, max_degree: int) -> np.ndarray:
    """The matrix that takes the kernel's values at t = 1 − 2j/d to its eigenvalues."""
    with extended.precision(64):
        return np.array([row * arb(2) ** -d for row in _krawtchouk(d, max_degree)], dtype=float)


def eigenvalues(kernel: Profile, d: int, max_degree: int) -> Estimate:
    """In extended precision if the kernel has values there, and otherwise from float64 ones."""
    degrees = np.arange(max_degree + 1)
    wanted = ~kernel.powers.null(degrees)
    bits = 96 + min(d, max_degree * d.bit_length())
    if kernel.formula is not None:
        return _in_extended(kernel.formula, d, wanted, bits)
    if kernel.expansion is not None and kernel.expansion.variances and wanted.any():
        log_counts = Hypercube(d).log_multiplicities(degrees)
        short = _truncated(kernel.expansion, d, wanted, log_counts)
        cost = extended.value_cost(short.depth, short.terms) if short else np.inf
        if short and d / 2 * cost * extended.slowdown(bits) < extended.SECONDS:
            return short.with_errors(_in_extended(short, d, wanted, bits), log_counts)
    t = 1 - 2 * np.arange(d + 1) / d
    values = kernel.values(t)
    slack = (32 + d) * EPS * np.abs(values) + kernel.noise(t)
    rows = weights(d, max_degree)
    return Estimate.of(rows @ values, np.abs(rows) @ slack)


def _truncated(
    expansion: Expansion, d: int, wanted: np.ndarray, log_counts: np.ndarray
) -> Truncated | None:
    """With terms enough for the wanted degrees, each of which gets b_k k! / d^k from t^k alone."""
    k = np.arange(len(wanted))
    head = composed.coefficients(expansion, len(k) + 1, extended.SECONDS).head
    if len(head.sign) < len(k):
        return None
    shares = head.log_size[k] + special.gammaln(k + 1) - k * np.log(d) + log_counts
    return Truncated.resolving(expansion, shares[wanted].min())


def _in_extended(kernel: extended.Evaluable, d: int, wanted: np.ndarray, bits: int) -> Estimate:
    def compute(bits: int) -> list[arb]:
        values = extended.values(kernel, np.array([arb(d - 2 * j) / d for j in range(d + 1)]))
        return [values.dot(row) * arb(2) ** -d for row in _krawtchouk(d, len(wanted) - 1)]

    return extended.converge(compute, wanted, bits, kernel.depth, lambda bits: True)
