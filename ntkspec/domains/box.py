"""The box: a rectangle whose ends are not joined."""

from dataclasses import dataclass

from ntkspec.boundary import arguments

MAX_DIMENSION = 3


@dataclass(frozen=True)
class Box:
    """An interval, an image or a volume, in your own coordinates. It serves a `Monitor` and
    `equalize`.

    Its waves are those of the orthonormal DCT-II, where index j along an axis is j/2 cycles across
    the box. So an image's edges do not leak into high frequencies, but a sine spreads to the
    frequencies beside its own: a periodic target belongs on a `Torus`.

    Args:
        d: The number of coordinates, from 1 to 3.
    """

    d: int

    def __post_init__(self) -> None:
        object.__setattr__(self, "d", arguments.integer("d", self.d, 1, MAX_DIMENSION))

    def __repr__(self) -> str:
        return f"Box({self.d})"
