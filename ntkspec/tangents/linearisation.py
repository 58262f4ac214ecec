"""`Linearisation`: a `Jacobian` as solvers use it, with its vectors on the host."""

import copy
import functools
from collections.abc import Callable, Sequence
from typing import Any, Self

import jax
import numpy as np
from jax.sharding import Mesh

from ntkspec.backend import placement
from ntkspec.backend.arrays import AnyArray, Leaves, PyTree
from ntkspec.boundary.layout import Name, row_ranges
from ntkspec.tangents import jacobian
from ntkspec.tangents.building import framework_of
from ntkspec.tangents.jacobian import Jacobian
from ntkspec.tangents.network import Network
from ntkspec.tangents.rows import flattened


class Linearisation:
    """Networks that share their variables, prepared once and differentiated at any parameters.

    Results are float64 on the host. Its copies on other points or arrays compile nothing.

    Attributes:
        networks: One, or one for each term of a loss.
        jacobian: Theirs.
    """

    def __init__(self, networks: Sequence[Network], mesh: Mesh | None = None) -> None:
        self.networks = networks
        self.jacobian = framework_of(networks[0].model).jacobian.of(networks, mesh)
        self._compiled = functools.cache(self.jacobian.compiled)

    def run(self, function: Callable[..., PyTree], jacobian: Jacobian, *arrays: PyTree) -> Any:
        """`function(jacobian, *arrays)`, which is compiled once, for its Jacobian or a part."""
        results = placement.gather(self._compiled(function)(jacobian, *arrays))
        return jax.tree.map(lambda array: array.astype(np.result_type(array, float)), results)

    def using(self, jacobian: Jacobian) -> Self:
        """The same with its `jacobian` on other points, or with other arrays that are fixed."""
        other = copy.copy(self)
        other.jacobian = jacobian
        return other

    def outputs(self, trained: Leaves) -> np.ndarray:
        """f, as a vector over the rows."""
        return self.run(type(self.jacobian).outputs, self.jacobian, trained)

    def jvp(self, trained: Leaves, direction: Leaves) -> np.ndarray:
        """J · direction: how the outputs move, to first order."""
        return self.run(type(self.jacobian).jvp, self.jacobian, trained, direction)

    def vjp(self, trained: Leaves, values: np.ndarray) -> list[np.ndarray]:
        """Jᵀ · values: the direction in which ⟨values, f⟩ rises fastest."""
        return self.run(type(self.jacobian).vjp, self.jacobian, trained, values)

    def mean_diagonals(self, trained: Leaves) -> np.ndarray:
        """For each network, the mean of ‖∇f‖² over its rows, as in `diagonal.mean_diagonals`."""
        return self.run(self._mean_diagonals, self.jacobian, trained)

    @functools.cached_property
    def _mean_diagonals(self) -> Callable[[Jacobian, Leaves], AnyArray]:
        self.require_linear()
        are_pointwise = [network.is_pointwise for network in self.networks]
        return functools.partial(jacobian.mean_diagonals, are_pointwise=are_pointwise)

    def beyond_linear(self, start: Leaves, end: Leaves) -> tuple[np.ndarray, np.ndarray]:
        """The outputs' change between two sets of parameters, and its part beyond first order."""
        with np.errstate(all="ignore"):  # The run between them may have diverged.
            step = [np.subtract(new, old) for old, new in zip(start, end, strict=True)]
            change = self.outputs(end) - self.outputs(start)
            return change, change - self.jvp(start, step)

    def finite_outputs(self) -> np.ndarray:
        """f at the networks' own parameters; or an error that says where it is not finite."""
        outputs = self.outputs(self.networks[0].trained)
        self.require_finite(outputs)
        return outputs

    def require_finite(self, outputs: np.ndarray) -> None:
        """Refuses outputs that are not, with their row and term."""
        layouts = [network.layout for network in self.networks]
        for layout, rows in zip(layouts, row_ranges(layouts), strict=True):
            if (bad := np.flatnonzero(~np.isfinite(outputs[rows]))).size:
                raise ValueError(f"in row {bad[0] // layout.outputs}, {not_finite(layout.term)}")

    def require_linear(self) -> None:
        """Refuses a pass back that does not add up, since no Jacobian stands behind it."""
        if not any(network.has_custom_pass_back for network in self.networks):
            return
        size = sum(network.layout.size for network in self.networks)
        first, second = np.random.default_rng(0).standard_normal((2, size))
        one, other, both = (
            flattened(self.vjp(self.networks[0].trained, u))
            for u in (first, second, first + second)
        )
        rounding = max(network.rounding for network in self.networks)
        if np.linalg.norm(one + other - both) > rounding**0.5 * np.linalg.norm(both):
            raise ValueError(
                "a custom_vjp in the network is not linear in its cotangent, however small that "
                "is, so the network has no tangent kernel: leave such steps to the optimiser"
            )


def not_finite(term: Name | None) -> str:
    """What to say of outputs that are NaN or infinite at the start."""
    if term is None:
        return "the network's outputs are not finite, as happens with a token beyond its embedding"
    return f"the outputs of term {term!r} are not finite"
