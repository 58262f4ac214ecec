"""Whether a model gives each point the outputs and gradients that it would get alone."""

import functools
import itertools
from collections.abc import Callable
from typing import TYPE_CHECKING, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from ntkspec.backend import programs
from ntkspec.backend.arrays import Array, Leaves, PyTree
from ntkspec.backend.precision import working_in
from ntkspec.networks import inputs
from ntkspec.networks.point_axes import keeps_points_apart

if TYPE_CHECKING:
    from ntkspec.networks.jax_network import JaxNetwork
    from ntkspec.networks.network import Network

# Whether it is so: known now, or found as a trace runs.
Verdict: TypeAlias = bool | jax.Array

# Outputs and gradients may change by this many roundings when their points are alone.
ROUNDINGS_ALLOWED = 1000
LARGEST_SHARE_ALLOWED = 0.02
JOLT = 0.3  # of a leaf's size, or itself for a leaf of zeros


def is_proved(network: "JaxNetwork", of_gradients: bool = True) -> bool:
    """Whether the traces show it, for all parameters. They do for the usual layers."""
    if network.model.is_pointwise or network.points == 1:
        return True
    if not network.takes_one_point:
        return False
    many, one = network.trace, network.trace_on(points=1)
    if not keeps_points_apart(many, one, network.points):
        return False
    # A custom rule shows only in the derivative's trace.
    if not (of_gradients and network.operations("custom_jvp")):
        return True
    with working_in(network.dtype):
        many, one = (_differentiated(trace, len(network.trained)) for trace in (many, one))
    return keeps_points_apart(many, one, network.points)


def _differentiated(trace: core.ClosedJaxpr, trained: int) -> core.ClosedJaxpr:
    def tangents(*leaves: jax.Array) -> PyTree:
        own, others = leaves[:trained], leaves[trained:]
        return jax.jvp(lambda *moved: core.jaxpr_as_fun(trace)(*moved, *others), own, own)

    return programs.trace_of(tangents, *programs.arguments_of(trace))[0]


def is_observed(network: "JaxNetwork", most: int) -> bool:
    """Whether it is so on all the network's points, of which `most` can be taken at once."""
    if not (network.takes_one_point and network.takes(min(most, network.points))):
        return False
    blocks = blocks_to_try(network.points, most)
    check = programs.reusable(functools.partial(agrees, network))
    x = inputs.cast(network.x, network.dtype)
    with working_in(network.dtype):
        return all(check(network.trained, network.fixed, inputs.take(x, own)) for own in blocks)


def blocks_to_try(points: int, most: int) -> np.ndarray:
    """If one block cannot hold the points, they are taken in their order and then shuffled, since
    those that interact may be neighbours or far apart."""
    order, size = np.arange(points), min(most, points)
    if size < points:
        order = np.append(order, np.random.default_rng(0).permutation(points))
    return np.resize(order, (-(-len(order) // size), size))


def share_allowed(network: "Network") -> float:
    """By how much of its size a result may differ, if it is computed in another way."""
    return min(ROUNDINGS_ALLOWED * network.rounding, LARGEST_SHARE_ALLOWED)


def under_a_trace(network: "JaxNetwork") -> Verdict:
    """Whether it is so, under the caller's own jit, vmap or grad. What is not proved is checked."""
    if is_proved(network):
        return True
    if not network.takes_one_point:
        return False
    given = network.trained, network.fixed, network.traced_inputs()
    return agrees(network, *jax.lax.stop_gradient(given))


def either(
    verdict: Verdict, apart: Callable[[], jax.Array], together: Callable[[], jax.Array]
) -> jax.Array:
    """The first if the points can be taken apart, and else the second."""
    if isinstance(verdict, bool):
        return apart() if verdict else together()
    return jax.lax.cond(verdict, apart, together)


def agrees(network: "JaxNetwork", trained: Leaves, fixed: Leaves, x: PyTree) -> jax.Array:
    """Whether the outputs and a random Jᵀ u on a batch are those of its points alone. To be traced.

    It is tried at the parameters and at random ones near them, since a zero would hide what lies
    behind it.
    """

    def together(own: Leaves) -> jax.Array:
        return network.apply(own, fixed, x)

    def apart(own: Leaves) -> jax.Array:
        points = jax.tree.map(lambda leaf: leaf[:, None], x)
        return jax.vmap(functools.partial(network.at_point, own, fixed))(points)

    shapes = [(inputs.count(x), network.layout.outputs), *(leaf.shape for leaf in trained)]
    u, *noise = _random_arrays(shapes, network.dtype)
    share = share_allowed(network)

    def agrees_after(jolt: jax.Array) -> jax.Array:
        moved = [
            leaf + (jolt * _size(leaf) * own).astype(leaf.dtype)
            for leaf, own in zip(trained, noise, strict=True)
        ]
        (outputs, backward), (alone, backward_alone) = (
            jax.vjp(together, moved),
            jax.vjp(apart, moved),
        )
        return _are_close(outputs, alone, share) & _are_close(backward(u), backward_alone(u), share)

    return jax.lax.map(agrees_after, jnp.array([0, JOLT], network.dtype)).all()


def _random_arrays(shapes: list[tuple[int, ...]], dtype: np.dtype) -> list[jax.Array]:
    """From one draw, since each takes long to compile."""
    ends = list(itertools.accumulate(int(np.prod(shape)) for shape in shapes))
    parts = jnp.split(jax.random.uniform(jax.random.key(0), (ends[-1],), dtype, -1, 2), ends[:-1])
    return [part.reshape(shape) for part, shape in zip(parts, shapes, strict=True)]


def _size(leaf: Array) -> jax.Array:
    largest = jnp.abs(leaf).max(initial=0)
    return jnp.where(largest > 0, largest, 1)


def _are_close(first: PyTree, second: PyTree, share: float) -> jax.Array:
    """Entries that are not finite count as 0, and so must be such in both."""
    both = jax.tree.map(lambda a: jnp.where(jnp.isfinite(a), a, 0), (first, second))
    gaps = jax.tree.map(jnp.subtract, *both)
    gap, size = (
        jnp.array([jnp.abs(leaf).max(initial=0) for leaf in jax.tree.leaves(tree)]).max()
        for tree in (gaps, both[0])
    )
    return gap <= share * size
