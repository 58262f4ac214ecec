"""The Gaussian-process evidence for a kernel."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from ntkspec.backend.arrays import PyTree
from ntkspec.boundary import arguments
from ntkspec.boundary.layout import columns
from ntkspec.boundary.tables import Table, Tabular
from ntkspec.linalg import factorising
from ntkspec.models.model import Filter, Options
from ntkspec.spectral.operators import gram_of


@dataclass(frozen=True, repr=False)
class Evidence(Tabular):
    """log p(y) under a Gaussian process with covariance C = gram + noise · I.

    Attributes:
        name: The kernel's name.
        data_fit: −½ yᵀC⁻¹y, which is low for a target in the kernel's weak degrees.
        occam: −½ log det C, which is low for a kernel that could explain many targets.
        constant: −(n/2) log 2π.
    """

    name: str
    data_fit: float
    occam: float
    constant: float

    @property
    def total(self) -> float:
        """The log evidence. Of two kernels, the data favour the one for which it is higher."""
        return self.data_fit + self.occam + self.constant

    def table(self) -> Table:
        row = (self.total, self.data_fit, self.occam, self.constant)
        return Table(
            f"Log evidence for {self.name}", ("total", "data fit", "Occam", "constant"), [row]
        )


def log_evidence(
    kernel: object,
    x: PyTree,
    y: ArrayLike,
    noise: float = 0.0,
    *,
    get: str | None = None,
    width: int | None = None,
    seed: int = 0,
    dtype: DTypeLike | None = None,
    trainable: Filter | None = None,
) -> Evidence:
    """The log density of the targets `y` at the points `x`, under a zero-mean Gaussian process.

    Args:
        kernel: A `Kernel`, usually a network's `nngp`; a neural-tangents `kernel_fn`; a
            function `k(x1, x2)`; the Gram matrix, with `x=None`; or a finite network as for
            `train`, with its `width`, `seed`, `dtype` and `trainable`, whose empirical tangent
            kernel is meant.
        x: The points, a row each; at most 12,000.
        y: The targets. A complex one counts as two real ones.
        noise: The variance of their noise.
        get: "nngp", the default, or "ntk", for a `kernel_fn`.

    Returns:
        The `Evidence`: a `total` and its three terms, as floats.

    Example:
        >>> x = ns.Sphere(2).sample(50)
        >>> y = ns.Sphere(2).harmonic(1, x)
        >>> smooth, rough = (ns.Kernel.gaussian(bandwidth) for bandwidth in (1.0, 0.1))
        >>> ns.log_evidence(smooth, x, y, 0.01).total > ns.log_evidence(rough, x, y, 0.01).total
        True
    """
    noise = arguments.number("noise", noise, zero=True)
    options = Options(width=width, seed=seed, dtype=dtype, trainable=trainable)
    gram = gram_of(kernel, x, get, options, default="nngp")
    n, y = gram.size, columns(y, gram.layouts)
    pivots, white, largest = factorising.whiten(gram, noise, y, fix="use a subsample")
    rounding = 4 * n * gram.rounding * largest
    if not pivots.min() ** 2 >= rounding:
        raise ValueError(
            f"the Gram matrix of {gram.name} is singular with noise={noise:g}, as duplicate points "
            f"or null degrees make it: pass a noise variance above {10 * rounding:.0e}"
        )
    occam = -y.shape[1] * np.log(pivots).sum()
    return Evidence(
        name=gram.name,
        data_fit=-float((white**2).sum()) / 2,
        occam=float(occam),
        constant=-y.size / 2 * float(np.log(2 * np.pi)),
    )
