"""Runs the benchmarks on JAX's default device, and writes their tables and JSON."""

import argparse
import os
import sys
import time
from pathlib import Path

from benchmarks import (
    agreement,
    device,
    diagnosis,
    equalizing,
    forecasts,
    hard_problems,
    harness,
    kernels,
    layers,
    minibatches,
    monitor,
    own_models,
    photograph,
    pytorch,
    races,
    rate_finding,
    rates,
    solvers,
    spectra,
    training,
    trust,
    watching,
)
from benchmarks.harness import Row, apart
from ntkspec.boundary import storage
from ntkspec.boundary.tables import Table

GROUPS = {
    **training.GROUPS,
    **device.GROUPS,
    **own_models.GROUPS,
    **kernels.GROUPS,
    **layers.GROUPS,
    **forecasts.GROUPS,
    **trust.GROUPS,
    **minibatches.GROUPS,
    **rates.GROUPS,
    **monitor.GROUPS,
    **watching.GROUPS,
    **photograph.GROUPS,
    **solvers.GROUPS,
    **hard_problems.GROUPS,
    **equalizing.GROUPS,
    **spectra.GROUPS,
    **agreement.GROUPS,
}
# These need PyTorch, and so run only if they are named.
KNOWN = {
    **GROUPS,
    **hard_problems.TORCH_GROUPS,
    **pytorch.GROUPS,
    **layers.TORCH_GROUPS,
    **rate_finding.GROUPS,
    **races.GROUPS,
    **diagnosis.GROUPS,
}
REPORT_SECONDS = 590


def measure(cases: list[tuple], deadline: float | None) -> tuple[list[Row], list[str]]:
    """The cases' rows, and a line for each case that gave none."""
    rows, failures = [], []
    for function, *arguments in cases:
        try:
            rows += apart(function, *arguments, deadline=deadline)
        except Exception as error:  # A card that is too small for one case can still run the rest.
            failures.append(f"Not measured: {function.__name__}{tuple(arguments)}: {error!r}")
    return rows, failures


def markdown(table: Table) -> str:
    """A table for the manual."""
    rows = [table.columns, ["---"] * len(table.columns), *table.rows]
    lines = ["| " + " | ".join(map(str, row)) + " |" for row in rows]
    return "\n".join([f"**{table.title}**", "", *lines, ""])


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("groups", nargs="*", metavar="GROUP", help=f"any of {', '.join(KNOWN)}")
    parser.add_argument("--out", type=Path, default=Path("results/benchmarks"), metavar="FOLDER")
    parser.add_argument(
        "--report",
        action="store_true",
        help=f"run {', '.join(device.GROUPS)} unless groups are named, and stop after ten minutes",
    )
    args = parser.parse_args()
    for name in set(args.groups) - KNOWN.keys():
        parser.error(f"{name!r} is unknown: choose from {', '.join(KNOWN)}")
    deadline = time.monotonic() + REPORT_SECONDS if args.report else None
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    machine, is_whole = apart(harness.machine), True
    report = [f"# ntkspec on {machine['device']['kind']}\n", f"{machine}\n"]
    print(machine)
    for name in args.groups or (device.GROUPS if args.report else GROUPS):
        title, cases = KNOWN[name]
        rows, failures = measure(cases, deadline)
        if rows:
            keys = dict.fromkeys(key for row in rows for key in row)
            columns = [key for key in keys if key != harness.CURVES]
            cells = [[harness.text(row.get(column)) for column in columns] for row in rows]
            table = Table(title, columns, cells)
            print(f"\n{table}", flush=True)
            record = {"title": title, **machine, "rows": rows}
            storage.write_json(args.out / f"{name}.json", "benchmark", record)
            storage.write_bytes(args.out / f"{name}.md", markdown(table).encode())
            report.append(markdown(table))
            if name in races.GROUPS:
                races.draw(args.out)
        for failure in failures:
            print(failure, file=sys.stderr)
            report.append(f"{failure}\n")
            is_whole = False
        storage.write_bytes(args.out / "report.md", "\n".join(report).encode())
    print(f"\nThe tables are in {args.out / 'report.md'}")
    sys.exit(0 if is_whole else 1)


if __name__ == "__main__":
    main()
