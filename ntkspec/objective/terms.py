"""`Term`: one part of a loss, as the user writes it."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, TypeGuard

import jax
import numpy as np
from numpy.typing import ArrayLike

from ntkspec.backend.arrays import PyTree
from ntkspec.backend.precision import float64
from ntkspec.boundary import arguments
from ntkspec.boundary.layout import Name
from ntkspec.models import inputs, libraries
from ntkspec.models.model import Model, Options
from ntkspec.tangents.building import build, sharing
from ntkspec.tangents.network import Network, NoGradientError

# A term that draws its points has its loss taken on so many, which no step sees.
UNSEEN_POINTS = 2048
# With the seed and a term's position, these name its streams of random numbers.
UNSEEN_DRAW, HELD_OUT_DRAW, STEPS_DRAW, HELD_BACK_DRAW = range(1, 5)


@dataclass(frozen=True, eq=False, repr=False)
class Term:
    """One part of a loss: weight · ½ mean ‖function(params, x) − y‖², with the mean over `x`.

    `diagnose`, `train`, `gauss_newton`, `balance`, `find_learning_rate`, `forecast`, `curvature`,
    `KernelMonitor` and `sample_spectrum` take `(params, terms)` in place of a network and its data,
    where `terms` is a dict of these by name. The loss is their sum, in your own units: no weight is
    rescaled, and nothing is centred. Terms may differ in their points and outputs.

    Args:
        function: `function(params, x)` takes a batch of points, and gives a number or a row for
            each. `params` is as you pass it: a pytree, or a module of Equinox, NNX or PyTorch.
        x: The points: an array, or a pytree of arrays, with a row per point. Or a function
            `draw(rng, n)`, which gives n of them from a NumPy `Generator`. Each step of `train`
            and of `gauss_newton` then has fresh points. Their losses, and all other calls, use
            a fixed draw of 2,048 that no step sees.
        y: The targets, in the outputs' shape or any that broadcasts to it; or a function that
            gives them for the points, which it gets as `x` has or gives them.
        weight: A number, or one for each of the fixed points. It may be 0.

    Example:
        >>> import numpy as np, optax
        >>> terms = {
        ...     "line": ns.Term(lambda p, x: p[0] + p[1] * x, np.array([1.0, 2.0]), [3.0, 5.0]),
        ...     "origin": ns.Term(lambda p, x: p[0] + 0 * x, np.zeros(1), 1.0, weight=4.0),
        ... }
        >>> run = ns.train(np.zeros(2), terms, optimizer=optax.sgd(0.2), steps=200)
        >>> run.params.round(6), float(run.term_losses["origin"][0])
        (array([1., 2.]), 2.0)
    """

    function: Callable[[Any, Any], Any]
    x: PyTree
    y: ArrayLike | Callable[[Any], ArrayLike] = 0
    _: KW_ONLY
    weight: ArrayLike = 1.0

    def __post_init__(self) -> None:
        if not callable(self.function):
            raise TypeError(f"a Term starts with function(params, x), not {self.function!r}")
        if is_function(self.x) and np.ndim(self.weight):
            raise ValueError(
                "a Term that draws its points has one weight: multiply any that depends on the "
                "point into its function and y"
            )

    def __repr__(self) -> str:
        name = getattr(self.function, "__name__", type(self.function).__name__)
        return f"Term({name}, weight={'by point' if np.ndim(self.weight) else self.weight})"


def find(given: object) -> dict[Name, Term] | None:
    """The terms by name, if `given` is terms. Those of a list are named by their positions."""
    if isinstance(given, Mapping) and not given:
        raise ValueError("an empty dict holds neither points nor terms")
    if isinstance(given, Term | list | tuple):
        given = dict(enumerate([given] if isinstance(given, Term) else given))
    if not isinstance(given, Mapping) or not any(isinstance(t, Term) for t in given.values()):
        return None
    for name, term in given.items():
        if not isinstance(name, str | int):
            raise TypeError(f"the term {name!r} needs a string for its name")
        if not isinstance(term, Term):
            raise TypeError(f"term {name!r} is a {type(term).__name__}, and must be an ns.Term")
    return dict(given)


def on_fixed_points(term: Term, rng: np.random.Generator, count: int = UNSEEN_POINTS) -> Term:
    """The same with arrays for `x` and `y`. If it draws its points, it draws that many."""
    if not (is_function(term.x) or is_function(term.y)):
        return term
    with float64():
        x = term.x(rng, count) if is_function(term.x) else term.x
        if is_function(term.x) and (found := _count(x, count)) != count:
            raise ValueError(f"draw(rng, {count}) gave {found:,} points, and must give {count:,}")
        return replace(term, x=x, y=term.y(x) if is_function(term.y) else term.y)


def is_function(data: object) -> TypeGuard[Callable[..., Any]]:
    """Whether a term's `x` or `y` is one. A variable of NNX is callable too, but has a shape."""
    return callable(data) and not hasattr(data, "shape")


def _count(x: object, expected: int) -> int:
    return inputs.count(next(inputs.readings(x, expected, "draw(rng, n)")).inputs)


def all_on_fixed_points(
    terms: Mapping[Name, Term], seed: int, stream: int = UNSEEN_DRAW, kind: str = "term"
) -> dict[Name, Term]:
    """The same for each, on the draw that stands for it."""
    fixed = {}
    for position, (name, term) in enumerate(terms.items()):
        with naming(name, kind):
            fixed[name] = on_fixed_points(term, np.random.default_rng([seed, position, stream]))
    return fixed


def models_of(params: object, terms: Mapping[Name, Term]) -> list[Model]:
    """Each term's function, as a model of those parameters."""
    last = params[-1] if isinstance(params, tuple | list) and params else params
    if callable(last) and jax.tree_util.all_leaves([last]) and libraries.find(last) is None:
        raise TypeError(
            "terms come after the parameters alone, and not after a kernel or (params, apply): "
            "each Term has its own function"
        )
    holder = libraries.holder_of(params)
    holder.name = f"{holder.name} under {len(terms)} term{'' if len(terms) == 1 else 's'}"
    return [holder.for_term(name, term.function) for name, term in terms.items()]


def networks_of(
    params: object, terms: Mapping[Name, Term], options: Options, kind: str = "term"
) -> list[Network]:
    """Each term's function on its points, in the widest precision in which they all run."""
    networks = []
    for model, (name, term) in zip(models_of(params, terms), terms.items(), strict=True):
        with naming(name, kind):
            data = {"x": term.x, "y": term.y, "weight": term.weight}
            libraries.refuse_parameters(params, or_computed=True, **data)
            networks.append(build(model, term.x, options))
    if len({network.dtype for network in networks}) > 1:
        return networks_of(params, terms, replace(options, dtype="float32"), kind)
    return sharing(networks)


def point_weights(term: Term, points: int) -> np.ndarray:
    """Each point's factor in the loss."""
    if not np.ndim(term.weight):
        return np.full(points, arguments.number("weight", term.weight, zero=True) / points)
    weights = arguments.vector("weight", term.weight, points)
    if weights.min() < 0:
        raise ValueError(f"weight is negative in row {weights.argmin()}")
    return weights / points


@contextlib.contextmanager
def naming(name: Name, kind: str = "term") -> Iterator[None]:
    """Gives a term's name to any error, its function's own too."""
    try:
        yield
    except arguments.NotFiniteError as error:
        error.args, error.term = (f"{kind} {name!r}: {error}",), name
        raise
    except (TypeError, ValueError) as error:
        kinds = NoGradientError, TypeError, ValueError
        same = next(each for each in kinds if isinstance(error, each))
        raise same(f"{kind} {name!r}: {error}") from error
    except Exception as error:
        error.add_note(f"in {kind} {name!r}")
        raise
