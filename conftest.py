"""Settings for the tests and the doctests."""

import jax
import pytest
from hypothesis import settings

import ntkspec

jax.config.update("jax_numpy_rank_promotion", "raise")
jax.config.update("jax_num_cpu_devices", 4)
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
