"""The layers of a network whose activation is integrated numerically, on inputs of one length."""

import functools
import itertools
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from numpy.polynomial import chebyshev

from ntkspec.backend.precision import float64, is_traced
from ntkspec.kernels import hermite, piecewise, tangents
from ntkspec.kernels.activations import Activation
from ntkspec.kernels.architecture import Architecture
from ntkspec.kernels.functions import clipped
from ntkspec.kernels.tangents import Covariances, Layer, kernel_layer

# One layer's moments as functions of the correlation; or all layers', along a first axis.
Tabulated: TypeAlias = hermite.Series | piecewise.ChebyshevSeries
Quadrature: TypeAlias = hermite.Resolution | piecewise.Rule

PIECEWISE_MARGIN = 2.0  # on the difference between two resolutions
# The pieces get more nodes until two resolutions agree this well, at correlations up to about ±0.9.
AGREEMENT, COMPARED_AT = 1e-12, np.array([-0.3, 0.0, 0.3])


def layer(table: Tabulated) -> Layer:
    """A neural-tangents layer that takes its moments from a table."""

    def kernel_fn(k: Covariances, **kwargs: object) -> Covariances:
        values, slopes = table.at(clipped(k.nngp / k.cov1[0]))
        return k.replace(
            cov1=jnp.full_like(k.cov1, table.variance),
            cov2=jnp.full_like(k.cov2, table.variance),
            nngp=values,
            ntk=k.ntk * slopes,
            is_gaussian=False,
        )

    return kernel_layer(kernel_fn)


@jax.tree_util.register_dataclass
@dataclass(frozen=True, kw_only=True)
class Tabulation(Architecture):
    """A network whose activation's moments are tabulated, layer by layer."""

    activation: Activation = field(metadata={"static": True})

    @classmethod
    def of(cls, activation: Activation, architecture: Architecture) -> "Tabulation":
        """The tables depend only on the variances, so the NTK shares those of the NNGP."""
        return cls(activation=activation, **vars(replace(architecture, get="nngp", b_gain=0.0)))

    def tables(self, dtype: np.dtype) -> Tabulated:
        """Each layer's, from an earlier call if nothing is traced."""
        if self.activation.identity and not is_traced(self.w_var, self.b_var):
            try:
                return _kept(self, _refined(self)[0] if self.activation.kinks else hermite.FINE)
            except jax.errors.TracerArrayConversionError:
                pass  # Under jit, even numbers that are known give traced results.
        how = piecewise.RULES[1] if self.activation.kinks else hermite.FINE
        return _compute(self, how, dtype)

    def coarser(self) -> "Tabulation":
        """The same with a coarser slope, if that is not exact."""
        return replace(self, activation=self.activation.coarser or self.activation)

    def rough_tables(self) -> list[tuple[float, Tabulated]]:
        """Coarser ones. Their kernels' distances, times these margins, bound the error."""
        if self.activation.kinks:
            fine, rough = _refined(self)
            return [(PIECEWISE_MARGIN, _kept(self.coarser(), rough).padded(fine.terms))]
        return list(zip(hermite.MARGINS, (_kept(self, how) for how in hermite.ROUGH), strict=True))


def _compute(network: Tabulation, how: Quadrature, dtype: np.dtype) -> Tabulated:
    numbers = jax.tree.map(lambda number: jnp.asarray(number, dtype), network)
    tables = _piecewise_tables if network.activation.kinks else _hermite_tables
    return network.activation.compiled(tables)(numbers, how)


@functools.lru_cache(maxsize=16)
def _kept(network: Tabulation, how: Quadrature) -> Any:
    """The kind of `Tabulated` that the resolution belongs to, on the host."""
    with float64():
        return jax.tree.map(np.asarray, _compute(network, how, np.dtype(float)))


@functools.lru_cache(maxsize=16)
def _refined(network: Tabulation) -> tuple[piecewise.Rule, piecewise.Rule]:
    """The resolution to use, and the one that checks it."""
    for rough, fine in itertools.pairwise(piecewise.RULES):
        before, after = _kept(network.coarser(), rough).padded(fine.terms), _kept(network, fine)
        gaps = chebyshev.chebval(COMPARED_AT, (after.series - before.series)[..., 0].T)
        if not (np.abs(gaps) > AGREEMENT * after.ends[:, :1, 0]).any():
            break
    return fine, rough


@jax.jit
def _hermite_tables(network: Tabulation, how: hermite.Resolution) -> Tabulated:
    function = network.activation.function
    return _in_turn(network, lambda q: hermite.expand(function, q, how))


@functools.partial(jax.jit, static_argnames="how")
def _piecewise_tables(network: Tabulation, how: piecewise.Rule) -> Tabulated:
    function, kinks = network.activation.function, network.activation.kinks
    return _in_turn(network, lambda q: piecewise.tabulate(function, kinks, q, how))


def _in_turn(network: Tabulation, tabulate: Callable[[jax.Array], Tabulated]) -> Tabulated:
    """Each layer's table gives the next one's variance."""

    def step(q: jax.Array, _: None) -> tuple[jax.Array, Tabulated]:
        table = tabulate(q)
        return network.hidden.covariance(q, table.variance), table

    with tangents.trusted():
        return jax.lax.scan(step, jnp.asarray(network.first_covariance()), length=network.depth)[1]
