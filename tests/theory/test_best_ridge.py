"""Learning curves at the best ridge, against scikit-learn's leave-one-out and a closed form."""

import numpy as np
import pytest
from sklearn.linear_model import RidgeCV

import ntkspec as ns

RNG = np.random.default_rng(0)
X = RNG.normal(size=(60, 15))
Y = X @ RNG.normal(size=(15, 2)) / 4 + RNG.normal(size=(60, 2))


@pytest.mark.parametrize("kernel", [lambda a, b: a @ b.T, (np.zeros((15, 2)), lambda w, x: x @ w)])
def test_each_fit_has_the_ridge_of_leave_one_out(kernel):
    sample, sizes, rng = ns.sample_spectrum(kernel, X), [15, 40], np.random.default_rng(0)
    curve = ns.learning_curve(sample, Y, sizes, ridge="Best")

    def error(order, n):
        seen, rest = np.split(order, [n])
        ridges = np.logspace(-3, 5, 65)
        fit = RidgeCV(ridges, fit_intercept=False).fit(X[seen], Y[seen])
        return np.mean(np.sum((fit.predict(X[rest]) - Y[rest]) ** 2, axis=1))

    orders = [rng.permutation(60) for _ in range(24)]
    wanted = [np.mean([error(order, n) for order in orders]) for n in sizes]
    np.testing.assert_allclose(curve.test_mse, wanted, rtol=0.02)
    assert ns.learning_curve(sample, Y, [15]).test_mse[0] > 10 * curve.test_mse[0]


def test_by_degree_it_is_bayes_ridge():
    """A target that is drawn from the kernel is best fitted with the noise as the ridge."""
    s = ns.spectrum(ns.Kernel.from_function(lambda t: (1 + t) ** 3), ns.Sphere(9), max_degree=3)
    given = s, s.eigenvalues * s.multiplicities, [30, 300]
    best, bayes = (
        ns.learning_curve(*given, ridge=own, noise=2.0).test_mse for own in ("best", 2.0)
    )
    assert (best >= bayes * (1 - 1e-9)).all() and (best < 1.01 * bayes).all()
    with pytest.raises(ValueError, match="best"):
        ns.learning_curve(*given, ridge="auto")
