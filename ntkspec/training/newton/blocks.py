"""A term's residuals and Jacobian on any number of points, in blocks that share one program.

Parameters are a flat vector of float64 on the host.
"""

import copy
import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from array_api_compat import array_namespace
from jax.sharding import Mesh

from ntkspec.backend import placement
from ntkspec.backend.arrays import AnyArray, Leaves, PyTree, placed_like
from ntkspec.models import inputs
from ntkspec.tangents.jacobian import Jacobian
from ntkspec.tangents.linearisation import Linearisation
from ntkspec.tangents.network import Network
from ntkspec.tangents.rows import JacobianRows, flattened, like


class WeightedPoints(NamedTuple):
    """Some points of a term, on the host. Their loss is ½ Σ weights · ‖f(x) − y‖².

    Attributes:
        y: The targets, as (points, outputs).
    """

    x: PyTree
    y: np.ndarray
    weights: np.ndarray

    def taken(self, indices: np.ndarray | slice) -> "WeightedPoints":
        """Those at the indices."""
        return inputs.take(self, indices)


class Block(NamedTuple):
    """As many points as a term's program takes, which are on its device.

    A row of a step is the sum of `multipliers · (f − y)` over `summed` consecutive points.

    Attributes:
        jacobian: The term's, on these points.
        multipliers: The roots of the points' weights, with any signs, as (points, outputs).
    """

    program: "BlockProgram"
    jacobian: Jacobian
    points: WeightedPoints
    multipliers: np.ndarray
    summed: int = 1

    @property
    def rows(self) -> int:
        """How many it has in a step."""
        return self.multipliers.size // self.summed

    def times(self, factor: float) -> "Block":
        """With its loss multiplied by that."""
        return self._replace(multipliers=math.sqrt(factor) * self.multipliers)


class BlockProgram:
    """A term's function on a fixed number of points. More of them compile nothing more.

    Attributes:
        network: The term's, on that many points.
        jacobian: That network's.
    """

    def __init__(self, network: Network, points: int, mesh: Mesh | None) -> None:
        if points != network.points:
            some = inputs.take(network.x, np.arange(points) % network.points)
            network = dataclasses.replace(network, x=some)
        linearisation = Linearisation([network], mesh)
        linearisation.require_linear()
        self.network, self.jacobian = network, linearisation.jacobian
        self.outputs = self.jacobian.compiled(_outputs)
        self._of_rows = functools.cache(
            lambda form, summed: self.jacobian.compiled(functools.partial(form, summed))
        )

    @functools.cached_property
    def _entries_for_a_point(self) -> int:
        has_rows = self.jacobian.has_rows
        return self.jacobian.row_shapes().entries if has_rows else self.network.variables.size

    def entries(self, summed: int) -> int:
        """About how many numbers a row of that many points takes in factors."""
        return min(summed * self._entries_for_a_point, self.network.variables.size)

    def with_fixed(self, fixed: Leaves) -> "BlockProgram":
        """The same compiled code, with other arrays that are not trained."""
        other = copy.copy(self)
        other.jacobian = self.jacobian.with_fixed(fixed)
        return other

    def block(self, points: WeightedPoints) -> Block:
        """With a row for each of that many points and each output."""
        roots = np.broadcast_to(np.sqrt(points.weights)[:, None], points.y.shape)
        return Block(self, self.jacobian.on([points.x]), points, roots)

    def blocks(self, points: WeightedPoints) -> list[Block]:
        """The same for any number. The last is filled up with points of weight 0."""
        count, size = len(points.weights), self.network.points
        slots = np.arange(math.ceil(count / size) * size)
        padded = points.taken(np.minimum(slots, count - 1))
        padded = padded._replace(weights=padded.weights * (slots < count))
        return [self.block(padded.taken(part)) for part in slots.reshape(-1, size)]

    def matrix(self, block: Block, parameters: np.ndarray) -> AnyArray:
        """A block's rows of the Jacobian, as (rows, parameters)."""
        return self._of_rows(_matrix, block.summed)(
            block.jacobian, _placed(block, parameters), self._cast(block)
        )

    def factors(self, block: Block, parameters: np.ndarray) -> JacobianRows:
        """The same, with the gradients of wide layers left as their factors."""
        return self._of_rows(_factors, block.summed)(
            block.jacobian, _placed(block, parameters), self._cast(block)
        )

    def _cast(self, block: Block) -> np.ndarray:
        return block.multipliers.astype(self.network.dtype)


def errors(blocks: Sequence[Block], parameters: np.ndarray) -> list[np.ndarray]:
    """f − y on each block, as (points, outputs)."""
    parameters = _placed(blocks[0], parameters)
    found = placement.gather([each.program.outputs(each.jacobian, parameters) for each in blocks])
    pairs = zip(found, blocks, strict=True)
    return [outputs.reshape(block.points.y.shape) - block.points.y for outputs, block in pairs]


def _placed(block: Block, parameters: np.ndarray) -> AnyArray:
    """As one array, which takes far less time to hand over than many small ones."""
    return block.jacobian.put([parameters.astype(block.program.network.dtype)])[0]


def _leaves(jacobian: Jacobian, parameters: AnyArray) -> Leaves:
    return like(jacobian.networks[0].trained, parameters)


def _outputs(jacobian: Jacobian, parameters: AnyArray) -> AnyArray:
    return jacobian.outputs(_leaves(jacobian, parameters))


def _summed_rows(
    summed: int, jacobian: Jacobian, parameters: AnyArray, multipliers: AnyArray
) -> JacobianRows:
    units = placed_like(multipliers, np.eye(multipliers.shape[1]))
    cotangents = multipliers[:, :, None] * units[None]
    return jacobian.rows(_leaves(jacobian, parameters), jacobian.points(), cotangents).summed(
        summed
    )


def _factors(
    summed: int, jacobian: Jacobian, parameters: AnyArray, multipliers: AnyArray
) -> JacobianRows:
    return _summed_rows(summed, jacobian, parameters, multipliers).compacted()


def _matrix(
    summed: int, jacobian: Jacobian, parameters: AnyArray, multipliers: AnyArray
) -> AnyArray:
    if jacobian.has_rows:
        return _summed_rows(summed, jacobian, parameters, multipliers).whole()
    # The points interact, so each row takes a pass back over all of them.
    flat = array_namespace(multipliers).reshape(multipliers, (-1,))
    cotangents = flat[:, None] * placed_like(flat, np.eye(len(flat)))
    return jacobian.in_blocks(
        lambda values: flattened(jacobian.vjp(_leaves(jacobian, parameters), values[0]))[None],
        (cotangents,),
        most=1,
    )
