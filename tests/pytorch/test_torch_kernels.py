"""A module's kernel, by its rows and by products, beside explicit Jacobians."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from reference import assert_close, drift
from torch import nn
from torch_models import (
    CASES,
    Lambda,
    around,
    by_products,
    jacobian,
    kernel,
    laplacian,
    mlp,
    points,
    poisson,
)

import ntkspec as ns
from ntkspec.tangents import gram as tangent_gram
from ntkspec.tangents import network
from ntkspec.tangents.pytorch import jacobian as torch_jacobian


@pytest.mark.parametrize("case", CASES)
def test_kernel_equals_explicit_jacobians(case):
    module, x = CASES[case]()
    wanted = kernel(module, x)
    assert_close(ns.empirical_kernel(module, x), wanted)
    assert_close(by_products(module, x, len(wanted)), wanted)


@pytest.mark.parametrize("case", CASES)
def test_trace_and_top_equal_explicit_jacobians(case):
    module, x = CASES[case]()
    wanted = kernel(module, x) / 9
    y = (module(*x) if isinstance(x, tuple) else module(x)) + 1
    found = ns.curvature(module, x, y)
    assert found.trace == pytest.approx(np.trace(wanted), rel=1e-10)
    top = np.linalg.eigvalsh(wanted)[-1]
    assert abs(found.top - top) <= found.top_error + 1e-12 <= 0.02 * top


@pytest.mark.parametrize("case", ["mlp", "cnn with batch norm", "transformer", "lstm"])
def test_in_float32(case):
    module, x = CASES[case]()
    wanted = kernel(module, x)
    assert_close(ns.empirical_kernel(module.float(), x), wanted, 1e-5)
    assert_close(by_products(module, x, len(wanted)), wanted, 1e-5)


@pytest.mark.parametrize("others", [1, 4])
@pytest.mark.parametrize("case", ["mlp", "cnn with batch norm", "inner derivatives"])
def test_between_two_sets_of_points(case, others):
    module, x = CASES[case]()
    x2 = points(others, *x.shape[1:])
    first, second = (jacobian(module(own), module) for own in (x, x2))
    assert_close(ns.empirical_kernel(module, x, x2), first @ second.T)
    assert_close(ns.empirical_kernel(module, x2, x), second @ first.T)


@pytest.mark.parametrize(
    "case",
    ["mlp", "tied", "frozen", "reused", "tied to a transpose", "many positions", "unused layer"],
)
def test_dense_layers_take_no_pass_for_each_row(case, monkeypatch):
    monkeypatch.delattr(torch_jacobian.TorchJacobian, "_by_passes")
    module, x = CASES[case]()
    assert_close(ns.empirical_kernel(module, x), kernel(module, x))


def test_dense_layers_within_inner_derivatives_take_no_pass_for_each_row(monkeypatch):
    monkeypatch.delattr(torch_jacobian.TorchJacobian, "_by_passes")
    module, x = mlp(2, 80, 80, 1), points(9, 2).requires_grad_()
    own = jacobian(laplacian(module, x), module)
    found = ns.sample_spectrum(module, {"inside": ns.Term(laplacian, x)})
    assert_close(found.eigenvalues, np.linalg.eigvalsh(own @ own.T / 9)[::-1])


@pytest.mark.parametrize(
    "function",
    [
        lambda m, h: h.tanh() + h.new_ones(len(h), len(h)) @ h,
        lambda m, h: h @ (h.t() @ h),
        lambda m, h: torch.addmm(m.inner.bias, h, m.inner.weight, alpha=3).tanh(),
    ],
)
def test_factors_that_pass_the_trial_by_a_zero_are_checked_again(function):
    module, x = around(function, inner=nn.Linear(8, 8))
    nn.init.zeros_(module.last.weight)
    watch, before = ns.KernelMonitor(module, x, points(9, 2)), kernel(module, x)
    watch.record(0, module)
    nn.init.normal_(module.last.weight)
    watch.record(1, module)
    assert_close(watch.drift[1], drift(kernel(module, x), before))


def test_more_rows_than_one_strip():
    module, x = CASES["cnn with batch norm"]()
    x = points(50, *x.shape[1:])
    assert_close(ns.empirical_kernel(module, x), kernel(module, x))


def test_terms_of_different_sizes():
    module, terms = mlp(1, 12, 12, 1), poisson()
    inside, edge = (
        jacobian(term.function(module, term.x.double().requires_grad_()), module)
        for term in terms.values()
    )
    weighted = np.vstack([inside / np.sqrt(24), edge * np.sqrt(3 / 6)])
    wanted = np.linalg.eigvalsh(weighted @ weighted.T)[::-1]
    assert_close(ns.sample_spectrum(module, terms).eigenvalues[:5], wanted[:5])
    means = np.array([(own**2).sum(1).mean() for own in (inside, edge)])
    assert_close(list(ns.balance(module, terms).values()), means.sum() / means)


@pytest.mark.parametrize("share_kept", [0, 0.25])
@pytest.mark.parametrize("case", ["mlp", "cnn with batch norm", "statistics of the batch"])
def test_in_blocks_where_memory_needs_them(case, share_kept, monkeypatch):
    monkeypatch.setattr(torch_jacobian, "SHARE_KEPT", share_kept)
    module, x = CASES[case]()
    x, sizes = points(40, *x.shape[1:]), []
    wanted = kernel(module, x)
    monkeypatch.setattr(network, "ACTIVATIONS_AT_ONCE", 700 if case == "mlp" else 4000)
    monkeypatch.setattr(tangent_gram, "FEWEST_ROWS", 4)
    module.register_forward_pre_hook(lambda _, args: sizes.append(len(args[0])))
    assert_close(ns.empirical_kernel(module, x), wanted)
    assert_close(by_products(module, x, len(wanted)), wanted)
    assert (max(sizes) == 40) == (case == "statistics of the batch")


COUPLINGS = {
    "none": lambda h, x: h,
    "mean": lambda h, x: h - h.mean(0),
    "neighbour": lambda h, x: h + h.roll(1, 0),
    "position": lambda h, x: h * torch.arange(1, len(h) + 1)[:, None],
    "groups": lambda h, x: h + (x[:, :1].round() == x[:, 0].round()).to(h) @ h,
    "stopped": lambda h, x: h - h.mean(0).detach(),
    "only back": lambda h, x: h + h.sum(0) - h.sum(0).detach(),
}


@settings(max_examples=30)
@given(st.sampled_from(sorted(COUPLINGS)), st.booleans(), st.booleans(), st.integers(1, 2))
def test_rows_that_are_coupled_in_random_ways(coupling, starts_at_zero, has_norm, outputs):
    """The monitor is built where a zero hides the coupling, and records where it does not."""
    torch.manual_seed(0)
    module = Lambda(
        lambda m, x: m.last(COUPLINGS[coupling](m.norm(m.first(x)), x).tanh()),
        first=nn.Linear(2, 5),
        norm=nn.LayerNorm(5) if has_norm else nn.Identity(),
        last=nn.Linear(5, outputs),
    ).double()
    x, y = points(10, 2), points(10, outputs)
    if starts_at_zero:
        nn.init.zeros_(module.last.weight)
    watch, before = ns.KernelMonitor(module, x, y), kernel(module, x)
    watch.record(0, module)
    nn.init.normal_(module.last.weight)
    watch.record(1, module)
    after = kernel(module, x)
    assert_close(watch.trace, [np.trace(before) / 10, np.trace(after) / 10])
    assert_close(watch.drift[1], drift(after, before))
