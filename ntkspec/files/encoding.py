"""Values as JSON beside named arrays, in which NaN and inf survive."""

import collections
from typing import Any

import jax
import numpy as np

from ntkspec.files import migrations
from ntkspec.files.records import RECORDS, Fields
from ntkspec.models.trainable import is_array

_NAMES = {record.cls: name for name, record in RECORDS.items()}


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
