"""The mean of a tangent kernel's diagonal, without the rest of it."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from ntkspec.backend.arrays import Leaves
from ntkspec.networks import factors, independence, inputs
from ntkspec.networks.linearisation import Linearisation

PROBES = 64  # passes back, where the rows cannot be taken point by point
# Gradients that are squared as soon as they are made are fastest if they stay in the cache.
ENTRIES_AT_ONCE = 2**20


def mean_diagonals(
    linearisation: Linearisation, trained: Leaves, are_pointwise: Sequence[independence.Verdict]
) -> jax.Array:
    """For each network, the mean of ‖∇f‖² over its rows. To be traced.

    It is exact for points that do not interact and have up to `PROBES` outputs, and for any network
    with no more rows than that. Otherwise its standard error is at most √(2 / `PROBES`) of it.
    """
    means = []
    for own, is_pointwise in zip(linearisation.parts(), are_pointwise, strict=True):
        layout = own.networks[0].layout
        trace = independence.either(
            is_pointwise if layout.outputs <= PROBES else False,
            functools.partial(_trace_by_points, own, trained),
            functools.partial(_trace_by_probes, own, trained),
        )
        means.append(trace / layout.size)
    return jnp.stack(means)


def _trace_by_points(own: Linearisation, trained: Leaves) -> jax.Array:
    (network,), (x,) = own.networks, own.points()
    (jacobian,) = factors.jacobians_of([network])
    most = max(1, ENTRIES_AT_ONCE // (jacobian.entries * network.layout.outputs))
    blocks, _ = inputs.in_blocks(x, min(most, network.block_size(network.points)))
    squares = jax.lax.map(lambda x: factors.squares(jacobian.at(trained, own.fixed, x)), blocks)
    return squares.ravel()[: network.layout.size].sum()


def _trace_by_probes(own: Linearisation, trained: Leaves) -> jax.Array:
    """Hutchinson's estimate. Each probe has its own rows, so only those can disturb each other."""
    size = own.networks[0].layout.size
    rng = np.random.default_rng(0)
    signs, owners = rng.choice([-1, 1], size), rng.permutation(size) % PROBES

    def part(probe: jax.Array) -> jax.Array:
        gradient = own.vjp(trained, jnp.where(owners == probe, signs, 0))
        return jnp.stack([jnp.vdot(leaf, leaf).real for leaf in gradient]).sum()

    return jax.lax.map(part, jnp.arange(min(size, PROBES))).sum()
