import json
import re
import sys

import numpy as np
import pytest

from ntkspec import cli
from ntkspec.paper import EXPERIMENTS, PRESETS, convergence, runner
from ntkspec.paper.context import Context


def reproduce(name, folder, monkeypatch, **changes):
    presets = runner.experiment(name).PRESETS
    monkeypatch.setitem(presets, "quick", {**presets["quick"], **changes})
    assert cli.main(["reproduce", name, "--out", str(folder)]) == 0
    assert (folder / f"{name}.png").stat().st_size > 10_000
    return json.loads((folder / f"{name}.json").read_text())["numbers"]


def ascending(steps):
    return None not in steps[:-1] and np.all(np.diff([t or np.inf for t in steps]) > 0)


def memorises(run):
    real = run["real"]
    at_best = real["test_losses"][run["steps"].index(run["best_step"])]
    return real["training_accuracy"][-1] > 0.9 and at_best < 0.9 * real["test_losses"][-1]


CASES = {
    "decay": (
        {"circle_width": 4096, "circle_top": 3, "sphere_width": 2048, "sphere_top": 2},
        lambda r: max(max(case["gaps"]) for case in r["cases"]) < 0.02,
    ),
    "fig1": ({}, lambda r: np.abs(np.subtract(r["network"], r["theory"])).max() < 0.1),
    "fig2": ({"n": 48}, lambda r: ascending(r["measured_steps"])),
    "fig3": ({}, lambda r: [np.argmax(case["power"]) for case in r["cases"]] == [12, 3]),
    "fig4": ({}, lambda r: [case["degrees"][-1] for case in r["cases"]] == [3, 50]),
    "eq14": ({}, lambda r: np.allclose(r["sample"], r["spectrum"], rtol=0.05)),
    "cao": (
        {"n": 400, "width": 512, "steps": 300},
        lambda r: all(ascending(case["measured_steps"]) for case in r["cases"]),
    ),
    "lazy": (
        {"widths": [256, 4096], "amplitudes": [1e-4, 1], "repeats": 1, "n": 128},
        lambda r: r["total"][1][0] < r["total"][0][0] < r["total"][1][1],
    ),
    "noisy_labels": (
        {"n": 100, "held_out": 200, "channels": 4, "steps": 300, "repeats": 1},
        lambda r: memorises(r["runs"][0]),
    ),
    "modular": (
        {"repeats": 1},
        lambda r: (
            max(r["runs"][0]["forecast"]["accuracy"])
            < 0.1
            < 0.9
            < r["runs"][0]["real"]["accuracy"][-1]
        ),
    ),
    "equalized": (
        {},
        lambda r: all(
            case["gap"] < 0.02 and abs(case["measured_exponent"] - power) < 0.2
            for case, power in zip(r["cases"], (2, 1, 0), strict=True)
        ),
    ),
    "density": (
        {"degree": 12, "points": 100},
        lambda r: np.allclose(r["measured_steps"], r["predicted_steps"], rtol=0.05),
    ),
}


@pytest.mark.long
@pytest.mark.parametrize("name", CASES)
def test_experiment_shows_its_claim(name, tmp_path, monkeypatch):
    changes, claim = CASES[name]
    assert claim(reproduce(name, tmp_path, monkeypatch, **changes))


@pytest.mark.long
@pytest.mark.parametrize("name", ["fig6", "fig7", "fig8"])
def test_sweeps_report_what_did_not_converge(name, tmp_path, monkeypatch):
    small = {"width": 16, "n": 32, "degrees": [2, 4], "repeats": 2, "cap": 3}
    rows = [{**row, **small} for row in runner.experiment(name).PRESETS["quick"]["rows"]]
    numbers = reproduce(name, tmp_path, monkeypatch, rows=rows)
    assert all(row["fit"] is None and row["steps"][1] == [None, None] for row in numbers["rows"])
    page = (tmp_path / "report.html").read_text()
    assert "too few converged" in page and "width 16 (paper: " in page


@pytest.mark.long
def test_lazy_protocol_needs_no_fitted_constant(tmp_path, monkeypatch):
    rows = [convergence.lazy("circle_bias", width=8192, n=512, degrees=(4, 7, 10), repeats=2)]
    (row,) = reproduce("fig8", tmp_path, monkeypatch, rows=rows)["rows"]
    np.testing.assert_allclose(np.mean(row["steps"], axis=1), row["predicted"], rtol=0.05)
    assert row["fit"]["value"] == pytest.approx(row["theory"], abs=0.1)


def test_every_experiment_has_every_preset():
    for name in EXPERIMENTS:
        module = runner.experiment(name)
        assert all(module.differences(module.PRESETS[preset]) for preset in PRESETS)
    rows = [
        r for n in ("fig6", "fig7", "fig8") for r in runner.experiment(n).PRESETS["paper"]["rows"]
    ]
    assert all(convergence.published(name) in rows for name in convergence.ROWS)


def test_results_are_kept_and_guarded(tmp_path, capsys):
    command, path = ["reproduce", "FIG4", "--out", str(tmp_path)], tmp_path / "fig4.json"
    assert cli.main(command) == 0
    before = path.read_bytes()
    assert {"version", "settings", "seed", "versions", "device"} < json.loads(before).keys()
    assert not re.search(r'(src|href)="(?!data:|#)', (tmp_path / "report.html").read_text())
    assert cli.main(command) == 0 and "read from the saved results" in capsys.readouterr().out
    assert cli.main([*command, "--seed", "1"]) == 2 and "--overwrite" in capsys.readouterr().err
    assert path.read_bytes() == before
    assert cli.main([*command, "--seed", "1", "--overwrite"]) == 0
    assert json.loads(path.read_text())["seed"] == 1


def test_each_seed_is_run_once_and_guarded(tmp_path):
    context, calls = Context(seed=3, checkpoints=tmp_path), []

    def run(seed):
        calls.append(seed)
        if len(calls) == 2:
            raise KeyboardInterrupt
        return {"value": np.array([seed, 0.5])}

    with pytest.raises(KeyboardInterrupt):
        context.each_seed({"repeats": 2}, run)
    assert context.each_seed({"repeats": 2}, run) == [{"value": [3, 0.5]}, {"value": [4, 0.5]}]
    assert calls == [3, 4, 4]
    with pytest.raises(FileExistsError, match="other settings"):
        context.each_seed({"repeats": 2, "n": 5}, run)


def test_a_missing_extra_is_named_and_the_rest_goes_on(tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "mlxtend", None)
    assert cli.main(["reproduce", "noisy-labels", "--out", str(tmp_path)]) == 2
    assert "ntkspec[mnist]" in capsys.readouterr().err
    monkeypatch.setattr(cli.reproduce, "EXPERIMENTS", {"noisy_labels": "", "fig4": ""})
    monkeypatch.setattr(cli.reproduce, "_check", list)
    assert cli.main(["reproduce", "--all", "--out", str(tmp_path)]) == 0
    assert "ntkspec[mnist]" in capsys.readouterr().out and (tmp_path / "fig4.json").exists()


def test_a_stopped_run_leaves_a_report(tmp_path, monkeypatch):
    def stop(settings, context):
        raise KeyboardInterrupt

    monkeypatch.setattr(runner.experiment("eq14"), "measure", stop)
    assert cli.main(["reproduce", "fig4", "eq14", "--out", str(tmp_path)]) == 130
    page = (tmp_path / "report.html").read_text()
    assert 'id="fig4"' in page and 'id="eq14"' not in page and "no fig5" in page
