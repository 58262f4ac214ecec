"""`Diagnosis`: the findings, and what was measured on the way to them."""

import re
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, TypeAlias

import numpy as np

from ntkspec.boundary.tables import Table, Tabular

Kind: TypeAlias = Literal[
    "not_finite",
    "no_gradient",
    "dead_units",
    "input_scale",
    "target_scale",
    "layer_scale",
    "vanishing_signal",
    "term_imbalance",
    "too_smooth",
    "too_sharp",
]
SEPARATOR = ", "  # between the names in a `where`
NAMES_SHOWN = 4
LINE_WIDTH = 88


@dataclass(frozen=True)
class Finding:
    """One cause of slow or failed learning.

    Attributes:
        kind: "input_scale", "target_scale", "layer_scale", "dead_units", "no_gradient",
            "vanishing_signal", "not_finite", "term_imbalance", "too_smooth" or "too_sharp".
        where: The parameter, term or column, by your own name. Several are joined by ", ".
        evidence: What was measured, in a sentence.
        advice: The change to make.
        factor: What to multiply `where` by: for a term its weight, and for "too_smooth" and
            "too_sharp" the coordinates or their frequencies. None if no one number is the cure.
        shift: What to subtract from inputs or targets before that.
    """

    kind: Kind
    where: str
    evidence: str
    advice: str
    factor: float | None = None
    shift: float = 0.0


@dataclass(frozen=True, eq=False, repr=False)
class Diagnosis(Tabular):
    """What `diagnose` found. It prints as a short text, and shows as a table in a notebook.

    The arrays describe the network as you gave it. They are empty where it is not finite.

    Attributes:
        name: The network's name.
        findings: The causes, the gravest first. A healthy network has none.
        checked: A line on what was checked, and on what could not be.
        layers: The names of the layers, in the order of the parameters.
        traces: Each layer's part of the mean diagonal of the tangent kernel, ‖∇f‖².
        eigenvalues: Estimates of those of `gram / n`, lowest first, by Lanczos' method.
        power: The share of the residual that lies about each of them. Under a loss other than the
            squared one, the residual is the loss's gradient in the outputs.
    """

    name: str
    findings: list[Finding]
    checked: str
    layers: list[str]
    traces: np.ndarray
    eigenvalues: np.ndarray
    power: np.ndarray

    @property
    def _title(self) -> str:
        count = len(self.findings)
        return f"Diagnosis of {self.name}: {count or 'no'} finding{'s' * (count > 1)}"

    def table(self) -> Table:
        rows = [(f.kind, abridged(f.where), f.evidence, f.advice) for f in self.findings]
        return Table(self._title, ["kind", "where", "evidence", "advice"], rows, self.checked)

    def __repr__(self) -> str:
        def wrapped(text: str, first: str = "", rest: str = "") -> str:
            wrapper = textwrap.TextWrapper(LINE_WIDTH, first, rest, break_long_words=False)
            return wrapper.fill(text)

        lines, indent = [self._title], " " * 3
        for number, finding in enumerate(self.findings, start=1):
            lines.append(
                wrapped(f"{finding.kind} in {abridged(finding.where)}", f"{number}. ", indent)
            )
            lines += (wrapped(text, indent, indent) for text in (finding.evidence, finding.advice))
        return "\n".join([*lines, wrapped(self.checked)])


def joined(names: Sequence[str]) -> str:
    """The `where` of several places."""
    return SEPARATOR.join(names)


def abridged(where: str) -> str:
    """The first places and the last, if there are many."""
    names = re.split(rf"(?<!\[:){SEPARATOR}", where)  # x[:, 3] is one name.
    if len(names) > NAMES_SHOWN:
        names = [*names[: NAMES_SHOWN - 2], "…", f"{names[-1]} ({len(names)} in all)"]
    return joined(names)


def rounded(number: float, digits: int = 2) -> float:
    """So that the number in a finding is the one that its text shows, and that was tried."""
    return float(f"{number:.{digits}g}")


def shown(number: float, within: float = 0.0) -> str:
    """To two digits, or as 0 if it is far below `within`. Only one far from 1 has an exponent."""
    number = rounded(number) if not abs(number) < within / 10 else 0
    return f"{number:,.0f}" if 100 <= abs(number) < 1e6 else f"{number:g}"
