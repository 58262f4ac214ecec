"""`diagnose` on PyTorch's own layers, losses and loaders."""

import copy

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import ntkspec as ns

RNG = np.random.default_rng(0)
IMAGES = torch.tensor(RNG.normal(size=(96, 1, 6, 6)), dtype=torch.float32)
LABELS = torch.arange(96) % 3
LOSS = nn.CrossEntropyLoss(label_smoothing=0.1)


def cnn():
    torch.manual_seed(0)
    body = nn.Conv2d(1, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Dropout(0.1), nn.Flatten()
    return nn.Sequential(*body, nn.Linear(128, 16), nn.ReLU(), nn.Linear(16, 3))


def found(model, x=IMAGES, y=LABELS, loss=LOSS):
    return [(f.kind, f.where) for f in ns.diagnose(model, x, y, loss=loss).findings]


@pytest.mark.parametrize(
    ("name", "change", "kind"),
    [
        ("0.weight", lambda w: 300 * w, "layer_scale"),
        ("5.weight", lambda w: 300 * w, "layer_scale"),
        ("1.bias", lambda b: b - 20, "dead_units"),
        ("5.bias", lambda b: b - 20, "dead_units"),
        ("7.weight", lambda w: w * np.nan, "not_finite"),
    ],
)
def test_a_fault_is_named_through_a_loader_and_nothing_changes(name, change, kind):
    model = cnn()
    model.get_parameter(name).data = change(model.get_parameter(name).data)
    before, random_state = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    loader = DataLoader(TensorDataset(IMAGES, LABELS), batch_size=32, shuffle=True)
    assert found(model, loader, None) == [(kind, name)]
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0, equal_nan=True)
    assert torch.equal(torch.get_rng_state(), random_state) and model.training
    assert all(leaf.grad is None for leaf in model.parameters())


class Wrapped(nn.Module):
    def __init__(self, function, **parts):
        super().__init__()
        self.function, self.parts = function, nn.ModuleDict(parts)

    def forward(self, x):
        return self.function(x, **self.parts)


def test_detach_is_found_in_the_middle_and_at_the_end():
    middle = Wrapped(lambda x, net: net[5:](net[:5](x).detach()), net=cnn())
    ((kind, where),) = found(middle)
    assert kind == "no_gradient" and "net.0.weight" in where and "net.5" not in where
    assert found(Wrapped(lambda x, net: net(x).detach(), net=cnn())) == [
        ("no_gradient", "the outputs")
    ]


def test_zeros_that_are_meant_are_no_fault():
    model = cnn()
    assert found(model) == found(model.eval()) == []
    down, up = nn.Linear(36, 2, bias=False), nn.Linear(2, 3, bias=False)
    nn.init.zeros_(up.weight)
    parts = {"net": cnn().requires_grad_(False), "down": down, "up": up}
    lora = Wrapped(lambda x, net, down, up: net(x) + up(down(x.flatten(1))), **parts)
    branch = nn.Sequential(nn.Conv2d(1, 1, 3, padding=1, bias=False), nn.BatchNorm2d(1))
    nn.init.zeros_(branch[1].weight)
    residual = Wrapped(lambda x, net, branch: net(x + branch(x)), net=cnn(), branch=branch)
    assert found(lora) == found(residual) == []


def test_embeddings_are_healthy_as_pytorch_draws_them():
    torch.manual_seed(0)
    layers = nn.Embedding(500, 128), nn.TransformerEncoderLayer(128, 2, 64, batch_first=True)
    model = nn.Sequential(*layers, nn.Flatten(), nn.Linear(4 * 128, 3))
    tokens = torch.tensor(RNG.integers(500, size=(96, 4)))
    assert found(model, tokens) == []
    model[1].self_attn.in_proj_weight.data *= 100
    assert found(model, tokens) == [("layer_scale", "1.self_attn.in_proj_weight")]


def test_a_loss_that_takes_only_probabilities_is_never_given_anything_else():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Flatten(), nn.Linear(36, 1), nn.Sigmoid())
    chances = torch.tensor(RNG.uniform(size=(96, 1)), dtype=torch.float32)
    assert found(model, y=chances, loss=nn.BCELoss()) == []
    assert found(model, 1e4 * IMAGES, chances, nn.BCELoss()) == [("input_scale", "x")]


def test_a_backward_pass_without_a_second_derivative_costs_only_the_eigenvalues():
    class Doubled(torch.autograd.Function):
        forward = staticmethod(lambda _, x: 2 * x)
        backward = staticmethod(lambda _, u: torch.from_numpy(2 * u.detach().numpy()))

    model = Wrapped(lambda x, net: Doubled.apply(net(x)), net=cnn())
    d = ns.diagnose(model, IMAGES, LABELS, loss=LOSS)
    assert d.findings == [] and d.traces.all() and not d.eigenvalues.size
