"""A two-layer ReLU network on any sphere, in blocks whose activations stay in the cache.

Which shape of block is fastest differs severalfold between processors, and between versions of XLA
on one processor. So before a large run on a CPU a few are timed, once in a process.
"""

import functools
import time
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ntkspec.backend import hardware
from ntkspec.backend.arrays import Leaves, PyTree
from ntkspec.backend.precision import working_in
from ntkspec.networks import inputs
from ntkspec.training import fused
from ntkspec.training.engine import Pass, Slope, TwoLayerEngine, add_up

FEWEST_POINTS, TILE = 8, 32
FUSED_UP_TO = 8  # coordinates. Beyond, matrix products do more with each number that they load.
TIMED_FROM = 2**22  # activations in a step. Timing takes a few seconds, mostly to compile.
TRIAL_ENTRIES, WIDEST_TRIAL, TRIALS = 2**22, 2**17, 5


class Shape(NamedTuple):
    """The points in a block, and whether it goes through fused loops or matrix products."""

    points: int
    is_fused: bool = False

    def one_block(
        self, x: jax.Array, w: jax.Array, signs: jax.Array, slope: Callable[[jax.Array], jax.Array]
    ) -> Pass:
        """The outputs, and the gradient without its signs."""
        if self.is_fused:
            outputs = fused.outputs(x, w, signs)[:, None]
            return outputs, [fused.sums_where_active(x, w, x * slope(outputs))]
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
            most = min(self.points, fused.FOLD * self.hardware.block_entries // self.width)
            shapes.add(Shape(fused.WORD * max(1, most // fused.WORD), is_fused=True))
        if len(shapes) == 1:
            return by_size
        trial = (len(weights), min(self.width, WIDEST_TRIAL))
        return fastest(tuple(sorted(shapes)), trial, self.network.dtype)

    def workspace(self) -> int:
        activations = min(self.points, self.shape.points) * self.width
        if self.shape.is_fused:
            activations //= fused.FOLD
        return 2 * activations * self.network.dtype.itemsize + self.network.trained[0].nbytes

    def arrange(self, x: np.ndarray) -> tuple[PyTree, np.ndarray]:
        return inputs.in_blocks(
            x, self.shape.points, multiple=fused.WORD if self.shape.is_fused else 1
        )

    def run(self, trained: Leaves, fixed: Leaves, x: PyTree, arrays: PyTree, slope: Slope) -> Pass:
        units = self.network.whole(trained, fixed)
        signs = units.readout

        def one_block(points: jax.Array, own: PyTree) -> Pass:
            lifted = jnp.asarray(self.two_layer.lift(points))
            return self.shape.one_block(lifted, units.w, signs, lambda outputs: slope(outputs, own))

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


ENGINE = Blocked
