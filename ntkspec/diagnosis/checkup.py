"""`Checkup`: the checks in their order.

Each finding's advice is followed on a copy before the next check looks. So the symptoms of one
cause go with it, and a second cause comes to light.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from ntkspec.diagnosis import frequencies, gradients, inputs, not_finite, targets, terms, weights
from ntkspec.diagnosis.columns import ColumnScales, Rescaling
from ntkspec.diagnosis.examiner import Cure, Examiner, Reading
from ntkspec.diagnosis.result import Finding, abridged, joined, rounded
from ntkspec.objective.objective import Objective

MOST_OF_A_KIND = 3
# These stop learning, and come first. The others only slow it, and keep the order of their checks.
FATAL = ("not_finite", "no_gradient", "dead_units")


class Labels(NamedTuple):
    """The names of the columns of `x` and `y`, where those are data frames."""

    x: Sequence[object] | None
    y: Sequence[object] | None


class Checkup:
    """One pass through all the checks, from the reading of the user's own set-up.

    Attributes:
        findings: The gravest first.
        checked: What has been looked at, in words.
        notes: Sentences on what is no fault, and may still be news.
    """

    def __init__(
        self, examiner: Examiner, reading: Reading, whole: Objective, labels: Labels
    ) -> None:
        """`whole` has all the points that were read, of which the examiner has a sample."""
        self._examiner, self._now, self._whole, self._labels = examiner, reading, whole, labels
        self.findings: list[Finding] = []
        self.checked = ["finite values"]
        self.notes: list[str] = []

    def run(self) -> None:
        """Fills its attributes."""
        examiner = self._examiner
        self._now = gradients.awakened(examiner, self._now)
        self._follow(inputs.input_scale(examiner, self._now, self._whole, self._labels.x))
        if not self._now.is_finite:  # Weights that are far too large overflow.
            self._repeat(weights.layer_scale)
        self._add(not_finite.spoilt_results(examiner, self._now, self._whole))
        if self._now.is_finite:
            self._check_finite_network()
        else:
            self.notes.append("The other checks can run once this is mended.")
        self.findings.sort(key=lambda f: FATAL.index(f.kind) if f.kind in FATAL else len(FATAL))

    def _check_finite_network(self) -> None:
        examiner = self._examiner
        self.checked += ["gradients", "dead units", "the scales of the data and of each layer"]
        self._repeat(gradients.zero_weights)
        self._repeat(gradients.dead_units)
        self._repeat(weights.layer_scale)
        self._repeat(gradients.dead_layer)
        blockage, unused = gradients.cut_gradients(examiner, self._now)
        self._add(blockage)
        if not blockage:  # Otherwise the kernel lacks those layers' parts, and says little.
            self._repeat(weights.vanishing_signal)
            blockage = gradients.constant_outputs(examiner, self._now)
            self._add(blockage)
        if unused and not self._now.is_silent.all():
            self.notes.append(f"The outputs do not depend on {abridged(joined(unused))}.")
        self._follow(targets.target_scale(examiner, self._now, self._whole, self._labels.y))
        self._repeat(weights.exploding_signal)
        if not blockage and len(self._whole.terms) > 1:
            self._check_balance()
        elif not blockage and frequencies.applies(examiner, self._whole):
            self._check_frequencies()

    def _add(self, finding: Finding | None) -> None:
        if finding is not None:
            self.findings.append(finding)

    def _follow(self, cures: Iterable[Cure]) -> None:
        for cure in cures:
            self._now = cure.reading
            self._add(cure.finding)

    def _repeat(self, check: Callable[[Examiner, Reading], Cure | None]) -> None:
        for _ in range(MOST_OF_A_KIND):
            cure = check(self._examiner, self._now)
            if cure is None or cure.finding.where in (f.where for f in self.findings):
                return
            self._follow([cure])

    def _check_balance(self) -> None:
        if self._now.set_up.input_changes:  # Its derivatives will change with those.
            self.notes.append("The terms' balance can be checked once the inputs are mended.")
            return
        self.checked.append("the balance of the terms")
        # With small weights a network is nearly linear, and its derivatives have no kernel yet.
        reading = weights.at_usual_gain(self._examiner, self._now)
        self._add(terms.term_imbalance(self._examiner, reading))

    def _check_frequencies(self) -> None:
        """Coordinates in odd units are too smooth or too sharp as well, and make one finding."""
        columns = ColumnScales.of([self._whole.network.x])
        is_odd = not self._now.set_up.input_changes and columns.are_odd(inputs.LIMITS)
        guess = 1 / (float(columns.deviation.max()) or 1.0) if is_odd else 1.0
        scan, finding = frequencies.FrequencyCheck(self._examiner, self._now, self._whole).verdict(
            guess
        )
        self.checked.append("the frequencies")
        earlier = [f for f in self.findings if (f.kind, f.where) == ("input_scale", "x")]
        if scan and earlier and earlier[0].factor:
            both = Rescaling(earlier[0].shift, rounded(earlier[0].factor * scan.factor))
            merged = both.finding("input_scale", "x", earlier[0].evidence)
            self.findings[self.findings.index(earlier[0])] = merged
        elif scan and finding and abs(math.log(scan.factor / guess)) < abs(math.log(scan.factor)):
            evidence = f"x has {columns.described()}. {scan.evidence}"
            self._add(Rescaling(0.0, scan.factor).finding("input_scale", "x", evidence))
        else:
            self._add(finding)
