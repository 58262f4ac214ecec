"""How the library speaks while it works: warnings and progress bars."""

import inspect
import warnings
from pathlib import Path

import numpy as np
from tqdm import tqdm

SAME_SUM_WITHIN = 1e-4
# What ends the warning of a run that has not learnt.
SEE_DIAGNOSE = "ns.diagnose looks for the cause, at the start or at the run's params."


class SpectrumWarning(UserWarning):
    """A spectrum has unresolved or negative degrees, a target lies in its null space, or a
    prediction reaches beyond what the spectrum or the method can support."""


class TrainingWarning(UserWarning):
    """A run diverged, left the lazy regime or was spoilt by rounding; or a part of a network, a
    checkpoint or a fit is not what it may seem."""


def warn(message: str, category: type[Warning]) -> None:
    """Warns at the first line outside this package, however deep the call."""
    package, level, frame = str(Path(__file__).parents[1]), 1, inspect.currentframe()
    while frame is not None and frame.f_code.co_filename.startswith(package):
        level, frame = level + 1, frame.f_back
    warnings.warn(message, category, stacklevel=level)


def listed(degrees: np.ndarray) -> str:
    """Names some degrees in a few words."""
    words = [str(tuple(k) if isinstance(k, list) else k) for k in degrees.tolist()]
    if len(words) > 8:
        return f"degrees {', '.join(words[:5])}, …, {words[-1]} ({len(words)} in all)"
    return f"degree{'s' * (len(words) != 1)} {', '.join(words)}"


def rescaling(weights_sum: float) -> str:
    """What a rate must be followed by, if the user's weights were divided by that number."""
    if abs(weights_sum - 1) < SAME_SUM_WITHIN:
        return ""
    return (
        f" Rates are for the weights divided by {weights_sum:.4g}: divide them by that for a loop "
        "with the weights as they are, or give the weights to an ns.Term."
    )


def progress_bar(total: int | None, label: str, unit: str, show: bool | None) -> tqdm:
    """A bar on stderr. With `show=None` it appears in a terminal, after one second."""
    return tqdm(
        total=total,
        desc=label,
        unit=unit,
        leave=False,
        disable=None if show is None else not show,
        delay=0 if show else 1,
    )
