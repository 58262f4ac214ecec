"""`Linearisation`: a model on points, prepared once and differentiated at any parameters."""

import abc
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol, Self

import numpy as np
from jax.sharding import Mesh

from ntkspec.backend.arrays import Array, Leaves, PyTree
from ntkspec.boundary.layout import Name, row_ranges
from ntkspec.networks.network import Network


class Parameters(NamedTuple):
    """Where J is taken, and the diagonal of P if there is one."""

    trained: Leaves
    preconditioner: Leaves | None = None


def factors_pay(positions: int, left: int, right: int) -> bool:
    """Whether a product of two sums of outer products, with such factors, is less work in those."""
    return positions**2 * (left + right) < left * right


class Rows(Protocol):
    """Rows of the Jacobian, one for each point and output."""

    @property
    def is_factored(self) -> bool:
        """Whether some leaves' gradients are held as outer products."""

    @property
    def whole(self) -> Array:
        """(rows, parameters) in the order of `flattened`, if they are not."""

    def products(self, other: Self) -> Array:
        """J₁ J₂ᵀ."""


class RowMaker(NamedTuple):
    """What gives one network's rows.

    Attributes:
        at: Gives them from `(trained, fixed, x)`, for some of its points.
        entries: How many numbers a row takes.
        positions: The most outer products that one leaf's gradient is the sum of; at least 1.
    """

    at: Callable[[Leaves, Leaves, PyTree], Rows]
    entries: int
    positions: int


class Linearisation(abc.ABC):
    """f, J v and Jᵀ u, in bounded memory, for some networks that share their variables.

    Values at the points are one vector, with the rows of each network's layout in turn. Parameters
    and directions are lists like `Network.trained`, where a complex leaf counts as two real ones.
    Results are float64 on the host. JAX and PyTorch have a subclass each.

    Attributes:
        networks: One, or one for each term of a loss.
        fixed: The float arrays that are not trained.
    """

    networks: Sequence[Network]
    fixed: Leaves

    @staticmethod
    def of(networks: Sequence[Network], mesh: Mesh | None = None) -> "Linearisation":
        """Puts the points on their device, or splits them over a `mesh`."""
        return networks[0].linearise(networks, mesh)

    @abc.abstractmethod
    def on(self, points: Sequence[PyTree]) -> Self:
        """The same on as many other inputs for each network."""

    @abc.abstractmethod
    def with_fixed(self, fixed: Leaves) -> Self:
        """The same with other arrays that are not trained."""

    @abc.abstractmethod
    def put(self, leaves: Leaves) -> Leaves:
        """Parameters in the form in which many calls take them fastest."""

    @abc.abstractmethod
    def outputs(self, trained: Leaves) -> np.ndarray:
        """f."""

    @abc.abstractmethod
    def jvp(self, trained: Leaves, direction: Leaves) -> np.ndarray:
        """J · direction: how the outputs move, to first order."""

    @abc.abstractmethod
    def vjp(self, trained: Leaves, values: np.ndarray) -> list[np.ndarray]:
        """Jᵀ · values: the direction in which ⟨values, f⟩ rises fastest."""

    @abc.abstractmethod
    def kernel_times(
        self, at: Parameters, values: np.ndarray, others: Sequence[Self] = ()
    ) -> np.ndarray:
        """J P Jᵀ · values, at the own points and then at those of the `others`."""

    @abc.abstractmethod
    def real_change(self, at: Parameters, values: np.ndarray, shrinkage: float) -> np.ndarray:
        """The real outputs' change under the step P Jᵀ · values − shrinkage · θ."""

    @abc.abstractmethod
    def row_makers(self, factored: bool) -> list[RowMaker]:
        """One for each network; or none, if the kernel is better had from products."""

    @abc.abstractmethod
    def squares(self, position: int, at: Parameters, cotangents: np.ndarray) -> np.ndarray:
        """uᵀ J P Jᵀ u in one network, for `cotangents` u of the shape (points, k, outputs).

        It is taken within each point if they do not interact, as (points, k); and else as (1, k).
        """

    @abc.abstractmethod
    def mean_diagonals(self, trained: Leaves) -> np.ndarray:
        """For each network, the mean of ‖∇f‖² over its rows, as in `diagonal.mean_diagonals`."""

    def release(self) -> None:
        """Drops whatever it keeps to make products faster."""
        return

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


def not_finite(term: Name | None) -> str:
    """What to say of outputs that are NaN or infinite at the start."""
    if term is None:
        return "the network's outputs are not finite, as happens with a token beyond its embedding"
    return f"the outputs of term {term!r} are not finite"
