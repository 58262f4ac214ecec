"""What users bring: it gets the right kernel or an error with the way out, and is never changed."""

import collections
import copy
import subprocess
import sys
import warnings

import jax
import numpy as np
import optax
import pytest
import torch
from reference import assert_close
from torch import nn
from torch_models import (
    CASES,
    Cube,
    Lambda,
    around,
    by_products,
    derivative,
    kernel,
    mlp,
    points,
)

import ntkspec as ns


class Once(Cube):
    backward = staticmethod(torch.autograd.function.once_differentiable(Cube.backward))


class InNumPy(Cube):
    @staticmethod
    def backward(context, cotangent):
        return torch.tensor(Cube.backward(context, cotangent).detach().numpy())


class HalfInNumPy(Cube):
    @staticmethod
    def backward(context, cotangent):
        return (Cube.backward(context, cotangent) + InNumPy.backward(context, cotangent)) / 2


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(
    ("layer", "name"),
    [
        (Lambda(lambda _, h: Once.apply(h)), "Once, in the layer 'inner' \\(Lambda\\)"),
        (Lambda(lambda _, h: InNumPy.apply(h)), "InNumPy, in the layer 'inner'"),
        (Lambda(lambda _, h: h + HalfInNumPy.apply(h)), "HalfInNumPy, in the layer 'inner'"),
        (nn.Hardsigmoid(), "Hardsigmoid, in the layer 'inner' \\(Hardsigmoid\\)"),
    ],
)
def test_a_layer_without_a_second_derivative_is_named(layer, name, dtype):
    module, x = around(lambda m, h: m.inner(Cube.apply(h)).tanh(), inner=layer)
    wanted = kernel(module, x)
    with pytest.raises(ValueError, match=f"^{name}.* has no second derivative"):
        ns.curvature(module.to(dtype), x, points(9, 2))
    assert_close(ns.empirical_kernel(module, x), wanted, 1e-4)  # Its rows need only the first.


def test_a_missing_second_derivative_is_named_once_a_zero_no_longer_hides_it():
    module, x = around(lambda m, h: InNumPy.apply(h))
    nn.init.zeros_(module.last.weight)
    watch = ns.KernelMonitor(module, x, points(9, 2))
    watch.record(0, module)
    nn.init.normal_(module.last.weight)
    with pytest.raises(ValueError, match="InNumPy, in the module"):
        watch.record(1, module)
    assert watch.steps.tolist() == [0]


def test_graphs_that_would_lose_gradients_are_refused():
    def reentrant(module, hidden):
        return torch.utils.checkpoint.checkpoint(module.inner, hidden, use_reentrant=True)

    with pytest.raises(ValueError, match="use_reentrant=False"):
        ns.empirical_kernel(*around(reentrant, inner=mlp(8, 8)))
    module, x = around(lambda m, h: Once.apply(h))
    plain = mlp(3, 4, 1)
    for own, function, message in [
        (module, lambda m, x: derivative(m(x), x), "once_differentiable"),
        (plain, lambda m, x: torch.autograd.grad(m(x).sum(), x)[0], "create_graph=True"),
        (plain, lambda _, x: plain(x), "use the module that it is handed"),
    ]:
        with pytest.raises(ValueError, match=f"term 'own'.*{message}"):
            ns.balance(own, {"own": ns.Term(function, x)})


def snapshot(module):
    tensors = [*module.parameters(), *module.buffers()]
    return (
        [(id(a), a.data_ptr(), a.dtype, a.requires_grad, a.tolist()) for a in tensors],
        [None if a.grad is None else a.grad.tolist() for a in tensors],
        [layer.training for layer in module.modules()],
        torch.get_rng_state().tolist(),
        (torch.backends.cudnn.enabled, torch.backends.mha.get_fastpath_enabled()),
    )


@pytest.mark.parametrize("layer", [nn.Dropout(0.5), nn.BatchNorm1d(8)])
def test_training_mode_is_refused_where_it_cannot_be_right_and_nothing_changes(layer):
    module, x = around(lambda m, h: m.inner(h).tanh(), inner=layer)
    y = points(9, 2)
    module(x).sum().backward()
    module.first.bias.requires_grad_(False)
    before = snapshot(module)
    with pytest.raises(ValueError, match="forecast cannot be right for a network in training mode"):
        ns.forecast(module, x, y, steps=3)
    ns.empirical_kernel(module, x)
    assert snapshot(module) == before
    module.inner.eval()
    before, given = snapshot(module), x.clone()
    ns.empirical_kernel(module, x, dtype="float32")
    ns.forecast(module, x, y, steps=3, learning_rate=1e-3)
    trained = ns.gauss_newton(module, x, y, steps=2, progress=False).params
    ns.KernelMonitor(module, x, y).record(0, trained)
    assert snapshot(module) == before and torch.equal(x, given) and not x.requires_grad
    assert snapshot(trained)[2] == before[2] and not trained.first.bias.requires_grad


def test_noise_in_inference_mode_is_refused():
    module, x = around(lambda m, h: h + torch.randn_like(h))
    with pytest.raises(ValueError, match="draws random numbers"):
        ns.forecast(module.eval(), x, points(9, 2), steps=3)


@pytest.mark.parametrize(
    "mode", [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu", torch.bfloat16)]
)
def test_whatever_the_callers_mode(mode):
    module, x = CASES["cnn with batch norm"]()
    module, x, y = module.float(), x.float(), points(9, 3)
    wanted = kernel(module, x)
    first = ns.gauss_newton(module, x, y, steps=1, progress=False).losses
    with mode():
        assert_close(ns.empirical_kernel(module, x + 0), wanted, 1e-5)
        assert_close(by_products(module, x, len(wanted)), wanted, 1e-5)
        assert_close(ns.curvature(module, x, y).trace, np.trace(wanted) / 9, 1e-5)
        run = ns.gauss_newton(module, x, y, steps=1, progress=False)
        trained = run.params
    assert_close(run.losses, first)
    trained(x).sum().backward()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_is_widened(dtype):
    module, x = mlp(3, 8, 1).to(dtype), points(9, 3).to(dtype)
    wanted = kernel(copy.deepcopy(module).double(), x.double())
    assert_close(ns.empirical_kernel(module, x), wanted, 1e-6)
    assert_close(ns.empirical_kernel(module, x, dtype=torch.float64), wanted)
    assert module[0].weight.dtype == dtype


def test_its_own_dtype_is_kept():
    module, x = Lambda(lambda m, x: m.net(x.float()), net=mlp(3, 8, 1).float()), points(9, 3)
    assert_close(ns.empirical_kernel(module, x), kernel(module, x), 1e-6)


def _old_weight_norm(module):
    nn.utils.weight_norm(module[0])
    return module


@pytest.mark.parametrize(
    "wrap",
    [
        lambda module: torch.compile(module, backend="aot_eager"),
        torch.jit.script,
        nn.DataParallel,
        _old_weight_norm,
    ],
)
def test_wrapped_modules(wrap):
    module, x = mlp(3, 8, 2), points(9, 3)
    with warnings.catch_warnings(action="ignore"):  # Some of these are deprecated.
        wrapped = wrap(module)
        wrapped(x)
    wanted = kernel(module, x)
    assert_close(ns.empirical_kernel(wrapped, x), wanted)
    assert_close(by_products(wrapped, x, len(wanted)), wanted)


def test_inputs_in_any_spelling():
    module, (tokens, padding) = CASES["transformer"]()
    wanted = kernel(module, (tokens, padding))
    named = {"tokens": tokens, "padding": padding}
    whole = Lambda(lambda m, batch: m.net(**batch), net=module)
    whole.forward = type(whole.forward)(lambda m, batch: m.net(**batch), whole)
    for own, x in [
        (module, named),
        (module, collections.UserDict(named)),
        (module, [tokens.int().numpy(), padding.numpy()]),
        (module, (tokens.double(), padding)),
        (whole, named),
    ]:
        assert_close(ns.empirical_kernel(own, x), wanted)
    module, x = mlp(2, 4, 1), torch.randint(5, (9, 2))
    for own in (x, x.tolist(), x.to(torch.uint8), x.float().requires_grad_(), jax.numpy.array(x)):
        assert_close(ns.empirical_kernel(module, own), kernel(module, x.double()))


def test_a_tuple_of_tensors_that_are_in_a_graph():
    module = Lambda(lambda m, x, t: m.net(torch.cat([x, t], 1)), net=mlp(2, 4, 1))
    x = points(9, 1).requires_grad_(), 2 * points(9, 1).requires_grad_()
    wanted, y = kernel(module, x), module(*x) + 1
    assert_close(ns.empirical_kernel(module, x), wanted)
    assert_close(ns.empirical_kernel(module, list(x), list(x)), wanted)
    assert_close(ns.forecast(module, x, y, steps=0, test=(x, y), center=False).test_losses, [0.5])


def test_trainable_takes_the_place_of_requires_grad():
    module, x = CASES["cnn with batch norm"]()
    found = ns.empirical_kernel(module, x, trainable=lambda path, leaf: path.startswith("1."))
    module.requires_grad_(False)[1].requires_grad_(True)
    assert_close(found, kernel(module, x))


def test_what_optax_would_train_is_refused():
    module, x, circle = mlp(2, 4, 1), points(9, 2), ns.Sphere(1)
    settings = {"optimizer": optax.sgd(0.1), "steps": 3}
    for call in [
        lambda: ns.train(module, x, points(9), **settings),
        lambda: ns.train(module, {"fit": ns.Term(lambda m, x: m(x), x)}, **settings),
        lambda: ns.sweep(module, circle, [1, 2], **settings),
        lambda: ns.measure_decay(module, circle, [1, 2]),
        lambda: jax.jit(lambda x: ns.empirical_kernel(module, x))(x.numpy()),
        lambda: jax.jit(lambda: ns.empirical_kernel(module, x))(),
    ]:
        with pytest.raises(TypeError, match="optax's loops. Train it in your own loop"):
            call()


def test_other_bad_input():
    module, x, y = mlp(2, 4, 1), points(9, 2), points(9)
    pair = Lambda(lambda m, x: (m.net(x), x), net=module)
    scaled = Lambda(lambda m, x: m.nu * m.net(x), net=module, nu=torch.ones(1, requires_grad=True))
    term = {"fit": ns.Term(lambda m, x: m(x), x)}
    for call, message in [
        (lambda: ns.empirical_kernel(scaled, x), "not among its parameters: register it"),
        (lambda: ns.empirical_kernel(pair, x), "output is a tuple"),
        (lambda: ns.empirical_kernel(nn.LazyLinear(3), x), "weight has no values yet"),
        (lambda: ns.empirical_kernel(nn.Linear(2, 1, device="meta"), x), "no values yet"),
        (lambda: ns.empirical_kernel(nn.Tanh(), x), "no parameter of the module is trained"),
        (lambda: ns.empirical_kernel(module, x, width=3), "width applies to built-in"),
        (lambda: ns.empirical_kernel(module, x / 0), "x holds NaN or inf"),
        (lambda: ns.balance({"net": module}, term), "pass one torch.nn.Module"),
        (lambda: ns.balance(module, {"all": ns.Term(lambda m, x: m(x).sum(), x)}), "torch.vmap"),
        (
            lambda: ns.forecast(module, x, y, steps=1, devices=jax.devices()[:1]),
            "devices are JAX's",
        ),
        (lambda: ns.KernelMonitor(module, x, y).record(0, module.state_dict()), "module itself"),
        (
            lambda: ns.KernelMonitor(module, x, y).record(0, mlp(2, 5, 1)),
            "has leaves of the shapes",
        ),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            call()


def test_torch_is_not_imported_for_a_user_of_jax():
    program = """
import sys, numpy as np, optax, ntkspec as ns
x, _ = ns.Sphere(1).grid(16)
net = (np.ones(2), lambda w, x: x @ w)
state = optax.adam(0.1).update(np.ones(2), optax.adam(0.1).init(np.ones(2)))[1]
ns.curvature(net, x, x[:, 0], optimizer=optax.adam(0.1), adam_state=state)
ns.equalize(net, ns.Sphere(1), x).loss(x[:, 0], 0)
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", program], check=True)
