"""The linear problem of a step, min ½ ‖r + √w J δ‖² + ½ μ ‖δ‖², and its two sides."""

import abc
from typing import ClassVar

import numpy as np

from ntkspec.linalg.operator import Operator, Weighted
from ntkspec.networks.flat import flattened, like
from ntkspec.networks.normal_matrix import NormalMatrix
from ntkspec.networks.tangent_gram import TangentGram


class Side(abc.ABC):
    """The problem as (A + μ) z = −b, for the J of a `gram` and the weights w of its rows.

    Attributes:
        name: What a `Run` calls it.
        is_factored: Whether it can use a Jacobian in factors.
    """

    name: ClassVar[str]
    is_factored: ClassVar[bool]

    def __init__(self, gram: TangentGram, weights: np.ndarray) -> None:
        self._gram, self._weights = gram, weights

    @abc.abstractmethod
    def operator(self) -> Operator:
        """A."""

    @abc.abstractmethod
    def slope(self, residual: np.ndarray) -> np.ndarray:
        """b, for the weighted residual r."""

    @abc.abstractmethod
    def change(self, z: np.ndarray) -> list[np.ndarray]:
        """δ."""

    @abc.abstractmethod
    def gain(self, slope: np.ndarray, z: np.ndarray, shift: np.ndarray) -> float:
        """How much lower the linearised loss is at the solution z, for μ = `shift`."""

    @abc.abstractmethod
    def least_shift(self, diagonal: np.ndarray) -> np.ndarray:
        """For each unknown, the μ that A's rounding calls for."""

    def _transposed(self, values: np.ndarray) -> list[np.ndarray]:
        return self._gram.vjp(np.sqrt(self._weights) * values)


class KernelSide(Side):
    """A = √w K √w and b = r, with an unknown for each row."""

    name, is_factored = "kernel", True

    def operator(self) -> Operator:
        return Weighted(self._gram, self._weights)

    def slope(self, residual: np.ndarray) -> np.ndarray:
        return residual

    def change(self, z: np.ndarray) -> list[np.ndarray]:
        return self._transposed(z)

    def gain(self, slope: np.ndarray, z: np.ndarray, shift: np.ndarray) -> float:
        left = -shift * z
        return float((slope - left) @ (slope + left)) / 2

    def least_shift(self, diagonal: np.ndarray) -> np.ndarray:
        return np.full_like(diagonal, self._gram.rounding * diagonal.sum())


class ParameterSide(Side):
    """A = Jᵀ w J and b = Jᵀ √w r, with an unknown for each parameter."""

    name, is_factored = "parameters", False

    def operator(self) -> Operator:
        return NormalMatrix(self._gram, self._weights)

    def slope(self, residual: np.ndarray) -> np.ndarray:
        return flattened(self._transposed(residual))

    def change(self, z: np.ndarray) -> list[np.ndarray]:
        return like(self._gram.trained, z)

    def gain(self, slope: np.ndarray, z: np.ndarray, shift: np.ndarray) -> float:
        return float(z @ (shift * z - slope)) / 2

    def least_shift(self, diagonal: np.ndarray) -> np.ndarray:
        """Each has its own, so that parameters in far other units are still learnt."""
        return self._gram.rounding * len(diagonal) * diagonal
