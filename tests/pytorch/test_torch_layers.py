"""The rows of each kind of layer in PyTorch, beside explicit Jacobians."""

import jax
import numpy as np
import pytest
import torch
from jacobians import assert_rows_are, factored_leaves, gram_of
from reference import assert_close
from torch import nn
from torch.nn import functional
from torch_models import Lambda, around, jacobian, kernel, mlp, points

import ntkspec as ns
from ntkspec.tangents import gram, network, rows
from ntkspec.tangents.pytorch import factors
from ntkspec.tangents.pytorch import jacobian as torch_jacobian

POINTS, WORDS = 10, 40


def case(function, shape, factored=0, **parts):
    """With no shape for a point, it takes five tokens, of which many are repeated."""

    def forward(module, x):
        hidden = function(module, x).sin().flatten(1)
        return hidden @ torch.arange(2.0 * hidden.shape[1]).cos().reshape(-1, 2).to(hidden)

    def make():
        module = Lambda(forward, **{name: part() for name, part in parts.items()}).double().eval()
        for tensor in module.parameters():
            nn.init.normal_(tensor, std=0.3)
        for tensor in (each for each in module.buffers() if each.is_floating_point()):
            nn.init.uniform_(tensor, 0.5, 2)
        x = points(POINTS, *shape) if shape else torch.randint(6, (POINTS, 5)) ** 2
        return module, x, factored

    return make


def layer(kind, shape, *arguments, factored=0, **settings):
    return case(lambda m, x: m.one(x), shape, factored, one=lambda: kind(*arguments, **settings))


def weights(*shape):
    return lambda: nn.Parameter(points(*shape))


def table(**settings):
    return lambda: nn.Embedding(WORDS, 16, **settings)


def encoder(batch_first):
    return lambda: nn.TransformerEncoderLayer(16, 2, 24, batch_first=batch_first)


def with_a_class_token(module, x):
    return torch.cat([module.first.expand(len(x), -1, -1), x], dim=1) + module.places[:, :4]


def with_a_hook(module, x):
    if (weight := module.w.t()).requires_grad:
        weight.register_hook(lambda gradient: None if gradient is None else 3 * gradient)
    return x @ weight


COVERED = {
    "strided": layer(nn.Conv2d, (6, 4, 5), 6, 10, (3, 2), (2, 1), (1, 0), factored=1),
    "dilated": layer(nn.Conv1d, (6, 7), 6, 12, 3, dilation=2, factored=1),
    "many pixels": layer(nn.Conv2d, (2, 8, 8), 2, 3, 3, padding="same"),
    "circular": layer(nn.Conv1d, (9, 4), 9, 12, 3, 1, 1, padding_mode="circular", factored=1),
    "three axes": layer(nn.Conv3d, (4, 3, 2, 3), 4, 8, 2, (1, 1, 2), factored=1),
    "grouped": layer(nn.Conv2d, (6, 4, 4), 6, 9, 2, groups=3),
    "depthwise": layer(nn.Conv1d, (4, 5), 4, 8, 3, groups=4),
    "transposed": layer(nn.ConvTranspose2d, (8, 2, 2), 8, 8, 3, 2, 1, 1, factored=1),
    "transposed in groups": layer(nn.ConvTranspose1d, (4, 3), 4, 6, 3, 2, groups=2, dilation=2),
    "frames": case(
        lambda m, x: m.one(x.flatten(0, 1)).reshape(len(x), -1),
        (2, 8, 3),
        1,
        one=lambda: nn.Conv1d(8, 12, 3),
    ),
    "frames in groups": case(
        lambda m, x: m.one(x.flatten(0, 1)).reshape(len(x), -1),
        (2, 4, 9),
        one=lambda: nn.Conv1d(4, 6, 3, stride=2, dilation=2, groups=2),
    ),
    "one convolution twice": case(
        lambda m, x: m.one(m.one(x).tanh()), (12, 5), 1, one=lambda: nn.Conv1d(12, 12, 3)
    ),
    "dense over tokens": layer(nn.Linear, (3, 16), 16, 20, factored=1),
    "einsum": case(
        lambda m, x: torch.einsum("nti,hid->nthd", x, m.w), (3, 16), 1, w=weights(2, 16, 9)
    ),
    "on columns": case(lambda m, x: (m.w @ x.T).T, (16,), 1, w=weights(9, 16)),
    "a vector": case(lambda m, x: x @ m.w, (3, 16), w=weights(16)),
    "attention": case(lambda m, x: m.one(m.table(x)), (), 5, table=table(), one=encoder(True)),
    "positions first": case(
        lambda m, x: m.one(m.table(x.T)).transpose(0, 1), (), 5, table=table(), one=encoder(False)
    ),
    "cross-attention": case(
        lambda m, x: m.one(x[:, :1], x, x)[0],
        (3, 16),
        1,
        one=lambda: nn.MultiheadAttention(16, 2, batch_first=True),
    ),
    "padding": layer(nn.Embedding, (), WORDS, 16, padding_idx=1, factored=1),
    "sparse": layer(nn.Embedding, (), WORDS, 16, sparse=True, factored=1),
    "indexed": case(lambda m, x: m.w[x - 3], (), 1, w=weights(WORDS, 16)),
    "tied to the last layer": case(
        lambda m, x: functional.linear(m.table(x).tanh(), m.table.weight),
        (),
        1,
        table=table(padding_idx=0),
    ),
    "learnt positions": case(
        lambda m, x: m.table(x) - m.places(torch.arange(5)), (), 1, table=table(), places=table()
    ),
    "class token": case(
        with_a_class_token, (3, 6), first=weights(1, 1, 6), places=weights(1, 9, 6)
    ),
    "layer norm": layer(nn.LayerNorm, (2, 3, 4), (3, 4)),
    "rms norm": layer(nn.RMSNorm, (3, 4), 4),
    "batch norm": layer(nn.BatchNorm2d, (3, 2, 2), 3),
    "batch norm of vectors": layer(nn.BatchNorm1d, (3,), 3),
    "group norm": layer(nn.GroupNorm, (6, 4), 2, 6),
    "instance norm": layer(nn.InstanceNorm1d, (3, 5), 3, affine=True),
    "weight norm": case(
        lambda m, x: m.one(x),
        (7, 5),
        one=lambda: nn.utils.parametrizations.weight_norm(nn.Conv1d(7, POINTS, 2)),
    ),
}
OTHERS = {
    "prelu": layer(nn.PReLU, (3, 4), 3),
    "bag": layer(nn.EmbeddingBag, (), WORDS, 4),
    "bilinear": case(lambda m, x: m.one(x, x.cos()), (3,), one=lambda: nn.Bilinear(3, 3, 4)),
    "a hook within": case(with_a_hook, (16,), w=weights(9, 16)),
}


@pytest.mark.parametrize("name", COVERED)
def test_rows_equal_explicit_jacobians_without_a_pass_for_each(name, monkeypatch):
    monkeypatch.delattr(torch_jacobian.TorchJacobian, "_by_passes")
    module, x, factored = COVERED[name]()
    assert factored_leaves(module, x) == factored
    wanted = jacobian(module(x), module)
    monkeypatch.setattr(rows, "SMALL_LEAF", 0)
    monkeypatch.setattr(rows, "TILE_ENTRIES", 1000)
    monkeypatch.setattr(rows, "TILE_DEPTH", 1)
    # In factors, by token for an embedding, and in tiles.
    for pair_cost, lookup_cost in ((-np.inf, np.inf), (0, -np.inf), (np.inf, np.inf)):
        monkeypatch.setattr(rows, "PAIR_COST", pair_cost)
        monkeypatch.setattr(rows, "LOOKUP_COST", lookup_cost)
        assert_rows_are(module, x, wanted)


@pytest.mark.parametrize("count", [1, 2, 5, 7])
@pytest.mark.parametrize("name", ["positions first", "weight norm", "learnt positions", "einsum"])
def test_as_many_points_as_another_axis_has_entries(name, count):
    module, x, _ = COVERED[name]()
    assert_close(ns.empirical_kernel(module, x[:count]), kernel(module, x[:count]))


@pytest.mark.parametrize("batched", [1, 1000, 2**21])
@pytest.mark.parametrize("name", [name for name in OTHERS if name != "bag"])
def test_other_layers_are_exact_too(name, batched, monkeypatch):
    monkeypatch.setattr(torch_jacobian, "BATCHED_ENTRIES", batched)
    module, x, _ = OTHERS[name]()
    assert_rows_are(module, x, jacobian(module(x), module))


def test_a_bag_of_embeddings_has_a_kernel():
    module, x, _ = OTHERS["bag"]()
    assert_close(ns.empirical_kernel(module, x), kernel(module, x))


@pytest.mark.parametrize("name", ["strided", "attention", "tied to the last layer"])
def test_rows_are_joined_from_passes_and_made_again_for_each_block(name, monkeypatch):
    module, x, _ = COVERED[name]()
    x = torch.cat([x, x.flip(0), x[:3]])
    monkeypatch.setattr(network, "ACTIVATIONS_AT_ONCE", 3000)
    monkeypatch.setattr(gram, "JACOBIAN_BYTES", 200_000 if name == "attention" else 50_000)
    monkeypatch.setattr(gram, "FEWEST_ROWS", 2)
    assert_close(ns.empirical_kernel(module, x), kernel(module, x))


@pytest.mark.parametrize("is_newer_setting", [False, True])
def test_products_are_in_full_precision_whatever_the_user_has_set(is_newer_setting):
    module, x, seen = mlp(64, 256, 256, 1), points(64, 64), set()
    exact, backends = kernel(module, x), (torch.backends.cuda.matmul, torch.backends.mkldnn.matmul)

    def settings():
        return tuple(backend.fp32_precision for backend in backends)

    module.float().register_forward_hook(lambda *_: seen.add(settings()))
    before = settings()
    try:
        if is_newer_setting:
            backends[0].fp32_precision, backends[1].fp32_precision = "tf32", "bf16"
        else:
            torch.set_float32_matmul_precision("medium")
        assert_close(ns.empirical_kernel(module, x.float()), exact, 1e-5)
        assert seen == {("ieee", "ieee")} and settings() == ("tf32", "bf16")
        assert is_newer_setting or torch.get_float32_matmul_precision() == "medium"
    finally:
        torch.set_float32_matmul_precision("highest")
        backends[0].fp32_precision, backends[1].fp32_precision = before


def test_the_usual_layers_take_no_pass_to_check_them(monkeypatch):
    monkeypatch.delattr(factors, "observed")
    for name in ("strided", "attention", "positions first", "batch norm", "class token"):
        module, x, _ = COVERED[name]()
        assert_close(ns.empirical_kernel(module, x), kernel(module, x))


# Each leaves the shape of (points, 6) as it is, and is made of operations that a proof may pass.
MIXTURES = {
    "softmax": lambda h: h.softmax(0),
    "softmax from the end": lambda h: h.T.softmax(-1).T,
    "scrambled": lambda h: h + h.T.reshape(h.shape),
    "scrambled alone": lambda h: h.reshape(6, -1).T,
    "rotated": lambda h: torch.cat([h[1:], h[:1]]),
    "halves": lambda h: torch.cat([h, h.sin()]).reshape(-1, 2, 6).sum(1),
    "mean": lambda h: h - h.mean(0, keepdim=True),
    "product": lambda h: torch.ones(len(h), len(h)).to(h) @ h,
    "pairs": lambda h: (h[:, None] * h[None]).sin().sum(1),
    "layer norm": lambda h: functional.layer_norm(h.T, (len(h),)).T,
    "batch norm": lambda h: functional.batch_norm(h, None, None, training=True),
    "convolution": lambda h: (
        functional.conv1d(h.T[:, None], h.new_ones(1, 1, 3), padding=1)[:, 0].T
    ),
    "pooling": lambda h: functional.avg_pool2d(h[None], 3, 1, 1)[0],
}


@pytest.mark.parametrize("name", MIXTURES)
def test_points_that_mix_are_not_proved_apart(name):
    """A zero hides it from the trial, so only the proof stands between it and a wrong kernel."""
    module, x = around(lambda m, h: MIXTURES[name](h[:, :6]).tanh())
    module.last = nn.Linear(6, 2).double()
    weight = module.last.weight.detach().clone()
    nn.init.zeros_(module.last.weight)
    at_zero = gram_of(module, x)
    assert at_zero.has_rows
    module.last.weight.data = weight
    moved = at_zero.at([leaf.detach().numpy() for leaf in module.parameters()])
    assert_close(moved.matrix(), kernel(module, x))


def test_a_module_ignores_jaxs_mesh_and_refuses_its_devices(cpus):
    module, x = mlp(3, 8, 1), points(POINTS, 3)
    with jax.set_mesh(jax.make_mesh((4,), ("data",), devices=cpus)):
        assert_close(ns.empirical_kernel(module, x), kernel(module, x))
        with pytest.raises(ValueError, match="devices are JAX's"):
            ns.empirical_kernel(module, x, devices=cpus)
