"""Runs the benchmarks on JAX's default device, and writes their tables and JSON."""

import argparse
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

from benchmarks import agreement, harness, own_models, spectra, training
from ntkspec import storage
from ntkspec.tables import Table

GROUPS = {**training.GROUPS, **own_models.GROUPS, **spectra.GROUPS, **agreement.GROUPS}


def apart(function: Any, *arguments: Any) -> Any:
    """Calls a function in a new process, so that its peak memory and cold start are its own."""
    with ProcessPoolExecutor(1, mp_context=multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def markdown(table: Table) -> str:
    """A table for the manual."""
    rows = [table.columns, ["---"] * len(table.columns), *table.rows]
    lines = ["| " + " | ".join(map(str, row)) + " |" for row in rows]
    return "\n".join([f"**{table.title}**", "", *lines, ""])


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("groups", nargs="*", metavar="GROUP", help=f"any of {', '.join(GROUPS)}")
    parser.add_argument("--out", type=Path, default=Path("results/benchmarks"), metavar="FOLDER")
    args = parser.parse_args()
    for name in set(args.groups) - GROUPS.keys():
        parser.error(f"{name!r} is unknown: choose from {', '.join(GROUPS)}")
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    machine = apart(harness.machine)
    print(machine)
    for name in args.groups or GROUPS:
        title, cases = GROUPS[name]
        rows = [row for case in cases for row in apart(*case)]
        columns = list(dict.fromkeys(column for row in rows for column in row))
        table = Table(title, columns, [[harness.text(row.get(c)) for c in columns] for row in rows])
        print(f"\n{table}", flush=True)
        storage.write_json(
            args.out / f"{name}.json", "benchmark", {"title": title, **machine, "rows": rows}
        )
        storage.write_bytes(args.out / f"{name}.md", markdown(table).encode())


if __name__ == "__main__":
    main()
