"""`gauss_newton` against tuned peers on the hard problems, as error against wall time."""

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np

from benchmarks import harness
from benchmarks.curves import Curve, follow
from benchmarks.hard_equations import PROBLEMS
from benchmarks.hard_problems import SECONDS, SEEDS, in_jax, medians
from benchmarks.harness import Row
from ntkspec.boundary import storage

OURS = "gauss_newton"
CURVE_POINTS = 60
BETTER = 0.9  # A trial must bring the error below this share of the lowest so far.
COUNTS = ("points", "rows")

Settings = dict[str, float]


class Method(NamedTuple):
    """A function of `benchmarks.peers`, and how it is tuned.

    Attributes:
        ladders: For each setting, the value to start at and the ratio between neighbours.
        inherited: The settings that it does not tune, and for each the function that did.
    """

    function: str
    trial_seconds: float
    ladders: dict[str, tuple[float, float]]
    inherited: tuple[tuple[str, str], ...] = ()


WEIGHT, RATE = {"weight": (10, 10)}, {"rate": (0.01, 3)}
PEERS = {
    "Adam, then L-BFGS": [Method("adam_then_lbfgs", 15, WEIGHT | {"points": (1024, 2)} | RATE)],
    "SOAP": [Method("soap", 12, WEIGHT | {"points": (256, 2)} | RATE)],
    "SS-Broyden": [
        Method("ss_broyden", 20, WEIGHT | {"points": (2048, 2)}, (("rate", "adam_then_lbfgs"),))
    ],
    "scimba": [
        Method("eng", 20, WEIGHT | {"points": (256, 2)}),
        Method("dsgnar", 30, {"rows": (512, 2), "points": (1024, 2)}, (("weight", "eng"),)),
        Method("anagram", 15, {"threshold": (1e-5, 10)}, (("weight", "eng"), ("points", "eng"))),
    ],
}


def peer(name: str, function: str, settings: Settings, seed: int, seconds: float) -> Curve:
    """Its time includes compiling."""
    from benchmarks import peers

    jax.config.update("jax_enable_x64", True)
    problem, options = PROBLEMS[name], dict(settings)
    params, rng = problem.initial_params(seed), np.random.default_rng([seed, 1])
    task = peers.Task(problem, params, rng, seconds, weight=options.pop("weight"))
    solve = functools.partial(getattr(peers, function), task, **options)
    return follow(solve, params, problem.errors, limit=seconds, spacing=seconds / CURVE_POINTS)


def tuned(name: str, method: Method, earlier: dict[str, Settings]) -> Settings:
    """Each setting in turn goes up its ladder, or else down, while the first seed's error falls."""

    def error(settings: Settings) -> float:
        trial = peer(name, method.function, settings, SEEDS[0], method.trial_seconds)
        print(f"{name}, {method.function}, {_words(settings)}: {_lowest(trial):.1e}", flush=True)
        return _lowest(trial)

    best = {key: earlier[function][key] for key, function in method.inherited}
    best |= {key: first for key, (first, _) in method.ladders.items()}
    lowest = error(best)
    for key, (first, ratio) in method.ladders.items():
        for factor in (ratio, 1 / ratio):
            while True:
                value = best[key] * factor
                trial = best | {key: round(value) if key in COUNTS else value}
                if not (found := error(trial)) < BETTER * lowest:
                    break
                best, lowest = trial, found
            if best[key] != first:
                break
    return best


def _lowest(curve: Curve) -> float:
    return curve.error_at(np.inf)


def _words(settings: Settings) -> str:
    return ", ".join(f"{key} {harness.text(value)}" for key, value in settings.items())


def _row(method: str, curves: Sequence[Curve], final_errors: list[float], note: str) -> Row:
    times = np.linspace(0, SECONDS, CURVE_POINTS + 1)
    latest = [each.errors[np.searchsorted(each.seconds, times, "right") - 1] for each in curves]
    return {
        "method": method,
        **medians(list(curves), final_errors),
        "settings": note,
        harness.CURVES: {"seconds": times.tolist(), "errors": np.array(latest).tolist()},
    }


class Entrant(NamedTuple):
    """A peer's function with its settings, and their run in full on the first seed."""

    function: str
    settings: Settings
    first: Curve


def entrant(name: str, function: str, settings: Settings) -> Entrant:
    first = harness.apart(peer, name, function, settings, SEEDS[0], SECONDS)
    print(f"{name}, {function} in full, {_words(settings)}: {_lowest(first):.1e}", flush=True)
    return Entrant(function, settings, first)


def enlarged(name: str, best: Entrant) -> Entrant:
    """With its counts doubled for as long as that helps, since short trials favour small steps."""
    while True:
        doubled = {key: 2 * value for key, value in best.settings.items() if key in COUNTS}
        larger = entrant(name, best.function, best.settings | doubled)
        if not _lowest(larger.first) < BETTER * _lowest(best.first):
            return best
        best = larger


def peer_row(name: str, label: str, best: Entrant) -> Row:
    """On all the seeds."""
    run = functools.partial(harness.apart, peer, name, best.function, best.settings)
    curves = best.first, *(run(seed, SECONDS) for seed in SEEDS[1:])
    note = f"{best.function}: " * (len(PEERS[label]) > 1) + _words(best.settings)
    return _row(label, curves, list(map(_lowest, curves)), note)


def race(name: str) -> list[Row]:
    """Ours is judged by what it returns, and a peer by the lowest error on its curve."""
    statuses, curves = zip(*(harness.apart(in_jax, name, seed) for seed in SEEDS), strict=True)
    converged = f"{statuses.count('converged')} of {len(SEEDS)} converged"
    ours = _row(OURS, curves, [float(curve.errors[-1]) for curve in curves], converged)

    settings, best = dict[str, Settings](), dict[str, Entrant]()
    for label, methods in PEERS.items():
        for method in methods:
            settings[method.function] = harness.apart(tuned, name, method, settings)
        finalists = [entrant(name, each.function, settings[each.function]) for each in methods]
        best[label] = min(finalists, key=lambda finalist: _lowest(finalist.first))
    leader = min(best, key=lambda label: _lowest(best[label].first))
    best[leader] = enlarged(name, best[leader])
    return [ours, *(peer_row(name, label, each) for label, each in best.items())]


def _group(name: str) -> str:
    return f"race-{name.split('–')[0].lower()}"


GROUPS = {
    _group(name): (f"{name}: the relative error, against tuned peers", [(race, name)])
    for name in PROBLEMS
}


def draw(folder: Path) -> None:
    """Saves `races.png`, with a panel for each race that has a record in the folder."""
    from matplotlib.figure import Figure

    records = {name: folder / f"{_group(name)}.json" for name in PROBLEMS}
    records = {name: path for name, path in records.items() if path.exists()}
    figure = Figure(figsize=(10, 6), layout="constrained")
    panels = iter(figure.subplots(2, 3).flat)
    for (name, path), ax in zip(records.items(), panels, strict=False):
        for row in storage.read_json(path, "benchmark")["rows"]:
            curves = row[harness.CURVES]
            seconds, errors = curves["seconds"], np.array(curves["errors"], float)
            (line,) = ax.semilogy(seconds, np.median(errors, axis=0), label=row["method"])
            band = errors.min(axis=0), errors.max(axis=0)
            ax.fill_between(seconds, *band, color=line.get_color(), alpha=0.2, linewidth=0)
        ax.set(title=name, xlabel="seconds", ylabel="relative L² error")
    for spare in panels:
        spare.set_axis_off()
    spare.legend(*ax.get_legend_handles_labels(), loc="center", frameon=False)
    figure.savefig(folder / "races.png", dpi=100)
