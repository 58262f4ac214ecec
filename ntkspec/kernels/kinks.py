"""Where a function is not smooth: a jump in it or in one of its first derivatives, or a power."""

from collections.abc import Callable

import numpy as np

from ntkspec.backend.precision import EPS
from ntkspec.domains import gegenbauer

REACH, FIRST_WIDTH = 128, 4.0
# A panel that is this narrow, and on which the function is still no polynomial, holds a kink.
NARROW, NARROWEST = 2e-4, 4 * EPS
MOST_KINKS = 4  # The integrals' cost grows as the cube of their number.
MOST_PANELS = 4096  # More than this many at once show noise, or kinks without end.
NOISE = 256 * EPS
# Between these distances from a kink, φ′² times the distance must fall by at least this share.
CLOSING_IN, FALLS_BY = (1e-9, 1e-12), 0.01
CLOSING_IN_BY_DIFFERENCES = (1e-3, 1e-5)  # whose steps are too long to come nearer

# Takes a vector of points to a row of values, and to a second one of slopes if those are exact.
Sampler = Callable[[np.ndarray], np.ndarray]


def find(sample: Sampler) -> tuple[float, ...]:
    """The kinks within `REACH` of zero, in order; none if there are more than `MOST_KINKS`.

    Panels are halved for as long as the function is no polynomial on them. They overlap by half,
    since a kink at a panel's edge does not show.
    """
    unit = np.abs(np.nan_to_num(sample(np.linspace(-1.003, 1, 64)), posinf=0, neginf=0))
    scales = np.quantile(unit, 0.75, axis=1)
    width = FIRST_WIDTH
    centres = np.arange(-REACH, REACH + width / 2, width / 2)
    narrow: list[tuple[float, float]] = []
    while 0 < len(centres) <= MOST_PANELS and width > NARROWEST:
        centres = centres[_is_no_polynomial(sample, centres, width, scales)]
        if width < NARROW:
            narrow += [(centre, width) for centre in centres.tolist()]
        width /= 2
        centres = np.unique(centres[:, None] + np.array([-0.5, 0, 0.5]) * width)
    kinks: list[float] = []
    for centre, width in reversed(narrow):
        if all(abs(centre - kink) > 2 * width for kink in kinks):
            kinks.append(_roundest(centre, within=width / 2))
        if len(kinks) > MOST_KINKS:
            return ()
    return tuple(sorted(kinks)) if len(centres) <= MOST_PANELS else ()


def has_integrable_slope(sample: Sampler, kinks: tuple[float, ...], is_exact: bool) -> bool:
    """Whether φ′² has a finite integral across the kinks, unlike that of max(z, 0)^½."""
    if not kinks:
        return True
    distances = CLOSING_IN if is_exact else CLOSING_IN_BY_DIFFERENCES
    points = np.add.outer(np.outer(distances, [-1, 1]), kinks)
    slopes = sample(points.ravel())[1].reshape(points.shape)
    far, near = slopes**2 * np.abs(points - np.array(kinks))
    # No positive power grows faster than this. A steep but smooth step may seem to.
    most = far * distances[0] / distances[1]
    return not ((near > (1 - FALLS_BY) * far) & (near < most)).any()


def _is_no_polynomial(
    sample: Sampler, centres: np.ndarray, width: float, scales: np.ndarray
) -> np.ndarray:
    offsets = gegenbauer.panel_probes() * width / 2
    samples = sample((centres[:, None] + offsets).ravel()).reshape(-1, len(centres), len(offsets))
    with np.errstate(all="ignore"):
        # The points' own rounding moves the samples too. The median leaves out a jump.
        steepness = np.median(np.abs(np.diff(samples) / np.diff(offsets)), axis=-1)
        sizes = scales[:, None] + np.abs(samples).max(axis=-1) + np.abs(centres) * steepness
        return (gegenbauer.panel_misfits(samples) > NOISE * sizes).any(axis=0)


def _roundest(number: float, within: float) -> float:
    """With the fewest decimals. Kinks lie at round numbers, which samples can only bracket."""
    rounded = (round(number, decimals) + 0.0 for decimals in range(17))
    return next((each for each in rounded if abs(each - number) <= within), number)
