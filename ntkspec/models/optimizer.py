"""`OptimizerCopy`: the user's optimiser at its present state, to be tried on made-up gradients."""

import abc
import enum
from collections.abc import Sequence

import numpy as np


class Memory(enum.Enum):
    """What a copy keeps of the gradients that it has seen. It always keeps its settings."""

    ALL = enum.auto()
    THEIR_NUMBER = enum.auto()
    NONE = enum.auto()


class OptimizerCopy(abc.ABC):
    """Gradients and updates are float64 vectors over the trained leaves in turn.

    Attributes:
        rate: Its highest learning rate, if it says what that is.
    """

    rate: float | None = None

    @abc.abstractmethod
    def last_update(self, gradients: Sequence[np.ndarray], memory: Memory) -> np.ndarray:
        """What a new copy makes of the last of those. The parameters stay where they are."""
