"""Results to and from files: their values as JSON beside named arrays, in which NaN survives."""

import collections
import dataclasses
import os
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from ntkspec.boundary import arguments, storage
from ntkspec.boundary.feedback import TrainingWarning, warn
from ntkspec.boundary.layout import Name
from ntkspec.diagnosis.result import Diagnosis
from ntkspec.files import migrations
from ntkspec.files.records import RECORDS, Fields, built
from ntkspec.forecasting.result import Forecast
from ntkspec.measure.decay_result import Decay
from ntkspec.measure.kernel_monitor import KernelHistory, KernelMonitor
from ntkspec.measure.monitor import Monitor, SavedMonitor
from ntkspec.measure.sweeps import Sweep
from ntkspec.models import libraries
from ntkspec.models.model import Model, Options, is_array, paths
from ntkspec.models.modes import Mode
from ntkspec.networks.fourier_features import FourierFeatures
from ntkspec.networks.mlp import MLP
from ntkspec.networks.two_layer import TwoLayerReLU
from ntkspec.objective import terms
from ntkspec.spectral.result import Spectrum
from ntkspec.spectral.sample_result import SampleSpectrum
from ntkspec.tangents.building import framework_of
from ntkspec.tangents.jax.building import as_format_1_drew, draw
from ntkspec.training.run import Run, Trajectory

Result = (
    Diagnosis | Spectrum | SampleSpectrum | Run | Decay | Sweep | Forecast | Monitor | KernelMonitor
)

_NAMES = {record.cls: name for name, record in RECORDS.items()}


def save(result: Result, path: str | os.PathLike) -> None:
    """Writes a diagnosis, a spectrum, a `Run`, `Decay`, `Sweep` or `Forecast`, or a monitor.

    The file is a .npz archive, written atomically and without pickle. A run keeps all its
    variables, trained or not, and a built-in network's description, but none of your own code and
    none of your rows. A forecast keeps what `predict` and `at` need. Both keep what is measured on
    the real network, such as `nonlinearity`, which is computed now. Both monitors keep the points
    and targets that they watch, so that they can go on recording.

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
            "save(result, path) takes a Diagnosis, Spectrum, SampleSpectrum, Run, Decay, Sweep, "
            f"Forecast, Monitor or KernelMonitor, not a {type(result).__name__}"
        )
    if isinstance(result, Run) and not _is_data(result.network):
        result = dataclasses.replace(result, network=None)
    if isinstance(result, Run):
        result = dataclasses.replace(result, trajectory=result.trajectory.for_a_file())
    if isinstance(result, Forecast):
        result = dataclasses.replace(result, saved_nonlinearity=result.nonlinearity)
    encoder, kept = (
        Encoder(),
        result.saved() if isinstance(result, Monitor | KernelMonitor) else result,
    )
    header = {"result": encoder.encode(kept, "result")}
    storage.write_arrays(path, "result", header, encoder.arrays)


def _is_data(network: object) -> bool:
    core = network.network if isinstance(network, FourierFeatures) else network
    return isinstance(core, TwoLayerReLU) or (
        isinstance(core, MLP) and not callable(core.activation)
    )


def load(
    path: str | os.PathLike,
    *,
    network: object = None,
    loss: Any = None,
    learning_rate: Any = None,
    optimizer: Any = None,
    trainable: Any = None,
) -> Any:
    """Reads what `save` wrote, in this release or an earlier one.

    Args:
        path: The file.
        network: For a run of your own network or activation, that network; for one of terms, the
            pair `(params, terms)`. Without it the run has its history and its parameters' leaves,
            but cannot predict. A `KernelMonitor` needs it in the same way, to take more records.
        loss: That monitor's, if it was a function. Likewise a schedule as `learning_rate`, and any
            `optimizer` and `trainable`.

    Returns:
        The result that was saved.

    Raises:
        ValueError: If the file is damaged, comes from a newer release, or is not of that network.
    """
    given = {
        "loss": loss,
        "learning_rate": learning_rate,
        "optimizer": optimizer,
        "trainable": trainable,
    }
    code = {name: value for name, value in given.items() if value is not None}
    header, arrays = storage.read_arrays(path, "result")
    try:
        result = built(decode(header["result"], arrays, header["version"]))
        if isinstance(result, SavedMonitor):
            result = Monitor.restored(result)
    except (LookupError, TypeError, ValueError) as error:
        raise storage.damaged(path, error) from None
    if isinstance(result, KernelHistory):
        return KernelMonitor.restored(result, network, code)
    held = f"and {path} holds a {type(result).__name__}"
    arguments.refuse(f"applies to a KernelMonitor, {held}", **code)
    if not isinstance(result, Run):
        arguments.refuse(f"applies to a Run or a KernelMonitor, {held}", network=network)
        return result
    network = result.network if network is None else network
    if network is None:
        return result
    models, saved = _models_of(network, list(result.term_losses)), result.trajectory
    joined = _join_floats(models[0], saved) if saved.floats_only else _join(models, saved)
    if joined is None:
        raise ValueError(f"the parameters in {path} do not have the shapes of this network's")
    joined = dataclasses.replace(joined, outputs=saved.outputs, measured=saved.measured)
    if not joined.gives_its_outputs():
        raise ValueError(
            f"this network is not the one that {path} was trained with: on the file's parameters "
            "and points it gives other outputs"
        )
    return dataclasses.replace(result, network=network, trajectory=joined)


def _models_of(network: object, names: list[Name]) -> Sequence[Model]:
    """The code behind a run, which had terms of these names, or none."""
    if not names:
        return [libraries.adopt(network)]
    params, given = network if isinstance(network, tuple) and len(network) == 2 else (None, None)
    found = terms.find(given) or {}
    if found.keys() != set(names):
        raise ValueError(f"this run needs network=(params, terms), with the terms {names}")
    return terms.models_of(params, {name: found[name] for name in names})


def _join(models: Sequence[Model], saved: Trajectory) -> Trajectory | None:
    """The file's variables in the model's pytree, which supplies only what is code."""
    start = saved.start
    if saved.state is not None:
        models = [model.in_mode(Mode.TRAINING) for model in models]
    options = Options(width=start.width, seed=start.seed, dtype=start.dtype)
    fresh, structure = jax.tree.flatten(draw(models[0], saved.samples[0], options))
    if _shapes(fresh) != _shapes(start.leaves):
        return None
    leaves = [new if old is None else old for old, new in zip(start.leaves, fresh, strict=True)]
    variables = dataclasses.replace(start, leaves=leaves)
    pairs = zip(models, saved.samples, strict=True)
    kind = framework_of(models[0]).network
    networks = [kind(model, structure, variables, x) for model, x in pairs]
    return Trajectory.of(networks, saved.end, saved.state or [])


def _join_floats(model: Model, saved: Trajectory) -> Trajectory | None:
    """The same for a file of format 1, whose other leaves have to be drawn again."""
    start, (sample,) = saved.start, saved.samples
    drawn = as_format_1_drew(model, sample, start)
    if _shapes(drawn.trained) != _shapes(start.leaves):
        return None
    network = dataclasses.replace(drawn, variables=drawn.variables.after(start.leaves))
    lost = [
        i
        for i, leaf in enumerate(drawn.variables.leaves)
        if is_array(leaf) and i not in drawn.variables.trained_at
    ]
    if lost:
        other = as_format_1_drew(model, sample, dataclasses.replace(start, seed=1))
        names = paths(drawn.whole(drawn.trained))
        random = [
            names[i] for i in lost if (drawn.variables.leaves[i] != other.variables.leaves[i]).any()
        ]
        if random:
            warn(
                f"format 1 did not keep {', '.join(random)}, so seed 0 draws them. If the run had "
                "another seed, its predictions are wrong: pass network=(params, apply), with the "
                "parameters that its seed gave",
                TrainingWarning,
            )
    return Trajectory.of([network], saved.end)


def _shapes(leaves: list[Any]) -> list[tuple[int, ...]]:
    return [np.shape(leaf) if is_array(leaf) else () for leaf in leaves]


class Encoder:
    """Collects the arrays of what it encodes."""

    def __init__(self) -> None:
        self.arrays: dict[str, np.ndarray] = {}

    def encode(self, value: Any, path: str) -> Any:
        """JSON for a value. Code, which a file never holds, becomes null."""
        if value is None or (isinstance(value, str | int) and not is_array(value)):
            return value
        if is_array(value) and jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key):
            data = self.encode(jax.random.key_data(value), path)
            return {"key": data, "impl": str(jax.random.key_impl(value))}
        if is_array(value) or isinstance(value, float | complex):
            self.arrays[path] = np.asarray(value)
            return {"array" if is_array(value) else "number": path}
        if isinstance(value, list):
            return [self.encode(item, f"{path}.{i}") for i, item in enumerate(value)]
        if type(value) is tuple:
            return {"tuple": self.encode(list(value), path)}
        if type(value) is dict:  # As a pytree, it would lose its order.
            return {"dict": self.encode(list(value.values()), path), "keys": list(value)}
        if type(value) in _NAMES:
            name = _NAMES[type(value)]
            fields = {key: getattr(value, field) for key, field in RECORDS[name].fields.items()}
            return {"class": name} | {
                k: self.encode(item, f"{path}.{k}") for k, item in fields.items()
            }
        return None if jax.tree_util.all_leaves([value]) else self._container(value, path)

    def _container(self, node: Any, path: str) -> dict[str, Any]:
        """A node of a pytree of inputs. A class of the user's comes back as a named tuple."""
        children = jax.tree.leaves_with_path(node, is_leaf=lambda child: child is not node)
        steps, items = [step for (step,), _ in children], [item for _, item in children]
        values = self.encode(items, path)
        if all(isinstance(step, jax.tree_util.DictKey) for step in steps):
            return {"dict": values, "keys": [step.key for step in steps]}
        if all(isinstance(step, jax.tree_util.GetAttrKey) for step in steps):
            return {"named": values, "keys": [step.name for step in steps]}
        return {"tuple": values}


def decode(value: Any, arrays: dict[str, np.ndarray], version: int) -> Any:
    """The value that `Encoder` made this JSON of, under the format `version`; records unbuilt."""
    if isinstance(value, list):
        return [decode(item, arrays, version) for item in value]
    if not isinstance(value, dict):
        return value
    fields = {key: decode(item, arrays, version) for key, item in value.items()}
    match fields:
        case {"class": _}:
            return migrations.upgraded(Fields(fields), version)
        case {"array": path}:
            return arrays[path]
        case {"number": path}:
            return arrays[path].item()
        case {"key": data, "impl": impl}:
            return jax.random.wrap_key_data(data, impl=impl)
        case {"dict": values, "keys": keys}:
            return dict(zip(keys, values, strict=True))
        case {"named": values, "keys": keys}:
            return collections.namedtuple("Inputs", keys, rename=True)(*values)
    return tuple(fields["tuple"])
