"""Quadrature in extended precision: slow, but indifferent to cancellation."""

import contextlib
import functools
import itertools
import math
import threading
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Protocol

import numpy as np
from flint import arb, ctx

from ntkspec.backend.precision import EPS
from ntkspec.boundary.feedback import progress_bar
from ntkspec.domains.gegenbauer import next_polynomial
from ntkspec.kernels.formula import Namespace, Numbers
from ntkspec.spectral.estimate import Estimate

MAX_BITS = 16_384
SECONDS, SECONDS_IF_ASKED = 15, 600  # that one pass may take: under "auto", and by name
_PRECISION_LOCK = threading.RLock()


class Evaluable(Protocol):
    """The part of a `Formula` that this method needs."""

    @property
    def depth(self) -> int: ...

    def value(self, t: Numbers, xp: Namespace) -> Numbers: ...


@contextlib.contextmanager
def precision(bits: int) -> Iterator[None]:
    """Sets python-flint's precision, and puts the user's back afterwards.

    There is one setting for the whole process. So threads take turns, or each would compute with
    the other's bits, and the last to finish would leave the wrong ones behind.
    """
    with _PRECISION_LOCK, ctx.workprec(bits):
        yield


def _namespace() -> SimpleNamespace:
    """The part of NumPy that formulas use, for object arrays of `arb`, at the current precision."""

    def each(function: Callable[[arb], arb]) -> arb:
        # Only midpoints are kept: the radii grow far beyond the true error.
        return np.frompyfunc(lambda v: function(arb(v).mid()), 1, 1)

    return SimpleNamespace(
        sqrt=each(lambda v: v.sqrt() if v > 0 else arb(0)),
        arcsin=each(arb.asin),
        arctan=each(arb.atan),
        arctan2=np.frompyfunc(lambda y, x: arb.atan2(arb(y).mid(), arb(x).mid()), 2, 1),
        exp=each(arb.exp),
        expm1=each(arb.expm1),
        real=each(arb.mid),
        ones_like=lambda like, shape=None: np.full(shape or like.shape, arb(1)),
        where=np.where,
        pi=arb.pi(),
    )


def values(formula: Evaluable, t: np.ndarray) -> np.ndarray:
    """The kernel at an object array of cosines."""
    return formula.value(t, _namespace())


def converge(
    compute: Callable[[int], list[arb]],
    wanted: np.ndarray,
    bits: int,
    depth: int,
    affordable: Callable[[int], bool],
) -> Estimate:
    """Raises the bits until two results agree to 13 digits at the `wanted` degrees.

    `compute(bits)` aims at an absolute error of 2^(−bits) K(1).
    """

    def run(bits: int) -> list[arb]:
        with precision(bits + 64 + 2 * depth):
            return [value.mid() for value in compute(bits)]

    def log(value: arb) -> float:
        return float(abs(value).mid().log()) if value.mid() != 0 else -math.inf

    earlier, growth = run(bits), 1.2
    while True:
        bits = int(growth * bits) + 32
        later = run(bits)
        with precision(bits + 64):
            sizes = np.array([log(value) for value in later])
            changes = np.array([log(a - b) for a, b in zip(earlier, later, strict=True)])
        errors = np.maximum(changes, sizes.max() - bits * math.log(2))
        done = (errors < sizes + math.log(1e-13))[wanted].all()
        earlier, growth = later, 1.6
        if done or bits > MAX_BITS or not affordable(int(growth * bits)):
            rounding = np.log(EPS * (8 * depth + 2 * np.abs(np.nan_to_num(sizes, neginf=0))))
            rounding = np.logaddexp(rounding, np.log(4 * EPS * (1 + np.arange(len(sizes)))))
            signs = np.array([(value > 0) - (value < 0) for value in later], float)
            return Estimate(sizes, signs, np.logaddexp(errors, sizes + rounding))


def cost(depth: int, terms: int, d: int, max_degree: int, bits: int) -> float:
    """Roughly how many seconds one pass takes, if a value takes that many layers and terms."""
    nodes = 0.7 * (max_degree + d) + 4 * bits
    return nodes * (max_degree * 1e-6 + value_cost(depth, terms)) * slowdown(bits)


def value_cost(depth: int, terms: int) -> float:
    """The seconds for the kernel at a cosine and its mirror image, with few bits."""
    return 40e-6 * depth + 0.3e-6 * terms


def slowdown(bits: int) -> float:
    """What that many bits multiply a cost by."""
    return 1 + (bits / 1000) ** 1.6


def eigenvalues(
    formula: Evaluable,
    d: int,
    wanted: np.ndarray,
    bits: int,
    affordable: Callable[[int], bool],
    progress: bool | None,
) -> Estimate:
    """The eigenvalues on S^d, as far as the bits that are `affordable` can resolve them."""
    compute = functools.partial(_integrate, formula, d, len(wanted) - 1, progress)
    return converge(compute, wanted, bits, formula.depth, affordable)


def _integrate(
    formula: Evaluable, d: int, max_degree: int, progress: bool | None, bits: int
) -> list[arb]:
    """Gauss–Legendre panels on [0, π/2] and its mirror image, halving towards the poles."""

    @functools.cache
    def rule(size: int) -> np.ndarray:
        return np.array([arb.legendre_p_root(size, i, weight=True) for i in range(size)]).T

    def panel(left: arb, right: arb) -> np.ndarray:
        half = (right - left) / 2
        nodes, weights = rule(bits // 4 + 4 + int(0.75 * (max_degree + d) * float(half)))
        angles = left + half * (1 + nodes)
        t = np.array([angle.cos() for angle in angles])
        near, far = values(formula, t), values(formula, -t)
        plain = half * weights
        density = plain * np.array([angle.sin() ** (d - 1) for angle in angles])
        return np.array(
            [t, density * (near + far), density * (near - far), plain * near, plain * far]
        )

    tolerance = values(formula, np.array([arb(1)]))[0] * arb(2) ** -bits
    edge = arb.pi() / 2
    panels, rest = [], panel(arb(0), edge)
    for _ in range(bits):
        outer, inner = panel(edge / 2, edge), panel(arb(0), edge / 2)
        change = rest[3:].sum(axis=1) - outer[3:].sum(axis=1) - inner[3:].sum(axis=1)
        panels.append(outer)
        rest, edge = inner, edge / 2
        if all(abs(c.mid()) < tolerance.mid() for c in change):
            break
    t, *weighted = np.hstack([*panels, rest])[:3]
    scale = (arb(d + 1) / 2).gamma() / (arb(d) / 2).gamma() / arb.pi().sqrt()
    previous, current, result = t, np.full(len(t), arb(1)), []
    with progress_bar(max_degree + 1, f"{bits:,} bits", " degrees", progress) as bar:
        for k, terms in zip(range(max_degree + 1), itertools.cycle(weighted)):
            result.append(scale * terms.dot(current))
            following = next_polynomial(arb(k), d, t, current, previous) if k else t
            previous, current = current, following
            bar.update()
    return result
