"""Ordinary kernels and activations are taken, and nothing of anyone else's is disturbed."""

import functools
import math
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import flint
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from cases import long, long_after
from scipy.spatial import distance
from sklearn.gaussian_process import kernels
from sklearn.metrics import pairwise

import ntkspec as ns
from ntkspec.spectral import extended

stax, CIRCLE = ns.stax, ns.Sphere(1)
X = CIRCLE.grid(48)[0]
quietly = pytest.mark.filterwarnings("ignore::ntkspec.SpectrumWarning")


def median_bandwidth(a, b):
    squares = distance.cdist(a, b, "sqeuclidean")
    return np.exp(-squares / np.median(squares))


@pytest.mark.parametrize(
    "function",
    long_after(
        4,
        [
            lambda a, b: a @ b.T,
            lambda a, b: jnp.exp(a @ b.T / 9),
            lambda a, b: np.exp(-distance.cdist(a, b)),
            pairwise.rbf_kernel,
            functools.partial(pairwise.polynomial_kernel, degree=2),
            kernels.Matern() + kernels.WhiteKernel(0.1),
            median_bandwidth,
            lambda *samples: np.inner(*samples),
        ],
    ),
)
def test_any_function_of_two_samples_is_a_kernel(function):
    x = np.random.default_rng(0).normal(size=(600, 3))
    with jax.enable_x64(True):
        matrix = np.asarray(function(x) if isinstance(function, kernels.Kernel) else function(x, x))
    exact = np.linalg.eigvalsh(matrix / 600)[::-1]
    for s in (ns.sample_spectrum(function, x), ns.sample_spectrum(matrix.tolist())):
        np.testing.assert_allclose(s.eigenvalues, exact, rtol=0, atol=1e-9 * exact[0])


def test_a_bad_matrix_is_refused_with_its_defect():
    for matrix, message in [
        ([[1, 0.5], [0.25, 1]], "not symmetric.*0.25"),
        ([[1, 2], [2, 1]], "not positive.*-0.5"),
        (np.ones((2, 3)), r"\(2, 3\)"),
    ]:
        for top in (None, 1):
            with pytest.raises(ValueError, match=message):
                ns.sample_spectrum(matrix, top=top)


def test_a_graph_kernel_spans_several_blocks():
    rng = np.random.default_rng(0)
    nodes, edges = rng.normal(size=(530, 3, 2)), rng.random((530, 3, 3))
    layers = stax.Dense(1), stax.Relu(), stax.Aggregate(1), stax.GlobalAvgPool(), stax.Dense(1)
    kernel_fn = functools.partial(stax.serial(*layers)[2], pattern=(edges, edges))
    with jax.enable_x64(True), jax.numpy_rank_promotion("allow"):
        matrix = np.asarray(jax.jit(lambda x: kernel_fn(x, x, "ntk"))(nodes))
    s = ns.sample_spectrum(kernel_fn, nodes, top=3)
    np.testing.assert_allclose(s.eigenvalues, np.linalg.eigvalsh(matrix / 530)[:-4:-1])


@quietly
@pytest.mark.parametrize(
    ("function", "name"),
    [
        (jax.nn.relu, "relu"),
        (lambda u: np.where(u > 0, u, 0), "relu"),
        (jax.nn.leaky_relu, "leaky_relu"),
        (jnp.abs, "abs"),
        (math.erf, "erf"),
        (functools.partial(jax.nn.gelu, approximate=False), "gelu"),
        (jax.nn.swish, "SiLU"),
        (jax.nn.softplus, "softplus"),
        (jnp.tanh, "tanh"),
        (jax.nn.sigmoid, "sigmoid"),
        (lambda u: jnp.maximum(u, 0) ** 2, "relu2"),
    ],
)
def test_an_activation_is_the_same_by_name_or_by_function(function, name):
    by_function, by_name = (ns.spectrum(ns.MLP(1, a).ntk, CIRCLE, 20) for a in (function, name))
    np.testing.assert_array_equal(by_function.eigenvalues, by_name.eigenvalues)
    assert by_name.null.any() and by_function.relative_errors.max() < 1e-9


def test_lookalikes_are_not_taken_for_a_known_activation():
    passes_through = jax.custom_jvp(jax.nn.relu)
    passes_through.defjvp(lambda u, du: (jax.nn.relu(u[0]), du[0]))
    for function in (jax.nn.relu6, jax.nn.gelu, lambda u: jnp.clip(u, 0, 1e4), passes_through):
        profile = ns.MLP(1, function).ntk.profile()
        assert profile.formula is None and profile.expansion is None
    with pytest.raises(ValueError, match="each entry"):
        ns.MLP(1, jax.nn.softmax).ntk(0.0)


def on_torus(net):
    return ns.project(net.ntk, ns.Torus(1), 2)


def scaled_stax(activation, w_std=1.0, radius=1.0):
    network = stax.serial(stax.Dense(1, w_std, 0.2), activation(), stax.Dense(1))
    return ns.Kernel.from_stax(network, 4, radius=radius)


CUBE = ns.Hypercube(4)
BUILT_FROM = {
    "slope": lambda v: ns.project(ns.MLP(2, "leaky_relu", negative_slope=v).ntk, CUBE, 2),
    "kappa": lambda v: ns.project(ns.TwoLayerReLU(w_std=v).nngp, CUBE, 2),
    "activation": lambda v: ns.project(ns.MLP(1, lambda u: jnp.sin(v * u)).ntk, CIRCLE, 2),
    "bandwidth": lambda v: ns.project(ns.Kernel.laplace(v), CUBE, 2),
    "stax": lambda v: ns.project(scaled_stax(stax.Relu, w_std=v), CUBE, 2),
    "radius": lambda v: ns.project(scaled_stax(stax.Erf, radius=v), ns.Sphere(3), 2),
    "amplitudes": lambda v: on_torus(ns.FourierFeatures(ns.MLP(1), [1, 2], [v, 1.0])),
    "frequencies": lambda v: ns.FourierFeatures(ns.MLP(1), [v, 2.0]).ntk.gram([0.1, 0.3]),
    "gram": lambda v: ns.MLP(1, b_std=v).ntk.gram(X[:3]),
    "rows": lambda v: ns.MLP(1, "erf", b_std=v).ntk.gram(2 * X[:3]),
    "points": lambda v: ns.MLP(1, "erf").ntk.gram(v * X[:3]),
}


@pytest.mark.parametrize(
    "name", [long(n) if n in ("activation", "stax", "slope", "radius") else n for n in BUILT_FROM]
)
def test_gradients_in_whatever_a_kernel_was_built_from(name):
    def total(v):
        return BUILT_FROM[name](v).sum()

    with jax.enable_x64(True):
        exact = float(total(0.4 + 1e-5) - total(0.4 - 1e-5)) / 2e-5
        assert abs(exact) > 1e-3
        assert float(jax.jit(jax.grad(total))(0.4)) == pytest.approx(exact, rel=1e-6)


def test_only_a_spectrum_by_frequency_needs_a_plane():
    rng = np.random.default_rng(0)
    net, v = ns.FourierFeatures(ns.MLP(1), rng.normal(size=(5, 3))), rng.random((9, 3))
    gram = ns.MLP(1).ntk(np.cos(2 * np.pi * (v[:, None] - v) @ net.frequencies.T).mean(axis=2))
    np.testing.assert_allclose(net.ntk(v[:, None] - v), gram)
    s = ns.sample_spectrum(net.ntk, v)
    np.testing.assert_allclose(s.eigenvalues, np.linalg.eigvalsh(gram / 9)[::-1])
    run = ns.train(net, v, v[:, 0], width=32, optimizer=optax.sgd(0.1), steps=5)
    assert run.losses[-1] < run.losses[0]
    with pytest.raises(ValueError, match="d = 1 or 2.*sample_spectrum"):
        ns.spectrum(net.ntk, net.domain, 3)


def test_pixel_coordinates_are_pointed_to_the_right_call():
    with pytest.raises(ValueError, match="coordinates, use MLP.*FourierFeatures"):
        ns.TwoLayerReLU().ntk.gram([[3, 17], [4, 17]])


def test_threads_keep_flints_precision_apart(monkeypatch):
    before, kept, values = flint.ctx.prec, [], extended.values

    def slowly(formula, t):
        bits = flint.ctx.prec
        time.sleep(0.1)  # Any other thread that may run, does.
        kept.append(flint.ctx.prec == bits)
        return values(formula, t)

    monkeypatch.setattr(extended, "values", slowly)
    with ThreadPoolExecutor(2) as pool:
        spectra = [
            pool.submit(ns.spectrum, ns.Kernel.gaussian(), ns.Hypercube(d), d) for d in (4, 90)
        ]
    assert kept and all(kept) and flint.ctx.prec == before
    assert all(s.result().resolved.all() for s in spectra)


@pytest.mark.long
def test_the_users_own_neural_tangents_works_beside_ours():
    code = """
import importlib.util, sys, pytest, ntkspec as ns
ours = ns.stax
# A user has to get past its __init__, as ntkspec does.
spec = importlib.util.find_spec("neural_tangents")
sys.modules[spec.name] = importlib.util.module_from_spec(spec)
from neural_tangents import stax
own = stax.serial(stax.Dense(1, 2**0.5), stax.Relu(), stax.Dense(1))
assert abs(ns.Kernel.from_stax(own, 2)(1.0) - 1) < 1e-14
with pytest.raises(ValueError, match="second copy"):
    ns.Kernel.from_stax(ours.serial(stax.Dense(1), ours.Relu()), 2)
"""
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("method", ["series", "quadrature", "extended"])
def test_a_long_spectrum_shows_its_progress(method, capsys):
    ns.spectrum(ns.MLP(2).ntk, CIRCLE, 5, method, progress=True)
    assert "0/6" in capsys.readouterr().err


def test_labelling_generic_points_needs_no_slow_factorisation(monkeypatch):
    s = ns.sample_spectrum(ns.MLP(2).ntk, ns.Sphere(11).sample(300))
    for name in ("eigh", "svd"):
        monkeypatch.delattr(np.linalg, name)
    assert np.bincount(s.degrees[:13]).tolist() == [1, 12]
