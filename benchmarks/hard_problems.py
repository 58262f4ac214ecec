"""`gauss_newton` on the field's hard problems, with its default options."""

import itertools
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

import ntkspec as ns
from benchmarks import harness
from benchmarks.curves import Curve, Watch, follow
from benchmarks.hard_equations import HIDDEN, PROBLEMS, SPEED, Problem
from benchmarks.harness import Row

SEEDS = (0, 1, 2)
SECONDS, EARLY_SECONDS = 75, 25
WIDE, WIDE_STEPS = (256,) * 4, 30
LOOP_STEPS = 20


class Result(NamedTuple):
    """The curve's last point is at the parameters that the run returned."""

    status: str
    curve: Curve


def _timed_run(
    params: Any,
    terms: dict[str, ns.Term],
    problem: Problem,
    seed: int,
    errors: Callable[[Any], np.ndarray],
    arrays_of: Callable[[Any], Any] = lambda params: params,
) -> Result:
    gauss_newton, statuses = ns.gauss_newton, []

    def solve(watch: Watch) -> None:
        run = gauss_newton(
            params,
            terms,
            seconds=SECONDS,
            time_axis=problem.time_axis,
            seed=seed,
            callback=lambda step, now: watch(step, arrays_of(now)),
            test_every=5,
        )
        watch(run.steps, arrays_of(run.params))
        statuses.append(run.status)

    curve = follow(solve, arrays_of(params), errors, limit=np.inf)
    return Result(*statuses, curve)


def in_jax(name: str, seed: int) -> Result:
    """To be run in a new process, so that it compiles."""
    jax.config.update("jax_enable_x64", True)
    problem = PROBLEMS[name]
    return _timed_run(problem.initial_params(seed), problem.terms(), problem, seed, problem.errors)


def in_pytorch(name: str, seed: int) -> Result:
    """The same for convection, with a float32 module in PyTorch's own initialisation."""
    import torch

    torch.manual_seed(seed)
    problem, pairs = PROBLEMS[name], itertools.pairwise([2, *HIDDEN])
    hidden = (layer for pair in pairs for layer in (torch.nn.Linear(*pair), torch.nn.Tanh()))
    module = torch.nn.Sequential(*hidden, torch.nn.Linear(HIDDEN[-1], 1))
    far_corner, period = torch.tensor(problem.high), torch.tensor([problem.high[0], 0])

    def u(module: torch.nn.Module, x: torch.Tensor) -> torch.Tensor:
        return module(2 * x / far_corner - 1)[:, 0]

    def equation(module: torch.nn.Module, x: torch.Tensor) -> torch.Tensor:
        (slopes,) = torch.autograd.grad(u(module, x).sum(), x, create_graph=True)
        return slopes[:, 1] + SPEED * slopes[:, 0]

    functions = {"equation": equation, "start": u, "edge": lambda m, x: u(m, x) - u(m, x + period)}
    terms = {key: ns.Term(functions[key], *data) for key, (_, *data) in problem.conditions.items()}

    def flat(module: torch.nn.Module) -> np.ndarray:
        return torch.nn.utils.parameters_to_vector(module.parameters()).detach().numpy()

    @torch.no_grad()
    def errors(iterates: list[np.ndarray]) -> np.ndarray:
        (points, exact), gaps = problem.reference(), []
        for vector in iterates:
            torch.nn.utils.vector_to_parameters(torch.from_numpy(vector), module.parameters())
            gaps.append(u(module, torch.tensor(points).float()).numpy() - exact)
        return np.linalg.norm(gaps, axis=1) / np.linalg.norm(exact)

    return _timed_run(module, terms, problem, seed, errors, arrays_of=flat)


def medians(curves: list[Curve], final_errors: list[float]) -> Row:
    """The columns that every method has."""
    early = [curve.error_at(EARLY_SECONDS) for curve in curves]
    return {
        f"at {EARLY_SECONDS} s": float(np.median(early)),
        f"at {SECONDS} s": float(np.median(final_errors)),
        "by seed": ", ".join(f"{error:.1e}" for error in final_errors),
    }


def by_seed(solve: Callable[[str, int], Result], name: str) -> list[Row]:
    statuses, curves = zip(*(harness.apart(solve, name, seed) for seed in SEEDS), strict=True)
    errors = medians(list(curves), [curve.errors[-1] for curve in curves])
    return [{"problem": name, **errors, "converged": statuses.count("converged")}]


def own_loop(hidden: tuple[int, ...], steps: int) -> list[Row]:
    """The cost of `GaussNewton.step` on Burgers' equation, beside the same steps in a run."""
    jax.config.update("jax_enable_x64", True)
    problem, solver, times = PROBLEMS["Burgers"], ns.GaussNewton(), list[float]()
    params, terms = problem.initial_params(seed=0, hidden=hidden), problem.terms()
    ns.gauss_newton(
        params, terms, steps=steps, test_every=1, callback=lambda *_: times.append(time.time())
    )
    state, in_loop = solver.init(params, terms), []
    for _ in range(steps):
        started = time.time()
        params, state = solver.step(params, state, terms)
        in_loop.append(time.time() - started)
    return [
        {
            "network": f"{len(hidden)} × {hidden[0]}",
            "parameters": len(state.best),
            "s in a run": float(np.median(np.diff(times))),
            "s in your loop": float(np.median(in_loop)),
            **harness.peak_memory(),
        }
    ]


GROUPS = {
    "hard": (
        "The relative error of gauss_newton on hard problems",
        [(by_seed, in_jax, name) for name in PROBLEMS],
    ),
    "newton-step": (
        "A step of Gauss–Newton on Burgers' equation",
        [(own_loop, HIDDEN, LOOP_STEPS), (own_loop, WIDE, WIDE_STEPS)],
    ),
}
TORCH_GROUPS = {
    "torch-hard": (
        "The same for a float32 module of PyTorch",
        [(by_seed, in_pytorch, "convection")],
    )
}
