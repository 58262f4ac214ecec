"""`Case`: one run as its user has set it up, with or without a fault."""

import abc
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

import ntkspec as ns
from benchmarks.planted.tasks import Data, Op, Task

SINE_FREQUENCY = 30.0  # Sitzmann et al.'s
FOURIER_SPREAD = 8.0  # of the features' angular frequencies
Parameters = dict[str, np.ndarray]


def layer_name(position: int) -> str:
    """Both frameworks call the layer at that place in an architecture so."""
    return f"layer{position:02}"


def fourier_matrix(columns: int, count: int) -> np.ndarray:
    return FOURIER_SPREAD * np.random.default_rng(0).standard_normal((columns, count), np.float32)


@dataclass(frozen=True)
class Units:
    """Data in other units: scale · values + offset."""

    scale: Any = 1.0
    offset: Any = 0.0

    def __call__(self, values: np.ndarray) -> np.ndarray:
        return (self.scale * values + self.offset).astype(np.float32)

    def then(self, shift: Any, factor: Any) -> "Units":
        return Units(self.scale * factor, (self.offset - shift) * factor)


@dataclass(frozen=True)
class Case:
    """A task, with all that a fault can change in it.

    Attributes:
        parameters: By the names that their framework gives them.
        frequency: What the network multiplies its coordinates by.
        extra: An operation that follows the layer at some place.
        missing: The column in which one row holds NaN.
    """

    task: Task
    parameters: Parameters
    inputs: Units = Units()
    targets: Units = Units()
    frequency: float = 1.0
    term_weights: dict[str, float] = field(default_factory=lambda: {"inside": 1.0, "edge": 1.0})
    extra: tuple[int, Op] | None = None
    missing: int | None = None

    @property
    def is_classifier(self) -> bool:
        return self.task.data().y.dtype.kind == "i"

    @property
    def data(self) -> Data:
        x, y, x_test, y_test = self.task.data()
        x = self.inputs(x)
        if self.missing is not None:
            x.reshape(len(x), -1)[len(x) // 3, self.missing] = np.nan
        return Data(x, y if self.is_classifier else self.targets(y), self.inputs(x_test), y_test)

    def terms(self) -> dict[str, tuple[np.ndarray, np.ndarray]]:
        """The points and targets of a physics-informed network."""
        equation = self.task.equation
        edge = equation.edge()
        return {
            "inside": self.data[:2],
            "edge": (self.inputs(edge), self.targets(equation.solution(edge))),
        }

    def batches(self) -> list[np.ndarray | slice]:
        """Each step's rows, from shuffled epochs."""
        points, size, steps = len(self.data.x), self.task.batch_size, self.task.steps
        if size is None:
            return [slice(None)] * steps
        rng = np.random.default_rng(0)
        epochs = [rng.permutation(points) for _ in range(math.ceil(steps * size / points))]
        return list(np.concatenate(epochs)[: steps * size].reshape(steps, size))

    def score(self, outputs: np.ndarray) -> float:
        """On held-out points: the accuracy in %, or by how many dB the error is below the targets'
        variance. A run that does worse than a constant counts as that."""
        y = self.data.y_test
        if self.is_classifier:
            return 100 * float(
                max(np.mean(outputs.argmax(axis=1) == y), np.bincount(y).max() / len(y))
            )
        error = np.mean(
            ((outputs.astype(float) - self.targets.offset) / self.targets.scale - y) ** 2
        )
        return float(np.fmax(0, 10 * np.log10(y.var() / error))) if np.isfinite(error) else 0.0


class Loop(NamedTuple):
    """A step on some rows; and what gives the parameters and the held-out outputs so far."""

    step: Callable[[np.ndarray | slice], Any]
    result: Callable[[], tuple[Parameters, np.ndarray]]


class Framework(abc.ABC):
    """Builds and trains a case, without ntkspec."""

    name: str

    @abc.abstractmethod
    def default_parameters(self, task: Task, seed: int) -> Parameters:
        """As its layers draw them."""

    @abc.abstractmethod
    def loop(self, case: Case) -> Loop:
        """That of its user, before the first step."""

    @abc.abstractmethod
    def arguments(self, case: Case) -> tuple[tuple, dict[str, Any]]:
        """Those that its user would give to `ns.diagnose`."""

    def diagnose(self, case: Case) -> Any:
        given, named = self.arguments(case)
        return ns.diagnose(*given, **named)

    def train(self, case: Case, steps: int | None = None) -> tuple[Parameters, np.ndarray]:
        """The parameters after the run, or after its first steps, and the held-out outputs."""
        loop = self.loop(case)
        for rows in case.batches()[:steps]:
            loop.step(rows)
        return loop.result()

    def score(self, case: Case) -> float:
        return case.score(self.train(case)[1])

    def healthy(self, task: Task, seed: int) -> Case:
        """With the task's gain; a SIREN gets Sitzmann et al.'s weights."""
        parameters, rng = self.default_parameters(task, seed), np.random.default_rng(seed)
        for depth, position in enumerate(weighted_layers(task)):
            name = weight_name(parameters, position)
            weight = parameters[name]
            if any(op.kind == "sine" for op in task.ops):
                fan_in = weight.size // task.ops[position].size
                bound = math.sqrt(6 / fan_in) / SINE_FREQUENCY if depth else 1 / fan_in
                parameters[name] = rng.uniform(-bound, bound, weight.shape).astype(np.float32)
                bias = bias_name(parameters, position)
                phases = rng.uniform(-1, 1, parameters[bias].shape) / math.sqrt(fan_in)
                parameters[bias] = phases.astype(np.float32)
            else:
                parameters[name] = np.float32(task.gain[self.name == "PyTorch"]) * weight
        return Case(task, parameters)


def weighted_layers(task: Task) -> list[int]:
    """The places of its dense and convolutional layers."""
    return [i for i, op in enumerate(task.ops) if op.kind in ("dense", "conv")]


def weight_name(parameters: Parameters, position: int) -> str:
    return next(n for n in parameters if layer_name(position) in n and not n.endswith("bias"))


def bias_name(parameters: Parameters, position: int) -> str:
    return next(n for n in parameters if layer_name(position) in n and n.endswith("bias"))
