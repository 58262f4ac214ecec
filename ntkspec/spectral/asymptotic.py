"""How eigenvalues decay, from the kernel's behaviour at t = ±1 (Bietti and Bach, 2021)."""

import functools
import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike
from scipy import special

from ntkspec.boundary import arguments
from ntkspec.boundary.tables import Table, Tabular
from ntkspec.domains import Sphere
from ntkspec.domains.sphere import require_sphere
from ntkspec.kernels.formula import Cut
from ntkspec.kernels.kernel import Kernel
from ntkspec.kernels.profile import Profile
from ntkspec.spectral import quadrature
from ntkspec.spectral.dispatch import require_match
from ntkspec.spectral.result import Estimate

SMOOTH = (math.inf, 0.0)
HIGH_EVEN_DEGREE = 4  # From here on, whether a degree is null depends on its parity alone.
# A mild singularity is read off the eigenvalues on the circle, up to these degrees, while they have
# this relative error, and if there are this many of a parity.
TAIL_DEGREES, TAIL_ERROR, FEWEST_DEGREES = (256, 2048), 1e-2, 6
# Over the last two octaves, a power law's log-log slope steepens by less than this factor.
POWER_LAW_BELOW = 1.3
MAX_MISFIT = 0.02  # of log λ from the fitted law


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

    def eigenvalues(self, degrees: ArrayLike) -> np.ndarray:
        """The law's values at degrees of 1 and more.

        Returns:
            An array of shape (degrees,).
        """
        k = arguments.integers("degrees", degrees, 1)
        exponents = np.nan_to_num(self.exponents, posinf=0)
        logs = self.log_constants[k % 2] - exponents[k % 2] * np.log(k)
        with np.errstate(over="ignore"):
            return np.exp(logs)

    def table(self) -> Table:
        rows = list(zip(("even", "odd"), self.exponents, self.constants, strict=True))
        title = f"Decay of {self.name} on {self.domain}"
        return Table(title, ("degrees", "exponent", "constant"), rows)


def asymptotics(kernel: Kernel, domain: Sphere) -> Asymptotics:
    """The power law that a kernel's eigenvalues approach at high degree.

    If K(±(1 − u)) = polynomial + c_± u^ν + …, then λ_k ~ (c₊ ± c₋) C k^(−d−2ν), plus for even k,
    with C = 2^(ν+d−1) Γ((d+1)/2) Γ(ν + d/2) / (√π Γ(−ν)). For a whole ν the term is
    c_± u^ν log u, and ν! takes the place of 1 / Γ(−ν), up to sign.
    The kernel must be smooth in between.

    A kernel with a formula gives ν and c_± to rounding. For any other they are fitted to about
    three digits: near ±1 for ν up to 2, and beyond that to its eigenvalues on the circle.
    From about ν = 5 those sink into rounding too soon, and the end passes for smooth.

    Returns:
        The `Asymptotics`, whose `exponents` and `constants` have shape (2,): even, then odd.

    Raises:
        ValueError: If the eigenvalues decay slowly but by no such law, as with a kink inside.

    Example:
        >>> ns.asymptotics(ns.MLP(depth=5).ntk, ns.Sphere(2)).exponents
        array([3., 3.])
    """
    require_sphere(domain)
    profile = require_match(kernel, domain)
    if profile.formula is not None:
        cuts = {cut.sign: cut for cut in profile.formula.cuts() if cut.log_start == 0}
        ends = [_from_cut(cuts[sign]) if sign in cuts else SMOOTH for sign in (1, -1)]
    elif profile.uncertainty is not None and profile.uncertainty(np.array([1 - 1e-4]))[0] > 1e-9:
        raise ValueError(f"{kernel} is too uncertain near t = 1 to tell how its eigenvalues decay")
    else:
        ends = [_from_values(profile, sign) for sign in (1, -1)]
    leading = min(nu for nu, _ in ends)
    plus, minus = (c if nu == leading else 0.0 for nu, c in ends)
    on_circle = functools.cache(lambda: _circle_eigenvalues(profile))
    exponents, log_constants = np.full(2, np.inf), np.full(2, -np.inf)
    for parity, c in enumerate((plus + minus, plus - minus)):
        nu = leading
        if profile.powers.null(np.array(HIGH_EVEN_DEGREE + parity)):
            continue
        if abs(c) <= (1e-13 if profile.formula else 1e-3) * abs(plus):
            nu, c = SMOOTH if profile.formula else _from_circle(profile, on_circle(), parity)
        if c:
            exponents[parity] = domain.d + 2 * nu
            log_constants[parity] = math.log(abs(c)) + _log_factor(nu, domain.d)
    return Asymptotics(kernel.name, domain, exponents, log_constants)


def _log_factor(nu: float, d: int) -> float:
    """The logarithm of |C| in the tail λ_k ~ C k^(−d−2ν), for the power ν at an end."""
    gammas = special.gammaln([(d + 1) / 2, nu + d / 2, 0.5]) @ [1, 1, -1]
    gammas += -special.gammaln(-nu) if nu % 1 else special.gammaln(nu + 1)
    return (nu + d - 1) * math.log(2) + gammas


def _rounded(nu: float) -> float:
    """A fitted ν: the half that it is near, or else its three good decimals."""
    return round(2 * nu) / 2 if abs(2 * nu - round(2 * nu)) < 0.05 else round(nu, 3)


def _circle_eigenvalues(kernel: Profile) -> Estimate:
    """To the first of `TAIL_DEGREES` that they do not outlast."""
    for top in TAIL_DEGREES:
        estimate = quadrature.in_angle(kernel, 1, top, progress=False)
        if not (estimate.relative_error()[top // 2 :] < TAIL_ERROR).any():
            break
    return estimate


def _from_circle(kernel: Profile, estimate: Estimate, parity: int) -> tuple[float, float]:
    """(ν, |c₊ ± c₋|) from one parity's eigenvalues on the circle, where the law's corrections are
    a series in 1/k²."""
    top = len(estimate.sign) - 1
    k = np.arange(2 + parity, top + 1, 2)
    resolved = k[estimate.relative_error()[k] < TAIL_ERROR]
    if len(resolved) < FEWEST_DEGREES:
        return SMOOTH
    k = k[k <= resolved[-1]]
    envelope = np.maximum.accumulate(estimate.log_size[k][::-1])[::-1]
    quarter, half, last = np.interp(k[-1] / np.array([4, 2, 1]), k, envelope)
    # A polynomial stops far above the rounding, where a power law sinks into it.
    ends_abruptly = last - estimate.log_error[k[-1]] > 3 * -math.log(TAIL_ERROR)
    if half - last > POWER_LAW_BELOW * (quarter - half) or (ends_abruptly and k[-1] < top - 1):
        return SMOOTH

    k = k[k >= k[-1] / 4]
    logs, corrections = estimate.log_size[k], np.vander((k[0] / k) ** 2, 3, increasing=True)
    weights = 1 / np.maximum(estimate.relative_error()[k], 1e-6)

    def fit(design: np.ndarray, targets: np.ndarray) -> tuple[np.ndarray, float]:
        solution = np.linalg.lstsq(weights[:, None] * design, weights * targets)[0]
        return solution, float(np.abs(design @ solution - targets).max())

    nu = _rounded((fit(np.column_stack([-np.log(k), corrections]), logs)[0][0] - 1) / 2)
    (log_constant, *_), misfit = fit(corrections, logs + (1 + 2 * nu) * np.log(k))
    if misfit > MAX_MISFIT or nu <= 0 or np.ptp(estimate.sign[k]):
        raise ValueError(
            f"the eigenvalues of {kernel} decay slowly, but by no law that its ends explain: "
            "it seems to have a kink, a jump or a narrow peak inside (-1, 1)"
        )
    return nu, math.exp(log_constant - _log_factor(nu, 1))


def _from_cut(cut: Cut) -> tuple[float, float]:
    """(ν, c), since c u^ν has the imaginary part −c sin(πν) |u|^ν on the cut."""
    u = np.array([1e-40, 1e-42])
    jumps = cut.jump(u)
    if not jumps.all():
        return SMOOTH
    nu = round(2 * math.log(abs(jumps[0] / jumps[1]), 100)) / 2
    return (nu, -jumps[0] / u[0] ** nu / math.sin(math.pi * nu)) if nu % 1 else SMOOTH


def _from_values(kernel: Profile, sign: int) -> tuple[float, float]:
    """(ν, c) from differences at halving distances, which remove the polynomial."""
    u = 2.0 ** -np.arange(6, 40)
    rest = values = kernel.values(sign * (1 - u))
    for power in range(3):
        rest = rest[:-1] - 2**power * rest[1:]
    u = u[: len(rest)]
    # A square-root end magnifies the rounding of its argument.
    noise = 1e-16 * max(np.abs(values).max(), abs(kernel.values(np.ones(1))[0])) / np.sqrt(u)
    clear = np.flatnonzero(np.cumprod(np.abs(rest) > 1e4 * noise))
    if len(clear) < 3:
        return SMOOTH
    last = clear[-1]
    nu = _rounded(math.log2(abs(rest[last - 1] / rest[last])))
    if not 0 < nu <= 2:
        return SMOOTH
    # The difference that would remove u^ν leaves u^ν log 2 of u^ν log u.
    left = math.prod(1 - 2 ** (power - nu) or math.log(2) for power in range(3))
    return nu, rest[last] / u[last] ** nu / left
