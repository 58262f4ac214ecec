"""A JAX model and its PyTorch twin give the same result in every call."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch
from reference import assert_close
from torch_models import mlp, points, poisson

import ntkspec as ns

CIRCLE = ns.Sphere(1)


def apply(params, x):
    for weights, bias in zip(params[:-2:2], params[1:-2:2], strict=True):
        x = jnp.tanh(x @ weights.T + bias)
    return x @ params[-2].T + params[-1]


def leaves(module):
    return [leaf.detach().numpy().copy() for leaf in module.parameters()]


def twins(*sizes):
    module = mlp(*sizes)
    return module, (leaves(module), apply)


def twin_terms(terms):
    def second(params, x):
        return jax.vmap(jax.grad(jax.grad(lambda s: apply(params, s[None, None])[0, 0])))(x[:, 0])

    pairs = zip(terms.items(), (second, apply), strict=True)
    return {
        name: ns.Term(function, term.x.numpy(), term.y, weight=term.weight)
        for (name, term), function in pairs
    }


def assert_same(first, second, *names, within=1e-9):
    for name in names:
        assert_close(getattr(first, name), getattr(second, name), within)


def test_kernel_and_spectra():
    (module, twin), (x, _) = twins(2, 12, 12, 1), CIRCLE.grid(16)
    assert_close(ns.empirical_kernel(module, torch.tensor(x)), ns.empirical_kernel(twin, x))
    for call in (
        lambda net: ns.empirical_spectrum(net, CIRCLE, 3),
        lambda net: ns.sample_spectrum(net, x, top=3),
    ):
        assert_same(call(module), call(twin), "eigenvalues")


@pytest.mark.filterwarnings("ignore::ntkspec.TrainingWarning")
@pytest.mark.parametrize("recipe", [{"momentum": 0.5}, {"batch_size": 4, "weight_decay": 0.01}])
def test_forecast(recipe):
    (module, twin), x, y = twins(3, 12, 2), points(20, 3), points(20, 2)
    settings = {"test": (x[:5] + 1, y[:5]), "learning_rate": 0.02, "steps": 50, "center": False}
    own, other = (ns.forecast(net, x, y, **settings, **recipe) for net in (module, twin))
    assert_same(own, other, "losses", "test_losses", "max_learning_rate")
    assert_close(own.nonlinearity, other.nonlinearity, 1e-7)


def test_curvature_under_cross_entropy():
    (module, twin), x, labels = twins(3, 12, 4), points(40, 3), torch.randint(4, (40,))
    settings = {"loss": "cross_entropy", "max_points": 30}
    own, other = (ns.curvature(net, x, labels, **settings) for net in (module, twin))
    assert_same(own, other, "top", "trace", "top_error", "trace_error")


def test_monitor_and_forecast_along_a_run_of_adam():
    (module, twin), (x, _) = twins(2, 12, 1), CIRCLE.grid(32)
    y, params, inputs = CIRCLE.harmonic(2, x), twin[0], torch.tensor(x)
    in_torch, in_optax = torch.optim.Adam(module.parameters(), 0.01), optax.adam(0.01)
    own = ns.KernelMonitor(module, inputs, torch.tensor(y), domain=CIRCLE, max_degree=4)
    other = ns.KernelMonitor(twin, x, y, domain=CIRCLE, max_degree=4, optimizer=in_optax)
    with jax.enable_x64(True), jax.numpy_rank_promotion("allow"):
        state = in_optax.init(params)
        slope = jax.jit(jax.grad(lambda p: jnp.mean((apply(p, x)[:, 0] - y) ** 2) / 2))
        for step in range(7):
            if step % 3 == 0:
                own.record(step, module, in_torch)
                other.record(step, params, state)
            in_torch.zero_grad()
            ((module(inputs)[:, 0] - torch.tensor(y)).square().mean() / 2).backward()
            in_torch.step()
            updates, state = in_optax.update(slope(params), state)
            params = optax.apply_updates(params, updates)
    assert_same(own, other, "alignment", "drift", "eigenvalues")
    for name in ("top", "trace", "rate_over_limit"):
        assert np.isnan(getattr(own, name)[0])
        assert_close(getattr(own, name)[1:], getattr(other, name)[1:], 1e-3)
    settings = {"steps": 5, "center": False, "learning_rate": 1e-4}
    own = ns.forecast(module, inputs, y, adam_state=in_torch, **settings)
    other = ns.forecast((params, apply), x, y, optimizer=in_optax, adam_state=state, **settings)
    assert_close(own.losses - own.losses[0], other.losses - other.losses[0], 1e-3)


def test_equalize_and_its_loss():
    module, twin = twins(2, 12, 3)
    x = torch.cartesian_prod(*[torch.linspace(0, 1, 6).double()] * 2).reshape(6, 6, 2)
    y = points(6, 6, 3)
    with jax.enable_x64(True):
        own = ns.equalize(module, ns.Box(2), x.requires_grad_())
        other = ns.equalize(twin, ns.Box(2), x.detach().numpy())
        assert_same(own, other, "eigenvalues", "gains")
        outputs = module(x)
        in_jax = jax.value_and_grad(other.loss)
        value, slope = in_jax(jnp.array(outputs.detach().numpy()), y.numpy(), strength=0.3)
    loss = own.loss(outputs, y, strength=0.3)
    assert_close(loss.item(), value)
    assert_close(torch.autograd.grad(2 * loss, outputs)[0], 2 * np.asarray(slope))


@pytest.mark.parametrize(("width", "batch_size"), [(12, None), (3, None), (12, 8)])
def test_terms(width, batch_size):
    module, terms = mlp(1, width, width, 1), poisson()
    both = (module, terms), (leaves(module), twin_terms(terms))
    settings = {"steps": 3, "balance": width > 3, "batch_size": batch_size, "progress": False}
    own, other = (ns.gauss_newton(*given, test=given[1], **settings) for given in both)
    assert own.engine == other.engine == ("kernel" if width > 3 else "parameters")
    assert_same(own, other, "losses", "test_losses", "kernel_drift", "nonlinearity", within=1e-6)
    for found, wanted in zip(leaves(own.params), other.params, strict=True):
        assert_close(found, wanted, 1e-6)
    if width > 3 and batch_size is None:
        assert_close(*(list(ns.balance(*given).values()) for given in both))
        assert_same(*(ns.curvature(*given) for given in both), "top", "trace")
        forecasts = (ns.forecast(*given, learning_rate=1e-3, steps=5) for given in both)
        assert_same(*forecasts, "losses", "max_learning_rate")
