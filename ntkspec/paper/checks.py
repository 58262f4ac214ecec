"""The theorems as checks, each of which computes something and can fail."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax
import numpy as np
import optax

import ntkspec as ns
from ntkspec.backend.precision import float64
from ntkspec.boundary.tables import Table

Gram = Callable[[np.ndarray, np.ndarray], np.ndarray]
DIMENSIONS = (1, 2, 3)


class Check(NamedTuple):
    """A claim, how far the computation is from it, and how far it may be."""

    claim: str
    where: str
    discrepancy: float
    tolerance: float

    @property
    def passed(self) -> bool:
        return bool(self.discrepancy <= self.tolerance)


def stax_gram(d: int) -> Gram:
    """The bias kernel's Gram matrix, by neural-tangents from the points themselves.

    `Kernel.gram` would not do here, since it depends on the cosine alone by construction.
    """
    first = ns.stax.Dense(1, (d + 1) ** 0.5, 0.0, parameterization="standard")
    kernel_fn = ns.stax.serial(first, ns.stax.Relu(), ns.stax.Dense(1, 0.5**0.5))[2]
    both = jax.jit(lambda a, b: kernel_fn(a, b, ("ntk", "nngp")))

    def gram(x1: np.ndarray, x2: np.ndarray) -> np.ndarray:
        with float64(), jax.numpy_rank_promotion("allow"):
            return np.subtract(*both(x1, x2))

    return gram


def circulant(gram: Gram) -> Check:
    """Theorem 1 on a grid. The tolerance is the √ε of a ReLU kernel at t = ±1."""
    x, _ = ns.Sphere(1).grid(257)
    rows = np.array([np.roll(row, -i) for i, row in enumerate(gram(x, x))])
    gap = np.ptp(rows, axis=0).max() / np.abs(rows).max()
    return Check("Theorem 1: on a grid, the Gram matrix is a convolution", "S^1", gap, 1e-7)


def convolution(gram: Gram, kernel: ns.Kernel, d: int) -> Check:
    """Theorem 1 on random points, in standard errors of the sample mean."""
    sphere = ns.Sphere(d)
    x, probes = sphere.sample(100_000, seed=1), sphere.sample(8, seed=2)
    values = ns.spectrum(kernel, sphere, 2, "quadrature").estimates
    terms = gram(probes, x) * sum(sphere.harmonic(k, x) for k in range(3))
    limit = sum(values[k] * sphere.harmonic(k, probes) for k in range(3))
    scores = np.abs(terms.mean(axis=1) - limit) / terms.std(axis=1) * np.sqrt(len(x))
    return Check(
        "Theorem 1: on uniform points it tends to one (std. errors)", f"S^{d}", scores.max(), 5
    )


def no_odd_harmonics(network: ns.TwoLayerReLU | ns.MLP, d: int) -> Check:
    """Theorem 2, for a real network that has been trained towards degree 3."""
    sphere = ns.Sphere(d)
    x, w = sphere.grid(2 * 8**d)
    y = sphere.harmonic(3, x)
    descent = optax.sgd(2.0)
    run = ns.train(network, x, y, width=256, optimizer=descent, steps=50, weights=w, center=False)
    power = ns.decompose(sphere, x, run.predict(x), 7, weights=w).power
    share = np.sqrt(power[3::2].sum() / power.sum())
    rounding = 1e4 * float(np.finfo(jax.tree.leaves(run.params)[0].dtype).eps)
    return Check("Theorem 2: without bias, no odd harmonic above 1", f"S^{d}", share, rounding)


def funk_hecke(gram: Gram, kernel: ns.Kernel, d: int) -> Check:
    """Theorem 3. On a grid of spacing h, the kernel's kink costs about h^(d+1)."""
    sphere, rings = ns.Sphere(d), {1: 2048, 2: 192}.get(d, 48)
    (x, w), probes = sphere.grid(2 * rings**d), sphere.sample(8, seed=2)
    weighted = gram(probes, x) * w
    values = ns.spectrum(kernel, sphere, 5, "quadrature").estimates
    gaps = [weighted @ sphere.basis(k, x) - values[k] * sphere.basis(k, probes) for k in range(6)]
    worst = max(np.abs(gap).max() for gap in gaps) / kernel(1.0)
    claim = "Theorem 3: the harmonics are its eigenfunctions"
    return Check(claim, f"S^{d}", worst, (np.pi / rings) ** (d + 1))


def odd_degrees_vanish(kernel: ns.Kernel, d: int, source: str = "Theorem 4") -> Check:
    """Theorem 4, from quadrature's raw values, which know nothing of the kernel's structure."""
    values = ns.spectrum(kernel, ns.Sphere(d), 31, "quadrature").estimates
    claim = f"{source}: without bias, λ = 0 at odd k from 3 to 31"
    return Check(claim, f"S^{d}", np.abs(values[3::2]).max() / kernel(1.0), 1e-13)


def fourier_coefficients(kernel: ns.Kernel, bias: bool) -> list[Check]:
    """Eq. 13 with bias and Eq. 12 without, against quadrature."""
    k = np.arange(2.0, 101)
    even = (k**2 + 1) / (np.pi * (k**2 - 1)) ** 2
    if bias:
        first = [0.5 / np.pi**2 + 1 / 8, 1 / np.pi**2 + 1 / 8]
        rest = np.where(k % 2, (np.pi * k) ** -2, even)
    else:
        first, rest = [1 / np.pi**2, 1 / 4], np.where(k % 2, 0, 2 * even)
    exact = np.concatenate([first, rest])
    s = ns.spectrum(kernel, ns.Sphere(1), 100, "quadrature")
    gaps, name = np.abs(s.multiplicities * s.estimates - exact), f"Eq. {12 + bias}"
    relative = (gaps[exact > 0] / exact[exact > 0]).max()
    checks = [
        Check(f"{name}: the cosine coefficients to k = 100 (relative)", "S^1", relative, 1e-8)
    ]
    if not bias:
        checks.append(Check(f"{name}: its zeros (absolute)", "S^1", gaps[exact == 0].max(), 1e-13))
    return checks


def power_law(kernel: ns.Kernel, d: int, degree: int = 1000) -> Check:
    """Bietti and Bach's exponent and constant. The law's next term is of order d²/k."""
    sphere, k = ns.Sphere(d), [degree, degree + 1]
    law = ns.asymptotics(kernel, sphere).eigenvalues(k)
    gap = np.abs(law / ns.spectrum(kernel, sphere, degree + 1).estimates[k] - 1).max()
    claim = f"Bietti and Bach: the ends give λ at k = {degree}, {degree + 1}"
    return Check(claim, f"S^{d}", gap, (d + 2) ** 2 / degree)


def depth_independence(kernels: list[ns.Kernel], d: int) -> Check:
    """Every kernel decays as k^(−d−1), by its slope over the even degrees from 800 to 1000."""
    spectra = (ns.spectrum(kernel, ns.Sphere(d), 1000) for kernel in kernels)
    gap = max(abs(s.decay_exponent(range(800, 1001, 2)) - d - 1) for s in spectra)
    return Check(
        "Bietti and Bach: exponent d + 1 at every depth", f"S^{d}", gap, (d + 2) ** 2 / 800
    )


def run_all() -> Iterator[Check]:
    """Every check, on the networks that it is about."""
    plain, biased = ns.TwoLayerReLU(bias=False), ns.TwoLayerReLU()
    grams = {d: stax_gram(d) for d in DIMENSIONS}
    yield circulant(grams[1])
    yield from (convolution(grams[d], biased.ntk, d) for d in DIMENSIONS)
    yield from (no_odd_harmonics(plain, d) for d in DIMENSIONS)
    yield from (funk_hecke(grams[d], biased.ntk, d) for d in DIMENSIONS)
    yield from (odd_degrees_vanish(plain.ntk, d) for d in DIMENSIONS)
    yield from fourier_coefficients(plain.ntk, bias=False)
    yield from fourier_coefficients(biased.ntk, bias=True)
    yield from (odd_degrees_vanish(ns.MLP(1).ntk, d, "Cao et al.") for d in DIMENSIONS)
    yield from (power_law(ns.MLP(3).ntk, d) for d in DIMENSIONS)
    yield from (depth_independence([ns.MLP(n).ntk for n in (1, 3, 10)], d) for d in DIMENSIONS)


def table(checks: list[Check]) -> Table:
    """A row per check."""
    rows = [
        (
            c.claim,
            c.where,
            f"{c.discrepancy:.1e}",
            f"{c.tolerance:.1e}",
            "ok" if c.passed else "FAILED",
        )
        for c in checks
    ]
    title = f"{sum(c.passed for c in checks)} of {len(checks)} checks pass"
    return Table(title, ("claim", "on", "discrepancy", "tolerance", "result"), rows)
