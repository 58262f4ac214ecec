"""A two-layer ReLU network on the circle, without the n × m matrix.

A unit is linear on one arc and zero off it. So the outputs at sorted points are a cumulative sum
of the weights that are scattered to the arcs' ends, and a unit's gradient is a difference of
cumulative sums of the residuals. It is the same descent, in O(n + m) a step.
"""

from dataclasses import dataclass
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ntkspec.backend.arrays import Array, Leaves, PyTree
from ntkspec.training.engine import Pass, Slope, TwoLayerEngine

BUCKETS_PER_POINT = 16
TEMPORARIES = 8  # numbers that a pass holds for each unit and each point
_UNCHECKED: dict[str, Any] = {"mode": "promise_in_bounds", "wrap_negative_indices": False}


def _turn(x: Any, y: Any, xp: ModuleType) -> Any:
    """A number in [0, 4] that grows with the angle of (x, y), and costs no arctangent."""
    cosine = x / xp.maximum(abs(x) + abs(y), xp.finfo(x.dtype).tiny)
    return xp.where(y >= 0, 1 - cosine, 3 + cosine)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class SortedPoints:
    """Points by angle, with a table from equal buckets of `_turn` to each bucket's first point."""

    x: Any
    turns: Any
    table: Any
    probes: Array  # an empty array, whose last axis gives the halvings that a bucket needs

    def count_before(self, turns: jax.Array, inclusive: bool) -> jax.Array:
        """How many points precede each of `turns`."""
        buckets = len(self.table) - 1
        bucket = jnp.clip((turns * (buckets / 4)).astype(jnp.int32), 0, buckets)
        index = self.table.at[bucket].get(**_UNCHECKED)
        for level in reversed(range(self.probes.shape[-1])):
            there = self.turns.at[index + (2**level - 1)].get(**_UNCHECKED)
            index += 2**level * (there <= turns if inclusive else there < turns).astype(jnp.int32)
        return index


class Circle(TwoLayerEngine):
    """The engine for `TwoLayerReLU` on any points of the circle."""

    name, rank = "circle", 30
    has_float_products = False

    def objection(self) -> str | None:
        if super().objection():
            return super().objection()
        d = self.coordinates - 1
        return None if d == 1 else f"needs points on Sphere(1), not Sphere({d})"

    def workspace(self) -> int:
        return TEMPORARIES * (self.width + self.points) * self.network.dtype.itemsize

    def arrange(self, x: np.ndarray) -> tuple[SortedPoints, np.ndarray]:
        n = len(x)
        turns = _turn(x[:, 0], x[:, 1], np)
        order = np.argsort(turns, kind="stable")
        buckets = 1 << (BUCKETS_PER_POINT * n - 1).bit_length()
        of_points = (turns[order] * (buckets / 4)).astype(np.int64)
        table = np.searchsorted(of_points, np.arange(buckets + 1)).astype(np.int32)
        probes = np.zeros((0, int(np.bincount(of_points).max()).bit_length()), x.dtype)
        padded = np.pad(turns[order], (0, n + 1), constant_values=np.inf)
        return SortedPoints(x[order], padded, table, probes), order

    def run(
        self, trained: Leaves, fixed: Leaves, points: SortedPoints, arrays: PyTree, slope: Slope
    ) -> Pass:
        params = self.network.whole(trained, fixed)
        x, signs = self.two_layer.lift(points.x).T, params.readout
        n = x.shape[1]
        first, last = self._arcs(params.w, points)

        # An arc through the angle 0 starts in a second copy of the table, and is on before it.
        def scatter(weights: jax.Array) -> jax.Array:
            changes = jnp.zeros(2 * n + 2, weights.dtype).at[first].add(weights, **_UNCHECKED)
            return changes.at[last].subtract(weights, **_UNCHECKED)

        changes = jnp.stack([scatter(row * signs) for row in params.w])
        wrapping = changes[:, n + 1 :]
        active = jnp.cumsum(changes[:, :n] + wrapping[:, :n], axis=1)
        outputs = ((active + wrapping.sum(axis=1, keepdims=True)) * x).sum(axis=0)[:, None]

        sums = jnp.pad(jnp.cumsum(x * slope(outputs, arrays).T, axis=1), ((0, 0), (1, 0)))
        sums = jnp.concatenate([sums, sums - sums[:, -1:]], axis=1)
        over_arcs = [r.at[last].get(**_UNCHECKED) - r.at[first].get(**_UNCHECKED) for r in sums]
        return outputs, [jnp.stack(over_arcs) * signs[None]]

    def _arcs(self, w: jax.Array, points: SortedPoints) -> tuple[jax.Array, jax.Array]:
        """For each unit, the index of its first active point, and of the one after its last."""
        wx, wy = w[0], w[1]
        b = w[2] if self.two_layer.bias else 0
        room = wx * wx + wy * wy - b * b
        # A unit without room is always on or always off, for which s is infinite or 0. XLA stores
        # a root, so the weights' update need not read them again, and can be made in place.
        s = jnp.sqrt(jnp.where(room > 0, room, jnp.where(b > 0, jnp.inf, 0)))
        has_ends = (s > 0) & (s < jnp.inf)
        start = _turn(s * wy - b * wx, -s * wx - b * wy, jnp)
        end = _turn(-s * wy - b * wx, s * wx - b * wy, jnp)
        wraps = jnp.where(has_ends, start > end, s > 0)
        last = points.count_before(end, inclusive=False)
        first = jnp.where(has_ends, points.count_before(start, inclusive=True), last)
        # XLA would otherwise repeat this search inside every scatter and gather.
        return jax.lax.optimization_barrier(
            (first + (len(points.x) + 1) * wraps.astype(jnp.int32), last)
        )


ENGINE = Circle
