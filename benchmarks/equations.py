"""Two physics-informed problems on the unit square, whose solutions are known."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import ntkspec as ns
from benchmarks.dense import forward

SIZES = (2, 32, 32, 1)
INTERIOR_POINTS, EDGE_POINTS = 600, 160
GRID_SIDE = 64  # of the points at which the error is taken
VISCOSITY, STEEPNESS = 0.05, 1.05

Field = Callable[[jax.Array], jax.Array]


def initial_params(seed: int) -> list[tuple[np.ndarray, np.ndarray]]:
    """Glorot's weights, and biases of 0."""
    rng = np.random.default_rng(seed)
    pairs = itertools.pairwise(SIZES)
    return [(rng.normal(size=(a, b)) * np.sqrt(2 / (a + b)), np.zeros(b)) for a, b in pairs]


def network(params: Any, x: jax.Array) -> jax.Array:
    """At a point, or at a batch of them."""
    return forward(params, 2 * x - 1, jnp.tanh)[..., 0]


def _along(u: Field, axis: int) -> Field:
    return lambda point: jax.jvp(u, (point,), (jnp.eye(2)[axis],))[1]


def _helmholtz(u: Field, point: jax.Array) -> jax.Array:
    return _along(_along(u, 0), 0)(point) + _along(_along(u, 1), 1)(point) + u(point)


def _standing_wave(point: jax.Array) -> jax.Array:
    return jnp.sin(jnp.pi * point[0]) * jnp.sin(4 * jnp.pi * point[1])


def _burgers(u: Field, point: jax.Array) -> jax.Array:
    """A point is (x, t)."""
    u_x = _along(u, 0)
    return _along(u, 1)(point) + u(point) * u_x(point) - VISCOSITY * _along(u_x, 0)(point)


def _fading_front(point: jax.Array) -> jax.Array:
    """The Cole–Hopf transform of a solution of the heat equation."""
    phase, size = jnp.pi * point[0], jnp.exp(-VISCOSITY * jnp.pi**2 * point[1])
    return 2 * VISCOSITY * jnp.pi * size * jnp.sin(phase) / (STEEPNESS + size * jnp.cos(phase))


@dataclass(frozen=True)
class Equation:
    """operator(u) = operator(solution) inside, and u = solution on some sides. Use it in float64.

    Attributes:
        sides: For each, the axis that is fixed, and its value.
    """

    operator: Callable[[Field, jax.Array], jax.Array]
    solution: Field
    sides: tuple[tuple[int, int], ...]

    def terms(self, seed: int, interior_points: int = INTERIOR_POINTS) -> dict[str, ns.Term]:
        """On random points."""
        rng = np.random.default_rng([seed, 1])
        inside, edge = rng.random((interior_points, 2)), rng.random((EDGE_POINTS, 2))
        for point, (axis, value) in zip(edge, itertools.cycle(self.sides)):
            point[axis] = value

        def applied(params: Any, x: jax.Array) -> jax.Array:
            return jax.vmap(lambda point: self.operator(lambda p: network(params, p), point))(x)

        source = jax.jit(jax.vmap(lambda point: self.operator(self.solution, point)))(inside)
        return {
            "interior": ns.Term(applied, inside, np.asarray(source)),
            "edge": ns.Term(network, edge, np.asarray(jax.jit(jax.vmap(self.solution))(edge))),
        }

    def errors(self, iterates: list[Any]) -> np.ndarray:
        """The relative L² error of each, on a grid."""
        grid = np.indices((GRID_SIDE, GRID_SIDE)).reshape(2, -1).T / (GRID_SIDE - 1)
        exact, outputs = jax.vmap(self.solution)(grid), jax.jit(network)
        distances = [np.linalg.norm(outputs(params, grid) - exact) for params in iterates]
        return np.array(distances) / np.linalg.norm(exact)


EQUATIONS = {
    "Helmholtz": Equation(_helmholtz, _standing_wave, sides=((0, 0), (0, 1), (1, 0), (1, 1))),
    "Burgers": Equation(_burgers, _fading_front, sides=((0, 0), (0, 1), (1, 0))),
}
