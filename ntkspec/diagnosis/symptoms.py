"""What shows in a reading when a signal is too large or too small, and whether a cure relieves it.

An unusual scale is no fault by itself, since the model may make up for it: it may divide its pixels
by 255, or multiply a SIREN's layers by 30. So each check needs a symptom that its cure relieves.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ntkspec.diagnosis.examiner import Examiner, Reading
from ntkspec.diagnosis.layers import Layer, layer_name, root_mean_square
from ntkspec.diagnosis.result import shown

# The limits of a healthy network. `benchmarks/planted` has the architectures that they were set on.
MOST_OUTPUT = 2  # times the targets' size, or in logits
MOST_ACTIVATION = 12
MOST_STRETCH = 6
LEAST_SIGNAL = 2e-3
MOST_LAG, MOST_LEAD = 300, 2000
RELIEF = 3  # A cure relieves a symptom that it lowers by this factor.
# A cure may raise the loss of a network that has begun to learn by this factor.
LOSS_ALLOWED = 1.2
ROUNDINGS = 100  # A bias's gradient within so many of its weights' rounding errors is 0.


class Symptom(NamedTuple):
    """A measurement over the limit for a healthy network, and a clause that reports it."""

    severity: float
    text: str


def of(examiner: Examiner, reading: Reading, layers: Sequence[Layer]) -> dict[str, Symptom]:
    """Those of the whole network, and those that point to these layers."""
    return {
        "overshoot": overshoot(examiner, reading),
        "swelling": _swelling(examiner, reading),
        "fading": fading(examiner, reading),
        "stretch": _stretch(reading, layers),
        "lag": _lag(examiner, reading, layers),
        "lead": _lead(examiner, reading, layers),
    }


def wanted_size(examiner: Examiner, reading: Reading) -> float:
    """What the outputs are to become: the targets' root mean square, or 1 for logits."""
    return (examiner.is_regression and max(map(root_mean_square, reading.set_up.y))) or 1.0


def overshoot(examiner: Examiner, reading: Reading) -> Symptom:
    """The outputs are far larger than that."""
    if not examiner.is_regression:
        size = max(root_mean_square(f - f.mean() * (f.shape[1] > 1)) for f in reading.outputs)
        return Symptom(size / MOST_OUTPUT, f"the outputs have the size {shown(size)}")
    ratio = reading.output_size / wanted_size(examiner, reading)
    return Symptom(ratio / MOST_OUTPUT, f"the outputs are {shown(ratio)} times the targets' size")


def _swelling(examiner: Examiner, reading: Reading) -> Symptom:
    """Some layer gets large inputs.

    A weight's gradient is its bias's times its input, so their kernels give the input's size.
    """
    shares, noise = reading.shares, examiner.objective.network.rounding
    sizes = {
        math.sqrt(shares[layer.weight] / shares[layer.bias] / layer.fan_in): layer
        for layer in examiner.layers
        # A normalisation takes away the gradient of a bias before it, but for rounding errors.
        if layer.is_matrix and layer.bias is not None and _has_bias(reading, layer, noise)
    }
    if not sizes:
        return Symptom(0, "")
    size = max(sizes)
    name = layer_name(sizes[size], examiner.names)
    return Symptom(size / MOST_ACTIVATION, f"layer {name!r} gets inputs of the size {shown(size)}")


def _has_bias(reading: Reading, layer: Layer, rounding: float) -> bool:
    of_weight, of_bias = reading.shares[layer.leaves]
    return bool(of_bias > (ROUNDINGS * rounding) ** 2 * of_weight / layer.fan_in)


def signal(examiner: Examiner, reading: Reading) -> float:
    """The share of the kernel that differs between points.

    The biases' part does not count. Behind a ReLU it differs however faint the signal is, until
    the first step has moved them.
    """
    varying = reading.pooled(reading.varying)
    return float(np.delete(varying, examiner.biases).sum())


def fading(examiner: Examiner, reading: Reading) -> Symptom:
    """The network can hardly tell its inputs apart."""
    share = signal(examiner, reading)
    if all(len(outputs) == 1 for outputs in reading.outputs):
        return Symptom(0, "")
    text = f"only {shown(share)} of the tangent kernel differs from point to point"
    return Symptom(LEAST_SIGNAL / max(share, np.finfo(float).tiny), text)


def _stretch(reading: Reading, layers: Sequence[Layer]) -> Symptom:
    """A small relative change of these weights changes the outputs wholly, as under saturation."""
    shares, trained = reading.shares, reading.set_up.trained
    by_layer = (shares[a.weight] * root_mean_square(trained[a.weight]) ** 2 for a in layers)
    moved = max(by_layer, default=0.0)
    size = reading.pooled(np.array([np.mean(outputs**2) for outputs in reading.outputs]))
    ratio = math.sqrt(moved / size) if size else 0.0
    text = f"a change of 1% in the weights changes the outputs by {shown(ratio)}%"
    return Symptom(ratio / MOST_STRETCH, text)


def _kernels(examiner: Examiner, reading: Reading, layers: Sequence[Layer]) -> tuple[float, float]:
    """The largest share of the kernel among these layers, and the median among the others."""
    shares = reading.shares
    others = [shares[a.weight] for a in examiner.layers if a.is_matrix and a not in layers]
    return max((shares[a.weight] for a in layers), default=0.0), float(np.median(others or [0]))


def _lag(examiner: Examiner, reading: Reading, layers: Sequence[Layer]) -> Symptom:
    """These layers learn far more slowly than the others."""
    own, others = _kernels(examiner, reading, layers)
    ratio = others / own if own else 0.0
    text = f"their part of the tangent kernel is {shown(ratio)} times below a typical layer's"
    return Symptom(ratio / MOST_LAG, text)


def _lead(examiner: Examiner, reading: Reading, layers: Sequence[Layer]) -> Symptom:
    """The reverse. It is no symptom in an output layer, which is often meant to start small."""
    own, others = _kernels(examiner, reading, layers)
    widths = {reading.set_up.trained[layer.weight].size // layer.fan_in for layer in layers}
    is_last = widths <= {1, *(n for each in examiner.objective.networks for n in each.output_shape)}
    ratio = own / others if others and not is_last else 0.0
    text = f"their part of the tangent kernel is {shown(ratio)} times a typical layer's"
    return Symptom(ratio / MOST_LEAD, text)


def excess(symptoms: dict[str, Symptom]) -> float:
    """The sum of the logarithms of those beyond their limits; 0 for a healthy network."""
    return sum(math.log(max(symptom.severity, 1)) for symptom in symptoms.values())


def relieved(
    examiner: Examiner, reading: Reading, cured: Reading, layers: Sequence[Layer]
) -> Symptom | None:
    """The worst symptom that a cure relieves, unless it makes the others worse by as much."""
    if not cured.is_finite:
        return None
    if not reading.is_finite:
        return Symptom(math.inf, "the outputs or their gradients overflow")
    before, after = (of(examiner, each, layers) for each in (reading, cured))
    eased = [s for name, s in before.items() if s.severity > max(1, RELIEF * after[name].severity)]
    return max(eased, default=None) if excess(after) < excess(before) else None


def undoes_learning(before: Reading, after: Reading) -> bool:
    """Weights that training has made large or small are so for a reason."""
    return before.has_learnt and not after.loss <= LOSS_ALLOWED * before.loss
