"""Finding the layer whose pass back cannot be differentiated."""

import contextlib
import functools
from collections.abc import Iterator, Sequence

import jax
import torch
from torch import Tensor, nn
from torch.autograd.graph import Node

from ntkspec.models.pytorch.tensors import nodes_behind
from ntkspec.tangents.pytorch.graph import Gradient, Graph, have_equal_sums, pass_back, random_like


def jvp(graph: Graph, direction: Sequence[Tensor], rounding: float) -> Tensor:
    """`graph.jvp`, whose error names the layer that is at fault."""
    try:
        return graph.jvp(direction, rounding)
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        if (culprit := _culprit(graph, rounding)) is None:
            raise
        raise ValueError(
            f"{culprit} has no second derivative, which a product with the kernel needs: write it "
            "in PyTorch's differentiable operations. A Function's backward must be so too, without "
            "once_differentiable or NumPy"
        ) from error


def _culprit(failed: Graph, rounding: float) -> str | None:
    """The first operation in the pass back that fails the identity by itself."""
    with _layers_by_node(failed.copy.anatomy.module) as layers:
        graph = failed.again()
    passes: list[tuple[Node, Gradient, Gradient]] = []

    def note(node: Node, results: Gradient, given: Gradient) -> None:
        passes.append((node, results, given))

    hooks = [n.register_hook(functools.partial(note, n)) for n in nodes_behind([graph.outputs])]
    with graph.resumed():
        u = random_like(graph.outputs).requires_grad_()
        pass_back([graph.outputs], graph.trained, [u], create_graph=True)
        for hook in hooks:
            hook.remove()
        for node, results, given in passes:
            if not _is_transposed(results, given, rounding):
                place = layers.get(node, graph.place)
                return f"{node.name().rpartition('Backward')[0] or node.name()}, in {place},"
    return None


def _is_transposed(results: Gradient, given: Gradient, rounding: float) -> bool:
    """Whether ‖A u‖² = ⟨u, Aᵀ A u⟩ for one operation's pass back A, and the u that it got."""
    ends = [result.to_dense() for result in results if result is not None]
    starts = list({id(u): u for u in given if u is not None and u.requires_grad}.values())
    if not starts:
        return True
    try:
        found = pass_back(ends, starts, [end.detach() for end in ends])
    except RuntimeError:
        return False
    pairs = [(u, back) for u, back in zip(starts, found, strict=True) if back is not None]
    return have_equal_sums([(end, end) for end in ends], pairs, rounding)


@contextlib.contextmanager
def _layers_by_node(module: nn.Module) -> Iterator[dict[Node, str]]:
    """Notes in which layer each operation runs."""
    layers: dict[Node, str] = {}
    running: list[str] = []

    def claim(values: object) -> None:
        if running:
            layers.update(dict.fromkeys(nodes_behind(jax.tree.leaves(values), layers), running[-1]))

    def enter(name: str, layer: nn.Module, args: object, kwargs: object) -> None:
        claim((args, kwargs))
        running.append(f"the layer {name!r} ({type(layer).__name__})" if name else "the module")

    def leave(layer: nn.Module, args: object, result: object) -> None:
        claim(result)
        running.pop()

    with contextlib.ExitStack() as hooks:
        for name, layer in module.named_modules():
            if not isinstance(layer, torch.jit.ScriptModule):  # These take no hooks.
                entering = functools.partial(enter, name)
                hooks.enter_context(layer.register_forward_pre_hook(entering, with_kwargs=True))
                hooks.enter_context(layer.register_forward_hook(leave))
        yield layers
