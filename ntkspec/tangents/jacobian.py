"""`Jacobian`: all that a framework must supply; and sums over a kernel's diagonal from that."""

import abc
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self, TypeAlias

import numpy as np
from array_api_compat import array_namespace
from jax.sharding import Mesh

from ntkspec.backend.arrays import AnyArray, Leaves, PyTree, placed_like
from ntkspec.models import inputs
from ntkspec.models.model import Options
from ntkspec.tangents import rows
from ntkspec.tangents.network import Network
from ntkspec.tangents.rows import JacobianRows

# Whether something is so: known now, or found as a trace runs.
Verdict: TypeAlias = bool | AnyArray

PROBES = 64  # passes back, where the rows cannot be taken point by point
# Gradients that are squared as soon as they are made are fastest if they stay in the cache.
ENTRIES_AT_ONCE = 2**21


class Jacobian(abc.ABC):
    """f, J v, Jᵀ u and rows of J at any parameters, for networks that share their variables.

    Values at the points are one vector, with the rows of each network's layout in turn. Parameters
    and directions are lists like `Network.trained`. All are the framework's arrays, on its device.
    Memory is bounded, since points that do not interact go through in blocks.

    Attributes:
        networks: One, or one for each term of a loss.
        fixed: The float arrays that are not trained.
    """

    networks: Sequence[Network]
    fixed: Leaves

    @classmethod
    @abc.abstractmethod
    def of(cls, networks: Sequence[Any], mesh: Mesh | None = None) -> Self:
        """Puts the points on their device, or splits them over a `mesh`."""

    @abc.abstractmethod
    def put(self, leaves: Leaves) -> Leaves:
        """Parameters from the host, where the points are."""

    @abc.abstractmethod
    def on(self, points: Sequence[PyTree]) -> Self:
        """The same on as many other inputs for each network, which come from the host."""

    @abc.abstractmethod
    def with_fixed(self, fixed: Leaves) -> Self:
        """The same with other arrays that are not trained, which come from the host."""

    @abc.abstractmethod
    def part(self, position: int) -> Self:
        """That of one of the networks."""

    @abc.abstractmethod
    def outputs(self, trained: Leaves) -> AnyArray:
        """The outputs f, as one vector over the rows."""

    @abc.abstractmethod
    def jvp(self, trained: Leaves, direction: Leaves) -> AnyArray:
        """J · direction: how the outputs move, to first order."""

    @abc.abstractmethod
    def vjp(self, trained: Leaves, values: AnyArray) -> Leaves:
        """Jᵀ · values: the direction in which ⟨values, f⟩ rises fastest."""

    # The next three are for the Jacobian of one network.

    @abc.abstractmethod
    def points(self) -> PyTree:
        """Its inputs, as the framework's arrays."""

    @abc.abstractmethod
    def row_shapes(self) -> JacobianRows:
        """Rows that have the form of its own, but need hold no numbers."""

    @abc.abstractmethod
    def rows(self, trained: Leaves, x: PyTree, cotangents: AnyArray | None = None) -> JacobianRows:
        """A row for each of those points and each output, if it `has_rows`.

        With `cotangents` u of the shape (points, k, outputs), each point has k rows uᵀ J instead.
        """

    @property
    def has_rows(self) -> bool:
        """Whether `rows` can be called."""
        return True

    def held_rows(self, trained: Leaves, x: PyTree, most: int) -> JacobianRows:
        """The rows of points from the host, of which a device takes up to `most` at a time.

        The last point may be repeated, so that all blocks and all devices have as many.
        """
        blocks = [self.rows(trained, block) for block in dealt(x, most)]
        return blocks[0] if len(blocks) == 1 else self.compute(rows.joined, blocks)

    def kernel(self, left: JacobianRows, right: JacobianRows) -> AnyArray:
        """The products between two sets of `held_rows`, which may be one."""
        if left is right:
            return self.compute(rows.gram, left)
        return self.compute(rows.products, left, right)

    @abc.abstractmethod
    def in_blocks(self, function: Callable[..., AnyArray], arrays: PyTree, most: int) -> AnyArray:
        """`function` on up to `most` rows of the arrays at a time. It gives a row for each."""

    def by_point(self, function: Callable[..., AnyArray], arrays: PyTree, most: int) -> AnyArray:
        """The same for arrays with a row for each point, which its devices share."""
        return self.in_blocks(function, arrays, most)

    def either(self, verdict: Verdict, yes: Callable[[], Any], no: Callable[[], Any]) -> Any:
        """What the first function gives if the verdict is true, and else the second."""
        return yes() if verdict else no()

    @staticmethod
    @abc.abstractmethod
    def compiled(function: Callable[..., PyTree]) -> Callable[..., PyTree]:
        """`function(jacobian, *arrays)`, ready for many calls with arrays from anywhere."""

    @abc.abstractmethod
    def compute(self, function: Callable[..., AnyArray], *arrays: PyTree) -> AnyArray:
        """Calls a function of `rows.py` in full precision. Arrays from the host keep theirs."""

    @abc.abstractmethod
    def room_for_matrices(self) -> float:
        """The bytes that its device has for float64 matrices; 0 if the host is to hold them."""

    def release(self) -> None:
        """Drops whatever it keeps to make products faster."""
        return


class Framework(NamedTuple):
    """How the models of one means of differentiation become networks.

    Attributes:
        network: Their class.
        jacobian: That of their Jacobians.
        attempt: Makes one on a reading of the inputs, and raises whatever the user's code does.
        settle: Refuses what has run but cannot be linearised, and chooses what is trained.
    """

    network: type[Network]
    jacobian: type[Jacobian]
    attempt: Callable[[Any, PyTree, Options], Network]
    settle: Callable[[Any, Options], Network]


def dealt(x: PyTree, most: int, devices: int = 1) -> list[PyTree]:
    """Equal blocks, with up to `most` points for each device. A device's points are consecutive."""
    points = inputs.count(x)
    count = math.ceil(points / devices / most)
    slots = np.arange(devices * count * math.ceil(points / devices / count))
    by_device = np.minimum(slots, points - 1).reshape(devices, count, -1)
    return [inputs.take(x, by_device[:, block].ravel()) for block in range(count)]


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
        return rows.squares(jacobian.rows(trained, x, u), preconditioner)

    most = min(most, network.block_size(network.points))
    return jacobian.by_point(on_block, (jacobian.points(), cotangents), most)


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
