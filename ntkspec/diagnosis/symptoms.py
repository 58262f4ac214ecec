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

# The limits of a healthy network, as set on the benchmark group `diagnose-tuning`.
MOST_OUTPUT, LEAST_SPREAD = 2, 3e-3  # times the targets' size, or in logits
MOST_ACTIVATION = 12
MOST_STRETCH = 6
LEAST_SIGNAL = 2e-3
MOST_LAG, MOST_LEAD, MOST_DOMINANCE = 300, 2000, 30  # beside a typical layer's kernel
MOST_STIFFNESS = 100  # between two terms' kernels

RELIEF = 3  # A cure relieves a symptom that it lowers by this factor.
# A cure may raise the loss of a network that has begun to learn by this factor.
LOSS_ALLOWED = 1.2
ROUNDINGS = 1000  # A bias's gradient within so many of its weights' rounding errors is 0.
FEWEST_POINTS = 8  # A term with fewer may not differ between them.
TINY = float(np.finfo(float).tiny)


class Symptom(NamedTuple):
    """A measurement over the limit for a healthy network, and a clause that reports it."""

    severity: float
    text: str


NONE = Symptom(0, "")


def of(
    examiner: Examiner, reading: Reading, layers: Sequence[Layer], cured: Reading | None = None
) -> dict[str, Symptom]:
    """Those of the whole network, and those that point to these layers."""
    own, typical, largest = _kernels(examiner, reading, layers)
    return {
        "overshoot": overshoot(examiner, reading),
        "flatness": _flatness(examiner, reading),
        "swelling": _swelling(examiner, reading, cured or reading),
        "fading": fading(examiner, reading),
        "stiffness": _stiffness(reading),
        "stretch": _stretch(reading, layers),
        "lag": _ratio(typical, own, MOST_LAG, "a typical layer has {} times their kernel"),
        "lead": _ratio(own, typical, MOST_LEAD, "they have {} times a typical layer's kernel"),
        "dominance": _ratio(*largest, MOST_DOMINANCE, "one layer has {} times the median kernel"),
    }


def _ratio(larger: float, smaller: float, limit: float, text: str) -> Symptom:
    ratio = larger / smaller if smaller else 0.0
    return Symptom(ratio / limit, text.format(shown(ratio)))


def _kernels(
    examiner: Examiner, reading: Reading, layers: Sequence[Layer]
) -> tuple[float, float, tuple[float, float]]:
    """The largest share among these layers; the others' median; the largest and median of all."""
    shares = {a: float(reading.shares[a.weight]) for a in examiner.layers if a.is_matrix}
    others = [share for layer, share in shares.items() if layer not in layers]
    own, every = [float(reading.shares[layer.weight]) for layer in layers], [*shares.values()]
    medians = (float(np.median(each or [0])) for each in (others, every))
    return max(own, default=0), next(medians), (max(every, default=0), next(medians))


def wanted_size(examiner: Examiner, reading: Reading) -> float:
    """What the outputs are to become: the smallest targets' root mean square, or 1 for logits.

    Those of other terms may be derivatives.
    """
    sizes = map(root_mean_square, reading.set_up.y) if examiner.is_regression else ()
    return min(filter(None, sizes), default=1.0)


def overshoot(examiner: Examiner, reading: Reading) -> Symptom:
    """The outputs are far larger than that."""
    if not examiner.is_regression:
        size = max(root_mean_square(f - f.mean() * (f.shape[1] > 1)) for f in reading.outputs)
        return Symptom(size / MOST_OUTPUT, f"the outputs have a size of {shown(size)}")
    sizes = min(map(root_mean_square, reading.outputs)), wanted_size(examiner, reading)
    return _ratio(*sizes, MOST_OUTPUT, "the outputs are {} times the targets' size")


def spread(examiner: Examiner, reading: Reading) -> float:
    """How much the outputs vary between points, in units of their wanted size."""
    spreads = (root_mean_square(f - f.mean(axis=0)) for f in reading.outputs if len(f) > 1)
    return max(spreads, default=math.inf) / wanted_size(examiner, reading)


def _flatness(examiner: Examiner, reading: Reading) -> Symptom:
    """The outputs hardly depend on the input. Centred ones start at 0 on purpose."""
    if examiner.objective.recipe.center:
        return NONE
    share = spread(examiner, reading)
    text = f"the outputs vary between points by only {shown(share)} of what they should"
    return Symptom(LEAST_SPREAD / max(share, TINY), text)


def _swelling(examiner: Examiner, reading: Reading, cured: Reading) -> Symptom:
    """Some layer gets large inputs.

    A weight's gradient is its bias's times its input, so their kernels give the input's size. But
    a normalisation takes away the gradient of a bias before it, and leaves only rounding errors.
    """

    def input_size(layer: Layer, at: Reading) -> float:
        of_weight, of_bias = at.shares[layer.leaves]
        return math.sqrt(of_weight / of_bias / layer.fan_in) if of_bias else math.inf

    most = 1 / (ROUNDINGS * examiner.objective.network.rounding)
    sizes = {
        size: layer
        for layer in examiner.layers
        if layer.is_matrix and layer.bias is not None
        if min(size := input_size(layer, reading), input_size(layer, cured)) < most
        and size < math.inf
    }
    if not sizes:
        return NONE
    name, size = layer_name(sizes[max(sizes)], examiner.names), max(sizes)
    return Symptom(size / MOST_ACTIVATION, f"layer {name!r} gets inputs of size {shown(size)}")


def signal(examiner: Examiner, reading: Reading) -> float:
    """The share of the kernel that differs between points, in the term where it is least.

    The biases' part does not count. Behind a ReLU it differs however faint the signal is, until
    the first step has moved them.
    """
    varying, totals = np.delete(reading.varying, examiner.biases, 1), reading.traces.sum(axis=1)
    shares = varying.sum(axis=1) / np.maximum(totals, TINY)
    counts = np.array([len(outputs) >= FEWEST_POINTS for outputs in reading.outputs])
    # A term may be the same at all its points, as a prior on one parameter is.
    noise = (ROUNDINGS * examiner.objective.network.rounding) ** 4
    varies = counts & (shares > noise)
    return float(shares[varies if varies.any() else counts].min(initial=1))


def fading(examiner: Examiner, reading: Reading) -> Symptom:
    """The network can hardly tell its inputs apart."""
    share = signal(examiner, reading)
    text = f"only {shown(share)} of the tangent kernel differs from point to point"
    return Symptom(LEAST_SIGNAL / max(share, TINY), text)


def _stiffness(reading: Reading) -> Symptom:
    """Large weights make derivatives far larger than values."""
    kernels = reading.traces.sum(axis=1)
    smallest = kernels[kernels > 0].min(initial=math.inf)
    return _ratio(kernels.max(), smallest, MOST_STIFFNESS, "one term has {} times another's kernel")


def _stretch(reading: Reading, layers: Sequence[Layer]) -> Symptom:
    """A small relative change of these weights changes the outputs wholly, as under saturation."""
    shares, trained = reading.shares, reading.set_up.trained
    by_layer = (shares[a.weight] * root_mean_square(trained[a.weight]) ** 2 for a in layers)
    size = reading.pooled(np.array([np.mean(outputs**2) for outputs in reading.outputs]))
    text = "a change of 1% in the weights changes the outputs by {}%"
    return _ratio(math.sqrt(max(by_layer, default=0)), math.sqrt(size), MOST_STRETCH, text)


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
    before, after = (of(examiner, each, layers, cured) for each in (reading, cured))
    eased = [s for name, s in before.items() if s.severity > max(1, RELIEF * after[name].severity)]
    return max(eased, default=None) if excess(after) < excess(before) else None


def undoes_learning(before: Reading, after: Reading) -> bool:
    """Weights that training has made large or small are so for a reason."""
    return before.has_learnt and not after.loss <= LOSS_ALLOWED * before.loss
