"""`Model` and `Library`: what differs between the libraries that a network may be written in."""

import abc
import copy
import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, ClassVar, Self, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import DTypeLike

from ntkspec.backend.arrays import PyTree
from ntkspec.backend.precision import training_dtype
from ntkspec.boundary import arguments
from ntkspec.boundary.layout import Name
from ntkspec.boundary.randomness import Source
from ntkspec.kernels.kernel import Kernel
from ntkspec.kernels.torus import TorusKernel
from ntkspec.models import inputs
from ntkspec.models.criterion import Criterion, JaxCriterion
from ntkspec.models.modes import Mode
from ntkspec.models.optimizer import OptimizerCopy
from ntkspec.networks.two_layer import TwoLayerReLU

# A function of (path, leaf) or of a leaf; or a prefix of the variables, of such and of booleans.
Filter: TypeAlias = Callable[..., bool] | PyTree


@dataclass(frozen=True)
class Options:
    """The arguments that make one finite network of a model, as `train` describes them.

    Attributes:
        training: Whether a model that takes a flag for its mode, or a key, is called as in
            training. Otherwise it is called so only if it cannot be called without them.
    """

    width: int | None = None
    seed: int = 0
    dtype: DTypeLike | None = None
    trainable: Filter | None = None
    training: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "seed", arguments.seed(self.seed))
        if self.width is not None:
            object.__setattr__(self, "width", arguments.integer("width", self.width, 1, 2**31 - 1))
        training_dtype(self.dtype)


class Model(abc.ABC):
    """A network as the user gave it: a way to get variables, and a function of them and points.

    A subclass needs `init` and `apply`. The rest suits variables in any pytree.

    Attributes:
        framework: The folder of `tangents` that differentiates it.
        vmap: What its users turn a function of one point into one of a batch with.
        is_built_in: Whether it is this package's, and so takes `width=` and is centred by default.
        has_parameters: Whether what the user gave holds them, as a built module does.
        is_pointwise: Whether one point's output is known not to depend on the other points.
        embeds: Whether `apply` gets features of the user's points, and not the points.
        two_layer: The network, if the engines for `TwoLayerReLU` serve it.
        given: What the user passed.
        name: What tables and plots call it.
        start: The variables that take the place of `init`'s, if any do.
        term: The name of the term whose `function` takes the place of `apply`, if one does.
        mode: How it is called.
        has_switches: Whether its call takes a flag for the mode, or a key.
    """

    framework: ClassVar[str] = "jax"
    vmap: ClassVar[str] = "jax.vmap"
    is_built_in: ClassVar[bool] = False
    has_parameters: ClassVar[bool] = False
    is_pointwise: bool = False
    embeds: bool = False
    two_layer: TwoLayerReLU | None = None
    start: PyTree = None
    term: Name | None = None
    mode: Mode = Mode.AS_WRITTEN
    has_switches: bool = False
    function: Callable[[PyTree, PyTree], Any]

    def __init__(self, given: Any, name: str = "custom network") -> None:
        self.given, self.name = given, name

    @abc.abstractmethod
    def init(self, key: jax.Array, example: PyTree, options: Options) -> PyTree:
        """All the variables, trained or not. `example` is a batch of one point."""

    @abc.abstractmethod
    def apply(self, params: PyTree, x: PyTree) -> Any:
        """The outputs for a batch of points. `params` are as `present` gives them."""

    def apply_in_mode(self, params: PyTree, x: PyTree, key: jax.Array) -> tuple[Any, PyTree]:
        """The outputs in training or inference `mode`, and `params` as that call leaves them."""
        return self.apply(params, x), params

    def variables_of(self, params: PyTree) -> PyTree:
        """Undoes `present`."""
        return params

    def present(self, variables: PyTree) -> PyTree:
        """The variables in the form that the library's users work with."""
        return variables

    def updated(self, params: PyTree, variables: PyTree) -> PyTree:
        """The user's `params` with other variables, as this library's optimisers give them back."""
        return self.present(variables)

    def own_arrays(self, state: PyTree) -> PyTree:
        """A named tuple of NumPy's arrays, with those that this library's checkpoints keep."""
        return state

    def loop_dtype(self) -> np.dtype | None:
        """The precision of the user's own loop; None if the variables alone decide it."""
        return jax.dtypes.canonicalize_dtype(np.float64)

    def for_optimizer(self, trained: PyTree) -> PyTree:
        """What a loop in this library hands to optax. `trained` has None at all other leaves."""
        return trained

    def readings(self, x: object, points: int | None) -> Iterator[inputs.InputReading]:
        """The ways to take the training inputs."""
        return inputs.readings(x, points)

    def read_like(self, x: object, example: PyTree, name: str) -> PyTree:
        """Further inputs, taken in the way that gave `example`."""
        return inputs.like(x, example, name)

    def criteria(
        self,
        function: Callable[[Any, Any], Any],
        shape: tuple[int, ...],
        is_complex: bool,
        dtype: np.dtype,
    ) -> list[Criterion]:
        """The ways to call a loss on outputs of that shape and dtype, the best first."""
        return [JaxCriterion(function, shape, is_complex)]

    def kernel(self, input_dim: int) -> Kernel | TorusKernel | None:
        """The tangent kernel at infinite width, if it is known."""
        return None

    def starting_at(self, params: PyTree) -> Self:
        """The same model from other parameters, which are as `present` gives them."""
        other = copy.copy(self)
        other.start = params
        return other

    def in_mode(self, mode: Mode) -> Self:
        """The same model, called in that way."""
        other = copy.copy(self)
        other.mode = mode
        other.is_pointwise = type(self).is_pointwise and self.term is None and mode != Mode.TRAINING
        return other

    def for_term(self, term: Name, function: Callable[[PyTree, PyTree], Any]) -> Self:
        """The same variables, under the function of one term of a loss."""
        other = copy.copy(self)
        other.term, other.function = term, function
        other.is_pointwise = other.has_switches = False
        return other

    def outputs(self, params: PyTree, x: PyTree) -> Any:
        """Those of `apply`, or of the term's function."""
        if self.term is None:
            return self.apply(params, x)
        try:
            return self.function(params, x)
        except (TypeError, ValueError, IndexError) as error:
            kind = TypeError if isinstance(error, TypeError) else ValueError
            raise kind(
                f"{error}\nThe function gets all its points at once: if it is written for one, "
                f"use {self.vmap}"
            ) from error


class Library(abc.ABC):
    """A library's models, and its rules for its own objects. A subclass needs only `adopt`.

    Its variables may stand anywhere in a plain `(init, apply)`. So the rules of every imported
    library are applied to any model.
    """

    @abc.abstractmethod
    def adopt(self, given: object) -> Model | None:
        """The model, if `given` is a network of this library."""

    def untrained(self, variables: PyTree, trace: Callable[[], object]) -> list[bool]:
        """Which leaves this library would leave alone. `trace()` applies the model abstractly."""
        return [False] * len(jax.tree.leaves(variables))

    def select(self, trainable: Filter, variables: PyTree) -> list[bool] | None:
        """Which leaves the user's filter names, if this library has a say in that."""
        return None

    def is_parameter(self, value: object, network: object, or_computed: bool) -> bool:
        """Whether a value is one of the network's trained parameters, or computed from one."""
        return False

    def has_state(self, variables: PyTree) -> bool:
        """Whether they hold any that this library's layers write to in training mode."""
        return False

    def parameters(self, variables: PyTree) -> list[bool]:
        """Which leaves this library trains even if a layer writes to them."""
        return [False] * len(jax.tree.leaves(variables))

    def as_it_trains(self, params: PyTree) -> PyTree:
        """A copy in training mode, if it normalises by running statistics that have never been
        updated, since it cannot be trained so. Anything else comes back as it is."""
        return params

    def redrawn(self, params: PyTree, number: jax.Array | int) -> None:
        """Folds a number into the keys that this library's modules hold."""
        return

    def sources(self, holder: object) -> list[Source]:
        """Its generators of random numbers that a module or a loader may draw from."""
        return []

    def in_inference_mode(self, params: PyTree) -> PyTree:
        """A copy in which this library's modules are in that mode."""
        return params

    def copy_optimizer(
        self, optimizer: object, params: object, trained_at: list[int]
    ) -> OptimizerCopy | None:
        """One for those leaves of the user's `params`, if either of the two is this library's."""
        return None

    def call_jax(self, function: Callable[..., jax.Array], constants: PyTree, *arrays: Any) -> Any:
        """The scalar `function(constants, *arrays)`, for this library's own differentiation; or
        None, if the first of the arrays is not this library's."""
        return None


def is_array(leaf: object) -> bool:
    """Whether a leaf is one of NumPy's or JAX's arrays."""
    return isinstance(leaf, jax.Array | np.ndarray | np.generic)


def is_inexact(leaf: Any) -> bool:
    """Whether a leaf is an array of floats or of complex numbers."""
    return is_array(leaf) and jnp.issubdtype(leaf.dtype, jnp.inexact)


def paths(variables: PyTree) -> list[str]:
    """Each leaf's place, such as "params/Dense_0/kernel"."""
    return [
        jax.tree_util.keystr(path, simple=True, separator="/")
        for path, _ in jax.tree.leaves_with_path(variables)
    ]


def marks(
    variables: PyTree, is_part: Callable[[Any], bool], rule: Callable[[Any], list[bool] | bool]
) -> list[bool]:
    """A flag per leaf: what `rule` says of the part that holds it, and False outside all parts."""
    flags: list[bool] = []
    for node in jax.tree.leaves(variables, is_leaf=is_part):
        verdict = is_part(node) and rule(node)
        flags += [verdict] * len(jax.tree.leaves(node)) if isinstance(verdict, bool) else verdict
    return flags


def selected(trainable: Filter, variables: PyTree) -> list[bool]:
    """Which leaves a filter names."""
    try:
        rules = jax.tree.leaves(jax.tree.broadcast(trainable, variables))
    except ValueError as error:
        raise ValueError(f"trainable is no prefix of the network's variables: {error}") from None
    leaves = zip(rules, paths(variables), jax.tree.leaves(variables), strict=True)
    return [_answer(rule, path, leaf) for rule, path, leaf in leaves]


def _answer(rule: object, path: str, leaf: object) -> bool:
    answer = rule
    if callable(rule):
        parameters = inspect.signature(rule).parameters.values()
        takes_path = sum(p.default is p.empty for p in parameters) > 1
        answer = rule(path, leaf) if takes_path else rule(leaf)
    if not isinstance(answer, bool | np.bool_):
        raise TypeError(
            f"trainable gives {answer!r} for {path}, where True or False is needed: pass a "
            "function such as lambda path, leaf: 'Dense_1' in path, or a pytree of booleans"
        )
    return bool(answer)
