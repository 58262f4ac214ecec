"""Settings for the tests and the doctests."""

import gc
import importlib.util
import os

import jax
import pytest
from hypothesis import settings

import ntkspec
from ntkspec.backend import hardware

# The first worker would otherwise take three quarters of a GPU's memory.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
jax.config.update("jax_numpy_rank_promotion", "raise")
jax.config.update("jax_num_cpu_devices", int(os.environ.get("JAX_NUM_CPU_DEVICES", 4)))
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

# These import libraries that may be missing, or may not load on the newest JAX.
collect_ignore = [
    "ntkspec/models/nnx.py",
    "ntkspec/models/pytorch",
    "ntkspec/tangents/pytorch",
    "ntkspec/training/rate_finding/pytorch.py",
]
if importlib.util.find_spec("torch") is None:
    collect_ignore.append("tests/pytorch")


def pytest_addoption(parser):
    parser.addoption(
        "--as-shipped", action="store_true", help="compile as JAX does for users, which is slower"
    )


def pytest_configure(config):
    """Most tests compile for far longer than they compute, so XLA hurries and keeps its work."""
    if config.getoption("--as-shipped"):
        return
    jax.config.update("jax_traceback_in_locations_limit", 0)
    jax.config.update("jax_compilation_cache_dir", str(config.rootpath / ".jax_cache"))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    flags = ["--xla_cpu_parallel_codegen_split_count=1"]
    if jax.__version_info__ < (0, 11):  # Later versions have only the slower emitters.
        flags.append("--xla_cpu_use_fusion_emitters=false")
    os.environ["XLA_FLAGS"] = " ".join([*flags, os.environ.get("XLA_FLAGS", "")])


def pytest_collection_modifyitems(items):
    """Those that compute go first, or they would inherit the others' unoptimised code."""
    items.sort(key=lambda item: not item.get_closest_marker("optimised"))


def pytest_collection_finish():
    """Tracing makes many small objects, and each collection would go through all the modules."""
    gc.freeze()
    gc.set_threshold(100_000)


@pytest.fixture(autouse=True)
def _quick_compiling(request):
    computes = any(request.node.get_closest_marker(name) for name in ("long", "optimised"))
    is_quick = not (computes or request.config.getoption("--as-shipped"))
    jax.config.update("jax_disable_most_optimizations", is_quick)


@pytest.fixture(autouse=True)
def _same_draws_in_any_order(request):
    """A file's `RNG` is put back after each test, whose data would else depend on those before."""
    rng = getattr(getattr(request.node, "module", None), "RNG", None)
    state = rng and rng.bit_generator.state
    yield
    if rng:
        rng.bit_generator.state = state


@pytest.fixture(autouse=True)
def _doctest_names(doctest_namespace):
    doctest_namespace["ns"] = ntkspec


@pytest.fixture
def broadcasting():
    """For tests that call Flax or Equinox themselves, whose layers promote ranks."""
    with jax.numpy_rank_promotion("allow"):
        yield


@pytest.fixture
def cpus():
    """Four CPU devices."""
    if len(jax.devices("cpu")) < 4:
        pytest.skip("JAX_NUM_CPU_DEVICES leaves fewer than four devices")
    return jax.devices("cpu")[:4]


@pytest.fixture
def act_as(monkeypatch):
    """Has the default device get the choices of another kind, and that many free bytes."""

    def act(platform, free=None):
        monkeypatch.setattr(jax, "default_backend", lambda: platform)
        monkeypatch.setattr(hardware, "free_memory", lambda: free)

    return act
