"""How eigenvalues decay, from the kernel's behaviour at t = ±1 (Bietti and Bach, 2021)."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import special

from ntkspec import arguments
from ntkspec.domains import Sphere
from ntkspec.networks.formula import Cut
from ntkspec.networks.kernel import Kernel
from ntkspec.spectral.dispatch import require_match
from ntkspec.tables import Table, Tabular

SMOOTH = (math.inf, 0.0)


@dataclass(frozen=True, eq=False, repr=False)
class Asymptotics(Tabular):
    """The law λ_k ~ constant · k^(−exponent), for even and for odd k.

    A parity that is null, or that decays faster than any power, has exponent inf and constant 0.

    Attributes:
        name: The kernel's name.
        domain: The sphere.
        exponents: For even degrees, then for odd ones.
        log_constants: The constants' logarithms, which stay finite in high dimension.
    """

    name: str
    domain: Sphere
    exponents: np.ndarray
    log_constants: np.ndarray

    @property
    def constants(self) -> np.ndarray:
        """For even degrees, then for odd ones."""
        with np.errstate(over="ignore"):
            return np.exp(self.log_constants)

    def eigenvalues(self, degrees: Any) -> np.ndarray:
        """The law's values at degrees of 1 and more."""
        k = arguments.integers("degrees", degrees, 1)
        logs = self.log_constants[k % 2] - np.nan_to_num(self.exponents, posinf=0)[k % 2] * np.log(
            k
        )
        with np.errstate(over="ignore"):
            return np.exp(logs)

    def table(self) -> Table:
        """A row per parity."""
        rows = list(zip(("even", "odd"), self.exponents, self.constants, strict=True))
        title = f"Decay of {self.name} on {self.domain}"
        return Table(title, ("degrees", "exponent", "constant"), rows)


def asymptotics(kernel: Kernel, domain: Sphere) -> Asymptotics:
    """The power law that a kernel's eigenvalues approach at high degree.

    If K(±(1 − u)) = polynomial + c_± u^ν + …, then λ_k ~ (c₊ ± c₋) C k^(−d−2ν), plus for even k,
    with C = 2^(ν+d−1) Γ((d+1)/2) Γ(ν + d/2) / (√π Γ(−ν)). The kernel must be smooth in between.

    Built-in kernels give ν and c_± to rounding. For one known only by its values they are fitted
    near ±1, to about three digits, and an end with ν above 2 passes for smooth.

    Example:
        >>> ns.asymptotics(ns.MLP(depth=5).ntk, ns.Sphere(2)).exponents
        array([3., 3.])
    """
    if not isinstance(domain, Sphere):
        raise TypeError(f"domain={domain!r} must be a Sphere(d)")
    require_match(kernel, domain)
    if kernel._formula is not None:
        cuts = {cut.sign: cut for cut in kernel._formula.cuts() if cut.log_start == 0}
        ends = [_from_cut(cuts[sign]) if sign in cuts else SMOOTH for sign in (1, -1)]
    elif kernel._uncertainty is not None and kernel._uncertainty(np.array([1 - 1e-4]))[0] > 1e-9:
        raise ValueError(f"{kernel} is too uncertain near t = 1 to tell how its eigenvalues decay")
    else:
        ends = [_from_values(kernel, sign) for sign in (1, -1)]
    nu = min(power for power, _ in ends)
    plus, minus = (c if power == nu else 0.0 for power, c in ends)
    d, exponents, log_constants = domain.d, np.full(2, np.inf), np.full(2, -np.inf)
    for parity, c in enumerate((plus + minus, plus - minus)):
        cancels = abs(c) <= (1e-13 if kernel._formula else 1e-3) * abs(plus)
        if not cancels:
            gammas = special.gammaln([(d + 1) / 2, nu + d / 2, 0.5, -nu]) @ [1, 1, -1, -1]
            exponents[parity] = d + 2 * nu
            log_constants[parity] = math.log(abs(c)) + (nu + d - 1) * math.log(2) + gammas
    return Asymptotics(kernel.name, domain, exponents, log_constants)


def _from_cut(cut: Cut) -> tuple[float, float]:
    """(ν, c), since c u^ν has the imaginary part −c sin(πν) |u|^ν on the cut."""
    u = np.array([1e-40, 1e-42])
    jumps = cut.jump(u)
    if not jumps.all():
        return SMOOTH
    nu = round(2 * math.log(abs(jumps[0] / jumps[1]), 100)) / 2
    return (nu, -jumps[0] / u[0] ** nu / math.sin(math.pi * nu)) if nu % 1 else SMOOTH


def _from_values(kernel: Kernel, sign: int) -> tuple[float, float]:
    """(ν, c) from differences at halving distances, which remove the polynomial."""
    u = 2.0 ** -np.arange(6, 40)
    rest = values = kernel(sign * (1 - u))
    for power in range(3):
        rest = rest[:-1] - 2**power * rest[1:]
    u = u[: len(rest)]
    # A square-root end magnifies the rounding of its argument.
    noise = 1e-16 * max(np.abs(values).max(), abs(kernel(1.0))) / np.sqrt(u)
    clear = np.flatnonzero(np.cumprod(np.abs(rest) > 1e4 * noise))
    if len(clear) < 3:
        return SMOOTH
    last = clear[-1]
    nu = math.log2(abs(rest[last - 1] / rest[last]))
    if abs(2 * nu - round(2 * nu)) < 0.05:
        nu = round(2 * nu) / 2
    if nu > 2 or nu % 1 == 0:
        return SMOOTH
    nu = round(nu, 3)
    return nu, rest[last] / u[last] ** nu / math.prod(1 - 2 ** (p - nu) for p in range(3))
