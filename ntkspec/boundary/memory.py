"""The one check that work fits in memory, which is made before that memory is taken."""

import math
import os
from pathlib import Path
from typing import NamedTuple

HOST_SHARE = 0.75  # of its memory, that one piece of work may take


class Room(NamedTuple):
    """The bytes that work may take in some place, such as "the host"."""

    size: float = math.inf
    place: str = "the host"


def host_memory() -> float:
    """Bytes of memory on this host, or in this container if it has fewer."""
    try:
        physical = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    except (AttributeError, ValueError):
        return 16e9
    try:
        return min(physical, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    except (OSError, ValueError):
        return physical


def require(size: float, what: str, fix: str, room: Room | None = None) -> None:
    """Refuses work of that many bytes if it does not fit: in the `room`, or else on the host."""
    limit, place = Room(HOST_SHARE * host_memory()) if room is None else room
    if size > limit:
        raise ValueError(
            f"{what} would need about {_gigabytes(size)} of memory on {place}, "
            f"which has {_gigabytes(limit)} free for it: {fix}"
        )


def _gigabytes(size: float) -> str:
    return f"{float(f'{size / 1e9:.3g}'):,g} GB"
