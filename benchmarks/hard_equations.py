"""The field's standard physics-informed problems, with reference solutions. Use them in float64."""

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import ntkspec as ns
from benchmarks.dense import forward

HIDDEN = (24, 24, 24, 24)

Field = Callable[[jax.Array], jax.Array]
Draw = Callable[[np.random.Generator, int], np.ndarray]


def along(u: Field, axis: int) -> Field:
    """The derivative in one coordinate."""
    return lambda point: jax.jvp(u, (point,), (jnp.eye(len(point))[axis],))[1]


def within(low: Sequence[float], high: Sequence[float]) -> Draw:
    """Uniformly in a box, which may be flat along some axes."""
    return lambda rng, n: rng.uniform(low, high, (n, len(low)))


def on_sides(low: Sequence[float], high: Sequence[float], axes: Sequence[int]) -> Draw:
    """On the faces of a box at which one of those coordinates is at an end."""

    def draw(rng: np.random.Generator, n: int) -> np.ndarray:
        points, axis = within(low, high)(rng, n), rng.choice(axes, n)
        points[np.arange(n), axis] = np.array([low, high])[rng.integers(2, size=n), axis]
        return points

    return draw


def _grid(*axes: np.ndarray) -> np.ndarray:
    return np.stack(np.meshgrid(*axes, indexing="ij"), axis=-1).reshape(-1, len(axes))


@dataclass(frozen=True)
class Problem:
    """An equation in a box, and the network that is to solve it.

    Attributes:
        features: What the network sees of a point, whose coordinates come scaled to [−1, 1].
        conditions: By name, a function of (the solution, a point), its points and its targets.
        reference: Gives points, and the solution at them.
        compared: How many of the outputs the error is taken on.
    """

    low: Sequence[float]
    high: Sequence[float]
    conditions: dict[str, tuple[Callable[[Field, jax.Array], jax.Array], Draw, Any]]
    reference: Callable[[], tuple[np.ndarray, np.ndarray]]
    time_axis: int | None = None
    outputs: int = 1
    compared: int = 1
    features: Field = jnp.asarray

    def initial_params(self, seed: int, hidden: Sequence[int] = HIDDEN) -> list[Any]:
        """Glorot's weights, and biases of 0."""
        rng, inputs = np.random.default_rng(seed), len(self.features(jnp.zeros(len(self.low))))
        pairs = itertools.pairwise([inputs, *hidden, self.outputs])
        return [(rng.normal(size=(a, b)) * np.sqrt(2 / (a + b)), np.zeros(b)) for a, b in pairs]

    def network(self, params: Any, point: jax.Array) -> jax.Array:
        """At one point."""
        low, high = np.array([self.low, self.high], float)
        return forward(params, self.features((2 * point - low - high) / (high - low)), jnp.tanh)

    def terms(self) -> dict[str, ns.Term]:
        """They draw their points."""

        def applied(condition: Callable[..., jax.Array], params: Any, x: jax.Array) -> jax.Array:
            u = functools.partial(self.network, params)
            return jax.vmap(lambda point: condition(u, point).squeeze())(x)

        return {
            name: ns.Term(functools.partial(applied, condition), draw, y)
            for name, (condition, draw, y) in self.conditions.items()
        }

    def errors(self, iterates: Sequence[Any]) -> np.ndarray:
        """The relative L² error of each."""
        points, exact = self.reference()
        outputs, exact = jax.jit(jax.vmap(self.network, (None, 0))), exact.reshape(len(points), -1)
        gaps = [outputs(params, points)[:, : self.compared] - exact for params in iterates]
        return np.linalg.norm(gaps, axis=(1, 2)) / np.linalg.norm(exact)


def _value(u: Field, point: jax.Array) -> jax.Array:
    return u(point)


VISCOSITY = 0.01 / np.pi
HERMITE_NODES = 200


def _burgers(u: Field, point: jax.Array) -> jax.Array:
    u_x = along(u, 0)
    return along(u, 1)(point) + u(point) * u_x(point) - VISCOSITY * along(u_x, 0)(point)


def cole_hopf(points: np.ndarray, viscosity: float = VISCOSITY) -> np.ndarray:
    """The solution of Burgers' equation from −sin πx, by Gauss–Hermite quadrature."""
    (x, t), (nodes, weights) = points.T[..., None], np.polynomial.hermite.hermgauss(HERMITE_NODES)
    phase = np.pi * (x - np.sqrt(4 * viscosity * t) * nodes)
    heat = weights * np.exp(-np.cos(phase) / (2 * np.pi * viscosity))
    return -np.average(np.sin(phase), axis=1, weights=heat)


def _on_a_grid(
    solution: Callable[[np.ndarray], np.ndarray], low: Sequence[float], high: Sequence[float]
) -> tuple[np.ndarray, np.ndarray]:
    points = _grid(*map(np.linspace, low, high, (256, 101)))
    return points, solution(points)


SPEED = 40


def _convection(u: Field, point: jax.Array) -> jax.Array:
    return along(u, 1)(point) + SPEED * along(u, 0)(point)


def _across_a_period(u: Field, point: jax.Array) -> jax.Array:
    return u(point) - u(point + np.array([2 * np.pi, 0]))


def travelling_wave(points: np.ndarray) -> np.ndarray:
    """The solution of the convection equation."""
    return np.sin(points[:, 0] - SPEED * points[:, 1])


DIFFUSION, REACTION = 1e-4, 5
MODES, TIME_STEPS, CONTOUR_POINTS = 2048, 2000, 32


def _allen_cahn(u: Field, point: jax.Array) -> jax.Array:
    reaction = REACTION * (u(point) - u(point) ** 3)
    return along(u, 1)(point) - DIFFUSION * along(along(u, 0), 0)(point) - reaction


def _two_phases(points: np.ndarray) -> np.ndarray:
    return points[:, 0] ** 2 * np.cos(np.pi * points[:, 0])


def _on_a_circle(point: jax.Array) -> jax.Array:
    return jnp.stack([jnp.cos(jnp.pi * point[0]), jnp.sin(jnp.pi * point[0]), point[1]])


def allen_cahn_reference(
    modes: int = MODES, steps: int = TIME_STEPS
) -> tuple[np.ndarray, np.ndarray]:
    """By ETDRK4 (Kassam and Trefethen, 2005), on 512 points at 101 times."""
    x, dt = np.linspace(-1, 1, modes, endpoint=False), 1 / steps
    linear = dt * (REACTION - DIFFUSION * (np.pi * np.arange(modes // 2 + 1)) ** 2)
    z = linear[:, None] + np.exp(1j * np.pi * (np.arange(CONTOUR_POINTS) + 0.5) / CONTOUR_POINTS)
    to_middle, of_start, of_middle, of_end = (
        dt * weight.mean(axis=1).real
        for weight in (
            (np.exp(z / 2) - 1) / z,
            (-4 - z + np.exp(z) * (4 - 3 * z + z**2)) / z**3,
            2 * (2 + z + np.exp(z) * (z - 2)) / z**3,
            (-4 - 3 * z - z**2 + np.exp(z) * (4 - z)) / z**3,
        )
    )

    def cubic(v: np.ndarray) -> np.ndarray:
        return -REACTION * np.fft.rfft(np.fft.irfft(v) ** 3)

    history, half = [np.fft.rfft(_two_phases(x[:, None]))], np.exp(linear / 2)
    for _ in range(steps):
        first = cubic(v := history[-1])
        second = cubic(middle := half * v + to_middle * first)
        third = cubic(half * v + to_middle * second)
        fourth = cubic(half * middle + to_middle * (2 * third - first))
        history.append(
            half**2 * v + of_start * first + of_middle * (second + third) + of_end * fourth
        )
    kept = np.fft.irfft(history[:: steps // 100])[:, :: modes // 512]
    return _grid(x[:: modes // 512], np.linspace(0, 1, 101)), kept.T.ravel()


REYNOLDS = 40
_DECAY = REYNOLDS / 2 - np.sqrt(REYNOLDS**2 / 4 + 4 * np.pi**2)


def _navier_stokes(flow: Field, point: jax.Array) -> jax.Array:
    """The flow is (u, v, p)."""
    (u, v, _), by_x, by_y = flow(point), along(flow, 0), along(flow, 1)
    laplacian = along(by_x, 0)(point) + along(by_y, 1)(point)
    carried = u * by_x(point) + v * by_y(point) - laplacian / REYNOLDS
    divergence = by_x(point)[0] + by_y(point)[1]
    return jnp.stack([carried[0] + by_x(point)[2], carried[1] + by_y(point)[2], divergence])


def _velocity(flow: Field, point: jax.Array) -> jax.Array:
    return flow(point)[:2]


def kovasznay_flow(points: np.ndarray) -> np.ndarray:
    """Its velocity."""
    size, phase = np.exp(_DECAY * points[:, 0]), 2 * np.pi * points[:, 1]
    return np.stack([1 - size * np.cos(phase), _DECAY / (2 * np.pi) * size * np.sin(phase)], -1)


DIMENSIONS, REFERENCE_POINTS = 10, 30_000
_CUBE = [0] * DIMENSIONS, [1] * DIMENSIONS


def _laplacian(u: Field, point: jax.Array) -> jax.Array:
    def second(direction: jax.Array) -> jax.Array:
        def first(at: jax.Array) -> jax.Array:
            return jax.jvp(u, (at,), (direction,))[1]

        return jax.jvp(first, (point,), (direction,))[1]

    return jax.vmap(second)(jnp.eye(len(point))).sum(axis=0)


def harmonic_pairs(points: np.ndarray) -> np.ndarray:
    """Σ x₂ₖ₋₁ x₂ₖ, the solution that E and Yu (2018) take in ten dimensions."""
    return np.sum(points[:, ::2] * points[:, 1::2], axis=1)


def _in_the_cube() -> tuple[np.ndarray, np.ndarray]:
    points = within(*_CUBE)(np.random.default_rng(0), REFERENCE_POINTS)
    return points, harmonic_pairs(points)


_STRIP, _RING, _WAKE = ([-1, 0], [1, 1]), ([0, 0], [2 * np.pi, 1]), ([-0.5, -0.5], [1, 1.5])
_AT_THE_START = within([-1, 0], [1, 0])
PROBLEMS = {
    "Burgers": Problem(
        *_STRIP,
        conditions={
            "equation": (_burgers, within(*_STRIP), 0),
            "start": (_value, _AT_THE_START, lambda points: -np.sin(np.pi * points[:, 0])),
            "edge": (_value, on_sides(*_STRIP, axes=[0]), 0),
        },
        reference=functools.partial(_on_a_grid, cole_hopf, *_STRIP),
        time_axis=1,
    ),
    "convection": Problem(
        *_RING,
        conditions={
            "equation": (_convection, within(*_RING), 0),
            "start": (_value, within([0, 0], [2 * np.pi, 0]), travelling_wave),
            "edge": (_across_a_period, within([0, 0], [0, 1]), 0),
        },
        reference=functools.partial(_on_a_grid, travelling_wave, *_RING),
        time_axis=1,
    ),
    "Allen–Cahn": Problem(
        *_STRIP,
        conditions={
            "equation": (_allen_cahn, within(*_STRIP), 0),
            "start": (_value, _AT_THE_START, _two_phases),
        },
        reference=allen_cahn_reference,
        time_axis=1,
        features=_on_a_circle,
    ),
    "Kovasznay": Problem(
        *_WAKE,
        conditions={
            "equation": (_navier_stokes, within(*_WAKE), 0),
            "edge": (_velocity, on_sides(*_WAKE, axes=[0, 1]), kovasznay_flow),
        },
        reference=functools.partial(_on_a_grid, kovasznay_flow, *_WAKE),
        outputs=3,
        compared=2,
    ),
    "Poisson": Problem(
        *_CUBE,
        conditions={
            "equation": (_laplacian, within(*_CUBE), 0),
            "edge": (_value, on_sides(*_CUBE, axes=range(DIMENSIONS)), harmonic_pairs),
        },
        reference=_in_the_cube,
    ),
}
