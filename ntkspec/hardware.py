"""Every choice that depends on the kind of device."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass

import jax


@dataclass(frozen=True)
class Hardware:
    """What suits one kind of device.

    Attributes:
        has_float64: Whether it computes in float64.
        block_entries: How many activations the blocked engine should hold at a time.
        runs_at_once: How many runs of a sweep it takes to keep it busy.
    """

    has_float64: bool
    block_entries: int
    runs_at_once: int


# A CPU wants about 4 MB of activations, which stay in its cache; an accelerator as many as fit.
CPU = Hardware(has_float64=True, block_entries=2**19, runs_at_once=1)
GPU = Hardware(has_float64=True, block_entries=2**27, runs_at_once=8)
TPU = Hardware(has_float64=False, block_entries=2**27, runs_at_once=8)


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
