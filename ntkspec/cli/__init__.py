"""The command line. Its commands import JAX only when they run, so that `--help` is quick."""

import argparse
import io
import os
import sys
import warnings
from collections.abc import Sequence
from typing import Any, NoReturn

import ntkspec
from ntkspec.cli import reproduce, spectrum


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {message} (see {self.prog} --help)\n")


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="ntkspec", description="Which frequencies a network learns, and how soon."
    )
    parser.add_argument("--version", action="version", version=f"ntkspec {ntkspec.__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, summary, add_arguments, run in (
        ("spectrum", "print a kernel's eigenvalues", spectrum.add_arguments, spectrum.run),
        ("verify", "check the paper's theorems", None, reproduce.verify),
        ("reproduce", "run the paper's experiments", reproduce.add_arguments, reproduce.run),
    ):
        command = commands.add_parser(
            name, help=summary, description=run.__doc__, allow_abbrev=False
        )
        command.set_defaults(run=run)
        if add_arguments:
            add_arguments(command)
    return parser


def _show_warning(message: Any, *_: Any, **__: Any) -> None:
    print(f"ntkspec: warning: {message}", file=sys.stderr)


def main(argv: Sequence[str] | None = None) -> int:
    """Returns 0, or 1 if a check fails, 2 for a mistake in the input, and 130 after Ctrl-C."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="replace", line_buffering=True)  # Not every console has λ.
    args = _parser().parse_args(argv)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("default", UserWarning)
            warnings.showwarning = _show_warning
            return args.run(args)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    except (ValueError, TypeError, OSError) as error:
        print(f"ntkspec: error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("\nntkspec: stopped; the same command goes on from what is finished", file=sys.stderr)
        return 130
