"""Eigenvalues on the torus, where they are the kernel's Fourier coefficients."""

import numpy as np
from flint import fmpz_mat
from scipy import fft

from ntkspec.backend.precision import EPS, is_traced
from ntkspec.boundary.feedback import progress_bar
from ntkspec.domains.torus import MAX_DEGREE
from ntkspec.kernels.formula import Powers
from ntkspec.kernels.profile import Profile
from ntkspec.kernels.torus import Encoding
from ntkspec.spectral import quadrature
from ntkspec.spectral.result import Estimate

# Moves of a grid, in cells. For every alias m within `ALIASES_COVERED` in each coordinate, the mean
# of 1 − cos 2π m·s over them is at least LEAST_TURN; for nearly all of those beyond, too.
SHIFTS = np.array([[0.648, 0.271], [0.114, 0.555], [0.699, 0.282]])
ALIASES_COVERED, LEAST_TURN = 16, 0.13


def frequencies(encoding: Encoding) -> np.ndarray:
    """The features' frequencies as integers."""
    if is_traced(encoding.frequencies):
        raise TypeError(
            "a spectrum by frequency needs whole frequencies, and so has no gradient in them: "
            "differentiate the kernel, or its gram(x), instead"
        )
    domain = encoding.domain
    b = domain.checked_frequencies(encoding.frequencies, "the features' frequencies")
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


def null(encoding: Encoding, powers: Powers, degrees: np.ndarray) -> np.ndarray:
    """The frequencies that no power of the features' cosine reaches.

    The n-th power holds the sums of n feature frequencies, with any signs.
    """
    b = frequencies(encoding)[encoding.amplitudes != 0]
    k = degrees.reshape(len(degrees), -1)
    pairs = np.vstack([b + b[0], b - b[0]])
    of_features = {tuple(row) for row in np.vstack([b, -b])}
    reached = powers.constant & ~k.any(axis=1)
    reached |= powers.higher_even & _in_lattice(k, pairs)
    reached |= powers.higher_odd & _in_lattice(k - b[0], pairs)
    reached |= powers.linear & np.array([tuple(row) in of_features for row in k])
    if powers.square and not powers.higher_even:
        for first in of_features:
            reached |= np.array([tuple(row) in of_features for row in (k - first).tolist()])
    return ~reached


def eigenvalues(
    kernel: Profile, encoding: Encoding, degrees: np.ndarray, progress: bool | None
) -> Estimate:
    """By the circle's adaptive rule for d = 1, and by FFT for d = 2."""
    b = frequencies(encoding)
    if b.shape[1] == 2:
        return _by_fft(kernel, b, np.asarray(encoding.shares), degrees, progress)

    def cosines(angles: np.ndarray) -> np.ndarray:
        return encoding.cosines_in_blocks(angles.reshape(-1, 1) / (2 * np.pi)).reshape(angles.shape)

    panels = max(32, int(np.abs(b).max()))
    profiles = quadrature.of_cosines(kernel, cosines)
    return Estimate.of(*quadrature.over_angles(*profiles, 1, int(degrees[-1]), progress, panels))


def _by_fft(
    kernel: Profile, b: np.ndarray, shares: np.ndarray, degrees: np.ndarray, progress: bool | None
) -> Estimate:
    """A grid of side N adds to λ_k its aliases λ_(k + Nm), none of which is negative.

    So every grid gives an upper bound. Moving the grid by s cells turns alias m by the phase
    2π m·s and leaves λ_k alone, so what the moves take away bounds the aliases' sum. A coarser
    grid would not do: it has all the aliases of the finer one.
    """
    reach = int(max(np.abs(b).max(), degrees.max()))
    size = int(np.clip(1 << (32 * reach).bit_length(), 1024, 4096))
    with progress_bar(2 + len(SHIFTS), "torus", " grids", progress) as bar:

        def on_grid(side: int, shift: np.ndarray) -> tuple[np.ndarray, float]:
            result = _on_grid(kernel, b, shares, degrees, side, shift / side)
            bar.update()
            return result

        plain, rounding = on_grid(size, np.zeros(2))
        moved = np.mean([on_grid(size, shift)[0] for shift in SHIFTS], axis=0)
        # A grid of another side has other aliases, and may lack one that swamps λ_k in the first.
        upper = np.minimum(plain, on_grid(size * 3**7 // 2**11, np.zeros(2))[0])
    aliases = np.maximum(plain - moved, 0) / LEAST_TURN
    return Estimate.of(upper, np.clip(upper - (plain - aliases), 0, np.abs(upper)) + rounding)


def _on_grid(
    kernel: Profile,
    b: np.ndarray,
    shares: np.ndarray,
    degrees: np.ndarray,
    side: int,
    offset: np.ndarray,
) -> tuple[np.ndarray, float]:
    """The Fourier coefficients from a square grid that starts at `offset`, and their rounding."""
    waves = np.zeros((side, side), complex)
    np.add.at(waves, tuple(b.T), shares * np.exp(-2j * np.pi * (b @ offset)))
    # On a grid through 0 the kernel is even, and half of its values give the rest.
    is_even = not offset.any()
    t = (fft.rfft2(waves.real) if is_even else fft.fft2(waves, overwrite_x=True)).real
    t = np.where(np.abs(t) > 1 - 64 * EPS, np.sign(t), t)
    values = kernel.values(t)
    if not is_even:
        coefficients = fft.ifft2(values)[tuple(degrees.T)] * np.exp(2j * np.pi * (degrees @ offset))
        return coefficients.real, 0.0
    slack = kernel.uncertainty(t[::8, ::8]).mean() if kernel.uncertainty else 0
    rounding = 64 * EPS * np.abs(values).mean() + slack
    return fft.irfft2(values, (side, side))[tuple(degrees.T)], rounding
