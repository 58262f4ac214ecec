import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import ntkspec as ns

stax = ns.stax
ROWS = np.random.default_rng(0).normal(size=(7, 3)) * np.geomspace(0.1, 2, 7)[:, None]
ROWS = np.vstack([ROWS, ROWS[3], 2 * ROWS[3], np.zeros(3)])


def by_stax(layer, b_std, get="ntk"):
    dense = stax.Dense(1, 1.3, b_std)
    kernel_fn = stax.serial(stax.Dense(1, 1.3 * 3**0.5, b_std), layer, dense, layer, dense)[2]
    with jax.enable_x64(True), jax.numpy_rank_promotion("allow"):
        return np.asarray(jax.jit(lambda x: kernel_fn(x, x, get))(ROWS))


@pytest.mark.parametrize("b_std", [0.0, 0.4])
def test_relu_on_rows_of_any_length(b_std):
    gram = ns.MLP(2, w_std=1.3, b_std=b_std).ntk.gram(ROWS)
    np.testing.assert_allclose(gram, by_stax(stax.Relu(), b_std), rtol=1e-7)
    variance = ntk = 1.69 * (ROWS**2).sum(axis=1) + b_std**2
    for _ in range(2):
        variance = 1.69 * variance / 2 + b_std**2
        ntk = variance + 1.69 * ntk / 2
    np.testing.assert_allclose([*gram.diagonal(), gram[3, 7]], [*ntk, ntk[3]], rtol=1e-13)


@pytest.mark.long
@pytest.mark.parametrize("b_std", [0.0, 0.4])
def test_a_numerical_activation_on_rows_of_any_length(b_std):
    kernel = ns.MLP(2, lambda u: -jax.scipy.special.erf(u), 1.3, b_std).ntk
    exact = by_stax(stax.Erf(), b_std)
    np.testing.assert_allclose(kernel.gram(ROWS), exact, rtol=0, atol=1e-11)
    np.testing.assert_allclose(ns.MLP(2, "erf", 1.3, b_std).ntk.gram(ROWS[:2], ROWS), exact[:2])


def test_rows_too_long_to_integrate_draw_a_warning():
    with pytest.warns(ns.SpectrumWarning, match="may be off by"):
        ns.MLP(1, "tanh").ntk.gram(100 * ROWS)


def test_the_finite_network_has_that_kernel_on_each_output():
    net = ns.MLP(1, b_std=0.4, outputs=2)
    exact = net.ntk.gram(ROWS)[:, None, :, None] * np.eye(2)[:, None]
    # Its entries scatter by a few times 1/√width.
    found = ns.empirical_kernel(net, ROWS, width=40_000)
    np.testing.assert_allclose(found, exact, rtol=0, atol=10 / 200 * exact.max())


def test_rows_are_normalised_only_as_in_training():
    net, unit = ns.MLP(1), ns.Sphere(2).sample(5)
    settings = {"width": 8, "optimizer": optax.sgd(0.1), "steps": 3, "center": False}
    on_sphere = ns.train(net, 1.0005 * unit, unit[:, 0], **settings)
    np.testing.assert_allclose(on_sphere.predict(1.0005 * unit), on_sphere.predict(unit))
    np.testing.assert_allclose(on_sphere.predict(2 * unit), 2 * on_sphere.predict(unit))
    off = ns.train(net, ROWS, ROWS[:, 0], **settings)
    np.testing.assert_allclose(off.predict(1.0005 * unit), 1.0005 * off.predict(unit))


def test_pixels_and_single_coordinates():
    kernel, pixels = ns.MLP(1, b_std=1).ntk, np.array([[0, 255], [200, 3]], np.uint8)
    np.testing.assert_array_equal(kernel.gram(pixels), kernel.gram(jnp.float32(pixels)))
    np.testing.assert_array_equal(kernel.gram([1, -1, 3]), kernel.gram([[1], [-1], [3]]))
    with pytest.raises(ValueError, match="reshape"):
        kernel.gram(np.ones((2, 8, 8)))
    with pytest.raises(ValueError, match="row 1"):
        kernel.gram([[1, 0], [np.nan, 0]])
