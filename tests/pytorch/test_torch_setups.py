"""PyTorch's training mode, losses, loaders and optimisers, against Gauss–Newton matrices."""

import copy
import random

import numpy as np
import optax
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from torch_models import around, jacobian, mlp, points

import ntkspec as ns

CROSS_ENTROPY = nn.CrossEntropyLoss()


def matrix(module, x, y, loss):
    module = copy.deepcopy(module)
    outputs = module(x)
    rows = torch.as_tensor(jacobian(outputs, module))
    hessian = torch.autograd.functional.hessian(lambda f: loss(f, y).mean(), outputs.detach())
    return rows.T @ hessian.reshape(len(rows), -1) @ rows


def assert_measures(found, wanted):
    assert found.trace == pytest.approx(wanted.trace().item(), rel=1e-8)
    assert found.top == pytest.approx(torch.linalg.eigvalsh(wanted)[-1].item(), rel=1e-4)


def padded(*shape):
    return torch.randint(4, shape).masked_fill(torch.rand(shape) < 0.3, -100)


def class_weights():
    return torch.tensor([0.2, 1, 3, 1]).double()


LOSSES = {
    "classes on axis 1": lambda: (CROSS_ENTROPY, torch.randint(4, (6, 2, 4))),
    "padding": lambda: (CROSS_ENTROPY, padded(6, 2, 4)),
    "smoothing": lambda: (nn.CrossEntropyLoss(label_smoothing=0.2), padded(6, 2, 4)),
    "class weights": lambda: (nn.CrossEntropyLoss(class_weights()), padded(6, 2, 4)),
    "summed": lambda: (nn.CrossEntropyLoss(reduction="sum"), padded(6, 2, 4)),
    "unreduced": lambda: (nn.CrossEntropyLoss(reduction="none"), padded(6, 2, 4)),
    "logistic": lambda: (
        nn.BCEWithLogitsLoss(pos_weight=class_weights()),
        points(6, 4, 2, 4).sigmoid(),
    ),
    "squared": lambda: (nn.MSELoss(), points(6, 4, 2, 4)),
    "Huber": lambda: (nn.HuberLoss(delta=0.7), points(6, 4, 2, 4)),
    "written by hand": lambda: (
        lambda f, y: (f.exp() - y * f).sum(1).mean(),
        points(6, 4, 2, 4).abs(),
    ),
}


@pytest.mark.parametrize("name", LOSSES)
def test_any_loss_is_measured_in_its_own_units(name):
    module = nn.Sequential(nn.Conv2d(2, 3, 1), nn.Tanh(), nn.Conv2d(3, 4, 3, padding=1)).double()
    x, (loss, y) = points(6, 2, 2, 4), LOSSES[name]()
    assert_measures(ns.curvature(module, x, y, loss=loss), matrix(module, x, y, loss))


def test_targets_and_weights_may_have_other_dtypes():
    module, x, labels = mlp(3, 5, 4).float(), points(9, 3).float(), torch.randint(4, (9,))
    weights = class_weights().float()
    wanted = ns.curvature(module, x, labels, loss=nn.CrossEntropyLoss(weights)).top
    for y in (labels.int(), labels.float(), labels.tolist()):
        found = ns.curvature(
            module, x, y, loss=lambda f, y: nn.functional.cross_entropy(f, y, weights)
        )
        assert found.top == pytest.approx(wanted, rel=1e-5)
    flags, logistic = torch.rand(9, 4) < 0.5, nn.BCEWithLogitsLoss()
    first, second = (ns.curvature(module, x, y, loss=logistic).top for y in (flags, flags.float()))
    assert first == second
    with pytest.raises(ValueError, match="no curvature"):
        ns.curvature(module, x, flags.float(), loss=nn.L1Loss())
    with pytest.raises(TypeError, match=r"pass MSELoss\(\)"):
        ns.curvature(module, x, flags, loss=nn.MSELoss)


def cnn():
    layers = nn.Conv2d(1, 3, 3), nn.BatchNorm2d(3), nn.Tanh(), nn.Flatten(), nn.Linear(12, 3)
    return nn.Sequential(*layers).double(), 0.1 * points(20, 1, 4, 4), torch.randint(3, (20,))


def everything(module, *generators):
    states = [each.get_state() for each in (torch.default_generator, *generators)]
    tensors = [*module.state_dict().values(), *states]
    modes = [layer.training for layer in module.modules()]
    return [a.tolist() for a in tensors], modes, random.getstate(), str(np.random.get_state())  # noqa: NPY002


def test_a_loaders_batches_have_their_own_statistics():
    module, x, y = cnn()
    wanted = sum(matrix(module, x[i : i + 8], y[i : i + 8], CROSS_ENTROPY) for i in (0, 8)) / 2
    loader = DataLoader(TensorDataset(x, y), batch_size=8)
    assert_measures(ns.curvature(module, loader, loss=CROSS_ENTROPY), wanted)
    watch = ns.KernelMonitor(module, loader, loss=CROSS_ENTROPY)
    watch.record(0, module)
    assert watch.trace[0] == pytest.approx(wanted.trace().item())


def test_eval_is_believed_once_the_statistics_have_moved():
    module, x, y = cnn()
    in_training = matrix(module, x, y, CROSS_ENTROPY)
    assert_measures(ns.curvature(module.eval(), x, y, loss=CROSS_ENTROPY), in_training)
    module.train()(x)
    in_inference = matrix(module.eval(), x, y, CROSS_ENTROPY)
    assert_measures(ns.curvature(module, x, y, loss=CROSS_ENTROPY), in_inference)
    assert in_training.trace() > 3 * in_inference.trace()


MASKS = []


def noted_dropout(module, h):
    MASKS.append(nn.functional.dropout(torch.ones_like(h), 0.5))
    return h.tanh() * MASKS[-1]


def test_dropouts_mask_is_held_fixed():
    (module, x), y = around(noted_dropout), points(9, 2)
    MASKS.clear()
    found = ns.curvature(module, x, y, loss=nn.MSELoss())
    mask, *others = (each for each in MASKS if len(each) == len(x))
    assert others and all(map(mask.equal, others)) and 0 < mask.count_nonzero() < mask.numel()
    fixed, _ = around(lambda _, h: h.tanh() * mask)
    fixed.load_state_dict(module.state_dict())
    assert_measures(found, matrix(fixed, x, y, nn.MSELoss()))


def test_each_batch_has_its_own_mask():
    module = nn.Sequential(nn.Dropout(0.5), nn.Linear(400, 1))
    found = ns.curvature(module, 1 + torch.randn(64, 400) / 1e3, torch.zeros(64), batch_size=1)
    assert (found.top, found.trace) == pytest.approx((400, 800), rel=0.06)


class Counting(nn.Module):
    """It puts a new tensor in its buffer's place, and its outputs depend on that."""

    def __init__(self):
        super().__init__()
        self.register_buffer("scale", torch.ones(()))

    def forward(self, x):
        self.scale = self.scale + 1
        return self.scale * x


@pytest.mark.parametrize(
    "make", [Counting, lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(8, 8))]
)
def test_each_pass_starts_from_the_users_buffers(make):
    (module, x), y = around(lambda m, h: m.inner(h).tanh(), inner=make()), points(9, 2)
    assert_measures(
        ns.curvature(module, x, y, loss=nn.MSELoss()), matrix(module, x, y, nn.MSELoss())
    )


def test_nothing_of_the_users_changes():
    def noisy(module, h):
        noise = torch.randn(h.shape, generator=module.own, dtype=h.dtype)
        return module.inner(h + noise * random.random() * np.random.rand())  # noqa: NPY002

    module, x = around(noisy, inner=nn.Sequential(nn.BatchNorm1d(8), nn.Dropout()))
    module.own, shuffling = torch.Generator(), torch.Generator()
    loader = DataLoader(TensorDataset(x, points(9, 2)), 4, shuffle=True, generator=shuffling)
    before = everything(module, module.own, shuffling)
    first, second = (ns.curvature(module, loader, loss=nn.MSELoss()) for _ in range(2))
    ns.KernelMonitor(module, loader, loss=nn.MSELoss()).record(0, module)
    ns.find_learning_rate(module, loader, loss=nn.MSELoss(), optimizer=torch.optim.AdamW)
    assert everything(module, module.own, shuffling) == before and first.top == second.top


def test_random_numbers_are_held_fixed_or_named():
    module, x, outside = mlp(3, 4, 1), points(9, 3), torch.Generator()
    jittered = ns.Term(lambda m, x: m(x + torch.rand_like(x)), x)
    assert ns.curvature(module, jittered).top == ns.curvature(module, jittered).top
    with pytest.raises(ValueError, match="draws random numbers"):
        ns.gauss_newton(module, jittered, steps=1)
    with pytest.raises(ValueError, match="random numbers .* generator outside"):
        ns.curvature(module, ns.Term(lambda m, x: m(x) * torch.rand(1, generator=outside), x))


@pytest.mark.parametrize("kind", [torch.optim.AdamW, torch.optim.Adam])
def test_a_bias_before_batch_norm_does_not_spoil_adams_limit(kind):
    module, x, y = cnn()
    module, x = module.float(), x.float()
    optimizer = kind(module.parameters(), 3e-3, weight_decay=0.01)
    for _ in range(50):
        optimizer.zero_grad()
        CROSS_ENTROPY(module(x), y).backward()
        optimizer.step()
    before = copy.deepcopy(optimizer.state_dict())
    watch = ns.KernelMonitor(module, x, y, loss=CROSS_ENTROPY, optimizer=optimizer)
    watch.record(50, module)
    squares = torch.cat([optimizer.state[p]["exp_avg_sq"].ravel() for p in module.parameters()])
    root = ((squares.double() / (1 - 0.999**50)).sqrt() + 1e-8) ** -0.5
    exact = root * matrix(module.double(), x.double(), y, CROSS_ENTROPY) * root[:, None]
    assert watch.rate_over_limit[0] == pytest.approx(
        3e-3 * torch.linalg.eigvalsh(exact)[-1].item() / 38, rel=3e-3
    )
    torch.testing.assert_close(optimizer.state_dict()["state"], before["state"], rtol=0, atol=0)


def test_sgds_groups_and_momentum_are_found():
    module, x, y = mlp(3, 4, 1), points(9, 3), points(9, 1)
    groups = [{"params": [module[0].weight], "lr": 0.01}, {"params": [module[-1].weight]}]
    found = ns.curvature(
        module, x, y, loss=nn.MSELoss(), optimizer=torch.optim.SGD(groups, 0.04, 0.9)
    )
    shares = [
        0.25 * (p is module[0].weight) + (p is module[-1].weight) for p in module.parameters()
    ]
    root = torch.cat(
        [torch.full((p.numel(),), s**0.5) for p, s in zip(module.parameters(), shares, strict=True)]
    )
    assert_measures(found, root * matrix(module, x, y, nn.MSELoss()) * root[:, None])
    assert found.max_learning_rate() == pytest.approx(3.8 / found.top)


def test_the_rate_of_a_twin_in_jax_is_found():
    module, x = nn.Linear(3, 1, bias=False).double(), points(40, 3)
    y, twin = x.sum(1, keepdim=True), (module.weight.detach().numpy(), lambda w, x: x @ w.T)
    for own, other in ((torch.optim.SGD, optax.sgd), (torch.optim.Adam, optax.adam)):
        found = ns.find_learning_rate(module, x, y, batch_size=8, optimizer=own, loss=nn.MSELoss())
        wanted = ns.find_learning_rate(
            twin, x, y, batch_size=8, optimizer=other, loss=optax.squared_error
        )
        assert found.probed_rate == pytest.approx(wanted.probed_rate, rel=1e-5)
        assert found.halfway_losses[0] == pytest.approx(wanted.halfway_losses[0], rel=1e-2)


def test_muon_beside_adamw_gets_a_rate_that_trains():
    def both(parameters, rate):
        matrices = [each for each in parameters if each.ndim == 2]
        others = [each for each in parameters if each.ndim != 2]
        return torch.optim.Muon(matrices, rate), torch.optim.AdamW(others, rate)

    module, x = mlp(2, 16, 2).float(), torch.randn(64, 2)
    y = (x.prod(dim=1) > 0).long()
    with torch.no_grad():
        found = ns.find_learning_rate(module, x, y, loss="cross_entropy", optimizer=both)
    optimizers = both(list(module.parameters()), found.learning_rate)
    for _ in range(100):
        module.zero_grad()
        CROSS_ENTROPY(module(x), y).backward()
        for optimizer in optimizers:
            optimizer.step()
    assert (module(x).argmax(dim=1) == y).float().mean() > 0.95
