"""`Model`: what differs between the libraries that a network may be written in."""

import abc
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import DTypeLike

from ntkspec.backend.arrays import PyTree
from ntkspec.backend.precision import training_dtype
from ntkspec.boundary import arguments
from ntkspec.boundary.layout import Name
from ntkspec.kernels.kernel import Kernel
from ntkspec.kernels.torus import TorusKernel
from ntkspec.networks import inputs
from ntkspec.networks.trainable import Filter
from ntkspec.networks.two_layer import TwoLayerReLU

if TYPE_CHECKING:
    import optax

    from ntkspec.networks.network import Network

Moves: TypeAlias = Callable[[Callable[[PyTree], PyTree]], bool]


@dataclass(frozen=True)
class Options:
    """The arguments that make one finite network of a model, as `train` describes them."""

    width: int | None = None
    seed: int = 0
    dtype: DTypeLike | None = None
    trainable: Filter | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "seed", arguments.seed(self.seed))
        if self.width is not None:
            object.__setattr__(self, "width", arguments.integer("width", self.width, 1, 2**31 - 1))
        training_dtype(self.dtype)


class Framework(NamedTuple):
    """How the models of one means of differentiation become networks.

    Attributes:
        network: Their class.
        attempt: Makes one on a reading of the inputs, and raises whatever the user's code does.
        settle: Refuses what has run but cannot be linearised, and chooses what is trained.
    """

    network: type["Network"]
    attempt: Callable[["Model", PyTree, Options], "Network"]
    settle: Callable[["Network", Options], "Network"]


class ForeignAdam(NamedTuple):
    """Another library's Adam. The first two are what optax would have, with injected settings.

    Attributes:
        shares: Each trained leaf's rate, over the `learning_rate` among the settings.
    """

    hyperparams: dict[str, float]
    inner_state: "optax.ScaleByAdamState"
    shares: list[float]


class Model(abc.ABC):
    """A network as the user gave it, before its variables are drawn.

    A library is one subclass, in a file of `networks/libraries`. It needs `adopt`, `init` and
    `apply`; the rest suits variables in any pytree, whose float arrays are all trained.

    Attributes:
        package: The class is consulted only if the user has imported this.
        given: What the user passed.
        name: What tables and plots call it.
        has_width: Whether it takes `width=`.
        is_pointwise: Whether one point's output is known not to depend on the other points.
        embeds: Whether `apply` gets features of the user's points, and not the points.
        two_layer: The network, if the engines for `TwoLayerReLU` serve it.
        term: Its name, if it is the function of a term.
        vmap: What its users turn a function of one point into one of a batch with.
    """

    package: ClassVar[str] = "jax"
    has_width: ClassVar[bool] = False
    is_pointwise: ClassVar[bool] = False
    embeds: bool = False
    two_layer: TwoLayerReLU | None = None
    term: Name | None = None
    vmap: ClassVar[str] = "jax.vmap"

    def __init__(self, given: Any, name: str = "custom network") -> None:
        self.given, self.name = given, name

    @property
    def holder(self) -> "Model":
        """The model of the library that its variables are from."""
        return self

    @classmethod
    @abc.abstractmethod
    def adopt(cls, given: object) -> "Model | None":
        """The model, if `given` is a network of this library."""

    @abc.abstractmethod
    def init(self, key: jax.Array, example: PyTree, options: Options) -> PyTree:
        """All the variables, trained or not. `example` is a batch of one point."""

    @abc.abstractmethod
    def apply(self, variables: PyTree, x: PyTree) -> jax.Array:
        """The outputs for a batch of points."""

    def framework(self) -> Framework | None:
        """What differentiates it, if that is not JAX."""
        return None

    def require_jax(self) -> None:
        """Refuses a call that traces the model, if that cannot be done."""
        return

    def present(self, variables: PyTree) -> PyTree:
        """The variables in the form that the library's users work with."""
        return variables

    def for_a_call(self, variables: PyTree) -> PyTree:
        """The same for a term's function, which does not keep them."""
        return self.present(variables)

    def variables_of(self, params: PyTree) -> PyTree:
        """Undoes `present`."""
        return params

    def after_a_call(self, variables: PyTree, x: PyTree) -> PyTree:
        """The variables with whatever `apply` has written to them."""
        self.apply(variables, x)
        return variables

    def as_holder(self) -> "Model":
        """The model whose `present` gives what the user passed, for the functions of terms."""
        raise TypeError(
            f"terms take parameters first, and {self.name} is an architecture: pass what its init "
            "returns, and apply it in each term's function"
        )

    def is_all_parameters(self, variables: PyTree) -> bool:
        """Whether it is known without tracing `apply` that none of the variables is state."""
        return False

    def for_optimizer(self, trained: PyTree) -> PyTree:
        """What a loop in this library hands to optax. `trained` has None at all other leaves."""
        return trained

    def check_choice(self, trained: list[bool]) -> None:
        """Refuses a user's choice of leaves, if it has one that cannot be trained."""
        return

    def readings(self, x: object, points: int | None) -> Iterator[inputs.Reading]:
        """The ways to take the training inputs."""
        return inputs.readings(x, points)

    def read_like(self, x: object, example: PyTree, name: str) -> PyTree:
        """Further inputs, taken in the way that gave `example`."""
        return inputs.like(x, example, name)

    def kernel(self, input_dim: int) -> Kernel | TorusKernel | None:
        """The tangent kernel at infinite width, if it is known."""
        return None

    # A library's variables may stand anywhere in a plain `(init, apply)`. So the remaining
    # methods are asked of every imported library, about any model.

    @staticmethod
    def untrained(variables: PyTree, trace: Callable[[], object]) -> list[bool]:
        """Which leaves this library would leave alone. `trace()` applies the model abstractly."""
        return [False] * len(jax.tree.leaves(variables))

    @staticmethod
    def select(trainable: Filter, variables: PyTree) -> list[bool] | None:
        """Which leaves the user's filter names, if it is one of this library's own."""
        return None

    @staticmethod
    def explain(error: Exception) -> str | None:
        """The way out, if this library raised `error` because a layer is in training mode."""
        return None

    @staticmethod
    def objection(params: PyTree, draws: bool, moves: Moves) -> str | None:
        """The way out, if a layer is in training mode and the library has let that pass.

        `params` is what `present` gives, and `draws` says whether `apply` draws random numbers.
        `moves(pick)` says whether a call writes to the arrays that `pick` takes from the variables.
        """
        return None

    @staticmethod
    def read_adam(state: object, params: object) -> ForeignAdam | None:
        """What `state` holds for `params`, if it is one of this library's own optimisers."""
        return None

    @staticmethod
    def call_jax(function: Callable[..., jax.Array], constants: PyTree, *arrays: Any) -> Any:
        """The scalar `function(constants, *arrays)`, for this library's own differentiation; or
        None, if the first of the arrays is not this library's."""
        return None


def example_of(x: PyTree) -> PyTree:
    """The first point as a batch, in JAX's current precision."""
    return jax.tree.map(jnp.asarray, inputs.take(x, np.arange(1)))
