"""`balance`: weights under which the terms of a loss converge together."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np
from numpy.typing import DTypeLike

from ntkspec.backend.arrays import Leaves, SameArray, library_of
from ntkspec.backend.precision import working_in
from ntkspec.boundary.layout import Name
from ntkspec.networks import independence
from ntkspec.networks.building import traced_or_not
from ntkspec.networks.diagonal import mean_diagonals
from ntkspec.networks.linearisation import Linearisation
from ntkspec.networks.model import Options
from ntkspec.networks.traced import Traced
from ntkspec.networks.trainable import Filter
from ntkspec.objective.objective import Objective
from ntkspec.objective.terms import Term, find, networks_of

REFRESH_EVERY = 100  # steps
# A run on minibatches measures each term on this many of its points, or on a batch if that is more.
SAMPLED_POINTS = 2048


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
    A term that the parameters do not move, beyond the others' rounding, gets 1. The kernel changes
    as the network learns, so take the weights again every hundred steps, as `train` does.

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
    networks, is_traced = traced_or_not(
        functools.partial(networks_of, params, given),
        Options(dtype=dtype, trainable=trainable),
        given=(params, [term.x for term in given.values()]),
    )
    trained = networks[0].trained
    if not is_traced:
        weights = _weights(Linearisation.of(networks).mean_diagonals(trained), networks[0].rounding)
        for name, weight in zip(given, weights, strict=True):
            if np.isnan(weight):
                raise ValueError(f"the gradients of term {name!r} are not finite")
        return dict(zip(given, weights.tolist(), strict=True))
    with working_in(networks[0].dtype):
        in_jax = [network.in_jax() for network in networks]
        verdicts = list(map(independence.under_a_trace, in_jax))
        means = mean_diagonals(Traced.in_one_block(in_jax), trained, verdicts)
        means = jax.lax.stop_gradient(means)
        return dict(zip(given, _weights(means, networks[0].rounding), strict=True))


def weigher(objective: Objective, batch_size: int | None) -> Callable[[Leaves], np.ndarray]:
    """What gives a run's weights at any parameters, on the host. A term of weight 0 has no part."""
    networks = objective.networks
    if batch_size is not None:
        networks = [network.sample(max(batch_size, SAMPLED_POINTS)) for network in networks]
    means_at = Linearisation.of(networks).mean_diagonals
    is_used = [term.weights.any() for term in objective.terms]
    return lambda trained: _weights(np.where(is_used, means_at(trained), 0), networks[0].rounding)


def _weights(means: SameArray, rounding: float) -> SameArray:
    """A gradient within the others' rounding of zero counts as none. One not finite gives NaN."""
    xp = library_of(means)
    is_finite = xp.isfinite(means)
    total = xp.where(is_finite, means, 0).sum()
    is_moved = means > rounding**2 * total
    weights = xp.where(is_moved, total / xp.where(is_moved, means, 1), 1)
    return xp.where(is_finite, weights, np.nan)
