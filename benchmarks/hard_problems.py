"""`gauss_newton` on the field's hard problems, with its default options."""

import copy
import itertools
import time
from typing import Any

import jax
import numpy as np

import ntkspec as ns
from benchmarks import harness
from benchmarks.hard_equations import HIDDEN, PROBLEMS, SPEED, Problem
from benchmarks.harness import Row

SEEDS = (0, 1, 2)
SECONDS, EARLY_SECONDS = 90, 30
WIDE, WIDE_STEPS = (256,) * 4, 30
LOOP_STEPS = 20


def _timed_run(params: Any, terms: dict, problem: Problem, seed: int) -> tuple[ns.Run, Any]:
    """Also the parameters after `EARLY_SECONDS`."""
    solve, early = ns.gauss_newton, [copy.deepcopy(params)]

    def watch(_: int, now: Any) -> None:
        if time.perf_counter() - started <= EARLY_SECONDS:
            early[0] = now

    started = time.perf_counter()
    options = {"seconds": SECONDS, "time_axis": problem.time_axis, "seed": seed}
    return solve(params, terms, callback=watch, test_every=5, **options), early[0]


def in_jax(name: str, seed: int) -> tuple[str, int, np.ndarray]:
    """The status, the steps, and the errors early on and at the end."""
    jax.config.update("jax_enable_x64", True)
    problem = PROBLEMS[name]
    run, early = _timed_run(problem.initial_params(seed), problem.terms(), problem, seed)
    return run.status, run.steps, problem.errors([early, run.params])


def in_pytorch(name: str, seed: int) -> tuple[str, int, np.ndarray]:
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
    run, early = _timed_run(module, terms, problem, seed)
    points, exact = problem.reference()
    with torch.no_grad():
        found = [u(each, torch.tensor(points).float()).numpy() for each in (early, run.params)]
    return run.status, run.steps, np.linalg.norm(found - exact, axis=1) / np.linalg.norm(exact)


def by_seed(solve: Any, name: str) -> list[Row]:
    """Each run has a process of its own, and so compiles."""
    runs = [harness.apart(solve, name, seed) for seed in SEEDS]
    statuses, steps, errors = zip(*runs, strict=True)
    early, last = np.transpose(errors)
    return [
        {
            "problem": name,
            f"median at {EARLY_SECONDS} s": float(np.median(early)),
            f"median at {SECONDS} s": float(np.median(last)),
            "by seed": ", ".join(f"{error:.1e}" for error in last),
            "steps": int(np.median(steps)),
            "converged": statuses.count("converged"),
        }
    ]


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
