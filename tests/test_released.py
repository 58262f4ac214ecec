"""A release's names, arguments, attributes and flags change only as the changelog says.

Run this file to print the present surface, which a release saves in `data/released`.
"""

import argparse
import dataclasses
import inspect
import json
import re
from pathlib import Path

import pytest

import ntkspec as ns
from ntkspec import cli
from ntkspec.networks.fourier_features import TorusKernel
from ntkspec.paper import EXPERIMENTS, PRESETS

RELEASES = sorted(Path(__file__).with_name("data").glob("released/*.json"))
CHANGELOG = (Path(__file__).parents[1] / "CHANGELOG.md").read_text()
REQUIRED = "required"
INTERNAL_FIELDS = {
    *("Kernel.profile", "TorusKernel.base", "TorusKernel.encoding", "Run.trajectory"),
    *("Spectrum.log_estimate", "Spectrum.log_beyond"),
    *("SampleSpectrum.vectors", "SampleSpectrum.origin"),
    *("Forecast.dynamics", "Forecast.solution", "Forecast.saved_nonlinearity"),
    *(f"Equalizer.{name}" for name in ("shape", "points", "waves")),
    *(f"Equalizer.{name}" for name in ("shares", "relative", "largest")),
    *(f"Curvature.{name}" for name in ("points", "traces", "noise", "summed_over", "dynamics")),
}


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
    """Each place, such as "f" or "f(a)", at which a program for `released` could fail."""
    for name, old in released.items():
        if name not in present:
            yield name
            continue
        new = present[name]
        for key, (position, default) in old.items():
            is_kept = key in new and position in (None, new[key][0])
            if not (is_kept and default in (REQUIRED, new[key][1])):
                yield f"{name}({key})"
        yield from (f"{name}({key})" for key in new.keys() - old if new[key][1] == REQUIRED)


def named_in(changelog):
    """The places in the first column of its tables, on rows that have an upgrade step."""
    rows = re.findall(r"^\| (.+?) \| .+ \| \S.* \|$", changelog, re.M)
    return set(re.findall(r"`(.+?)`", " ".join(rows)))


@pytest.mark.parametrize("path", RELEASES, ids=lambda path: path.stem)
def test_the_changelog_names_every_change(path):
    assert set(breaks(json.loads(path.read_text()), surface())) - named_in(CHANGELOG) == set()


def test_each_kind_of_break_is_seen():
    old = {"f": {"a": [0, REQUIRED], "b": [1, "1"], "c": [None, "2"], "e": [None, "4"]}, "g": {}}
    new = {"f": {"a": [1, REQUIRED], "b": [1, "3"], "d": [0, REQUIRED], "e": [None, "4"]}}
    assert RELEASES and set(breaks(old, new)) == {"f(a)", "f(b)", "f(c)", "f(d)", "g"}


def test_a_change_is_named_only_with_its_upgrade_step():
    text = "`g` is gone.\n| `f(a)`, `f(b)` | Now `h`. | Rename it. |\n| `f(c)` | Gone. | |\n"
    assert named_in(text) == {"f(a)", "f(b)"}


if __name__ == "__main__":
    rows = (f" {json.dumps(name)}: {json.dumps(item)}" for name, item in surface().items())
    print("{\n" + ",\n".join(rows) + "\n}")
