"""Adam's preconditioner, frozen at a state of optax."""

import jax
import numpy as np

from ntkspec.backend.arrays import Leaves, PyTree
from ntkspec.boundary import arguments
from ntkspec.networks.network import Network

DEFAULT_B2 = 0.999
DEFAULT_EPS = 1e-8


def frozen_adam(network: Network, state: PyTree, b2: float, eps: float) -> Leaves:
    """1 / (√v̂ + ε) for each trained leaf, from the second moments in an optax state."""
    b2, eps = arguments.number("b2", b2, below=1), arguments.number("eps", eps)

    def is_adam(node: object) -> bool:
        return {"count", "nu"} <= set(getattr(node, "_fields", ()))

    found = [node for node in jax.tree.leaves(state, is_leaf=is_adam) if is_adam(node)]
    if len(found) != 1:
        raise TypeError(
            f"adam_state holds {len(found)} states of Adam, and needs one: pass what "
            "optax.adam(...).update last returned, or in NNX optimizer.opt_state"
        )
    count = int(jax.tree.leaves(found[0].count)[0])
    if not count:
        raise ValueError("adam_state has seen no gradient yet: take some real steps first")
    moments = [arguments.real_array("adam_state", nu) for nu in jax.tree.leaves(found[0].nu)]
    shapes, wanted = ([np.shape(leaf) for leaf in own] for own in (moments, network.trained))
    if shapes != wanted:
        raise ValueError(
            f"adam_state has moments of the shapes {shapes}, and the network trains {wanted}"
        )
    return [(1 / (np.sqrt(nu / (1 - b2**count)) + eps)).astype(network.dtype) for nu in moments]
