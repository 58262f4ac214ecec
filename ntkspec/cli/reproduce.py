"""`ntkspec verify` and `ntkspec reproduce`."""

import argparse
import textwrap
from pathlib import Path
from typing import Any

from ntkspec.paper import EXPERIMENTS, PRESETS


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """The options of `reproduce`."""
    add = parser.add_argument
    add("names", nargs="*", metavar="NAME", help="experiments to run, without the checks")
    add("--all", action="store_true", help="run the checks and every experiment")
    add("--list", action="store_true", help="list the experiments")
    add("--preset", default="quick", help="quick (the default), cpu, or paper for an accelerator")
    add("--seed", type=int, default=0, help="the first seed (default: 0)")
    add("--out", type=Path, metavar="FOLDER", help="where results go (default: results/PRESET)")
    add("--overwrite", action="store_true", help="discard these experiments' saved results first")
    add("--distributed", action="store_true", help="join the other hosts through jax.distributed")


def _check() -> list[Any]:
    from ntkspec.boundary.feedback import progress_bar
    from ntkspec.paper import checks

    results = []
    with progress_bar(None, "checking", " claims", None) as bar:
        for check in checks.run_all():
            results.append(check)
            bar.update()
    print(checks.table(results))
    return results


def verify(args: argparse.Namespace) -> int:
    """Prints each claim, its measured discrepancy and its tolerance. Exits with 1 if one fails."""
    return int(not all(check.passed for check in _check()))


def run(args: argparse.Namespace) -> int:
    """Runs experiments, and writes their figures, their numbers and an HTML report.
    With no NAME, it checks the theorems and runs `decay`."""
    if args.list:
        print("\n".join(f"{name:12} {title}" for name, title in EXPERIMENTS.items()))
        return 0
    from ntkspec.boundary import arguments, storage

    chosen = [arguments.choice("experiment", name, EXPERIMENTS) for name in args.names]
    names = list(EXPERIMENTS if args.all else dict.fromkeys(chosen or ["decay"]))
    preset = arguments.choice("--preset", args.preset, PRESETS)
    seed = arguments.integer("--seed", args.seed, 0, 2**30)
    folder = (args.out or Path("results", preset)).expanduser()

    import jax

    if args.distributed:
        jax.distributed.initialize()
    from ntkspec.paper import report, runner

    for name in list(names):
        if fix := runner.lacking(name, folder, args.overwrite):
            if name in chosen:
                raise ValueError(fix)
            print(f"Left out: {fix}.")
            names.remove(name)
    runner.prepare(names, preset, seed, folder, args.overwrite)
    results = _check() if args.all or not chosen else []
    if results and jax.process_index() == 0:
        storage.write_json(folder / "checks.json", "checks", {"checks": results})
        report.write(folder)
    for record, reused in runner.run(names, preset, seed, folder):
        if jax.process_index() == 0:  # After each, so that even a kill leaves a report.
            report.write(folder)
        name = record["experiment"]
        origin = "read from the saved results" if reused else f"{record['seconds']:.0f} s"
        print(f"\n== {name}: {EXPERIMENTS[name]} ({origin})")
        for table in runner.experiment(name).tables(record["numbers"]):
            print(f"\n{table}")
        print("\nAgainst the paper's settings:")
        for line in record["differences"]:
            print(textwrap.fill(line, 100, initial_indent="- ", subsequent_indent="  "))
    if jax.process_index() == 0:
        print(f"\nFigures and numbers are in {folder}; open {report.write(folder)}")
    return int(not all(check.passed for check in results))
