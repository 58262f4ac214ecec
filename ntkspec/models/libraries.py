"""The libraries that a network may be written in, and which of them a user's object is from."""

import importlib
import reprlib
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager

from ntkspec.backend.arrays import PyTree
from ntkspec.boundary import randomness
from ntkspec.models import built_in, pair
from ntkspec.models.model import Library, Model

# By the package that a user imports: the module that has its `LIBRARY`.
MODULES = {
    "equinox": "ntkspec.models.equinox",
    "flax.linen": "ntkspec.models.linen",
    "flax.nnx": "ntkspec.models.nnx",
    "torch": "ntkspec.models.pytorch.module",
}


def imported() -> list[Library]:
    """The libraries that the user has loaded. No other can have made their network."""
    loaded = [module for package, module in MODULES.items() if package in sys.modules]
    # A library's network may also be a tuple of two functions, so plain JAX is asked last.
    return [*(importlib.import_module(m).LIBRARY for m in loaded), built_in.LIBRARY, pair.LIBRARY]


def find(given: object) -> Model | None:
    """The model, if `given` is a finite network of any library."""
    return next(filter(None, (library.adopt(given) for library in imported())), None)


def adopt(given: object) -> Model:
    """The model for a `network` argument."""
    model = find(given)
    if model is None:
        raise TypeError(
            f"network={reprlib.repr(given)} must be an MLP, a TwoLayerReLU, FourierFeatures, an "
            "instance of a Flax, Equinox or PyTorch module, or your own (init, apply)"
        )
    return model


def holder_of(params: object) -> Model:
    """The model that holds the `params` of terms: a module, or any pytree."""
    model = find(params)
    if model is None or isinstance(model, pair.Pair):  # Two modules pass for `(init, apply)`.
        return pair.Pair((params, None))
    if not model.has_parameters:
        raise TypeError(
            f"terms take parameters first, and {model.name} is an architecture: pass what its init "
            "returns, and apply it in each term's function"
        )
    return model


def refuse_parameters(network: object, or_computed: bool, **data: object) -> None:
    """Refuses data that is one of the network's parameters, since it would be read only once."""
    for name, value in data.items():
        if any(library.is_parameter(value, network, or_computed) for library in imported()):
            raise ValueError(
                f"{name} comes from a parameter that is trained, and would stay at its first "
                "value: move it into the function, as in lambda model, x: flux(model, x) - "
                "model.q; or pass a detached copy"
            )


def as_it_trains(params: PyTree) -> PyTree:
    """As `Library.as_it_trains`, for the modules of any library."""
    for library in imported():
        params = library.as_it_trains(params)
    return params


def seeded(seed: int, holder: object) -> AbstractContextManager[Callable[[], bool]]:
    """As `randomness.seeded`, for all that a module or a loader may draw from."""
    return randomness.seeded(seed, [s for library in imported() for s in library.sources(holder)])
