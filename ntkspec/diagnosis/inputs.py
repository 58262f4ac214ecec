"""The check of the inputs' scale: too large, too small or far from 0, as a whole or by column."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax
import numpy as np

from ntkspec.backend.arrays import PyTree
from ntkspec.diagnosis import symptoms
from ntkspec.diagnosis.columns import ColumnScales, Limits, column_names, typical
from ntkspec.diagnosis.examiner import Change, Cure, Examiner, Reading, SetUp
from ntkspec.diagnosis.layers import root_mean_square
from ntkspec.diagnosis.result import joined, shown
from ntkspec.models.model import is_inexact
from ntkspec.objective.objective import Objective

LIMITS = Limits(size=8, spread=1 / 20)
# Large columns matter if shuffling them moves the outputs this many times more than shuffling all
# the others does. Before training, it is enough that each does so by the second factor.
DROWNING, DROWNING_EACH = 3, 5
DROWNED_EACH = 15  # Small columns matter if each moves the outputs so many times less.


class _Input(NamedTuple):
    """One array of the inputs: its name, its position among their leaves, and its columns."""

    name: str
    position: int
    columns: ColumnScales

    def changed(self, set_up: SetUp, change: Change) -> SetUp:
        def of_all(x: PyTree) -> PyTree:
            leaves, structure = jax.tree.flatten(x)
            leaves[self.position] = change(leaves[self.position])
            return jax.tree.unflatten(structure, leaves)

        return set_up.with_inputs(of_all)


def input_scale(
    examiner: Examiner, reading: Reading, whole: Objective, labels: Sequence[object] | None
) -> Iterator[Cure]:
    """Odd scales that show in the network. Terms are checked if their points have one form."""
    by_term = [jax.tree.leaves_with_path(network.x) for network in whole.networks]
    if len({tuple((path, a.shape[1:]) for path, a in leaves) for leaves in by_term}) > 1:
        return
    for position, (path, first) in enumerate(by_term[0]):
        if not is_inexact(first):
            continue
        columns = ColumnScales.of([leaves[position][1] for leaves in by_term])
        array = _Input(f"x{jax.tree_util.keystr(path)}", position, columns)
        found = _as_a_whole(examiner, reading, array)
        for cure in [found] if found else _by_column(examiner, reading, array, labels):
            reading = cure.reading
            yield cure


def _as_a_whole(examiner: Examiner, reading: Reading, array: _Input) -> Cure | None:
    if not (array.columns.are_odd(LIMITS) and array.columns.deviation.any()):
        return None
    rescaling = array.columns.standardising()
    cured = examiner.read(array.changed(reading.set_up, rescaling))
    symptom = symptoms.relieved(examiner, reading, cured, examiner.layers)
    if not symptom and np.any(rescaling.shift):  # An offset may hide much, and yet not all.
        before, after = (symptoms.fading(examiner, each) for each in (reading, cured))
        symptom = before if before.severity > symptoms.RELIEF * after.severity else None
    if symptom:
        evidence = f"{array.name} has {array.columns.described()}, and {symptom.text}."
        return Cure(rescaling.finding("input_scale", array.name, evidence), cured)
    return None


def _by_column(
    examiner: Examiner, reading: Reading, array: _Input, labels: Sequence[object] | None
) -> Iterator[Cure]:
    """The model may standardise them itself, so they are shuffled to see how much they count."""
    columns = array.columns
    is_large, is_small = columns.odd_ones()
    is_usual = ~(is_large | is_small) & (columns.spread > 0)
    if not ((is_large | is_small).any() and is_usual.any()):
        return
    outputs = examiner.outputs(reading.set_up)

    def moved_by(chosen: np.ndarray) -> float:
        def shuffled(x: np.ndarray) -> np.ndarray:
            return np.where(chosen, np.random.default_rng(0).permutation(x), x)

        after = examiner.outputs(array.changed(reading.set_up, shuffled))
        return max(root_mean_square(new - old) for new, old in zip(after, outputs, strict=True))

    def fair_share(chosen: np.ndarray) -> float:
        return math.sqrt(chosen.sum() / is_usual.sum())

    by_usual, is_fading = moved_by(is_usual), symptoms.fading(examiner, reading).severity > 1
    most = DROWNING if reading.has_learnt else min(DROWNING, DROWNING_EACH * fair_share(is_large))
    least = 0 if reading.has_learnt else fair_share(is_small) / DROWNED_EACH
    is_large &= is_fading or moved_by(is_large) > most * by_usual
    is_small &= moved_by(is_small) < least * by_usual
    for places, advised, change in columns.remedies(is_large | is_small):
        reading = examiner.read(array.changed(reading.set_up, change))
        names = column_names(array.name, places, labels)
        effect = "drowns the others" if is_large[places[0]] else "hardly moves the outputs"
        evidence = (
            f"{names[0]} has {columns.described(places[:1])}, and {effect}. A typical column's "
            f"deviation is {shown(typical(columns.deviation))}."
        )
        yield Cure(advised.finding("input_scale", joined(names), evidence), reading)
