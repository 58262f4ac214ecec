"""Eigenvalues on the torus, where they are the kernel's Fourier coefficients."""

import numpy as np
from flint import fmpz_mat
from scipy import fft

from ntkspec.domains.torus import MAX_DEGREE
from ntkspec.networks.fourier_features import TorusKernel
from ntkspec.spectral import quadrature
from ntkspec.spectral.estimate import EPS, Estimate


def frequencies(kernel: TorusKernel) -> np.ndarray:
    """The features' frequencies as integers."""
    domain = kernel._encoding.domain
    b = domain._frequencies(kernel._encoding.frequencies, "the features' frequencies")
    if np.abs(b).max() > MAX_DEGREE[domain.d]:
        raise ValueError(
            f"the feature frequency {np.abs(b).max()} is above the limit of "
            f"{MAX_DEGREE[domain.d]:,} for a spectrum on {domain}"
        )
    return b


def _in_lattice(vectors: np.ndarray, generators: np.ndarray) -> np.ndarray:
    """Which rows are integer combinations of the generators."""
    for row in np.array(fmpz_mat(generators.tolist()).hnf().tolist(), dtype=np.int64):
        if row.any():
            pivot = np.flatnonzero(row)[0]
            vectors = vectors - np.outer(vectors[:, pivot] // row[pivot], row)
    return np.count_nonzero(vectors, axis=1) == 0


def null(kernel: TorusKernel, degrees: np.ndarray) -> np.ndarray:
    """The frequencies that no power of the features' cosine reaches.

    The n-th power holds the sums of n feature frequencies, with any signs.
    """
    b = frequencies(kernel)[kernel._encoding.amplitudes != 0]
    k, powers = degrees.reshape(len(degrees), -1), kernel._base._powers
    pairs = np.vstack([b + b[0], b - b[0]])
    own = {tuple(row) for row in np.vstack([b, -b])}
    reached = powers.even & _in_lattice(k, pairs)
    reached |= powers.higher_odd & _in_lattice(k - b[0], pairs)
    reached |= powers.linear & np.array([tuple(row) in own for row in k])
    return ~reached


def eigenvalues(kernel: TorusKernel, degrees: np.ndarray) -> Estimate:
    """By the circle's adaptive rule for d = 1, and by FFT for d = 2."""
    b = frequencies(kernel)
    if b.shape[1] == 2:
        return _by_fft(kernel, b, degrees)

    def cosines(angles: np.ndarray) -> np.ndarray:
        return kernel._cosines_in_blocks(angles.reshape(-1, 1) / (2 * np.pi)).reshape(angles.shape)

    panels = max(32, int(np.abs(b).max()))
    profiles = quadrature.of_cosines(kernel._base, cosines)
    return Estimate.of(*quadrature.over_angles(*profiles, 1, int(degrees[-1]), panels))


def _by_fft(kernel: TorusKernel, b: np.ndarray, degrees: np.ndarray) -> Estimate:
    """A grid adds each eigenvalue's aliases to it. They are positive, and halving the grid at
    least doubles them, so that the difference between two grids bounds the finer one's error."""
    reach = int(max(np.abs(b).max(), degrees.max()))
    size = int(np.clip(1 << (32 * reach).bit_length(), 1024, 4096))
    shares = np.zeros((size, size))
    np.add.at(shares, tuple(b.T), kernel._encoding._shares)
    half = fft.rfft2(shares).real  # The kernel is even, which gives the other half.
    half = np.where(np.abs(half) > 1 - 64 * EPS, np.sign(half), half)
    values = kernel._base._values(half)
    fine, coarse = (fft.irfft2(values[::s, ::s])[tuple(degrees.T)] for s in (1, 2))
    bound = kernel._base._uncertainty
    slack = bound(half[::8, ::8]).mean() if bound else 0
    return Estimate.of(fine, np.abs(fine - coarse) + 64 * EPS * np.abs(values).mean() + slack)
