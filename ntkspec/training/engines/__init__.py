"""A file for each engine. Each names its subclass `ENGINE`."""

import functools
import importlib
import pkgutil

from ntkspec.boundary import arguments
from ntkspec.tangents.network import Network
from ntkspec.training.engine import Engine


@functools.cache
def _known() -> dict[str, type[Engine]]:
    names = (module.name for module in pkgutil.iter_modules(__path__))
    found = [importlib.import_module(f"{__name__}.{name}").ENGINE for name in names]
    return {kind.name: kind for kind in sorted(found, key=lambda kind: -kind.rank)}


def choose(name: str, network: Network, minibatches: bool = False, devices: int = 1) -> Engine:
    """The engine of that name, or for "auto" the fastest one that applies."""
    name = arguments.choice("engine", name, ("auto", *_known()))
    if minibatches:  # The others gain by arranging the same points once for all steps.
        if name not in ("auto", "dense"):
            raise ValueError(f"engine={name!r} serves the full batch only: use engine='auto'")
        name = "dense"
    if name == "auto":
        candidates = (kind(network, devices) for kind in _known().values())
        return next(each for each in candidates if not each.objection() and each.suits_device())
    engine = _known()[name](network, devices)
    if objection := engine.objection():
        raise ValueError(f"engine={name!r} {objection}: use engine='auto'")
    return engine
