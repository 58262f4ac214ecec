"""The faults that are planted in a healthy case, and what following a finding's advice means."""

import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from benchmarks.planted.case import Case, Units, bias_name, layer_name, weight_name, weighted_layers
from benchmarks.planted.tasks import Op


class Fault(NamedTuple):
    """A case with one fault.

    Attributes:
        place: A pattern that the whole of a right finding's `where` matches.
    """

    kind: str
    label: str
    place: str
    case: Case

    def is_named_by(self, finding: Any) -> bool:
        return finding.kind == self.kind and bool(re.fullmatch(self.place, finding.where))


def _only(*positions: int) -> str:
    """Parameters of those layers, and of no other."""
    return rf"(?:(?:{'|'.join(map(layer_name, positions))})[\w./]*(?:, |$))+"


def _up_to(position: int) -> str:
    """That layer's, with any earlier ones."""
    return rf"(?=.*{layer_name(position)}){_only(*range(position + 1))}"


def _times(case: Case, factor: float, *names: str) -> Case:
    scaled = {name: np.float32(factor) * case.parameters[name] for name in names}
    return replace(case, parameters=case.parameters | scaled)


def planted(healthy: Case, seed: int) -> Iterator[Fault]:
    """Each fault that its architecture can have, at several strengths, in layers drawn by lot."""
    rng = np.random.default_rng(seed)
    for plant in (_in_data, _in_layers, _in_code):
        yield from plant(healthy, rng)
    if healthy.task.has_frequencies:
        for factor in (1 / 16, 1 / 4, 4, 16):
            case = replace(healthy, frequency=factor * healthy.frequency)
            yield Fault("too_sharp" if factor > 1 else "too_smooth", f"× {factor:g}", "x", case)
    if healthy.task.equation:
        for name, weight in [("inside", 1e2), ("inside", 1e5), ("edge", 1e-3), ("edge", 1e5)]:
            case = replace(healthy, term_weights=healthy.term_weights | {name: weight})
            yield Fault("term_imbalance", f"{name} × {weight:g}", name, case)


def _in_data(healthy: Case, rng: np.random.Generator) -> Iterator[Fault]:
    x = healthy.data.x
    for scale in (1e-3, 50, 1e3):
        yield Fault("input_scale", f"× {scale:g}", "x", replace(healthy, inputs=Units(scale)))
    if not healthy.task.has_frequencies:
        yield Fault("input_scale", "+ 100", "x", replace(healthy, inputs=Units(offset=100)))
    if x.ndim == 2 and x.shape[1] > 2:
        for scale in (1e2, 1e4):
            column = rng.choice(np.flatnonzero(x.std(axis=0) >= np.median(x.std(axis=0))))
            case = replace(
                healthy, inputs=Units(np.where(np.arange(x.shape[1]) == column, scale, 1))
            )
            yield Fault("input_scale", f"a column × {scale:g}", rf"x\[:, {column}\]", case)
    if not healthy.is_classifier:
        changes = {f"× {scale:g}": Units(scale) for scale in (1e-3, 1e2, 1e4)}
        if not healthy.task.equation:
            changes["+ 300"] = Units(offset=300)
        for label, units in changes.items():
            yield Fault("target_scale", label, "y|inside, edge", replace(healthy, targets=units))
    column = int(rng.integers(x[0].size))
    place = rf"x\[:, {column}\]" if x.ndim == 2 and x.shape[1] > 1 else "x"
    place += " of term 'inside'" if healthy.task.equation else ""
    yield Fault("not_finite", "NaN in an input", place, replace(healthy, missing=column))


def _in_layers(healthy: Case, rng: np.random.Generator) -> Iterator[Fault]:
    parameters, ops, layers = healthy.parameters, healthy.task.ops, weighted_layers(healthy.task)
    # The scale of a SIREN's first layer is its frequency, which is a fault of its own.
    scalable = layers[1:] if ops[1].kind == "sine" else layers
    for factor in (1e-4, 1e-2, 10, 100, 1e3):
        position = rng.choice(scalable)
        names = [weight_name(parameters, position), bias_name(parameters, position)]
        case = _times(healthy, factor, *names[: rng.integers(1, 3)])
        yield Fault("layer_scale", f"{layer_name(position)} × {factor:g}", _only(position), case)
    weights = [weight_name(parameters, position) for position in scalable]
    for factor in (0.3, 0.1, 0.02):
        several = rf"(?=.*, ){_only(*range(len(ops)))}"
        case = _times(healthy, factor, *weights)
        yield Fault("vanishing_signal", f"all weights × {factor:g}", several, case)
    saturating = [i - 1 for i, op in enumerate(ops) if op.kind in ("relu", "gelu", "tanh")]
    for shift in (-2, -6, -50) if saturating else ():
        position = rng.choice(saturating)
        name = bias_name(parameters, position)
        case = replace(healthy, parameters=parameters | {name: parameters[name] + shift})
        yield Fault("dead_units", f"{layer_name(position)}'s bias {shift}", _only(position), case)
    position = rng.choice(layers)
    spoilt = parameters[name := weight_name(parameters, position)].copy()
    spoilt.flat[rng.integers(spoilt.size)] = np.nan
    case = replace(healthy, parameters=parameters | {name: spoilt})
    yield Fault("not_finite", "NaN in a weight", _only(position), case)


def _in_code(healthy: Case, rng: np.random.Generator) -> Iterator[Fault]:
    hidden = weighted_layers(healthy.task)[:-1]
    cuts = dict.fromkeys([(hidden[0], "cut"), (hidden[-1], "cut"), (rng.choice(hidden), "round")])
    for position, kind in [*cuts, (rng.choice(hidden), "root")]:
        case = replace(healthy, extra=(int(position), Op(kind)))
        label = f"{kind} after {layer_name(position)}"
        yield Fault(
            "not_finite" if kind == "root" else "no_gradient", label, _up_to(position), case
        )


def followed(fault: Fault, finding: Any, healthy: Case) -> Case:
    """The case after the finding's numbers are applied, whether it is right or wrong.

    Advice without a number is to mend code or data, or to draw a layer again. That removes the
    fault if the finding has its kind and place, and else does nothing.
    """
    case, factor = fault.case, finding.factor
    if factor is None:
        return healthy if fault.is_named_by(finding) else case
    if finding.kind in ("too_smooth", "too_sharp"):
        return replace(case, frequency=case.frequency * factor)
    if finding.kind == "term_imbalance":
        weight = case.term_weights[finding.where] * factor
        return replace(case, term_weights=case.term_weights | {finding.where: weight})
    if finding.kind == "target_scale":
        return replace(case, targets=case.targets.then(finding.shift, factor))
    if finding.kind == "input_scale":
        column = re.fullmatch(r"x\[:, (\d+)\]", finding.where)
        is_meant = np.arange(case.data.x.shape[1]) == int(column[1]) if column else True
        change = np.where(is_meant, finding.shift, 0), np.where(is_meant, factor, 1)
        return replace(case, inputs=case.inputs.then(*change))
    return _times(case, factor, *finding.where.split(", "))
