"""What a release offered keeps working: its names, arguments, attributes and flags.

Run this file to print the present surface, which a release saves in `data/released`.
"""

import argparse
import dataclasses
import inspect
import json
from pathlib import Path

import pytest

import ntkspec as ns
from ntkspec import cli
from ntkspec.networks.fourier_features import TorusKernel
from ntkspec.paper import EXPERIMENTS, PRESETS

RELEASES = sorted(Path(__file__).with_name("data").glob("released/*.json"))
REQUIRED = "required"
INTERNAL_FIELDS = {
    *("Kernel.profile", "TorusKernel.base", "TorusKernel.encoding", "Run.trajectory"),
    *("Spectrum.log_estimate", "Spectrum.log_beyond"),
    *("SampleSpectrum.vectors", "SampleSpectrum.origin"),
    *("Forecast.dynamics", "Forecast.solution", "Forecast.saved_nonlinearity"),
    *(f"Equalizer.{name}" for name in ("shape", "points", "waves")),
    *(f"Equalizer.{name}" for name in ("shares", "relative", "largest")),
    *(f"Curvature.{name}" for name in ("points", "traces", "noise", "adam_momentum")),
}
# Their default is None, which does what the released one did.
SAME_AS_NONE = {("plot.monitor", "kind")}


def parameters(function):
    """{name: [position, default]}. A keyword-only argument has no position."""
    found = {}
    for position, p in enumerate(inspect.signature(function).parameters.values()):
        if not p.name.startswith("_"):
            default = REQUIRED if p.default is p.empty else repr(p.default)
            found[p.name] = [None if p.kind == p.KEYWORD_ONLY else position, default]
    return found


def members(name, cls):
    fields = [f.name for f in dataclasses.fields(cls)] if dataclasses.is_dataclass(cls) else []
    for key in sorted({*dir(cls), *fields} - {*dir(tuple), *dir(Warning)}):
        if not key.startswith("_") or key in ("__call__", "_repr_html_"):
            member = getattr(cls, key, None)
            if ":meta private:" in (member.__doc__ or "") or f"{name}.{key}" in INTERNAL_FIELDS:
                continue
            yield (
                f"{name}.{key}",
                parameters(member) if inspect.isroutine(member) and callable(member) else {},
            )


def flags():
    (commands,) = [a for a in cli._parser()._actions if isinstance(a, argparse._SubParsersAction)]
    for command, parser in {"": cli._parser(), **commands.choices}.items():
        for action in parser._actions:
            for flag in action.option_strings or [action.dest]:
                yield f"ntkspec {command} {flag}", {"value": [None, repr(action.default)]}


def surface():
    fit = ns.Sweep.exponent.__annotations__["return"]
    items = {name: getattr(ns, name) for name in ns.__all__}
    items |= {f"plot.{name}": getattr(ns.plot, name) for name in ns.plot.__all__}
    found = dict(flags()) | {f"reproduce {name}": {} for name in (*EXPERIMENTS, *PRESETS)}
    for name, item in {**items, "TorusKernel": TorusKernel, "Exponent": fit}.items():
        is_warning = inspect.isclass(item) and issubclass(item, Warning)
        own = parameters(item) if callable(item) and not is_warning else {}
        found[name] = {key: p for key, p in own.items() if f"{name}.{key}" not in INTERNAL_FIELDS}
        if inspect.isclass(item):
            found.update(members(name, item))
    return found


def breaks(released, present):
    """Each way in which a program written for `released` could fail on `present`."""
    for name, old in released.items():
        if name not in present:
            yield f"{name} is gone"
            continue
        new = present[name]
        for key, (position, default) in old.items():
            if key not in new:
                yield f"{name} lost {key}"
            elif position not in (None, new[key][0]):
                yield f"{name} moved {key}"
            elif default not in (REQUIRED, new[key][1]) and (name, key) not in SAME_AS_NONE:
                yield f"{name} changed the default of {key}"
        yield from (f"{name} requires {k}" for k in new.keys() - old if new[k][1] == REQUIRED)


@pytest.mark.parametrize("path", RELEASES, ids=lambda path: path.stem)
def test_nothing_that_was_released_has_changed(path):
    assert list(breaks(json.loads(path.read_text()), surface())) == []


def test_each_kind_of_break_is_seen():
    old = {"f": {"a": [0, REQUIRED], "b": [1, "1"], "c": [None, "2"]}, "g": {}}
    new = {"f": {"a": [1, REQUIRED], "b": [1, "3"], "d": [0, REQUIRED]}}
    assert RELEASES and len(list(breaks(old, new))) == 5


if __name__ == "__main__":
    rows = (f" {json.dumps(name)}: {json.dumps(item)}" for name, item in surface().items())
    print("{\n" + ",\n".join(rows) + "\n}")
