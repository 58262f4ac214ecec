"""A file for each library that networks are written in. Each names its subclass `MODEL`."""

import functools
import importlib
import pkgutil
import reprlib
import sys

from ntkspec.networks.libraries.pair import Pair
from ntkspec.networks.model import Model

TRAINING_MODE = "the network's dropout and batch statistics must be in inference mode"


@functools.cache
def _known() -> list[type[Model]]:
    names = (module.name for module in pkgutil.iter_modules(__path__))
    found = [importlib.import_module(f"{__name__}.{name}").MODEL for name in names]
    # A library's own network may also be a tuple of two functions, so plain JAX is asked last.
    return sorted(found, key=lambda library: library.package == "jax")


def imported() -> list[type[Model]]:
    """The libraries that the user has loaded. No other can have made their network."""
    return [library for library in _known() if library.package in sys.modules]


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


def require_jax(given: object) -> None:
    """Refuses a network, or the parameters of terms, that optax cannot train."""
    if (model := find(given)) is not None:
        model.require_jax()


def holder_of(params: object) -> Model:
    """The model that holds the `params` of terms: a module, or any pytree."""
    model = find(params)
    return Pair((params, None)) if model is None else model.as_holder()
