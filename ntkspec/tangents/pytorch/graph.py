"""`Graph`: one pass of a module over some points, and both products with its Jacobian."""

import contextlib
import functools
import math
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import TypeAlias

import jax
import numpy as np
import torch
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge, Node
from torch.nn.attention import SDPBackend, sdpa_kernel

from ntkspec.models.pytorch import tensors
from ntkspec.models.pytorch.copies import WorkingCopy
from ntkspec.models.pytorch.tensors import nodes_behind

# A value for each of a module's variables.
State: TypeAlias = list[Tensor]
# None stands for zeros, where the outputs do not depend on a leaf.
Gradient: TypeAlias = list[Tensor | None]


class Graph:
    """The graph is kept, so that a product takes no pass forward.

    Attributes:
        copy: The module that ran, with the values of `state`.
        place: What errors call the function that ran it.
        result: What that gave.
        outputs: The same, as real numbers of the shape (points, outputs).
        trained: The trained tensors in the graph.
    """

    def __init__(
        self,
        copy: WorkingCopy,
        state: State,
        forward: Callable[[nn.Module], Tensor],
        dtype: torch.dtype,
        place: str,
    ) -> None:
        self.copy, self.state, self.place, self.trained = copy, state, place, copy.trained
        self._forward = forward
        with self.resumed():
            self.result = forward(copy.anatomy.module)
            real = tensors.as_real(self.result).reshape(len(self.result), -1)
            self.outputs = real.to(dtype, copy=True)  # The result may be a view of a parameter.

    def again(self) -> "Graph":
        """Another pass like it."""
        return Graph(self.copy, self.state, self._forward, self.outputs.dtype, self.place)

    @contextlib.contextmanager
    def resumed(self) -> Iterator[None]:
        """For a pass. Another graph may have left its own values in the module."""
        with differentiating(self.copy.device):
            self.copy.holding(self.state)
            yield

    def vjp(self, values: Tensor, at: Sequence[Tensor | GradientEdge]) -> Gradient:
        """Jᵀ · values, at some leaves or other places in the graph."""
        with self.resumed():
            return pass_back([self.outputs], at, [values])

    def gradient(self, values: Tensor) -> list[Tensor]:
        """The same at the trained leaves, with its zeros written out."""
        pairs = zip(self.vjp(values, self.trained), self.trained, strict=True)
        parts = (torch.zeros_like(leaf) if part is None else part for part, leaf in pairs)
        return [part.to(self.copy.device) for part in parts]

    def jvp(self, direction: Sequence[Tensor], rounding: float) -> Tensor:
        """J · direction, as the derivative of Jᵀ u in u.

        Each is checked by ⟨u, J v⟩ = ⟨Jᵀ u, v⟩, which takes no further pass.
        """
        with self.resumed():
            u, gradient = self._transposed
            both = zip(gradient, direction, strict=True)
            pairs = [(part, v.to(part.device)) for part, v in both if part is not None]
            (change,) = pass_back([part for part, _ in pairs], [u], [v for _, v in pairs])
            change = torch.zeros_like(u) if change is None else change
            if not have_equal_sums([(u, change)], pairs, rounding):
                raise RuntimeError("the products fail the identity ⟨u, J v⟩ = ⟨Jᵀ u, v⟩")
            return change

    @functools.cached_property
    def _transposed(self) -> tuple[Tensor, Gradient]:
        u = random_like(self.outputs).requires_grad_()
        return u, pass_back([self.outputs], self.trained, [u], create_graph=True)


@contextlib.contextmanager
def differentiating(device: torch.device) -> Iterator[None]:
    """Records graphs whatever the caller's mode is, by operations that have second derivatives.

    Fused attention has none, and nor have cuDNN's recurrent layers or compiled code. The caller's
    autocast would keep casts of weights that have since changed, so those are dropped.
    """
    had_cudnn, had_fused = torch.backends.cudnn.enabled, torch.backends.mha.get_fastpath_enabled()
    with contextlib.ExitStack() as settings:
        settings.enter_context(torch.inference_mode(False))
        settings.enter_context(torch.enable_grad())
        settings.enter_context(torch.autocast(device.type, enabled=False))
        settings.enter_context(sdpa_kernel(SDPBackend.MATH))
        settings.enter_context(_full_products())
        if "torch._dynamo" in sys.modules:  # Without it nothing is compiled, and it loads slowly.
            settings.enter_context(torch.compiler.set_stance("force_eager"))
        settings.callback(setattr, torch.backends.cudnn, "enabled", had_cudnn)
        settings.callback(torch.backends.mha.set_fastpath_enabled, had_fused)
        torch.backends.cudnn.enabled = False
        torch.backends.mha.set_fastpath_enabled(False)
        torch.clear_autocast_cache()
        settings.callback(torch.clear_autocast_cache)
        yield


@contextlib.contextmanager
def _full_products() -> Iterator[None]:
    """Switches off TF32 and bfloat16 within float32 products.

    PyTorch has an older setting for all of them and a newer one for each, which must agree.
    """
    onednn = torch.backends.mkldnn
    backends = torch.backends.cuda.matmul, onednn.matmul, onednn.conv, onednn.rnn
    with contextlib.ExitStack() as settings:
        if reduced := [each for each in backends if each.fp32_precision not in ("none", "ieee")]:
            for each in backends:
                settings.callback(setattr, each, "fp32_precision", each.fp32_precision)
            with contextlib.suppress(RuntimeError):  # The caller has used only the newer ones.
                older = torch.get_float32_matmul_precision()
                settings.callback(torch.set_float32_matmul_precision, older)
                torch.set_float32_matmul_precision("highest")
            for each in reduced:
                each.fp32_precision = "ieee"
        yield


def pass_back(
    ends: Sequence[Tensor],
    starts: Sequence[Tensor | GradientEdge],
    values: Sequence[Tensor],
    create_graph: bool = False,
) -> Gradient:
    """`torch.autograd.grad`, for ends that may be constant. It keeps the graph."""
    live = [(end, value) for end, value in zip(ends, values, strict=True) if end.requires_grad]
    if not live:
        return [None] * len(starts)
    found = torch.autograd.grad(
        [end for end, _ in live],
        list(starts),
        [value for _, value in live],
        retain_graph=True,
        create_graph=create_graph,
        allow_unused=True,
    )
    return [None if part is None else part.to_dense() for part in found]


def passes_back(end: Tensor | GradientEdge, starts: Sequence[Tensor], values: Tensor) -> Gradient:
    """One for each row of `values`: all at once, unless an operation cannot be batched."""
    grad = functools.partial(
        torch.autograd.grad, [end], starts, retain_graph=True, allow_unused=True
    )
    try:
        return list(grad([values], is_grads_batched=True))
    except torch.OutOfMemoryError:
        raise
    except RuntimeError:
        by_start = zip(*(grad([row]) for row in values), strict=True)
        return [
            None if parts[0] is None else torch.stack([part.to_dense() for part in parts])
            for parts in by_start
        ]


def random_like(tensor: Tensor) -> Tensor:
    """Always the same, and drawn without PyTorch's generator, which is the user's."""
    return tensors.like(tensor, np.random.default_rng(0).normal(size=tuple(tensor.shape)))


def have_equal_sums(
    first: Sequence[tuple[Tensor, Tensor]], second: Sequence[tuple[Tensor, Tensor]], rounding: float
) -> bool:
    """Whether the inner products of two lists of pairs have one sum, to half of their digits.

    What is not finite passes, since the caller has more to say of that.
    """
    (one, one_norm), (other, other_norm) = _sum_and_norm(first), _sum_and_norm(second)
    return not abs(one - other) > math.sqrt(rounding) * math.hypot(one_norm, other_norm)


@torch.no_grad()
def _sum_and_norm(pairs: Sequence[tuple[Tensor, Tensor]]) -> tuple[float, float]:
    """Those of all the terms in the pairs' inner products."""
    total = norm = 0.0
    for left, right in pairs:
        terms = tensors.as_real(left) * tensors.as_real(right)
        total, norm = total + float(terms.sum()), math.hypot(norm, _norm(terms))
    return total, norm


def _norm(terms: Tensor) -> float:
    """The squares of small terms would underflow."""
    norm = float(torch.linalg.vector_norm(terms))
    return norm if norm**2 > torch.finfo(terms.dtype).tiny else float(terms.abs().sum())


def blaming_jvp(graph: Graph, direction: Sequence[Tensor], rounding: float) -> Tensor:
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
