"""From a module to a `TorchNetwork`, or to an error that says why it has no kernel."""

import dataclasses

import jax
import numpy as np
from torch import nn

from ntkspec.backend.arrays import PyTree
from ntkspec.backend.precision import is_traced, training_dtype
from ntkspec.models.model import Options, is_inexact, selected
from ntkspec.models.pytorch import tensors
from ntkspec.models.pytorch.module import TorchModule
from ntkspec.tangents.jacobian import Framework
from ntkspec.tangents.jax.network import require_traceable
from ntkspec.tangents.network import Network, NoGradientError, Variables
from ntkspec.tangents.pytorch.jacobian import TorchJacobian
from ntkspec.tangents.pytorch.network import TorchNetwork

# Nodes of a graph behind which `torch.autograd.grad` would miss gradients in silence.
HIDING = {
    "CheckpointFunctionBackward": (
        "a reentrant checkpoint hides its parameters: pass it use_reentrant=False"
    ),
    "torch::autograd::Error": (
        "it takes the derivative of a Function that is once_differentiable, and so has no gradient"
    ),
}


def _attempt(model: TorchModule, x: PyTree, options: Options) -> Network:
    if is_traced(*jax.tree.leaves(x)):
        require_traceable(model)
    variables = model.snapshot.variables if model.start is None else model.start
    leaves, structure = jax.tree.flatten(variables)
    wanted = [tensor.requires_grad for tensor in model.snapshot.anatomy.leaves.values()]
    if options.trainable is not None:
        wanted = selected(options.trainable, variables)
    parameters = sorted(model.snapshot.anatomy.parameters_at)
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


def _settle(network: TorchNetwork, options: Options) -> Network:
    _require_whole_graph(network)
    if not network.repeats_itself():
        raise ValueError(
            "two passes give other outputs, as random numbers do that come from a generator "
            "outside the module: make that its attribute, or draw from PyTorch's own"
        )
    leaves = network.variables.leaves
    if written_at := [i for i in network.trial.written_at if is_inexact(leaves[i])]:
        return network.with_variables(dataclasses.replace(network.variables, written_at=written_at))
    return network


def _require_whole_graph(network: TorchNetwork) -> None:
    graph = network.trial.graph
    nodes = tensors.nodes_behind([graph.outputs])
    for node in nodes:
        if why := HIDING.get(node.name()):
            raise ValueError(why)
    reached = [leaf for leaf in map(tensors.leaf_of, nodes) if leaf is not None]
    trained, loose = set(map(id, graph.trained)), set(map(id, network.copy.anatomy.loose))
    for leaf in reached:
        if id(leaf) in loose:
            raise ValueError(
                f"the module holds a tensor of shape {tuple(leaf.shape)} that requires a gradient, "
                "and is not among its parameters: register it as one, or detach it"
            )
        if isinstance(leaf, nn.Parameter) and id(leaf) not in trained:
            raise ValueError(
                f"the outputs depend on a parameter of shape {tuple(leaf.shape)} from outside the "
                "module. ntkspec runs a copy: a term must use the module that it is handed, a "
                "lambda or a hook cannot close over yours, and any parameter must be its attribute"
            )
    if trained.isdisjoint(map(id, reached)):
        raise NoGradientError(
            "the outputs depend on no parameter that is trained: look for no_grad, detach, or a "
            "torch.autograd.grad without create_graph=True"
        )


FRAMEWORK = Framework(TorchNetwork, TorchJacobian, _attempt, _settle)
