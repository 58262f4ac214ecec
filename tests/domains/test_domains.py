import itertools
import math

import mpmath
import numpy as np
import pytest
from scipy import special

import ntkspec as ns
from ntkspec.domains import gegenbauer


@pytest.mark.parametrize("d", [1, 2, 3, 9, 783, 3071])
def test_multiplicities_count_harmonic_polynomials(d):
    degrees = [0, 1, 2, 7, 100, 1000]
    exact = [math.comb(k + d, d) - (math.comb(k + d - 2, d) if k > 1 else 0) for k in degrees]
    logs = ns.Sphere(d).log_multiplicities(degrees)
    np.testing.assert_allclose(logs, [math.log(n) for n in exact], rtol=1e-14, atol=1e-13)


@pytest.mark.parametrize("a", [0.5, 19.5, 20, 1e3, 1e7, 1e20])
def test_gamma_ratio_has_no_cancellation(a):
    with mpmath.workdps(60):
        exact = float(mpmath.loggamma(mpmath.mpf(a) + 4.5) - mpmath.loggamma(a))
    assert gegenbauer.log_gamma_ratio(a, 4.5) == pytest.approx(exact, rel=1e-14)


def test_polynomials_are_chebyshev_legendre_and_gegenbauer():
    t = np.linspace(-1, 1, 9)
    scaled = special.eval_gegenbauer(7, 4, t) / special.eval_gegenbauer(7, 4, 1)
    for d, exact in [(1, np.cos(7 * np.arccos(t))), (2, special.eval_legendre(7, t)), (9, scaled)]:
        np.testing.assert_allclose(gegenbauer.polynomial(7, d, t), exact, rtol=0, atol=1e-14)


@pytest.mark.parametrize("d", [1, 2, 783])
def test_gauss_rule_has_the_moments_of_the_sphere(d):
    t, weights = gegenbauer.cosine_rule(d, 1000)
    moments = [weights @ t**power for power in (2, 4)]
    np.testing.assert_allclose(moments, [1 / (d + 1), 3 / (d + 1) / (d + 3)], rtol=1e-11)


@pytest.mark.parametrize("d", [1, 2, 3, 4])
def test_bases_are_orthonormal_on_the_grid(d):
    sphere = ns.Sphere(d)
    x, w = sphere.grid(2 * 5**d)
    basis = np.hstack([sphere.basis(k, x) for k in range(5)])
    np.testing.assert_allclose(
        basis.T @ (w[:, None] * basis), np.eye(basis.shape[1]), rtol=0, atol=1e-11
    )
    zonal = sphere.harmonic(3, x, pole=sphere.sample(1)[0])
    assert np.sum((sphere.basis(3, x).T @ (w * zonal)) ** 2) == pytest.approx(1)


def test_parities_and_waves_are_orthonormal():
    cube, torus = ns.Hypercube(5), ns.Torus(2)
    for domain, (x, w), degrees in [
        (cube, cube.grid(), range(6)),
        (torus, torus.grid(64), [(0, 0), (1, 0), (1, -2), (1, 2)]),
    ]:
        waves = np.array([domain.harmonic(k, x) for k in degrees])
        np.testing.assert_allclose((waves * w) @ waves.T, np.eye(len(waves)), rtol=0, atol=1e-14)


def mixture(sphere, x):
    pole = sphere.sample(1, seed=99)[0]
    return 2 * sphere.harmonic(1, x) + 0.5 * sphere.harmonic(2, x, pole)


@pytest.mark.parametrize("d", [1, 2])
def test_split_is_exact_on_grids(d):
    sphere = ns.Sphere(d)
    x, w = sphere.grid(72)
    split = ns.decompose(sphere, x, mixture(sphere, x), 4, weights=w)
    assert split.method == "quadrature"
    np.testing.assert_allclose(split.power, [0, 4, 0.25, 0, 0], rtol=0, atol=1e-13)
    np.testing.assert_allclose(split.components[1], 2 * sphere.harmonic(1, x), rtol=0, atol=1e-13)


@pytest.mark.parametrize(("d", "method"), [(4, "least_squares"), (40, "estimate")])
def test_split_of_random_points_states_its_scatter(d, method):
    sphere, results = ns.Sphere(d), []
    for seed in range(30):
        x = sphere.sample(400, seed)
        results.append(ns.decompose(sphere, x, mixture(sphere, x) + sphere.harmonic(3, x), 2))
    assert {r.method for r in results} == {method}
    power, errors = np.array([r.power for r in results]), np.array([r.errors for r in results])
    scatter = power.std(axis=0)[1:]
    assert np.all(np.abs(power.mean(axis=0)[1:] - [4, 0.25]) < 4 * scatter / np.sqrt(30))
    assert np.all(np.abs(np.log(errors.mean(axis=0)[1:] / scatter)) < np.log(1.7))


def test_mistakes_are_named():
    with pytest.raises(ValueError, match=r"lie on Sphere\(2\)"):
        ns.Sphere(3).harmonic(1, ns.Sphere(2).sample(5))
    with pytest.raises(ValueError, match="at least 36 points"):
        ns.decompose(ns.Sphere(2), ns.Sphere(2).sample(20), np.ones(20), 5)
    with pytest.raises(ValueError, match="do not integrate"):
        ns.decompose(ns.Sphere(2), ns.Sphere(2).sample(50), np.ones(50), 2, method="quadrature")
    for domain, d in itertools.product([ns.Sphere, ns.Hypercube, ns.Torus], [0, -1, 1.5, 10**9]):
        with pytest.raises(ValueError, match="d="):
            domain(d)
    with pytest.raises(ValueError, match="GB"):
        ns.Hypercube(60).grid()
