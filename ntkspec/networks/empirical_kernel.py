"""`empirical_kernel`: the products of a finite network's gradients, on the host or traced."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import DTypeLike

from ntkspec.backend.arrays import Array, PyTree
from ntkspec.backend.precision import is_staging, is_traced, training_dtype, working_in
from ntkspec.boundary import arguments
from ntkspec.networks import factors, independence, inputs, libraries
from ntkspec.networks.building import build
from ntkspec.networks.linearisation import Linearisation
from ntkspec.networks.model import Options
from ntkspec.networks.network import Network
from ntkspec.networks.tangent_gram import TangentGram
from ntkspec.networks.trainable import Filter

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
) -> Array:
    """The products ∇f(x_i)·∇f(x2_j) of a finite network at its parameters. `x2` defaults to `x`.

    They tend to `ntk.gram(x, x2)`. The other arguments are those of `train`, and the gradients are
    in what it would train. If a point's output depends on the other points, each of `x` and `x2` is
    one batch.

    The weights of a dense layer that are used once cost little, since their gradients are never
    formed. Any other leaf goes through its Jacobian. The result is exact either way.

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
    model = libraries.adopt(network)
    options = Options(width=width, seed=seed, dtype=dtype, trainable=trainable)
    traced = is_staging() or is_traced(*jax.tree.leaves((network, x, x2)))
    if not traced:
        first = build(model, x, options)
        traced = first.is_traced  # The model may close over what is traced.
    if traced:
        first = build(model, x, dataclasses.replace(options, dtype=_traced_dtype(dtype)))
    networks = [first] if x2 is None else [first, first.on(x2, "x2")]
    c, last = first.layout.outputs, networks[-1]
    matrix = _traced(networks) if traced else _on_host(networks)
    return matrix if c == 1 else matrix.reshape(first.points, c, last.points, last.layout.outputs)


def _traced_dtype(dtype: DTypeLike | None) -> DTypeLike | None:
    """A trace cannot have float64 unless JAX has it throughout."""
    if jax.dtypes.canonicalize_dtype(np.float64) == np.float64:
        return dtype
    if dtype is not None and training_dtype(dtype) == np.float64:
        raise ValueError("dtype='float64' under jit, grad or vmap needs jax.enable_x64 around them")
    return np.float32


def _on_host(networks: list[Network]) -> np.ndarray:
    gram = TangentGram(networks)
    if len(networks) == 1:
        return gram.matrix()
    shape = networks[0].layout.size, networks[1].layout.size
    what = f"the empirical kernel of {networks[0].points:,} × {networks[1].points:,} points"
    arguments.require_memory(16 * shape[0] * shape[1], what, "use fewer")
    matrix = np.empty(shape)
    for rows in (part for part in gram.parts if part.start < shape[0]):
        for columns in (part for part in gram.parts if part.start >= shape[0]):
            matrix[rows, columns.start - shape[0] : columns.stop - shape[0]] = gram.block(
                rows, columns
            )
    return matrix


def _traced(networks: list[Network]) -> jax.Array:
    """By factors, if the points are independent. What is not proved is checked as it runs."""
    trained, fixed, dtype = networks[0].trained, networks[0].fixed, networks[0].dtype
    given = [jax.tree.map(jnp.asarray, inputs.cast(network.x, dtype)) for network in networks]

    def by_factors() -> jax.Array:
        pairs = zip(factors.jacobians_of(networks), given, strict=True)
        rows = [jacobian.at(trained, fixed, x) for jacobian, x in pairs]
        return factors.products(rows[0], rows[-1])

    def by_products() -> jax.Array:
        first, last = (
            Linearisation((networks[i],), [inputs.take(given[i], np.newaxis)], fixed)
            for i in (0, -1)
        )
        size = networks[0].layout.size

        @jax.checkpoint
        def row(index: jax.Array) -> jax.Array:
            return last.jvp(trained, first.vjp(trained, jnp.arange(size) == index))

        return jax.lax.map(row, jnp.arange(size), batch_size=min(ROWS_AT_ONCE, size))

    with working_in(dtype):
        unproved = [i for i, network in enumerate(networks) if not independence.is_proved(network)]
        if not unproved:
            return by_factors()
        if not all(networks[i].takes_one_point for i in unproved):
            return by_products()
        checks = [
            independence.agrees(networks[i], *jax.lax.stop_gradient((trained, fixed, given[i])))
            for i in unproved
        ]
        return jax.lax.cond(jnp.array(checks).all(), by_factors, by_products)
