"""Spectra against SciPy's Gauss–Gegenbauer rule, and the leading eigenpairs of a large sample."""

import csv
import functools
import warnings
from pathlib import Path
from typing import Any

import jax
import numpy as np
from scipy import special
from scipy.linalg import blas
from scipy.sparse import linalg as sparse

import ntkspec as ns
from benchmarks.harness import Row, peak_memory, seconds

REFERENCE = Path(__file__).parents[1] / "tests/data/eigenvalues.csv"
EIGSH_TOLERANCE = 1e-4  # of each eigenvalue; the twentieth is about a hundredth of the first
KERNELS = {
    "ReLU, depth 3": lambda: ns.MLP(3).ntk,
    "two-layer": lambda: ns.TwoLayerReLU().ntk,
    "erf, depth 3": lambda: ns.MLP(3, "erf", 1.5, 0.1).ntk,
    "sin, depth 3": lambda: ns.MLP(3, "sin", 1.5, 0.1).ntk,
    "erf, depth 10, w_std 3": lambda: ns.MLP(10, "erf", 3, 0.1).ntk,
    "sin, depth 20, w_std 3": lambda: ns.MLP(20, "sin", 3, 0.1).ntk,
}
KINKED: dict[str, Any] = {
    "ELU": "elu",
    "hard tanh": jax.nn.hard_tanh,
    "max(z, 0)^0.75": lambda z: jax.nn.relu(z) ** 0.75,
}


def _scipy_rule(kernel: ns.Kernel, d: int, max_degree: int) -> np.ndarray:
    alpha, k = (d - 1) / 2, np.arange(max_degree + 1)[:, None]
    t, weights = special.roots_gegenbauer(10_000, alpha)
    polynomials = special.eval_gegenbauer(k, alpha, t) / special.eval_gegenbauer(k, alpha, 1.0)
    return polynomials @ (weights * kernel(t)) / weights.sum()


def methods(d: int) -> list[Row]:
    """Each method's time, and its worst error against the reference table."""
    warnings.simplefilter("ignore")
    with REFERENCE.open() as file:
        rows = [
            r for r in csv.reader(file) if r[:7] == ["mlp", "3", "relu", "2", "0", "ntk", str(d)]
        ]
    exact = {int(r[7]): np.exp(float(r[8])) for r in rows if int(r[7]) <= 100}
    kernel, result = ns.MLP(3).ntk, []
    for method in ("series", "quadrature", "gegenbauer", "extended", "SciPy"):
        call = functools.partial(ns.spectrum, kernel, ns.Sphere(d), 100, method)
        if method == "SciPy":
            call = functools.partial(_scipy_rule, kernel, d, 100)
        cold, warm, s = seconds(call), seconds(call, 3), call()
        values, resolved = (s, None) if method == "SciPy" else (s.estimates, int(s.resolved.sum()))
        error = np.abs(values[list(exact)] / list(exact.values()) - 1).max()
        result.append(
            {
                "sphere": f"S^{d}",
                "method": method,
                "rel. error": error,
                "resolved of 101": resolved,
                "cold s": cold,
                "warm s": warm,
            }
        )
    return [{**row, "speed-up": result[-1]["warm s"] / row["warm s"]} for row in result]


def degree(name: str, d: int, max_degree: int) -> list[Row]:
    """The first call's time, and the stated error, at one size."""
    kernel, sphere, spectrum, found = KERNELS[name](), ns.Sphere(d), ns.spectrum, []
    cold = seconds(lambda: found.append(spectrum(kernel, sphere, max_degree)))
    outcome = {
        "method": found[0].method,
        "error bound": found[0].relative_errors.max(),
        "cold s": cold,
    }
    return [{"NTK": name, "sphere": f"S^{d}", "degree": max_degree, **outcome, **peak_memory()}]


def activation(name: str, depth: int, w_std: float, b_std: float, d: int) -> list[Row]:
    """The first call's time to degree 100, and how many degrees get nine digits."""
    warnings.simplefilter("ignore")
    kernel, sphere, found = ns.MLP(depth, name, w_std, b_std).ntk, ns.Sphere(d), []
    spectrum = ns.spectrum
    cold = seconds(lambda: found.append(spectrum(kernel, sphere, 100)))
    errors = found[0].relative_errors[~found[0].null]
    network = {"activation": name, "depth": depth, "w_std": w_std, "b_std": b_std}
    outcome = {
        "method": found[0].method,
        "nine digits": f"{(errors <= 1e-9).sum()} of {len(errors)}",
        "error bound": errors.max() if (errors < 1).all() else None,
        "cold s": cold,
    }
    return [{**network, "sphere": f"S^{d}", **outcome}]


def kinked(name: str, d: int) -> list[Row]:
    """The first call's time, and the worst stated error. The bias leaves no degree null."""
    kernel, sphere, found = ns.MLP(3, KINKED[name], b_std=0.1).ntk, ns.Sphere(d), []
    spectrum = ns.spectrum
    cold = seconds(lambda: found.append(spectrum(kernel, sphere, 64)))
    bound = found[0].relative_errors.max()
    return [{"activation": name, "sphere": f"S^{d}", "error bound": bound, "cold s": cold}]


def sample(d: int, solver: str) -> list[Row]:
    """20 pairs for 20,000 points, by ntkspec or from their stored Gram matrix of 3.2 GB."""
    kernel, x, found = ns.MLP(3).ntk, ns.Sphere(d).sample(20_000), []

    def ours() -> None:
        s = ns.sample_spectrum(kernel, x, top=20)
        found.append(s.residuals.max() / s.eigenvalues[0])

    def stored() -> None:
        gram = np.asarray(kernel.gram(x))
        # BLAS reads half of a symmetric matrix. The transpose has the order that it wants.
        half = sparse.LinearOperator(gram.shape, functools.partial(blas.dsymv, 1.0, gram.T))
        values, vectors = sparse.eigsh(half, 20, which="LA", tol=EIGSH_TOLERANCE)
        found.append(np.linalg.norm(gram @ vectors - vectors * values, axis=0).max() / values[-1])

    took = seconds(ours if solver == "ntkspec" else stored)
    row = {"sphere": f"S^{d}", "solver": solver, "s": took, "largest residual / λ₁": found[0]}
    return [row | peak_memory()]


_DEGREES = [
    *(("ReLU, depth 3", 2, top) for top in (100, 1000, 10_000)),
    ("ReLU, depth 3", 1, 10_000),
    ("ReLU, depth 3", 3071, 1000),
    ("two-layer", 783, 1000),
    ("erf, depth 3", 2, 1000),
    ("sin, depth 3", 783, 1000),
    ("erf, depth 10, w_std 3", 2, 1000),
    ("sin, depth 20, w_std 3", 9, 1000),
]
_ACTIVATIONS = [
    *(
        (name, 3, 1.5, 0.1, d)
        for name in ("tanh", "sigmoid", "silu", "softplus", "relu2")
        for d in (1, 2, 99)
    ),
    ("tanh", 10, 1.5, 0, 2),
    ("tanh", 30, 1.5, 0.1, 2),
    ("tanh", 100, 1.5, 0.1, 2),
    ("tanh", 100, 3.0, 0, 99),
]
GROUPS = {
    "methods": (
        "A depth-3 ReLU NTK to degree 100, against SciPy's rule of 10,000 nodes",
        [(methods, d) for d in (2, 9, 99)],
    ),
    "degrees": ("method='auto' at higher degrees", [(degree, *case) for case in _DEGREES]),
    "activations": (
        "NTKs of smooth activations, to degree 100",
        [(activation, *case) for case in _ACTIVATIONS],
    ),
    "sample": (
        "The leading 20 eigenpairs of a depth-3 ReLU NTK on 20,000 points",
        [(sample, d, solver) for d in (63, 2) for solver in ("ntkspec", "stored, eigsh")],
    ),
    "kinks": (
        "Depth-3 NTKs of activations with kinks, to degree 64",
        [(kinked, name, d) for name in KINKED for d in (1, 2)],
    ),
}
