"""A monitor's record against a bare FFT of the same image."""

import functools
import tracemalloc

import numpy as np
from scipy import fft

import ntkspec as ns
from benchmarks.harness import Row, seconds

SIDE, RECORDS = 512, 200


def record(domain: ns.Box | ns.Torus, shuffled: bool) -> list[Row]:
    """The outputs are float32, as a network's are."""
    rng = np.random.default_rng(0)
    x = np.indices((SIDE, SIDE)).reshape(2, -1).T
    x = rng.permutation(x) if shuffled else x
    outputs = rng.random((SIDE**2, 3), np.float32)
    monitor, image = ns.Monitor(domain, x, rng.random((SIDE**2, 3))), outputs.astype(float)
    calls = {
        "ms": functools.partial(monitor.record, 0, outputs),
        "FFT ms": functools.partial(np.fft.fft2, image.reshape(SIDE, SIDE, 3), axes=(0, 1)),
        "real FFT ms": functools.partial(fft.rfft2, image.reshape(SIDE, SIDE, 3), axes=(0, 1)),
    }
    times = {name: 1e3 * seconds(call, 31) for name, call in calls.items()}
    tracemalloc.start()
    for step in range(RECORDS):
        monitor.record(step, outputs)
    kept, _ = tracemalloc.get_traced_memory()
    return [
        {
            "domain": repr(domain),
            "points": "shuffled" if shuffled else "in order",
            **times,
            "over FFT": times["ms"] / times["FFT ms"],
            "over real FFT": times["ms"] / times["real FFT ms"],
            "kB a record": kept / RECORDS / 1e3,
        }
    ]


GROUPS = {
    "monitor": (
        "Recording a 512 × 512 colour image",
        [(record, ns.Box(2), False), (record, ns.Box(2), True), (record, ns.Torus(2), False)],
    )
}
