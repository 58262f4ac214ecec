"""Jᵀ W J: the kernel's counterpart among the parameters, which has the same eigenvalues."""

import jax
import jax.numpy as jnp
import numpy as np

from ntkspec.backend.arrays import Array
from ntkspec.backend.precision import matrix_library
from ntkspec.linalg.operator import Operator
from ntkspec.networks.flat import flattened, like
from ntkspec.networks.tangent_gram import TangentGram


class NormalMatrix(Operator):
    """For the J of a `gram` that is not factored, and a weight for each of its rows.

    Its own rows are the parameters, in the order of `flattened`.
    """

    def __init__(self, gram: TangentGram, weights: np.ndarray) -> None:
        self._gram, self._weights = gram, weights
        self.size, self.rounding = gram.networks[0].variables.size, gram.rounding

    def matmat(self, block: np.ndarray) -> np.ndarray:
        gram = self._gram
        changes = (gram.jvp(like(gram.trained, column)) for column in block.T)
        return np.column_stack([flattened(gram.vjp(self._weights * own)) for own in changes])

    def matrix(self) -> np.ndarray:
        return np.asarray(self._summed()) if self._gram.has_rows else super().matrix()

    def device_matrix(self) -> jax.Array:
        return jnp.asarray(self._summed() if self._gram.has_rows else super().matrix())

    def _summed(self) -> Array:
        with matrix_library() as xp:
            total = xp.zeros((self.size, self.size))
            for part in self._gram.parts:
                rows = xp.asarray(self._gram.rows(part).whole, float)
                weighted = xp.sqrt(self._weights[part, None]) * rows
                total += weighted.T @ weighted
        return total
