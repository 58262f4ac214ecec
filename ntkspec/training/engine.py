"""`Engine`: a way to get a network's outputs and gradient in one pass over all the points."""

import abc
from collections.abc import Callable
from typing import ClassVar, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from ntkspec.arrays import Leaves, PyTree
from ntkspec.networks import inputs
from ntkspec.networks.network import Network
from ntkspec.networks.two_layer import TwoLayerReLU

# The loss's derivative in some points' outputs, given those points' part of the per-point arrays.
Slope: TypeAlias = Callable[[jax.Array, PyTree], jax.Array]
Pass: TypeAlias = tuple[jax.Array, list[jax.Array]]


class Engine(abc.ABC):
    """An engine is one subclass, in a file of `training/engines`.

    Attributes:
        name: What `engine=` and `Run.engine` call it.
        rank: Of the engines that apply, "auto" takes the one for which this is highest.
    """

    name: ClassVar[str]
    rank: ClassVar[int]

    def __init__(self, network: Network) -> None:
        self.network = network

    def objection(self) -> str | None:
        """Why it does not apply to the network, as in "serves …"; None if it does."""
        return None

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


class TwoLayerEngine(Engine):
    """An engine that knows the arithmetic of `TwoLayerReLU`."""

    def objection(self) -> str | None:
        return None if self.network.model.two_layer else "serves TwoLayerReLU only"

    @property
    def two_layer(self) -> TwoLayerReLU:
        """The network's description."""
        assert self.network.model.two_layer is not None
        return self.network.model.two_layer


def in_blocks(x: PyTree, most: int) -> tuple[PyTree, np.ndarray]:
    """Arranges the points in equal blocks of at most `most`."""
    points = inputs.count(x)
    count = -(-points // most)
    slots = np.arange(count * -(-points // count)).reshape(count, -1)
    slots[slots >= points] = -1
    return inputs.take(x, slots), slots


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
