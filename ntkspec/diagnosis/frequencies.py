"""The check of a coordinate network's frequencies.

To scale a network's frequencies is to scale its inputs, so one model can be scored at x/8 … 8x. The
score is the leave-one-out error of kernel ridge regression with its tangent kernel.
"""

import dataclasses
import functools
import math
from typing import NamedTuple

import numpy as np

from ntkspec.backend.arrays import AnyArray, Leaves
from ntkspec.diagnosis.examiner import Examiner, Reading
from ntkspec.diagnosis.result import Finding, Kind, rounded, shown
from ntkspec.diagnosis.roughness import Field, sharpened
from ntkspec.diagnosis.weights import MOST_COORDINATES, ODD_FROM
from ntkspec.linalg.factorising import threads_for
from ntkspec.models.model import is_inexact
from ntkspec.objective.objective import Objective
from ntkspec.tangents import rows
from ntkspec.tangents.jacobian import Jacobian
from ntkspec.tangents.linearisation import Linearisation

FEWEST_POINTS = 64
OCTAVES, MOST_OCTAVES = 2, 8  # to either side: always scanned, and while the error falls
# Above this share of the variance, the features may be far too sharp, where all scales look alike.
HOPELESS = 0.5
# Hidden weights as small as a SIREN's grow in training. Each such layer adds about so many octaves.
OCTAVES_BY_LAYER = 0.45
LEAST_FACTOR = 2  # for a finding
LEAST_GAIN, LEAST_GAIN_IF_LEARNT = 0.7, 2  # the same, in dB
# A kernel is as smooth as a plain MLP's below this effective rank for each coordinate.
PLAIN_RANK = 2.5


class Scan(NamedTuple):
    """The best factor for the coordinates, and by how many dB it lowers the kernel's error."""

    factor: float
    gain: float

    @property
    def evidence(self) -> str:
        """In a sentence."""
        return (
            f"The tangent kernel predicts each point from its neighbours {shown(self.gain)} dB "
            f"better at {self.factor:g} times the frequencies."
        )


def applies(examiner: Examiner, whole: Objective) -> bool:
    """Whether a network with features fits varying values at a few coordinates, point by point."""
    x, term = whole.network.x, whole.terms[0]
    if whole.has_terms or not (is_inexact(x) and examiner.is_regression):
        return False
    if x[0].size > MOST_COORDINATES or examiner.objective.network.mixes_points:
        return False
    seen = term.weights > 0
    has_data = seen.sum() >= FEWEST_POINTS and all(
        np.ptp(a[seen], axis=0).any() for a in (x, term.y)
    )
    return bool(has_data) and any(layer.fan_in > MOST_COORDINATES for layer in examiner.layers)


class FrequencyCheck:
    """For the set-up of a reading, on all the points that were read and have a weight."""

    def __init__(self, examiner: Examiner, reading: Reading, whole: Objective) -> None:
        (term,) = whole.terms
        seen = term.weights > 0
        field = self._field = Field.of(
            *reading.set_up.in_its_units(term.network.x[seen], term.y[seen])
        )
        network = dataclasses.replace(term.network, x=field.x[field.groups[0]]).for_inference()
        self._linearisation = Linearisation([network])
        self._trained = self._linearisation.jacobian.put(reading.set_up.trained)
        self._least_gain = LEAST_GAIN_IF_LEARNT if reading.has_learnt else LEAST_GAIN
        gains = [layer.gain(reading.set_up.trained) for layer in examiner.layers if layer.is_matrix]
        growing = max(0, sum(gain * ODD_FROM < 1 for gain in gains) - 1)  # One is the last layer.
        self._headroom = 0 if reading.has_learnt else OCTAVES_BY_LAYER * growing
        # Outputs that have been learnt would turn into noise at any other scale.
        self._has_offsets = not (reading.has_learnt or whole.recipe.center)
        signs = np.random.default_rng(0).choice([-1, 1], network.layout.outputs)
        self._cotangents = np.tile(signs, (network.points, 1, 1)).astype(network.dtype)
        self._lazy_error = functools.cache(self._measured_error)

    def verdict(self, guess: float) -> tuple[Scan | None, Finding | None]:
        """The scan, if its factor is of any use; and the finding, if there is one.

        A network with a smooth kernel learns a smooth target by forming its own features, and so
        needs no others. On a rough target, it may need more than any scale of its inputs gives.
        """
        with threads_for(len(self._cotangents)):
            return self._verdict(guess)

    def _verdict(self, guess: float) -> tuple[Scan | None, Finding | None]:
        is_plain = self._effective_rank() < PLAIN_RANK * self._field.x[0].size
        frequency = self._field.frequency_if_rough() if is_plain else None
        if is_plain and frequency is None:
            return None, None
        scan = self._scan(guess)
        octaves = math.log2(scan.factor)
        # Under large steps those layers grow by more, and so a lower frequency may be meant.
        least_octaves = math.log2(LEAST_FACTOR) + (octaves > 0) * self._headroom / 2
        is_worthwhile = scan.gain > self._least_gain and abs(octaves) > least_octaves
        kind: Kind = "too_smooth" if scan.factor > 1 else "too_sharp"
        advice = (
            f"Multiply the features' frequencies by {scan.factor:g}: the σ of Fourier features, "
            "the first ω₀ of a SIREN, or the coordinates themselves."
        )
        if frequency is None:
            finding = Finding(kind, "x", scan.evidence, advice, scan.factor)
            return scan, finding if is_worthwhile else None
        features = f"sin(x @ B) and cos(x @ B), where B is normal with σ = {shown(frequency)}."
        if is_worthwhile and scan.factor > 1:
            advice += f" If the network has no such features, feed it {features}"
            return scan, Finding("too_smooth", "x", scan.evidence, advice, scan.factor)
        evidence = (
            "The tangent kernel is smooth across all the points, and the targets vary within "
            f"a distance of {shown(1 / frequency)}."
        )
        finding = Finding("too_smooth", "x", evidence, f"Feed the network {features}")
        return None, finding

    def _scan(self, guess: float) -> Scan:
        """Scores octaves about 1 and about a `guess`, and goes on while the last is the best."""
        centre = round(math.log2(guess))
        tried = {0, *range(centre - OCTAVES, centre + OCTAVES)}
        reach = range(centre - MOST_OCTAVES, centre + MOST_OCTAVES + 1)
        while True:
            best = min(sorted(tried, key=abs), key=self._error)
            wanted = {best - 1, best + 1}
            if self._error(best) > HOPELESS:
                wanted.add(max(set(range(reach.start, centre)) - tried, default=best))
            if not (further := wanted.intersection(reach) - tried):
                break
            tried |= further
        below, at, above = np.log([self._error(best + step) for step in (-1, 0, 1)])
        bend = below - 2 * at + above
        beside = np.clip((below - above) / (2 * bend), -0.5, 0.5) if 0 < bend < math.inf else 0
        gain = 10 * np.log10(self._error(0) / self._error(best))
        return Scan(rounded(2.0 ** (best + beside - self._headroom)), float(gain))

    def _error(self, octave: int) -> float:
        return sharpened(self._lazy_error(octave), self._lazy_error(octave + 1))

    def _measured_error(self, octave: int) -> float:
        field, kernels, residuals = self._field, [], []
        for group in field.groups:
            kernel, outputs = self._at(2.0**octave * field.x[group])
            if not (np.isfinite(kernel).all() and np.isfinite(outputs).all() and kernel.any()):
                return math.inf
            kernels.append(kernel)
            residuals.append(field.y[group] - self._has_offsets * outputs.reshape(len(group), -1))
        return field.error(kernels, residuals)

    def _effective_rank(self) -> float:
        """(tr K)² / ‖K‖² for the centred kernel, on points from all over."""
        kernel, _ = self._at(self._field.x[self._field.thinned(len(self._cotangents))])
        kernel = kernel - kernel.mean(axis=0)
        kernel -= kernel.mean(axis=1, keepdims=True)
        return float(np.trace(kernel) ** 2 / np.sum(kernel**2))

    def _at(self, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        jacobian = self._linearisation.jacobian.on([x])
        return self._linearisation.run(
            _kernel_and_outputs, jacobian, self._trained, self._cotangents
        )


def _kernel_and_outputs(
    jacobian: Jacobian, trained: Leaves, cotangents: AnyArray
) -> tuple[AnyArray, AnyArray]:
    """Several outputs are taken to share the kernel of one mixture of them."""
    kernel = rows.gram(jacobian.rows(trained, jacobian.points(), cotangents))
    return kernel, jacobian.outputs(trained)
