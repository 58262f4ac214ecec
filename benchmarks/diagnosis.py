"""`diagnose` on planted faults and on healthy models, its advice in real runs, and its cost.

The cases import the frameworks themselves, since those would add to every other benchmark's memory.
"""

import contextlib
import functools
import itertools
import time
from collections.abc import Iterator
from dataclasses import replace
from typing import Any
from unittest import mock

import numpy as np

import ntkspec as ns
from benchmarks import harness, pytorch
from benchmarks.harness import CURVES, Row
from benchmarks.planted import faults, tasks
from benchmarks.planted.case import Case, Framework
from ntkspec.backend import programs

FRAMEWORKS = "Flax", "PyTorch"
SEEDS, TUNING_SEEDS = (3, 4, 5), (0, 100)  # Faults are planted in the first.
CHECKPOINTS = 0, 20, None  # steps of a healthy run; None for all
HARM_POINTS, HARM_DB = 5, 3  # of accuracy, and of a regression's error
RECOVERED_FROM = 0.75  # of what a fault has cost
SCALES = 2.0 ** np.arange(-3, 4)
SIGNAL_FREQUENCY = 8  # A signal has about that many times an image's samples along an axis.


FEATURES = {
    "Fourier": functools.partial(tasks.fourier, width=80),
    "SIREN": functools.partial(tasks.siren, width=56),
    "SIREN, small steps": lambda field: replace(
        tasks.siren(field, 56, steps=500), learning_rate=1e-4
    ),
}


def _framework(name: str) -> Framework:
    if name == "Flax":
        from benchmarks.planted.in_flax import Flax

        return Flax()
    from benchmarks.planted.in_pytorch import PyTorch

    return PyTorch()


def _by_scale(framework: Framework, case: Case) -> np.ndarray:
    """The scores of real runs at each of the `SCALES`."""
    return np.array([framework.score(replace(case, frequency=case.frequency * s)) for s in SCALES])


def _summary(findings: list) -> list[str]:
    return [f"{finding.kind} in {finding.where}, {finding.factor}" for finding in findings]


def planted(name: str, framework_name: str, is_tuning: bool) -> list[Row]:
    """Every fault is trained; so is the advice for each one that harms the run."""
    framework, seeds = _framework(framework_name), TUNING_SEEDS if is_tuning else SEEDS
    task = (tasks.TUNING if is_tuning else tasks.REPORTED)[name]
    starts = [framework.healthy(task, seed) for seed in seeds]
    if task.has_frequencies:  # Only the best scale is healthy.
        best = SCALES[_by_scale(framework, starts[0]).argmax()]
        starts = [replace(start, frequency=best) for start in starts]
    alarms = [
        _summary(framework.diagnose(replace(start, parameters=parameters)).findings)
        for start, steps in itertools.product(starts, CHECKPOINTS)
        for parameters in [framework.train(start, steps)[0]]
    ]
    healthy, score = starts[0], framework.score(starts[0])
    records = [
        _record(framework, fault, healthy, score)
        for fault in faults.planted(healthy, seed=seeds[0] + len(name))
    ]
    harmful = [record for record in records if record["harms"]]
    row = {"architecture": name, "framework": framework_name, "healthy score": score}
    counts = {
        "planted": len(records),
        "harmful": len(harmful),
        "named first": sum(record["is_named"] for record in harmful),
        "recovered": sum(record["recovery"] >= RECOVERED_FROM for record in harmful),
        "with a second finding": sum(len(record["findings"]) > 1 for record in harmful),
        "healthy": len(alarms),
        "false alarms": sum(map(bool, alarms)),
    }
    return [row | counts | {CURVES: {"faults": records, "healthy": alarms}}]


def _record(framework: Framework, fault: faults.Fault, healthy: Case, score: float) -> Row:
    faulty, findings = framework.score(fault.case), framework.diagnose(fault.case).findings
    harms = score - faulty >= (HARM_POINTS if healthy.is_classifier else HARM_DB)
    cured = faulty
    if harms and findings:
        followed = faults.followed(fault, findings[0], healthy)
        cured = score if followed is healthy else framework.score(followed)
    return {
        "kind": fault.kind,
        "fault": fault.label,
        "score": faulty,
        "harms": harms,
        "findings": _summary(findings),
        "is_named": bool(findings) and fault.is_named_by(findings[0]),
        "has_number": bool(findings) and findings[0].factor is not None,
        "recovery": (cured - faulty) / (score - faulty) if harms else None,
    }


def healthy_set_ups() -> list[Row]:
    """The classifiers of the learning rate's benchmark, fresh and after AdamW's steps."""
    import torch

    from benchmarks import setups

    rows = []
    for name, set_up in setups.REPORTED.items():
        if not set_up.is_picture:
            models = [set_up.model(seed) for seed in SEEDS]
            models += [set_up.train(torch.optim.AdamW, np.full(n, 3e-3), 0)[0] for n in (20, 400)]
            given = {"loss": set_up.loss, "batch_size": set_up.batch_size}
            rows.append(_alarms(name, [ns.diagnose(m, *set_up.split[0], **given) for m in models]))
    return rows


def healthy_pretrained() -> list[Row]:
    """With all of it trained or its head alone, in both modes, and after 30 steps of AdamW."""
    import torch

    found, loss = [], torch.nn.CrossEntropyLoss()
    for trained in ("all", "head"):
        module, (x, y), _ = pytorch.sentence_classifier(trained)
        found += [
            ns.diagnose(module.train(flag), x, y, loss=loss, batch_size=32)
            for flag in (False, True)
        ]
        adam = torch.optim.AdamW(module.parameters(), 5e-5 if trained == "all" else 3e-3)
        for rows in np.random.default_rng(0).integers(len(y), size=(30, 16)):
            adam.zero_grad()
            loss(module({key: value[rows] for key, value in x.items()}), y[rows]).backward()
            adam.step()
        found.append(ns.diagnose(module, x, y, loss=loss, batch_size=32))
    return [_alarms("all-MiniLM-L6-v2", found)]


def _alarms(name: str, found: list) -> Row:
    alarms = [_summary(each.findings) for each in found]
    row = {"model": name, "healthy": len(alarms), "false alarms": sum(map(bool, alarms))}
    return row | {CURVES: alarms}


def frequencies(field: str, architecture: str, framework_name: str) -> list[Row]:
    """Advice from the lowest, the middle and the highest of seven scales, each trained for real."""
    framework = _framework(framework_name)
    case = framework.healthy(FEATURES[architecture](field), SEEDS[0])
    if case.data.x.shape[1] == 1:
        case = replace(case, frequency=SIGNAL_FREQUENCY)
    scores, gaps = _by_scale(framework, case), []
    for scale in SCALES[::3]:
        start = replace(case, frequency=case.frequency * scale)
        factors = [
            f.factor for f in framework.diagnose(start).findings if f.where == "x" and f.factor
        ]
        advised = replace(start, frequency=start.frequency * float(np.prod(factors)))
        gaps.append(scores.max() - framework.score(advised))
    row = {"data": field, "features": architecture, "framework": framework_name}
    return [
        row
        | {"best dB": scores.max(), "at scale": SCALES[scores.argmax()]}
        | {"gap without advice": float(np.mean(scores.max() - scores[::3]))}
        | dict(zip(("gap from 1/8", "from 1", "from 8"), gaps, strict=True))
        | {CURVES: scores.tolist()}
    ]


@contextlib.contextmanager
def _tracing_time() -> Iterator[list[float]]:
    """Notes how long JAX traces. That is the first stage of compiling, which a step is spared."""
    spent, depth = [0.0], 0

    def timed(function: Any) -> Any:
        def call(*args: Any) -> Any:
            nonlocal depth
            started, depth = time.perf_counter(), depth + 1
            try:
                return function(*args)
            finally:
                depth -= 1
                spent[0] += 0 if depth else time.perf_counter() - started

        return call

    with (
        mock.patch.object(programs, "trace_of", timed(programs.trace_of)),
        mock.patch.object(programs.Program, "of", timed(programs.Program.of)),
    ):
        yield spent


def _step_seconds(framework: Framework, case: Case) -> float:
    loop, batches = framework.loop(case), case.batches()[:20]
    harness.seconds(lambda: loop.step(batches[0]))
    return harness.seconds(lambda: [loop.step(rows) for rows in batches][-1], 3) / len(batches)


def _call_seconds(framework: Framework, case: Case) -> tuple[float, float, float]:
    """Those of a first call, of a later one, and of that less its tracing."""
    given, named = framework.arguments(case)
    first, later = harness.seconds(lambda: ns.diagnose(*given, **named)), []
    for _ in range(3):
        with _tracing_time() as tracing:
            seconds = harness.seconds(lambda: ns.diagnose(*given, **named))
        later.append((seconds, seconds - tracing[0]))
    return first, *np.median(later, axis=0)


def _widened(task: tasks.Task, factor: float) -> tasks.Task:
    *hidden, last = task.ops
    wide = (
        op._replace(size=round(op.size * factor)) if op.kind in ("dense", "conv") else op
        for op in hidden
    )
    return replace(task, ops=(*wide, last))


def cost(name: str, framework_name: str, widening: int) -> list[Row]:
    """A call on the healthy network, and on one with a layer 100 times too large."""
    framework = _framework(framework_name)
    healthy = framework.healthy(_widened(tasks.REPORTED[name], widening), 0)
    faulty = next(
        f.case
        for f in faults.planted(healthy, 0)
        if f.kind == "layer_scale" and f.label.endswith("× 100")
    )
    step = _step_seconds(framework, healthy)
    (first, later, running), (*_, if_faulty) = (
        _call_seconds(framework, c) for c in (healthy, faulty)
    )
    size = sum(leaf.size for leaf in healthy.parameters.values())
    row = {"architecture": name, "framework": framework_name, "parameters": size}
    times = {"step, ms": 1e3 * step, "first call, s": first, "later call, s": later}
    return [row | times | {"in steps": running / step, "if faulty": if_faulty / step}]


def _grown(framework: Framework, name: str, growth: str) -> Case:
    task = _widened(tasks.REPORTED[name], 4 * (10**0.5 if growth == "parameters" else 1))
    x, y, *held_out = task.data()
    copies = 10 if growth == "points" else 1
    noise = np.random.default_rng(0).normal(scale=0.01, size=(copies * len(x), *x.shape[1:]))
    data = tasks.Data(np.repeat(x, copies, 0) + noise, np.repeat(y, copies, 0), *held_out)
    return framework.healthy(replace(task, data=lambda: data), 0)


def _measured(name: str, framework_name: str, growth: str, of_step: bool) -> tuple[float, float]:
    """Seconds, and the GB by which the peak lies above that of a process that has only the case."""
    framework = _framework(framework_name)
    case = _grown(framework, name, growth)
    before = harness.resident_gb()
    seconds = _step_seconds(framework, case) if of_step else _call_seconds(framework, case)[2]
    return seconds, harness.peak_memory()["peak GB"] - before


def growth(name: str, framework_name: str) -> list[Row]:
    """By what factors time and memory grow, at ten times the points or the parameters."""
    found = {
        (what, of_step): np.array(harness.apart(_measured, name, framework_name, what, of_step))
        for what, of_step in itertools.product(("nothing", "points", "parameters"), (True, False))
    }
    rows = []
    for what in ("points", "parameters"):
        step, call = (found[what, flag] / found["nothing", flag] for flag in (True, False))
        row = {"architecture": name, "framework": framework_name, "ten times the": what}
        times = {"step's time": step[0], "call's time": call[0]}
        memory = {"step's memory": step[1], "call's memory": call[1]}
        rows.append(row | times | memory | {"call's GB": found[what, False][1]})
    return rows


GROUPS = {
    **{
        f"diagnose-{framework.lower()}": (
            f"Faults planted in {framework}",
            [(planted, name, framework, False) for name in tasks.REPORTED],
        )
        for framework in FRAMEWORKS
    },
    "diagnose-tuning": (
        "Faults planted in the architectures that the thresholds were set on",
        [(planted, *case, True) for case in itertools.product(tasks.TUNING, FRAMEWORKS)],
    ),
    "diagnose-healthy": ("Further healthy models", [(healthy_set_ups,), (healthy_pretrained,)]),
    "diagnose-frequencies": (
        "Held-out dB below the best of seven trained scales",
        [
            (frequencies, *case)
            for case in itertools.product(
                ("camera", "astronaut", "coins", "shares"), FEATURES, FRAMEWORKS
            )
        ],
    ),
    "diagnose-cost": (
        "The time of a diagnosis, in training steps",
        [(cost, *case) for case in itertools.product(tasks.REPORTED, FRAMEWORKS, (1, 4))],
    ),
    "diagnose-growth": (
        "How the cost of a diagnosis grows, beside that of a step",
        [(growth, *case) for case in itertools.product(("deep MLP", "SIREN"), FRAMEWORKS)],
    ),
}
