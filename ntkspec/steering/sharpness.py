"""`Sharpness`: what an equaliser does to the top eigenvalue, which sets SGD's stable rate."""

from collections.abc import Callable

import jax
import numpy as np

from ntkspec.backend import programs
from ntkspec.backend.arrays import Leaves
from ntkspec.backend.precision import rounding_of, working_in
from ntkspec.linalg.lanczos import extreme_eigenvalues
from ntkspec.linalg.operator import Operator
from ntkspec.steering.equalizer import Equalizer
from ntkspec.tangents import rows
from ntkspec.tangents.linearisation import Linearisation
from ntkspec.tangents.network import Network

MOST_PRODUCTS = 12  # for one eigenvalue. Each takes about a step and a half of training.


class Sharpness:
    """Measures the top eigenvalue of Jᵀ H J, where H is a loss's Hessian in the outputs.

    The largest g_k λ_k is no substitute. A real kernel is not diagonal in the waves, and its top
    eigenvalue under the gains is some times higher.
    """

    def __init__(self, network: Network) -> None:
        self._network, self._linearisation = network, Linearisation([network])
        self._hessian_times = programs.reusable(jax.grad(Equalizer.loss, argnums=1))

    def ratio(self, equalizer: Equalizer, trained: Leaves) -> float:
        """That under the equaliser over that under the plain loss; 1 if either is 0."""
        plain = self._top(equalizer, np.zeros_like(equalizer.strength), trained)
        equalised = self._top(equalizer, equalizer.strength, trained)
        return equalised / plain if min(plain, equalised) > 0 else 1.0

    def _top(self, equalizer: Equalizer, strength: np.ndarray, trained: Leaves) -> float:
        dtype, placed = self._network.dtype, self._linearisation.jacobian.put(trained)

        def times(direction: np.ndarray) -> np.ndarray:
            change = self._linearisation.jvp(placed, rows.like(trained, direction))
            by_point = change.astype(dtype).reshape(len(equalizer.points), -1)
            with working_in(dtype):
                slopes = self._hessian_times(equalizer, by_point, np.zeros((), dtype), strength)
            product = self._linearisation.vjp(placed, np.array(slopes, float).ravel())
            # A run that is diverging is left for the loop to stop.
            return np.nan_to_num(rows.flattened(product).astype(float), posinf=0, neginf=0)

        matrix = _ByProducts(times, len(rows.flattened(trained)), rounding_of(dtype))
        return extreme_eigenvalues(matrix, self._network.variables.seed, most=MOST_PRODUCTS).top


class _ByProducts(Operator):
    def __init__(
        self, times: Callable[[np.ndarray], np.ndarray], size: int, rounding: float
    ) -> None:
        self._times, self.size, self.rounding = times, size, rounding

    def matmat(self, block: np.ndarray) -> np.ndarray:
        return np.column_stack([self._times(column) for column in block.T])
