import ast
import graphlib
import inspect
import re
import subprocess
import sys
from pathlib import Path

import pytest

import ntkspec as ns
from ntkspec.models import libraries

ROOT = Path(__file__).parents[1]
LAYERS = [
    *("boundary", "backend", "linalg", "domains", "kernels", "networks", "models", "tangents"),
    *("objective", "spectral", "theory", "steering", "training", "forecasting", "measure"),
    *("diagnosis", "files", "plot", "paper", "cli", "__main__", "__init__"),
]


def python(code):
    return subprocess.run(
        [sys.executable, "-c", code], check=True, capture_output=True, text=True
    ).stdout


def test_import_and_help_load_nothing_heavy():
    code = """
import contextlib, sys, ntkspec.cli
with contextlib.suppress(SystemExit):
    ntkspec.cli.main(["reproduce", "--help"])
print({"jax", "numpy", "matplotlib"} & sys.modules.keys())
"""
    assert python(code).endswith("set()\n")


def test_use_changes_no_setting_and_loads_no_tensorflow():
    code = """
import sys, jax, optax
before = dict(jax.config.values)
import ntkspec as ns
for name in set(ns.__all__) - {"plot"}:
    getattr(ns, name)
ns.MLP(1).ntk(0.5)
changed = [name for name, value in before.items() if jax.config.values[name] != value]
print(changed, {"tensorflow", "matplotlib", "neural_tangents"} & sys.modules.keys())
"""
    assert python(code) == "[] set()\n"


def test_public_names_are_documented():
    reference = (ROOT / "docs/api.md").read_text()
    for name in ns.__all__:
        assert getattr(ns, name).__doc__ and re.search(rf"\b{name}\b", reference)


def public_functions():
    for module in (ns, ns.plot):
        for name in module.__all__:
            item = getattr(module, name)
            if inspect.isclass(item):
                members = inspect.getmembers(item, inspect.isroutine)
                yield from (f for key, f in members if key == "__call__" or key[0] != "_")
            else:
                yield item


def test_public_functions_say_what_they_return():
    silent = [
        f.__qualname__
        for f in public_functions()
        if getattr(f, "__annotations__", {}).get("return") is not None
        and not re.search("Returns:|:meta private:", inspect.getdoc(f))
    ]
    assert not silent


def test_imports_point_one_way():
    for path in (ROOT / "ntkspec").rglob("*.py"):
        own = path.relative_to(ROOT / "ntkspec").parts[0].removesuffix(".py")
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom):
                for package, layer, *_ in (
                    f"{node.module}.{a.name}".split(".") for a in node.names
                ):
                    assert package != "matplotlib" or own == "plot", path
                    assert package != "ntkspec" or LAYERS.index(layer) <= LAYERS.index(own), path


MODULES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in (ROOT / "ntkspec").rglob("*.py")
}


def imports_of(path):
    """All that a file imports, within functions and under TYPE_CHECKING too."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, path
            for name in (f"{node.module}.{alias.name}" for alias in node.names):
                yield name if name in MODULES else node.module


def test_no_two_modules_import_each_other():
    graph = {name: set(imports_of(path)) & MODULES.keys() for name, path in MODULES.items()}
    loaded_by_name = {
        "ntkspec.models.libraries": "|".join(libraries.MODULES.values()),
        "ntkspec.tangents.building": r"ntkspec\.tangents\.\w+\.building",
        "ntkspec.training.engines": r"ntkspec\.training\.engines\.\w+",
        "ntkspec.paper.runner": r"ntkspec\.paper\.experiments\.\w+",
    }
    for name, pattern in loaded_by_name.items():
        loaded = {other for other in MODULES if re.fullmatch(pattern, other)}
        assert loaded
        graph[name] |= loaded
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(MODULES)


def test_only_a_librarys_own_files_ask_for_it():
    own_files = r"ntkspec\.(models\.(equinox|linen|nnx)|.*\.pytorch\b.*)"
    for name, path in MODULES.items():
        if re.fullmatch(own_files, name):
            continue
        packages = {each.split(".")[0] for each in imports_of(path)}
        assert packages.isdisjoint({"equinox", "flax", "torch"}), name
        asks = re.findall(r"\.framework\b|is_torch|isinstance\(\w+, JaxNetwork", path.read_text())
        assert not asks or re.fullmatch(r"ntkspec\.tangents\.(building|jax\..*)", name), name


def test_no_class_name_means_two_things():
    names = [
        name
        for path in MODULES.values()
        for name in re.findall(r"^class ([A-Z]\w*)", path.read_text(), re.M)
    ]
    assert {name for name in names if names.count(name) > 1} == set()


def test_no_module_reaches_into_anothers_underscore_members():
    named_tuples = {"_replace", "_asdict", "_fields", "_make"}
    # PyTorch's `Node` declares it, and has no other way to tell the shapes of a node's results.
    of_pytorch = {"_input_metadata"}
    for path in (ROOT / "ntkspec").rglob("*.py"):
        nodes = list(ast.walk(ast.parse(path.read_text())))
        reached = {
            node.attr
            for node in nodes
            if isinstance(node, ast.Attribute) and ast.unparse(node.value) not in ("self", "cls")
        }
        reached |= {
            a.name for node in nodes if isinstance(node, ast.ImportFrom) for a in node.names
        }
        private = {name for name in reached if re.match("_[^_]", name)}
        assert not private - named_tuples - of_pytorch, path


EXAMPLES = re.findall(
    r"```python\n(.*?)```\s*(?:```text\n(.*?)```)?", (ROOT / "README.md").read_text(), re.S
)


@pytest.mark.long
@pytest.mark.parametrize("number", [0, 1], ids=["the law", "diagnose"])
def test_readme_example_prints_what_it_shows(number):
    code, shown = EXAMPLES[number]
    assert python(code) == shown


@pytest.mark.long
def test_readme_gauss_newton_is_about_as_accurate_as_it_shows():
    """The error's first digit depends on the machine's rounding."""
    *_, (code, shown) = EXAMPLES
    (words, error), (shown_words, shown_error) = (t.rsplit(" ", 1) for t in (python(code), shown))
    assert words == shown_words and float(error) < 10 * float(shown_error)
