"""Sums over a tangent kernel's diagonal, without the rest of it."""

import functools
from collections.abc import Sequence
from types import ModuleType

import jax
import jax.numpy as jnp
import numpy as np

from ntkspec.backend.arrays import Array, Leaves, PyTree
from ntkspec.networks import factors, independence, inputs
from ntkspec.networks.traced import Traced

PROBES = 64  # passes back, where the rows cannot be taken point by point
# Gradients that are squared as soon as they are made are fastest if they stay in the cache.
ENTRIES_AT_ONCE = 2**20


def mean_diagonals(
    traced: Traced, trained: Leaves, are_pointwise: Sequence[independence.Verdict]
) -> jax.Array:
    """For each network, the mean of ‖∇f‖² over its rows. To be traced.

    It is exact for points that do not interact and have up to `PROBES` outputs, and for any network
    with no more rows than that. Otherwise its standard error is at most √(2 / `PROBES`) of it.
    """
    means = []
    for own, is_pointwise in zip(traced.parts(), are_pointwise, strict=True):
        layout = own.networks[0].layout
        trace = independence.either(
            is_pointwise if layout.outputs <= PROBES else False,
            functools.partial(_trace_by_points, own, trained),
            functools.partial(_trace_by_probes, own, trained),
        )
        means.append(trace / layout.size)
    return jnp.stack(means)


def squares_by_point(
    own: Traced,
    trained: Leaves,
    cotangents: Array | None = None,
    preconditioner: Leaves | None = None,
) -> jax.Array:
    """uᵀ J P Jᵀ u within each point of one network whose points do not interact. To be traced.

    The `cotangents` u and the result have the shapes (points, k, outputs) and (points, k). By
    default they are the unit vectors, which give the kernel's diagonal.
    """
    (network,), (x,) = own.networks, own.points()
    (jacobian,) = factors.jacobians_of([network], factored=preconditioner is None)
    count = network.layout.outputs if cotangents is None else cotangents.shape[1]
    most = max(1, ENTRIES_AT_ONCE // (jacobian.entries * count))
    blocks, _ = inputs.in_blocks((x, cotangents), min(most, network.block_size(network.points)))

    def on_block(block: tuple[PyTree, jax.Array | None]) -> jax.Array:
        rows = jacobian.at(trained, own.fixed, block[0], cotangents=block[1])
        if preconditioner is None:
            return factors.squares(rows)
        parts = (jnp.tile(p.real.ravel(), 2 if jnp.iscomplexobj(p) else 1) for p in preconditioner)
        return rows.whole**2 @ jnp.concatenate(list(parts))

    return jax.lax.map(on_block, blocks).reshape(-1, count)[: network.points]


def squares_by_probe(
    own: Traced, trained: Leaves, cotangents: Array, preconditioner: Leaves | None = None
) -> jax.Array:
    """The same over all the points together, for any network, as (1, k)."""

    def of_one(values: jax.Array) -> jax.Array:
        gradient = own.vjp(trained, values.ravel())
        scales = [1] * len(gradient) if preconditioner is None else preconditioner
        pairs = zip(gradient, scales, strict=True)
        return jnp.stack([jnp.vdot(leaf, scale * leaf).real for leaf, scale in pairs]).sum()

    return jax.lax.map(of_one, jnp.moveaxis(cotangents, 1, 0))[None]


def _trace_by_points(own: Traced, trained: Leaves) -> jax.Array:
    return squares_by_point(own, trained).sum()


def _trace_by_probes(own: Traced, trained: Leaves) -> jax.Array:
    return squares_by_probe(own, trained, probes_of(own.networks[0].layout.size, jnp)[None]).sum()


def probes_of(size: int, xp: ModuleType) -> Array:
    """For Hutchinson's estimate. Each has its own rows, so only those can disturb each other."""
    rng = np.random.default_rng(0)
    signs, owners = rng.choice([-1, 1], size), rng.permutation(size) % PROBES
    return xp.where(owners[None] == xp.arange(min(size, PROBES))[:, None], signs[None], 0)
