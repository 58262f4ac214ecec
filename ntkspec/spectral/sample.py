"""`sample_spectrum`: the eigenpairs of a kernel on the user's own points."""

import warnings
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from scipy import fft, linalg
from scipy.sparse.linalg import lobpcg

from ntkspec import arguments
from ntkspec.domains.points import LENGTH_TOLERANCE, cosines, unit_rows
from ntkspec.feedback import SpectrumWarning, progress_bar, warn
from ntkspec.networks.formula import ALL_POWERS
from ntkspec.networks.fourier_features import TorusKernel
from ntkspec.networks.kernel import Kernel
from ntkspec.precision import float64
from ntkspec.spectral.estimate import EPS
from ntkspec.spectral.sample_result import SampleSpectrum

MAX_DENSE = 12_000
DENSE_FOR_TOP = 3000
ROUNDS, ITERATIONS_PER_ROUND = 12, 4


class Gram:
    """A kernel on some points, of which any block can be computed."""

    def __init__(self, kernel: Any, x: Any, get: str = "ntk") -> None:
        self.block: Callable[[np.ndarray, np.ndarray], np.ndarray]
        self.powers = kernel._powers if isinstance(kernel, Kernel) else ALL_POWERS
        if isinstance(kernel, Kernel | TorusKernel):
            self.name, self.x, self.side = kernel.name, kernel._embed(x), 1024
            self.block = lambda a, b: kernel._values(cosines(a, b))
            self.on_sphere = isinstance(kernel, Kernel)
            return
        kernel_fn = kernel[2] if isinstance(kernel, tuple) and len(kernel) == 3 else kernel
        if not callable(kernel_fn):
            raise TypeError(
                f"kernel={kernel!r} must be a network's .ntk or .nngp, another Kernel, "
                "or a kernel_fn from ns.stax"
            )
        get = arguments.choice("get", get, ("ntk", "nngp"))
        self.name, self.x = f"stax {get}", arguments.real_array("x", x)
        if self.x.ndim < 2 or not self.x.size:
            raise ValueError(f"x has shape {self.x.shape}: it needs an input per row")
        # Pooling keeps a covariance for every pair of pixels in every pair of images.
        self.side = int(np.clip(2**12 // np.prod(self.x.shape[1:-1]), 4, 512))
        lengths = np.linalg.norm(self.x, axis=-1)
        self.on_sphere = self.x.ndim == 2 and self.x.shape[1] > 1
        self.on_sphere &= bool(np.ptp(lengths) < LENGTH_TOLERANCE * lengths.max())
        jitted = jax.jit(lambda a, b: kernel_fn(a, b, get))

        def block(a: np.ndarray, b: np.ndarray) -> np.ndarray:
            with float64(), jax.numpy_rank_promotion("allow"):
                values = np.asarray(jitted(a, b))
            if values.shape != (len(a), len(b)):
                raise ValueError(
                    f"kernel_fn gives the shape {values.shape} for {len(a)} × {len(b)} inputs: "
                    "end the network with Flatten or GlobalAvgPool"
                )
            return arguments.real_array("the kernel", values)

        self.block = block

    def blocks(self) -> Any:
        """Yields (rows, columns, block) over the upper triangle."""
        parts = [slice(i, i + self.side) for i in range(0, len(self.x), self.side)]
        for i, rows in enumerate(parts):
            for columns in parts[i:]:
                block = self.block(self.x[rows], self.x[columns])
                yield rows, columns, (block + block.T) / 2 if rows == columns else block

    def dense(self, fix: str) -> np.ndarray:
        """The whole matrix, if there is room to factorise it."""
        n = len(self.x)
        if n > MAX_DENSE:
            raise ValueError(
                f"factorising the Gram matrix of {n:,} points would need {32 * n**2 / 1e9:,.1f} GB "
                f"of memory, and the limit is {MAX_DENSE:,} points: {fix}"
            )
        arguments.require_memory(32 * n**2, f"the Gram matrix of {n:,} points", fix)
        matrix = np.empty((n, n))
        for rows, columns, block in self.blocks():
            matrix[rows, columns], matrix[columns, rows] = block, block.T
        return matrix


def sample_spectrum(
    kernel: Any,
    x: Any,
    *,
    top: int | None = None,
    weights: Any = None,
    get: str = "ntk",
    rtol: float = 1e-6,
    progress: bool | None = None,
) -> SampleSpectrum:
    """The eigenpairs of `gram / n` on the points `x`, largest first.

    An equally spaced circle, in any order, goes through an FFT. Other samples of up to 12,000
    points are diagonalised whole. With `top`, larger ones go through SciPy's LOBPCG, which
    recomputes the matrix block by block and never stores it.

    Args:
        kernel: A `Kernel`, for unit vectors; or any neural-tangents `kernel_fn`, for any inputs.
        x: The points, a row each.
        top: How many leading pairs to find; all by default.
        weights: The points' weights in the loss; equal by default.
        get: "ntk" or "nngp", for a `kernel_fn`.
        rtol: LOBPCG stops once every residual is below this share of the largest eigenvalue.
        progress: Whether LOBPCG shows a bar; by default it does in a terminal.

    Example:
        >>> x, _ = ns.Sphere(1).grid(16)
        >>> s = ns.sample_spectrum(ns.TwoLayerReLU(bias=False).ntk, x)
        >>> sorted(set(s.degrees[s.null].tolist()))
        [3, 5, 7]
    """
    gram = Gram(kernel, x, get)
    n = len(gram.x)
    count = n if top is None else arguments.integer("top", top, 1, n)
    w, rtol = arguments.sample_weights(weights, n), arguments.number("rtol", rtol, below=1)
    root = np.sqrt(w)[:, None]
    points = unit_rows(gram.x / np.linalg.norm(gram.x[0])) if gram.on_sphere else None
    places = _places_on_grid(gram.x) if isinstance(kernel, Kernel) and not np.ptp(w) else None
    vectors = waves = residuals = None
    if places is not None:
        method, k = "fft", np.arange(n) - (n - 1) // 2
        half = np.cos(2 * np.pi * np.arange(n // 2 + 1) / n)
        values = fft.irfft(kernel(half), n)[np.abs(k)]
        order = np.argsort(-values, kind="stable")[:count]
        values, waves = values[order], k[order]
    elif top is None or n <= max(DENSE_FOR_TOP, 5 * _block_size(count)):
        matrix = gram.dense("pass top=... for a few leading eigenpairs, which need little")
        matrix *= root
        matrix *= root.T
        only: dict[str, Any] = (
            {"driver": "evd"} if count == n else {"subset_by_index": (n - count, n - 1)}
        )
        values, vectors = linalg.eigh(matrix, overwrite_a=True, **only)
        method, values, vectors = "dense", values[::-1], vectors[:, ::-1]
    else:
        method, (values, vectors, residuals) = "lobpcg", _leading(gram, root, count, rtol, progress)
    floor = np.full(count, (16 + np.sqrt(n)) * EPS * np.abs(values).max())
    residuals = floor if residuals is None else np.maximum(residuals, floor)
    if values.min() < -1e-6 * np.abs(values).max():
        warn(f"{gram.name} is not positive definite on these points", SpectrumWarning)
    return SampleSpectrum(
        gram.name, method, values, residuals, w, vectors, waves, places, points, gram.powers
    )


def _places_on_grid(x: np.ndarray) -> np.ndarray | None:
    """Each point's index, if the points are equally spaced on a circle, to float32's rounding."""
    if x.shape[1] != 2:
        return None
    n, angles = len(x), np.arctan2(x[:, 1], x[:, 0])
    steps = (angles - angles[0]) * n / (2 * np.pi)
    places = np.round(steps).astype(np.int64) % n
    regular = np.abs(steps - np.round(steps)).max() * 2 * np.pi / n < 1e-6
    return places if regular and len(np.unique(places)) == n else None


def _block_size(count: int) -> int:
    """Eigenvalues come in clusters of one degree, which a block must span to converge fast.
    Spare vectors cost little beside the kernel's entries."""
    return count + max(108, count // 2)


def _leading(
    gram: Gram, root: np.ndarray, count: int, rtol: float, progress: bool | None
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The leading eigenvalues, eigenvectors and residuals, from products with the matrix."""
    n, size = len(root), _block_size(count)
    arguments.require_memory(160 * n * size, f"top={count} on {n:,} points", "ask for fewer")
    with progress_bar(None, "Gram matrix", " blocks", progress) as bar:

        def times(vectors: np.ndarray) -> np.ndarray:
            scaled = root * vectors
            product = np.zeros_like(scaled)
            for rows, columns, block in gram.blocks():
                product[rows] += block @ scaled[columns]
                if rows != columns:
                    product[columns] += block.T @ scaled[rows]
                bar.update()
            return root * product

        vectors = np.linalg.qr(times(np.random.default_rng(0).standard_normal((n, size))))[0]
        # LOBPCG would wait for the spare vectors too, so it runs a few iterations at a time.
        for _ in range(ROUNDS):
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                values, vectors, history = lobpcg(
                    times,
                    vectors,
                    tol=1e-300,
                    maxiter=ITERATIONS_PER_ROUND - 1,
                    retResidualNormsHistory=True,
                )
            residuals = np.asarray(history[-1])[:count]
            bar.set_postfix_str(f"residual {residuals.max() / values[0]:.0e}")
            if residuals.max() <= rtol * values[0]:
                break
        else:
            warn(
                f"LOBPCG stopped with a residual of {residuals.max() / values[0]:.1e} times the "
                f"largest eigenvalue, above rtol={rtol:g}: see `residuals`, or raise top",
                SpectrumWarning,
            )
    return values[:count], vectors[:, :count].copy(), residuals
