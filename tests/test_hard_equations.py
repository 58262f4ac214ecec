"""The references that the benchmarks' errors are taken against solve the benchmarks' equations."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.integrate import solve_ivp

from benchmarks import hard_equations as hard


def wake(point):
    decay = 20 - np.sqrt(400 + 4 * np.pi**2)
    size, phase = jnp.exp(decay * point[0]), 2 * np.pi * point[1]
    across = decay / (2 * np.pi) * size * jnp.sin(phase)
    return jnp.stack([1 - size * jnp.cos(phase), across, (1 - size**2) / 2])


def burgers(point):
    """−2ν ∂ₓ log of the heat equation's solution, by the trapezoidal rule."""
    nodes = np.linspace(-12, 12, 481)

    def log_heat(x):
        phase = np.pi * (x - jnp.sqrt(4 * 0.01 / np.pi * point[1]) * nodes)
        return jax.nn.logsumexp(-(nodes**2) - jnp.cos(phase) / 0.02)

    return -0.02 / np.pi * jax.grad(log_heat)(point[0])[None]


SOLUTIONS = {
    "Burgers": burgers,
    "convection": lambda point: jnp.sin(point[:1] - 40 * point[1]),
    "Kovasznay": wake,
    "Poisson": lambda point: (point[::2] @ point[1::2])[None],
}


@pytest.mark.long
@pytest.mark.parametrize("name", SOLUTIONS)
def test_a_closed_form_meets_every_condition_and_is_the_reference(name):
    problem, solution, rng = hard.PROBLEMS[name], SOLUTIONS[name], np.random.default_rng(0)
    points, reference = problem.reference()
    with jax.enable_x64(True):
        for condition, draw, y in problem.conditions.values():
            x = draw(rng, 50)
            found = jax.vmap(lambda point, of=condition: of(solution, point).squeeze())(x)
            np.testing.assert_allclose(found, y(x) if callable(y) else y, rtol=0, atol=1e-9)
        found = jax.vmap(solution)(points)[:, : problem.compared].squeeze()
    np.testing.assert_allclose(found, reference, rtol=0, atol=1e-10)


@pytest.mark.long
def test_the_reference_of_allen_cahn_is_that_of_finite_differences():
    x = np.linspace(-1, 1, 8192, endpoint=False)

    def slope(_, u):
        u_xx = (np.roll(u, 1) - 2 * u + np.roll(u, -1)) / (x[1] - x[0]) ** 2
        return 1e-4 * u_xx + 5 * u - 5 * u**3

    times = np.linspace(0, 1, 101)
    u = solve_ivp(slope, (0, 1), x**2 * np.cos(np.pi * x), t_eval=times, rtol=1e-8, atol=1e-10).y
    points, reference = hard.allen_cahn_reference()
    np.testing.assert_allclose(points[::101, 0], x[::16], rtol=0, atol=1e-15)
    gap = np.linalg.norm(u[::16].ravel() - reference) / np.linalg.norm(reference)
    assert gap < 3e-5  # a tenth of the error that the benchmark aims for
