"""Parameters as one vector, in the order of a whole row of the Jacobian."""

import itertools

import numpy as np

from ntkspec.backend.arrays import Leaves


def flattened(leaves: Leaves) -> np.ndarray:
    """One real vector, in which a complex leaf has its real part and then its imaginary part."""
    parts = ((a.real, a.imag) if np.iscomplexobj(a) else (a,) for a in leaves)
    return np.concatenate([part.ravel() for part in itertools.chain(*parts)])


def like(leaves: Leaves, vector: np.ndarray) -> list[np.ndarray]:
    """Undoes `flattened`."""
    sizes = [leaf.size * (2 if np.iscomplexobj(leaf) else 1) for leaf in leaves]
    result = []
    for leaf, part in zip(leaves, np.split(vector, np.cumsum(sizes)[:-1]), strict=True):
        values = part[: leaf.size] + 1j * part[leaf.size :] if np.iscomplexobj(leaf) else part
        result.append(values.reshape(leaf.shape).astype(leaf.dtype))
    return result
