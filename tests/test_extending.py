"""The two files that docs/contributing.md shows are all that an engine and a library need."""

import importlib
import re
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import optax
import pytest

import ntkspec as ns
from ntkspec.models import libraries
from ntkspec.training import engines

MANUAL = (Path(__file__).parents[1] / "docs/contributing.md").read_text()
X = ns.Sphere(2).sample(9)
SETTINGS = {"optimizer": optax.sgd(0.5), "steps": 5}


@pytest.fixture
def add_file(tmp_path, monkeypatch):
    added = []

    def add(folder):
        name, code = re.search(
            rf"```python\n# ntkspec/{folder}/(\w+)\.py\n(.*?)```", MANUAL, re.S
        ).groups()
        (tmp_path / f"{name}.py").write_text(code)
        package = importlib.import_module(f"ntkspec.{folder.replace('/', '.')}")
        monkeypatch.setattr(package, "__path__", [*package.__path__, str(tmp_path)])
        engines._known.cache_clear()
        added.append(f"{package.__name__}.{name}")

    yield add
    engines._known.cache_clear()
    for name in added:
        sys.modules.pop(name, None)


def test_a_new_engine(add_file):
    add_file("training/engines")
    new, dense = (
        ns.train(ns.MLP(1), X, X[:, 0], width=8, engine=name, **SETTINGS)
        for name in ("single", "dense")
    )
    assert new.engine == "single"
    np.testing.assert_allclose(new.losses, dense.losses, rtol=1e-12)


def test_a_new_library(add_file, monkeypatch):
    class Transformed:
        def init(self, key, x):
            return {"w": np.ones(x.shape[1])}

        def apply(self, params, key, x):
            return x @ params["w"]

    monkeypatch.setitem(sys.modules, "haiku", SimpleNamespace(Transformed=Transformed))
    with pytest.raises(TypeError, match="must be an MLP"):
        ns.empirical_kernel(Transformed(), X)
    add_file("models")
    monkeypatch.setitem(libraries.MODULES, "haiku", "ntkspec.models.haiku")
    np.testing.assert_allclose(ns.empirical_kernel(Transformed(), X), X @ X.T, rtol=0, atol=1e-15)
    run = ns.train(Transformed(), X, X[:, 0], **SETTINGS)
    assert run.losses[-1] < run.losses[0]
