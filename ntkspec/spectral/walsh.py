"""Eigenvalues on the Boolean cube: a finite sum over the d + 1 cosines that occur there."""

from collections.abc import Iterator

import numpy as np
from flint import arb, fmpz_poly

from ntkspec.kernels.profile import Profile
from ntkspec.precision import EPS
from ntkspec.spectral import extended
from ntkspec.spectral.estimate import Estimate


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
    """In extended precision if the kernel has a formula, and otherwise from its float64 values."""
    formula = kernel.formula
    if formula is None:
        t = 1 - 2 * np.arange(d + 1) / d
        values = kernel.values(t)
        slack = (32 + d) * EPS * np.abs(values) + kernel.noise(t)
        rows = weights(d, max_degree)
        return Estimate.of(rows @ values, np.abs(rows) @ slack)

    def compute(bits: int) -> list[arb]:
        values = extended.values(formula, np.array([arb(d - 2 * j) / d for j in range(d + 1)]))
        return [values.dot(row) * arb(2) ** -d for row in _krawtchouk(d, max_degree)]

    wanted = ~kernel.powers.null(np.arange(max_degree + 1))
    bits = 96 + min(d, max_degree * d.bit_length())
    return extended.converge(compute, wanted, bits, formula.depth, lambda bits: True)
