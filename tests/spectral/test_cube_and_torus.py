import numpy as np
import pytest
from cases import long

import ntkspec as ns


@pytest.mark.parametrize(
    "kernel",
    [
        ns.MLP(3).ntk,
        ns.TwoLayerReLU(bias=False).ntk,
        ns.MLP(2, "erf").nngp,
        ns.Kernel.from_function(np.exp),
    ],
)
def test_cube_equals_the_gram_matrix(kernel):
    cube = ns.Hypercube(8)
    s = ns.spectrum(kernel, cube, 8)
    brute = np.linalg.eigvalsh(kernel.gram(cube.grid()[0]) / 256)
    np.testing.assert_allclose(
        np.sort(np.repeat(s.eigenvalues, s.multiplicities.astype(int))), brute, rtol=0, atol=1e-14
    )


def test_large_cube_keeps_its_digits():
    s = ns.spectrum(ns.Kernel.gaussian(), ns.Hypercube(200), 200)
    exact = -1 + 200 * np.log(np.cosh(1 / 200)) + s.degrees * np.log(np.tanh(1 / 200))
    np.testing.assert_allclose(s.log_eigenvalues, exact, rtol=0, atol=1e-11)


def by_brute_force(net, n, degrees):
    v, _ = net.domain.grid(n)
    waves = np.array([net.domain.harmonic(k, v) for k in degrees])
    images = waves @ net.ntk.gram(v) / n
    values = (images * waves).mean(axis=1)
    np.testing.assert_allclose(images, values[:, None] * waves, rtol=0, atol=1e-9)
    return values


@pytest.mark.parametrize(
    ("frequencies", "n", "top"), [([1, 2, 5], 256, 10), long([[1, 0], [0, 1], [1, -1]], 48**2, 2)]
)
def test_torus_equals_the_gram_matrix(frequencies, n, top):
    net = ns.FourierFeatures(ns.MLP(2, "erf", 1.0, 0.5), frequencies, [1, 0.7, 0.5])
    s = ns.spectrum(net.ntk, net.domain, top)
    np.testing.assert_allclose(s.eigenvalues, by_brute_force(net, n, s.degrees), rtol=0, atol=1e-12)
    np.testing.assert_allclose(
        ns.project(net.ntk, net.domain, top), s.eigenvalues, rtol=0, atol=1e-5
    )


def test_one_feature_is_the_circle():
    s = ns.spectrum(ns.FourierFeatures(ns.MLP(3), [3]).ntk, ns.Torus(1), 60)
    circle = ns.spectrum(ns.MLP(3).ntk, ns.Sphere(1), 20).eigenvalues
    assert np.all(np.abs(s.eigenvalues[::3] - circle) <= s.errors[::3])
    np.testing.assert_array_equal(s.null, s.degrees % 3 != 0)
    flat = ns.spectrum(ns.FourierFeatures(ns.MLP(3), [[1, 2]]).ntk, ns.Torus(2), 8)
    np.testing.assert_array_equal(~flat.null, 2 * flat.degrees[:, 0] == flat.degrees[:, 1])
    exact = circle[np.abs(flat.degrees[flat.resolved, 0])]
    assert np.all(np.abs(flat.eigenvalues[flat.resolved] - exact) <= flat.errors[flat.resolved])


def test_torus_null_degrees_follow_the_kernels_parity():
    s = ns.spectrum(ns.FourierFeatures(ns.TwoLayerReLU(bias=False), [1, 5]).ntk, ns.Torus(1), 9)
    assert s.degrees[s.null].tolist() == [3, 7, 9]
    assert np.abs(s.estimates[s.null]).max() < 1e-14


def test_fractional_frequencies_have_no_spectrum():
    with pytest.raises(ValueError, match="whole numbers"):
        ns.spectrum(ns.FourierFeatures(ns.MLP(1), [0.5]).ntk, ns.Torus(1), 4)
