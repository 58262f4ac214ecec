"""The check of the targets' scale: far from what the network gives, as a whole or by column."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from ntkspec.diagnosis import symptoms
from ntkspec.diagnosis.columns import ColumnScales, Limits, Remedy, Rescaling, column_names
from ntkspec.diagnosis.examiner import Cure, Examiner, Reading
from ntkspec.diagnosis.layers import root_mean_square
from ntkspec.diagnosis.result import Finding, joined, rounded, shown
from ntkspec.objective.objective import Objective

LIMITS = Limits(size=15, spread=1 / 50)
# One forcing among terms whose targets are 0 says little of the solution's size.
LIMITS_OF_A_FORCING = Limits(size=1e4, spread=1e-4)
MOST_MISMATCH = 10  # between the targets and what the network gives


def target_scale(
    examiner: Examiner, reading: Reading, whole: Objective, labels: Sequence[object] | None
) -> Iterator[Cure]:
    """Odd scales that the network does not match. Classes have none."""
    if not examiner.is_regression:
        return
    if whole.has_terms:
        yield from _of_terms(examiner, reading, whole)
        return
    (term,) = whole.terms
    columns = ColumnScales.of([term.y[term.weights > 0]])
    everything = np.arange(len(columns.mean))
    remedies = columns.remedies(np.logical_or(*columns.odd_ones()))
    if columns.are_odd(LIMITS):
        remedies = iter([Remedy(everything, columns.standardising(), columns.standardising())])
    for places, advised, change in remedies:
        is_whole = len(places) == len(everything)
        chosen = slice(None) if is_whole else places
        cured = examiner.with_targets(reading, change)
        if _is_matched_by(examiner, reading, cured, term=0, chosen=chosen):
            where = "y" if is_whole else joined(column_names("y", places, labels))
            evidence = (
                f"The targets have {columns.described(chosen)}, and the outputs a size of "
                f"{shown(root_mean_square(reading.outputs[0][:, chosen]))}."
            )
            reading = cured
            yield Cure(advised.finding("target_scale", where, evidence), cured)


def _of_terms(examiner: Examiner, reading: Reading, whole: Objective) -> Iterator[Cure]:
    """The smallest targets stand for the solution, since others may be its derivatives'."""
    sizes = {i: size for i, term in enumerate(whole.terms) if (size := root_mean_square(term.y))}
    if not sizes:
        return
    smallest = min(sizes, key=sizes.__getitem__)
    limits = LIMITS_OF_A_FORCING if len(sizes) == 1 < len(whole.terms) else LIMITS
    if sizes[smallest] <= limits.size and max(sizes.values()) >= limits.spread:
        return
    factor = rounded(1 / sizes[smallest])
    cured = examiner.with_targets(reading, Rescaling(0.0, factor))
    if _is_matched_by(examiner, reading, cured, term=smallest, chosen=slice(None)):
        names = {i: str(whole.networks[i].model.term) for i in sizes}
        evidence = (
            f"The targets of term {names[smallest]!r} have a size of {shown(sizes[smallest])}, "
            f"and its outputs of {shown(root_mean_square(reading.outputs[smallest]))}."
        )
        advice = (
            f"Solve for {factor:g} times the solution. For a linear equation, multiply every "
            "term's y by that."
        )
        yield Cure(
            Finding("target_scale", joined([*names.values()]), evidence, advice, factor), cured
        )


def _is_matched_by(
    examiner: Examiner, before: Reading, after: Reading, term: int, chosen: np.ndarray | slice
) -> bool:
    """Whether the new targets are far nearer to what the network gives, or can soon give."""
    outputs, trained = before.outputs[term], before.set_up.trained
    moved = before.traces[term] @ [root_mean_square(leaf) ** 2 for leaf in trained]
    # Parameters that all start at 0 have no scale, and are taken to move by 1.
    reach = max(root_mean_square(outputs[:, chosen]), math.sqrt(moved)) or math.sqrt(
        before.traces[term].sum()
    )

    def mismatch(reading: Reading) -> float:
        y = reading.set_up.y[term].reshape(outputs.shape)[:, chosen]
        is_level = examiner.objective.has_terms or not y.std(axis=0).any()
        spread = root_mean_square(y if is_level else y - y.mean(axis=0)) or 1.0
        return max(root_mean_square(y - outputs[:, chosen]) / spread, spread / (reach or 1.0))

    return mismatch(before) > max(MOST_MISMATCH, symptoms.RELIEF * mismatch(after))
