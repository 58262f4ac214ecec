"""Results to and from files."""

import dataclasses
import os
from typing import Any

import jax
import numpy as np

from ntkspec import storage
from ntkspec.domains import Hypercube, Sphere, Torus
from ntkspec.networks.fourier_features import FourierFeatures
from ntkspec.networks.mlp import MLP
from ntkspec.networks.two_layer import TwoLayerReLU
from ntkspec.precision import working_in
from ntkspec.spectral.estimate import Estimate
from ntkspec.spectral.result import Spectrum
from ntkspec.training.decay_result import Decay
from ntkspec.training.model import BuiltIn, build
from ntkspec.training.run import Run
from ntkspec.training.sweep_result import Sweep

Result = Spectrum | Run | Decay | Sweep
# The names of these classes and of their fields are part of the format.
_CLASSES = {
    cls.__name__: cls
    for cls in (
        *(Spectrum, Estimate, Run, Decay, Sweep),
        *(Sphere, Hypercube, Torus, MLP, TwoLayerReLU, FourierFeatures),
    )
}


def _field_names(cls: Any) -> tuple[str, ...]:
    return cls._fields if cls is Estimate else tuple(f.name for f in dataclasses.fields(cls))


def _encode(value: Any, path: str, arrays: dict[str, Any]) -> Any:
    """JSON for a value. Its arrays and floats go to `arrays`, where NaN and inf survive."""
    if isinstance(value, np.ndarray | float):
        arrays[path] = np.asarray(value)
        return {"number" if isinstance(value, float) else "array": path}
    if isinstance(value, list):
        return [_encode(item, f"{path}.{i}", arrays) for i, item in enumerate(value)]
    if type(value) not in _CLASSES.values():
        return value
    fields = {name.lstrip("_"): getattr(value, name) for name in _field_names(type(value))}
    encoded = {name: _encode(item, f"{path}.{name}", arrays) for name, item in fields.items()}
    return {"class": type(value).__name__, **encoded}


def _decode(value: Any, arrays: dict[str, Any]) -> Any:
    if isinstance(value, list):
        return [_decode(item, arrays) for item in value]
    if not isinstance(value, dict):
        return value
    if "array" in value:
        return arrays[value["array"]]
    if "number" in value:
        return float(arrays[value["number"]])
    cls = _CLASSES[value["class"]]
    return cls(*(_decode(value[name.lstrip("_")], arrays) for name in _field_names(cls)))


def save(result: Result, path: str | os.PathLike) -> None:
    """Writes a `Spectrum`, `Run`, `Decay` or `Sweep` to a .npz file, atomically and without pickle.

    A run keeps its parameters and a built-in network's description, but none of your own code.

    Example:
        >>> import tempfile
        >>> s = ns.spectrum(ns.TwoLayerReLU().ntk, ns.Sphere(1), max_degree=8)
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     ns.save(s, f"{folder}/circle.npz")
        ...     ns.load(f"{folder}/circle.npz").method
        'closed_form'
    """
    if not isinstance(result, Result):
        raise TypeError(
            "save(result, path) takes a Spectrum, Run, Decay or Sweep, "
            f"not a {type(result).__name__}"
        )
    if isinstance(result, Run):
        core = getattr(result.network, "network", result.network)
        is_data = isinstance(core, BuiltIn) and not callable(getattr(core, "activation", None))
        result = dataclasses.replace(
            result,
            network=result.network if is_data else None,
            _start=[np.asarray(leaf) for leaf in jax.tree.leaves(result._start)],
            _end=[np.asarray(leaf) for leaf in jax.tree.leaves(result._end)],
            _model=None,
        )
    arrays: dict[str, Any] = {}
    header = {"result": _encode(result, "result", arrays)}
    storage.write_arrays(path, "result", header, arrays)


def load(path: str | os.PathLike, *, network: Any = None) -> Any:
    """Reads what `save` wrote, in this release or an earlier one.

    Args:
        path: The file.
        network: For a run of your own network or activation, that network. Without it the run has
            its history and its parameters' leaves, but cannot predict.

    Raises:
        ValueError: If the file is damaged, or comes from a newer release.
    """
    header, arrays = storage.read_arrays(path, "result")
    try:
        result = _decode(header["result"], arrays)
    except (LookupError, TypeError, ValueError) as error:
        raise storage.damaged(path, error) from None
    if not isinstance(result, Run):
        return result
    network = result.network if network is None else network
    if network is None:
        return result
    with working_in(result._dtype):
        model, fresh = build(network, result._probe_points, result.width, 0, result._dtype)
    leaves, structure = jax.tree.flatten(fresh)
    if [leaf.shape for leaf in leaves] != [leaf.shape for leaf in result._start]:
        raise ValueError(f"the parameters in {path} do not have the shapes of this network's")
    start, end = (jax.tree.unflatten(structure, own) for own in (result._start, result._end))
    return dataclasses.replace(result, network=network, _start=start, _end=end, _model=model)
