"""`empirical_kernel`: the products of a finite network's gradients, on the host or traced."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from numpy.typing import DTypeLike

from ntkspec.backend import placement
from ntkspec.backend.arrays import Array, PyTree, to_host
from ntkspec.backend.precision import working_in
from ntkspec.boundary import memory
from ntkspec.models import libraries
from ntkspec.models.model import Filter, Options
from ntkspec.tangents import rows as algebra
from ntkspec.tangents.building import build
from ntkspec.tangents.gram import TangentGram
from ntkspec.tangents.jax.building import traced_or_not
from ntkspec.tangents.jax.jacobian import JaxJacobian
from ntkspec.tangents.jax.network import JaxNetwork, traceable
from ntkspec.tangents.network import Network

ROWS_AT_ONCE = 16  # of a traced kernel whose points interact


def empirical_kernel(
    network: object,
    x: PyTree,
    x2: PyTree = None,
    *,
    width: int | None = None,
    seed: int = 0,
    dtype: DTypeLike | None = None,
    trainable: Filter | None = None,
    devices: Sequence[jax.Device] | None = None,
) -> Array:
    """The products ∇f(x_i)·∇f(x2_j) of a finite network at its parameters. `x2` defaults to `x`.

    They tend to `ntk.gram(x, x2)`. The other arguments are those of `train`, and the gradients are
    in what it would train. If a point's output depends on the other points, each of `x` and `x2` is
    one batch. The network may also be a PyTorch module.

    The gradients of dense layers, convolutions and embeddings are kept as each layer's inputs and
    cotangents, within inner derivatives too, and memory does not grow as points × parameters. Any
    other leaf goes through its Jacobian. The result is exact either way.

    The points are shared among the `devices`. By default those are the devices of the current mesh,
    or else those over which the points or the parameters are sharded.

    Under `jax.jit`, `jax.grad` and `jax.vmap` the result is traced, and in JAX's own precision. All
    the points are then taken at once, and not in blocks of bounded memory.

    Returns:
        An array of shape (n, n2) for one output, and (n, c, n2, c) for c of them. A complex output
        counts as two: its real part, and then its imaginary part.

    Example:
        >>> net, x = ns.MLP(depth=1), ns.Sphere(2).sample(4)
        >>> bool(abs(ns.empirical_kernel(net, x, width=100_000) - net.ntk.gram(x)).max() < 0.1)
        True
        >>> ns.empirical_kernel(ns.MLP(depth=1, outputs=10), x, x[:3], width=16).shape
        (4, 10, 3, 10)
    """
    options = Options(width=width, seed=seed, dtype=dtype, trainable=trainable)
    with placement.sharing(devices, (network, x, x2)) as (mesh, given):
        return placement.automatically(functools.partial(_kernel, options, mesh), *given)


def _kernel(options: Options, mesh: Mesh | None, network: object, x: PyTree, x2: PyTree) -> Array:
    model = libraries.adopt(network)

    def make(options: Options) -> list[Network]:
        first = build(model, x, options)
        return [first] if x2 is None else [first, first.on(x2, "x2")]

    networks, is_traced = traced_or_not(make, options, given=(network, x, x2))
    first, last = networks[0].layout, networks[-1].layout
    matrix = _traced(list(map(traceable, networks))) if is_traced else _on_host(networks, mesh)
    if first.outputs == 1:
        return matrix
    return matrix.reshape(first.points, first.outputs, last.points, last.outputs)


def _on_host(networks: list[Network], mesh: Mesh | None) -> np.ndarray:
    gram = TangentGram(networks, mesh=mesh)
    if len(networks) == 1:
        return gram.matrix()
    shape = networks[0].layout.size, networks[1].layout.size
    what = f"the empirical kernel of {networks[0].points:,} × {networks[1].points:,} points"
    memory.require(16 * shape[0] * shape[1], what, "use fewer")
    matrix = np.empty(shape)
    for rows in (part for part in gram.parts if part.start < shape[0]):
        for columns in (part for part in gram.parts if part.start >= shape[0]):
            block = to_host(gram.block(rows, columns))
            matrix[rows, columns.start - shape[0] : columns.stop - shape[0]] = block
    return matrix


def _traced(networks: list[JaxNetwork]) -> jax.Array:
    """By factors, if the points are independent. What is not proved is checked as it runs."""
    trained, size = networks[0].trained, networks[0].layout.size

    def by_factors() -> jax.Array:
        rows = [part.rows(trained, part.points()) for part in parts]
        return jacobian.compute(algebra.gram if len(rows) == 1 else algebra.products, *rows)

    def by_products() -> jax.Array:
        @jax.checkpoint
        def row(index: jax.Array) -> jax.Array:
            return parts[-1].jvp(trained, parts[0].vjp(trained, jnp.arange(size) == index))

        return jax.lax.map(row, jnp.arange(size), batch_size=min(ROWS_AT_ONCE, size))

    with working_in(networks[0].dtype):
        jacobian = JaxJacobian.in_one_block(networks)
        parts = list(map(jacobian.part, range(len(networks))))
        verdicts = [network.is_pointwise_under_a_trace() for network in networks]
        if any(verdict is False for verdict in verdicts):
            return by_products()
        return jacobian.either(verdicts[0] & verdicts[-1], by_factors, by_products)
