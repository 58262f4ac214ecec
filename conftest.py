"""Settings for the tests and the doctests."""

import os

import jax
import pytest
from hypothesis import settings

import ntkspec
from ntkspec import hardware

jax.config.update("jax_numpy_rank_promotion", "raise")
jax.config.update("jax_num_cpu_devices", int(os.environ.get("JAX_NUM_CPU_DEVICES", 4)))
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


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
