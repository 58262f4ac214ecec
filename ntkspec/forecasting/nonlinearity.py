"""The real network, beside its linearisation at the parameters that a forecast reaches."""

import bisect
import itertools
import math
from dataclasses import dataclass

import numpy as np

from ntkspec.forecasting.krylov import Krylov
from ntkspec.forecasting.problem import LeastSquares
from ntkspec.linalg.lanczos import Rows
from ntkspec.tangents.gram import TangentGram

# The real network's outputs may be this share of the target away from the linearised ones;
LAZY_BELOW = 0.1
# and this share of what is left to learn, which is as far as halves the loss.
LEFT_SHARE = 1 - math.sqrt(0.5)
LOOKS = 6  # at the real network, that decide whether to warn


@dataclass(frozen=True, eq=False)
class RealNetwork:
    """What it takes to run the real network along a forecast. A file cannot hold it.

    Attributes:
        gram: Its kernel.
        bases: The directions of each of a `Krylov`'s tridiagonal matrices.
        problem: What is forecast.
    """

    gram: TangentGram
    bases: list[Rows]
    problem: LeastSquares

    def distance(self, krylov: Krylov, coefficients: np.ndarray) -> float:
        """‖√w (Δf − J Δθ)‖ / ‖b‖ at the parameters that these coefficients stand for."""
        if not coefficients.any():
            return 0.0
        root = np.sqrt(self.problem.weights)
        values, linear, shrunk = np.zeros_like(root), np.zeros_like(root), 0.0
        size = krylov.norm
        for basis, tridiagonal in zip(self.bases, krylov.tridiagonals, strict=True):
            in_basis, coefficients = np.split(coefficients, [len(tridiagonal.diagonal)])
            values += basis.combined(np.append(in_basis, 0))
            linear += basis.combined(tridiagonal.extended() @ in_basis)
        if krylov.shrinkage is not None:
            shrunk = float(coefficients[0] * krylov.shrinkage.scale)
            linear -= shrunk * krylov.shrinkage.norm * self.bases[1].first
            size = size or krylov.shrinkage.norm
        change = self.gram.real_change(root * values, shrunk)
        with np.errstate(all="ignore"):
            distance = float(np.linalg.norm(root * change - linear) / size)
        return math.inf if math.isnan(distance) else distance

    def first_far(self, krylov: Krylov, coefficients: np.ndarray, losses: np.ndarray) -> int | None:
        """The first of some steps at which it is not lazy, from a few looks. They start at 0."""

        def is_far(index: int) -> bool:
            left = math.sqrt(losses[index] / losses[0])
            return self.distance(krylov, coefficients[index]) > min(LAZY_BELOW, LEFT_SHARE * left)

        if not losses[0]:
            return None
        looks = np.unique(np.linspace(0, len(coefficients) - 1, LOOKS + 1).astype(int))
        for low, high in itertools.pairwise(looks):
            if is_far(high):
                return bisect.bisect_left(range(high), True, low, key=is_far)
        return None
