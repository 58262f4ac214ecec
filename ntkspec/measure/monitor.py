"""`Monitor`: the residual of any training loop, by frequency."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from ntkspec.boundary import arguments
from ntkspec.boundary.tables import Table, Tabular
from ntkspec.domains import Hypercube, Sphere, Torus
from ntkspec.domains.box import Box
from ntkspec.domains.coordinates import bands_of, points_of, weights_of

NO_RECORDS = "the monitor has no records yet: call its record(step, ...)"

# A degree with less than this share of the target holds only what float32's rounding leaves.
EMPTY_BELOW = 1e-13


class Monitor(Tabular):
    """Follows the residual y − outputs of your own training loop, degree by degree.

    On a `Box` or a `Torus`, degree k is the ring of frequencies whose length, in cycles across the
    domain, rounds to k. A full, evenly spaced grid, in any order and any units, resolves them all.
    On `Sphere(2)`, a latitude–longitude map resolves as many as its rows do, and needs no weights.
    Other points resolve the degrees that a least-squares fit can tell apart, and the rest counts as
    `remainder`. Of each record, only the powers are kept.

    Args:
        domain: A `Box`, a `Torus`, a `Sphere` or a `Hypercube`.
        x: The points, (points, coordinates); or with more axes first, as in (height, width, 2).
        y: The targets, with the same first axes, and perhaps more for channels. A complex value
            counts as two.
        weights: The points' weights in the mean square, such as those of `Sphere.grid`, or a mask.
            Where one is 0, `y` may be NaN.
        max_degree: The highest degree to follow. By default it is the highest that the points
            resolve, within 1,024 waves unless they are a full grid or a map.

    Attributes:
        domain: The domain.
        degrees: 0, 1, …, up to the highest that is followed.
        target_power: The target's mean square in each, summed over the channels.

    Example:
        >>> import numpy as np
        >>> x = np.arange(64) / 64
        >>> slow, fast = np.sin(2 * np.pi * x), np.sin(2 * np.pi * 9 * x)
        >>> monitor = ns.Monitor(ns.Torus(1), x, slow + fast)
        >>> for step in range(100):
        ...     monitor.record(step, (1 - 0.5**step) * slow + (1 - 0.9**step) * fast)
        >>> monitor.steps_to_learn(tolerance=0.05)[[1, 9]]
        array([ 5., 29.])
    """

    def __init__(
        self,
        domain: Box | Torus | Sphere | Hypercube,
        x: ArrayLike,
        y: ArrayLike,
        *,
        weights: ArrayLike | None = None,
        max_degree: int | None = None,
    ) -> None:
        if not isinstance(domain, Box | Torus | Sphere | Hypercube):
            raise TypeError(f"domain={domain!r} must be a Box, a Torus, a Sphere or a Hypercube")
        self._prepare(domain, x, y, weights, max_degree, is_literal=False)

    def _prepare(
        self,
        domain: Box | Torus | Sphere | Hypercube,
        x: ArrayLike,
        y: ArrayLike,
        weights: ArrayLike | None,
        max_degree: int | None,
        is_literal: bool,
    ) -> None:
        self.domain, self._is_literal = domain, is_literal
        self._points, self._layout = points_of(domain, x)
        n, self._weights = len(self._points), weights_of(weights, self._layout)
        targets, is_missing = arguments.without_missing("y", y, self._weights)
        arguments.require_squarable("y", targets)
        self._channels = _channels_of(targets.shape, self._layout)
        self._target = np.where(is_missing, np.nan, targets).reshape(n, -1).T.copy()
        self._missing = np.nonzero(is_missing.reshape(n, -1).T)
        top = None if max_degree is None else arguments.integer("max_degree", max_degree)
        self._bands = bands_of(domain, self._points, self._weights, self._target, top, is_literal)
        if top is not None and top > self._bands.top:
            raise ValueError(
                f"these {n:,} points resolve {domain} up to degree {self._bands.top}, and not "
                f"{top}: use more points, spread evenly, or lower max_degree"
            )
        self.degrees = np.arange((self._bands.top if top is None else top) + 1)
        self.target_power, self._target_remainder = self._split(self._target.copy())
        self._steps: list[int] = []
        self._powers: list[np.ndarray] = []
        self._remainders: list[float] = []

    def _split(self, values: np.ndarray) -> tuple[np.ndarray, float]:
        """The power in `degrees`, and the rest. It sets the values at missing targets to 0."""
        values[self._missing] = 0
        real = np.vstack([values.real, values.imag]) if np.iscomplexobj(values) else values
        every, rest = self._bands.split(real)
        return every[: len(self.degrees)], float(every[len(self.degrees) :].sum() + rest)

    def record(self, step: int, outputs: ArrayLike) -> None:
        """Adds the network's outputs at the points, after that many steps.

        They may come from any framework, in the shape of `y`, or with a row per point. If they are
        refused, the earlier records stay.
        """
        step, values = arguments.integer("step", step), arguments.any_array("outputs", outputs)
        n = len(self._points)
        accepted = (*self._layout, *self._channels), (n, *self._channels)
        if _squeezed(values.shape) not in map(_squeezed, accepted):
            wanted = " or ".join(map(str, dict.fromkeys(accepted)))
            raise ValueError(f"outputs has shape {values.shape}: like y, it needs {wanted}")
        with np.errstate(over="ignore", invalid="ignore"):
            residual = np.subtract(self._target, values.reshape(n, -1).T, order="C")
            power, remainder = self._split(residual)
        if not math.isfinite(power.sum() + remainder):
            raise ValueError(
                f"the outputs at step {step} are too large to square: the run diverged"
            )
        self._steps.append(step)
        self._powers.append(power)
        self._remainders.append(remainder)

    @property
    def steps(self) -> np.ndarray:
        """Those of the records, in their order."""
        return np.array(self._steps, np.int64)

    @property
    def power(self) -> np.ndarray:
        """The residual's mean square, summed over the channels, as (records, degrees)."""
        return np.array(self._powers).reshape(-1, len(self.degrees))

    @property
    def remainder(self) -> np.ndarray:
        """For each record, the mean square that is in none of `degrees`."""
        return np.array(self._remainders)

    @property
    def left(self) -> np.ndarray:
        """√(`power` / `target_power`), the share of each degree's target that is left.

        It is NaN where the target has nothing.
        """
        return self._left_of(self.power)

    def _left_of(self, power: np.ndarray) -> np.ndarray:
        whole = self.target_power.sum() + self._target_remainder
        has_power = self.target_power > EMPTY_BELOW * whole
        return np.sqrt(power / np.where(has_power, self.target_power, np.nan))

    def steps_to_learn(self, tolerance: float = 0.05, *, stay: bool = False) -> np.ndarray:
        """For each degree, the first recorded step with `left` within `tolerance`, or NaN.

        With `stay`, it must be within at all later records too, which one spike of Adam undoes.

        Returns:
            Floats, of shape (degrees,).
        """
        within = self.left <= arguments.number("tolerance", tolerance, below=1)
        steps = np.broadcast_to(self.steps[:, None], within.shape).astype(float)
        if arguments.flag("stay", stay):
            within = steps > steps.max(axis=0, where=~within, initial=-1)
        first = steps.min(axis=0, where=within, initial=np.inf)
        return np.where(np.isfinite(first), first, np.nan)

    def latest(self) -> dict[str, float]:
        """The last record, for a logger.

        Returns:
            A plain dict of its "step", its "loss" ½ mean ‖y − outputs‖², and "left/k" for each
            degree k that the target has.
        """
        if not self._steps:
            raise ValueError(NO_RECORDS)
        loss = float(self._powers[-1].sum() + self._remainders[-1]) / 2
        left = enumerate(self._left_of(self._powers[-1]).tolist())
        by_degree = {f"left/{k}": share for k, share in left if not math.isnan(share)}
        return {"step": self._steps[-1], "loss": loss, **by_degree}

    def table(self) -> Table:
        title = f"Monitor on {self.domain}, with {len(self._steps):,} records"
        note = f"The {len(self._points):,} points are followed in degrees 0 to {self.degrees[-1]}."
        if self._target_remainder > EMPTY_BELOW * self.target_power.sum():
            share = self._target_remainder / (self._target_remainder + self.target_power.sum())
            note += f" {share:.1%} of the target's mean square lies beyond them."
        if not self._steps:
            rows = list(zip(self.degrees, self.target_power, strict=True))
            return Table(title, ("degree", "target power"), rows, note)
        last, steps = self.left[self.steps.argmax()], self.steps_to_learn()
        cells = [
            (k, self.target_power[k], last[k], None if np.isnan(steps[k]) else int(steps[k]))
            for k in np.flatnonzero(~np.isnan(last))
        ]
        if any(first is None for *_, first in cells):
            note += "\nA dash means that no record has only 5% of that degree left."
        columns = ("degree", "target power", f"left at step {self.steps.max():,}", "first at 5%")
        return Table(title, columns, cells, note)

    def saved(self) -> "SavedMonitor":
        """What a file holds.

        :meta private:
        """
        return SavedMonitor(
            domain=self.domain,
            x=self._points.reshape(*self._layout, -1),
            y=self._target.T.reshape(*self._layout, *self._channels),
            weights=self._weights,
            steps=self.steps,
            power=self.power,
            remainder=self.remainder,
            is_literal=self._is_literal,
        )

    @classmethod
    def restored(cls, saved: "SavedMonitor") -> "Monitor":
        """One that can go on recording after a file's records.

        :meta private:
        """
        self, top = cls.__new__(cls), saved.power.shape[1] - 1
        self._prepare(saved.domain, saved.x, saved.y, saved.weights, top, saved.is_literal)
        self._steps, self._powers = saved.steps.tolist(), list(saved.power)
        self._remainders = saved.remainder.tolist()
        return self


@dataclass(frozen=True, eq=False)
class SavedMonitor:
    """A monitor's arguments and records."""

    domain: Box | Torus | Sphere | Hypercube
    x: np.ndarray
    y: np.ndarray
    weights: np.ndarray
    steps: np.ndarray
    power: np.ndarray
    remainder: np.ndarray
    is_literal: bool  # as `bands_of` takes it


def _channels_of(shape: tuple[int, ...], layout: tuple[int, ...]) -> tuple[int, ...]:
    """The axes of y that are left after those of the points."""
    for first in (layout, (math.prod(layout),)):
        if shape[: len(first)] == first and 0 not in shape:
            return shape[len(first) :]
    raise ValueError(f"y has shape {shape}: it needs to start with {layout}, as the points do")


def _squeezed(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(size for size in shape if size != 1)
