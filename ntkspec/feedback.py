"""How the library speaks while it works: warnings and progress bars."""

import inspect
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tqdm import tqdm


class SpectrumWarning(UserWarning):
    """A spectrum has unresolved or negative degrees, or a target lies in its null space."""


class TrainingWarning(UserWarning):
    """A run diverged or left the lazy regime, or a fit had to leave runs out."""


def warn(message: str, category: type[Warning]) -> None:
    """Warns at the first line outside this package, however deep the call."""
    package, level, frame = str(Path(__file__).parent), 1, inspect.currentframe()
    while frame is not None and frame.f_code.co_filename.startswith(package):
        level, frame = level + 1, frame.f_back
    warnings.warn(message, category, stacklevel=level)


def listed(degrees: Any) -> str:
    """Names some degrees in a few words."""
    items: Sequence[Any] = degrees.tolist()
    words = [str(tuple(k) if isinstance(k, list) else k) for k in items]
    if len(words) > 8:
        return f"degrees {', '.join(words[:5])}, …, {words[-1]} ({len(words)} in all)"
    return f"degree{'s' * (len(words) != 1)} {', '.join(words)}"


def progress_bar(total: int | None, label: str, unit: str, show: bool | None) -> Any:
    """A bar on stderr. With `show=None` it appears in a terminal, after one second."""
    return tqdm(
        total=total,
        desc=label,
        unit=unit,
        leave=False,
        disable=None if show is None else not show,
        delay=0 if show else 1,
    )
