"""From a module to a `TorchNetwork`, or to an error that says why it has no kernel."""

from typing import cast

import jax
import numpy as np
from torch import nn

from ntkspec.backend.arrays import PyTree
from ntkspec.backend.precision import training_dtype
from ntkspec.networks import libraries
from ntkspec.networks.libraries.pytorch import TorchModule
from ntkspec.networks.model import Framework, Model, Options
from ntkspec.networks.network import Network, Variables
from ntkspec.networks.pytorch import tensors
from ntkspec.networks.pytorch.graph import leaf_of, nodes_behind
from ntkspec.networks.pytorch.network import TorchNetwork
from ntkspec.networks.trainable import is_inexact, selected

# Nodes of a graph behind which `torch.autograd.grad` would miss gradients in silence.
HIDING = {
    "CheckpointFunctionBackward": (
        "a reentrant checkpoint hides its parameters: pass it use_reentrant=False"
    ),
    "torch::autograd::Error": (
        "it takes the derivative of a Function that is once_differentiable, and so has no gradient"
    ),
}


def _attempt(model: Model, x: PyTree, options: Options) -> Network:
    holder = cast(TorchModule, model.holder)
    variables = holder.variables_of(holder.given)
    leaves, structure = jax.tree.flatten(variables)
    wanted = holder.copy.require_grad
    if options.trainable is not None:
        wanted = selected(options.trainable, variables)
    parameters = range(len(list(holder.given.parameters())))
    trained_at = [i for i in parameters if wanted[i] and is_inexact(leaves[i])]
    if not trained_at:
        raise ValueError(
            "no parameter of the module is trained: set requires_grad on some, or name them with "
            "trainable=..."
        )
    dtype = np.finfo(np.result_type(*(leaves[i] for i in trained_at))).dtype
    if options.dtype is not None:
        dtype = training_dtype(options.dtype)
    leaves = [tensors.in_precision(leaf, dtype) if is_inexact(leaf) else leaf for leaf in leaves]
    network = TorchNetwork(model, structure, Variables(leaves, trained_at, options.seed, None), x)
    network.trial  # noqa: B018
    return network


def _settle(given: Network, options: Options) -> Network:
    network = cast(TorchNetwork, given)
    _refuse_training_mode(network)
    _require_whole_graph(network)
    return network


def _refuse_training_mode(network: TorchNetwork) -> None:
    """The mode matters only if a pass draws random numbers or moves a buffer."""
    module = network.copy.module
    is_training = any(layer.training for layer in module.modules())
    if is_training and (network.trial.draws or _has_moved(network)):
        raise ValueError(f"{libraries.TRAINING_MODE}: call module.eval() first")
    if network.trial.draws:
        raise ValueError(
            "the module draws random numbers in each pass, and so has no one kernel: draw them "
            "once, into a buffer or the inputs"
        )


def _has_moved(network: TorchNetwork) -> bool:
    after, before = tensors.of_module(network.copy.module), network.whole(network.trained)
    return any(
        not np.array_equal(tensors.to_numpy(after[name]), before[name], equal_nan=True)
        for name, _ in network.copy.module.named_buffers()
        if is_inexact(before.get(name))
    )


def _require_whole_graph(network: TorchNetwork) -> None:
    graph = network.trial.graph
    nodes = nodes_behind([graph.outputs])
    for node in nodes:
        if why := HIDING.get(node.name()):
            raise ValueError(why)
    reached = [leaf for leaf in map(leaf_of, nodes) if leaf is not None]
    own = set(map(id, graph.trained))
    loose = set(map(id, network.copy.loose))
    for leaf in reached:
        if id(leaf) in loose:
            raise ValueError(
                f"the module holds a tensor of shape {tuple(leaf.shape)} that requires a gradient, "
                "and is not among its parameters: register it as one, or detach it"
            )
        if isinstance(leaf, nn.Parameter) and id(leaf) not in own:
            raise ValueError(
                f"the outputs depend on a parameter of shape {tuple(leaf.shape)} from outside the "
                "module. ntkspec runs a copy: a term must use the module that it is handed, a "
                "lambda or a hook cannot close over yours, and any parameter must be its attribute"
            )
    if own.isdisjoint(map(id, reached)):
        raise ValueError(
            "the outputs depend on no parameter that is trained: look for no_grad, detach, or a "
            "torch.autograd.grad without create_graph=True"
        )


FRAMEWORK = Framework(TorchNetwork, _attempt, _settle)
