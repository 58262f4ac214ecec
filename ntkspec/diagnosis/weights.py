"""Checks of the weights' sizes: a layer that is too large or too small, and a signal that
vanishes or explodes over many layers."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ntkspec.diagnosis import symptoms
from ntkspec.diagnosis.examiner import Cure, Examiner, Reading, SetUp
from ntkspec.diagnosis.layers import Layer, root_mean_square
from ntkspec.diagnosis.result import Finding, Kind, joined, rounded, shown

ALIKE_WITHIN = 2  # Gains that differ by less than this factor count as one.
ODD_FROM = 4  # times the usual gain, or as far below it
HE_GAIN, SIGMOID_GAIN = math.sqrt(2), 4
# The weights on a few coordinates are their frequencies, and may be this large.
MOST_COORDINATES, MOST_GAIN_ON_COORDINATES = 4, 12
SIGNS_OF_SMALL = frozenset({"fading", "flatness", "lead"})
MOST_SUSPECTS = MOST_GAINS_TRIED = 3
BISECTIONS = 5
FADED_AT_USUAL_GAINS = 10  # times the limit. Such networks soon get over a fainter start.
SIGNAL_WANTED = 0.2  # of the kernel, to differ between points
# In units of their wanted size, the outputs vary by less than the first, or exceed the second.
VANISHED_BELOW, EXPLODING_FROM = 0.05, 10
EXPLODING_IF_PRETRAINED = 100  # A new head soon adapts to large features.


class _Suspects(NamedTuple):
    """Layers whose gain is odd in the same way, and the gains that they might have instead."""

    layers: list[Layer]
    gain: float
    usual: list[float]


def layer_scale(examiner: Examiner, reading: Reading) -> Cure | None:
    """Weights of an odd size, if a usual one relieves a symptom."""
    cures = (
        cure
        for suspects in _suspects(examiner, reading.set_up)[:MOST_SUSPECTS]
        for cure in _rescalings(examiner, reading, suspects)
    )
    return min(cures, key=lambda pair: pair[0], default=(0, None))[1]


def _suspects(examiner: Examiner, set_up: SetUp) -> list[_Suspects]:
    """The oddest first."""
    gains = {layer: layer.gain(set_up.trained) for layer in examiner.layers}
    gains = {layer: gain for layer, gain in gains.items() if gain > 0}
    groups: list[_Suspects] = []
    for layer, gain in gains.items():
        others = [g for a, g in gains.items() if a != layer and _sets_the_norm(a)]
        usual = _usual_gains(others) if layer.is_matrix else [1.0]
        if not _is_odd(examiner, layer, gain, usual[0]):
            continue
        if examiner.is_pretrained and not _stands_apart(layer, gains):
            continue
        alike = (g for g in groups if _are_alike(g.gain / g.usual[0], gain / usual[0]))
        if group := next(alike, None):
            group.layers.append(layer)
        else:
            groups.append(_Suspects([layer], gain, usual))
    return sorted(groups, key=lambda group: -abs(math.log(group.gain / group.usual[0])))


def _stands_apart(layer: Layer, gains: dict[Layer, float]) -> bool:
    """From all of its kind. Those of a pretrained network spread over a factor of 10 or more."""
    alike = (
        a for a in gains if (a.is_matrix, a.may_be_table) == (layer.is_matrix, layer.may_be_table)
    )
    others = [gains[a] for a in alike if a != layer] or [1.0]
    return not min(others) / ODD_FROM < gains[layer] < max(others) * ODD_FROM


def _sets_the_norm(layer: Layer) -> bool:
    return layer.fan_in > MOST_COORDINATES and not layer.may_be_table


def _are_alike(first: float, second: float) -> bool:
    return max(first / second, second / first) < ALIKE_WITHIN


def _usual_gains(others: Sequence[float]) -> list[float]:
    """Those of the other layers and of the common initialisations, the commonest first."""
    pool, usual = [*(gain for gain in others if gain < ODD_FROM), 1.0], []
    while pool:
        clusters = ([gain for gain in pool if _are_alike(gain, centre)] for centre in pool)
        largest = max(clusters, key=lambda each: (len(each), -abs(math.log(each[0]))))
        usual.append(min(float(np.median(largest)), HE_GAIN))
        pool = [gain for gain in pool if gain not in largest]
    return usual[:MOST_GAINS_TRIED]


def _is_odd(examiner: Examiner, layer: Layer, gain: float, usual: float) -> bool:
    if gain < usual:
        return gain * ODD_FROM < usual and not layer.may_be_table
    if layer.may_be_table:  # PyTorch draws embeddings with the variance 1.
        return gain > ODD_FROM * math.sqrt(layer.fan_in)
    if layer.is_matrix and layer.fan_in <= MOST_COORDINATES and not examiner.objective.has_terms:
        return gain > MOST_GAIN_ON_COORDINATES
    return gain > ODD_FROM * (usual if _sets_the_norm(layer) else max(usual, 1))


def _rescalings(
    examiner: Examiner, reading: Reading, suspects: _Suspects
) -> Iterator[tuple[tuple[float, int], Cure]]:
    """Each usual gain that helps, after a key that is lowest for the best."""
    layers, is_large = suspects.layers, suspects.gain > suspects.usual[0]
    before = symptoms.of(examiner, reading, layers)
    signs = before.keys() - {"lead", "flatness"} if is_large else SIGNS_OF_SMALL
    if all(_is_last(examiner, layer) for layer in layers) and not is_large:
        return  # It is often meant to start small, and its own gradient soon makes it grow.
    if reading.is_finite and not any(before[name].severity > 1 for name in signs):
        return
    if len(layers) > 1 and not is_large:
        if cure := _amplified(examiner, reading, layers):
            yield (symptoms.excess(symptoms.of(examiner, cure.reading, layers)), 0), cure
        return
    for rank, usual in enumerate(suspects.usual):
        factor = rounded(usual / suspects.gain)
        if (factor < 1) != is_large:
            continue
        leaves = [i for layer in layers for i in _odd_leaves(layer, reading.set_up, factor)]
        cured = examiner.read(reading.set_up.scaled(leaves, factor))
        symptom = symptoms.relieved(examiner, reading, cured, layers)
        if symptom and not symptoms.undoes_learning(reading, cured):
            left = symptoms.excess(symptoms.of(examiner, cured, layers))
            size = f"{shown(max(factor, 1 / factor))} times {'larger' if is_large else 'smaller'}"
            evidence = f"These weights are {size} than usual, and {symptom.text}."
            finding = _multiplying(examiner, "layer_scale", leaves, factor, evidence)
            yield (left, rank), Cure(finding, cured)
            if not left:
                return


def _is_last(examiner: Examiner, layer: Layer) -> bool:
    """Whether it has as many units as the network has outputs."""
    units = examiner.given.trained[layer.weight].size // layer.fan_in
    return any(units in (1, *network.output_shape) for network in examiner.objective.networks)


def _odd_leaves(layer: Layer, set_up: SetUp, factor: float) -> list[int]:
    """Its weights; and its bias too, if that is nearer to their present size than to their new."""
    if layer.bias is None or not (bias := root_mean_square(set_up.trained[layer.bias])):
        return [layer.weight]
    halfway = root_mean_square(set_up.trained[layer.weight]) * math.sqrt(factor)
    return layer.leaves if (bias > halfway) == (factor < 1) else [layer.weight]


def _multiplying(
    examiner: Examiner, kind: Kind, leaves: list[int], factor: float, evidence: str
) -> Finding:
    where = joined([examiner.names[i] for i in leaves])
    what = where if len(leaves) == 1 else "each of them"
    return Finding(kind, where, evidence, f"Multiply {what} by {factor:g} at the start.", factor)


def vanishing_signal(examiner: Examiner, reading: Reading) -> Cure | None:
    """Layers that each lose some of the signal, if larger weights in all of them restore it."""
    return _amplified(examiner, reading, _typical_layers(examiner, reading.set_up))


def _amplified(examiner: Examiner, reading: Reading, layers: list[Layer]) -> Cure | None:
    symptom = symptoms.fading(examiner, reading)
    if not symptom.severity > 1 or reading.has_learnt or reading.is_silent.all() or not layers:
        return None
    gain = float(np.median([layer.gain(reading.set_up.trained) for layer in layers]))
    if gain * ODD_FROM > 1 and symptom.severity < FADED_AT_USUAL_GAINS:
        return None
    if symptoms.spread(examiner, reading) > VANISHED_BELOW:
        return None  # A large constant part of the kernel hides a signal that does arrive.

    def is_enough(cured: Reading) -> bool:
        if not symptoms.overshoot(examiner, cured).severity <= 1:
            return True
        has_signal = symptoms.signal(examiner, cured) > SIGNAL_WANTED
        return has_signal and symptoms.spread(examiner, cured) > 2 * VANISHED_BELOW

    factor, cured = _bisected(examiner, reading, layers, 2 * SIGMOID_GAIN / gain, is_enough)
    if (
        not symptoms.fading(examiner, cured).severity * symptoms.RELIEF < symptom.severity
        or factor <= 1
    ):
        return None
    evidence = f"The signal fades from layer to layer, until {symptom.text}."
    leaves = [layer.weight for layer in layers]
    return Cure(_multiplying(examiner, "vanishing_signal", leaves, factor, evidence), cured)


def exploding_signal(examiner: Examiner, reading: Reading) -> Cure | None:
    """The reverse: large outputs, which no one layer is to blame for."""
    symptom, layers = (
        symptoms.overshoot(examiner, reading),
        _typical_layers(examiner, reading.set_up),
    )
    size = symptom.severity * symptoms.MOST_OUTPUT
    limit = EXPLODING_IF_PRETRAINED if examiner.is_pretrained else EXPLODING_FROM
    if size <= limit or reading.has_learnt or not layers:
        return None

    def is_enough(cured: Reading) -> bool:
        return symptoms.overshoot(examiner, cured).severity * symptoms.MOST_OUTPUT < 1

    farthest = (2 * size) ** (-1 / max(1, len(layers) // 2))
    factor, cured = _bisected(examiner, reading, layers, farthest, is_enough)
    if not symptoms.relieved(examiner, reading, cured, layers):
        return None
    evidence = f"The signal grows from layer to layer, until {symptom.text}."
    leaves = [layer.weight for layer in layers]
    return Cure(_multiplying(examiner, "layer_scale", leaves, factor, evidence), cured)


def at_usual_gain(examiner: Examiner, reading: Reading) -> Reading:
    """With small weights raised to the gain 1, as training will raise them, if that is healthy."""
    layers = _typical_layers(examiner, reading.set_up)
    gain = float(np.median([layer.gain(reading.set_up.trained) for layer in layers] or [1]))
    if reading.has_learnt or gain >= 1:
        return reading
    raised = examiner.read(reading.set_up.scaled([layer.weight for layer in layers], 1 / gain))
    found = symptoms.of(examiner, raised, layers)
    is_healthy = raised.is_finite and all(found[s].severity < 1 for s in ("overshoot", "stretch"))
    return raised if is_healthy else reading


def _typical_layers(examiner: Examiner, set_up: SetUp) -> list[Layer]:
    """The matrices, but for any of a gain of their own, as a SIREN's first is."""
    matrices = (layer for layer in examiner.layers if layer.is_matrix and not layer.may_be_table)
    gains = {layer: gain for layer in matrices if (gain := layer.gain(set_up.trained))}
    return [a for a, gain in gains.items() if gain < ODD_FROM * np.median([*gains.values()])]


def _bisected(
    examiner: Examiner,
    reading: Reading,
    layers: list[Layer],
    farthest: float,
    is_enough: Callable[[Reading], bool],
) -> tuple[float, Reading]:
    """The factor for those weights that is nearest to 1 and enough; or the last that was tried."""
    near, far, best = 1.0, farthest, None
    for _ in range(BISECTIONS):
        factor = rounded(math.sqrt(near * far))
        cured = examiner.read(reading.set_up.scaled([a.weight for a in layers], factor))
        if is_enough(cured):
            far, best = factor, (factor, cured)
        else:
            near = factor
    return best or (factor, cured)
