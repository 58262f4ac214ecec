import csv
import json
import re

import numpy as np
import pytest

import ntkspec as ns
from ntkspec import cli
from ntkspec.kernels import activations
from ntkspec.paper import EXPERIMENTS


def test_table(capsys):
    assert cli.main(["spectrum", "--no-bias", "--sphere", "2", "--learning-rate", "1"]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert "6.250000000e-02" in lines[2] and lines[5].split()[-2:] == ["null", "inf"]


def test_help_names_every_activation(capsys):
    with pytest.raises(SystemExit):
        cli.main(["spectrum", "--help"])
    assert set(activations.NAMES) <= set(re.findall(r"\w+", capsys.readouterr().out))


def test_files_hold_the_librarys_numbers(tmp_path, capsys):
    kernel = "--depth 2 --activation Leaky-ReLU --b-std 0.1 --residual --get nngp --cube 6"
    files = ["--csv", str(tmp_path / "s.csv"), "--plot", str(tmp_path / "s.svg")]
    assert cli.main(["spectrum", *kernel.split(), "--json", *files]) == 0
    exact = ns.spectrum(ns.MLP(2, "leaky_relu", b_std=0.1, residual=True).nngp, ns.Hypercube(6), 6)
    np.testing.assert_array_equal(
        json.loads(capsys.readouterr().out)["eigenvalue"], exact.eigenvalues
    )
    rows = csv.DictReader((tmp_path / "s.csv").read_text().splitlines())
    np.testing.assert_array_equal([float(row["eigenvalue"]) for row in rows], exact.eigenvalues)
    assert "<svg" in (tmp_path / "s.svg").read_text()


def test_json_is_strict(capsys):
    cli.main(["spectrum", "--no-bias", "--sphere", "783", "--max-degree", "400", "--json"])
    record = json.loads(capsys.readouterr().out, parse_constant=pytest.fail)
    assert record["log_eigenvalue"][3] is None and record["status"][3] == "null"


def test_warnings_are_one_line(capsys):
    assert (
        cli.main(
            ["spectrum", "--network", "gaussian", "--max-degree", "40", "--method", "quadrature"]
        )
        == 0
    )
    out, err = capsys.readouterr()
    assert "unresolved" in out and err.startswith("ntkspec: warning:") and err.count("\n") == 1


def test_list(capsys):
    assert cli.main(["reproduce", "--list"]) == 0
    assert [line.split()[0] for line in capsys.readouterr().out.splitlines()] == list(EXPERIMENTS)


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("", "COMMAND"),
        ("spectrum --depth x", "invalid"),
        ("spectrum --depth 0", "depth=0"),
        ("spectrum --max-degree 1e12", "limit"),
        ("spectrum --max-degree 2.5", "whole"),
        ("spectrum --activation swish", "choose from relu"),
        ("spectrum --network laplace --depth 3", "--depth does not apply"),
        ("spectrum --learning-rate 20", "11.39"),
        ("spectrum --plot figure.doc", "png, pdf, svg"),
        ("spectrum --csv .", "folder"),
        ("spectrum --csv --json", "same place"),
        ("reproduce fig99", "choose from decay"),
        ("reproduce --preset huge", "quick, cpu, paper"),
    ],
)
def test_a_mistake_is_one_line_and_status_2(command, message, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    try:
        status = cli.main(command.split())
    except SystemExit as stop:
        status = stop.code
    error = capsys.readouterr().err
    assert status == 2 and message in error and error.count("\n") == 1
    assert not list(tmp_path.iterdir())
