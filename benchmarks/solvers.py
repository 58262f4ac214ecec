"""Error against wall time on physics-informed problems, for Gauss–Newton and its peers."""

import itertools
import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.flatten_util import ravel_pytree

import ntkspec as ns
from benchmarks import harness
from benchmarks.curves import Curve, Watch, follow
from benchmarks.equations import EQUATIONS, initial_params
from benchmarks.harness import Row

SEEDS = (0, 1, 2)
ADAM_STEPS, RATES = 10_000, (3e-3, 1e-2, 3e-2, 1e-1)
SECONDS = 20  # for each run that is not of Adam
GOAL = 1e-5
STEPS_AT_ONCE = 50  # of L-BFGS

Terms = dict[str, ns.Term]


def adam(params: Any, terms: Terms, watch: Watch, rate: float, balance: bool) -> None:
    optimizer = optax.adam(optax.cosine_decay_schedule(rate, ADAM_STEPS))
    ns.train(params, terms, optimizer=optimizer, steps=ADAM_STEPS, balance=balance, callback=watch)


def ours(params: Any, terms: Terms, watch: Watch) -> None:
    ns.gauss_newton(params, terms, steps=10**6, callback=watch, test_every=2)


def _scales(params: Any, terms: Terms, balance: bool) -> dict[str, float]:
    """A peer gets the balanced weights of the start, since its state would not survive a change."""
    weights = ns.balance(params, terms) if balance else dict.fromkeys(terms, 1.0)
    return {name: np.sqrt(weights[name] / len(term.x)) for name, term in terms.items()}


def _residuals(params: Any, terms: Terms, scales: dict[str, float]) -> jax.Array:
    parts = [scales[name] * (t.function(params, t.x) - t.y) for name, t in terms.items()]
    return jnp.concatenate(parts)


def lbfgs(params: Any, terms: Terms, watch: Watch, memory: int, balance: bool) -> None:
    scales, optimizer = _scales(params, terms, balance), optax.lbfgs(memory_size=memory)

    def loss(params: Any) -> jax.Array:
        return optax.l2_loss(_residuals(params, terms, scales)).sum()

    def step(_: int, carried: tuple[Any, Any]) -> tuple[Any, Any]:
        params, state = carried
        value, gradient = optax.value_and_grad_from_state(loss)(params, state=state)
        updates, state = optimizer.update(
            gradient, state, params, value=value, grad=gradient, value_fn=loss
        )
        return optax.apply_updates(params, updates), state

    advance = jax.jit(lambda carried: jax.lax.fori_loop(0, STEPS_AT_ONCE, step, carried))
    carried = jax.tree.map(np.asarray, (params, optimizer.init(params)))
    for done in itertools.count():
        carried = advance(carried)
        watch(done, carried[0])


def levenberg_marquardt(params: Any, terms: Terms, watch: Watch, solve: str, balance: bool) -> None:
    """It is given the Jacobian point by point, which is far faster than its own way."""
    import equinox
    import lineax
    import optimistix

    linear = lineax.QR() if solve == "QR" else lineax.Normal(lineax.Cholesky())
    solver = optimistix.LevenbergMarquardt(rtol=0.0, atol=0.0, linear_solver=linear)
    scales, (flat, unravel) = _scales(params, terms, balance), ravel_pytree(params)

    @jax.custom_jvp
    def residuals(flat: jax.Array) -> jax.Array:
        return _residuals(unravel(flat), terms, scales)

    @residuals.defjvp
    def with_change(at: tuple[jax.Array], direction: tuple[jax.Array]) -> tuple[jax.Array, ...]:
        def rows(term: ns.Term) -> jax.Array:
            gradient = jax.grad(lambda flat, point: term.function(unravel(flat), point[None])[0])
            return jax.vmap(gradient, (None, 0))(*at, term.x)

        jacobian = jnp.vstack([scales[name] * rows(term) for name, term in terms.items()])
        return residuals(*at), jacobian @ direction[0]

    problem = {"fn": lambda y, _: (residuals(y), None), "args": None, "tags": frozenset()}
    shape = jax.eval_shape(residuals, flat)
    state = solver.init(y=flat, options={}, f_struct=shape, aux_struct=None, **problem)
    step = equinox.filter_jit(lambda y, state: solver.step(y=y, options={}, state=state, **problem))
    for done in itertools.count():
        flat, state, _ = step(flat, state)
        watch(done, unravel(flat))


METHODS: dict[str, tuple[Callable[..., None], list[dict[str, Any]]]] = {
    "balanced Adam": (adam, [{"rate": rate, "balance": True} for rate in RATES]),
    "Adam": (adam, [{"rate": rate, "balance": False} for rate in RATES]),
    "optax.lbfgs": (
        lbfgs,
        [{"memory": memory, "balance": on} for memory in (10, 100) for on in (False, True)],
    ),
    "optimistix": (
        levenberg_marquardt,
        [{"solve": solve, "balance": on} for solve in ("QR", "Cholesky") for on in (False, True)],
    ),
    "gauss_newton": (ours, [{}]),
}


def curve(equation: str, method: str, settings: dict[str, Any], seed: int) -> Curve:
    """One run, to be made in a new process: its time includes compiling."""
    jax.config.update("jax_enable_x64", True)
    warnings.simplefilter("ignore", ns.TrainingWarning)
    solve, _ = METHODS[method]
    params, terms = initial_params(seed), EQUATIONS[equation].terms(seed)
    _ = ns.train, ns.gauss_newton  # Imports are not timed.
    return follow(
        lambda watch: solve(params, terms, watch, **settings),
        start=params,
        errors=EQUATIONS[equation].errors,
        limit=np.inf if solve is adam else SECONDS,
    )


def _at_its_best(equation: str, method: str) -> tuple[dict[str, Any], list[Curve]]:
    """The settings that do best on the first seed, and their curve on each."""
    first, *others = SEEDS
    tried = [
        (own, harness.apart(curve, equation, method, own, first)) for own in METHODS[method][1]
    ]
    settings, best = min(tried, key=lambda pair: pair[1].error_at(np.inf))
    return settings, [best, *(harness.apart(curve, equation, method, settings, s) for s in others)]


def race(equation: str) -> list[Row]:
    """A cell has a number for each seed."""
    found = {method: _at_its_best(equation, method) for method in METHODS}
    adam_seconds = float(np.median([own.seconds[-1] for own in found["balanced Adam"][1]]))

    def row(method: str, settings: dict[str, Any], curves: list[Curve]) -> Row:
        def cell(number: Callable[[Curve], float], form: str) -> str:
            return ", ".join(format(number(own), form) for own in curves).replace("inf", "–")

        is_adam = METHODS[method][0] is adam
        common = {"at 3 s": 3.0, f"at {adam_seconds:.1f} s": np.inf if is_adam else adam_seconds}
        return {
            "method": method,
            "best settings": ", ".join(f"{name}={value}" for name, value in settings.items()),
            **{
                name: cell(lambda own, limit=limit: own.error_at(limit), ".1e")
                for name, limit in {**common, f"at {SECONDS} s": SECONDS}.items()
            },
            f"s to {GOAL:.0e}": cell(lambda own: own.seconds_to(GOAL), ".1f"),
        }

    return [row(method, *own) for method, own in found.items()]


def on_many_points(points: int) -> list[Row]:
    """On Helmholtz's equation."""
    jax.config.update("jax_enable_x64", True)
    equation = EQUATIONS["Helmholtz"]
    terms = equation.terms(seed=0, interior_points=points)
    run = ns.gauss_newton(initial_params(seed=0), terms, seconds=SECONDS)
    cost = {"steps": run.steps, **harness.peak_memory()}
    return [{"interior points": points, "error": float(equation.errors([run.params])[0]), **cost}]


GROUPS = {
    **{
        name.lower(): (f"{name}: the relative error, for three seeds", [(race, name)])
        for name in EQUATIONS
    },
    "collocation": (
        f"{SECONDS} s of gauss_newton on a fixed set",
        [(on_many_points, points) for points in (600, 6000, 60_000)],
    ),
}
