"""Clocks, memory and the machine's description."""

import multiprocessing
import os
import platform
import resource
import sys
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import jax
import numpy as np

Row = dict[str, Any]
CURVES = "curves"  # A row's key whose value goes into the JSON, and not the table.


def seconds(function: Callable[[], Any], repeats: int = 1) -> float:
    """The median time of some calls."""
    times = []
    for _ in range(repeats):
        started = time.perf_counter()
        jax.block_until_ready(function())
        times.append(time.perf_counter() - started)
    return sorted(times)[repeats // 2]


def in_turns(
    functions: Sequence[Callable[[], Any]], rounds: int, repeats: int | Sequence[int] = 1
) -> np.ndarray:
    """`seconds` of each, by round and function. They take turns, since the host's speed drifts."""
    counts = np.broadcast_to(repeats, len(functions))
    return np.array([list(map(seconds, functions, counts)) for _ in range(rounds)])


def apart(function: Any, *arguments: Any, deadline: float | None = None) -> Any:
    """Calls a function in a new process, so that its peak memory and cold start are its own."""
    with ProcessPoolExecutor(1, mp_context=multiprocessing.get_context("spawn")) as pool:
        timeout = None if deadline is None else deadline - time.monotonic()
        try:
            return pool.submit(function, *arguments).result(timeout)
        except TimeoutError:
            for child in multiprocessing.active_children():
                child.kill()
            raise TimeoutError("the time was up") from None


def peak_memory() -> Row:
    """This process's peak so far, and an accelerator's if there is one."""
    unit = 1 if sys.platform == "darwin" else 1024
    row = {"peak GB": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e9}
    if stats := jax.local_devices()[0].memory_stats():
        row["device GB"] = stats["peak_bytes_in_use"] / 1e9
    return row


def resident_gb() -> float:
    """This process's memory now; where the system does not say, its peak."""
    pages = Path("/proc/self/statm")
    if not pages.exists():
        return peak_memory()["peak GB"]
    return int(pages.read_text().split()[1]) * resource.getpagesize() / 1e9


def machine() -> Row:
    """The packages, the device and the processor."""
    from ntkspec.paper.runner import environment

    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = (line.split(": ")[1] for line in lines if line.startswith("model name"))
    return {**environment(), "cpu": next(names, platform.processor()), "cores": os.cpu_count()}


def text(value: Any) -> str:
    """A cell, to three digits."""
    if isinstance(value, float):
        return (
            f"{value:,.0f}"
            if 1e3 <= value < 1e6
            else f"{value:.1e}"
            if abs(value) < 1e-3
            else f"{value:.3g}"
        )
    return "–" if value is None else f"{value:,}" if isinstance(value, int) else str(value)
