"""PyTorch modules of many kinds, and their kernels by brute force."""

import itertools

import numpy as np
import torch
import torch.utils.checkpoint
from torch import nn
from torch.nn import functional

import ntkspec as ns
from ntkspec.models import libraries, model
from ntkspec.tangents import building, gram


class Lambda(nn.Module):
    """`function(self, *inputs)`, with some layers or parameters for its attributes."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, *args, **kwargs):
        return self.function(self, *args, **kwargs)


def mlp(*sizes, activation=nn.Tanh):
    layers = [nn.Linear(sizes[0], sizes[1])]
    for before, after in itertools.pairwise(sizes[1:]):
        layers += [activation(), nn.Linear(before, after)]
    return nn.Sequential(*layers).double()


def points(*shape):
    return torch.randn(*shape, dtype=torch.float64)


def jacobian(outputs, module):
    """By a pass back for each row, on the user's own module."""
    trained = [leaf for leaf in module.parameters() if leaf.requires_grad]
    outputs = torch.view_as_real(outputs) if outputs.is_complex() else outputs
    rows = []
    for value in outputs.ravel():
        parts = torch.autograd.grad(value, trained, retain_graph=True, materialize_grads=True)
        dense = (part.to_dense().resolve_conj() for part in parts)
        rows.append(
            torch.cat([(torch.view_as_real(a) if a.is_complex() else a).ravel() for a in dense])
        )
    return torch.stack(rows).detach().double().numpy()


def kernel(module, x):
    rows = jacobian(module(*x) if isinstance(x, tuple) else module(x), module)
    return rows @ rows.T


def by_products(network, x, size):
    """The kernel as `forecast` and `curvature` see it, which never make its rows."""
    built = building.build(libraries.adopt(network), x, model.Options())
    return gram.TangentGram([built]).matmat(np.eye(size))


def derivative(u, x):
    return torch.autograd.grad(u.sum(), x, create_graph=True)[0]


def laplacian(module, x):
    slopes = derivative(module(x), x)
    return sum(derivative(slopes[:, i], x)[:, i] for i in range(x.shape[1]))


def poisson(inside=24, edge=6):
    """Terms for u″ = −π² sin πx on [−1, 1], with u = 0 at both ends."""
    x = torch.linspace(-1, 1, inside, dtype=torch.float64)[:, None]
    ends = torch.tensor([[-1.0], [1.0]]).repeat(edge // 2, 1)
    return {
        "inside": ns.Term(laplacian, x, -(np.pi**2) * torch.sin(np.pi * x[:, 0])),
        "edge": ns.Term(lambda module, x: module(x), ends, weight=3.0),
    }


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(context, z):
        context.save_for_backward(z)
        return z**3

    @staticmethod
    def backward(context, cotangent):
        return 3 * context.saved_tensors[0] ** 2 * cotangent


class Transformer(nn.Module):
    def __init__(self, batch_first=True):
        super().__init__()
        self.embedding, self.batch_first = nn.Embedding(11, 8), batch_first
        layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=batch_first)
        self.encoder = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)
        self.head = nn.Linear(8, 2)

    def forward(self, tokens, padding=None):
        h = self.embedding(tokens)
        h = self.encoder(h if self.batch_first else h.transpose(0, 1), src_key_padding_mask=padding)
        return self.head(h[:, 0] if self.batch_first else h[0])


def _cnn(**settings):
    module = nn.Sequential(
        nn.Conv2d(2, 4, 3),
        nn.BatchNorm2d(4, **settings),
        nn.ReLU(inplace=True),
        nn.MaxPool2d(2),
        nn.Flatten(),
        nn.Linear(16, 3),
    ).double()
    module(1 + 2 * points(16, 2, 6, 6))
    return module.eval(), points(9, 2, 6, 6)


def _tokens(batch_first):
    padding = torch.arange(5) >= torch.randint(2, 6, (9, 1))
    return Transformer(batch_first).double().eval(), (torch.randint(11, (9, 5)), padding)


def _lstm():
    parts = {"lstm": nn.LSTM(3, 6, 2, batch_first=True), "head": nn.Linear(6, 1)}
    return Lambda(lambda m, x: m.head(m.lstm(x)[0][:, -1]), **parts).double(), points(9, 4, 3)


def _tied():
    module = mlp(3, 8, 8, 8, 2)
    module[4].weight = module[2].weight
    return module, points(9, 3)


def _frozen():
    module = mlp(3, 8, 8, 2)
    module[0].requires_grad_(False)
    module[2].weight.requires_grad_(False)
    return module, points(9, 3)


def _reused():
    twice = nn.Linear(12, 12)
    layers = nn.Linear(3, 12), twice, nn.ReLU(inplace=True), twice, nn.Tanh(), nn.Linear(12, 1)
    return nn.Sequential(*layers).double(), points(9, 3)


def around(function, **parts):
    """With `function(module, hidden)` between two layers."""
    ends = {"first": nn.Linear(3, 8), "last": nn.Linear(8, 2)}
    module = Lambda(lambda m, x: m.last(function(m, m.first(x))), **ends, **parts)
    return module.double(), points(9, 3)


def _residual():
    def residual(module, x):
        x = x.clone().requires_grad_()
        return module.nu * laplacian(module.net, x) + module.net(x)[:, 0] ** 2

    return Lambda(residual, net=mlp(2, 8, 8, 1), nu=nn.Parameter(points(()))), points(9, 2)


def _complex():
    weights = nn.Parameter(torch.randn(3, 2, dtype=torch.complex128))
    return Lambda(lambda m, x: torch.sin((1j + x) @ m.w), w=weights), points(9, 3)


def _sparse():
    parts = {"table": nn.Embedding(11, 4, sparse=True), "head": nn.Linear(4, 1)}
    module = Lambda(lambda m, x: m.head(m.table(x).sum(1).tanh()), **parts)
    return module.double(), torch.randint(11, (9, 3))


def _graph():
    module, x = around(lambda m, h: torch.tanh(m.edges @ h))
    module.register_buffer("edges", (points(9, 9) > 0.5).double().to_sparse())
    return module, x


def _checkpointed(module, hidden):
    return torch.utils.checkpoint.checkpoint(module.inner, hidden, use_reentrant=False)


CASES = {
    "mlp": lambda: (mlp(3, 16, 16, 2), points(9, 3)),
    "cnn with batch norm": _cnn,
    "statistics of the batch": lambda: _cnn(track_running_stats=False),
    "transformer": lambda: _tokens(batch_first=True),
    "transformer with positions first": lambda: _tokens(batch_first=False),
    "lstm": _lstm,
    "inner derivatives": _residual,
    "custom function": lambda: around(lambda m, h: Cube.apply(h)),
    "tied": _tied,
    "frozen": _frozen,
    "reused": _reused,
    "tied to a transpose": lambda: around(
        lambda m, h: m.first(functional.linear(h.tanh(), m.first.weight.t()))
    ),
    "used outside its layer": lambda: around(lambda m, h: h.tanh() * m.first.weight.sum()),
    "scaled product": lambda: around(
        lambda m, h: torch.addmm(m.inner.bias, h, m.inner.weight, beta=2, alpha=3).tanh(),
        inner=nn.Linear(8, 8),
    ),
    "unused layer": lambda: around(lambda m, h: h.tanh(), spare=nn.Linear(2, 2)),
    "coupled gradients": lambda: around(lambda m, h: (h + h.mean(0) - h.mean(0).detach()).tanh()),
    "many positions": lambda: (mlp(3, 16, 1), points(9, 2, 3)),
    "parametrised": lambda: around(
        lambda m, h: m.inner(h).tanh(), inner=nn.utils.parametrizations.weight_norm(nn.Linear(8, 8))
    ),
    "checkpointed": lambda: around(_checkpointed, inner=mlp(8, 8, 8)),
    "complex": _complex,
    "sparse gradients": _sparse,
    "one graph": _graph,
}
