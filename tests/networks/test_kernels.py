import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cases import long_after

import ntkspec as ns

stax = ns.stax
T = np.linspace(-1, 1, 41)
STYLES = [{}, {"b_std": 0.3, "residual": True}, {"b_std": 0.3, "bias_init": "zero"}]


def relu_ntk(rho, depth):
    """Of `MLP(depth)` on unit vectors, by the textbook recursion."""
    ntk = 2 * rho
    for _ in range(depth):
        angle = np.arccos(rho)
        rho = (np.sin(angle) + (np.pi - angle) * rho) / np.pi
        ntk = 2 * rho + ntk * (1 - angle / np.pi)
    return ntk


def test_two_layer_kernels_are_the_papers():
    step = (np.pi - np.arccos(T)) / (2 * np.pi)
    np.testing.assert_allclose(ns.TwoLayerReLU(bias=False).ntk(T), T * step, rtol=0, atol=1e-15)
    np.testing.assert_allclose(ns.TwoLayerReLU().ntk(T), (T + 1) * step / 2, rtol=0, atol=1e-15)


@pytest.mark.parametrize(
    "activation", long_after(3, ["relu", "erf", "gelu", "leaky_relu", "abs", "sin"])
)
@pytest.mark.parametrize("style", long_after(1, STYLES[::-1]))
def test_formulas_equal_neural_tangents(activation, style):
    net, t = ns.MLP(3, activation, **style), T[1:-1]
    for kernel in (net.ntk, net.nngp):
        np.testing.assert_allclose(kernel.profile().formula.value(t), kernel(t), rtol=0, atol=1e-12)
        shift, slope = kernel.profile().formula.log_slope(t)
        difference = (kernel(t + 1e-6) - kernel(t - 1e-6)) / 2e-6
        np.testing.assert_allclose(slope * np.exp(shift), difference, rtol=1e-6, atol=1e-7)


@pytest.mark.long
@pytest.mark.filterwarnings("ignore:`FanIn`")
@pytest.mark.parametrize("input_dim", [2, 7, 784])
def test_mlp_equals_the_same_stack_in_stax(input_dim):
    dense = stax.Dense(9, 1.3, 0.2)
    skip = stax.parallel(stax.Identity(), stax.serial(stax.Relu(), dense))
    stack = stax.serial(dense, stax.FanOut(2), skip, stax.FanInSum(), stax.Relu(), dense)
    own = ns.Kernel.from_stax(stack[2], input_dim, radius=input_dim**0.5)
    np.testing.assert_allclose(
        own(T), ns.MLP(2, "relu", 1.3, 0.2, residual=True).ntk(T), rtol=1e-12
    )


@pytest.mark.long
@pytest.mark.filterwarnings("ignore:Numerical Activation", "ignore:Using JAX autodiff")
def test_tanh_equals_neural_tangents_own_quadrature():
    stack = stax.serial(stax.Dense(1), stax.ElementwiseNumerical(jnp.tanh, 100), stax.Dense(1))
    with pytest.warns(ns.SpectrumWarning, match="ElementwiseNumerical"):
        own = ns.Kernel.from_stax(stack, 2, radius=2**0.5)
    np.testing.assert_allclose(ns.MLP(1, "tanh", w_std=1).ntk(T), own(T), rtol=0, atol=1e-8)


@pytest.mark.long
@pytest.mark.parametrize("erf", [jax.scipy.special.erf, math.erf])
def test_any_callable_is_an_activation(erf):
    # The sign hides from the library which function this is, and changes no kernel.
    kernel = ns.MLP(2, lambda u: -erf(u)).ntk
    assert kernel.profile().formula is None
    np.testing.assert_allclose(kernel(T), ns.MLP(2, "erf").ntk(T), rtol=0, atol=1e-11)


@pytest.mark.long
@pytest.mark.optimised
@pytest.mark.parametrize("style", [*STYLES, {"activation": "gelu"}])
def test_finite_kernel_converges_to_the_ntk(style):
    net, x = ns.MLP(2, **style), ns.Sphere(2).sample(6)
    limit = net.ntk.gram(x)

    narrow, wide = (
        np.array([ns.empirical_kernel(net, x, width=width, seed=seed) for seed in range(16)])
        - limit
        for width in (32, 1024)
    )
    assert np.linalg.norm(wide) < np.linalg.norm(narrow) / 3  # m^(−1/2) would give 5.7
    assert np.all(np.abs(wide.mean(axis=0)) < 5 * wide.std(axis=0) / np.sqrt(16))


@pytest.mark.parametrize("net", [ns.TwoLayerReLU(w_std=2), ns.MLP(1, b_std=1, bias_init="zero")])
def test_nngp_is_the_covariance_of_the_outputs(net):
    x = ns.Sphere(1).sample(4).astype(np.float32)
    keys = jax.random.split(jax.random.key(0), 40_000)
    outputs = np.asarray(jax.vmap(lambda key: net.apply(net.init(key, 2, 16), x))(keys))
    np.testing.assert_allclose(
        outputs.T @ outputs / 40_000, net.nngp.gram(x), rtol=0, atol=0.04 * net.nngp(1)
    )


def test_equal_and_opposite_float32_points_get_the_ends():
    x = ns.Sphere(63).sample(50).astype(np.float32)
    kernel = ns.MLP(10).ntk
    gram = kernel.gram(np.vstack([x, x, -x]))
    np.testing.assert_allclose(np.diag(gram), 22, rtol=1e-13)
    np.testing.assert_allclose(np.diag(gram, 50)[:50], 22, rtol=1e-13)
    np.testing.assert_allclose(np.diag(gram, 100), relu_ntk(-1.0, 10), rtol=1e-13)


def test_gram_in_blocks_is_the_kernel_of_the_cosines():
    x, kernel = ns.Sphere(2).sample(1600), ns.Kernel.gaussian(0.7)
    exact = np.exp((x @ x.T - 1) / 0.49)
    np.testing.assert_allclose(kernel.gram(x), exact, rtol=1e-12)
    np.testing.assert_allclose(kernel.gram(x.tolist(), x[:3]), exact[:, :3], rtol=1e-12)


@pytest.mark.parametrize("module", [np, math, jnp])
def test_functions_may_use_any_library(module):
    kernel = ns.Kernel.from_function(lambda t: module.exp(t))
    np.testing.assert_allclose(kernel(T.reshape(1, -1)), np.exp(T)[None], rtol=1e-15)


def test_spellings():
    assert ns.MLP(np.int8(2), "Leaky_ReLU") == ns.MLP(2.0, "leaky-relu") == ns.MLP(2, "leaky_relu")
    assert ns.MLP(1, "ReLU") == ns.MLP(1)
    with pytest.raises(ValueError, match="relu, leaky_relu, abs"):
        ns.MLP(1, "swish")


@pytest.mark.parametrize("row", [[3, 4], [0, 0], [np.nan, 0], [np.inf, 0]])
def test_bad_rows_are_named(row):
    with pytest.raises(ValueError, match=r"row 1.*np\.linalg\.norm"):
        ns.TwoLayerReLU().ntk.gram([[1, 0], row, [5, 5]])


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: ns.MLP(0), "depth=0 must be at least 1"),
        (lambda: ns.MLP(10**6), "limit of 1,000"),
        (lambda: ns.MLP(1, w_std=np.nan), "w_std=nan"),
        (lambda: ns.MLP(900, w_std=4).ntk(0), "range of float64"),
        (lambda: ns.MLP(1).ntk(2), "no cosine"),
        (lambda: ns.Kernel.from_function(np.sqrt)([0.5, -0.25]), "t=-0.25"),
        (lambda: ns.Kernel.from_function(math.sqrt)([0.5, -0.25]), "t=-0.25"),
        (lambda: ns.MLP(1).ntk.gram(ns.Sphere(1).sample(10**6)), "8,000 GB"),
        (lambda: ns.FourierFeatures(ns.MLP(1), [1, 2], [0, 0]), "all zero"),
    ],
)
def test_mistakes_are_named(build, message):
    with pytest.raises(ValueError, match=message):
        build()


def test_kernels_that_are_not_zonal_are_refused():
    convolution = stax.serial(stax.Conv(4, (3, 3)), stax.Relu(), stax.Flatten(), stax.Dense(1))[2]
    dense, stretch = stax.Dense(1)[2], np.arange(1.0, 10)[None]
    for kernel_fn in (convolution, lambda a, b, get: dense(a * stretch, b * stretch, get)):
        with pytest.raises(ValueError, match="not a function of the cosine.*sample_spectrum"):
            ns.Kernel.from_stax(kernel_fn, 9)


def test_fourier_feature_kernel_depends_on_the_offset():
    net = ns.FourierFeatures(ns.MLP(2), [[1, 0], [2, -3]], [1, 0.5])
    v = ns.Torus(2).sample(6)
    np.testing.assert_allclose(net.ntk.gram(v), net.ntk(v[:, None] - v), rtol=1e-12)
    offsets = 2 * np.pi * (v[:, None] - v)
    t = (np.cos(offsets[..., 0]) + np.cos(offsets @ [2, -3]) / 4) / 1.25
    np.testing.assert_allclose(net.ntk.gram(v), relu_ntk(t, 2), rtol=1e-12)
    np.testing.assert_allclose(net.features(v) @ net.features(v).T, t, rtol=0, atol=1e-14)
