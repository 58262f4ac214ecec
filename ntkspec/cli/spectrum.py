"""`ntkspec spectrum`."""

import argparse
import csv
import io
from pathlib import Path
from typing import Any

import ntkspec as ns

# The options that each kind of kernel takes.
_OPTIONS = {
    "two-layer": ("bias", "w_std", "get"),
    "mlp": (
        "depth",
        "activation",
        "w_std",
        "b_std",
        "bias_init",
        "residual",
        "negative_slope",
        "get",
    ),
    "laplace": ("bandwidth",),
    "gaussian": ("bandwidth",),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """The command's options."""
    add = parser.add_argument_group("kernel").add_argument
    add("--network", help="two-layer, mlp, laplace or gaussian; by default, what the options imply")
    add("--get", metavar="ntk|nngp", help="which of a network's kernels (default: ntk)")
    add("--bias", action=argparse.BooleanOptionalAction, help="two-layer: with bias (the default)")
    add("--depth", type=float, help="mlp: hidden layers (default: 1)")
    add(
        "--activation",
        help="mlp: relu (the default), leaky_relu, abs, erf, gelu, sin, tanh, "
        "sigmoid, silu, softplus, relu2, elu or selu",
    )
    add("--w-std", type=float, help="the weights' scale (default: sqrt 2 for mlp, 1 for two-layer)")
    add("--b-std", type=float, help="mlp: the biases' scale (default: 0)")
    add("--bias-init", metavar="normal|zero", help="mlp: how the biases start (default: normal)")
    add("--residual", action="store_true", default=None, help="mlp: with skip connections")
    add("--negative-slope", type=float, help="mlp: leaky_relu's slope below 0 (default: 0.01)")
    add("--bandwidth", type=float, help="laplace and gaussian (default: 1)")

    group = parser.add_argument_group("spectrum")
    add = group.add_mutually_exclusive_group().add_argument
    add("--sphere", type=float, default=1, metavar="D", help="on the sphere S^D (default: 1)")
    add("--cube", type=float, metavar="D", help="on the cube of D coordinates")
    add = group.add_argument
    add("--max-degree", type=float, metavar="K", help="the highest degree (default: 10)")
    add(
        "--method",
        default="auto",
        help="auto, closed_form, series, extended, quadrature, gegenbauer",
    )
    add("--learning-rate", type=float, metavar="RATE", help="add the steps to learn each degree")
    add("--tolerance", type=float, default=0.05, help="for those steps (default: 0.05)")

    add = parser.add_argument_group("output").add_argument
    for name in ("json", "csv"):
        add(
            f"--{name}",
            nargs="?",
            const="-",
            metavar="FILE",
            help=f"{name.upper()}, to FILE or stdout",
        )
    add(
        "--plot",
        nargs="?",
        const="spectrum.png",
        metavar="FILE",
        help="a .png, .pdf or .svg figure",
    )


def _kernel(args: argparse.Namespace) -> Any:
    from ntkspec.boundary import arguments

    names = dict.fromkeys(name for options in _OPTIONS.values() for name in options)
    given = {name: getattr(args, name) for name in names if getattr(args, name) is not None}
    implied = (
        "mlp" if given.keys() & set(_OPTIONS["mlp"]) - set(_OPTIONS["two-layer"]) else "two-layer"
    )
    kind = arguments.choice("--network", args.network or implied, _OPTIONS)
    for name in given.keys() - set(_OPTIONS[kind]):
        raise ValueError(f"--{name.replace('_', '-')} does not apply to --network {kind}")
    if kind in ("laplace", "gaussian"):
        return getattr(ns.Kernel, kind)(**given)
    get = arguments.choice("--get", given.pop("get", "ntk"), ("ntk", "nngp"))
    return getattr(
        ns.MLP(**{"depth": 1, **given}) if kind == "mlp" else ns.TwoLayerReLU(**given), get
    )


def run(args: argparse.Namespace) -> int:
    """Prints a kernel's eigenvalues: by default, the paper's bias kernel on the circle."""
    from ntkspec.boundary import storage
    from ntkspec.boundary.tables import Table

    if args.json is not None and args.json == args.csv:
        raise ValueError("--json and --csv cannot write to the same place: give each its own FILE")
    domain = ns.Sphere(args.sphere) if args.cube is None else ns.Hypercube(args.cube)
    top = 10 if args.cube is None else min(10, domain.d)
    s = ns.spectrum(
        _kernel(args), domain, top if args.max_degree is None else args.max_degree, args.method
    )
    columns = {
        "degree": s.degrees,
        "status": s.statuses,
        "eigenvalue": s.eigenvalues,
        "log_eigenvalue": s.log_eigenvalues,
        "error": s.errors,
        "relative_error": s.relative_errors,
        "multiplicity": s.multiplicities,
        "log_multiplicity": s.log_multiplicities,
    }
    if args.learning_rate is not None:
        columns["steps"] = ns.steps_to_learn(s, args.learning_rate, args.tolerance)
    if args.plot is not None:
        from ntkspec.plot import canvas

        figure, (ax,) = canvas.panels(1)
        ns.plot.spectrum(s, ax=ax, label=s.method).set_title(
            f"{s.name} on {domain}", fontsize="small", wrap=True
        )
        canvas.save(figure, args.plot)

    def emit(target: str, text: str) -> None:
        if target == "-":
            print(text, end="")
        else:
            storage.write_bytes(Path(target), text.encode())

    if args.json is not None:
        head = {"kernel": s.name, "domain": repr(domain), "method": s.method}
        emit(args.json, storage.to_json("spectrum", {**head, **columns}))
    if args.csv is not None:
        text = io.StringIO()
        rows = zip(*(column.tolist() for column in columns.values()), strict=True)
        csv.writer(text, lineterminator="\n").writerows([list(columns), *rows])
        emit(args.csv, text.getvalue())
    if "-" not in (args.json, args.csv):
        table = s.table()
        if "steps" in columns:
            longer = [
                (*row, f"{t:.7g}") for row, t in zip(table.rows, columns["steps"], strict=True)
            ]
            table = Table(table.title, (*table.columns, "steps"), longer)
        print(table)
    return 0
