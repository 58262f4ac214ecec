"""In the user's own loop, and beside PyTorch's optimisers."""

import pickle
import weakref

import numpy as np
import pytest
import torch
from reference import assert_close
from torch import nn
from torch_models import CASES, jacobian, laplacian, mlp, points, poisson

import ntkspec as ns


@pytest.mark.parametrize(
    "recipe", [{}, {"momentum": 0.8}, {"momentum": 0.8, "nesterov": True}, {"weight_decay": 0.1}]
)
@pytest.mark.parametrize(("reduction", "factor"), [("mean", 3 / 2), ("sum", 1 / (2 * 30))])
def test_forecast_matches_sgd_on_a_linear_model(recipe, reduction, factor):
    """Under MSELoss torch's rate is ours times the manual's factor, and its decay ours over it."""
    module, x, y = mlp(5, 3), points(30, 5), points(30, 3)
    test, rate, mse = (points(30, 5), points(30, 3)), 0.1, nn.MSELoss(reduction=reduction)
    found = ns.forecast(
        module, x, y, learning_rate=rate, steps=40, center=False, test=test, **recipe
    )
    own = recipe | {"weight_decay": recipe.get("weight_decay", 0) / factor}
    optimizer, losses = torch.optim.SGD(module.parameters(), rate * factor, **own), []
    for _ in range(41):
        optimizer.zero_grad()
        loss = mse(module(x), y)
        losses.append([loss.item(), mse(module(test[0]), test[1]).item()])
        loss.backward()
        optimizer.step()
    wanted = factor * np.array(losses)[found.steps]
    assert_close(np.column_stack([found.losses, found.test_losses]), wanted)


def test_curvature_is_the_hessian_of_cross_entropy_loss_on_a_linear_model():
    module, x, labels = nn.Linear(5, 3, bias=False).double(), points(30, 5), torch.arange(30) % 3
    hessian = torch.autograd.functional.hessian(
        lambda weight: nn.CrossEntropyLoss()(x @ weight.T, labels), module.weight
    ).reshape(15, 15)
    found = ns.curvature(module, x, labels, loss="cross_entropy")
    assert_close(found.trace, hessian.trace().item())
    assert abs(found.top - torch.linalg.eigvalsh(hessian)[-1]) <= found.top_error <= found.top / 100


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16, torch.complex64])
def test_equalised_loss_at_strength_0_is_the_plain_one(dtype):
    x, _ = ns.Sphere(1).grid(16)
    equalizer = ns.equalize(ns.TwoLayerReLU().ntk, ns.Sphere(1), x, strength=0)
    outputs, y = (torch.randn(16, 2, dtype=dtype, requires_grad=True) for _ in range(2))
    loss, within = equalizer.loss(outputs, y), 0.02 if dtype == torch.bfloat16 else 1e-6
    plain = (outputs - y).abs().square().sum(1).mean() / 2
    assert_close(loss.item(), plain.item(), within)
    found, wanted = (torch.autograd.grad(own, [outputs, y]) for own in (loss, plain))
    for first, second in zip(found, wanted, strict=True):
        assert first.dtype == dtype
        assert_close(first.to(torch.complex128), second.to(torch.complex128), within)


@pytest.mark.parametrize("kind", [torch.as_tensor, np.asarray])
def test_equalised_loss_ignores_missing_targets(kind):
    x, is_seen = ns.Sphere(1).grid(16)[0], np.arange(16) % 5 > 0
    equalizer = ns.equalize(ns.TwoLayerReLU().ntk, ns.Sphere(1), x, weights=is_seen)
    outputs, y = points(16).requires_grad_(), points(16).numpy()
    whole, holed = (equalizer.loss(outputs, kind(t)) for t in (y, np.where(is_seen, y, np.nan)))
    assert holed == whole
    assert torch.equal(*(torch.autograd.grad(loss, outputs)[0] for loss in (whole, holed)))


def test_equalised_loss_takes_any_targets_and_refuses_what_it_cannot_do():
    x, _ = ns.Sphere(1).grid(16)
    equalizer = ns.equalize(ns.TwoLayerReLU().ntk, ns.Sphere(1), x)
    outputs = points(16).requires_grad_()
    losses = [
        equalizer.loss(outputs, y).item() for y in (1, [1] * 16, torch.ones(16, 1, dtype=int))
    ]
    assert_close(losses, [equalizer.loss(outputs.detach().numpy(), 1)] * 3, 1e-6)
    assert equalizer.loss(outputs / 0, 0).isnan()
    with pytest.raises(ValueError, match="needs the 16 points first"):
        equalizer.loss(outputs[:8], 0)
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(equalizer.loss(outputs, 0), outputs, create_graph=True)


@pytest.mark.parametrize("amsgrad", [False, True])
@pytest.mark.parametrize(
    "case", ["mlp", "reused", "cnn with batch norm", "statistics of the batch"]
)
def test_adams_groups_give_the_matrix_that_its_step_has(case, amsgrad):
    """Without momentum a step is −rate · P · gradient, which shows P."""
    module, x = CASES[case]()
    y = points(*module(x).shape)
    (_, late, *others, last) = trained = list(module.parameters())
    groups = [{"params": [last], "lr": 1e-3}, {"params": others[::-1], "lr": 1e-2}]
    optimizer = torch.optim.Adam(groups, betas=(0.0, 0.9), amsgrad=amsgrad, eps=1e-5)
    for step in range(4):
        if step == 2:
            optimizer.add_param_group({"params": [late], "lr": 5e-3})
        module.zero_grad()
        before = nn.utils.parameters_to_vector(trained)
        ((module(x) - y).square().sum(1).mean() / 2).backward()
        optimizer.step()
    gradient = nn.utils.parameters_to_vector(leaf.grad for leaf in trained)
    moved = before - nn.utils.parameters_to_vector(trained)
    scale = (moved / (1e-2 * gradient)).nan_to_num(0).detach().numpy()
    rows = jacobian(module(x), module)
    wanted = (rows * scale) @ rows.T / len(x)
    found = ns.curvature(module, x, y, adam_state=optimizer)
    assert found.trace == pytest.approx(np.trace(wanted), rel=1e-3)
    assert found.top == pytest.approx(np.linalg.eigvalsh(wanted)[-1], rel=1e-2)


def test_other_optimisers_are_refused():
    module, x, y = mlp(3, 4, 1), points(9, 3), points(9)
    muon = torch.optim.Muon([module[0].weight])
    module(x).sum().backward()
    muon.step()
    for state, message in [
        (muon, "find_learning_rate"),
        (torch.optim.Adam(module.parameters()).state_dict(), "the optimiser is a dict"),
        (torch.optim.Adam(mlp(3, 4, 1).parameters()), "none of this module's parameters"),
        (torch.optim.AdamW(module.parameters()), "take some real steps"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            ns.curvature(module, x, y, adam_state=state)


def test_a_record_has_the_modules_mode_and_buffers_of_that_moment():
    module, x = CASES["cnn with batch norm"]()
    watch = ns.KernelMonitor(module, x, points(9, 3))
    module.train()(3 * x)
    watch.record(1, module)
    watch.record(2, module.eval())
    rows = [jacobian(module.train(mode)(x), module) for mode in (False, True)]
    assert_close(watch.trace[::-1], np.sum(np.square(rows), axis=(1, 2)) / 9)


def test_gauss_newton_gives_a_trained_copy_that_saves_and_loads(tmp_path):
    module, terms, seen = mlp(1, 16, 16, 1), poisson(), []
    run = ns.gauss_newton(
        module, terms, steps=30, progress=False, callback=lambda _, own: seen.append(own)
    )
    x = torch.linspace(-1, 1, 101).double()[:, None]
    trained = run.params
    assert type(trained) is nn.Sequential and trained is not module
    assert_close(trained(x).detach(), torch.sin(np.pi * x), 1e-5)
    assert_close(run.predict(x, "edge"), trained(x).detach())
    assert torch.equal(seen[0](x), module(x)) and torch.equal(seen[-1](x), trained(x))
    ns.save(run, tmp_path / "run.npz")
    loaded = ns.load(tmp_path / "run.npz", network=(mlp(1, 16, 16, 1), terms))
    assert torch.equal(loaded.params(x), trained(x))
    with pytest.raises(ValueError, match="other outputs"):
        ns.load(tmp_path / "run.npz", network=(mlp(1, 16, 16, 1, activation=nn.SiLU), terms))


def test_results_hold_no_graph_of_all_the_points():
    module, x, y, made = mlp(3, 4, 1), points(40, 3), points(40), []
    module.register_forward_hook(lambda *given: made.append(weakref.ref(given[-1])))
    forecast = ns.forecast(module, x, y, steps=2, learning_rate=1e-3, test=(x[:20], y[:20]))
    watch = ns.KernelMonitor(module, x, y)
    watch.record(0, module)
    assert np.isfinite(forecast.nonlinearity).all()
    assert {len(own()) for own in made if own() is not None} == {2, 7}


def test_results_can_be_pickled():
    module, x, y = mlp(3, 2), points(9, 3), points(9, 2)
    run = ns.gauss_newton(module, x, y, steps=2, progress=False)
    assert torch.equal(pickle.loads(pickle.dumps(run)).params(x), run.params(x))
    forecast = ns.forecast(module, x, y, steps=5)
    assert_close(pickle.loads(pickle.dumps(forecast)).losses, forecast.losses)


def test_gauss_newton_steps_update_the_module_and_go_on_from_torch_save(tmp_path):
    def draw(rng, n):
        return rng.uniform(-1, 1, (n, 1))

    module, terms, solver = mlp(1, 12, 12, 1).float(), poisson(), ns.GaussNewton()
    terms["inside"] = ns.Term(laplacian, draw, lambda x: -(np.pi**2) * np.sin(np.pi * x))
    run, weight = ns.gauss_newton(module, terms, steps=24), module[0].weight
    state = solver.init(module, terms)
    for step in range(24):
        if step == 12:
            torch.save({"module": module.state_dict(), "state": state}, tmp_path / "both.pt")
            state = torch.load(tmp_path / "both.pt")["state"]
        same, state = solver.step(module, state, terms)
    assert same is module and module[0].weight is weight and weight.grad is None
    x = torch.linspace(-1, 1, 101)[:, None]
    assert torch.equal(module(x), run.params(x)) and state.loss.item() == run.losses[-1]
    assert_close(module(x).detach(), torch.sin(np.pi * x), 1e-4)
