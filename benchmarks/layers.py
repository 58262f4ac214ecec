"""The kernel of convolutions, attention and embeddings, beside the fastest other ways to it.

Everything is in float32. Each case imports its own framework, as in `pytorch.py`.
"""

import copy
import functools
import itertools
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import ntkspec as ns
from benchmarks.harness import Row, in_turns, peak_memory, seconds

CHUNKS = (None, 64, 16)  # of the points whose Jacobians a baseline takes at once
ROUNDS = 5
POOL = 0  # among a convolutional network's widths


class Case(NamedTuple):
    """A network that is built alike in both frameworks.

    Attributes:
        kind: "CNN", "ResNet", "transformer" or "table".
        widths: Those of its stages.
        side: That of an image, or the number of tokens in a text.
    """

    kind: str
    widths: tuple[int, ...]
    side: int
    outputs: int
    points: int
    vocabulary: int = 0

    def inputs(self) -> np.ndarray:
        """Images have their channels last. Tokens follow Zipf's law."""
        rng = np.random.default_rng(0)
        if not self.vocabulary:
            return rng.standard_normal((self.points, self.side, self.side, 3), np.float32)
        return (self.vocabulary ** rng.random((self.points, self.side))).astype(np.int32)

    def row(self, parameters: int) -> Row:
        """What a table says of it."""
        rows = f"{self.points:,} × {self.outputs}"
        return {"network": self.kind, "parameters": parameters, "points × outputs": rows}


def _in_pytorch(case: Case) -> tuple[Any, Any]:
    import torch
    from torch import nn

    class Residual(nn.Module):
        def __init__(self, before: int, after: int) -> None:
            super().__init__()
            stride = after // before
            first, second = normed(before, after, 3, stride), normed(after, after, 3, 1)
            self.branch = nn.Sequential(first, nn.ReLU(), second)
            self.skip = normed(before, after, 1, stride) if stride > 1 else nn.Identity()

        def forward(self, x: Any) -> Any:
            return (self.branch(x) + self.skip(x)).relu()

    class Mean(nn.Module):
        def forward(self, x: Any) -> Any:
            return x.mean(1 if case.vocabulary else (2, 3))

    def normed(before: int, after: int, taps: int, stride: int) -> nn.Module:
        convolution = nn.Conv2d(before, after, taps, stride, taps // 2, bias=case.kind == "CNN")
        return nn.Sequential(convolution, nn.BatchNorm2d(after))

    torch.manual_seed(0)
    x, first, last = torch.from_numpy(case.inputs()), case.widths[0], case.widths[-1]
    if case.kind == "CNN":
        layers, last, side = [], 3, case.side
        for width in case.widths:
            layers += [normed(last, width, 3, 1), nn.ReLU()] if width else [nn.MaxPool2d(2)]
            last, side = width or last, side if width else side // 2
        layers, last = [*layers, nn.Flatten()], last * side**2
    elif case.kind == "ResNet":
        blocks = itertools.starmap(Residual, itertools.pairwise((first, *case.widths)))
        layers = [normed(3, first, 3, 1), nn.ReLU(), *blocks, Mean()]
    elif case.kind == "transformer":
        blocks = (nn.TransformerEncoderLayer(w, 4, 4 * w, 0, batch_first=True) for w in case.widths)
        layers = [nn.Embedding(case.vocabulary, first), *blocks, Mean()]
    else:
        layers = [nn.Embedding(case.vocabulary, first), nn.Linear(first, last), nn.ReLU(), Mean()]
    module = nn.Sequential(*layers, nn.Linear(last, case.outputs)).eval()
    return module, x.long() if case.vocabulary else x.movedim(3, 1).contiguous()


def _in_flax(case: Case) -> tuple[Any, Callable[[Any, Any], jax.Array], jax.Array]:
    import flax.linen as nn

    def normed(x: jax.Array, width: int, taps: int = 3, stride: int = 1) -> jax.Array:
        x = nn.Conv(width, (taps, taps), stride, use_bias=case.kind == "CNN")(x)
        return nn.BatchNorm(use_running_average=True)(x)

    def features(x: jax.Array) -> jax.Array:
        if case.kind == "CNN":
            for width in case.widths:
                x = nn.relu(normed(x, width)) if width else nn.max_pool(x, (2, 2), (2, 2))
            return x.reshape(len(x), -1)
        if case.kind == "ResNet":
            x = nn.relu(normed(x, case.widths[0]))
            for width in case.widths:
                stride = width // x.shape[-1]
                branch = normed(nn.relu(normed(x, width, 3, stride)), width)
                x = nn.relu(branch + (normed(x, width, 1, stride) if stride > 1 else x))
            return x.mean((1, 2))
        x = nn.Embed(case.vocabulary, case.widths[0])(x)
        if case.kind == "table":
            return nn.relu(nn.Dense(case.widths[-1])(x)).mean(1)
        for width in case.widths:
            x = nn.LayerNorm()(x + nn.MultiHeadAttention(4)(x))
            x = nn.LayerNorm()(x + nn.Dense(width)(nn.relu(nn.Dense(4 * width)(x))))
        return x.mean(1)

    class Model(nn.Module):
        @nn.compact
        def __call__(self, x: jax.Array) -> jax.Array:
            return nn.Dense(case.outputs)(features(x))

    x = jnp.asarray(case.inputs())
    state = jax.jit(Model().init)(jax.random.key(0), x[:1])
    return state.pop("params"), lambda params, x: Model().apply({"params": params, **state}, x), x


def _torchjd(module: Any, x: Any) -> Callable[[], Any]:
    """It refuses `BatchNorm2d` in any mode, and so gets the same function under another name."""
    from torch import nn
    from torchjd.autogram import Engine

    class Affine(nn.Module):
        def __init__(self, norm: nn.BatchNorm2d) -> None:
            super().__init__()
            self.weight, self.bias = norm.weight, norm.bias
            self.statistics = norm.running_mean, norm.running_var

        def forward(self, x: Any) -> Any:
            return nn.functional.batch_norm(x, *self.statistics, self.weight, self.bias)

    module = copy.deepcopy(module)
    for parent in list(module.modules()):
        for name, child in parent.named_children():
            if isinstance(child, nn.BatchNorm2d):
                setattr(parent, name, Affine(child))
    engine = Engine(module, batch_dim=0)
    return lambda: engine.compute_gramian(module(x))


def _require_equal(found: Any, wanted: Any) -> None:
    """In float32 a few ReLUs may change sides, so it is asked of all but a few entries."""
    wanted = np.asarray(wanted)
    gaps = np.abs(np.reshape(found, wanted.shape) - wanted)
    np.testing.assert_array_less(np.quantile(gaps, 0.9), 1e-4 * wanted.max())


def _fastest(variants: Sequence[Callable[[], Any]]) -> Callable[[], Any]:
    """By its second call."""
    return variants[int(in_turns(variants, rounds=2)[1].argmin())]


def _medians(*functions: Callable[[], Any]) -> np.ndarray:
    return np.median(in_turns(functions, ROUNDS), axis=0)


def in_pytorch(case: Case) -> list[Row]:
    """Ours is the whole public call. The others' set-up is not timed."""
    import torch
    from torch.nn.attention import SDPBackend, sdpa_kernel

    warnings.filterwarnings("ignore", "There is a performance drop")
    module, x = _in_pytorch(case)
    params = {name: leaf.detach() for name, leaf in module.named_parameters()}

    def at_a_point(leaves: Any, point: Any) -> Any:
        return torch.func.functional_call(module, leaves, (point[None],))[0]

    def by_leaf(chunk: int | None) -> Any:
        rows = torch.vmap(torch.func.jacrev(at_a_point), (None, 0), chunk_size=chunk)(params, x)
        matrices = (leaf.flatten(0, 1).flatten(1) for leaf in rows.values())
        return sum(matrix @ matrix.T for matrix in matrices)

    ours, gramian = functools.partial(ns.empirical_kernel, module, x), _torchjd(module, x)
    with sdpa_kernel(SDPBackend.MATH):  # The fused kernel has no rule for vmap on a CPU.
        jacrev = _fastest([functools.partial(by_leaf, chunk) for chunk in CHUNKS])
        for other in (jacrev, gramian):
            _require_equal(ours(), other().detach().numpy())
        taken, *others = _medians(ours, jacrev, gramian)
    row = case.row(sum(leaf.numel() for leaf in params.values())) | {"ours, ms": 1e3 * taken}
    return [row | {"over vmap(jacrev)": others[0] / taken, "over TorchJD": others[1] / taken}]


def in_jax(case: Case) -> list[Row]:
    """Under `jax.jit`, as the baseline is; and as a call from Python, which traces the model."""
    params, apply, x = _in_flax(case)

    @functools.partial(jax.jit, static_argnums=0)
    def by_leaf(chunk: int | None, params: Any, x: jax.Array) -> Any:
        def at_a_point(point: jax.Array) -> Any:
            return jax.jacrev(lambda leaves: apply(leaves, point[None])[0])(params)

        rows = jax.lax.map(at_a_point, x, batch_size=chunk or len(x))
        matrices = (leaf.reshape(len(x) * case.outputs, -1) for leaf in jax.tree.leaves(rows))
        return sum(matrix @ matrix.T for matrix in matrices)

    def kernel(params: Any, x: jax.Array) -> Any:
        return ns.empirical_kernel((params, apply), x, dtype="float32")

    ours = [functools.partial(call, params, x) for call in (jax.jit(kernel), kernel)]
    jacrev = _fastest([functools.partial(by_leaf, chunk, params, x) for chunk in CHUNKS])
    for call in ours:
        _require_equal(call(), jacrev())
    jitted, called, baseline = _medians(*ours, jacrev)
    row = case.row(sum(leaf.size for leaf in jax.tree.leaves(params))) | {
        "jitted, ms": 1e3 * jitted
    }
    return [row | {"over vmap(jacrev)": baseline / jitted, "as a call": baseline / called}]


def in_little_memory(framework: str, case: Case) -> list[Row]:
    """One first call in a new process, with any compiling."""
    if framework == "PyTorch":
        model, x = _in_pytorch(case)
        size = sum(leaf.numel() for leaf in model.parameters())
    else:
        params, apply, x = _in_flax(case)
        model, size = (params, apply), sum(leaf.size for leaf in jax.tree.leaves(params))
    taken = seconds(lambda: ns.empirical_kernel(model, x, dtype="float32"))
    jacobian = 4 * size * case.points * case.outputs / 1e9
    return [case.row(size) | {"seconds": taken, **peak_memory(), "the Jacobian, GB": jacobian}]


CASES = [
    Case("CNN", (32, POOL, 64, POOL), side=16, outputs=10, points=100),
    Case("ResNet", (16, 32, 64), side=16, outputs=10, points=64),
    Case("transformer", (128, 128), side=32, outputs=2, points=128, vocabulary=1000),
    Case("table", (32, 64), side=32, outputs=1, points=128, vocabulary=50_000),
]
# In PyTorch the ratio depends on how much of a call goes into copying and trying the module.
FURTHER_CASES = [
    Case("CNN", (32, POOL, 64, POOL), side=16, outputs=1, points=500),
    Case("ResNet", (16, 32, 64), side=16, outputs=1, points=128),
    Case("table", (128, 64), side=32, outputs=1, points=128, vocabulary=50_000),
]
_VGG = 64, POOL, 128, POOL, 256, 256, POOL, 512, 512, POOL, 512, 512, 512
LARGE = [
    Case("CNN", _VGG, side=16, outputs=1, points=1000),
    Case("transformer", (512, 512, 512), side=16, outputs=1, points=1000, vocabulary=2000),
    Case("table", (200, 64), side=16, outputs=1, points=1000, vocabulary=50_000),
]
_MEMORY = "A kernel of 1,000 points for 10⁷ parameters"
GROUPS = {
    "layers": ("The kernels of Flax's layers", [(in_jax, case) for case in CASES]),
    "layers-memory": (f"{_MEMORY}, in Flax", [(in_little_memory, "Flax", case) for case in LARGE]),
}
TORCH_GROUPS = {
    "torch-layers": (
        "The kernels of PyTorch's layers",
        [(in_pytorch, case) for case in CASES + FURTHER_CASES],
    ),
    "torch-layers-memory": (
        f"{_MEMORY}, in PyTorch",
        [(in_little_memory, "PyTorch", case) for case in LARGE],
    ),
}
