"""`Network`: the one form of a finite network that everything below the public calls sees."""

import abc
import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Self, TypeAlias

import jax
import numpy as np
from array_api_compat import array_namespace

from ntkspec.backend.arrays import AnyArray, Array, Leaves, PyTree
from ntkspec.boundary.layout import Layout
from ntkspec.models import inputs
from ntkspec.models.model import Model, is_inexact, paths
from ntkspec.models.modes import Mode
from ntkspec.tangents.rows import real_size

# Of all operations' results in one pass. The compiler fuses most, and so holds far fewer.
ACTIVATIONS_AT_ONCE = 2**26
SAMPLE_POINTS = 32

# Outputs and gradients may change by this many roundings when their points are alone.
ROUNDINGS_ALLOWED = 1000
LARGEST_SHARE_ALLOWED = 0.02
JOLT = 0.3  # of a leaf's root mean square, or itself for a leaf of zeros

# From some parameters to the outputs on a block of points, and a random Jᵀ u there.
Pass: TypeAlias = Callable[[Leaves], tuple[AnyArray, Leaves]]


class NoGradientError(ValueError):
    """The outputs are cut off from all the parameters that are trained."""


@dataclass(frozen=True, eq=False)
class Variables:
    """What a file can keep of a finite network: everything but its code and its inputs.

    Attributes:
        leaves: Every leaf of its variables, with the float arrays in the working precision.
        trained_at: The positions of those that are trained.
        seed: What it was drawn from.
        width: That of a built-in network.
        written_at: The positions of those that a pass writes to, such as running statistics.
    """

    leaves: list[Any]
    trained_at: list[int]
    seed: int
    width: int | None
    written_at: list[int] = dataclasses.field(default_factory=list)

    @property
    def dtype(self) -> np.dtype:
        """The working precision."""
        return np.finfo(self.leaves[self.trained_at[0]].dtype).dtype

    @property
    def trained(self) -> list[Array]:
        """The trained leaves."""
        return [self.leaves[i] for i in self.trained_at]

    @property
    def size(self) -> int:
        """How many real numbers are trained."""
        return sum(map(real_size, self.trained))

    @functools.cached_property
    def fixed_at(self) -> list[int]:
        """The positions of the other float arrays, and of those that a pass writes to."""
        floats = {i for i, leaf in enumerate(self.leaves) if is_inexact(leaf)}
        return sorted((floats - set(self.trained_at)) | set(self.written_at))

    @property
    def fixed(self) -> list[Array]:
        """The leaves at those."""
        return [self.leaves[i] for i in self.fixed_at]

    def on_host(self) -> "Variables":
        """The same with NumPy's float arrays, which keep float64 whatever JAX's setting is."""
        leaves = [np.asarray(leaf) if is_inexact(leaf) else leaf for leaf in self.leaves]
        return dataclasses.replace(self, leaves=leaves)

    def after(self, trained: Leaves) -> "Variables":
        """The same with other values in the trained leaves."""
        return dataclasses.replace(self, leaves=_filled(self.leaves, self.trained_at, trained))

    @property
    def state(self) -> list[Array]:
        """The leaves that a pass writes to."""
        return [self.leaves[i] for i in self.written_at]

    def with_state(self, state: Leaves) -> "Variables":
        """The same with other values in those."""
        return dataclasses.replace(self, leaves=_filled(self.leaves, self.written_at, state))


@dataclass(frozen=True, eq=False)
class Network(abc.ABC):
    """A model with its variables drawn, on some inputs `x` that it has read.

    Its float arrays come as two lists: `trained` and `fixed`. JAX and PyTorch have a subclass each.

    In training mode it is still one function of them: each pass starts from the same state, and a
    batch always gets the same random numbers.

    Attributes:
        batch_size: If the points interact only within consecutive batches of one size, that size.
    """

    model: Model
    structure: jax.tree_util.PyTreeDef
    variables: Variables
    x: PyTree
    batch_size: int | None = None

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        """Leaves out the cached trace, so that a run can be pickled."""
        return type(self), (
            self.model,
            self.structure,
            self.variables.on_host(),
            self.x,
            self.batch_size,
        )

    @abc.abstractmethod
    def takes(self, points: int) -> bool:
        """Whether the model runs on that many inputs. One of a graph, say, takes just its own."""

    @property
    @abc.abstractmethod
    def layout(self) -> Layout:
        """That of the outputs."""

    @property
    @abc.abstractmethod
    def output_shape(self) -> tuple[int, ...]:
        """That of one point's output as the model gives it, with any axes of length 1."""

    @property
    @abc.abstractmethod
    def draws(self) -> bool:
        """Whether each step of training would draw new random numbers in it."""

    @property
    @abc.abstractmethod
    def is_training(self) -> bool:
        """Whether it `draws`, or writes to state that matters, and so changes by itself."""

    @property
    @abc.abstractmethod
    def rounding(self) -> float:
        """The outputs' relative precision, which is lower if the model narrows its floats."""

    @property
    @abc.abstractmethod
    def is_pointwise(self) -> bool:
        """Whether each point's output and gradient are the same without the others. They are not if
        the model takes statistics of its batch, or is written for one number of points."""

    @property
    @abc.abstractmethod
    def _activations_per_point(self) -> int:
        """About how many numbers all operations make for each point."""

    @property
    def is_traced(self) -> bool:
        """Whether it depends on the arguments of an enclosing jit, vmap or grad."""
        return False

    @property
    def has_custom_pass_back(self) -> bool:
        """Whether it has one that may not be linear, and that its framework does not check."""
        return False

    def computes_as(self, other: "Network") -> bool:
        """Whether the two are known to differ only in the values of their float arrays."""
        return False

    @property
    def dtype(self) -> np.dtype:
        """The working precision."""
        return self.variables.dtype

    @property
    def points(self) -> int:
        """The number of inputs."""
        return inputs.count(self.x)

    @property
    def trained(self) -> list[Array]:
        """The trained leaves, at the start."""
        return self.variables.trained

    @property
    def fixed(self) -> list[Array]:
        """The float arrays that stay as they are."""
        return self.variables.fixed

    def whole(self, trained: Leaves, fixed: Leaves | None = None) -> PyTree:
        """The model's own pytree of variables."""
        leaves = self.variables.after(trained).leaves
        leaves = _filled(leaves, self.variables.fixed_at, self.fixed if fixed is None else fixed)
        return jax.tree.unflatten(self.structure, leaves)

    def present(self, trained: Leaves, state: Leaves) -> PyTree:
        """A copy of the variables for the user, as the network's library has them."""
        fixed = self.variables.with_state(state).fixed
        return self.model.present(jax.tree.map(copied, self.whole(trained, fixed)))

    def completed(self, given: PyTree) -> PyTree:
        """Variables for this network, from all of them or the trained ones, in any pytree."""
        leaves, structure = jax.tree.flatten(given)
        if paths(given) != paths(self.whole(self.trained)):
            structure = self.structure
        if len(leaves) == len(self.trained):
            leaves = self.variables.after(leaves).leaves
        found, wanted = (list(map(np.shape, each)) for each in (leaves, self.variables.leaves))
        if found != wanted:
            raise ValueError(f"params has leaves of the shapes {found}, and the network {wanted}")
        return jax.tree.unflatten(structure, leaves)

    def for_optimizer(self, trained: Leaves) -> PyTree:
        """Trained leaves in the pytree that a mask for optax is written against."""
        return self.model.for_optimizer(self.trained_alone(trained))

    def trained_alone(self, trained: Leaves) -> PyTree:
        """The model's own pytree, with None at all the other leaves."""
        leaves = _filled([None] * self.structure.num_leaves, self.variables.trained_at, trained)
        return jax.tree.unflatten(self.structure, leaves)

    def on(self, x: object, name: str = "x") -> Self:
        """The same network on further inputs of the user's, which must be like its own."""
        return dataclasses.replace(self, x=self.model.read_like(x, self.x, name))

    def with_variables(self, variables: Variables) -> Self:
        """The same network with other variables, of the same shapes."""
        if variables is self.variables:
            return self
        return dataclasses.replace(self, variables=variables)

    def sample(self, points: int = SAMPLE_POINTS) -> Self:
        """The same network on a few of its points, or on all if it takes no fewer."""
        few = dataclasses.replace(self, x=inputs.sample(self.x, points), batch_size=None)
        is_any_size = self.model.is_pointwise or few.points == self.points
        return few if is_any_size or few.takes(few.points) else self

    def _by_point(self, outputs: Any, points: int) -> Any:
        """What the model gave for that many points, with their axis first."""
        if outputs.shape[:1] == (points,):
            return outputs
        if points > 1:
            raise ValueError(
                f"the function gave the shape {tuple(outputs.shape)} for {points} points: it needs "
                "one output per point, or a row of them, so wrap a function of one point in "
                f"{self.model.vmap}"
            )
        return outputs[None]  # It has squeezed the only point's axis away.

    def _layout_of(self, shape: Sequence[int], is_complex: bool) -> Layout:
        of_a_point = tuple(shape[1:]) if math.prod(shape[1:]) > 1 else ()
        return Layout(self.points, of_a_point, self.model.term, bool(is_complex))

    @property
    def mixes_points(self) -> bool:
        """Whether its points interact by more than their places in a random mask."""
        has_statistics = any(map(is_inexact, self.variables.state))
        return not self.is_pointwise and (has_statistics or not self.draws)

    def for_inference(self) -> Self:
        """The same as its user would call it to predict."""
        if self.model.mode is not Mode.TRAINING:
            return self
        return dataclasses.replace(self, model=self.model.in_mode(Mode.INFERENCE), batch_size=None)

    def require_steady(self, call: str) -> None:
        """Refuses a network in training mode, for a call that needs one function throughout."""
        if self.is_training:
            what = "draws random numbers" if self.draws else "updates its state"
            raise ValueError(
                f"{call} cannot be right for a network in training mode, which {what} at each "
                "step. curvature, find_learning_rate, KernelMonitor and train take it as it is"
            )

    def require_one_output(self, call: str) -> None:
        """Refuses a network with several outputs."""
        if (outputs := self.layout.outputs) > 1:
            raise ValueError(
                f"{call} needs one output per point, and the network has {outputs}: pick one"
            )

    @property
    def _most_points(self) -> int:
        return max(1, ACTIVATIONS_AT_ONCE // self._activations_per_point)

    def block_size(self, points: int) -> int:
        """How many of `points` may go through `apply` at once."""
        if self.batch_size is not None:
            return min(points, self.batch_size)
        return points if points <= self._most_points or not self.is_pointwise else self._most_points

    def shares_among(self, devices: int) -> int:
        """The multiple that its points are padded to for them; 1 if padding would interact."""
        return devices if devices > 1 and self.points > 1 and self.is_pointwise else 1

    def workspace(self, points: int) -> int:
        """About the bytes that differentiating `apply` takes, on that many points at once."""
        return points * self._activations_per_point * self.dtype.itemsize


def copied(leaf: Any) -> Any:
    """A leaf that its holder can write to without changing this one."""
    return leaf.copy() if isinstance(leaf, np.ndarray) else leaf


def _filled(leaves: list[Any], positions: list[int], values: Leaves) -> list[Any]:
    replaced = dict(zip(positions, values, strict=True))
    return [replaced.get(i, leaf) for i, leaf in enumerate(leaves)]


def share_allowed(rounding: float) -> float:
    """By how much of its size a result may differ, if it is computed in another way."""
    return min(ROUNDINGS_ALLOWED * rounding, LARGEST_SHARE_ALLOWED)


def blocks_to_try(points: int, most: int) -> np.ndarray:
    """The indices of blocks of at most that many points, as (blocks, points in a block).

    If one block cannot hold the points, they are taken in their order and then shuffled, since
    those that interact may be neighbours or far apart.
    """
    order, size = np.arange(points), min(most, points)
    if size < points:
        order = np.append(order, np.random.default_rng(0).permutation(points))
    return np.resize(order, (math.ceil(len(order) / size), size))


def jolted(trained: Leaves, noise: Iterable[AnyArray], jolt: float | AnyArray = JOLT) -> Leaves:
    """Parameters near those. A model is tried there too, since a zero hides what lies behind it."""
    xp, moved = array_namespace(*trained), []
    for leaf, change in zip(trained, noise, strict=True):
        size = xp.linalg.vector_norm(leaf) / math.sqrt(max(math.prod(leaf.shape), 1))
        moved.append(leaf + xp.astype(jolt * xp.where(size > 0, size, 1) * change, leaf.dtype))
    return moved


def agree(together: Pass, apart: Pass, trained: Leaves, shares: tuple[float, float]) -> AnyArray:
    """Whether two passes give the same outputs and gradients, to those shares. It can be traced."""
    (outputs, gradient), (alone, summed) = together(trained), apart(trained)
    same = are_close([outputs], [alone], shares[0])
    return same & are_close(gradient, summed, shares[1]) if summed else same


def are_close(first: Leaves, second: Leaves, share: float) -> AnyArray:
    """As two long vectors, which are not formed, since a gradient is as large as its model.

    Entries that are not finite count as 0, and so must be such in both.
    """
    xp = array_namespace(*first)
    pairs = [pair for pair in zip(first, second, strict=True) if real_size(pair[0])]

    def finite(array: AnyArray) -> AnyArray:
        return xp.where(xp.isfinite(array), array, 0)

    largest = functools.reduce(xp.maximum, (xp.max(xp.abs(finite(a))) for p in pairs for a in p))
    unit = xp.where(largest > 0, largest, 1)  # Squares could overflow or underflow.

    def norm(parts: Iterable[AnyArray]) -> AnyArray:
        return functools.reduce(xp.hypot, (xp.linalg.vector_norm(part / unit) for part in parts))

    gap = norm(finite(a) - finite(b) for a, b in pairs)
    return gap <= share * norm(finite(a) for a, _ in pairs)
