"""Which `Bands` suit some points."""

import numpy as np

from ntkspec.boundary.feedback import SpectrumWarning, warn
from ntkspec.domains.bands import Bands
from ntkspec.domains.box import Box
from ntkspec.domains.cube import Hypercube
from ntkspec.domains.fitted import Fitted
from ntkspec.domains.grids import Grid, Transformed
from ntkspec.domains.maps import Map, columns_around
from ntkspec.domains.sphere import Sphere
from ntkspec.domains.torus import Torus


def bands_of(
    domain: Box | Torus | Sphere | Hypercube,
    x: np.ndarray,
    weights: np.ndarray,
    target: np.ndarray,
    max_degree: int | None,
    is_literal: bool = False,
) -> Bands:
    """For checked points. `target`, (channels, points), shows whether a grid's ends repeat.
    It is NaN where it is missing.

    A file of format 2 `is_literal`: its records were made without regard to maps, or to any period
    but 1, and further ones must be like them.
    """
    if isinstance(domain, Hypercube):
        if 2**domain.d == len(x) and (grid := Grid.of(np.sign(x))) and set(grid.shape) == {2}:
            return Transformed(domain, grid, weights)
    elif not isinstance(domain, Sphere):
        if grid := Grid.of(x):
            if isinstance(domain, Torus):
                grid = grid.without_repeated_ends(x, target, is_literal)
            # Weights on repeated ends, as the trapezoid rule has them, are no window.
            if grid.points.size == len(x) or not np.ptp(weights):
                return Transformed(domain, grid, weights)
    elif domain.d == 2 and not is_literal:
        # A map reads all its points, even a pole or a repeated meridian of weight 0.
        if not np.isnan(target).any() and (bands := Map.of(x, weights, max_degree)):
            return bands
    elif domain.d == 1 and not is_literal and not np.ptp(weights):
        columns = columns_around(x)
        if columns is not None and len(x) == columns.max() + 2:  # The two ends share one weight.
            weights = 1 / (np.bincount(columns)[columns] * (len(x) - 1))
    fitted = Fitted(domain, x, weights, max_degree)
    if isinstance(domain, Sphere) and fitted.is_uneven and not (is_literal or np.ptp(weights)):
        warn(
            f"the points are not uniform on {domain}, so the powers are shares of the mean square "
            "on them, and not on the sphere: pass weights that even them out",
            SpectrumWarning,
        )
    return fitted
