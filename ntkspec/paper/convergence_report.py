"""The rows of Figures 6 to 8 as tables, as plots, and against the paper's settings."""

import numpy as np

import ntkspec as ns
from ntkspec.boundary.tables import Table
from ntkspec.paper.context import Numbers, Settings
from ntkspec.paper.convergence import PAPER_POINTS, ROWS, Setting, published
from ntkspec.plot import canvas


def _span(degrees: list[int]) -> str:
    every = degrees == list(range(degrees[0], degrees[-1] + 1)) and len(degrees) > 2
    if every or (len(degrees) > 5 and set(np.diff(degrees)) == {2}):
        return f"{degrees[0]}…{degrees[-1]}{'' if every else ' even'}"
    return ",".join(map(str, degrees))


def _slope(fit: Numbers) -> str:
    interval = "" if fit["low"] is None else f" [{fit['low']:.2f}, {fit['high']:.2f}]"
    return f"{fit['value']:.2f}{interval}"


def tables(numbers: Numbers) -> list[Table]:
    """Paper, theory and measurement side by side."""
    rows = []
    for r in numbers["rows"]:
        row, fit = ROWS[r["row"]], r["fit"]
        ours = "too few converged" if fit is None else _slope(fit)
        status = np.ravel(r["status"])
        paper = row.exponent if r["protocol"] == "published" else None
        slopes = [
            v if v is None else f"{v:.2f}" for v in (paper, r["theory"], r.get("sample_theory"))
        ]
        fitted = _span(fit["degrees"] if fit else r["degrees"])
        converged = f"{(status == 'converged').sum()}/{len(status)}"
        rows.append(
            (row.label, r["protocol"], *slopes, ours, r["width"], r["n"], fitted, converged)
        )
    columns = ("network", "protocol", "paper", "theory", "Eq. 5", "measured [95%]", "width", "n")
    title = "Exponent of steps against frequency (theory: the eigenvalues' slope; d + 1 if deep)"
    return [Table(title, (*columns, "degrees fitted", "converged"), rows)]


def differences(settings: Settings) -> list[str]:
    """How each row departs from the paper."""
    lines = []
    for fields in settings["rows"]:
        setting = Setting(**fields)
        row, paper = ROWS[setting.row], published(setting.row)
        shown = [each | {"degrees": _span(each["degrees"])} for each in (fields, paper)]
        is_unknown = row.depth == 10 and row.loss == "squared"
        sources = {"width": "the other deep rows", "cap": "the paper preset"} if is_unknown else {}
        changes = [
            f"{key} {shown[0][key]} ({sources.get(key, 'paper')}: {shown[1][key]})"
            for key in ("width", "n", "degrees", "repeats", "cap")
            if fields[key] != paper[key]
        ]
        if setting.protocol == "lazy":
            changes.insert(
                0, "a grid, a zero start, a tiny target and a quarter of the stable rate"
            )
        elif row.depth == 1 and setting.n != PAPER_POINTS:
            changes.append("the rate scaled to keep η n")
        if is_unknown:
            changes.append(
                "the paper's settings are unknown, so the other deep rows' stand in, "
                "but at half the stable rate, since theirs diverges here"
            )
        lines.append(f"{row.label}, {setting.protocol}: {'; '.join(changes) or 'as in the paper'}.")
    return lines


def draw_row(ax: canvas.Axes, r: Numbers) -> None:
    """One row's runs, with its prediction, or else a line of the published slope."""
    row, k, fit = ROWS[r["row"]], np.array(r["degrees"]), r["fit"]
    steps = np.array(r["steps"], float)
    result = ns.Sweep(row.label, k, np.array(r["seeds"]), steps, np.array(r["status"]))
    ns.plot.sweep(result, ax=ax, label="network" + (f", slope {_slope(fit)}" if fit else ""))
    if r["predicted"] is not None:
        label = "theory, nothing fitted" if r["protocol"] == "lazy" else "Eq. 5 from a zero output"
        ax.plot(k, r["predicted"], "--", color="C1", linewidth=1.2, label=label, zorder=3)
    if fit and r["protocol"] == "published":
        centre = np.exp(np.log(fit["degrees"]).mean())
        level = np.exp(np.log(steps[np.isin(k, fit["degrees"])]).mean())
        line = level * (k / centre) ** row.exponent
        ax.plot(k, line, ":", color="0.2", label=f"paper's slope {row.exponent}")
    title = row.label + (" (lazy)" if r["protocol"] == "lazy" else "")
    canvas.plain_log_ticks(ax)
    canvas.finish(ax, "frequency k", "steps to converge", title, loc="upper left")
