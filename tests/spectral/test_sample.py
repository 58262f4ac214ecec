import jax
import numpy as np
import pytest

import ntkspec as ns
from ntkspec.kernels import pairs
from ntkspec.spectral import sample

KERNEL = ns.TwoLayerReLU().ntk


def assert_eigenpairs(s, gram, atol=1e-13):
    matrix, vectors = gram / len(gram), s.eigenvectors
    np.testing.assert_allclose(
        s.eigenvalues, np.linalg.eigvalsh(matrix)[::-1][: vectors.shape[1]], rtol=0, atol=atol
    )
    np.testing.assert_allclose(matrix @ vectors, vectors * s.eigenvalues, rtol=0, atol=atol)
    np.testing.assert_allclose(vectors.T @ vectors, np.eye(vectors.shape[1]), rtol=0, atol=1e-10)


@pytest.mark.parametrize("n", [1, 2, 32, 33])
def test_shuffled_and_turned_grid_goes_through_the_fft(n):
    rng = np.random.default_rng(0)
    angles, y = 0.3 + 2 * np.pi * rng.permutation(n) / n, rng.normal(size=n)
    x = np.stack([np.cos(angles), np.sin(angles)], axis=1)
    s = ns.sample_spectrum(KERNEL, x)
    assert s.method == "fft"
    assert_eigenpairs(s, KERNEL.gram(x))
    np.testing.assert_allclose(s.alignment(y), (y @ s.eigenvectors) ** 2 / n, rtol=0, atol=1e-14)


def test_large_grid_needs_no_matrix():
    s = ns.sample_spectrum(KERNEL, ns.Sphere(1).grid(200_000)[0])
    exact = ns.spectrum(KERNEL, ns.Sphere(1), 5).eigenvalues
    np.testing.assert_allclose(s.eigenvalues[:11], exact[s.degrees[:11]], rtol=1e-7)


def test_large_sample_is_refused_with_the_way_out():
    with pytest.raises(ValueError, match="GB.*top="):
        ns.sample_spectrum(KERNEL, ns.Sphere(2).sample(60_000))


def test_leading_pairs_without_the_matrix(monkeypatch, capsys):
    monkeypatch.setattr(sample, "DENSE_FOR_TOP", 0)
    x = ns.Sphere(15).sample(1200)
    s, gram = ns.sample_spectrum(KERNEL, x, top=20, progress=True), KERNEL.gram(x)
    assert s.method == "lobpcg" and "Gram matrix" in capsys.readouterr().err
    assert_eigenpairs(s, gram, atol=1e-6 * s.eigenvalues[0])
    misfit = np.linalg.norm(gram @ s.eigenvectors / 1200 - s.eigenvectors * s.eigenvalues, axis=0)
    np.testing.assert_allclose(s.residuals, misfit, rtol=0, atol=1e-13)


@pytest.mark.parametrize("scale", [1e-200, 1e200])
def test_leading_pairs_at_any_scale(scale, monkeypatch):
    monkeypatch.setattr(sample, "DENSE_FOR_TOP", 0)
    x = ns.Sphere(2).sample(600)
    s = ns.sample_spectrum(scale * np.exp(x @ x.T), top=2)
    assert s.method == "lobpcg"
    exact = np.linalg.eigvalsh(np.exp(x @ x.T) / 600)[::-1]
    np.testing.assert_allclose(s.eigenvalues / scale, exact[:2], rtol=1e-6)


def test_leading_pairs_do_not_hide_a_large_negative_eigenvalue(monkeypatch):
    monkeypatch.setattr(sample, "DENSE_FOR_TOP", 0)
    x = ns.Sphere(2).sample(600)
    with pytest.raises(ValueError, match="not positive definite"):
        ns.sample_spectrum(KERNEL.gram(x) - 9, top=3)
    with pytest.warns(ns.SpectrumWarning, match="not positive definite"):
        ns.sample_spectrum(lambda a, b: np.exp(a @ b.T) - 9, x, top=3)


@pytest.mark.long
def test_one_exact_product_confirms_the_tables_pairs(monkeypatch):
    x, products, exact = ns.Sphere(2).sample(3100), [], pairs.KernelGram.matmat
    monkeypatch.setattr(
        pairs.KernelGram, "matmat", lambda *given: products.append(1) or exact(*given)
    )
    s = ns.sample_spectrum(KERNEL, x, top=20)
    assert len(products) == 1
    assert_eigenpairs(s, KERNEL.gram(x), atol=1e-6 * s.eigenvalues[0])


@pytest.mark.parametrize(
    ("kernel", "rtol"),
    [
        (KERNEL, 1e-11),  # finer than the table
        (ns.Kernel.from_function(lambda t: t), 1e-6),  # of lower rank than the block
        (ns.Kernel.gaussian(0.05), 1e-6),  # with hardly any gaps
        (lambda a, b: (1 + a @ b.T) ** 9, 1e-6),  # without a table
    ],
)
def test_leading_pairs_are_the_dense_ones(monkeypatch, kernel, rtol):
    x, weights = ns.Sphere(2).sample(700), np.random.default_rng(0).exponential(size=700)
    weights[:50] = 0
    dense = ns.sample_spectrum(kernel, x, top=8, weights=weights)
    monkeypatch.setattr(sample, "DENSE_FOR_TOP", 0)
    s = ns.sample_spectrum(kernel, x, top=8, weights=weights, rtol=rtol)
    assert s.method == "lobpcg"
    np.testing.assert_allclose(s.estimates, dense.estimates, rtol=0, atol=rtol * s.estimates[0])
    np.testing.assert_allclose(s.eigenvectors.T @ s.eigenvectors, np.eye(8), atol=1e-13)


def test_large_matrices_stay_in_jax_and_are_the_same(monkeypatch):
    x = ns.Sphere(2).sample(300)
    by_numpy = KERNEL.gram(x)
    monkeypatch.setattr(pairs, "FEWEST_ENTRIES_IN_JAX", 0)
    gram = pairs.KernelGram(pairs.Pairs.of(KERNEL.profile(), x))
    assert not isinstance(gram.block(*gram.parts * 2), np.ndarray)
    np.testing.assert_allclose(gram.matrix(), by_numpy, rtol=0, atol=1e-13)
    np.testing.assert_allclose(KERNEL.gram(x[:9], x), by_numpy[:9], rtol=0, atol=1e-13)
    np.testing.assert_allclose(gram.matmat(x), by_numpy @ x, rtol=0, atol=1e-12)
    under_jit = jax.jit(lambda: ns.MLP(1, "erf").ntk.gram(x[:9]))()
    np.testing.assert_allclose(under_jit, ns.MLP(1, "erf").ntk.gram(x[:9]), rtol=0, atol=1e-5)


def test_decay_exponent_by_rank():
    basis = np.linalg.qr(np.random.default_rng(0).normal(size=(60, 50)))[0]
    s = ns.sample_spectrum(basis * np.arange(1, 51) ** -1.7 @ basis.T)
    assert s.decay_exponent([3, 10, 50]) == pytest.approx(1.7, abs=1e-9)
    for ranks, cause in (([5, 51], "rank 51"), ([5, 5], "two ranks"), ([0, 5], "ranks")):
        with pytest.raises(ValueError, match=cause):
            s.decay_exponent(ranks)


def test_an_uneven_density_keeps_the_exponent():
    """By Weyl's law, λ ~ rank^(−2) on any curve. The midpoint rule stands for the density."""
    even = 2 * np.pi * np.arange(1000) / 1000
    angles = even + 0.6 * np.sin(even)
    s = ns.sample_spectrum(KERNEL, np.column_stack([np.cos(angles), np.sin(angles)]))
    assert s.decay_exponent(range(40, 100)) == pytest.approx(2, abs=0.05)


@pytest.mark.parametrize("d", [2, 4])
def test_eigenvectors_are_labelled_by_degree(d):
    sphere, kernel = ns.Sphere(d), ns.TwoLayerReLU(bias=False).ntk
    s = ns.sample_spectrum(kernel, sphere.sample(400))
    counts = ns.spectrum(kernel, sphere, 2).multiplicities.astype(int)
    np.testing.assert_array_equal(np.bincount(s.degrees[: counts.sum()]), counts)
    assert not s.null[: counts.sum()].any()


def test_null_directions_are_told_from_weak_ones():
    x, w = ns.Sphere(2).grid(128)
    plain = ns.sample_spectrum(ns.TwoLayerReLU(bias=False).ntk, x, weights=w)
    lost = (plain.eigenvalues == 0) & plain.null
    assert lost.sum() == 64 - 3  # all the odd functions but the linear ones
    weak = ns.sample_spectrum(ns.Kernel.gaussian(3), x, weights=w)
    assert not weak.resolved.all() and not weak.null.any()


def test_any_kernel_fn_on_any_inputs():
    layers = ns.stax.Conv(4, (2, 2)), ns.stax.Relu(), ns.stax.GlobalAvgPool(), ns.stax.Dense(1)
    kernel_fn = ns.stax.serial(*layers)[2]
    images = np.random.default_rng(0).normal(size=(12, 4, 4, 2))
    s = ns.sample_spectrum(kernel_fn, images, get="nngp")
    with jax.enable_x64(True), jax.numpy_rank_promotion("allow"):
        gram = np.asarray(jax.jit(lambda x: kernel_fn(x, None, "nngp"))(images))
    assert_eigenpairs(s, gram)
    assert (s.degrees == -1).all()
