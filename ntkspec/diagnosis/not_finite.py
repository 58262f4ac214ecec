"""Checks for NaN and inf: in the data, the parameters, the outputs, the gradients and the loss."""

import dataclasses
import math
from collections.abc import Sequence

import numpy as np

from ntkspec.boundary.arguments import NotFiniteError
from ntkspec.diagnosis.columns import column_names
from ntkspec.diagnosis.examiner import Examiner, Reading
from ntkspec.diagnosis.result import Finding, joined
from ntkspec.models import inputs
from ntkspec.objective.objective import Objective

FURTHER_SAMPLES = 16


def spoilt_data(error: NotFiniteError, labels: Sequence[object] | None) -> Finding:
    """Data that holds NaN or inf. `labels` are those of its columns."""
    is_spoilt, places = error.is_spoilt, [error.name]
    if is_spoilt.ndim == 2 and is_spoilt.shape[1] > 1:
        columns = np.flatnonzero(is_spoilt.any(axis=0))
        places = column_names(error.name, columns, labels)
    rows = np.flatnonzero(is_spoilt.reshape(len(is_spoilt), -1).any(axis=1))
    return Finding(
        "not_finite",
        joined(places) + ("" if error.term is None else f" of term {error.term!r}"),
        f"NaN or inf stands in {len(rows):,} of {len(is_spoilt):,} rows, first in row {rows[0]}.",
        "Drop those rows, or fill in the missing values.",
    )


def spoilt_parameters(examiner: Examiner) -> Finding | None:
    """Parameters that hold NaN or inf."""
    counts = [np.count_nonzero(~np.isfinite(leaf)) for leaf in examiner.given.trained]
    if not any(counts):
        return None
    size = sum(leaf.size for leaf, n in zip(examiner.given.trained, counts, strict=True) if n)
    return Finding(
        "not_finite",
        joined([name for name, count in zip(examiner.names, counts, strict=True) if count]),
        f"NaN or inf stands in {sum(counts):,} of the {size:,} entries.",
        "Initialise them again. If training left them so, go back to an earlier checkpoint, and "
        "lower the learning rate.",
    )


def spoilt_results(examiner: Examiner, reading: Reading, whole: Objective) -> Finding | None:
    """Outputs, gradients or a loss that are not finite, though the parameters and the data are.

    One point is enough to spoil a run, so further samples of the `whole` are looked at too.
    """
    if finding := _not_finite_in(examiner, reading):
        return finding
    sizes = [network.points for network in examiner.objective.networks]
    pairs = list(zip(whole.terms, sizes, strict=True))
    needed = max(math.ceil(term.network.points / size) for term, size in pairs)
    if needed == 1:
        return None
    further = []
    for count in range(min(needed, FURTHER_SAMPLES)):
        data = []
        for term, size in pairs:
            rows = (count * size + np.arange(size)) % term.network.points
            data.append(reading.set_up.in_its_units(*inputs.take((term.network.x, term.y), rows)))
        x, y = map(list, zip(*data, strict=True))
        further.append(dataclasses.replace(reading.set_up, x=x, y=y))
    spoilt = examiner.first_not_finite(further)
    return None if spoilt is None else _not_finite_in(examiner, examiner.read(spoilt))


def _not_finite_in(examiner: Examiner, reading: Reading) -> Finding | None:
    terms = examiner.objective.terms
    places = [term.network.model.term for term in terms]
    bad_points = [np.count_nonzero(~np.isfinite(f).all(axis=1)) for f in reading.outputs]
    # Gradients show the place best, and so come first.
    for place, bad, is_spoilt in zip(places, bad_points, ~np.isfinite(reading.traces), strict=True):
        if is_spoilt.any() and not bad:
            whose = "The outputs" if place is None else f"The outputs of term {place!r}"
            return Finding(
                "not_finite",
                joined([examiner.names[i] for i in np.flatnonzero(is_spoilt)]),
                f"{whose} are finite, but their gradients in these parameters are not.",
                "Look just after these layers for a root, norm or power at 0, or for a NaN that "
                "`where` hides. Add a small number inside it.",
            )
    for place, bad, outputs in zip(places, bad_points, reading.outputs, strict=True):
        if bad:
            return Finding(
                "not_finite",
                "the outputs" if place is None else str(place),
                f"The outputs are NaN or inf at {bad} of {len(outputs)} points.",
                "Look for a logarithm, root or division outside its domain, an exponential that "
                "overflows, or an index beyond its embedding.",
            )
    parts = zip(terms, reading.outputs, reading.set_up.y, strict=True)
    slopes = [term.loss.criterion.gradient(f, y) for term, f, y in parts]
    if not (math.isfinite(reading.loss) and all(np.isfinite(slope).all() for slope in slopes)):
        return Finding(
            "not_finite",
            "loss",
            "The outputs are finite, but the loss or its gradient is not.",
            "Look for a logarithm or a root of the raw outputs: use a loss that takes logits.",
        )
    return None
