"""`Layer`: a weight array with its bias, found from the parameters' names and shapes."""

import math
import re
from collections import defaultdict
from typing import NamedTuple

import jax
import numpy as np

from ntkspec.backend.arrays import Leaves
from ntkspec.models.model import is_inexact, paths
from ntkspec.tangents.network import Network

_BIAS = r"bias(?:es)?|beta|offset|(?<![a-z])b(?![a-z])"
_WEIGHT = r"weights?|kernels?|scale|gamma|(?<![a-z])w(?![a-z])"
FEWEST_ROWS = 16


class Layer(NamedTuple):
    """Its leaves are given by their positions among the trained ones.

    Attributes:
        fan_in: The inputs of one unit; 1 for the scale of a normalisation.
        may_be_table: Whether its rows may be added to the signal, as embeddings are, and not
            multiply it. Their usual size then has nothing to do with `fan_in`.
    """

    weight: int
    bias: int | None
    fan_in: int
    is_matrix: bool
    may_be_table: bool

    @property
    def leaves(self) -> list[int]:
        """Its weight, and its bias if it has one."""
        return [self.weight] if self.bias is None else [self.weight, self.bias]

    def gain(self, trained: Leaves) -> float:
        """By how much independent weights of this size multiply a signal: 1.4 under He's rule."""
        return root_mean_square(trained[self.weight]) * math.sqrt(self.fan_in)


def root_mean_square(array: np.ndarray) -> float:
    """In float64, where the squares of float32 do not overflow."""
    flat = np.abs(array).ravel() if np.iscomplexobj(array) else array.ravel()
    return math.sqrt(np.einsum("i,i", flat, flat, dtype=float) / max(flat.size, 1))


def unevenness(weight: np.ndarray) -> float | None:
    """How much the squares of its rows' norms differ, over what independent Gaussians would give.

    It is None for a matrix that is too small to tell.
    """
    is_tall = weight.shape[0] >= weight.shape[-1]
    rows = weight.reshape(len(weight), -1) if is_tall else weight.reshape(-1, weight.shape[-1]).T
    if min(rows.shape) < FEWEST_ROWS or not rows.any():
        return None
    squares = np.einsum("ij,ij->i", rows.real, rows.real, dtype=float)
    return float(squares.std() / squares.mean() / math.sqrt(2 / rows.shape[1]))


def parameter_names(network: Network) -> list[str]:
    """Those of the trained leaves, as their user knows them."""
    names = paths(network.whole(network.trained))
    # NNX keeps each array as the `value` of a variable, and a lone array has no name.
    return [names[i].removesuffix("/value") or "params" for i in network.variables.trained_at]


def layers_of(network: Network) -> list[Layer]:
    """Every array of two or more axes, and every scale that has a bias."""
    names, shapes = parameter_names(network), [np.shape(leaf) for leaf in network.trained]
    biases = _biases(names, shapes)
    has_tokens = not all(map(is_inexact, jax.tree.leaves(network.x)))
    layers = []
    for weight, shape in enumerate(shapes):
        bias, size = biases.get(weight), math.prod(shape)
        if weight in biases.values() or not size or (len(shape) < 2 and bias is None):
            continue
        if bias is not None:
            units = math.prod(shapes[bias])
        else:  # PyTorch and Equinox have the units first, and Flax and x @ w have them last.
            units = shape[0] if names[weight].endswith("weight") else shape[-1]
        is_named_so = re.search(f"(?:{_WEIGHT})\\W?\\d*$", names[weight].lower())
        may_be_table = bias is None and ((has_tokens and len(shape) == 2) or not is_named_so)
        layers.append(Layer(weight, bias, size // units, len(shape) > 1, may_be_table))
    return layers


def _biases(names: list[str], shapes: list[tuple[int, ...]]) -> dict[int, int]:
    """By their weights: two leaves whose names differ only in their roles, or that are a pair."""
    by_stem, by_parent = defaultdict(list), defaultdict(list)
    for i, name in enumerate(names):
        by_stem[re.sub(f"{_BIAS}|{_WEIGHT}", "", name.lower())].append(i)
        by_parent[re.sub(r"[^./]*$", "", name)].append(i)

    def likeness_to_a_bias(i: int) -> tuple[bool, int, int]:
        is_named_so = bool(re.search(f"(?:{_BIAS})\\W?\\d*$", names[i].lower()))
        return is_named_so, -math.prod(shapes[i]), -len(shapes[i])

    biases: dict[int, int] = {}
    for pair in (*by_stem.values(), *by_parent.values()):
        if len(pair) != 2 or {*pair} & {*biases, *biases.values()}:
            continue
        weight, bias = sorted(pair, key=likeness_to_a_bias)
        units, shape = math.prod(shapes[bias]), shapes[weight]
        is_bias = likeness_to_a_bias(bias)[0] or len(shapes[bias]) < min(len(shape), 2)
        if is_bias and shape and units and math.prod(shape) % units == 0:
            biases[weight] = bias
    return biases


def layer_name(layer: Layer, names: list[str]) -> str:
    """That of its module, if it has one of its own."""
    name = names[layer.weight]
    return re.sub(r"[./](weight|kernel|scale|embedding)$", "", name)
