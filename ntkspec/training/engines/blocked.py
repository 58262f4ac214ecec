"""A two-layer ReLU network on any sphere, in blocks whose activations stay in the cache.

Which shape of block is fastest differs severalfold between processors, and between versions of XLA
on one processor. So before a large run on a CPU a few are timed, once in a process.
"""

import functools
import time
from collections.abc import Callable, Iterable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ntkspec.backend import hardware
from ntkspec.backend.arrays import Leaves, PyTree
from ntkspec.backend.precision import working_in
from ntkspec.models import inputs
from ntkspec.training.engine import Pass, Slope, TwoLayerEngine, add_up, outer_sum

FEWEST_POINTS, TILE = 8, 32
FUSED_UP_TO = 8  # coordinates. Beyond, matrix products do more with each number that they load.
TIMED_FROM = 2**22  # activations in a step. Timing takes a few seconds, mostly to compile.
TRIAL_ENTRIES, WIDEST_TRIAL, TRIALS = 2**22, 2**17, 5
FOLD = 16  # units, whose outputs are added up before any is stored
WORD, BYTE = 32, 8  # points, at a bit each
_BITS = (np.arange(2**BYTE)[:, None] >> np.arange(BYTE)) % 2


class Shape(NamedTuple):
    """The points in a block, and whether it goes through fused loops or matrix products."""

    points: int
    is_fused: bool = False

    def one_block(
        self, x: jax.Array, w: jax.Array, signs: jax.Array, slope: Callable[[jax.Array], jax.Array]
    ) -> Pass:
        """The outputs, and the gradient without its signs."""
        if self.is_fused:
            outputs = fused_outputs(x, w, signs)[:, None]
            return outputs, [sums_where_active(x, w, x * slope(outputs))]
        before = x @ w
        outputs = (jax.nn.relu(before) @ signs)[:, None]
        # Scaling the points, not the activations, keeps the last product's operand a mask.
        return outputs, [(x * slope(outputs)).T @ (before > 0).astype(before.dtype)]


class Blocked(TwoLayerEngine):
    """The engine for `TwoLayerReLU` in any dimension."""

    name, rank = "blocked", 10

    @functools.cached_property
    def shape(self) -> Shape:
        """How the points are blocked."""
        (weights,) = self.network.trained
        fewest = max(FEWEST_POINTS, 2 * self.coordinates)
        by_size = Shape(max(fewest, self.hardware.block_entries // self.width))
        is_large = self.points * self.width >= TIMED_FROM and self.points >= 2 * TILE
        # Several processes must agree, whatever their clocks say.
        if not (self.hardware.times_blocks and is_large) or jax.process_count() > 1:
            return by_size
        shapes = {by_size, Shape(fewest)}
        if self.width <= WIDEST_TRIAL:  # Beyond, such a block would only cost memory.
            shapes.add(Shape(max(fewest, TILE)))
        if len(weights) <= FUSED_UP_TO:
            most = min(self.points, FOLD * self.hardware.block_entries // self.width)
            shapes.add(Shape(WORD * max(1, most // WORD), is_fused=True))
        if len(shapes) == 1:
            return by_size
        trial = (len(weights), min(self.width, WIDEST_TRIAL))
        return fastest(tuple(sorted(shapes)), trial, self.network.dtype)

    def workspace(self) -> int:
        activations = min(self.points, self.shape.points) * self.width
        if self.shape.is_fused:
            activations //= FOLD
        return 2 * activations * self.network.dtype.itemsize + self.network.trained[0].nbytes

    def arrange(self, x: np.ndarray) -> tuple[PyTree, np.ndarray]:
        return inputs.in_blocks(x, self.shape.points, multiple=WORD if self.shape.is_fused else 1)

    def run(self, trained: Leaves, fixed: Leaves, x: PyTree, arrays: PyTree, slope: Slope) -> Pass:
        units = self.network.whole(trained, fixed)
        signs = units.readout

        def one_block(points: jax.Array, in_block: PyTree) -> Pass:
            lifted = jnp.asarray(self.two_layer.lift(points))
            return self.shape.one_block(
                lifted, units.w, signs, lambda outputs: slope(outputs, in_block)
            )

        outputs, (grads,) = add_up(one_block, trained, (x, arrays))
        return outputs, [grads * signs[None]]


@functools.cache
def fastest(shapes: tuple[Shape, ...], weights: tuple[int, int], dtype: np.dtype) -> Shape:
    """The shape that takes the least time a point, on random weights of the given shape."""
    rng, (coordinates, width) = np.random.default_rng(0), weights
    with hardware.on_host(), working_in(dtype):
        w, samples = jnp.asarray(rng.standard_normal(weights), dtype), {}
        for shape in shapes:
            blocks = max(2, TRIAL_ENTRIES // (shape.points * width))
            samples[shape] = rng.standard_normal((blocks, shape.points, coordinates)).astype(dtype)

        def seconds_per_entry(shape: Shape) -> float:
            started = time.perf_counter()
            jax.block_until_ready(_trial(shape, samples[shape], w))
            return (time.perf_counter() - started) / samples[shape].size

        # They take turns, and the best turn counts, since compiling and a busy host only add time.
        turns = [[seconds_per_entry(shape) for shape in shapes] for _ in range(TRIALS)]
    return shapes[np.min(turns, axis=0).argmin()]


@functools.partial(jax.jit, static_argnums=0)
def _trial(shape: Shape, blocks: jax.Array, w: jax.Array) -> Pass:
    return add_up(lambda x, _: shape.one_block(x, w, w[0], jnp.negative), [w], (blocks, None))


# The two passes as loops that a CPU vectorises. Neither stores a number for each point and unit,
# so neither waits for memory. Both are unrolled, and are jitted to be traced once for each shape.


@jax.jit
def fused_outputs(x: jax.Array, w: jax.Array, readout: jax.Array) -> jax.Array:
    """relu(x @ w) @ readout. The inner loop runs over the points, with the weights held still."""
    padding = -len(readout) % FOLD
    w = jnp.pad(w.T, ((0, padding), (0, 0))).reshape(-1, FOLD, len(w))
    readout = jnp.pad(readout, (0, padding)).reshape(-1, FOLD)
    columns = jax.lax.optimization_barrier(x.T)
    before = (outer_sum(w[:, unit], columns) for unit in range(FOLD))
    folded = _total(jnp.where(z <= 0, 0, z) * readout[:, i, None] for i, z in enumerate(before))
    # XLA has a fast kernel for this product, and none for a sum over the first axis.
    return jnp.ones(len(folded), folded.dtype) @ folded


@jax.jit
def sums_where_active(x: jax.Array, w: jax.Array, rows: jax.Array) -> jax.Array:
    """rows.T @ (x @ w > 0), for a multiple of `WORD` points.

    A unit's pattern on eight points is a byte, which looks up the sum of those rows in a table.
    """
    # An integer as wide as the floats fills the same vector lanes.
    unsigned = np.dtype(f"uint{8 * w.dtype.itemsize}").type
    bytes_of_rows = rows.reshape(-1, WORD // BYTE, BYTE, rows.shape[1])

    def add_word(total: jax.Array, word: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, None]:
        points, word_rows = word
        active = (outer_sum(point[None], w)[0] > 0 for point in points)
        bits = _total(jnp.where(on, unsigned(2**i), unsigned(0)) for i, on in enumerate(active))
        bits = jax.lax.optimization_barrier(bits)
        tables = jnp.einsum("kp,bpc->bkc", _BITS.astype(rows.dtype), word_rows)
        for i, table in enumerate(tables):
            byte = ((bits >> (BYTE * i)) & (2**BYTE - 1)).astype(jnp.int32)
            total += table.at[byte].get(mode="promise_in_bounds", wrap_negative_indices=False)
        return total, None

    words = x.reshape(-1, WORD, x.shape[1]), bytes_of_rows
    return jax.lax.scan(add_word, jnp.zeros((w.shape[1], rows.shape[1]), w.dtype), words)[0].T


def _total(terms: Iterable[jax.Array]) -> jax.Array:
    return functools.reduce(jnp.add, terms)


ENGINE = Blocked
