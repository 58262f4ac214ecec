"""`Engine`: a way to get a network's outputs and gradient in one pass over some points."""

import abc
import functools
from collections.abc import Callable
from typing import ClassVar, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from ntkspec.backend import hardware
from ntkspec.backend.arrays import Array, Leaves, PyTree
from ntkspec.models import inputs
from ntkspec.networks.two_layer import TwoLayerReLU
from ntkspec.tangents.jax.network import traceable
from ntkspec.tangents.network import Network

# The loss's derivative in some points' outputs, given those points' part of the per-point arrays.
Slope: TypeAlias = Callable[[jax.Array, PyTree], jax.Array]
Pass: TypeAlias = tuple[jax.Array, list[jax.Array]]

OUTER_PRODUCTS_UP_TO = 16  # terms. More take long to compile.


class Engine(abc.ABC):
    """An engine is one subclass, in a file of `training/engines`.

    Attributes:
        name: What `engine=` and `Run.engine` call it.
        rank: Of the engines that apply, "auto" takes the one for which this is highest.
        has_float_products: Whether `precision=` can change its results.
        splits_units: Whether devices share its units, and not the points in each of its blocks.
        points: The number of the network's inputs.
        shares: The multiple that a block's points are to be padded to, for the devices.
    """

    name: ClassVar[str]
    rank: ClassVar[int]
    has_float_products: ClassVar[bool] = True
    splits_units: ClassVar[bool] = False

    def __init__(self, network: Network, devices: int = 1) -> None:
        self.network, self.hardware = traceable(network), hardware.current()
        self.points, self.shares = network.points, network.shares_among(devices)

    def objection(self) -> str | None:
        """Why it does not apply to the network, as in "serves …"; None if it does."""
        return None

    def suits_device(self) -> bool:
        """Whether "auto" may take it on `self.hardware`."""
        return True

    def is_brief(self) -> bool:
        """Whether a pass is known to be so quick that waiting for the host would show beside it."""
        return False

    def workspace(self) -> int:
        """About how many bytes a pass needs beside its arguments and results."""
        return self.network.workspace(self.network.block_size(self.points))

    @abc.abstractmethod
    def arrange(self, x: PyTree) -> tuple[PyTree, np.ndarray]:
        """On the host, once: the inputs as `run` wants them, and the slots.

        The slots may have any shape. Each holds the index of its point, or −1 for padding.
        """

    @abc.abstractmethod
    def run(self, trained: Leaves, fixed: Leaves, x: PyTree, arrays: PyTree, slope: Slope) -> Pass:
        """The outputs, of shape (*slots.shape, outputs), and the gradient in each trained leaf.

        `arrays` holds the per-point arrays for `slope`, whose first axes are the slots.
        """

    def outputs(self, trained: Leaves, fixed: Leaves, x: PyTree, y: Array) -> jax.Array:
        """Those of `run`, which have the shape of `y`. The compiler drops the gradient."""
        return self.run(trained, fixed, x, y, jnp.subtract)[0]


class TwoLayerEngine(Engine):
    """An engine that knows the arithmetic of `TwoLayerReLU`."""

    splits_units = True

    def objection(self) -> str | None:
        return None if self.network.model.two_layer else "serves TwoLayerReLU only"

    def is_brief(self) -> bool:
        return self.points * self.width <= self.hardware.brief_entries

    @property
    def two_layer(self) -> TwoLayerReLU:
        """The network's description."""
        assert self.network.model.two_layer is not None
        return self.network.model.two_layer

    @property
    def coordinates(self) -> int:
        """Those of a point, without the one for the bias."""
        return self.network.x.shape[1]

    @property
    def width(self) -> int:
        """The number m of units."""
        return self.network.trained[0].shape[1]


def outer_sum(x: jax.Array, w: jax.Array) -> jax.Array:
    """x @ w. As a sum of outer products it fuses with what follows, and is never stored."""
    if len(w) > OUTER_PRODUCTS_UP_TO:
        return jnp.matmul(x, w, precision="highest")
    return functools.reduce(jnp.add, (x[:, j, None] * w[None, j] for j in range(len(w))))


def add_up(one_block: Callable[[PyTree, PyTree], Pass], trained: Leaves, blocks: PyTree) -> Pass:
    """The outputs of all blocks of (inputs, arrays), and the sum of their gradients."""
    if inputs.count(blocks) == 1:
        outputs, grads = one_block(*jax.tree.map(lambda a: a[0], blocks))
        return outputs[None], grads

    def step(total: list[jax.Array], block: PyTree) -> tuple[list[jax.Array], jax.Array]:
        outputs, grads = one_block(*block)
        return jax.tree.map(jnp.add, total, grads), outputs

    grads, outputs = jax.lax.scan(step, [jnp.zeros_like(leaf) for leaf in trained], blocks)
    return outputs, grads
