"""`Examiner`: reads the tangent kernel of a set-up, as it is or after a cure, layer by layer."""

import dataclasses
import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Self, TypeAlias

import numpy as np
from array_api_compat import array_namespace

from ntkspec.backend.arrays import AnyArray, Leaves, PyTree
from ntkspec.boundary.layout import row_ranges
from ntkspec.diagnosis.layers import layers_of, parameter_names, unevenness
from ntkspec.diagnosis.result import Finding
from ntkspec.objective.objective import Objective, Summand
from ntkspec.tangents.jacobian import Jacobian
from ntkspec.tangents.linearisation import Linearisation

# Backward passes of random cotangents: those that sum to 0 over the points, and constant ones.
VARYING_PROBES, CONSTANT_PROBES = 3, 1
# A network has begun to learn if its loss is below this share of that of constant outputs.
LEARNT_BELOW = 0.7
FLAT_BELOW = 1e-3  # of the slope of the loss at half the targets
PRETRAINED_FROM = 1.6  # times the unevenness of random weights, in the median matrix

Change: TypeAlias = Callable[[PyTree], PyTree]


@dataclass(frozen=True, eq=False)
class SetUp:
    """What a cure can change, on the host.

    Attributes:
        trained: The trained leaves.
        x: The sample's inputs, for each term.
        y: Its targets.
        input_changes: What has made those of the user's, and likewise `target_changes`.
    """

    trained: list[np.ndarray]
    x: list[PyTree]
    y: list[PyTree]
    input_changes: tuple[Change, ...] = ()
    target_changes: tuple[Change, ...] = ()

    def with_inputs(self, change: Change) -> Self:
        """With that change to every term's."""
        x = list(map(change, self.x))
        return dataclasses.replace(self, x=x, input_changes=(*self.input_changes, change))

    def with_targets(self, change: Change) -> Self:
        """With that change to every term's."""
        y = list(map(change, self.y))
        return dataclasses.replace(self, y=y, target_changes=(*self.target_changes, change))

    def in_its_units(self, x: PyTree, y: PyTree) -> tuple[PyTree, PyTree]:
        """Further data of the user's, changed as the sample was."""
        for change in self.input_changes:
            x = change(x)
        for change in self.target_changes:
            y = change(y)
        return x, y

    def with_leaves(self, leaves: dict[int, np.ndarray]) -> Self:
        """With other values at those positions."""
        trained = [leaves.get(i, leaf) for i, leaf in enumerate(self.trained)]
        return dataclasses.replace(self, trained=trained)

    def scaled(self, positions: list[int], factor: float) -> Self:
        """With the leaves at those positions multiplied."""
        return self.with_leaves({i: self.trained[i] * factor for i in positions})


@dataclass(frozen=True, eq=False)
class Reading:
    """The kernel of a `set_up`, by Hutchinson's estimate. All readings use the same cotangents.

    Attributes:
        outputs: Those of each term, as (points, outputs).
        traces: Each leaf's part of the mean of ‖∇f‖², as (terms, leaves).
        varying: The same for the gradients less their mean over the points.
        by_unit: For the position of each bias, the same for each of its entries, over all terms.
        loss: That on the sample.
        constant_loss: The lower of those of the outputs' mean, and of zeros.
    """

    set_up: SetUp
    outputs: list[np.ndarray]
    traces: np.ndarray
    varying: np.ndarray
    by_unit: dict[int, np.ndarray]
    loss: float
    constant_loss: float

    @property
    def is_finite(self) -> bool:
        """Whether the outputs and the gradients are."""
        return all(np.isfinite(array).all() for array in (*self.outputs, self.traces))

    @property
    def has_learnt(self) -> bool:
        """Whether it does clearly better than a network that ignores its input."""
        return self.loss < LEARNT_BELOW * self.constant_loss

    @property
    def is_silent(self) -> np.ndarray:
        """Which leaves get no gradient at all."""
        return np.all(self.traces == 0, axis=0)

    @functools.cached_property
    def shares(self) -> np.ndarray:
        """Each leaf's share of the kernel. Terms count alike, whatever their units."""
        return self.pooled(self.traces)

    def pooled(self, by_term: np.ndarray) -> np.ndarray:
        """The mean over the terms of some squares, in units of each term's kernel."""
        totals = self.traces.sum(axis=1)
        return np.tensordot(1 / np.where(totals > 0, totals, np.inf), by_term, 1) / len(totals)


class Cure(NamedTuple):
    """A finding, and the reading after its advice is followed, so far as that can be tried."""

    finding: Finding
    reading: Reading


class Examiner:
    """It compiles one pass forward and one back for each term, which serve every reading.

    Attributes:
        objective: On the sample of points.
        names: Those of the trained leaves.
        layers: The weights among them, with their biases.
        biases: The positions of those.
        given: The set-up as the user has it.
    """

    def __init__(self, objective: Objective) -> None:
        self.objective, self.linearisation = objective, Linearisation(objective.networks)
        network = objective.network
        self.names, self.layers = parameter_names(network), layers_of(network)
        self.given = SetUp(
            trained=list(map(np.asarray, network.trained)),
            x=[each.x for each in objective.networks],
            y=[term.y for term in objective.terms],
        )
        self.biases = [layer.bias for layer in self.layers if layer.bias is not None]
        self._probes = [_probes(each.points, each.layout.outputs) for each in objective.networks]
        self._norms = functools.partial(_norms, biases=self.biases)

    @functools.cached_property
    def is_regression(self) -> bool:
        """Whether the targets are values of the outputs, and not classes."""
        return all(map(_is_regression, self.objective.terms))

    @functools.cached_property
    def is_pretrained(self) -> bool:
        """Whether long training has shaped the weights, though perhaps for another task."""
        matrices = (self.given.trained[layer.weight] for layer in self.layers if layer.is_matrix)
        return bool(np.median([*filter(None, map(unevenness, matrices))] or [0]) > PRETRAINED_FROM)

    def outputs(self, set_up: SetUp) -> list[np.ndarray]:
        """Those of each term, as (points, outputs)."""
        jacobian = self.linearisation.jacobian.on(set_up.x)
        return self._outputs(jacobian, jacobian.put(set_up.trained))

    def _outputs(self, jacobian: Jacobian, trained: Leaves) -> list[np.ndarray]:
        found, layouts = self.linearisation.using(jacobian).outputs(trained), self.objective.layouts
        pairs = zip(layouts, row_ranges(layouts), strict=True)
        return [found[rows].reshape(layout.points, -1) for layout, rows in pairs]

    def read(self, set_up: SetUp) -> Reading:
        """It costs about as much as three training steps on the sample."""
        jacobian = self.linearisation.jacobian.on(set_up.x)
        trained, traces, varying = jacobian.put(set_up.trained), [], []
        by_unit = {bias: np.zeros(set_up.trained[bias].size) for bias in self.biases}
        for position, probes in enumerate(self._probes):
            part, by_leaf = jacobian.part(position), []
            for probe in probes:
                norms, of_units = self.linearisation.run(self._norms, part, trained, probe)
                by_leaf.append(norms**2)
                for bias, values in zip(self.biases, of_units, strict=True):
                    by_unit[bias] += values**2
            traces.append(np.sum(by_leaf, axis=0))
            varying.append(np.sum(by_leaf[:VARYING_PROBES], axis=0))
        outputs = self._outputs(jacobian, trained)
        if self.objective.recipe.center:
            outputs = [0 * each for each in outputs]
        losses = self._losses(outputs, set_up.y)
        return Reading(set_up, outputs, np.array(traces), np.array(varying), by_unit, *losses)

    def first_not_finite(self, set_ups: list[SetUp]) -> SetUp | None:
        """The first whose outputs or gradients are not finite. They differ in their data alone."""
        trained, run = self.linearisation.jacobian.put(set_ups[0].trained), self.linearisation.run
        for set_up in set_ups:
            jacobian = self.linearisation.jacobian.on(set_up.x)
            results = self._outputs(jacobian, trained)
            for position, probes in enumerate(self._probes):
                results.append(run(self._norms, jacobian.part(position), trained, probes[0])[0])
            if not all(np.isfinite(each).all() for each in results):
                return set_up
        return None

    def with_targets(self, reading: Reading, change: Change) -> Reading:
        """The same kernel and outputs, under other targets."""
        set_up = reading.set_up.with_targets(change)
        loss, constant_loss = self._losses(reading.outputs, set_up.y)
        return dataclasses.replace(reading, set_up=set_up, loss=loss, constant_loss=constant_loss)

    def _losses(self, outputs: list[np.ndarray], targets: list[PyTree]) -> tuple[float, float]:
        """That of the outputs, and the lower of those of their means and of zeros."""
        if not all(np.isfinite(f).all() for f in outputs):  # The user's loss may raise on those.
            return math.nan, math.nan
        totals = np.zeros(3)
        for term, f, y in zip(self.objective.terms, outputs, targets, strict=True):
            variants = f, np.tile(f.mean(axis=0), (len(f), 1)), np.zeros_like(f)
            totals += [term.loss.total(each, y, term.weights) for each in variants]
        return float(totals[0]), float(np.fmin(*totals[1:]))


def _probes(points: int, outputs: int) -> np.ndarray:
    """Cotangents u for which Σ ‖Jᵀ u‖² estimates the mean diagonal, as (probes, rows)."""
    rng = np.random.default_rng(0)
    varying = rng.standard_normal((VARYING_PROBES, points, outputs))
    varying = (varying - varying.mean(axis=1, keepdims=True)) / math.sqrt(VARYING_PROBES)
    signs = rng.choice([-1, 1], (CONSTANT_PROBES, 1, outputs))
    constant = np.repeat(signs, points, axis=1) / math.sqrt(CONSTANT_PROBES * points)
    return np.concatenate([varying, constant]).reshape(-1, points * outputs) / math.sqrt(
        points * outputs
    )


def _norms(
    jacobian: Jacobian, trained: Leaves, cotangent: AnyArray, biases: list[int]
) -> tuple[AnyArray, Leaves]:
    """The norm of each leaf of Jᵀ u, and the sizes of the biases' entries."""
    gradient = jacobian.vjp(trained, cotangent)
    xp = array_namespace(*gradient)
    sizes = [xp.abs(leaf).reshape(-1) for leaf in gradient]

    def norm(entries: AnyArray) -> AnyArray:
        """The squares of a vanishing or an exploding gradient are beyond float32."""
        largest = xp.max(entries) if entries.shape[0] else xp.sum(entries)
        return largest * xp.linalg.vector_norm(entries / xp.where(largest > 0, largest, 1))

    return xp.stack(list(map(norm, sizes))), [sizes[bias] for bias in biases]


def _is_regression(term: Summand) -> bool:
    """The loss is flat where the outputs equal the targets, and those are no indicators."""
    y, layout = term.y, term.network.layout
    if term.network.model.term is not None:
        return True
    if not isinstance(y, np.ndarray) or y.size != layout.size or np.isin(y, (0, 1)).all():
        return False
    at_targets = y.reshape(layout.points, -1).astype(float)
    there, beside = (
        np.abs(term.loss.criterion.gradient(at_targets * factor, y)).sum() for factor in (1, 0.5)
    )
    return bool(there <= FLAT_BELOW * beside)
