"""What runs in place of a module trains as the module does, as real SGD steps show."""

import copy
import pickle

import numpy as np
import pytest
import torch
from reference import assert_close, drift
from torch import nn
from torch_models import Lambda, derivative, kernel, mlp, points

import ntkspec as ns
from ntkspec.linalg import factorising
from ntkspec.tangents.pytorch.jacobian import TorchJacobian


def kernel_by_sgd(module, x, rate=1e-6):
    """How each output moves when SGD pulls on one, by central differences."""
    optimizer, columns = torch.optim.SGD(module.parameters(), rate), []
    for row in range(module(x).numel()):
        optimizer.zero_grad()
        (-module(x).ravel()[row]).backward()
        ends = []
        for step in (rate, -2 * rate, rate):
            optimizer.param_groups[0]["lr"] = step
            optimizer.step()
            ends.append(module(x).detach().ravel())
        columns.append((ends[0] - ends[1]) / (2 * rate))
    return torch.stack(columns).numpy()


def with_a_view():
    module = Lambda(lambda m, x: m.encoder(x).tanh() @ m.back.t(), encoder=nn.Linear(3, 6)).double()
    module.back = module.encoder.weight.t()
    return module


def with_shared_memory():
    module = mlp(3, 6, 3)
    module[2].weight = nn.Parameter(module[0].weight.t())
    return module


def with_a_shared_slice():
    module = mlp(3, 6, 3, 3)
    module[4].weight = nn.Parameter(module[0].weight[2:5])
    return module


def in_one_flat_vector():
    module = mlp(3, 6, 3)
    nn.utils.vector_to_parameters(points(45), module.parameters())
    return module


def with_a_mask():
    module, mask = mlp(3, 6, 3), points(6, 3) > 0
    module[0].weight.register_hook(lambda gradient: gradient * mask)
    module[2].weight.register_hook(lambda gradient: gradient.clamp(-100, 100))
    return module


TIED = [with_a_view, with_shared_memory, with_a_shared_slice, in_one_flat_vector, with_a_mask]


@pytest.mark.parametrize("make", TIED)
def test_the_kernel_is_that_of_real_steps(make):
    module, x, y = make(), points(9, 3), points(9, 3)
    exact, found = kernel_by_sgd(module, x), ns.curvature(module, x, y)
    assert_close(ns.empirical_kernel(module, x), exact, 1e-7)
    assert found.trace == pytest.approx(np.trace(exact) / 9, rel=1e-7)
    assert abs(found.top - np.linalg.eigvalsh(exact)[-1] / 9) <= found.top_error + 1e-7


@pytest.mark.parametrize("make", [lambda: mlp(3, 6, 3), *TIED])
def test_a_trained_copy_has_the_reported_loss_and_trains_on_as_the_module_would(make, tmp_path):
    module, x, y = make(), points(9, 3), points(9, 3)
    before = module(x).detach()
    run = ns.gauss_newton(module, x, y, steps=3)
    trained = run.params
    loss = (trained(x) - y).square().sum(1).mean().item() / 2
    assert run.losses[-1] == pytest.approx(loss, rel=1e-10) and loss < run.losses[0]
    assert ns.gauss_newton(trained, x, y, steps=1).losses[0] == pytest.approx(loss, rel=1e-10)
    assert torch.equal(module(x), before)
    assert list(trained.state_dict()) == list(module.state_dict())
    module.load_state_dict(trained.state_dict())
    assert_close(kernel_by_sgd(trained, x), kernel_by_sgd(module, x), 1e-7)
    ns.save(run, tmp_path / "run.npz")
    assert_close(ns.load(tmp_path / "run.npz", network=make()).predict(x), run.predict(x))


def test_a_pickled_run_keeps_its_ties():
    x, y = points(9, 3), points(9, 3)
    run = ns.gauss_newton(with_shared_memory(), x, y, steps=2)
    assert_close(pickle.loads(pickle.dumps(run)).predict(x), run.predict(x))


def test_a_run_does_not_follow_the_module_that_it_started_from():
    module, x = mlp(3, 6, 1), points(9, 3)
    run = ns.gauss_newton(module, x, points(9), steps=0)
    before = run.predict(x)
    nn.init.zeros_(module[2].weight)
    nn.init.zeros_(run.params[2].weight)
    assert_close(run.predict(x), before)


def test_a_hook_that_scales_a_gradient_is_refused():
    module = mlp(3, 6, 1)
    module[0].weight.register_hook(lambda gradient: gradient / 10)
    with pytest.raises(ValueError, match="a hook on 0.weight changes its gradient"):
        ns.empirical_kernel(module, points(9, 3))


def test_a_record_sees_the_module_as_it_is_then():
    module = Lambda(lambda m, x: m.net(torch.sin(m.frequency * x)), net=mlp(3, 6, 1), frequency=1.0)
    module.net[0].requires_grad_(False)
    x, exact = points(9, 3), []
    watch = ns.KernelMonitor(module, x, points(9))
    changes = (lambda: None), module.requires_grad_, (lambda: setattr(module, "frequency", 3.0))
    for step, change in enumerate(changes):
        change()
        watch.record(step, module)
        exact.append(kernel(module, x))
    assert_close(watch.trace, [np.trace(matrix) / 9 for matrix in exact])
    assert_close(watch.drift, [drift(matrix, exact[0]) for matrix in exact])


def test_autocast_within_the_module_and_around_the_call():
    def forward(module, x):
        with torch.autocast("cpu", torch.bfloat16):
            return module.net(x).float()

    module, x = Lambda(forward, net=mlp(3, 6, 1).float()), points(9, 3).float()
    alone = ns.gauss_newton(module, x, x[:, 0], steps=5).losses
    with torch.autocast("cpu", torch.bfloat16):
        within = ns.gauss_newton(module, x, x[:, 0], steps=5).losses
    assert within.tolist() == alone.tolist() and alone[-1] < alone[0] / 2


def test_data_parallel_around_a_module_of_one_dict():
    class OfADict(nn.Sequential):
        def forward(self, batch):
            return super().forward(batch["x"] * batch["scale"])

    module, batch = OfADict(*mlp(3, 6, 1)), {"x": points(9, 3), "scale": points(9, 1)}
    assert_close(ns.empirical_kernel(nn.DataParallel(module), batch), kernel(module, batch))


def test_half_precision_with_a_plain_tensor():
    module = Lambda(lambda m, x: m.net((x @ m.waves).sin()), net=mlp(4, 6, 1).bfloat16())
    module.waves, x = points(3, 4).bfloat16(), points(9, 3).bfloat16()
    wide = copy.deepcopy(module).double()
    wide.waves = wide.waves.double()
    assert_close(ns.empirical_kernel(module, x), kernel(wide, x.double()), 1e-5)


@pytest.mark.parametrize("count", [5, 12])
def test_two_inputs_of_one_length_that_are_the_sides_of_a_grid(count):
    parts = {"branch": mlp(2, 4), "trunk": mlp(1, 4)}
    module = Lambda(lambda m, u, t: m.branch(u) @ m.trunk(t).tanh().T, **parts)
    x = points(count, 2), points(count, 1)
    exact = kernel(module, x)
    assert_close(ns.empirical_kernel(module, x), exact)
    assert ns.gauss_newton(module, x, points(count, count), steps=2).steps == 2


def test_a_parameter_as_a_terms_data_is_refused():
    module = Lambda(lambda m, x: m.net(x), net=mlp(1, 6, 1), q=nn.Parameter(points(())))
    x = points(9, 1)

    def flux(module, x):
        return derivative(module(x), x)

    for name, term in {
        "y": ns.Term(flux, x, module.q),
        "x": ns.Term(flux, x * module.q),
        "weight": ns.Term(flux, x, weight=module.q**2),
    }.items():
        with pytest.raises(ValueError, match=f"'flux': {name} comes from a parameter.*function"):
            ns.gauss_newton(module, {"flux": term})
    terms = {
        "flux": ns.Term(lambda m, x: flux(m, x) - m.q, x),
        "data": ns.Term(lambda m, x: m(x), x, -x),
    }
    assert ns.gauss_newton(module, terms, steps=60).params.q.item() == pytest.approx(-1, abs=1e-3)


@pytest.mark.parametrize("count", [9, 60], ids=["kernel", "normal equations"])
def test_matrices_stay_on_a_device_that_holds_them(count, monkeypatch):
    """The CPU stands in. No array with two long axes may become NumPy's."""
    module, x, y = mlp(3, 8, 1), points(count, 3), points(count)
    on_host, spectrum = ns.gauss_newton(module, x, y, steps=3), ns.sample_spectrum(module, x, top=3)
    monkeypatch.setattr(TorchJacobian, "room_for_matrices", lambda _: 1e9)
    monkeypatch.delattr(factorising, "linalg")
    shapes, numpy = [], torch.Tensor.numpy
    monkeypatch.setattr(
        torch.Tensor, "numpy", lambda a, **how: shapes.append(a.shape) or numpy(a, **how)
    )
    assert_close(ns.gauss_newton(module, x, y, steps=3).losses, on_host.losses, 1e-9)
    assert_close(ns.sample_spectrum(module, x, top=3).eigenvalues, spectrum.eigenvalues)
    assert shapes and not [shape for shape in shapes if len(shape) > 1 and min(shape) > 8]
