"""A sample's residuals cover what its kernel's entries lose, against 40 digits."""

import mpmath as mp
import numpy as np
import pytest
from sklearn.metrics.pairwise import rbf_kernel

import ntkspec as ns

RNG = np.random.default_rng(0)
ROWS = RNG.normal(size=(12, 3))


def relu(p, q, c):
    angle = mp.acos(max(-1, min(1, c / mp.sqrt(p * q))))
    slopes = (mp.pi - angle) / (2 * mp.pi)
    return mp.sqrt(p * q) * mp.sin(angle) / (2 * mp.pi) + c * slopes, slopes


def erf(p, q, c):
    product = (1 + 2 * p) * (1 + 2 * q)
    return 2 / mp.pi * mp.asin(2 * c / mp.sqrt(product)), 4 / mp.pi / mp.sqrt(product - 4 * c**2)


def ntk(depth, bias=0, dual=relu, gain=2):
    def entry(a, b):
        p, q, c = (gain * mp.fdot(u, v) + bias**2 for u, v in [(a, a), (b, b), (a, b)])
        tangent = c
        for _ in range(depth):
            mean, slopes = dual(p, q, c)
            p, q, c = (gain * own + bias**2 for own in (dual(p, p, p)[0], dual(q, q, q)[0], mean))
            tangent = c + gain * slopes * tangent
        return tangent

    return entry


def gaussian(rate):
    return lambda a, b: mp.exp(-rate * sum((u - v) ** 2 for u, v in zip(a, b, strict=True)))


def cone(angle):
    x = np.array([0.3, 0.5, 0.8]) + angle * ROWS
    return x / np.linalg.norm(x, axis=1, keepdims=True)


PLAIN, BIASED = ns.MLP(3).ntk, ns.MLP(3, b_std=1.0).ntk
STAX = ns.stax.serial(ns.stax.Dense(1, 6**0.5, 1.0), ns.stax.Relu(), ns.stax.Dense(1, 2**0.5, 1.0))
CASES = {
    **{f"angle {a:g}": (PLAIN, cone(a), ntk(3)) for a in (1e-3, 1e-6, 1e-8, 1e-10)},
    "opposite": (PLAIN, cone(1e-6) * np.resize([1, -1], (12, 1)), ntk(3)),
    "any lengths": (PLAIN, cone(1e-6) * RNG.uniform(1, 9, (12, 1)), ntk(3)),
    "ordered": (ns.MLP(40, w_std=1.0, b_std=0.5).ntk, cone(1), ntk(40, 0.5, gain=1)),
    **{f"size {s:g}": (BIASED, s * ROWS[:, :1], ntk(3, 1)) for s in (1e-8, 1e-4, 1e4, 1e8)},
    "far from 0": (BIASED, 2000 + ROWS[:, :1], ntk(3, 1)),
    "saturated": (ns.MLP(2, "erf", b_std=1.0).ntk, 1e4 * ROWS, ntk(2, 1, erf)),
    "narrow": (ns.Kernel.gaussian(2.0**-13), cone(1e-4), gaussian(2**25)),
    **{f"stax {s:g}": (STAX[2], s * ROWS, ntk(1, 1)) for s in (1e-8, 1e-4, 1, 1e4)},
    "function": (lambda a, b: rbf_kernel(a, b, gamma=1), 1000 + ROWS, gaussian(1)),
}


def exact_matrix(entry, x):
    rows = [mp.matrix(row.tolist()) for row in x]
    if np.allclose(np.linalg.norm(x, axis=1), 1):
        rows = [row / mp.norm(row) for row in rows]
    return mp.matrix([[entry(a, b) for b in rows] for a in rows])


@pytest.mark.parametrize("case", CASES)
def test_residuals_cover_the_entries_error(case):
    kernel, x, entry = CASES[case]
    with mp.workdps(40):
        exact = sorted(map(float, mp.eigsy(exact_matrix(entry, x) / len(x), eigvals_only=True)))
    s = ns.sample_spectrum(kernel, x)
    assert (np.abs(s.estimates - exact[::-1]) <= s.residuals).all()
    assert s.residuals.max() < 1e-4 * s.estimates[0]


def test_one_close_pair_among_many_points_is_found_and_ordinary_points_lose_nothing():
    x = ns.Sphere(2).sample(1000)
    x[1] = x[0]
    plain = ns.sample_spectrum(PLAIN, x, top=1)
    assert plain.residuals[0] < 1e-13 * plain.estimates[0]
    x[[500, 900]] = cone(1e-8)[:2]
    with mp.workdps(40):
        lost = abs(PLAIN.gram(x[[500, 900]])[0, 1] - exact_matrix(ntk(3), x[[500, 900]])[0, 1])
    assert ns.sample_spectrum(PLAIN, x, top=1).residuals[0] > lost / 1000 > 10 * plain.residuals[0]
