"""`balance`: weights under which the terms of a loss converge together."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np
from array_api_compat import array_namespace
from numpy.typing import DTypeLike

from ntkspec.backend.arrays import AnyArray, Leaves, PyTree
from ntkspec.backend.precision import working_in
from ntkspec.boundary.layout import Name
from ntkspec.models import inputs
from ntkspec.models.model import Filter, Options, is_inexact
from ntkspec.objective.objective import Objective
from ntkspec.objective.terms import Term, all_on_fixed_points, find, networks_of
from ntkspec.tangents.jacobian import Jacobian, mean_diagonals
from ntkspec.tangents.jax.building import traced_or_not
from ntkspec.tangents.jax.jacobian import JaxJacobian
from ntkspec.tangents.jax.network import traceable
from ntkspec.tangents.linearisation import Linearisation
from ntkspec.tangents.network import Network

REFRESH_EVERY = 100  # steps
# A run on minibatches measures each term on this many of its points, or on a batch if that is more.
SAMPLED_POINTS = 2048
# A term with less than this share of all kernels may be zero but for the rounding of its points. It
# is, if its kernel grows by the factor when they move by some of float32's roundings.
SUSPECT_BELOW, GROWTH_FROM_ZERO = 1e-6, 4
JOSTLE = 32 * float(np.finfo(np.float32).eps)


def balance(
    params: object,
    terms: Mapping[str, Term],
    *,
    dtype: DTypeLike | None = None,
    trainable: Filter | None = None,
) -> dict[Name, Any]:
    """Weights under which the terms of a loss converge together (Wang, Yu and Perdikaris, 2022).

    With m_i the mean of the diagonal of term i's kernel at these parameters, its weight is
    Σ_j m_j / m_i. The terms' targets and their own weights play no part: multiply these into them.
    A term that the parameters do not move, beyond the rounding of the others or of its own points,
    gets 1. The kernel changes as the network learns, so take the weights again every hundred steps,
    as `train` does.

    It costs a few passes for each output, and makes no matrix. The weights are exact, unless a term
    of over 64 rows has points that interact, or over 64 outputs at each. Then m_i is estimated from
    64 passes, with a standard error of at most 18%.

    Args:
        params: What the terms' functions take.
        terms: A dict with a `Term` for each name.
        dtype: As for `train`, and so is `trainable`.

    Returns:
        A float for each term, by its name. Under `jax.jit` they are traced, and have no gradient.

    Example:
        >>> import numpy as np
        >>> terms = {
        ...     "steep": ns.Term(lambda p, x: 3 * p[0] * x, np.ones(5)),
        ...     "gentle": ns.Term(lambda p, x: p[1] * x, np.ones(2)),
        ... }
        >>> {name: round(weight, 3) for name, weight in ns.balance(np.ones(2), terms).items()}
        {'steep': 1.111, 'gentle': 10.0}
    """
    if (given := find(terms)) is None:
        raise TypeError("balance takes (params, terms), where terms is a dict with an ns.Term each")
    with jax.ensure_compile_time_eval():
        given = all_on_fixed_points(given, seed=0)
    networks, is_traced = traced_or_not(
        functools.partial(networks_of, params, given),
        Options(dtype=dtype, trainable=trainable),
        given=(params, [term.x for term in given.values()]),
    )
    if is_traced:
        return dict(zip(given, _traced_weights(networks), strict=True))
    weights = _weigher(networks, is_used=True)(networks[0].trained)
    for name, weight in zip(given, weights, strict=True):
        if np.isnan(weight):
            raise ValueError(f"the gradients of term {name!r} are not finite")
    return dict(zip(given, weights.tolist(), strict=True))


def weigher(objective: Objective, batch_size: int | None) -> Callable[[Leaves], np.ndarray]:
    """What gives a run's weights at any parameters, on the host. A term of weight 0 has no part."""
    networks = objective.networks
    if batch_size is not None:
        networks = [network.sample(max(batch_size, SAMPLED_POINTS)) for network in networks]
    return _weigher(networks, is_used=np.array([term.weights.any() for term in objective.terms]))


def _weigher(networks: list[Network], is_used: np.ndarray | bool) -> Callable[[Leaves], np.ndarray]:
    linearisation = Linearisation(networks)
    jacobian = linearisation.jacobian

    def weights_at(trained: Leaves) -> np.ndarray:
        def means_nearby() -> np.ndarray:
            nearby = jacobian.on([jostled(network.x) for network in networks])
            return linearisation.using(nearby).mean_diagonals(trained)

        means = np.where(is_used, linearisation.mean_diagonals(trained), 0)
        return weights_from(jacobian, means, means_nearby)

    return weights_at


def _traced_weights(networks: list[Network]) -> jax.Array:
    with working_in(networks[0].dtype):
        traced = list(map(traceable, networks))
        jacobian = JaxJacobian.in_one_block(traced)
        verdicts = [network.is_pointwise_under_a_trace() for network in traced]

        def means_on(points: list[PyTree]) -> jax.Array:
            moved = dataclasses.replace(jacobian, blocks=inputs.take(points, np.newaxis))
            return jax.lax.stop_gradient(mean_diagonals(moved, networks[0].trained, verdicts))

        points = [network.traced_inputs() for network in traced]
        return weights_from(
            jacobian, means_on(points), lambda: means_on(list(map(jostled, points)))
        )


def jostled(x: PyTree) -> PyTree:
    """Points whose coordinates have each moved, up or down, by a share of their largest."""
    rng = np.random.default_rng(0)

    def moved(leaf: AnyArray) -> AnyArray:
        signs = rng.choice([-1, 1], leaf.shape).astype(leaf.dtype)
        return leaf + JOSTLE * abs(leaf).max(axis=0, keepdims=True) * signs

    return jax.tree.map(lambda leaf: moved(leaf) if is_inexact(leaf) else leaf, x)


def weights_from(jacobian: Jacobian, means: AnyArray, nearby: Callable[[], AnyArray]) -> AnyArray:
    """From the means of the terms' diagonals, and what gives those on `jostled` points.

    A gradient within rounding of zero counts as none. One that is not finite gives NaN.
    """
    xp = array_namespace(means)
    is_finite = xp.isfinite(means)
    total = xp.where(is_finite, means, 0).sum()
    is_moved = means > jacobian.networks[0].rounding ** 2 * total
    is_suspect = is_moved & (means < SUSPECT_BELOW * total)
    moved = jacobian.either(is_suspect.any(), nearby, lambda: means)
    is_moved &= ~(is_suspect & (moved > GROWTH_FROM_ZERO * means))
    weights = xp.where(is_moved, total / xp.where(is_moved, means, 1), 1)
    return xp.where(is_finite, weights, np.nan)
