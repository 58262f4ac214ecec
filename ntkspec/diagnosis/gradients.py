"""Checks of whether gradients arrive: dead units, weights of zero, and cut gradients."""

import numpy as np

from ntkspec.diagnosis import symptoms
from ntkspec.diagnosis.examiner import Cure, Examiner, Reading, SetUp
from ntkspec.diagnosis.layers import Layer, root_mean_square
from ntkspec.diagnosis.result import Finding, joined, shown
from ntkspec.diagnosis.weights import ODD_FROM

# A unit is dead if its kernel would be so many times larger without its bias.
REVIVAL = 1e3
# The share of a layer's units that may be dead: at the start, and once it has learnt.
MOST_DEAD, MOST_DEAD_IF_LEARNT = 0.7, 0.97
LARGE_BIAS = 1.0  # Smaller ones kill only units whose gradient is then exactly 0.
MOST_SUSPECTS = 4
NUDGE = 0.03  # of each parameter, to see whether the outputs depend on it
MOST_NUDGED_ALONE = 24  # layers
WAKING_GAIN = 0.1


def awakened(examiner: Examiner, reading: Reading) -> Reading:
    """As after the first steps, if a zero that has a gradient hides other layers' gradients.

    A last layer, a residual branch or a LoRA factor may start so, and is no fault.
    """
    rng = np.random.default_rng(0)
    fan_in = {layer.weight: layer.fan_in for layer in examiner.layers}
    biases = {layer.bias for layer in examiner.layers}
    while reading.is_finite and reading.is_silent.any():
        zeros = {
            i: (WAKING_GAIN / fan_in.get(i, 1) ** 0.5 * rng.standard_normal(leaf.shape))
            for i, leaf in enumerate(reading.set_up.trained)
            if not (i in biases or reading.is_silent[i] or leaf.any())
        }
        if not zeros:
            break
        trained = reading.set_up.trained
        moved = {i: np.asarray(values, trained[i].dtype) for i, values in zeros.items()}
        reading = examiner.read(reading.set_up.with_leaves(moved))
    return reading


def zero_weights(examiner: Examiner, reading: Reading) -> Cure | None:
    """Matrices of zeros that get no gradient, and so would stay zeros."""
    trained, rng = reading.set_up.trained, np.random.default_rng(0)
    drawn = {
        a.weight: (rng.standard_normal(leaf.shape) / a.fan_in**0.5).astype(leaf.dtype)
        for a in examiner.layers
        if reading.is_silent[a.weight] and not (leaf := trained[a.weight]).any()
    }
    if not drawn:
        return None
    cured = examiner.read(reading.set_up.with_leaves(drawn))
    if cured.is_silent.sum() >= reading.is_silent.sum():
        return None
    finding = Finding(
        "layer_scale",
        joined([examiner.names[i] for i in drawn]),
        "These weights are all 0 and get no gradient, so they would stay 0.",
        "Initialise them at random.",
    )
    return Cure(finding, cured)


def dead_units(examiner: Examiner, reading: Reading) -> Cure | None:
    """A layer whose bias keeps most of its units where their activation is flat."""
    trained = reading.set_up.trained
    limit = MOST_DEAD_IF_LEARNT if reading.has_learnt else MOST_DEAD
    suspects = {
        bias: size
        for bias, kernel in reading.by_unit.items()
        if (size := root_mean_square(trained[bias]))
        and (np.mean(kernel == 0) > limit or (size > LARGE_BIAS and not reading.has_learnt))
    }
    for layer in examiner.layers:  # A usual bias decides alone where the weights are tiny.
        is_faint = not reading.has_learnt and layer.gain(trained) * ODD_FROM < 1
        if is_faint and layer.bias in suspects and suspects[layer.bias] <= LARGE_BIAS:
            del suspects[layer.bias]
    for bias in sorted(suspects, key=suspects.__getitem__, reverse=True)[:MOST_SUSPECTS]:
        cured = examiner.read(reading.set_up.scaled([bias], 0))
        before, after = reading.by_unit[bias], cured.by_unit[bias]
        if not (cured.is_finite and after.any()):
            continue
        is_dead, stays_dead = (REVIVAL * k < np.median(after[after > 0]) for k in (before, after))
        fading, left = (symptoms.fading(examiner, each) for each in (reading, cured))
        biases = f"biases, whose median is {shown(np.median(trained[bias].real))}"
        if is_dead.mean() > limit and (~stays_dead).sum() > 2 * (~is_dead).sum():
            evidence = (
                f"{is_dead.sum():,} of {is_dead.size:,} units pass no gradient at any point. Their "
                f"{biases}, keep them where the activation is flat."
            )
        elif fading.severity > 1 > left.severity and suspects[bias] > LARGE_BIAS:
            evidence = f"The units' {biases}, drown their inputs, and {fading.text}."
        else:
            continue
        name = examiner.names[bias]
        advice = f"Set {name} to 0. If training drove it there, lower the learning rate."
        return Cure(Finding("dead_units", name, evidence, advice, factor=0.0), cured)
    return None


def cut_gradients(examiner: Examiner, reading: Reading) -> tuple[Finding | None, list[str]]:
    """Parameters that move the outputs and yet get no gradient; and the names of unused ones."""
    is_silent = reading.is_silent
    in_layers = {i for layer in examiner.layers for i in layer.leaves}
    groups = [layer.leaves for layer in examiner.layers if is_silent[layer.leaves].all()]
    groups += [[i] for i in np.flatnonzero(is_silent).tolist() if i not in in_layers]
    if len(groups) > MOST_NUDGED_ALONE:
        groups = [[i for group in groups for i in group]]
    outputs = examiner.outputs(reading.set_up) if groups else []
    cut, unused = list[str](), list[str]()
    for group in groups:
        moved = examiner.outputs(_nudged(reading.set_up, group))
        is_used = not all(map(np.array_equal, moved, outputs))
        (cut if is_used else unused).extend(examiner.names[i] for i in group)
    if not cut:
        return None, unused
    finding = Finding(
        "no_gradient",
        joined(cut),
        "The outputs depend on these parameters, but their gradient is exactly 0.",
        "Look just after these layers for detach, no_grad or stop_gradient, or for a step such as "
        "round, sign or argmax. If you mean them to stay fixed, freeze them.",
    )
    return finding, unused


def _nudged(set_up: SetUp, leaves: list[int]) -> SetUp:
    """Zeros stay, since a dead ReLU would pass a change of its bias, and no gradient."""
    rng, trained = np.random.default_rng(0), set_up.trained
    factors = {i: 1 + NUDGE * rng.standard_normal(trained[i].shape, np.float32) for i in leaves}
    return set_up.with_leaves({i: np.asarray(trained[i] * factors[i]) for i in leaves})


def dead_layer(examiner: Examiner, reading: Reading) -> Cure | None:
    """A layer that passes nothing on, whatever its bias: fresh weights revive the network."""
    if reading.has_learnt or symptoms.fading(examiner, reading).severity <= 1:
        return None
    trained, rng = reading.set_up.trained, np.random.default_rng(0)

    def lopsidedness(layer: Layer) -> float:
        return float(np.mean(trained[layer.weight].real < 0))

    silent = [a for a in examiner.layers if a.is_matrix and reading.is_silent[a.weight]]
    for layer in sorted(silent, key=lopsidedness, reverse=True)[:MOST_SUSPECTS]:
        weight = trained[layer.weight]
        fresh = (rng.standard_normal(weight.shape) / layer.fan_in**0.5).astype(weight.dtype)
        set_up = reading.set_up.scaled(layer.leaves, 0).with_leaves({layer.weight: fresh})
        cured = examiner.read(set_up)
        if cured.is_finite and not cured.is_silent[layer.weight]:
            finding = Finding(
                "dead_units",
                joined([examiner.names[i] for i in layer.leaves]),
                "No unit of this layer passes a gradient at any point, so the outputs ignore the "
                "input.",
                "Initialise the layer again. If training left it so, lower the learning rate.",
            )
            return Cure(finding, cured)
    return None


def constant_outputs(examiner: Examiner, reading: Reading) -> Finding | None:
    """Outputs that ignore the input, though no layer that was tried is to blame."""
    is_constant = all(len(f) > 1 and not np.ptp(f, axis=0).any() for f in reading.outputs)
    if not is_constant or symptoms.fading(examiner, reading).severity <= 1:
        return None
    return Finding(
        "no_gradient" if reading.is_silent.all() else "vanishing_signal",
        "the outputs",
        "The outputs are the same at every point, and no change of scale makes them differ.",
        "Look for a clip, a ReLU or a mask that is shut for all inputs, and see whether the inputs "
        "differ at all.",
    )
