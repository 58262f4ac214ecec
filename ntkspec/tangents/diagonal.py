"""Sums over a tangent kernel's diagonal, without the rest of it. All can be traced."""

import functools
from collections.abc import Sequence

import numpy as np
from array_api_compat import array_namespace

from ntkspec.backend.arrays import AnyArray, Leaves, PyTree, placed_like
from ntkspec.tangents import rows
from ntkspec.tangents.jacobian import Jacobian, Verdict

PROBES = 64  # passes back, where the rows cannot be taken point by point
# Gradients that are squared as soon as they are made are fastest if they stay in the cache.
ENTRIES_AT_ONCE = 2**21


def mean_diagonals(
    jacobian: Jacobian, trained: Leaves, are_pointwise: Sequence[Verdict]
) -> AnyArray:
    """For each network, the mean of ‖∇f‖² over its rows.

    It is exact for points that do not interact and have up to `PROBES` outputs, and for any network
    with no more rows than that. Otherwise its standard error is at most √(2 / `PROBES`) of it.
    """
    means = []
    for position, is_pointwise in enumerate(are_pointwise):
        part, layout = jacobian.part(position), jacobian.networks[position].layout
        trace = jacobian.either(
            is_pointwise if layout.outputs <= PROBES else False,
            functools.partial(_trace_by_points, part, trained),
            functools.partial(_trace_by_probes, part, trained),
        )
        means.append(trace / layout.size)
    return array_namespace(*means).stack(means)


def squares_by_point(
    jacobian: Jacobian,
    trained: Leaves,
    cotangents: AnyArray | None = None,
    preconditioner: Leaves | None = None,
) -> AnyArray:
    """uᵀ J P Jᵀ u within each point of one network whose points do not interact.

    The `cotangents` u and the result have the shapes (points, k, outputs) and (points, k). By
    default they are the unit vectors, which give the kernel's diagonal.
    """
    (network,) = jacobian.networks
    count = network.layout.outputs if cotangents is None else cotangents.shape[1]
    most = max(1, ENTRIES_AT_ONCE // (jacobian.row_shapes().entries * count))

    def on_block(x: PyTree, u: AnyArray | None) -> AnyArray:
        return rows.squares(jacobian.rows(trained, x, u), preconditioner).reshape(-1, count)

    most = min(most, network.block_size(network.points))
    return jacobian.in_blocks(on_block, (jacobian.points(), cotangents), most)


def squares_by_probe(
    jacobian: Jacobian, trained: Leaves, cotangents: AnyArray, preconditioner: Leaves | None = None
) -> AnyArray:
    """The same over all the points together, for any network, as (1, k)."""
    xp = array_namespace(cotangents)

    def of_one(values: AnyArray) -> AnyArray:
        gradient = jacobian.vjp(trained, values.reshape(-1))
        pairs = zip(gradient, preconditioner or [1] * len(gradient), strict=True)
        squares = [xp.sum(xp.abs(leaf * scale**0.5) ** 2) for leaf, scale in pairs]
        return xp.sum(xp.stack(squares), axis=0, keepdims=True)

    return jacobian.in_blocks(of_one, (xp.moveaxis(cotangents, 1, 0),), most=1)[None]


def _trace_by_points(jacobian: Jacobian, trained: Leaves) -> AnyArray:
    return squares_by_point(jacobian, trained).sum()


def _trace_by_probes(jacobian: Jacobian, trained: Leaves) -> AnyArray:
    """Hutchinson's estimate. Each probe has its own rows, so only those can disturb each other."""
    size, rng = jacobian.networks[0].layout.size, np.random.default_rng(0)
    drawn = rng.choice([-1, 1], size), rng.permutation(size) % PROBES, np.arange(min(size, PROBES))
    signs, owners, probes = (placed_like(trained[0].real, array) for array in drawn)
    cotangents = signs[None] * (owners[None] == probes[:, None])
    return squares_by_probe(jacobian, trained, cotangents[None]).sum()
