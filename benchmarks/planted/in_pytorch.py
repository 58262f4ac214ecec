"""Cases in PyTorch."""

import functools
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

import ntkspec as ns
from benchmarks.planted import case as cases
from benchmarks.planted.case import Case, Framework, Loop, Parameters
from benchmarks.planted.tasks import Op, Task

FUNCTIONS = {
    "relu": torch.relu,
    "gelu": nn.functional.gelu,
    "tanh": torch.tanh,
    "sine": lambda x: torch.sin(cases.SINE_FREQUENCY * x),
    "flatten": lambda x: x.flatten(1),
    "mean": lambda x: x.mean(dim=1),
    "cut": Tensor.detach,
    "round": lambda x: torch.round(16 * x) / 16,
    "root": lambda x: x + 0.01 * torch.sqrt(abs(x) + x),
}


class Attention(nn.MultiheadAttention):
    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x, x, x, need_weights=False)[0]


class Positions(nn.Module):
    def __init__(self, shape: torch.Size) -> None:
        super().__init__()
        self.table = nn.Parameter(0.1 * torch.randn(1, *shape))

    def forward(self, x: Tensor) -> Tensor:
        return x + self.table


class Fourier(nn.Module):
    def __init__(self, columns: int, count: int) -> None:
        super().__init__()
        self.register_buffer("matrix", torch.tensor(cases.fourier_matrix(columns, count)))

    def forward(self, x: Tensor) -> Tensor:
        phases = x @ self.matrix
        return torch.cat([phases.sin(), phases.cos()], dim=1)


def _layer(op: Op, x: Tensor) -> nn.Module:
    match op.kind:
        case "dense":
            return nn.Linear(x.shape[-1], op.size)
        case "conv":
            return nn.Conv2d(x.shape[1], op.size, 3, op.stride, padding=1)
        case "batch_norm":
            return (nn.BatchNorm2d if x.ndim == 4 else nn.BatchNorm1d)(x.shape[1])
        case "layer_norm":
            return nn.LayerNorm(x.shape[-1])
        case "attention":
            return Attention(x.shape[-1], op.size, batch_first=True)
        case "positions":
            return Positions(x.shape[1:])
    return Fourier(x.shape[1], op.size)


class Net(nn.Module):
    """Its layers are made in a first pass. It stays in training mode, for held-out points too."""

    def __init__(
        self, task: Task, extra: tuple[int, Op] | None = None, frequency: float = 1.0
    ) -> None:
        super().__init__()
        self.ops, self.extra, self.frequency = task.ops, extra, frequency
        self(torch.tensor(task.data().x[:2], dtype=torch.float32))

    def forward(self, x: Tensor) -> Tensor:
        x = self.frequency * (x.movedim(3, 1) if x.ndim == 4 else x)
        for position, op in enumerate(self.ops):
            name = cases.layer_name(position)
            if op.kind == "keep":
                kept = x
            elif op.kind == "add":
                x = x + kept
            elif op.kind in FUNCTIONS:
                x = FUNCTIONS[op.kind](x)
            else:
                if not hasattr(self, name):
                    self.add_module(name, _layer(op, x))
                x = getattr(self, name)(x)
            if self.extra and self.extra[0] == position:
                x = FUNCTIONS[self.extra[1].kind](x)
        return x


def _residual(reaction: float, scale: float, net: Net, x: Tensor) -> Tensor:
    def gradient(values: Tensor) -> Tensor:
        flags = {"create_graph": True, "allow_unused": True, "materialize_grads": True}
        return torch.autograd.grad(values.sum() + 0 * x.sum(), x, **flags)[0]

    u = net(x.requires_grad_())
    slopes = gradient(u)
    laplacian = sum(gradient(slopes[:, i])[:, i : i + 1] for i in range(x.shape[1]))
    return scale**2 * laplacian + reaction * u


def _functions(case: Case) -> dict[str, Any]:
    scale = float(np.mean(case.inputs.scale))
    inside = functools.partial(_residual, case.task.equation.reaction, scale)
    return {"inside": inside, "edge": lambda net, x: net(x)}


def _on_host(net: Net) -> Parameters:
    return {name: leaf.detach().numpy().copy() for name, leaf in net.named_parameters()}


def _net(case: Case) -> Net:
    net = Net(case.task, case.extra, case.frequency)
    net.load_state_dict({k: torch.tensor(v) for k, v in case.parameters.items()}, strict=False)
    return net


def _criterion(case: Case) -> nn.Module:
    return nn.CrossEntropyLoss() if case.is_classifier else nn.MSELoss()


class PyTorch(Framework):
    name = "PyTorch"

    def default_parameters(self, task: Task, seed: int) -> Parameters:
        torch.manual_seed(seed)
        return _on_host(Net(task))

    def loop(self, case: Case) -> Loop:
        net, task, criterion = _net(case), case.task, _criterion(case)
        adam = torch.optim.Adam(net.parameters(), task.learning_rate, fused=True)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(adam, task.steps)
        x, y, x_test, _ = map(torch.tensor, case.data)
        terms = case.terms() if task.equation else {}
        functions = _functions(case) if terms else {}

        def step(rows: np.ndarray | slice) -> None:
            parts = [
                case.term_weights[name]
                * criterion(functions[name](net, torch.tensor(points)), torch.tensor(targets))
                for name, (points, targets) in terms.items()
            ]
            loss = sum(parts) if terms else criterion(net(x[rows]), y[rows])
            adam.zero_grad()
            loss.backward()
            adam.step()
            schedule.step()

        return Loop(step, lambda: (_on_host(net), net(x_test).detach().numpy()))

    def arguments(self, case: Case) -> tuple[tuple, dict[str, Any]]:
        if case.task.equation is None:
            named = {"loss": _criterion(case), "batch_size": case.task.batch_size}
            return (_net(case), *map(torch.tensor, case.data[:2])), named
        functions = _functions(case)
        terms = {
            name: ns.Term(functions[name], x, y, weight=case.term_weights[name])
            for name, (x, y) in case.terms().items()
        }
        return (_net(case), terms), {}
