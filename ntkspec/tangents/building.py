"""From a user's `Model` and inputs to a `Network`, once, at the public call."""

import dataclasses
import importlib
from collections.abc import Sequence
from types import ModuleType

from ntkspec.backend.arrays import PyTree
from ntkspec.models.model import Model, Options
from ntkspec.models.modes import Mode
from ntkspec.tangents.jacobian import Framework
from ntkspec.tangents.network import Network


def module_for(model: Model, pattern: str) -> ModuleType:
    """The one with the name of its framework in the `pattern`, which is imported only now."""
    return importlib.import_module(pattern.format(model.framework))


def framework_of(model: Model) -> Framework:
    """The one that it names."""
    return module_for(model, "ntkspec.tangents.{}.building").FRAMEWORK


def build(model: Model, x: object, options: Options, points: int | None = None) -> Network:
    """The network on the user's inputs. `points` is their number, if that is known."""
    if options.width is not None and not model.is_built_in:
        raise ValueError("width applies to built-in networks only: your own has its width")
    framework, failures = framework_of(model), list[Exception]()
    for reading in model.readings(x, points):
        try:
            network = framework.attempt(model, reading.inputs, options)
        except Exception as error:  # The user's code may raise anything on inputs that it dislikes.
            if reading.as_given:
                failures.append(error)
        else:
            return framework.settle(network, options)
    raise failures[0]


def rebuild(networks: Sequence[Network], params: PyTree, options: Options) -> list[Network]:
    """The networks on their points, as the user's `params` are now: their settings too."""
    model = networks[0].model.in_mode(Mode.AS_WRITTEN).starting_at(params)
    model.start, rebuilt, framework = networks[0].completed(model.start), [], framework_of(model)
    for network in networks:
        if network.model.term is not None:
            model = model.for_term(network.model.term, network.model.function)
        now = framework.settle(framework.attempt(model, network.x, options), options)
        if network.batch_size is not None:
            now = dataclasses.replace(now, batch_size=network.batch_size)
        rebuilt.append(now)
    return sharing(rebuilt)


def sharing(networks: Sequence[Network]) -> list[Network]:
    """Networks of one precision with the first's variables, trained where all would train them."""
    first = networks[0].variables
    trained_at = [i for i in first.trained_at if all(i in n.variables.trained_at for n in networks)]
    written_at = sorted({i for network in networks for i in network.variables.written_at})
    shared = first
    if (trained_at, written_at) != (first.trained_at, first.written_at):
        shared = dataclasses.replace(first, trained_at=trained_at, written_at=written_at)
    return [network.with_variables(shared) for network in networks]
