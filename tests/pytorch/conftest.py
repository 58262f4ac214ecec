import pytest
import torch

# Two threads on busy cores make a product tens of times slower.
torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """None of these may be skipped, or a run could pass that has tested nothing."""
    report = yield
    if report.skipped:
        report.outcome = "failed"
    return report
