"""Every choice that depends on the kind of device."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator
from dataclasses import dataclass

import jax

from ntkspec.boundary.memory import Room

# Runs side by side gain no more once they hold about this many bytes: on an H100, that is some
# hundreds of two-layer runs on the circle, or about thirty deep ones.
BYTES_THAT_FILL = 2**31
# The rest is for the copies that are made when a lane is refilled, and for the user's own arrays.
SHARE_FOR_LANES = 0.5


@dataclass(frozen=True, kw_only=True)
class Hardware:
    """What suits one kind of device.

    Attributes:
        has_float64: Whether it computes in float64.
        fast_rounding: The relative precision of its fast float32 products.
        block_entries: How many activations a two-layer engine should hold at a time.
        times_blocks: Whether the best shape of those blocks differs too much between machines to
            be set here.
        masked_up_to: The most coordinates of a point for which the masked engine is the default.
        brief_entries: Up to this many activations, a lone two-layer run's step is mostly the
            launching of kernels and the wait for the host.
        most_lanes: The most runs that are worth taking at once.
        holds_matrices: Whether Gram matrices are kept and factorised on it. If not, NumPy and
            SciPy do that, which work in place.
    """

    has_float64: bool
    fast_rounding: float
    block_entries: int
    times_blocks: bool = False
    masked_up_to: int = 0
    brief_entries: int = 0
    most_lanes: int = 1
    holds_matrices: bool = False


CPU = Hardware(has_float64=True, fast_rounding=2**-23, block_entries=2**19, times_blocks=True)
GPU = Hardware(
    has_float64=True,
    fast_rounding=2**-10,  # TF32
    block_entries=2**27,
    masked_up_to=4,
    brief_entries=2**25,
    most_lanes=512,
    holds_matrices=True,
)
TPU = Hardware(has_float64=False, fast_rounding=2**-7, block_entries=2**27, most_lanes=512)


def _chosen() -> jax.Device | str | None:
    """The device or the platform that `jax.default_device` has set."""
    return jax.config.jax_default_device  # type: ignore[attr-defined]


def default_device() -> jax.Device:
    """Where JAX puts new arrays, which `jax.default_device` may have changed."""
    chosen = _chosen()
    return chosen if isinstance(chosen, jax.Device) else jax.local_devices(backend=chosen)[0]


def current() -> Hardware:
    """What suits the default device."""
    platform = jax.default_backend() if _chosen() is None else default_device().platform
    return {"cpu": CPU, "tpu": TPU}.get(platform, GPU)


@contextlib.contextmanager
def on_host() -> Iterator[None]:
    """Makes the host's CPU the default device."""
    with jax.default_device(jax.local_devices(backend="cpu")[0]):
        yield


def free_memory() -> float | None:
    """The bytes that JAX can still take on the default device; None if they are the host's."""
    stats = default_device().memory_stats() or {}
    return stats["bytes_limit"] - stats["bytes_in_use"] if "bytes_limit" in stats else None


def room() -> Room:
    """What is free on the default device. One without memory of its own sets no limit."""
    free = free_memory()
    return Room() if free is None else Room(free, f"the device ({default_device().device_kind})")


def room_for_matrices() -> float:
    """The bytes that the default device has for Gram matrices; 0 if the host is to hold them."""
    return room().size if current().holds_matrices else 0


def lanes_for(run_size: float) -> int:
    """How many runs of that many bytes the default device should take at once."""
    lanes = min(current().most_lanes, math.ceil(BYTES_THAT_FILL / run_size))
    if (free := free_memory()) is not None:
        lanes = min(lanes, int(SHARE_FOR_LANES * free / run_size))
    return max(1, lanes)
