"""Points, and waves on them that are written out by hand."""

import jax.numpy as jnp
import numpy as np

import ntkspec as ns

RNG = np.random.default_rng(0)


def cells(*shape):
    return np.indices(shape).reshape(len(shape), -1).T


def cosine(index, shape):
    """A wave of the orthonormal DCT-II, with mean square 1."""
    factors = np.cos(np.pi * (cells(*shape) + 0.5) * index / shape)
    return (factors * np.where(np.array(index) > 0, 2**0.5, 1)).prod(axis=1)


SCATTERED = [
    (ns.Box(1), RNG.uniform(-3, 5, (400, 1)), lambda x: np.cos(np.pi * 6 * (x[:, 0] + 3) / 8)),
    (ns.Box(2), cells(40, 30)[::7], lambda x: cosine((0, 6), (40, 30))[::7]),
    (ns.Torus(2), RNG.random((600, 2)), lambda x: np.sin(2 * np.pi * x @ [2, -2])),
    (ns.Sphere(2), ns.Sphere(2).sample(500), lambda x: ns.Sphere(2).harmonic(3, x)),
    (ns.Hypercube(9), ns.Hypercube(9).sample(900), lambda x: ns.Hypercube(9).harmonic(3, x)),
]


LINE = np.arange(16) / 16
EIGENVALUES = 1 / (1 + np.arange(5.0)) ** 3


def series(amplitudes, x):
    """Degrees 0 to 4 on a `Torus(1)`, with the `EIGENVALUES`."""
    phases = 2 * np.pi * x[:, None] * np.arange(1, 5)[None]
    waves = jnp.hstack([jnp.ones((len(x), 1)), 2**0.5 * jnp.cos(phases), 2**0.5 * jnp.sin(phases)])
    return waves @ (np.sqrt(np.append(EIGENVALUES, EIGENVALUES[1:])) * amplitudes)


SERIES = np.zeros(9), series
