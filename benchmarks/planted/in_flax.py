"""Cases in Flax Linen, trained by optax."""

import functools
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax.traverse_util import flatten_dict, unflatten_dict

import ntkspec as ns
from benchmarks.planted import case as cases
from benchmarks.planted.case import Case, Framework, Loop, Parameters
from benchmarks.planted.tasks import Op, Task

FUNCTIONS = {
    "relu": nn.relu,
    "gelu": nn.gelu,
    "tanh": nn.tanh,
    "sine": lambda x: jnp.sin(cases.SINE_FREQUENCY * x),
    "flatten": lambda x: x.reshape(len(x), -1),
    "mean": lambda x: x.mean(axis=1),
    "cut": jax.lax.stop_gradient,
    "round": lambda x: jnp.round(16 * x) / 16,
    "root": lambda x: x + 0.01 * jnp.sqrt(abs(x) + x),
}


class Net(nn.Module):
    ops: tuple[Op, ...]
    extra: tuple[int, Op] | None = None

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        for position, op in enumerate(self.ops):
            if op.kind == "keep":
                kept = x
            else:
                x = x + kept if op.kind == "add" else self.layer(op, cases.layer_name(position), x)
            if self.extra and self.extra[0] == position:
                x = FUNCTIONS[self.extra[1].kind](x)
        return x

    @nn.nowrap
    def layer(self, op: Op, name: str, x: jax.Array) -> jax.Array:
        match op.kind:
            case "dense":
                return nn.Dense(op.size, name=name)(x)
            case "conv":
                return nn.Conv(op.size, (3, 3), op.stride, name=name)(x)
            case "batch_norm":
                return nn.BatchNorm(use_running_average=False, name=name)(x)
            case "layer_norm":
                return nn.LayerNorm(name=name)(x)
            case "attention":
                return nn.MultiHeadDotProductAttention(op.size, name=name)(x)
            case "positions":
                return x + self.param(name, nn.initializers.normal(0.1), (1, *x.shape[1:]))
            case "fourier":
                phases = x @ cases.fourier_matrix(x.shape[1], op.size)
                return jnp.concatenate([jnp.sin(phases), jnp.cos(phases)], axis=1)
        return FUNCTIONS[op.kind](x)


def _outputs(net: Net, frequency: Any, params: Any, x: jax.Array) -> jax.Array:
    """Batch statistics are always the batch's own, held-out points too."""
    return net.apply({"params": params}, frequency * x, mutable=["batch_stats"])[0]


def _residual(u: Callable, reaction: float, scale: Any, params: Any, x: jax.Array) -> jax.Array:
    hessians = jax.vmap(jax.hessian(lambda point: u(params, point[None])[0, 0]))(x)
    return scale**2 * jnp.trace(hessians, axis1=1, axis2=2)[:, None] + reaction * u(params, x)


def _loss(outputs: jax.Array, y: jax.Array) -> jax.Array:
    if jnp.issubdtype(y.dtype, jnp.integer):
        return optax.softmax_cross_entropy_with_integer_labels(outputs, y).mean()
    return optax.l2_loss(outputs, y).mean()


@functools.cache
def _compiled(task: Task, extra: tuple[int, Op] | None) -> tuple[Any, Callable, Callable]:
    """The optimiser, a step and the outputs. All that a fault changes but `extra` is an array."""
    net = Net(task.ops, extra)
    adam = optax.adam(optax.cosine_decay_schedule(task.learning_rate, task.steps))

    def loss(params: Any, batch: Any, frequency: Any, scale: Any, weights: Any) -> jax.Array:
        u = functools.partial(_outputs, net, frequency)
        if task.equation is None:
            return _loss(u(params, batch[0]), batch[1])
        inside = functools.partial(_residual, u, task.equation.reaction, scale)
        terms = {"inside": inside, "edge": u}
        return sum(weights[n] * _loss(terms[n](params, x), y) for n, (x, y) in batch.items())

    def step(params: Any, state: Any, *given: Any) -> tuple[Any, Any]:
        updates, state = adam.update(jax.grad(loss)(params, *given), state)
        return optax.apply_updates(params, updates), state

    return adam, jax.jit(step), jax.jit(functools.partial(_outputs, net))


@functools.cache
def _init(task: Task) -> Callable:
    return jax.jit(Net(task.ops).init)


def _on_host(params: Any) -> Parameters:
    return {name: np.array(leaf) for name, leaf in flatten_dict(params, sep="/").items()}


class Flax(Framework):
    name = "Flax"

    def default_parameters(self, task: Task, seed: int) -> Parameters:
        return _on_host(_init(task)(jax.random.key(seed), task.data().x[:2])["params"])

    def loop(self, case: Case) -> Loop:
        adam, step, outputs = _compiled(case.task, case.extra)
        params, (x, y, x_test, _) = unflatten_dict(case.parameters, sep="/"), case.data
        state, terms = adam.init(params), case.task.equation and case.terms()
        settings = float(case.frequency), float(np.mean(case.inputs.scale)), case.term_weights

        def take_step(rows: np.ndarray | slice) -> Any:
            nonlocal params, state
            params, state = step(params, state, terms or (x[rows], y[rows]), *settings)
            return params

        def result() -> tuple[Parameters, np.ndarray]:
            return _on_host(params), np.asarray(outputs(settings[0], params, x_test))

        return Loop(take_step, result)

    def arguments(self, case: Case) -> tuple[tuple, dict[str, Any]]:
        task, params = case.task, unflatten_dict(case.parameters, sep="/")
        u = functools.partial(_outputs, Net(task.ops, case.extra), case.frequency)
        if task.equation is None:
            loss = "cross_entropy" if case.is_classifier else "squared"
            return ((params, u), *case.data[:2]), {"loss": loss, "batch_size": task.batch_size}
        scale = float(np.mean(case.inputs.scale))
        inside = functools.partial(_residual, u, task.equation.reaction, scale)
        functions = {"inside": inside, "edge": u}
        terms = {
            name: ns.Term(functions[name], x, y, weight=case.term_weights[name])
            for name, (x, y) in case.terms().items()
        }
        return (params, terms), {}
