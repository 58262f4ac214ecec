"""PyTorch modules: a product, the dense kernel, and a pretrained model.

Each case imports torch itself, since it would add to the memory of all the other benchmarks.
"""

import functools
import itertools
import warnings
from collections.abc import Callable
from pydoc_data.topics import topics
from typing import Any

import numpy as np

import ntkspec as ns
from benchmarks.harness import Row, in_turns, peak_memory, seconds
from ntkspec.models import libraries
from ntkspec.models.model import Options
from ntkspec.tangents.building import build
from ntkspec.tangents.gram import TangentGram

PRETRAINED = "sentence-transformers/all-MiniLM-L6-v2"
TOKENS, TRAINING, HELD_OUT = 32, 128, 32
ROUNDS = 9


def _mlp(*sizes: int, smooth: bool = False) -> Any:
    from torch import nn

    activation = nn.Tanh if smooth else nn.ReLU
    layers = [(nn.Linear(*pair), activation()) for pair in itertools.pairwise(sizes)]
    return nn.Sequential(*itertools.chain(*layers))[:-1]


def _module(function: Callable[..., Any], *parts: Any) -> Any:
    """One whose forward is `function(x, *parts)`."""
    from torch import nn

    class Joined(nn.ModuleList):
        def forward(self, x: Any) -> Any:
            return function(x, *self)

    return Joined(parts).eval()


def _laplacian(x: Any, net: Any) -> Any:
    import torch

    def slopes(values: Any) -> Any:
        return torch.autograd.grad(values.sum(), x, create_graph=True)[0]

    first = slopes(net(x.requires_grad_()))
    return sum(slopes(first[:, i])[:, i] for i in range(x.shape[1]))


def _case(name: str, points: int) -> tuple[Any, Any]:
    import torch
    from torch import nn

    torch.manual_seed(0)
    if name == "MLP 64-512-512-512-1":
        return _mlp(64, 512, 512, 512, 1), torch.randn(points, 64)
    if name == "Laplacian of 2-64-64-64-1":
        return _module(_laplacian, _mlp(2, 64, 64, 64, 1, smooth=True)), torch.randn(points, 2)
    if name == "CNN with BatchNorm":
        blocks = [
            nn.Sequential(
                nn.Conv2d(a, b, 3, padding=1), nn.BatchNorm2d(b), nn.ReLU(), nn.MaxPool2d(2)
            )
            for a, b in itertools.pairwise((3, 32, 64))
        ]
        module = nn.Sequential(*blocks, nn.Flatten(), nn.Linear(1024, 10))
        return module.eval(), torch.randn(points, 3, 16, 16)
    if name == "LSTM":
        parts = nn.LSTM(16, 128, batch_first=True), nn.Linear(128, 1)
        module = _module(lambda x, lstm, head: head(lstm(x)[0][:, -1]), *parts)
        return module, torch.randn(points, 20, 16)
    layers = [nn.TransformerEncoderLayer(128, 4, 512, batch_first=True) for _ in range(2)]
    parts = nn.Sequential(nn.Embedding(1000, 128), *layers), nn.Linear(128, 2)
    module = _module(lambda x, body, head: head(body(x).mean(1)), *parts)
    return module, torch.randint(1000, (points, TOKENS))


def _warm_medians(*functions: Callable[[], Any], rounds: int = ROUNDS) -> np.ndarray:
    return np.median(in_turns(functions, 1 + rounds)[1:], axis=0)


def product(name: str, points: int) -> list[Row]:
    """Beside the user's own pass, with all of PyTorch's fused operations and in the same blocks."""
    module, x = _case(name, points)
    network = build(libraries.adopt(module), x, Options())
    gram, block = TangentGram([network]), network.block_size(points)
    values = np.random.default_rng(0).normal(size=(gram.size, 1))

    def forward_and_back() -> None:
        module.zero_grad()
        for own in x.split(block):
            module(own).square().sum().backward()

    own, ours = _warm_medians(forward_and_back, lambda: gram.matmat(values))
    row = {"module": name, "points": points, "blocks": len(x.split(block)), "a pass, ms": 1e3 * own}
    return [row | {"a product, in passes": ours / own} | peak_memory()]


def kernel(name: str, points: int) -> list[Row]:
    """The whole public call, beside `vmap(jacrev)` as one Jacobian, and in its fastest form."""
    import torch

    module, x = _case(name, points)
    params = {key: leaf.detach() for key, leaf in module.named_parameters()}

    def at_a_point(own: Any, point: Any) -> Any:
        return torch.func.functional_call(module, own, (point[None],))[0]

    def jacobians(chunk: int | None) -> list[Any]:
        rows = torch.vmap(torch.func.jacrev(at_a_point), (None, 0), chunk_size=chunk)(params, x)
        return [leaf.flatten(0, 1).flatten(1) for leaf in rows.values()]

    def joined() -> Any:
        rows = torch.cat(jacobians(None), dim=1)
        return rows @ rows.T

    def by_leaf(chunk: int | None) -> Any:
        return sum(own @ own.T for own in jacobians(chunk))

    variants = (functools.partial(by_leaf, chunk) for chunk in (None, 128, 16))
    times, wanted = _warm_medians(joined, *variants, rounds=3), joined().numpy()
    (ours,) = _warm_medians(lambda: ns.empirical_kernel(module, x))
    gap = np.abs(ns.empirical_kernel(module, x).reshape(wanted.shape) - wanted).max() / wanted.max()
    row = {"module": name, "points": points, "ours, ms": 1e3 * ours, "gap": float(gap)}
    return [row | {"speed-up, plain": times[0] / ours, "speed-up, tuned": times.min() / ours}]


def sentence_classifier(trained: str) -> tuple[Any, tuple[Any, Any], tuple[Any, Any]]:
    """A new head tells from which of two chapters of Python's reference a sentence is.

    Returns:
        The module, with "all" or the "head" trained; the training pair; and the held-out one.
    """
    import torch
    from transformers import AutoModel, AutoTokenizer

    torch.manual_seed(0)
    chapters = [topics[name].split(". ") for name in ("specialnames", "compound")]
    sentences = list(itertools.chain(*zip(*chapters, strict=False)))[: TRAINING + HELD_OUT]
    tokenizer, labels = AutoTokenizer.from_pretrained(PRETRAINED), torch.arange(len(sentences)) % 2
    x, x_test = (
        tokenizer(own, padding=True, truncation=True, max_length=TOKENS, return_tensors="pt")
        for own in (sentences[:TRAINING], sentences[TRAINING:])
    )
    body = AutoModel.from_pretrained(PRETRAINED).requires_grad_(trained == "all")
    module = _module(
        lambda x, body, head: head(body(**x).last_hidden_state[:, 0]), body, torch.nn.Linear(384, 2)
    )
    return module, (x, labels[:TRAINING]), (x_test, labels[TRAINING:])


def pretrained(call: str, trained: str) -> list[Row]:
    """The time and memory of a call on that classifier."""
    (module, (x, y), test), found = sentence_classifier(trained), list[Any]()
    calls = {
        "curvature": lambda: ns.curvature(module, x, y, loss="cross_entropy"),
        "forecast": lambda: ns.forecast(module, x, y, steps=200, test=test),
    }
    with warnings.catch_warnings(record=True, action="always", category=ns.TrainingWarning) as said:
        taken = seconds(lambda: found.append(calls[call]()))
    size = sum(leaf.numel() for leaf in module.parameters() if leaf.requires_grad)
    row = {"call": call, "trained": trained, "parameters": size, "products": found[0].products}
    return [row | {"seconds": taken, **peak_memory(), "warnings": len(said)}]


_PRODUCTS = [
    ("MLP 64-512-512-512-1", 500),
    ("Laplacian of 2-64-64-64-1", 2000),
    ("CNN with BatchNorm", 256),
    ("transformer", 128),
    ("LSTM", 256),
    ("MLP 64-512-512-512-1", 100_000),
    ("transformer", 4096),
]
GROUPS = {
    "torch-products": (
        "A product with a PyTorch module's kernel",
        [(product, *case) for case in _PRODUCTS],
    ),
    "torch-kernel": (
        "A PyTorch module's whole kernel",
        [(kernel, "MLP 64-512-512-512-1", 500)],
    ),
    "torch-pretrained": (
        f"all-MiniLM-L6-v2 with a new head, on {TRAINING} sentences of {TOKENS} tokens",
        [
            (pretrained, *case)
            for case in itertools.product(("curvature", "forecast"), ("all", "head"))
        ],
    ),
}
